"""Putting rows into groups, and drawing or splitting whole groups.

A grouping is an array of shape (n_rows,) that holds each row's group number, counted from 0.
"""

import math
from fractions import Fraction

import numpy as np


def number_groups(*keys: np.ndarray) -> np.ndarray:
    """Group rows by the distinct combinations of numeric `keys`, and number the groups in sorted order.

    >>> number_groups(np.array([7, 3, 7, 7]), np.array([0, 0, 1, 0])).tolist()
    [1, 0, 2, 1]
    """
    groups = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        values, codes = np.unique(key, return_inverse=True)
        _, groups = np.unique(groups * len(values) + codes, return_inverse=True)
    return groups


def square_blocks(x: np.ndarray, y: np.ndarray, size: float) -> np.ndarray:
    """Group points by squares of side `size`, laid out from their lowest x and y."""
    block_columns = np.floor((x - x.min()) / size)
    block_rows = np.floor((y - y.min()) / size)
    return number_groups(block_columns, block_rows)


def bisect_points(points: np.ndarray, n_levels: int) -> np.ndarray:
    """Group points that lie together, into up to ``2 ** n_levels`` groups of nearly equal size.

    `points` has shape (n_points, n_axes). At each level, every group is halved along its axis of greatest variance.
    """
    rows_by_group = [np.arange(len(points))]
    for _ in range(n_levels):
        halves: list[np.ndarray] = []
        for rows in rows_by_group:
            widest_axis = points[rows].var(axis=0).argmax()
            sorted_rows = rows[np.argsort(points[rows, widest_axis], kind="stable")]
            halves.extend(half for half in np.array_split(sorted_rows, 2) if len(half))
        rows_by_group = halves
    groups = np.empty(len(points), np.int64)
    for group, rows in enumerate(rows_by_group):
        groups[rows] = group
    return groups


def n_rows_in_fraction(fraction: float, n_rows: int) -> int:
    """Return ``ceil(fraction * n_rows)``, for the fraction as it was written: 0.07 of 100 is 7, not 8."""
    return math.ceil(Fraction(str(fraction)) * n_rows)


def draw_groups(groups: np.ndarray, n_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Draw whole groups at random until they hold at least `n_rows` rows, and return a mask of those rows."""
    labels, sizes = np.unique(groups, return_counts=True)
    order = rng.permutation(len(labels))
    n_drawn_before = np.cumsum(sizes[order]) - sizes[order]
    drawn_labels = labels[order[n_drawn_before < n_rows]]
    return np.isin(groups, drawn_labels)


def split_groups_evenly(groups: np.ndarray, n_parts: int, rng: np.random.Generator) -> np.ndarray:
    """Split whole groups into `n_parts` parts with nearly equal numbers of rows, and return each row's part.

    The groups go, largest first and in random order among equals, to the part that has the fewest rows.
    """
    _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    shuffled = rng.permutation(len(sizes))
    largest_first = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    part_sizes = [0] * n_parts
    part_of_group = np.empty(len(sizes), np.int64)
    for group, size in zip(largest_first.tolist(), sizes[largest_first].tolist(), strict=True):
        smallest_part = part_sizes.index(min(part_sizes))
        part_of_group[group] = smallest_part
        part_sizes[smallest_part] += size
    return part_of_group[group_of_row]
