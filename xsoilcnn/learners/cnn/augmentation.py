"""Random changes to training patches that should not change the prediction."""

from functools import cache

import numpy as np


def turn_randomly(patches: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give each of the (n, y, x, channel) patches one of the eight rotations and reflections."""
    n, window = patches.shape[:2]
    cells = _symmetries(window)[rng.integers(8, size=n)] + window**2 * np.arange(n)[:, None]
    return patches.reshape(n * window**2, -1).take(cells, axis=0).reshape(patches.shape)


@cache
def _symmetries(window: int) -> np.ndarray:
    cells = np.arange(window**2).reshape(window, window)
    return np.array([np.rot90(side, turns).ravel() for side in (cells, cells.T) for turns in range(4)])
