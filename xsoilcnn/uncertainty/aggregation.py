"""The error of a map's mean over a region, from held-out residuals (after Wadoux and Heuvelink 2023).

That error is a weighted mean of correlated errors over any number of cells. To find its variance, the cells are
gathered into a few hundred blocks, each described by a row of sums. Sums add up across chunks, and give each block's
weight, centre and spread. A block then counts as a Gaussian cloud of points, and between two such clouds the mean of a
Gaussian covariance has a closed form.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from xsoilcnn._core.compute import kernel
from xsoilcnn._core.groups import bisect_points
from xsoilcnn.targets.scales import Clamp, Transform
from xsoilcnn.uncertainty.variogram import Variogram
from xsoilcnn.uncertainty.widths import straight_trend

# The columns of `block_sums`: the weights, their squares, the weighted squared distances from the origin, and from
# `COORDINATES` on, the weighted coordinates.
WEIGHT, SQUARED_WEIGHT, SQUARED_RADIUS, COORDINATES = range(4)
# The training profiles are halved this often, which makes up to 512 blocks.
N_BISECTIONS = 9
# Beyond four ranges, a Gaussian covariance is below 1e-6 of its sill.
MAX_SQUARED_RANGES = 16
# A structure sees a region as one block if its squared range is more than this multiple of the region's spread.
LONG_RANGE_RATIO = 20


@kernel
def block_sums(block_of_point: np.ndarray, n_blocks: int, weights: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sum `points`, of shape (n_points, n_axes), into a row for each block. Those whose weight is NaN are left out."""
    sums = np.zeros((n_blocks, COORDINATES + points.shape[1]))
    for point, block in enumerate(block_of_point):
        weight = weights[point]
        if not np.isnan(weight):
            sums[block, WEIGHT] += weight
            sums[block, SQUARED_WEIGHT] += weight**2
            for axis in range(points.shape[1]):
                sums[block, SQUARED_RADIUS] += weight * points[point, axis] ** 2
                sums[block, COORDINATES + axis] += weight * points[point, axis]
    return sums


class BlockMoments:
    """The blocks of a weighted mean, from their `block_sums`.

    Attributes
    ----------
    weights, squared_weights
        Each block's sums of its points' weights and of their squares, once all weights are scaled to sum to 1.
    centres
        Each block's weighted centre, of shape (n_blocks, n_axes).
    spreads
        The mean squared distance of each block's points from its centre.
    """

    def __init__(self, sums: np.ndarray) -> None:
        sums = sums[sums[:, WEIGHT] > 0]
        weights = sums[:, WEIGHT]
        self.weights = weights / weights.sum()
        self.squared_weights = sums[:, SQUARED_WEIGHT] / weights.sum() ** 2
        self.centres = sums[:, COORDINATES:] / weights[:, None]
        self.spreads = np.maximum(sums[:, SQUARED_RADIUS] / weights - (self.centres**2).sum(axis=1), 0)

    def covariance(self, other: "BlockMoments", sills: np.ndarray, ranges: np.ndarray) -> float:
        """Return the covariance of two weighted means of errors that are at different points."""
        if not len(sills):
            return 0.0
        return _mean_covariance(
            self.weights, self.centres, self.spreads, other.weights, other.centres, other.spreads, sills, ranges**2
        )

    def variance(self, nugget: float, sills: np.ndarray, ranges: np.ndarray) -> float:
        """Return the variance of the weighted mean of the errors."""

        def covariance_within_blocks(spreads: np.ndarray) -> np.ndarray:
            return 1 / (1 + 2 * spreads[:, None] / ranges**2) @ sills

        # `covariance` treats all pairs within a block alike. In truth a cell's pair with itself has the whole sill,
        # and pairs of two distinct cells lie further apart than the average pair.
        all_pairs_weight = self.weights**2
        distinct_pairs_weight = np.maximum(all_pairs_weight - self.squared_weights, 1e-300)
        distinct_spreads = self.spreads * np.minimum(all_pairs_weight / distinct_pairs_weight, 1e12)
        correction = (
            self.squared_weights * (nugget + sills.sum())
            + distinct_pairs_weight * covariance_within_blocks(distinct_spreads)
            - all_pairs_weight * covariance_within_blocks(self.spreads)
        )
        return self.covariance(self, sills, ranges) + float(correction.sum())


@kernel
def _mean_covariance(
    weights: np.ndarray,
    centres: np.ndarray,
    spreads: np.ndarray,
    other_weights: np.ndarray,
    other_centres: np.ndarray,
    other_spreads: np.ndarray,
    sills: np.ndarray,
    squared_ranges: np.ndarray,
) -> float:
    """Sum the weighted covariances of all pairs of blocks, over all structures of the variogram."""
    total = 0.0
    for i in range(len(weights)):
        for j in range(len(other_weights)):
            squared_distance = 0.0
            for axis in range(centres.shape[1]):
                squared_distance += (centres[i, axis] - other_centres[j, axis]) ** 2
            for k in range(len(sills)):
                # Averaging over two clouds lengthens a structure's range and lowers its sill.
                widened = squared_ranges[k] + spreads[i] + other_spreads[j]
                if squared_distance < MAX_SQUARED_RANGES * widened:
                    covariance = sills[k] * squared_ranges[k] / widened * np.exp(-squared_distance / widened)
                    total += weights[i] * other_weights[j] * covariance
    return total


