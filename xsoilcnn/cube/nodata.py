"""The one rule for nodata that nothing declares. Rasters, tables, targets and zones all follow it.

A usual code that no other value comes half-way to is nodata. Any code that is repeated, and that stands out from the
values around it, may be: that is for the user to settle.
"""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from xsoilcnn.cube.predictors import ABSURD

logger = logging.getLogger(__name__)

TYPE_LIMITS = (-32767, -32768, -2147483647, -2147483648, 32767, 65535, 2147483647, 4294967295)
# Producers use these for nodata, and often forget to declare them.
USUAL_CODES = (-999, -8888, -9999, -99999, -999999, -1e20, 9999, 99999, 999999, 1e20, *TYPE_LIMITS)
# A legend may well have a class 9999.
CLASS_CODES = tuple(code for code in USUAL_CODES if code < 0 or code in TYPE_LIMITS)
# How other codes are written. They may be measurements, so they are never masked unasked.
OTHER_CODE = r"-99+\d?0*(\.9+)?|-9\.9+e\+\d+|-1000+|-(\d)\2{3,}|-?1e\+\d+|999+\d?(\.9+)?|-?32766|65534"
BYTE_CODES = {"uint8": (255,), "int8": (-128,)}
MIN_REPEATS = 5
# A layer's attribute. With the value "none", all that the layer does not declare is a measurement.
UNDECLARED_ATTRIBUTE = "undeclared_nodata"


@dataclass(frozen=True)
class NodataSearch:
    """What to look for in a chunk of a layer, or in a column.

    Attributes
    ----------
    subject, remedy
        What to call the values in messages, and how the user settles the matter, with {} for the code.
    masked
        Codes to mask where no other value comes half-way to them.
    always_masked
        Codes to mask whatever else is there, since a model's training values showed them to stand apart.
    refused
        Codes to refuse where they are commoner than the values near them.
    doubtful
        Codes to refuse where no value is near them. So is any other extreme that is written like a code, unless this
        is None.
    settled
        Codes that are never refused, since something else masks them.
    """

    subject: str
    remedy: str
    masked: tuple[float, ...] = USUAL_CODES
    always_masked: tuple[float, ...] = ()
    refused: tuple[float, ...] = USUAL_CODES
    doubtful: tuple[float, ...] | None = ()
    settled: tuple[float, ...] = ()

    def for_classes(self) -> "NodataSearch":
        """No class lies near another, so the neighbours say nothing."""
        return replace(self.without_refusals(), masked=tuple(code for code in self.masked if code in CLASS_CODES))

    def without_refusals(self) -> "NodataSearch":
        return replace(self, refused=(), doubtful=None)

    def find(self, values: np.ndarray) -> np.ndarray | None:
        """Mark the undeclared nodata among `values`, which are NaN where known to be missing; or return None."""
        if not values.size:
            return None
        lowest, highest = _extremes(values)
        if max(-float(lowest), float(highest)) >= ABSURD:
            values = np.where(np.abs(values) < ABSURD, values, np.nan)
            lowest, highest = _extremes(values)
        # Most layers reach no code, and are spared the comparisons.
        reached = [
            code for code in {*self.masked, *self.always_masked, *self.refused} if _within(code, lowest, highest)
        ]
        present = sorted(code for code in reached if holds(values, code).any())
        lone = unreached(values, present) if present else []
        found = [code for code in present if code in self.always_masked or (code in self.masked and code in lone)]
        missing = np.any([holds(values, code) for code in found], axis=0) if found else None
        if missing is not None:
            values = np.where(missing, np.nan, values)
            lowest, highest = _extremes(values)
        for code in found:
            _log_once(self._message(code, "looks like nodata that is not declared, and is masked", "Confirm that"))
        self._refuse(
            values, [code for code in present if code in self.refused and code not in found], (lowest, highest)
        )
        return missing

    def _refuse(self, values: np.ndarray, usual: Sequence[float], extremes: Iterable[np.generic]) -> None:
        suspects = [code for code in usual if outnumbers_neighbours(values, code)]
        for extreme in extremes if self.doubtful is not None else ():
            code = float(f"{float(extreme):.7g}")
            is_doubtful = code in (self.doubtful or ()) or re.fullmatch(OTHER_CODE, f"{code:.7g}")
            if is_doubtful and code not in USUAL_CODES and _is_isolated(values, code):
                suspects.append(code)
        if unsettled := [code for code in suspects if not np.isclose(code, self.settled, rtol=1e-6, atol=0).any()]:
            finding = "stands out from its other values, and may be nodata that is not declared"
            raise ValueError(self._message(unsettled[0], finding, "Mask it"))

    def _message(self, code: float, finding: str, action: str) -> str:
        spelled = spell(code)
        return (
            f"{self.subject} holds {spelled}, which {finding}. {action} with {self.remedy.replace('{}', spelled)}. "
            f"If it is a measurement, keep it with {self.remedy.replace('{}', 'False')}."
        )


def unreached(values: np.ndarray, codes: Sequence[float]) -> list[float]:
    """The `codes` that none of the other values comes half-way to, whether or not they occur.

    >>> unreached(np.array([-9999, 3, 999, 700]), [-9999, 999])
    [-9999]
    """
    is_code = np.any([holds(values, code) for code in codes], axis=0)
    others = values[(np.abs(values) < ABSURD) & ~is_code]
    if not others.size:
        return list(codes)
    return [code for code in codes if max(float(others.min()) / code, float(others.max()) / code) < 0.5]


def outnumbers_neighbours(values: np.ndarray, code: float) -> bool:
    """Whether `code` is repeated, and commoner than all values within a tenth of it together."""
    repeats = int(holds(values, code).sum())
    return repeats >= MIN_REPEATS and repeats > _count_neighbours(values, code)


def undeclared_codes(values: np.ndarray, codes: Sequence[float]) -> list[float]:
    """The `codes` that occur among `values`, and are nodata or may be."""
    present = [code for code in codes if holds(values, code).any()]
    lone = unreached(values, present) if present else []
    return [code for code in present if code in lone or outnumbers_neighbours(values, code)]


def holds(values: np.ndarray, code: float) -> np.ndarray:
    """Mark the values that equal `code`. A float64 code such as -3.4e38 equals a float32 cell only after rounding."""
    with np.errstate(over="ignore"):
        return values == (values.dtype.type(code) if values.dtype.kind == "f" else code)


def spell(code: float) -> str:
    return f"{code:.0f}" if code % 1 == 0 and abs(code) < 1e15 else f"{code:.7g}"


def _extremes(values: np.ndarray) -> tuple[np.generic, np.generic]:
    return np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)


def _within(code: float, lowest: np.generic, highest: np.generic) -> bool:
    margin = 1e-6 * abs(code)
    return float(lowest) - margin <= code <= float(highest) + margin


def _count_neighbours(values: np.ndarray, code: float) -> int:
    return int(np.count_nonzero((np.abs(values / code - 1) < 0.1) & ~holds(values, code)))


def _is_isolated(values: np.ndarray, code: float) -> bool:
    is_code = holds(values, code)
    if is_code.sum() < MIN_REPEATS or _count_neighbours(values, code):
        return False
    others = values[~is_code & np.isfinite(values)]
    # Alone or beside one other value, 255 is a state of a mask.
    return code < 0 or bool(others.size and others.min() < others.max())


@cache
def _log_once(message: str) -> None:
    """Every chunk of a sea would repeat it."""
    logger.warning("%s", message)
