"""The nine metrics. Each takes (observed, predicted), uses their finite pairs, and is NaN under two pairs.

``METRICS`` maps each metric's name to its function.

>>> round(ccc([1, 2, 3, 4], [2, 3, 4, 5]), 3), r2([1, 2, 3, 4], [2, 3, 4, 5]), bias([1, 2], [2, 3])
(0.714, 1.0, 1.0)
"""

# To add a metric, write its function here, export it, and give it a row in METRIC_TABLE. The score tables, the
# ranking of configurations and the block bootstrap all read that table.

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["METRICS", "bias", "bias_pct", "ccc", "mae", "mqi", "nse", "r2", "rmse", "rpd", "score"]

MetricFunction = Callable[[ArrayLike, ArrayLike], float]


def _on_finite_pairs(formula: Callable[[np.ndarray, np.ndarray], float]) -> MetricFunction:
    """Turn a formula for clean float arrays into a metric that accepts any paired values."""

    @wraps(formula)
    def metric(observed: ArrayLike, predicted: ArrayLike) -> float:
        observed = np.asarray(observed, np.float64)
        predicted = np.asarray(predicted, np.float64)
        if observed.shape != predicted.shape:
            raise ValueError(f"observed has shape {observed.shape} and predicted {predicted.shape}; they must pair.")
        is_finite = np.isfinite(observed) & np.isfinite(predicted)
        if is_finite.sum() < 2:
            return math.nan
        return float(formula(observed[is_finite], predicted[is_finite]))

    return metric


def _ratio(numerator: float, denominator: float) -> float:
    """Return the quotient, or NaN if the denominator is 0."""
    return numerator / denominator if denominator else math.nan


def _covariance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the covariance, divided by n."""
    # Each series is shifted by its first value, so that a constant one gives exactly 0.
    first = first - first[0]
    second = second - second[0]
    return float(np.mean((first - first.mean()) * (second - second.mean())))


def _variance(values: np.ndarray) -> float:
    return _covariance(values, values)


@_on_finite_pairs
def ccc(observed: np.ndarray, predicted: np.ndarray) -> float:
    """Return Lin's concordance correlation coefficient, with moments divided by n.

    Parameters
    ----------
    observed, predicted : array-like of shape (n_samples,)
        The measured values and their predictions. Pairs with a missing or infinite value are left out.

    Returns
    -------
    float
        From −1 to 1, where 1 is a perfect prediction.
    """
    spread = _variance(observed) + _variance(predicted) + bias(observed, predicted) ** 2
    return _ratio(2 * _covariance(observed, predicted), spread)


@_on_finite_pairs
def r2(observed: np.ndarray, predicted: np.ndarray) -> float:
    """Return the squared Pearson correlation.

    For 1 − SSE/SST, which scikit-learn calls R², see `nse`.

    Parameters
    ----------
    observed, predicted : array-like of shape (n_samples,)
        The measured values and their predictions. Pairs with a missing or infinite value are left out.

    Returns
    -------
    float
        From 0 to 1, or NaN if either series is constant.
    """
    return _ratio(_covariance(observed, predicted) ** 2, _variance(observed) * _variance(predicted))


@_on_finite_pairs
def mae(observed: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean absolute error.

    Parameters
    ----------
    observed, predicted : array-like of shape (n_samples,)
        The measured values and their predictions. Pairs with a missing or infinite value are left out.

    Returns
    -------
    float
        The error in the target's units.
    """
    return np.abs(predicted - observed).mean()


@_on_finite_pairs
def nse(observed: np.ndarray, predicted: np.ndarray) -> float:
    """Return the Nash–Sutcliffe efficiency, 1 − SSE/SST.

    Parameters
    ----------
    observed, predicted : array-like of shape (n_samples,)
        The measured values and their predictions. Pairs with a missing or infinite value are left out.

    Returns
    -------
    float
        1 for a perfect prediction, 0 for predicting the mean, and negative for anything worse.
    """
    return 1 - _ratio(rmse(observed, predicted) ** 2, _variance(observed))


@_on_finite_pairs
def rmse(observed: np.ndarray, predicted: np.ndarray) -> float:
    """Return the root mean squared error.

    Parameters
    ----------
    observed, predicted : array-like of shape (n_samples,)
        The measured values and their predictions. Pairs with a missing or infinite value are left out.

    Returns
    -------
    float
        The error in the target's units.
    """
    return math.sqrt(np.mean((predicted - observed) ** 2))


@_on_finite_pairs
def rpd(observed: np.ndarray, predicted: np.ndarray) -> float:
    """Return the ratio of performance to deviation.

    Parameters
    ----------
    observed, predicted : array-like of shape (n_samples,)
        The measured values and their predictions. Pairs with a missing or infinite value are left out.

    Returns
    -------
    float
        The observations' sample standard deviation over the RMSE, or NaN if the RMSE is 0.
    """
    return _ratio(observed.std(ddof=1), rmse(observed, predicted))


