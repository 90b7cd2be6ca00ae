"""Reading places that a table gives as angles in degrees and minutes, or as text in one column."""

import re
from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn.tables.cells import TEXT, as_text, full_match, is_blank, numeric_column, row_name
from xsoilcnn.tables.names import LATITUDES, LONGITUDES, coordinate_pairs, split_words

DECIMAL = r"\d+(?:[.,]\d+)?"
# O is east in German and west in Spanish, so it is left out.
ANGLE = (
    rf"^(?P<before>[NSEW])?\s*(?P<minus>[-−])?\+?\s*(?P<degrees>{DECIMAL})"
    rf"(?:\s*[°º˚:\s]\s*(?P<minutes>{DECIMAL})(?:\s*['′’´:\s]\s*(?P<seconds>{DECIMAL}))?)?"  # noqa: RUF001
    r"\s*[°º˚'′’´\"″”]{0,2}\s*(?P<after>[NSEW])?$"  # noqa: RUF001
)
# The word beside the axis in a column's name, as in lat_min, LatM or "Minutos (latitud)".
ANGLE_PARTS = {
    "minutes": r"(dec)?(m|mm|min(ut[a-z]*|s)?)|['′]",  # noqa: RUF001
    "seconds": r"(dec)?(s|ss|se[ckg](o?u?nd[a-z]*|s)?)|\"|''|′′",  # noqa: RUF001
}
AXIS_WORDS = {"x": (*LONGITUDES, "x"), "y": (*LATITUDES, "y")}
HEMISPHERES = {"x": "EW", "y": "NS"}
HEMISPHERE_WORDS = {
    "x": r"(?i)([ewo]|east|west|[eo]ste?|o[eu]este?)\.?",
    "y": r"(?i)([ns]|north|south|nor[dt]e?|s[uü][dlr])\.?",
}
NEGATIVE_WORDS = {"x": {"w", "west"}, "y": {"s", "south"}}
WKT = r"(?is)(SRID=\d+;)?\s*(MULTI)?(POINT|POLYGON|LINESTRING)\s*(Z|M|ZM)?\s*(\(.*\)|EMPTY)"
HEX_WKB = r"(?i)0[01][0-9a-f]{40,}"
GEOJSON = r'(?s)\{.*"coordinates".*\}'


def place_columns(table: pd.DataFrame) -> list[str]:
    """List every column that holds a part of the rows' places."""
    pairs = coordinate_pairs(table.columns)
    names = [name for pair in pairs for name in pair]
    if pairs:
        others = table.drop(columns=list(pairs[0]))
        for axis in ("x", "y"):
            names += _angle_columns(others, axis).values()
    names += [name for name, column in table.items() if column.dtype == "geometry" or _geometry_pattern(column)]
    return list(dict.fromkeys(names))


def read_angles(table: pd.DataFrame, name: str, axis: str, other: str) -> np.ndarray:
    """Read a column of longitudes (`axis` "x") or latitudes ("y") as decimal degrees.

    Minutes, seconds and the hemisphere may stand in its cells, or in columns that are named for the same axis.
    `other` is the column of the other axis.
    """
    parts = _angle_columns(table.drop(columns=[name, other]), axis)
    following = _next_column(table, name)
    if following is not None and _holds_hemispheres(table[following], axis):
        parts.setdefault("hemisphere", following)
    letters = pd.Series("", table.index)
    try:
        degrees = numeric_column(table, name, "coordinate column")
    except ValueError:
        parsed = _parse_angles(table, name)
        if parsed is None:
            raise
        degrees, letters = parsed
    if "hemisphere" in parts:
        letters = letters.where(letters != "", as_text(table[parts["hemisphere"]]).str.upper().str[:1])
    elif NEGATIVE_WORDS[axis] & set(split_words(name)):
        letters = letters.where(letters != "", HEMISPHERES[axis][1])

    known = degrees[np.isfinite(degrees)]
    are_mostly_whole = (known % 1 == 0).sum() > len(known) / 2
    if are_mostly_whole:
        if "minutes" in parts:
            degrees = _add_minutes(table, name, degrees, parts, is_signed=(letters == "").all())
        elif _is_followed_by_minutes(table, name, other) and _is_followed_by_minutes(table, other, name):
            raise ValueError(
                f"{name!r} and {other!r} hold whole degrees, and the columns after them may be minutes. If so, call "
                "those lon_min and lat_min, and any seconds lon_sec and lat_sec. If not, move them."
            )
    return _with_hemisphere(table, name, degrees, letters, axis)


