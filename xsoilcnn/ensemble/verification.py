"""Checking intervals, quantiles and means on rows that did not calibrate them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, cast, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_float
from xsoilcnn._core.display import Summarised, Summary, axes_or_new, escape_mathtext, format_number
from xsoilcnn.ensemble import calibration, distributions
from xsoilcnn.ensemble.calibration import IntervalKind, select_rows
from xsoilcnn.ensemble.distribution_check import CheckedRows, Split, checked_rows, split_by_fold
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.queries import resolve_target
from xsoilcnn.evaluation.metrics import bias_pct, mae, rmse
from xsoilcnn.uncertainty.conformal import Weighting, Width
from xsoilcnn.uncertainty.coverage import coverage, fifths
from xsoilcnn.uncertainty.smearing import SmearingMethod

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The columns that tell one interval from another.
INTERVAL_COLUMNS = ["target", "level", "method", "width", "weighting", "source"]
CHECK_COLUMNS = [*INTERVAL_COLUMNS, "by", "stratum", "n", "coverage", "mean_width", "median_width", "interval_score"]
RELIABILITY_LEVELS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
QUANTILE_LEVELS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)
SHOWN_LEVELS = (0.05, 0.5, 0.95)
N_PIT_BINS = 10
# The `width` of an interval that lies between two quantiles of the predictive distribution, as in a band's attributes.
DISTRIBUTION = cast(Width, "distribution")


@dataclass(frozen=True, eq=False, repr=False)
class IntervalCheck(Summarised):
    """How well the intervals and the predictive distribution hold, from ``model.check_intervals``.

    They are measured on the test rows. Without any, each fold is measured with a calibration from the others.

    Attributes
    ----------
    table : pandas.DataFrame
        A row for each interval and stratum. The column `by` says what the strata are: "all", "group" (worst first),
        "aoa", or "fifth" of the prediction. The map's default interval comes first.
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

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Each target's continuous ranked probability score (CRPS), in native units and on the modelled scale."""
        rows = [
            {"target": target, "n": len(held_out.rows), **held_out.crps}
            for target, held_out in self._distributions.items()
        ]
        return pd.DataFrame(rows, columns=["target", "n", "crps", "crps_modelled"]).set_index("target")

    @cached_property
    def quantiles(self) -> pd.DataFrame:
        """For each target and quantile, the share of rows ``below`` it, its ``coverage`` and its ``pinball_loss``.

        The coverage also counts the rows on the quantile. The two shares differ where it lies on a bound, such as 0.
        """
        rows = [
            {"target": target, "level": level, **held_out.score_quantile(level)}
            for target, held_out in self._distributions.items()
            for level in QUANTILE_LEVELS
        ]
        table = pd.DataFrame(rows, columns=["target", "level", "below", "coverage", "pinball_loss"])
        return table.set_index(["target", "level"])

    @property
    def pit(self) -> pd.DataFrame:
        """The checked rows, with the probability integral transform ``pit``: the level at which each was observed."""
        columns = ["target", "observed", "predicted", "pit"]
        tables = [held_out.rows.assign(pit=held_out.pit)[columns] for held_out in self._distributions.values()]
        return pd.concat(tables) if tables else pd.DataFrame(columns=columns)

    def plot_pit(self, ax: "Axes | None" = None, *, target: str | None = None) -> "Axes":
        """Draw a histogram of `pit`, which is flat if the predictive distribution is right.

        High ends mean that it is too narrow, a hump that it is too wide, and a slope that it is biased.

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
        from scipy.stats import binom

        target = resolve_target(self._fitted, target)
        pit = checked_rows(self._fitted, target).pit
        ax = axes_or_new(ax, (5.4, 4.4))
        ax.hist(pit, N_PIT_BINS, range=(0, 1), density=True, color="tab:blue", alpha=0.6, edgecolor="white")
        lowest, highest = np.array(binom.interval(0.95, len(pit), 1 / N_PIT_BINS)) * N_PIT_BINS / len(pit)
        ax.axhspan(lowest, highest, color="0.88", zorder=0, label="95% range for independent rows")
        ax.axhline(1, color="black", linewidth=0.8)
        ax.set(xlabel=escape_mathtext(f"PIT of {target}"), ylabel="Density", xlim=(0, 1))
        ax.set_ylim(top=1.15 * ax.get_ylim()[1])
        ax.legend(frameon=False, loc="upper left", fontsize="small")
        return ax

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
        target = resolve_target(fitted, target)
        table = check_intervals(fitted, RELIABILITY_LEVELS, [map_interval_kind(fitted)]).table
        table = table[table.target == target]

        ax.plot([0.4, 1], [0.4, 1], color="0.6", linewidth=0.8)
        for fifth, rows in table[table.by == "fifth"].groupby("stratum"):
            label = f"fifth {fifth} of the prediction"
            ax.plot(rows.level, rows.coverage, ".-", linewidth=0.8, color=f"C{fifth}", alpha=0.7, label=label)
        overall = table[table.by == "all"]
        ax.plot(overall.level, overall.coverage, "o-", color="black", linewidth=2, label="all rows")
        ax.set(xlabel="Promised coverage", ylabel="Measured coverage")
        rows_in_words, _, _ = describe_checked_rows(fitted).partition(",")
        ax.set_title(escape_mathtext(f"{target}, on {rows_in_words}"))
        ax.legend(frameon=False, fontsize="small")
        return ax

    @cached_property
    def _distributions(self) -> dict[str, CheckedRows]:
        """The targets that have enough rows to check. `notes` tells of the others."""
        by_target = {}
        for target in self._fitted.recipe.targets:
            with suppress(ValueError):
                by_target[target] = checked_rows(self._fitted, target)
        return by_target

    def _summary(self) -> Summary:
        facts = {"Checked on": describe_checked_rows(self._fitted)}
        for target, crps in self.scores.crps.items():
            shares = self.quantiles.coverage[target]
            facts[f"CRPS of {target}"] = format_number(crps)
            facts[f"Quantiles of {target}"] = ", ".join(
                f"{level:.0%} covers {shares[level]:.1%}" for level in SHOWN_LEVELS
            )
        for number, note in enumerate(self.notes, 1):
            facts[f"Note {number}"] = note
        return Summary("xsoilcnn.IntervalCheck", facts, self.summary)


def describe_checked_rows(fitted: FittedModel) -> str:
    """Return the words for the rows that the model's intervals are checked on."""
    return "the test rows" if fitted.has_role("test") else "held-out rows, each part calibrated on the rest"