@_on_finite_pairs
def mqi(observed: np.ndarray, predicted: np.ndarray) -> float:
    """Return the model quality index, CCC · NSE / (MAE / mean).

    Parameters
    ----------
    observed, predicted : array-like of shape (n_samples,)
        The measured values and their predictions. Pairs with a missing or infinite value are left out.

    Returns
    -------
    float
        The index. A negative CCC and a negative NSE do not make it positive.
    """
    concordance = ccc(observed, predicted)
    efficiency = nse(observed, predicted)
    skill = math.copysign(concordance * efficiency, min(concordance, efficiency))
    relative_error = _ratio(mae(observed, predicted), observed.mean())
    return _ratio(skill, relative_error)


@_on_finite_pairs
def bias(observed: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean of predicted − observed.

    Parameters
    ----------
    observed, predicted : array-like of shape (n_samples,)
        The measured values and their predictions. Pairs with a missing or infinite value are left out.

    Returns
    -------
    float
        The bias in the target's units. It is positive if the predictions are too high.
    """
    return (predicted - observed).mean()


@_on_finite_pairs
def bias_pct(observed: np.ndarray, predicted: np.ndarray) -> float:
    """Return the bias as a percentage of the observed mean.

    Parameters
    ----------
    observed, predicted : array-like of shape (n_samples,)
        The measured values and their predictions. Pairs with a missing or infinite value are left out.

    Returns
    -------
    float
        The percentage, or NaN if the observed mean is 0.
    """
    return 100 * _ratio(bias(observed, predicted), observed.mean())


def score(observed: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """Compute all nine metrics.

    Parameters
    ----------
    observed, predicted : array-like of shape (n_samples,)
        The measured values and their predictions. Pairs with a missing or infinite value are left out.

    Returns
    -------
    dict of str to float
        Each metric's value, by name.

    Examples
    --------
    >>> score([1, 2, 3], [2, 3, 4])["rmse"]
    1.0
    """
    return {name: function(observed, predicted) for name, function in METRICS.items()}


class Moments(NamedTuple):
    """Terms that add up over rows, from whose means some metrics follow.

    A bootstrap sums them once per block, and then only adds up blocks. Callers subtract the observed mean from both
    series first, so that the squares keep their precision. A metric that uses them must not depend on that shift.
    """

    weight: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray
    observed_squared: np.ndarray
    predicted_squared: np.ndarray
    absolute_error: np.ndarray
    squared_error: np.ndarray


@dataclass(frozen=True)
class Metric:
    """A row of `METRIC_TABLE`: all that the package knows about one metric.

    Attributes
    ----------
    function
        Computes it from (observed, predicted).
    direction
        1 if higher is better, and −1 if lower is. None if it is not safe to search along, so that it ranks nothing.
    has_units
        Whether it is in the target's units, so that it cannot be averaged over targets.
    needs_true_zero
        Whether it divides by the observed mean, which says nothing on a log or logit scale.
    from_moments
        Computes it from the means of `Moments`. The block bootstrap reports the metrics that have this form.
    row_loss
        Picks from `Moments` the loss by which two models are compared row by row, if there is one.
    """

    function: MetricFunction
    direction: Literal[1, -1] | None = None
    has_units: bool = False
    needs_true_zero: bool = False
    from_moments: Callable[[Moments], np.ndarray] | None = None
    row_loss: Callable[[Moments], np.ndarray] | None = None


def _ccc_from_moments(means: Moments) -> np.ndarray:
    squared_error_by_chance = means.observed_squared + means.predicted_squared - 2 * means.observed * means.predicted
    with np.errstate(divide="ignore", invalid="ignore"):
        return 1 - means.squared_error / squared_error_by_chance


METRIC_TABLE: dict[str, Metric] = {
    "ccc": Metric(ccc, direction=1, from_moments=_ccc_from_moments),
    "r2": Metric(r2, direction=1),
    "mae": Metric(
        mae,
        direction=-1,
        has_units=True,
        from_moments=lambda means: means.absolute_error,
        row_loss=lambda terms: terms.absolute_error,
    ),
    "nse": Metric(nse, direction=1),
    "rmse": Metric(
        rmse,
        direction=-1,
        has_units=True,
        from_moments=lambda means: np.sqrt(means.squared_error),
        row_loss=lambda terms: terms.squared_error,
    ),
    "rpd": Metric(rpd, direction=1),
    "mqi": Metric(mqi, needs_true_zero=True),
    "bias": Metric(bias, has_units=True, from_moments=lambda means: means.predicted - means.observed),
    "bias_pct": Metric(bias_pct, needs_true_zero=True),
}

METRICS: dict[str, MetricFunction] = {name: metric.function for name, metric in METRIC_TABLE.items()}
