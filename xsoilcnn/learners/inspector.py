"""Asking trained members about altered patches. Any family can be asked, and one may answer more, or faster."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.cube.tiles import central
from xsoilcnn.learners.inputs import Patches, patch_means
from xsoilcnn.learners.protocol import Engine, Learner, Member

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
    For a part of a composition they are its logit, against the `other_parts`.
    """

    has_gradients: ClassVar[bool] = False
    has_window_inputs: ClassVar[bool] = False

    learner: Learner
    members: Sequence[Member]
    engine: Engine
    encoding: Encoding
    n_targets: int
    target: int
    other_parts: tuple[int, ...] = ()

    @property
    def reads(self) -> tuple[int, tuple[int, ...]]:
        """The side of the patch whose cells the members read one by one, and the windows that they only average."""
        return self.learner.used_windows[-1], ()

    def outputs(self, cells: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """(member, row, target), as the engine gives them."""
        return self.engine.predict_patches(self._as_patches(cells, coordinates))

    def of_target(self, outputs: np.ndarray) -> np.ndarray:
        own = outputs[..., self.target]
        return own - np.logaddexp.reduce(outputs[..., self.other_parts], axis=-1) if self.other_parts else own

    def predict(self, cells: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        return self.of_target(self.outputs(cells, coordinates))

    def condensed(self, cells: np.ndarray) -> np.ndarray:
        """(row, value, channel): all that the members read of each channel, which no other channel affects.

        So channels of several patches can be mixed in this form, where a 31-cell window is one value and not 961.
        """
        (side, windows), (rows, width, _, channels) = self.reads, cells.shape
        inner = central(width, side)
        values = cells[:, inner, inner].reshape(rows, side**2, channels)
        if not windows:
            return values
        means = patch_means(np.ascontiguousarray(cells), windows)
        return np.hstack([values, means.reshape(rows, len(windows), channels)])

    def predict_condensed(self, values: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        (side, windows), rows = self.reads, len(values)
        patches = self._as_patches(values[:, : side**2].reshape(rows, side, side, -1), coordinates)
        means = (windows, np.ascontiguousarray(values[:, side**2 :].reshape(rows, -1))) if windows else None
        return self.of_target(self.engine.predict_patches(replace(patches, known_means=means)))

    def predict_changed(
        self, cells: np.ndarray, coordinates: np.ndarray, changes: Iterable[Change]
    ) -> Iterator[np.ndarray]:
        """Predict `cells` with each of `changes` alone. A change leaves filled cells filled, and fills no others."""
        own = self.condensed(cells)
        changes = ((channels, self.condensed(values)) for channels, values in changes)
        for _, changed in each_change(own, own.copy(), changes):
            yield self.predict_condensed(changed, coordinates)

    def gradients(self, cells: np.ndarray, path: tuple[np.ndarray, np.ndarray] | None = None) -> Iterator[np.ndarray]:
        """With `has_gradients`: each member's, in the shape of `cells`. Such members do not read coordinates.

        Given the ends of the straight `path` that `cells` lie on, a family may smooth its gradients along it, as
        long as their integral stays the difference between the ends' predictions.
        """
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
