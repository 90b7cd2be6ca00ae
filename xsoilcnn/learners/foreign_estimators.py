"""Storing foreign estimators with skops, which rebuilds only the types that it is told to trust."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.formats import FormatError, damage_error

TREE, BOOSTED_TREE = "sklearn.tree._tree.Tree", "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"
# scikit-learn's own plain parts, which skops leaves to the caller. Building them runs no stored code.
PLAIN_PARTS = (
    TREE,
    BOOSTED_TREE,
    "sklearn.gaussian_process.kernels.",
    "sklearn.metrics._dist_metrics.",
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.",
    "sklearn.utils._bunch.Bunch",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.",
)


def dump_estimators(estimators: Any) -> bytes:
    import skops.io

    content = skops.io.dumps(estimators)
    if unnamed := [name for name in skops.io.get_untrusted_types(data=content) if "<lambda>" in name]:
        raise ValueError(
            f"The estimator holds {join_names(unnamed)}, which no file can name. Use an importable function."
        )
    return content


def load_estimators(content: bytes, trusted: Collection[str], fitted_by: str) -> Any:
    import skops.io

    asked = skops.io.get_untrusted_types(data=content)
    refused = [name for name in asked if name not in trusted and not _is_plain(name)]
    if refused:
        raise ValueError(
            f"This model's estimator needs types from outside scikit-learn's plain ones: {join_names(refused)}. "
            "Building "
            f"them runs their code. If you trust them and the file, pass trusted={refused!r}."
        )
    try:
        estimators = skops.io.loads(content, trusted=asked)
    except Exception as error:  # each estimator has its own way to fail on another version's state
        raise FormatError(
            f"This model's estimator, from scikit-learn {fitted_by}, cannot be rebuilt: {error!r}. Install that "
            "version and any package that it comes from, or train it again."
        ) from error
    _check_trees(estimators, 0, set())
    return estimators


def _check_trees(part: Any, n_features: int, seen: set[tuple[int, int]]) -> None:
    """Find the trees in `part`, whose indices scikit-learn follows unchecked."""
    if (id(part), n_features) in seen or isinstance(part, type):
        return
    seen.add((id(part), n_features))
    kind, fields, sound = f"{type(part).__module__}.{type(part).__name__}", getattr(part, "__dict__", {}), True
    if kind == TREE:
        sound = part.node_count <= part.capacity and _leads_to_leaves(
            part.children_left == -1, part.children_left, part.children_right, part.feature, n_features
        )
    elif kind == BOOSTED_TREE:
        nodes = part.nodes
        sound = _leads_to_leaves(nodes["is_leaf"], nodes["left"], nodes["right"], nodes["feature_idx"], n_features)
    if not sound:
        raise damage_error("A tree of the model's estimator", "its indices are out of range")
    for child in _contents(part):
        _check_trees(child, fields.get("n_features_in_", n_features), seen)


def _contents(part: Any) -> Iterable[Any]:
    if isinstance(part, np.ndarray):
        return part.flat if part.dtype == object else ()
    if isinstance(part, list | tuple):
        return part
    return (part if isinstance(part, dict) else getattr(part, "__dict__", {})).values()


def _leads_to_leaves(is_leaf: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray, width: int) -> bool:
    splits = np.flatnonzero(is_leaf == 0)
    children, used = np.stack([left[splits], right[splits]]), feature[splits]
    return len(left) > 0 and bool(((splits < children) & (children < len(left)) & (used >= 0) & (used < width)).all())


def _is_plain(name: str) -> bool:
    module, _, kind = name.rpartition(".")
    return name in PLAIN_PARTS or (f"{module}." in PLAIN_PARTS and kind[:1].isupper())
