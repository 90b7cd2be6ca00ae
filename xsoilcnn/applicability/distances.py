"""Exact Euclidean distances from many rows to a reference set, in bounded memory.

Differences are taken directly. The usual |a|² − 2ab + |b|² loses small distances to cancellation,
so it only draws up a shortlist, and only in large searches.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xsoilcnn._core.compute import kernel

if TYPE_CHECKING:
    from xsoilcnn.applicability.shortlist import Shortlister

# Below these, in reference values and in differences to take, a shortlist costs more than it saves.
MIN_VALUES, MIN_WORK = 120_000, 10**9
BLOCK = 256  # reference rows that are compared at once, along the vector registers
QUERIES = 64  # rows that use a block while it is in cache


class Neighbours(NamedTuple):
    """Per query: the distance to the nearest reference row, its position, and how many rows are near."""

    distance: np.ndarray
    nearest: np.ndarray
    within: np.ndarray


class Reference:
    """(row, feature) values to search among."""

    def __init__(self, rows: np.ndarray, device: str = "cpu") -> None:
        self._rows, self._device = rows.astype(np.float32, copy=False), device

    def search(
        self, queries: np.ndarray, unit: float = 1, radius: float = 0, skip_identical: bool = False
    ) -> Neighbours:
        """Find the nearest row to each of the (n, feature) `queries`, and count those strictly within `radius`.

        Distances and `radius` are in multiples of `unit`.
        """

        def distance(square: Any) -> Any:
            return np.sqrt(np.float64(square)) / unit

        # The first float32 square that is not within the radius, so that a row exactly on it never counts.
        cutoff = np.float32((radius * unit) ** 2 * (1 - 1e-6))
        while distance(cutoff) < radius:
            cutoff = np.nextafter(cutoff, np.float32(np.inf))
        queries, everyone = queries.astype(np.float32, copy=False), np.arange(len(self._rows))
        squares, (index, count) = np.empty(len(queries)), np.empty((2, len(queries)), np.int64)
        worthwhile = self._rows.size >= MIN_VALUES and self._rows.size * len(queries) > MIN_WORK
        if worthwhile and not skip_identical:
            groups = self._shortlister.groups(queries, radius * unit)
        else:
            groups = [(np.arange(len(queries)), everyone)]
        for own, rows in groups:
            blocks = _blocks(self._rows, rows)
            found = _search(_padded(queries, own), blocks, cutoff.view(np.int32), np.int32(skip_identical))
            squares[own], nearest, count[own] = (part[: len(own)] for part in found)
            index[own] = rows[nearest]
        return Neighbours(distance(squares).reshape(-1), index, count)

    @cached_property
    def _shortlister(self) -> "Shortlister":
        from xsoilcnn.applicability.shortlist import Shortlister

        return Shortlister(self._rows, self._device)


def mean_pairwise_distance(rows: np.ndarray) -> float:
    """The mean distance over all pairs of different `rows`."""
    n, rows = len(rows), rows.astype(np.float32, copy=False)
    return _total(_padded(rows, np.arange(n)), _blocks(rows, np.arange(n)), n) / (n * (n - 1) / 2)


@kernel
def _padded(rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The `chosen` rows, in whole fours of rows and of features for the unrolled loop."""
    padded = np.zeros(((len(chosen) + 3) // 4 * 4, (rows.shape[1] + 3) // 4 * 4), np.float32)
    for i in range(len(chosen)):
        for f in range(rows.shape[1]):
            padded[i, f] = rows[chosen[i], f]
    return padded


@kernel
def _blocks(rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The `chosen` rows as (block, feature, row). The last block is filled with rows that are infinitely far away."""
    blocks = np.zeros(((len(chosen) + BLOCK - 1) // BLOCK, (rows.shape[1] + 3) // 4 * 4, BLOCK), np.float32)
    blocks[-1, 0] = np.inf
    for i in range(len(chosen)):
        for f in range(rows.shape[1]):
            blocks[i // BLOCK, f, i % BLOCK] = rows[chosen[i], f]
    return blocks


@kernel
def _square4(a: tuple[float, ...], b: tuple[float, ...], total: float) -> float:
    d0, d1, d2, d3 = a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]
    return total + d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3


@kernel
def _four(rows: np.ndarray, row: int, f: int) -> tuple[float, ...]:
    return rows[row, f], rows[row, f + 1], rows[row, f + 2], rows[row, f + 3]


@kernel
def _squared_distances(queries: np.ndarray, first: int, block: np.ndarray, squares: np.ndarray) -> None:
    """Fill `squares`, flat (4, BLOCK), for four queries. Each loaded value serves sixteen differences."""
    squares[:] = 0
    for f in range(0, queries.shape[1], 4):
        q0, q1 = _four(queries, first, f), _four(queries, first + 1, f)
        q2, q3 = _four(queries, first + 2, f), _four(queries, first + 3, f)
        r = block[f * BLOCK :]
        for j in range(BLOCK):
            row = r[j], r[BLOCK + j], r[2 * BLOCK + j], r[3 * BLOCK + j]
            squares[j] = _square4(q0, row, squares[j])
            squares[BLOCK + j] = _square4(q1, row, squares[BLOCK + j])
            squares[2 * BLOCK + j] = _square4(q2, row, squares[2 * BLOCK + j])
            squares[3 * BLOCK + j] = _square4(q3, row, squares[3 * BLOCK + j])


@kernel
def _search(
    queries: np.ndarray, blocks: np.ndarray, cutoff: np.int32, skip_zeros: np.int32
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Non-negative floats order as their bits do, and integer comparisons vectorise."""
    best, squares = np.full(len(queries), np.inf, np.float32), np.empty(4 * BLOCK, np.float32)
    index, count = np.zeros(len(queries), np.int64), np.zeros(len(queries), np.int64)
    best_bits, bits = best.view(np.int32), squares.view(np.int32)
    for start in range(0, len(queries), QUERIES):
        for b in range(len(blocks)):
            block = blocks[b].reshape(-1)
            for first in range(start, min(start + QUERIES, len(queries)), 4):
                _squared_distances(queries, first, block, squares)
                for j in range(4 * BLOCK * skip_zeros):
                    squares[j] = squares[j] if bits[j] else np.inf
                for i in range(4):
                    least, line, near = best_bits[first + i], bits[i * BLOCK :], 0
                    for j in range(BLOCK):
                        least = min(least, line[j])
                    for j in range(BLOCK if cutoff else 0):
                        near += line[j] < cutoff
                    count[first + i] += near
                    if least < best_bits[first + i]:
                        j = 0
                        while line[j] != least:
                            j += 1
                        best_bits[first + i], index[first + i] = least, b * BLOCK + j
    return best, index, count


@kernel
def _total(rows: np.ndarray, blocks: np.ndarray, n: int) -> float:
    """The sum of distances from each of the first `n` rows to the rows before it."""
    squares, totals = np.empty(4 * BLOCK, np.float32), np.zeros(BLOCK)
    for b in range(len(blocks)):
        block = blocks[b].reshape(-1)
        for first in range(b * BLOCK, n, 4):
            _squared_distances(rows, first, block, squares)
            for i in range(min(4, n - first)):
                line = squares[i * BLOCK :]
                for j in range(min(BLOCK, first + i - b * BLOCK)):
                    totals[j] += np.sqrt(line[j])
    return totals.sum()
