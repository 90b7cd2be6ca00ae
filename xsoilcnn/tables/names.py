"""Column names: tidying them, and finding the one that the user means."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import count, product

import pandas as pd

from xsoilcnn._core.checks import join_names, require_known, require_unique

logger = logging.getLogger(__name__)

SHAPEFILE_NAME_LENGTH = 10
LONGITUDES, LATITUDES = ("lon", "long", "lng", "longitude", "longitud"), ("lat", "latitude", "latitud")
COORDINATE_NAMES = [("x", "y"), *product(LONGITUDES, LATITUDES), ("easting", "northing"), ("rechtswert", "hochwert")]
# What surrounds such a name in POINT_X, decimalLatitude, lon_dd or "Easting (m)".
AROUND_COORDINATE = (
    r"[(\[].*|coord(inate)?|point|decimal|deg(rees?)?|gra(d|dos|us)\b|dd|dms|(?<!itu)d$|wgs.?84|gps|utm| m$|\W"
)
PART_OF_ANGLE = r"(lon|lat)[a-z]* ?(m|[(\[](m|s|min.*|se[ckg].*|hem.*|dir.*|['\"′]+)[)\]])"  # noqa: RUF001


def plain(name: object) -> str:
    """What all spellings of a name share.

    >>> plain(" Soil  Carbon"), plain("soil_carbon")
    ('soil carbon', 'soil carbon')
    """
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").split())


def words_of(name: object) -> list[str]:
    """The words of a name, however they are joined, and any marks for a unit.

    >>> words_of("TopDepth_in"), words_of("SNDMHT_A"), words_of("clay0-5 (%)")
    (['top', 'depth', 'in'], ['sndmht', 'a'], ['clay', '0', '5', '%'])
    """
    apart = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", str(name))
    return re.findall(r"[^\W\d]+|\d+|[%\"'′]+", plain(apart))  # noqa: RUF001


def spelling(name: str, columns: Collection[str]) -> str:
    """The column that `name` stands for: itself, or else its only other spelling. Without one, `name` as it is."""
    alike = [column for column in columns if plain(column) == plain(name)]
    if len(alike) > 1:
        if name not in alike:
            raise ValueError(f"{name!r} could mean any of the columns {join_names(alike)}. Spell it as one of them.")
        logger.warning("The columns %s are named alike. Taking %r, as it was spelled.", join_names(alike), name)
    return alike[0] if len(alike) == 1 else name


def named_columns(table: pd.DataFrame, wanted: Iterable[str | None] = ()) -> pd.DataFrame:
    """The table with tidy, distinct column names, and the `wanted` ones in that spelling. It must have rows.

    Columns that share a name are numbered, unless they are wanted or are coordinates.
    """
    table = _renamed(table, {name: str(name).strip() for name in table.columns})
    asked = list(dict.fromkeys(name for name in wanted if isinstance(name, str)))
    if table.columns.has_duplicates:
        table = _with_repeats_numbered(table, asked)
    if table.empty:
        raise ValueError("The table has no rows.")
    found = {spelling(name, table.columns): name for name in asked}
    return _renamed(table, {column: name for column, name in found.items() if column not in asked})


def _with_repeats_numbered(table: pd.DataFrame, wanted: Collection[str]) -> pd.DataFrame:
    used = {*map(plain, wanted), *(plain(name) for pair in coordinate_pairs(table.columns) for name in pair)}
    in_use = [name for name in table.columns if plain(name) in used]
    require_unique(in_use, "column", "Rename or remove one of each pair.")
    repeated = set(table.columns[table.columns.duplicated()])
    names: list[str] = []
    for name in table.columns:
        numbered = (f"{name}_{number}" for number in count(1))
        free = (candidate for candidate in numbered if candidate not in {*table.columns, *names})
        names.append(next(free) if name in repeated else name)
    return table.set_axis(names, axis=1)


def require_column(table: pd.DataFrame, name: str, what: str) -> None:
    cut = plain(str(name)[:SHAPEFILE_NAME_LENGTH])
    short = [own for own in table.columns if len(str(own)) == SHAPEFILE_NAME_LENGTH and plain(own) == cut]
    if short and name not in table.columns:
        raise ValueError(
            f"Unknown {what} {name!r}. A Shapefile cuts names to {SHAPEFILE_NAME_LENGTH} characters, so it may be "
            f"{short[0]!r}. Give that name, or save the points as a GeoPackage. The columns are: "
            f"{join_names(table.columns, 30)}."
        )
    require_known([name], list(table.columns), what)


def coordinate_pairs(columns: Collection[str]) -> list[tuple[str, str]]:
    """The (x, y) columns with usual names. Bare names go before those with additions.

    >>> coordinate_pairs(["id", "Lat (°N)", "LON_DD"])
    [('LON_DD', 'Lat (°N)')]
    """
    for cores in ({name: plain(name) for name in columns}, {name: _core(name) for name in columns}):
        usual = [name for name in columns if any(cores[name] in pair for pair in COORDINATE_NAMES)]
        if pairs := [(x, y) for pair in COORDINATE_NAMES for x in usual for y in usual if (cores[x], cores[y]) == pair]:
            # Beside lat_d, lat_m holds minutes and not metres.
            return [
                pair
                for pair in pairs
                if not re.fullmatch(PART_OF_ANGLE, plain(pair[0])) and not re.fullmatch(PART_OF_ANGLE, plain(pair[1]))
            ] or pairs
    return []


def _core(name: str) -> str:
    return re.sub(AROUND_COORDINATE, "", plain(name))


def _renamed(table: pd.DataFrame, names: dict[str, str]) -> pd.DataFrame:
    # A GeoDataFrame loses its geometry if that column is renamed.
    names.pop(getattr(table, "active_geometry_name", ""), None)
    return table.rename(columns=names)
