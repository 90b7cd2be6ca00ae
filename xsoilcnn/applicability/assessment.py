"""What the training rows say of a place: its DI, its density, and whether it is in the area of applicability."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from xsoilcnn._core.checks import as_names, require_known
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.applicability.distances import Neighbours

# Copies of this size reuse their memory, where a whole tile's would each get new pages.
VALUES_PER_SEARCH = 3_000_000
# What `Assessment` can tell of a place, by attribute.
MEASURES = {
    "di": "dissimilarity index",
    "aoa": "area of applicability",
    "lpd": "local point density: training points nearer than the threshold",
    "di_normalized": "dissimilarity index over its threshold",
    "di_predictor": "predictor that adds most to the dissimilarity index",
    "unseen_classes": "number of predictors whose class training never met",
}


class Assessment:
    """The `MEASURES` of raw (row, predictor) `centres`, each computed when first asked for."""

    def __init__(
        self, dissimilarity: Dissimilarity, centres: np.ndarray, with_density: bool = False, device: str = "cpu"
    ) -> None:
        self._core, self._centres, self._with_density, self._device = dissimilarity, centres, with_density, device

    @property
    def di(self) -> np.ndarray:
        return self._found.distance

    @property
    def aoa(self) -> np.ndarray:
        return self.within(self._core.threshold)

    @property
    def lpd(self) -> np.ndarray:
        return self._found.within

    @property
    def di_normalized(self) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(self.di == 0, 0, self.di / self._core.threshold)

    @property
    def di_predictor(self) -> np.ndarray:
        """An unseen class is the reason for being outside, whatever the distances."""
        by_distance = self._core.most_different(self._core.encoding.encode_table(self._centres), self._found.nearest)
        return np.where(self._unseen.any(axis=1), self._unseen.argmax(axis=1), by_distance)

    @property
    def unseen_classes(self) -> np.ndarray:
        return self._unseen.sum(axis=1)

    def within(self, threshold: float) -> np.ndarray:
        return (self.di <= threshold) & (self.unseen_classes == 0)

    @cached_property
    def _found(self) -> Neighbours:
        core = self._core
        parts = np.array_split(self._centres, 1 + self._centres.size // VALUES_PER_SEARCH)
        found = [core.compare(core.encoding.encode_table(part), self._with_density, self._device) for part in parts]
        return Neighbours(*map(np.concatenate, zip(*found, strict=True)))

    @cached_property
    def _unseen(self) -> np.ndarray:
        return self._core.encoding.find_unseen(self._centres) & (self._core.weights > 0)


def measure_names(bands: str | Iterable[str], lpd: bool) -> list[str]:
    names = list(dict.fromkeys([*as_names(bands), *(["lpd"] if lpd else [])]))
    require_known(names or [""], MEASURES, "band")
    return names
