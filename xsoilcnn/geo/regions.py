"""Polygons to report by, laid on a grid. There, x counts columns and y counts rows, from the north-west corner."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pyproj import CRS, Transformer

from xsoilcnn._core.checks import join_names
from xsoilcnn.geo.geodesy import densified, polygon_area
from xsoilcnn.geo.grid import Grid, GridSlice, transformer
from xsoilcnn.tables.files import read_shapes
from xsoilcnn.tables.names import named_columns, require_column

TURNS = (-360, 0, 360)


@dataclass(frozen=True, eq=False)
class Regions:
    """Per region: its label, its `shapes` in cells and cut to the grid, and its whole true area in m²."""

    grid: Grid
    labels: pd.Index
    shapes: np.ndarray
    areas: np.ndarray

    @classmethod
    def on(cls, grid: Grid, source: Any, label: str | None) -> "Regions":
        import shapely

        given = _read(source, grid.crs, label)
        to_grid, whole = transformer(given.crs, grid.crs), list(map(_polygons, given.make_valid()))
        window = _window(grid, given.crs)
        shapes = np.empty(len(whole), object)
        shapes[:] = [shape if shape.is_empty else _in_cells(shape, window, to_grid, grid) for shape in whole]
        areas = np.array([0.0 if shapely.is_empty(shape) else polygon_area(shape, given.crs) for shape in whole])
        return cls(grid, given.index, shapes, areas)

    def reaches_edge(self, region: int) -> bool:
        """Whether a part of it may lie off the grid."""
        left, top, right, bottom = self.shapes[region].bounds
        return bool(min(left, top, self.grid.columns - right, self.grid.rows - bottom) < 1e-6)


def covered_cells(shapes: np.ndarray, span: GridSlice) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each shape, the flat positions of the cells of `span` that it touches, and the share of each it covers."""
    import shapely
    from exactextract import exact_extract
    from exactextract.raster import NumPyRasterSource

    # exactextract's y points north, and its cell ids run from the north-west.
    local = shapely.transform(shapes, lambda xy: (xy - (span.left, span.top + span.rows)) * (1, -1))
    raster = NumPyRasterSource(np.zeros((span.rows, span.columns), np.int8), 0, 0, span.columns, span.rows)
    features = [{"type": "Feature", "properties": {}, "geometry": shape.__geo_interface__} for shape in local]
    found = exact_extract(raster, features, ["cell_id", "coverage"])
    return [(np.asarray(own["properties"]["cell_id"], np.int64), own["properties"]["coverage"]) for own in found]


def within(shape: Any, span: GridSlice) -> Any:
    import shapely

    return _polygons(shape & shapely.box(span.left, span.top, span.left + span.columns, span.top + span.rows))


def _read(source: Any, crs: CRS, label: str | None) -> Any:
    import geopandas as gpd

    source = read_shapes(source, crs, "regions")
    if not isinstance(source, gpd.GeoDataFrame | gpd.GeoSeries) or not len(source):
        raise ValueError("regions must be one or more polygons: a GeoDataFrame, a file, or shapes in the map's CRS.")
    if others := set(source.geom_type.dropna()) - {"Polygon", "MultiPolygon", "GeometryCollection"}:
        raise ValueError(
            f"The regions include {join_names(sorted(others))} geometries, which have no area. Buffer them."
        )
    if source.crs.is_geographic and np.nan_to_num(np.abs(source.total_bounds)).max() > 720:
        raise ValueError(f"The regions' coordinates are too large for their CRS, {source.crs.name}. Correct the CRS.")
    if label is not None:
        source = named_columns(source if isinstance(source, gpd.GeoDataFrame) else source.to_frame(), [label])
        require_column(source, label, "label column")
        return source.set_index(label).geometry
    return source.geometry.rename_axis("region") if source.index.names == [None] else source.geometry


def _polygons(*shapes: Any) -> Any:
    """Without the lines and points that repairing or cutting leaves."""
    import shapely

    parts = shapely.get_parts(shapely.get_parts(shapes))
    return shapely.union_all([shapely.Polygon(), *parts[shapely.get_dimensions(parts) == 2]])


def _cut(shape: Any, window: Any) -> Any:
    """The part of a shape in degrees that lies in `window`, whichever turn of the globe it was written in."""
    from shapely.affinity import translate

    return _polygons(*(translate(shape, turn) & window for turn in TURNS))


def _window(grid: Grid, crs: CRS) -> Any:
    """A box round the grid if `crs` is in degrees. Shapes beyond it could fold onto a projected grid."""
    import shapely

    if not crs.is_geographic:
        return None
    west, south, east, north = bounds = transformer(grid.crs, crs).transform_bounds(*grid.bounds, densify_pts=200)
    east += 360 * (east < west)
    if grid.crs.is_geographic:
        return shapely.box(west, south, east, north)
    if not np.isfinite(bounds).all() or east - west > 180:
        return shapely.box(-180, -90, 180, 90)
    return shapely.box(west - 1, max(south - 1, -90), east + 1, min(north + 1, 90))


def _in_cells(shape: Any, window: Any, to_grid: Transformer, grid: Grid) -> Any:
    import shapely

    shape = shape if window is None else _cut(shape, window)
    if window is None and grid.crs.is_geographic:
        rings = map(shapely.get_rings, shapely.get_parts(densified(shape)))
        filled = ([_in_degrees(ring, to_grid, grid) for ring in own] for own in rings)
        shape = _polygons(*(outer - _polygons(*holes) for outer, *holes in filled))
    elif to_grid.name != "noop":
        shape = shapely.transform(densified(shape), lambda xy: np.column_stack(to_grid.transform(*xy.T)))
        if not np.isfinite(shapely.get_coordinates(shape)).all():
            return shapely.Polygon()
        shape = _polygons(shapely.make_valid(shape))
    shape = _cut(shape, shapely.box(*grid.bounds)) if grid.crs.is_geographic else shape
    cells = shapely.transform(shape, lambda xy: (xy - (grid.west, grid.north)) / (grid.cell_width, -grid.cell_height))
    return within(_polygons(shapely.make_valid(cells)), GridSlice(0, 0, *grid.shape))


def _in_degrees(ring: Any, to_grid: Transformer, grid: Grid) -> Any:
    """What a projected ring encloses on a grid in degrees, where it may cross the antimeridian or circle a pole."""
    import shapely

    x, y = to_grid.transform(*shapely.get_coordinates(ring).T)
    if not np.isfinite(x + y).all():
        raise ValueError("A region reaches beyond the globe in its own CRS. Check the CRS, or cut the region.")
    x = np.unwrap(x, period=360)
    if abs(x[-1] - x[0]) > 180:
        x, y = np.r_[x, x[-1], x[0]], np.r_[y, [np.copysign(90, y.mean())] * 2]
    return _cut(_polygons(shapely.make_valid(shapely.Polygon(np.column_stack([x, y])))), shapely.box(*grid.bounds))