@dataclass(frozen=True, eq=False)
class ErrorSize:
    """The size of a cell's error, up to a common factor, as a function of its predicted mean.

    For a transformed target it is the transform's slope. Otherwise it runs straight between the sizes `at_knots`.
    """

    transform: Transform
    knots: np.ndarray
    at_knots: np.ndarray

    @classmethod
    def fit(cls, transform: Transform, means: np.ndarray, errors: np.ndarray) -> "ErrorSize":
        """Fit to the predicted means and the errors of held-out rows, in native units."""
        knots = np.unique(np.quantile(means, [0.02, 0.98]))
        at_knots = straight_trend(means, np.abs(errors), knots, 0.5)
        mean_size = np.interp(means, knots, at_knots).mean()
        return cls(transform, knots, at_knots / mean_size)

    def __call__(self, means: np.ndarray) -> np.ndarray:
        """Return the size of the error for each of the predicted `means`."""
        if self.transform.name:
            return np.maximum(self.transform.slope(means), 1e-12)
        return np.interp(means, self.knots, self.at_knots)


@dataclass(frozen=True, eq=False)
class ErrorField:
    """A target's errors, taken as their `size` times a stationary random field.

    The model has learned the field's mean at the training profiles. A region's error is therefore the difference of
    two means of the field: over its cells, and over the profiles. It does not vanish for a large region, as it would
    if the map's overall level were known.

    Attributes
    ----------
    variogram
        The field's variogram.
    size
        The size of an error, by the predicted mean.
    profiles
        Where the training profiles lie.
    nugget
        The variogram's nugget, plus the variance that skew adds on the way back to native units.
    bias
        The held-out rows' mean error, in units of `size`.
    clamp
        The range that bounds are kept in.
    """

    variogram: Variogram
    size: ErrorSize
    profiles: BlockMoments
    nugget: float
    bias: float
    clamp: Clamp

    @classmethod
    def fit(
        cls,
        points: np.ndarray,
        observed: np.ndarray,
        means: np.ndarray,
        folds: np.ndarray,
        transform: Transform,
        clamp: Clamp,
        target: str,
    ) -> "ErrorField":
        """Fit to held-out rows: their `points` (n_rows, n_axes) in metres, native values, predicted means and folds."""
        errors = observed - means
        size = ErrorSize.fit(transform, means, errors)
        sizes = size(means)
        if transform.name:
            # A few large native errors would swamp a variogram, so its shape comes from the modelled scale.
            residuals = transform.forward(observed) - transform.forward(means)
            subject = f"residuals of {transform.name}({target})"
        else:
            residuals = errors / sizes
            subject = f"residuals of {target}"
        # A fold's model lacks that fold's pull on the overall level, which the final model has. Left in, the steps
        # between folds would pass for correlation.
        fold_pulls = np.bincount(folds, residuals - residuals.mean()) / len(residuals)
        variogram = Variogram.fit(points, residuals - fold_pulls[folds], subject)

        blocks = bisect_points(points, N_BISECTIONS)
        profiles = BlockMoments(block_sums(blocks, blocks.max() + 1, np.ones(len(points)), points))
        # These are ratios of sums, since a single error over a size near 0 can be any number.
        native_variance = (errors**2).sum() / (sizes**2).sum()
        bias = errors.sum() / sizes.sum()
        nugget = variogram.nugget + max(0.0, native_variance - np.mean(residuals**2))
        return cls(variogram, size, profiles, nugget, bias, clamp)

    def standard_error(self, sums: np.ndarray, area: float) -> float:
        """Return the standard error of the mean over a region.

        `sums` are the `block_sums` of its cells, each weighted by its area times its `size`.
        """
        blocks = BlockMoments(sums)
        # To a structure of far longer range the region is a single block, which is much quicker.
        as_one_block = BlockMoments(sums.sum(axis=0, keepdims=True))
        is_long = self.variogram.ranges**2 > LONG_RANGE_RATIO * as_one_block.spreads.item()
        variance = self._variance_at_profiles
        for region, structures, nugget in [(blocks, ~is_long, self.nugget), (as_one_block, is_long, 0.0)]:
            sills = self.variogram.sills[structures]
            ranges = self.variogram.ranges[structures]
            variance += region.variance(nugget, sills, ranges)
            variance -= 2 * region.covariance(self.profiles, sills, ranges)
        return math.sqrt(max(variance, 0) + self.bias**2) * sums[:, WEIGHT].sum() / area

    def bounds(self, mean: float, standard_error: float, level: float) -> np.ndarray:
        """Return the lower and the upper bound of a region's mean.

        The error is normal on the modelled scale, so that a small region's interval is skewed as a cell's is.
        """
        transform = self.size.transform
        z_scores = NormalDist().inv_cdf((1 + level) / 2) * np.array([-1, 1])
        if not transform.name:
            return np.clip(mean + z_scores * standard_error, *self.clamp)
        centre = transform.forward(np.array([mean]))
        sd = standard_error / self.size(np.array([mean])).item()
        if transform.is_logarithmic:
            # Take the log-normal distribution that has this mean and this standard error.
            sd = math.sqrt(math.log1p(sd**2))
            centre = centre - sd**2 / 2
        return transform.inverse(centre + z_scores * sd, self.clamp)

    @cached_property
    def _variance_at_profiles(self) -> float:
        return self.profiles.variance(self.nugget, self.variogram.sills, self.variogram.ranges)
