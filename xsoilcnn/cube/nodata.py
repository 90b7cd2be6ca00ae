"""The one rule for nodata that nothing declares. Rasters, tables, targets and zones all follow it.

A usual code, such as -9999, is nodata if it is *distant*: no other value comes half-way to it from zero. Any code that
is repeated, and that stands out from the values around it, may be nodata. That is for the user to settle.
"""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from xsoilcnn.cube.predictors import FILL_THRESHOLD

logger = logging.getLogger(__name__)

# A layer's attribute. With the value "none", all that the layer does not declare is a measurement.
UNDECLARED_ATTRIBUTE = "undeclared_nodata"

# The ends of the integer types of 16 and 32 bits.
TYPE_LIMITS = (-32767, -32768, -2147483647, -2147483648, 32767, 65535, 2147483647, 4294967295)
# Producers use these for nodata, and often forget to declare them.
USUAL_CODES = (-999, -8888, -9999, -99999, -999999, -1e20, 9999, 99999, 999999, 1e20, *TYPE_LIMITS)
# The usual codes that mean nodata among classes too. A legend may well have a class 9999.
CODES_AMONG_CLASSES = tuple(code for code in USUAL_CODES if code < 0 or code in TYPE_LIMITS)
# By stored type, the ends of the bytes. They are as often values as nodata.
BYTE_CODES = {"uint8": (255,), "int8": (-128,)}
# How other codes are written. They may be measurements, so they are never masked unasked.
OTHER_CODE_PATTERN = re.compile(
    r"""
      -99+\d?0*(\.9+)?  # -99, -9998, -99000, -999.9
    | -9\.9+e\+\d+      # -9.99e+08
    | -1000+            # -1000, -10000
    | -(\d)\2{3,}       # -1111, -77777
    | -?1e\+\d+         # 1e+10
    | 999+\d?(\.9+)?    # 999, 9998, 999.9
    | -?32766 | 65534   # next to the ends of a type
    """,
    re.VERBOSE,
)

# A code is distant if no other value reaches this share of it.
DISTANT_SHARE = 0.5
# A code's neighbours are the values that differ from it by less than this share of it.
NEIGHBOUR_SHARE = 0.1
# A code that occurs less often does not stand out.
MIN_REPEATS = 5
# Relative. A code may differ so much from itself after rounding to float32.
ROUNDING_TOLERANCE = 1e-6


@dataclass(frozen=True)
class NodataSearch:
    """Which codes to look for in a chunk of a layer, or in a column, and what to do about each.

    To *refuse* a code is to raise an error that asks the user to settle whether it is nodata.

    Attributes
    ----------
    subject
        What messages call the values, such as "Layer 'dem'".
    remedy
        How the user settles the matter, with {} in place of the code.
    mask_if_distant
        Codes to mask where no other value comes half-way to them.
    mask_always
        Codes to mask whatever else is there, since they were distant from a model's training values.
    refuse_if_common
        Codes to refuse where they are commoner than their neighbours.
    refuse_if_isolated
        Codes to refuse where they are the lowest or highest value and have no neighbours. The same goes for any value
        that is written like a code, unless this is None.
    never_refuse
        Codes that something else masks.
    """

    subject: str
    remedy: str
    mask_if_distant: tuple[float, ...] = USUAL_CODES
    mask_always: tuple[float, ...] = ()
    refuse_if_common: tuple[float, ...] = USUAL_CODES
    refuse_if_isolated: tuple[float, ...] | None = ()
    never_refuse: tuple[float, ...] = ()

    def for_classes(self) -> "NodataSearch":
        """Return the search for class codes. It refuses nothing, since a class's neighbours say nothing about it."""
        codes = tuple(code for code in self.mask_if_distant if code in CODES_AMONG_CLASSES)
        return replace(self.without_refusals(), mask_if_distant=codes)

    def without_refusals(self) -> "NodataSearch":
        """Return a search that masks the same codes, and never raises."""
        return replace(self, refuse_if_common=(), refuse_if_isolated=None)

    def find(self, values: np.ndarray) -> np.ndarray | None:
        """Mark the undeclared nodata among `values`, which are NaN where they are known to be missing.

        Return None if there is none, and raise a ValueError for a code that the user has to settle.
        """
        if not values.size:
            return None
        lowest, highest = _nan_range(values)
        if max(-lowest, highest) >= FILL_THRESHOLD:
            values = np.where(np.abs(values) < FILL_THRESHOLD, values, np.nan)
            lowest, highest = _nan_range(values)

        present = self._present_codes(values, lowest, highest)
        distant = distant_codes(values, present)
        masked = [code for code in present if self._is_masked(code, is_distant=code in distant)]
        missing = None
        if masked:
            missing = _equals_any_code(values, masked)
            values = np.where(missing, np.nan, values)
            lowest, highest = _nan_range(values)
        for code in masked:
            _log_once(self._message(code, "looks like nodata that is not declared, and is masked", "Confirm that"))

        unmasked = [code for code in present if code in self.refuse_if_common and code not in masked]
        common = [code for code in unmasked if _outnumbers_neighbours(values, code)]
        self._refuse([*common, *self._isolated_codes(values, (lowest, highest))])
        return missing

    def _present_codes(self, values: np.ndarray, lowest: float, highest: float) -> list[float]:
        """Return the listed codes that occur among `values`, in ascending order."""
        codes = {*self.mask_if_distant, *self.mask_always, *self.refuse_if_common}
        # Most layers reach no code, and are spared the comparisons.
        in_range = [code for code in codes if _is_in_range(code, lowest, highest)]
        return sorted(code for code in in_range if equals_code(values, code).any())

    def _is_masked(self, code: float, is_distant: bool) -> bool:
        return code in self.mask_always or (is_distant and code in self.mask_if_distant)

    def _isolated_codes(self, values: np.ndarray, extremes: Iterable[float]) -> list[float]:
        """Return those of the `extremes` that look like a code, other than the usual ones, and have no neighbours."""
        if self.refuse_if_isolated is None:
            return []
        isolated = []
        for extreme in extremes:
            # Seven digits undo the rounding to float32.
            text = f"{extreme:.7g}"
            code = float(text)
            looks_like_code = code in self.refuse_if_isolated or OTHER_CODE_PATTERN.fullmatch(text)
            if looks_like_code and code not in USUAL_CODES and _is_isolated(values, code):
                isolated.append(code)
        return isolated

    def _refuse(self, codes: Sequence[float]) -> None:
        """Raise for the first of the `codes` that nothing else masks."""
        for code in codes:
            if not np.isclose(code, self.never_refuse, rtol=ROUNDING_TOLERANCE, atol=0).any():
                finding = "stands out from its other values, and may be nodata that is not declared"
                raise ValueError(self._message(code, finding, "Mask it"))

    def _message(self, code: float, finding: str, action: str) -> str:
        text = format_code(code)
        return (
            f"{self.subject} holds {text}, which {finding}. {action} with {self.remedy.replace('{}', text)}. "
            f"If it is a measurement, keep it with {self.remedy.replace('{}', 'False')}."
        )


