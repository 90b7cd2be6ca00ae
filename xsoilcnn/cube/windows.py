"""The parts of a patch: its centre, its smaller windows and its rings."""

import numpy as np


def central(side: int, window: int) -> slice:
    """The `window` cells in the middle of a `side`.

    >>> central(9, 3)
    slice(3, 6, None)
    """
    return slice((side - window) // 2, (side + window) // 2)


def centre_cells(raw: np.ndarray) -> np.ndarray:
    """A view of (n, predictor, y, x) patches as the (n, predictor) values of their centres."""
    return raw[:, :, raw.shape[2] // 2, raw.shape[3] // 2]


def ring_numbers(window: int) -> np.ndarray:
    """Each cell's distance from the centre, in rings.

    >>> ring_numbers(5)[1].tolist()
    [2, 1, 1, 1, 2]
    """
    return np.abs(np.indices((window, window)) - window // 2).max(axis=0)
