"""Predictions for altered patches, from which importance is computed.

The plain `Inspector` works for any family. A family's subclass may add gradients, or be faster.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.cube.tiles import central_slice
from xsoilcnn.learners.inputs import Patches, patch_means
from xsoilcnn.learners.protocol import Engine, Learner, Member

# The positions of some channels, and their new values, of shape (n_samples, side, side, n_changed).
Change = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Inspector:
    """One target of trained members, as a function of encoded patches that importance methods alter.

    A family names its subclass in `Learner.inspector`. Predictions are on the modelled scale. For a part of a
    composition, they are its logit against the other parts.

    Attributes
    ----------
    learner : Learner
        The configuration.
    members : sequence of Member
        What each seed learned.
    engine : Engine
        The learner's engine for those members.
    encoding : Encoding
        How the raw predictors became channels.
    n_targets : int
        The number of targets that the members predict.
    target : int
        The position of the target to explain.
    other_parts : tuple of int
        If the target is part of a composition, the positions of the other parts.
    has_gradients : bool
        A class attribute: whether it defines `gradients`.
    has_window_inputs : bool
        A class attribute: whether it defines `predict_window_from`.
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
        """Predict all targets.

        Parameters
        ----------
        cells : ndarray of shape (n_samples, side, side, n_channels)
            Encoded patches.
        coordinates : ndarray of shape (n_samples, 2)
            Their x and y.

        Returns
        -------
        ndarray of shape (n_members, n_samples, n_targets)
            The engine's predictions.
        """
        return self.engine.predict_patches(self._as_patches(cells, coordinates))

    def select_target(self, outputs: np.ndarray) -> np.ndarray:
        """Reduce predictions of all targets to those of the one to explain.

        Parameters
        ----------
        outputs : ndarray of shape (..., n_targets)
            The engine's predictions.

        Returns
        -------
        ndarray
            The target's values, or its logit if it is part of a composition. The last axis is gone.
        """
        values = outputs[..., self.target]
        if not self.other_parts:
            return values
        return values - np.logaddexp.reduce(outputs[..., self.other_parts], axis=-1)

    def predict(self, cells: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """Predict the target to explain.

        Parameters
        ----------
        cells : ndarray of shape (n_samples, side, side, n_channels)
            Encoded patches.
        coordinates : ndarray of shape (n_samples, 2)
            Their x and y.

        Returns
        -------
        ndarray of shape (n_members, n_samples)
            Each member's predictions.
        """
        return self.select_target(self.outputs(cells, coordinates))

    def condensed(self, cells: np.ndarray) -> np.ndarray:
        """Reduce patches to the values that the members read.

        No channel's values depend on another's. So the channels of several patches can be mixed in this form, where a
        window of 31 cells that is only averaged is one value and not 961.

        Parameters
        ----------
        cells : ndarray of shape (n_samples, side, side, n_channels)
            Encoded patches.

        Returns
        -------
        ndarray of shape (n_samples, n_values, n_channels)
            The cells that are read one by one, followed by the window means.
        """
        side, mean_windows = self.reads
        n_samples, width, _, n_channels = cells.shape
        inner = central_slice(width, side)
        values = cells[:, inner, inner].reshape(n_samples, side**2, n_channels)
        if not mean_windows:
            return values
        means = patch_means(np.ascontiguousarray(cells), mean_windows)
        return np.hstack([values, means.reshape(n_samples, len(mean_windows), n_channels)])

    def predict_condensed(self, values: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """Predict the target from condensed patches.

        Parameters
        ----------
        values : ndarray of shape (n_samples, n_values, n_channels)
            Patches in the form that `condensed` gives.
        coordinates : ndarray of shape (n_samples, 2)
            Their x and y.

        Returns
        -------
        ndarray of shape (n_members, n_samples)
            Each member's predictions.
        """
        side, mean_windows = self.reads
        n_samples = len(values)
        cells = values[:, : side**2].reshape(n_samples, side, side, -1)
        patches = self._as_patches(cells, coordinates)
        if mean_windows:
            means = np.ascontiguousarray(values[:, side**2 :].reshape(n_samples, -1))
            patches = replace(patches, known_means=(mean_windows, means))
        return self.select_target(self.engine.predict_patches(patches))

    def predict_changed(
        self, cells: np.ndarray, coordinates: np.ndarray, changes: Iterable[Change]
    ) -> Iterator[np.ndarray]:
        """Predict the target with each of several changes, one at a time.

        Parameters
        ----------
        cells : ndarray of shape (n_samples, side, side, n_channels)
            Encoded patches.
        coordinates : ndarray of shape (n_samples, 2)
            Their x and y.
        changes : iterable of tuple
            The positions of some channels, and their new values. A change leaves missing cells missing, and makes no
            others so.

        Yields
        ------
        ndarray of shape (n_members, n_samples)
            The predictions with one change.
        """
        original = self.condensed(cells)
        condensed_changes = ((channels, self.condensed(values)) for channels, values in changes)
        for _, changed in each_change(original, original.copy(), condensed_changes):
            yield self.predict_condensed(changed, coordinates)

    def gradients(self, cells: np.ndarray, path: tuple[np.ndarray, np.ndarray] | None = None) -> Iterator[np.ndarray]:
        """Differentiate the target with respect to the cells, if `has_gradients`.

        Members that have gradients do not read coordinates.

        Parameters
        ----------
        cells : ndarray of shape (n_samples, side, side, n_channels)
            Encoded patches.
        path : tuple of two ndarrays, optional
            The ends of a straight path that `cells` lie on. A family may smooth its gradients along it, as long as
            their integral stays the difference between the predictions at the ends.

        Returns
        -------
        iterator of ndarray
            Each member's gradient, in the shape of `cells`.
        """
        raise NotImplementedError

    def predict_window_from(
        self, cells: np.ndarray, coordinates: np.ndarray, donors: np.ndarray, window: int
    ) -> np.ndarray:
        """Predict the target with one window's input taken from other patches, if `has_window_inputs`.

        Parameters
        ----------
        cells : ndarray of shape (n_samples, side, side, n_channels)
            The encoded patches that all other windows read.
        coordinates : ndarray of shape (n_samples, 2)
            Their x and y.
        donors : ndarray of shape (n_samples, side, side, n_channels)
            The encoded patches that `window` reads.
        window : int
            One of the learner's windows.

        Returns
        -------
        ndarray of shape (n_members, n_samples)
            Each member's predictions.
        """
        raise NotImplementedError

    def internals(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """Return values from inside the model that tell how it combined its windows.

        Parameters
        ----------
        cells : ndarray of shape (n_samples, side, side, n_channels)
            Encoded patches.

        Returns
        -------
        dict of str to ndarray
            Arrays of shape (n_members, n_samples), by name. Empty by default.
        """
        return {}

    def _as_patches(self, cells: np.ndarray, coordinates: np.ndarray) -> Patches:
        """Wrap encoded cells so that an engine takes them."""
        encoding = _AlreadyEncoded(self.encoding.predictors, self.encoding.channels, self.encoding.classes)
        return Patches(np.moveaxis(cells, -1, 1), coordinates, np.arange(len(cells)), encoding)


@dataclass(frozen=True)
class _AlreadyEncoded(Encoding):
    """An encoding that changes no value, so that an engine can get what no raster holds, such as a mix of classes."""

    def encode(self, raw: np.ndarray, rows: np.ndarray | None = None, margin: int = 0) -> np.ndarray:
        selected = slice(None) if rows is None else rows
        inner = slice(margin, raw.shape[-1] - margin)
        return np.ascontiguousarray(np.moveaxis(raw, 1, -1)[selected, inner, inner])


def each_change(cells: np.ndarray, copy: np.ndarray, changes: Iterable[Change]) -> Iterator[Change]:
    """Apply each change to a `copy` of `cells`, yield its channels and the copy, and undo it before the next."""
    for channels, values in changes:
        copy[..., channels] = values
        yield channels, copy
        copy[..., channels] = cells[..., channels]