def find_text_geometry(table: pd.DataFrame) -> Any:
    """Return the only column of WKT, WKB or GeoJSON as a GeoSeries, or None if there is none."""
    import geopandas as gpd
    import shapely

    patterns = {name: _geometry_pattern(column) for name, column in table.items()}
    names = [name for name, pattern in patterns.items() if pattern]
    if not names:
        return None
    name, *others = names
    if others:
        raise ValueError(f"The columns {name!r} and {others[0]!r} both hold geometries. Remove one.")
    text = _as_text_or_hex(table[name])
    codes = text.str.extract(r"(?i)^SRID=(\d+);")[0].dropna().astype(int).tolist()
    cells = text.str.replace(r"(?i)^SRID=\d+;", "", regex=True).to_numpy(object, na_value=None)
    readers: dict[str | None, Any] = {WKT: shapely.from_wkt, HEX_WKB: shapely.from_wkb, GEOJSON: shapely.from_geojson}
    shapes = readers[patterns[name]](cells, on_invalid="ignore")
    unread = shapely.is_missing(shapes) & text.notna().to_numpy()
    if unread.any():
        raise ValueError(
            f"The column {name!r} holds {text[unread].iloc[0][:60]!r} in {row_name(table, table.index[unread][0])}, "
            "which is no geometry. Write it as POINT (x y), with decimal points, or leave the cell empty."
        )
    systems = {*codes, *shapely.get_srid(shapes).tolist()} - {0, -1}
    if len(systems) > 1:
        raise ValueError(f"The column {name!r} mixes the SRIDs {sorted(systems)}. Put all rows in one CRS.")
    return gpd.GeoSeries(shapes, table.index, crs=next(iter(systems), None), name=name)


def _geometry_pattern(column: pd.Series) -> str | None:
    """Return the pattern of WKT, WKB or GeoJSON if a column's first cell matches it."""
    if column.dtype.kind != "O" or column.dtype == "geometry":
        return None
    first = _as_text_or_hex(column.dropna().iloc[:50]).dropna().iloc[:1]
    return next((pattern for pattern in (WKT, HEX_WKB, GEOJSON) if full_match(first, pattern).any()), None)


def _as_text_or_hex(column: pd.Series) -> pd.Series:
    text = as_text(column.astype(object).map(lambda cell: cell.hex() if isinstance(cell, bytes) else cell))
    return text.astype(TEXT).where(~is_blank(text))


def _parse_angles(table: pd.DataFrame, name: str) -> tuple[np.ndarray, pd.Series] | None:
    """Read cells such as 52°30'15"N as degrees and their hemispheres, or return None if any is of another form."""
    text = as_text(table[name]).astype(object)
    with_marks = text.str.replace(r"(\d) ?d ?([\d.,]+) ?m(?: ?([\d.,]+) ?s)?", r"\1°\2'\3", regex=True)
    with_marks = with_marks.str.replace(r"^(\d+)-(\d+)-([\d.,]+ ?[NSEW])$", r"\1:\2:\3", regex=True)
    fields = with_marks.str.upper().str.extract(ANGLE)
    if (fields.degrees.isna() & ~is_blank(text)).any() or (fields.before.notna() & fields.after.notna()).any():
        return None
    degrees, minutes, seconds = (
        pd.to_numeric(fields[part].str.replace(",", ".")).to_numpy(np.float64)
        for part in ("degrees", "minutes", "seconds")
    )
    # With decimals before the last part, or beyond a turn, it is a number with thousands separators.
    if (np.isfinite(minutes) & (degrees % 1 > 0)).any() or (degrees > 360).any():
        return None
    size = degrees + _minutes_as_degrees(table, name, minutes, seconds)
    return np.where(fields.minus.notna(), -size, size), fields.before.fillna(fields.after).fillna("")


