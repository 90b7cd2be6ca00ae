"""True distances and areas, whatever the CRS."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pyproj import CRS

from xsoilcnn.geo.grid import EARTH_RADIUS, Grid, metres_per_unit, transformer

# A polygon's outline is cut into at least so many segments before it goes to another CRS.
N_SEGMENTS = 1000


@dataclass(frozen=True)
class Space:
    """A Euclidean space, in metres, in which a KD-tree finds the same neighbours as true distances would.

    Projected points stay on their plane. Longitudes and latitudes go onto a sphere, where the straight line between
    two points is a chord. Without a CRS, coordinates are taken as they are.
    """

    crs: CRS | None

    @property
    def is_sphere(self) -> bool:
        """Whether the points lie on a sphere, and not on a plane."""
        return self.crs is not None and self.crs.is_geographic

    def embed(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the points in this space: (n_points, 2) on a plane, or (n_points, 3) on a sphere."""
        if self.is_sphere:
            return self.on_sphere(x, y)
        scale = 1.0 if self.crs is None else metres_per_unit(self.crs)
        return np.column_stack([x, y]) * scale

    @staticmethod
    def on_sphere(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Convert longitudes and latitudes to (n_points, 3) coordinates from the Earth's centre."""
        lon = np.radians(x)
        lat = np.radians(y)
        return EARTH_RADIUS * np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])

    def to_ground_distance(self, euclidean: np.ndarray) -> np.ndarray:
        """Convert straight distances between embedded points to distances along the ground."""
        if not self.is_sphere:
            return euclidean
        return 2 * EARTH_RADIUS * np.arcsin(np.minimum(euclidean / (2 * EARTH_RADIUS), 1))

    def to_euclidean_distance(self, ground: np.ndarray) -> np.ndarray:
        """Convert distances along the ground to straight distances between embedded points."""
        if not self.is_sphere:
            return ground
        return 2 * EARTH_RADIUS * np.sin(np.minimum(ground / (2 * EARTH_RADIUS), np.pi / 2))


def cell_areas(grid: Grid) -> np.ndarray:
    """Return the true area of each cell in m², as (n_rows, n_columns).

    Examples
    --------
    >>> round(cell_areas(Grid(0, 1, 1, 1, 1, 1, CRS("EPSG:4326"))).item() / 1e6)
    12308
    """
    crs = grid.crs
    nominal_area = grid.cell_width * grid.cell_height * metres_per_unit(crs) ** 2
    x_edges, y_edges = grid.centres(np.arange(grid.rows + 1) - 0.5, np.arange(grid.columns + 1) - 0.5)
    if crs.is_geographic:
        area_by_row = -np.diff(_area_from_equator(crs, y_edges)) * grid.cell_width
        return np.broadcast_to(area_by_row[:, None], grid.shape)
    if crs.geodetic_crs is None:
        return np.broadcast_to(nominal_area, grid.shape)
    with np.errstate(invalid="ignore"):
        longitudes, latitudes = _to_radians(crs, *np.meshgrid(x_edges, y_edges))
        areas = _quadrilateral_areas(_to_geocentric(crs, longitudes, latitudes))
    # A corner may lie beyond the edge of a world map, or in one of its interruptions.
    return np.where(np.isfinite(areas), areas, nominal_area)


def polygon_area(shape: Any, crs: CRS) -> float:
    """Return the true area in m² of a polygon whose edges are straight in `crs`."""
    import shapely

    if crs.geodetic_crs is None:
        return shape.area * metres_per_unit(crs) ** 2
    shape = densify(shape)
    if crs.is_geographic:

        def to_equal_area(xy: np.ndarray) -> np.ndarray:
            return np.column_stack([xy[:, 0], _area_from_equator(crs, xy[:, 1])])

        return shapely.transform(shape, to_equal_area).area
    area = 0.0
    for polygon in shapely.get_parts(shape):
        outer_area, *hole_areas = [_ring_area(ring, crs) for ring in shapely.get_rings(polygon)]
        area += outer_area - sum(hole_areas)
    return area


def densify(shape: Any) -> Any:
    """Return `shape` with enough vertices that its edges keep their course in another CRS."""
    return shape.segmentize(shape.length / N_SEGMENTS or 1)


def _ring_area(ring: Any, crs: CRS) -> float:
    """Return the area on the ellipsoid that a ring of projected coordinates encloses."""
    import shapely

    geod = crs.get_geod()
    assert geod is not None
    longitudes, latitudes = _to_radians(crs, *shapely.get_coordinates(ring).T)
    signed_area, _ = geod.polygon_area_perimeter(longitudes, latitudes, radians=True)
    return abs(signed_area)


def _quadrilateral_areas(corners: np.ndarray) -> np.ndarray:
    """Return the areas of the cells between `corners`, which are (3, n_rows + 1, n_columns + 1)."""
    # An area is half the length of the diagonals' cross product, and |a × b|² = |a|² |b|² − (a · b)².
    a = corners[:, 1:, 1:] - corners[:, :-1, :-1]
    b = corners[:, :-1, 1:] - corners[:, 1:, :-1]
    return np.sqrt((a**2).sum(axis=0) * (b**2).sum(axis=0) - (a * b).sum(axis=0) ** 2) / 2


def _to_radians(crs: CRS, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Convert coordinates to longitudes and latitudes in radians, stacked along a new first axis."""
    assert crs.geodetic_crs is not None
    radians_per_unit = crs.geodetic_crs.axis_info[0].unit_conversion_factor
    return radians_per_unit * np.array(transformer(crs, crs.geodetic_crs).transform(x, y))


def _ellipsoid(crs: CRS) -> tuple[float, float]:
    """Return the equatorial radius in metres, and the squared eccentricity."""
    assert crs.ellipsoid is not None
    radius = crs.ellipsoid.semi_major_metre
    return radius, 1 - (crs.ellipsoid.semi_minor_metre / radius) ** 2


def _to_geocentric(crs: CRS, longitudes: np.ndarray, latitudes: np.ndarray) -> np.ndarray:
    """Convert radians on the ellipsoid to metres from its centre, stacked along a new first axis of 3."""
    radius, eccentricity_squared = _ellipsoid(crs)
    sine = np.sin(latitudes)
    cosine = np.cos(latitudes)
    normal_radius = radius / np.sqrt(1 - eccentricity_squared * sine**2)
    directions = [cosine * np.cos(longitudes), cosine * np.sin(longitudes), (1 - eccentricity_squared) * sine]
    return normal_radius * np.array(directions)


def _area_from_equator(crs: CRS, latitudes: np.ndarray) -> np.ndarray:
    """Return the signed area in m² from the equator to each latitude, of a strip one unit of longitude wide."""
    radius, eccentricity_squared = _ellipsoid(crs)
    radians_per_unit = crs.axis_info[0].unit_conversion_factor
    sine = np.sin(np.clip(latitudes * radians_per_unit, -np.pi / 2, np.pi / 2))
    # For a sphere, a tiny eccentricity gives the formula's limit and avoids 0 / 0.
    eccentricity = np.sqrt(eccentricity_squared) or 1e-9
    authalic = sine / (1 - eccentricity_squared * sine**2) + np.arctanh(eccentricity * sine) / eccentricity
    return radians_per_unit * radius**2 * (1 - eccentricity_squared) * authalic / 2
