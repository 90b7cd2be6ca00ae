"""Sums of a map over regions, computed one chunk at a time.

The interval of a total needs the covariance between all cells of a region. To keep that affordable, the cells are
grouped into square blocks, and only each block's `block_sums` are kept.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd

from xsoilcnn._core.display import dask_progress_bar
from xsoilcnn._core.workers import as_shared_task, chunk_edges, merge_in_tree
from xsoilcnn.geo.geodesy import Space, cell_areas
from xsoilcnn.geo.grid import Grid, GridSlice, transformer
from xsoilcnn.geo.regions import clip_to_cells, covered_cells
from xsoilcnn.uncertainty.aggregation import ErrorSize
from xsoilcnn.uncertainty.block_moments import block_sums

# About how many blocks a region is divided into, and the most that its outline may cross.
BLOCKS_PER_REGION = 400
MAX_BLOCKS_ON_OUTLINE = 1500


@dataclass(frozen=True, eq=False)
class RegionSums:
    """The sums over a region, or over the part of it in some chunks.

    Attributes
    ----------
    by_plane
        The mapped area, the total, the area outside the AOA and the area of gaps, of shape (n_planes, 4).
    block_ids
        The numbers that identify the region's blocks across chunks.
    by_block
        Their `block_sums`, of shape (n_blocks, n_planes, n_sums).
    """

    by_plane: np.ndarray
    block_ids: np.ndarray
    by_block: np.ndarray


def sum_by_region(
    values: da.Array,
    aoa: da.Array | None,
    grid: Grid,
    shapes: np.ndarray,
    error_sizes: Sequence[ErrorSize],
    space: Space,
    progress: bool | None,
) -> dict[int, RegionSums]:
    """Return the sums over each shape that meets the grid, by its position. Only chunks under a shape are computed.

    Parameters
    ----------
    values
        The north-up map, of shape (..., n_rows, n_columns). Each combination of leading indices is a plane.
    aoa
        The area of applicability, with the last axes of `values`.
    shapes
        The regions, in columns and rows of `grid`.
    error_sizes
        How the error grows with the mean, for each plane.
    """
    import shapely

    block_sides = _block_sides(shapes)
    shape_tree = shapely.STRtree(shapes)
    row_chunks, column_chunks = values.chunks[-2:]
    bands = [values] if aoa is None else [values, aoa]
    delayed_bands = [_delayed_chunks(band, row_chunks, column_chunks) for band in bands]
    error_model = as_shared_task((error_sizes, space), "errors")

    tasks = []
    all_edges = product(chunk_edges(row_chunks), chunk_edges(column_chunks))
    for position, ((top, bottom), (left, right)) in enumerate(all_edges):
        cells = GridSlice(top, left, bottom - top, right - left)
        pieces = []
        for region in shape_tree.query(shapely.box(left, top, right, bottom)):
            shape = clip_to_cells(shapes[region], cells)
            if not shape.is_empty:
                pieces.append(_RegionPiece(int(region), shape, block_sides[region]))
        if pieces:
            band_chunks = [chunks[position] for chunks in delayed_bands]
            tasks.append(dask.delayed(_Chunk(grid, cells, pieces).sum)(error_model, *band_chunks))
    with dask_progress_bar("Summing", progress):
        return merge_in_tree(_merge_sums, tasks).compute() if tasks else {}


def _block_sides(shapes: np.ndarray) -> np.ndarray:
    """Return the side of each shape's blocks, in cells."""
    import shapely

    side_for_area = np.sqrt(shapely.area(shapes) / BLOCKS_PER_REGION)
    side_for_outline = shapely.length(shapes) / MAX_BLOCKS_ON_OUTLINE
    return np.ceil(np.maximum(side_for_area, side_for_outline)).clip(1).astype(np.int64)


def _delayed_chunks(band: da.Array, row_chunks: tuple[int, ...], column_chunks: tuple[int, ...]) -> np.ndarray:
    """Return a delayed value for each spatial chunk, row by row, that holds all the band's planes."""
    leading_chunks = [-1] * (band.ndim - 2)
    rechunked = band.rechunk((*leading_chunks, row_chunks, column_chunks))
    # Unoptimised, the two bands of a lazy map keep sharing the tasks that run the model.
    return rechunked.to_delayed(optimize_graph=False).ravel()


