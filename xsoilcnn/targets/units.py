"""Units of soil properties, the factors between them, and the ranges that they imply."""

import math
import re
from typing import NamedTuple

import numpy as np

from xsoilcnn.tables.names import split_words

# The size of each unit, in the unit that the table is named after.
KILOGRAMS = {"ug": 1e-9, "µg": 1e-9, "mg": 1e-6, "cg": 1e-5, "dg": 1e-4, "g": 1e-3, "hg": 0.1, "kg": 1.0}
KILOGRAMS |= {"t": 1e3, "Mg": 1e3, "tonne": 1e3, "tonnes": 1e3, "kt": 1e6, "Gg": 1e6, "Mt": 1e9, "Tg": 1e9}
METRES = {"mm": 1e-3, "cm": 1e-2, "dm": 0.1, "m": 1.0}
SQUARE_METRES = {"m2": 1.0, "ha": 1e4, "km2": 1e6}
CUBIC_METRES = {"cm3": 1e-6, "dm3": 1e-3, "L": 1e-3, "l": 1e-3, "m3": 1.0}
FRACTIONS = {"%": 1e-2, "percent": 1e-2, "fraction": 1.0, "ppm": 1e-6}
# What a mass can be divided by.
DIVISORS = {"mass": KILOGRAMS, "area": SQUARE_METRES | {"cm2": 1e-4}, "volume": CUBIC_METRES}
# An amount of carbon may leave its substance unsaid. An amount of CO2 is another number.
CARBON_SPELLINGS = {"", "C", "OC", "SOC"}

# Sand, silt, clay and coarse fragments, in the languages and codes of the large surveys.
SHARE_PATTERN = (
    r"\b((sand|silt|clay|snd|slt|cly|schluff)(total|tot|content|gehalt|mht|ppt|pct)?|tongehalt|crf(vol)?|cfvo|gravel"
    r"|coarse frag\w*|stones|sable|limon|argile|arena|limo|arcilla|areia|silte|argila|sabbia|zand|klei|lutum)\b|^ton$"
)
# With one of these words, as in depth_to_clay, a name is not that of a share.
OTHER_QUANTITY_PATTERN = r"\b(stock|depth|thickness|ratio|mass|size|ha)\b"
PERCENT_PATTERN = r"%|percent|\bpct|per cent"
# The value of the whole, for the units of shares.
WHOLES = {
    **dict.fromkeys(["fraction", "kg/kg", "g/g", "m3/m3", "cm3/cm3"], 1.0),
    **dict.fromkeys(["g/100g", "g/100 g", "dag/kg", "cg/g"], 100.0),
    **dict.fromkeys(["g/kg", "cm3/dm3"], 1000.0),
}
# Surveys do hold the odd 104%. One value, or this share of the values, may exceed the whole, up to this multiple of it.
MAX_SHARE_ABOVE_WHOLE = 0.05
MAX_MULTIPLE_OF_WHOLE = 1.1


class ParsedUnits(NamedTuple):
    """What units measure, such as "mass per area"; the substance that they name, if any; and their size in SI units."""

    dimension: str
    substance: str
    size: float


def normalise_units(units: str) -> str:
    """Return the one spelling of `units` that this module's tables use.

    >>> normalise_units("t ha-1"), normalise_units("kg m-2"), normalise_units("g / cm³")
    ('t/ha', 'kg/m2', 'g/cm3')
    """
    # Write powers as plain digits.
    units = units.strip().translate(str.maketrans("¹²³⁻", "123-", "^"))
    units = re.sub(r"\s*/\s*", "/", units).replace("**", "")
    # Set the substance apart, as in "kgC".
    units = re.sub(r"^(k?g|Mg|t)(?=(S?OC|C)\b)", r"\1 ", units)
    # Write a negative power as a division.
    return re.sub(r"[\s.·]+(100 ?g|[a-z]+)-(?:1|(\d))$", r"/\1\2", units)


def conversion_factor(source: str, target: str) -> float | None:
    """Return the factor that converts values from `source` units to `target` units, or None if it is not known.

    >>> conversion_factor("kg C m-2", "t/ha"), conversion_factor("%", "g/kg"), conversion_factor("t CO2/ha", "t C/ha")
    (10.0, 10.0, None)
    """
    if normalise_units(source) == normalise_units(target):
        return 1.0
    parsed_source = _parse_units(source)
    parsed_target = _parse_units(target)
    if parsed_source is None or parsed_target is None or parsed_source.dimension != parsed_target.dimension:
        return None
    substances = {parsed_source.substance, parsed_target.substance}
    if len(substances) > 1 and not substances <= CARBON_SPELLINGS:
        return None
    return parsed_source.size / parsed_target.size


def _parse_units(units: str) -> ParsedUnits | None:
    units = normalise_units(units)
    if units in FRACTIONS:
        return ParsedUnits("mass per mass", "", FRACTIONS[units])
    if units in METRES:
        return ParsedUnits("length", "", METRES[units])
    amount, _, divisor = units.rpartition("/")
    mass, _, substance = amount.partition(" ")
    for dimension, sizes in DIVISORS.items():
        if mass in KILOGRAMS and divisor in sizes:
            return ParsedUnits(f"mass per {dimension}", substance, KILOGRAMS[mass] / sizes[divisor])
    return None


def natural_range(name: str, units: str, values: np.ndarray) -> tuple[float, float]:
    """Return the range that a property can take: from 0 if no value is negative, and up to the whole for a share.

    >>> natural_range("clay", "unknown", np.array([3, 80])), natural_range("stock", "t/ha", np.array([3, 80]))
    ((0.0, 100.0), (0.0, inf))
    """
    measured = values[~np.isnan(values)]
    lower = -math.inf if (measured < 0).any() else 0.0
    whole = _whole_from_name(name, measured) if units == "unknown" else _whole_from_units(units)
    upper = whole if _are_shares_of(whole, measured) else math.inf
    return lower, upper


def _whole_from_units(units: str) -> float:
    """Return the whole that values in these units are shares of, or infinity."""
    if re.search(PERCENT_PATTERN, units.lower()):
        return 100.0
    return WHOLES.get(normalise_units(units), math.inf)


def _whole_from_name(name: str, values: np.ndarray) -> float:
    """Guess the whole that values without units are shares of. Return infinity if they do not look like shares."""
    words = " ".join(split_words(name))
    highest = values.max(initial=0)
    if re.search(SHARE_PATTERN, words) and not re.search(OTHER_QUANTITY_PATTERN, words):
        if highest <= 1:
            return 1.0
        return 100.0 if highest <= 100 * MAX_MULTIPLE_OF_WHOLE else 1000.0
    piles_up_at_100 = highest == 100 and (values == 100).sum() > 1
    return 100.0 if re.search(PERCENT_PATTERN, words) or piles_up_at_100 else math.inf


def _are_shares_of(whole: float, values: np.ndarray) -> bool:
    few_exceed = (values > whole).sum() <= max(1, MAX_SHARE_ABOVE_WHOLE * len(values))
    return bool(few_exceed and (values <= MAX_MULTIPLE_OF_WHOLE * whole).all())
