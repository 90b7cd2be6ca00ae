"""What a model family is given: patches to learn from, tiles to predict, and the window means of both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from affine import Affine
from pyproj import Transformer

from xsoilcnn._core.compute import CPU, Hardware, kernel
from xsoilcnn.cube.encoding import Channel, Encoding
from xsoilcnn.geo.grid import cell_centres
from xsoilcnn.samples.patch_source import InMemoryPatches, PatchSource

# The sides, in cells, of a near, a middling and a wide window.
CONTEXT_WINDOWS = (3, 9, 31)
# Patches are encoded this many cells at a time, so that no encoded copy of them all is held.
CELLS_PER_BATCH = 2**15


@dataclass(frozen=True, eq=False)
class Patches:
    """The patches of some samples, which a learner encodes a batch at a time.

    All folds and seeds share one source of raw patches, and none holds an encoded copy of it.

    Attributes
    ----------
    source : PatchSource or ndarray of shape (n_samples, n_predictors, window, window)
        The raw patches of all samples.
    all_coordinates : ndarray of shape (n_samples, 2)
        The x and y of all samples, in the model's CRS.
    rows : ndarray of shape (n_rows,)
        The positions, among all samples, of these patches.
    encoding : Encoding
        How raw predictors become channels.
    device : str
        Where a network should compute, such as "cpu" or "cuda".
    on_sphere : bool
        Whether the coordinates are degrees.
    kept : ndarray or None
        The positions of the encoding's channels that are used, if not all are.
    known_means : tuple or None
        The windows and the result of an earlier call of `means`.
    """

    source: PatchSource | np.ndarray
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
    def _patch_source(self) -> PatchSource:
        return InMemoryPatches(self.source) if isinstance(self.source, np.ndarray) else self.source

    @property
    def raw(self) -> np.ndarray:
        """The raw patches of all samples, not only of `rows`, as ``(n_samples, n_predictors, window, window)``.

        This loads patches that are not in memory, so prefer `take` and `batches`.
        """
        source = self._patch_source
        return source.read(slice(None), source.window)

    @property
    def channels(self) -> Sequence[Channel]:
        """The channels of the encoding, or those of them that are `kept`."""
        channels = self.encoding.channels
        if self.kept is None:
            return channels
        return [channels[position] for position in self.kept]

    @property
    def n_channels(self) -> int:
        """The number of `channels`."""
        return len(self.channels)

    @property
    def coordinates(self) -> np.ndarray:
        """The x and y of each row, of shape ``(n_rows, 2)``."""
        return self.all_coordinates[self.rows]

    def take(self, positions: np.ndarray | slice, window: int) -> np.ndarray:
        """Encode some of the rows.

        Parameters
        ----------
        positions : ndarray or slice
            Which rows, counted among these patches.
        window : int
            The odd side, in cells, to crop each patch to.

        Returns
        -------
        ndarray of shape (n_positions, window, window, n_channels)
            The float32 channels. A missing cell is exactly 0.
        """
        cells = self._patch_source.encode(self.encoding, self.rows[positions], window)
        return cells if self.kept is None else cells.take(self.kept, axis=-1)

    @staticmethod
    def rows_per_batch(window: int) -> int:
        """Return how many rows `batches` encodes at a time.

        Parameters
        ----------
        window : int
            The side of the patches, in cells.

        Returns
        -------
        int
            At least 1.
        """
        return max(1, CELLS_PER_BATCH // window**2)

    def batches(self, window: int) -> Iterator[np.ndarray]:
        """Encode all rows in order, a few at a time.

        Parameters
        ----------
        window : int
            The odd side, in cells, to crop each patch to.

        Yields
        ------
        ndarray of shape (n_batch_rows, window, window, n_channels)
            The next rows, as `take` returns them.
        """
        step = self.rows_per_batch(window)
        for start in range(0, len(self), step):
            yield self.take(slice(start, start + step), window)

    def means(self, windows: tuple[int, ...]) -> np.ndarray:
        """Return the mean of each channel over each window, leaving out missing cells.

        Parameters
        ----------
        windows : tuple of int
            Odd sides in cells, smallest first.

        Returns
        -------
        ndarray of shape (n_rows, n_windows * n_channels)
            All channels for the first window, then all for the second, and so on.
        """
        if self.known_means is not None:
            known_windows, means = self.known_means
            if known_windows == windows:
                return means
        return np.concatenate([patch_means(batch, windows) for batch in self.batches(windows[-1])])

    def with_means(self, windows: tuple[int, ...]) -> Self:
        """Compute the `means` once, for several learners or subsets to share.

        Parameters
        ----------
        windows : tuple of int
            Odd sides in cells, smallest first.

        Returns
        -------
        Patches
            The same patches, which remember those means.
        """
        return replace(self, known_means=(windows, self.means(windows)))

    def select_channels(self, channels: np.ndarray) -> Self:
        """Keep only some of the channels. `keeping` is another name for this method.

        Parameters
        ----------
        channels : ndarray of int
            Positions in `channels`.

        Returns
        -------
        Patches
            The same rows, with those channels in that order.
        """
        kept = channels if self.kept is None else self.kept[channels]
        if self.known_means is None:
            return replace(self, kept=kept)
        windows, means = self.known_means
        by_window = means.reshape(len(self), -1, self.n_channels)
        kept_means = by_window[..., channels].reshape(len(self), -1)
        return replace(self, kept=kept, known_means=(windows, kept_means))

    keeping = select_channels

    def subset(self, positions: np.ndarray) -> Self:
        """Keep only some of the rows.

        Parameters
        ----------
        positions : ndarray
            Which rows, counted among these patches.

        Returns
        -------
        Patches
            Those rows. No patch is copied.
        """
        rows = self.rows[positions]
        if self.known_means is None:
            return replace(self, rows=rows)
        windows, means = self.known_means
        return replace(self, rows=rows, known_means=(windows, means[positions]))


@dataclass(frozen=True, eq=False)
class Tile:
    """A rectangle of a map's cells, encoded, with the halo that their windows reach into.

    Attributes
    ----------
    channels : ndarray of shape (height + 2 * halo, width + 2 * halo, n_channels)
        The encoded cells. A missing cell is exactly 0.
    valid : ndarray of shape (height, width)
        Which of the tile's own cells, without the halo, are to be predicted.
    transform : affine.Affine
        From the column and row of the tile's own cells, without the halo, to the cube's CRS.
    hardware : Hardware
        The `device` and `precision` at which a network should compute.
    to_model : pyproj.Transformer or None
        From the cube's CRS to the model's, if they differ.
    """

    channels: np.ndarray
    valid: np.ndarray
    transform: Affine
    hardware: Hardware = CPU
    to_model: Transformer | None = None

    @property
    def halo(self) -> int:
        """The width of the halo, in cells."""
        return (len(self.channels) - len(self.valid)) // 2

    @property
    def coordinates(self) -> np.ndarray:
        """The centres of the valid cells in the model's CRS, of shape ``(n_valid, 2)``."""
        rows, columns = np.nonzero(self.valid)
        x, y = cell_centres(self.transform, rows, columns)
        if self.to_model is not None:
            x, y = self.to_model.transform(x, y)
        return np.column_stack([x, y])

    def windows(self, window: int) -> np.ndarray:
        """Return a view of the patch around each of the tile's own cells, laid out as by `Patches.take`.

        Parameters
        ----------
        window : int
            The odd side of the patches, up to the largest of the family's `used_windows`.

        Returns
        -------
        ndarray of shape (height, width, window, window, n_channels)
            A read-only view, which takes no memory until it is indexed, as with ``[tile.valid]``.
        """
        margin = self.halo - window // 2
        if margin < 0:
            raise ValueError(f"A window of {window} is wider than this tile's halo allows. List it in used_windows.")
        height, width = self.valid.shape
        views = np.lib.stride_tricks.sliding_window_view(self.channels, (window, window), axis=(0, 1))
        return np.moveaxis(views[margin : margin + height, margin : margin + width], 2, -1)


