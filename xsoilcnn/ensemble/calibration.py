"""Calibrating a fitted model's intervals and smeared means, each on the right held-out rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import product
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_choice, require_known
from xsoilcnn.ensemble.fitted_model import CVResult, FittedModel
from xsoilcnn.targets.kinds import MIN_ROWS, Composition, Continuous, TargetKind
from xsoilcnn.uncertainty.conformal import MIN_ROWS_FOR_WIDTHS, Conformal, Interval, Weighting, Width
from xsoilcnn.uncertainty.smearing import MIN_RESIDUALS, PartSmearing, Smearing, SmearingMethod

IntervalMethod = Literal["cv", "split", "cv_plus"]

# The fewest calibration rows that give a finite 95% interval.
MIN_ROWS_FOR_DEFAULT_SPLIT = 19


def cv_named(fitted: FittedModel, source: str | None) -> CVResult:
    """Return the cross-validation that is named `source`, or the primary one for None."""
    if source is None:
        return fitted.primary_cv
    require_known([source], fitted.sources, "calibration source")
    return fitted.sources[source]


def select_rows(predictions: pd.DataFrame, target: str, role: str) -> pd.DataFrame:
    """Return the rows of `predictions` that have this target and this role."""
    return predictions[(predictions.target == target) & (predictions.role == role)]


@dataclass(frozen=True)
class IntervalKind:
    """A way to build an interval. `source` names a cross-validation, from which "split" takes only its widths."""

    method: IntervalMethod
    width: Width
    weighting: Weighting
    source: str

    @property
    def residuals(self) -> str:
        """The words for the residuals that calibrate it."""
        return "calibration-set" if self.method == "split" else "out-of-fold"


def default_interval_kind(
    fitted: FittedModel, weighting: Weighting = "point", source: str | None = None
) -> IntervalKind:
    """Choose the calibration set if it has enough rows, and widths by level and DI unless rows are too few."""
    n_reserved = min(len(select_rows(fitted.reserved, target, "calibration")) for target in fitted.recipe.targets)
    n_out_of_fold = cv_named(fitted, source).rows.target.value_counts().min()
    method: IntervalMethod = "split" if source is None and n_reserved >= MIN_ROWS_FOR_DEFAULT_SPLIT else "cv"
    width: Width = "level_di" if n_out_of_fold >= MIN_ROWS_FOR_WIDTHS else "constant"
    return IntervalKind(method, width, weighting, source or fitted.primary_source)


def available_interval_kinds(fitted: FittedModel) -> list[IntervalKind]:
    """Return every kind of interval that the model has the rows and the fold models for."""
    kinds = []
    for choices in product(get_args(IntervalMethod), get_args(Width), get_args(Weighting), fitted.sources):
        kind = IntervalKind(*choices)
        # There is one calibration set, however many cross-validations there are.
        repeats_split = kind.method == "split" and kind.source != fitted.primary_source
        if not repeats_split and _why_unavailable(fitted, kind) is None:
            kinds.append(kind)
    return kinds


def calibrate_interval(fitted: FittedModel, kind: IntervalKind, level: Fraction, target: str) -> Interval:
    """Return the interval of one target, calibrated on all the rows that its `kind` uses. The model caches it."""
    key = (kind, level, target)
    if key in fitted.memo:
        return fitted.memo[key]
    reason = _why_unavailable(fitted, kind)
    if reason is not None:
        raise ValueError(reason)
    conformal = fit_conformal(fitted, kind, select_rows(fitted.sources[kind.source].rows, target, "cv"))
    if kind.method == "split":
        calibration_rows = select_rows(fitted.reserved, target, "calibration")
        conformal = fit_conformal(fitted, kind, calibration_rows, widths_from=conformal)
    fitted.memo[key] = conformal.calibrate(level)
    return fitted.memo[key]


def fit_conformal(
    fitted: FittedModel, kind: IntervalKind, rows: pd.DataFrame, widths_from: Conformal | None = None
) -> Conformal:
    """Fit a `Conformal` to held-out `rows` of one target, with that target's scale and clamp."""
    # Without any rows the target does not matter, since `Conformal.fit` refuses them.
    target = fitted.recipe.targets.index(rows.target.iloc[0]) if len(rows) else 0
    conformal = Conformal(
        kind.width, kind.weighting, transform=fitted.recipe.scales[target], clamp=fitted.final.clamps[target]
    )
    return conformal.fit(
        rows.observed, rows.predicted, di=rows.di, groups=rows.group, folds=rows.fold, widths_from=widths_from
    )


