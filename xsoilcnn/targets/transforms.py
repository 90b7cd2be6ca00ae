"""The scale on which a target is modelled: native, logarithmic, or the log-ratios of a composition."""

from dataclasses import dataclass
from typing import Final, Literal, TypeVar

import numpy as np

from xsoilcnn._core.checks import require_choice
from xsoilcnn._core.compute import kernel

TEXTURE = ("clay", "sand", "silt")
# The share that stands in for a part too small to be measured: one unit of a texture given in g/kg.
FLOOR = 1e-3


def balances(parts: int) -> np.ndarray:
    """The orthonormal (coordinate, part) basis in which coordinate i sets the first i + 1 parts against the next.

    >>> balances(3).round(3)
    array([[ 0.707, -0.707,  0.   ],
           [ 0.408,  0.408, -0.816]])
    """
    before = np.arange(1, parts)[:, None]
    return (np.tri(parts - 1, parts) - before * np.eye(parts - 1, parts, 1)) / np.sqrt(before * (before + 1))


def to_log_ratios(parts: np.ndarray, axis: int = -1, floor: float = FLOOR) -> np.ndarray:
    """One coordinate fewer than there are parts, whatever those sum to. NaN if one is NaN, or none is positive.

    A part below `floor` of the total, such as 0, is raised to that, which leaves the others' ratios as they were.

    >>> to_log_ratios(np.array([[20, 20, 20], [100, 0, 0]])).round(2) + 0
    array([[0.  , 0.  ],
           [4.88, 2.82]])
    """
    own = np.moveaxis(parts, axis, 0)
    total = np.maximum(own, 0).sum(axis=0)
    logs = np.maximum(own, np.where(total > 0, floor * total, np.nan))
    np.log(logs, out=logs)
    return np.moveaxis(np.einsum("cp,p...->c...", balances(len(own)), logs), 0, axis)


def to_centred(parts: np.ndarray) -> np.ndarray:
    """The log-ratios as one coordinate per part, along the last axis. Distances stay, and no order of parts matters."""
    return to_log_ratios(parts) @ balances(parts.shape[-1])


def from_log_ratios(coordinates: np.ndarray, axis: int = -1, total: float = 100.0) -> np.ndarray:
    """The positive parts that sum to `total`.

    >>> from_log_ratios(to_log_ratios(np.array([33, 33, 33.0]))).round(1)
    array([33.3, 33.3, 33.3])
    """
    own = np.moveaxis(coordinates, axis, 0)
    logs = np.einsum("cp,c...->p...", balances(len(own) + 1), own)
    parts = np.exp(logs - logs.max(axis=0))
    return np.moveaxis(total * parts / parts.sum(axis=0), 0, axis)


TransformName = Literal["log", "log1p"] | None
# A part of a composition, in percent, is measured against the rest of it.
PART: Final = "logit"
ScaleName = Literal["log", "log1p", "logit"] | None
Values = TypeVar("Values", float, np.ndarray)

_IDENTITY, _LOG, _LOG1P, _LOGIT = range(4)
_CODES = {None: _IDENTITY, "log": _LOG, "log1p": _LOG1P, PART: _LOGIT}
# In percent. Rounding can take a part to 0 or 100, where it has no logit.
_MIN_PART = 1e-9


@dataclass(frozen=True)
class Transform:
    name: ScaleName = None

    def __post_init__(self) -> None:
        require_choice("transform", self.name, _CODES)

    @property
    def code(self) -> int:
        """The transform as kernels take it, with `forward` and `inverse`."""
        return _CODES[self.name]

    @property
    def infimum(self) -> float:
        """Targets must lie above this."""
        return {None: -np.inf, "log": 0.0, "log1p": -1.0, PART: -_MIN_PART}[self.name]

    def forward(self, native: np.ndarray) -> np.ndarray:
        return forward(np.array(native, np.float64).ravel(), self.code).reshape(native.shape)

    def inverse(self, modelled: np.ndarray, clamp: tuple[float, float] = (-np.inf, np.inf)) -> np.ndarray:
        """Native values, kept within `clamp`."""
        native = inverse(np.array(modelled, np.float64).ravel(), self.code).reshape(np.shape(modelled))
        return native.clip(*clamp, out=native)

    def slope(self, native: np.ndarray) -> np.ndarray:
        """How far the native value moves for a unit on the modelled scale."""
        if self.name == PART:
            return native * (1 - native / 100)
        return native - self.infimum if self.name else np.ones_like(native)

    def require_domain(self, target: str, native: np.ndarray) -> None:
        outside = native <= self.infimum
        if outside.any():
            lowest = native[outside].min()
            other = "use transform='log1p'" if lowest > -1 else "use transform=None"
            raise ValueError(
                f"transform={self.name!r} needs values above {self.infimum:g}, but {target!r} has "
                f"{outside.sum()} that are not (the lowest is {lowest:g}). Drop those rows with "
                f"target_min={self.infimum:g}, or {other}."
            )


@dataclass(frozen=True)
class Transforms:
    """The scales of all `targets`, each property's `depths` in a row. Arrays have the targets on their last axis.

    Learners get the parts of a composition as centred log-ratios, one for each part. The errors of a single part
    are measured on its own scale, the logit.
    """

    targets: tuple[str, ...] = ()
    scales: tuple[ScaleName, ...] = ()
    depths: int = 1

    def __getitem__(self, target: int | str) -> Transform:
        return Transform(self.scales[self.targets.index(target) if isinstance(target, str) else target])

    @property
    def name(self) -> str | None:
        """The scales in words, unless all are native."""
        words = dict.fromkeys("log-ratio" if scale == PART else scale or "none" for scale in self.scales)
        return ", ".join(words) if any(self.scales) else None

    @property
    def compositions(self) -> list[list[int]]:
        """The positions of the parts, for each depth."""
        parts = [t for t, scale in enumerate(self.scales) if scale == PART]
        return [parts[depth :: self.depths] for depth in range(self.depths)] if parts else []

    def parts_with(self, target: int) -> list[int]:
        """The composition that `target` is a part of; or itself alone."""
        return self.compositions[target % self.depths] if self.scales[target] == PART else [target]

    def forward(self, native: np.ndarray) -> np.ndarray:
        modelled = np.stack([self[t].forward(native[..., t]) for t in range(len(self.targets))], axis=-1)
        for parts in self.compositions:
            modelled[..., parts] = to_centred(native[..., parts])
        return modelled


@kernel
def forward(native: Values, code: int) -> Values:
    if code == _LOGIT:
        return np.log(np.maximum(native, _MIN_PART) / np.maximum(100 - native, _MIN_PART))
    if code == _LOG:
        return np.log(native)
    return np.log1p(native) if code == _LOG1P else native


@kernel
def inverse(modelled: Values, code: int) -> Values:
    if code == _LOGIT:
        return 100 / (1 + np.exp(-modelled))
    if code == _LOG:
        return np.exp(modelled)
    return np.expm1(modelled) if code == _LOG1P else modelled


Clamp = tuple[float, float]


MIN_ROWS = 20
