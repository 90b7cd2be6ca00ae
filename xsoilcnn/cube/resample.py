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
from xsoilcnn.geo.grid import LONGITUDE_SHIFTS, Grid, GridSlice, transformer

# From so many source cells along the side of a target cell, it takes their average or mode, and does not interpolate.
MIN_COARSENING_RATIO = 1.5
# In source cells. Chunks are split so that no task reads a much larger square.
MAX_SOURCE_SIDE = 2048
# A grid is traced into another CRS by a lattice of so many points along each side.
N_LATTICE_POINTS = 21
# In source cells. A window has at least this margin, for the resampling kernel.
MIN_MARGIN = 3


@dataclass(frozen=True)
class SourceWindow:
    """The `cells` of the source that a target chunk draws on, and their `grid` in that chunk's range of longitude."""

    cells: GridSlice
    grid: Grid


@dataclass(frozen=True)
class TargetChunk:
    """The `grid` of one task's result, and its `windows`: none, one, or one each side of the source's seam."""

    grid: Grid
    windows: list[SourceWindow]


class Resampler:
    """Resamples layers from a `source` grid to these `chunks` of a `target`. Each reads only the cells around it."""

    def __init__(self, source: Grid, target: Grid, chunks: Chunks) -> None:
        if source.has_same_crs(target):
            source = replace(source, crs=target.crs)
        self._source = source
        self._target = target
        self._chunks = chunks
        self._shares_crs = source.crs is target.crs
        self._to_source = transformer(target.crs, source.crs)
        x, y = transformer(source.crs, target.crs).transform(*_lattice(source))
        # The source's lattice, in the target's coordinates.
        self._source_lattice = (target.wrap_longitude(x), y)
        self._coarsening_ratio = self._measure_coarsening()
        self._task_chunks = _split_chunks(chunks, max_side=max(1, int(MAX_SOURCE_SIDE / self._coarsening_ratio)))
        self._target_chunks = self._plan_chunks()

    @property
    def overlaps(self) -> bool:
        """Whether any of the source lies on the target."""
        return any(chunk.windows for chunk in self._target_chunks.values())

    def choose_method(self, is_categorical: bool) -> str:
        """Return the name of the resampling method for a layer. Classes are never blended."""
        if self._is_aligned():
            return "nearest"
        if self._coarsening_ratio >= MIN_COARSENING_RATIO:
            return "mode" if is_categorical else "average"
        return "nearest" if is_categorical else "bilinear"

    def resample(self, layer: da.Array, method: str) -> da.Array:
        """Resample a north-up layer of (n_rows, n_columns), or each step of (n_times, n_rows, n_columns)."""
        if layer.ndim == 3:
            return da.stack([self.resample(step, method) for step in layer])
        token = tokenize(layer.name, self._target.bounds, self._target.crs.srs, self._task_chunks, method)
        name = f"resample-{token}"
        row_starts, column_starts = [np.cumsum((0, *sizes)) for sizes in layer.chunks]
        # GDAL skips cells that overhang the source by more than 2 / scale, and widens bilinear kernels below 1.
        gdal_scale = 1 / (2 * self._coarsening_ratio) if method in {"average", "mode"} else 1.0
        tasks = {}
        for index, chunk in self._target_chunks.items():
            blocks = _blocks_under(chunk.windows, row_starts, column_starts)
            corners = [(row_starts[i], column_starts[j]) for i, j in blocks]
            function = partial(_resample_chunk, chunk, method, gdal_scale, corners)
            inputs = [TaskRef((layer.name, *block)) for block in blocks]
            key = (name, *index)
            tasks[key] = Task(key, function, *inputs)
        graph = HighLevelGraph.from_collections(name, tasks, dependencies=[layer])
        resampled = da.Array(graph, name, self._task_chunks, meta=np.empty((0, 0), np.float32))
        return resampled.rechunk(self._chunks)

    def _is_aligned(self) -> bool:
        """Return whether the target's cells are those of the source, so that a layer is only cut or padded."""
        source = self._source
        target = self._target
        top = round((source.north - target.north) / source.cell_height)
        left = round((target.west - source.west) / source.cell_width)
        return self._shares_crs and target.matches(source.subgrid(top, left, *target.shape))

    def _measure_coarsening(self) -> float:
        """Return how many source cells lie along the longer side of a target cell: the median over the source."""
        x, y = self._source_lattice
        start = np.array(self._to_source.transform(x, y))
        one_cell_east = np.array(self._to_source.transform(x + self._target.cell_width, y))
        one_cell_south = np.array(self._to_source.transform(x, y - self._target.cell_height))
        source_cell = np.array([[self._source.cell_width], [self._source.cell_height]])
        with np.errstate(invalid="ignore"):
            widths = np.hypot(*((one_cell_east - start) / source_cell))
            heights = np.hypot(*((one_cell_south - start) / source_cell))
        sides = np.maximum(widths, heights)
        sides = sides[np.isfinite(sides)]
        return float(np.median(sides)) if sides.size else 1.0

    def _plan_chunks(self) -> dict[tuple[int, int], TargetChunk]:
        """Return the target's chunks by their index, each with the windows that it reads."""
        row_edges, column_edges = [chunk_edges(sizes) for sizes in self._task_chunks]
        chunks = {}
        for i, (top, bottom) in enumerate(row_edges):
            for j, (left, right) in enumerate(column_edges):
                grid = self._target.subgrid(top, left, bottom - top, right - left)
                chunks[i, j] = TargetChunk(grid, self._find_windows(grid))
        return chunks

    def _find_windows(self, chunk_grid: Grid) -> list[SourceWindow]:
        """Return the windows of the source that lie under a target chunk."""
        source = self._source
        x, y = self._trace_in_source(chunk_grid)
        if not len(x):
            return []
        margin = MIN_MARGIN
        if not self._shares_crs:
            # A projection can bulge, or end, between two points of the lattice.
            margin += math.ceil(2 * self._coarsening_ratio * max(chunk_grid.shape) / N_LATTICE_POINTS)
        windows = []
        shifts = LONGITUDE_SHIFTS if source.crs.is_geographic else (0,)
        for shift in shifts:
            shifted = replace(source, west=source.west + shift)
            cells = _cells_between(shifted, x, y).grown(margin).overlap(GridSlice(0, 0, *source.shape))
            if cells is not None:
                windows.append(SourceWindow(cells, shifted.subgrid(*cells)))
        return windows

    def _trace_in_source(self, chunk_grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Return the x and y, in the source's CRS, of points spread over a target chunk."""
        chunk_x, chunk_y = _lattice(chunk_grid)
        # A small source may slip through the chunk's lattice, so the points of its own lattice are added.
        source_x, source_y = self._source_lattice
        west, south, east, north = chunk_grid.bounds
        is_in_chunk = (west <= source_x) & (source_x <= east) & (south <= source_y) & (source_y <= north)
        x = np.concatenate([chunk_x, source_x[is_in_chunk]])
        y = np.concatenate([chunk_y, source_y[is_in_chunk]])
        x, y = self._to_source.transform(x, y)
        is_finite = np.isfinite(x + y)
        return x[is_finite], y[is_finite]


def _lattice(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y of evenly spaced points that cover a grid from edge to edge."""
    west, south, east, north = grid.bounds
    x, y = np.meshgrid(np.linspace(west, east, N_LATTICE_POINTS), np.linspace(south, north, N_LATTICE_POINTS))
    return x.ravel(), y.ravel()


def _split_chunks(chunks: Chunks, max_side: int) -> Chunks:
    """Split each chunk that is longer than `max_side`."""

    def split(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(min(max_side, size - start) for size in sizes for start in range(0, size, max_side))

    row_chunks, column_chunks = chunks
    return split(row_chunks), split(column_chunks)


def _cells_between(grid: Grid, x: np.ndarray, y: np.ndarray) -> GridSlice:
    """Return the rectangle between the outermost points, to within a cell. It may reach outside the grid."""
    rows = (grid.north - y) / grid.cell_height
    columns = (x - grid.west) / grid.cell_width
    top = int(rows.min())
    left = int(columns.min())
    return GridSlice(top, left, int(rows.max()) - top, int(columns.max()) - left)


def _blocks_under(
    windows: list[SourceWindow], row_starts: np.ndarray, column_starts: np.ndarray
) -> list[tuple[int, int]]:
    """Return the indices of the source's Dask blocks that `windows` touch, given where the blocks start."""
    blocks: set[tuple[int, int]] = set()
    for window in windows:
        cells = window.cells
        block_rows = range(row_starts.searchsorted(cells.top, "right") - 1, row_starts.searchsorted(cells.bottom))
        block_columns = range(
            column_starts.searchsorted(cells.left, "right") - 1, column_starts.searchsorted(cells.right)
        )
        blocks.update(product(block_rows, block_columns))
    return sorted(blocks)


def _resample_chunk(
    chunk: TargetChunk, method: str, gdal_scale: float, corners: list[tuple[int, int]], *blocks: np.ndarray
) -> np.ndarray:
    """Compute one chunk from the source's `blocks`, whose first rows and columns are `corners`."""
    result = np.full(chunk.grid.shape, np.nan, np.float32)
    for window in chunk.windows:
        values = _assemble(window.cells, corners, blocks)
        warped = _warp(values, window.grid, chunk.grid, method, gdal_scale)
        result = np.where(np.isnan(result), warped, result)
    return result


def _assemble(cells: GridSlice, corners: list[tuple[int, int]], blocks: tuple[np.ndarray, ...]) -> np.ndarray:
    """Return the values of `cells`, copied from the blocks that cover them."""
    values = np.empty((cells.rows, cells.columns), np.float32)
    for (top, left), block in zip(corners, blocks, strict=True):
        common = cells.overlap(GridSlice(top, left, *block.shape))
        if common is not None:
            values[common.moved(-cells.top, -cells.left).slices] = block[common.moved(-top, -left).slices]
    return values


def _warp(values: np.ndarray, source: Grid, target: Grid, method: str, gdal_scale: float) -> np.ndarray:
    """Resample an array with GDAL, exactly, so that the result does not depend on the chunks."""
    # GDAL otherwise approximates the projection, its kernel and the cells it needs per chunk, leaving seams.
    exact_options = {
        "tolerance": 1e-9,
        "XSCALE": gdal_scale,
        "YSCALE": gdal_scale,
        "SAMPLE_GRID": "YES",
        "SOURCE_EXTRA": max(source.shape),
    }
    with rasterio.MemoryFile() as memory:
        with memory.open(driver="GTiff", count=1, dtype="float32", **_profile(source)) as raster:
            raster.write(values, 1)
        with (
            memory.open() as raster,
            WarpedVRT(raster, resampling=Resampling[method], **_profile(target), **exact_options) as warped,
        ):
            # rasterio takes no tolerance of 0, and with any other, GDAL 3.12 loses cells beside a projection's cuts.
            definition = re.sub("<MaxError>[^<]*", "<MaxError>0", warped.tags(ns="xml:VRT")["xml:VRT"])
            with rasterio.open(definition) as exactly_warped:
                # If GDAL finds no source cell under the target, it leaves the array as it was given.
                return exactly_warped.read(1, out=np.full(target.shape, np.nan, np.float32))


def _profile(grid: Grid) -> dict[str, object]:
    """Return rasterio's keywords for a raster on `grid`."""
    return {
        "crs": grid.crs.srs,
        "transform": grid.transform,
        "nodata": np.nan,
        "height": grid.rows,
        "width": grid.columns,
    }
