"""The one reader of users' tables, vector files and polygons."""

import os
import re
import tempfile
import warnings
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
from pyproj import CRS

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.storage import Location
from xsoilcnn.tables.archives import OPENERS, decompress, require_compact, require_compact_sheets, require_small_archive
from xsoilcnn.tables.coordinates import find_text_geometry
from xsoilcnn.tables.delimited import read_delimited
from xsoilcnn.tables.names import coordinate_pairs
from xsoilcnn.tables.sheets import TOP_ROWS, as_cells, find_header, to_table

TableSource: TypeAlias = pd.DataFrame | str | os.PathLike[str]

DELIMITED = {".csv", ".tsv", ".txt", ".tab", ".dat", ".psv", ".prn", ".asc", ".xyz"}
WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
PARQUET = {".parquet", ".geoparquet", ".pq"}
VECTORS = {
    ".shp",
    ".gpkg",
    ".geojson",
    ".geojsonl",
    ".geojsons",
    ".json",
    ".kml",
    ".kmz",
    ".gml",
    ".gpx",
    ".fgb",
    ".sqlite",
    ".mif",
}
# A path, then # and the name of a sheet, a layer or a file inside it.
WITH_PART = r"(?i)(.+?\.(?:xls[xmb]?|ods|gpkg|zip|gdb|sqlite|km[lz]|gml|gpx|gz|bz2|xz)(?:\?[^#]*)?)#([^\\]+)"
ZIP_START = b"PK\x03\x04"
EXCEL_97_START = b"\xd0\xcf\x11\xe0"
MAPINFO_START = b"!table"


def read_table(source: TableSource, ids: Iterable[str | None] = (), what: str = "points") -> pd.DataFrame:
    """Read a file of rows, with its geometry if it has one. A table is returned as it is.

    ``survey.xlsx#topsoil`` names a sheet or a layer. The columns `ids` stay text unless they are whole numbers, since
    1.1 and 1.10 are two ids. Messages call the rows `what`.
    """
    if isinstance(source, pd.DataFrame):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"{what} must be a GeoDataFrame, a DataFrame or a file, not {type(source).__name__}.")
    with_part = re.fullmatch(WITH_PART, os.fspath(source))
    place, part = with_part.groups() if with_part else (source, None)
    location = Location(place)
    with tempfile.TemporaryDirectory() as folder:
        if location.is_remote:
            path = _download(location, Path(folder))
        else:
            # The path is not resolved, since a link's target may have no suffix.
            path = Path(os.fspath(place).removeprefix("file://")).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"No file of {what} at {location}.")
        try:
            return _read(path, part, list(filter(None, ids)), Path(folder))
        except Exception as error:  # each reader has exception types of its own
            raise ValueError(f"Cannot read {path.name} as {what}: {error}") from error


def _download(location: Location, folder: Path) -> Path:
    path = folder / Path(str(location)).name
    if path.suffix.lower() == ".shp":
        raise ValueError(f"A Shapefile is several files, and {location} is one. Zip them, or use a GeoPackage.")
    content = location.read()
    if content is not None:
        path.write_bytes(content)
    return path


def _read(path: Path, part: str | None, ids: Collection[str], scratch: Path) -> pd.DataFrame:
    """Choose the reader by the file's suffix and first bytes. Archives are unpacked into the folder `scratch`."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_parquet(path) if suffix in PARQUET else _read_vectors(path, part)
    if suffix in OPENERS:
        unpacked = decompress(path, Path(tempfile.mkdtemp(dir=scratch)))
        return _read(unpacked, part, ids, scratch)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(ZIP_START):
        require_small_archive(path)
    if suffix == ".zip":
        return _read_archive(path, part, ids, scratch)
    if suffix in PARQUET:
        return _read_parquet(path)
    # Laboratory software calls text .xls, and users rename workbooks to .csv.
    if suffix in WORKBOOKS | DELIMITED and start.startswith((ZIP_START, EXCEL_97_START)):
        return _read_workbook(path, part, ids)
    if suffix in WORKBOOKS and start.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<"):
        raise ValueError("it is HTML or XML text, and no workbook. Open it in a spreadsheet, and save it as .xlsx.")
    is_text = suffix in WORKBOOKS | DELIMITED and not start.lower().startswith(MAPINFO_START)
    if is_text or (suffix not in VECTORS and not _has_layers(path)):
        return read_delimited(path.read_bytes(), ids)
    return _read_vectors(path, part)


def _read_archive(path: Path, part: str | None, ids: Collection[str], scratch: Path) -> pd.DataFrame:
    """Read the one table of a zip file. `part` names one of several, or a sheet or layer of the only one."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
    members = [file.relative_to(folder) for file in sorted(folder.rglob("*"))]
    members = [file for file in members if not any(name.startswith((".", "__MACOSX")) for name in file.parts)]
    tables = _tables_among(members)
    by_name = {file.as_posix().removesuffix(".shp"): file for file in tables}
    name, _, inner = (part or "").partition("#")
    for file in members:
        if name == file.as_posix() and file.suffix:
            return _read(folder / file, inner or None, ids, scratch)
    if len(tables) == 1 and part not in by_name:
        return _read(folder / tables[0], part, ids, scratch)
    name = _choose_part(path, part, by_name, "file")
    return _read(folder / by_name[name], None, ids, scratch)


