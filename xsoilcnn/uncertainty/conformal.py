"""Conformal prediction intervals (Lei et al. 2018), scored on the modelled scale."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._core.checks import as_float, require_choice
from xsoilcnn._core.groups import deal_groups
from xsoilcnn._core.workers import Caching
from xsoilcnn.targets.transforms import ScaleName, Transform
from xsoilcnn.uncertainty.cv_plus import FoldScores

ROWS_PER_KNOT, MAX_KNOTS = 250, 7
# The pull towards a straight trend, in rows' worth, on each knot and on the DI's slope. Tails are thin on data.
KNOT_PRIOR, SLOPE_PRIOR = 40, 300
# The error density at a tail quantile, times that quantile, which turns rows' worth into a penalty.
TAIL_DENSITY = 0.17
NARROWEST = 0.1


@dataclass(frozen=True, eq=False)
class Widths:
    """Quantile regressions of the errors below and above: piecewise linear in the prediction, rising with DI.

    Beyond the predictions that they were fitted on, they may widen but never narrow.

    Attributes
    ----------
    at_knots, slopes
        (below, above): the reach at each knot where DI is 0, and its rise per unit of DI.
    """

    knots: np.ndarray
    at_knots: np.ndarray
    slopes: np.ndarray
    floor: float

    @classmethod
    def constant(cls) -> "Widths":
        return cls(np.zeros(1), np.ones((2, 1)), np.zeros(2), 1.0)

    @classmethod
    def fit(cls, predicted: np.ndarray, di: np.ndarray, errors: np.ndarray, level: float) -> "Widths":
        count = min(MAX_KNOTS, 2 + len(errors) // ROWS_PER_KNOT)
        knots = np.unique(np.quantile(predicted, np.linspace(0.02, 0.98, count)))
        hats = np.column_stack([np.interp(predicted, knots, peak) for peak in np.eye(len(knots))])
        centre, spread = di.mean(), di.std() or 1.0
        design = np.column_stack([hats, (di - centre) / spread])
        unit = float(np.quantile(np.abs(errors), level)) or float(np.abs(errors).max()) or 1.0
        prior = trend(predicted, np.abs(errors) / unit, knots, level)
        sides = unit * np.array([_tail(design, sign * errors / unit, (1 + level) / 2, prior) for sign in (-1, 1)])
        slopes, at_knots = sides[:, -1] / spread, sides[:, :-1] - (sides[:, -1] / spread)[:, None] * centre
        # Two outer knots, a whole range away, carry the trend on where it widens.
        rise, span = unit * (prior[-1] - prior[0]), np.ptp(knots) or 1.0
        outer = np.column_stack([at_knots[:, 0] + max(-rise, 0), at_knots, at_knots[:, -1] + max(rise, 0)])
        return cls(np.r_[knots[0] - span, knots, knots[-1] + span], outer, slopes, NARROWEST * unit)

    def __call__(self, predicted: np.ndarray, di: np.ndarray) -> np.ndarray:
        """(below, above) for each row."""
        by_level = np.array([np.interp(predicted, self.knots, side) for side in self.at_knots])
        return np.maximum(by_level + self.slopes[:, None] * di, self.floor)


def trend(predicted: np.ndarray, sizes: np.ndarray, knots: np.ndarray, level: float) -> np.ndarray:
    """The reach at `knots` if errors grow in a straight line. All rows tell that, where few tell of a tail."""
    if len(knots) < 2 or not sizes.any():
        return np.ones(len(knots))
    along = predicted.clip(knots[0], knots[-1]) - predicted.mean()
    slope = np.cov(along, sizes)[0, 1] / along.var(ddof=1)
    # Shrunk by its own uncertainty, so that chance alone tilts nothing.
    slope *= max(0, 1 - 2 * sizes.var() / (along.var() * len(sizes) * slope**2 or np.inf))
    at_rows, at_knots = (
        np.maximum(sizes.mean() + slope * where, sizes.mean() / 3) for where in (along, knots - predicted.mean())
    )
    return at_knots * (np.quantile(sizes / at_rows, level) or 1 / sizes.mean())


def _tail(design: np.ndarray, errors: np.ndarray, quantile: float, at_knots: np.ndarray) -> np.ndarray:
    """Quantile regression by reweighted least squares, pulled towards the reaches `at_knots`."""
    prior, penalty = np.r_[at_knots, 0], TAIL_DENSITY * np.r_[KNOT_PRIOR / at_knots, SLOPE_PRIOR]
    coefficients = prior
    for _ in range(40):
        residuals = errors - design @ coefficients
        weighted = design.T * (np.where(residuals > 0, quantile, 1 - quantile) / np.maximum(np.abs(residuals), 0.01))
        normal, right = weighted @ design + np.diag(penalty), weighted @ errors + penalty * prior
        coefficients = np.linalg.solve(normal, right)
        if coefficients[-1] < 0:
            # An unfamiliar place must never get the narrower interval.
            coefficients = np.r_[np.linalg.solve(normal[:-1, :-1], right[:-1]), 0]
    return coefficients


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
        as_float("level", exact, below=1, zero=False)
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
