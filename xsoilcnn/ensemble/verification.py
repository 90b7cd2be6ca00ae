"""Checking intervals and smeared means on rows that did not calibrate them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_float, require_known
from xsoilcnn._core.display import Summarised, Summary, axes_or_new, escape_mathtext
from xsoilcnn._core.groups import deal_groups
from xsoilcnn.ensemble import calibration
from xsoilcnn.ensemble.calibration import IntervalKind, rows_of
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.evaluation.metrics import bias_pct, mae, rmse
from xsoilcnn.uncertainty.coverage import coverage, fifths
from xsoilcnn.uncertainty.smearing import SmearingMethod

if TYPE_CHECKING:
    from matplotlib.axes import Axes

KEYS = ["target", "level", "method", "width", "weighting", "source"]
MAX_PARTS = 10
RELIABILITY_LEVELS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True, eq=False, repr=False)
class IntervalCheck(Summarised):
    """Every interval's coverage, width and score on the test rows, or else on each fold from the other folds.

    Attributes
    ----------
    table
        A line per interval and stratum. `by` is "all", "group" (worst first), "aoa" or "fifth" of the prediction.
    notes
        Why an interval could not be checked.
    """

    ensemble: FittedModel
    table: pd.DataFrame
    notes: tuple[str, ...]

    @property
    def summary(self) -> pd.DataFrame:
        """A line per interval, with its worst fifth and its mean coverage over groups."""
        by = {name: rows.groupby(KEYS, sort=False).coverage for name, rows in self.table.groupby("by")}
        overall = self.table[self.table.by == "all"].set_index(KEYS).drop(columns=["by", "stratum", "median_width"])
        return overall.assign(worst_fifth=by["fifth"].min(), mean_over_groups=by["group"].mean()) if by else overall

    def plot(self, ax: "Axes | None" = None, *, target: str | None = None) -> "Axes":
        """The reliability of the default interval: measured against promised coverage, overall and by fifth."""
        ax, target = axes_or_new(ax, (5.4, 5)), target or self.ensemble.recipe.targets[0]
        require_known([target], self.ensemble.recipe.targets, "target")
        table = check_intervals(self.ensemble, RELIABILITY_LEVELS, [calibration.default_kind(self.ensemble)]).table
        table = table[table.target == target]
        ax.plot([0.4, 1], [0.4, 1], color="0.6", linewidth=0.8)
        for fifth, rows in table[table.by == "fifth"].groupby("stratum"):
            label = f"fifth {fifth} of the prediction"
            ax.plot(rows.level, rows.coverage, ".-", linewidth=0.8, color=f"C{fifth}", alpha=0.7, label=label)
        overall = table[table.by == "all"]
        ax.plot(overall.level, overall.coverage, "o-", color="black", linewidth=2, label="all rows")
        ax.set(xlabel="Promised coverage", ylabel="Measured coverage")
        ax.set_title(escape_mathtext(f"{target}, on {checked_on(self.ensemble).partition(',')[0]}"))
        ax.legend(frameon=False, fontsize="small")
        return ax

    def _summary(self) -> Summary:
        facts = {"Checked on": checked_on(self.ensemble)} | {f"Note {i}": n for i, n in enumerate(self.notes, 1)}
        return Summary("xsoilcnn.IntervalCheck", facts, self.summary)


def checked_on(ensemble: FittedModel) -> str:
    return "the test rows" if _has_test_rows(ensemble) else "held-out rows, each part calibrated on the rest"


def check_intervals(ensemble: FittedModel, levels: Sequence[float], kinds: Sequence[IntervalKind]) -> IntervalCheck:
    parts, notes = [], []
    for target in ensemble.recipe.targets:
        for level in np.ravel(levels).tolist():
            as_float("level", level, below=1, zero=False)
            for kind in kinds:
                try:
                    rows = _with_bounds(ensemble, kind, Fraction(str(level)), target)
                except ValueError as error:
                    notes.append(f"{kind.method}, {kind.width}: {error}")
                    continue
                inside = np.where(rows.aoa, "inside", "outside")
                strata = {"all": None, "group": rows.group, "aoa": inside, "fifth": fifths(rows.predicted)}
                for by, groups in strata.items():
                    part = coverage(rows.observed, rows.lower, rows.upper, level, groups=groups)
                    part = (part.sort_index() if by == "fifth" else part).reset_index()
                    parts.append(part.assign(target=target, level=level, by=by, **asdict(kind)))
    columns = [*KEYS, "by", "stratum", "n", "coverage", "mean_width", "median_width", "interval_score"]
    table = pd.concat(parts, ignore_index=True)[columns] if parts else pd.DataFrame(columns=columns)
    return IntervalCheck(ensemble, table, tuple(dict.fromkeys(notes)))


def check_smearing(ensemble: FittedModel, source: str | None) -> pd.DataFrame:
    lines, targets = {}, ensemble.recipe.targets
    # Without any log scale, the first target's refusal says why.
    for target in [name for name in targets if ensemble.transform[name].name in {"log", "log1p"}] or targets:
        known, tested = calibration.smearing_rows(ensemble, source, target), rows_of(ensemble.reserved, target, "test")
        calibration.smearing(ensemble, "global", known, target)
        pairs = [(known, tested)] if len(tested) else list(_fold_by_fold(known))
        rows = pd.concat([held for _, held in pairs])
        surfaces = {"median": rows.predicted.to_numpy()}
        for method in get_args(SmearingMethod):
            try:
                means = [
                    calibration.smearing(ensemble, method, own, target).mean(held.predicted) for own, held in pairs
                ]
            except ValueError:
                means = [np.full(len(rows), np.nan)]  # too few residuals for this method
            surfaces[method] = np.concatenate(means)
        observed, fifth = rows.observed.to_numpy(), fifths(rows.predicted)
        for name, values in surfaces.items():
            overall = {metric.__name__: metric(observed, values) for metric in (bias_pct, mae, rmse)}
            by_fifth = {f"bias_pct_{i}": bias_pct(observed[fifth == i], values[fifth == i]) for i in range(1, 6)}
            lines[target, name] = {"n": len(rows)} | overall | by_fifth
    return pd.DataFrame.from_dict(lines, orient="index").rename_axis(["target", "surface"])


def _has_test_rows(ensemble: FittedModel) -> bool:
    return bool((ensemble.reserved.role == "test").any())


def _with_bounds(ensemble: FittedModel, kind: IntervalKind, level: Fraction, target: str) -> pd.DataFrame:
    source, reserved = ensemble.sources[kind.source], ensemble.reserved
    is_tested = ((reserved.role == "test") & (reserved.target == target)).to_numpy()
    if is_tested.any():
        rows, by_fold = reserved[is_tested], source.reserved_by_fold[:, is_tested] if kind.method == "cv_plus" else None
        lower, upper = calibration.calibrated(ensemble, kind, level, target).bounds(rows.predicted, rows.di, by_fold)
        return rows.assign(lower=lower, upper=upper)
    if kind.method == "cv_plus":
        raise ValueError("It can be checked only on a test set, since other folds' models trained on a fold's rows.")
    known, shaping, parts = rows_of(source.rows, target, "cv"), None, []
    if kind.method == "split":
        known, shaping = rows_of(reserved, target, "calibration"), calibration.fitted(ensemble, kind, known)
    for others, held in _fold_by_fold(known):
        interval = calibration.fitted(ensemble, kind, others, shaping).calibrate(level)
        lower, upper = interval.bounds(held.predicted, held.di)
        parts.append(held.assign(lower=lower, upper=upper))
    return pd.concat(parts)


def _fold_by_fold(rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """(others, held) by fold. Where there is one fold, or one per site, whole groups are dealt instead."""
    if 2 <= rows.fold.nunique() <= MAX_PARTS:
        parts = rows.fold.to_numpy()
    else:
        parts = deal_groups(rows.group.to_numpy(), MAX_PARTS // 2, np.random.default_rng(0))
    return ((rows[parts != part], rows[parts == part]) for part in np.unique(parts))
