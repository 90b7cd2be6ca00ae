"""What a map will cost, from a few timed tiles."""

import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn._core.storage import Location
from xsoilcnn._core.workers import Workers
from xsoilcnn.cube.blocks import read_block
from xsoilcnn.cube.stores import TileIndex
from xsoilcnn.cube.tile_jobs import TileJob
from xsoilcnn.mapping.request import Request
from xsoilcnn.mapping.stored import default_tile, tile_job_for

SURVEYED_TILES = 100
# Python with torch loaded, and a network's features for one piece of a tile.
BASE_BYTES = 600 * 10**6
# A region of neighbouring tiles decompresses each stored chunk about twice; a lone tile, nine times.
REGION_READ_SHARE = 0.35


@dataclass(frozen=True, repr=False)
class Estimate(Summarised):
    """The cost of ``predict(store=...)`` on threads like those that were timed.

    Attributes
    ----------
    valid_share
        The share of cells with data, in the first layer of up to 100 random tiles.
    core_seconds
        Reading and predicting, over all tiles. Writing adds little.
    memory_per_thread, store_bytes
        The least that a task needs, and the compressed size of the bands.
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
        threads = pd.Index([n for n in (1, 4, 16, 64, 256, 1024) if n <= self.tiles], name="threads")
        return Summary("xsoilcnn.Estimate", facts, pd.DataFrame({"minutes": self.core_seconds / 60 / threads}, threads))


def estimate_cost(request: Request, timed: int, progress: bool | None) -> Estimate:
    filling = tile_job_for(request, Location(None), default_tile(request))
    workers, shape = Workers(filling, progress, durable=True), filling.store.shape
    tiles, cells = int(np.prod(shape)), shape[0] * request.span.rows * request.span.columns
    drawn = np.random.default_rng(0).choice(tiles, min(tiles, SURVEYED_TILES), replace=False)
    surveyed = [tuple(index) for index in np.column_stack(np.unravel_index(drawn, shape)).tolist()]
    counts = np.array(workers.run([partial(_count_cells, index) for index in surveyed], "Surveying", unit="tile"))
    read_share, valid_share = counts[:, :2].sum(axis=0) / counts[:, 2].sum()
    fullest = np.argsort(-counts[:, 1], kind="stable")[:timed]
    results = workers.run([partial(_time_tile, surveyed[position]) for position in fullest], "Timing", unit="tile")
    reading, predicting, size, read_cells = np.sum(results, axis=0)
    valid = cells * valid_share / max(counts[fullest, 1].sum(), 1)
    reading *= (REGION_READ_SHARE if request.halo else 1) * cells * read_share / read_cells
    seconds = reading + predicting * valid
    working = 5 * 4 * request.depth * np.prod(np.add(filling.store.tile, 2 * request.halo))
    return Estimate(
        cells, tiles, len(fullest), float(valid_share), float(seconds), int(BASE_BYTES + working), int(size * valid)
    )


def _count_cells(index: TileIndex, filling: TileJob) -> tuple[int, int, int]:
    """A tile's cells that would be read, those that have data, and all."""
    span = filling.source_span([index]).grown(-filling.halo)
    cells = span.rows * span.columns
    if not filling.is_wanted(index):
        return 0, 0, cells
    name = next((name for name in filling.names if name in filling.layers.on_grid), filling.names[0])
    plane = read_block(filling.layers, [name], index[0], span)[0]
    inside = True if filling.area is None else filling.area.cells(filling.transform(index), plane.shape)
    return cells, int((np.isfinite(plane) & inside).sum()), cells


def _time_tile(index: TileIndex, filling: TileJob) -> tuple[float, float, int, int]:
    from numcodecs import Zstd

    start = time.perf_counter()
    block = filling.read([index])
    reading, halo = time.perf_counter() - start, filling.halo
    # A corner first, so that imports and compilation are not timed.
    row, column = np.unravel_index(
        np.isfinite(block).all(axis=0)[halo:, halo:].argmax(), np.subtract(block.shape[1:], halo)
    )
    corner = block[:, row : row + 2 * halo + 2, column : column + 2 * halo + 2]
    if min(corner.shape[1:]) > 2 * halo:
        filling.function(np.ascontiguousarray(corner), filling.transform(index))
    start = time.perf_counter()
    planes = filling.function(block, filling.transform(index))
    predicting, size = time.perf_counter() - start, sum(len(Zstd().encode(plane)) for plane in planes)
    return reading, predicting, size, planes[0].size
