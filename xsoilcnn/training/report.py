"""The final report: what was trained, how it was chosen and how it scores, as text, Markdown, HTML and plots."""

import base64
import io
import math
from functools import cache
from html import escape
from typing import TYPE_CHECKING, Any

import pandas as pd

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.display import Summary, axes_or_new, escape_mathtext, format_number, markdown_list, markdown_table
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.verification import all_interval_kinds, check_intervals, describe_checked_rows, map_interval_kind
from xsoilcnn.evaluation.metrics import ccc, nse, rmse
from xsoilcnn.evaluation.ranking import metric_direction
from xsoilcnn.evaluation.tables import Breakdown, score_table
from xsoilcnn.samples.screening import count_reasons
from xsoilcnn.training.contributions import compared_models, contributions
from xsoilcnn.training.results import SearchResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

REPORT_FILE = "report.md"
PICTURE_FILE = "observed_predicted.png"
# The report lists this many dropped points for each reason.
MAX_DROPPED_LISTED = 50
MAX_TARGETS_PER_ROW = 2
# Observed against predicted gets log axes if the largest value is over this many times the smallest.
LOG_AXES_RATIO = 20

CONTRIBUTIONS_CAPTION = (
    "Out-of-fold RMSE on the modelled scale, and its difference from a plain forest on the same folds, with a 95% "
    "interval from resampling spatial blocks."
)
DISTRIBUTION_CAPTION = (
    "On the same rows: the continuous ranked probability score (CRPS), and the share at or below each quantile. "
    "The picture above has the probability integral transform (PIT), which is flat if the distribution is right."
)
RULE_WORDS = {"one_se": "by the one-standard-error rule", "rank1": "the best", "manual": "by hand"}
# The label and the colour of each role's points.
ROLE_STYLES = {"cv": ("out of fold", "0.55"), "calibration": ("calibration", "tab:blue"), "test": ("test", "tab:red")}


def report_files(fitted: FittedModel) -> dict[str, bytes]:
    """Return the contents of the Markdown report and of its picture, by file name."""
    return {REPORT_FILE: markdown(fitted, PICTURE_FILE).encode(), PICTURE_FILE: _predictions_png(fitted)}


def markdown(fitted: FittedModel, picture: str | None = None) -> str:
    """Return the report as Markdown, with its plot linked as the file `picture`, or else embedded."""
    overview = summary(fitted)
    blocks = [
        "# Model report",
        markdown_list(overview.facts),
        "## Scores",
        markdown_table(overview.table),
        f"![Observed against predicted]({picture or _predictions_data_url(fitted)})",
    ]
    if compared_models(fitted):
        blocks += ["## Members", CONTRIBUTIONS_CAPTION, markdown_table(contributions(fitted))]
    # Intervals that weigh groups are left to `Model.check_intervals`, since each kind is calibrated again by fold.
    check = check_intervals(fitted, [0.9], [kind for kind in all_interval_kinds(fitted) if kind.weighting == "point"])
    caption = f"Checked on {describe_checked_rows(fitted)}. The first interval of a target is the map's default."
    blocks += ["## Intervals", caption, markdown_table(check.summary)]
    if len(check.scores):
        blocks += ["## Predictive distribution", DISTRIBUTION_CAPTION]
        blocks += [markdown_table(check.scores), markdown_table(_quantile_coverage(check.quantiles))]
    blocks += ["## Hyperparameters", markdown_table(hyperparameters(fitted))]
    n_dropped = len(fitted.dropped)
    if n_dropped:
        listed = fitted.dropped.groupby("reason").head(MAX_DROPPED_LISTED).astype({"x": str, "y": str})
        blocks.append("## Dropped points")
        if len(listed) < n_dropped:
            blocks.append(f"The first {MAX_DROPPED_LISTED} for each reason; `model.dropped` has all {n_dropped}.")
        blocks.append(markdown_table(listed))
    return "\n\n".join(blocks) + "\n"


def _quantile_coverage(quantiles: pd.DataFrame) -> pd.DataFrame:
    """Return the quantiles' coverage with a row for each target, and the names of their bands as columns."""
    table = quantiles.coverage.unstack("level", sort=False)
    return table.rename(columns=lambda level: f"q{100 * level:02.0f}")


def html(fitted: FittedModel) -> str:
    """Return the report as a notebook shows it."""
    blocks = [
        summary(fitted).html(),
        f'<img alt="Observed against predicted" src="{escape(_predictions_data_url(fitted))}">',
    ]
    if compared_models(fitted):
        blocks.append(f"<p>{CONTRIBUTIONS_CAPTION}</p>")
        blocks.append(contributions(fitted).to_html(border=0, float_format=format_number))
    blocks.append(f"<details><summary>Hyperparameters</summary>{hyperparameters(fitted).to_html(border=0)}</details>")
    return f"<div>{''.join(blocks)}</div>"


