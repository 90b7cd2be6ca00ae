"""A spatially even sample of a cube's complete cells, in one pass and whatever its chunks.

Every cell has a rank in Bayer's dither matrix, whose lowest ranks form a lattice of any wanted density. So the lowest
ranks among the complete cells are even over the land, however little of the grid that is, and each chunk can offer
its own without knowing the others.
"""

from collections.abc import Callable
from functools import partial

import dask
import dask.array as da
import numpy as np

from xsoilcnn._graphs import chunk_edges, merged_in_tree
from xsoilcnn.cube.grid import Grid

BITS = 26  # per axis, which float64 ranks hold exactly

Mask = Callable[[np.ndarray], np.ndarray]


def even_sample(stack: da.Array, grid: Grid, size: int, seed: int, mask: Mask | None = None) -> np.ndarray:
    """Up to `size` cells of a (1, layer, row, column) stack, as columns of: x, y and the layers' values.

    `mask` sets further (layer, cell) values to NaN.
    """
    offsets = np.random.default_rng(seed).integers(2**BITS, size=2)
    down, across = (_mirrored(np.arange(n) + offset) for n, offset in zip(grid.shape, offsets, strict=True))
    rows, columns = ([np.arange(*edges) for edges in chunk_edges(sizes)] for sizes in stack.chunks[2:])
    offers = [
        dask.delayed(partial(_offer, grid, size, mask, rows[i], columns[j], down[rows[i]], across[columns[j]]))(block)
        for (_, _, i, j), block in np.ndenumerate(stack.to_delayed())
    ]
    _, row, column, *values = merged_in_tree(partial(_lowest, size), offers).compute()
    return np.array([*grid.centres(row, column), *values])[:, np.lexsort([column, row])]


def _mirrored(positions: np.ndarray) -> np.ndarray:
    """The bits in reverse, with a gap beside each for the other axis."""
    return np.sum([((positions >> bit) & 1) << (2 * (BITS - 1 - bit)) for bit in range(BITS)], axis=0)


def _offer(
    grid: Grid,
    size: int,
    mask: Mask | None,
    rows: np.ndarray,
    columns: np.ndarray,
    down: np.ndarray,
    across: np.ndarray,
    block: np.ndarray,
) -> np.ndarray:
    """The lowest cells of a chunk, as columns of: rank, row, column and values."""
    values = block.reshape(block.shape[1], -1)
    ranks = ((down[:, None] ^ across) << 1 | down[:, None]) + 0.5
    if grid.crs.is_geographic:
        # Cells shrink towards the poles, and their chance with them.
        ranks /= np.cos(np.radians(grid.centres(rows, columns)[1].clip(-90, 90)))[:, None]
    cells = np.flatnonzero(np.isfinite(mask(values) if mask else values).all(axis=0))
    if len(cells) > size:
        cells = cells[np.argpartition(ranks.ravel()[cells], size)[:size]]
    return np.vstack(
        [ranks.ravel()[cells], rows[cells // len(columns)], columns[cells % len(columns)], values[:, cells]]
    )


def _lowest(size: int, *offers: np.ndarray) -> np.ndarray:
    cells = np.hstack(offers)
    return cells[:, np.argsort(cells[0], kind="stable")[:size]]
