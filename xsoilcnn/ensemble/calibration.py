"""Which held-out rows calibrate which interval and which smeared mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import product
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_choice, require_known
from xsoilcnn.ensemble.fitted_model import CVResult, FittedModel
from xsoilcnn.targets.transforms import MIN_ROWS
from xsoilcnn.uncertainty.conformal import MIN_ROWS_FOR_WIDTHS, Conformal, Interval, Weighting, Width
from xsoilcnn.uncertainty.smearing import MIN_RESIDUALS, PartSmearing, Smearing, SmearingMethod

Method = Literal["cv", "split", "cv_plus"]

MIN_ROWS_FOR_DEFAULT_SPLIT = 19  # enough for a 95% interval


@dataclass(frozen=True)
class IntervalKind:
    """A way to build an interval. "split" takes only its widths from `source`."""

    method: Method
    width: Width
    weighting: Weighting
    source: str

    @property
    def residuals(self) -> str:
        return "calibration-set" if self.method == "split" else "out-of-fold"


@dataclass(frozen=True)
class Mean:
    """`function` gives a target's mean from the medians of the targets that it `needs`. `numbers` calibrated it."""

    needs: list[int]
    function: Callable[..., np.ndarray]
    numbers: dict[str, Any]


def default_kind(ensemble: FittedModel, weighting: Weighting = "point", source: str | None = None) -> IntervalKind:
    """The calibration set's residuals if it has enough, with widths by level and DI unless rows are too few."""
    fewest = min(len(rows_of(ensemble.reserved, target, "calibration")) for target in ensemble.recipe.targets)
    method: Method = "split" if source is None and fewest >= MIN_ROWS_FOR_DEFAULT_SPLIT else "cv"
    enough = source_named(ensemble, source).rows.target.value_counts().min() >= MIN_ROWS_FOR_WIDTHS
    return IntervalKind(method, "level_di" if enough else "constant", weighting, source or next(iter(ensemble.sources)))


def every_kind(ensemble: FittedModel) -> list[IntervalKind]:
    """Those that the model has the means for."""
    options = product(get_args(Method), get_args(Width), get_args(Weighting), ensemble.sources)
    kinds = [IntervalKind(*chosen) for chosen in options]
    own = next(iter(ensemble.sources))
    return [kind for kind in kinds if not _lack(ensemble, kind) and (kind.method != "split" or kind.source == own)]


def source_named(ensemble: FittedModel, name: str | None) -> CVResult:
    require_known([] if name is None else [name], ensemble.sources, "calibration source")
    return ensemble.primary_cv if name is None else ensemble.sources[name]


def rows_of(table: pd.DataFrame, target: str, role: str) -> pd.DataFrame:
    return table[(table.target == target) & (table.role == role)]


def calibrated(ensemble: FittedModel, kind: IntervalKind, level: Fraction, target: str) -> Interval:
    """The interval of `kind` from all its rows."""
    if (key := (kind, level, target)) not in ensemble.memo:
        if lack := _lack(ensemble, kind):
            raise ValueError(lack)
        conformal = fitted(ensemble, kind, rows_of(ensemble.sources[kind.source].rows, target, "cv"))
        if kind.method == "split":
            conformal = fitted(ensemble, kind, rows_of(ensemble.reserved, target, "calibration"), conformal)
        ensemble.memo[key] = conformal.calibrate(level)
    return ensemble.memo[key]


def fitted(
    ensemble: FittedModel, kind: IntervalKind, rows: pd.DataFrame, widths_from: Conformal | None = None
) -> Conformal:
    t = ensemble.recipe.targets.index(rows.target.iloc[0]) if len(rows) else 0
    conformal = Conformal(
        kind.width, kind.weighting, transform=ensemble.recipe.scales[t], clamp=ensemble.final.clamps[t]
    )
    return conformal.fit(
        rows.observed, rows.predicted, di=rows.di, groups=rows.group, folds=rows.fold, widths_from=widths_from
    )


def require_finite(interval: Interval, kind: IntervalKind, band: str) -> None:
    if math.isinf(interval.quantile):
        voters = "groups of residuals" if kind.weighting == "group" else "residuals"
        raise ValueError(
            f"{band} needs {math.ceil(interval.level / (1 - interval.level))} {kind.residuals} {voters}, and this "
            f"model has {interval.weights.sum():.0f}. Ask for a lower level, or train with more."
        )


def smearing(ensemble: FittedModel, method: SmearingMethod, rows: pd.DataFrame, target: str) -> Smearing:
    scale, clamp = ensemble.transform[target].name, ensemble.final.clamps[ensemble.recipe.targets.index(target)]
    return Smearing(method, transform=scale, clamp=clamp).fit(rows.observed, rows.predicted, fewest=_fewest(ensemble))


def mean_of(ensemble: FittedModel, method: SmearingMethod, source: str | None, target: int) -> Mean:
    """Smearing for a target on a log scale or in a composition. On its native scale, a target needs none."""
    require_choice("method", method, get_args(SmearingMethod))
    needs, names = ensemble.transform.parts_with(target), ensemble.recipe.targets
    rows = [smearing_rows(ensemble, source, names[t]) for t in needs]
    if not ensemble.transform[target].name:
        return Mean(needs, np.asarray, {})
    try:
        if len(needs) == 1:
            fitted = smearing(ensemble, method, rows[0], names[target])
            return Mean(needs, fitted.mean, fitted.numbers)
        observed, predicted = (np.column_stack([own[name] for own in rows]) for name in ("observed", "predicted"))
        parts = PartSmearing.fit(observed, predicted, fewest=_fewest(ensemble))
        return Mean(needs, partial(parts.mean, needs.index(target)), {})
    except ValueError as error:
        raise ValueError(f"{error} That is for {names[target]!r}.") from None


def smearing_rows(ensemble: FittedModel, source: str | None, target: str) -> pd.DataFrame:
    """A source's out-of-fold rows or, for "split", the calibration set."""
    if source == "split":
        if not (ensemble.reserved.role == "calibration").any():
            raise ValueError("A split factor needs a calibration set. Give the design a calibration_frac.")
        return rows_of(ensemble.reserved, target, "calibration")
    return rows_of(source_named(ensemble, source).rows, target, "cv")


def _fewest(ensemble: FittedModel) -> int:
    """A band has all targets or none, so a thin layer that could be trained must not cost the others their mean."""
    return MIN_ROWS if len(ensemble.recipe.targets) > 1 else MIN_RESIDUALS


def _lack(ensemble: FittedModel, kind: IntervalKind) -> str | None:
    if kind.method == "split" and not (ensemble.reserved.role == "calibration").any():
        return "A split interval needs a calibration set. Give the design a calibration_frac."
    if kind.method == "cv_plus" and not source_named(ensemble, kind.source).fold_models:
        return "CV+ needs the models of 2 to 20 folds. Use such a design, and finalize without cv_plus=False."
    return None
