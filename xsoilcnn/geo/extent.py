"""The part of a grid that an `extent=` argument selects."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from affine import Affine
from pyproj import Transformer

from xsoilcnn.geo.grid import EDGE_TOLERANCE, LONGITUDE_SHIFTS, Grid, GridSlice, cell_centres, transformer
from xsoilcnn.tables.files import read_shapes

# Where something starts and ends along the rows or the columns, in fractions of cells from the grid's corner.
Range = tuple[float, float]

EXTENT_FORMS = "extent must be (west, south, east, north) in the cube's CRS, polygons, or a file of polygons"
# An outline is cut into at least so many segments, so that it keeps its course in the grid's CRS.
N_OUTLINE_SEGMENTS = 20_000
# On a global grid, a narrower gap between the points of an outline is no sign that the polygons end there.
MIN_GAP_CELLS = 2
MIN_GAP_DEGREES = 5


@dataclass(frozen=True, eq=False)
class Area:
    """Polygons in their own CRS. A cell belongs to them if its centre does.

    The centres are transformed to the polygons' CRS, since polygons tear or fold across a seam or a pole.

    Attributes
    ----------
    polygons
        Their union, as one shapely geometry.
    from_grid
        The transformer from the grid's CRS to theirs.
    is_geographic
        Whether their CRS is in degrees.
    """

    polygons: Any
    from_grid: Transformer
    is_geographic: bool

    def cell_mask(self, transform: Affine, shape: tuple[int, ...]) -> np.ndarray:
        """Mark the cells that belong to the polygons, in a block of this `shape` that `transform` places."""
        rows, columns = np.indices(shape)
        return self.contains(*cell_centres(transform, rows, columns))

    def contains(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Mark the points, in the grid's CRS, that lie in the polygons."""
        x, y = self.from_grid.transform(x, y)
        is_inside = np.zeros(x.shape, bool)
        is_finite = np.isfinite(x + y)
        if not is_finite.any():
            return is_inside
        shifts = LONGITUDE_SHIFTS if self.is_geographic else (0,)
        for shift in shifts:
            is_inside[is_finite] |= _contains_points(self.polygons, x[is_finite] + shift, y[is_finite])
        return is_inside


def resolve_extent(grid: Grid, extent: Any) -> tuple[GridSlice, Area | None]:
    """Return the rectangle of cells around `extent`, and its polygons if it has any."""
    if extent is None:
        return GridSlice(0, 0, *grid.shape), None
    is_bounds = np.shape(extent) == (4,) and np.asarray(extent).dtype.kind in "iuf"
    if is_bounds:
        area = None
        row_range, column_range = _ranges_of_bounds(grid, *np.asarray(extent, float))
    else:
        area, outline = _read_polygons(grid, extent)
        row_range, column_range = _ranges_of_polygons(grid, area, *outline)
    top, bottom = _cells_with_centres_in(*row_range)
    left, right = _cells_with_centres_in(*column_range)
    cells = grid.clip(GridSlice(top, left, bottom - top, right - left))
    if cells.rows <= 0 or cells.columns <= 0:
        raise ValueError(f"The extent holds no cell of the cube, which has {grid}. An {EXTENT_FORMS}.")
    return cells, area


