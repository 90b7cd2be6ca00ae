"""Soil observations from a table or a file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pyproj import CRS
from pyproj.exceptions import CRSError

from xsoilcnn._checks import listing, require_known, require_unique
from xsoilcnn.cube.grid import transformer
from xsoilcnn.cube.packing import COMMON_NODATA
from xsoilcnn.cube.predictors import code_of

PointSource: TypeAlias = pd.DataFrame | str | os.PathLike[str]

COORDINATE_NAMES = [
    ("x", "y"),
    ("lon", "lat"),
    ("long", "lat"),
    ("longitude", "latitude"),
    ("easting", "northing"),
]


@dataclass(frozen=True)
class Points:
    """A table without geometry, and each row's place. A row without one has NaN."""

    table: pd.DataFrame
    x: np.ndarray
    y: np.ndarray
    crs: CRS

    def to_crs(self, crs: CRS) -> "Points":
        x, y = transformer(self.crs, crs).transform(self.x, self.y)
        return Points(self.table, x, y, crs)


def read_points(source: PointSource, x: str | None, y: str | None, crs: Any) -> Points:
    """Take the places from the columns `x` and `y` if given, else the geometry, else the usual columns."""
    import geopandas as gpd

    table = named_columns(read_table(source))
    if (x is None) != (y is None):
        raise ValueError("Give both x= and y=, or neither.")
    geometry = table.geometry if isinstance(table, gpd.GeoDataFrame) and table.active_geometry_name else None
    table = pd.DataFrame(table.loc[:, table.dtypes != "geometry"])

    if geometry is not None and x is None:
        if (geometry.geom_type == "MultiPoint").any() and (geometry.count_geometries() <= 1).all():
            geometry = geometry.get_geometry(0)
        others = set(geometry.geom_type[~geometry.is_empty].dropna()) - {"Point"}
        if others:
            raise ValueError(
                f"The points include {listing(sorted(others))} geometries. Give one point per row, "
                "for example with points.set_geometry(points.representative_point())."
            )
        east, north = geometry.x.to_numpy(), geometry.y.to_numpy()
        if crs is not None and geometry.crs and not geometry.crs.equals(as_crs(crs), ignore_axis_order=True):
            raise ValueError(
                f"The points carry the CRS {geometry.crs.name}, but crs= says {as_crs(crs).name}. Leave crs= "
                "out or, if theirs is wrong, use points.set_crs(..., allow_override=True)."
            )
        crs = geometry.crs or crs
    else:
        columns = (x, y) if x is not None and y is not None else _coordinate_columns(table)
        east, north = (numeric_column(table, name, "coordinate column") for name in columns)
    if crs is None:
        raise ValueError(
            "The points have no CRS. Say which one their coordinates are in, "
            "for example crs='EPSG:4326' for longitude and latitude."
        )
    return Points(table, east, north, as_crs(crs))


def named_columns(table: pd.DataFrame) -> pd.DataFrame:
    """The table with plain, distinct column names. It must have rows."""
    table = table.rename(columns=lambda name: str(name).strip())
    require_unique(table.columns, "column", "Rename or remove one of each pair.")
    if table.empty:
        raise ValueError("The table of points has no rows.")
    return table


def numeric_column(table: pd.DataFrame, name: str, what: str) -> np.ndarray:
    """A column as float64, with NaN for blanks. Anything else that is no number is refused."""
    require_known([name], list(table.columns), what)
    column = table[name]
    if column.dtype.kind in "iuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    text = as_text(column)
    values = pd.to_numeric(text, errors="coerce")
    unread = text[values.isna() & (text != "")]
    if len(unread):
        # In a column of decimal commas every row is at fault; otherwise the odd one out is the news.
        commas = unread.str.fullmatch(r"[-+]?[\d.]*,\d+").all()
        remedy = (
            "If the comma is a decimal mark, read the file with pandas.read_csv(..., decimal=',')."
            if commas
            else "Replace such entries with numbers, or leave them empty."
        )
        raise ValueError(
            f"The {what} {name!r} is not numeric: {len(unread)} of its {len(column)} rows hold text, "
            f"such as {unread.iloc[0]!r} in row {unread.index[0]}. {remedy}"
        )
    return values.to_numpy(np.float64, na_value=np.nan)


