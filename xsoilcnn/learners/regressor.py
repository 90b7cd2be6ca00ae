"""Any scikit-learn regressor or pipeline as a family."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_known
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.learners.protocol import Member
from xsoilcnn.learners.tabular import TablePredictor, TabularLearner, measured_rows

OWN = ("features", "windows", "raw")


@dataclass(frozen=True)
class Regressor(TabularLearner):
    """A scikit-learn regressor or pipeline on centre values and window means, cloned for each target.

    ``train`` wraps a bare estimator in this. Use it to set `features` or `windows`, as in `TabularLearner`.
    Every ``random_state`` in the estimator is set to the seed; one that has none is trained once.

    Parameters
    ----------
    raw
        True gives the estimator a DataFrame in the predictors' own units, with columns such as ``ndvi``,
        ``geology=3`` and ``ndvi_mean9``. False gives it the same columns as a centred and scaled array.
        By default, pipelines get them raw and other estimators scaled.

    Examples
    --------
    >>> from sklearn.linear_model import Ridge
    >>> Regressor(Ridge(), features="centre").changed({"alpha": 10}).estimator
    Ridge(alpha=10)
    """

    family: ClassVar[str] = "sklearn"

    estimator: Any
    raw: bool | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        from sklearn.base import clone, is_classifier

        super().__post_init__()
        usable = all(hasattr(type(self.estimator), method) for method in ("fit", "predict", "get_params"))
        if not usable or isinstance(self.estimator, type) or is_classifier(self.estimator):
            raise TypeError(
                "model must be a family's name, a configuration such as xs.CNN(), an instance of a scikit-learn "
                f"regressor, or a list of these; not {self.estimator!r}."
            )
        raw = hasattr(self.estimator, "steps") if self.raw is None else bool(self.raw)
        self._set_fields(estimator=clone(self.estimator), raw=raw)

    @property
    def is_random(self) -> bool:
        return bool(self._seeded)

    @property
    def _seeded(self) -> list[str]:
        return [name for name in self.estimator.get_params() if name.rpartition("__")[2] == "random_state"]

    def stored_parameters(self) -> dict[str, Any]:
        """Those that are not the estimator's."""
        return {name: getattr(self, name) for name in OWN}

    def stored_estimators(self) -> Any:
        return self.estimator

    @classmethod
    def from_stored(cls, parameters: Mapping[str, Any], estimators: Any = None) -> Self:
        return cls(estimators, **parameters)

    def parameters(self) -> dict[str, Any]:
        own = {"estimator": type(self.estimator).__name__} | self.stored_parameters()
        theirs = {
            name: type(value).__name__ if hasattr(value, "get_params") else value
            for name, value in self.estimator.get_params().items()
            if name not in {*self._seeded, "steps"}
        }
        return own | {name: value for name, value in theirs.items() if name not in own}

    def changed(self, changes: Mapping[str, Any]) -> Self:
        from sklearn.base import clone

        require_known(changes, [*OWN, *self.estimator.get_params()], "hyperparameter")
        own = {name: value for name, value in changes.items() if name in OWN}
        theirs = {name: clone(value, safe=False) for name, value in changes.items() if name not in own}
        return replace(self, estimator=clone(self.estimator).set_params(**theirs), **own)

    @property
    def digest(self) -> str:
        import cloudpickle
        import joblib

        # Pickles hold functions and classes by name, so a user's edit of one would go unnoticed.
        sources = []
        for part in [self.estimator, *self.estimator.get_params().values()]:
            code = part if inspect.isfunction(part) else type(part)
            with suppress(OSError, TypeError):
                sources += [] if code.__module__.startswith("sklearn") else [inspect.getsource(code)]
        try:
            return str(joblib.hash((self.estimator, self.stored_parameters(), sources)))[:16]
        except Exception:  # the standard pickler refuses lambdas and local classes, in several ways
            return str(joblib.hash(cloudpickle.dumps(self)))[:16]

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        from sklearn.base import clone

        seeded = clone(self.estimator).set_params(**dict.fromkeys(self._seeded, seed))
        info = {"columns": self._columns(patches.encoding)} if self.raw else {}
        pairs = measured_rows(self.table(patches), targets)
        return Member(seed, {}, info, tuple(clone(seeded).fit(_inputs(table, info), values) for table, values in pairs))

    def predictor(self, members: Sequence[Member], n_features: int, n_targets: int) -> TablePredictor:
        def predict(table: np.ndarray) -> np.ndarray:
            inputs = _inputs(table, members[0].info)
            predicted = [np.column_stack([one.predict(inputs) for one in member.estimators]) for member in members]
            return np.array(predicted, np.float32)

        return predict

    def _columns(self, encoding: Encoding) -> dict[str, tuple[float, float]]:
        """Each feature's name, and the mean and scale that the encoding took out of it."""
        columns = {}
        for window in self.used_windows:
            for channel, name in zip(encoding.channels, encoding.channel_names, strict=True):
                columns[name if window == 1 else f"{name}_mean{window}"] = channel.mean, channel.scale
        return columns


def _inputs(table: np.ndarray, info: Mapping[str, Any]) -> np.ndarray | pd.DataFrame:
    if "columns" not in info:
        return table.astype(np.float64)
    means, scales = np.array(list(info["columns"].values())).T
    raw = table * scales + means
    # Undoing the scaling leaves rounding noise, which would turn a zero negative.
    return pd.DataFrame(np.where(np.abs(raw) < 1e-6 * np.abs(means), 0, raw), columns=list(info["columns"]))
