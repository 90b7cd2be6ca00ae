"""SHAP values of a batch of rows or cells, by gradients or by coalitions."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count, islice
from math import comb
from typing import Literal, NamedTuple

import numpy as np

from xsoilcnn.explain.data import VALUES_PER_BATCH, Batch
from xsoilcnn.explain.variables import Variables

MAX_EXACT = 10
# Up to here, all coalitions cost little more than a few random orders.
CHEAP_EXACT = 4


def require_few(variables: Variables) -> None:
    if len(variables) > MAX_EXACT:
        raise ValueError(
            f"Exact Shapley values of {len(variables)} variables need 2^{len(variables)} predictions for each row and "
            f"background, and the limit is {MAX_EXACT} variables. Gather them into themes with groups=, or use "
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


Estimator = Literal["expected_gradients", "integrated_gradients", "exact", "sampled"]

# Stopping is judged this often, and not at the first look: errors from a handful of draws are too noisy.
DRAWS_PER_LOOK = 8
GOLDEN_STEP = (5**0.5 - 1) / 2


class Draw(NamedTuple):
    """(member, row, variable) values, the (member, row) reference, and for gradients the (row, y, x) values."""

    values: np.ndarray
    reference: np.ndarray
    pixels: np.ndarray | None = None


class Attribution(NamedTuple):
    """The mean of `draws` draws.

    Attributes
    ----------
    se
        The (row, variable) standard errors of the members' mean.
    prediction, gap, gap_se
        The (member, row) predictions; and per row, by how much the draws missed prediction less reference.
    """

    values: np.ndarray
    se: np.ndarray
    reference: np.ndarray
    prediction: np.ndarray
    gap: np.ndarray
    gap_se: np.ndarray
    pixels: np.ndarray | None
    draws: int

    @classmethod
    def of_members(cls, each: Sequence["Attribution"]) -> "Attribution":
        """Join those of single members, which drew independently for the same rows."""
        values, se, reference, prediction, gap, gap_se, _, draws = zip(*each, strict=True)
        joint_se, joint_gap_se = (np.linalg.norm(errors, axis=0) / len(each) for errors in (se, gap_se))
        by_member = np.concatenate(reference), np.concatenate(prediction)
        return cls(np.concatenate(values), joint_se, *by_member, np.mean(gap, axis=0), joint_gap_se, None, sum(draws))

    def adding_up(self) -> np.ndarray:
        """`values` without the gap that drawing left. Taking it from the noisiest is the least-squares correction."""
        total = np.sum(self.se**2, axis=1, keepdims=True)
        gaps = self.values.sum(axis=2) + self.reference - self.prediction
        return self.values - gaps[..., None] * self.se**2 / np.where(total > 0, total, 1)


def attribute(estimator: Estimator, most: int, tolerance: float, seed: int, batch: Batch) -> Attribution:
    """Average up to `most` draws, until the standard errors are at most `tolerance` of the values, in RMS."""
    is_random = estimator != "integrated_gradients"
    most = min(most, len(batch.backgrounds)) if estimator == "exact" else most
    prediction = batch.inspector.predict(batch.cells, batch.coordinates).astype(np.float64)
    sums: list[np.ndarray] = []
    for n, draw in enumerate(islice(_draws(estimator, most, seed, batch), most), 1):
        # The last column is the gap.
        own = np.dstack([draw.values, draw.values.sum(axis=2) + draw.reference - prediction]).mean(axis=0)
        terms = [draw.values, draw.reference, own, own**2, np.zeros(()) if draw.pixels is None else draw.pixels]
        sums = [total + term for total, term in zip(sums, terms, strict=True)] if sums else terms
        values, reference, mean, square, pixels = (total / n for total in sums)
        variance = is_random * (square - mean**2).clip(0) / max(n - 1, 1)
        looks = is_random and tolerance and n > DRAWS_PER_LOOK and n % DRAWS_PER_LOOK == 0
        if looks and variance[:, :-1].sum() <= tolerance**2 * np.sum(mean[:, :-1] ** 2):
            break
    errors = np.sqrt(variance)
    return Attribution(
        values, errors[:, :-1], reference, prediction, mean[:, -1], errors[:, -1], pixels if pixels.ndim else None, n
    )


def _draws(estimator: Estimator, most: int, seed: int, batch: Batch) -> Iterator[Draw]:
    if estimator == "integrated_gradients":
        flat = batch.donated(None)
        reference = batch.inspector.predict(flat, batch.coordinates).astype(np.float64)
        for step in range(most):
            yield _gradient_draw(batch, flat, np.array([(step + 0.5) / most]), reference)
        return
    # Each row goes through the backgrounds from a start of its own, so that rows' errors cancel in an importance.
    (start, place), pool = batch.uniform([seed], 2).T, len(batch.backgrounds)
    references = _References(batch)
    for draw in count():
        drawn = ((start * pool).astype(int) + draw) % pool
        donors = batch.backgrounds[drawn]
        if estimator == "expected_gradients":
            donated = batch.donated(donors)
            # Steps of the golden ratio cover the path evenly, wherever the draws stop.
            yield _gradient_draw(batch, donated, (place + draw * GOLDEN_STEP) % 1, references.of(drawn, donated))
        else:
            yield Draw(
                *shapley_draw(batch, donors[None], lambda own: own[:, 0], estimator == "exact", [seed, 1 + draw])
            )


def _gradient_draw(batch: Batch, start: np.ndarray, along: np.ndarray, reference: np.ndarray) -> Draw:
    """The gradient at a share `along` the way from `start` to the batch's cells, times that way."""
    way = batch.cells - start
    point = way * along.astype(np.float32)[:, None, None, None]
    point += start
    by_channel, pixels = [], np.zeros(way.shape[:3])
    for gradient in batch.inspector.gradients(point, (start, batch.cells)):
        by_channel.append(np.einsum("nyxc,nyxc->nc", gradient, way))
        pixels += np.einsum("nyxc,nyxc->nyx", gradient, way)
    # A matrix product would wake BLAS threads, which then spin on the other cores.
    values = np.einsum("mnc,cv->mnv", by_channel, np.eye(len(batch.study.variables))[batch.owner])
    return Draw(values, reference, pixels / len(by_channel))


class _References:
    """Predictions of backgrounds. Rows without gaps all see a background alike, so it is predicted once for them."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._pool = batch, len(batch.backgrounds)
        self._has_gaps = (batch.cells == 0).any(axis=(1, 2, 3))
        self._known = np.full((len(batch.inspector.members), self._pool + len(batch)), np.nan)

    def of(self, drawn: np.ndarray, donated: np.ndarray) -> np.ndarray:
        slots = np.where(self._has_gaps, self._pool + np.arange(len(self._batch)), drawn)
        self._known[:, self._pool :] = np.nan
        distinct, rows = np.unique(slots, return_index=True)
        if (new := rows[np.isnan(self._known[0, distinct])]).size:
            self._known[:, slots[new]] = self._batch.inspector.predict(donated[new], self._batch.coordinates[new])
        return self._known[:, slots]
