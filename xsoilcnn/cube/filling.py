"""Filling a store from a cube, one bounded region per task."""

import logging
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from xsoilcnn._workers import Workers, capacity
from xsoilcnn.cube.extent import Area
from xsoilcnn.cube.grid import Span
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.reading import read_block
from xsoilcnn.cube.stores import OtherJobError, TileIndex, TileStore

logger = logging.getLogger(__name__)

# A region's raw values take this share of a task's memory; the rest is for the tile at work, and for Python.
REGION_SHARE, MAX_REGION_BYTES, MAX_REGION_TILES = 0.22, 2**30, 64
# A mark's lowest bit says whether the tile's cells held any data; outside an area they are not even read.
UNREAD = 0
TILES_TO_VERIFY, VALUES_TO_VERIFY = 4, 2**28


@dataclass(frozen=True, eq=False)
class Filling:
    """What every region shares: `function(block, transform)` turns a tile with its halo into planes.

    The store's grid is `span` of the layers' grid.
    """

    layers: Layers
    names: list[str]
    span: Span
    halo: int
    function: Callable[..., np.ndarray]
    store: TileStore
    area: Area | None = None

    def source_span(self, tiles: Sequence[TileIndex]) -> Span:
        """The cells of the layers under `tiles`, with their halo."""
        joined = Span.around([self.store.span(index) for index in tiles])
        return joined.moved(self.span.top, self.span.left).grown(self.halo)

    def transform(self, index: TileIndex) -> Any:
        return self.layers.grid.part(*self.source_span([index]).grown(-self.halo)).transform

    def is_wanted(self, index: TileIndex) -> bool:
        return self.area is None or bool(self.area.cells(self.transform(index), self.store.span(index)[2:]).any())

    def read(self, tiles: Sequence[TileIndex]) -> np.ndarray:
        span = self.source_span(tiles)
        try:
            return read_block(self.layers, self.names, tiles[0][0], span)
        except Exception as error:
            raise OSError(f"Cannot read the cube at {span.grown(-self.halo)}: {error}") from error


def fill(filling: Filling, workers: Workers[Any], done: np.ndarray, label: str, pick: Callable[[Any], Filling]) -> None:
    """Make the tiles that are not `done`. On a worker, `pick` finds this filling in what the workers share."""
    regions = _regions(filling, ~done)
    jobs = [partial(_fill_region, pick, tiles) for tiles in regions]
    try:
        workers.run(jobs, label, sizes=list(map(len, regions)), unit="tile")
    except Exception as error:
        error.add_note(f"Finished tiles stay in {filling.store.location}. Repeat the call to make the rest.")
        raise
    if not filling.store.finished().all():
        raise OSError(
            f"The workers' tiles are not in {filling.store.location}. Use a store that they and this process all reach."
        )


def require_same_cube(
    filling: Filling, workers: Workers[Any], done: np.ndarray, pick: Callable[[Any], Filling], is_known: bool
) -> None:
    """Read finished tiles' cells again, and compare their checksums.

    A cube in memory is compared whole, one that `is_known` by its graph at a few tiles, and any other
    as far as `VALUES_TO_VERIFY` goes.
    """
    layers, store = filling.layers, filling.store
    finished = [tuple(index) for index in np.random.default_rng().permutation(np.argwhere(done)).tolist()]
    if not layers.is_in_memory(filling.names):
        count = max(
            TILES_TO_VERIFY, 0 if is_known else VALUES_TO_VERIFY // (len(filling.names) * math.prod(store.tile))
        )
        # Tiles with data first: the sea is alike in every cube.
        finished = sorted(finished[: 8 * count], key=lambda index: -(store.checksum(index) & 1))[:count]
    changed = workers.run([partial(_has_changed, pick, index) for index in finished], "Checking", unit="tile")
    if any(changed):
        raise OtherJobError(
            f"The store {store.location} was begun with another cube, and is left as it is: the values at "
            f"{filling.source_span([finished[changed.index(True)]])} differ. Choose a new store."
        )


def tile_that_fits(depth: int, halo: int) -> int:
    """The largest usual tile whose working copies, `depth` values a cell, fit a task's memory."""
    memory = capacity()[1]
    sides = (512, 256, 128, 64) if depth <= 32 else (256, 128, 64)
    return next((side for side in sides if 4 * depth * (side + 2 * halo) ** 2 <= memory / 16), 32)


def _regions(filling: Filling, missing: np.ndarray) -> list[list[TileIndex]]:
    """Group the missing tiles into blocks that fit in memory, and are enough to keep every thread busy."""
    threads, memory = capacity()
    tile, across = filling.store.tile, missing.shape[2]
    tile_bytes = 4 * len(filling.names) * (tile[0] + 2 * filling.halo) * (tile[1] + 2 * filling.halo)
    fitting = max(1, int(min(REGION_SHARE * memory, MAX_REGION_BYTES) // tile_bytes))
    if filling.layers.is_striped(filling.names):
        # Strips are decompressed whole, so a region takes as much of each as it can.
        count, height = min(fitting, across), 1
        if fitting < across and filling.halo:
            logger.warning(
                "The layers are stored in strips too wide to hold, so each is read %d times. Convert them once with "
                "cube.dsm.convert(store), and map that.",
                -(-across // fitting),
            )
    else:
        count = max(1, min(fitting, MAX_REGION_TILES, missing.sum() // (2 * threads)))
        height = 2 ** int(np.log2(count) / 2)
    width, regions = count // height, dict[TileIndex, list[TileIndex]]()
    for step, row, column in np.argwhere(missing).tolist():
        regions.setdefault((step, row // height, column // width), []).append((step, row, column))
    # The small ones last, so that all threads finish together.
    return sorted(regions.values(), key=len, reverse=True)


def _fill_region(pick: Callable[[Any], Filling], tiles: list[TileIndex], shared: Any) -> None:
    filling = pick(shared)
    wanted = list(filter(filling.is_wanted, tiles))
    region, origin = (filling.read(wanted), filling.source_span(wanted)) if wanted else (np.empty(0), None)
    for index in tiles:
        values, checksum = None, UNREAD
        if origin and index in wanted:
            span = filling.source_span([index]).moved(-origin.top, -origin.left)
            block = np.ascontiguousarray(region[:, *span.slices])
            values, checksum = filling.function(block, filling.transform(index)), _checksum(block)
        try:
            filling.store.write(index, values, checksum)
        except Exception as error:
            where = f"{filling.store.span(index)} of {filling.store.location}"
            raise OSError(f"Cannot write the tile at {where}: {error}") from error


def _has_changed(pick: Callable[[Any], Filling], index: TileIndex, shared: Any) -> bool:
    filling = pick(shared)
    mark = filling.store.checksum(index)
    return mark != UNREAD and mark != _checksum(filling.read([index]))


def _checksum(block: np.ndarray) -> int:
    checksum, has_data = 0, False
    for plane in block:
        # NaN has many bit patterns.
        missing = np.isnan(plane)
        checksum, has_data = (
            zlib.crc32(np.where(missing, np.float32("inf"), plane).data, checksum),
            has_data or not missing.all(),
        )
    return 4 * checksum + 2 + has_data
