"""The final report: what was trained, who chose it, and how it scores."""

import base64
import io
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.display import Summary, axes_or_new, escape_mathtext, format_number, markdown_list, markdown_table
from xsoilcnn.ensemble.calibration import default_kind, every_kind
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.verification import check_intervals, checked_on
from xsoilcnn.evaluation.metrics import ccc, nse, rmse
from xsoilcnn.evaluation.ranking import direction
from xsoilcnn.evaluation.tables import Breakdown, score_table
from xsoilcnn.learners.stack import Stack
from xsoilcnn.samples.screening import count_reasons
from xsoilcnn.training.contributions import WHOLE, contributions, names_of
from xsoilcnn.training.results import SearchResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROLE_STYLES = {"cv": ("out of fold", "0.55"), "calibration": ("calibration", "tab:blue"), "test": ("test", "tab:red")}


def plot_ranking(tuning: SearchResult, chosen: str, ax: "Axes | None") -> "Axes":
    ranking, sign = tuning.ranking, direction(tuning.metric)
    ax, labels = axes_or_new(ax, (6.4, 1.8 + 0.25 * len(ranking))), ranking.index + " (" + ranking.family + ")"
    if best_se := ranking.se.fillna(0).iloc[0]:
        best = ranking.gain.iloc[0]
        ax.axvspan(sign * (best - best_se), sign * best, color="0.9", label="within one se of the best")
    ax.errorbar(sign * ranking.gain, labels, xerr=ranking.se, fmt="o", capsize=3, label="mean ± se over folds")
    ax.plot(sign * ranking.gain[chosen], labels[chosen], "*", color="tab:red", markersize=16, zorder=5, label="chosen")
    ax.set(xlabel=f"Cross-validated {tuning.metric.upper()}", ylim=(len(ranking) - 0.5, -0.5))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize="small", frameon=False)
    return ax


def plot_predictions(ensemble: FittedModel, target: str, ax: "Axes | None") -> "Axes":
    recipe, ax = ensemble.recipe, axes_or_new(ax, (5, 5))
    rows = ensemble.predictions[ensemble.predictions.target == target]
    for role, part in rows.groupby("role", sort=False):
        name, colour = ROLE_STYLES[str(role)]
        pair = part.observed, part.predicted
        label = f"{name}: n {len(part)}, CCC {ccc(*pair):.2f}, RMSE {format_number(rmse(*pair))}"
        ax.scatter(*pair, s=10, color=colour, alpha=0.6, linewidths=0, label=label, rasterized=True)
    values = rows[["observed", "predicted"]].to_numpy()
    ax.plot(*[[values.min(), values.max()]] * 2, color="black", linewidth=0.8)
    if recipe.transform[target].name and values.min() > 0 and values.max() > 20 * values.min():
        ax.set(xscale="log", yscale="log")
    units = recipe.units[recipe.targets.index(target)]
    quantity = escape_mathtext(target if units == "unknown" else f"{target} ({units})")
    ax.set(xlabel=f"Observed {quantity}", ylabel=f"Predicted {quantity}", aspect="equal")
    ax.legend(frameon=False, loc="upper left", fontsize="small")
    return ax


