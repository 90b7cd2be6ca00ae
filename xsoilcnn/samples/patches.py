"""Cutting windows around cells out of a chunked stack, with one task per chunk that a window touches.

A task sees only its own chunk, and cuts a fragment: the windows that touch it, NaN outside it. No chunk waits
in memory for its neighbours, and fragments are merged afterwards.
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

VALUES_PER_CHUNK = 2**24


class Windows:
    """Windows of `size` cells around `cells`, (n, 3) of time, row and column, in a stack of layers.

    Cells beyond the grid are NaN, except across the seam of a grid that `wraps`.

    Attributes
    ----------
    fragments
        For each touched chunk, the positions in `cells` whose windows touch it.
    """

    def __init__(self, stack: da.Array, cells: np.ndarray, size: int, wraps: bool) -> None:
        self._stack, self.shape = stack, (len(cells), stack.shape[1], size, size)
        offsets = np.arange(size) - size // 2
        self._rows, self._columns = cells[:, 1, None] + offsets, cells[:, 2, None] + offsets
        if wraps:
            self._columns %= stack.shape[3]
        self._starts = [np.cumsum((0, *sizes)) for sizes in stack.chunks[2:]]
        down, across = (
            (np.searchsorted(starts, own.clip(0, starts[-1] - 1), side="right") - 1).tolist()
            for starts, own in zip(self._starts, (self._rows, self._columns), strict=True)
        )
        touching: dict[tuple[int, int, int], list[int]] = {}
        for point, step in enumerate(cells[:, 0].tolist()):
            for i in set(down[point]):
                for j in set(across[point]):
                    touching.setdefault((step, i, j), []).append(point)
        self._chunks = sorted(touching)
        self.fragments = [np.array(touching[chunk]) for chunk in self._chunks]

    def lazy(self) -> da.Array:
        """The windows as (point, predictor, y, x), in the points' order."""
        name, graph = self._graph(_fragment_only)
        merged, tasks, chunks = f"merge-{name}", {}, patch_chunks(self.shape)
        parts: list[list[int]] = [[] for _ in chunks[0]]
        for index, points in enumerate(self.fragments):
            for part in np.unique(points // chunks[0][0]):
                parts[part].append(index)
        for part, (indices, count) in enumerate(zip(parts, chunks[0], strict=True)):
            positions = [self.fragments[index] - part * chunks[0][0] for index in indices]
            key, fragments = (merged, part, 0, 0, 0), List(*(TaskRef((name, index)) for index in indices))
            tasks[key] = Task(key, partial(merge, count, positions), fragments)
        return da.Array(_on_top(graph, name, merged, tasks), merged, chunks, meta=np.empty((0,) * 4, np.float32))

    def map(self, function: Callable[[int, np.ndarray, np.ndarray], Any]) -> list[Any]:
        """Compute `function(index, fragment, its chunk)` for each fragment."""
        name, graph = self._graph(function)
        gather = {f"all-{name}": List(*(TaskRef((name, index)) for index in range(len(self.fragments))))}
        return Delayed(f"all-{name}", _on_top(graph, name, f"all-{name}", gather)).compute()

    def _graph(self, function: Callable[..., Any]) -> tuple[str, HighLevelGraph]:
        name = f"patches-{tokenize(self._stack.name, self._chunks, self._rows, self._columns, function)}"
        tasks = {}
        for index, ((step, i, j), points) in enumerate(zip(self._chunks, self.fragments, strict=True)):
            cut = partial(
                _cut,
                function,
                index,
                self._rows[points] - self._starts[0][i],
                self._columns[points] - self._starts[1][j],
            )
            tasks[name, index] = Task((name, index), cut, TaskRef((self._stack.name, step, 0, i, j)))
        return name, HighLevelGraph.from_collections(name, tasks, dependencies=[self._stack])


def patch_chunks(shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    return da.core.normalize_chunks((max(1, VALUES_PER_CHUNK // int(np.prod(shape[1:]))), -1, -1, -1), shape)


def merge(count: int, positions: Iterable[np.ndarray], fragments: Iterable[np.ndarray]) -> np.ndarray:
    """Lay `fragments` over each other at their `positions`, leaving out those beyond 0 to `count`."""
    merged = None
    for at, fragment in zip(positions, fragments, strict=True):
        merged = np.full((count, *fragment.shape[1:]), np.nan, np.float32) if merged is None else merged
        wanted = (at >= 0) & (at < count)
        merged[at[wanted]] = np.fmax(merged[at[wanted]], fragment[wanted])
    assert merged is not None
    return merged


def _on_top(graph: HighLevelGraph, below: str, name: str, tasks: dict[Any, Any]) -> HighLevelGraph:
    return HighLevelGraph({**graph.layers, name: tasks}, {**graph.dependencies, name: {below}})


def _fragment_only(index: int, fragment: np.ndarray, block: np.ndarray) -> np.ndarray:
    return fragment


def _cut(function: Callable[..., Any], index: int, rows: np.ndarray, columns: np.ndarray, block: np.ndarray) -> Any:
    return function(index, _copy_overlap(block[0], rows, columns), block[0])


@kernel
def _copy_overlap(block: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    windows = np.full((len(rows), len(block), rows.shape[1], columns.shape[1]), np.nan, np.float32)
    for p in range(block.shape[0]):
        for n in range(len(rows)):
            for i in range(rows.shape[1]):
                if 0 <= rows[n, i] < block.shape[1]:
                    for j in range(columns.shape[1]):
                        if 0 <= columns[n, j] < block.shape[2]:
                            windows[n, p, i, j] = block[p, rows[n, i], columns[n, j]]
    return windows
