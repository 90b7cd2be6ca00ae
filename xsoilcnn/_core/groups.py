"""Rows in groups that are kept or dealt whole. A grouping is one integer per row, counted from 0."""

import math
from fractions import Fraction

import numpy as np


def number_groups(*keys: np.ndarray) -> np.ndarray:
    """Number the distinct combinations of numeric `keys`, in sorted order."""
    groups = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        values, codes = np.unique(key, return_inverse=True)
        groups = np.unique(groups * len(values) + codes, return_inverse=True)[1]
    return groups


def square_blocks(x: np.ndarray, y: np.ndarray, size: float) -> np.ndarray:
    """Group points by squares of side `size`, laid out from their lowest x and y."""
    return number_groups(np.floor((x - x.min()) / size), np.floor((y - y.min()) / size))


def halve_groups(points: np.ndarray, times: int) -> np.ndarray:
    """Group (point, axis) `points` that lie together, by halving each group `times` times across its widest axis."""
    groups, numbers = [np.arange(len(points))], np.empty(len(points), np.int64)
    for _ in range(times):
        ranked = (own[np.argsort(points[own, points[own].var(axis=0).argmax()], kind="stable")] for own in groups)
        groups = [half for own in ranked for half in np.array_split(own, 2) if len(half)]
    for number, own in enumerate(groups):
        numbers[own] = number
    return numbers


def share_of(fraction: float, rows: int) -> int:
    """ceil(fraction · rows), for the fraction as it was written: 0.07 of 100 is 7, not 8."""
    return math.ceil(Fraction(str(fraction)) * rows)


def draw_groups(groups: np.ndarray, rows: int, rng: np.random.Generator) -> np.ndarray:
    """Mark random whole groups until they hold at least `rows` rows."""
    labels, sizes = np.unique(groups, return_counts=True)
    order = rng.permutation(len(labels))
    held_before = np.cumsum(sizes[order]) - sizes[order]
    return np.isin(groups, labels[order[held_before < rows]])


def deal_groups(groups: np.ndarray, parts: int, rng: np.random.Generator) -> np.ndarray:
    """Give each row a part. Whole groups go, largest first, to the part that holds the fewest rows."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = rng.permutation(len(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")]
    held, part_of = [0] * parts, np.empty(len(sizes), np.int64)
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        part_of[group] = part = held.index(min(held))
        held[part] += size
    return part_of[members]
