"""The result that every importance method returns, and its bar chart."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.display import Summarised, Summary, axes_or_new, escape_mathtext
from xsoilcnn.explain.variables import Variables

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class NamedMethod(Protocol):
    """What a result needs of the `Method` that measured it."""

    name: ClassVar[str]


@dataclass(frozen=True, eq=False, repr=False)
class Importance(Summarised):
    """The result of ``model.importance``.

    Attributes
    ----------
    table : pandas.DataFrame
        A row for each variable, largest first. `importance` and `rank` are the ensemble's. `lower` and `upper` are a
        95% interval, from a block bootstrap of the rows. `seed_sd` is the spread between single seeds, and `se` the
        error that more draws would remove. Each method adds columns of its own.
    method : Method
        The method that measured it, with its options.
    rows : {"test", "folds", "training"}
        The rows that it was measured on.
    quantity : str
        What the importance is, such as "CCC lost, of soc".
    facts : dict of str to str
        The lines of the printed summary, by label.
    variables : Variables
        Which of the model's channels make each variable.
    """

    table: pd.DataFrame
    method: NamedMethod
    rows: str
    quantity: str
    facts: dict[str, str]
    variables: Variables

    def weights(self) -> pd.Series:
        """Return a weight for each predictor, for ``model.applicability``.

        A variable's importance is shared among its channels, so a theme does not gain weight by its size.
        Negative importances count as 0.

        Returns
        -------
        pandas.Series
            The weights, indexed by predictor.

        Raises
        ------
        ValueError
            If the importance was measured on test rows, or if no variable has a positive one.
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
        """Draw the importances as bars, with their intervals and their spread between seeds.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.
        top : int, default 20
            How many of the most important variables to draw.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        table = self.table.head(as_integer("top", top))
        return self._add_title(draw_bars(table, self.quantity, ax))

    def _add_title(self, ax: "Axes") -> "Axes":
        ax.set_title(self._title, fontsize="medium")
        return ax

    @property
    def _title(self) -> str:
        rows = self.facts["Rows"].partition(",")[0]  # such as "120 test rows"
        return escape_mathtext(f"{self.method.name} of {self.facts['Target']}, on {rows}")

    def _summary(self) -> Summary:
        return Summary(f"xsoilcnn.Importance: {self.method.name}", self.facts, self.table.head(20))


def sort_by_importance(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table with the largest importance first. Ties keep their order."""
    return table.sort_values("importance", ascending=False, kind="stable")


def axes_with_rows(names: pd.Index, ax: "Axes | None") -> "Axes":
    """Return axes with a labelled row for each of `names`, from the top, and a vertical line at 0."""
    ax = axes_or_new(ax, (6.4, 1.7 + 0.28 * len(names)))
    ax.set_yticks(range(len(names)), [escape_mathtext(str(name)) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.use_sticky_edges = False
    ax.axvline(0, color="black", linewidth=0.8)
    return ax


def draw_bars(table: pd.DataFrame, quantity: str, ax: "Axes | None") -> "Axes":
    """Draw a bar for each row's importance, with its interval and its spread between seeds."""
    ax = axes_with_rows(table.index, ax)
    y = np.arange(len(table))
    ax.barh(y, table.importance, 0.7, color="#9ec5e0")
    ax.hlines(y - 0.1, table.lower, table.upper, color="black", linewidth=1.2, label="95% interval, over blocks")
    if table.seed_sd.notna().any():
        left = table.importance - table.seed_sd
        right = table.importance + table.seed_sd
        ax.hlines(y + 0.15, left, right, color="#d95f02", linewidth=2, label="± 1 sd between seeds")
    add_label_and_legend(ax, quantity)
    return ax


def add_label_and_legend(ax: "Axes", quantity: str) -> None:
    """Name the x axis, and put the legend under it, where it hides no bar."""
    from matplotlib.transforms import ScaledTranslation

    ax.set_xlabel(escape_mathtext(quantity))
    below = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, ncols=2, frameon=False)
