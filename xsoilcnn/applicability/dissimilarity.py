"""The dissimilarity index (DI) and local point density (LPD), as in Meyer and Pebesma (2021) and CAST 1.1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from xsoilcnn._core.workers import Caching
from xsoilcnn.applicability.distances import Neighbours, Reference, mean_pairwise_distance
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.folds.plan import Fold


@dataclass(frozen=True, eq=False)
class Dissimilarity(Caching):
    """Distance to the nearest training row, in units of the mean distance between training rows.

    Attributes
    ----------
    reference
        The training rows' encoded centre cells, as (row, channel).
    weights
        One per predictor. They multiply its channels, after each is standardised.
    folds
        (train, validation) positions in `reference`. Without any, a row is compared with all that differ from it.
    train_di
        Each reference row's DI against its fold's training rows; NaN if it never validates.
    """

    encoding: Encoding
    reference: np.ndarray
    weights: np.ndarray
    folds: tuple[Fold, ...]
    mean_distance: float
    train_di: np.ndarray

    @classmethod
    def fit(
        cls, encoding: Encoding, reference: np.ndarray, weights: np.ndarray, folds: Sequence[Fold]
    ) -> "Dissimilarity":
        unscaled = cls(encoding, reference, weights, (), 1.0, np.empty(0))
        unit = mean_pairwise_distance(unscaled._scaled)
        if not unit > 0:
            raise ValueError("The training rows do not differ in any predictor that has a weight.")
        return replace(unscaled, mean_distance=unit).with_folds(folds)

    def with_folds(self, folds: Sequence[Fold]) -> "Dissimilarity":
        """The same DI, with the threshold that other folds earn."""
        folded = replace(self, folds=tuple(folds))
        return replace(folded, train_di=folded._across_folds(0.0)[0])

    @cached_property
    def threshold(self) -> float:
        """The largest DI that is inside the area of applicability."""
        return threshold_of(self.train_di[~np.isnan(self.train_di)])

    @cached_property
    def train_lpd(self) -> np.ndarray:
        return self._across_folds(self.threshold)[1]

    @cached_property
    def training_values(self) -> dict[str, np.ndarray]:
        """By name, in raw numbers: each categorical predictor's classes, and the ends of any other's range."""
        predictors = self.encoding.predictors
        values = {p.name: np.array(codes) for p, codes in zip(predictors, self.encoding.classes, strict=True) if codes}
        ends = np.array([self.reference.min(axis=0), self.reference.max(axis=0)], np.float64)
        for channel, encoded in zip(self.encoding.channels, ends.T, strict=True):
            if channel.code is None:
                values[predictors[channel.predictor].name] = encoded * channel.scale + channel.mean
        return values

    def compare(self, channels: np.ndarray, with_density: bool, device: str = "cpu") -> Neighbours:
        """For encoded (row, channel) values: the DI, the nearest reference row, and the LPD if asked for."""
        radius = self.threshold if with_density else 0.0
        reference = self._references.setdefault(device, Reference(self._scaled, device))
        return reference.search(channels * self._factors, self.mean_distance, radius)

    def most_different(self, channels: np.ndarray, nearest: np.ndarray) -> np.ndarray:
        """The position of the predictor that adds most to each row's distance from its `nearest`."""
        squares = np.square(channels * self._factors - self._scaled[nearest], dtype=np.float64)
        owners, starts = np.unique([channel.predictor for channel in self.encoding.channels], return_index=True)
        return owners[np.add.reduceat(squares, starts, axis=1).argmax(axis=1)]

    @cached_property
    def _factors(self) -> np.ndarray:
        weights = self.weights[[channel.predictor for channel in self.encoding.channels]]
        return (weights / self.reference.std(axis=0, ddof=1, dtype=np.float64)).astype(np.float32)

    @cached_property
    def _scaled(self) -> np.ndarray:
        return self.reference * self._factors

    @cached_property
    def _references(self) -> dict[str, Reference]:
        return {}

    def _across_folds(self, radius: float) -> np.ndarray:
        """(DI, LPD) of each reference row."""
        result, everyone = np.full((2, len(self.reference)), np.nan), slice(None)
        for train, held in self.folds or [(everyone, everyone)]:
            found = Reference(self._scaled[train]).search(
                self._scaled[held], self.mean_distance, radius, not self.folds
            )
            result[:, held] = found.distance, found.within
        return result


def threshold_of(training_di: np.ndarray) -> float:
    """The upper fence of a boxplot, but no more than the largest value.

    >>> threshold_of(np.arange(1.0, 10)), threshold_of(np.array([1, 2, 3, 4, 5, 6, 7, 8, 30]))
    (9.0, 13.0)
    """
    first, third = np.quantile(training_di, [0.25, 0.75])
    return float(min(third + 1.5 * (third - first), training_di.max()))
