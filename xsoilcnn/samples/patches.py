"""Cutting windows around cells out of a chunked stack, with one task per chunk that holds points."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from xsoilcnn._kernel import kernel
from xsoilcnn.samples.groups import number_groups

VALUES_PER_CHUNK = 2**24


class Windows:
    """Windows of `size` cells around `cells`, (n, 3) of time, row and column, in a stack of layers.

    Cells beyond the grid are NaN, except across the seam of a grid that `wraps`.
    """

    def __init__(self, stack: da.Array, cells: np.ndarray, size: int, wraps: bool) -> None:
        self._stack, self._size = stack, size
        self._steps, rows, columns = cells.T
        offsets = np.arange(size) - size // 2
        self._rows, self._columns = rows[:, None] + offsets, columns[:, None] + offsets
        if wraps:
            self._columns %= stack.shape[3]
        self._starts = [np.cumsum((0, *sizes)) for sizes in stack.chunks[2:]]
        chunk = number_groups(self._chunk_of(0, rows), self._chunk_of(1, columns), self._steps)
        order = np.argsort(chunk, kind="stable")
        self._groups = np.split(order, np.flatnonzero(np.diff(chunk[order])) + 1)
        self._restore = np.argsort(order)

    def lazy(self) -> da.Array:
        """The windows as (point, predictor, y, x), in the points' order."""
        name, graph = self._graph(_windows_only)
        shape = (self._stack.shape[1], self._size, self._size)
        chunks = (tuple(map(len, self._groups)), *((size,) for size in shape))
        by_chunk = da.Array(graph, name, chunks, meta=np.empty((0, 0, 0, 0), np.float32))
        per_chunk = max(1, VALUES_PER_CHUNK // int(np.prod(shape)))
        return by_chunk[self._restore].rechunk((per_chunk, -1, -1, -1))

    def reduce(self, function: Callable[[np.ndarray, Sequence[np.ndarray]], Any]) -> list[Any]:
        """Compute `function(windows, the chunks they came from)` for each group of points."""
        name, graph = self._graph(function)
        gather = {f"all-{name}": List(*(TaskRef((name, i, 0, 0, 0)) for i in range(len(self._groups))))}
        layers, dependencies = (
            {**graph.layers, f"all-{name}": gather},
            {**graph.dependencies, f"all-{name}": {name}},
        )
        return Delayed(f"all-{name}", HighLevelGraph(layers, dependencies)).compute()

    def in_order(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Join one array per group into the points' order."""
        return np.concatenate(parts)[self._restore]

    def _chunk_of(self, axis: int, cells: np.ndarray) -> np.ndarray:
        starts = self._starts[axis]
        return np.searchsorted(starts, cells.clip(0, starts[-1] - 1), side="right") - 1

    def _graph(self, function: Callable[..., Any]) -> tuple[str, HighLevelGraph]:
        name = f"patches-{tokenize(self._stack.name, self._steps, self._rows, self._columns, function)}"
        tasks = {}
        for index, group in enumerate(self._groups):
            rows, columns = self._rows[group], self._columns[group]
            reaches = zip(self._chunk_of(0, rows).tolist(), self._chunk_of(1, columns).tolist(), strict=True)
            needed = sorted({pair for down, across in reaches for pair in product(set(down), set(across))})
            corners = np.array([(self._starts[0][i], self._starts[1][j]) for i, j in needed])
            blocks = [TaskRef((self._stack.name, int(self._steps[group[0]]), 0, i, j)) for i, j in needed]
            key = (name, index, 0, 0, 0)
            tasks[key] = Task(key, _cut, function, rows, columns, corners, *blocks)
        return name, HighLevelGraph.from_collections(name, tasks, dependencies=[self._stack])


def _windows_only(windows: np.ndarray, blocks: Sequence[np.ndarray]) -> np.ndarray:
    return windows


def _cut(
    function: Callable[..., Any],
    rows: np.ndarray,
    columns: np.ndarray,
    corners: np.ndarray,
    *blocks: np.ndarray,
) -> Any:
    blocks = tuple(block[0] for block in blocks)
    windows = np.full((len(rows), len(blocks[0]), rows.shape[1], columns.shape[1]), np.nan, np.float32)
    for block, (top, left) in zip(blocks, corners, strict=True):
        _copy_overlap(block, rows - top, columns - left, windows)
    return function(windows, blocks)


@kernel
def _copy_overlap(block: np.ndarray, rows: np.ndarray, columns: np.ndarray, windows: np.ndarray) -> None:
    for p in range(block.shape[0]):
        for n in range(len(rows)):
            for i in range(rows.shape[1]):
                if 0 <= rows[n, i] < block.shape[1]:
                    for j in range(columns.shape[1]):
                        if 0 <= columns[n, j] < block.shape[2]:
                            windows[n, p, i, j] = block[p, rows[n, i], columns[n, j]]
