"""Variances and covariances of weighted means of a random field, over any number of points.

The points are gathered into a few hundred blocks, each described by a row of sums. Sums add up across chunks, and give
each block's weight, centre and spread. A block then counts as a Gaussian cloud of points, and between two such clouds
the mean of a Gaussian covariance has a closed form.
"""

import numpy as np

from xsoilcnn._core.compute import kernel

# The columns of `block_sums`: the weights, their squares, the weighted squared distances from the origin, and from
# `COORDINATES` on, the weighted coordinates.
WEIGHT, SQUARED_WEIGHT, SQUARED_RADIUS, COORDINATES = range(4)
# Beyond four ranges, a Gaussian covariance is below 1e-6 of its sill.
MAX_SQUARED_RANGES = 16


@kernel
def block_sums(block_of_point: np.ndarray, n_blocks: int, weights: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sum `points`, of shape (n_points, n_axes), into a row for each block. Those whose weight is NaN are left out."""
    sums = np.zeros((n_blocks, COORDINATES + points.shape[1]))
    for point, block in enumerate(block_of_point):
        weight = weights[point]
        if not np.isnan(weight):
            sums[block, WEIGHT] += weight
            sums[block, SQUARED_WEIGHT] += weight**2
            for axis in range(points.shape[1]):
                sums[block, SQUARED_RADIUS] += weight * points[point, axis] ** 2
                sums[block, COORDINATES + axis] += weight * points[point, axis]
    return sums


class BlockMoments:
    """The blocks of a weighted mean, from their `block_sums`.

    Attributes
    ----------
    weights, squared_weights
        Each block's sums of its points' weights and of their squares, once all weights are scaled to sum to 1.
    centres
        Each block's weighted centre, of shape (n_blocks, n_axes).
    spreads
        The mean squared distance of each block's points from its centre.
    """

    def __init__(self, sums: np.ndarray) -> None:
        sums = sums[sums[:, WEIGHT] > 0]
        weights = sums[:, WEIGHT]
        self.weights = weights / weights.sum()
        self.squared_weights = sums[:, SQUARED_WEIGHT] / weights.sum() ** 2
        self.centres = sums[:, COORDINATES:] / weights[:, None]
        self.spreads = np.maximum(sums[:, SQUARED_RADIUS] / weights - (self.centres**2).sum(axis=1), 0)

    def covariance(self, other: "BlockMoments", sills: np.ndarray, ranges: np.ndarray) -> float:
        """Return the covariance of two weighted means of errors that are at different points."""
        return float(self.weights @ self.covariances(other, sills, ranges) @ other.weights)

    def covariances(self, other: "BlockMoments", sills: np.ndarray, ranges: np.ndarray) -> np.ndarray:
        """Return the covariance of each block's mean with that of each of the `other` blocks, at different points."""
        return _cloud_covariances(self.centres, self.spreads, other.centres, other.spreads, sills, ranges**2, False)

    def variance(self, nugget: float, sills: np.ndarray, ranges: np.ndarray) -> float:
        """Return the variance of the weighted mean of the errors."""
        return float(self.weights @ self.covariance_matrix(nugget, sills, ranges) @ self.weights)

    def covariance_matrix(self, nugget: float, sills: np.ndarray, ranges: np.ndarray) -> np.ndarray:
        """Return the covariances of the blocks' means with each other."""
        matrix = _cloud_covariances(self.centres, self.spreads, self.centres, self.spreads, sills, ranges**2, True)
        # A cloud treats all pairs within a block alike. In truth a cell's pair with itself has the whole sill, and
        # pairs of two distinct cells lie further apart than the average pair.
        own_pairs_share = self.squared_weights / self.weights**2
        distinct_pairs_share = np.maximum(1 - own_pairs_share, 1e-12)
        distinct_spreads = self.spreads / distinct_pairs_share
        between_distinct = 1 / (1 + 2 * distinct_spreads[:, None] / ranges**2) @ sills
        np.fill_diagonal(matrix, own_pairs_share * (nugget + sills.sum()) + distinct_pairs_share * between_distinct)
        return matrix


@kernel
def _cloud_covariances(
    centres: np.ndarray,
    spreads: np.ndarray,
    other_centres: np.ndarray,
    other_spreads: np.ndarray,
    sills: np.ndarray,
    squared_ranges: np.ndarray,
    is_symmetric: bool,
) -> np.ndarray:
    """Return the covariances of all pairs of clouds, summed over the structures. If symmetric, without the diagonal."""
    covariances = np.zeros((len(centres), len(other_centres)))
    for i in range(len(centres)):
        for j in range(i if is_symmetric else len(other_centres)):
            squared_distance = 0.0
            for axis in range(centres.shape[1]):
                squared_distance += (centres[i, axis] - other_centres[j, axis]) ** 2
            covariance = 0.0
            for k in range(len(sills)):
                # Averaging over two clouds lengthens a structure's range and lowers its sill.
                widened = squared_ranges[k] + spreads[i] + other_spreads[j]
                if squared_distance < MAX_SQUARED_RANGES * widened:
                    covariance += sills[k] * squared_ranges[k] / widened * np.exp(-squared_distance / widened)
            covariances[i, j] = covariance
            if is_symmetric:
                covariances[j, i] = covariance
    return covariances
