"""Exact Euclidean distances from many rows to a reference set, in bounded memory.

Differences are taken directly. The usual |a|² − 2ab + |b|² loses small distances to cancellation,
so it only draws up a shortlist, and only in large searches.

The kernels take four queries and four features at a time, against a block of reference rows.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xsoilcnn._core.compute import kernel

if TYPE_CHECKING:
    from xsoilcnn.applicability.shortlist import Shortlister

# A shortlist costs more than it saves with fewer reference values than this, or with fewer differences to take.
MIN_VALUES = 120_000
MIN_WORK = 10**9
# The reference rows that are compared at once, along the vector registers.
BLOCK_ROWS = 256
# The queries that use a block while it is in cache.
QUERIES_PER_BATCH = 64


class Neighbours(NamedTuple):
    """For each query: the distance to the nearest reference row, that row's position, and the count of near rows."""

    distance: np.ndarray
    nearest: np.ndarray
    n_within: np.ndarray


class NeighbourSearch:
    """A nearest-neighbour search among `reference` rows of shape (n_rows, n_features)."""

    def __init__(self, reference: np.ndarray, device: str = "cpu") -> None:
        self._reference = reference.astype(np.float32, copy=False)
        self._device = device

    def query(
        self, queries: np.ndarray, unit: float = 1, radius: float = 0, skip_identical: bool = False
    ) -> Neighbours:
        """Find the nearest row to each query, and count the rows strictly within `radius`.

        Parameters
        ----------
        queries : ndarray of shape (n_queries, n_features)
        unit : float
            Distances and `radius` are in multiples of this.
        skip_identical : bool
            Whether to pass over the rows that equal the query.
        """
        queries = queries.astype(np.float32, copy=False)
        n_queries = len(queries)
        n_values = self._reference.size
        if n_values >= MIN_VALUES and n_values * n_queries > MIN_WORK and not skip_identical:
            groups = self._shortlister.shortlist(queries, radius * unit)
        else:
            groups = [(np.arange(n_queries), np.arange(len(self._reference)))]

        cutoff_bits = _squared_cutoff(radius, unit).view(np.int32)
        squares = np.empty(n_queries)
        nearest = np.empty(n_queries, np.int64)
        n_within = np.empty(n_queries, np.int64)
        for group, candidates in groups:
            blocks = _pack_blocks(self._reference, candidates)
            group_squares, group_nearest, group_n_within = _search(
                _pad_to_fours(queries, group), blocks, cutoff_bits, np.int32(skip_identical)
            )
            # The results for the padding are cut off.
            squares[group] = group_squares[: len(group)]
            nearest[group] = candidates[group_nearest[: len(group)]]
            n_within[group] = group_n_within[: len(group)]
        return Neighbours(_to_distance(squares, unit).reshape(-1), nearest, n_within)

    @cached_property
    def _shortlister(self) -> "Shortlister":
        # Imported late, since it loads torch.
        from xsoilcnn.applicability.shortlist import Shortlister

        return Shortlister(self._reference, self._device)


def _to_distance(squares: Any, unit: float) -> Any:
    """Convert a squared distance, or an array of them, to a distance in multiples of `unit`."""
    return np.sqrt(np.float64(squares)) / unit


def _squared_cutoff(radius: float, unit: float) -> np.float32:
    """Return the first float32 square that is not within `radius`, so that a row exactly on it never counts."""
    cutoff = np.float32((radius * unit) ** 2 * (1 - 1e-6))
    while _to_distance(cutoff, unit) < radius:
        cutoff = np.nextafter(cutoff, np.float32(np.inf))
    return cutoff


def mean_pairwise_distance(rows: np.ndarray) -> float:
    """Return the mean distance over all pairs of different `rows`."""
    rows = rows.astype(np.float32, copy=False)
    n_rows = len(rows)
    positions = np.arange(n_rows)
    total = _sum_pairwise_distances(_pad_to_fours(rows, positions), _pack_blocks(rows, positions), n_rows)
    return total / (n_rows * (n_rows - 1) / 2)


@kernel
def _round_up_to_four(count: int) -> int:
    return (count + 3) // 4 * 4


