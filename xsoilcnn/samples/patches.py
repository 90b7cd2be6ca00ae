"""Cutting windows around cells out of a chunked stack, with one task per chunk that a window touches.

A task sees only its own chunk, and cuts a *fragment*: the windows that touch the chunk, NaN outside it. So no chunk
waits in memory for its neighbours. The fragments are merged into whole patches afterwards.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from xsoilcnn._core.compute import kernel

VALUES_PER_CHUNK = 2**24  # 64 MB of float32

# Takes a fragment's index, the fragment, and the (n_predictors, n_rows, n_columns) chunk that it was cut from.
FragmentFunction = Callable[[int, np.ndarray, np.ndarray], Any]


class Windows:
    """The square windows around some cells of a stack of layers.

    Parameters
    ----------
    stack : dask array of shape (n_steps, n_predictors, n_rows, n_columns)
        As from `Layers.stack`.
    cells : ndarray of shape (n_points, 3)
        The time step, row and column of each window's centre.
    size : int
        The side of a window. Its cells beyond the grid are NaN.
    wraps : bool
        Whether windows continue across the seam of a global grid.

    Attributes
    ----------
    shape : tuple of int
        (n_points, n_predictors, size, size).
    fragment_points : list of ndarray
        For each fragment, the positions in `cells` of the windows that it holds.
    """

    def __init__(self, stack: da.Array, cells: np.ndarray, size: int, wraps: bool) -> None:
        self.shape = (len(cells), stack.shape[1], size, size)
        self._stack = stack
        offsets = np.arange(size) - size // 2
        self._rows = cells[:, 1, None] + offsets
        self._columns = cells[:, 2, None] + offsets
        if wraps:
            self._columns %= stack.shape[3]
        self._row_edges = np.cumsum((0, *stack.chunks[2]))
        self._column_edges = np.cumsum((0, *stack.chunks[3]))

        chunk_rows = _chunk_numbers(self._rows, self._row_edges)
        chunk_columns = _chunk_numbers(self._columns, self._column_edges)
        points_by_chunk: dict[tuple[int, int, int], list[int]] = {}
        for point, step in enumerate(cells[:, 0].tolist()):
            for i in set(chunk_rows[point]):
                for j in set(chunk_columns[point]):
                    points_by_chunk.setdefault((step, i, j), []).append(point)
        self._chunks = sorted(points_by_chunk)
        self.fragment_points = [np.array(points_by_chunk[chunk]) for chunk in self._chunks]

    def to_dask(self) -> da.Array:
        """Return the windows as a lazy array of `shape`, in the points' order."""
        chunks = patch_chunks(self.shape)
        points_per_chunk = chunks[0][0]
        fragments_by_chunk: list[list[int]] = [[] for _ in chunks[0]]
        for index, points in enumerate(self.fragment_points):
            for chunk in np.unique(points // points_per_chunk):
                fragments_by_chunk[chunk].append(index)

        cut_name, graph = self._cutting_graph(_return_fragment)
        name = f"merge-{cut_name}"
        tasks = {}
        for chunk, (indices, n_points) in enumerate(zip(fragments_by_chunk, chunks[0], strict=True)):
            positions = [self.fragment_points[index] - chunk * points_per_chunk for index in indices]
            fragments = List(*(TaskRef((cut_name, index)) for index in indices))
            key = (name, chunk, 0, 0, 0)
            tasks[key] = Task(key, partial(merge_fragments, n_points, positions), fragments)
        graph = _add_layer(graph, name, tasks, depends_on=cut_name)
        return da.Array(graph, name, chunks, meta=np.empty((0, 0, 0, 0), np.float32))

    def map_fragments(self, function: FragmentFunction) -> list[Any]:
        """Compute `function` of each fragment now, and return the results in the order of `fragment_points`."""
        cut_name, graph = self._cutting_graph(function)
        name = f"all-{cut_name}"
        results = List(*(TaskRef((cut_name, index)) for index in range(len(self.fragment_points))))
        return Delayed(name, _add_layer(graph, name, {name: results}, depends_on=cut_name)).compute()

    def _cutting_graph(self, function: FragmentFunction) -> tuple[str, HighLevelGraph]:
        """Return a name, and a graph in which the key (name, index) is `function` of that fragment."""
        name = f"patches-{tokenize(self._stack.name, self._chunks, self._rows, self._columns, function)}"
        tasks = {}
        for index, ((step, i, j), points) in enumerate(zip(self._chunks, self.fragment_points, strict=True)):
            rows = self._rows[points] - self._row_edges[i]
            columns = self._columns[points] - self._column_edges[j]
            cut = partial(_cut_fragment, function, index, rows, columns)
            tasks[name, index] = Task((name, index), cut, TaskRef((self._stack.name, step, 0, i, j)))
        return name, HighLevelGraph.from_collections(name, tasks, dependencies=[self._stack])


def patch_chunks(shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Return the Dask chunks for patches of this `shape`, which are cut only between samples."""
    values_per_patch = int(np.prod(shape[1:]))
    patches_per_chunk = max(1, VALUES_PER_CHUNK // values_per_patch)
    return da.core.normalize_chunks((patches_per_chunk, -1, -1, -1), shape)


def merge_fragments(n_points: int, positions: Iterable[np.ndarray], fragments: Iterable[np.ndarray]) -> np.ndarray:
    """Lay `fragments` over each other at their `positions`, leaving out the windows beyond 0 to `n_points`."""
    merged = None
    for points, fragment in zip(positions, fragments, strict=True):
        if merged is None:
            merged = np.full((n_points, *fragment.shape[1:]), np.nan, np.float32)
        is_wanted = (points >= 0) & (points < n_points)
        wanted = points[is_wanted]
        # Only one fragment has each cell, and fmax prefers any number to NaN.
        merged[wanted] = np.fmax(merged[wanted], fragment[is_wanted])
    assert merged is not None
    return merged


def _chunk_numbers(cells: np.ndarray, edges: np.ndarray) -> list[list[int]]:
    """Return the chunk of each of the `cells` along one axis; for those beyond the grid, the nearest."""
    on_grid = cells.clip(0, edges[-1] - 1)
    return (np.searchsorted(edges, on_grid, side="right") - 1).tolist()


def _add_layer(graph: HighLevelGraph, name: str, tasks: dict[Any, Any], depends_on: str) -> HighLevelGraph:
    return HighLevelGraph({**graph.layers, name: tasks}, {**graph.dependencies, name: {depends_on}})


def _return_fragment(index: int, fragment: np.ndarray, block: np.ndarray) -> np.ndarray:
    return fragment


def _cut_fragment(
    function: FragmentFunction, index: int, rows: np.ndarray, columns: np.ndarray, chunk: np.ndarray
) -> Any:
    block = chunk[0]
    return function(index, _copy_windows(block, rows, columns), block)


@kernel
def _copy_windows(block: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Copy the windows with these (n_points, size) `rows` and `columns` out of a block, with NaN outside it."""
    windows = np.full((len(rows), len(block), rows.shape[1], columns.shape[1]), np.nan, np.float32)
    for predictor in range(block.shape[0]):
        for point in range(len(rows)):
            for i in range(rows.shape[1]):
                if 0 <= rows[point, i] < block.shape[1]:
                    for j in range(columns.shape[1]):
                        if 0 <= columns[point, j] < block.shape[2]:
                            windows[point, predictor, i, j] = block[predictor, rows[point, i], columns[point, j]]
    return windows
