"""What context importance gives, and its pictures."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pandas as pd

from xsoilcnn._checks import whole_number
from xsoilcnn.explain.results import Importance, axes_for, draw_bars, labelled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from xsoilcnn.explain.context import Context


@dataclass(frozen=True, eq=False, repr=False)
class ContextImportance(Importance):
    """The score lost by hiding parts of the patch. Rings and windows are in the table's index, from the centre out.

    The table's `beyond_centre` is the score lost when the donor's cells are first moved to fit the row's centre.
    The rest of the importance is what the centre implies anyway, and the step between it and a stranger's cells.

    Attributes
    ----------
    scores
        The nine metrics of the unchanged rows and with each part hidden, averaged over the draws.
    gate
        By window, for a CNN: each row's gate, which is 1 for the small window and 0 for the large, and the
        length of each branch's embedding. They are means over the seeds.
    """

    method: "Context"
    scores: pd.DataFrame
    gate: pd.DataFrame | None = None

    def weights(self) -> NoReturn:
        raise ValueError("Context tells where a model reads, not how much a predictor matters. Use 'permutation'.")

    def plot(self, ax: "Axes | None" = None, *, top: int = 20) -> Any:
        """Draw the cost of each ring and its pixels, of each window, or of each variable's centre and context."""
        if self.method.by == "variable":
            return self._titled(_draw_sides(self.table.head(whole_number("top", top)), self.quantity, ax))
        table = self.table.drop("baseline", errors="ignore")
        if self.method.by == "ring":
            table.index = pd.Index(
                [f"{band.Index}: {band.pixels} × {band.per_pixel:.2g}" for band in table.itertuples()]
            )
        ax = (_draw_sides if "beyond_centre" in table else draw_bars)(table, self.quantity, ax)
        ax.set_ylabel("Pixels × cost of each" if self.method.by == "ring" else "")
        return self._titled(ax)


def _draw_sides(table: pd.DataFrame, quantity: str, ax: "Axes | None") -> "Axes":
    ax, lines = axes_for(table.index, ax), np.arange(len(table))
    sides = {
        "centre": ("centre cell hidden", "#fdb863"),
        "importance": ("context hidden" if "centre" in table else "hidden", "#9ec5e0"),
        "beyond_centre": ("beyond what the centre implies", "#3182bd"),
    }
    columns = [column for column in sides if column in table]
    for place, column in enumerate(columns):
        (label, colour), height = sides[column], 0.8 / len(columns)
        prefix, at = "" if column == "importance" else f"{column}_", lines - 0.4 + (place + 0.5) * height
        ax.barh(at, table[column], 0.95 * height, color=colour, label=label)
        ax.hlines(at, table[f"{prefix}lower"], table[f"{prefix}upper"], color="black", linewidth=1)
    return labelled(ax, f"{quantity}, with 95% intervals")
