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
from xsoilcnn.samples.patches import Windows, merge


@dataclass(frozen=True)
class PatchScan:
    """Per (point, predictor): the centre's value, whether it is missing, and whether any of the window is.

    `kept` is what the keeper made of each fragment.
    """

    windows: Windows
    centres: np.ndarray
    missing: np.ndarray
    gaps: np.ndarray
    kept: list[Any]


def scan_patches(windows: Windows, predictors: Sequence[Predictor], keeper: Callable[..., Any] | None) -> PatchScan:
    centres, counts, kept = zip(*windows.map(partial(_inspect, tuple(predictors), keeper)), strict=True)
    values, present = merge(windows.shape[0], windows.fragments, centres), np.zeros(windows.shape[:2], np.int64)
    for points, count in zip(windows.fragments, counts, strict=True):
        present[points] += count
    gaps = present < windows.shape[-1] ** 2
    return PatchScan(windows, values, find_missing(values, predictors), gaps, list(kept))


def _inspect(
    predictors: Sequence[Predictor],
    keeper: Callable[..., Any] | None,
    index: int,
    fragment: np.ndarray,
    block: np.ndarray,
) -> tuple[Any, ...]:
    require_few_classes(predictors, block)
    present = (~find_missing(fragment, predictors)).sum(axis=(2, 3), dtype=np.int16)
    return centre_cells(fragment).copy(), present, keeper and keeper(index, fragment)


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
