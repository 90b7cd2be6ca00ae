"""Writing the tiles of a store from a cube, and checking those that it has.

Each task handles one *region*: a group of neighbouring tiles that is read at once and fits in memory.
"""

import logging
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from affine import Affine

from xsoilcnn._core.warnings import warn_user
from xsoilcnn._core.workers import Workers, capacity
from xsoilcnn.cube.blocks import read_block
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.stores import OtherJobError
from xsoilcnn.cube.tile_store import TileIndex, TileStore
from xsoilcnn.geo.extent import Area
from xsoilcnn.geo.grid import GridSlice

logger = logging.getLogger(__name__)

# Cubes are read as float32.
BYTES_PER_VALUE = 4
# A region's raw values take this share of a task's memory; the rest is for the tile at work, and for Python.
REGION_MEMORY_SHARE = 0.22
MAX_REGION_BYTES = 2**30
MAX_REGION_TILES = 64
# One copy of a tile's values takes at most this share of a task's memory.
TILE_MEMORY_SHARE = 1 / 16
# The checksum of a tile outside the area, whose cells are not even read.
UNREAD_CHECKSUM = 0
# This many finished tiles are checked even if the user opts out.
SPOT_CHECKS = 8


@dataclass(frozen=True, eq=False)
class TileJob:
    """How to make any tile of a store.

    Attributes
    ----------
    layers, names
        The cube, and those of its layers that are read.
    extent
        The cells of the cube that the store covers.
    halo
        The number of cells that are read beyond each side of a tile.
    function
        ``function(block, transform)`` converts a tile's values, with their halo, to the planes that are stored.
    store
        Where the tiles are written.
    area
        If given, tiles without a cell in it are left blank.
    """

    layers: Layers
    names: list[str]
    extent: GridSlice
    halo: int
    function: Callable[..., np.ndarray]
    store: TileStore
    area: Area | None = None

    def tile_cells(self, index: TileIndex) -> GridSlice:
        """Return the cells of the cube under a tile."""
        return self.store.tile_slice(index).moved(self.extent.top, self.extent.left)

    def cells_to_read(self, tiles: Sequence[TileIndex]) -> GridSlice:
        """Return the rectangle of the cube that holds `tiles` and their halo."""
        return GridSlice.enclosing([self.tile_cells(index) for index in tiles]).grown(self.halo)

    def transform(self, index: TileIndex) -> Affine:
        """Return the georeference of a tile without its halo."""
        return self.layers.grid.subgrid(*self.tile_cells(index)).transform

    def is_in_area(self, index: TileIndex) -> bool:
        """Return whether any cell of a tile lies in the area. Without an area, all do."""
        if self.area is None:
            return True
        cells = self.tile_cells(index)
        return bool(self.area.cell_mask(self.transform(index), (cells.rows, cells.columns)).any())

    def read(self, tiles: Sequence[TileIndex]) -> np.ndarray:
        """Read the `cells_to_read` for tiles of one time step, in the shape (n_layers, n_rows, n_columns)."""
        cells = self.cells_to_read(tiles)
        step = tiles[0][0]
        try:
            return read_block(self.layers, self.names, step, cells)
        except Exception as error:
            raise OSError(f"Cannot read the cube at {cells.grown(-self.halo)}: {error}") from error


# On a worker, this finds the job in the object that the workers share.
JobGetter = Callable[[Any], TileJob]


def _shared_job(shared: TileJob) -> TileJob:
    """Return the job where it is all that the workers share, as for a map."""
    return shared


def write_missing_tiles(
    job: TileJob, workers: Workers[Any], is_done: np.ndarray, label: str, get_job: JobGetter = _shared_job
) -> None:
    """Make and write the tiles that `is_done` does not mark. `label` is shown on the progress bar."""
    store = job.store
    regions = _group_into_regions(job, ~is_done)
    tasks = [partial(_write_region, get_job, tiles) for tiles in regions]
    try:
        checksums_by_region = workers.run(tasks, label, sizes=[len(tiles) for tiles in regions], unit="tile")
    except Exception as error:
        error.add_note(f"Finished tiles stay in {store.location}. Repeat the call to make the rest.")
        raise
    if not store.finished_tiles().all():
        raise OSError(
            f"The workers' tiles are not in {store.location}. Use a store that they and this process all reach."
        )
    checksums: dict[TileIndex, int] = {}
    for region_checksums in checksums_by_region:
        checksums.update(region_checksums)
    if checksums and store.checksums(list(checksums)).tolist() != list(checksums.values()):
        raise ValueError(f"Another call wrote tiles of another cube to {store.location}. Choose a new store.")


def find_intact_tiles(
    job: TileJob, workers: Workers[Any], verify: bool, get_job: JobGetter = _shared_job
) -> np.ndarray:
    """Mark the tiles that need not be made again, and refuse a cube whose cells are not those that they came from.

    Unless `verify`, only `SPOT_CHECKS` random finished tiles are checked.
    """
    is_finished = job.store.finished_tiles()
    if verify:
        regions = _group_into_regions(job, is_finished)
    else:
        is_checked = is_finished.copy()
        skipped = np.random.default_rng().permutation(np.flatnonzero(is_finished))[SPOT_CHECKS:]
        is_checked.flat[skipped] = False
        # Each tile is read alone, since a region would be read whole for a tile or two.
        regions = [[index] for region in _group_into_regions(job, is_checked) for index in region]
    tasks = [partial(_find_damaged_tiles, get_job, tiles) for tiles in regions]
    damaged_by_region = workers.run(tasks, "Checking", sizes=[len(tiles) for tiles in regions], unit="tile")
    damaged = [index for tiles in damaged_by_region for index in tiles]

    is_intact = is_finished.copy()
    for index in damaged:
        is_intact[index] = False
    if damaged:
        logger.warning(
            "%d tiles of %s have a lost or damaged chunk, and are made again.", len(damaged), job.store.location
        )
    return is_intact


