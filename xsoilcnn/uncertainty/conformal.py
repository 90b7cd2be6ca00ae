"""Conformal prediction intervals (Lei et al. 2018), scored on the modelled scale."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._caching import Caching
from xsoilcnn._checks import number, require_choice
from xsoilcnn.samples.groups import deal_groups
from xsoilcnn.samples.transforms import ScaleName, Transform
from xsoilcnn.uncertainty.cv_plus import FoldScores
from xsoilcnn.uncertainty.widths import Widths

Width = Literal["constant", "level_di"]
Weighting = Literal["point", "group"]

MIN_ROWS_FOR_WIDTHS = 20
CROSS_FITS = 5


class Conformal:
    """Calibrate intervals on held-out predictions, from any model.

    Parameters
    ----------
    width
        "constant", or "level_di" to reach further below or above according to the prediction and its DI.
        Each residual is then scored by widths that were fitted without its group.
    weighting
        "point" promises coverage for a new profile like these. "group" gives each group one vote, and so
        speaks for a new place (Dunn, Wasserman and Ramdas 2023).
    transform
        The scale on which errors are measured. Inputs and bounds are in native units.
    clamp
        The range that bounds are kept in.

    Examples
    --------
    >>> calibrated = Conformal().fit(observed=np.arange(1, 10), predicted=np.zeros(9)).calibrate(0.9)
    >>> calibrated.bounds([100])
    (array([91.]), array([109.]))
    """

    def __init__(
        self,
        width: Width = "constant",
        weighting: Weighting = "point",
        *,
        transform: ScaleName = None,
        clamp: tuple[float, float] = (-math.inf, math.inf),
    ) -> None:
        self.width, self.weighting, self.transform, self.clamp = width, weighting, transform, clamp

    def fit(
        self,
        observed: ArrayLike,
        predicted: ArrayLike,
        *,
        di: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        folds: ArrayLike | None = None,
        widths_from: "Conformal | None" = None,
    ) -> "Conformal":
        """Take rows that the predicting model did not train on. Those with a missing value are left out.

        Parameters
        ----------
        di, groups, folds
            Each row's dissimilarity index, its block or region, and, for CV+, its fold counted from 0.
        widths_from
            Another fitted `Conformal` whose rows shape the widths, so that these rows only calibrate them.
        """
        require_choice("width", self.width, get_args(Width))
        require_choice("weighting", self.weighting, get_args(Weighting))
        if self.width == "level_di" and di is None:
            raise ValueError("width='level_di' needs each row's di. Pass zeros to go by the level alone.")
        if self.weighting == "group" and groups is None:
            raise ValueError("weighting='group' needs each row's group.")
        given = {"observed": observed, "predicted": predicted, "di": di, "group": groups, "fold": folds}
        columns = {name: np.asarray(values) for name, values in given.items() if values is not None}
        if len({values.shape for values in columns.values()}) > 1:
            raise ValueError(f"{', '.join(columns)} must be series of one length.")
        rows = pd.DataFrame(columns).replace([np.inf, -np.inf], np.nan).dropna()
        if len(rows) < 2:
            raise ValueError(f"Calibration needs at least 2 complete rows, not {len(rows)}.")
        scale = Transform(self.transform)
        scale.require_domain("observed or predicted", rows[["observed", "predicted"]].to_numpy().ravel())
        self._predicted = scale.forward(rows.predicted.to_numpy())
        self._errors = scale.forward(rows.observed.to_numpy()) - self._predicted
        self._di = rows.di.to_numpy(np.float64) if di is not None else np.zeros(len(rows))
        self._groups = pd.factorize(rows.group)[0] if groups is not None else np.arange(len(rows))
        self._folds = None if folds is None else rows.fold.to_numpy(np.int64)
        self._widths_from = widths_from
        return self

    def calibrate(self, level: float | Fraction = 0.9) -> "Interval":
        """The interval that covers `level` of new rows. With too few rows or groups for that, it is infinite."""
        exact = Fraction(str(level))
        number("level", exact, below=1, zero=False)
        widths, reach = self._widths(float(exact))
        scores = np.maximum(-self._errors / reach[0], self._errors / reach[1])
        by_group = self.weighting == "group"
        weights = 1 / np.bincount(self._groups)[self._groups] if by_group else np.ones(len(scores))
        voters = round(weights.sum())
        # The new row has a vote too. The tolerance absorbs rounding in sums of 1 / size.
        needed = float(exact * (voters + 1)) - 1e-9 * (voters + 1) if by_group else math.ceil(exact * (voters + 1))
        return Interval(self, exact, widths, np.abs(scores), weights, self._folds, float(needed))

    def _widths(self, level: float) -> tuple[Widths, np.ndarray]:
        """The widths for new rows, and each own row's (below, above) by widths that never saw it."""
        if self.width == "constant":
            return Widths.constant(), np.ones((2, len(self._errors)))
        shaping = self._widths_from or self
        if len(shaping._errors) < MIN_ROWS_FOR_WIDTHS:
            raise ValueError(
                f"A level_di width needs {MIN_ROWS_FOR_WIDTHS} rows, and there are {len(shaping._errors)}. "
                "Use a constant width."
            )
        widths = Widths.fit(shaping._predicted, shaping._di, shaping._errors, level)
        reach = widths(self._predicted, self._di)
        if shaping is self:
            groups = self._groups if self._groups.any() else np.arange(len(self._groups))
            parts = deal_groups(groups, CROSS_FITS, np.random.default_rng(0))
            for part in np.unique(parts):
                held, others = parts == part, parts != part
                fitted = Widths.fit(self._predicted[others], self._di[others], self._errors[others], level)
                reach[:, held] = fitted(self._predicted[held], self._di[held])
        return widths, reach


