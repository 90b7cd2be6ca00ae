"""Turning the cells of a CSV or a workbook into a table: finding its header, and the type of each column."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from xsoilcnn._core.warnings import warn_user
from xsoilcnn.tables.cells import (
    BLANKS,
    DECIMAL_OR_THOUSANDS,
    FILE_ROWS,
    GROUPED,
    NUMBER,
    REMEDIES,
    TEXT,
    decimal_marks,
    full_match,
    is_blank,
    parse_numbers,
    with_plain_spaces,
)
from xsoilcnn.tables.names import normalise_name
from xsoilcnn.tables.summaries import refuse_computed_summary, refuse_labelled_summary

# The header, and the separator of a CSV, are sought in so many rows.
TOP_ROWS = 200
# Digits that stay text, since a number would lose the leading zero or the last digits.
CODE = r"0\d+|\d{16,}"


def is_number(cell: str) -> bool:
    """Tell whether a cell looks like a number, with or without thousands separators."""
    return bool(re.fullmatch(f"{NUMBER}|{GROUPED}", cell))


def find_header(rows: Sequence[Sequence[str]]) -> int:
    """Return the position of the column names among the stripped top `rows` of a sheet.

    The header is the row above the first row of data that fills the most of the table's columns. Titles fill fewer.
    """
    filled_columns = {}
    for position, row in enumerate(rows):
        if any(row):
            filled_columns[position] = {column for column, cell in enumerate(row) if cell}
    if not filled_columns:
        raise ValueError("it is empty.")
    table_columns = _table_columns(list(filled_columns.values()))

    first_data_row = len(rows)
    n_names = {}
    for position, columns in filled_columns.items():
        if table_columns <= columns and any(map(is_number, rows[position])):
            first_data_row = position
            break
        n_names[position] = len(table_columns & columns)
    if n_names:
        header = max(n_names, key=n_names.__getitem__)
        if 2 * n_names[header] >= len(table_columns) or first_data_row == len(rows):
            return header

    next_row = next((position for position in filled_columns if position > first_data_row), first_data_row)
    if not _may_be_names(rows[first_data_row], rows[next_row]):
        raise ValueError(
            f"row {first_data_row + 1} holds numbers, and no row above it names all the columns. Add one or, "
            "if decimal commas split its cells, save the file with semicolons."
        )
    return first_data_row


def _table_columns(filled_columns: list[set[int]]) -> set[int]:
    """Return the columns that most of the lower rows fill, and that must therefore have a name."""
    lower_half = filled_columns[len(filled_columns) // 2 :]
    counts = Counter(column for columns in lower_half for column in columns)
    used = sorted(column for column, count in counts.items() if count > len(lower_half) / 2)
    # The first column may be a saved index, which has no name.
    return set(used[1:] or used)


def _may_be_names(row: Sequence[str], next_row: Sequence[str]) -> bool:
    """Tell whether a row with numbers is a header. Years or wavelengths rise, or stand beside other names."""
    names = [name for name, cell in zip(row, next_row, strict=False) if name and is_number(cell)]
    if not all(map(is_number, names)):
        return True
    if len(names) <= 2 or not all(map(str.isdecimal, names)):
        return False
    return bool((np.diff([int(name) for name in names]) > 0).all())


def as_cells(sheet: pd.DataFrame) -> pd.DataFrame:
    """Convert a sheet to stripped text, with "" for empty cells."""
    return sheet.astype(TEXT).fillna("").apply(with_plain_spaces)


def to_table(
    header: Sequence[str],
    body: pd.DataFrame,
    ids: Collection[str],
    missing_words: Collection[str] = (),
    default_mark: str = "",
) -> pd.DataFrame:
    """Give the columns of a sheet their names and types.

    Parameters
    ----------
    header : sequence of str
        The cells of the header row.
    body : DataFrame
        The cells below it, indexed by their row numbers in the file.
    ids : collection of str
        The columns that label rows. They stay text unless they hold whole numbers.
    missing_words : collection of str
        Words that are known to mean missing, even among labels.
    default_mark : str
        The decimal mark to expect if no cell shows one for sure.
    """
    cells = as_cells(body)
    is_filled = (cells != "").to_numpy(bool)
    names = [" ".join(name.split()) for name in header]
    names += [""] * (body.shape[1] - len(header))
    kept_rows = _table_rows(is_filled)
    kept_columns = is_filled[kept_rows].any(axis=0) | np.array([bool(name) for name in names])
    names = [name or f"Unnamed: {position}" for position, name in enumerate(names) if kept_columns[position]]
    # Names may repeat, so columns go by position until the end.
    cells = cells.loc[kept_rows, kept_columns].set_axis(range(len(names)), axis=1)
    body = body.loc[kept_rows, kept_columns].set_axis(range(len(names)), axis=1)
    if cells.empty:
        raise ValueError("it has no rows under its header.")
    _refuse_units_row(cells.iloc[:TOP_ROWS], names)

    columns = _typed_columns(body, cells)
    text_columns = [position for position in cells if position not in columns]
    id_columns = {position for position in text_columns if _holds_text_ids(cells[position], names[position], ids)}
    marks: set[str] = set()
    for position in set(text_columns) - id_columns:
        marks.update(decimal_marks(cells[position]))
    for position in text_columns:
        values = None
        if position not in id_columns:
            values = _parse_column(cells[position], names[position], "".join(marks) or default_mark)
        if values is None:
            values = _as_labels(cells[position], names[position], missing_words)
        columns[position] = values

    table = pd.DataFrame({position: columns[position] for position in cells})
    table = table.set_axis(names, axis=1).reset_index(drop=True)
    table.attrs[FILE_ROWS] = cells.index.to_numpy(np.int64).tobytes()
    refuse_labelled_summary(table)
    refuse_computed_summary(table)
    return table


def _typed_columns(body: pd.DataFrame, cells: pd.DataFrame) -> dict[int, pd.Series]:
    """Return the columns that a workbook stores as numbers, truth values or dates, by position."""
    columns = {}
    for position in body:
        if body[position].dtype != object:
            continue
        column = body[position].where(~is_blank(cells[position])).infer_objects()
        if column.dtype.kind == "f":
            columns[position] = _whole_if_possible(column)
        elif column.dtype.kind in "biuM":
            columns[position] = column
    return columns


def _holds_text_ids(text: pd.Series, name: str, ids: Collection[str]) -> bool:
    is_id = normalise_name(name) in map(normalise_name, ids)
    return is_id and not full_match(text, r"(\d+(\.0)?)?").all()


def _table_rows(is_filled: np.ndarray) -> np.ndarray:
    """Mark the rows that hold something, except footnotes: single cells after an empty row below a wide table."""
    n_filled = is_filled.sum(axis=1)
    is_kept = n_filled > 0
    if (n_filled > 2).any():
        last_row = np.flatnonzero(n_filled > 1)[-1]
        is_kept[last_row:] = np.logical_and.accumulate(is_kept[last_row:])
    return is_kept


def _parse_column(text: pd.Series, name: str, file_marks: str) -> pd.Series | None:
    """Read a column as numbers or as truth values, or return None if it is not that throughout."""
    values, is_unread = parse_numbers(text, file_marks)
    if not is_unread.any():
        numbers = pd.Series(values, text.index)
        if (numbers % 1 > 0).any() or not full_match(text[~is_blank(text)], r"[-+]?\d+").all():
            return numbers
        return None if full_match(text, CODE).any() else _whole_if_possible(numbers)
    if full_match(text[is_unread], DECIMAL_OR_THOUSANDS).all():
        _, is_unread_alone = parse_numbers(text)
        # Left as text, the column would later be read without the file's decimal commas, and pass for decimals.
        if not is_unread_alone.any():
            raise ValueError(
                f"{name!r} holds {text[is_unread].iloc[0]!r} in row {text.index[is_unread][0]}, in a file that seems "
                f"to use decimal commas. {REMEDIES[DECIMAL_OR_THOUSANDS]}"
            )
    if full_match(text[~is_blank(text)], "(?i)true|false").all():
        truth = text.str.lower() == "true"
        return truth.astype(bool) if is_unread.all() else truth.where(is_unread)
    return None


def _whole_if_possible(numbers: pd.Series) -> pd.Series:
    # An integer has no -0, and -0 degrees with some minutes lies west of Greenwich.
    is_negative_zero = (numbers == 0) & np.signbit(numbers)
    is_whole = (numbers % 1 == 0) & (numbers.abs() < 2**53) & ~is_negative_zero
    return numbers.astype(np.int64) if is_whole.all() else numbers


def _as_labels(text: pd.Series, name: str, missing_words: Collection[str]) -> pd.Series:
    is_missing = text.isin([*BLANKS, *missing_words]).to_numpy(bool)
    doubtful = text[is_blank(text) & ~is_missing]
    if len(doubtful):
        word = doubtful.iloc[0]
        warn_user(
            f"The column {name!r} holds {word!r} in {(doubtful == word).sum()} rows, from row {doubtful.index[0]} of "
            "the file, and it counts as a label like any other. If it means 'missing', leave those cells empty."
        )
    return text.astype(str).where(~is_missing)


def _refuse_units_row(cells: pd.DataFrame, names: Sequence[str]) -> None:
    """Refuse a first row that holds no number, and has text above a column of numbers."""
    first_row = cells.iloc[0]
    has_number = cells.map(is_number).to_numpy(bool)
    is_numeric_column = has_number[1:].sum(axis=0) > (len(cells) - 1) / 2
    with_text = np.flatnonzero(is_numeric_column & ~is_blank(first_row))
    if len(with_text) and not has_number[0].any():
        column = with_text[0]
        raise ValueError(
            f"row {cells.index[0]} holds {first_row.iloc[column]!r} under {names[column]!r} and no number, so it looks "
            "like units or a second header. Keep one row of column names, with the values right below it."
        )
