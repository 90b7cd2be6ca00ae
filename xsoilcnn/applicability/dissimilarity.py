"""The dissimilarity index (DI) and local point density (LPD), as in Meyer and Pebesma (2021) and CAST 1.1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from xsoilcnn._core.workers import Caching
from xsoilcnn.applicability.distances import Neighbours, NeighbourSearch, mean_pairwise_distance
from xsoilcnn.cube.encoding import LIMIT_MARGIN_RATIO, Encoding
from xsoilcnn.folds.plan import Fold


@dataclass(frozen=True, eq=False)
class Dissimilarity(Caching):
    """The distance to the nearest training row, in units of the mean distance between training rows.

    Attributes
    ----------
    encoding : Encoding
        Converts raw predictors into channels.
    reference : ndarray of shape (n_rows, n_channels)
        The training rows' encoded centre cells.
    weights : ndarray of shape (n_predictors,)
        Each multiplies its predictor's channels, after these are standardised.
    folds : tuple of (train, validation)
        Positions in `reference`. Without any, a row is compared with all that differ from it.
    mean_distance : float
        The mean distance between reference rows, which is the DI's unit.
    train_di : ndarray of shape (n_rows,)
        Each reference row's DI against its fold's training rows; NaN if it never validates.
    has_given_weights : bool
        Whether the weights are a user's. A model's own leave some checks on the predictors that they play down.
    """

    encoding: Encoding
    reference: np.ndarray
    weights: np.ndarray
    folds: tuple[Fold, ...]
    mean_distance: float
    train_di: np.ndarray
    has_given_weights: bool = False

    @classmethod
    def fit(
        cls, encoding: Encoding, reference: np.ndarray, weights: np.ndarray, folds: Sequence[Fold]
    ) -> "Dissimilarity":
        """Measure the mean distance between the reference rows, and then each row's DI across the folds."""
        unfitted = cls(encoding, reference, weights, folds=(), mean_distance=1.0, train_di=np.empty(0))
        mean_distance = mean_pairwise_distance(unfitted._scaled_reference) if len(unfitted._weighted_channels) else 0
        if not mean_distance > 0:
            raise ValueError("The training rows do not differ in any predictor that has a weight.")
        return replace(unfitted, mean_distance=mean_distance).with_folds(folds)

    def with_folds(self, folds: Sequence[Fold]) -> "Dissimilarity":
        """Return the same DI, with the threshold that other folds give."""
        refolded = replace(self, folds=tuple(folds))
        train_di, _ = refolded._cross_validate(radius=0.0)
        return replace(refolded, train_di=train_di)

    @cached_property
    def threshold(self) -> float:
        """The largest DI that is inside the area of applicability."""
        return aoa_threshold(self.train_di[~np.isnan(self.train_di)])

    @cached_property
    def train_lpd(self) -> np.ndarray:
        """Each reference row's LPD among its fold's training rows; NaN if it never validates."""
        _, train_lpd = self._cross_validate(radius=self.threshold)
        return train_lpd

    @cached_property
    def training_values(self) -> dict[str, np.ndarray]:
        """The raw values met in training, by predictor: its classes, or else the two ends of its range."""
        predictors = self.encoding.predictors
        values = {
            predictor.name: np.array(codes)
            for predictor, codes in zip(predictors, self.encoding.classes, strict=True)
            if codes
        }
        encoded_ranges = np.array([self.reference.min(axis=0), self.reference.max(axis=0)], np.float64).T
        for channel, encoded_range in zip(self.encoding.channels, encoded_ranges, strict=True):
            if channel.code is None:
                values[predictors[channel.predictor].name] = encoded_range * channel.scale + channel.mean
        return values

    def find_unseen(self, centres: np.ndarray) -> np.ndarray:
        """Mark the raw (n_places, n_predictors) classes that training never met. A user's weight of 0 hides them."""
        is_unseen = self.encoding.find_unseen(centres)
        if self.has_given_weights:
            return is_unseen & (self.weights > 0)
        return is_unseen

    def find_extreme(self, centres: np.ndarray) -> np.ndarray:
        """Mark the raw (n_places, n_predictors) values that lie several training ranges beyond those of training.

        A model reads a layer however small its weight, and such a value can spoil the prediction. With equal weights
        the DI shows that, and with a user's weights the DI alone decides.
        """
        if self.has_given_weights or self.weights.min() == self.weights.max():
            return np.zeros(centres.shape, bool)
        lower, upper = self._limits
        return (centres < lower) | (centres > upper)

    def find_neighbours(self, centres: np.ndarray, with_density: bool, device: str = "cpu") -> Neighbours:
        """Return the DI, the nearest reference row and, if asked for, the LPD.

        `centres` holds raw values of shape (n_places, n_predictors).
        """
        radius = self.threshold if with_density else 0.0
        search = self._search_by_device.setdefault(device, NeighbourSearch(self._scaled_reference, device))
        return search.query(self._scale(centres), unit=self.mean_distance, radius=radius)

    def most_different_predictor(self, centres: np.ndarray, nearest: np.ndarray) -> np.ndarray:
        """Return the position of the predictor that adds most to each place's distance from its `nearest` row."""
        squares = np.square(self._scale(centres) - self._scaled_reference[nearest], dtype=np.float64)
        predictor_of_channel = [channel.predictor for channel in self._weighted_encoding.channels]
        predictors, first_channels = np.unique(predictor_of_channel, return_index=True)
        squares_by_predictor = np.add.reduceat(squares, first_channels, axis=1)
        return predictors[squares_by_predictor.argmax(axis=1)]

    @cached_property
    def _limits(self) -> np.ndarray:
        """The lowest and the highest raw value that is not extreme, of shape (2, n_predictors)."""
        limits = []
        for predictor in self.encoding.predictors:
            if predictor.type == "continuous":
                lowest, highest = self.training_values[predictor.name]
                margin = LIMIT_MARGIN_RATIO * (highest - lowest)
                limits.append((lowest - margin, highest + margin))
            else:
                limits.append((-np.inf, np.inf))
        return np.array(limits, np.float32).T

    def _scale(self, centres: np.ndarray) -> np.ndarray:
        """Convert raw values to the space in which distances are measured."""
        return self._weighted_encoding.encode_table(centres) * self._channel_factors

    @cached_property
    def _weighted_channels(self) -> np.ndarray:
        """The positions of the channels that have a weight. The others are neither encoded nor searched."""
        return np.flatnonzero(self.weights[[channel.predictor for channel in self.encoding.channels]])

    @cached_property
    def _weighted_encoding(self) -> Encoding:
        channels = tuple(self.encoding.channels[position] for position in self._weighted_channels)
        return replace(self.encoding, channels=channels)

    @cached_property
    def _channel_factors(self) -> np.ndarray:
        """The factor that standardises and weights each of the weighted channels."""
        weights = self.weights[[channel.predictor for channel in self._weighted_encoding.channels]]
        spreads = self.reference.std(axis=0, ddof=1, dtype=np.float64)
        return (weights / spreads[self._weighted_channels]).astype(np.float32)

    @cached_property
    def _scaled_reference(self) -> np.ndarray:
        return self.reference.take(self._weighted_channels, axis=1) * self._channel_factors

    @cached_property
    def _search_by_device(self) -> dict[str, NeighbourSearch]:
        return {}

    def _cross_validate(self, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each reference row's DI, and its count of rows within `radius`, among its fold's training rows."""
        di = np.full(len(self.reference), np.nan)
        lpd = np.full(len(self.reference), np.nan)
        all_against_all = [(slice(None), slice(None))]
        for train, validation in self.folds or all_against_all:
            search = NeighbourSearch(self._scaled_reference[train])
            neighbours = search.query(
                self._scaled_reference[validation],
                unit=self.mean_distance,
                radius=radius,
                skip_identical=not self.folds,
            )
            di[validation] = neighbours.distance
            lpd[validation] = neighbours.n_within
        return di, lpd


def aoa_threshold(train_di: np.ndarray) -> float:
    """Return the upper fence of a boxplot, but no more than the largest value.

    >>> aoa_threshold(np.arange(1.0, 10)), aoa_threshold(np.array([1, 2, 3, 4, 5, 6, 7, 8, 30]))
    (9.0, 13.0)
    """
    q1, q3 = np.quantile(train_di, [0.25, 0.75])
    return float(min(q3 + 1.5 * (q3 - q1), train_di.max()))
