"""What the stored formats share: a JSON record with a version and a checksum, digests, and the error for damage."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np

# Raise one when its layout changes, keep reading the older, and add fixtures with tests/stored/make.py.
VERSIONS = {"samples": 2, "run": 2, "selection": 1, "model": 2, "store": 2, "zones": 1}
WRITER = f"xsoilcnn {version('xsoilcnn')}"
VALUES_PER_SLAB = 2**20
# An attribute of a map and its bands: a digest of the model that made them.
MODEL_ATTRIBUTE = "xsoilcnn_model"


class FormatError(ValueError):
    """Something stored is damaged, too new, or of another kind."""


def damage_error(subject: object, cause: object = "") -> FormatError:
    return FormatError(
        f"{subject} is missing, cut short or altered{f' ({cause})' if cause else ''}. "
        "Restore it from a copy, or make it again in a new place."
    )


@contextmanager
def reporting_damage(subject: object, *others: type[Exception]) -> Iterator[None]:
    """Report a missing or misshapen field, and `others` errors, as damage to `subject`."""
    errors: tuple[type[Exception], ...] = (LookupError, TypeError, AttributeError, *others)
    try:
        yield
    except FormatError:
        raise
    except errors as error:
        raise damage_error(subject, f"{type(error).__name__}: {error}") from error


def dump_record(kind: str, fields: Mapping[str, Any], indent: int | None = None) -> str:
    """`fields` as a record. Arrays become lists."""
    header = {"format": f"xsoilcnn {kind}", "format_version": VERSIONS[kind], "written_by": WRITER}
    record = json.loads(json.dumps(header | dict(fields), default=lambda array: array.tolist()))
    return json.dumps(record | {"checksum": digest(record)}, indent=indent)


def load_record(kind: str, text: str | bytes, subject: object) -> dict[str, Any]:
    """The fields that `seal` was given."""
    with reporting_damage(subject, ValueError):
        record = json.loads(text)
        # Before the checksum, which a later version may define otherwise.
        if record["format"] == f"xsoilcnn {kind}" and record["format_version"] > VERSIONS[kind]:
            raise FormatError(
                f"{subject} has format version {record['format_version']}, from {record['written_by']}, and {WRITER} "
                f"reads up to {VERSIONS[kind]}. Upgrade xsoilcnn."
            )
        if record.pop("checksum") != digest(record):
            raise damage_error(subject, "its checksum differs")
        if record["format"] != f"xsoilcnn {kind}":
            raise FormatError(f"{subject} has the format {record['format']!r}, not 'xsoilcnn {kind}'. Check the path.")
    return {name: value for name, value in record.items() if name not in {"format", "format_version", "written_by"}}


def digest(*parts: Any) -> str:
    """The SHA-256 of arrays and JSON values. Files hold it, so it must be the same on every machine and release."""
    sha = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        sha.update(json.dumps(part.shape if is_array else part, sort_keys=True).encode())
        flat = part.reshape(-1) if is_array else np.empty(0)
        for slab in (flat[start : start + VALUES_PER_SLAB] for start in range(0, len(flat), VALUES_PER_SLAB)):
            # Integers come in several widths, and NaN in many bit patterns.
            plain = np.where(np.isnan(slab), np.nan, slab) if slab.dtype.kind == "f" else slab.astype(np.int64)
            sha.update(plain.astype(plain.dtype.newbyteorder("<"), copy=False).data)
    return sha.hexdigest()
