"""The dissimilarity index (DI) and the area of applicability (Meyer and Pebesma 2021)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from xsoilcnn.uncertainty.distances import mean_pairwise_distance, nearest_distances


@dataclass(frozen=True, eq=False)
class Dissimilarity:
    """Distance to the nearest training row, in units of the mean distance between training rows.

    Attributes
    ----------
    reference
        The training rows' encoded centre cells, as (row, channel).
    factors
        What each channel is multiplied by: one over its standard deviation, for dummies too.
    threshold
        The largest DI that counts as inside the area of applicability.
    """

    reference: np.ndarray
    factors: np.ndarray
    mean_distance: float
    threshold: float

    @classmethod
    def fit(
        cls, channels: np.ndarray, rows: np.ndarray, folds: Iterable[tuple[np.ndarray, np.ndarray]]
    ) -> "Dissimilarity":
        """Take `rows` of `channels` as the reference, and the threshold from what `folds` had to bridge."""
        factors = (1 / channels[rows].std(axis=0, ddof=1, dtype=np.float64)).astype(np.float32)
        scaled = channels * factors
        unit = mean_pairwise_distance(scaled[rows])
        held_out = np.concatenate([nearest_distances(scaled[held], scaled[train]) for train, held in folds])
        return cls(channels[rows], factors, unit, threshold_of(held_out / unit))

    def index(self, channels: np.ndarray) -> np.ndarray:
        """The DI of encoded (row, channel) values."""
        return nearest_distances(channels * self.factors, self.reference * self.factors) / self.mean_distance


def threshold_of(training_di: np.ndarray) -> float:
    """The upper fence of a boxplot, but no more than the largest value.

    >>> threshold_of(np.arange(1.0, 10)), threshold_of(np.array([1, 2, 3, 4, 5, 6, 7, 8, 30]))
    (9.0, 13.0)
    """
    first, third = np.quantile(training_di, [0.25, 0.75])
    return float(min(third + 1.5 * (third - first), training_di.max()))
