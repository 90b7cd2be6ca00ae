"""Reading a small block of a large lazy cube."""

from typing import Any

import dask.array as da
import numpy as np

from xsoilcnn.cube.layers import Layers
from xsoilcnn.geo.grid import GridSlice


def read_block(layers: Layers, names: list[str], step: int, span: GridSlice) -> np.ndarray:
    """Read the values on `span` at a time `step`, with shape (n_predictors, n_rows, n_columns).

    Cells beyond the grid are NaN. Only the span's own graph is built and run, a chunk at a time, so the cube may be
    of any size.
    """
    inside = layers.grid.clip(span)
    part = layers.part(inside, names, step)
    stack = part.stack(names, part.chunks(len(names)))[0]

    block = np.empty((len(names), span.rows, span.columns), np.float32)
    if inside != span:
        block.fill(np.nan)
    on_grid = block[:, *inside.moved(-span.top, -span.left).slices]
    if layers.is_persisted:
        on_grid[...] = _compute_on_cluster(stack)
    else:
        sink: Any = _Sink(on_grid)
        da.store(stack, sink, lock=False, scheduler="synchronous", optimize_graph=False)
    return block


def _compute_on_cluster(stack: da.Array) -> np.ndarray:
    """Compute an array whose inputs a cluster holds, whether or not this runs in one of that cluster's tasks."""
    from distributed import get_worker, worker_client

    try:
        get_worker()
    except ValueError:
        return stack.compute()
    with worker_client() as client:
        return client.compute(stack).result()


class _Sink:
    """A target for ``da.store`` that keeps Dask from hashing, or copying, the array that it fills."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __setitem__(self, key: tuple[slice, ...], values: np.ndarray) -> None:
        self.values[key] = values

    def __dask_tokenize__(self) -> int:
        return id(self)
