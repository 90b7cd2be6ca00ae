"""Duan's (1983) smearing estimate: from a back-transformed median to a mean that may be summed."""

import numpy as np

from xsoilcnn.samples.transforms import Transform
from xsoilcnn.uncertainty.conformal import bound

MIN_RESIDUALS = 30


def smearing_factor(residuals: np.ndarray) -> float:
    """The mean of exp(observed − predicted), for residuals on a log scale."""
    return float(np.exp(residuals).mean())


def smear(median: np.ndarray, factor: float, transform: Transform, clamp: tuple[float, float]) -> np.ndarray:
    """exp(z) · factor, less 1 for log1p: a shift of log(factor) on the modelled scale."""
    return bound(median, float(np.log(factor)), transform, clamp)
