"""Signs that points are not where they were meant to be, above all that x and y are swapped."""

import logging
from collections.abc import Callable

import numpy as np
from pyproj import CRS

from xsoilcnn.geo.grid import Grid
from xsoilcnn.samples.points import Points
from xsoilcnn.tables.cells import row_name

logger = logging.getLogger(__name__)

# Points look swapped if this share of them is lost, and a swap would lose no more than this share of that number.
SUSPECT_LOSS, LOSS_AFTER_SWAP = 0.1, 0.25
# Fewer could be rescued by chance.
MIN_LOST = 5


def require_on_earth(points: Points) -> None:
    """Check points against their CRS alone, where there is no grid to hold them to."""
    x, y = np.abs(points.x), np.abs(points.y)
    if points.crs.is_geographic and (beyond := np.isfinite(x + y) & ((y > 90) | (x > 360))).any():
        first = beyond.argmax()
        finding = (
            f"{beyond.sum()} point(s), such as ({points.x[first]:g}, {points.y[first]:g}) in "
            f"{row_name(points.table, points.table.index[first])}, are not on the Earth in {points.crs.name}"
        )
        if (x[beyond] <= 90).all() and (y[beyond] <= 360).all():
            raise ValueError(f"{finding}: latitudes end at 90. {swap_advice(points)}")
        raise ValueError(f"{finding}. Correct them or, if they are not degrees, give their CRS with crs=.")
    if (area := points.crs.area_of_use) and area.west < area.east:
        warn_if_swapped(points, area.bounds, CRS(4326), f"the area that {points.crs.name} is made for")


def warn_if_swapped(points: Points, bounds: tuple[float, ...], crs: CRS, place: str) -> None:
    """Warn if most points would lie within `bounds` only after a swap. They may rightly lie elsewhere."""

    def inside(own: Points) -> int:
        own, (west, south, east, north) = own.to_crs(crs), bounds
        return int(np.sum((own.x >= west) & (own.x <= east) & (own.y >= south) & (own.y <= north)))

    placed, given = np.isfinite(points.x + points.y).sum(), inside(points)
    if given < placed / 2 and (swapped := inside(points.swapped)) > max(placed / 2, 2 * given):
        logger.warning(
            "%d of %d points lie in %s, and %d would with x and y exchanged. %s",
            *(given, placed, place, swapped, swap_advice(points)),
        )


def require_unswapped_on_grid(points: Points, grid: Grid, inside: np.ndarray) -> None:
    """Refuse points that fit the grid far better when swapped, and warn of single rows that do."""
    placed = np.isfinite(points.x + points.y)
    if not (lost := placed & ~inside).any():
        return
    fits = _swapped_cells(points, grid)[2]
    if _is_clearly_better(placed, inside, fits) or (not inside.any() and fits.sum() >= placed.sum() / 2):
        raise _swapped_error(points, "on the cube's grid", placed, inside, fits)
    if (rescued := lost & fits).sum() >= lost.sum() / 2 or fits.sum() > inside.sum():
        logger.warning(
            "%d points off the grid, such as %s, would be on it with x and y exchanged, so they look swapped.",
            *(rescued.sum(), row_name(points.table, points.table.index[rescued.argmax()])),
        )


def require_unswapped_on_data(
    points: Points, grid: Grid, examined: np.ndarray, complete: np.ndarray, has_data: Callable[..., np.ndarray]
) -> None:
    """A world grid, or one on the diagonal, holds points either way round. Swapped ones then fall in the sea.

    `complete` marks the `examined` points that have data, and `has_data(which, rows, columns)` looks up other cells.
    """
    rows, columns, fits = _swapped_cells(points, grid)
    if not _is_clearly_better(examined, complete, fits):
        return
    fits &= examined
    fits[fits] = has_data(fits, rows[fits], columns[fits])
    if _is_clearly_better(examined, complete, fits):
        raise _swapped_error(points, "on cells with data", examined, complete, fits)


def describe_misplacement(points: Points, grid: Grid) -> str:
    first = np.argmax(np.isfinite(points.x + points.y))
    return (
        f"One point is at ({points.x[first]:g}, {points.y[first]:g}) in {points.crs.name}, and the cube has "
        f"{grid}. Check crs=, and that x and y are not swapped."
    )


def swap_advice(points: Points) -> str:
    subject = "Longitude and latitude" if points.crs.is_geographic else "Easting and northing"
    if points.columns is None:
        return (
            f"{subject} look swapped in the geometry. Exchange them with 'Swap X and Y coordinates' in QGIS, or "
            "points.set_geometry(points.geometry.transform(lambda xy: xy[:, ::-1]))."
        )
    x, y = points.columns
    return f"{subject} look swapped. Exchange the two columns, or pass x={y!r}, y={x!r}."


def _swapped_cells(points: Points, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    swapped = points.swapped.to_crs(grid.crs)
    return grid.locate(swapped.x, swapped.y)


def _is_clearly_better(among: np.ndarray, given: np.ndarray, swapped: np.ndarray) -> bool:
    lost, lost_swapped = np.sum(among & ~given), np.sum(among & ~swapped)
    return bool(lost >= max(MIN_LOST, SUSPECT_LOSS * among.sum()) and lost_swapped <= LOSS_AFTER_SWAP * lost)


def _swapped_error(points: Points, place: str, among: np.ndarray, given: np.ndarray, swapped: np.ndarray) -> ValueError:
    return ValueError(
        f"{np.sum(among & given)} of {among.sum()} points lie {place}, and {np.sum(among & swapped)} would with x and "
        f"y exchanged. {swap_advice(points)}"
        + (f" If they are right, remove the points that are not {place}." if (among & given).any() else "")
    )
