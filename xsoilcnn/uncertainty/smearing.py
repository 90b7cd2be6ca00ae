"""Duan's (1983) smearing estimate: from a back-transformed median to a mean that may be summed."""

import math
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._checks import require_choice
from xsoilcnn._display import Summarised, Summary
from xsoilcnn.samples.transforms import Transform, TransformName
from xsoilcnn.uncertainty.conformal import to_native
from xsoilcnn.uncertainty.coverage import fifths

SmearingMethod = Literal["global", "level", "total"]

MIN_RESIDUALS, MIN_RESIDUALS_BY_LEVEL = 30, 250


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
        transform: TransformName,
        clamp: tuple[float, float] = (0, math.inf),
    ) -> None:
        self.method, self.transform, self.clamp = method, transform, clamp

    def fit(self, observed: ArrayLike, predicted: ArrayLike) -> "Smearing":
        """Take native values of rows that the predicting model did not train on."""
        require_choice("method", self.method, get_args(SmearingMethod))
        if self.transform is None:
            raise ValueError("Smearing undoes the bias of a log transform, and there is none: use ensemble_mean.")
        scale, pairs = Transform(self.transform), np.array([observed, predicted], np.float64)
        pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
        scale.require_domain("observed or predicted", pairs.ravel())
        needed = MIN_RESIDUALS_BY_LEVEL if self.method == "level" else MIN_RESIDUALS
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
        return to_native((level + np.log(factor)).ravel(), scale.code, *map(float, self.clamp)).reshape(level.shape)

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