def undeclared_codes(values: np.ndarray, codes: Sequence[float]) -> list[float]:
    """Return the `codes` that occur among `values`, and that are nodata or may be."""
    present = [code for code in codes if equals_code(values, code).any()]
    distant = distant_codes(values, present)
    return [code for code in present if code in distant or _outnumbers_neighbours(values, code)]


def distant_codes(values: np.ndarray, codes: Sequence[float]) -> list[float]:
    """Return the `codes` that none of the other values comes half-way to, whether or not they occur.

    Examples
    --------
    >>> distant_codes(np.array([-9999, 3, 999, 700]), [-9999, 999])
    [-9999]
    """
    if not codes:
        return []
    others = values[(np.abs(values) < FILL_THRESHOLD) & ~_equals_any_code(values, codes)]
    if not others.size:
        return list(codes)
    lowest = float(others.min())
    highest = float(others.max())
    return [code for code in codes if max(lowest / code, highest / code) < DISTANT_SHARE]


def equals_code(values: np.ndarray, code: float) -> np.ndarray:
    """Mark the values that equal `code`. A float64 code such as -3.4e38 equals a float32 cell only after rounding."""
    with np.errstate(over="ignore"):
        if values.dtype.kind == "f":
            return values == values.dtype.type(code)
        return values == code


def format_code(code: float) -> str:
    """Return a code as the user would type it: -9999, -999.9 or 1e+20."""
    return f"{code:.0f}" if code % 1 == 0 and abs(code) < 1e15 else f"{code:.7g}"


def _equals_any_code(values: np.ndarray, codes: Sequence[float]) -> np.ndarray:
    return np.any([equals_code(values, code) for code in codes], axis=0)


def _nan_range(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest value. Unlike `np.nanmin`, this does not warn if all are NaN."""
    return float(np.fmin.reduce(values, axis=None)), float(np.fmax.reduce(values, axis=None))


def _is_in_range(code: float, lowest: float, highest: float) -> bool:
    margin = ROUNDING_TOLERANCE * abs(code)
    return lowest - margin <= code <= highest + margin


def _count_neighbours(values: np.ndarray, code: float) -> int:
    is_near = np.abs(values / code - 1) < NEIGHBOUR_SHARE
    return int(np.count_nonzero(is_near & ~equals_code(values, code)))


def _outnumbers_neighbours(values: np.ndarray, code: float) -> bool:
    """Return whether `code` is repeated, and commoner than all its neighbours together."""
    n_repeats = int(equals_code(values, code).sum())
    return n_repeats >= MIN_REPEATS and n_repeats > _count_neighbours(values, code)


def _is_isolated(values: np.ndarray, code: float) -> bool:
    """Return whether `code` is repeated, has no neighbours, and is not one of the two states of a mask."""
    is_code = equals_code(values, code)
    if is_code.sum() < MIN_REPEATS or _count_neighbours(values, code):
        return False
    if code < 0:
        return True
    # Alone or beside one other value, a positive code such as 255 is a state of a mask.
    others = values[~is_code & np.isfinite(values)]
    return bool(others.size and others.min() < others.max())


@cache
def _log_once(message: str) -> None:
    """Log a message only once, since every chunk of a sea would repeat it."""
    logger.warning("%s", message)
