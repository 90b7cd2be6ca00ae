"""Tables from patches and tiles, and the base of the families that learn from them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from xsoilcnn._core.checks import as_names, as_windows, require_known
from xsoilcnn.learners.inputs import Patches, Tile, cell_means
from xsoilcnn.learners.inspector import Inspector
from xsoilcnn.learners.protocol import Engine, Learner, Member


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


FEATURES = ("centre", "window_mean")
VALUES_PER_TABLE = 2**22

# From a (row, feature) table to (member, row, target).
TablePredictor = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class TabularLearner(Learner):
    """A family that sees each window's mean, but not how values are arranged in it.

    Parameters
    ----------
    features
        "centre" for the cell's own values, "window_mean" for their means over each window, or both.
    windows
        The windows to average over. By default, all that the samples hold.
    """

    features: tuple[str, ...] = field(default=FEATURES, kw_only=True)
    windows: tuple[int, ...] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        features = as_names(self.features)
        require_known(features or [""], FEATURES, "feature")
        self._set_fields(
            features=tuple(name for name in FEATURES if name in features),
            windows=None if self.windows is None else as_windows(self.windows),
        )

    @property
    def used_windows(self) -> tuple[int, ...]:
        """Window 1 stands for the centre."""
        if "window_mean" not in self.features:
            return (1,)
        if self.windows is None:
            return ()
        return tuple(sorted({1, *self.windows})) if "centre" in self.features else self.windows

    def adapted(self, windows: tuple[int, ...]) -> Self:
        return replace(self, windows=(self.windows or windows) if "window_mean" in self.features else (1,))

    def table(self, patches: Patches) -> np.ndarray:
        """(row, feature): every channel's mean over the first window, then over the second, and so on."""
        return patches.means(self.used_windows)

    def engine(self, members: Sequence[Member], n_channels: int, n_targets: int) -> Engine:
        return TabularEngine(self, self.predictor(members, n_channels * len(self.used_windows), n_targets))

    def inspector(self) -> type:
        return TabularInspector

    @abstractmethod
    def predictor(self, members: Sequence[Member], n_features: int, n_targets: int) -> TablePredictor: ...


class TabularEngine(Engine):
    def __init__(self, learner: TabularLearner, predict: TablePredictor) -> None:
        self._learner, self._predict = learner, predict

    def predict_patches(self, patches: Patches) -> np.ndarray:
        return self._predict(self._learner.table(patches))

    def predict_tile(self, tile: Tile) -> np.ndarray:
        sizes, cells = self._learner.used_windows, np.argwhere(tile.valid)
        parts = np.array_split(cells, 1 + len(cells) * len(sizes) * tile.channels.shape[2] // VALUES_PER_TABLE)
        tables = (cell_means(tile.channels, part, sizes, tile.halo) for part in parts)
        return np.concatenate([self._predict(table) for table in tables], axis=1)


def measured_rows(table: np.ndarray, targets: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each target, the rows of `table` where it was measured, and its values there."""
    return [(table[~np.isnan(values)], values[~np.isnan(values)]) for values in targets.T]
