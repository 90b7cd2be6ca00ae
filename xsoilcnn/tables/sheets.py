"""A sheet of cells, from a CSV or a workbook, to a table: where its header is, and what its columns hold."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from xsoilcnn.tables.cells import (
    BLANKS,
    DECIMAL_OR_THOUSANDS,
    FILE_ROWS,
    GROUPED,
    NUMBER,
    REMEDIES,
    TEXT,
    as_numbers,
    decimal_marks,
    is_blank,
    matches,
    with_plain_spaces,
)
from xsoilcnn.tables.names import plain
from xsoilcnn.tables.summaries import refuse_computed_summary, refuse_labelled_summary

logger = logging.getLogger(__name__)

# The header, and the separator of a CSV, are sought in so many rows.
TOP_ROWS = 200
# A number would lose the leading zero, or the last digits.
CODE = r"0\d+|\d{16,}"


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(f"{NUMBER}|{GROUPED}", cell))


def find_header(rows: Sequence[Sequence[str]]) -> int:
    """The position of the column names among the stripped top `rows`. Titles fill fewer of the table's columns."""
    filled = {at: own for at, row in enumerate(rows) if (own := {i for i, cell in enumerate(row) if cell})}
    if not filled:
        raise ValueError("it is empty.")
    lower = list(filled.values())[len(filled) // 2 :]
    used = sorted(i for i, count in Counter(i for own in lower for i in own).items() if count > len(lower) / 2)
    # The first column may be a saved index, which has no name.
    named = set(used[1:] or used)
    full = (at for at, own in filled.items() if named <= own and any(map(is_number, rows[at])))
    first_full = next(full, len(rows))
    above = {at: len(named & own) for at, own in filled.items() if at < first_full}
    header = max(above, key=above.__getitem__, default=None)
    if header is not None and (2 * above[header] >= len(named) or first_full == len(rows)):
        return header
    # Names may be numbers, such as years or wavelengths, but then they rise or stand beside other names.
    names, below = rows[first_full], rows[next((at for at in filled if at > first_full), first_full)]
    over_numbers = [name for name, cell in zip(names, below, strict=False) if name and is_number(cell)]
    rising = len(over_numbers) > 2 and all(map(str.isdecimal, over_numbers))
    if all(map(is_number, over_numbers)) and not (rising and (np.diff(list(map(int, over_numbers))) > 0).all()):
        raise ValueError(
            f"row {first_full + 1} holds numbers, and no row above it names all the columns. Add one or, "
            "if decimal commas split its cells, save the file with semicolons."
        )
    return first_full


def as_cells(raw: pd.DataFrame) -> pd.DataFrame:
    return raw.astype(TEXT).fillna("").apply(with_plain_spaces)


def to_table(
    header: Sequence[str], body: pd.DataFrame, ids: Collection[str], blanks: Collection[str] = (), mark: str = ""
) -> pd.DataFrame:
    """Name and type the columns of `body`, whose index is the file's row numbers.

    `ids` are the columns that label rows, and `blanks` the words that are known to mean missing even among labels.
    `mark` is the decimal mark to expect if no cell shows one for sure.
    """
    cells = as_cells(body)
    filled = (cells != "").to_numpy(bool)
    names = [" ".join(name.split()) for name in header] + [""] * (body.shape[1] - len(header))
    rows = _without_notes(filled)
    columns = filled[rows].any(axis=0) | np.array(list(map(bool, names)))
    names = [name or f"Unnamed: {at}" for at, name in enumerate(names) if columns[at]]
    cells, body = (own.loc[rows, columns].set_axis(range(len(names)), axis=1) for own in (cells, body))
    if cells.empty:
        raise ValueError("it has no rows under its header.")
    _refuse_units_row(cells.iloc[:TOP_ROWS], names)

    # A workbook's numbers and dates have their types already.
    stored = {at: body[at].where(~is_blank(cells[at])).infer_objects() for at in body if body[at].dtype == object}
    typed = {at: column for at, column in stored.items() if column.dtype.kind in "biufM"}
    typed = {at: _whole_if_possible(own) if own.dtype.kind == "f" else own for at, own in typed.items()}
    written, id_names = [at for at in cells if at not in typed], set(map(plain, ids))
    labels = {at for at in written if plain(names[at]) in id_names and not matches(cells[at], r"(\d+(\.0)?)?").all()}
    marks = "".join({own for at in written if at not in labels for own in decimal_marks(cells[at])}) or mark
    for at in written:
        values = None if at in labels else _values(cells[at], names[at], marks)
        typed[at] = _labels(cells[at], names[at], blanks) if values is None else values
    table = pd.DataFrame({at: typed[at] for at in cells})
    table = table.set_axis(names, axis=1).reset_index(drop=True)
    table.attrs[FILE_ROWS] = cells.index.to_numpy(np.int64).tobytes()
    refuse_labelled_summary(table)
    refuse_computed_summary(table)
    return table


def _without_notes(filled: np.ndarray) -> np.ndarray:
    """Mark the rows that hold something, but for single cells that an empty row sets apart below a wide table."""
    counts = filled.sum(axis=1)
    rows = counts > 0
    if (counts > 2).any():
        end = np.flatnonzero(counts > 1)[-1]
        rows[end:] = np.logical_and.accumulate(rows[end:])
    return rows


def _values(text: pd.Series, name: str, marks: str) -> pd.Series | None:
    """The column as numbers or truth values, if it is that throughout."""
    values, unread = as_numbers(text, marks)
    if not unread.any():
        numbers = pd.Series(values, text.index)
        if (numbers % 1 > 0).any() or not matches(text[~is_blank(text)], r"[-+]?\d+").all():
            return numbers
        return None if matches(text, CODE).any() else _whole_if_possible(numbers)
    if matches(text[unread], DECIMAL_OR_THOUSANDS).all() and not as_numbers(text)[1].any():
        # Away from the file's decimal commas it would pass for decimals, so this cannot wait until it is used.
        raise ValueError(
            f"{name!r} holds {text[unread].iloc[0]!r} in row {text.index[unread][0]}, in a file that seems to use "
            f"decimal commas. {REMEDIES[DECIMAL_OR_THOUSANDS]}"
        )
    if matches(text[~is_blank(text)], "(?i)true|false").all():
        truth = text.str.lower() == "true"
        return truth.astype(bool) if unread.all() else truth.where(unread)
    return None


def _whole_if_possible(numbers: pd.Series) -> pd.Series:
    # -0 degrees, beside its minutes, lies west of Greenwich.
    is_whole = (numbers % 1 == 0) & (numbers.abs() < 2**53) & ~((numbers == 0) & np.signbit(numbers))
    return numbers.astype(np.int64) if is_whole.all() else numbers


def _labels(text: pd.Series, name: str, blanks: Collection[str]) -> pd.Series:
    missing = text.isin([*BLANKS, *blanks]).to_numpy(bool)
    if len(words := text[is_blank(text) & ~missing]):
        logger.warning(
            "The column %r holds %r in %d rows, from row %d of the file, and it counts as a label like any other. "
            "If it means 'missing', leave those cells empty.",
            *(name, words.iloc[0], (words == words.iloc[0]).sum(), words.index[0]),
        )
    return text.astype(str).where(~missing)


def _refuse_units_row(cells: pd.DataFrame, names: Sequence[str]) -> None:
    first, numbers = cells.iloc[0], cells.map(is_number).to_numpy(bool)
    numeric = numbers[1:].sum(axis=0) > (len(cells) - 1) / 2
    odd = np.flatnonzero(numeric & ~is_blank(first))
    if len(odd) and not numbers[0].any():
        raise ValueError(
            f"row {cells.index[0]} holds {first.iloc[odd[0]]!r} under {names[odd[0]]!r} and no number, so it looks "
            "like units or a second header. Keep one row of column names, with the values right below it."
        )