def target_values(table: pd.DataFrame, targets: Sequence[str], minima: Sequence[float] | None = None) -> np.ndarray:
    """The targets as (row, target), NaN where not measured."""
    if not targets:
        raise ValueError("target is empty. Name the column to model.")
    require_unique(targets, "target", "Name each once.")
    values = np.column_stack([numeric_column(table, name, "target") for name in targets])
    for name, column, minimum in zip(targets, values.T, minima or [-np.inf] * len(targets), strict=True):
        present = column[np.isfinite(column) & (column > minimum)]
        lowest = present.min(initial=0)
        if lowest in COMMON_NODATA and (present[present > lowest] > lowest / 2).all():
            raise ValueError(
                f"The target {name!r} holds {lowest:g} in {np.sum(present == lowest)} rows, which looks like a "
                "code for 'not measured'. Leave those cells empty"
                + (f", or drop them with target_min={lowest:g}." if minima else ".")
            )
    return np.where(np.isfinite(values), values, np.nan)


def as_text(column: pd.Series) -> pd.Series:
    """Stripped strings in one Unicode form, with "" for missing entries."""
    return column.astype(object).where(column.notna(), "").astype(str).str.normalize("NFKC").str.strip()


def class_codes(text: pd.Series) -> np.ndarray:
    """The codes of classes written as stripped text, NaN for blanks."""
    return text.map({label: code_of(label) for label in text.unique() if label}).to_numpy(np.float64)


def read_table(location: PointSource, ids: str | None = None) -> pd.DataFrame:
    """Read a file of rows, with its geometry if it has one. A table is returned as it is.

    The column `ids` stays text where numbers would merge two of them, as 1.1 and 1.10.
    """
    import geopandas as gpd

    if isinstance(location, pd.DataFrame):
        return location
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"points must be a GeoDataFrame, a DataFrame or a file, not {type(location).__name__}.")
    path = Path(location).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"No file of points at {location}.")
    suffix = path.suffix.lower()
    try:
        if suffix in {".csv", ".tsv", ".txt"}:
            read = partial(pd.read_csv, path, sep=None, engine="python", encoding="utf-8-sig", index_col=False)
            table = read()
            if ids in table.columns and table[ids].dtype.kind in "iuf":
                written = read(usecols=[ids], dtype=str)[ids].str.strip()
                table[ids] = written if written.nunique() > table[ids].nunique() else table[ids]
            return table.dropna(how="all")
        if suffix in {".parquet", ".geoparquet"}:
            table = pd.read_parquet(path)
            return gpd.read_parquet(path) if {"geometry", "geom"} & set(table.columns) else table
        return gpd.read_file(path)
    except Exception as error:  # each reader has exception types of its own
        raise ValueError(
            f"Cannot read {path.name} as a table of points ({error}). A CSV must be UTF-8, with the column "
            "names in its first row. For other layouts, read it with pandas and pass the DataFrame."
        ) from error


def _coordinate_columns(table: pd.DataFrame) -> tuple[str, str]:
    columns = list(table.columns)
    pairs = [
        (east, north)
        for x, y in COORDINATE_NAMES
        for east in columns
        for north in columns
        if (east.lower(), north.lower()) == (x, y)
    ]
    if len(pairs) != 1:
        found = f"several pairs of coordinates: {listing(pairs)}" if pairs else "no x and y, or lon and lat"
        raise ValueError(
            f"The points have {found}. Name the coordinates with x= and y=. The columns, "
            f"which a file must name in its first row, are: {listing(columns, 30)}."
        )
    return pairs[0]


def as_crs(crs: Any) -> CRS:
    try:
        return CRS.from_user_input(crs)
    except CRSError:
        raise ValueError(f"{crs!r} is not a CRS. Give an EPSG code, such as crs='EPSG:4326', or WKT.") from None
