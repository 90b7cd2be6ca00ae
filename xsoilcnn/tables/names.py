"""Column names: tidying them, and finding the one that the user means."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import product

import pandas as pd

from xsoilcnn._core.checks import join_names, require_known, require_unique
from xsoilcnn._core.warnings import warn_user

SHAPEFILE_NAME_LENGTH = 10
LONGITUDES = ("lon", "long", "lng", "longitude", "longitud")
LATITUDES = ("lat", "latitude", "latitud")
COORDINATE_NAMES = [("x", "y"), *product(LONGITUDES, LATITUDES), ("easting", "northing"), ("rechtswert", "hochwert")]
# What surrounds such a name in POINT_X, decimalLatitude, lon_dd or "Easting (m)".
AROUND_COORDINATE = (
    r"[(\[].*|coord(inate)?|point|decimal|deg(rees?)?|gra(d|dos|us)\b|dd|dms|(?<!itu)d$|wgs.?84|gps|utm| m$|\W"
)
# A column of minutes, seconds or hemispheres. Beside lat_d, lat_m holds minutes and not metres.
PART_OF_ANGLE = r"(lon|lat)[a-z]* ?(m|[(\[](m|s|min.*|se[ckg].*|hem.*|dir.*|['\"′]+)[)\]])"  # noqa: RUF001


def normalise_name(name: object) -> str:
    """Reduce a name to the form that all its spellings share.

    >>> normalise_name(" Soil  Carbon"), normalise_name("soil_carbon")
    ('soil carbon', 'soil carbon')
    """
    folded = unicodedata.normalize("NFKC", str(name)).casefold()
    return " ".join(folded.replace("_", " ").split())


def split_words(name: object) -> list[str]:
    """Split a name into its words, however they are joined, and any marks for a unit.

    >>> split_words("TopDepth_in"), split_words("SNDMHT_A"), split_words("clay0-5 (%)")
    (['top', 'depth', 'in'], ['sndmht', 'a'], ['clay', '0', '5', '%'])
    """
    without_camel_case = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", str(name))
    return re.findall(r"[^\W\d]+|\d+|[%\"'′]+", normalise_name(without_camel_case))  # noqa: RUF001


def find_column(name: str, columns: Collection[str]) -> str:
    """Return the column that `name` refers to: itself, or else its only other spelling.

    If there is none, `name` is returned as it is.
    """
    alike = [column for column in columns if normalise_name(column) == normalise_name(name)]
    if len(alike) == 1:
        return alike[0]
    if alike:
        if name not in alike:
            raise ValueError(f"{name!r} could mean any of the columns {join_names(alike)}. Spell it as one of them.")
        warn_user(f"The columns {join_names(alike)} are named alike. Taking {name!r}, as it was spelled.")
    return name


def tidy_column_names(table: pd.DataFrame, wanted: Iterable[str | None] = ()) -> pd.DataFrame:
    """Strip the column names, make them distinct, and spell the `wanted` ones as the user did.

    Columns that share a name are numbered, unless they are wanted or are coordinates, which is an error. So is a
    table without rows.
    """
    table = _rename_columns(table, {name: str(name).strip() for name in table.columns})
    wanted_names = list(dict.fromkeys(name for name in wanted if isinstance(name, str)))
    if table.columns.has_duplicates:
        table = _number_repeated_columns(table, wanted_names)
    if table.empty:
        raise ValueError("The table has no rows.")
    new_names = {}
    for name in wanted_names:
        column = find_column(name, table.columns)
        if column not in wanted_names:
            new_names[column] = name
    return _rename_columns(table, new_names)


def _number_repeated_columns(table: pd.DataFrame, wanted: Collection[str]) -> pd.DataFrame:
    coordinates = [name for pair in coordinate_pairs(table.columns) for name in pair]
    needed = {normalise_name(name) for name in [*wanted, *coordinates]}
    needed_columns = [name for name in table.columns if normalise_name(name) in needed]
    require_unique(needed_columns, "column", "Rename or remove one of each pair.")

    repeated = set(table.columns[table.columns.duplicated()])
    names: list[str] = []
    for name in table.columns:
        if name not in repeated:
            names.append(name)
            continue
        number = 1
        while f"{name}_{number}" in {*table.columns, *names}:
            number += 1
        names.append(f"{name}_{number}")
    return table.set_axis(names, axis=1)


def require_column(table: pd.DataFrame, name: str, what: str) -> None:
    """Refuse a name that is no column, and suggest the one that may be meant. Messages call it `what`."""
    if name in table.columns:
        return
    shortened = normalise_name(str(name)[:SHAPEFILE_NAME_LENGTH])
    for column in table.columns:
        if len(str(column)) == SHAPEFILE_NAME_LENGTH and normalise_name(column) == shortened:
            raise ValueError(
                f"Unknown {what} {name!r}. A Shapefile cuts names to {SHAPEFILE_NAME_LENGTH} characters, so it may be "
                f"{column!r}. Give that name, or save the points as a GeoPackage. The columns are: "
                f"{join_names(table.columns, 30)}."
            )
    require_known([name], list(table.columns), what)


def coordinate_pairs(columns: Collection[str]) -> list[tuple[str, str]]:
    """List the pairs of (x, y) columns that have usual names. Bare names go before those with additions.

    >>> coordinate_pairs(["id", "Lat (°N)", "LON_DD"])
    [('LON_DD', 'Lat (°N)')]
    """
    for simplify in (normalise_name, _without_additions):
        simplified = {name: simplify(name) for name in columns}
        pairs: list[tuple[str, str]] = []
        for x_name, y_name in COORDINATE_NAMES:
            x_columns = [name for name in columns if simplified[name] == x_name]
            y_columns = [name for name in columns if simplified[name] == y_name]
            pairs += product(x_columns, y_columns)
        if pairs:
            return [pair for pair in pairs if not any(map(_is_part_of_angle, pair))] or pairs
    return []


def _without_additions(name: str) -> str:
    return re.sub(AROUND_COORDINATE, "", normalise_name(name))


def _is_part_of_angle(name: str) -> bool:
    return bool(re.fullmatch(PART_OF_ANGLE, normalise_name(name)))


def _rename_columns(table: pd.DataFrame, names: dict[str, str]) -> pd.DataFrame:
    # A GeoDataFrame loses its geometry if that column is renamed.
    names.pop(getattr(table, "active_geometry_name", ""), None)
    return table.rename(columns=names)