def summary(fitted: FittedModel) -> Summary:
    """Return the facts and the scores that head every form of the report."""
    facts = _training_facts(fitted)
    lack_of_skill = describe_lack_of_skill(fitted)
    if lack_of_skill:
        facts["No skill"] = lack_of_skill
    facts.update(_interval_facts(fitted))
    facts.update(_family_facts(fitted))
    facts.update(_selection_facts(fitted))
    return Summary("xsoilcnn.Model", facts, score_table(fitted.predictions, fitted.target_set))


def _training_facts(fitted: FittedModel) -> dict[str, str]:
    """Say what was trained, and on what."""
    recipe = fitted.recipe
    learner = fitted.final.learner
    places = fitted.training[["x", "y"]]
    return {
        "Target": f"{join_names(recipe.targets)}, transform {fitted.target_set.name}",
        "Model": f"{learner.family} on windows {learner.used_windows}, {len(fitted.final.members)} seed(s)",
        "Predictors": join_names(predictor.name for predictor in recipe.predictors),
        "Categorical": join_names(recipe.categorical) or "none",
        "Trained on": f"{len(places):,} rows at {len(places.drop_duplicates()):,} places",
        "Cell": str(recipe.resolution or "any (trained on a table)"),
        "Folds": fitted.primary_cv.design,
        "AOA": f"DI up to {fitted.primary_cv.dissimilarity.threshold:.3g}",
        "Points": count_reasons(fitted.dropped.reason, fitted.dropped.predictors) or "none dropped",
    }


def _interval_facts(fitted: FittedModel) -> dict[str, str]:
    """Say how well the default 90% interval covers each target."""
    check = check_intervals(fitted, [0.9], [map_interval_kind(fitted)])
    facts = {}
    if check.notes:
        facts["90% interval"] = f"not checked ({check.notes[0]})"
    for (target, *_), row in check.summary.iterrows():
        text = f"covers {row.coverage:.1%} on {describe_checked_rows(fitted)}; {row.worst_fifth:.1%} in its worst fifth"
        if row.worst_fifth < 0.8:
            text += ", which is over 10 points short"
        facts[f"90% interval of {target}"] = text
    return facts


def _family_facts(fitted: FittedModel) -> dict[str, str]:
    """Let the learner describe what it learned."""

    @cache
    def comparison(against: str) -> pd.DataFrame:
        return contributions(fitted, against)

    def rmse_change(target: str, model: str, against: str) -> str:
        row = comparison(against).loc[target, model]
        rmse_against = row.rmse - row.difference
        change, lower, upper = 100 * row[["difference", "lower", "upper"]] / rmse_against
        return f"{change:+.1f}% ({lower:+.1f} to {upper:+.1f})"

    return fitted.final.learner.describe(fitted.final.members, fitted.recipe.targets, rmse_change)


def _selection_facts(fitted: FittedModel) -> dict[str, str]:
    """Say how the predictors and the configuration were chosen, where there was a choice."""
    facts = {}
    features = fitted.recipe.options.get("selection")
    if features:
        facts["Features"] = f"chosen from {features['candidates']} by a {features['method']} search"
    selection = fitted.selection
    if selection["candidates"] > 1:
        facts["Selection"] = (
            f"{selection['config']} of {selection['candidates']}, {RULE_WORDS[selection['rule']]} "
            f"(ranked by {selection['metric']}), frozen at {selection['time']}"
        )
    if facts:
        facts["Caution"] = "The cv rows also made these choices, so only test scores are free of them."
    return facts


def describe_lack_of_skill(fitted: FittedModel) -> str:
    """Return a sentence on the targets whose cross-validated NSE on the modelled scale is 0 or less; or ""."""
    unskilled = []
    for target, rows in fitted.primary_cv.rows.groupby("target", sort=False):
        transform = fitted.target_set[str(target)]
        observed, predicted = transform.forward(rows[["observed", "predicted"]].to_numpy().T)
        if nse(observed, predicted) <= 0:
            unskilled.append(target)
    if not unskilled:
        return ""
    return f"In cross-validation, {join_names(unskilled)} is predicted no better than by its mean."


def metrics_table(fitted: FittedModel, by: Breakdown, training: bool) -> pd.DataFrame:
    """Return the scores of the held-out rows and, with `training`, also those of the training rows."""
    tables = [fitted.predictions]
    if training:
        tables += [fitted.training_predictions(target).dropna(subset="observed") for target in fitted.recipe.targets]
    return score_table(pd.concat(tables), fitted.target_set, by)


