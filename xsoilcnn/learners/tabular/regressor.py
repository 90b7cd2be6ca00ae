"""Any scikit-learn regressor or pipeline as a family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from xsoilcnn._checks import require_known
from xsoilcnn.learners.protocol import Member, Patches
from xsoilcnn.learners.tabular.features import TablePredictor, TabularLearner, measured_rows


@dataclass(frozen=True)
class Regressor(TabularLearner):
    """A scikit-learn regressor or pipeline on centre values and window means, cloned for each target.

    ``train`` wraps a bare estimator in this. Use it to set `features` or `windows`, as in `TabularLearner`.
    Every ``random_state`` in the estimator is set to the seed; one that has none is trained once.

    Examples
    --------
    >>> from sklearn.linear_model import Ridge
    >>> Regressor(Ridge(), features="centre").changed({"alpha": 10}).estimator
    Ridge(alpha=10)
    """

    family: ClassVar[str] = "sklearn"

    estimator: Any

    def __post_init__(self) -> None:
        from sklearn.base import clone, is_classifier

        super().__post_init__()
        usable = all(hasattr(self.estimator, method) for method in ("fit", "predict", "get_params"))
        if not usable or isinstance(self.estimator, type) or is_classifier(self.estimator):
            raise TypeError(
                "model must be a family's name, a configuration such as xs.CNN(), an instance of a scikit-learn "
                f"regressor, or a list of these; not {self.estimator!r}."
            )
        self._settle(estimator=clone(self.estimator))

    @property
    def is_random(self) -> bool:
        return bool(self._seeded)

    @property
    def _seeded(self) -> list[str]:
        return [name for name in self.estimator.get_params() if name.rpartition("__")[2] == "random_state"]

    def parameters(self) -> dict[str, Any]:
        own = {"estimator": type(self.estimator).__name__, "features": self.features, "windows": self.windows}
        theirs = {
            name: type(value).__name__ if hasattr(value, "get_params") else value
            for name, value in self.estimator.get_params().items()
            if name not in {*self._seeded, "steps"}
        }
        return own | {name: value for name, value in theirs.items() if name not in own}

    def changed(self, changes: Mapping[str, Any]) -> Self:
        from sklearn.base import clone

        require_known(changes, ["features", "windows", *self.estimator.get_params()], "hyperparameter")
        own = {name: value for name, value in changes.items() if name in {"features", "windows"}}
        theirs = {name: clone(value, safe=False) for name, value in changes.items() if name not in own}
        return replace(self, estimator=clone(self.estimator).set_params(**theirs), **own)

    @property
    def digest(self) -> str:
        import cloudpickle
        import joblib

        try:
            return str(joblib.hash((self.estimator, self.features, self.windows)))[:16]
        except Exception:  # the standard pickler refuses lambdas and local classes, in several ways
            return str(joblib.hash(cloudpickle.dumps(self)))[:16]

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        from sklearn.base import clone

        seeded = clone(self.estimator).set_params(**dict.fromkeys(self._seeded, seed))
        pairs = measured_rows(self.table(patches).astype(np.float64), targets)
        return Member(seed, {}, estimators=tuple(clone(seeded).fit(table, values) for table, values in pairs))

    def predictor(self, members: Sequence[Member], n_features: int, n_targets: int) -> TablePredictor:
        def predict(table: np.ndarray) -> np.ndarray:
            table = table.astype(np.float64)
            return np.array(
                [np.column_stack([one.predict(table) for one in m.estimators]) for m in members], np.float32
            )

        return predict
