"""The part of a grid that an `extent=` argument stands for."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from affine import Affine

from xsoilcnn.cube.grid import Grid, Span


@dataclass(frozen=True, eq=False)
class Area:
    """Polygons in a grid's coordinates. A cell belongs to them if its centre does."""

    polygons: Any

    def cells(self, transform: Affine, shape: tuple[int, ...]) -> np.ndarray:
        import shapely
        from rasterio.features import geometry_mask

        west, north = transform.c - transform.a, transform.f - transform.e
        east, south = west + (shape[1] + 2) * transform.a, north + (shape[0] + 2) * transform.e
        nearby = shapely.clip_by_rect(self.polygons, west, south, east, north)
        return np.zeros(shape, bool) if nearby.is_empty else geometry_mask([nearby], shape, transform, invert=True)


def resolve_extent(grid: Grid, extent: Any) -> tuple[Span, Area | None]:
    """The cells whose centres lie within `extent`'s bounds, and its polygons if it has any."""
    if extent is None:
        return Span(0, 0, *grid.shape), None
    polygons = None if _is_bounds(extent) else _polygons(grid, extent)
    west, south, east, north = map(float, extent if polygons is None else polygons.bounds)
    if grid.crs.is_geographic:
        east += 360 * (east < west)
        middle = (west + east) / 2
        turn = 360 * round((sum(grid.bounds[::2]) / 2 - middle) / 360)
        west, east = (west + turn, east + turn) if east - west < 360 - grid.cell_width else grid.bounds[::2]
    if not (west < east and south < north):
        raise ValueError(f"extent must be (west, south, east, north) in the cube's CRS, not {extent!r}.")
    top, bottom = _centres_within(grid.north - north, grid.north - south, grid.cell_height)
    left, right = _centres_within(west - grid.west, east - grid.west, grid.cell_width)
    top, bottom = max(top, 0), min(bottom, grid.rows)
    left, right = (left, right) if grid.wraps else (max(left, 0), min(right, grid.columns))
    if top >= bottom or left >= right:
        raise ValueError(
            f"The extent ({west:g}, {south:g}, {east:g}, {north:g}) holds no cell of the cube, which has {grid}. "
            "Give (west, south, east, north) in the cube's CRS, or polygons with their own."
        )
    return Span(top, left, bottom - top, right - left), None if polygons is None else _area(grid, polygons)


def _is_bounds(extent: Any) -> bool:
    return isinstance(extent, tuple | list | np.ndarray) and len(extent) == 4 and all(map(np.isreal, extent))


def _centres_within(start: float, end: float, cell: float) -> tuple[int, int]:
    return math.ceil(start / cell - 0.5 - 1e-6), math.floor(end / cell - 0.5 + 1e-6) + 1


def _polygons(grid: Grid, extent: Any) -> Any:
    import geopandas as gpd
    import shapely

    if isinstance(extent, shapely.Geometry):
        extent = gpd.GeoSeries([extent])
    elif not isinstance(extent, gpd.GeoSeries | gpd.GeoDataFrame | tuple | list):
        extent = gpd.read_file(extent)
    shapes = getattr(extent, "geometry", None)
    if shapes is None or not len(shapes) or not shapes.dropna().geom_type.isin(["Polygon", "MultiPolygon"]).all():
        raise ValueError("extent must be (west, south, east, north), polygons, or a file of polygons.")
    if shapes.crs and not shapes.crs.equals(grid.crs, ignore_axis_order=True):
        # Straight edges bend in another projection.
        shapes = shapes.segmentize(float(np.ptp(shapes.total_bounds.reshape(2, 2), axis=0).max()) / 200).to_crs(
            grid.crs
        )
    whole = shapely.union_all(shapes.make_valid().to_numpy())
    if grid.wraps and whole.bounds[2] - whole.bounds[0] > 180:
        # Parts on both sides of the antimeridian may lie closer together the other way round.
        parts = [shapely.affinity.translate(p, 360 * (p.bounds[2] < 0)) for p in shapely.get_parts(whole)]
        whole = min(whole, shapely.union_all(parts), key=lambda one: one.bounds[2] - one.bounds[0])
    return whole


def _area(grid: Grid, polygons: Any) -> Area:
    import shapely

    turns = (-360, 0, 360) if grid.crs.is_geographic else (0,)
    return Area(shapely.union_all([shapely.affinity.translate(polygons, turn) for turn in turns]))
