"""The kriged surface of a stack in model formats 1 and 2, which is only ever read.

It is a weighted sum of the covariances 1 / √(1 + d²/range²) with up to 400 knots.
"""

from typing import NamedTuple

import numpy as np

from xsoilcnn._core.compute import summing_kernel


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

    def check(self) -> None:
        """Refuse arrays that do not fit together. They may come from a file, and the kernel checks no index."""
        if self.knots.shape != (3, *self.weights.shape) or self.weights.ndim != 1:
            raise ValueError("The kriged surface's arrays do not fit together. Save the model again.")

    def at(self, places: np.ndarray) -> np.ndarray:
        """Return the surface's values at `places` of shape (n_samples, 3)."""
        in_ranges = ((places - self.origin) * self.scale).astype(np.float32)
        return _sum_over_knots(in_ranges, self.knots, self.weights)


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
