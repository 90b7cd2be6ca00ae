"""Read a user's table of sites: its ids, places and soil properties."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names
from xsoilcnn.tables.cells import as_text, numeric_column, without_file_rows
from xsoilcnn.tables.coordinates import find_text_geometry, place_columns, read_angles
from xsoilcnn.tables.files import TableSource, read_table
from xsoilcnn.tables.names import COORDINATE_NAMES, coordinate_pairs, normalise_name, require_column, tidy_column_names

USUAL_ID_NAMES = ("env", "environmental_unit", "id", "site", "site_id")
# The columns of `SoilZones.classification`.
RESULT_COLUMNS = ("zone", "max_posterior", "uncertainty", "uncertain")


@dataclass(frozen=True, eq=False)
class SiteTable:
    """A table with a row per site.

    Attributes
    ----------
    table : DataFrame
        All columns but geometries.
    ids : DataFrame
        The table's index, with its id column if it has one.
    places : DataFrame
        The x and y coordinates under the names that the table gives them, or no columns.
    """

    table: pd.DataFrame
    ids: pd.DataFrame
    places: pd.DataFrame

    @classmethod
    def read(
        cls, source: TableSource, id_column: str | None, needs_id: bool = True, names: Sequence[str] = ()
    ) -> "SiteTable":
        """Read a DataFrame or a file.

        Parameters
        ----------
        source : DataFrame or path
        id_column : str or None
            With None, it is the first of the `USUAL_ID_NAMES` that the table has, if any.
        needs_id : bool
            Whether a table without `id_column` is an error. If not, the usual names are tried.
        names : sequence of str
            The columns that will be used, if they are known.
        """
        raw = read_table(source, [id_column, *USUAL_ID_NAMES], "sites")
        if not names:
            # Any column may be zoned, so a repeated name matters wherever it is.
            names = [str(name).strip() for name in raw.columns[raw.columns.duplicated()]]
        raw = tidy_column_names(raw, [id_column, *names])
        table = pd.DataFrame(raw.loc[:, raw.dtypes != "geometry"])
        table.attrs = raw.attrs

        if id_column is None or (not needs_id and id_column not in raw):
            id_column = _find_id_column(raw)
        if id_column is not None:
            _require_unique_ids(table, id_column)
        ids = table[[id_column] if id_column else []]
        places = _read_places(raw, table)
        return cls(table, without_file_rows(ids), without_file_rows(places))

    @property
    def default_columns(self) -> list[str]:
        """The columns that are zoned by default: those named ``property|depth``, or else all but ids and places."""
        with_depth = [name for name in self.table.columns if "|" in name]
        if with_depth:
            return with_depth
        reserved = [
            *USUAL_ID_NAMES,
            *RESULT_COLUMNS,
            *np.ravel(COORDINATE_NAMES),
            *self.ids,
            *place_columns(self.table),
        ]
        reserved_spellings = {normalise_name(name) for name in reserved}
        return [
            name
            for name, column in self.table.items()
            if normalise_name(name) not in reserved_spellings and not _is_row_counter(column)
        ]

    def values(self, names: Sequence[str]) -> np.ndarray:
        """Return the named columns as numbers, of shape (n_columns, n_rows)."""
        try:
            return np.array([numeric_column(self.table, name, "variable") for name in names])
        except ValueError as error:
            raise ValueError(f"{error} If it is no soil property, name those that are with variables=.") from None


def _find_id_column(table: pd.DataFrame) -> str | None:
    """Return the column that has the first of the usual names for ids, in any spelling."""
    name_by_spelling = {normalise_name(name): name for name in table.columns}
    for usual_name in USUAL_ID_NAMES:
        if normalise_name(usual_name) in name_by_spelling:
            return name_by_spelling[normalise_name(usual_name)]
    return None


def _require_unique_ids(table: pd.DataFrame, id_column: str) -> None:
    require_column(table, id_column, "id column")
    if id_column in RESULT_COLUMNS:
        raise ValueError(f"The id column cannot be called {id_column!r}, as a column of the result is. Rename it.")
    ids = as_text(table[id_column])
    repeated = ids[ids.duplicated() & (ids != "")].unique()
    if len(repeated):
        raise ValueError(
            f"The id column {id_column!r} has duplicate ids: {join_names(repeated)}. Give each row its own, name "
            "another column with id=, or drop the column to go by the rows' order."
        )


def _read_places(raw: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Return the sites' coordinates. Zones need none, so what cannot be read is NaN, and no error.

    They come from the geometry of `raw`, or else from the usual coordinate columns of `table`, or else from its WKT.
    """
    pairs = list(coordinate_pairs(table.columns))
    pair = list(pairs[0]) if pairs else []
    geometry = None
    if getattr(raw, "active_geometry_name", None):
        geometry = raw.geometry
    elif not pair:
        geometry = find_text_geometry(table)

    if geometry is not None:
        west, south, east, north = geometry.bounds.to_numpy().T
        centres = np.column_stack([west + east, south + north]) / 2
        is_geographic = geometry.crs and geometry.crs.is_geographic
        return pd.DataFrame(centres, table.index, ["lon", "lat"] if is_geographic else ["x", "y"])
    if pair and "lat" in pair[1].lower():
        x, y = pair
        with suppress(ValueError):
            return pd.DataFrame({x: read_angles(table, x, "x", y), y: read_angles(table, y, "y", x)}, table.index)
    return table[pair].apply(pd.to_numeric, errors="coerce").astype(np.float64)


def _is_row_counter(column: pd.Series) -> bool:
    """Return whether a column counts up from 0 or 1, as an index that was saved with the table does."""
    if column.dtype.kind not in "iu" or len(column) <= 3:
        return False
    return column.iloc[0] in (0, 1) and (column.diff()[1:] == 1).all()
