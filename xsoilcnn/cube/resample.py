"""Lazy resampling of layers from one grid onto another."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import dask.array as da
import numpy as np
import rasterio
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

from xsoilcnn._core.workers import chunk_edges
from xsoilcnn.geo.coordinates import Chunks
from xsoilcnn.geo.grid import Grid, transformer

# Source cells per target cell, along a side, from which a target cell summarises them instead of picking.
COARSENING = 1.5
MAX_SOURCE_SIDE = 2048
LATTICE = 21


@dataclass(frozen=True)
class Piece:
    """A window of the source from (`top`, `left`), placed in the range of longitude that its target uses."""

    top: int
    left: int
    grid: Grid


class Resampler:
    """Carries layers from `source` to `target`. Each target chunk reads only the cells around it."""

    def __init__(self, source: Grid, target: Grid, chunks: Chunks) -> None:
        if source.has_same_crs(target):
            source = replace(source, crs=target.crs)
        self._source, self._target, self._chunks = source, target, chunks
        self._to_source = transformer(target.crs, source.crs)
        # The source's own lattice finds it where it is smaller than the gaps in a chunk's lattice.
        self._marks = _lattice(source)
        x, y = transformer(source.crs, target.crs).transform(*self._marks)
        self._marks_in_target = target.own_longitude(x), y
        self._ratio = self._coarsening()
        side = max(1, int(MAX_SOURCE_SIDE / self._ratio))
        self._work = tuple(
            tuple(n for size in own for n in da.core.blockdims_from_blockshape([size], [side])[0]) for own in chunks
        )
        rows, columns = (list(enumerate(chunk_edges(sizes))) for sizes in self._work)
        parts = {(i, j): target.part(t, w, b - t, e - w) for (i, (t, b)), (j, (w, e)) in product(rows, columns)}
        self._parts = {index: (part, self._pieces(part)) for index, part in parts.items()}

    @property
    def overlaps(self) -> bool:
        return any(pieces for _, pieces in self._parts.values())

    def method(self, categorical: bool) -> str:
        source, target = self._source, self._target
        row, column = (
            (source.north - target.north) / source.cell_height,
            (target.west - source.west) / source.cell_width,
        )
        if source.crs is target.crs and target.matches(source.part(round(row), round(column), *target.shape)):
            return "nearest"
        if self._ratio >= COARSENING:
            return "mode" if categorical else "average"
        return "nearest" if categorical else "bilinear"

    def __call__(self, layer: da.Array, method: str) -> da.Array:
        """Resample (row, column), or each step of (time, row, column)."""
        if layer.ndim == 3:
            return da.stack([self(step, method) for step in layer])
        name = f"resample-{tokenize(layer.name, self._target.bounds, self._target.crs.srs, self._work, method)}"
        starts = [np.cumsum((0, *sizes)) for sizes in layer.chunks]
        # GDAL skips cells that overhang the source by more than 2 / scale, and widens bilinear kernels below 1.
        scale = 1 / (2 * self._ratio) if method in {"average", "mode"} else 1.0
        tasks = {}
        for index, (part, pieces) in self._parts.items():
            needed = sorted({block for piece in pieces for block in _blocks_under(piece, starts)})
            corners = [(starts[0][i], starts[1][j]) for i, j in needed]
            job, key = partial(_resample, part, pieces, method, scale, corners), (name, *index)
            tasks[key] = Task(key, job, *(TaskRef((layer.name, *block)) for block in needed))
        graph = HighLevelGraph.from_collections(name, tasks, dependencies=[layer])
        return da.Array(graph, name, self._work, meta=np.empty((0, 0), np.float32)).rechunk(self._chunks)

    def _coarsening(self) -> float:
        """Source cells along the side of a target cell, where the source lies."""
        source, target = self._source, self._target
        x, y = self._marks_in_target
        here = np.array(self._to_source.transform(x, y))
        steps = [
            self._to_source.transform(x + target.cell_width, y),
            self._to_source.transform(x, y - target.cell_height),
        ]
        with np.errstate(invalid="ignore"):
            cells = np.hypot(*((np.array(steps) - here) / [[source.cell_width], [source.cell_height]]).swapaxes(0, 1))
        longest = cells.max(axis=0)
        return float(np.median(longest[np.isfinite(longest)])) if np.isfinite(longest).any() else 1.0

    def _pieces(self, part: Grid) -> list[Piece]:
        """The windows that `part` draws on: one, or one each side of a geographic source's seam."""
        source = self._source
        x, y = self._to_source.transform(*_lattice(part))
        west, south, east, north = part.bounds
        marks_x, marks_y = self._marks_in_target
        inside = (west <= marks_x) & (marks_x <= east) & (south <= marks_y) & (marks_y <= north)
        found_x, found_y = self._to_source.transform(marks_x[inside], marks_y[inside])
        x, y = np.r_[x, found_x], np.r_[y, found_y]
        x, y = x[np.isfinite(x + y)], y[np.isfinite(x + y)]
        # A projection can bulge, or end, between two points of the lattice.
        margin = 3 + (0 if source.crs is part.crs else math.ceil(2 * self._ratio * max(part.shape) / LATTICE))
        pieces = []
        for turn in (0, -360, 360) if source.crs.is_geographic else (0,):
            shifted = replace(source, west=source.west + turn)
            rows, columns = (source.north - y) / source.cell_height, (x - shifted.west) / source.cell_width
            if len(x):
                top, bottom = max(0, int(rows.min()) - margin), min(source.rows, int(rows.max()) + margin)
                left, right = max(0, int(columns.min()) - margin), min(source.columns, int(columns.max()) + margin)
                if top < bottom and left < right:
                    pieces.append(Piece(top, left, shifted.part(top, left, bottom - top, right - left)))
        return pieces


