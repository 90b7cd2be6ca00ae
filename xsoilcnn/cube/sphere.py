"""Distances in metres, whatever the CRS."""

from dataclasses import dataclass

import numpy as np
from pyproj import CRS

from xsoilcnn.cube.grid import EARTH_RADIUS, metres_per_unit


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
