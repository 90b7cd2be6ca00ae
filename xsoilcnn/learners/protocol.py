"""What a model family must do. Folds, tuning, ensembles, intervals and maps know nothing else of it."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from affine import Affine
from pyproj import Transformer

from xsoilcnn._checks import require_known
from xsoilcnn._hardware import CPU, Hardware
from xsoilcnn.cube.encoding import Channel, Encoding
from xsoilcnn.learners.means import patch_means

CELLS_PER_BATCH = 2**15
DEFAULT_WINDOWS = (1, 9)


@dataclass(frozen=True, eq=False)
class Patches:
    """Some `rows` of raw (sample, predictor, y, x) patches, encoded on demand.

    All folds and seeds share one raw array, and none holds an encoded copy of it. A network computes on `device`.
    Coordinates are in the model's CRS, and `on_sphere` says if those are degrees.
    """

    raw: np.ndarray
    all_coordinates: np.ndarray
    rows: np.ndarray
    encoding: Encoding
    device: str = "cpu"
    on_sphere: bool = False
    kept: np.ndarray | None = None
    known_means: tuple[tuple[int, ...], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def channels(self) -> Sequence[Channel]:
        """The encoding's, or those of them that are `kept`."""
        every = self.encoding.channels
        return every if self.kept is None else [every[position] for position in self.kept]

    @property
    def n_channels(self) -> int:
        return len(self.channels)

    @property
    def coordinates(self) -> np.ndarray:
        """(row, 2): x and y."""
        return self.all_coordinates[self.rows]

    def take(self, positions: np.ndarray | slice, window: int) -> np.ndarray:
        """Encode some rows as (row, y, x, channel), cropped to `window`."""
        cells = self.encoding.encode(self.raw, self.rows[positions], (self.raw.shape[-1] - window) // 2)
        return cells if self.kept is None else cells.take(self.kept, axis=-1)

    @staticmethod
    def rows_per_batch(window: int) -> int:
        return max(1, CELLS_PER_BATCH // window**2)

    def batches(self, window: int) -> Iterator[np.ndarray]:
        """Encode all rows, a few at a time."""
        step = self.rows_per_batch(window)
        return (self.take(slice(start, start + step), window) for start in range(0, len(self), step))

    def means(self, windows: tuple[int, ...]) -> np.ndarray:
        """(row, feature): every channel's mean over the first window, then over the second, and so on."""
        if self.known_means and self.known_means[0] == windows:
            return self.known_means[1]
        return np.concatenate([patch_means(batch, windows) for batch in self.batches(windows[-1])])

    def with_means(self, windows: tuple[int, ...]) -> Self:
        """The same patches, which remember their `means`."""
        return replace(self, known_means=(windows, self.means(windows)))

    def keeping(self, channels: np.ndarray) -> Self:
        """With only some of the encoding's `channels`."""
        known = self.known_means and (
            self.known_means[0],
            self.known_means[1].reshape(len(self), -1, self.n_channels)[..., channels].reshape(len(self), -1),
        )
        return replace(self, kept=channels, known_means=known)

    def subset(self, positions: np.ndarray) -> Self:
        known = self.known_means and (self.known_means[0], self.known_means[1][positions])
        return replace(self, rows=self.rows[positions], known_means=known)


@dataclass(frozen=True, eq=False)
class Tile:
    """Encoded (y, x, channel) cells with their halo. `valid` and `transform` cover the inside only.

    `to_model` leads from the cube's CRS to the model's, if they differ.
    """

    channels: np.ndarray
    valid: np.ndarray
    transform: Affine
    hardware: Hardware = CPU
    to_model: Transformer | None = None

    @property
    def halo(self) -> int:
        return (len(self.channels) - len(self.valid)) // 2

    @property
    def coordinates(self) -> np.ndarray:
        """(cell, 2): the centres of the valid cells, in the model's CRS."""
        (rows, columns), place = np.nonzero(self.valid), self.transform
        centres = np.column_stack([place.c + (columns + 0.5) * place.a, place.f + (rows + 0.5) * place.e])
        return centres if self.to_model is None else np.column_stack(self.to_model.transform(*centres.T))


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
