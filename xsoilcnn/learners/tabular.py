"""The base of the families that learn from a table of centre values and window means."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from xsoilcnn._core.checks import as_names, as_windows, require_known
from xsoilcnn.learners.inputs import Patches, Tile, cell_means
from xsoilcnn.learners.inspector import Inspector
from xsoilcnn.learners.protocol import Engine, Learner, Member

FEATURES = ("centre", "window_mean")
# A tile is predicted in tables of about this many values, to bound the memory.
VALUES_PER_TABLE = 2**22

# Takes a table of shape (n_samples, n_features). Returns predictions of shape (n_members, n_samples, n_targets).
TablePredictor = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class TabularLearner(Learner):
    """The base of a family that sees each window's mean, but not how values are arranged in the window.

    A subclass sets `family` and defines two methods. ``fit(patches, targets, groups, seed)`` learns from
    ``self.table(patches)`` and returns a `Member`. ``predictor(members, n_features, n_targets)`` returns a function
    from such a table to predictions of shape (n_members, n_samples, n_targets). This class makes the same table for the
    cells of a map, so there is no `Engine` to write. A subclass with a ``__post_init__`` must call this one's.

    Parameters
    ----------
    features : str or tuple of str, default ("centre", "window_mean")
        "centre" for the cell's own values, "window_mean" for their means over each window, or both.
    windows : int or tuple of int, optional
        The windows to average over. By default, all that the samples hold.

    Examples
    --------
    The mean of the nearest training rows:

    >>> from dataclasses import dataclass
    >>> import numpy as np
    >>> from scipy.spatial import KDTree
    >>> import xsoilcnn as xs
    >>> @dataclass(frozen=True)
    ... class Neighbours(xs.TabularLearner):
    ...     family = "neighbours"
    ...     is_random = False
    ...
    ...     k: int = 5
    ...
    ...     def fit(self, patches, targets, groups, seed):
    ...         return xs.Member(seed, {"table": self.table(patches), "targets": targets})
    ...
    ...     def predictor(self, members, n_features, n_targets):
    ...         trees = [KDTree(member.arrays["table"]) for member in members]
    ...
    ...         def predict(table):
    ...             predictions = []
    ...             for tree, member in zip(trees, members):
    ...                 _, nearest = tree.query(table, range(1, self.k + 1))
    ...                 predictions.append(np.nanmean(member.arrays["targets"][nearest], axis=1))
    ...             return np.array(predictions)
    ...
    ...         return predict
    >>> cube, profiles = xs.example_landscape(48, 200)
    >>> cube.dsm.fit(profiles, "soc_stock", model=Neighbours(k=8), windows=3).windows
    (1, 3)
    """

    features: tuple[str, ...] = field(default=FEATURES, kw_only=True)
    windows: tuple[int, ...] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        features = as_names(self.features)
        # An empty list is refused as an unknown name, since that message lists the choices.
        require_known(features or [""], FEATURES, "feature")
        self._set_fields(
            features=tuple(name for name in FEATURES if name in features),
            windows=None if self.windows is None else as_windows(self.windows),
        )

    def table(self, patches: Patches) -> np.ndarray:
        """Return the features of some patches.

        Parameters
        ----------
        patches : Patches
            The rows to describe.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            Every channel's float32 mean over the first of `used_windows`, then over the second, and so on. Continuous
            predictors are centred and scaled, and nothing is NaN.
        """
        return patches.means(self.used_windows)

    @abstractmethod
    def predictor(self, members: Sequence[Member], n_features: int, n_targets: int) -> TablePredictor:
        """Make trained members ready to predict tables.

        Parameters
        ----------
        members : sequence of Member
            What `fit` returned for each seed.
        n_features : int
            The number of columns in `table`.
        n_targets : int
            The number of targets.

        Returns
        -------
        callable
            A function from a table of shape (n_samples, n_features) to predictions on the modelled scale, of shape
            (n_members, n_samples, n_targets). Several threads may call it at once.
        """

    @property
    def used_windows(self) -> tuple[int, ...]:
        if "window_mean" not in self.features:
            return (1,)
        if self.windows is None:
            return ()
        if "centre" in self.features:
            return tuple(sorted({1, *self.windows}))
        return self.windows

    @property
    def mean_windows(self) -> tuple[int, ...]:
        return self.used_windows

    @property
    def cell_window(self) -> int:
        return 1

    def adapted(self, windows: tuple[int, ...]) -> Self:
        if "window_mean" not in self.features:
            return replace(self, windows=(1,))
        return replace(self, windows=self.windows or windows)

    def engine(self, members: Sequence[Member], n_channels: int, n_targets: int) -> Engine:
        n_features = n_channels * len(self.used_windows)
        return TabularEngine(self, self.predictor(members, n_features, n_targets))

    def inspector(self) -> type:
        return TabularInspector


class TabularEngine(Engine):
    """An engine that makes the table of patches or of a tile, and hands it to a family's predictor."""

    def __init__(self, learner: TabularLearner, predict: TablePredictor) -> None:
        self._learner = learner
        self._predict = predict

    def predict_patches(self, patches: Patches) -> np.ndarray:
        return self._predict(self._learner.table(patches))

    def predict_tile(self, tile: Tile) -> np.ndarray:
        windows = self._learner.used_windows
        cells = np.argwhere(tile.valid)
        n_values = len(cells) * len(windows) * tile.channels.shape[2]
        batches = np.array_split(cells, 1 + n_values // VALUES_PER_TABLE)
        predictions = [self._predict(cell_means(tile.channels, batch, windows, tile.halo)) for batch in batches]
        return np.concatenate(predictions, axis=1)


class TabularInspector(Inspector):
    """An inspector that works on the window means, and can take each window's from another row."""

    has_window_inputs = True

    learner: TabularLearner

    @property
    def reads(self) -> tuple[int, tuple[int, ...]]:
        return self.learner.cell_window, self.learner.mean_windows

    def predict_window_from(
        self, cells: np.ndarray, coordinates: np.ndarray, donors: np.ndarray, window: int
    ) -> np.ndarray:
        table = self.learner.table(self._as_patches(cells, coordinates))
        donor_table = self.learner.table(self._as_patches(donors, coordinates))
        is_donated = np.repeat(np.equal(self.learner.used_windows, window), cells.shape[-1])
        return self.select_target(self._predictor(np.where(is_donated, donor_table, table)))

    @cached_property
    def _predictor(self) -> TablePredictor:
        n_features = len(self.encoding.channels) * len(self.learner.used_windows)
        return self.learner.predictor(self.members, n_features, self.n_targets)


def measured_rows(table: np.ndarray, targets: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each target, the rows of `table` where it was measured, and its values there."""
    for values in targets.T:
        is_measured = ~np.isnan(values)
        yield table[is_measured], values[is_measured]
