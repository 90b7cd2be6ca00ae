"""Lazy resampling of layers from one grid onto another."""

import math
from collections.abc import Callable
from itertools import pairwise

import dask
import dask.array as da
import numpy as np
import rasterio
from pyproj import Transformer
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

from xsoilcnn.cube.frame import Chunks
from xsoilcnn.cube.grid import Grid

# Source cells per target cell, along a side, from which a target cell summarises them instead of picking.
COARSENING = 1.5


class Resampler:
    """Carries layers from `source` to `target`. Each target chunk reads only the cells around it."""

    def __init__(self, source: Grid, target: Grid, chunks: Chunks) -> None:
        self._source = source
        self._to_source = Transformer.from_crs(target.crs, source.crs, always_xy=True)
        middle = target.part(target.rows // 2, target.columns // 2, 1, 1)
        west, south, east, north = self._bounds_in_source(middle)
        self._ratio = max((east - west) / source.cell_width, (north - south) / source.cell_height)
        row, column = (source.north - north) / source.cell_height, (west - source.west) / source.cell_width
        self._aligned = math.isfinite(row + column) and all(
            abs(mine / theirs - 1) * size < 0.01
            for mine, theirs, size in [
                (source.cell_width, target.cell_width, target.columns),
                (source.cell_height, target.cell_height, target.rows),
            ]
        )
        self._aligned = self._aligned and middle.matches(source.part(round(row), round(column), 1, 1))
        rows, columns = (list(pairwise(np.cumsum((0, *sizes)).tolist())) for sizes in chunks)
        parts = [[target.part(t, left, b - t, r - left) for left, r in columns] for t, b in rows]
        self._parts = [[(part, self._reach(part)) for part in line] for line in parts]

    @property
    def overlaps(self) -> bool:
        return any(reach for line in self._parts for _, reach in line)

    def method(self, categorical: bool) -> str:
        if self._aligned:
            return "nearest"
        if self._ratio >= COARSENING:
            return "mode" if categorical else "average"
        return "nearest" if categorical else "bilinear"

    def __call__(self, layer: da.Array, method: str) -> da.Array:
        warp: Callable[..., object] = dask.delayed(_warp, pure=True)

        def chunk(part: Grid, reach: tuple[slice, slice | np.ndarray, Grid] | None) -> da.Array:
            if reach is None:
                return da.full(part.shape, np.nan, dtype=np.float32, chunks=-1)
            rows, columns, around = reach
            warped = warp(layer[rows][:, columns], _placement(around), _placement(part), method)
            return da.from_delayed(warped, part.shape, dtype=np.float32)

        return da.block([[chunk(part, reach) for part, reach in line] for line in self._parts])

    def _bounds_in_source(self, part: Grid) -> tuple[float, float, float, float]:
        west, south, east, north = self._to_source.transform_bounds(*part.bounds)
        return west, south, east + 360 if self._source.crs.is_geographic and east < west else east, north

    def _reach(self, part: Grid) -> tuple[slice, slice | np.ndarray, Grid] | None:
        """The source rows and columns that `part` draws on, and their grid in `part`'s range of longitude."""
        source = self._source
        west, south, east, north = self._bounds_in_source(part)
        if not math.isfinite(west + south + east + north):
            west, south, east, north = source.bounds
        turns = round((west + east - source.bounds[0] - source.bounds[2]) / 720) if source.crs.is_geographic else 0
        margin = 3
        top = max(0, math.floor((source.north - north) / source.cell_height) - margin)
        bottom = min(source.rows, math.ceil((source.north - south) / source.cell_height) + margin)
        origin = source.west + 360 * turns
        left = math.floor((west - origin) / source.cell_width) - margin
        right = math.ceil((east - origin) / source.cell_width) + margin
        if not source.wraps:
            left, right = max(0, left), min(source.columns, right)
        if top >= bottom or left >= right:
            return None
        crosses_seam = left < 0 or right > source.columns
        columns = np.arange(left, right) % source.columns if crosses_seam else slice(left, right)
        shifted = Grid(origin, source.north, source.cell_width, source.cell_height, *source.shape, source.crs)
        return slice(top, bottom), columns, shifted.part(top, left, bottom - top, right - left)


def _placement(grid: Grid) -> tuple[str, tuple[float, ...], int, int]:
    return grid.crs.srs, grid.transform.to_gdal(), grid.rows, grid.columns


def _profile(placement: tuple[str, tuple[float, ...], int, int]) -> dict[str, object]:
    crs, terms, rows, columns = placement
    transform = rasterio.Affine.from_gdal(*terms)
    return {"crs": crs, "transform": transform, "height": rows, "width": columns, "nodata": np.nan}


def _warp(
    values: np.ndarray,
    source: tuple[str, tuple[float, ...], int, int],
    target: tuple[str, tuple[float, ...], int, int],
    method: str,
) -> np.ndarray:
    with rasterio.MemoryFile() as memory:
        with memory.open(driver="GTiff", count=1, dtype="float32", **_profile(source)) as raster:
            raster.write(values, 1)
        # GDAL otherwise approximates the projection and sizes its kernel per chunk, which leaves seams.
        exact = {"tolerance": 1e-9, "XSCALE": 1, "YSCALE": 1}
        with (
            memory.open() as raster,
            WarpedVRT(raster, resampling=Resampling[method], **_profile(target), **exact) as warped,
        ):
            return warped.read(1)
