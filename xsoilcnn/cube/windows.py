"""The middle of a patch."""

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