def _angle_columns(table: pd.DataFrame, axis: str) -> dict[str, str]:
    """Find the columns of an axis' "minutes", "seconds" and "hemisphere", as far as there are any."""
    axis_word = "|".join(sorted(AXIS_WORDS[axis], key=len, reverse=True))
    columns: dict[str, str] = {}
    is_bounding_box = False
    for name in table.columns:
        words = split_words(name)
        # What follows the axis within a word: "min" in latmin, and "" in lat_min.
        endings = [ending for word in words for ending in re.findall(rf"^(?:{axis_word})(.*)$", word)]
        is_named_hemisphere = "".join(words) in {HEMISPHERES[axis].lower(), "hemisphere"}
        if (endings or is_named_hemisphere) and _holds_hemispheres(table[name], axis):
            columns.setdefault("hemisphere", name)
        if not endings:
            continue
        qualifiers = endings if all(endings) else words
        is_bounding_box |= "max" in qualifiers
        for part, pattern in ANGLE_PARTS.items():
            if name not in columns.values() and any(re.fullmatch(pattern, word) for word in qualifiers):
                columns.setdefault(part, name)
    # Beside lat_max, lat_min is the edge of a box.
    if is_bounding_box:
        columns.pop("minutes", None)
    return columns


def _holds_hemispheres(column: pd.Series, axis: str) -> bool:
    if column.dtype.kind != "O":
        return False
    text = as_text(column)
    return bool((text != "").any() and text[text != ""].str.fullmatch(HEMISPHERE_WORDS[axis]).mean() > 0.9)


def _add_minutes(
    table: pd.DataFrame, name: str, degrees: np.ndarray, parts: dict[str, str], is_signed: bool
) -> np.ndarray:
    """Add the columns of minutes and seconds to whole degrees, which carry the hemisphere if `is_signed`."""
    minutes = numeric_column(table, parts["minutes"], "column of minutes")
    seconds = 0 * minutes
    if "seconds" in parts:
        seconds = numeric_column(table, parts["seconds"], "column of seconds")
    is_decimal = degrees % 1 > 0
    has_both = is_decimal & (np.nan_to_num(minutes) != 0)
    if has_both.any():
        raise ValueError(
            f"{name!r} has decimals in {row_name(table, table.index[has_both][0])}, and {parts['minutes']!r} has "
            "minutes there too. Keep one or the other."
        )
    is_negative = np.signbit(degrees) | (minutes < 0) | (seconds < 0)
    is_zero = degrees == 0
    if is_signed and is_zero.any() and (degrees < 0).any() and not is_negative[is_zero].any():
        raise ValueError(
            f"{name!r} is 0 in {row_name(table, table.index[is_zero][0])} and negative elsewhere, and a spreadsheet "
            "drops the sign of -0. Give decimal degrees, or a column of hemispheres such as lat_dir or lon_dir."
        )
    size = np.abs(degrees) + _minutes_as_degrees(table, parts["minutes"], np.abs(minutes), np.abs(seconds))
    # Whole degrees alone would put the site up to 100 km off.
    return np.where(np.isnan(minutes) & ~is_decimal, np.nan, np.where(is_negative, -size, size))


def _minutes_as_degrees(table: pd.DataFrame, name: str, minutes: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Convert minutes and seconds to degrees. Blank ones count as 0."""
    beyond = (minutes > 60) | (seconds > 60)
    if beyond.any():
        raise ValueError(
            f"{name!r} has minutes or seconds above 60 in {row_name(table, table.index[beyond][0])}. "
            "Correct them, or give decimal degrees."
        )
    return np.nan_to_num(minutes) / 60 + np.nan_to_num(seconds) / 3600


def _with_hemisphere(table: pd.DataFrame, name: str, degrees: np.ndarray, letters: pd.Series, axis: str) -> np.ndarray:
    """Give each angle the sign of its hemisphere's letter."""
    positive, negative = tuple(HEMISPHERES[axis])
    is_negative = (letters == negative).to_numpy(bool)
    has_no_letter = (letters == "").to_numpy(bool)
    wrong = ~(is_negative | has_no_letter | (letters == positive).to_numpy(bool))
    # Among southern sites, one without a letter is hardly northern.
    wrong |= has_no_letter & (degrees > 0) & is_negative.any()
    if wrong.any():
        raise ValueError(
            f"{name!r} is taken for {axis}, but has the hemisphere {letters[wrong].iloc[0]!r} in "
            f"{row_name(table, table.index[wrong][0])}. Write {positive} or {negative}, or check that x and y are not "
            "swapped."
        )
    return np.where(is_negative, -np.abs(degrees), degrees)


def _is_followed_by_minutes(table: pd.DataFrame, name: str, other: str) -> bool:
    following = _next_column(table, name)
    if following is None or following == other or table[following].dtype.kind not in "iuf":
        return False
    return bool(table[following].dropna().between(0, 60).all())


def _next_column(table: pd.DataFrame, name: str) -> str | None:
    position = table.columns.get_loc(name) + 1
    return table.columns[position] if position < table.shape[1] else None
