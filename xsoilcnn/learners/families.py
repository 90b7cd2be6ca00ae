"""The registry of models by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xsoilcnn._checks import require_known
from xsoilcnn.learners.cnn.config import CNN, CONTEXT_CNN
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.learners.stack.config import Stack
from xsoilcnn.learners.tabular.forest import ContextForest, RandomForest
from xsoilcnn.learners.tabular.mlp import MLP
from xsoilcnn.learners.tabular.regressor import Regressor

# A name, a configuration, a scikit-learn regressor, or a list of these.
ModelChoice = Any
Space = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Entry:
    """A default configuration, and the space to search round it if not its family's own."""

    default: Learner
    space: Space | None = None


_BUILT_IN = {
    learner.family: Entry(learner) for learner in (Stack(), CONTEXT_CNN, MLP(), RandomForest(), ContextForest())
}
_BUILT_IN["soilcnn"] = Entry(CNN())
_registry = dict(_BUILT_IN)


def register_model(name: str, model: Any, param_grid: Space | None = None, *, overwrite: bool = False) -> None:
    """Make ``train(model=name)`` try `model`, then random draws from `param_grid`.

    Parameters
    ----------
    model
        A scikit-learn regressor, a configuration, or an instance of your own subclass of `Learner`.
    param_grid
        The options of each hyperparameter. By default, the search space of the model's family.

    Examples
    --------
    >>> from sklearn.svm import SVR
    >>> register_model("svm", SVR(), {"C": [0.1, 1, 10]}, overwrite=True)
    >>> "svm" in list_models()
    True
    """
    if name in _BUILT_IN or (name in _registry and not overwrite):
        remedy = "Choose another name" + ("." if name in _BUILT_IN else ", or pass overwrite=True.")
        raise ValueError(f"A model called {name!r} is already registered. {remedy}")
    default = as_learner(model)
    space = None if param_grid is None else {key: as_options(key, value) for key, value in param_grid.items()}
    default.changed({key: options[0] for key, options in (space or {}).items()})
    _registry[name] = Entry(default, space)


def list_models() -> list[str]:
    """The names that ``train(model=...)`` accepts."""
    return list(_registry)


def entry_named(name: str) -> Entry:
    require_known([name], _registry, "model")
    return _registry[name]


def family_named(family: str) -> type[Learner]:
    """The class of a stored configuration."""
    classes = {entry.default.family: type(entry.default) for entry in _registry.values()}
    if family not in classes:
        raise ValueError(f"The family {family!r} is not built in. Register it with xs.register_model, then load again.")
    return classes[family]


def as_learner(model: Any) -> Learner:
    if isinstance(model, str):
        return entry_named(model).default
    return model if isinstance(model, Learner) else Regressor(model)


def as_options(name: str, value: Any) -> list[Any]:
    """A list, a range or an array holds options; anything else, a tuple too, is one value."""
    options = (
        value.tolist() if getattr(value, "ndim", 0) else list(value) if isinstance(value, list | range) else [value]
    )
    if not options:
        raise ValueError(f"The list of options for {name} is empty.")
    return options
