"""Duan's (1983) smearing estimate: from a back-transformed median to a mean that may be summed."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._core.checks import require_choice
from xsoilcnn._core.compute import kernel
from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn._core.groups import halve_groups
from xsoilcnn.targets.compositions import to_centred
from xsoilcnn.targets.scales import ScaleName, Transform
from xsoilcnn.uncertainty.coverage import fifths

SmearingMethod = Literal["global", "level", "total"]

MIN_RESIDUALS, MIN_RESIDUALS_BY_LEVEL = 30, 250
# A composition's residuals are halved this often, and each group's mean stands for it.
HALVINGS = 6
NO_TRANSFORM_MESSAGE = "Smearing undoes the bias of a log transform, and there is none: use ensemble_mean."


class Smearing(Summarised):
    """The factor that turns exp(prediction) into a mean, from held-out residuals on a log scale.

    Parameters
    ----------
    method
        "global" is the mean of exp(residual). "level" is that mean in each fifth of the prediction,
        interpolated. "total" weighs it by exp(prediction), which makes the held-out total exact.

    Attributes
    ----------
    by_fifth_
        The factor in each fifth of the prediction. "global" assumes that they are alike.

    Examples
    --------
    >>> Smearing(transform="log").fit([1, 4] * 20, [2] * 40).mean([100.0]).round()
    array([125.])
    """

    def __init__(
        self,
        method: SmearingMethod = "global",
        *,
        transform: ScaleName,
        clamp: tuple[float, float] = (0, math.inf),
    ) -> None:
        self.method, self.transform, self.clamp = method, transform, clamp

    def fit(self, observed: ArrayLike, predicted: ArrayLike, *, fewest: int = MIN_RESIDUALS) -> "Smearing":
        """Take native values of at least `fewest` rows that the predicting model did not train on."""
        require_choice("method", self.method, get_args(SmearingMethod))
        if self.transform is None:
            raise ValueError(NO_TRANSFORM_MESSAGE)
        if not Transform(self.transform).is_logarithmic:
            raise ValueError("The parts of a composition have no single factor. Map smeared_mean for their means.")
        scale, pairs = Transform(self.transform), np.array([observed, predicted], np.float64)
        pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
        scale.require_domain("observed or predicted", pairs.ravel())
        needed = MIN_RESIDUALS_BY_LEVEL if self.method == "level" else fewest
        if pairs.shape[1] < needed:
            raise ValueError(f"A {self.method} factor needs {needed} residuals, and there are {pairs.shape[1]}.")
        truth, level = scale.forward(pairs)
        errors = truth - level
        rows = pd.DataFrame({"level": level, "factor": np.exp(errors)}).groupby(fifths(level))
        self.by_fifth_ = rows.agg(n=("factor", "size"), level=("level", "median"), factor=("factor", "mean"))
        self.by_fifth_.index.name = "fifth"
        self.factor_ = float(np.average(np.exp(errors), weights=np.exp(level) if self.method == "total" else None))
        self.lognormal_factor_ = float(np.exp(errors.mean() + errors.var(ddof=1) / 2))
        return self

    def mean(self, median: ArrayLike) -> np.ndarray:
        """exp(z) · factor, less 1 for log1p, for native medians of any shape."""
        scale = Transform(self.transform)
        level = scale.forward(np.asarray(median))
        by_level = self.method == "level"
        factor = np.interp(level, self.by_fifth_.level, self.by_fifth_.factor) if by_level else self.factor_
        return scale.inverse(level + np.log(factor), self.clamp)

    @property
    def numbers(self) -> dict[str, Any]:
        """All that calibrated it."""
        if self.method == "level":
            return {"knots": self.by_fifth_.level.tolist(), "smearing_factor": self.by_fifth_.factor.tolist()}
        return {"smearing_factor": self.factor_}

    def _summary(self) -> Summary:
        facts: dict[str, str] = {"Method": self.method}
        if not hasattr(self, "factor_"):
            return Summary("xsoilcnn.Smearing", facts, pd.DataFrame())
        facts["Factor"] = f"{self.factor_:.4g}; log-normal errors would give {self.lognormal_factor_:.4g}"
        spread = self.by_fifth_.factor.max() / self.by_fifth_.factor.min()
        if abs(self.factor_ / self.lognormal_factor_ - 1) > 0.1:
            facts["Heavy tails"] = "A few residuals drive the factor."
        if spread > 1.25 and self.by_fifth_.n.sum() >= MIN_RESIDUALS_BY_LEVEL:
            facts["Uneven"] = f"It varies {spread:.2f}-fold with the prediction, so totals of parts may be biased."
        return Summary("xsoilcnn.Smearing", facts, self.by_fifth_)


@dataclass(frozen=True, eq=False)
class PartSmearing:
    """Smearing for a composition: the mean of the prediction as perturbed by each residual. The means sum to 100.

    `factors` is (group, part), for groups of similar residuals that have the given `weights`.
    """

    factors: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(cls, observed: np.ndarray, predicted: np.ndarray, *, fewest: int = MIN_RESIDUALS) -> "PartSmearing":
        """Take the (row, part) values of rows that the predicting model did not train on."""
        if len(observed) < fewest:
            raise ValueError(f"A composition's mean needs {fewest} residuals, and there are {len(observed)}.")
        residuals = to_centred(observed) - to_centred(predicted)
        groups = pd.DataFrame(residuals).groupby(halve_groups(residuals, HALVINGS))
        return cls(np.exp(groups.mean().to_numpy()), groups.size().to_numpy() / len(observed))

    def mean(self, part: int, *medians: ArrayLike) -> np.ndarray:
        """One part's mean, from the medians of all parts."""
        flat = np.array([np.ravel(median) for median in medians], np.float64)
        return _mean_share(flat, self.factors, self.weights, part).reshape(np.shape(medians[0]))


@kernel
def _mean_share(medians: np.ndarray, factors: np.ndarray, weights: np.ndarray, part: int) -> np.ndarray:
    result, whole = np.zeros(medians.shape[1]), np.empty(512)
    # In pieces that stay in the cache, with cells innermost so that the loops use vector instructions.
    for start in range(0, len(result), len(whole)):
        sums = result[start : start + len(whole)]
        for group in range(len(weights)):
            whole[:] = 0
            for other in range(len(medians)):
                shares, factor = medians[other, start:], factors[group, other]
                for cell in range(len(sums)):
                    whole[cell] += factor * shares[cell]
            factor = 100 * weights[group] * factors[group, part]
            for cell in range(len(sums)):
                sums[cell] += factor / whole[cell]
    return result * medians[part]
