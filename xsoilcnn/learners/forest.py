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

# It bounds the size of a model, and the time to map with it.
MAX_ROWS_PER_TREE = 20_000


@dataclass(frozen=True)
class RandomForest(TabularLearner):
    """A random forest on centre values and window means, with one forest per target.

    Parameters
    ----------
    n_estimators
        The number of trees for each seed.
    max_features
        The share of the features that each split chooses from.
    min_samples_leaf
        The fewest rows in a leaf. `features` and `windows` are as in `TabularLearner`.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3)
    >>> samples.dsm.train(RandomForest(20), n_seeds=1).finalize(seeds=1).windows
    (1, 3)
    """

    family: ClassVar[str] = "rf"

    n_estimators: int = 500
    max_features: float = 1 / 3
    min_samples_leaf: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if as_float("max_features", self.max_features, zero=False) > 1:
            raise ValueError(f"max_features is a share of the features, up to 1, not {self.max_features}.")
        self._set_fields(
            n_estimators=as_integer("n_estimators", self.n_estimators),
            max_features=float(self.max_features),
            min_samples_leaf=as_integer("min_samples_leaf", self.min_samples_leaf),
        )

    def search_space(self, windows: tuple[int, ...], n_train: int) -> dict[str, list[Any]]:
        return {"max_features": [1 / 3, 0.1, 0.5, 0.05, 0.75, 0.2, 1.0], "min_samples_leaf": [5, 20, 1, 10]}

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        rng, arrays, nodes, steps = np.random.default_rng(seed), {}, 0, 0.0
        for target, (table, values) in enumerate(measured_rows(self._features(self.table(patches)), targets)):
            trees = self._grow(table, values, rng)
            arrays.update({f"{target}.{name}": part for name, part in trees._asdict().items()})
            nodes, steps = nodes + len(trees.value), steps + trees.steps
        return Member(seed, arrays, {"complexity": nodes, "map_cost": map_cost(tree_steps=steps)})

    def predictor(self, members: Sequence[Member], n_features: int, n_targets: int) -> TablePredictor:
        forests = [[Trees(**member.part(str(target)).arrays) for target in range(n_targets)] for member in members]
        width = self._features(np.zeros((1, n_features))).shape[1]
        for trees in chain.from_iterable(forests):
            trees.check(width)

        def predict(table: np.ndarray) -> np.ndarray:
            features = self._features(table)
            return np.array([np.column_stack([trees.predict(features) for trees in own]) for own in forests])

        return predict

    def _features(self, table: np.ndarray) -> np.ndarray:
        return table

    def _tried(self, table: np.ndarray) -> int:
        return max(1, int(self.max_features * table.shape[1]))

    def _grow(self, table: np.ndarray, values: np.ndarray, rng: np.random.Generator) -> Trees:
        n = len(values)
        bootstraps = (np.bincount(rng.integers(n, size=n), minlength=n) for _ in range(self.n_estimators))
        return grow_trees(table, values, bootstraps, self._tried(table), self.min_samples_leaf, rng)


@dataclass(frozen=True)
class ContextForest(RandomForest):
    """Extremely randomised trees on centre values, window means, and the centre's difference from each mean.

    The differences tell a hollow from a ridge at each scale. Coordinates are no features, since splits on them
    draw straight lines across a map. The hyperparameters are those of `RandomForest`.
    """

    family: ClassVar[str] = "context_forest"

    max_features: float = 0.2
    min_samples_leaf: int = 3

    def wanted_windows(self, widest: int) -> tuple[int, ...]:
        return self.used_windows or context_windows(widest)

    def usefulness(self, patches: Patches, targets: np.ndarray, seed: int) -> np.ndarray:
        """Each channel's share of the squared error that the trees remove, summed over its features and the targets."""
        rng, shares = np.random.default_rng(seed), np.zeros(patches.n_channels)
        for table, values in measured_rows(self._features(self.table(patches)), targets):
            self._grow(table, values, rng, gains := np.zeros(table.shape[1]))
            shares += gains.reshape(-1, patches.n_channels).sum(axis=0) / (gains.sum() or 1)
        return shares

    def _features(self, table: np.ndarray) -> np.ndarray:
        first, *others = np.split(table, len(self.used_windows), axis=1)
        return np.hstack([table, *(first - means for means in others)])

    def _grow(
        self, table: np.ndarray, values: np.ndarray, rng: np.random.Generator, gains: np.ndarray | None = None
    ) -> Trees:
        shares = (rng.permutation(len(values)) < MAX_ROWS_PER_TREE for _ in range(self.n_estimators))
        return grow_trees(
            table, values, shares, self._tried(table), self.min_samples_leaf, rng, random_cuts=True, gains=gains
        )
