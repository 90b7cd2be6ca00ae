"""A user's table of sites: its ids, places and soil properties."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names
from xsoilcnn.tables.cells import as_text, numeric_column, without_file_rows
from xsoilcnn.tables.coordinates import find_text_geometry, place_columns, read_angles
from xsoilcnn.tables.files import TableSource, read_table
from xsoilcnn.tables.names import COORDINATE_NAMES, coordinate_pairs, named_columns, plain, require_column

ID_NAMES = ("env", "environmental_unit", "id", "site", "site_id")
RESULTS = ("zone", "max_posterior", "uncertainty", "uncertain")


@dataclass(frozen=True, eq=False)
class SiteTable:
    """`ids` has the table's index and its id column, if any. `places` has x and y under their own names, if any."""

    table: pd.DataFrame
    ids: pd.DataFrame
    places: pd.DataFrame

    @classmethod
    def read(cls, source: TableSource, id: str | None, needs_id: bool = True, names: Sequence[str] = ()) -> "SiteTable":
        given = read_table(source, [id, *ID_NAMES], "sites")
        # Without names, any column may be zoned.
        wanted = [id, *(names or (str(name).strip() for name in given.columns[given.columns.duplicated()]))]
        given = named_columns(given, wanted)
        by_spelling = {plain(name): name for name in given.columns}
        if id is None or not (needs_id or id in given):
            id = next((by_spelling[name] for name in map(plain, ID_NAMES) if name in by_spelling), None)
        table = pd.DataFrame(given.loc[:, given.dtypes != "geometry"])
        table.attrs = given.attrs
        if id is not None:
            _require_ids(table, id)
        places = _read_places(given, table)
        return cls(table, without_file_rows(table[[id] if id else []]), without_file_rows(places))

    @property
    def properties(self) -> list[str]:
        """The columns that are zoned by default: a wide table's layers, or else all but ids and places."""
        if wide := [name for name in self.table.columns if "|" in name]:
            return wide
        reserved = set(map(plain, [*ID_NAMES, *RESULTS, *np.ravel(COORDINATE_NAMES), *self.ids]))
        reserved |= set(map(plain, place_columns(self.table)))
        return [name for name, column in self.table.items() if plain(name) not in reserved and not _counts_rows(column)]

    def values(self, names: Sequence[str]) -> np.ndarray:
        """As (column, row)."""
        try:
            return np.array([numeric_column(self.table, name, "variable") for name in names])
        except ValueError as error:
            raise ValueError(f"{error} If it is no soil property, name those that are with variables=.") from None


def _read_places(given: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """From the geometry of `given`, or else the usual columns of `table`, or one of WKT. Zones need no places."""
    pair = list(next(iter(coordinate_pairs(table.columns)), ()))
    geometry = given.geometry if getattr(given, "active_geometry_name", None) else None
    if geometry is None and not pair:
        geometry = find_text_geometry(table)
    if geometry is not None:
        west, south, east, north = geometry.bounds.to_numpy().T
        pair = ["lon", "lat"] if geometry.crs and geometry.crs.is_geographic else ["x", "y"]
        return pd.DataFrame(np.column_stack([west + east, south + north]) / 2, table.index, pair)
    if pair and "lat" in pair[1].lower():
        x, y = pair
        with suppress(ValueError):
            return pd.DataFrame({x: read_angles(table, x, "x", y), y: read_angles(table, y, "y", x)}, table.index)
    return table[pair].apply(pd.to_numeric, errors="coerce").astype(np.float64)


def _require_ids(table: pd.DataFrame, id: str) -> None:
    require_column(table, id, "id column")
    if id in RESULTS:
        raise ValueError(f"The id column cannot be called {id!r}, as a column of the result is. Rename it.")
    text = as_text(table[id])
    if len(repeated := text[text.duplicated() & (text != "")].unique()):
        raise ValueError(
            f"The id column {id!r} has duplicate ids: {join_names(repeated)}. "
            "Give each row its own, name another column "
            "with id=, or drop the column to go by the rows' order."
        )


def _counts_rows(column: pd.Series) -> bool:
    """As an index that was saved with the table does."""
    return column.dtype.kind in "iu" and len(column) > 3 and column.iloc[0] in (0, 1) and (column.diff()[1:] == 1).all()
