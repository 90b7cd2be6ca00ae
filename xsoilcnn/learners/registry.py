"""The models by name, and the configurations that a ``model=`` argument names."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from xsoilcnn._core.checks import require_known
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.learners.regressor import Regressor

# A name, a configuration, a scikit-learn regressor, or a list of these.
ModelChoice = Any
SearchSpace = Mapping[str, Sequence[Any]]
ParamGrid = Mapping[str, Any] | Sequence[Mapping[str, Any]]

# Draws may repeat or be invalid, so a random search makes up to this many for each configuration that it wants.
DRAWS_PER_CONFIGURATION = 100
MAX_CONFIGURATIONS = 10_000


@dataclass(frozen=True)
class RegisteredModel:
    """What a name means: a default configuration and, if not its family's, the space to search round it."""

    default: Learner
    space: SearchSpace | None = None
    is_built_in: bool = False


_registry: dict[str, RegisteredModel] = {}


def register_built_in(name: str, learner: Learner) -> None:
    """Give one of the package's models a name that users cannot take over."""
    _registry[name] = RegisteredModel(learner, is_built_in=True)


def register_model(name: str, model: Any, param_grid: SearchSpace | None = None, *, overwrite: bool = False) -> None:
    """Give a model a name, for ``model=`` and for the members of a `Stack`.

    ``train(model=name)`` tries `model` first, and then random draws from `param_grid`. A family of your own must be
    registered before `load_model` can open a model that holds it, because a saved model names its family and holds no
    code. The name lasts until the process ends.

    Parameters
    ----------
    name : str
        The new name. It cannot be a built-in one.
    model : Learner, str or scikit-learn regressor
        The default configuration, such as ``xs.CNN(...)`` or an instance of your own subclass of `Learner`.
    param_grid : mapping of str to list, optional
        The options of each hyperparameter. By default, the search space of the model's family.
    overwrite : bool, default False
        Whether to replace a model that was registered under this name.

    See Also
    --------
    Learner : How to write a family.
    list_models : The registered names.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> from sklearn.svm import SVR
    >>> xs.register_model("svm", SVR(), {"C": [0.1, 1, 10]}, overwrite=True)
    >>> "svm" in xs.list_models()
    True
    """
    if name in _registry and _registry[name].is_built_in:
        raise ValueError(f"A model called {name!r} is already registered. Choose another name.")
    if name in _registry and not overwrite:
        raise ValueError(f"A model called {name!r} is already registered. Choose another name, or pass overwrite=True.")
    default = as_learner(model)
    space = None
    if param_grid is not None:
        space = _as_search_space(param_grid)
        # This refuses a misspelt hyperparameter now, and not at the first search.
        default.changed({key: options[0] for key, options in space.items()})
    _registry[name] = RegisteredModel(default, space)


def list_models() -> list[str]:
    """List the names that ``model=`` accepts.

    Returns
    -------
    list of str
        The built-in names, and then those from `register_model`.
    """
    return list(_registry)


def as_learner(model: Any) -> Learner:
    """Convert a registered name, a configuration or a scikit-learn regressor to a configuration."""
    if isinstance(model, str):
        return _look_up(model).default
    if isinstance(model, Learner):
        return model
    return Regressor(model)


def family_class(family: str) -> type[Learner]:
    """Return the class that rebuilds the stored configurations of a family."""
    classes = {model.default.family: type(model.default) for model in _registry.values()}
    classes[Regressor.family] = Regressor
    if family not in classes:
        raise ValueError(f"The family {family!r} is not built in. Register it with xs.register_model, then load again.")
    return classes[family]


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
    """Return the distinct configurations to try, adapted to samples that hold `windows`.

    A name without a `param_grid` gives `tune_length` configurations of a random search. Anything else gives every
    combination of the options. Building a configuration checks it, so a mistake costs no training.
    """
    by_digest: dict[str, Learner] = {}
    for choice in _as_list(model):
        is_random_search = isinstance(choice, str) and param_grid is None
        if is_random_search:
            candidates = _random_search(_look_up(choice), windows, n_train, fixed or {}, tune_length, seed)
        else:
            candidates = _grid_search(as_learner(choice), param_grid, fixed)
        n_before = len(by_digest)
        for candidate in candidates:
            learner = candidate.adapted(windows)
            by_digest.setdefault(learner.digest, learner)
            if is_random_search and len(by_digest) - n_before == tune_length:
                break
    return list(by_digest.values())


