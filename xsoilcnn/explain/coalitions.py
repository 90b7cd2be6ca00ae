"""Shapley values of variables, where a variable that is left out takes its patch from a background row."""

from collections.abc import Callable, Sequence
from functools import cache
from math import comb

import numpy as np

from xsoilcnn.explain.study import VALUES_PER_BATCH, Batch
from xsoilcnn.explain.variables import Variables

MOST_EXACT = 10
# Up to here, all coalitions cost little more than a few random orders.
CHEAP_EXACT = 4


def require_few(variables: Variables) -> None:
    if len(variables) > MOST_EXACT:
        raise ValueError(
            f"Exact Shapley values of {len(variables)} variables need 2^{len(variables)} predictions for each row and "
            f"background, and the limit is {MOST_EXACT} variables. Gather them into themes with groups=, or use "
            "estimator='sampled'."
        )


def shapley_draw(
    batch: Batch, donors: np.ndarray, worth: Callable[[np.ndarray], np.ndarray], exact: bool, seed: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The (line, row, variable) values, over all coalitions or one random order; and the empty coalition's worth.

    `donors` are the study's rows, as (background, row). `worth` turns (coalition, background, member, row)
    predictions into (coalition, line, row).
    """
    count = len(batch.study.variables)
    donated = np.stack([batch.inspector.condensed(batch.donated(own)) for own in donors])
    if exact:
        present, weights = _all_coalitions(count)
        worths = worth(_predict(batch, donated, present[:, None]))
        return np.tensordot(worths, weights, (0, 0)), worths[0]
    places = batch.uniform(seed, count).argsort(axis=1)
    worths = worth(_predict(batch, donated, places < np.arange(count + 1)[:, None, None]))
    return np.take_along_axis(np.moveaxis(np.diff(worths, axis=0), 0, -1), places[None], axis=-1), worths[0]


@cache
def _all_coalitions(count: int) -> tuple[np.ndarray, np.ndarray]:
    """As (coalition, variable): who is in each, and the weight of its worth in that variable's Shapley value."""
    present = (np.arange(2**count)[:, None] >> np.arange(count)) % 2 == 1
    by_others = np.array([1 / (count * comb(count - 1, others)) for others in range(count)])
    return present, np.where(present, 1, -1) * by_others[present.sum(axis=1, keepdims=True) - present]


def _predict(batch: Batch, donated: np.ndarray, present: np.ndarray) -> np.ndarray:
    """From (coalition, row, variable) marks to (coalition, background, member, row), many coalitions at a time."""
    step, results = max(1, 2 * VALUES_PER_BATCH // donated.size), []
    for start in range(0, len(present), step):
        kept = present[start : start + step][..., batch.owner]
        mixed = np.where(kept[:, None, :, None], batch.condensed, donated)
        coordinates = np.tile(batch.coordinates, (len(kept) * len(donated), 1))
        predicted = batch.inspector.predict_condensed(mixed.reshape(-1, *mixed.shape[3:]), coordinates)
        results.append(np.moveaxis(predicted.reshape(-1, *mixed.shape[:3]), 0, 2))
    return np.concatenate(results, dtype=np.float64)
