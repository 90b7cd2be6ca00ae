"""Storing scikit-learn estimators with skops, which rebuilds only the types that it is told to trust."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.formats import FormatError, damage_error

TREE_TYPE = "sklearn.tree._tree.Tree"
BOOSTED_TREE_TYPE = "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"
# Parts of scikit-learn that skops leaves to its caller to trust. Building them runs no stored code.
SAFE_TYPES = (
    TREE_TYPE,
    BOOSTED_TREE_TYPE,
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.utils._bunch.Bunch",
)
# The same holds for the public classes of these modules.
SAFE_MODULES = (
    "sklearn.gaussian_process.kernels",
    "sklearn.metrics._dist_metrics",
    "sklearn.model_selection._split",
    "sklearn.neural_network._stochastic_optimizers",
)


def dump_estimators(estimators: Any) -> bytes:
    """Serialise estimators, refusing any that could not be loaded again."""
    import skops.io

    content = skops.io.dumps(estimators)
    lambdas = [name for name in skops.io.get_untrusted_types(data=content) if "<lambda>" in name]
    if lambdas:
        raise ValueError(
            f"The estimator holds {join_names(lambdas)}, which no file can name. Use an importable function."
        )
    return content


def load_estimators(content: bytes, trusted: Collection[str], sklearn_version: str) -> Any:
    """Rebuild estimators whose types are all safe or `trusted`. `sklearn_version` is the one that fitted them."""
    import skops.io

    needed = skops.io.get_untrusted_types(data=content)
    refused = [name for name in needed if name not in trusted and not _is_safe(name)]
    if refused:
        raise ValueError(
            f"This model's estimator needs types from outside scikit-learn's plain ones: {join_names(refused)}. "
            f"Building them runs their code. If you trust them and the file, pass trusted={refused!r}."
        )
    try:
        estimators = skops.io.loads(content, trusted=needed)
    except Exception as error:  # each estimator has its own way to fail on another version's state
        raise FormatError(
            f"This model's estimator, from scikit-learn {sklearn_version}, cannot be rebuilt: {error!r}. Install that "
            "version and any package that it comes from, or train it again."
        ) from error
    _check_trees(estimators, 0, set())
    return estimators


def _is_safe(type_name: str) -> bool:
    """Return whether a type may be built without the user's trust."""
    module, _, name = type_name.rpartition(".")
    is_public_class = name[:1].isupper()
    return type_name in SAFE_TYPES or (module in SAFE_MODULES and is_public_class)


def _check_trees(value: Any, n_features: int, visited: set[tuple[int, int]]) -> None:
    """Refuse any damaged tree inside `value`, since scikit-learn follows a tree's indices unchecked.

    `n_features` is the width of the table that the nearest enclosing estimator takes.
    """
    if (id(value), n_features) in visited or isinstance(value, type):
        return
    visited.add((id(value), n_features))
    if _is_damaged_tree(value, n_features):
        raise damage_error("A tree of the model's estimator", "its indices are out of range")
    n_features = getattr(value, "__dict__", {}).get("n_features_in_", n_features)
    for child in _contents(value):
        _check_trees(child, n_features, visited)


def _contents(value: Any) -> Iterable[Any]:
    """Return the objects that a container or an instance holds."""
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    return getattr(value, "__dict__", {}).values()


def _is_damaged_tree(value: Any, n_features: int) -> bool:
    """Return whether `value` is one of scikit-learn's trees, and has indices out of range."""
    type_name = f"{type(value).__module__}.{type(value).__name__}"
    if type_name == TREE_TYPE:
        if value.node_count > value.capacity:
            return True
        is_leaf = value.children_left == -1
        return not _leads_to_leaves(is_leaf, value.children_left, value.children_right, value.feature, n_features)
    if type_name == BOOSTED_TREE_TYPE:
        nodes = value.nodes
        return not _leads_to_leaves(nodes["is_leaf"], nodes["left"], nodes["right"], nodes["feature_idx"], n_features)
    return False


def _leads_to_leaves(
    is_leaf: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray, n_features: int
) -> bool:
    """Return whether the tree has nodes, and every split reads a real feature and leads to later nodes."""
    n_nodes = len(left)
    splits = np.flatnonzero(is_leaf == 0)
    children = np.stack([left[splits], right[splits]])
    children_are_later = (splits < children) & (children < n_nodes)
    features_exist = (feature[splits] >= 0) & (feature[splits] < n_features)
    return n_nodes > 0 and bool(children_are_later.all() and features_exist.all())
