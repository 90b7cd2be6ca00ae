"""The dissimilarity index, the area of applicability and related measures, for new places."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from xsoilcnn._core.checks import as_names, require_known
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.applicability.distances import Neighbours

# Copies of this size reuse their memory, where a whole tile's would each get new pages.
VALUES_PER_SEARCH = 3_000_000
# The properties of `Assessment` that can be asked for as bands, with their descriptions.
MEASURES = {
    "di": "dissimilarity index",
    "aoa": "area of applicability",
    "lpd": "local point density: training points nearer than the threshold",
    "di_normalized": "dissimilarity index over its threshold",
    "di_predictor": "predictor that adds most to the dissimilarity index",
    "unseen_classes": "number of predictors whose class training never met",
}


class Assessment:
    """The `MEASURES` of some places, each of shape (n_places,) and computed when first asked for.

    Parameters
    ----------
    centres : ndarray of shape (n_places, n_predictors)
        The raw predictors at each place.
    with_density : bool
        Whether to count near training rows. Without it, `lpd` is 0.
    """

    def __init__(
        self, dissimilarity: Dissimilarity, centres: np.ndarray, with_density: bool = False, device: str = "cpu"
    ) -> None:
        self._dissimilarity = dissimilarity
        self._centres = centres
        self._with_density = with_density
        self._device = device

    @property
    def di(self) -> np.ndarray:
        return self._neighbours.distance

    @property
    def aoa(self) -> np.ndarray:
        return self.is_applicable(self._dissimilarity.threshold)

    @property
    def lpd(self) -> np.ndarray:
        return self._neighbours.n_within

    @property
    def di_normalized(self) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(self.di == 0, 0, self.di / self._dissimilarity.threshold)

    @property
    def di_predictor(self) -> np.ndarray:
        most_different = self._dissimilarity.most_different_predictor(self._centres, self._neighbours.nearest)
        # An unseen class or an extreme value is the reason for being outside, whatever the distances.
        return np.where(self._is_foreign.any(axis=1), self._is_foreign.argmax(axis=1), most_different)

    @property
    def unseen_classes(self) -> np.ndarray:
        return self._is_unseen.sum(axis=1)

    def is_applicable(self, threshold: float) -> np.ndarray:
        """Mark the places whose DI is at most `threshold`, and that have no unseen class or extreme value."""
        return (self.di <= threshold) & ~self._is_foreign.any(axis=1)

    @cached_property
    def _neighbours(self) -> Neighbours:
        n_batches = 1 + self._centres.size // VALUES_PER_SEARCH
        batches = [
            self._dissimilarity.find_neighbours(centres, self._with_density, self._device)
            for centres in np.array_split(self._centres, n_batches)
        ]
        return Neighbours(
            distance=np.concatenate([batch.distance for batch in batches]),
            nearest=np.concatenate([batch.nearest for batch in batches]),
            n_within=np.concatenate([batch.n_within for batch in batches]),
        )

    @cached_property
    def _is_unseen(self) -> np.ndarray:
        """Whether each place has a class that training never met, by predictor."""
        return self._dissimilarity.find_unseen(self._centres)

    @cached_property
    def _is_foreign(self) -> np.ndarray:
        """Whether each place has an unseen class or an extreme value, by predictor."""
        return self._is_unseen | self._dissimilarity.find_extreme(self._centres)


def measure_names(bands: str | Iterable[str], lpd: bool) -> list[str]:
    """Return the distinct `MEASURES` that the ``bands=`` and ``lpd=`` arguments ask for."""
    requested = list(as_names(bands))
    if lpd:
        requested.append("lpd")
    names = list(dict.fromkeys(requested))
    # An empty request is refused too, with the list of known bands.
    require_known(names or [""], MEASURES, "band")
    return names
