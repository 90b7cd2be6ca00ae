"""One target's predictive distribution: the prediction, plus a spread times a standardised error.

That sum is on the modelled scale. It is converted to native units and clamped, which puts a mass on a bound. Every
quantile, probability and moment is read from this one distribution, so they agree.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from xsoilcnn._core.compute import kernel
from xsoilcnn.learners.trees import Trees
from xsoilcnn.targets.scales import Clamp, Transform, to_native
from xsoilcnn.uncertainty.shape import Shape, between_knots
from xsoilcnn.uncertainty.spread import Conditions, Curve, Spread, effective_rows

# Moments are sums over these normal scores, each of which stands for the levels that are nearest to it.
MOMENT_SCORES = np.linspace(-3.5, 3.5, 36)
MOMENT_WEIGHTS = np.exp(-np.square(MOMENT_SCORES) / 2) / np.exp(-np.square(MOMENT_SCORES) / 2).sum()
# The upper tail is never cut below this normal score, which is the level 0.95.
MIN_LAST_MOMENT_SCORE = 1.6
# Ceilings, in ranges of the observations: that of any quantile, and that of the values that enter a moment.
QUANTILE_CEILING = 10
MOMENT_CEILING = 1


class TailLimits(NamedTuple):
    """Where the upper tail ends.

    The far tail is an extrapolation from a row or two. On a log scale it could outweigh all the rest of a mean.

    Attributes
    ----------
    highest_observed, observed_range
        Ceilings lie some multiple of the range above the highest observation, or above a higher prediction.
    last_score
        For the moments, the levels beyond this normal score count as that level.
    """

    highest_observed: float = np.inf
    observed_range: float = 0.0
    last_score: float = float(MOMENT_SCORES[-1])


NO_LIMITS = TailLimits()


@dataclass(frozen=True, eq=False)
class PredictiveDistribution:
    """What held-out rows tell of one target's errors.

    Attributes
    ----------
    spread, shape
        How large errors are, and the calibrated quantiles of errors over their spread.
    transform, clamp
        The target's scale, and the range that it is kept in.
    held_out_spread
        The spread of each row that it was fitted on, from trees that never saw that row.
    n_votes
        The number of rows, or of groups, whose ranks calibrated it.
    tail_limits
        Where its upper tail ends.
    """

    spread: Spread
    shape: Shape
    transform: Transform
    clamp: Clamp
    held_out_spread: np.ndarray
    n_votes: int
    tail_limits: TailLimits = NO_LIMITS

    def with_tail_limits(
        self, observed: np.ndarray, centre: np.ndarray, blocks: np.ndarray
    ) -> "PredictiveDistribution":
        """Limit the tail by the rows that it was fitted on, whose predictions on the modelled scale are `centre`.

        If those rows' means exceed what was `observed` by more than a standard error, which allows for errors that are
        alike within `blocks`, the moments' tail is cut until they no longer exceed it.
        """

        def cut_at(last_score: float) -> "PredictiveDistribution":
            return replace(self, tail_limits=TailLimits(observed.max(), np.ptp(observed), last_score))

        def excess(distribution: PredictiveDistribution) -> np.ndarray:
            return CellDistributions(distribution, centre, self.held_out_spread).mean - observed

        uncut = cut_at(MOMENT_SCORES[-1])
        if not self.transform.is_logarithmic:
            return uncut
        errors = excess(uncut)
        if errors.mean() <= errors.std() / np.sqrt(effective_rows(errors, blocks)):
            return uncut
        for last_score in MOMENT_SCORES[MOMENT_SCORES >= MIN_LAST_MOMENT_SCORE][::-1]:
            if excess(cut_at(last_score)).mean() <= 0:
                break
        return cut_at(last_score)

    def at(self, conditions: Conditions) -> "CellDistributions":
        """Return the distribution at each of some cells or rows."""
        return CellDistributions(self, conditions.predicted, self.spread.at(conditions))

    @property
    def numbers(self) -> dict[str, float]:
        """The numbers that sum it up, by the names that they have in a band's attributes."""
        return {"calibration_rows": self.n_votes, "typical_spread": float(np.median(self.held_out_spread))}

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return all that was fitted, by name."""
        spread = self.spread
        return {
            **spread.trees._asdict(),
            **self.shape._asdict(),
            "exponent": np.array([spread.exponent]),
            "by_distance": np.array(spread.by_distance),
            "by_di": np.array(spread.by_di),
            "held_out_spread": self.held_out_spread,
            "n_votes": np.array([self.n_votes]),
            "tail_limits": np.array(self.tail_limits),
        }

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, np.ndarray], transform: Transform, clamp: Clamp, n_channels: int
    ) -> "PredictiveDistribution":
        """Rebuild what `to_arrays` returned, and refuse arrays that do not fit together."""
        trees = Trees(*(arrays[name] for name in Trees._fields))
        trees.check(n_channels + 1)
        shape = Shape(*(arrays[name] for name in Shape._fields))
        shape.check()
        spread = Spread(trees, arrays["exponent"].item(), Curve(*arrays["by_distance"]), Curve(*arrays["by_di"]))
        limits = TailLimits(*arrays["tail_limits"])
        return cls(spread, shape, transform, clamp, arrays["held_out_spread"], arrays["n_votes"].item(), limits)


@dataclass(frozen=True, eq=False)
class CellDistributions:
    """The distribution at each of some cells. Results are in native units, with shape (n_cells,).

    Attributes
    ----------
    distribution
        What the cells share.
    centre, spread
        Each cell's prediction and the size of its error, both on the modelled scale.
    """

    distribution: PredictiveDistribution
    centre: np.ndarray
    spread: np.ndarray

    def quantile(self, level: float) -> np.ndarray:
        """Return the quantile at a `level` between 0 and 1."""
        distribution = self.distribution
        errors = distribution.shape.quantile(self.centre, ndtri(level))
        native = distribution.transform.inverse(self.centre + self.spread * errors, distribution.clamp)
        return np.minimum(native, self._ceiling(QUANTILE_CEILING))

    def cdf(self, values: ArrayLike) -> np.ndarray:
        """Return the probability of being at or below `values`, of which there is one for all cells or one for each."""
        lower, _ = self.distribution.clamp
        upper = self._ceiling(QUANTILE_CEILING)
        native = np.asarray(values, np.float64)
        return np.where(native < lower, 0, np.where(native >= upper, 1, self._unclamped_cdf(native)))

    def cdf_below(self, values: ArrayLike) -> np.ndarray:
        """Return the probability of being strictly below `values`. It differs from `cdf` by the mass on a bound."""
        lower, _ = self.distribution.clamp
        upper = self._ceiling(QUANTILE_CEILING)
        native = np.asarray(values, np.float64)
        return np.where(native <= lower, 0, np.where(native > upper, 1, self._unclamped_cdf(native)))

    @property
    def mean(self) -> np.ndarray:
        """The mean."""
        return self._moments[0]

    @property
    def sd(self) -> np.ndarray:
        """The standard deviation."""
        return self._moments[1]

    def _ceiling(self, n_ranges: float) -> np.ndarray:
        """Return each cell's highest value: `n_ranges` above the observations and its prediction, or the clamp's."""
        limits = self.distribution.tail_limits
        highest = np.maximum(self._prediction, limits.highest_observed)
        return np.minimum(highest + n_ranges * limits.observed_range, self.distribution.clamp[1])

    @cached_property
    def _prediction(self) -> np.ndarray:
        return self.distribution.transform.inverse(self.centre)

    def _unclamped_cdf(self, native: np.ndarray) -> np.ndarray:
        transform = self.distribution.transform
        modelled = transform.forward(np.maximum(native, transform.lower_limit))
        return ndtr(self.distribution.shape.score(self.centre, (modelled - self.centre) / self.spread))

    @cached_property
    def _moments(self) -> np.ndarray:
        distribution = self.distribution
        shape = distribution.shape
        return _mean_and_sd(
            self.centre,
            self.spread,
            shape.knot_positions(self.centre),
            shape.at_levels(np.minimum(MOMENT_SCORES, distribution.tail_limits.last_score)),
            MOMENT_WEIGHTS,
            distribution.transform.code,
            float(distribution.clamp[0]),
            self._ceiling(MOMENT_CEILING),
        )


@kernel
def _mean_and_sd(
    centre: np.ndarray,
    spread: np.ndarray,
    positions: np.ndarray,
    errors: np.ndarray,
    weights: np.ndarray,
    transform_code: int,
    lower: float,
    upper: np.ndarray,
) -> np.ndarray:
    """Return the moments, of shape (2, n_cells), from each knot's `errors` at levels that have these `weights`."""
    moments = np.empty((2, len(centre)))
    native = np.empty(len(weights))
    for cell in range(len(centre)):
        knot, weight = between_knots(positions[cell], len(errors))
        mean = 0.0
        for level in range(len(weights)):
            error = errors[knot, level] + weight * (errors[knot + 1, level] - errors[knot, level])
            value = to_native(centre[cell] + spread[cell] * error, transform_code)
            if value < lower:
                value = lower
            elif value > upper[cell]:
                value = upper[cell]
            native[level] = value
            mean += weights[level] * value
        variance = 0.0
        for level in range(len(weights)):
            variance += weights[level] * (native[level] - mean) ** 2
        moments[0, cell] = mean
        moments[1, cell] = np.sqrt(variance)
    return moments
