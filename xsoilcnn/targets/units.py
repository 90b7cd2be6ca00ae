"""Units of soil properties, the factors between them, and the ranges that they imply."""

import math
import re

import numpy as np

from xsoilcnn.tables.names import words_of

KILOGRAMS = {"ug": 1e-9, "µg": 1e-9, "mg": 1e-6, "cg": 1e-5, "dg": 1e-4, "g": 1e-3, "hg": 0.1, "kg": 1.0}
KILOGRAMS |= {"t": 1e3, "Mg": 1e3, "tonne": 1e3, "tonnes": 1e3, "kt": 1e6, "Gg": 1e6, "Mt": 1e9, "Tg": 1e9}
SQUARE_METRES = {"m2": 1.0, "ha": 1e4, "km2": 1e6}
DIVISORS = {
    "mass": KILOGRAMS,
    "area": SQUARE_METRES | {"cm2": 1e-4},
    "volume": {"cm3": 1e-6, "dm3": 1e-3, "L": 1e-3, "l": 1e-3, "m3": 1.0},
}
SHARES = {"%": 1e-2, "percent": 1e-2, "fraction": 1.0, "ppm": 1e-6}
METRES = {"mm": 1e-3, "cm": 1e-2, "dm": 0.1, "m": 1.0}


def unit_spelling(units: str) -> str:
    """
    >>> unit_spelling("t ha-1"), unit_spelling("kg m-2"), unit_spelling("g / cm³")
    ('t/ha', 'kg/m2', 'g/cm3')
    """
    spelled = re.sub(r"\s*/\s*", "/", units.strip().translate(str.maketrans("¹²³⁻", "123-", "^")))
    spelled = re.sub(r"^(k?g|Mg|t)(?=(S?OC|C)\b)", r"\1 ", spelled.replace("**", ""))
    return re.sub(r"[\s.·]+(100 ?g|[a-z]+)-(?:1|(\d))$", r"/\1\2", spelled)


def conversion_factor(source: str, target: str) -> float | None:
    """What turns values in `source` units into `target` units, or None if that is not known.

    >>> conversion_factor("kg C m-2", "t/ha"), conversion_factor("%", "g/kg"), conversion_factor("t CO2/ha", "t C/ha")
    (10.0, 10.0, None)
    """
    if unit_spelling(source) == unit_spelling(target):
        return 1.0
    first, second = _in_si(source), _in_si(target)
    if first is None or second is None or first[0] != second[0]:
        return None
    # An amount of carbon may leave its substance unsaid. One of CO2 is another number.
    substances = {first[1], second[1]}
    return first[2] / second[2] if len(substances) == 1 or substances <= {"", "C", "OC", "SOC"} else None


def _in_si(units: str) -> tuple[str, str, float] | None:
    """What the units divide a mass by, the substance that they name, and their size."""
    spelled = unit_spelling(units)
    if spelled in SHARES:
        return "mass", "", SHARES[spelled]
    if spelled in METRES:
        return "length", "", METRES[spelled]
    amount, _, divisor = spelled.rpartition("/")
    mass, _, substance = amount.partition(" ")
    kinds = [kind for kind, sizes in DIVISORS.items() if divisor in sizes]
    return (kinds[0], substance, KILOGRAMS[mass] / DIVISORS[kinds[0]][divisor]) if kinds and mass in KILOGRAMS else None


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
