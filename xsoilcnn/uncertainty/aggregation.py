"""The error of a map's mean over a region, from held-out residuals (after Wadoux and Heuvelink 2023)."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from xsoilcnn._core.compute import kernel
from xsoilcnn._core.groups import halve_groups
from xsoilcnn.targets.scales import Transform
from xsoilcnn.uncertainty.conformal import trend
from xsoilcnn.uncertainty.variogram import Variogram

# The variance of a weighted mean of correlated errors over any number of cells, from a few hundred lumps of them.
#
# A lump is a row of sums over its cells: the weights, their squares, the weighted squared distances from the origin,
# and the weighted coordinates. Sums add up across chunks, and give each lump's centre and spread. Between two
# Gaussian clouds, the mean of a Gaussian covariance has a closed form.


WEIGHT, SQUARED_WEIGHT, SQUARED_RADIUS, COORDINATES = range(4)


@kernel
def block_sums(members: np.ndarray, count: int, weights: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sum (point, axis) `points` into `count` lumps, leaving out those whose weight is NaN."""
    sums = np.zeros((count, COORDINATES + points.shape[1]))
    for i, own in enumerate(members):
        if not np.isnan(weights[i]):
            sums[own, WEIGHT] += weights[i]
            sums[own, SQUARED_WEIGHT] += weights[i] ** 2
            for axis in range(points.shape[1]):
                sums[own, SQUARED_RADIUS] += weights[i] * points[i, axis] ** 2
                sums[own, COORDINATES + axis] += weights[i] * points[i, axis]
    return sums


class BlockMoments:
    """Lumps whose weights are scaled to sum to 1."""

    def __init__(self, lumps: np.ndarray) -> None:
        lumps = lumps[lumps[:, WEIGHT] > 0]
        weights = lumps[:, WEIGHT]
        self.centres = lumps[:, COORDINATES:] / weights[:, None]
        # The mean squared distance from the centre.
        self.spreads = np.maximum(lumps[:, SQUARED_RADIUS] / weights - (self.centres**2).sum(axis=1), 0)
        self.weights, self.squares = weights / weights.sum(), lumps[:, SQUARED_WEIGHT] / weights.sum() ** 2

    def covariance(self, other: "BlockMoments", sills: np.ndarray, ranges: np.ndarray) -> float:
        """Between the two weighted means, of errors at different points."""
        sides = self.weights, self.centres, self.spreads, other.weights, other.centres, other.spreads
        return _between(*sides, sills, ranges**2) if len(sills) else 0.0

    def variance(self, nugget: float, sills: np.ndarray, ranges: np.ndarray) -> float:
        """Of the weighted mean."""
        # Within a lump, a cell's pair with itself has the whole sill, and pairs of two cells lie further apart.
        distinct = np.maximum(self.weights**2 - self.squares, 1e-300)
        blurred, apart = (
            1 / (1 + 2 * spreads[:, None] / ranges**2) @ sills
            for spreads in (self.spreads, self.spreads * np.minimum(self.weights**2 / distinct, 1e12))
        )
        within = self.squares * (nugget + sills.sum()) + distinct * apart - self.weights**2 * blurred
        return self.covariance(self, sills, ranges) + float(within.sum())


@kernel
def _between(
    weights: np.ndarray,
    centres: np.ndarray,
    spreads: np.ndarray,
    other_weights: np.ndarray,
    other_centres: np.ndarray,
    other_spreads: np.ndarray,
    sills: np.ndarray,
    squared_ranges: np.ndarray,
) -> float:
    total = 0.0
    for i in range(len(weights)):
        for j in range(len(other_weights)):
            squared = 0.0
            for axis in range(centres.shape[1]):
                squared += (centres[i, axis] - other_centres[j, axis]) ** 2
            for k in range(len(sills)):
                widened = squared_ranges[k] + spreads[i] + other_spreads[j]
                if squared < 16 * widened:
                    mean = sills[k] * squared_ranges[k] / widened * np.exp(-squared / widened)
                    total += weights[i] * other_weights[j] * mean
    return total


# The profiles make up to 2⁹ lumps.
HALVINGS = 9


