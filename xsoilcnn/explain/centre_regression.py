"""Shifting a donor's neighbourhood so that it fits another row's centre cell.

Layers are smooth, so a donor's ring around a row's centre makes a step that no landscape has. A model that reads
slopes and contrasts fails there, even if the centre alone holds all that it knows.
"""

import math
from typing import NamedTuple

import numpy as np

from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.explain.data import ExplainData, with_gaps_of
from xsoilcnn.learners.inputs import Patches

# The slopes are estimated from at most this many of the explained rows, evenly spaced.
MAX_REGRESSION_ROWS = 400


class CentreRegression(NamedTuple):
    """The regression of each cell of a patch on the centre cell, channel by channel.

    Attributes
    ----------
    slopes
        From 0 to 1, of shape (window, window, n_channels).
    low, high
        The range of each channel.
    """

    slopes: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_data(cls, data: ExplainData, encoding: Encoding) -> "CentreRegression":
        """Fit the regressions by least squares, leaving out gaps."""
        step = math.ceil(data.n_rows / MAX_REGRESSION_ROWS)
        patches = Patches(data.source, data.coordinates, np.arange(0, data.n_rows, step), encoding)
        mean = patches.take(slice(None), 1).mean(axis=0)
        middle = data.window // 2

        shape = (data.window, data.window, patches.n_channels)
        sum_of_products = np.zeros(shape)
        sum_of_squares = np.zeros(shape)
        extremes = []
        for cells in patches.batches(data.window):
            has_value = cells != 0
            centres = (cells[:, None, None, middle, middle] - mean) * has_value
            sum_of_products += ((cells - mean) * centres).sum(axis=0)
            sum_of_squares += (centres**2).sum(axis=0)
            extremes += [cells.min(axis=(0, 1, 2)), cells.max(axis=(0, 1, 2))]
        slopes = sum_of_products / np.where(sum_of_squares > 0, sum_of_squares, 1)
        return cls(slopes.clip(0, 1).astype(np.float32), np.min(extremes, axis=0), np.max(extremes, axis=0))

    def shift_to_centres(self, donor_patches: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return what the centres of `cells` predict for each cell, plus the donors' residuals."""
        middle = cells.shape[1] // 2
        centre_difference = cells[:, middle, middle] - donor_patches[:, middle, middle]
        shifted = donor_patches + self.slopes * centre_difference[:, None, None]
        shifted.clip(self.low, self.high, out=shifted)
        return with_gaps_of(cells, shifted)
