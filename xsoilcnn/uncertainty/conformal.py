"""Conformal prediction intervals (Lei et al. 2018), scored on the modelled scale."""

import math
from fractions import Fraction

import numpy as np

from xsoilcnn._kernel import kernel
from xsoilcnn.samples.transforms import Transform, forward, inverse


def points_needed(level: Fraction) -> int:
    """The fewest residuals that give a finite interval at `level`."""
    return math.ceil(level / (1 - level))


def half_width(residuals: np.ndarray, level: Fraction) -> float:
    """The absolute residual of rank ceil((n + 1) · level), or infinity if there are too few.

    >>> half_width(np.arange(1.0, 10), Fraction(9, 10)), half_width(np.arange(1.0, 9), Fraction(9, 10))
    (9.0, inf)
    """
    rank = math.ceil((len(residuals) + 1) * level)
    return float(np.sort(np.abs(residuals))[rank - 1]) if rank <= len(residuals) else math.inf


def bound(median: np.ndarray, shift: float, transform: Transform, clamp: tuple[float, float]) -> np.ndarray:
    """Move native predictions by `shift` on the modelled scale, so a log target gets a skewed interval."""
    return _bound(median, shift, transform.code, *map(float, clamp))


@kernel
def _bound(median: np.ndarray, shift: float, code: int, lower: float, upper: float) -> np.ndarray:
    result = np.empty_like(median)
    for row in range(len(median)):
        result[row] = min(max(inverse(forward(median[row], code) + shift, code), lower), upper)
    return result
