"""The geometry of windows around a cell, and applying a function to a cube's tiles with their halos."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from xsoilcnn._core.compat import merge_small_chunks
from xsoilcnn._core.workers import chunk_edges
from xsoilcnn.geo.grid import Grid

# A cube's own chunks serve as tiles within these limits. In a narrower one the halo would be most of the work.
MIN_TILE_SIDE = 32
MAX_TILE_CELLS = 2048**2
MAX_TILE_VALUES = 2**26  # 256 MB of float32


# Windows


def central_slice(side: int, window: int) -> slice:
    """Return the slice of the `window` cells in the middle of an axis of `side` cells.

    >>> central_slice(9, 3)
    slice(3, 6, None)
    """
    return slice((side - window) // 2, (side + window) // 2)


def centre_cells(patches: np.ndarray) -> np.ndarray:
    """Return a view of the centres of patches: from (n_samples, n_predictors, y, x) to (n_samples, n_predictors)."""
    return patches[:, :, patches.shape[2] // 2, patches.shape[3] // 2]


def ring_numbers(window: int) -> np.ndarray:
    """Return each cell's distance from the centre of a square window, counted in rings.

    >>> ring_numbers(5)[1].tolist()
    [2, 1, 1, 1, 2]
    """
    offsets = np.indices((window, window)) - window // 2
    return np.abs(offsets).max(axis=0)


# Tiles


def lazy_tile_shape(shape: tuple[int, int], n_layers: int, existing: tuple[int, int] | None = None) -> tuple[int, int]:
    """Return the rows and columns of a tile, for a grid of `shape` with `n_layers` values in each cell.

    The `existing` chunks are kept unless they are slivers, or too large to hold.
    """
    if existing is not None:
        n_cells = existing[0] * existing[1]
        is_wide_enough = all(side >= min(MIN_TILE_SIDE, size) for side, size in zip(existing, shape, strict=True))
        if is_wide_enough and n_cells <= MAX_TILE_CELLS and n_cells * n_layers <= MAX_TILE_VALUES:
            return existing
    # Larger tiles mean fewer tasks and less halo, where the grid still gives enough of them and they fit in memory.
    side = 512 if n_layers <= 100 and max(shape) > 2048 else 256
    return min(side, shape[0]), min(side, shape[1])


def map_tiles(
    function: Callable[..., np.ndarray], stack: da.Array, grid: Grid, halo: int, n_planes: int, **arguments: Any
) -> da.Array:
    """Apply a function lazily to each chunk of `stack`, extended by a halo.

    Parameters
    ----------
    function : callable
        Called as ``function(block, transform, **arguments)``. `block` is one time step of a tile with its halo, of
        shape (n_predictors, n_rows + 2 * halo, n_columns + 2 * halo), and `transform` places the tile's own
        first cell, which is not that of its halo. It returns float32 of shape (n_planes, n_rows, n_columns).
    stack : dask array of shape (n_steps, n_predictors, grid.rows, grid.columns)
        Each chunk holds one time step and every predictor.
    grid : Grid
        The grid of `stack`.
    halo : int
        The halo's width in cells. It is NaN beyond the grid, and wraps around a global one.
    n_planes : int
        How many planes `function` returns.
    **arguments
        Passed to `function`.

    Returns
    -------
    dask array of shape (n_steps, n_planes, grid.rows, grid.columns)
        Its rows and columns are chunked as those of `stack`.
    """
    row_chunks = _chunks_for_halo(stack.chunks[2], halo)
    column_chunks = _chunks_for_halo(stack.chunks[3], halo)
    # An axis with a single chunk has no neighbours to overlap, and `_apply_to_tile` pads it instead.
    row_overlap = halo if len(row_chunks) > 1 else 0
    column_overlap = halo if len(column_chunks) > 1 else 0
    column_boundary = "periodic" if grid.wraps and column_overlap else "none"
    mapped = da.map_overlap(
        partial(_apply_to_tile, function, grid, halo, chunk_edges(row_chunks), chunk_edges(column_chunks)),
        stack.rechunk({2: row_chunks, 3: column_chunks}),
        depth={0: 0, 1: 0, 2: row_overlap, 3: column_overlap},
        boundary={0: "none", 1: "none", 2: "none", 3: column_boundary},
        trim=False,
        align_arrays=False,
        chunks=(stack.chunks[0], (n_planes,), row_chunks, column_chunks),
        meta=np.empty((0, 0, 0, 0), np.float32),
        token="map-tile",
        **arguments,
    )
    return mapped.rechunk({2: stack.chunks[2], 3: stack.chunks[3]})


def _chunks_for_halo(sizes: tuple[int, ...], halo: int) -> tuple[int, ...]:
    """Merge chunks that are narrower than the halo, which Dask refuses. An axis that is narrower becomes one chunk."""
    if sum(sizes) < halo:
        return (sum(sizes),)
    return merge_small_chunks(sizes, halo)


def _apply_to_tile(
    function: Callable[..., np.ndarray],
    grid: Grid,
    halo: int,
    row_edges: list[tuple[int, int]],
    column_edges: list[tuple[int, int]],
    block: np.ndarray,
    block_id: tuple[int, ...],
    **arguments: Any,
) -> np.ndarray:
    """Complete a block's halo at the edges of the grid, where Dask adds none, and call `function` on it."""
    _, _, tile_row, tile_column = block_id
    top, bottom = row_edges[tile_row]
    left, right = column_edges[tile_column]
    block = block[0]
    row_padding = (halo if top == 0 else 0, halo if bottom == grid.rows else 0)
    column_padding = (halo if left == 0 else 0, halo if right == grid.columns else 0)
    if grid.wraps:
        # Dask has wrapped the columns already, unless they are a single chunk.
        if right - left == grid.columns:
            block = np.pad(block, [(0, 0), (0, 0), column_padding], mode="wrap")
        column_padding = (0, 0)
    if any(row_padding) or any(column_padding):
        block = np.pad(block, [(0, 0), row_padding, column_padding], constant_values=np.nan)
    transform = grid.subgrid(top, left, bottom - top, right - left).transform
    return function(block, transform, **arguments)[None]
