"""The random forest, and extremely randomised trees on a cell's context."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer
from xsoilcnn.learners.inputs import Patches, context_windows
from xsoilcnn.learners.protocol import Member, map_cost
from xsoilcnn.learners.tabular import TablePredictor, TabularLearner, measured_rows
from xsoilcnn.learners.trees import Trees, grow_trees

# This bounds the size of a context forest, and the time to map with it.
MAX_ROWS_PER_TREE = 20_000


@dataclass(frozen=True)
class RandomForest(TabularLearner):
    """A random forest on centre values and window means, with one forest for each target.

    Parameters
    ----------
    n_estimators : int, default 500
        The number of trees for each seed.
    max_features : float, default 1/3
        The share of the features that each split chooses from.
    min_samples_leaf : int, default 5
        The fewest rows in a leaf.
    features : str or tuple of str, default ("centre", "window_mean")
        "centre" for the cell's own values, "window_mean" for their means over each window, or both.
    windows : int or tuple of int, optional
        The windows to average over. By default, all that the samples hold.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3)
    >>> samples.dsm.train(xs.RandomForest(20), n_seeds=1).finalize(seeds=1).windows
    (1, 3)
    """

    family: ClassVar[str] = "rf"

    n_estimators: int = 500
    max_features: float = 1 / 3
    min_samples_leaf: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        max_features = as_float("max_features", self.max_features, allow_zero=False)
        if max_features > 1:
            raise ValueError(f"max_features is a share of the features, up to 1, not {self.max_features}.")
        self._set_fields(
            n_estimators=as_integer("n_estimators", self.n_estimators),
            max_features=max_features,
            min_samples_leaf=as_integer("min_samples_leaf", self.min_samples_leaf),
        )

    def search_space(self, windows: tuple[int, ...], n_train: int) -> dict[str, list[Any]]:
        return {"max_features": [1 / 3, 0.1, 0.5, 0.05, 0.75, 0.2, 1.0], "min_samples_leaf": [5, 20, 1, 10]}

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        rng = np.random.default_rng(seed)
        features = self._expand(self.table(patches))
        forests = [self._grow(table, values, rng) for table, values in measured_rows(features, targets)]
        arrays = {}
        for target, trees in enumerate(forests):
            arrays.update({f"{target}.{name}": values for name, values in trees._asdict().items()})
        info = {
            "complexity": sum(len(trees.value) for trees in forests),
            "map_cost": map_cost(tree_steps=sum(trees.steps_per_row for trees in forests)),
        }
        return Member(seed, arrays, info)

    def predictor(self, members: Sequence[Member], n_features: int, n_targets: int) -> TablePredictor:
        by_member = [[Trees(**member.part(str(target)).arrays) for target in range(n_targets)] for member in members]
        n_expanded = self._expand(np.zeros((1, n_features))).shape[1]
        for trees in chain.from_iterable(by_member):
            trees.check(n_expanded)

        def predict(table: np.ndarray) -> np.ndarray:
            features = self._expand(table)
            return np.array([np.column_stack([trees.predict(features) for trees in forests]) for forests in by_member])

        return predict

    def _expand(self, table: np.ndarray) -> np.ndarray:
        """Return the features that the trees split on: here, the table itself."""
        return table

    def _n_candidates(self, table: np.ndarray) -> int:
        """Return the number of features that each split chooses from."""
        return max(1, int(self.max_features * table.shape[1]))

    def _grow(self, table: np.ndarray, values: np.ndarray, rng: np.random.Generator) -> Trees:
        """Grow one target's forest, each tree on a bootstrap sample."""
        n_rows = len(values)
        counts = (np.bincount(rng.integers(n_rows, size=n_rows), minlength=n_rows) for _ in range(self.n_estimators))
        return grow_trees(table, values, counts, self._n_candidates(table), self.min_samples_leaf, rng)


@dataclass(frozen=True)
class ContextForest(RandomForest):
    """Extremely randomised trees on centre values, window means, and the centre's difference from each mean.

    The differences tell a hollow from a ridge at each scale. Coordinates are not features, since splits on them draw
    straight lines across a map.

    Parameters
    ----------
    n_estimators : int, default 500
        The number of trees for each seed.
    max_features : float, default 0.2
        The share of the features that each split chooses from.
    min_samples_leaf : int, default 3
        The fewest rows in a leaf.
    features : str or tuple of str, default ("centre", "window_mean")
        "centre" for the cell's own values, "window_mean" for their means over each window, or both.
    windows : int or tuple of int, optional
        The windows to average over. By default, all that the samples hold.
    """

    family: ClassVar[str] = "context_forest"

    max_features: float = 0.2
    min_samples_leaf: int = 3

    def wanted_windows(self, widest: int) -> tuple[int, ...]:
        return self.used_windows or context_windows(widest)

    def usefulness(self, patches: Patches, targets: np.ndarray, seed: int) -> np.ndarray:
        """Grow a forest for each target, and measure how much each channel helps it.

        Parameters
        ----------
        patches : Patches
            The training rows.
        targets : ndarray of shape (n_samples, n_targets)
            Their values on the modelled scale, with NaN where not measured.
        seed : int
            The seed of the forests.

        Returns
        -------
        ndarray of shape (n_channels,)
            Each channel's share of the squared error that the trees remove, summed over its features and the targets.
        """
        rng = np.random.default_rng(seed)
        features = self._expand(self.table(patches))
        shares = np.zeros(patches.n_channels)
        for table, values in measured_rows(features, targets):
            gains = np.zeros(table.shape[1])
            self._grow(table, values, rng, gains)
            shares += gains.reshape(-1, patches.n_channels).sum(axis=0) / (gains.sum() or 1)
        return shares

    def _expand(self, table: np.ndarray) -> np.ndarray:
        """Append the first window's difference from each of the others."""
        first, *others = np.split(table, len(self.used_windows), axis=1)
        return np.hstack([table, *(first - means for means in others)])

    def _grow(
        self, table: np.ndarray, values: np.ndarray, rng: np.random.Generator, gains: np.ndarray | None = None
    ) -> Trees:
        """Grow one target's forest with random cuts, each tree on all rows or on `MAX_ROWS_PER_TREE` of them."""
        subsamples = (rng.permutation(len(values)) < MAX_ROWS_PER_TREE for _ in range(self.n_estimators))
        n_candidates = self._n_candidates(table)
        return grow_trees(
            table, values, subsamples, n_candidates, self.min_samples_leaf, rng, random_cuts=True, gains=gains
        )