def require_votes(n_votes: int, level: Fraction, kind: IntervalKind, band: str) -> None:
    """Refuse a `band` whose interval has too few residuals, or groups of them, for its level."""
    n_needed = math.ceil(level / (1 - level))
    if n_votes >= n_needed:
        return
    counted = "groups of residuals" if kind.weighting == "group" else "residuals"
    raise ValueError(
        f"{band} needs {n_needed} {kind.residuals} {counted}, and this "
        f"model has {n_votes}. Ask for a lower level, or train with more."
    )


def _why_unavailable(fitted: FittedModel, kind: IntervalKind) -> str | None:
    if kind.method == "split" and not fitted.has_role("calibration"):
        return "A split interval needs a calibration set. Give the design a calibration_frac."
    if kind.method == "cv_plus" and not cv_named(fitted, kind.source).fold_models:
        return "CV+ needs the models of 2 to 20 folds. Use such a design, and finalize without cv_plus=False."
    return None


@dataclass(frozen=True)
class MeanEstimator:
    """The way from predicted medians to one target's mean.

    Attributes
    ----------
    inputs
        The positions of the targets whose medians it takes.
    from_medians
        The function that takes an array of medians for each of `inputs`, and returns the means.
    numbers
        What calibrated it, for a band's attributes.
    """

    inputs: tuple[int, ...]
    from_medians: Callable[..., np.ndarray]
    numbers: dict[str, Any]


def fit_mean(fitted: FittedModel, method: SmearingMethod, source: str | None, target: int) -> MeanEstimator:
    """Calibrate the mean of the target at this position, in the way that its kind requires."""
    require_choice("method", method, get_args(SmearingMethod))
    names = fitted.recipe.targets
    kind = fitted.target_set.kind_of(target)
    rows_by_target = [smearing_rows(fitted, source, names[position]) for position in kind.targets]
    try:
        return MEAN_FITTERS[type(kind)](fitted, method, target, rows_by_target)
    except ValueError as error:
        raise ValueError(f"{error} That is for {names[target]!r}.") from None


def smearing_rows(fitted: FittedModel, source: str | None, target: str) -> pd.DataFrame:
    """Return the out-of-fold rows of a cross-validation or, for the source "split", the calibration set."""
    if source != "split":
        return select_rows(cv_named(fitted, source).rows, target, "cv")
    if not fitted.has_role("calibration"):
        raise ValueError("A split factor needs a calibration set. Give the design a calibration_frac.")
    return select_rows(fitted.reserved, target, "calibration")


def fit_smearing(fitted: FittedModel, method: SmearingMethod, rows: pd.DataFrame, target: str) -> Smearing:
    """Fit a `Smearing` to held-out `rows` of one target, with that target's scale and clamp."""
    position = fitted.recipe.targets.index(target)
    smearing = Smearing(method, transform=fitted.recipe.scales[position], clamp=fitted.final.clamps[position])
    return smearing.fit(rows.observed, rows.predicted, fewest=_min_residuals(fitted))


def _fit_continuous_mean(
    fitted: FittedModel, method: SmearingMethod, target: int, rows_by_target: Sequence[pd.DataFrame]
) -> MeanEstimator:
    """Smear a target that is on a log scale. In native units, its prediction is a mean already."""
    if not fitted.target_set[target].is_logarithmic:
        return MeanEstimator((target,), np.asarray, {})
    smearing = fit_smearing(fitted, method, rows_by_target[0], fitted.recipe.targets[target])
    return MeanEstimator((target,), smearing.mean, smearing.numbers)


def _fit_composition_mean(
    fitted: FittedModel, method: SmearingMethod, target: int, rows_by_target: Sequence[pd.DataFrame]
) -> MeanEstimator:
    """Smear all parts together, which has only one method."""
    parts = fitted.target_set.kind_of(target).targets
    observed = np.column_stack([rows.observed for rows in rows_by_target])
    predicted = np.column_stack([rows.predicted for rows in rows_by_target])
    smearing = PartSmearing.fit(observed, predicted, fewest=_min_residuals(fitted))
    return MeanEstimator(parts, partial(smearing.mean, parts.index(target)), {})


MEAN_FITTERS: dict[type[TargetKind], Callable[..., MeanEstimator]] = {
    Continuous: _fit_continuous_mean,
    Composition: _fit_composition_mean,
}


def _min_residuals(fitted: FittedModel) -> int:
    # A band has all targets or none, so a thin layer that could be trained must not cost the others their mean.
    return MIN_ROWS if len(fitted.recipe.targets) > 1 else MIN_RESIDUALS
