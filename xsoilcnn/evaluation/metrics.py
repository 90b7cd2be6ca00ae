"""The nine metrics. Each takes (observed, predicted), uses their finite pairs, and is NaN under two pairs.

>>> round(ccc([1, 2, 3, 4], [2, 3, 4, 5]), 3), r2([1, 2, 3, 4], [2, 3, 4, 5]), bias([1, 2], [2, 3])
(0.714, 1.0, 1.0)
"""

import math
from collections.abc import Callable
from functools import wraps

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["METRICS", "bias", "bias_pct", "ccc", "mae", "mqi", "nse", "r2", "rmse", "rpd", "score"]

Metric = Callable[[ArrayLike, ArrayLike], float]
METRICS: dict[str, Metric] = {}


def _metric(formula: Callable[[np.ndarray, np.ndarray], float]) -> Metric:
    @wraps(formula)
    def on_finite_pairs(observed: ArrayLike, predicted: ArrayLike) -> float:
        observed, predicted = np.asarray(observed, np.float64), np.asarray(predicted, np.float64)
        if observed.shape != predicted.shape:
            raise ValueError(f"observed has shape {observed.shape} and predicted {predicted.shape}; they must pair.")
        finite = np.isfinite(observed) & np.isfinite(predicted)
        return float(formula(observed[finite], predicted[finite])) if finite.sum() >= 2 else math.nan

    METRICS[formula.__name__] = on_finite_pairs
    return on_finite_pairs


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


def _covariance(first: np.ndarray, second: np.ndarray) -> float:
    # Shifted by the first value, so that a constant series gives exactly 0.
    first, second = first - first[0], second - second[0]
    return float(np.mean((first - first.mean()) * (second - second.mean())))


@_metric
def ccc(observed: np.ndarray, predicted: np.ndarray) -> float:
    """Lin's concordance correlation coefficient, with moments divided by n."""
    spread = _covariance(observed, observed) + _covariance(predicted, predicted) + bias(observed, predicted) ** 2
    return _ratio(2 * _covariance(observed, predicted), spread)


@_metric
def r2(observed: np.ndarray, predicted: np.ndarray) -> float:
    """The squared Pearson correlation. For 1 − SSE/SST, which scikit-learn calls R², see `nse`."""
    variances = _covariance(observed, observed) * _covariance(predicted, predicted)
    return _ratio(_covariance(observed, predicted) ** 2, variances)


@_metric
def mae(observed: np.ndarray, predicted: np.ndarray) -> float:
    """The mean absolute error."""
    return np.abs(predicted - observed).mean()


@_metric
def nse(observed: np.ndarray, predicted: np.ndarray) -> float:
    """The Nash–Sutcliffe efficiency, 1 − SSE/SST: 0 for the mean, 1 for a perfect prediction."""
    return 1 - _ratio(rmse(observed, predicted) ** 2, _covariance(observed, observed))


@_metric
def rmse(observed: np.ndarray, predicted: np.ndarray) -> float:
    """The root mean squared error."""
    return math.sqrt(np.mean((predicted - observed) ** 2))


@_metric
def rpd(observed: np.ndarray, predicted: np.ndarray) -> float:
    """The ratio of performance to deviation: the observations' sample standard deviation over the RMSE."""
    return _ratio(observed.std(ddof=1), rmse(observed, predicted))


@_metric
def mqi(observed: np.ndarray, predicted: np.ndarray) -> float:
    """The model quality index, CCC · NSE / (MAE / mean). Two negative factors do not make it positive."""
    concordance, efficiency = ccc(observed, predicted), nse(observed, predicted)
    skill = math.copysign(concordance * efficiency, min(concordance, efficiency))
    return _ratio(skill, _ratio(mae(observed, predicted), observed.mean()))


@_metric
def bias(observed: np.ndarray, predicted: np.ndarray) -> float:
    """The mean of predicted − observed."""
    return (predicted - observed).mean()


@_metric
def bias_pct(observed: np.ndarray, predicted: np.ndarray) -> float:
    """The bias as a percentage of the observed mean."""
    return 100 * _ratio(bias(observed, predicted), observed.mean())


def score(observed: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """All nine metrics, by name."""
    return {name: metric(observed, predicted) for name, metric in METRICS.items()}
