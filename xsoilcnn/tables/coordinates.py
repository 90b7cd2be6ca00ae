"""Places that a table gives as angles in degrees and minutes, or as text in one column."""

import re
from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn.tables.cells import TEXT, as_text, is_blank, matches, numeric_column, row_name
from xsoilcnn.tables.names import LATITUDES, LONGITUDES, plain

DECIMAL = r"\d+(?:[.,]\d+)?"
# O is east in German and west in Spanish, so it is left out.
ANGLE = re.compile(
    rf"(?P<before>[NSEW])?\s*(?P<minus>[-−])?\+?\s*(?P<degrees>{DECIMAL})"
    rf"(?:\s*[°º˚d:\s]\s*(?P<minutes>{DECIMAL})(?:\s*['′’´m:\s]\s*(?P<seconds>{DECIMAL}))?)?"  # noqa: RUF001
    r"\s*[°º˚'′’´\"″”s]{0,2}\s*(?P<after>[NSEW])?"  # noqa: RUF001
)
# What follows or precedes the axis in a column's name, as in lat_min, LatM or "Minutos (latitud)".
PARTS = {
    "minutes": r"m|mm|min(ut[a-z]*|s)?|['′]",  # noqa: RUF001
    "seconds": r"s|ss|se[ckg](o?u?nd[a-z]*|s)?|\"|''|″",
    "hemisphere": r"h|hemi?[a-z]*|dir[a-z]*|ref|ns|ew|n s|e w",
}
AXIS_WORDS = {"x": (*LONGITUDES, "x"), "y": (*LATITUDES, "y")}
WKT = r"(?is)(SRID=\d+;)?\s*(MULTI)?(POINT|POLYGON|LINESTRING)\s*(Z|M|ZM)?\s*(\(.*\)|EMPTY)"
HEX_WKB = r"(?i)0[01][0-9a-f]{40,}"
GEOJSON = r'(?s)\{.*"coordinates".*\}'


def read_angles(table: pd.DataFrame, name: str, axis: str, other: str) -> np.ndarray:
    """Read a column of longitudes (`axis` "x") or latitudes ("y") as decimal degrees.

    Minutes, seconds and the hemisphere may stand in its cells, or in columns that are named for the same axis.
    `other` is the column of the other axis.
    """
    try:
        degrees = numeric_column(table, name, "coordinate column")
    except ValueError:
        if (angles := _parse_angles(table, name, axis)) is None:
            raise
        return angles
    parts = _parts_of(table.drop(columns=[name, other]), axis)
    has_hemisphere = "hemisphere" in parts
    if "minutes" in parts and _are_whole(degrees):
        degrees = _add_minutes(table, name, degrees, parts, has_hemisphere)
    elif (
        _are_whole(degrees)
        and _is_followed_by_minutes(table, name, other)
        and _is_followed_by_minutes(table, other, name)
    ):
        raise ValueError(
            f"{name!r} and {other!r} hold whole degrees, and the columns after them may be minutes. If so, call those "
            "lon_min and lat_min, and any seconds lon_sec and lat_sec. If not, move them."
        )
    if has_hemisphere:
        letters = as_text(table[parts["hemisphere"]]).str.upper().str[:1]
        degrees = np.where(_is_negative(table, parts["hemisphere"], letters, axis), -np.abs(degrees), degrees)
    return degrees


def find_text_geometry(table: pd.DataFrame) -> Any:
    """Return the only column of WKT, hexadecimal WKB or GeoJSON as a GeoSeries, or None if there is none."""
    import geopandas as gpd
    import shapely

    readers = {WKT: shapely.from_wkt, HEX_WKB: shapely.from_wkb, GEOJSON: shapely.from_geojson}
    found = []
    for name in table.select_dtypes(["object", "string"]):
        text = as_text(table[name]).astype(TEXT)
        text = text.where(~is_blank(text))
        found += [(name, text, form) for form in readers if matches(text.dropna().iloc[:1], form).any()]
    if len(found) > 1:
        raise ValueError(f"The columns {found[0][0]!r} and {found[1][0]!r} both hold geometries. Remove one.")
    if not found:
        return None
    name, text, form = found[0]
    codes = text.str.extract(r"(?i)^SRID=(\d+);")[0].dropna().astype(int).tolist()
    cells = text.str.replace(r"(?i)^SRID=\d+;", "", regex=True).to_numpy(object, na_value=None)
    shapes = readers[form](cells, on_invalid="ignore")
    if (unread := shapely.is_missing(shapes) & text.notna().to_numpy()).any():
        raise ValueError(
            f"The column {name!r} holds {text[unread].iloc[0][:60]!r} in {row_name(table, table.index[unread][0])}, "
            "which is no geometry. Write it as POINT (x y), with decimal points, or leave the cell empty."
        )
    systems = {*codes, *shapely.get_srid(shapes).tolist()} - {0, -1}
    if len(systems) > 1:
        raise ValueError(f"The column {name!r} mixes the SRIDs {sorted(systems)}. Put all rows in one CRS.")
    return gpd.GeoSeries(shapes, table.index, crs=next(iter(systems), None), name=name)