@dataclass(frozen=True, eq=False)
class Interval(Caching):
    """A calibrated interval at one level. `needed` is the weight of `scores` that it must cover."""

    settings: Conformal
    level: Fraction
    widths: Widths
    scores: np.ndarray
    weights: np.ndarray
    folds: np.ndarray | None
    needed: float

    @cached_property
    def quantile(self) -> float:
        """The score that the widths are multiplied by; for a constant width, half of it."""
        order = np.argsort(self.scores)
        rank = np.searchsorted(np.cumsum(self.weights[order]), self.needed)
        return float(self.scores[order[rank]]) if rank < len(order) else math.inf

    @property
    def numbers(self) -> dict[str, Any]:
        """All that calibrated it."""
        numbers = {"calibration_rows": len(self.scores), "score_quantile": self.quantile}
        if self.settings.width == "constant":
            return numbers
        below, above = self.widths.at_knots.tolist()
        shape = {"knots": self.widths.knots.tolist(), "reach_below": below, "reach_above": above}
        return numbers | shape | {"reach_per_di": self.widths.slopes.tolist(), "least_reach": self.widths.floor}

    def bounds(
        self, predicted: ArrayLike, di: ArrayLike | None = None, fold_predictions: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(lower, upper) for predictions of any shape. With `fold_predictions`, one such array a fold, CV+'s."""
        return self.bound(-1, predicted, di, fold_predictions), self.bound(1, predicted, di, fold_predictions)

    def bound(
        self, side: int, predicted: ArrayLike, di: ArrayLike | None = None, fold_predictions: ArrayLike | None = None
    ) -> np.ndarray:
        """The lower (−1) or the upper (1) of `bounds`."""
        if di is None and self.settings.width == "level_di":
            raise ValueError("This interval was calibrated with di, so it needs each new row's di.")
        scale = Transform(self.settings.transform)
        centre = scale.forward(np.ravel(predicted))
        reach = self.widths(centre, np.zeros(len(centre)) if di is None else np.ravel(di))[max(side, 0)]
        if fold_predictions is None or math.isinf(self.quantile):
            shifted = centre + side * self.quantile * reach
        else:
            by_fold = scale.forward(np.asarray(fold_predictions))
            if self.folds is None or not 0 <= self.folds.min() <= self.folds.max() < len(by_fold):
                raise ValueError("CV+ needs folds= when fitting, counted from 0, and then predictions for each fold.")
            centres = side * by_fold.reshape(len(by_fold), len(centre))[: self.folds.max() + 1].T
            shifted = side * self._by_fold.quantile(centres, reach, self.needed)
        if scale.name:
            # Bounds are inclusive, and the round trip through a logarithm must not lose an observation on one.
            shifted = shifted + side * 1e-12
        return scale.inverse(shifted, self.settings.clamp).reshape(np.shape(predicted))

    @cached_property
    def _by_fold(self) -> FoldScores:
        assert self.folds is not None
        return FoldScores.of(self.scores, self.weights, self.folds, int(self.folds.max()) + 1)
