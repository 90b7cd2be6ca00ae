"""What a model family must do. Folds, tuning, ensembles, intervals and maps know nothing else of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from affine import Affine

from xsoilcnn.cube.encoding import Encoding


@dataclass(frozen=True, eq=False)
class Patches:
    """Some `rows` of raw (sample, predictor, y, x) patches, encoded on demand.

    All folds and seeds share one raw array, and none holds an encoded copy of it.
    """

    raw: np.ndarray
    all_coordinates: np.ndarray
    rows: np.ndarray
    encoding: Encoding

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def n_channels(self) -> int:
        return len(self.encoding.channels)

    @property
    def coordinates(self) -> np.ndarray:
        """(row, 2): x and y."""
        return self.all_coordinates[self.rows]

    def take(self, positions: np.ndarray | slice, window: int) -> np.ndarray:
        """Encode some rows as (row, y, x, channel), cropped to `window`."""
        return self.encoding.encode(self.raw, self.rows[positions], (self.raw.shape[-1] - window) // 2)


@dataclass(frozen=True, eq=False)
class Tile:
    """Encoded (y, x, channel) cells with their halo. `valid` and `transform` cover the inside only."""

    channels: np.ndarray
    valid: np.ndarray
    transform: Affine


@dataclass(frozen=True, eq=False)
class Member:
    """What one seed learned, as plain data that can be hashed, sent and stored without running code."""

    seed: int
    arrays: dict[str, np.ndarray]
    info: dict[str, Any] = field(default_factory=dict)


class Engine(ABC):
    """Members made ready to predict. Results are (member, row, target), on the modelled scale."""

    @abstractmethod
    def predict_patches(self, patches: Patches) -> np.ndarray: ...

    @abstractmethod
    def predict_tile(self, tile: Tile) -> np.ndarray:
        """Predict the valid cells in row-major order, each as `predict_patches` would."""


@dataclass(frozen=True)
class Learner(ABC):
    """One configuration of a family."""

    family: ClassVar[str]

    @property
    @abstractmethod
    def used_windows(self) -> tuple[int, ...]:
        """The windows that it reads, smallest first; empty until `adapted` if it leaves them to the samples."""

    @abstractmethod
    def adapted(self, windows: tuple[int, ...]) -> Self:
        """This configuration with whatever it left open settled for samples that hold `windows`."""

    @classmethod
    @abstractmethod
    def draw(cls, rng: np.random.Generator, windows: tuple[int, ...]) -> Self:
        """A random configuration from the family's search space."""

    @abstractmethod
    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        """Learn (row, target) values on the modelled scale, NaN where not measured.

        Any split of the rows that the family makes keeps `groups` whole. The result depends on the
        arguments alone.
        """

    @abstractmethod
    def engine(self, members: Sequence[Member], n_channels: int, n_targets: int) -> Engine: ...

    def parameters(self) -> dict[str, Any]:
        """The configuration as JSON-ready values."""
        return asdict(self)

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(**parameters)
