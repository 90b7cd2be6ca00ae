"""The error that kriging leaves in the mean over a region: the variance of ordinary block kriging.

For each region the profiles are gathered into a few hundred groups, small near the region and large far from it, and
the region is kriged from the groups' means. So the work does not grow with the survey. Means tell a little less than
their profiles do, which can only widen an interval.
"""

import heapq
from functools import cached_property
from itertools import count

import numpy as np
from scipy.linalg import solve

from xsoilcnn._core.compute import kernel
from xsoilcnn.uncertainty.block_moments import BlockMoments, block_sums
from xsoilcnn.uncertainty.variogram import Variogram

MAX_GROUPS = 300
# Groups are about equally small out to this share of the region's radius from it, and grow with distance beyond.
NEAR_SHARE = 0.25
# Gaussian structures without a nugget would make a field that a few profiles tell exactly.
MIN_NUGGET_SHARE = 0.01


class KrigedField:
    """A stationary random field of unknown mean, less its kriging from `profiles` of shape (n_profiles, n_axes)."""

    def __init__(self, variogram: Variogram, profiles: np.ndarray) -> None:
        self._sills = variogram.sills
        self._ranges = variogram.ranges
        self._nugget = max(variogram.nugget, MIN_NUGGET_SHARE * variogram.sills.sum())
        self._survey = _ProfileGroup(profiles)

    def variance(self, sums: np.ndarray) -> float:
        """Return the variance of the mean over a region, from the `block_sums` of its cells."""
        if not self._nugget:
            return 0.0
        region = BlockMoments(sums)
        spread = BlockMoments(sums.sum(axis=0, keepdims=True)).spreads.item()
        groups = _groups_around(self._survey, region.centres, NEAR_SHARE**2 * spread)
        among_groups = groups.covariance_matrix(self._nugget, self._sills, self._ranges)
        with_region = region.weights @ region.covariances(groups, self._sills, self._ranges)
        right_sides = np.column_stack([with_region, np.ones(len(with_region))])
        weights, weights_of_mean = solve(among_groups, right_sides, assume_a="sym").T
        simple_variance = region.variance(self._nugget, self._sills, self._ranges) - weights @ with_region
        # The weight that the profiles leave goes to the field's mean, which is itself estimated from them.
        return max(simple_variance, 0) + (1 - weights.sum()) ** 2 / weights_of_mean.sum()


class _ProfileGroup:
    """Some profiles that lie together. Its halves are made when a region first needs them, and kept for the next."""

    def __init__(self, points: np.ndarray) -> None:
        self._points = points
        self.sums = block_sums(np.zeros(len(points), np.int64), 1, np.ones(len(points)), points)[0]
        self.centre = points.mean(axis=0)
        # Measured from one of the points, the spread of repeats at one place is exactly 0.
        self.spread = float((points - points[0]).var(axis=0).sum())

    @cached_property
    def halves(self) -> tuple["_ProfileGroup", "_ProfileGroup"]:
        """The two sides of a cut through the middle of its longest side, which soon sets a lone profile apart."""
        offsets = self._points - self._points.min(axis=0)
        along = offsets[:, offsets.max(axis=0).argmax()]
        is_below = along <= along.max() / 2
        return _ProfileGroup(self._points[is_below]), _ProfileGroup(self._points[~is_below])


def _groups_around(survey: _ProfileGroup, centres: np.ndarray, squared_margin: float) -> BlockMoments:
    """Halve, time after time, the group that looks largest from the nearest of a region's block `centres`."""
    order = count()
    queue = [(-survey.spread, next(order), survey)]
    while len(queue) < MAX_GROUPS and queue[0][-1].spread > 0:
        _, _, largest = heapq.heappop(queue)
        for half in largest.halves:
            squared_distance = _least_squared_distance(half.centre, centres) + squared_margin
            apparent_size = half.spread / max(squared_distance, 1e-12)
            heapq.heappush(queue, (-apparent_size, next(order), half))
    return BlockMoments(np.array([group.sums for _, _, group in queue]))


@kernel
def _least_squared_distance(point: np.ndarray, others: np.ndarray) -> float:
    least = np.inf
    for other in range(len(others)):
        squared_distance = 0.0
        for axis in range(len(point)):
            squared_distance += (point[axis] - others[other, axis]) ** 2
        least = min(least, squared_distance)
    return least
