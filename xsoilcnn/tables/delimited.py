"""CSV and its relatives."""

import csv
import io
import logging
import math
import re
from collections.abc import Collection, Iterator
from itertools import islice
from statistics import median_high, mode

import pandas as pd

from xsoilcnn.tables.cells import TEXT
from xsoilcnn.tables.sheets import TOP_ROWS, find_header, is_number, to_table

logger = logging.getLogger(__name__)

# In a tie the earlier wins, since decimal commas split into numbers too.
SEPARATORS = "\t;|,"
# Bytes do not tell the other Latin code pages from the Western one, and guessing would garble that.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "cp1253", "latin_1"]
SAVE_AS_UTF8 = "Save it as 'CSV UTF-8', or as .xlsx."


def read_delimited(content: bytes, ids: Collection[str]) -> pd.DataFrame:
    text = _decoded(content)
    stream = io.StringIO(text, newline=None)
    lines = list(islice(stream, TOP_ROWS))
    separator = _separator(lines)
    rows = list(_rows(iter(lines), separator))
    header = find_header(rows)
    names, lengths = rows[header], [len(row) for row in rows[header + 1 :] if any(row)]
    # Rows may all end in a separator that the header lacks.
    width = max(len(names), mode(lengths or [0]))
    for number, row in enumerate(rows[header + 1 :], header + 2):
        if len(row) > width:
            raise _too_many_cells(number, separator)

    if separator == " ":
        _refuse_short_rows(text.splitlines(), header, len(list(filter(None, names))))

    stream.seek(0)
    list(islice(_rows(stream, separator), header + 1))
    options = {"skip_blank_lines": False, "skipinitialspace": True, "na_filter": False, "dtype": TEXT}
    try:
        body = pd.read_csv(stream, sep=separator, header=None, names=range(width), **options)
    except pd.errors.ParserError as error:
        if line := re.search(r"fields in line (\d+)", str(error)):
            raise _too_many_cells(int(line[1]) + header + 1, separator) from None
        raise ValueError(f"a quotation mark opens a cell and none closes it. Remove it. ({error})") from None
    body.index = pd.RangeIndex(len(body)) + header + 2
    if (unnamed := (body.iloc[:, len(names) :].fillna("") != "").any(axis=1)).any():
        raise _too_many_cells(unnamed.idxmax(), separator)
    if '"' in text:
        _refuse_swallowed_rows(body, separator)
    # R quotes all text, and leaves NA bare where it means missing.
    bare_is_missing = f'"{names[-1]}"' in "".join(lines) and '"NA"' not in text and re.fullmatch(r"[\w.]+", names[-1])
    return to_table(names, body, ids, ["NA"] if bare_is_missing else [], "," if separator == ";" else "")


def _decoded(content: bytes) -> str:
    from charset_normalizer import from_bytes

    readings = from_bytes(content, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    # A few accents can look likelier in another encoding, but only UTF-8 text is valid UTF-8.
    reading = min(readings, key=lambda match: match.encoding != "utf_8", default=None)
    text = str(reading)
    # pandas would cut a cell at a zero byte.
    if reading is None or "\0" in text:
        raise ValueError(f"it holds zero bytes, so it is not text. {SAVE_AS_UTF8}")
    if not reading.encoding.startswith("utf"):
        logger.warning("Read as %s text. If letters come out wrong: %s", reading.encoding, SAVE_AS_UTF8)
    return text


def _rows(lines: Iterator[str], separator: str) -> Iterator[list[str]]:
    return ([cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _separator(lines: list[str]) -> str:
    """The one that splits most rows and sets the most numbers apart; or else a space, if that splits every row."""
    rows = {own: [row for row in _rows(iter(lines), own) if row] or [[]] for own in SEPARATORS + " "}
    splitting = [own for own in SEPARATORS if median_high(map(len, rows[own][len(rows[own]) // 2 :])) > 1]
    numbers = {own: sum(is_number(cell) for row in rows[own] for cell in row) for own in splitting}
    return max(splitting, key=numbers.__getitem__, default=" " if min(map(len, rows[" "])) > 1 else ",")


def _refuse_short_rows(lines: list[str], header: int, width: int) -> None:
    """Between spaces, an empty cell leaves no trace, and those after it would move left."""
    for number, row in enumerate(_rows(map(str.strip, lines), " "), 1):
        if number > header + 1 and 0 < len(row) < width:
            raise ValueError(
                f"row {number} has fewer cells than the header has names, and spaces do not show which is empty. "
                "Write NA in empty cells, or save the file with commas."
            )


def _refuse_swallowed_rows(body: pd.DataFrame, separator: str) -> None:
    """Two stray quotation marks, such as ditto marks, make one cell of the rows between them."""
    for _, column in body.items():
        for row, cell in column[column.str.contains("\n", regex=False, na=False)].items():
            if cell.count(separator) >= (body.shape[1] - 1) * len(re.findall(r"\n+", cell)):
                raise ValueError(
                    f"a quotation mark in row {row} opens a cell that takes in the rows below it. Remove it or, if "
                    "the cell is meant to hold several lines, save the file as .xlsx."
                )


def _too_many_cells(row: int, separator: str) -> ValueError:
    return ValueError(
        f"row {row} has more cells than the header has names. Name every column, and put quotation marks round any "
        f"cell that holds a {separator!r} itself, as a number with a decimal comma may."
    )
