"""The random forest: grown by scikit-learn, then kept and evaluated as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from xsoilcnn._checks import number, whole_number
from xsoilcnn._kernel import kernel
from xsoilcnn.learners.protocol import Member, Patches
from xsoilcnn.learners.tabular.features import TablePredictor, TabularLearner, measured_rows

PARTS = ("roots", "depths", "feature", "threshold", "children", "value")
ROWS_PER_BLOCK = 256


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
    """

    family: ClassVar[str] = "rf"

    n_estimators: int = 500
    max_features: float = 1 / 3
    min_samples_leaf: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if number("max_features", self.max_features, zero=False) > 1:
            raise ValueError(f"max_features is a share of the features, up to 1, not {self.max_features}.")
        self._settle(
            n_estimators=whole_number("n_estimators", self.n_estimators),
            max_features=float(self.max_features),
            min_samples_leaf=whole_number("min_samples_leaf", self.min_samples_leaf),
        )

    def search_space(self, windows: tuple[int, ...], n_train: int) -> dict[str, list[Any]]:
        return {"max_features": [1 / 3, 0.1, 0.5, 0.05, 0.75, 0.2, 1.0], "min_samples_leaf": [5, 20, 1, 10]}

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        from sklearn.ensemble import RandomForestRegressor

        options = {"max_features": self.max_features, "min_samples_leaf": self.min_samples_leaf, "random_state": seed}
        arrays: dict[str, np.ndarray] = {}
        for target, (table, values) in enumerate(measured_rows(self.table(patches), targets)):
            # Standardised, because scikit-learn stops splitting at a fixed, tiny variance.
            mean, scale = values.mean(), values.std() or 1.0
            forest = RandomForestRegressor(self.n_estimators, **options).fit(table, (values - mean) / scale)
            flat = _flatten([tree.tree_ for tree in forest.estimators_])
            flat["value"] = (flat["value"] * scale + mean).astype(np.float32)
            arrays |= {f"{target}.{name}": part for name, part in flat.items()}
        nodes = sum(len(part) for name, part in arrays.items() if name.endswith("value"))
        return Member(seed, arrays, {"complexity": nodes})

    def predictor(self, members: Sequence[Member], n_features: int, n_targets: int) -> TablePredictor:
        forests = [[[m.arrays[f"{t}.{name}"] for name in PARTS] for t in range(n_targets)] for m in members]
        for roots, depths, feature, threshold, children, value in (forest for own in forests for forest in own):
            # The kernel does not check its indices, and these may come from a file.
            lengths = {len(feature), len(threshold), len(children) // 2, len(value)}
            reaches = max(roots.max(), children.max()) < len(value) and feature.max() < n_features
            unsigned = {roots.dtype, feature.dtype, children.dtype} == {np.dtype(np.uint32)}
            if not (len(lengths) == 1 and len(roots) == len(depths) and reaches and unsigned):
                raise ValueError("The forest's arrays do not fit together. Save the model again.")
        return lambda table: np.array([np.column_stack([_average(table, *f) for f in own]) for own in forests])


def _flatten(trees: Sequence[Any]) -> dict[str, np.ndarray]:
    """All trees' nodes in one array each. A leaf is its own child, so every path can take the same steps."""
    roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
    children = np.concatenate([np.column_stack([tree.children_left, tree.children_right]) for tree in trees])
    offsets = np.repeat(roots, [tree.node_count for tree in trees])[:, None]
    exact = np.concatenate([tree.threshold for tree in trees])
    rounded = exact.astype(np.float32)
    return {
        "roots": roots.astype(np.uint32),
        "depths": np.array([tree.max_depth for tree in trees], np.uint32),
        "feature": np.concatenate([tree.feature for tree in trees]).clip(0).astype(np.uint32),
        # Rounded down, which splits float32 features exactly as the float64 threshold does.
        "threshold": np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded),
        "children": np.where(children < 0, np.arange(len(exact))[:, None], children + offsets)
        .astype(np.uint32)
        .ravel(),
        "value": np.concatenate([tree.value[:, 0, 0] for tree in trees]),
    }


@kernel
def _average(
    table: np.ndarray,
    roots: np.ndarray,
    depths: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    children: np.ndarray,
    value: np.ndarray,
) -> np.ndarray:
    """Walk a block of rows down each tree level by level, so that their steps overlap and none branches."""
    total = np.zeros(len(table))
    nodes, walking = np.empty(ROWS_PER_BLOCK, np.uint32), np.empty(ROWS_PER_BLOCK, np.uint32)
    for start in range(0, len(table), ROWS_PER_BLOCK):
        block, sums = table[start : start + ROWS_PER_BLOCK], total[start : start + ROWS_PER_BLOCK]
        for tree in range(len(roots)):
            for row in range(len(block)):
                nodes[row], walking[row] = roots[tree], row
            count = np.uint64(len(block))
            for _ in range(depths[tree]):
                still = np.uint64(0)
                for i in range(count):
                    row = walking[i]
                    node = nodes[row]
                    nodes[row] = child = children[
                        np.uint64(2) * node + np.uint64(block[row, feature[node]] > threshold[node])
                    ]
                    walking[still] = row
                    still += np.uint64(child != node)
                count = still
            for row in range(len(block)):
                sums[row] += value[nodes[row]]
    return (total / len(roots)).astype(np.float32)
