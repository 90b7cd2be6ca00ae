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
from xsoilcnn._core.groups import split_groups_evenly
from xsoilcnn._core.workers import Caching
from xsoilcnn.targets.scales import ScaleName, Transform
from xsoilcnn.uncertainty.cv_plus import FoldScores
from xsoilcnn.uncertainty.widths import Widths

Width = Literal["constant", "level_di"]
Weighting = Literal["point", "group"]

MIN_ROWS_FOR_WIDTHS = 20
# The rows are split into so many parts, each scored by widths that were fitted on the others.
N_CROSS_FITS = 5


class Conformal:
    """Calibrate prediction intervals on the held-out predictions of any model.

    Parameters
    ----------
    width : {"constant", "level_di"}, default "constant"
        With "constant", the interval has one reach on the modelled scale. With "level_di", it reaches further below
        or above according to the prediction and its dissimilarity index (DI). Each residual is then scored by widths
        that were fitted without its group.
    weighting : {"point", "group"}, default "point"
        "point" promises coverage for a new profile like these. "group" gives each group one vote, and so speaks for a
        new place (Dunn, Wasserman and Ramdas 2023).
    transform : {None, "log", "log1p", "logit"}, default None
        The scale on which errors are measured; "logit" is for percentages. Inputs and bounds are in native units.
    clamp : tuple of float, default (-inf, inf)
        The range that bounds are kept in.

    Examples
    --------
    With nine residuals, a 90% interval reaches as far as the largest.

    >>> import numpy as np
    >>> import xsoilcnn as xs
    >>> interval = xs.Conformal().fit(observed=np.arange(1, 10), predicted=np.zeros(9)).calibrate(0.9)
    >>> interval.bounds([100])
    (array([91.]), array([109.]))

    On a log scale, errors are factors. These predictions are all off by a factor of two.

    >>> interval = xs.Conformal(transform="log").fit(observed=[5, 20] * 10, predicted=[10] * 20).calibrate(0.9)
    >>> np.round(interval.bounds([10, 100]))
    array([[  5.,  50.],
           [ 20., 200.]])

    Where errors grow with the DI, "level_di" gives an unfamiliar place the wider interval.

    >>> rng = np.random.default_rng(0)
    >>> predicted, di = rng.random((2, 1000))
    >>> observed = predicted + rng.normal(scale=0.1 + di)
    >>> interval = xs.Conformal("level_di").fit(observed, predicted, di=di).calibrate(0.9)
    >>> lower, upper = interval.bounds([0.5, 0.5], di=[0.1, 0.9])
    >>> familiar, unfamiliar = upper - lower
    >>> bool(unfamiliar > 2 * familiar)
    True
    """

    def __init__(
        self,
        width: Width = "constant",
        weighting: Weighting = "point",
        *,
        transform: ScaleName = None,
        clamp: tuple[float, float] = (-math.inf, math.inf),
    ) -> None:
        self.width = width
        self.weighting = weighting
        self.transform = transform
        self.clamp = clamp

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
        """Take the residuals of rows that the predicting model did not train on.

        Rows with a missing or infinite value are left out.

        Parameters
        ----------
        observed, predicted : array-like of shape (n_samples,)
            The measured and the predicted values, in native units.
        di : array-like of shape (n_samples,), optional
            Each row's dissimilarity index. The width "level_di" needs it.
        groups : array-like of shape (n_samples,), optional
            Each row's block or region. The weighting "group" needs it.
        folds : array-like of shape (n_samples,), optional
            Each row's fold, counted from 0. CV+ needs it.
        widths_from : Conformal, optional
            Another fitted calibrator whose rows shape the widths, so that these rows only calibrate them.

        Returns
        -------
        Conformal
            This calibrator, fitted.
        """
        require_choice("width", self.width, get_args(Width))
        require_choice("weighting", self.weighting, get_args(Weighting))
        if self.width == "level_di" and di is None:
            raise ValueError("width='level_di' needs each row's di. Pass zeros to go by the level alone.")
        if self.weighting == "group" and groups is None:
            raise ValueError("weighting='group' needs each row's group.")
        rows = _complete_rows(observed=observed, predicted=predicted, di=di, group=groups, fold=folds)
        transform = Transform(self.transform)
        transform.require_domain("observed or predicted", rows[["observed", "predicted"]].to_numpy().ravel())
        self._predicted = transform.forward(rows.predicted.to_numpy())
        self._errors = transform.forward(rows.observed.to_numpy()) - self._predicted
        self._di = np.zeros(len(rows)) if di is None else rows.di.to_numpy(np.float64)
        self._groups = np.arange(len(rows)) if groups is None else pd.factorize(rows.group)[0]
        self._folds = None if folds is None else rows.fold.to_numpy(np.int64)
        self._widths_from = widths_from
        return self

    def calibrate(self, level: float | Fraction = 0.9) -> "Interval":
        """Return the interval that covers a share of new rows.

        Parameters
        ----------
        level : float or fractions.Fraction, default 0.9
            The share to cover, between 0 and 1.

        Returns
        -------
        Interval
            The calibrated interval. It is infinite if there are too few rows, or groups, for this level.
        """
        # Ranks are found in exact arithmetic, since in floating point 100 * 0.55 is above 55.
        exact_level = Fraction(str(level))
        as_float("level", exact_level, below=1, allow_zero=False)
        widths, (below, above) = self._fit_widths(float(exact_level))
        scores = np.maximum(-self._errors / below, self._errors / above)
        # Each row or group has one vote, and so has the new row.
        if self.weighting == "group":
            weights = 1 / np.bincount(self._groups)[self._groups]
            n_votes = round(weights.sum()) + 1
            # The tolerance absorbs rounding in sums of 1 / size.
            needed = float(exact_level * n_votes) - 1e-9 * n_votes
        else:
            weights = np.ones(len(scores))
            needed = float(math.ceil(exact_level * (len(scores) + 1)))
        return Interval(self, exact_level, widths, np.abs(scores), weights, self._folds, needed)

    def _fit_widths(self, level: float) -> tuple[Widths, np.ndarray]:
        """Return the widths for new rows, and the fitted rows' reaches, (2, n_rows), by widths that never saw them."""
        if self.width == "constant":
            return Widths.constant(), np.ones((2, len(self._errors)))
        source = self._widths_from or self
        if len(source._errors) < MIN_ROWS_FOR_WIDTHS:
            raise ValueError(
                f"A level_di width needs {MIN_ROWS_FOR_WIDTHS} rows, and there are {len(source._errors)}. "
                "Use a constant width."
            )
        widths = Widths.fit(source._predicted, source._di, source._errors, level)
        if source is self:
            return widths, self._cross_fitted_reaches(level)
        return widths, widths(self._predicted, self._di)

    def _cross_fitted_reaches(self, level: float) -> np.ndarray:
        # A single group cannot be split, so its rows are.
        groups = self._groups if self._groups.any() else np.arange(len(self._groups))
        parts = split_groups_evenly(groups, N_CROSS_FITS, np.random.default_rng(0))
        reaches = np.empty((2, len(parts)))
        for part in np.unique(parts):
            held_out = parts == part
            widths = Widths.fit(self._predicted[~held_out], self._di[~held_out], self._errors[~held_out], level)
            reaches[:, held_out] = widths(self._predicted[held_out], self._di[held_out])
        return reaches


