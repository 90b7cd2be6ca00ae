"""Exact Euclidean distances from many rows to a reference set, in bounded memory.

Differences are taken directly. The usual |a|² − 2ab + |b|² loses small distances to cancellation,
and its BLAS threads would compete with Dask's.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xsoilcnn._kernel import kernel

BLOCK = 256  # reference rows that are compared at once, along the vector registers
QUERIES = 64  # rows that use a block while it is in cache


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Per query: the distance to the nearest reference row, its position, and how many rows are near."""

    distance: np.ndarray
    index: np.ndarray
    count: np.ndarray


def search(
    queries: np.ndarray, reference: np.ndarray, unit: float = 1, radius: float = 0, skip_identical: bool = False
) -> Neighbours:
    """Search `reference` for each of the (n, feature) `queries`, counting rows strictly within `radius`.

    Distances and `radius` are in multiples of `unit`.
    """

    def distance(square: Any) -> Any:
        return np.sqrt(np.float64(square)) / unit

    # The first float32 square that is not within the radius, so that a row exactly on it never counts.
    cutoff = np.float32((radius * unit) ** 2 * (1 - 1e-6))
    while distance(cutoff) < radius:
        cutoff = np.nextafter(cutoff, np.float32(np.inf))
    found = _search(_padded(queries), _blocks(reference), cutoff.view(np.int32), np.int32(skip_identical))
    squares, index, count = (part[: len(queries)] for part in found)
    return Neighbours(distance(squares.astype(np.float64)).reshape(-1), index, count)


def mean_pairwise_distance(rows: np.ndarray) -> float:
    """The mean distance over all pairs of different `rows`."""
    n = len(rows)
    return _total(_padded(rows), _blocks(rows), n) / (n * (n - 1) / 2)


def _padded(rows: np.ndarray) -> np.ndarray:
    """Whole fours of rows and of features, for the unrolled loop."""
    return np.pad(rows.astype(np.float32, copy=False), [(0, -rows.shape[0] % 4), (0, -rows.shape[1] % 4)])


def _blocks(rows: np.ndarray) -> np.ndarray:
    """(block, feature, row). The last block is filled up with rows that are infinitely far away."""
    filled = _padded(np.pad(rows, [(0, -len(rows) % BLOCK), (0, 0)], constant_values=np.inf))
    return np.ascontiguousarray(filled.reshape(-1, BLOCK, filled.shape[1]).transpose(0, 2, 1))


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