def _tables_among(members: list[Path]) -> list[Path]:
    """Return the files of an archive that hold rows. Text and JSON files count only if there is no other."""
    table_suffixes = {".csv", ".tsv", ".tab", ".gdb", *VECTORS, *WORKBOOKS, *PARQUET} - {".json"}
    tables = [file for file in members if file.suffix.lower() in table_suffixes]
    shapefiles = {file.with_suffix("") for file in tables if file.suffix.lower() == ".shp"}
    copies = [file for file in tables if file.with_suffix("") in shapefiles and file.suffix.lower() != ".shp"]
    tables = [file for file in tables if file not in copies]
    return tables or [file for file in members if file.suffix.lower() in {".json", *DELIMITED, *OPENERS}]


def _read_workbook(path: Path, part: str | None, ids: Collection[str]) -> pd.DataFrame:
    if zipfile.is_zipfile(path):
        require_compact_sheets(path, part)
    # pandas calls calamine in a way that it has deprecated.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), path.open("rb") as file:
        workbook = pd.ExcelFile(file, engine="calamine")
        names = [_choose_part(path, part, workbook.sheet_names, "sheet")] if part else workbook.sheet_names
        if path.suffix.lower() in {".xls", ".xlsb"}:
            for name in names:
                # These formats' filled cells cannot be counted beforehand, but each takes a byte or more of the file.
                last_row, last_column = workbook.book.get_sheet_by_name(name).end or (0, 0)
                require_compact(last_row + 1, last_column + 1, path.stat().st_size)
        sheets = workbook.parse(sheet_name=names, header=None, dtype=object, na_filter=False)
    candidates = list(sheets) if part else _sheets_with_tables(sheets)
    sheet = sheets[_choose_part(path, part, candidates, "sheet")]
    rows = as_cells(sheet.iloc[:TOP_ROWS]).to_numpy().tolist()
    header = find_header(rows)
    body = sheet.set_axis(sheet.index + 1).iloc[header + 1 :]
    return to_table(rows[header], body, ids)


def _sheets_with_tables(sheets: dict[str, pd.DataFrame]) -> list[str]:
    """Return the names of the sheets that hold a table, or else of those that hold anything."""
    cells_per_row = {name: (sheet != "").sum(axis=1) for name, sheet in sheets.items()}
    # A sheet of notes has one cell to a row.
    tables = [name for name, counts in cells_per_row.items() if (counts > 1).sum() > 1]
    return tables or [name for name, counts in cells_per_row.items() if counts.any()]


def _read_parquet(path: Path) -> pd.DataFrame:
    import geopandas as gpd
    from pyarrow.parquet import ParquetDataset

    metadata = ParquetDataset(path).schema.metadata or {}
    return gpd.read_parquet(path) if b"geo" in metadata else pd.read_parquet(path)


def _read_vectors(path: Path, part: str | None) -> pd.DataFrame:
    import geopandas as gpd
    import pyogrio

    if path.suffix.lower() == ".shp" and not any(path.with_suffix(dbf).exists() for dbf in (".dbf", ".DBF")):
        raise ValueError(f"its columns are in {path.stem}.dbf, which is missing. Keep a Shapefile's files together.")
    layers = [name for name, _ in pyogrio.list_layers(path)]
    if part is None and len(layers) > 1:
        # QGIS keeps its styles as a layer.
        layers = [name for name in layers if name != "layer_styles" and pyogrio.read_info(path, name)["features"]]
    return gpd.read_file(path, layer=_choose_part(path, part, layers, "layer"))


def _has_layers(path: Path) -> bool:
    import pyogrio

    try:
        return len(pyogrio.list_layers(path)) > 0
    except pyogrio.errors.DataSourceError:
        return False


def _choose_part(path: Path, part: str | None, names: Collection[str], kind: str) -> str:
    """Return the sheet, layer or file that `part` names, or the only one of `names`."""
    if not names:
        raise ValueError("it is empty.")
    first = next(iter(names))
    if part in names or (part is None and len(names) == 1):
        return part or first
    problem = f"it has no {kind} {part!r}, only" if part else f"several {kind}s hold rows:"
    raise ValueError(f"{problem} {join_names(names)}. Name one after the file, as in '{path.name}#{first}'.")


def read_shapes(source: Any, crs: CRS, what: str) -> Any:
    """Read polygons or other shapes from a file, a table or shapely geometries.

    Bare geometries are taken to be in `crs`; those of a file or a table must have a CRS of their own. Anything that
    holds no geometry is returned as it is.
    """
    import geopandas as gpd
    import shapely

    if isinstance(source, str | os.PathLike):
        source = read_table(source, what=what)
    if type(source) is pd.DataFrame and not coordinate_pairs(source.columns):
        geometry = find_text_geometry(source)
        if geometry is not None:
            source = gpd.GeoDataFrame(source.drop(columns=geometry.name), geometry=geometry)
    elif isinstance(source, shapely.Geometry | list | tuple) and shapely.is_geometry(source).all():
        return gpd.GeoSeries(source, crs=crs)
    if isinstance(source, gpd.GeoDataFrame | gpd.GeoSeries) and len(source) and source.crs is None:
        raise ValueError(
            f"The {what} have no CRS. A Shapefile keeps it in a .prj file beside the .shp. Say which one they are in, "
            "in a GIS or with .set_crs('EPSG:...')."
        )
    return source
