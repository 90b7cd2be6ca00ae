"""What a stored map will cost, extrapolated from a few timed tiles."""

import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn._core.storage import Location
from xsoilcnn._core.workers import Workers
from xsoilcnn.cube.blocks import read_block
from xsoilcnn.cube.tile_jobs import BYTES_PER_VALUE, TileJob
from xsoilcnn.cube.tile_store import TileIndex
from xsoilcnn.mapping.request import MapRequest
from xsoilcnn.mapping.stored import make_tile_job, store_tile_shape

MAX_SURVEYED_TILES = 100
# Python with torch loaded, and a network's features for one piece of a tile.
BASE_BYTES = 600 * 10**6
# About how many copies of a tile's values a task holds at once.
WORKING_COPIES = 5
# A region of neighbouring tiles decompresses each stored chunk about twice; a lone tile, nine times.
REGION_READ_SHARE = 0.35


@dataclass(frozen=True, repr=False)
class Estimate(Summarised):
    """The cost of ``predict(store=...)`` on threads like those that were timed.

    Attributes
    ----------
    cells : int
        The number of cells in the map, over all time steps.
    tiles : int
        The number of tiles in the map, over all time steps.
    timed_tiles : int
        The number of tiles that were read and predicted for this estimate.
    valid_share : float
        The share of cells with data, in the first layer of up to 100 random tiles.
    core_seconds : float
        The time to read and predict all tiles on one core. Writing adds little.
    memory_per_thread : int
        The least memory that a task needs, in bytes.
    store_bytes : int
        The compressed size of the bands.
    """

    cells: int
    tiles: int
    timed_tiles: int
    valid_share: float
    core_seconds: float
    memory_per_thread: int
    store_bytes: int

    def _summary(self) -> Summary:
        facts = {
            "Cells": f"{self.cells:,} in {self.tiles:,} tiles, about {self.valid_share:.0%} with data",
            "Work": f"{self.core_seconds / 3600:.3g} core hours, from {self.timed_tiles} timed tiles",
            "Memory": f"at least {self.memory_per_thread / 1e9:.1f} GB a thread",
            "Store": f"{self.store_bytes / 1e9:.3g} GB",
        }
        threads = pd.Index([count for count in (1, 4, 16, 64, 256, 1024) if count <= self.tiles], name="threads")
        durations = pd.DataFrame({"minutes": self.core_seconds / 60 / threads}, index=threads)
        return Summary("xsoilcnn.Estimate", facts, durations)


def estimate_cost(request: MapRequest, n_timed_tiles: int, progress: bool | None) -> Estimate:
    """Survey random tiles for data, time the fullest of them, and extrapolate to the whole map."""
    job = make_tile_job(request, Location(None), store_tile_shape(request))
    workers = Workers(job, progress, durable=True)
    n_steps = job.store.shape[0]
    n_cells = n_steps * request.extent.rows * request.extent.columns

    surveyed = _draw_tiles(job.store.shape)
    counts = workers.run([partial(_count_cells, index) for index in surveyed], "Surveying", unit="tile")
    n_read, n_valid, n_surveyed = np.transpose(counts)
    read_share = n_read.sum() / n_surveyed.sum()
    valid_share = n_valid.sum() / n_surveyed.sum()

    fullest = np.argsort(-n_valid, kind="stable")[:n_timed_tiles]
    timings = workers.run([partial(_time_tile, surveyed[position]) for position in fullest], "Timing", unit="tile")
    read_seconds, predict_seconds, compressed_bytes, n_timed_cells = np.sum(timings, axis=0)

    # Reading grows with the cells that are read; predicting and storing, with the cells that have data.
    halo_factor = REGION_READ_SHARE if request.halo else 1
    read_factor = halo_factor * n_cells * read_share / n_timed_cells
    valid_factor = n_cells * valid_share / max(n_valid[fullest].sum(), 1)
    cells_per_block = np.prod(np.add(job.store.tile, 2 * request.halo))
    working_bytes = WORKING_COPIES * BYTES_PER_VALUE * request.values_per_cell * cells_per_block
    return Estimate(
        cells=n_cells,
        tiles=int(np.prod(job.store.shape)),
        timed_tiles=len(fullest),
        valid_share=float(valid_share),
        core_seconds=float(read_seconds * read_factor + predict_seconds * valid_factor),
        memory_per_thread=int(BASE_BYTES + working_bytes),
        store_bytes=int(compressed_bytes * valid_factor),
    )


def _draw_tiles(shape: TileIndex) -> list[TileIndex]:
    """Return up to `MAX_SURVEYED_TILES` random tiles of a store, the same ones on every call."""
    n_tiles = int(np.prod(shape))
    positions = np.random.default_rng(0).choice(n_tiles, min(n_tiles, MAX_SURVEYED_TILES), replace=False)
    indices = np.column_stack(np.unravel_index(positions, shape))
    return [tuple(index) for index in indices.tolist()]


def _count_cells(index: TileIndex, job: TileJob) -> tuple[int, int, int]:
    """Return how many cells of a tile would be read, how many have data, and how many there are."""
    cells = job.tile_cells(index)
    n_cells = cells.rows * cells.columns
    if not job.is_in_area(index):
        return 0, 0, n_cells
    first_layer = next((name for name in job.names if name in job.layers.on_grid), job.names[0])
    step = index[0]
    is_valid = np.isfinite(read_block(job.layers, [first_layer], step, cells)[0])
    if job.area is not None:
        is_valid &= job.area.cell_mask(job.transform(index), is_valid.shape)
    return n_cells, int(is_valid.sum()), n_cells


def _time_tile(index: TileIndex, job: TileJob) -> tuple[float, float, int, int]:
    """Return the seconds to read a tile and to predict it, its compressed bytes, and its number of cells."""
    from numcodecs import Zstd

    start = time.perf_counter()
    block = job.read([index])
    read_seconds = time.perf_counter() - start

    _warm_up(block, index, job)
    start = time.perf_counter()
    planes = job.function(block, job.transform(index))
    predict_seconds = time.perf_counter() - start

    compressed_bytes = sum(len(Zstd().encode(plane)) for plane in planes)
    return read_seconds, predict_seconds, compressed_bytes, planes[0].size


def _warm_up(block: np.ndarray, index: TileIndex, job: TileJob) -> None:
    """Predict 2 × 2 cells from the first one with data, so that imports and compilation are not timed."""
    halo = job.halo
    has_data = np.isfinite(block).all(axis=0)[halo:, halo:]
    row, column = np.unravel_index(has_data.argmax(), has_data.shape)
    side = 2 * halo + 2
    corner = block[:, row : row + side, column : column + side]
    if min(corner.shape[1:]) > 2 * halo:
        job.function(np.ascontiguousarray(corner), job.transform(index))
