"""Storing foreign estimators with skops, which rebuilds only the types that it is told to trust."""

from collections.abc import Collection
from typing import Any

from xsoilcnn._checks import listing

# scikit-learn's own plain parts, which skops leaves to the caller. Building them runs no stored code.
PLAIN_PARTS = (
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.gaussian_process.kernels.",
    "sklearn.metrics._dist_metrics.",
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.",
    "sklearn.utils._bunch.Bunch",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.",
    "sklearn.tree._tree.Tree",
)


def dump_estimators(estimators: Any) -> bytes:
    import skops.io

    content = skops.io.dumps(estimators)
    if unnamed := [name for name in skops.io.get_untrusted_types(data=content) if "<lambda>" in name]:
        raise ValueError(f"The estimator holds {listing(unnamed)}, which no file can name. Use an importable function.")
    return content


def load_estimators(content: bytes, trusted: Collection[str]) -> Any:
    import skops.io

    asked = skops.io.get_untrusted_types(data=content)
    refused = [name for name in asked if name not in trusted and not _is_plain(name)]
    if refused:
        raise ValueError(
            f"This model's estimator needs types from outside scikit-learn's plain ones: {listing(refused)}. Building "
            f"them runs their code. If you trust them and the file, pass trusted={refused!r}."
        )
    return skops.io.loads(content, trusted=asked)


def _is_plain(name: str) -> bool:
    module, _, kind = name.rpartition(".")
    return name in PLAIN_PARTS or (f"{module}." in PLAIN_PARTS and kind[:1].isupper())
