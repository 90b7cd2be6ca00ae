"""Pictures of a search and of a model."""

import io
from typing import TYPE_CHECKING

from xsoilcnn._display import short
from xsoilcnn._figures import axes_or_new, literal
from xsoilcnn.evaluation.metrics import ccc, rmse
from xsoilcnn.evaluation.ranking import direction
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.training.tuning import Tuning

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROLE_STYLES = {"cv": ("out of fold", "0.55"), "calibration": ("calibration", "tab:blue"), "test": ("test", "tab:red")}


def plot_ranking(tuning: Tuning, chosen: str, ax: "Axes | None") -> "Axes":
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


def plot_predictions(ensemble: Ensemble, target: str, ax: "Axes | None") -> "Axes":
    recipe, ax = ensemble.recipe, axes_or_new(ax, (5, 5))
    rows = ensemble.predictions[ensemble.predictions.target == target]
    for role, part in rows.groupby("role", sort=False):
        name, colour = ROLE_STYLES[str(role)]
        pair = part.observed, part.predicted
        label = f"{name}: n {len(part)}, CCC {ccc(*pair):.2f}, RMSE {short(rmse(*pair))}"
        ax.scatter(*pair, s=10, color=colour, alpha=0.6, linewidths=0, label=label, rasterized=True)
    values = rows[["observed", "predicted"]].to_numpy()
    ax.plot(*[[values.min(), values.max()]] * 2, color="black", linewidth=0.8)
    if recipe.transform[target].name and values.min() > 0 and values.max() > 20 * values.min():
        ax.set(xscale="log", yscale="log")
    units = recipe.units[recipe.targets.index(target)]
    quantity = literal(target if units == "unknown" else f"{target} ({units})")
    ax.set(xlabel=f"Observed {quantity}", ylabel=f"Predicted {quantity}", aspect="equal")
    ax.legend(frameon=False, loc="upper left", fontsize="small")
    return ax


def predictions_png(ensemble: Ensemble) -> bytes:
    """A panel for each target."""
    from matplotlib.figure import Figure

    targets = ensemble.recipe.targets
    rows, columns = -(-len(targets) // 3), min(3, len(targets))
    figure, picture = Figure(figsize=(4.4 * columns, 4.4 * rows), layout="constrained"), io.BytesIO()
    for position, target in enumerate(targets, 1):
        plot_predictions(ensemble, target, figure.add_subplot(rows, columns, position))
    figure.savefig(picture, format="png", dpi=90)
    return picture.getvalue()
