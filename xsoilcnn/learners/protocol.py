"""What a model family must do. Folds, tuning, ensembles, intervals and maps know nothing else of it."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from xsoilcnn._core.checks import require_known
from xsoilcnn.learners.inputs import Patches, Tile

# Nanoseconds on one core with AVX-512, which docs/performance.md compares with timed maps.
MULTIPLY_ADD, ACTIVATION, TREE_STEP = 0.0085, 0.6, 1.5


def map_cost(multiply_adds: float = 0, activations: float = 0, tree_steps: float = 0) -> float:
    """Core seconds for a million cells, from the work for each.

    >>> map_cost(multiply_adds=100_000, activations=250)
    1.0
    """
    return round((MULTIPLY_ADD * multiply_adds + ACTIVATION * activations + TREE_STEP * tree_steps) / 1000, 3)


DEFAULT_WINDOWS = (1, 9)


@dataclass(frozen=True, eq=False)
class Member:
    """What one seed learned: plain arrays or, for a foreign family, its fitted `estimators`.

    `info` holds JSON values. Its "complexity" ranks configurations of a family from simple to elaborate.
    """

    seed: int
    arrays: dict[str, np.ndarray]
    info: dict[str, Any] = field(default_factory=dict)
    estimators: tuple[Any, ...] = ()

    def part(self, name: str) -> "Member":
        """The arrays whose names start with `name` and a dot, without that."""
        own = {key.removeprefix(f"{name}."): one for key, one in self.arrays.items() if key.startswith(f"{name}.")}
        return Member(self.seed, own)


class Engine(ABC):
    """Members made ready to predict. Results are (member, row, target), on the modelled scale."""

    @abstractmethod
    def predict_patches(self, patches: Patches) -> np.ndarray: ...

    @abstractmethod
    def predict_tile(self, tile: Tile) -> np.ndarray:
        """Predict the valid cells in row-major order, each as `predict_patches` would."""

    def predict_with_parts(self, patches: Patches) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Predictions, and by name those of the models that they combine."""
        return self.predict_patches(patches), {}


@dataclass(frozen=True)
class Learner(ABC):
    """One configuration of a family. Subclasses are frozen dataclasses whose fields are the hyperparameters."""

    family: ClassVar[str]

    @property
    @abstractmethod
    def used_windows(self) -> tuple[int, ...]:
        """The windows that it reads, smallest first; empty until `adapted` if it leaves them to the samples."""

    @property
    def is_random(self) -> bool:
        """Whether seeds differ. If not, only one is trained."""
        return True

    @property
    def reads_coordinates(self) -> bool:
        return False

    @abstractmethod
    def adapted(self, windows: tuple[int, ...]) -> Self:
        """This configuration with whatever it left open settled for samples that hold `windows`."""

    def wanted_windows(self, widest: int) -> tuple[int, ...]:
        """The windows that `fit` prepares for it. Those that are left open should not exceed `widest`."""
        return self.used_windows or DEFAULT_WINDOWS

    def rivals(self) -> dict[str, "Learner"]:
        """By name, simpler models that its report scores on the same folds."""
        return {}

    def search_space(self, windows: tuple[int, ...], n_train: int) -> dict[str, list[Any]]:
        """The options of each hyperparameter that a random search draws from."""
        return {}

    @abstractmethod
    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        """Learn (row, target) values on the modelled scale, NaN where not measured.

        Any split of the rows that the family makes keeps `groups` whole. The result depends on the
        arguments alone.
        """

    @abstractmethod
    def engine(self, members: Sequence[Member], n_channels: int, n_targets: int) -> Engine: ...

    def inspector(self) -> type | None:
        """The subclass of `Inspector` that gives this family's gradients or short cuts to importance, if any."""
        return None

    def parameters(self) -> dict[str, Any]:
        """The hyperparameters by name."""
        return asdict(self)

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(**parameters)

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other values for some of its `parameters`."""
        require_known(changes, self.parameters(), "hyperparameter")
        return replace(self, **changes)

    @property
    def digest(self) -> str:
        """Equal for equal configurations, in any process."""
        return hashlib.sha256(json.dumps([self.family, self.parameters()], sort_keys=True).encode()).hexdigest()[:16]

    def _settle(self, **values: Any) -> None:
        """Store checked values in their one spelling, from `__post_init__`."""
        for name, value in values.items():
            object.__setattr__(self, name, value)
