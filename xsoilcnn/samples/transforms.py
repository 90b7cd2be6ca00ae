"""The scale on which a target is modelled."""

from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from xsoilcnn._checks import require_choice
from xsoilcnn._kernel import kernel

TransformName = Literal["log", "log1p"] | None
Values = TypeVar("Values", float, np.ndarray)

_IDENTITY, _LOG, _LOG1P = range(3)
_CODES = {None: _IDENTITY, "log": _LOG, "log1p": _LOG1P}


@dataclass(frozen=True)
class Transform:
    name: TransformName = None

    def __post_init__(self) -> None:
        require_choice("transform", self.name, _CODES)

    @property
    def code(self) -> int:
        """The transform as kernels take it, with `forward` and `inverse`."""
        return _CODES[self.name]

    @property
    def infimum(self) -> float:
        """Targets must lie above this."""
        return {None: -np.inf, "log": 0.0, "log1p": -1.0}[self.name]

    def forward(self, native: np.ndarray) -> np.ndarray:
        return forward(np.array(native, np.float64).ravel(), self.code).reshape(native.shape)

    def inverse(self, modelled: np.ndarray) -> np.ndarray:
        return inverse(np.array(modelled, np.float64).ravel(), self.code).reshape(modelled.shape)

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


@kernel
def forward(native: Values, code: int) -> Values:
    if code == _LOG:
        return np.log(native)
    return np.log1p(native) if code == _LOG1P else native


@kernel
def inverse(modelled: Values, code: int) -> Values:
    if code == _LOG:
        return np.exp(modelled)
    return np.expm1(modelled) if code == _LOG1P else modelled