def _contains_points(polygons: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Mark the points that lie in `polygons`, which are in the same CRS."""
    import shapely

    # Each call prepares a small copy, since prepared geometries cannot be shared between threads.
    nearby = shapely.clip_by_rect(polygons, x.min() - 1, y.min() - 1, x.max() + 1, y.max() + 1)
    if nearby.is_empty:
        return np.zeros(x.shape, bool)
    shapely.prepare(nearby)
    return shapely.contains_xy(nearby, x, y)


def _cells_with_centres_in(start: float, end: float) -> tuple[int, int]:
    """Return the first cell whose centre lies in a range, and the cell after the last."""
    first = math.ceil(start - 0.5 - EDGE_TOLERANCE)
    last = math.floor(end - 0.5 + EDGE_TOLERANCE)
    return first, last + 1


def _ranges_of_bounds(grid: Grid, west: float, south: float, east: float, north: float) -> tuple[Range, Range]:
    """Return the ranges of rows and of columns between bounds in the grid's CRS."""
    is_geographic = grid.crs.is_geographic
    fits_crs = not is_geographic or max(abs(west), abs(east)) <= 360
    if is_geographic and east < west:
        # The bounds cross the antimeridian.
        east += 360
    if not (fits_crs and west < east and south < north and math.isfinite(west + south + east + north)):
        raise ValueError(f"{EXTENT_FORMS}, not ({west:g}, {south:g}, {east:g}, {north:g}).")
    if is_geographic:
        west, east = _longitudes_on_grid(grid, west, east)
    row_range = ((grid.north - north) / grid.cell_height, (grid.north - south) / grid.cell_height)
    column_range = ((west - grid.west) / grid.cell_width, (east - grid.west) / grid.cell_width)
    return row_range, column_range


def _longitudes_on_grid(grid: Grid, west: float, east: float) -> tuple[float, float]:
    """Shift a range of longitudes by whole turns, so that its middle is nearest to that of the grid."""
    grid_west, _, grid_east, _ = grid.bounds
    if east - west >= 360 - grid.cell_width:
        west = grid_west
        east = grid_east
    else:
        distance_between_middles = (grid_west + grid_east - west - east) / 2
        shift = 360 * round(distance_between_middles / 360)
        west += shift
        east += shift
    if not grid.wraps and (west + 360 < grid_east or east - 360 > grid_west):
        raise ValueError("The extent takes in both ends of the cube, which do not meet. Map each side by itself.")
    return west, east


def _read_polygons(grid: Grid, extent: Any) -> tuple[Area, tuple[np.ndarray, np.ndarray]]:
    """Return the area, and the x and y of closely spaced points on its outline, in the grid's CRS."""
    import shapely

    shapes = getattr(read_shapes(extent, grid.crs, "polygons"), "geometry", None)
    if shapes is None or not len(shapes) or not shapes.dropna().geom_type.isin(["Polygon", "MultiPolygon"]).all():
        raise ValueError(f"{EXTENT_FORMS}.")
    # Repairing gives collections, which may hold multipolygons, and lines and points as well.
    parts = shapely.get_parts(shapely.get_parts(shapes.make_valid().to_numpy()))
    union = shapely.union_all(parts[shapely.get_dimensions(parts) == 2])
    area = Area(union, transformer(grid.crs, shapes.crs), shapes.crs.is_geographic)

    segment_length = union.length / N_OUTLINE_SEGMENTS or 1
    outline = shapely.get_coordinates(shapely.segmentize(union, segment_length))
    x, y = transformer(shapes.crs, grid.crs).transform(outline[:, 0], outline[:, 1])
    return area, (grid.wrap_longitude(x), y)


def _ranges_of_polygons(grid: Grid, area: Area, outline_x: np.ndarray, outline_y: np.ndarray) -> tuple[Range, Range]:
    """Return the ranges of rows and of columns that the area takes.

    Its part on the grid is bounded by its own outline, and by the grid's border where it reaches beyond.
    """
    _, _, is_on_grid = grid.locate(outline_x, outline_y)
    outline_rows = (grid.north - outline_y[is_on_grid]) / grid.cell_height
    outline_columns = (outline_x[is_on_grid] - grid.west) / grid.cell_width

    border_rows, border_columns = _border_cells(grid)
    is_in_area = area.contains(*grid.centres(border_rows, border_columns))

    rows = np.concatenate([border_rows[is_in_area] + 0.5, outline_rows])
    columns = np.concatenate([border_columns[is_in_area] + 0.5, outline_columns])
    if not len(rows):
        return (0, 0), (0, 0)
    return (rows.min(), rows.max()), _shortest_column_range(grid, columns)


def _border_cells(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the columns of the cells along the top, bottom, left and right of the grid."""
    all_rows = np.arange(grid.rows)
    all_columns = np.arange(grid.columns)
    top_and_bottom = np.repeat([0, grid.rows - 1], grid.columns)
    left_and_right = np.repeat([0, grid.columns - 1], grid.rows)
    rows = np.concatenate([top_and_bottom, all_rows, all_rows])
    columns = np.concatenate([all_columns, all_columns, left_and_right])
    return rows, columns


def _shortest_column_range(grid: Grid, columns: np.ndarray) -> Range:
    """Return the shortest range that holds all `columns`. On a global grid it may run across the seam."""
    columns = np.sort(columns)
    if grid.wraps:
        # The first gap is the one across the seam.
        gaps = np.diff(columns, prepend=columns[-1] - grid.columns)
        widest = gaps.argmax()
        min_gap = max(MIN_GAP_CELLS, grid.columns * MIN_GAP_DEGREES / 360)
        if widest > 0 and gaps[widest] > min_gap:
            return columns[widest], columns[widest - 1] + grid.columns
    return columns[0], columns[-1]
