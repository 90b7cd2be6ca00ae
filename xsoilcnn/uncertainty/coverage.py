"""Measuring whether intervals keep their promise."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._core.checks import as_float


def coverage(
    observed: ArrayLike, lower: ArrayLike, upper: ArrayLike, level: float = 0.9, *, groups: ArrayLike | None = None
) -> pd.DataFrame:
    """Measure the coverage, the width and the interval score of prediction intervals.

    The score is the width plus 2 / (1 − level) times any miss, so lower is better (Gneiting and Raftery 2007).
    Rows with a missing value are left out.

    Parameters
    ----------
    observed : array-like of shape (n_samples,)
        The measured values.
    lower, upper : array-like of shape (n_samples,)
        The bounds of each row's interval. A value on a bound is covered.
    level : float, default 0.9
        The coverage that the intervals promise. Only the score depends on it.
    groups : array-like of shape (n_samples,), optional
        A label for each row, such as its region. By default all rows make one group, "all".

    Returns
    -------
    pandas.DataFrame
        A row for each group, worst covered first, with the columns `n`, `coverage`, `mean_width`, `median_width` and
        `interval_score`.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> xs.coverage([1, 5], lower=[0, 0], upper=[2, 4]).round(1).to_dict("list")
    {'n': [2], 'coverage': [0.5], 'mean_width': [3.0], 'median_width': [3.0], 'interval_score': [13.0]}
    """
    as_float("level", level, below=1, allow_zero=False)
    observed = np.asarray(observed, np.float64)
    lower = np.asarray(lower, np.float64)
    upper = np.asarray(upper, np.float64)
    miss = np.maximum(lower - observed, 0) + np.maximum(observed - upper, 0)
    width = upper - lower
    rows = pd.DataFrame({"covered": miss == 0, "width": width, "score": width + 2 * miss / (1 - level)})
    rows["stratum"] = "all" if groups is None else np.asarray(groups)
    by_stratum = rows[~np.isnan(miss)].groupby("stratum")
    table = by_stratum.agg(
        n=("covered", "size"),
        coverage=("covered", "mean"),
        mean_width=("width", "mean"),
        median_width=("width", "median"),
        interval_score=("score", "mean"),
    )
    return table.sort_values(["coverage", "n"], ascending=[True, False], kind="stable")


def fifths(predicted: ArrayLike) -> np.ndarray:
    """Return the fifth that each prediction falls in, from 1 for the lowest to 5. Equal predictions share a fifth."""
    values = np.asarray(predicted)
    return 1 + np.searchsorted(np.quantile(values, [0.2, 0.4, 0.6, 0.8]), values)
