"""The scale on which a target is modelled."""

from dataclasses import dataclass
from typing import Final, Literal, TypeVar

import numpy as np

from xsoilcnn._checks import require_choice
from xsoilcnn._kernel import kernel
from xsoilcnn.samples.compositions import to_centred

TransformName = Literal["log", "log1p"] | None
# A part of a composition, in percent, is measured against the rest of it.
PART: Final = "logit"
ScaleName = Literal["log", "log1p", "logit"] | None
Values = TypeVar("Values", float, np.ndarray)

_IDENTITY, _LOG, _LOG1P, _LOGIT = range(4)
_CODES = {None: _IDENTITY, "log": _LOG, "log1p": _LOG1P, PART: _LOGIT}
# In percent. Rounding can take a part to 0 or 100, where it has no logit.
_LEAST_PART = 1e-9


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
        return {None: -np.inf, "log": 0.0, "log1p": -1.0, PART: -_LEAST_PART}[self.name]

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
        return np.log(np.maximum(native, _LEAST_PART) / np.maximum(100 - native, _LEAST_PART))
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
