"""Windows around a cell, and tiles with their halos."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from xsoilcnn._core.compat import merge_small_chunks
from xsoilcnn._core.workers import chunk_edges
from xsoilcnn.geo.grid import Grid


def central(side: int, window: int) -> slice:
    """The `window` cells in the middle of a `side`.

    >>> central(9, 3)
    slice(3, 6, None)
    """
    return slice((side - window) // 2, (side + window) // 2)


def centre_cells(raw: np.ndarray) -> np.ndarray:
    """A view of (n, predictor, y, x) patches as the (n, predictor) values of their centres."""
    return raw[:, :, raw.shape[2] // 2, raw.shape[3] // 2]


def ring_numbers(window: int) -> np.ndarray:
    """Each cell's distance from the centre, in rings.

    >>> ring_numbers(5)[1].tolist()
    [2, 1, 1, 1, 2]
    """
    return np.abs(np.indices((window, window)) - window // 2).max(axis=0)


MIN_SIDE = 32
MAX_CELLS = 2048**2
MAX_VALUES = 2**26  # 256 MB of float32


def choose_tile(shape: tuple[int, int], depth: int, existing: tuple[int, int] | None = None) -> tuple[int, int]:
    """Keep `existing` chunks unless they are slivers, where the halo dominates, or too large to hold."""
    if existing is not None:
        cells = existing[0] * existing[1]
        wide_enough = all(side >= min(MIN_SIDE, size) for side, size in zip(existing, shape, strict=True))
        if wide_enough and cells <= MAX_CELLS and cells * depth <= MAX_VALUES:
            return existing
    side = 512 if depth <= 100 and max(shape) > 2048 else 256
    return min(side, shape[0]), min(side, shape[1])


def map_tiles(
    function: Callable[..., np.ndarray], stack: da.Array, grid: Grid, halo: int, planes: int, **arguments: Any
) -> da.Array:
    """Apply `function(block, transform, **arguments)` to each chunk of `stack`, extended by `halo` cells.

    `stack` is (time, predictor, row, column), and a block is one time of it.
    The halo is NaN beyond the grid, and wraps round a global one. `transform` places the block's first
    cell inside the halo. `function` returns float32 (`planes`, row, column) without the halo.
    """
    # Dask refuses a halo wider than a chunk. Such an axis becomes one chunk, and its halo is padding.
    rows, columns = (
        merge_small_chunks(sizes, halo) if sum(sizes) >= halo else (sum(sizes),) for sizes in stack.chunks[2:]
    )
    depth = {0: 0, 1: 0, 2: halo if len(rows) > 1 else 0, 3: halo if len(columns) > 1 else 0}
    mapped = da.map_overlap(
        partial(_on_tile, function, grid, halo, (chunk_edges(rows), chunk_edges(columns))),
        stack.rechunk({2: rows, 3: columns}),
        depth=depth,
        boundary={0: "none", 1: "none", 2: "none", 3: "periodic" if grid.wraps and depth[3] else "none"},
        trim=False,
        align_arrays=False,
        chunks=(stack.chunks[0], (planes,), rows, columns),
        meta=np.empty((0, 0, 0, 0), np.float32),
        token="map-tile",
        **arguments,
    )
    return mapped.rechunk({2: stack.chunks[2], 3: stack.chunks[3]})


def _on_tile(
    function: Callable[..., np.ndarray],
    grid: Grid,
    halo: int,
    edges: tuple[list[tuple[int, int]], ...],
    block: np.ndarray,
    block_id: tuple[int, ...],
    **arguments: Any,
) -> np.ndarray:
    (top, bottom), (left, right) = (axis[i] for axis, i in zip(edges, block_id[2:], strict=True))
    block = block[0]
    vertical = (halo * (top == 0), halo * (bottom == grid.rows))
    horizontal = (halo * (left == 0), halo * (right == grid.columns))
    if grid.wraps:
        if right - left == grid.columns:
            block = np.pad(block, [(0, 0), (0, 0), horizontal], mode="wrap")
        horizontal = (0, 0)
    if any(vertical + horizontal):
        block = np.pad(block, [(0, 0), vertical, horizontal], constant_values=np.nan)
    return function(block, grid.part(top, left, bottom - top, right - left).transform, **arguments)[None]
