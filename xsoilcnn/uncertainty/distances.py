"""Exact Euclidean distances from many rows to a reference set, in bounded memory.

Differences are taken directly. The usual |a|² − 2ab + |b|² loses small distances to cancellation,
and its BLAS threads would compete with Dask's.
"""

import numpy as np

from xsoilcnn._kernel import kernel

BLOCK = 256  # reference rows that are compared at once, along the vector registers
QUERIES = 64  # rows that use a block while it is in cache


def nearest_distances(queries: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The distance from each of the (n, feature) `queries` to its nearest `reference` row."""
    return np.sqrt(_nearest(_padded(queries), _blocks(reference))[: len(queries)].astype(np.float64))


def mean_pairwise_distance(rows: np.ndarray) -> float:
    """The mean distance over all pairs of different `rows`."""
    n = len(rows)
    return _total(_padded(rows), _blocks(rows), n) / (n * (n - 1) / 2)


def _padded(rows: np.ndarray) -> np.ndarray:
    """Whole fours of rows and of features, for the unrolled loop."""
    return np.pad(rows.astype(np.float32, copy=False), [(0, -rows.shape[0] % 4), (0, -rows.shape[1] % 4)])


def _blocks(rows: np.ndarray) -> np.ndarray:
    """(block, feature, row). Repeating the last row to fill a block changes no minimum."""
    filled = _padded(np.pad(rows, [(0, -len(rows) % BLOCK), (0, 0)], mode="edge"))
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
def _nearest(queries: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    best = np.full(len(queries), np.inf, np.float32)
    squares = np.empty(4 * BLOCK, np.float32)
    # Non-negative floats order as their bits do, and an integer minimum vectorises.
    best_bits, bits = best.view(np.int32), squares.view(np.int32)
    for start in range(0, len(queries), QUERIES):
        for b in range(len(blocks)):
            block = blocks[b].reshape(-1)
            for first in range(start, min(start + QUERIES, len(queries)), 4):
                _squared_distances(queries, first, block, squares)
                for i in range(4):
                    least, line = best_bits[first + i], bits[i * BLOCK :]
                    for j in range(BLOCK):
                        least = min(least, line[j])
                    best_bits[first + i] = least
    return best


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
