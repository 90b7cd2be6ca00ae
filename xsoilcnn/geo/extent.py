"""The part of a grid that an `extent=` argument stands for."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from affine import Affine
from pyproj import Transformer

from xsoilcnn.geo.grid import Grid, GridSlice, transformer
from xsoilcnn.tables.files import read_shapes

ACCEPTED = "extent must be (west, south, east, north) in the cube's CRS, polygons, or a file of polygons"


@dataclass(frozen=True, eq=False)
class Area:
    """Polygons, in their own CRS. A cell belongs to them if its centre does.

    Centres are carried to the polygons, since polygons tear or fold when carried across a seam or a pole.
    """

    polygons: Any
    from_grid: Transformer
    in_degrees: bool

    def cells(self, transform: Affine, shape: tuple[int, ...]) -> np.ndarray:
        rows, columns = np.indices(shape) + 0.5
        return self.contains(transform.c + columns * transform.a, transform.f + rows * transform.e)

    def contains(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        import shapely

        x, y = self.from_grid.transform(x, y)
        inside, placed = np.zeros(x.shape, bool), np.isfinite(x + y)
        for turn in ((0, -360, 360) if self.in_degrees else (0,)) if placed.any() else ():
            own_x, own_y = x[placed] + turn, y[placed]
            # A private, small copy: prepared geometries cannot be shared between threads.
            nearby = shapely.clip_by_rect(
                self.polygons, own_x.min() - 1, own_y.min() - 1, own_x.max() + 1, own_y.max() + 1
            )
            if not nearby.is_empty:
                shapely.prepare(nearby)
                inside[placed] |= shapely.contains_xy(nearby, own_x, own_y)
        return inside


def resolve_extent(grid: Grid, extent: Any) -> tuple[GridSlice, Area | None]:
    """The cells round `extent`, and its polygons if it has any."""
    if extent is None:
        return GridSlice(0, 0, *grid.shape), None
    area = None
    if np.shape(extent) == (4,) and np.asarray(extent).dtype.kind in "iuf":
        rows, columns = _bounds_in_cells(grid, *np.asarray(extent, float))
    else:
        area, outline = _read_polygons(grid, extent)
        rows, columns = _polygons_in_cells(grid, area, *outline)
    (top, bottom), (left, right) = (
        (math.ceil(start - 0.5 - 1e-6), math.floor(end - 0.5 + 1e-6) + 1) for start, end in (rows, columns)
    )
    span = grid.clip(GridSlice(top, left, bottom - top, right - left))
    if span.rows <= 0 or span.columns <= 0:
        raise ValueError(f"The extent holds no cell of the cube, which has {grid}. An {ACCEPTED}.")
    return span, area


def _bounds_in_cells(grid: Grid, west: float, south: float, east: float, north: float) -> tuple[Any, Any]:
    """The range of rows and of columns, in fractions of cells."""
    own_west, _, own_east, _ = grid.bounds
    plausible = not grid.crs.is_geographic or max(abs(west), abs(east)) <= 360
    east += 360 * (grid.crs.is_geographic and east < west)
    if not (plausible and west < east and south < north and math.isfinite(west + south + east + north)):
        raise ValueError(f"{ACCEPTED}, not ({west:g}, {south:g}, {east:g}, {north:g}).")
    if grid.crs.is_geographic:
        turn = 360 * round((own_west + own_east - west - east) / 720)
        west, east = (west + turn, east + turn) if east - west < 360 - grid.cell_width else (own_west, own_east)
        if not grid.wraps and (west + 360 < own_east or east - 360 > own_west):
            raise ValueError("The extent takes in both ends of the cube, which do not meet. Map each side by itself.")
    return np.array([grid.north - north, grid.north - south]) / grid.cell_height, (
        np.array([west, east]) - own_west
    ) / grid.cell_width


def _read_polygons(grid: Grid, extent: Any) -> tuple[Area, tuple[np.ndarray, np.ndarray]]:
    """The area, and closely spaced points of its outline in the grid's CRS."""
    import shapely

    extent = read_shapes(extent, grid.crs, "polygons")
    shapes = getattr(extent, "geometry", None)
    if shapes is None or not len(shapes) or not shapes.dropna().geom_type.isin(["Polygon", "MultiPolygon"]).all():
        raise ValueError(f"{ACCEPTED}.")
    parts = shapely.get_parts(shapely.get_parts(shapes.make_valid().to_numpy()))
    whole, crs = shapely.union_all(parts[shapely.get_dimensions(parts) == 2]), shapes.crs
    area = Area(whole, transformer(grid.crs, crs), crs.is_geographic)
    outline = shapely.get_coordinates(shapely.segmentize(whole, whole.length / 20_000 or 1))
    x, y = transformer(crs, grid.crs).transform(outline[:, 0], outline[:, 1])
    return area, (grid.own_longitude(x), y)


def _polygons_in_cells(grid: Grid, area: Area, x: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
    """The ranges that hold the outline's points on the grid, and the grid's border cells within the area."""
    on_grid = grid.locate(x, y)[2]
    down, across = np.arange(grid.rows), np.arange(grid.columns)
    rows = np.r_[0 * across, 0 * across + grid.rows - 1, down, down]
    columns = np.r_[across, across, 0 * down, 0 * down + grid.columns - 1]
    border = area.contains(*grid.centres(rows, columns))
    rows = np.r_[rows[border] + 0.5, (grid.north - y[on_grid]) / grid.cell_height]
    columns = np.sort(np.r_[columns[border] + 0.5, (x[on_grid] - grid.west) / grid.cell_width])
    if not len(rows):
        return (0, 0), (0, 0)
    start, end, gaps = columns[0], columns[-1], np.diff(columns, prepend=columns[-1] - grid.columns)
    if grid.wraps and gaps.max() > max(2, grid.columns / 72) and (after := gaps.argmax()):
        # The shorter way round is across the seam.
        start, end = columns[after], columns[after - 1] + grid.columns
    return (rows.min(), rows.max()), (start, end)
