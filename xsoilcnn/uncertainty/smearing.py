"""Duan's (1983) smearing estimate, which turns a back-transformed median into a mean that may be summed."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._core.checks import require_choice
from xsoilcnn._core.compute import kernel
from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn._core.groups import bisect_points
from xsoilcnn.targets.compositions import to_centred
from xsoilcnn.targets.scales import ScaleName, Transform
from xsoilcnn.uncertainty.coverage import fifths

SmearingMethod = Literal["global", "level", "total"]

MIN_RESIDUALS = 30
MIN_RESIDUALS_BY_LEVEL = 250
# The summary points out a factor that is further than this share from that of log-normal errors,
MAX_SHARE_FROM_LOGNORMAL = 0.1
# and factors by fifth whose highest is more than this multiple of the lowest.
MAX_EVEN_RATIO = 1.25
# A composition's residuals are halved this often, and each of the 64 groups is replaced by its mean.
N_BISECTIONS = 6
# So many cells of a composition stay in the processor's cache.
CELLS_PER_BATCH = 512
NO_TRANSFORM_MESSAGE = "Smearing undoes the bias of a log transform, and there is none: use ensemble_mean."


class Smearing(Summarised):
    """The factor that turns a back-transformed prediction into a mean, from held-out residuals on a log scale.

    Parameters
    ----------
    method : {"global", "level", "total"}, default "global"
        "global" is the mean of exp(residual). "level" is that mean in each fifth of the prediction, interpolated.
        "total" weighs the mean by exp(prediction), which makes the held-out total exact.
    transform : {"log", "log1p"}
        The scale on which the model was fitted.
    clamp : tuple of float, default (0, inf)
        The range that means are kept in.

    Attributes
    ----------
    factor_ : float
        The factor. The method "level" uses `by_fifth_` instead.
    by_fifth_ : pandas.DataFrame
        For each fifth of the prediction: its `n` rows, their median `level` on the modelled scale, and their `factor`.
        The method "global" assumes that these factors are alike.
    lognormal_factor_ : float
        The factor that normal residuals with the same mean and variance would give.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> smearing = xs.Smearing(transform="log").fit(observed=[1, 4] * 20, predicted=[2] * 40)
    >>> smearing.mean([100.0]).round()
    array([125.])
    """

    def __init__(
        self,
        method: SmearingMethod = "global",
        *,
        transform: ScaleName,
        clamp: tuple[float, float] = (0, math.inf),
    ) -> None:
        self.method = method
        self.transform = transform
        self.clamp = clamp

    def fit(self, observed: ArrayLike, predicted: ArrayLike, *, fewest: int = MIN_RESIDUALS) -> "Smearing":
        """Estimate the factor from rows that the predicting model did not train on.

        Parameters
        ----------
        observed, predicted : array-like of shape (n_samples,)
            The measured and the predicted values, in native units. Rows with a missing value are left out.
        fewest : int, default 30
            Fewer complete rows than this are refused. The method "level" always needs 250.

        Returns
        -------
        Smearing
            This estimator, fitted.
        """
        require_choice("method", self.method, get_args(SmearingMethod))
        if self.transform is None:
            raise ValueError(NO_TRANSFORM_MESSAGE)
        transform = Transform(self.transform)
        if not transform.is_logarithmic:
            raise ValueError("The parts of a composition have no single factor. Map smeared_mean for their means.")
        pairs = np.array([observed, predicted], np.float64)
        pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
        transform.require_domain("observed or predicted", pairs.ravel())
        n_needed = MIN_RESIDUALS_BY_LEVEL if self.method == "level" else fewest
        if pairs.shape[1] < n_needed:
            raise ValueError(f"A {self.method} factor needs {n_needed} residuals, and there are {pairs.shape[1]}.")

        log_observed, log_predicted = transform.forward(pairs)
        residuals = log_observed - log_predicted
        factors = np.exp(residuals)
        by_fifth = pd.DataFrame({"level": log_predicted, "factor": factors}).groupby(fifths(log_predicted))
        self.by_fifth_ = by_fifth.agg(n=("factor", "size"), level=("level", "median"), factor=("factor", "mean"))
        self.by_fifth_.index.name = "fifth"
        weights = np.exp(log_predicted) if self.method == "total" else None
        self.factor_ = float(np.average(factors, weights=weights))
        self.lognormal_factor_ = float(np.exp(residuals.mean() + residuals.var(ddof=1) / 2))
        return self

    def mean(self, median: ArrayLike) -> np.ndarray:
        """Convert predicted medians to means.

        For a prediction z on the modelled scale, the mean is exp(z) times the factor, less 1 for "log1p".

        Parameters
        ----------
        median : array-like
            Back-transformed predictions of any shape, in native units.

        Returns
        -------
        ndarray
            The means, in the same shape and units.
        """
        transform = Transform(self.transform)
        log_median = transform.forward(np.asarray(median))
        factor: np.ndarray | float = self.factor_
        if self.method == "level":
            factor = np.interp(log_median, self.by_fifth_.level, self.by_fifth_.factor)
        return transform.inverse(log_median + np.log(factor), self.clamp)

    @property
    def numbers(self) -> dict[str, Any]:
        """The numbers that calibrate it, by the names that they have in a band's attributes."""
        if self.method == "level":
            return {"knots": self.by_fifth_.level.tolist(), "smearing_factor": self.by_fifth_.factor.tolist()}
        return {"smearing_factor": self.factor_}

    def _summary(self) -> Summary:
        facts: dict[str, str] = {"Method": self.method}
        if not hasattr(self, "factor_"):
            return Summary("xsoilcnn.Smearing", facts, pd.DataFrame())
        facts["Factor"] = f"{self.factor_:.4g}; log-normal errors would give {self.lognormal_factor_:.4g}"
        if abs(self.factor_ / self.lognormal_factor_ - 1) > MAX_SHARE_FROM_LOGNORMAL:
            facts["Heavy tails"] = "A few residuals drive the factor."
        ratio = self.by_fifth_.factor.max() / self.by_fifth_.factor.min()
        if ratio > MAX_EVEN_RATIO and self.by_fifth_.n.sum() >= MIN_RESIDUALS_BY_LEVEL:
            facts["Uneven"] = f"It varies {ratio:.2f}-fold with the prediction, so totals of parts may be biased."
        return Summary("xsoilcnn.Smearing", facts, self.by_fifth_)