@kernel
def _pad_to_fours(rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Copy the `chosen` rows, padded with zeros to whole fours of rows and of features."""
    n_features = rows.shape[1]
    padded = np.zeros((_round_up_to_four(len(chosen)), _round_up_to_four(n_features)), np.float32)
    for i in range(len(chosen)):
        for feature in range(n_features):
            padded[i, feature] = rows[chosen[i], feature]
    return padded


@kernel
def _pack_blocks(rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Copy the `chosen` rows into the shape (n_blocks, n_padded_features, BLOCK_ROWS).

    The last block is filled up with rows that are infinitely far away.
    """
    n_features = rows.shape[1]
    n_blocks = (len(chosen) + BLOCK_ROWS - 1) // BLOCK_ROWS
    blocks = np.zeros((n_blocks, _round_up_to_four(n_features), BLOCK_ROWS), np.float32)
    blocks[-1, 0] = np.inf
    for i in range(len(chosen)):
        for feature in range(n_features):
            blocks[i // BLOCK_ROWS, feature, i % BLOCK_ROWS] = rows[chosen[i], feature]
    return blocks


@kernel
def _four_features(rows: np.ndarray, row: int, feature: int) -> tuple[float, ...]:
    return rows[row, feature], rows[row, feature + 1], rows[row, feature + 2], rows[row, feature + 3]


@kernel
def _add_four_squares(a: tuple[float, ...], b: tuple[float, ...], total: float) -> float:
    """Add the squared differences between `a` and `b` to `total`."""
    d0 = a[0] - b[0]
    d1 = a[1] - b[1]
    d2 = a[2] - b[2]
    d3 = a[3] - b[3]
    return total + d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3


@kernel
def _fill_squared_distances(queries: np.ndarray, first: int, block: np.ndarray, squares: np.ndarray) -> None:
    """Fill `squares` with the squared distances from four queries, starting at `first`, to the rows of `block`.

    Both are flat: `block` is (n_padded_features, BLOCK_ROWS) and `squares` is (4, BLOCK_ROWS). The loop is unrolled,
    so that the four values loaded from a row serve sixteen differences.
    """
    squares[:] = 0
    for feature in range(0, queries.shape[1], 4):
        query0 = _four_features(queries, first, feature)
        query1 = _four_features(queries, first + 1, feature)
        query2 = _four_features(queries, first + 2, feature)
        query3 = _four_features(queries, first + 3, feature)
        values = block[feature * BLOCK_ROWS :]
        for j in range(BLOCK_ROWS):
            row = values[j], values[BLOCK_ROWS + j], values[2 * BLOCK_ROWS + j], values[3 * BLOCK_ROWS + j]
            squares[j] = _add_four_squares(query0, row, squares[j])
            squares[BLOCK_ROWS + j] = _add_four_squares(query1, row, squares[BLOCK_ROWS + j])
            squares[2 * BLOCK_ROWS + j] = _add_four_squares(query2, row, squares[2 * BLOCK_ROWS + j])
            squares[3 * BLOCK_ROWS + j] = _add_four_squares(query3, row, squares[3 * BLOCK_ROWS + j])


@kernel
def _search(
    queries: np.ndarray, blocks: np.ndarray, cutoff_bits: np.int32, skip_zeros: np.int32
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each query's least squared distance, the row that has it, and the count of squares below the cutoff.

    Squares are compared by their bits: non-negative floats order as those do, and integer comparisons vectorise.
    A step that is not wanted gets a loop of length 0.
    """
    n_queries = len(queries)
    least_squares = np.full(n_queries, np.inf, np.float32)
    least_bits = least_squares.view(np.int32)
    nearest = np.zeros(n_queries, np.int64)
    n_within = np.zeros(n_queries, np.int64)
    squares = np.empty(4 * BLOCK_ROWS, np.float32)
    square_bits = squares.view(np.int32)
    for batch_start in range(0, n_queries, QUERIES_PER_BATCH):
        for block_number in range(len(blocks)):
            block = blocks[block_number].reshape(-1)
            for first in range(batch_start, min(batch_start + QUERIES_PER_BATCH, n_queries), 4):
                _fill_squared_distances(queries, first, block, squares)
                for j in range(4 * BLOCK_ROWS * skip_zeros):
                    squares[j] = squares[j] if square_bits[j] else np.inf
                for i in range(4):
                    query = first + i
                    bits = square_bits[i * BLOCK_ROWS :]
                    least = least_bits[query]
                    for j in range(BLOCK_ROWS):
                        least = min(least, bits[j])
                    n_near = 0
                    for j in range(BLOCK_ROWS if cutoff_bits else 0):
                        n_near += bits[j] < cutoff_bits
                    n_within[query] += n_near
                    if least < least_bits[query]:
                        j = 0
                        while bits[j] != least:
                            j += 1
                        least_bits[query] = least
                        nearest[query] = block_number * BLOCK_ROWS + j
    return least_squares, nearest, n_within


@kernel
def _sum_pairwise_distances(rows: np.ndarray, blocks: np.ndarray, n_rows: int) -> float:
    """Sum the distances from each of the first `n_rows` rows to the rows before it."""
    squares = np.empty(4 * BLOCK_ROWS, np.float32)
    totals = np.zeros(BLOCK_ROWS)
    for block_number in range(len(blocks)):
        block = blocks[block_number].reshape(-1)
        block_start = block_number * BLOCK_ROWS
        for first in range(block_start, n_rows, 4):
            _fill_squared_distances(rows, first, block, squares)
            for i in range(min(4, n_rows - first)):
                row_squares = squares[i * BLOCK_ROWS :]
                for j in range(min(BLOCK_ROWS, first + i - block_start)):
                    totals[j] += np.sqrt(row_squares[j])
    return totals.sum()
