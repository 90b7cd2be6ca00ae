"""The first read of the cube, which tells which points lie on data and where the others could move."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from xsoilcnn._core.checks import MAX_WINDOW
from xsoilcnn.cube.predictors import Predictor, find_complete, find_missing
from xsoilcnn.cube.tiles import centre_cells
from xsoilcnn.geo.grid import Grid, metres_per_unit
from xsoilcnn.samples.declarations import require_few_classes
from xsoilcnn.samples.patches import Windows, merge_fragments

# Takes a fragment's index and the fragment, in the task that cut it.
FragmentWriter = Callable[[int, np.ndarray], Any]


@dataclass(frozen=True)
class PatchScan:
    """What one read of the windows showed.

    Attributes
    ----------
    windows : Windows
        The windows that were read.
    centres : ndarray of shape (n_points, n_predictors)
        The values of their centre cells.
    is_missing, has_gaps : ndarray of shape (n_points, n_predictors)
        Whether the centre is missing, and whether any cell of the window is.
    written : list
        What the writer returned for each fragment.
    """

    windows: Windows
    centres: np.ndarray
    is_missing: np.ndarray
    has_gaps: np.ndarray
    written: list[Any]


def scan_patches(windows: Windows, predictors: Sequence[Predictor], writer: FragmentWriter | None = None) -> PatchScan:
    """Read the windows once, to find their missing values. A `writer` keeps them for later use."""
    n_points, n_predictors, size, _ = windows.shape
    results = windows.map_fragments(partial(_scan_fragment, tuple(predictors), writer))
    fragment_centres, fragment_counts, written = zip(*results, strict=True)

    centres = merge_fragments(n_points, windows.fragment_points, fragment_centres)
    n_present = np.zeros((n_points, n_predictors), np.int64)
    for points, counts in zip(windows.fragment_points, fragment_counts, strict=True):
        n_present[points] += counts
    return PatchScan(windows, centres, find_missing(centres, predictors), n_present < size**2, list(written))


def snap_to_data(
    stack: da.Array,
    grid: Grid,
    predictors: Sequence[Predictor],
    cells: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    radius: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's nearest complete cell within `radius` metres, and the distance to its centre.

    Cells have shape (n_points, 3): time step, row and column. A point with no such cell keeps its own, at distance 0.
    """
    steps, rows, columns = cells.T
    metres_north = metres_per_unit(grid.crs)
    metres_east = metres_north * (np.cos(np.radians(y)) if grid.crs.is_geographic else np.ones(len(y)))
    shortest_side = min(metres_north * grid.cell_height, metres_east.min() * grid.cell_width)
    reach = math.ceil(radius / shortest_side)
    if reach > MAX_WINDOW // 2:
        raise ValueError(
            f"snap_metres={radius:g} spans {reach} cells, and the limit is {MAX_WINDOW // 2}. "
            "Use a smaller radius: a cell that far away does not describe the profile."
        )

    windows = Windows(stack, cells, 2 * reach + 1, grid.wraps)
    fragments = windows.map_fragments(partial(_complete_cells, tuple(predictors)))
    is_complete = merge_fragments(len(x), windows.fragment_points, fragments) == 1

    offsets = np.arange(-reach, reach + 1)
    cell_x, cell_y = grid.centres(rows[:, None] + offsets, columns[:, None] + offsets)
    east = (cell_x - grid.wrap_longitude(x)[:, None]) * metres_east[:, None]
    north = (cell_y - y[:, None]) * metres_north
    distances = np.hypot(north[:, :, None], east[:, None, :])
    distances = np.where(is_complete, distances, np.inf).reshape(len(x), -1)

    down, across = np.divmod(distances.argmin(axis=1), len(offsets))
    nearest = np.column_stack([steps, rows + offsets[down], (columns + offsets[across]) % grid.columns])
    distance = distances.min(axis=1)
    is_moved = distance <= radius
    return np.where(is_moved[:, None], nearest, cells), np.where(is_moved, distance, 0.0)


def _scan_fragment(
    predictors: Sequence[Predictor], writer: FragmentWriter | None, index: int, fragment: np.ndarray, block: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Any]:
    """Return a fragment's centre cells, its counts of present cells, and what any `writer` made of it."""
    require_few_classes(predictors, block)
    n_present = (~find_missing(fragment, predictors)).sum(axis=(2, 3), dtype=np.int16)
    written = writer(index, fragment) if writer else None
    return centre_cells(fragment).copy(), n_present, written


def _complete_cells(predictors: Sequence[Predictor], index: int, fragment: np.ndarray, block: np.ndarray) -> np.ndarray:
    return find_complete(fragment, predictors)
