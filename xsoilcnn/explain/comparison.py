"""Comparing the importances of several methods or models."""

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

# Two pairs always correlate perfectly.
MIN_PAIRS = 3
# The width and height of a point's label, in the plot's units. Closer labels would overlap.
LABEL_SIZE = [0.2, 0.04]


@dataclass(frozen=True, eq=False, repr=False)
class ImportanceComparison(Summarised):
    """The result of `compare_importance`.

    Attributes
    ----------
    table : pandas.DataFrame
        A row for each variable. For each result, it has the `importance`, the `rank`, and the `fraction` of that
        result's largest importance.
    agreement : pandas.DataFrame
        Spearman's correlation between each pair of results, over the variables that both have, if those are three
        or more.
    pointwise : dict of (str, str) to pandas.DataFrame
        A table for each pair of SHAP results with three or more samples in common. By variable, it has the
        `correlation` of their values, and the `relative_difference`: their mean absolute difference divided by
        their mean size.
    """

    table: pd.DataFrame
    agreement: pd.DataFrame
    pointwise: dict[tuple[str, str], pd.DataFrame]

    def plot(self, ax: "Axes | None" = None, *, x: str | None = None, y: str | None = None, top: int = 10) -> "Axes":
        """Draw two results against each other, each as a fraction of its largest importance.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.
        x, y : str, optional
            The names of the results on each axis. By default, the first and the second.
        top : int, default 10
            How many of the most important variables to name. A name that would cover another is left out.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        names = list(self.agreement.index)
        x = x or names[0]
        y = y or names[1]
        require_known([x, y], names, "result")
        points = self.table["fraction"][[x, y]].dropna()

        ax = axes_or_new(ax, (5.4, 5.2))
        ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8)
        ax.scatter(points.iloc[:, 0], points.iloc[:, 1], zorder=2)
        _label_points(ax, points, as_integer("top", top))
        ax.margins(0.15)
        ax.set_xlabel(escape_mathtext(f"{x}, as a fraction of its largest"))
        ax.set_ylabel(escape_mathtext(f"{y}, as a fraction of its largest"))
        ax.set_title(f"Rank agreement: Spearman {self.agreement.loc[x, y]:.2f}", fontsize="medium")
        return ax

    def _summary(self) -> Summary:
        facts = {
            f"{first} and {second}": f"Spearman {self.agreement.loc[first, second]:.2f}"
            for first, second in combinations(self.agreement.index, 2)
        }
        return Summary("xsoilcnn.ImportanceComparison", facts, self.table[["fraction", "rank"]].head(20))


def compare_importance(results: Mapping[str, Importance] | Sequence[Importance]) -> ImportanceComparison:
    """Set importances side by side, and tell how far their rankings agree.

    Parameters
    ----------
    results : dict of str to Importance, or list of Importance
        Two or more results of ``model.importance``, of any methods or models. A dict names them. In a list, each is
        named after its method.

    Returns
    -------
    ImportanceComparison
        The importances and ranks in one table, and the correlation of each pair of rankings.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> model = xs.example_run().finalize(seeds=1)
    >>> both = compare_importance({"reliance": model.importance(), "effect": model.importance("ale")})
    >>> bool(both.agreement.loc["reliance", "effect"] > 0.5)
    True
    """
    by_name = _name_results(results)
    importances = pd.concat({name: result.table.importance for name, result in by_name.items()}, axis=1)
    n_results_by_variable = importances.notna().sum(axis=1)
    if n_results_by_variable.max() < 2:
        raise ValueError("The results have no variable in common. Measure them with the same groups.")

    largest = importances.max()
    columns = {
        "importance": importances,
        "rank": importances.rank(ascending=False, method="min").astype("Int64"),
        "fraction": importances / largest.where(largest > 0),
    }
    return ImportanceComparison(
        table=pd.concat(columns, axis=1),
        agreement=importances.corr("spearman", min_periods=MIN_PAIRS),
        pointwise=_compare_shap_results(by_name),
    )


def _name_results(results: Mapping[str, Importance] | Sequence[Importance]) -> dict[str, Importance]:
    """Check the results and give each a name. Names that repeat get the result's position, counted from 1."""
    importances: list[Importance] = []
    if isinstance(results, Mapping):
        importances = list(results.values())
    elif isinstance(results, Sequence):
        importances = list(results)
    if len(importances) < 2 or not all(isinstance(result, Importance) for result in importances):
        raise TypeError("Give two or more results of model.importance(...), as a list or as a dict by name.")

    if isinstance(results, Mapping):
        names = [str(name) for name in results]
    else:
        names = [result.method.name for result in importances]
    unique_names = [f"{name} {number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
    return dict(zip(unique_names, importances, strict=True))


def _compare_shap_results(results: Mapping[str, Importance]) -> dict[tuple[str, str], pd.DataFrame]:
    """Compare the values of each pair of SHAP results at the samples that both have."""
    shap_values = {name: result.values for name, result in results.items() if isinstance(result, ShapImportance)}
    tables = {}
    for first_name, second_name in combinations(shap_values, 2):
        first, second = shap_values[first_name].align(shap_values[second_name], join="inner")
        if len(first) < MIN_PAIRS:
            continue
        with warnings.catch_warnings(action="ignore"):  # a constant has no correlation
            correlation = first.corrwith(second)
        mean_size = (first.abs() + second.abs()).mean() / 2
        mean_difference = (first - second).abs().mean()
        tables[first_name, second_name] = pd.DataFrame(
            {"correlation": correlation, "relative_difference": mean_difference / mean_size}
        )
    return tables


def _label_points(ax: "Axes", points: pd.DataFrame, top: int) -> None:
    """Name the `top` points, largest first, skipping any whose label would cover an earlier one."""
    labelled: list[pd.Series] = []
    for name in points.max(axis=1).nlargest(top).index:
        point = points.loc[name]
        if any(((point - other).abs() < LABEL_SIZE).all() for other in labelled):
            continue
        labelled.append(point)
        ax.annotate(escape_mathtext(str(name)), tuple(point), (5, 2), textcoords="offset points", fontsize="small")
