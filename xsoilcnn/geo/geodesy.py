"""True distances and areas, whatever the CRS."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pyproj import CRS

from xsoilcnn.geo.grid import EARTH_RADIUS, Grid, metres_per_unit, transformer


@dataclass(frozen=True)
class Space:
    """Lays points out so that straight lines between them order as their true distances do.

    Projected points stay on their plane. Longitudes and latitudes go onto a sphere, where the
    straight line is a chord. Without a CRS, coordinates are taken as they are.
    """

    crs: CRS | None

    @property
    def is_sphere(self) -> bool:
        return self.crs is not None and self.crs.is_geographic

    def embed(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if not self.is_sphere:
            return np.column_stack([x, y]) * (1.0 if self.crs is None else metres_per_unit(self.crs))
        return self.on_sphere(x, y)

    @staticmethod
    def on_sphere(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        lon, lat = np.radians(x), np.radians(y)
        return EARTH_RADIUS * np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])

    def distance(self, straight: np.ndarray) -> np.ndarray:
        if not self.is_sphere:
            return straight
        return 2 * EARTH_RADIUS * np.arcsin(np.minimum(straight / (2 * EARTH_RADIUS), 1))

    def straight(self, distance: np.ndarray) -> np.ndarray:
        if not self.is_sphere:
            return distance
        return 2 * EARTH_RADIUS * np.sin(np.minimum(distance / (2 * EARTH_RADIUS), np.pi / 2))


def cell_areas(grid: Grid) -> np.ndarray:
    """(row, column).

    >>> round(cell_areas(Grid(0, 1, 1, 1, 1, 1, CRS("EPSG:4326"))).item() / 1e6)
    12308
    """
    crs, nominal = grid.crs, grid.cell_width * grid.cell_height * metres_per_unit(grid.crs) ** 2
    x, y = grid.centres(np.arange(grid.rows + 1) - 0.5, np.arange(grid.columns + 1) - 0.5)
    if crs.is_geographic:
        by_row = -np.diff(_area_from_equator(crs, y)) * grid.cell_width
        return np.broadcast_to(by_row[:, None], grid.shape)
    if crs.geodetic_crs is None:
        return np.broadcast_to(nominal, grid.shape)
    with np.errstate(invalid="ignore"):
        corners = _in_space(crs, *_radians(crs, *np.meshgrid(x, y)))
        falling, rising = corners[:, 1:, 1:] - corners[:, :-1, :-1], corners[:, :-1, 1:] - corners[:, 1:, :-1]
        areas = np.sqrt((falling**2).sum(axis=0) * (rising**2).sum(axis=0) - (falling * rising).sum(axis=0) ** 2) / 2
    # A corner may lie beyond the edge of a world map, or in one of its interruptions.
    return np.where(np.isfinite(areas), areas, nominal)


def polygon_area(shape: Any, crs: CRS) -> float:
    """Of a polygon whose edges are straight in `crs`."""
    import shapely

    if crs.geodetic_crs is None:
        return shape.area * metres_per_unit(crs) ** 2
    dense = densified(shape)
    if crs.is_geographic:
        return shapely.transform(dense, lambda xy: np.column_stack([xy[:, 0], _area_from_equator(crs, xy[:, 1])])).area
    geod, total = crs.get_geod(), 0.0
    assert geod is not None
    for part in shapely.get_parts(dense):
        rings = (_radians(crs, *shapely.get_coordinates(ring).T) for ring in shapely.get_rings(part))
        outer, *holes = (abs(geod.polygon_area_perimeter(x, y, radians=True)[0]) for x, y in rings)
        total += outer - sum(holes)
    return total


def densified(shape: Any) -> Any:
    """With enough vertices that its edges keep their course in another CRS."""
    return shape.segmentize(shape.length / 1000 or 1)


def _radians(crs: CRS, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    assert crs.geodetic_crs is not None
    unit = crs.geodetic_crs.axis_info[0].unit_conversion_factor
    return unit * np.array(transformer(crs, crs.geodetic_crs).transform(x, y))


def _axes(crs: CRS) -> tuple[float, float]:
    """The equatorial radius, and the squared eccentricity."""
    assert crs.ellipsoid is not None
    return crs.ellipsoid.semi_major_metre, 1 - (crs.ellipsoid.semi_minor_metre / crs.ellipsoid.semi_major_metre) ** 2


def _in_space(crs: CRS, longitude: np.ndarray, latitude: np.ndarray) -> np.ndarray:
    (radius, squared), sine, cosine = _axes(crs), np.sin(latitude), np.cos(latitude)
    normal = radius / np.sqrt(1 - squared * sine**2)
    return normal * np.array([cosine * np.cos(longitude), cosine * np.sin(longitude), (1 - squared) * sine])


def _area_from_equator(crs: CRS, latitude: np.ndarray) -> np.ndarray:
    """For a strip one unit of longitude wide."""
    (radius, squared), unit = _axes(crs), crs.axis_info[0].unit_conversion_factor
    sine, eccentricity = np.sin(np.clip(latitude * unit, -np.pi / 2, np.pi / 2)), np.sqrt(squared) or 1e-9
    authalic = sine / (1 - squared * sine**2) + np.arctanh(eccentricity * sine) / eccentricity
    return unit * radius**2 * (1 - squared) * authalic / 2
