"""The one reader of users' tables and vector files."""

import os
import re
import tempfile
import warnings
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from xsoilcnn._checks import listing
from xsoilcnn._storage import Location
from xsoilcnn.tables.delimited import read_delimited
from xsoilcnn.tables.sheets import TOP_ROWS, as_cells, find_header, to_table

TableSource: TypeAlias = pd.DataFrame | str | os.PathLike[str]

DELIMITED = {".csv", ".tsv", ".txt"}
WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
PARQUET = {".parquet", ".geoparquet", ".pq"}
WITH_PART = r"(?i)(.+\.(?:xls[xmb]?|ods|gpkg|zip|gdb|sqlite|kml|gpx)(?:\?[^#]*)?)#([^\\]+)"


def read_table(source: TableSource, ids: Iterable[str | None] = (), what: str = "points") -> pd.DataFrame:
    """Read a file of rows, with its geometry if it has one. A table is returned as it is.

    ``survey.xlsx#topsoil`` names a sheet or a layer. The columns `ids` stay text unless they are whole numbers, since
    1.1 and 1.10 are two ids.
    """
    if isinstance(source, pd.DataFrame):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"{what} must be a GeoDataFrame, a DataFrame or a file, not {type(source).__name__}.")
    with_part = re.fullmatch(WITH_PART, os.fspath(source))
    place, part = with_part.groups() if with_part else (source, None)
    location = Location(place)
    with tempfile.TemporaryDirectory() as folder:
        # Not the resolved path: a link's target may have no suffix.
        local = Path(os.fspath(place).removeprefix("file://")).expanduser()
        path = _downloaded(location, Path(folder)) if location.is_remote else local
        if not path.exists():
            raise FileNotFoundError(f"No file of {what} at {location}.")
        try:
            return _read(path, part, list(filter(None, ids)))
        except Exception as error:  # each reader has exception types of its own
            raise ValueError(f"Cannot read {path.name} as {what}: {error}") from error


def _downloaded(location: Location, folder: Path) -> Path:
    path = folder / Path(str(location)).name
    if path.suffix.lower() == ".shp":
        raise ValueError(f"A Shapefile is several files, and {location} is one. Zip them, or use a GeoPackage.")
    if (content := location.read()) is not None:
        path.write_bytes(content)
    return path


def _read(path: Path, part: str | None, ids: Collection[str]) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if suffix in DELIMITED:
        return read_delimited(path.read_bytes(), ids)
    if suffix in WORKBOOKS:
        return _read_workbook(path, part, ids)
    if suffix in PARQUET:
        return _read_parquet(path)
    return _read_vectors(path, part)


def _read_workbook(path: Path, part: str | None, ids: Collection[str]) -> pd.DataFrame:
    # pandas calls calamine in a way that it has deprecated.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="calamine")
    filled = {name: sheet != "" for name, sheet in sheets.items()}
    # A sheet of notes has one cell to a row.
    tables = [name for name, own in filled.items() if (own.sum(axis=1) > 1).sum() > 1]
    tables = tables or [name for name, own in filled.items() if own.any(axis=None)]
    sheet = sheets[_chosen(path, part, sheets if part else tables, "sheet")]
    rows = as_cells(sheet.iloc[:TOP_ROWS]).to_numpy().tolist()
    header = find_header(rows)
    return to_table(rows[header], sheet.set_axis(sheet.index + 1).iloc[header + 1 :], ids)


def _read_parquet(path: Path) -> pd.DataFrame:
    import geopandas as gpd
    from pyarrow.parquet import ParquetDataset

    return gpd.read_parquet(path) if b"geo" in (ParquetDataset(path).schema.metadata or {}) else pd.read_parquet(path)


def _read_vectors(path: Path, part: str | None) -> pd.DataFrame:
    import geopandas as gpd
    import pyogrio

    if path.suffix.lower() == ".shp" and not any(path.with_suffix(own).exists() for own in (".dbf", ".DBF")):
        raise ValueError(f"its columns are in {path.stem}.dbf, which is missing. Keep a Shapefile's files together.")
    layers: dict[str, tuple[str, str | None]] = {}
    if path.suffix.lower() == ".zip":
        # GDAL looks into no folder of an archive.
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if re.fullmatch(r"(?i)(?!__MACOSX).*\.shp", name)]
        layers = {name[: -len(".shp")]: (f"/vsizip/{path}/{name}", None) for name in members}
    layers = layers or {name: (str(path), name) for name, _ in pyogrio.list_layers(path)}
    if part is None and len(layers) > 1:
        # QGIS keeps its styles as a layer.
        layers.pop("layer_styles", None)
        layers = {name: own for name, own in layers.items() if pyogrio.read_info(*own)["features"]}
    file, layer = layers[_chosen(path, part, layers, "layer")]
    return gpd.read_file(file, layer=layer)


def _chosen(path: Path, part: str | None, names: Collection[str], kind: str) -> str:
    if not names:
        raise ValueError("it is empty.")
    first = next(iter(names))
    if part in names or (part is None and len(names) == 1):
        return part or first
    problem = f"it has no {kind} {part!r}, only" if part else f"several {kind}s hold rows:"
    raise ValueError(f"{problem} {listing(names)}. Name one after the file, as in '{path.name}#{first}'.")
