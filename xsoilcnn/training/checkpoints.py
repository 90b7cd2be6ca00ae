"""The files that keep the results of training, so that a later call need not train again.

Runs and refits both store through here. A file holds named arrays as safetensors, with a checksum. A damaged file
counts as absent, since whatever it held can be trained again.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from xsoilcnn._core.formats import digest
from xsoilcnn._core.storage import Location

logger = logging.getLogger(__name__)

# safetensors has no checksum of its own, so one is stored as a further array.
CHECKSUM_KEY = "xsoilcnn_checksum"


def write_checkpoint(file: Location, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays` to `file`, whole or not at all."""
    contiguous = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    file.write(safetensors.numpy.save(contiguous | {CHECKSUM_KEY: _checksum(contiguous)}))


def read_checkpoint(file: Location) -> dict[str, np.ndarray] | None:
    """Return the arrays in `file`, or None if it is absent or damaged."""
    content = file.read()
    if content is None:
        return None
    with suppress(SafetensorError, KeyError):
        arrays = safetensors.numpy.load(content)
        stored_checksum = arrays.pop(CHECKSUM_KEY)
        if np.array_equal(stored_checksum, _checksum(arrays)):
            return arrays
    logger.warning("%s is cut short or altered, so its unit is trained again.", file)
    return None


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the digest of the arrays and their names, as an array of bytes."""
    names_and_values: list[object] = []
    for name in sorted(arrays):
        names_and_values += [name, arrays[name]]
    return np.frombuffer(bytes.fromhex(digest(*names_and_values)), np.uint8)
