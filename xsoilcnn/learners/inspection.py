"""Asking trained members about altered patches. Any family can be asked, and one may answer more, or faster."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.learners.protocol import Engine, Learner, Member, Patches

# Some channels, and their new (row, y, x, channel) values.
Change = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _AlreadyEncoded(Encoding):
    """Lets channels that no raster could hold, such as a mix of classes, reach an engine as `Patches`."""

    def encode(self, raw: np.ndarray, rows: np.ndarray | None = None, margin: int = 0) -> np.ndarray:
        side = slice(margin, raw.shape[-1] - margin)
        return np.ascontiguousarray(np.moveaxis(raw, 1, -1)[slice(None) if rows is None else rows, side, side])


@dataclass(frozen=True, eq=False)
class Inspector:
    """One target of trained members, as a function of encoded (row, y, x, channel) `cells` at their `coordinates`.

    Results are (member, row), on the modelled scale. A family names its subclass in `Learner.inspector`.
    """

    has_gradients: ClassVar[bool] = False
    has_window_inputs: ClassVar[bool] = False

    learner: Learner
    members: Sequence[Member]
    engine: Engine
    encoding: Encoding
    n_targets: int
    target: int

    def predict(self, cells: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        return self.engine.predict_patches(self._as_patches(cells, coordinates))[..., self.target]

    def predict_changed(
        self, cells: np.ndarray, coordinates: np.ndarray, changes: Iterable[Change]
    ) -> Iterator[np.ndarray]:
        """Predict `cells` with each of `changes` alone. A change leaves filled cells filled, and fills no others."""
        for _, changed in each_change(cells, cells.copy(), changes):
            yield self.predict(changed, coordinates)

    def gradients(self, cells: np.ndarray) -> Iterator[np.ndarray]:
        """With `has_gradients`: each member's, in the shape of `cells`. Such members do not read coordinates."""
        raise NotImplementedError

    def predict_window_from(
        self, cells: np.ndarray, coordinates: np.ndarray, donors: np.ndarray, window: int
    ) -> np.ndarray:
        """With `has_window_inputs`: predict with `window` reading `donors`, and the other windows `cells`."""
        raise NotImplementedError

    def internals(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """By name, (member, row) values that tell how the windows were combined."""
        return {}

    def _as_patches(self, cells: np.ndarray, coordinates: np.ndarray) -> Patches:
        encoding = _AlreadyEncoded(self.encoding.predictors, self.encoding.channels, self.encoding.classes)
        return Patches(np.moveaxis(cells, -1, 1), coordinates, np.arange(len(cells)), encoding)


def each_change(cells: np.ndarray, copy: np.ndarray, changes: Iterable[Change]) -> Iterator[Change]:
    """Yield each change's channels with `copy`, which holds that change until the next is asked for."""
    for channels, values in changes:
        copy[..., channels] = values
        yield channels, copy
        copy[..., channels] = cells[..., channels]
