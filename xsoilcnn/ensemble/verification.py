"""Checking intervals and smeared means on rows that did not calibrate them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_float, require_known
from xsoilcnn._core.display import Summarised, Summary, axes_or_new, escape_mathtext
from xsoilcnn._core.groups import split_groups_evenly
from xsoilcnn.ensemble import calibration
from xsoilcnn.ensemble.calibration import IntervalKind, select_rows
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.evaluation.metrics import bias_pct, mae, rmse
from xsoilcnn.uncertainty.coverage import coverage, fifths
from xsoilcnn.uncertainty.smearing import SmearingMethod

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The rows that calibrate, and the rows that are checked.
Split = tuple[pd.DataFrame, pd.DataFrame]

# The columns that tell one interval from another.
INTERVAL_COLUMNS = ["target", "level", "method", "width", "weighting", "source"]
CHECK_COLUMNS = [*INTERVAL_COLUMNS, "by", "stratum", "n", "coverage", "mean_width", "median_width", "interval_score"]
# Up to this many folds are checked one by one. Otherwise the groups are dealt into `N_DEALT_PARTS`.
MAX_FOLDS = 10
N_DEALT_PARTS = 5
RELIABILITY_LEVELS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True, eq=False, repr=False)
class IntervalCheck(Summarised):
    """The coverage, width and score of every interval, from ``model.check_intervals``.

    Intervals are measured on the test rows. Without any, each fold is measured with a calibration from the others.

    Attributes
    ----------
    table : pandas.DataFrame
        A row for each interval and stratum. The column `by` says what the strata are: "all", "group" (worst first),
        "aoa", or "fifth" of the prediction.
    notes : tuple of str
        The reasons why some intervals could not be checked.
    """

    _fitted: FittedModel
    table: pd.DataFrame
    notes: tuple[str, ...]

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each interval, with the coverage of its worst fifth and its mean coverage over groups."""
        overall = self.table[self.table.by == "all"].set_index(INTERVAL_COLUMNS)
        overall = overall.drop(columns=["by", "stratum", "median_width"])
        if self.table.empty:
            return overall
        by_fifth = self.table[self.table.by == "fifth"].groupby(INTERVAL_COLUMNS, sort=False)
        by_group = self.table[self.table.by == "group"].groupby(INTERVAL_COLUMNS, sort=False)
        return overall.assign(worst_fifth=by_fifth.coverage.min(), mean_over_groups=by_group.coverage.mean())

    def plot(self, ax: "Axes | None" = None, *, target: str | None = None) -> "Axes":
        """Draw the default interval's measured against its promised coverage, overall and by fifth.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is made.
        target : str, optional
            The target to draw. By default the first.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        fitted = self._fitted
        ax = axes_or_new(ax, (5.4, 5))
        target = target or fitted.recipe.targets[0]
        require_known([target], fitted.recipe.targets, "target")
        table = check_intervals(fitted, RELIABILITY_LEVELS, [calibration.default_interval_kind(fitted)]).table
        table = table[table.target == target]

        ax.plot([0.4, 1], [0.4, 1], color="0.6", linewidth=0.8)
        for fifth, rows in table[table.by == "fifth"].groupby("stratum"):
            label = f"fifth {fifth} of the prediction"
            ax.plot(rows.level, rows.coverage, ".-", linewidth=0.8, color=f"C{fifth}", alpha=0.7, label=label)
        overall = table[table.by == "all"]
        ax.plot(overall.level, overall.coverage, "o-", color="black", linewidth=2, label="all rows")
        ax.set(xlabel="Promised coverage", ylabel="Measured coverage")
        checked_rows, _, _ = describe_checked_rows(fitted).partition(",")
        ax.set_title(escape_mathtext(f"{target}, on {checked_rows}"))
        ax.legend(frameon=False, fontsize="small")
        return ax

    def _summary(self) -> Summary:
        facts = {"Checked on": describe_checked_rows(self._fitted)}
        for number, note in enumerate(self.notes, 1):
            facts[f"Note {number}"] = note
        return Summary("xsoilcnn.IntervalCheck", facts, self.summary)


def describe_checked_rows(fitted: FittedModel) -> str:
    """Return the words for the rows that the model's intervals are checked on."""
    return "the test rows" if fitted.has_role("test") else "held-out rows, each part calibrated on the rest"


def check_intervals(fitted: FittedModel, levels: Sequence[float], kinds: Sequence[IntervalKind]) -> IntervalCheck:
    """Measure each kind of interval at each level, for every target."""
    tables = []
    notes = []
    for target in fitted.recipe.targets:
        for level in np.ravel(levels).tolist():
            as_float("level", level, below=1, zero=False)
            for kind in kinds:
                try:
                    rows = _rows_with_bounds(fitted, kind, Fraction(str(level)), target)
                except ValueError as error:
                    notes.append(f"{kind.method}, {kind.width}: {error}")
                    continue
                for table in _coverage_tables(rows, level):
                    tables.append(table.assign(target=target, level=level, **asdict(kind)))
    table = pd.concat(tables, ignore_index=True)[CHECK_COLUMNS] if tables else pd.DataFrame(columns=CHECK_COLUMNS)
    return IntervalCheck(fitted, table, tuple(dict.fromkeys(notes)))


