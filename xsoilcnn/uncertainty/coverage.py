"""Measuring whether intervals keep their promise."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._core.checks import as_float


def coverage(
    observed: ArrayLike, lower: ArrayLike, upper: ArrayLike, level: float = 0.9, *, groups: ArrayLike | None = None
) -> pd.DataFrame:
    """The share of rows within their bounds, the width and the interval score: overall, or by group, worst first.

    The score is the width plus 2 / (1 − level) times any miss, so lower is better (Gneiting and Raftery 2007).

    Examples
    --------
    >>> coverage([1, 5], [0, 0], [2, 4]).round(1).to_dict("list")
    {'n': [2], 'coverage': [0.5], 'mean_width': [3.0], 'median_width': [3.0], 'interval_score': [13.0]}
    """
    as_float("level", level, below=1, zero=False)
    observed, lower, upper = (np.asarray(values, np.float64) for values in (observed, lower, upper))
    miss = np.maximum(lower - observed, 0) + np.maximum(observed - upper, 0)
    rows = pd.DataFrame({"covered": miss == 0, "width": upper - lower, "score": upper - lower + 2 * miss / (1 - level)})
    rows["stratum"] = "all" if groups is None else np.asarray(groups)
    table = (
        rows[~np.isnan(miss)]
        .groupby("stratum")
        .agg(
            n=("covered", "size"),
            coverage=("covered", "mean"),
            mean_width=("width", "mean"),
            median_width=("width", "median"),
            interval_score=("score", "mean"),
        )
    )
    return table.sort_values(["coverage", "n"], ascending=[True, False], kind="stable")


def fifths(predicted: ArrayLike) -> np.ndarray:
    """Each prediction's fifth, from 1 for the lowest. Equal predictions share one."""
    values = np.asarray(predicted)
    return 1 + np.searchsorted(np.quantile(values, [0.2, 0.4, 0.6, 0.8]), values)
