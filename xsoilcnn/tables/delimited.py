"""Reading CSV, and text with other separators."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from statistics import median_high, mode

import pandas as pd

from xsoilcnn._core.warnings import warn_user
from xsoilcnn.tables.cells import TEXT
from xsoilcnn.tables.sheets import TOP_ROWS, find_header, is_number, to_table

# In a tie the earlier wins, since decimal commas split into numbers too.
SEPARATORS = "\t;|,"
# Bytes do not tell the other Latin code pages from the Western one, and guessing would garble that.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "cp1253", "latin_1"]
SAVE_AS_UTF8 = "Save it as 'CSV UTF-8', or as .xlsx."


def read_delimited(content: bytes, ids: Collection[str]) -> pd.DataFrame:
    """Read a table from text, finding its encoding, separator and header. The columns `ids` hold labels."""
    text = _decode(content)
    stream = io.StringIO(text, newline=None)
    top_lines = list(islice(stream, TOP_ROWS))
    separator = _find_separator(top_lines)
    top_rows = list(_split_rows(top_lines, separator))
    header = find_header(top_rows)
    names = top_rows[header]
    n_columns = _count_columns(top_rows, header, separator)
    if separator == " ":
        _refuse_short_rows(text.splitlines(), header, n_names=sum(map(bool, names)))

    stream.seek(0)
    body = _read_body(stream, separator, header, n_columns)
    has_unnamed_cell = (body.iloc[:, len(names) :].fillna("") != "").any(axis=1)
    if has_unnamed_cell.any():
        raise _too_many_cells(has_unnamed_cell.idxmax(), separator)
    if '"' in text:
        _refuse_swallowed_rows(body, separator)

    # R quotes all text, and leaves NA bare where it means missing.
    has_quoted_header = f'"{names[-1]}"' in "".join(top_lines) and re.fullmatch(r"[\w.]+", names[-1])
    missing_words = ["NA"] if has_quoted_header and '"NA"' not in text else []
    default_mark = "," if separator == ";" else ""
    return to_table(names, body, ids, missing_words, default_mark)


def _count_columns(top_rows: list[list[str]], header: int, separator: str) -> int:
    """Count the cells of a row. All rows may end in a separator that the header lacks."""
    below = top_rows[header + 1 :]
    lengths = [len(row) for row in below if any(row)]
    n_columns = max(len(top_rows[header]), mode(lengths or [0]))
    for number, row in enumerate(below, header + 2):
        if len(row) > n_columns:
            raise _too_many_cells(number, separator)
    return n_columns


def _read_body(stream: io.StringIO, separator: str, header: int, n_columns: int) -> pd.DataFrame:
    """Read the cells below the header as text, indexed by their row numbers in the file."""
    rows = _split_rows(stream, separator)
    for _ in range(header + 1):
        next(rows)
    options = {"skip_blank_lines": False, "skipinitialspace": True, "na_filter": False, "dtype": TEXT}
    try:
        body = pd.read_csv(stream, sep=separator, header=None, names=range(n_columns), **options)
    except pd.errors.ParserError as error:
        line = re.search(r"fields in line (\d+)", str(error))
        if line:
            raise _too_many_cells(int(line[1]) + header + 1, separator) from None
        raise ValueError(f"a quotation mark opens a cell and none closes it. Remove it. ({error})") from None
    body.index = pd.RangeIndex(len(body)) + header + 2
    return body


def _decode(content: bytes) -> str:
    from charset_normalizer import from_bytes

    readings = from_bytes(content, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    # A few accents can look likelier in another encoding, but only UTF-8 text is valid UTF-8.
    reading = min(readings, key=lambda match: match.encoding != "utf_8", default=None)
    text = str(reading)
    # pandas would cut a cell at a zero byte.
    if reading is None or "\0" in text:
        raise ValueError(f"it holds zero bytes, so it is not text. {SAVE_AS_UTF8}")
    if not reading.encoding.startswith("utf"):
        warn_user(f"Read as {reading.encoding} text. If letters come out wrong: {SAVE_AS_UTF8}")
    return text


def _split_rows(text_lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    for row in csv.reader(text_lines, delimiter=separator, skipinitialspace=True):
        yield [cell.strip() for cell in row]


def _find_separator(top_lines: list[str]) -> str:
    """Of the separators that split most rows, return the one that sets the most numbers apart.

    If there is none, it is a space where that splits every row, and otherwise a comma.
    """
    n_numbers = {}
    for separator in SEPARATORS:
        rows = [row for row in _split_rows(top_lines, separator) if row]
        # The upper half may hold titles.
        lower_half = rows[len(rows) // 2 :]
        if rows and median_high(map(len, lower_half)) > 1:
            n_numbers[separator] = sum(is_number(cell) for row in rows for cell in row)
    if n_numbers:
        return max(n_numbers, key=n_numbers.__getitem__)
    lengths = [len(row) for row in _split_rows(top_lines, " ") if row]
    return " " if min(lengths, default=0) > 1 else ","


def _refuse_short_rows(text_lines: list[str], header: int, n_names: int) -> None:
    """Refuse an empty cell between spaces, since it leaves no trace and the cells after it would move left."""
    for number, row in enumerate(_split_rows(map(str.strip, text_lines), " "), 1):
        if number > header + 1 and 0 < len(row) < n_names:
            raise ValueError(
                f"row {number} has fewer cells than the header has names, and spaces do not show which is empty. "
                "Write NA in empty cells, or save the file with commas."
            )


def _refuse_swallowed_rows(body: pd.DataFrame, separator: str) -> None:
    """Refuse two stray quotation marks, such as ditto marks, which make one cell of the rows between them."""
    for _, column in body.items():
        for row, cell in column[column.str.contains("\n", regex=False, na=False)].items():
            n_line_breaks = len(re.findall(r"\n+", cell))
            if cell.count(separator) >= (body.shape[1] - 1) * n_line_breaks:
                raise ValueError(
                    f"a quotation mark in row {row} opens a cell that takes in the rows below it. Remove it or, if "
                    "the cell is meant to hold several lines, save the file as .xlsx."
                )


def _too_many_cells(row: int, separator: str) -> ValueError:
    return ValueError(
        f"row {row} has more cells than the header has names. Name every column, and put quotation marks around any "
        f"cell that holds a {separator!r} itself, as a number with a decimal comma may."
    )
