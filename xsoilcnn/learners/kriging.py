"""A smooth surface through residuals, by simple kriging of their means in grid squares.

The covariance is 1 / √(1 + d²/range²), which falls fast nearby and slowly far off, so that no one scale
must be found. It is valid on the sphere's chords too, and costs no exponential for each mapped cell.
"""

from typing import NamedTuple

import numpy as np

from xsoilcnn._core.compute import summing_kernel
from xsoilcnn._core.groups import number_groups

MAX_KNOTS = 400
RANGE = 0.1  # as a share of the knots' spread
# Variances, in sills: that of one residual, and what the residuals of one square have in common.
NUGGET, SHARED_NUGGET = 2.0, 0.2


class Surface(NamedTuple):
    """`knots` are (axis, knot), in ranges from `origin`; `scale` is one over the range."""

    origin: np.ndarray
    scale: np.ndarray
    knots: np.ndarray
    weights: np.ndarray

    @classmethod
    def through(cls, places: np.ndarray, residuals: np.ndarray) -> "Surface":
        """Fit `residuals` at (row, 3) `places`."""
        square = _squares(places)
        counts = np.bincount(square)
        knots, origin = np.array([np.bincount(square, axis) / counts for axis in places.T]), places.mean(axis=0)
        scale = 1 / (RANGE * np.sqrt(knots.var(axis=1).sum()) or 1.0)
        knots = (knots - origin[:, None]) * scale
        covariance = 1 / np.sqrt(1 + np.square(knots[:, :, None] - knots[:, None]).sum(axis=0))
        covariance += np.diag(NUGGET / counts + SHARED_NUGGET)
        weights = _solve(covariance, np.bincount(square, residuals) / counts)
        return cls(origin, np.array([scale]), knots.astype(np.float32), weights.astype(np.float32))

    def check(self) -> None:
        """The kernel does not check its indices, and these arrays may come from a file."""
        if self.knots.shape != (3, *self.weights.shape) or self.weights.ndim != 1:
            raise ValueError("The kriged surface's arrays do not fit together. Save the model again.")

    def at(self, places: np.ndarray) -> np.ndarray:
        return _sum_over_knots(((places - self.origin) * self.scale).astype(np.float32), self.knots, self.weights)


def _squares(places: np.ndarray) -> np.ndarray:
    """Number the squares of the finest grid that leaves at most `MAX_KNOTS` of them occupied."""
    offsets = places - places.min(axis=0)
    fine, coarse = -12.0, 1.0
    for _ in range(7):
        middle = (fine + coarse) / 2
        too_many = number_groups(*np.floor(offsets / ((offsets.max() or 1) * 2**middle)).T).max() >= MAX_KNOTS
        fine, coarse = (middle, coarse) if too_many else (fine, middle)
    return number_groups(*np.floor(offsets / ((offsets.max() or 1) * 2**coarse)).T)


@summing_kernel
def _solve(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    """By Cholesky's method, in place. LAPACK would start threads, and its result would depend on their number."""
    for i in range(len(values)):
        row = matrix[i]
        for j in range(i + 1):
            other, rest = matrix[j], row[j]
            for k in range(j):
                rest -= row[k] * other[k]
            row[j] = rest / other[j] if j < i else np.sqrt(rest)
        for k in range(i):
            values[i] -= row[k] * values[k]
        values[i] /= row[i]
    for i in range(len(values) - 1, -1, -1):
        values[i] /= matrix[i, i]
        for k in range(i):
            values[k] -= matrix[i, k] * values[i]
    return values


@summing_kernel
def _sum_over_knots(places: np.ndarray, knots: np.ndarray, weights: np.ndarray) -> np.ndarray:
    surface, xs, ys, zs = np.empty(len(places), np.float32), knots[0], knots[1], knots[2]
    for i in range(len(places)):
        x, y, z, total = places[i, 0], places[i, 1], places[i, 2], np.float32(0)
        for k in range(len(weights)):
            dx, dy, dz = x - xs[k], y - ys[k], z - zs[k]
            total += weights[k] / np.sqrt(np.float32(1) + dx * dx + dy * dy + dz * dz)
        surface[i] = total
    return surface
