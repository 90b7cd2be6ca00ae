"""Shapes of Dask graph that several features need."""

import uuid
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import dask
from dask.delayed import Delayed

FAN_IN = 16


def as_one_key(shared: Any, label: str) -> Delayed:
    """For many tasks to depend on. As a plain argument, it would be hashed, and copied into each of them."""
    return dask.delayed(shared, name=f"{label}-{uuid.uuid4().hex}", traverse=False)


def merged_in_tree(merge: Callable[..., Any], parts: Sequence[Delayed]) -> Delayed:
    """Merge a few results at a time, so that no task holds them all."""
    while len(parts) > 1:
        parts = [dask.delayed(merge)(*parts[start : start + FAN_IN]) for start in range(0, len(parts), FAN_IN)]
    return parts[0]


def chunk_edges(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Where each chunk along an axis starts and ends.

    >>> chunk_edges((4, 4, 2))
    [(0, 4), (4, 8), (8, 10)]
    """
    return list(pairwise(accumulate(map(int, sizes), initial=0)))
