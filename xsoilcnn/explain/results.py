"""What every importance gives."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.display import Summarised, Summary, axes_or_new, escape_mathtext
from xsoilcnn.explain.variables import Variables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from xsoilcnn.explain.runner import Method


@dataclass(frozen=True, eq=False, repr=False)
class Importance(Summarised):
    """The result of ``model.importance``.

    Attributes
    ----------
    table
        By variable, largest first: the ensemble's `importance`; its 95% interval from `lower` to `upper`, by a block
        bootstrap of the rows; `seed_sd`, its spread between single seeds; `se`, the error that more draws would
        remove; its `rank`; and the method's own columns.
    method, rows, quantity
        How it was measured, on which rows, and in what units.
    """

    table: pd.DataFrame
    method: "Method"
    rows: str
    quantity: str
    facts: dict[str, str]
    variables: Variables

    def weights(self) -> pd.Series:
        """A weight per predictor, for ``model.applicability``.

        A variable's importance is shared among its channels, so a theme does not gain weight by its size.
        Negative importances count as 0.
        """
        if self.rows == "test":
            raise ValueError(
                "Weights from the test rows would let them shape the area of applicability that they then judge. "
                "Measure the importance with rows='folds'."
            )
        weights = self.variables.per_predictor(self.table.importance.fillna(0).clip(lower=0))
        if not weights.any():
            raise ValueError("No variable has a positive importance, so there is nothing to weight by.")
        return weights.rename("weight")

    def plot(self, ax: "Axes | None" = None, *, top: int = 20) -> Any:
        """Draw the `top` variables as bars, with their intervals and their spread between seeds."""
        return self._titled(draw_bars(self.table.head(as_integer("top", top)), self.quantity, ax))

    def _titled(self, ax: "Axes") -> "Axes":
        ax.set_title(self._title, fontsize="medium")
        return ax

    @property
    def _title(self) -> str:
        return escape_mathtext(
            f"{self.method.name} of {self.facts['Target']}, on {self.facts['Rows'].partition(',')[0]}"
        )

    def _summary(self) -> Summary:
        return Summary(f"xsoilcnn.Importance: {self.method.name}", self.facts, self.table.head(20))


def ranked(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("importance", ascending=False, kind="stable")


def axes_for(names: pd.Index, ax: "Axes | None") -> "Axes":
    """Axes with a line for each of `names`, from the top."""
    ax = axes_or_new(ax, (6.4, 1.7 + 0.28 * len(names)))
    ax.set_yticks(range(len(names)), [escape_mathtext(str(name)) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.use_sticky_edges = False
    ax.axvline(0, color="black", linewidth=0.8)
    return ax


def draw_bars(table: pd.DataFrame, quantity: str, ax: "Axes | None") -> "Axes":
    ax, lines = axes_for(table.index, ax), np.arange(len(table))
    ax.barh(lines, table.importance, 0.7, color="#9ec5e0")
    ax.hlines(lines - 0.1, table.lower, table.upper, color="black", linewidth=1.2, label="95% interval, over blocks")
    if table.seed_sd.notna().any():
        ends = table.importance - table.seed_sd, table.importance + table.seed_sd
        ax.hlines(lines + 0.15, *ends, color="#d95f02", linewidth=2, label="± 1 sd between seeds")
    return labelled(ax, quantity)


def labelled(ax: "Axes", quantity: str) -> "Axes":
    """Name the x axis, and put the legend under it, where it hides no bar."""
    from matplotlib.transforms import ScaledTranslation

    ax.set_xlabel(escape_mathtext(quantity))
    below = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, ncols=2, frameon=False)
    return ax
