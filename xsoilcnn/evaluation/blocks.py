"""Blocks of equal area, anywhere on Earth."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pyproj import CRS

from xsoilcnn._core.checks import as_float
from xsoilcnn._core.groups import number_groups, square_blocks
from xsoilcnn.geo.grid import EARTH_RADIUS, transformer


def equal_area_blocks(x: ArrayLike, y: ArrayLike, size_km: float, *, crs: Any) -> np.ndarray:
    """Number each point's block, on a global grid of near-square blocks that all have the same area.

    The sphere is cut into rings about `size_km` tall, and each ring into whole blocks.

    Parameters
    ----------
    x, y : array-like of shape (n_points,)
        The points' coordinates.
    size_km : float
        The approximate side of a block, in kilometres.
    crs : CRS-like or None
        The CRS of `x` and `y`. None means metres on a plane, which is cut into squares.

    Returns
    -------
    ndarray of shape (n_points,)
        Each point's block. The occupied blocks are numbered from 0.

    Examples
    --------
    >>> equal_area_blocks([10.0, 10.1, 12.0], [50.0, 50.0, 50.0], 100, crs="EPSG:4326")
    array([0, 0, 1])
    """
    size_m = 1000 * as_float("size_km", size_km, allow_zero=False)
    x, y, geographic_crs = to_degrees(x, y, crs)
    if geographic_crs is None:
        return square_blocks(x, y, size_m)

    n_blocks = max(1, round(4 * np.pi * (EARTH_RADIUS / size_m) ** 2))
    n_rings = max(1, round(np.pi * EARTH_RADIUS / size_m))

    def area_south_of(latitude_radians: np.ndarray) -> np.ndarray:
        """Return the area of the sphere south of a latitude, in blocks."""
        return n_blocks * (1 + np.sin(latitude_radians)) / 2

    # Each ring's edge moves to where a whole number of blocks lies south of it.
    even_edges = np.linspace(-np.pi / 2, np.pi / 2, n_rings + 1)
    edges = np.unique(np.round(area_south_of(even_edges)))
    blocks_per_ring = np.diff(edges)
    ring = np.searchsorted(edges[1:-1], area_south_of(np.radians(y)), side="right")
    share_of_circle = (x + 180) % 360 / 360
    return number_groups(ring, np.floor(share_of_circle * blocks_per_ring[ring]))


def to_degrees(x: ArrayLike, y: ArrayLike, crs: Any) -> tuple[np.ndarray, np.ndarray, CRS | None]:
    """Check coordinates, and return them as longitudes and latitudes with that CRS.

    If `crs` is None they lie on a plane, and are returned as they are, with None.
    """
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    if x.shape != y.shape or x.ndim != 1 or not len(x):
        raise ValueError(f"x and y must be series of one length, not of shapes {x.shape} and {y.shape}.")
    if crs is None:
        geographic_crs = None
        is_unusable = ~np.isfinite(x + y)
    else:
        geographic_crs = CRS.from_epsg(4326)
        x, y = transformer(CRS.from_user_input(crs), geographic_crs).transform(x, y)
        is_unusable = ~np.isfinite(x + y) | (np.abs(y) > 90)
    if is_unusable.any():
        raise ValueError(
            f"{is_unusable.sum()} points have missing or impossible coordinates. Check crs=, or drop them."
        )
    return np.asarray(x), np.asarray(y), geographic_crs