@dataclass(frozen=True, eq=False)
class PartSmearing:
    """Smearing for a composition: the mean of the prediction as perturbed by each residual. The means sum to 100.

    Attributes
    ----------
    factors
        What each group of similar residuals multiplies the parts by, of shape (n_groups, n_parts).
    weights
        Each group's share of the residuals.
    """

    factors: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(cls, observed: np.ndarray, predicted: np.ndarray, *, fewest: int = MIN_RESIDUALS) -> "PartSmearing":
        """Fit to at least `fewest` held-out rows, whose native values have shape (n_rows, n_parts)."""
        if len(observed) < fewest:
            raise ValueError(f"A composition's mean needs {fewest} residuals, and there are {len(observed)}.")
        residuals = to_centred(observed) - to_centred(predicted)
        groups = pd.DataFrame(residuals).groupby(bisect_points(residuals, N_BISECTIONS))
        return cls(factors=np.exp(groups.mean().to_numpy()), weights=groups.size().to_numpy() / len(observed))

    def mean(self, part: int, *medians: ArrayLike) -> np.ndarray:
        """Return the mean of the part at this position, from an array of medians for each part."""
        flat = np.array([np.ravel(median) for median in medians], np.float64)
        return _mean_percent(flat, self.factors, self.weights, part).reshape(np.shape(medians[0]))


@kernel
def _mean_percent(medians: np.ndarray, factors: np.ndarray, weights: np.ndarray, part: int) -> np.ndarray:
    """Average one part's percentage over the groups of residuals. `medians` has shape (n_parts, n_cells)."""
    n_parts, n_cells = medians.shape
    mean_factors = np.zeros(n_cells)
    perturbed_totals = np.empty(CELLS_PER_BATCH)
    # Cells are innermost, so that the loops use vector instructions.
    for start in range(0, n_cells, CELLS_PER_BATCH):
        batch = mean_factors[start : start + CELLS_PER_BATCH]
        for group in range(len(weights)):
            perturbed_totals[:] = 0
            for summed_part in range(n_parts):
                part_medians = medians[summed_part, start:]
                factor = factors[group, summed_part]
                for cell in range(len(batch)):
                    perturbed_totals[cell] += factor * part_medians[cell]
            weighted_factor = 100 * weights[group] * factors[group, part]
            for cell in range(len(batch)):
                batch[cell] += weighted_factor / perturbed_totals[cell]
    return mean_factors * medians[part]
