"""Filling a store from a cube, one bounded region per task."""

import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from xsoilcnn._core.workers import Workers, capacity
from xsoilcnn.cube.blocks import read_block
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.stores import OtherJobError, TileIndex, TileStore
from xsoilcnn.geo.extent import Area
from xsoilcnn.geo.grid import GridSlice

logger = logging.getLogger(__name__)

# A region's raw values take this share of a task's memory; the rest is for the tile at work, and for Python.
REGION_SHARE, MAX_REGION_BYTES, MAX_REGION_TILES = 0.22, 2**30, 64
# A mark's lowest bit says whether the tile's cells held any data; outside an area they are not even read.
UNREAD = 0
# So many tiles are checked even if the user opts out.
SPOT_CHECKS = 8


@dataclass(frozen=True, eq=False)
class TileJob:
    """What every region shares: `function(block, transform)` turns a tile with its halo into planes.

    The store's grid is `span` of the layers' grid.
    """

    layers: Layers
    names: list[str]
    span: GridSlice
    halo: int
    function: Callable[..., np.ndarray]
    store: TileStore
    area: Area | None = None

    def source_span(self, tiles: Sequence[TileIndex]) -> GridSlice:
        """The cells of the layers under `tiles`, with their halo."""
        joined = GridSlice.around([self.store.span(index) for index in tiles])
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


def fill(filling: TileJob, workers: Workers[Any], done: np.ndarray, label: str, pick: Callable[[Any], TileJob]) -> None:
    """Make the tiles that are not `done`. On a worker, `pick` finds this filling in what the workers share."""
    regions = _regions(filling, ~done)
    jobs = [partial(_fill_region, pick, tiles) for tiles in regions]
    try:
        written = workers.run(jobs, label, sizes=list(map(len, regions)), unit="tile")
    except Exception as error:
        error.add_note(f"Finished tiles stay in {filling.store.location}. Repeat the call to make the rest.")
        raise
    if not filling.store.finished().all():
        raise OSError(
            f"The workers' tiles are not in {filling.store.location}. Use a store that they and this process all reach."
        )
    checksums = {index: checksum for region in written for index, checksum in region.items()}
    if checksums and filling.store.checksums(list(checksums)).tolist() != list(checksums.values()):
        raise ValueError(f"Another call wrote tiles of another cube to {filling.store.location}. Choose a new store.")


def sound_tiles(filling: TileJob, workers: Workers[Any], pick: Callable[[Any], TileJob], verify: bool) -> np.ndarray:
    """Mark the tiles that need not be made again, and refuse a cube whose cells are not those that they came from.

    Unless `verify`, only a few finished tiles are checked.
    """
    store = filling.store
    done = store.finished()
    to_check = done.copy()
    if not verify:
        finished = np.flatnonzero(done)
        to_check.flat[np.random.default_rng().permutation(finished)[SPOT_CHECKS:]] = False
    regions = _regions(filling, to_check)
    if not verify:
        # A region would be read whole for a tile or two.
        regions = [[index] for region in regions for index in region]
    jobs = [partial(_find_damaged, pick, tiles) for tiles in regions]
    for damaged in workers.run(jobs, "Checking", sizes=list(map(len, regions)), unit="tile"):
        for index in damaged:
            done[index] = False
    if lost := int((to_check & ~done).sum()):
        logger.warning("%d tiles of %s have a lost or damaged chunk, and are made again.", lost, store.location)
    return done


def tile_that_fits(depth: int, halo: int) -> int:
    """The largest usual tile whose working copies, `depth` values a cell, fit a task's memory."""
    memory = capacity()[1]
    sides = (512, 256, 128, 64) if depth <= 32 else (256, 128, 64)
    return next((side for side in sides if 4 * depth * (side + 2 * halo) ** 2 <= memory / 16), 32)


def _regions(filling: TileJob, missing: np.ndarray) -> list[list[TileIndex]]:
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


def _fill_region(pick: Callable[[Any], TileJob], tiles: list[TileIndex], shared: Any) -> dict[TileIndex, int]:
    """Make the tiles, and return the checksum of each one's cells."""
    filling = pick(shared)
    checksums = {}
    for index, block in _blocks(filling, tiles):
        values = None if block is None else filling.function(block, filling.transform(index))
        checksums[index] = _checksum(block)
        try:
            filling.store.write(index, values, checksums[index])
        except Exception as error:
            where = f"{filling.store.span(index)} of {filling.store.location}"
            raise OSError(f"Cannot write the tile at {where}: {error}") from error
    return checksums


def _find_damaged(pick: Callable[[Any], TileJob], tiles: list[TileIndex], shared: Any) -> list[TileIndex]:
    filling = pick(shared)
    damaged = []
    for index, block in _blocks(filling, tiles):
        recorded = filling.store.checksum(index)
        if recorded is None or (recorded == UNREAD and block is not None):
            damaged.append(index)
        elif recorded != _checksum(block):
            raise OtherJobError(
                f"The store {filling.store.location} was begun with another cube, and is left as it is: the values at "
                f"{filling.source_span([index])} differ. Choose a new store."
            )
        elif not filling.store.is_whole(index):
            damaged.append(index)
    return damaged


def _blocks(filling: TileJob, tiles: list[TileIndex]) -> Iterator[tuple[TileIndex, np.ndarray | None]]:
    """Read a region once, and yield each tile's cells with their halo; or None for a tile outside the area."""
    wanted = list(filter(filling.is_wanted, tiles))
    yield from ((index, None) for index in tiles if index not in wanted)
    if wanted:
        region = filling.read(wanted)
        origin = filling.source_span(wanted)
        for index in wanted:
            span = filling.source_span([index]).moved(-origin.top, -origin.left)
            yield index, np.ascontiguousarray(region[:, *span.slices])


def _checksum(block: np.ndarray | None) -> int:
    if block is None:
        return UNREAD
    checksum, has_data = 0, False
    for plane in block:
        # NaN has many bit patterns.
        missing = np.isnan(plane)
        checksum, has_data = (
            zlib.crc32(np.where(missing, np.float32("inf"), plane).data, checksum),
            has_data or not missing.all(),
        )
    return 4 * checksum + 2 + has_data
