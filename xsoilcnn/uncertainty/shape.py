"""The distribution of standardised errors, which changes smoothly with the prediction, and its conformal calibration.

A level is given as its normal score: 0 for the median, and 1.64 for the quantile 0.95. Quantiles are linear in it
between those that are stored, so tails are normal ones.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from xsoilcnn._core.compute import kernel
from xsoilcnn.uncertainty.spread import effective_rows

N_KNOTS = 9
N_FITTED_LEVELS = 11
# The kernel's standard deviation, as a share of the ranks of the prediction, is this over the cube root of the rows.
BANDWIDTH = 2.4
# A mass on a bound changes far more quickly with the prediction than a skew does.
BANDWIDTH_WITH_MASS = 0.6
# Quantiles are fitted no further out than this level, or than this many rows from the end.
OUTERMOST_LEVEL = 0.01
MIN_ROWS_BEYOND = 2
# The normal score at which a table ends. No probability beyond it can be told from 0 or 1.
LAST_SCORE = 9.0
# The least rise of a quantile for one unit of normal score, so that each value has one level.
MIN_RISE = 1e-3
# How much of the change with the prediction may be kept. Held-out errors choose.
LOCAL_SHARES = (0.0, 0.5, 1.0)
# The central intervals whose calibration is that of finite-sample ranks. Those between them are interpolated.
INTERVAL_LEVELS = tuple(Fraction(level, 1000) for level in [*range(100, 800, 100), *range(750, 951, 50), 975, 980, 990])
# The shape is drawn towards the normal one, as if by so many independent rows.
PRIOR_ROWS = 30
# With more than this share of the rows on a bound, the shape is plainly not normal, and stays as it is.
MIN_MASS_ON_BOUND = 0.05
# A mean error is kept only in so far as its square exceeds this multiple of what chance would give.
BIAS_EVIDENCE = 4.0
# Where two levels have one rank, the outer lies at least this share of their distance in normal scores beyond it.
MIN_CALIBRATED_RISE = 0.1


class StandardisedErrors(NamedTuple):
    """Held-out errors over their spread, with their predictions.

    `censoring` is -1 where the observation is on the target's lower bound, so that its error could have been any lower
    one; 1 on the upper bound; and otherwise 0.
    """

    errors: np.ndarray
    predicted: np.ndarray
    censoring: np.ndarray

    def take(self, rows: np.ndarray) -> "StandardisedErrors":
        """Return some of the rows."""
        return StandardisedErrors(*(values[rows] for values in self))


class Shape(NamedTuple):
    """A table of quantiles, which is linear between its entries.

    Attributes
    ----------
    knots
        Rising predictions, of shape (n_knots,). Beyond them the distribution stays as it is.
    scores
        Rising levels, as normal scores, of shape (n_levels,).
    quantiles
        The standardised errors, of shape (n_knots, n_levels). Each row rises.
    """

    knots: np.ndarray
    scores: np.ndarray
    quantiles: np.ndarray

    def check(self) -> None:
        """Refuse arrays that do not fit together. They may come from a file, and the kernels check no index."""
        if self.quantiles.shape != (*self.knots.shape, *self.scores.shape) or min(self.quantiles.shape) < 2:
            raise ValueError("The predictive distribution's arrays do not fit together. Save the model again.")

    def at_levels(self, scores: np.ndarray) -> np.ndarray:
        """Return each knot's quantiles at these normal scores, with shape (n_knots, n_scores)."""
        return np.array([np.interp(scores, self.scores, quantiles) for quantiles in self.quantiles])

    def quantile(self, predicted: np.ndarray, score: float) -> np.ndarray:
        """Return the quantile at one normal score, for each prediction."""
        return np.interp(predicted, self.knots, self.at_levels(np.array([score]))[:, 0])

    def score(self, predicted: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Return the normal score at which each error is the quantile for its prediction."""
        return _find_scores(self.knot_positions(predicted), errors, self.scores, self.quantiles)

    def knot_positions(self, predicted: np.ndarray) -> np.ndarray:
        """Return where each prediction lies among the knots: 2.5 is half way from the third to the fourth."""
        return np.interp(predicted, self.knots, np.arange(len(self.knots)))


def fit_shape(rows: StandardisedErrors, parts: np.ndarray, blocks: np.ndarray) -> tuple[Shape, np.ndarray]:
    """Fit the shape. Also return each row's normal score, by a shape that was fitted without its part.

    Errors that are alike within `blocks` count as fewer, so a few clusters cannot impose their own bias or skew.
    """
    trust = _trust(rows, blocks)
    losses = np.zeros(len(trust.local_shares))
    scores = np.empty((len(trust.local_shares), len(parts)))
    for part in np.unique(parts):
        is_held_out = parts == part
        held_out = rows.take(is_held_out)
        for position, shape in enumerate(_candidate_shapes(rows.take(~is_held_out), trust)):
            losses[position] += _pinball_loss(shape, held_out)
            scores[position, is_held_out] = normal_scores(shape, held_out)
    best = losses.argmin()
    return _candidate_shapes(rows, trust)[best], scores[best]


def normal_scores(shape: Shape, rows: StandardisedErrors) -> np.ndarray:
    """Return each row's normal score. That of a row on a bound is drawn from those that the bound hides."""
    scores = shape.score(rows.predicted, rows.errors)
    is_censored = rows.censoring != 0
    side = rows.censoring[is_censored]
    shares = 1 - np.random.default_rng(0).random(len(side))
    scores[is_censored] = -side * ndtri(shares * ndtr(-side * scores[is_censored]))
    return scores.clip(-LAST_SCORE, LAST_SCORE)


def calibrate_shape(shape: Shape, scores: np.ndarray, votes: np.ndarray) -> Shape:
    """Stretch `shape` so that each central interval is the conformal one for the held-out normal `scores`.

    A new row then lies outside an interval no more often than its level says. `votes` weigh the rows.
    """
    order = np.argsort(np.abs(scores))
    reaches = _conformal_reaches(np.abs(scores[order]), votes[order])
    quantiles = shape.at_levels(np.r_[-reaches[::-1], 0, reaches])
    upper_scores = np.append(ndtri((1 + np.array(INTERVAL_LEVELS, float)) / 2), LAST_SCORE)
    levels = np.r_[-upper_scores[::-1], 0, upper_scores]
    return Shape(shape.knots, levels, _rising(quantiles, levels))


def _conformal_reaches(ascending: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Return the absolute score that each of `INTERVAL_LEVELS` reaches to, and then that for `LAST_SCORE`."""
    votes_so_far = np.cumsum(votes)
    # The new row has a vote too.
    n_votes = round(votes_so_far[-1]) + 1
    tail = [0.0]
    previous_nominal = 0.0
    for level in INTERVAL_LEVELS:
        nominal = ndtri(float(1 + level) / 2)
        step = nominal - previous_nominal
        # The tolerance absorbs rounding in sums of fractional votes.
        rank = np.searchsorted(votes_so_far, float(level * n_votes) - 1e-9 * n_votes)
        if rank < len(ascending):
            tail.append(max(ascending[rank], tail[-1] + MIN_CALIBRATED_RISE * step))
        else:
            # No rank reaches this level, so the tail goes on as it was fitted.
            tail.append(max(ascending[-1], tail[-1] + step))
        previous_nominal = nominal
    return np.append(tail[1:], tail[-1] + LAST_SCORE - previous_nominal)


class _Trust(NamedTuple):
    """How closely a shape follows the errors.

    `bias` and `shape` are the shares that are kept of their mean, and of their departure from the normal shape.
    `bandwidth` is the standard deviation of the kernel, as a share of the ranks of the prediction.
    `local_shares` are the candidates for how much of the change with the prediction is kept.
    """

    bias: float
    shape: float
    bandwidth: float
    local_shares: tuple[float, ...] = LOCAL_SHARES


def _trust(rows: StandardisedErrors, blocks: np.ndarray) -> _Trust:
    if np.mean(rows.censoring != 0) > MIN_MASS_ON_BOUND:
        # Only the rows off the bound tell the size of errors.
        n_off_bound = max(1, int(np.count_nonzero(rows.censoring == 0)))
        return _Trust(bias=1.0, shape=1.0, bandwidth=BANDWIDTH_WITH_MASS / math.cbrt(n_off_bound), local_shares=(1.0,))
    errors = rows.errors
    evidence = effective_rows(errors, blocks) * errors.mean() ** 2
    chance = BIAS_EVIDENCE * errors.var()
    n_rows = effective_rows(np.abs(errors), blocks)
    return _Trust(
        bias=1 - chance / evidence if evidence > chance else 0.0,
        shape=n_rows / (n_rows + PRIOR_ROWS),
        bandwidth=BANDWIDTH / math.cbrt(len(blocks)),
    )


def _candidate_shapes(rows: StandardisedErrors, trust: _Trust) -> list[Shape]:
    """Return a shape for each local share, from one pooled distribution to kernel-weighted quantiles."""
    rows = rows.take(np.argsort(rows.errors, kind="stable"))
    n_rows = len(rows.errors)
    outermost = -ndtri(np.clip(MIN_ROWS_BEYOND / n_rows, OUTERMOST_LEVEL, 0.2))
    scores = np.linspace(-outermost, outermost, N_FITTED_LEVELS)

    def quantiles(weights: np.ndarray) -> np.ndarray:
        return _weighted_quantiles(rows.errors, _uncensored(weights, rows.censoring), ndtr(scores))

    by_size = np.sort(rows.predicted)
    knots = np.unique(np.quantile(by_size, np.linspace(0, 1, N_KNOTS)))
    if len(knots) == 1:
        knots = np.append(knots, knots + 1)
    ranks = _middle_ranks(by_size, rows.predicted)
    kernels = (np.exp(-np.square((ranks - rank) / trust.bandwidth) / 2) for rank in _middle_ranks(by_size, knots))
    local = np.array([quantiles(weights + 1e-12) for weights in kernels])
    pooled = quantiles(np.ones(n_rows))
    bias = rows.errors.mean()
    normal = rows.errors.std() * scores
    shapes = []
    for share in trust.local_shares:
        centred = pooled + share * (local - pooled) - bias
        shapes.append(_with_tails(knots, scores, trust.bias * bias + normal + trust.shape * (centred - normal)))
    return shapes


def _middle_ranks(ascending: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the share of `ascending` that is below each of `values`, where equal ones count half."""
    return (np.searchsorted(ascending, values) + np.searchsorted(ascending, values, "right")) / (2 * len(ascending))


def _weighted_quantiles(ascending: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    counts = weights > 0
    cumulative = np.cumsum(weights[counts]) - weights[counts] / 2
    return np.interp(levels * weights.sum(), cumulative, ascending[counts])


def _uncensored(weights: np.ndarray, censoring: np.ndarray) -> np.ndarray:
    """Hand the weight of each row on a bound to the rows beyond it, as Kaplan and Meier's estimate does.

    The rows are in the order of their errors.
    """
    if not censoring.any():
        return weights
    weights = _handed_to_later_rows(weights, censoring > 0)
    return _handed_to_later_rows(weights[::-1], censoring[::-1] < 0)[::-1]


def _handed_to_later_rows(weights: np.ndarray, is_censored: np.ndarray) -> np.ndarray:
    later = np.append(np.cumsum(weights[:0:-1])[::-1], 0)
    hands_on = is_censored & (later > 0)
    growth = np.ones(len(weights))
    growth[hands_on] += weights[hands_on] / later[hands_on]
    return np.where(hands_on, 0, weights * np.cumprod(growth))


def _with_tails(knots: np.ndarray, scores: np.ndarray, quantiles: np.ndarray) -> Shape:
    """Return a shape whose quantiles go on to twice `LAST_SCORE`, rising as they do over their outer three steps."""
    run = scores[-1] - scores[-4]
    # A tail that is flat, as on a bound, must still reach the rows that fall beyond it.
    least_rise = (quantiles[:, -1] - quantiles[:, 0]) / (8 * scores[-1])
    reach = 2 * LAST_SCORE - scores[-1]
    lowest = quantiles[:, 0] - reach * np.maximum((quantiles[:, 3] - quantiles[:, 0]) / run, least_rise)
    highest = quantiles[:, -1] + reach * np.maximum((quantiles[:, -1] - quantiles[:, -4]) / run, least_rise)
    scores = np.r_[-2 * LAST_SCORE, scores, 2 * LAST_SCORE]
    return Shape(knots, scores, _rising(np.column_stack([lowest, quantiles, highest]), scores))


def _rising(quantiles: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Push quantiles away from the median, in the middle column, where they rise by less than `MIN_RISE`."""
    middle = len(scores) // 2
    excess = quantiles - MIN_RISE * scores
    below = np.minimum.accumulate(excess[:, middle::-1], axis=1)[:, :0:-1]
    above = np.maximum.accumulate(excess[:, middle:], axis=1)
    return np.hstack([below, above]) + MIN_RISE * scores


def _pinball_loss(shape: Shape, rows: StandardisedErrors) -> float:
    """Return the quantile loss, summed over rows and levels. It is proportional to the CRPS."""
    loss = 0.0
    for level in np.linspace(0.05, 0.95, 10):
        misses = rows.errors - shape.quantile(rows.predicted, ndtri(level))
        # A quantile beyond a bound is moved onto it.
        misses[misses * rows.censoring < 0] = 0
        loss += np.maximum(level * misses, (level - 1) * misses).sum()
    return loss


@kernel
def between_knots(position: float, n_knots: int) -> tuple[int, float]:
    """Return the knot before a position from `Shape.knot_positions`, and the weight of the knot after it."""
    knot = min(int(position), n_knots - 2) if position > 0 else 0
    return knot, position - knot


@kernel
def _find_scores(positions: np.ndarray, errors: np.ndarray, scores: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Invert each cell's quantiles by a binary search. Beyond the table, its last step goes on."""
    cell_scores = np.empty(len(errors))
    for cell in range(len(errors)):
        knot, weight = between_knots(positions[cell], len(quantiles))
        before = quantiles[knot]
        after = quantiles[knot + 1]
        low = 0
        high = len(scores) - 1
        while high - low > 1:
            middle = (low + high) >> 1
            if before[middle] + weight * (after[middle] - before[middle]) <= errors[cell]:
                low = middle
            else:
                high = middle
        at_low = before[low] + weight * (after[low] - before[low])
        at_high = before[high] + weight * (after[high] - before[high])
        cell_scores[cell] = scores[low] + (scores[high] - scores[low]) * (errors[cell] - at_low) / (at_high - at_low)
    return cell_scores
