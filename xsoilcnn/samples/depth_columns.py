"""Reading depths as surveys write them, and finding their units."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names, require_choice
from xsoilcnn.cube.nodata import undeclared_codes
from xsoilcnn.tables.cells import as_text, is_blank, numeric_column, row_name
from xsoilcnn.tables.names import require_column, split_words

DepthUnits = Literal["cm", "m", "dm", "mm", "in", "ft"] | None

CM_PER_UNIT = {"cm": 1.0, "m": 100.0, "dm": 10.0, "mm": 0.1, "in": 2.54, "ft": 30.48}
# How each unit is written in a column's name.
UNIT_PATTERNS = {
    "cm": r"cm|centimet\w+",
    "m": r"m|meters?|metres?|metros?",
    "dm": r"dm",
    "mm": r"mm|millimet\w+",
    "in": r'in|inch|inches|"',
    "ft": r"ft|feet",
}
# Surveys write these for the bottom of a horizon whose end they did not reach.
OPEN_BOTTOM_CODES = (999, 9999, 99999)
NUMBER = r"\d+(?:[.,]\d+)?"
# "0-18", "18 to 60 cm", "60-110+", "110+", or litter at "+3-0". Its groups are the top, the bottom and the unit.
RANGE = rf"(?i)^(?:>\s*)?([-+]?{NUMBER})\s*(?:(?:[-–—]|to|a|à|bis)\s*>?\s*({NUMBER}))?\s*\+?\s*([a-z]*)\s*\+?$"

# Soil profiles end below the first of these, and mostly above the second.
SHALLOWEST_PROFILE_CM = 3
DEEPEST_PROFILE_CM = 500
# A survey whose topsoil is this thick, and that goes this deep, is likelier to be in mm.
THICK_TOPSOIL_CM = 50
DEEP_BELOW_THICK_TOPSOIL_CM = 150


def read_depths(table: pd.DataFrame, top: str, bottom: str) -> tuple[np.ndarray, np.ndarray]:
    """Read each row's top and bottom, in the table's own units. One column may hold both, as in "0-18"."""
    if top == bottom:
        return _read_ranges(table, top)
    lower = read_depth(table, bottom)
    is_open = np.isin(lower, undeclared_codes(lower, OPEN_BOTTOM_CODES))
    return read_depth(table, top), np.where(is_open, np.nan, lower)


def read_depth(table: pd.DataFrame, name: str) -> np.ndarray:
    """Read a column of depths. In "110+" and ">110", the soil is known down to 110."""
    require_column(table, name, "depth column")
    if table[name].dtype.kind not in "iuf":
        text = as_text(table[name]).astype(object)
        if text.str.fullmatch(rf"{NUMBER} ?[-–] ?{NUMBER}.*").any():
            raise ValueError(
                f"The depth column {name!r} holds ranges, such as 0-18. If it gives each row's whole layer, name it as "
                "both the top and the bottom. If it gives a wavy boundary, replace each range with its middle."
            )
        without_signs = text.str.replace(rf"^>? ?({NUMBER}) ?\+?$", r"\1", regex=True)
        table = table.assign(**{name: without_signs})
    return numeric_column(table, name, "depth column")


def centimetres_per_unit(names: tuple[str, str], upper: np.ndarray, lower: np.ndarray, units: DepthUnits) -> float:
    """Return the factor that converts depths in the stated `units` to cm.

    Without `units` it is 1, and an error is raised if the columns' `names` or their values speak against cm.
    """
    require_choice("depth_units", units, [*CM_PER_UNIT, None])
    if units is not None:
        return CM_PER_UNIT[units]

    def doubt(finding: str, unit: str) -> ValueError:
        return ValueError(
            f"The depths in {join_names(dict.fromkeys(names))} {finding}. If they are in cm, pass depth_units='cm'. "
            f"If not, name their unit, as in depth_units={unit!r}."
        )

    named_units = {unit for unit in map(unit_in_name, names) if unit}
    other_units = sorted(named_units - {"cm"})
    if other_units:
        raise doubt(f"seem by their names to be in {other_units[0]}", other_units[0])
    is_sound = (upper >= 0) & (lower > upper) & np.isfinite(lower)
    if named_units or not is_sound.any():
        return 1.0

    tops, bottoms = upper[is_sound], lower[is_sound]
    deep_end = np.quantile(bottoms, 0.9, method="higher")
    if deep_end <= SHALLOWEST_PROFILE_CM or np.median(bottoms - tops) <= 1:
        raise doubt(f"end at {bottoms.max():g}, which looks like metres", "m")
    topsoil_bottoms = bottoms[tops == 0]
    has_thick_topsoil = len(topsoil_bottoms) > 0 and np.median(topsoil_bottoms) >= THICK_TOPSOIL_CM
    if deep_end > DEEPEST_PROFILE_CM or (has_thick_topsoil and deep_end >= DEEP_BELOW_THICK_TOPSOIL_CM):
        raise doubt(f"go to {bottoms.max():g}, which may be millimetres", "mm")
    return 1.0


def unit_in_name(name: str) -> str | None:
    """Return the unit of length that a column's name mentions, if any.

    >>> unit_in_name("TopDepthInches"), unit_in_name("depth in cm"), unit_in_name("top")
    ('in', 'cm', None)
    """
    words = split_words(name)
    units = [unit for unit, pattern in UNIT_PATTERNS.items() if any(re.fullmatch(pattern, word) for word in words)]
    if len(units) > 1 and "in" in units:
        # Beside another unit, it is the preposition.
        units.remove("in")
    return units[0] if units else None


def _read_ranges(table: pd.DataFrame, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Read the tops and bottoms from a column of ranges, such as "0-18"."""
    require_column(table, name, "depth column")
    text = as_text(table[name]).astype(object)
    parts = text.str.extract(RANGE).set_axis(["top", "bottom", "unit"], axis=1)
    is_unread = parts["top"].isna().to_numpy() & ~is_blank(text)
    if is_unread.any() or parts["bottom"].isna().all():
        row = is_unread.argmax()
        raise ValueError(
            f"The depth column {name!r} holds {text.iloc[row]!r} in {row_name(table, table.index[row])}, which is no "
            "range such as 0-18. A spreadsheet turns some ranges into dates: format the column as text, or give the "
            "top and the bottom a column each."
        )
    other_units = set(parts["unit"].dropna().str.lower()) - {"", "cm"}
    if other_units:
        raise ValueError(
            f"The ranges in {name!r} end in {join_names(sorted(other_units))}. Remove that, and pass depth_units=."
        )
    # A top of "+3" lies above the surface.
    tops = parts["top"].str.replace("+", "-")
    # Read as one column, so that both ends take the same decimal mark.
    ends = pd.DataFrame({name: pd.concat([tops, parts["bottom"]]).to_numpy()})
    upper, lower = numeric_column(ends, name, "depth column").reshape(2, -1)
    return upper, lower
