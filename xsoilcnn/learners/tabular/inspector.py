"""What a family that learns from a table can tell beyond its predictions."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from xsoilcnn.learners.inspection import Inspector

if TYPE_CHECKING:
    from xsoilcnn.learners.tabular.features import TablePredictor, TabularLearner


class TabularInspector(Inspector):
    has_window_inputs = True

    learner: "TabularLearner"

    @property
    def reads(self) -> tuple[int, tuple[int, ...]]:
        return 1, self.learner.used_windows

    def predict_window_from(
        self, cells: np.ndarray, coordinates: np.ndarray, donors: np.ndarray, window: int
    ) -> np.ndarray:
        own, other = (self.learner.table(self._as_patches(part, coordinates)) for part in (cells, donors))
        swapped = np.repeat(np.equal(self.learner.used_windows, window), cells.shape[-1])
        return self.of_target(self._predictor(np.where(swapped, other, own)))

    @property
    def n_features(self) -> int:
        return len(self.encoding.channels) * len(self.learner.used_windows)

    @cached_property
    def _predictor(self) -> "TablePredictor":
        return self.learner.predictor(self.members, self.n_features, self.n_targets)