def _coverage_tables(rows: pd.DataFrame, level: float) -> Iterator[pd.DataFrame]:
    """Yield the coverage of `rows` for each way to divide them into strata."""
    strata = {
        "all": None,
        "group": rows.group,
        "aoa": np.where(rows.aoa, "inside", "outside"),
        "fifth": fifths(rows.predicted),
    }
    for by, groups in strata.items():
        table = coverage(rows.observed, rows.lower, rows.upper, level, groups=groups)
        if by == "fifth":
            table = table.sort_index()
        yield table.reset_index().assign(by=by)


def _rows_with_bounds(fitted: FittedModel, kind: IntervalKind, level: Fraction, target: str) -> pd.DataFrame:
    """Return the rows to check, with `lower` and `upper` bounds that they did not calibrate."""
    is_tested = ((fitted.reserved.role == "test") & (fitted.reserved.target == target)).to_numpy()
    if not is_tested.any():
        return _cross_validated_bounds(fitted, kind, level, target)
    rows = fitted.reserved[is_tested]
    fold_predictions = fitted.sources[kind.source].reserved_by_fold[:, is_tested] if kind.method == "cv_plus" else None
    interval = calibration.calibrate_interval(fitted, kind, level, target)
    lower, upper = interval.bounds(rows.predicted, rows.di, fold_predictions)
    return rows.assign(lower=lower, upper=upper)


def _cross_validated_bounds(fitted: FittedModel, kind: IntervalKind, level: Fraction, target: str) -> pd.DataFrame:
    """Return the rows that calibrate `kind`, each part with bounds that the other parts calibrated."""
    if kind.method == "cv_plus":
        raise ValueError("It can be checked only on a test set, since other folds' models trained on a fold's rows.")
    rows = select_rows(fitted.sources[kind.source].rows, target, "cv")
    widths_from = None
    if kind.method == "split":
        widths_from = calibration.fit_conformal(fitted, kind, rows)
        rows = select_rows(fitted.reserved, target, "calibration")
    parts = []
    for calibrating, checked in _split_by_fold(rows):
        interval = calibration.fit_conformal(fitted, kind, calibrating, widths_from).calibrate(level)
        lower, upper = interval.bounds(checked.predicted, checked.di)
        parts.append(checked.assign(lower=lower, upper=upper))
    return pd.concat(parts)


def check_smearing(fitted: FittedModel, source: str | None) -> pd.DataFrame:
    """Return the bias and the error of the median and of each smeared mean, for each target on a log scale."""
    targets = fitted.recipe.targets
    log_targets = [target for target in targets if fitted.target_set[target].is_logarithmic]
    scores = {}
    # Without any log scale, the first target's refusal says why.
    for target in log_targets or targets:
        rows = calibration.smearing_rows(fitted, source, target)
        # This refuses a target that cannot be smeared at all.
        calibration.fit_smearing(fitted, "global", rows, target)
        test_rows = select_rows(fitted.reserved, target, "test")
        splits = [(rows, test_rows)] if len(test_rows) else _split_by_fold(rows)
        checked = pd.concat([checked for _, checked in splits])
        scores[target, "median"] = _score_surface(checked, checked.predicted.to_numpy())
        for method in get_args(SmearingMethod):
            scores[target, method] = _score_surface(checked, _held_out_means(fitted, method, splits, target))
    return pd.DataFrame.from_dict(scores, orient="index").rename_axis(["target", "surface"])


def _held_out_means(fitted: FittedModel, method: SmearingMethod, splits: Sequence[Split], target: str) -> np.ndarray:
    """Return the smeared means of all checked rows, or NaN if there are too few residuals for `method`."""
    try:
        means = [
            calibration.fit_smearing(fitted, method, calibrating, target).mean(checked.predicted)
            for calibrating, checked in splits
        ]
    except ValueError:
        return np.full(sum(len(checked) for _, checked in splits), np.nan)
    return np.concatenate(means)


def _score_surface(rows: pd.DataFrame, estimates: np.ndarray) -> dict[str, float]:
    """Score `estimates` of `rows`: overall, and by their bias in each fifth of the prediction."""
    observed = rows.observed.to_numpy()
    scores = {
        "n": len(rows),
        "bias_pct": bias_pct(observed, estimates),
        "mae": mae(observed, estimates),
        "rmse": rmse(observed, estimates),
    }
    fifth_of_row = fifths(rows.predicted)
    for fifth in range(1, 6):
        in_fifth = fifth_of_row == fifth
        scores[f"bias_pct_{fifth}"] = bias_pct(observed[in_fifth], estimates[in_fifth])
    return scores


def _split_by_fold(rows: pd.DataFrame) -> list[Split]:
    """Hold out each fold in turn. Where there is one fold, or one for each site, whole groups are dealt instead."""
    if 2 <= rows.fold.nunique() <= MAX_FOLDS:
        parts = rows.fold.to_numpy()
    else:
        parts = split_groups_evenly(rows.group.to_numpy(), N_DEALT_PARTS, np.random.default_rng(0))
    return [(rows[parts != part], rows[parts == part]) for part in np.unique(parts)]
