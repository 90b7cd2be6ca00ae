"""The one rule for nodata that nothing declares. Rasters, tables, targets and zones all follow it."""

import logging
from collections.abc import Sequence
from functools import cache

import numpy as np

from xsoilcnn.cube.predictors import ABSURD

logger = logging.getLogger(__name__)

TYPE_LIMITS = (-32767, -32768, -2147483647, -2147483648, 32767, 65535, 2147483647, 4294967295)
# Producers use these for nodata, and often forget to declare them.
USUAL_CODES = (-999, -8888, -9999, -99999, -999999, 9999, 99999, 999999, *TYPE_LIMITS)
# A legend may well have a class 9999, and no class lies near another.
CLASS_CODES = tuple(code for code in USUAL_CODES if code < 0 or code in TYPE_LIMITS)
# These may well be measurements, so they are never masked unasked.
DOUBTFUL_CODES = (-99, -99.9, -999.9, -9999.9, 999)
DOUBTFUL_BY_TYPE = {"uint8": (255,), "int8": (-128,)}
MIN_REPEATS = 5
# A layer's attribute. With the value "none", all that the layer does not declare is a measurement.
UNDECLARED_ATTRIBUTE = "undeclared_nodata"


def standing_apart(values: np.ndarray, codes: Sequence[float]) -> list[float]:
    """Find the codes that mean nodata among `values`, or would if they occurred there.

    A code does if no other value comes half-way to it. It also does if it occurs at least `MIN_REPEATS` times, and
    more often than all values within a tenth of it together.

    >>> standing_apart(np.array([-9999, 3, 999, 700]), [-9999, 999])
    [-9999]
    """
    is_code = {code: holds(values, code) for code in codes}
    others = values[(np.abs(values) < ABSURD) & ~np.any(list(is_code.values()), axis=0)].astype(np.float64)
    found = []
    for code, cells in is_code.items():
        ratios = others / code
        neighbours = np.count_nonzero(np.abs(ratios - 1) < 0.1)
        if (ratios < 0.5).all() or cells.sum() >= max(MIN_REPEATS, neighbours + 1):
            found.append(code)
    return found


def holds(values: np.ndarray, code: float) -> np.ndarray:
    """Mark the values that equal `code`. A float64 code such as -3.4e38 equals a float32 cell only after rounding."""
    with np.errstate(over="ignore"):
        return values == (values.dtype.type(code) if values.dtype.kind == "f" else code)


def undeclared_codes(values: np.ndarray, codes: Sequence[float] = USUAL_CODES) -> list[float]:
    """Find the `codes` that occur in `values` and mean nodata."""
    present = [code for code in codes if holds(values, code).any()]
    return standing_apart(values, present) if present else []


def find_undeclared(
    values: np.ndarray, subject: str, remedy: str, codes: Sequence[float] = USUAL_CODES, doubtful: Sequence[float] = ()
) -> np.ndarray | None:
    """Mark the values that are undeclared nodata, or return None if there are none.

    Parameters
    ----------
    values
        A chunk of a layer, or a column, with NaN for whatever is known to be missing.
    subject
        What to call the values in messages.
    remedy
        How the user settles the matter, with {} for the code.
    codes
        Those to mask, with a warning.
    doubtful
        Those to refuse.
    """
    if not values.size:
        return None
    lowest = np.fmin.reduce(values, axis=None)
    highest = np.fmax.reduce(values, axis=None)
    ends = np.array([lowest, highest])
    for code in doubtful:
        if holds(ends, code).any():
            _refuse_if_apart(values, code, subject, remedy)
    # Most layers reach no code, and are spared the comparisons.
    found = undeclared_codes(values, [code for code in codes if lowest <= code <= highest])
    for code in found:
        _log_once(
            f"{subject} holds {code}, which looks like nodata that is not declared, and is masked. "
            f"Confirm that with {remedy.replace('{}', str(code))}. "
            f"If it is a measurement, keep it with {remedy.replace('{}', 'False')}."
        )
    return np.any([holds(values, code) for code in found], axis=0) if found else None


def _refuse_if_apart(values: np.ndarray, code: float, subject: str, remedy: str) -> None:
    is_code = holds(values, code)
    others = values[~is_code & np.isfinite(values)]
    # Beside a single other value, it is one state of a mask.
    if is_code.sum() < MIN_REPEATS or not others.size or others.min() == others.max():
        return
    if (others / code < 0.5).all():
        raise ValueError(
            f"{subject} holds {code} far from its other values, which may be nodata that is not declared. "
            f"Mask it with {remedy.replace('{}', str(code))}. "
            f"If it is a measurement, keep it with {remedy.replace('{}', 'False')}."
        )


@cache
def _log_once(message: str) -> None:
    """Every chunk of a sea would repeat it."""
    logger.warning("%s", message)