def map_interval_kind(fitted: FittedModel, weighting: Weighting = "point", source: str | None = None) -> IntervalKind:
    """Return the kind of a band such as ``pi90_lower``. Models of formats 1 and 2 hold no distribution to give it."""
    kind = calibration.default_interval_kind(fitted, weighting, source)
    return replace(kind, width=DISTRIBUTION) if fitted.distributions else kind


def all_interval_kinds(fitted: FittedModel) -> list[IntervalKind]:
    """Return every kind of interval that the model can map, with the default first."""
    sources = [None, *fitted.sources]
    defaults = [map_interval_kind(fitted, weighting, source) for source in sources for weighting in get_args(Weighting)]
    return list(dict.fromkeys([*defaults, *calibration.available_interval_kinds(fitted)]))


def check_intervals(fitted: FittedModel, levels: Sequence[float], kinds: Sequence[IntervalKind]) -> IntervalCheck:
    """Measure each kind of interval at each level, for every target."""
    tables = []
    notes = []
    for target in fitted.recipe.targets:
        for level in np.ravel(levels).tolist():
            as_float("level", level, below=1, allow_zero=False)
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
    if kind.width == DISTRIBUTION:
        return _distribution_bounds(fitted, kind, level, target)
    is_tested = ((fitted.reserved.role == "test") & (fitted.reserved.target == target)).to_numpy()
    if not is_tested.any():
        return _cross_validated_bounds(fitted, kind, level, target)
    rows = fitted.reserved[is_tested]
    fold_predictions = fitted.sources[kind.source].reserved_by_fold[:, is_tested] if kind.method == "cv_plus" else None
    interval = calibration.calibrate_interval(fitted, kind, level, target)
    lower, upper = interval.bounds(rows.predicted, rows.di, fold_predictions)
    return rows.assign(lower=lower, upper=upper)


def _distribution_bounds(fitted: FittedModel, kind: IntervalKind, level: Fraction, target: str) -> pd.DataFrame:
    """Return the rows to check, with two quantiles as bounds. A level that a map would refuse is refused."""
    source = None if kind.method == "split" else kind.source
    mapped = distributions.model_distribution(fitted, fitted.recipe.targets.index(target), source, kind.weighting)
    calibration.require_votes(mapped.n_votes, level, kind, f"A {float(100 * level):g}% interval")
    checked = checked_rows(fitted, target, source, kind.weighting)
    lower = checked.quantile(float((1 - level) / 2))
    upper = checked.quantile(float((1 + level) / 2))
    return checked.rows.assign(lower=lower, upper=upper)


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
    for calibrating, checked in split_by_fold(rows):
        interval = calibration.fit_conformal(fitted, kind, calibrating, widths_from).calibrate(level)
        lower, upper = interval.bounds(checked.predicted, checked.di)
        parts.append(checked.assign(lower=lower, upper=upper))
    return pd.concat(parts)


def check_smearing(fitted: FittedModel, source: str | None) -> pd.DataFrame:
    """Return the bias and the error of the median and of each mean, for each target on a log scale."""
    targets = fitted.recipe.targets
    log_targets = [target for target in targets if fitted.target_set[target].is_logarithmic]
    scores = {}
    # Without any log scale, the first target's refusal says why.
    for target in log_targets or targets:
        rows = calibration.smearing_rows(fitted, source, target)
        # This refuses a target that cannot be smeared at all.
        calibration.fit_smearing(fitted, "global", rows, target)
        test_rows = select_rows(fitted.reserved, target, "test")
        splits = [(rows, test_rows)] if len(test_rows) else split_by_fold(rows)
        checked = pd.concat([checked for _, checked in splits])
        scores[target, "median"] = _score_surface(checked, checked.predicted.to_numpy())
        if fitted.distributions and source != distributions.SPLIT:
            held_out = checked_rows(fitted, target, source)
            scores[target, "distribution"] = _score_surface(held_out.rows, held_out.read(attrgetter("mean")))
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
