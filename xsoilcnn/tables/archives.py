"""Compressed files and workbooks, with limits on what a small file may unpack to."""

import bz2
import gzip
import lzma
import posixpath
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# A file may unpack to this many times its size.
MAX_RATIO = 100
# Whatever its size, a file may unpack to the first of these, and never to more than the second.
UNPACKED_BYTES = (2**26, 2**31)
# Readers of workbooks hold every cell up to the last row and column, be it empty.
MAX_EMPTY_CELLS = 5_000_000
BLOCK_BYTES = 2**22

XLSX_CELL_WITH_VALUE = re.compile(rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"[^>/]*><(?:\w+:)?[vif]')
ODS_ROW_OR_CELL = re.compile(rb"<table:(table|table-row|table-cell|covered-table-cell)([ /][^>]*)?>")
ODS_REPEATS = re.compile(rb'-repeated="(\d+)"')


def decompress(path: Path, folder: Path) -> Path:
    """Unpack a gzip, bzip2 or xz file into `folder`."""
    unpacked = folder / path.stem
    with OPENERS[path.suffix.lower()](path) as packed, unpacked.open("wb") as file:
        while block := packed.read(BLOCK_BYTES):
            _require_within_limit(path, file.tell() + len(block))
            file.write(block)
    return unpacked


def require_small_archive(path: Path) -> None:
    """Refuse a zip file, such as a workbook or a KMZ, that unpacks to more than the limit."""
    with zipfile.ZipFile(path) as archive:
        _require_within_limit(path, sum(member.file_size for member in archive.infolist()))
        # A member can be larger than it declares, and other readers would unpack all of it. Its checksum then fails.
        damaged = archive.testzip()
        if damaged:
            raise ValueError(f"its part {damaged} is damaged. Save or download the file again.")


def require_compact_sheets(path: Path, sheet: str | None) -> None:
    """Refuse an .xlsx or .ods workbook in which a stray cell lies far from the table.

    Only `sheet` is checked if it is given, and otherwise all sheets.
    """
    with zipfile.ZipFile(path) as archive:
        if "content.xml" in archive.namelist():
            # calamine reads all sheets of this format at once.
            _require_compact_ods(archive.read("content.xml"))
        if "xl/workbook.xml" in archive.namelist():
            for name, part in _xlsx_parts(archive).items():
                if sheet in {None, name}:
                    _require_compact_xlsx(archive.read(part))


def _xlsx_parts(archive: zipfile.ZipFile) -> dict[str | None, str]:
    """Return the path of each sheet's file in the archive, by the sheet's name."""
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    paths = {link.get("Id"): posixpath.join("/xl", link.get("Target", "")).lstrip("/") for link in links}
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    parts = {}
    for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
        for attribute, link_id in sheet.items():
            if attribute.endswith("}id") and paths.get(link_id) in archive.namelist():
                parts[sheet.get("name")] = paths[link_id]
    return parts


def require_compact(n_rows: int, n_columns: int, n_filled: int) -> None:
    """Refuse a sheet that spans far more cells than the `n_filled` that hold a value."""
    if n_rows * n_columns > MAX_EMPTY_CELLS + MAX_RATIO * n_filled:
        raise ValueError(
            f"a sheet reaches to row {n_rows:,} and column {n_columns:,}, and is nearly empty. The limit "
            f"is {MAX_EMPTY_CELLS:,} empty cells. Delete the stray cells far from the table, which Ctrl+End leads to, "
            "or save the table as CSV."
        )


def _require_within_limit(path: Path, unpacked_bytes: int) -> None:
    lowest_limit, highest_limit = UNPACKED_BYTES
    limit = min(max(MAX_RATIO * path.stat().st_size, lowest_limit), highest_limit)
    if unpacked_bytes > limit:
        raise ValueError(
            f"it unpacks to more than {limit / 2**20:,.0f} MB, which is the limit for a file of its size. "
            "If it does hold such a table, save that as CSV, Parquet or GeoPackage, and do not compress it."
        )


def _require_compact_xlsx(sheet: bytes) -> None:
    cells = XLSX_CELL_WITH_VALUE.findall(sheet)
    if not cells:
        return
    letters = max({column for column, _ in cells}, key=lambda column: (len(column), column))
    last_column = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))
    last_row = int(cells[-1][1])
    require_compact(last_row, last_column, len(cells))


def _require_compact_ods(content: bytes) -> None:
    row = column = last_row = last_column = filled = 0
    for kind, attributes in ODS_ROW_OR_CELL.findall(content):
        repeats = ODS_REPEATS.search(attributes)
        count = int(repeats[1]) if repeats else 1
        if kind == b"table":
            row = 0
        elif kind == b"table-row":
            row += count
            column = 0
        else:
            column += count
            if b"value-type" in attributes:
                last_row = max(last_row, row)
                last_column = max(last_column, column)
                filled += 1
    require_compact(last_row, last_column, filled)
