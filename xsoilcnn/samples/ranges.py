"""The range that a soil property cannot leave, as far as its name, units and values show."""

import math
import re

import numpy as np

from xsoilcnn.samples.units import unit_spelling
from xsoilcnn.tables.names import plain

# Sand, silt, clay and coarse fragments, in the languages and codes of the large surveys.
SHARE_NAMES = (
    r"(?<![a-z])(sand|silt|clay|snd|slt|cly|crf|cfvo|gravel|coarse|stones?\b|sable|limon|argile|arena|limo|arcilla"
    r"|areia|argila|sabbia|ton\b|schluff|zand|klei\b|lutum)"
)
PERCENT = r"%|percent|pct|per cent"
# A share of the values may lie above the whole, up to a multiple of it.
MAX_SLIPS, MAX_EXCESS = 0.01, 1.1
WHOLES = {"fraction": 1.0, "kg/kg": 1.0, "m3/m3": 1.0, "cm3/cm3": 1.0, "g/kg": 1000.0, "cm3/dm3": 1000.0}


def natural_range(name: str, units: str, values: np.ndarray) -> tuple[float, float]:
    """From 0 if no value is negative, and up to the whole if they are shares of one.

    >>> natural_range("clay", "unknown", np.array([3, 80])), natural_range("stock", "t/ha", np.array([3, 80]))
    ((0.0, 100.0), (0.0, inf))
    """
    known = values[~np.isnan(values)]
    if (known < 0).any():
        return -math.inf, math.inf
    whole = _whole(plain(name), units, known)
    return 0.0, whole if _fit_within(known, whole) else math.inf


def _fit_within(values: np.ndarray, whole: float) -> bool:
    """Surveys do hold the odd 104%."""
    return bool((values > whole).sum() <= MAX_SLIPS * len(values) and (values <= MAX_EXCESS * whole).all())


def _whole(name: str, units: str, values: np.ndarray) -> float:
    if re.search(PERCENT, units.lower()):
        return 100.0
    if units != "unknown":
        return WHOLES.get(unit_spelling(units), math.inf)
    highest = values.max(initial=0)
    # A stock of clay is no share.
    if re.search(SHARE_NAMES, name) and "stock" not in name:
        return 1.0 if highest <= 1 else 100.0 if _fit_within(values, 100) else 1000.0 if highest > 150 else math.inf
    piles_up_at_100 = (values == 100).sum() > 1 and highest == 100
    return 100.0 if re.search(PERCENT, name) or piles_up_at_100 else math.inf
