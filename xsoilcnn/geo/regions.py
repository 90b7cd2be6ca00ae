"""The polygons that totals are reported by, laid on a grid.

A shape *in cells* has an x that counts columns and a y that counts rows, from the grid's north-west corner.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pyproj import CRS, Transformer

from xsoilcnn._core.checks import join_names
from xsoilcnn.geo.geodesy import densify, polygon_area
from xsoilcnn.geo.grid import EDGE_TOLERANCE, LONGITUDE_SHIFTS, Grid, GridSlice, transformer
from xsoilcnn.tables.files import read_shapes
from xsoilcnn.tables.names import require_column, tidy_column_names

# Larger coordinates cannot be degrees, in whichever range the longitudes are written.
MAX_DEGREES = 720


@dataclass(frozen=True, eq=False)
class Regions:
    """Labelled polygons on a grid.

    Attributes
    ----------
    labels
        The label of each region.
    shapes
        Each region's shapely geometry, in cells and cut to the grid.
    areas
        Each region's true area in m², including any part that lies off the grid.
    """

    grid: Grid
    labels: pd.Index
    shapes: np.ndarray
    areas: np.ndarray

    @classmethod
    def from_polygons(cls, grid: Grid, source: Any, label: str | None) -> "Regions":
        """Read polygons and lay them on `grid`. They are labelled by the column `label`, or else by their index."""
        regions = _read_regions(source, grid.crs, label)
        to_grid = transformer(regions.crs, grid.crs)
        grid_box = _box_around_grid(grid, regions.crs) if regions.crs.is_geographic else None
        shapes = np.empty(len(regions), object)
        areas = np.zeros(len(regions))
        for index, repaired in enumerate(regions.make_valid()):
            polygon = _union_of_polygons(repaired)
            if polygon.is_empty:
                shapes[index] = polygon
                continue
            shapes[index] = _to_cells(_to_grid_crs(polygon, grid, to_grid, grid_box), grid)
            areas[index] = polygon_area(polygon, regions.crs)
        return cls(grid, regions.index, shapes, areas)

    def reaches_edge(self, region: int) -> bool:
        """Return whether a region touches the grid's edge, so that a part of it may lie beyond."""
        left, top, right, bottom = self.shapes[region].bounds
        return bool(min(left, top, self.grid.columns - right, self.grid.rows - bottom) < EDGE_TOLERANCE)


def covered_cells(shapes: np.ndarray, cells: GridSlice) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each shape in cells, return the flat positions of the `cells` it touches, and the share of each it covers."""
    import shapely
    from exactextract import exact_extract
    from exactextract.raster import NumPyRasterSource

    # exactextract's y points north, and its cell ids run from the north-west.
    local_shapes = shapely.transform(shapes, lambda xy: (xy - (cells.left, cells.bottom)) * (1, -1))
    raster = NumPyRasterSource(np.zeros((cells.rows, cells.columns), np.int8), 0, 0, cells.columns, cells.rows)
    features = [{"type": "Feature", "properties": {}, "geometry": shape.__geo_interface__} for shape in local_shapes]
    results = [feature["properties"] for feature in exact_extract(raster, features, ["cell_id", "coverage"])]
    return [(np.asarray(result["cell_id"], np.int64), result["coverage"]) for result in results]


def clip_to_cells(shape: Any, cells: GridSlice) -> Any:
    """Return the part of a shape in cells that lies in the rectangle `cells`."""
    import shapely

    return _union_of_polygons(shape & shapely.box(cells.left, cells.top, cells.right, cells.bottom))


def _read_regions(source: Any, crs: CRS, label: str | None) -> Any:
    """Return the user's regions as a GeoSeries whose index holds their labels."""
    import geopandas as gpd

    regions = read_shapes(source, crs, "regions")
    if not isinstance(regions, gpd.GeoDataFrame | gpd.GeoSeries) or not len(regions):
        raise ValueError("regions must be one or more polygons: a GeoDataFrame, a file, or shapes in the map's CRS.")
    other_types = set(regions.geom_type.dropna()) - {"Polygon", "MultiPolygon", "GeometryCollection"}
    if other_types:
        raise ValueError(
            f"The regions include {join_names(sorted(other_types))} geometries, which have no area. Buffer them."
        )
    if regions.crs.is_geographic and np.nan_to_num(np.abs(regions.total_bounds)).max() > MAX_DEGREES:
        raise ValueError(f"The regions' coordinates are too large for their CRS, {regions.crs.name}. Correct the CRS.")
    if label is not None:
        table = regions if isinstance(regions, gpd.GeoDataFrame) else regions.to_frame()
        table = tidy_column_names(table, [label])
        require_column(table, label, "label column")
        return table.set_index(label).geometry
    if regions.index.names == [None]:
        return regions.geometry.rename_axis("region")
    return regions.geometry


