"""A smooth surface through residuals, by simple kriging of their means in grid squares.

The covariance is 1 / √(1 + d²/range²). It falls fast nearby and slowly far off, so no single scale has to be
estimated. It is valid on the sphere's chords too, and it costs no exponential for each mapped cell.
"""

from typing import NamedTuple

import numpy as np

from xsoilcnn._core.compute import summing_kernel
from xsoilcnn._core.groups import number_groups

# Every mapped cell sums over all knots, so this bounds the time to map.
MAX_KNOTS = 400
# The range of the covariance, as a share of the knots' spread.
RANGE = 0.1
# Variances, in sills: that of one residual, and what the residuals of one square have in common.
NUGGET = 2.0
SHARED_NUGGET = 0.2


class Surface(NamedTuple):
    """A kriged surface, as a weighted sum of covariances with its knots.

    Attributes
    ----------
    origin : ndarray of shape (3,)
        The mean of the training places.
    scale : ndarray of shape (1,)
        One over the range.
    knots : ndarray of shape (3, n_knots)
        The mean place in each occupied square, in ranges from `origin`.
    weights : ndarray of shape (n_knots,)
        The factor of each knot's covariance.
    """

    origin: np.ndarray
    scale: np.ndarray
    knots: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_residuals(cls, places: np.ndarray, residuals: np.ndarray) -> "Surface":
        """Fit a surface to `residuals` at `places` of shape (n_samples, 3)."""
        square_of_row = _assign_squares(places)
        counts = np.bincount(square_of_row)
        knots = np.array([np.bincount(square_of_row, axis) / counts for axis in places.T])
        mean_residuals = np.bincount(square_of_row, residuals) / counts

        origin = places.mean(axis=0)
        covariance_range = RANGE * np.sqrt(knots.var(axis=1).sum())
        scale = 1 / covariance_range if covariance_range else 1.0
        knots = (knots - origin[:, None]) * scale

        squared_distances = np.square(knots[:, :, None] - knots[:, None]).sum(axis=0)
        covariance = 1 / np.sqrt(1 + squared_distances)
        covariance += np.diag(NUGGET / counts + SHARED_NUGGET)
        weights = _solve_in_place(covariance, mean_residuals)
        return cls(origin, np.array([scale]), knots.astype(np.float32), weights.astype(np.float32))

    def scaled(self, factor: float) -> "Surface":
        """Return this surface multiplied by `factor`."""
        return self._replace(weights=self.weights * np.float32(factor))

    def check(self) -> None:
        """Refuse arrays that do not fit together. They may come from a file, and the kernel checks no index."""
        if self.knots.shape != (3, *self.weights.shape) or self.weights.ndim != 1:
            raise ValueError("The kriged surface's arrays do not fit together. Save the model again.")

    def at(self, places: np.ndarray) -> np.ndarray:
        """Return the surface's values at `places` of shape (n_samples, 3)."""
        in_ranges = ((places - self.origin) * self.scale).astype(np.float32)
        return _sum_over_knots(in_ranges, self.knots, self.weights)


def _assign_squares(places: np.ndarray) -> np.ndarray:
    """Number each place's square, in about the finest grid that leaves at most `MAX_KNOTS` squares occupied."""
    offsets = places - places.min(axis=0)
    extent = offsets.max() or 1

    def squares(exponent: float) -> np.ndarray:
        side = extent * 2**exponent
        return number_groups(*np.floor(offsets / side).T)

    # Bisect the exponent.
    too_fine = -12.0
    coarse_enough = 1.0
    for _ in range(7):
        middle = (too_fine + coarse_enough) / 2
        if squares(middle).max() >= MAX_KNOTS:
            too_fine = middle
        else:
            coarse_enough = middle
    return squares(coarse_enough)


@summing_kernel
def _solve_in_place(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Solve a positive definite system by Cholesky's method, overwriting both arguments.

    LAPACK would start threads, and its result would depend on their number.
    """
    # Factorise row by row, and substitute forwards on the way.
    for i in range(len(values)):
        row = matrix[i]
        for j in range(i + 1):
            earlier_row = matrix[j]
            remainder = row[j]
            for k in range(j):
                remainder -= row[k] * earlier_row[k]
            row[j] = remainder / earlier_row[j] if j < i else np.sqrt(remainder)
        for k in range(i):
            values[i] -= row[k] * values[k]
        values[i] /= row[i]
    # Substitute backwards.
    for i in range(len(values) - 1, -1, -1):
        values[i] /= matrix[i, i]
        for k in range(i):
            values[k] -= matrix[i, k] * values[i]
    return values


@summing_kernel
def _sum_over_knots(places: np.ndarray, knots: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sum of each place's covariances with the knots."""
    surface = np.empty(len(places), np.float32)
    knot_x = knots[0]
    knot_y = knots[1]
    knot_z = knots[2]
    for i in range(len(places)):
        x = places[i, 0]
        y = places[i, 1]
        z = places[i, 2]
        total = np.float32(0)
        for k in range(len(weights)):
            dx = x - knot_x[k]
            dy = y - knot_y[k]
            dz = z - knot_z[k]
            total += weights[k] / np.sqrt(np.float32(1) + dx * dx + dy * dy + dz * dz)
        surface[i] = total
    return surface