def _parse_angles(table: pd.DataFrame, name: str, axis: str) -> np.ndarray | None:
    """Read cells such as 52°30'15"N, or return None if any is of another form."""
    text = as_text(table[name]).astype(object)
    fields = text.str.extract(rf"^(?:{ANGLE.pattern})$")
    if (fields.degrees.isna() & ~is_blank(text)).any() or (fields.before.notna() & fields.after.notna()).any():
        return None
    degrees, minutes, seconds = (
        pd.to_numeric(fields[part].str.replace(",", ".")).to_numpy(np.float64)
        for part in ("degrees", "minutes", "seconds")
    )
    # With decimals before the last part, or beyond a turn, it is a number with thousands separators.
    if (np.isfinite(minutes) & (degrees % 1 > 0)).any() or (degrees > 360).any():
        return None
    size = degrees + _fraction(table, name, minutes, seconds)
    letters = fields.before.fillna(fields.after).fillna("")
    return np.where(_is_negative(table, name, letters, axis) | fields.minus.notna(), -size, size)


def _parts_of(table: pd.DataFrame, axis: str) -> dict[str, str]:
    """The columns of an axis' minutes, seconds and hemisphere, as far as there are any."""
    word = "|".join(sorted(AXIS_WORDS[axis], key=len, reverse=True))
    found = {}
    rests = {}
    for name in table.columns:
        spelled = re.sub(r"[\s().\[\]/-]+", " ", plain(name)).strip()
        if match := re.fullmatch(rf"(?:{word}) ?(.+)|(.+?) ?(?:{word})", spelled):
            rests[name] = match[1] or match[2]
    for part, pattern in PARTS.items():
        if names := [name for name, rest in rests.items() if re.fullmatch(pattern, rest)]:
            found[part] = names[0]
    # Beside lat_max, lat_min is the edge of a box.
    if "max" in rests.values():
        found.pop("minutes", None)
    if "hemisphere" in found and not as_text(table[found["hemisphere"]]).str.fullmatch(r"(?i)|[NSEWO][a-zü]*").all():
        del found["hemisphere"]
    return found


def _add_minutes(
    table: pd.DataFrame, name: str, degrees: np.ndarray, parts: dict[str, str], has_hemisphere: bool
) -> np.ndarray:
    minutes = numeric_column(table, parts["minutes"], "column of minutes")
    seconds = numeric_column(table, parts["seconds"], "column of seconds") if "seconds" in parts else 0 * minutes
    is_negative = np.signbit(degrees) | (minutes < 0) | (seconds < 0)
    is_zero = degrees == 0
    if not has_hemisphere and is_zero.any() and (degrees < 0).any() and not is_negative[is_zero].any():
        raise ValueError(
            f"{name!r} is 0 in {row_name(table, table.index[is_zero][0])} and negative elsewhere, and a spreadsheet "
            "drops the sign of -0. Give decimal degrees, or a column of hemispheres such as lat_dir or lon_dir."
        )
    size = np.abs(degrees) + _fraction(table, parts["minutes"], np.abs(minutes), np.abs(seconds))
    # Whole degrees alone would put the site up to 100 km off.
    return np.where(np.isnan(minutes), np.nan, np.where(is_negative, -size, size))


def _fraction(table: pd.DataFrame, name: str, minutes: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    if (beyond := (minutes > 60) | (seconds > 60)).any():
        raise ValueError(
            f"{name!r} has minutes or seconds above 60 in {row_name(table, table.index[beyond][0])}. "
            "Correct them, or give decimal degrees."
        )
    return np.nan_to_num(minutes) / 60 + np.nan_to_num(seconds) / 3600


def _is_negative(table: pd.DataFrame, name: str, letters: pd.Series, axis: str) -> np.ndarray:
    positive, negative = "EW" if axis == "x" else "NS"
    if (wrong := ~letters.isin(["", positive, negative]).to_numpy()).any():
        raise ValueError(
            f"{name!r} is taken for {axis}, but has the hemisphere {letters[wrong].iloc[0]!r} in "
            f"{row_name(table, table.index[wrong][0])}. Write {positive} or {negative}, or check that x and y are not "
            "swapped."
        )
    return (letters == negative).to_numpy(bool)


def _are_whole(degrees: np.ndarray) -> bool:
    return not (degrees[np.isfinite(degrees)] % 1).any()


def _is_followed_by_minutes(table: pd.DataFrame, name: str, other: str) -> bool:
    following = table.iloc[:, table.columns.get_loc(name) + 1 :].iloc[:, :1]
    if following.columns.empty or following.columns[0] == other or following.dtypes.iloc[0].kind not in "iuf":
        return False
    return bool(following.iloc[:, 0].dropna().between(0, 60).all())
