"""The models by name, and the configurations that `model=` stands for."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from xsoilcnn._core.checks import require_known
from xsoilcnn.learners.cnn import CNN, CONTEXT_CNN
from xsoilcnn.learners.forest import ContextForest, RandomForest
from xsoilcnn.learners.mlp import MLP
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.learners.regressor import Regressor
from xsoilcnn.learners.stack import Stack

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


ParamGrid = Mapping[str, Any] | Sequence[Mapping[str, Any]]

DRAWS_PER_CONFIGURATION = 100
MAX_CONFIGURATIONS = 10_000


def configurations(
    model: ModelChoice,
    windows: tuple[int, ...],
    n_train: int,
    *,
    tune_length: int = 1,
    param_grid: ParamGrid | None = None,
    fixed: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> list[Learner]:
    """The distinct configurations to try. Building each one checks it, so a mistake costs no training."""
    grid: dict[str, Learner] = {}
    for one in _listed(model):
        if isinstance(one, str) and param_grid is None:
            candidates, most = _random(entry_named(one), windows, n_train, fixed or {}, tune_length, seed), tune_length
        else:
            candidates, most = _exhaustive(as_learner(one), param_grid, fixed), None
        before = len(grid)
        for candidate in candidates:
            settled = candidate.adapted(windows)
            grid.setdefault(settled.digest, settled)
            if len(grid) - before == most:
                break
    return list(grid.values())


def windows_for(
    model: ModelChoice, param_grid: ParamGrid | None, fixed: Mapping[str, Any] | None, widest: int
) -> list[int]:
    """The windows to prepare samples with, when the user names none."""
    learners = [learner for one in _listed(model) for learner in _exhaustive(as_learner(one), param_grid, fixed)]
    return [size for learner in learners for size in learner.wanted_windows(widest)]


def _listed(model: ModelChoice) -> list[Any]:
    if isinstance(model, list | tuple) and not model:
        raise ValueError("model is an empty list. Give at least one configuration.")
    return list(model) if isinstance(model, list | tuple) else [model]


def _require_few(count: int) -> None:
    if count > MAX_CONFIGURATIONS:
        raise ValueError(
            f"A search of {count:,} configurations is past the limit of {MAX_CONFIGURATIONS:,}. Give fewer options, or "
            "draw from them at random with a model's name, fixed= and a smaller tune_length."
        )


def _exhaustive(base: Learner, param_grid: ParamGrid | None, fixed: Mapping[str, Any] | None) -> Iterator[Learner]:
    for part in [param_grid] if isinstance(param_grid, Mapping) else param_grid or [{}]:
        options = {name: as_options(name, value) for name, value in {**(fixed or {}), **part}.items()}
        _require_few(math.prod(map(len, options.values())))
        for values in product(*options.values()):
            yield base.changed(dict(zip(options, values, strict=True)))


def _random(
    entry: Entry, windows: tuple[int, ...], n_train: int, fixed: Mapping[str, Any], length: int, seed: int
) -> Iterator[Learner]:
    """The default configuration, as near as `fixed` allows, and then uniform draws."""
    _require_few(length)
    restricted = {name: as_options(name, value) for name, value in fixed.items()}
    space = {**(entry.default.search_space(windows, n_train) if entry.space is None else entry.space), **restricted}
    defaults = entry.default.parameters()
    bound = [name for name in space if name in restricted or (name == "batch_size" and length > 1)]
    first = entry.default.changed(
        {name: space[name][0] for name in bound if defaults.get(name, space) not in space[name]}
    )
    for name, options in restricted.items():
        for value in options:
            first.changed({name: value})
    yield first
    rng = np.random.default_rng(seed)
    for _ in range(DRAWS_PER_CONFIGURATION * length if space else 0):
        try:
            yield entry.default.changed({name: own[int(rng.integers(len(own)))] for name, own in space.items()})
        except ValueError:
            # Each fixed option is valid, but not every combination: "valid" padding needs a large window.
            continue
