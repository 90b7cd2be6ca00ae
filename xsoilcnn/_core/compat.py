"""Every use of the private names of Dask, xarray, Zarr and rasterio, so that a new release breaks only this module.

Each has a test in ``tests/core/test_compat.py``. Zarr is slow to import, so the functions that need it import it.
"""

from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import dask.array as da
import numpy as np
import xarray as xr
from dask.array.overlap import ensure_minimum_chunksize
from dask.callbacks import Callback
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from rasterio._err import CPLE_BaseError
from xarray.backends import BackendArray
from xarray.core.indexing import ExplicitIndexer, IndexingSupport, LazilyIndexedArray, explicit_indexing_adapter

Result = TypeVar("Result")

# The base of GDAL's errors, which some of rasterio's functions raise in place of a RasterioError.
GdalError = CPLE_BaseError
# The loggers through which rasterio reports the errors that GDAL carries on from.
GDAL_LOGGERS = ("rasterio._env", "rasterio._err")


# Dask


def cull_graph(array: da.Array) -> da.Array:
    """Return the same array with a graph that holds only the tasks that it needs.

    Dask's own culling lists every key of a graph that reads from a file or a store: 25 million for a global cube.
    """
    graph = array.dask
    all_keys = _GraphKeys(graph)
    needed_keys = set(flatten(array.__dask_keys__()))
    tasks = {}
    for name in reversed(graph._toposort_layers()):
        layer, dependencies = graph.layers[name].cull(needed_keys, all_keys)
        if dependencies:
            tasks.update(layer)
            needed_keys = needed_keys.union(*dependencies.values()) - set(dependencies)
    small_graph = HighLevelGraph({array.name: tasks}, {array.name: set()})
    return da.Array(small_graph, array.name, array.chunks, meta=array)


class _GraphKeys:
    """Tells whether something is a key of a graph, without listing the keys of its unmaterialised layers."""

    def __init__(self, graph: HighLevelGraph) -> None:
        self._materialised_layers = []
        self._unmaterialised_names = set()
        for name, layer in graph.layers.items():
            if layer.is_materialized():
                self._materialised_layers.append(layer)
            else:
                self._unmaterialised_names.add(getattr(layer, "output", name))

    def __contains__(self, key: object) -> bool:
        if isinstance(key, tuple) and key and key[0] in self._unmaterialised_names:
            return True
        return any(key in layer for layer in self._materialised_layers)


def callbacks_with_posttask(posttask: Callable[..., None]) -> list[Any]:
    """Return the ``callbacks=`` of one ``dask.compute``: the active ones, and `posttask` after each task.

    Entering a ``Callback`` would instead register it for the computations of every thread.
    """
    return [*Callback.active, Callback(posttask=posttask)._callback]


def merge_small_chunks(sizes: Sequence[int], min_size: int) -> tuple[int, ...]:
    """Merge each chunk below `min_size` with its neighbours, as ``map_overlap`` does for its halo."""
    return tuple(ensure_minimum_chunksize(min_size, sizes))


# xarray


def unloaded_data(variable: xr.Variable) -> Any:
    """Return the array that a variable wraps, as it is. ``variable.data`` would read a file that has no chunks."""
    return variable._data


def is_in_memory(variable: xr.Variable) -> bool:
    """Return whether a variable's values are loaded, and neither a Dask array nor still in a file."""
    return bool(variable._in_memory)


def lazy_array_read_within(variable: xr.Variable, context: Callable[[], AbstractContextManager[Any]]) -> Any:
    """Return lazily indexed data for a Variable, which makes each read of `variable` inside ``with context():``."""
    return LazilyIndexedArray(_ArrayReadWithin(variable, context))


class _ArrayReadWithin(BackendArray):
    def __init__(self, variable: xr.Variable, context: Callable[[], AbstractContextManager[Any]]) -> None:
        self.variable = variable
        self.context = context
        self.shape = variable.shape
        self.dtype = variable.dtype

    def __getitem__(self, key: ExplicitIndexer) -> Any:
        with self.context():
            return explicit_indexing_adapter(key, self.shape, IndexingSupport.OUTER, self._read)

    def _read(self, indexers: tuple[Any, ...]) -> np.ndarray:
        return self.variable[indexers].values


# Zarr


def run_on_zarr_loop(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine of a Zarr store on Zarr's own event loop, and return its result."""
    from zarr.core.sync import sync

    return sync(coroutine)


def set_if_absent(store: Any, key: str, content: bytes) -> None:
    """Write `content` to a Zarr store, unless it already has the `key`."""
    from zarr.core.buffer import default_buffer_prototype

    buffer = default_buffer_prototype().buffer.from_bytes(content)
    run_on_zarr_loop(store.set_if_not_exists(key, buffer))


def wrapped_store(wrapper: Any) -> Any:
    """Return the store inside a ``zarr.storage.WrapperStore``."""
    return wrapper._store
