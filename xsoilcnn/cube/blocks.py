"""Reading a small block of a large lazy cube."""

from typing import Any

import dask.array as da
import numpy as np

from xsoilcnn.cube.layers import Layers
from xsoilcnn.geo.grid import GridSlice


def read_block(layers: Layers, names: list[str], step: int, span: GridSlice) -> np.ndarray:
    """Raw (predictor, row, column) values of `span` at a time `step`; NaN where it leaves the grid.

    Only the span's own graph is built and run, a chunk at a time, so the cube may be of any size.
    """
    inside = layers.grid.clip(span)
    part = layers.part(inside, names, step)
    stack = part.stack(names, part.chunks(len(names)))[0]
    block = np.empty((len(names), span.rows, span.columns), np.float32)
    if inside != span:
        block.fill(np.nan)
    sink: Any = _Sink(block[:, inside.top - span.top :, inside.left - span.left :])
    if not layers.is_persisted:
        da.store(stack, sink, lock=False, scheduler="synchronous", optimize_graph=False)
        return block
    from distributed import get_worker, worker_client

    try:
        get_worker()
    except ValueError:
        sink.values[:, : inside.rows, : inside.columns] = stack.compute()
    else:
        with worker_client() as client:
            sink.values[:, : inside.rows, : inside.columns] = client.compute(stack).result()
    return block


class _Sink:
    """Keeps Dask from hashing, or copying, the array that it fills."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __setitem__(self, key: tuple[slice, ...], values: np.ndarray) -> None:
        self.values[key] = values

    def __dask_tokenize__(self) -> int:
        return id(self)