def _complete_rows(**series: ArrayLike | None) -> pd.DataFrame:
    """Return the series that are not None as a table, without the rows that hold a missing or infinite value."""
    columns = {name: np.asarray(values) for name, values in series.items() if values is not None}
    if len({values.shape for values in columns.values()}) > 1:
        raise ValueError(f"{', '.join(columns)} must be series of one length.")
    rows = pd.DataFrame(columns).replace([np.inf, -np.inf], np.nan).dropna()
    if len(rows) < 2:
        raise ValueError(f"Calibration needs at least 2 complete rows, not {len(rows)}.")
    return rows


@dataclass(frozen=True, eq=False)
class Interval(Caching):
    """A prediction interval at one level, from `Conformal.calibrate`.

    Attributes
    ----------
    settings : Conformal
        The calibrator that made it.
    level : fractions.Fraction
        The share of new rows that it should cover.
    widths : callable
        Its shape. From predictions on the modelled scale and their DI, it gives the reaches below and above.
    scores : ndarray of shape (n_samples,)
        Each calibration row's error, over its reach on that side.
    weights : ndarray of shape (n_samples,)
        Each calibration row's vote.
    folds : ndarray of shape (n_samples,) or None
        Each calibration row's fold.
    needed : float
        The weight of `scores` that the interval must cover.
    """

    settings: Conformal
    level: Fraction
    widths: Widths
    scores: np.ndarray
    weights: np.ndarray
    folds: np.ndarray | None
    needed: float

    @cached_property
    def quantile(self) -> float:
        """The score that the reaches are multiplied by. For a constant width, it is half the interval's width."""
        order = np.argsort(self.scores)
        rank = np.searchsorted(np.cumsum(self.weights[order]), self.needed)
        return float(self.scores[order[rank]]) if rank < len(order) else math.inf

    @property
    def numbers(self) -> dict[str, Any]:
        """The numbers that calibrate it, by the names that they have in a band's attributes."""
        numbers = {"calibration_rows": len(self.scores), "score_quantile": self.quantile}
        if self.settings.width == "constant":
            return numbers
        below, above = self.widths.at_knots.tolist()
        return numbers | {
            "knots": self.widths.knots.tolist(),
            "reach_below": below,
            "reach_above": above,
            "reach_per_di": self.widths.slopes.tolist(),
            "least_reach": self.widths.floor,
        }

    def bounds(
        self, predicted: ArrayLike, di: ArrayLike | None = None, fold_predictions: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bound for new predictions.

        Parameters
        ----------
        predicted : array-like
            Predictions of any shape, in native units.
        di : array-like, optional
            Their dissimilarity index, in the same shape. The width "level_di" needs it.
        fold_predictions : array-like of shape (n_folds, ...), optional
            What each fold's model predicts for the same rows. With these, the bounds are those of CV+.

        Returns
        -------
        lower, upper : ndarray
            The bounds in native units, in the shape of `predicted`.
        """
        return self.bound(-1, predicted, di, fold_predictions), self.bound(1, predicted, di, fold_predictions)

    def bound(
        self, side: int, predicted: ArrayLike, di: ArrayLike | None = None, fold_predictions: ArrayLike | None = None
    ) -> np.ndarray:
        """Return one of the two `bounds`.

        Parameters
        ----------
        side : {-1, 1}
            −1 for the lower bound, and 1 for the upper.
        predicted : array-like
            Predictions of any shape, in native units.
        di : array-like, optional
            Their dissimilarity index, in the same shape. The width "level_di" needs it.
        fold_predictions : array-like of shape (n_folds, ...), optional
            What each fold's model predicts for the same rows. With these, the bound is that of CV+.

        Returns
        -------
        ndarray
            The bound in native units, in the shape of `predicted`.
        """
        if di is None and self.settings.width == "level_di":
            raise ValueError("This interval was calibrated with di, so it needs each new row's di.")
        transform = Transform(self.settings.transform)
        centre = transform.forward(np.ravel(predicted))
        below, above = self.widths(centre, np.zeros(len(centre)) if di is None else np.ravel(di))
        reach = above if side > 0 else below
        if fold_predictions is None or math.isinf(self.quantile):
            bound = centre + side * self.quantile * reach
        else:
            bound = self._cv_plus_bound(side, transform.forward(np.asarray(fold_predictions)), reach)
        if transform.name:
            # Bounds are inclusive, and the round trip through a logarithm must not lose an observation on one.
            bound = bound + side * 1e-12
        return transform.inverse(bound, self.settings.clamp).reshape(np.shape(predicted))

    def _cv_plus_bound(self, side: int, by_fold: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """Return CV+'s bound from each fold model's predictions. Both are on the modelled scale."""
        if self.folds is None or not 0 <= self.folds.min() <= self.folds.max() < len(by_fold):
            raise ValueError("CV+ needs folds= when fitting, counted from 0, and then predictions for each fold.")
        n_folds = self.folds.max() + 1
        centres = by_fold.reshape(len(by_fold), len(reach))[:n_folds].T
        # A lower bound is the upper bound of the negated predictions.
        return side * self._fold_scores.quantile(side * centres, reach, self.needed)

    @cached_property
    def _fold_scores(self) -> FoldScores:
        assert self.folds is not None
        return FoldScores.from_scores(self.scores, self.weights, self.folds)
