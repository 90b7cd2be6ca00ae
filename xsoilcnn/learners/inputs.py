"""What a family is given: patches to learn from, tiles to predict, and their window means."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from affine import Affine
from pyproj import Transformer

from xsoilcnn._core.compute import CPU, Hardware, kernel
from xsoilcnn.cube.encoding import Channel, Encoding

CONTEXT_WINDOWS = (3, 9, 31)


def context_windows(widest: int) -> tuple[int, ...]:
    """A near, a middling and a wide window, as far as `widest` allows.

    >>> context_windows(99), context_windows(20), context_windows(5)
    ((3, 9, 31), (3, 9, 19), (3, 5))
    """
    return tuple(sorted({min(window, widest - 1 + widest % 2) for window in CONTEXT_WINDOWS}))


def patch_means(patches: np.ndarray, windows: Sequence[int]) -> np.ndarray:
    """For (row, y, x, channel) `patches` as wide as the largest window, or wider."""
    return _window_means(patches, np.full((1, 2), (patches.shape[1] - windows[-1]) // 2), np.array(windows))


def cell_means(channels: np.ndarray, cells: np.ndarray, windows: Sequence[int], halo: int) -> np.ndarray:
    """For the (n, 2) `cells`, in row-major order, inside the `halo` of (y, x, channel)."""
    return _window_means(channels[None], np.ascontiguousarray(cells + halo - windows[-1] // 2), np.array(windows))


@kernel
def _window_means(cells: np.ndarray, corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Means of the cells that are not filled, for each (n, y, x, channel) and each corner of its largest window.

    Patches and tiles add in the same order, so that a tree cannot branch differently on their rounding.
    """
    depth, width = cells.shape[3], cells.shape[2]
    table = np.empty((len(cells) * len(corners), len(sizes) * depth), np.float32)
    column_sums, column_counts = np.empty((width, depth)), np.empty((width, depth))
    total, count = np.empty(depth), np.empty(depth)
    for n in range(len(cells)):
        for s in range(len(sizes)):
            size, margin = sizes[s], (sizes[-1] - sizes[s]) // 2
            summed_for_row = np.full(width, -1)
            for i in range(len(corners)):
                top, left = corners[i, 0] + margin, corners[i, 1] + margin
                total[:], count[:] = 0, 0
                for x in range(left, left + size):
                    sums, counts = column_sums[x], column_counts[x]
                    if summed_for_row[x] != top:
                        summed_for_row[x], sums[:], counts[:] = top, 0, 0
                        for y in range(top, top + size):
                            cell = cells[n, y, x]
                            for c in range(depth):
                                sums[c] += cell[c]
                                counts[c] += cell[c] != 0
                    for c in range(depth):
                        total[c] += sums[c]
                        count[c] += counts[c]
                for c in range(depth):
                    table[n * len(corners) + i, s * depth + c] = total[c] / max(count[c], 1)
    return table


CELLS_PER_BATCH = 2**15


@dataclass(frozen=True, eq=False)
class Patches:
    """Some `rows` of raw (sample, predictor, y, x) patches, encoded on demand.

    All folds and seeds share one raw array, and none holds an encoded copy of it. A network computes on `device`.
    Coordinates are in the model's CRS, and `on_sphere` says if those are degrees.
    """

    raw: np.ndarray
    all_coordinates: np.ndarray
    rows: np.ndarray
    encoding: Encoding
    device: str = "cpu"
    on_sphere: bool = False
    kept: np.ndarray | None = None
    known_means: tuple[tuple[int, ...], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def channels(self) -> Sequence[Channel]:
        """The encoding's, or those of them that are `kept`."""
        every = self.encoding.channels
        return every if self.kept is None else [every[position] for position in self.kept]

    @property
    def n_channels(self) -> int:
        return len(self.channels)

    @property
    def coordinates(self) -> np.ndarray:
        """(row, 2): x and y."""
        return self.all_coordinates[self.rows]

    def take(self, positions: np.ndarray | slice, window: int) -> np.ndarray:
        """Encode some rows as (row, y, x, channel), cropped to `window`."""
        cells = self.encoding.encode(self.raw, self.rows[positions], (self.raw.shape[-1] - window) // 2)
        return cells if self.kept is None else cells.take(self.kept, axis=-1)

    @staticmethod
    def rows_per_batch(window: int) -> int:
        return max(1, CELLS_PER_BATCH // window**2)

    def batches(self, window: int) -> Iterator[np.ndarray]:
        """Encode all rows, a few at a time."""
        step = self.rows_per_batch(window)
        return (self.take(slice(start, start + step), window) for start in range(0, len(self), step))

    def means(self, windows: tuple[int, ...]) -> np.ndarray:
        """(row, feature): every channel's mean over the first window, then over the second, and so on."""
        if self.known_means and self.known_means[0] == windows:
            return self.known_means[1]
        return np.concatenate([patch_means(batch, windows) for batch in self.batches(windows[-1])])

    def with_means(self, windows: tuple[int, ...]) -> Self:
        """The same patches, which remember their `means`."""
        return replace(self, known_means=(windows, self.means(windows)))

    def keeping(self, channels: np.ndarray) -> Self:
        """With only some of the encoding's `channels`."""
        known = self.known_means and (
            self.known_means[0],
            self.known_means[1].reshape(len(self), -1, self.n_channels)[..., channels].reshape(len(self), -1),
        )
        return replace(self, kept=channels, known_means=known)

    def subset(self, positions: np.ndarray) -> Self:
        known = self.known_means and (self.known_means[0], self.known_means[1][positions])
        return replace(self, rows=self.rows[positions], known_means=known)


@dataclass(frozen=True, eq=False)
class Tile:
    """Encoded (y, x, channel) cells with their halo. `valid` and `transform` cover the inside only.

    `to_model` leads from the cube's CRS to the model's, if they differ.
    """

    channels: np.ndarray
    valid: np.ndarray
    transform: Affine
    hardware: Hardware = CPU
    to_model: Transformer | None = None

    @property
    def halo(self) -> int:
        return (len(self.channels) - len(self.valid)) // 2

    @property
    def coordinates(self) -> np.ndarray:
        """(cell, 2): the centres of the valid cells, in the model's CRS."""
        (rows, columns), place = np.nonzero(self.valid), self.transform
        centres = np.column_stack([place.c + (columns + 0.5) * place.a, place.f + (rows + 0.5) * place.e])
        return centres if self.to_model is None else np.column_stack(self.to_model.transform(*centres.T))