def predictions_png(ensemble: FittedModel) -> bytes:
    """A panel for each target."""
    from matplotlib.figure import Figure

    targets = ensemble.recipe.targets
    rows, columns = -(-len(targets) // 3), min(3, len(targets))
    figure, picture = Figure(figsize=(4.4 * columns, 4.4 * rows), layout="constrained"), io.BytesIO()
    for position, target in enumerate(targets, 1):
        plot_predictions(ensemble, target, figure.add_subplot(rows, columns, position))
    figure.savefig(picture, format="png", dpi=90)
    return picture.getvalue()


REPORT, PICTURE = "report.md", "observed_predicted.png"
MAX_DROPPED = 50
CONTRIBUTIONS = (
    "Out-of-fold RMSE on the modelled scale, and its difference from a plain forest on the same folds, with a 95% "
    "interval from resampling spatial blocks."
)
RULE_WORDS = {"one_se": "by the one-standard-error rule", "rank1": "the best", "manual": "by hand"}


def shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def hyperparameters(ensemble: FittedModel) -> pd.DataFrame:
    """Each hyperparameter's value, whether the search chose it or it was fixed, and the values tried."""
    tried = ensemble.selection["tried"]
    searched = "user" if ensemble.selection["rule"] == "manual" else "search"
    lines = {
        name: (shown(value), searched if len(tried.get(name, ())) > 1 else "fixed", "; ".join(tried.get(name, ())))
        for name, value in ensemble.final.learner.parameters().items()
    }
    table = pd.DataFrame.from_dict(lines, orient="index", columns=["value", "chosen_by", "tried"])
    return table.rename_axis("hyperparameter")


def metrics_table(ensemble: FittedModel, by: Breakdown, training: bool) -> pd.DataFrame:
    targets = ensemble.recipe.targets if training else ()
    fitted = [ensemble.at_training_rows(target).dropna(subset="observed") for target in targets]
    return score_table(pd.concat([ensemble.predictions, *fitted]), ensemble.transform, by)


def summary(ensemble: FittedModel) -> Summary:
    selection, learner, dropped = ensemble.selection, ensemble.final.learner, ensemble.dropped
    places = ensemble.training[["x", "y"]]
    facts = {
        "Target": f"{join_names(ensemble.recipe.targets)}, transform {ensemble.transform.name}",
        "Model": f"{learner.family} on windows {learner.used_windows}, {len(ensemble.final.members)} seed(s)",
        "Predictors": join_names(predictor.name for predictor in ensemble.recipe.predictors),
        "Categorical": join_names(ensemble.recipe.categorical) or "none",
        "Trained on": f"{len(places):,} rows at {len(places.drop_duplicates()):,} places",
        "Cell": str(ensemble.recipe.resolution or "any (trained on a table)"),
        "Folds": ensemble.primary_cv.design,
        "AOA": f"DI up to {ensemble.primary_cv.dissimilarity.threshold:.3g}",
        "Points": count_reasons(dropped.reason, dropped.predictors) or "none dropped",
    }
    if lack := lack_of_skill(ensemble):
        facts["No skill"] = lack
    check = check_intervals(ensemble, [0.9], [default_kind(ensemble)])
    if check.notes:
        facts["90% interval"] = f"not checked ({check.notes[0]})"
    for (target, *_), line in check.summary.iterrows():
        facts[f"90% interval of {target}"] = (
            f"covers {line.coverage:.1%} on {checked_on(ensemble)}; {line.worst_fifth:.1%} in its worst fifth"
            + (", which is over 10 points short" if line.worst_fifth < 0.8 else "")
        )
    if isinstance(learner, Stack):
        facts |= _earnings(ensemble)
    if features := ensemble.recipe.options.get("selection"):
        facts["Features"] = f"chosen from {features['candidates']} by a {features['method']} search"
    if selection["candidates"] > 1:
        facts["Selection"] = (
            f"{selection['config']} of {selection['candidates']}, {RULE_WORDS[selection['rule']]} "
            f"(ranked by {selection['metric']}), frozen at {selection['time']}"
        )
    if features or selection["candidates"] > 1:
        facts["Caution"] = "The cv rows also made these choices, so only test scores are free of them."
    return Summary("xsoilcnn.Model", facts, score_table(ensemble.predictions, ensemble.transform))


def lack_of_skill(ensemble: FittedModel) -> str:
    """A sentence on the targets whose cross-validated NSE, on the modelled scale, is 0 or less; if any."""
    weak = [
        target
        for target, rows in ensemble.primary_cv.rows.groupby("target", sort=False)
        if nse(*ensemble.transform[str(target)].forward(rows[["observed", "predicted"]].to_numpy().T)) <= 0
    ]
    return f"In cross-validation, {join_names(weak)} is predicted no better than by its mean." * bool(weak)


def _earnings(ensemble: FittedModel) -> dict[str, str]:
    whole, blend = contributions(ensemble), contributions(ensemble, "context_forest")

    def change(line: pd.Series) -> str:
        percent = 100 * line[["difference", "lower", "upper"]] / (line.rmse - line.difference)
        return "{:+.1f}% ({:+.1f} to {:+.1f})".format(*percent)

    facts, infos = {}, pd.DataFrame([member.info for member in ensemble.final.members])
    weights = zip(*(np.mean(list(infos[name]), axis=0) for name in ("cnn_weight", "kriging_weight")), strict=True)
    for target, (cnn, kriging) in zip(ensemble.recipe.targets, weights, strict=True):
        facts[f"Stack for {target}"] = (
            f"CNN {cnn:.2f}, context forest {1 - cnn:.2f}, kriging {kriging:.2f}. "
            f"RMSE {change(whole.loc[target, WHOLE])} against a plain forest, "
            f"and {change(blend.loc[target, 'forest_and_cnn'])} from adding the CNN"
        )
    return facts


def markdown(ensemble: FittedModel, picture: str | None = None) -> str:
    """The report, with its plot linked as `picture`, or else embedded."""
    overview = summary(ensemble)
    sections = [
        "# Model report",
        markdown_list(overview.facts),
        "## Scores",
        markdown_table(overview.table),
        f"![Observed against predicted]({picture or _data_url(ensemble)})",
        *(["## Members", CONTRIBUTIONS, markdown_table(contributions(ensemble))] if names_of(ensemble) else []),
        "## Intervals",
        f"Checked on {checked_on(ensemble)}.",
        markdown_table(check_intervals(ensemble, [0.9], every_kind(ensemble)).summary),
        "## Hyperparameters",
        markdown_table(hyperparameters(ensemble)),
    ]
    if count := len(ensemble.dropped):
        places = ensemble.dropped.groupby("reason").head(MAX_DROPPED).astype({"x": str, "y": str})
        rest = f"The first {MAX_DROPPED} for each reason; `model.dropped` has all {count}." * (count > len(places))
        sections += filter(None, ["## Dropped points", rest, markdown_table(places)])
    return "\n\n".join(sections) + "\n"


def html(ensemble: FittedModel) -> str:
    picture = f'<img alt="Observed against predicted" src="{escape(_data_url(ensemble))}">'
    details = f"<details><summary>Hyperparameters</summary>{hyperparameters(ensemble).to_html(border=0)}</details>"
    if names_of(ensemble):
        details = (
            f"<p>{CONTRIBUTIONS}</p>{contributions(ensemble).to_html(border=0, float_format=format_number)}{details}"
        )
    return f"<div>{summary(ensemble).html()}{picture}{details}</div>"


def report_files(ensemble: FittedModel) -> dict[str, bytes]:
    return {REPORT: markdown(ensemble, PICTURE).encode(), PICTURE: predictions_png(ensemble)}


def _data_url(ensemble: FittedModel) -> str:
    return f"data:image/png;base64,{base64.b64encode(predictions_png(ensemble)).decode()}"
