"""From `model=` and its companions to the configurations that a run tries."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from xsoilcnn.learners.families import Entry, ModelChoice, as_learner, as_options, entry_named
from xsoilcnn.learners.protocol import Learner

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