def _lattice(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    west, south, east, north = grid.bounds
    x, y = np.meshgrid(np.linspace(west, east, LATTICE), np.linspace(south, north, LATTICE))
    return x.ravel(), y.ravel()


def _blocks_under(piece: Piece, starts: list[np.ndarray]) -> list[tuple[int, int]]:
    down, across = (
        range(axis.searchsorted(first, "right") - 1, axis.searchsorted(first + size))
        for axis, first, size in zip(starts, (piece.top, piece.left), piece.grid.shape, strict=True)
    )
    return list(product(down, across))


def _resample(
    part: Grid, pieces: list[Piece], method: str, scale: float, corners: list[tuple[int, int]], *blocks: np.ndarray
) -> np.ndarray:
    result = np.full(part.shape, np.nan, np.float32)
    for piece in pieces:
        values = np.empty(piece.grid.shape, np.float32)
        for (top, left), block in zip(corners, blocks, strict=True):
            down, across = top - piece.top, left - piece.left
            source = block[max(0, -down) :, max(0, -across) :]
            target = values[max(0, down) :, max(0, across) :]
            common = tuple(map(slice, np.minimum(source.shape, target.shape)))
            target[common] = source[common]
        result = np.where(np.isnan(result), _warp(values, piece.grid, part, method, scale), result)
    return result


def _warp(values: np.ndarray, source: Grid, target: Grid, method: str, scale: float) -> np.ndarray:
    def profile(grid: Grid) -> dict[str, object]:
        size = {"height": grid.rows, "width": grid.columns}
        return {"crs": grid.crs.srs, "transform": grid.transform, "nodata": np.nan} | size

    with rasterio.MemoryFile() as memory:
        with memory.open(driver="GTiff", count=1, dtype="float32", **profile(source)) as raster:
            raster.write(values, 1)
        # GDAL otherwise approximates the projection, its kernel and the cells it needs per chunk, leaving seams.
        exact = {
            "tolerance": 1e-9,
            "XSCALE": scale,
            "YSCALE": scale,
            "SAMPLE_GRID": "YES",
            "SOURCE_EXTRA": max(source.shape),
        }
        with (
            memory.open() as raster,
            WarpedVRT(raster, resampling=Resampling[method], **profile(target), **exact) as warped,
        ):
            # rasterio takes no tolerance of 0, and with any other, GDAL 3.12 loses cells beside a projection's cuts.
            definition = re.sub("<MaxError>[^<]*", "<MaxError>0", warped.tags(ns="xml:VRT")["xml:VRT"])
            with rasterio.open(definition) as exactly_warped:
                return exactly_warped.read(1)
