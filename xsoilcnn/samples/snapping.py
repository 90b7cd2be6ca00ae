"""Moving points that lie on missing data to the nearest complete cell."""

import math
from collections.abc import Sequence
from functools import partial

import dask.array as da
import numpy as np

from xsoilcnn._checks import MAX_WINDOW
from xsoilcnn.cube.grid import Grid, metres_per_unit
from xsoilcnn.cube.predictors import Predictor, find_complete
from xsoilcnn.samples.patches import Windows, merge


def snap(
    stack: da.Array,
    grid: Grid,
    predictors: Sequence[Predictor],
    cells: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    radius: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's nearest complete cell within `radius` metres, and the distance to its centre.

    Cells are (n, 3) of time, row and column. A point with no such cell keeps its own, at distance 0.
    """
    steps, rows, columns = cells.T
    north_scale = metres_per_unit(grid.crs)
    east_scale = north_scale * (np.cos(np.radians(y)) if grid.crs.is_geographic else np.ones(len(y)))
    reach = math.ceil(radius / min(north_scale * grid.cell_height, east_scale.min() * grid.cell_width))
    if reach > MAX_WINDOW // 2:
        raise ValueError(
            f"snap_metres={radius:g} spans {reach} cells, and the limit is {MAX_WINDOW // 2}. "
            "Use a smaller radius: a cell that far away does not describe the profile."
        )
    windows = Windows(stack, cells, 2 * reach + 1, grid.wraps)
    complete = merge(len(x), windows.fragments, windows.map(partial(_complete_cells, tuple(predictors)))) == 1
    offsets = np.arange(-reach, reach + 1)
    cell_x, cell_y = grid.centres(rows[:, None] + offsets, columns[:, None] + offsets)
    east = (cell_x - grid.own_longitude(x)[:, None]) * east_scale[:, None]
    north = (cell_y - y[:, None]) * north_scale
    distances = np.where(complete, np.hypot(north[:, :, None], east[:, None, :]), np.inf).reshape(len(x), -1)
    down, across = np.divmod(distances.argmin(axis=1), len(offsets))
    distance = distances.min(axis=1)
    moved = distance <= radius
    nearest = np.column_stack([steps, rows + offsets[down], (columns + offsets[across]) % grid.columns])
    return np.where(moved[:, None], nearest, cells), np.where(moved, distance, 0.0)


def _complete_cells(predictors: Sequence[Predictor], index: int, windows: np.ndarray, block: object) -> np.ndarray:
    return find_complete(windows, predictors)
