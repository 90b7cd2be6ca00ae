"""The scale on which one target is modelled: native, logarithmic, or the logit of a part of a composition."""

from dataclasses import dataclass
from typing import Final, Literal, TypeVar

import numpy as np

from xsoilcnn._core.checks import require_choice
from xsoilcnn._core.compute import kernel

# The transforms that a user can choose.
TransformName = Literal["log", "log1p"] | None
# The scales that a recipe can hold.
ScaleName = Literal["log", "log1p", "logit"] | None
# The lowest and the highest value that a prediction may take, in native units.
Clamp = tuple[float, float]
Values = TypeVar("Values", float, np.ndarray)

# The scale of a part of a composition, which measures it, in percent, against the rest.
LOGIT: Final = "logit"
# Rounding can take a part to 0 or 100, where it has no logit.
MIN_PART_PERCENT = 1e-9
LOWER_LIMITS = {None: -np.inf, "log": 0.0, "log1p": -1.0, LOGIT: -MIN_PART_PERCENT}

# Compiled kernels take a scale as one of these numbers.
_IDENTITY_CODE, _LOG_CODE, _LOG1P_CODE, _LOGIT_CODE = range(4)
_CODES = {None: _IDENTITY_CODE, "log": _LOG_CODE, "log1p": _LOG1P_CODE, LOGIT: _LOGIT_CODE}


@dataclass(frozen=True)
class Transform:
    """The way from one target's native units to the scale on which its errors are measured, and back.

    Examples
    --------
    >>> Transform("log").inverse(np.array([0.0, 5.0]), clamp=(0, 100))
    array([  1., 100.])
    """

    name: ScaleName = None

    def __post_init__(self) -> None:
        require_choice("transform", self.name, _CODES)

    @property
    def code(self) -> int:
        """The number by which the kernels `to_modelled` and `to_native` know this transform."""
        return _CODES[self.name]

    @property
    def is_logarithmic(self) -> bool:
        """Whether errors on this scale are factors in native units."""
        return self.name in {"log", "log1p"}

    @property
    def lower_limit(self) -> float:
        """The value that all native values must lie above."""
        return LOWER_LIMITS[self.name]

    def forward(self, native: np.ndarray) -> np.ndarray:
        """Convert native values of any shape to the modelled scale."""
        flat = np.array(native, np.float64).ravel()
        return to_modelled(flat, self.code).reshape(native.shape)

    def inverse(self, modelled: np.ndarray, clamp: Clamp = (-np.inf, np.inf)) -> np.ndarray:
        """Convert values of any shape to native units, and keep them within `clamp`."""
        flat = np.array(modelled, np.float64).ravel()
        native = to_native(flat, self.code).reshape(np.shape(modelled))
        return native.clip(*clamp, out=native)

    def slope(self, native: np.ndarray) -> np.ndarray:
        """Return how far each native value moves for one unit on the modelled scale."""
        if self.name == LOGIT:
            return native * (1 - native / 100)
        if self.is_logarithmic:
            return native - self.lower_limit
        return np.ones_like(native)

    def require_domain(self, target: str, native: np.ndarray) -> None:
        """Refuse values of `target` that cannot be transformed."""
        is_outside = native <= self.lower_limit
        if not is_outside.any():
            return
        lowest = native[is_outside].min()
        alternative = "use transform='log1p'" if lowest > -1 else "use transform=None"
        raise ValueError(
            f"transform={self.name!r} needs values above {self.lower_limit:g}, but {target!r} has "
            f"{is_outside.sum()} that are not (the lowest is {lowest:g}). Drop those rows with "
            f"target_min={self.lower_limit:g}, or {alternative}."
        )


@kernel
def to_modelled(native: Values, code: int) -> Values:
    """Apply the transform whose `Transform.code` is `code`."""
    if code == _LOGIT_CODE:
        return np.log(np.maximum(native, MIN_PART_PERCENT) / np.maximum(100 - native, MIN_PART_PERCENT))
    if code == _LOG_CODE:
        return np.log(native)
    if code == _LOG1P_CODE:
        return np.log1p(native)
    return native


@kernel
def to_native(modelled: Values, code: int) -> Values:
    """Undo the transform whose `Transform.code` is `code`."""
    if code == _LOGIT_CODE:
        return 100 / (1 + np.exp(-modelled))
    if code == _LOG_CODE:
        return np.exp(modelled)
    if code == _LOG1P_CODE:
        return np.expm1(modelled)
    return modelled
