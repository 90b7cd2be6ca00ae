"""Proper scores of intervals and quantiles, row by row. Lower is better (Gneiting and Raftery 2007)."""

import numpy as np


def interval_score(observed: np.ndarray, lower: np.ndarray, upper: np.ndarray, level: float) -> np.ndarray:
    """Return each interval's width, plus 2 / (1 − level) times the distance by which it misses."""
    miss = np.maximum(lower - observed, 0) + np.maximum(observed - upper, 0)
    return upper - lower + 2 * miss / (1 - level)


def pinball_loss(observed: np.ndarray, quantiles: np.ndarray, probability: float | np.ndarray) -> np.ndarray:
    """Return the loss of each predicted quantile, whose expectation is least for the true quantile.

    >>> pinball_loss(np.array([0.0, 3.0]), np.array([1.0, 1.0]), 0.75)
    array([0.25, 1.5 ])
    """
    excess = observed - quantiles
    return np.maximum(probability * excess, (probability - 1) * excess)
