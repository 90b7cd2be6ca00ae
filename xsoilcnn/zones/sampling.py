"""Draw a spatially even sample of a cube's complete cells, in one pass and whatever its chunks.

Every cell has a rank in Bayer's dither matrix, whose lowest ranks form a lattice of any wanted density. So the lowest
ranks among the complete cells are even over the land, however little of the grid that is. Each chunk can offer its
own lowest ranks as candidates, without knowing the other chunks.
"""

from collections.abc import Callable
from functools import partial

import dask
import dask.array as da
import numpy as np

from xsoilcnn._core.workers import chunk_edges, merge_in_tree
from xsoilcnn.geo.grid import Grid

# Takes values of shape (n_layers, n_cells), and returns the layers that a cell must have, with NaN for what is missing.
Mask = Callable[[np.ndarray], np.ndarray]

# A rank has the bits of both axes, 52 in all, which a float64 holds exactly.
BITS_PER_AXIS = 26


def even_sample(stack: da.Array, grid: Grid, size: int, seed: int, mask: Mask | None = None) -> np.ndarray:
    """Draw up to `size` complete cells, spread evenly over the area that has them.

    Parameters
    ----------
    stack : dask array of shape (1, n_layers, height, width)
    grid : Grid
        Where the stack lies.
    size : int
    seed : int
        It shifts the lattice.
    mask : callable, optional
        Decides which cells are complete. By default a cell must have all layers.

    Returns
    -------
    ndarray of shape (2 + n_layers, n_cells)
        The cells' x, their y and their values, from north to south.
    """
    height, width = grid.shape
    row_offset, column_offset = np.random.default_rng(seed).integers(2**BITS_PER_AXIS, size=2)
    row_bits = _reverse_and_space_bits(np.arange(height) + row_offset)
    column_bits = _reverse_and_space_bits(np.arange(width) + column_offset)
    chunk_rows = [np.arange(start, stop) for start, stop in chunk_edges(stack.chunks[2])]
    chunk_columns = [np.arange(start, stop) for start, stop in chunk_edges(stack.chunks[3])]

    candidates = []
    for (_, _, i, j), chunk in np.ndenumerate(stack.to_delayed()):
        rows, columns = chunk_rows[i], chunk_columns[j]
        find_candidates = partial(
            _chunk_candidates, grid, size, mask, rows, columns, row_bits[rows], column_bits[columns]
        )
        candidates.append(dask.delayed(find_candidates)(chunk))

    _, rows, columns, *values = merge_in_tree(partial(_keep_lowest_ranks, size), candidates).compute()
    x, y = grid.centres(rows, columns)
    return np.array([x, y, *values])[:, np.lexsort([columns, rows])]


def _reverse_and_space_bits(positions: np.ndarray) -> np.ndarray:
    """Reverse the bits of each position, and leave a gap beside each bit for that of the other axis."""
    result = np.zeros_like(positions)
    for bit in range(BITS_PER_AXIS):
        reversed_bit = BITS_PER_AXIS - 1 - bit
        result |= ((positions >> bit) & 1) << (2 * reversed_bit)
    return result


def _chunk_candidates(
    grid: Grid,
    size: int,
    mask: Mask | None,
    rows: np.ndarray,
    columns: np.ndarray,
    row_bits: np.ndarray,
    column_bits: np.ndarray,
    chunk: np.ndarray,
) -> np.ndarray:
    """Return the rank, row, column and values of a chunk's `size` lowest complete cells, as (3 + n_layers, n_cells)."""
    # Bayer's rank interleaves the reversed bits of (row xor column) with those of the row.
    xor_bits = row_bits[:, None] ^ column_bits
    # Adding a half keeps rank 0 from escaping the division below.
    ranks = ((xor_bits << 1) | row_bits[:, None]) + 0.5
    if grid.crs.is_geographic:
        # Cells shrink towards the poles, so they are drawn less often there.
        _, latitudes = grid.centres(rows, columns)
        ranks /= np.cos(np.radians(latitudes.clip(-90, 90)))[:, None]
    ranks = ranks.ravel()

    values = chunk.reshape(chunk.shape[1], -1)
    required = values if mask is None else mask(values)
    cells = np.flatnonzero(np.isfinite(required).all(axis=0))
    if len(cells) > size:
        cells = cells[np.argpartition(ranks[cells], size)[:size]]
    row_in_chunk, column_in_chunk = np.divmod(cells, len(columns))
    return np.vstack([ranks[cells], rows[row_in_chunk], columns[column_in_chunk], values[:, cells]])


def _keep_lowest_ranks(size: int, *candidates: np.ndarray) -> np.ndarray:
    cells = np.hstack(candidates)
    ranks = cells[0]
    return cells[:, np.argsort(ranks, kind="stable")[:size]]