def windows_to_prepare(
    model: ModelChoice, param_grid: ParamGrid | None, fixed: Mapping[str, Any] | None, widest: int
) -> list[int]:
    """Return the windows to prepare samples with when the user names none. A window may be listed twice."""
    windows: list[int] = []
    for choice in _as_list(model):
        for learner in _grid_search(as_learner(choice), param_grid, fixed):
            windows.extend(learner.wanted_windows(widest))
    return windows


def _look_up(name: str) -> RegisteredModel:
    """Return the model that is registered as `name`."""
    require_known([name], _registry, "model")
    return _registry[name]


def _as_list(model: ModelChoice) -> list[Any]:
    """Return the models of a ``model=`` argument, which may be one or several."""
    if not isinstance(model, list | tuple):
        return [model]
    if not model:
        raise ValueError("model is an empty list. Give at least one configuration.")
    return list(model)


def _as_search_space(values: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return each hyperparameter's options. A list, range or array holds options; all else, a tuple too, is one."""
    space = {}
    for name, value in values.items():
        if getattr(value, "ndim", 0) > 0:
            options = value.tolist()
        elif isinstance(value, list | range):
            options = list(value)
        else:
            options = [value]
        if not options:
            raise ValueError(f"The list of options for {name} is empty.")
        space[name] = options
    return space


def _check_search_size(n_configurations: int) -> None:
    """Refuse a search that could never finish."""
    if n_configurations > MAX_CONFIGURATIONS:
        raise ValueError(
            f"A search of {n_configurations:,} configurations is past the limit of {MAX_CONFIGURATIONS:,}. Give fewer "
            "options, or draw from them at random with a model's name, fixed= and a smaller tune_length."
        )


def _grid_search(base: Learner, param_grid: ParamGrid | None, fixed: Mapping[str, Any] | None) -> Iterator[Learner]:
    """Yield `base` with every combination of the options in `fixed` and in each grid of `param_grid`."""
    grids = [param_grid] if isinstance(param_grid, Mapping) else param_grid
    for grid in grids or [{}]:
        space = _as_search_space({**(fixed or {}), **grid})
        _check_search_size(math.prod(len(options) for options in space.values()))
        for values in product(*space.values()):
            yield base.changed(dict(zip(space, values, strict=True)))


def _random_search(
    model: RegisteredModel,
    windows: tuple[int, ...],
    n_train: int,
    fixed: Mapping[str, Any],
    tune_length: int,
    seed: int,
) -> Iterator[Learner]:
    """Yield the default configuration, as near as `fixed` allows, and then uniform draws from the search space."""
    _check_search_size(tune_length)
    fixed_space = _as_search_space(fixed)
    model_space = model.default.search_space(windows, n_train) if model.space is None else model.space
    space = {**model_space, **fixed_space}

    binding = dict(fixed_space)
    # In a real search, the default too takes a batch size that suits the smallest fold.
    if tune_length > 1 and "batch_size" in space:
        binding["batch_size"] = list(space["batch_size"])
    first = _nearest_allowed(model.default, binding)
    # This refuses an impossible fixed option, which the draws below would skip in silence.
    for name, options in fixed_space.items():
        for value in options:
            first.changed({name: value})
    yield first

    if not space:
        return
    rng = np.random.default_rng(seed)
    for _ in range(DRAWS_PER_CONFIGURATION * tune_length):
        draw = {name: choices[int(rng.integers(len(choices)))] for name, choices in space.items()}
        try:
            yield model.default.changed(draw)
        except ValueError:
            # Each fixed option is valid, but not every combination: "valid" padding needs a large window.
            continue


def _nearest_allowed(learner: Learner, space: SearchSpace) -> Learner:
    """Return `learner` with the first option for each hyperparameter whose value `space` does not allow."""
    parameters = learner.parameters()
    changes = {}
    for name, options in space.items():
        if name not in parameters or parameters[name] not in options:
            changes[name] = options[0]
    return learner.changed(changes)
