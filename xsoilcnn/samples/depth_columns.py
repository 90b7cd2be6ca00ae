"""Reading depths as surveys write them, in centimetres."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names, require_choice
from xsoilcnn.cube.nodata import undeclared_codes
from xsoilcnn.tables.cells import as_text, is_blank, numeric_column, row_name
from xsoilcnn.tables.names import require_column, words_of

DepthUnits = Literal["cm", "m", "dm", "mm", "in", "ft"] | None

CENTIMETRES = {"cm": 1.0, "m": 100.0, "dm": 10.0, "mm": 0.1, "in": 2.54, "ft": 30.48}
UNIT_WORDS = {
    "cm": r"cm|centimet\w+",
    "m": r"m|meters?|metres?|metros?",
    "dm": r"dm",
    "mm": r"mm|millimet\w+",
    "in": r'in|inch|inches|"',
    "ft": r"ft|feet",
}
OPEN_BOTTOMS = (999, 9999, 99999)
DEPTH = r"\d+(?:[.,]\d+)?"
# "0-18", "18 to 60 cm", "60-110+", "110+", or litter at "+3-0".
RANGE = rf"(?i)^(?:>\s*)?([-+]?{DEPTH})\s*(?:(?:[-–—]|to|a|à|bis)\s*>?\s*({DEPTH}))?\s*\+?\s*([a-z]*)\s*\+?$"
# In cm. Soil profiles end below the first of these, and mostly above the second.
SHALLOWEST_PROFILE, DEEPEST_PROFILE = 3, 500
# In cm. A survey whose topsoil is this thick, and that goes this deep, is likelier to be in mm.
THICK_TOPSOIL, DEEP_BELOW_THICK_TOPSOIL = 50, 150


def read_depths(table: pd.DataFrame, top: str, bottom: str) -> tuple[np.ndarray, np.ndarray]:
    """Read each row's top and bottom, in the table's own units. One column may hold both, as in "0-18"."""
    if top != bottom:
        lower = read_depth(table, bottom)
        # A code for an open bottom is no depth.
        return read_depth(table, top), np.where(np.isin(lower, undeclared_codes(lower, OPEN_BOTTOMS)), np.nan, lower)
    require_column(table, top, "depth column")
    text = as_text(table[top]).astype(object)
    parts = text.str.extract(RANGE)
    if (unread := parts[0].isna().to_numpy() & ~is_blank(text)).any() or parts[1].isna().all():
        row = unread.argmax()
        raise ValueError(
            f"The depth column {top!r} holds {text.iloc[row]!r} in {row_name(table, table.index[row])}, which is no "
            "range such as 0-18. A spreadsheet turns some ranges into dates: format the column as text, or give the "
            "top and the bottom a column each."
        )
    if len(units := set(parts[2].dropna().str.lower()) - {"", "cm"}):
        raise ValueError(
            f"The ranges in {top!r} end in {join_names(sorted(units))}. Remove that, and pass depth_units=."
        )
    parts[0] = parts[0].str.replace("+", "-")
    ends = pd.DataFrame({top: pd.concat([parts[0], parts[1]]).to_numpy()})
    upper, lower = numeric_column(ends, top, "depth column").reshape(2, -1)
    return upper, lower


def read_depth(table: pd.DataFrame, name: str) -> np.ndarray:
    """Read a column of depths. In "110+" and ">110", the soil is known down to 110."""
    require_column(table, name, "depth column")
    if table[name].dtype.kind not in "iuf":
        text = as_text(table[name]).astype(object)
        if text.str.fullmatch(rf"{DEPTH} ?[-–] ?{DEPTH}.*").any():
            raise ValueError(
                f"The depth column {name!r} holds ranges, such as 0-18. If it gives each row's whole layer, name it as "
                "both the top and the bottom. If it gives a wavy boundary, replace each range with its middle."
            )
        table = table.assign(**{name: text.str.replace(rf"^>? ?({DEPTH}) ?\+?$", r"\1", regex=True)})
    return numeric_column(table, name, "depth column")


def centimetres_per_unit(names: tuple[str, str], upper: np.ndarray, lower: np.ndarray, units: DepthUnits) -> float:
    """The factor of the stated `units`. Without any, 1, unless the columns' names or values speak against cm."""
    require_choice("depth_units", units, [*CENTIMETRES, None])
    if units is not None:
        return CENTIMETRES[units]
    subject = f"The depths in {join_names(dict.fromkeys(names))}"
    remedy = "If they are in cm, pass depth_units='cm'. If not, name their unit, as in depth_units={!r}."
    named = {unit for name in names if (unit := unit_in_name(name))}
    if other := sorted(named - {"cm"}):
        raise ValueError(f"{subject} seem by their names to be in {other[0]}. {remedy.format(other[0])}")
    sound = (upper >= 0) & (lower > upper) & np.isfinite(lower)
    if named or not sound.any():
        return 1.0
    deep = np.quantile(lower[sound], 0.9, method="higher")
    if deep <= SHALLOWEST_PROFILE or np.median((lower - upper)[sound]) <= 1:
        raise ValueError(f"{subject} end at {lower[sound].max():g}, which looks like metres. {remedy.format('m')}")
    topsoil = lower[sound & (upper == 0)]
    has_thick_topsoil = len(topsoil) > 0 and np.median(topsoil) >= THICK_TOPSOIL
    if deep > DEEPEST_PROFILE or (has_thick_topsoil and deep >= DEEP_BELOW_THICK_TOPSOIL):
        raise ValueError(f"{subject} go to {lower[sound].max():g}, which may be millimetres. {remedy.format('mm')}")
    return 1.0


def unit_in_name(name: str) -> str | None:
    """
    >>> unit_in_name("TopDepthInches"), unit_in_name("depth in cm"), unit_in_name("top")
    ('in', 'cm', None)
    """
    words = words_of(name)
    units = [unit for unit, pattern in UNIT_WORDS.items() if any(re.fullmatch(pattern, word) for word in words)]
    # "in" may be the preposition.
    return min(units, key=lambda unit: unit == "in", default=None)