def hyperparameters(fitted: FittedModel) -> pd.DataFrame:
    """Return each hyperparameter's value, who chose it, and the values that were tried."""
    chooser = "user" if fitted.selection["rule"] == "manual" else "search"
    rows = {}
    for name, value in fitted.final.learner.parameters().items():
        tried = fitted.selection["tried"].get(name, ())
        chosen_by = chooser if len(tried) > 1 else "fixed"
        rows[name] = (format_hyperparameter(value), chosen_by, "; ".join(tried))
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["value", "chosen_by", "tried"])
    return table.rename_axis("hyperparameter")


def format_hyperparameter(value: Any) -> str:
    """Return a hyperparameter's value as text, with four digits of a float."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def plot_ranking(search: SearchResult, chosen: str, ax: "Axes | None") -> "Axes":
    """Plot each configuration's score with its standard error, best first, and mark the `chosen` one."""
    ranking = search.ranking
    sign = metric_direction(search.metric)
    scores = sign * ranking.gain
    labels = ranking.index + " (" + ranking.family + ")"
    ax = axes_or_new(ax, (6.4, 1.8 + 0.25 * len(ranking)))
    best_gain = ranking.gain.iloc[0]
    best_se = ranking.se.fillna(0).iloc[0]
    if best_se:
        ax.axvspan(sign * (best_gain - best_se), sign * best_gain, color="0.9", label="within one se of the best")
    ax.errorbar(scores, labels, xerr=ranking.se, fmt="o", capsize=3, label="mean ± se over folds")
    ax.plot(scores[chosen], labels[chosen], "*", color="tab:red", markersize=16, zorder=5, label="chosen")
    ax.set(xlabel=f"Cross-validated {search.metric.upper()}", ylim=(len(ranking) - 0.5, -0.5))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize="small", frameon=False)
    return ax


def plot_predictions(fitted: FittedModel, target: str, ax: "Axes | None") -> "Axes":
    """Plot one target's held-out predictions against its observations, with a colour for each role."""
    ax = axes_or_new(ax, (5, 5))
    predictions = fitted.predictions
    target_rows = predictions[predictions.target == target]
    for role, rows in target_rows.groupby("role", sort=False):
        name, colour = ROLE_STYLES[str(role)]
        scores = (
            f"CCC {ccc(rows.observed, rows.predicted):.2f}, RMSE {format_number(rmse(rows.observed, rows.predicted))}"
        )
        label = f"{name}: n {len(rows)}, {scores}"
        ax.scatter(
            rows.observed, rows.predicted, s=10, color=colour, alpha=0.6, linewidths=0, label=label, rasterized=True
        )

    values = target_rows[["observed", "predicted"]].to_numpy()
    lowest = values.min()
    highest = values.max()
    ax.plot([lowest, highest], [lowest, highest], color="black", linewidth=0.8)
    is_transformed = bool(fitted.target_set[target].name)
    if is_transformed and lowest > 0 and highest > LOG_AXES_RATIO * lowest:
        ax.set(xscale="log", yscale="log")

    units = fitted.recipe.units[fitted.recipe.targets.index(target)]
    quantity = escape_mathtext(target if units == "unknown" else f"{target} ({units})")
    ax.set(xlabel=f"Observed {quantity}", ylabel=f"Predicted {quantity}", aspect="equal")
    ax.legend(frameon=False, loc="upper left", fontsize="small")
    return ax


def _predictions_png(fitted: FittedModel) -> bytes:
    """Draw two panels for each target: observed against predicted, and the PIT."""
    from matplotlib.figure import Figure

    targets = fitted.recipe.targets
    check = check_intervals(fitted, [], [])
    checked_targets = set(check.pit.target)
    n_rows = math.ceil(len(targets) / MAX_TARGETS_PER_ROW)
    n_columns = 2 * min(MAX_TARGETS_PER_ROW, len(targets))
    figure = Figure(figsize=(4.4 * n_columns, 4.4 * n_rows), layout="constrained")
    for position, target in enumerate(targets):
        plot_predictions(fitted, target, figure.add_subplot(n_rows, n_columns, 2 * position + 1))
        if target in checked_targets:
            check.plot_pit(figure.add_subplot(n_rows, n_columns, 2 * position + 2), target=target)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=90)
    return picture.getvalue()


def _predictions_data_url(fitted: FittedModel) -> str:
    """Return the same picture as a URL that embeds it."""
    return f"data:image/png;base64,{base64.b64encode(_predictions_png(fitted)).decode()}"