def context_windows(widest: int) -> tuple[int, ...]:
    """Return a near, a middling and a wide window, none of them wider than `widest`.

    >>> context_windows(99), context_windows(20), context_windows(5)
    ((3, 9, 31), (3, 9, 19), (3, 5))
    """
    widest_odd = widest if widest % 2 else widest - 1
    return tuple(sorted({min(window, widest_odd) for window in CONTEXT_WINDOWS}))


def patch_means(patches: np.ndarray, windows: Sequence[int]) -> np.ndarray:
    """Return the window means around the centre of each patch, laid out as by `Patches.means`.

    `patches` has the shape ``(n_rows, side, side, n_channels)``, and is at least as wide as the largest window.
    """
    margin = (patches.shape[1] - windows[-1]) // 2
    return _window_means(patches, np.full((1, 2), margin), np.array(windows))


def cell_means(channels: np.ndarray, cells: np.ndarray, windows: Sequence[int], halo: int) -> np.ndarray:
    """Return the window means round some `cells` of a tile's `channels`, laid out as by `Patches.means`.

    `cells` holds rows and columns, not counting the `halo`, in row-major order. Its shape is ``(n_cells, 2)``.
    """
    corners = np.ascontiguousarray(cells + halo - windows[-1] // 2)
    return _window_means(channels[None], corners, np.array(windows))


@kernel
def _window_means(cells: np.ndarray, corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Average the cells that are not missing over concentric windows of these `sizes`.

    `cells` has the shape ``(n_images, height, width, n_channels)``, and `corners` holds the top and left of the largest
    window for each place in an image. Patches and tiles add in the same order, so that a tree cannot branch
    differently on their rounding.
    """
    width = cells.shape[2]
    n_channels = cells.shape[3]
    table = np.empty((len(cells) * len(corners), len(sizes) * n_channels), np.float32)
    column_sums = np.empty((width, n_channels))
    column_counts = np.empty((width, n_channels))
    total = np.empty(n_channels)
    count = np.empty(n_channels)
    for n in range(len(cells)):
        for s in range(len(sizes)):
            size = sizes[s]
            margin = (sizes[-1] - size) // 2
            # Neighbours in a row share most of their columns, so each column's sum is kept with the row it is for.
            summed_for_row = np.full(width, -1)
            for i in range(len(corners)):
                top = corners[i, 0] + margin
                left = corners[i, 1] + margin
                total[:] = 0
                count[:] = 0
                for x in range(left, left + size):
                    sums = column_sums[x]
                    counts = column_counts[x]
                    if summed_for_row[x] != top:
                        summed_for_row[x] = top
                        sums[:] = 0
                        counts[:] = 0
                        for y in range(top, top + size):
                            cell = cells[n, y, x]
                            for c in range(n_channels):
                                sums[c] += cell[c]
                                counts[c] += cell[c] != 0
                    for c in range(n_channels):
                        total[c] += sums[c]
                        count[c] += counts[c]
                for c in range(n_channels):
                    table[n * len(corners) + i, s * n_channels + c] = total[c] / max(count[c], 1)
    return table