@dataclass(frozen=True, eq=False)
class _RegionPiece:
    """The part of a region that lies in one chunk, and the side of that region's blocks in cells."""

    region: int
    shape: Any
    block_side: int


@dataclass(frozen=True, eq=False)
class _Chunk:
    """The `cells` of one chunk of the map, and the pieces of regions in it."""

    grid: Grid
    cells: GridSlice
    pieces: list[_RegionPiece]

    def sum(
        self, error_model: tuple[Sequence[ErrorSize], Space], values: np.ndarray, aoa: np.ndarray | None = None
    ) -> dict[int, RegionSums]:
        """Return the sums of this chunk's `values` over each piece, by region."""
        error_sizes, space = error_model
        assert space.crs is not None
        planes = values.reshape(len(error_sizes), -1)
        n_cells = planes.shape[1]
        # Without an AOA, the area outside it is NaN.
        is_outside = np.full((1, n_cells), np.nan) if aoa is None else aoa.reshape(-1, n_cells) != 1
        whole_cell_areas = cell_areas(self.grid.subgrid(*self.cells))
        to_space = transformer(self.grid.crs, space.crs)
        coverage = covered_cells(np.array([piece.shape for piece in self.pieces]), self.cells)

        sums = {}
        for piece, (covered, shares) in zip(self.pieces, coverage, strict=True):
            chunk_rows, chunk_columns = np.divmod(covered, self.cells.columns)
            areas = whole_cell_areas[chunk_rows, chunk_columns] * shares
            rows = chunk_rows + self.cells.top
            columns = chunk_columns + self.cells.left
            block_id_of_cell = rows // piece.block_side * self.grid.columns + columns // piece.block_side
            block_of_cell, block_ids = pd.factorize(block_id_of_cell)
            x, y = to_space.transform(*self.grid.centres(rows, columns))
            # A world map has cells that are nowhere on the globe.
            is_on_globe = np.isfinite(x + y)
            points = space.embed(np.where(is_on_globe, x, 0), np.where(is_on_globe, y, 0))

            by_plane = []
            by_block = []
            for plane, error_size in enumerate(error_sizes):
                means = planes[plane, covered].astype(np.float64)
                is_mapped = np.isfinite(means) & is_on_globe
                mapped_area = areas.sum(where=is_mapped)
                total = (areas * means).sum(where=is_mapped)
                outside_area = (areas * is_outside[plane % len(is_outside), covered]).sum(where=is_mapped)
                gap_area = areas.sum(where=is_on_globe & ~is_mapped)
                by_plane.append([mapped_area, total, outside_area, gap_area])
                error_weights = np.where(is_mapped, areas * error_size(means), np.nan)
                by_block.append(block_sums(block_of_cell, len(block_ids), error_weights, points))
            sums[piece.region] = RegionSums(np.array(by_plane), block_ids, np.stack(by_block, axis=1))
        return sums


def _merge_sums(*chunk_sums: dict[int, RegionSums]) -> dict[int, RegionSums]:
    """Combine the sums of several chunks, region by region."""
    parts_by_region = defaultdict(list)
    for sums_by_region in chunk_sums:
        for region, sums in sums_by_region.items():
            parts_by_region[region].append(sums)
    return {region: _add_parts(parts) for region, parts in parts_by_region.items()}


def _add_parts(parts: list[RegionSums]) -> RegionSums:
    """Add up the parts of one region. A block that straddles chunks becomes one again."""
    merged_positions, block_ids = pd.factorize(np.concatenate([part.block_ids for part in parts]))
    by_block = np.zeros((len(block_ids), *parts[0].by_block.shape[1:]))
    np.add.at(by_block, merged_positions, np.concatenate([part.by_block for part in parts]))
    by_plane = np.sum([part.by_plane for part in parts], axis=0)
    return RegionSums(by_plane, block_ids, by_block)
