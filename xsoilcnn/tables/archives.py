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
# A file may unpack to `MAX_RATIO` times its size, and any to the lower of these bounds. None may pass the upper.
MAX_RATIO = 100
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
        # Other readers go past the size that a member declares. Its checksum shows whether that is all.
        if damaged := archive.testzip():
            raise ValueError(f"its part {damaged} is damaged. Save or download the file again.")


def require_compact_sheets(path: Path, sheet: str | None) -> None:
    """Refuse an .xlsx or .ods workbook in which a stray cell lies far from the table of `sheet`, or of any."""
    with zipfile.ZipFile(path) as archive:
        if "content.xml" in archive.namelist():
            # calamine reads all sheets of this format at once.
            _require_compact_ods(archive.read("content.xml"))
        if "xl/workbook.xml" in archive.namelist():
            for name, part in _xlsx_parts(archive).items():
                if sheet in {None, name}:
                    _require_compact_xlsx(archive.read(part))


def _xlsx_parts(archive: zipfile.ZipFile) -> dict[str | None, str]:
    """Each sheet's file in the archive, by the sheet's name."""
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): posixpath.join("/xl", link.get("Target", "")).lstrip("/") for link in links}
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    parts = {
        sheet.get("name"): targets.get(value) for sheet in sheets for key, value in sheet.items() if key.endswith("}id")
    }
    return {name: part for name, part in parts.items() if part and part in archive.namelist()}


def require_compact(rows: int, columns: int, filled: int) -> None:
    if rows * columns > MAX_EMPTY_CELLS + MAX_RATIO * filled:
        raise ValueError(
            f"a sheet reaches to row {rows:,} and column {columns:,}, and is nearly empty. The limit "
            f"is {MAX_EMPTY_CELLS:,} empty cells. Delete the stray cells far from the table, which Ctrl+End leads to, "
            "or save the table as CSV."
        )


def _require_within_limit(path: Path, unpacked: int) -> None:
    least, most = UNPACKED_BYTES
    limit = min(max(MAX_RATIO * path.stat().st_size, least), most)
    if unpacked > limit:
        raise ValueError(
            f"it unpacks to more than {limit / 2**20:,.0f} MB, which is the limit for a file of its size. "
            "If it does hold such a table, save that as CSV, Parquet or GeoPackage, and do not compress it."
        )


def _require_compact_xlsx(sheet: bytes) -> None:
    cells = XLSX_CELL_WITH_VALUE.findall(sheet)
    if not cells:
        return
    letters = max({column for column, _ in cells}, key=lambda column: (len(column), column))
    columns = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))
    require_compact(int(cells[-1][1]), columns, len(cells))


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
