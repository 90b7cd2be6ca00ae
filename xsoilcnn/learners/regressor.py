"""Any scikit-learn regressor or pipeline as a family."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_known
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.learners.protocol import Member
from xsoilcnn.learners.tabular import TablePredictor, TabularLearner, measured_rows

# The hyperparameters that are not the estimator's.
WRAPPER_PARAMETERS = ("features", "windows", "raw")


@dataclass(frozen=True)
class Regressor(TabularLearner):
    """A scikit-learn regressor or pipeline on centre values and window means, cloned for each target.

    ``train``, ``fit`` and `Stack` wrap a bare estimator in this class. Use it yourself to set the keywords below.
    Every ``random_state`` in the estimator is set to the seed. An estimator that has none is trained only once.

    Parameters
    ----------
    estimator : scikit-learn regressor or pipeline
        The estimator. It is cloned, so it stays unfitted.
    features : str or tuple of str, default ("centre", "window_mean")
        "centre" for the cell's own values, "window_mean" for their means over each window, or both.
    windows : int or tuple of int, optional
        The windows to average over. By default, all that the samples hold.
    raw : bool, optional
        True gives the estimator a DataFrame in the predictors' own units, with columns such as ``ndvi``,
        ``geology=3`` and ``ndvi_mean9``. False gives it the same columns as a centred and scaled array. By default,
        pipelines get them raw and other estimators get them scaled.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> from sklearn.linear_model import Ridge
    >>> xs.Regressor(Ridge(), features="centre").changed({"alpha": 10}).estimator
    Ridge(alpha=10)
    """

    family: ClassVar[str] = "sklearn"

    estimator: Any
    raw: bool | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        from sklearn.base import clone, is_classifier

        super().__post_init__()
        is_estimator = all(hasattr(type(self.estimator), method) for method in ("fit", "predict", "get_params"))
        if not is_estimator or isinstance(self.estimator, type) or is_classifier(self.estimator):
            raise TypeError(
                "model must be a family's name, a configuration such as xs.CNN(), an instance of a scikit-learn "
                f"regressor, or a list of these; not {self.estimator!r}."
            )
        is_pipeline = hasattr(self.estimator, "steps")
        self._set_fields(estimator=clone(self.estimator), raw=is_pipeline if self.raw is None else bool(self.raw))

    @property
    def is_random(self) -> bool:
        return bool(self._seed_parameters)

    @property
    def _seed_parameters(self) -> list[str]:
        """The names of every ``random_state`` in the estimator, nested ones included."""
        return [name for name in self.estimator.get_params() if name.split("__")[-1] == "random_state"]

    def parameters(self) -> dict[str, Any]:
        parameters = {"estimator": type(self.estimator).__name__, **self.stored_parameters()}
        hidden = {*parameters, *self._seed_parameters, "steps"}
        for name, value in self.estimator.get_params().items():
            if name not in hidden:
                # A nested estimator is shown by its class, since its parameters are listed too.
                parameters[name] = type(value).__name__ if hasattr(value, "get_params") else value
        return parameters

    def changed(self, changes: Mapping[str, Any]) -> Self:
        from sklearn.base import clone

        require_known(changes, [*WRAPPER_PARAMETERS, *self.estimator.get_params()], "hyperparameter")
        wrapper_changes = {}
        estimator_changes = {}
        for name, value in changes.items():
            if name in WRAPPER_PARAMETERS:
                wrapper_changes[name] = value
            else:
                estimator_changes[name] = clone(value, safe=False)
        return replace(self, estimator=clone(self.estimator).set_params(**estimator_changes), **wrapper_changes)

    def stored_parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in WRAPPER_PARAMETERS}

    def stored_estimators(self) -> Any:
        return self.estimator

    @classmethod
    def from_stored(cls, parameters: Mapping[str, Any], estimators: Any = None) -> Self:
        return cls(estimators, **parameters)

    @property
    def digest(self) -> str:
        import cloudpickle
        import joblib

        # Pickles hold functions and classes by name, so without their source a user's edit of one would go unnoticed.
        sources = _foreign_source_code(self.estimator)
        try:
            return str(joblib.hash((self.estimator, self.stored_parameters(), sources)))[:16]
        except Exception:  # the standard pickler refuses lambdas and local classes, in several ways
            return str(joblib.hash(cloudpickle.dumps(self)))[:16]

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        from sklearn.base import clone

        seeded = clone(self.estimator).set_params(**dict.fromkeys(self._seed_parameters, seed))
        info = {"columns": self._column_scales(patches)} if self.raw else {}
        estimators = tuple(
            clone(seeded).fit(_estimator_input(table, info), values)
            for table, values in measured_rows(self.table(patches), targets)
        )
        return Member(seed, {}, info, estimators)

    def predictor(self, members: Sequence[Member], n_features: int, n_targets: int) -> TablePredictor:
        def predict(table: np.ndarray) -> np.ndarray:
            features = _estimator_input(table, members[0].info)
            predictions = []
            for member in members:
                predictions.append(np.column_stack([estimator.predict(features) for estimator in member.estimators]))
            return np.array(predictions, np.float32)

        return predict

    def _column_scales(self, patches: Patches) -> dict[str, tuple[float, float]]:
        """Return, by each feature's name, the mean and the scale that the encoding took out of it."""
        names = list(patches.encoding.channel_names)
        if patches.kept is not None:
            names = [names[position] for position in patches.kept]
        columns = {}
        for window in self.used_windows:
            suffix = "" if window == 1 else f"_mean{window}"
            for name, channel in zip(names, patches.channels, strict=True):
                columns[name + suffix] = (channel.mean, channel.scale)
        return columns


def _foreign_source_code(estimator: Any) -> list[str]:
    """Return the source code of the estimator's classes and functions that are not scikit-learn's, where it exists."""
    sources = []
    for value in [estimator, *estimator.get_params().values()]:
        definition = value if inspect.isfunction(value) else type(value)
        if not definition.__module__.startswith("sklearn"):
            with suppress(OSError, TypeError):
                sources.append(inspect.getsource(definition))
    return sources


def _estimator_input(table: np.ndarray, info: Mapping[str, Any]) -> np.ndarray | pd.DataFrame:
    """Convert an encoded table to float64 or, if a member's `info` names columns, to a DataFrame in raw units."""
    if "columns" not in info:
        return table.astype(np.float64)
    means, scales = np.array(list(info["columns"].values())).T
    raw = table * scales + means
    # Undoing the scaling leaves rounding noise, which would turn a zero negative.
    is_zero = np.abs(raw) < 1e-6 * np.abs(means)
    return pd.DataFrame(np.where(is_zero, 0, raw), columns=list(info["columns"]))