def _box_around_grid(grid: Grid, geographic_crs: CRS) -> Any:
    """Return a box in degrees that holds the grid. Shapes beyond it could fold onto a projected grid."""
    import shapely

    bounds = transformer(grid.crs, geographic_crs).transform_bounds(*grid.bounds, densify_pts=200)
    west, south, east, north = bounds
    if east < west:
        east += 360
    if grid.crs.is_geographic:
        return shapely.box(west, south, east, north)
    if not np.isfinite(bounds).all() or east - west > 180:
        return shapely.box(-180, -90, 180, 90)
    return shapely.box(west - 1, max(south - 1, -90), east + 1, min(north + 1, 90))


def _to_grid_crs(shape: Any, grid: Grid, to_grid: Transformer, grid_box: Any) -> Any:
    """Transform a region to the grid's CRS. `grid_box` is None for a projected region, and else `_box_around_grid`."""
    import shapely

    if grid_box is not None:
        shape = _clip_in_degrees(shape, grid_box)
    elif grid.crs.is_geographic:
        return _projected_to_degrees(shape, grid, to_grid)
    if to_grid.name == "noop":
        return shape
    shape = shapely.transform(densify(shape), lambda xy: np.column_stack(to_grid.transform(*xy.T)))
    if not np.isfinite(shapely.get_coordinates(shape)).all():
        return shapely.Polygon()
    return _repair(shape)


def _projected_to_degrees(shape: Any, grid: Grid, to_grid: Transformer) -> Any:
    """Transform a projected region to a grid in degrees, ring by ring, since each may tear there."""
    import shapely

    polygons = []
    for polygon in shapely.get_parts(densify(shape)):
        outer, *holes = [_fill_ring_in_degrees(ring, grid, to_grid) for ring in shapely.get_rings(polygon)]
        polygons.append(outer - _union_of_polygons(*holes))
    return _union_of_polygons(*polygons)


def _fill_ring_in_degrees(ring: Any, grid: Grid, to_grid: Transformer) -> Any:
    """Return what a projected ring encloses on a grid in degrees. It may cross the antimeridian or circle a pole."""
    import shapely

    x, y = to_grid.transform(*shapely.get_coordinates(ring).T)
    if not np.isfinite(x + y).all():
        raise ValueError("A region reaches beyond the globe in its own CRS. Check the CRS, or cut the region.")
    x = np.unwrap(x, period=360)
    circles_pole = abs(x[-1] - x[0]) > 180
    if circles_pole:
        # The ring ends a whole turn from its start, so it is closed along the pole.
        pole = np.copysign(90, y.mean())
        x = np.append(x, [x[-1], x[0]])
        y = np.append(y, [pole, pole])
    polygon = _repair(shapely.Polygon(np.column_stack([x, y])))
    return _clip_in_degrees(polygon, shapely.box(*grid.bounds))


def _to_cells(shape: Any, grid: Grid) -> Any:
    """Convert a shape in the grid's CRS to one in cells, cut to the grid."""
    import shapely

    if grid.crs.is_geographic:
        shape = _clip_in_degrees(shape, shapely.box(*grid.bounds))
    shape = shapely.transform(shape, lambda xy: (xy - (grid.west, grid.north)) / (grid.cell_width, -grid.cell_height))
    return clip_to_cells(_repair(shape), GridSlice(0, 0, *grid.shape))


def _clip_in_degrees(shape: Any, box: Any) -> Any:
    """Return the part of a shape that lies in `box`, in whichever range its longitudes were written."""
    from shapely.affinity import translate

    parts = [translate(shape, shift) & box for shift in sorted(LONGITUDE_SHIFTS)]
    return _union_of_polygons(*parts)


def _repair(shape: Any) -> Any:
    """Return a valid polygon for one that may cross itself."""
    import shapely

    return _union_of_polygons(shapely.make_valid(shape))


def _union_of_polygons(*shapes: Any) -> Any:
    """Join the polygons in `shapes`, without the lines and points that repairing or cutting leaves."""
    import shapely

    # A collection may hold multipolygons, so it is taken apart twice.
    parts = shapely.get_parts(shapely.get_parts(shapes))
    return shapely.union_all([shapely.Polygon(), *parts[shapely.get_dimensions(parts) == 2]])
