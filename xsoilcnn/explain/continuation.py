"""Another row's neighbourhood, moved to fit a row's own centre cell.

Layers are smooth, so a donor's ring round a row's centre makes a step that no landscape has. A model that reads
slopes and contrasts fails there, even if the centre alone holds all that it knows.
"""

from typing import NamedTuple

import numpy as np

from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.explain.study import Study, with_gaps_of
from xsoilcnn.learners.protocol import Patches

MOST_ROWS = 400


class Continuation(NamedTuple):
    """The (y, x, channel) `slopes` of each cell on the centre, and each channel's range."""

    slopes: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, study: Study, encoding: Encoding) -> "Continuation":
        rows, middle = np.arange(0, study.n_rows, -(-study.n_rows // MOST_ROWS)), study.window // 2
        patches = Patches(study.raw, study.coordinates, rows, encoding)
        mean = patches.take(slice(None), 1).mean(axis=0)
        products, squares = np.zeros((2, study.window, study.window, patches.n_channels))
        extremes = []
        for cells in patches.batches(study.window):
            centres = (cells[:, None, None, middle, middle] - mean) * (cells != 0)
            products += ((cells - mean) * centres).sum(axis=0)
            squares += (centres**2).sum(axis=0)
            extremes += [cells.min(axis=(0, 1, 2)), cells.max(axis=(0, 1, 2))]
        slopes = (products / np.where(squares > 0, squares, 1)).clip(0, 1).astype(np.float32)
        return cls(slopes, np.min(extremes, axis=0), np.max(extremes, axis=0))

    def fitted(self, donated: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """What the centres of `cells` imply, plus whatever of `donated` its own centres do not imply."""
        middle = cells.shape[1] // 2
        moved = donated + self.slopes * (cells[:, middle, middle] - donated[:, middle, middle])[:, None, None]
        return with_gaps_of(cells, moved.clip(self.low, self.high, out=moved))
