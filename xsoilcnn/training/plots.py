"""Observed against predicted."""

import io
from typing import TYPE_CHECKING

from xsoilcnn._display import short
from xsoilcnn._figures import axes_or_new, literal
from xsoilcnn.evaluation.metrics import ccc, rmse
from xsoilcnn.training.ensemble import Ensemble

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROLE_STYLES = {"cv": ("out of fold", "0.55"), "calibration": ("calibration", "tab:blue"), "test": ("test", "tab:red")}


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
