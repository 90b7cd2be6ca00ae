"""Window means of encoded cells, as (row, feature): all channels of the first window, then of the next."""

from collections.abc import Sequence

import numpy as np

from xsoilcnn._kernel import kernel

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
