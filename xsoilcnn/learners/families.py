"""The families by name, and the configurations that a `model=` argument stands for."""

from collections.abc import Sequence

import numpy as np

from xsoilcnn._checks import require_known
from xsoilcnn.learners.cnn.config import CNN
from xsoilcnn.learners.protocol import Learner

ModelChoice = str | Learner | Sequence[Learner]

FAMILIES: dict[str, type[Learner]] = {"cnn": CNN}
DEFAULT_WINDOWS = (1, 9)


def family_named(name: str) -> type[Learner]:
    require_known([name], FAMILIES, "model")
    return FAMILIES[name]


def given_configurations(model: ModelChoice) -> list[Learner]:
    """The configurations that the user spelled out; for a family's name, its default one."""
    if isinstance(model, str):
        return [family_named(model)()]
    given = list(model) if isinstance(model, list | tuple) else [model]
    if not given or not all(isinstance(learner, Learner) for learner in given):
        raise TypeError(
            f"model must be a family's name, a configuration such as xs.CNN(), or a list of them, not {model!r}."
        )
    return given  # type: ignore[return-value]


def windows_for(model: ModelChoice) -> list[int]:
    """The windows to prepare samples with, when the user names none."""
    return [size for learner in given_configurations(model) for size in learner.used_windows or DEFAULT_WINDOWS]


def configurations(model: ModelChoice, windows: tuple[int, ...], tune_length: int, seed: int) -> list[Learner]:
    """The configurations to try. A family name gives its default, then distinct draws up to `tune_length`."""
    grid = [learner.adapted(windows) for learner in given_configurations(model)]
    if isinstance(model, str):
        rng = np.random.default_rng(seed)
        for _ in range(100 * tune_length):
            if len(grid) < tune_length and (drawn := grid[0].draw(rng, windows)) not in grid:
                grid.append(drawn)
    return grid
