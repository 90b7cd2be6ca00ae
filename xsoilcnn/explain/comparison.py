"""Importances side by side."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING

import pandas as pd

from xsoilcnn._core.checks import as_integer, require_known
from xsoilcnn._core.display import Summarised, Summary, axes_or_new, escape_mathtext
from xsoilcnn.explain.results import Importance
from xsoilcnn.explain.shap import ShapImportance

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FEWEST = 3


@dataclass(frozen=True, eq=False, repr=False)
class ImportanceComparison(Summarised):
    """The result of `compare_importance`.

    Attributes
    ----------
    table
        By variable, for each result: its `importance`, its `rank`, and its `fraction` of that result's largest.
    agreement
        Spearman's correlation between each pair, over the variables that both have, if those are three or more.
    pointwise
        For each pair of SHAP results with three or more samples in common, by variable: the `correlation` of their
        values, and their mean absolute difference relative to their mean size.
    """

    table: pd.DataFrame
    agreement: pd.DataFrame
    pointwise: dict[tuple[str, str], pd.DataFrame]

    def plot(self, ax: "Axes | None" = None, *, x: str | None = None, y: str | None = None, top: int = 10) -> "Axes":
        """Draw two results against each other, by default the first two, and name the `top` variables."""
        x, y = x or self.agreement.index[0], y or self.agreement.index[1]
        require_known([x, y], list(self.agreement.index), "result")
        ax, both = axes_or_new(ax, (5.4, 5.2)), self.table["fraction"][[x, y]].dropna()
        ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
        ax.scatter(both.iloc[:, 0], both.iloc[:, 1], zorder=2)
        placed: list[pd.Series] = []
        for name in both.max(axis=1).nlargest(as_integer("top", top)).index:
            point = both.loc[name]
            if not any(((point - other).abs() < [0.2, 0.04]).all() for other in placed):
                placed.append(point)
                ax.annotate(
                    escape_mathtext(str(name)), tuple(point), (5, 2), textcoords="offset points", fontsize="small"
                )
        ax.margins(0.15)
        ax.set(
            xlabel=escape_mathtext(f"{x}, as a fraction of its largest"),
            ylabel=escape_mathtext(f"{y}, as a fraction of its largest"),
        )
        ax.set_title(f"Rank agreement: Spearman {self.agreement.loc[x, y]:.2f}", fontsize="medium")
        return ax

    def _summary(self) -> Summary:
        pairs = combinations(self.agreement.index, 2)
        facts = {f"{a} and {b}": f"Spearman {self.agreement.loc[a, b]:.2f}" for a, b in pairs}
        return Summary("xsoilcnn.ImportanceComparison", facts, self.table[["fraction", "rank"]].head(20))


def compare_importance(results: Mapping[str, Importance] | Sequence[Importance]) -> ImportanceComparison:
    """Set importances side by side, of any methods or models, and tell how far their rankings agree.

    Name them with a dict. In a list, each goes by its method.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> model = xs.example_run().finalize(seeds=1)
    >>> both = compare_importance({"reliance": model.importance(), "effect": model.importance("ale")})
    >>> bool(both.agreement.loc["reliance", "effect"] > 0.5)
    True
    """
    listed = list(
        results.values() if isinstance(results, Mapping) else results if isinstance(results, Sequence) else []
    )
    if len(listed) < 2 or not all(isinstance(result, Importance) for result in listed):
        raise TypeError("Give two or more results of model.importance(...), as a list or as a dict by name.")
    names = list(map(str, results)) if isinstance(results, Mapping) else [result.method.name for result in listed]
    names = [f"{name} {n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]
    named = dict(zip(names, listed, strict=True))
    values = pd.concat({name: result.table.importance for name, result in named.items()}, axis=1)
    if values.notna().sum(axis=1).max() < 2:
        raise ValueError("The results have no variable in common. Measure them with the same groups.")
    largest = values.max()
    ranks = values.rank(ascending=False, method="min").astype("Int64")
    table = pd.concat({"importance": values, "rank": ranks, "fraction": values / largest.where(largest > 0)}, axis=1)
    shap = {name: result.values for name, result in named.items() if isinstance(result, ShapImportance)}
    aligned = {(a, b): shap[a].align(shap[b], join="inner") for a, b in combinations(shap, 2)}
    pointwise = {pair: _pointwise(*both) for pair, both in aligned.items() if len(both[0]) >= FEWEST}
    return ImportanceComparison(table, values.corr("spearman", min_periods=FEWEST), pointwise)


def _pointwise(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    with warnings.catch_warnings(action="ignore"):  # a constant has no correlation
        correlation = first.corrwith(second)
    size = (first.abs() + second.abs()).mean() / 2
    return pd.DataFrame({"correlation": correlation, "relative_difference": (first - second).abs().mean() / size})
