"""Rank, grade and draw a table of BIC.

The table has a row per number of components and a column per covariance family. Larger is better, and NaN means that
the model has no fit.
"""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from xsoilcnn._core.display import axes_or_new
from xsoilcnn.mixtures.covariances import FAMILIES, canonical_family

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The word for a difference in BIC below each limit (Kass and Raftery 1995).
GRADES = {2: "weak", 6: "positive", 10: "strong", np.inf: "very strong"}


def rank_models(bic: pd.DataFrame) -> pd.Series:
    """Return the BIC of each distinct model, best first, under an index of (n_components, family)."""
    models = pd.MultiIndex.from_product([bic.index, bic.columns])
    scores = pd.Series(bic.to_numpy().ravel(), models).dropna()
    canonical_models = pd.Series([(count, canonical_family(family, count)) for count, family in scores.index])
    is_repeat = canonical_models.duplicated().to_numpy(bool)
    return scores[~is_repeat].sort_values(ascending=False, kind="stable")


def grade_bic_gap(gap: float) -> str:
    """Return the usual word for a difference in BIC.

    >>> [grade_bic_gap(gap) for gap in (1.9, 2, 7, 25)]
    ['weak', 'positive', 'strong', 'very strong']
    """
    return next(word for limit, word in GRADES.items() if gap < limit)


def plot_bic(bic: pd.DataFrame, ax: "Axes | None") -> "Axes":
    """Draw each family's BIC against the number of components, and circle the best."""
    ax = axes_or_new(ax)
    for family, scores in bic.items():
        # FAMILIES lists them in pairs that differ only in volume. A pair shares a colour.
        pair = FAMILIES.index(str(family).ljust(3, "I")) // 2
        linestyle = "-" if str(family).startswith("V") else "--"
        ax.plot(scores, color=f"C{pair}", linestyle=linestyle, marker="o", markersize=3, label=family)

    ranked = rank_models(bic)
    best_count, best_family = ranked.index[0]
    ax.plot(best_count, ranked.iloc[0], "o", markersize=12, markerfacecolor="none", color="black")
    ax.set(
        xlabel="Components",
        ylabel="BIC (larger is better)",
        xticks=bic.index,
        title=f"Best: {best_family} with {best_count}",
    )
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)
    return ax
