"""Signs that points are not where they were meant to be, above all that x and y are swapped."""

from collections.abc import Callable

import numpy as np
from pyproj import CRS

from xsoilcnn._core.warnings import warn_user
from xsoilcnn.geo.grid import Grid
from xsoilcnn.samples.points import Points
from xsoilcnn.tables.cells import row_name

# Points look swapped if at least this share of them is lost,
MIN_LOST_SHARE = 0.1
# and at least this many, since fewer could be rescued by chance,
MIN_LOST_POINTS = 5
# and a swap would lose no more than this share of that number.
MAX_LOSS_AFTER_SWAP = 0.25


def require_on_earth(points: Points) -> None:
    """Check points against their CRS alone, where there is no grid to hold them to."""
    if points.crs.is_geographic:
        _require_valid_degrees(points)
    area = points.crs.area_of_use
    if area and area.west < area.east:
        warn_if_swapped(points, area.bounds, CRS(4326), f"the area that {points.crs.name} is made for")


def warn_if_swapped(points: Points, bounds: tuple[float, ...], crs: CRS, place: str) -> None:
    """Warn if most points would lie within `bounds` only after a swap. They may rightly lie elsewhere.

    `bounds` are in `crs`, and `place` is what the message calls them.
    """
    n_points = _has_coordinates(points).sum()
    n_inside = _count_inside(points, bounds, crs)
    if n_inside >= n_points / 2:
        return
    n_inside_swapped = _count_inside(points.swapped, bounds, crs)
    if n_inside_swapped > max(n_points / 2, 2 * n_inside):
        warn_user(
            f"{n_inside} of {n_points} points lie in {place}, and {n_inside_swapped} would with x and y exchanged. "
            f"{_swap_advice(points)}"
        )


def require_unswapped_on_grid(points: Points, grid: Grid, is_inside: np.ndarray) -> None:
    """Refuse points that fit the grid far better when swapped, and warn of single rows that do."""
    has_coordinates = _has_coordinates(points)
    is_lost = has_coordinates & ~is_inside
    if not is_lost.any():
        return
    _, _, is_inside_swapped = _locate_swapped(points, grid)
    fit_only_swapped = not is_inside.any() and is_inside_swapped.sum() >= has_coordinates.sum() / 2
    if fit_only_swapped or _is_swap_clearly_better(has_coordinates, is_inside, is_inside_swapped):
        raise _swapped_error(points, "on the cube's grid", has_coordinates, is_inside, is_inside_swapped)

    is_rescued = is_lost & is_inside_swapped
    if is_rescued.sum() >= is_lost.sum() / 2 or is_inside_swapped.sum() > is_inside.sum():
        warn_user(
            f"{is_rescued.sum()} points off the grid, such as "
            f"{row_name(points.table, points.table.index[is_rescued.argmax()])}, would be on it with x and y "
            "exchanged, so they look swapped."
        )


def require_unswapped_on_data(
    points: Points, grid: Grid, is_scanned: np.ndarray, is_complete: np.ndarray, has_data: Callable[..., np.ndarray]
) -> None:
    """Refuse points that lie on data far more often when swapped.

    A world grid, or one on the diagonal, holds points either way round. Swapped ones then fall in the sea.
    `is_complete` marks those of the scanned points that have data. ``has_data(which, rows, columns)`` reads other
    cells for the points in the mask `which`.
    """
    rows, columns, is_inside_swapped = _locate_swapped(points, grid)
    # The cube is read only if a swap could win with data in every cell.
    if not _is_swap_clearly_better(is_scanned, is_complete, is_inside_swapped):
        return
    which = is_inside_swapped & is_scanned
    is_complete_swapped = np.zeros_like(which)
    is_complete_swapped[which] = has_data(which, rows[which], columns[which])
    if _is_swap_clearly_better(is_scanned, is_complete, is_complete_swapped):
        raise _swapped_error(points, "on cells with data", is_scanned, is_complete, is_complete_swapped)


def describe_misplacement(points: Points, grid: Grid) -> str:
    """Return advice for when no point lies on the grid."""
    first = _has_coordinates(points).argmax()
    return (
        f"One point is at ({points.x[first]:g}, {points.y[first]:g}) in {points.crs.name}, and the cube has "
        f"{grid}. Check crs=, and that x and y are not swapped."
    )


def _has_coordinates(points: Points) -> np.ndarray:
    return np.isfinite(points.x + points.y)


def _require_valid_degrees(points: Points) -> None:
    x, y = np.abs(points.x), np.abs(points.y)
    is_beyond = np.isfinite(x + y) & ((y > 90) | (x > 360))
    if not is_beyond.any():
        return
    first = is_beyond.argmax()
    finding = (
        f"{is_beyond.sum()} point(s), such as ({points.x[first]:g}, {points.y[first]:g}) in "
        f"{row_name(points.table, points.table.index[first])}, are not on the Earth in {points.crs.name}"
    )
    if (x[is_beyond] <= 90).all() and (y[is_beyond] <= 360).all():
        raise ValueError(f"{finding}: latitudes end at 90. {_swap_advice(points)}")
    raise ValueError(f"{finding}. Correct them or, if they are not degrees, give their CRS with crs=.")


def _count_inside(points: Points, bounds: tuple[float, ...], crs: CRS) -> int:
    west, south, east, north = bounds
    projected = points.to_crs(crs)
    x, y = projected.x, projected.y
    return int(np.sum((x >= west) & (x <= east) & (y >= south) & (y <= north)))


def _locate_swapped(points: Points, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    swapped = points.swapped.to_crs(grid.crs)
    return grid.locate(swapped.x, swapped.y)


def _is_swap_clearly_better(among: np.ndarray, fits: np.ndarray, fits_swapped: np.ndarray) -> bool:
    """Compare two masks of the points that fit, over the points in the mask `among`."""
    n_lost = np.sum(among & ~fits)
    n_lost_swapped = np.sum(among & ~fits_swapped)
    are_many_lost = n_lost >= max(MIN_LOST_POINTS, MIN_LOST_SHARE * among.sum())
    return bool(are_many_lost and n_lost_swapped <= MAX_LOSS_AFTER_SWAP * n_lost)


def _swapped_error(
    points: Points, place: str, among: np.ndarray, fits: np.ndarray, fits_swapped: np.ndarray
) -> ValueError:
    n_fitting = np.sum(among & fits)
    message = (
        f"{n_fitting} of {among.sum()} points lie {place}, and {np.sum(among & fits_swapped)} would with x and "
        f"y exchanged. {_swap_advice(points)}"
    )
    if n_fitting:
        message += f" If they are right, remove the points that are not {place}."
    return ValueError(message)


def _swap_advice(points: Points) -> str:
    subject = "Longitude and latitude" if points.crs.is_geographic else "Easting and northing"
    if points.columns is None:
        return (
            f"{subject} look swapped in the geometry. Exchange them with 'Swap X and Y coordinates' in QGIS, or "
            "points.set_geometry(points.geometry.transform(lambda xy: xy[:, ::-1]))."
        )
    x, y = points.columns
    return f"{subject} look swapped. Exchange the two columns, or pass x={y!r}, y={x!r}."
