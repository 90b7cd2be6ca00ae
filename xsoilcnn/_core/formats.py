"""What the stored formats share: a JSON record with a version and a checksum, digests, and the error for damage."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np

# Raise one when its layout changes, keep reading the older, and add fixtures with tests/stored/make.py.
VERSIONS = {"samples": 3, "run": 3, "selection": 1, "model": 3, "store": 2, "zones": 1}
WRITER = f"xsoilcnn {version('xsoilcnn')}"
# Arrays are hashed in slabs of this size, which bounds the copies.
VALUES_PER_SLAB = 2**20
# The attribute of a map and its bands that holds a digest of the model that made them.
MODEL_ATTRIBUTE = "xsoilcnn_model"
HEADER_FIELDS = ("format", "format_version", "written_by")


class FormatError(ValueError):
    """Something stored is damaged, too new, or of another kind."""


def damage_error(subject: object, cause: object = "") -> FormatError:
    """Return the error for a damaged `subject`, such as a file, which tells the user what to do."""
    detail = f" ({cause})" if cause else ""
    return FormatError(
        f"{subject} is missing, cut short or altered{detail}. Restore it from a copy, or make it again in a new place."
    )


@contextmanager
def reporting_damage(subject: object, *other_errors: type[Exception]) -> Iterator[None]:
    """Turn the errors that a missing or misshapen field causes, and `other_errors`, into a `damage_error`."""
    errors: tuple[type[Exception], ...] = (LookupError, TypeError, AttributeError, *other_errors)
    try:
        yield
    except FormatError:
        raise
    except errors as error:
        raise damage_error(subject, f"{type(error).__name__}: {error}") from error


def dump_record(kind: str, fields: Mapping[str, Any], indent: int | None = None) -> str:
    """Return `fields` as JSON, with the format's name and version and a checksum.

    `kind` is a key of `VERSIONS`. Arrays become lists.
    """
    header = {"format": f"xsoilcnn {kind}", "format_version": VERSIONS[kind], "written_by": WRITER}
    # The checksum must be that of the values as they are read back.
    text = json.dumps(header | dict(fields), default=lambda array: array.tolist())
    record = json.loads(text)
    return json.dumps(record | {"checksum": digest(record)}, indent=indent)


def load_record(kind: str, text: str | bytes, subject: object) -> dict[str, Any]:
    """Return the fields that `dump_record` was given, or raise a `FormatError` that names `subject`."""
    expected_format = f"xsoilcnn {kind}"
    with reporting_damage(subject, ValueError):
        record = json.loads(text)
        # The version is checked first, since a later one may define the checksum otherwise.
        if record["format"] == expected_format and record["format_version"] > VERSIONS[kind]:
            raise FormatError(
                f"{subject} has format version {record['format_version']}, from {record['written_by']}, and {WRITER} "
                f"reads up to {VERSIONS[kind]}. Upgrade xsoilcnn."
            )
        checksum = record.pop("checksum")
        if checksum != digest(record):
            raise damage_error(subject, "its checksum differs")
        if record["format"] != expected_format:
            raise FormatError(
                f"{subject} has the format {record['format']!r}, not '{expected_format}'. Check the path."
            )
    return {name: value for name, value in record.items() if name not in HEADER_FIELDS}


def digest(*parts: Any) -> str:
    """Return the SHA-256 of arrays and JSON values.

    Files hold it, so it must be the same on every machine and in every release.
    """
    sha = hashlib.sha256()
    for part in parts:
        if not isinstance(part, np.ndarray):
            sha.update(json.dumps(part, sort_keys=True).encode())
            continue
        sha.update(json.dumps(part.shape).encode())
        values = part.reshape(-1)
        for start in range(0, len(values), VALUES_PER_SLAB):
            sha.update(_portable_bytes(values[start : start + VALUES_PER_SLAB]))
    return sha.hexdigest()


def _portable_bytes(values: np.ndarray) -> memoryview:
    """Return little-endian bytes, with one bit pattern for NaN and one width for integers."""
    is_float = values.dtype.kind == "f"
    values = np.where(np.isnan(values), np.nan, values) if is_float else values.astype(np.int64)
    return values.astype(values.dtype.newbyteorder("<"), copy=False).data
