"""Where training and importance get the raw patches of their samples from.

They see only a `PatchSource`, so patches that do not fit in memory need only another subclass.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from xsoilcnn._core.formats import VALUES_PER_SLAB
from xsoilcnn._core.workers import Caching
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.cube.tiles import central_slice

# Positions among the samples, in any order and possibly repeated, or a slice of them.
Rows = np.ndarray | slice


class PatchSource(Caching, ABC):
    """The raw float32 patches of all samples, which are read some rows at a time.

    A subclass gives `shape`, `read` and `select_predictors`. It must be safe to read from several threads, and is
    pickled once for each worker of a cluster.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """``(n_samples, n_predictors, window, window)``."""

    @abstractmethod
    def read(self, rows: Rows, window: int) -> np.ndarray:
        """Return the central `window` cells of some patches, of shape ``(n_rows, n_predictors, window, window)``.

        For an array of `rows` the result is the caller's to change. For a slice it may be a view.
        """

    @abstractmethod
    def select_predictors(self, positions: Sequence[int]) -> "PatchSource":
        """Return a source with only the predictors at these `positions`."""

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def window(self) -> int:
        """The side of the patches, in cells."""
        return self.shape[-1]

    @cached_property
    def centres(self) -> np.ndarray:
        """The raw values of the centre cells, of shape ``(n_samples, n_predictors)``."""
        return np.ascontiguousarray(self.read(slice(None), 1)[:, :, 0, 0])

    def encode(self, encoding: Encoding, rows: np.ndarray, window: int) -> np.ndarray:
        """Return some patches as a model sees them, of shape ``(n_rows, window, window, n_channels)``."""
        return encoding.encode(self.read(rows, window))

    def digest(self, *others: Any) -> str:
        """Return ``_core.formats.digest(all_patches, *others)``, without holding all the patches at once.

        Stored runs hold this digest, so it must not depend on where the patches lie.
        """
        sha = hashlib.sha256(json.dumps(self.shape).encode())
        for slab in self._slabs():
            sha.update(_portable_bytes(slab))
        for part in others:
            is_array = isinstance(part, np.ndarray)
            sha.update(json.dumps(part.shape if is_array else part, sort_keys=True).encode())
            if is_array:
                sha.update(_portable_bytes(part))
        return sha.hexdigest()

    def _slabs(self) -> Iterator[np.ndarray]:
        """Yield all the patches in order, a few megabytes at a time."""
        values_per_row = self.shape[1] * self.window**2
        step = max(1, VALUES_PER_SLAB // values_per_row)
        for start in range(0, len(self), step):
            yield self.read(slice(start, start + step), self.window)


class InMemoryPatches(PatchSource):
    """Patches in one `array` of shape ``(n_samples, n_predictors, window, window)``, which all threads share."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    def read(self, rows: Rows, window: int) -> np.ndarray:
        crop = central_slice(self.window, window)
        return self._array[rows, :, crop, crop]

    def select_predictors(self, positions: Sequence[int]) -> "InMemoryPatches":
        return InMemoryPatches(self._array.take(positions, axis=1))

    def encode(self, encoding: Encoding, rows: np.ndarray, window: int) -> np.ndarray:
        # Every batch of every epoch comes through here, so the kernel picks the rows and crops them without a copy.
        margin = (self.window - window) // 2
        return encoding.encode(self._array, rows, margin)


def _portable_bytes(values: np.ndarray) -> memoryview:
    """Return the bytes of `values` with one width for integers, one bit pattern for NaN, and one byte order."""
    flat = values.reshape(-1)
    plain = np.where(np.isnan(flat), np.nan, flat) if flat.dtype.kind == "f" else flat.astype(np.int64)
    return plain.astype(plain.dtype.newbyteorder("<"), copy=False).data
