"""The variance of a weighted mean of correlated errors over any number of cells, from a few hundred lumps of them.

A lump is a row of sums over its cells: the weights, their squares, the weighted squared distances from the origin,
and the weighted coordinates. Sums add up across chunks, and give each lump's centre and spread. Between two
Gaussian clouds, the mean of a Gaussian covariance has a closed form.
"""

import numpy as np

from xsoilcnn._kernel import kernel

WEIGHT, SQUARED_WEIGHT, SQUARED_RADIUS, COORDINATES = range(4)


@kernel
def lump(members: np.ndarray, count: int, weights: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sum (point, axis) `points` into `count` lumps, leaving out those whose weight is NaN."""
    sums = np.zeros((count, COORDINATES + points.shape[1]))
    for i, own in enumerate(members):
        if not np.isnan(weights[i]):
            sums[own, WEIGHT] += weights[i]
            sums[own, SQUARED_WEIGHT] += weights[i] ** 2
            for axis in range(points.shape[1]):
                sums[own, SQUARED_RADIUS] += weights[i] * points[i, axis] ** 2
                sums[own, COORDINATES + axis] += weights[i] * points[i, axis]
    return sums


class Cloud:
    """Lumps whose weights are scaled to sum to 1."""

    def __init__(self, lumps: np.ndarray) -> None:
        lumps = lumps[lumps[:, WEIGHT] > 0]
        weights = lumps[:, WEIGHT]
        self.centres = lumps[:, COORDINATES:] / weights[:, None]
        # The mean squared distance from the centre.
        self.spreads = np.maximum(lumps[:, SQUARED_RADIUS] / weights - (self.centres**2).sum(axis=1), 0)
        self.weights, self.squares = weights / weights.sum(), lumps[:, SQUARED_WEIGHT] / weights.sum() ** 2

    def covariance(self, other: "Cloud", sills: np.ndarray, ranges: np.ndarray) -> float:
        """Between the two weighted means, of errors at different points."""
        sides = self.weights, self.centres, self.spreads, other.weights, other.centres, other.spreads
        return _between(*sides, sills, ranges**2) if len(sills) else 0.0

    def variance(self, nugget: float, sills: np.ndarray, ranges: np.ndarray) -> float:
        """Of the weighted mean."""
        # Within a lump, a cell's pair with itself has the whole sill, and pairs of two cells lie further apart.
        distinct = np.maximum(self.weights**2 - self.squares, 1e-300)
        blurred, apart = (
            1 / (1 + 2 * spreads[:, None] / ranges**2) @ sills
            for spreads in (self.spreads, self.spreads * np.minimum(self.weights**2 / distinct, 1e12))
        )
        within = self.squares * (nugget + sills.sum()) + distinct * apart - self.weights**2 * blurred
        return self.covariance(self, sills, ranges) + float(within.sum())


@kernel
def _between(
    weights: np.ndarray,
    centres: np.ndarray,
    spreads: np.ndarray,
    other_weights: np.ndarray,
    other_centres: np.ndarray,
    other_spreads: np.ndarray,
    sills: np.ndarray,
    squared_ranges: np.ndarray,
) -> float:
    total = 0.0
    for i in range(len(weights)):
        for j in range(len(other_weights)):
            squared = 0.0
            for axis in range(centres.shape[1]):
                squared += (centres[i, axis] - other_centres[j, axis]) ** 2
            for k in range(len(sills)):
                widened = squared_ranges[k] + spreads[i] + other_spreads[j]
                if squared < 16 * widened:
                    mean = sills[k] * squared_ranges[k] / widened * np.exp(-squared / widened)
                    total += weights[i] * other_weights[j] * mean
    return total
