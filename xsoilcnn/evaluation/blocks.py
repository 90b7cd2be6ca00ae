"""Blocks of equal area, anywhere on Earth."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pyproj import CRS

from xsoilcnn._core.checks import as_float
from xsoilcnn._core.groups import number_groups, square_blocks
from xsoilcnn.geo.grid import EARTH_RADIUS, transformer


def longitude_latitude(x: ArrayLike, y: ArrayLike, crs: Any) -> tuple[np.ndarray, np.ndarray, CRS | None]:
    """Checked coordinates in degrees with their CRS; or, without one, as they came."""
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    if x.shape != y.shape or x.ndim != 1 or not len(x):
        raise ValueError(f"x and y must be series of one length, not of shapes {x.shape} and {y.shape}.")
    degrees = None if crs is None else CRS.from_epsg(4326)
    if degrees is not None:
        x, y = transformer(CRS.from_user_input(crs), degrees).transform(x, y)
    unusable = ~np.isfinite(x + y) | (degrees is not None and np.abs(y) > 90)
    if unusable.any():
        raise ValueError(f"{unusable.sum()} points have missing or impossible coordinates. Check crs=, or drop them.")
    return np.asarray(x), np.asarray(y), degrees


def equal_area_blocks(x: ArrayLike, y: ArrayLike, size_km: float, *, crs: Any) -> np.ndarray:
    """Number each point's block, on a global grid of near-square blocks that all have the same area.

    The sphere is cut into rings about `size_km` tall, and each ring into whole blocks. With ``crs=None``,
    `x` and `y` are metres on a plane.

    Examples
    --------
    >>> equal_area_blocks([10.0, 10.1, 12.0], [50.0, 50.0, 50.0], 100, crs="EPSG:4326")
    array([0, 0, 1])
    """
    size = 1000 * as_float("size_km", size_km, zero=False)
    x, y, sphere = longitude_latitude(x, y, crs)
    if sphere is None:
        return square_blocks(x, y, size)
    total = max(1, round(4 * np.pi * (EARTH_RADIUS / size) ** 2))
    edges = np.linspace(-np.pi / 2, np.pi / 2, max(1, round(np.pi * EARTH_RADIUS / size)) + 1)
    # Each ring's edge moves to where a whole number of blocks lies south of it.
    south_of_edge = np.unique(np.round(total * (1 + np.sin(edges)) / 2))
    ring = np.searchsorted(south_of_edge[1:-1], total * (1 + np.sin(np.radians(y))) / 2, side="right")
    return number_groups(ring, np.floor((x + 180) % 360 / 360 * np.diff(south_of_edge)[ring]))