def tile_that_fits(values_per_cell: int, halo: int) -> int:
    """Return the side of the largest usual tile whose working copies fit a task's memory."""
    _, memory = capacity()
    sides = (512, 256, 128, 64) if values_per_cell <= 32 else (256, 128, 64)
    for side in sides:
        if _block_bytes(values_per_cell, (side, side), halo) <= TILE_MEMORY_SHARE * memory:
            return side
    return 32


# Grouping tiles into regions


def _block_bytes(values_per_cell: int, tile_shape: tuple[int, int], halo: int) -> int:
    """Return the size of a tile's values with their halo."""
    n_rows, n_columns = tile_shape
    return BYTES_PER_VALUE * values_per_cell * (n_rows + 2 * halo) * (n_columns + 2 * halo)


def _group_into_regions(job: TileJob, is_selected: np.ndarray) -> list[list[TileIndex]]:
    """Group the tiles that `is_selected` marks into regions of one time step each."""
    height, width = _region_shape(job, is_selected)
    regions: dict[TileIndex, list[TileIndex]] = {}
    for step, row, column in np.argwhere(is_selected).tolist():
        regions.setdefault((step, row // height, column // width), []).append((step, row, column))
    # The small ones come last, so that all threads finish together.
    return sorted(regions.values(), key=len, reverse=True)


def _region_shape(job: TileJob, is_selected: np.ndarray) -> tuple[int, int]:
    """Return the rows and columns of tiles in a region. It fits in memory, and leaves work for every thread."""
    n_threads, memory = capacity()
    region_bytes = min(REGION_MEMORY_SHARE * memory, MAX_REGION_BYTES)
    n_fitting = max(1, int(region_bytes // _block_bytes(len(job.names), job.store.tile, job.halo)))
    if job.layers.is_striped(job.names):
        # Strips are decompressed whole, so a region takes as much of each as it can.
        n_across = is_selected.shape[2]
        if n_fitting < n_across and job.halo:
            warn_user(
                f"The layers are stored in strips too wide to hold, so each is read {math.ceil(n_across / n_fitting)} "
                "times. Convert them once with cube.dsm.convert(store), and map that."
            )
        return 1, min(n_fitting, n_across)
    n_tiles = max(1, min(n_fitting, MAX_REGION_TILES, is_selected.sum() // (2 * n_threads)))
    # The height is the largest power of two that does not exceed the width.
    height = 2 ** int(np.log2(n_tiles) / 2)
    return height, n_tiles // height


# The tasks that workers run


def _write_region(get_job: JobGetter, tiles: list[TileIndex], shared: Any) -> dict[TileIndex, int]:
    """Make and write the tiles, and return the checksum of the cells that each was made from."""
    job = get_job(shared)
    checksums = {}
    for index, block in _read_blocks(job, tiles):
        planes = None if block is None else job.function(block, job.transform(index))
        checksums[index] = _checksum(block)
        try:
            job.store.write(index, planes, checksums[index])
        except Exception as error:
            place = f"{job.store.tile_slice(index)} of {job.store.location}"
            raise OSError(f"Cannot write the tile at {place}: {error}") from error
    return checksums


def _find_damaged_tiles(get_job: JobGetter, tiles: list[TileIndex], shared: Any) -> list[TileIndex]:
    """Return the finished tiles that must be made again, and raise if one was made from other values."""
    job = get_job(shared)
    damaged = []
    for index, block in _read_blocks(job, tiles):
        stored_checksum = job.store.checksum(index)
        is_wrongly_blank = stored_checksum == UNREAD_CHECKSUM and block is not None
        if stored_checksum is None or is_wrongly_blank:
            damaged.append(index)
        elif stored_checksum != _checksum(block):
            raise OtherJobError(
                f"The store {job.store.location} was begun with another cube, and is left as it is: the values at "
                f"{job.cells_to_read([index])} differ. Choose a new store."
            )
        elif not job.store.is_readable(index):
            damaged.append(index)
    return damaged


def _read_blocks(job: TileJob, tiles: list[TileIndex]) -> Iterator[tuple[TileIndex, np.ndarray | None]]:
    """Read a region once, and yield each tile's values with their halo, or None for a tile outside the area."""
    in_area = [index for index in tiles if job.is_in_area(index)]
    for index in tiles:
        if index not in in_area:
            yield index, None
    if not in_area:
        return
    region_values = job.read(in_area)
    region_cells = job.cells_to_read(in_area)
    for index in in_area:
        cells = job.cells_to_read([index]).moved(-region_cells.top, -region_cells.left)
        yield index, np.ascontiguousarray(region_values[:, *cells.slices])


def _checksum(block: np.ndarray | None) -> int:
    """Return the checksum of a tile's values. Stores hold it, so it must never change.

    The lowest bit says whether there are any data, the next bit that the values were read, and the rest is a CRC-32.
    """
    if block is None:
        return UNREAD_CHECKSUM
    crc = 0
    has_data = False
    for plane in block:
        is_missing = np.isnan(plane)
        # NaN has many bit patterns, and infinity has one.
        crc = zlib.crc32(np.where(is_missing, np.float32("inf"), plane).data, crc)
        has_data = has_data or not is_missing.all()
    return 4 * crc + 2 + has_data
