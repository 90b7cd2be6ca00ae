"""A stack's weights, from out-of-fold predictions.

Few, clustered rows give noisy weights. So each is a least-squares slope, drawn towards a prior by its
standard error over whole groups.
"""

import numpy as np

# Mean, sd, and largest value. Kriging may exceed 1, because residuals of training rows are too small.
NETWORK_PRIOR = 0.5, 0.2, 1.0
KRIGING_PRIOR = 0.0, 2.0, 2.0


def network_weight(observed: np.ndarray, network: np.ndarray, forest: np.ndarray, groups: np.ndarray) -> float:
    """The network's share of the blend. The forest has the rest."""
    return _drawn_towards(*NETWORK_PRIOR, *_slope(network - forest, observed - forest, groups))


def kriging_weight(residuals: np.ndarray, kriged: np.ndarray, groups: np.ndarray) -> float:
    """0 unless the kriged surface leans the way of the held-out `residuals`, by more than a standard error."""
    slope, error = _slope(kriged, residuals, groups)
    return _drawn_towards(*KRIGING_PRIOR, slope, error) if slope > error else 0.0


def _slope(x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Through the origin, with its standard error."""
    labels, members = np.unique(groups, return_inverse=True)
    squares = np.square(x).sum()
    if len(labels) < 2 or not squares > 0:
        return 0.0, np.inf
    slope = (x * y).sum() / squares
    by_group = np.bincount(members, x * (y - slope * x))
    return slope, np.sqrt(np.square(by_group).sum() * len(labels) / (len(labels) - 1)) / squares


def _drawn_towards(mean: float, sd: float, largest: float, slope: float, error: float) -> float:
    return float(np.clip(mean + (slope - mean) * sd**2 / (sd**2 + error**2), 0, largest))
