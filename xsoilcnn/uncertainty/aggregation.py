"""The error of a map's mean over a region, from held-out residuals (after Wadoux and Heuvelink 2023).

That error is a weighted mean of correlated errors over the region's cells, less what the model has learned of them at
its profiles. Any model has learned their overall level. One that kriges has also learned their level near each profile.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np

from xsoilcnn._core.groups import bisect_points
from xsoilcnn.targets.scales import Clamp, Transform
from xsoilcnn.uncertainty.block_kriging import KrigedField
from xsoilcnn.uncertainty.block_moments import WEIGHT, BlockMoments, block_sums
from xsoilcnn.uncertainty.variogram import Variogram
from xsoilcnn.uncertainty.widths import straight_trend

# The training profiles are halved this often, which makes up to 512 blocks.
N_BISECTIONS = 9
# A structure sees a region as one block if its squared range is more than this multiple of the region's spread.
LONG_RANGE_RATIO = 20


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
class LevelledField:
    """A stationary random field, less its mean at the `profiles`.

    Its mean over a large region does not vanish, as it would if the map's overall level were known.
    """

    nugget: float
    sills: np.ndarray
    ranges: np.ndarray
    profiles: BlockMoments

    def variance(self, sums: np.ndarray) -> float:
        """Return the variance of the mean over a region, from the `block_sums` of its cells."""
        blocks = BlockMoments(sums)
        # To a structure of far longer range the region is a single block, which is much quicker.
        as_one_block = BlockMoments(sums.sum(axis=0, keepdims=True))
        is_long = self.ranges**2 > LONG_RANGE_RATIO * as_one_block.spreads.item()
        variance = self._variance_at_profiles
        for region, structures, nugget in [(blocks, ~is_long, self.nugget), (as_one_block, is_long, 0.0)]:
            sills = self.sills[structures]
            ranges = self.ranges[structures]
            variance += region.variance(nugget, sills, ranges)
            variance -= 2 * region.covariance(self.profiles, sills, ranges)
        return max(variance, 0)

    def squared(self, variance: float) -> "LevelledField":
        """Return a field of this `variance` that is correlated about as the squares of this one's values are.

        Squares have the square of the correlation, which for an exponential one has half the range.
        """
        total_sill = self.nugget + self.sills.sum()
        shares = self.sills / (total_sill or 1)
        sills = variance * shares * shares.sum()
        return replace(self, nugget=variance - sills.sum(), sills=sills, ranges=self.ranges / 2)

    @cached_property
    def _variance_at_profiles(self) -> float:
        return self.profiles.variance(self.nugget, self.sills, self.ranges)


@dataclass(frozen=True, eq=False)
class KrigingRows:
    """What the errors of a model that kriges its residuals depend on.

    Attributes
    ----------
    before, after
        The held-out rows' predictions without and with kriging, in native units.
    profiles
        The points that the final model kriges from, of shape (n_profiles, n_axes).
    """

    before: np.ndarray
    after: np.ndarray
    profiles: np.ndarray


@dataclass(frozen=True, eq=False)
class ErrorField:
    """A target's errors, taken as their `size` times a sum of independent random fields.

    Attributes
    ----------
    variogram
        The variogram of the held-out residuals, before any kriging.
    size
        The size of an error, by the predicted mean.
    fields
        The random fields, in units of `size`.
    bias
        The held-out rows' mean error, in units of `size`.
    clamp
        The range that bounds are kept in.
    """

    variogram: Variogram
    size: ErrorSize
    fields: tuple[LevelledField | KrigedField, ...]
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
        kriging: KrigingRows | None = None,
    ) -> "ErrorField":
        """Fit to held-out rows: their `points` (n_rows, n_axes) in metres, native values, predicted means and folds."""
        errors = observed - means
        size = ErrorSize.fit(transform, means, errors)
        sizes = size(means)

        def residuals_of(predicted: np.ndarray) -> np.ndarray:
            # A few large native errors would swamp a variogram, so its shape comes from the modelled scale.
            if transform.name:
                return transform.forward(observed) - transform.forward(predicted)
            return (observed - predicted) / sizes

        subject = f"residuals of {transform.name}({target})" if transform.name else f"residuals of {target}"
        residuals = residuals_of(means)
        # A fold's model lacks that fold's pull on the overall level, which the final model has. Left in, the steps
        # between folds would pass for correlation.
        fold_pulls = np.bincount(folds, residuals - residuals.mean()) / len(residuals)
        variogram = Variogram.fit(points, residuals - fold_pulls[folds], subject)

        blocks = bisect_points(points, N_BISECTIONS)
        profiles = BlockMoments(block_sums(blocks, blocks.max() + 1, np.ones(len(points)), points))
        levelled = LevelledField(variogram.nugget, variogram.sills, variogram.ranges, profiles)
        # These are ratios of sums, since a single error over a size near 0 can be any number.
        native_variance = (errors**2).sum() / (sizes**2).sum()
        bias = errors.sum() / sizes.sum()
        skew_variance = max(0.0, native_variance - np.mean(residuals**2))
        if kriging is None:
            return cls(variogram, size, (replace(levelled, nugget=levelled.nugget + skew_variance),), bias, clamp)

        variogram = Variogram.fit(points, residuals_of(kriging.before), f"{subject} before kriging")
        fields: list[LevelledField | KrigedField] = [KrigedField(variogram, kriging.profiles)]
        if transform.name:
            # Smearing hides the bias from the held-out means, and carries it into the map.
            bias = residuals_of(kriging.after).mean()
            # On the way back to native units an error gains a term in its square. Kriging does not lessen that.
            # Under a logarithm its size is known, and a few large errors need not tell it.
            fields.append(levelled.squared(residuals.var() ** 2 / 2 if transform.is_logarithmic else skew_variance))
        return cls(variogram, size, tuple(fields), bias, clamp)

    def standard_error(self, sums: np.ndarray, area: float) -> float:
        """Return the standard error of the mean over a region.

        `sums` are the `block_sums` of its cells, each weighted by its area times its `size`.
        """
        variance = sum(field.variance(sums) for field in self.fields)
        return math.sqrt(variance + self.bias**2) * sums[:, WEIGHT].sum() / area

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
