"""The range that a soil property cannot leave, as far as its name, units and values show."""

import math
import re

import numpy as np

from xsoilcnn.samples.units import unit_spelling
from xsoilcnn.tables.names import words_of

# Sand, silt, clay and coarse fragments, in the languages and codes of the large surveys.
SHARE_NAME = (
    r"\b((sand|silt|clay|snd|slt|cly|schluff)(total|tot|content|gehalt|mht|ppt|pct)?|tongehalt|crf(vol)?|cfvo|gravel"
    r"|coarse frag\w*|stones|sable|limon|argile|arena|limo|arcilla|areia|silte|argila|sabbia|zand|klei|lutum)\b|^ton$"
)
# With one of these, as in depth_to_clay, a name is that of something else.
OTHER_QUANTITY = r"\b(stock|depth|thickness|ratio|mass|size|ha)\b"
PERCENT = r"%|percent|\bpct|per cent"
WHOLES = {
    **dict.fromkeys(["fraction", "kg/kg", "g/g", "m3/m3", "cm3/cm3"], 1.0),
    **dict.fromkeys(["g/100g", "g/100 g", "dag/kg", "cg/g"], 100.0),
    **dict.fromkeys(["g/kg", "cm3/dm3"], 1000.0),
}
# Surveys do hold the odd 104%: up to this share of the values, or one, and up to this multiple of the whole.
MAX_SLIPS, MAX_EXCESS = 0.05, 1.1


def natural_range(name: str, units: str, values: np.ndarray) -> tuple[float, float]:
    """From 0 if no value is negative, and up to the whole if they are shares of one.

    >>> natural_range("clay", "unknown", np.array([3, 80])), natural_range("stock", "t/ha", np.array([3, 80]))
    ((0.0, 100.0), (0.0, inf))
    """
    known = values[~np.isnan(values)]
    whole = _whole(" ".join(words_of(name)), units, known)
    return -math.inf if (known < 0).any() else 0.0, whole if _fit_within(known, whole) else math.inf


def _fit_within(values: np.ndarray, whole: float) -> bool:
    return bool((values > whole).sum() <= max(1, MAX_SLIPS * len(values)) and (values <= MAX_EXCESS * whole).all())


def _whole(name: str, units: str, values: np.ndarray) -> float:
    if re.search(PERCENT, units.lower()):
        return 100.0
    if units != "unknown":
        return WHOLES.get(unit_spelling(units), math.inf)
    highest = values.max(initial=0)
    if re.search(SHARE_NAME, name) and not re.search(OTHER_QUANTITY, name):
        if highest <= 1:
            return 1.0
        return 100.0 if highest <= 100 * MAX_EXCESS else 1000.0
    piles_up_at_100 = (values == 100).sum() > 1 and highest == 100
    return 100.0 if re.search(PERCENT, name) or piles_up_at_100 else math.inf
