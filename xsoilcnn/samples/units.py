"""Units of soil properties: their spellings, and the factors between them."""

import re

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