@dataclass(frozen=True, eq=False)
class ErrorSize:
    """The size of a cell's error, up to a factor, from its predicted mean.

    On a transformed scale it is the transform's slope. Otherwise it runs straight between `at_knots`.
    """

    transform: Transform
    knots: np.ndarray
    at_knots: np.ndarray

    @classmethod
    def fit(cls, transform: Transform, means: np.ndarray, errors: np.ndarray) -> "ErrorSize":
        knots = np.unique(np.quantile(means, [0.02, 0.98]))
        at_knots = trend(means, np.abs(errors), knots, 0.5)
        return cls(transform, knots, at_knots / np.interp(means, knots, at_knots).mean())

    def __call__(self, means: np.ndarray) -> np.ndarray:
        if self.transform.name:
            return np.maximum(self.transform.slope(means), 1e-12)
        return np.interp(means, self.knots, self.at_knots)


@dataclass(frozen=True, eq=False)
class ErrorField:
    """A target's errors as `size` times a stationary field, whose mean at the `profiles` the model has learned.

    A region's error is then the difference of two means of that field: over its cells, and over the profiles.
    It does not vanish for a large region, as it would if the map's level were known.

    Attributes
    ----------
    nugget
        The variogram's, plus the variance that skew adds on the way back to native units.
    bias
        The held-out rows' mean error, in units of `size`.
    """

    variogram: Variogram
    size: ErrorSize
    profiles: BlockMoments
    nugget: float
    bias: float
    clamp: tuple[float, float]

    @classmethod
    def fit(
        cls,
        points: np.ndarray,
        observed: np.ndarray,
        means: np.ndarray,
        folds: np.ndarray,
        transform: Transform,
        clamp: tuple[float, float],
        target: str,
    ) -> "ErrorField":
        """Take held-out rows: their (row, axis) places in metres, native values, predicted means and folds."""
        size = ErrorSize.fit(transform, means, observed - means)
        errors, sizes = observed - means, size(means)
        # A few large native errors would swamp a variogram, so its shape comes from the modelled scale.
        residuals = transform.forward(observed) - transform.forward(means) if transform.name else errors / sizes
        subject = f"residuals of {transform.name}({target})" if transform.name else f"residuals of {target}"
        # A fold's model lacks that fold's pull on the level, which the final model has. Left in, the steps
        # between folds would pass for correlation.
        pulls = np.bincount(folds, residuals - residuals.mean())[folds] / len(residuals)
        variogram = Variogram.fit(points, residuals - pulls, subject)
        groups = halve_groups(points, HALVINGS)
        profiles = BlockMoments(block_sums(groups, groups.max() + 1, np.ones(len(points)), points))
        # Ratios of sums, since a single error over a size near 0 can be any number.
        nugget = variogram.nugget + max(0.0, (errors**2).sum() / (sizes**2).sum() - np.mean(residuals**2))
        return cls(variogram, size, profiles, nugget, errors.sum() / sizes.sum(), clamp)

    def standard_error(self, lumps: np.ndarray, area: float) -> float:
        """Of the mean over a region, whose cells were lumped with their area times their `size` as weight."""
        cells, whole = BlockMoments(lumps), BlockMoments(lumps.sum(axis=0, keepdims=True))
        sills, ranges, variance = self.variogram.sills, self.variogram.ranges, self._of_profiles
        # To a structure of far longer range, the region is a single lump, which is much quicker.
        long = ranges**2 > 20 * whole.spreads.item()
        for cloud, own, nugget in [(cells, ~long, self.nugget), (whole, long, 0.0)]:
            variance += cloud.variance(nugget, sills[own], ranges[own])
            variance -= 2 * cloud.covariance(self.profiles, sills[own], ranges[own])
        return math.sqrt(max(variance, 0) + self.bias**2) * lumps[:, WEIGHT].sum() / area

    def bounds(self, mean: float, standard_error: float, level: float) -> np.ndarray:
        """Normal on the modelled scale, so that a small region's interval is skewed as a cell's is."""
        transform, centre = self.size.transform, np.array([mean])
        reach = NormalDist().inv_cdf((1 + level) / 2) * np.array([-1, 1])
        if not transform.name:
            return np.clip(mean + reach * standard_error, *self.clamp)
        spread, shift = standard_error / self.size(centre).item(), 0.0
        if transform.is_logarithmic:
            spread = math.sqrt(math.log1p(spread**2))
            shift = spread**2 / 2
        return transform.inverse(transform.forward(centre) - shift + reach * spread, self.clamp)

    @cached_property
    def _of_profiles(self) -> float:
        return self.profiles.variance(self.nugget, self.variogram.sills, self.variogram.ranges)
