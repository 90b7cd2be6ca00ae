"""One target's predictive distribution: the prediction, plus a spread times a standardised error.

That sum is on the modelled scale. It is converted to native units and clamped, which puts a mass on a bound. Every
quantile, probability and moment is read from this one distribution, so they all agree.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from xsoilcnn._core.compute import kernel
from xsoilcnn.learners.trees import Trees
from xsoilcnn.targets.scales import Clamp, Transform, to_native
from xsoilcnn.uncertainty.shape import Shape, between_knots
from xsoilcnn.uncertainty.spread import Conditions, Curve, Spread

# Moments are sums over these normal scores, each of which stands for the levels that are nearest to it.
MOMENT_SCORES = np.linspace(-3.5, 3.5, 36)
MOMENT_WEIGHTS = np.exp(-np.square(MOMENT_SCORES) / 2) / np.exp(-np.square(MOMENT_SCORES) / 2).sum()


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
    """

    spread: Spread
    shape: Shape
    transform: Transform
    clamp: Clamp
    held_out_spread: np.ndarray
    n_votes: int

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
        return cls(spread, shape, transform, clamp, arrays["held_out_spread"], arrays["n_votes"].item())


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
        return distribution.transform.inverse(self.centre + self.spread * errors, distribution.clamp)

    def cdf(self, values: ArrayLike) -> np.ndarray:
        """Return the probability of being at or below `values`, of which there is one for all cells or one for each."""
        lower, upper = self.distribution.clamp
        native = np.asarray(values, np.float64)
        return np.where(native < lower, 0, np.where(native >= upper, 1, self._unclamped_cdf(native)))

    def cdf_below(self, values: ArrayLike) -> np.ndarray:
        """Return the probability of being strictly below `values`. It differs from `cdf` by the mass on a bound."""
        lower, upper = self.distribution.clamp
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

    def _unclamped_cdf(self, native: np.ndarray) -> np.ndarray:
        transform = self.distribution.transform
        modelled = transform.forward(np.maximum(native, transform.lower_limit))
        return ndtr(self.distribution.shape.score(self.centre, (modelled - self.centre) / self.spread))

    @cached_property
    def _moments(self) -> np.ndarray:
        distribution = self.distribution
        shape = distribution.shape
        lower, upper = map(float, distribution.clamp)
        return _mean_and_sd(
            self.centre,
            self.spread,
            shape.knot_positions(self.centre),
            shape.at_levels(MOMENT_SCORES),
            MOMENT_WEIGHTS,
            distribution.transform.code,
            lower,
            upper,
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
    upper: float,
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
            elif value > upper:
                value = upper
            native[level] = value
            mean += weights[level] * value
        variance = 0.0
        for level in range(len(weights)):
            variance += weights[level] * (native[level] - mean) ** 2
        moments[0, cell] = mean
        moments[1, cell] = np.sqrt(variance)
    return moments
