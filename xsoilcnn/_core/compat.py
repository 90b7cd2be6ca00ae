"""Every use of Dask's, xarray's and Zarr's private names, so that a new release of theirs breaks one module."""

import dask.array as da
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph


def culled(array: da.Array) -> da.Array:
    """The same array, with a graph that no longer knows of the chunks that it does not use.

    Dask's own culling lists every key of a graph that reads from a file or a store: 25 million for a global cube.
    """
    graph = array.dask
    known, keys, tasks = _Keys(graph), set(flatten(array.__dask_keys__())), {}
    for name in reversed(graph._toposort_layers()):
        layer, dependencies = graph.layers[name].cull(keys, known)
        if dependencies:
            tasks.update(layer)
            keys = keys.union(*dependencies.values()) - set(dependencies)
    return da.Array(HighLevelGraph({array.name: tasks}, {array.name: set()}), array.name, array.chunks, meta=array)


class _Keys:
    """Answers whether something is a key of a graph, without listing the keys of its unmaterialised layers."""

    def __init__(self, graph: HighLevelGraph) -> None:
        self._listed = [layer for layer in graph.layers.values() if layer.is_materialized()]
        self._names = {
            getattr(layer, "output", name) for name, layer in graph.layers.items() if not layer.is_materialized()
        }

    def __contains__(self, key: object) -> bool:
        return (isinstance(key, tuple) and bool(key) and key[0] in self._names) or any(
            key in own for own in self._listed
        )
