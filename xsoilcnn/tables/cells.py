"""Reading a column of text as numbers or as labels."""

from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn.tables.names import require_column

# Arrow's strings match patterns without a Python call per cell.
TEXT = "string[pyarrow]"
# The key in `table.attrs` of each row's number in its file. They are bytes, since pandas deep-copies attrs often.
FILE_ROWS = "xsoilcnn_file_rows"

BLANKS = ["", "NaN", "nan", "-nan", "<NA>", "#N/A", "#NA"]
# A formula's error, which a workbook gives as a blank.
BLANKS += ["#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"]
# These mean missing only among numbers. Among labels, NA may be Namibia and None a degree of erosion.
BLANK_WORDS = ["NA", "N/A", "n/a", "NULL", "null", "None"]

NUMBER = r"([-+]?((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|[iI]nf(inity)?))"
DECIMAL_OR_THOUSANDS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
DECIMAL_FORMS = {
    ".": r"[-+]?(\d*|\d{1,3}([, ]\d{3})+)\.\d+([eE][-+]?\d+)?",
    ",": r"[-+]?(\d*|\d{1,3}([. ]\d{3})+),\d+([eE][-+]?\d+)?",
}
GROUPED = r"[-+]?\d{1,3}([., ']\d{3})+([.,]\d+)?"
CENSORED = r"(?i)[<>≤≥].+|(.*\b)?(lo[dq]|m?dl|b\.?d\.?l?|n\.?d|traces?|below det.*|not det.*)\.?"
# What to tell the user about a cell that is no number. The first pattern that matches applies.
REMEDIES = {
    DECIMAL_OR_THOUSANDS: "Its mark may set off decimals or thousands. Save the numbers with one decimal mark and no "
    "thousands separators, or as an Excel file.",
    GROUPED: "Save the numbers without thousands separators, or as an Excel file.",
    CENSORED: "That is a detection limit and no measurement. Replace it with a number, such as half of a lower "
    "limit, or leave the cell empty.",
    r"\d+([.,]\d+)? ?[-–] ?\d+([.,]\d+)?.*": "That is a range. Replace it with one number, such as its middle.",
    r".*\d ?[°o':].*|[NSEW] ?\d[\d., ]*|\d[\d., ]*[NSEW]|-?\d+ \d\d? [\d.,]+": "If it is an angle, write it in "
    "decimal degrees: degrees + minutes / 60 + seconds / 3600, negative to the south and west.",
    r"(?s).*": "Replace such entries with numbers, or leave them empty.",
}


def as_text(column: pd.Series) -> pd.Series:
    """Convert a column to stripped strings in one Unicode form, with "" for missing entries."""
    text = column.astype(object).where(column.notna(), "").astype(str)
    return with_plain_spaces(text.str.normalize("NFC"))


def with_plain_spaces(text: pd.Series) -> pd.Series:
    """Strip text, and replace the no-break spaces that spreadsheets and web pages leave."""
    return text.str.replace("\xa0", " ").str.replace("\u202f", " ").str.strip()


def numeric_column(table: pd.DataFrame, name: str, what: str) -> np.ndarray:
    """Return a column as float64, with NaN for blanks, and refuse any cell that is not surely a number.

    Messages call the column `what`, such as "target column".
    """
    require_column(table, name, what)
    column = table[name]
    if column.dtype.kind in "iuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    text = as_text(column).astype(TEXT).str.replace("−", "-")
    values, is_unread = parse_numbers(text)
    if is_unread.any():
        first = text[is_unread].iloc[:1]
        remedy = next(remedy for pattern, remedy in REMEDIES.items() if full_match(first, pattern)[0])
        raise ValueError(
            f"The {what} {name!r} is not numeric: {is_unread.sum()} of its {len(column)} rows hold text, "
            f"such as {column[is_unread].astype(str).iloc[0]!r} in {row_name(table, first.index[0])}. {remedy}"
        )
    return values


def parse_numbers(text: pd.Series, file_marks: str = "") -> tuple[np.ndarray, np.ndarray]:
    """Read stripped text as numbers.

    A cell such as 1.234 or 1,234 may hold decimals or thousands. It is read as decimals if its mark is the only
    decimal mark that is expected in the column, and is left unread otherwise.

    Parameters
    ----------
    text : Series
        The cells.
    file_marks : str
        The decimal marks that other columns of the same file use.

    Returns
    -------
    values : ndarray
        The numbers, with NaN for all other cells.
    is_unread : ndarray of bool
        The cells that are neither blank nor surely a number.
    """
    is_readable = full_match(text, NUMBER)
    is_ambiguous = full_match(text, DECIMAL_OR_THOUSANDS)
    if is_ambiguous.any():
        marks = _expected_marks(text, file_marks)
        if len(marks) == 1:
            is_readable[is_ambiguous] = text[is_ambiguous].str.contains(marks, regex=False).to_numpy(bool)
        else:
            is_readable[is_ambiguous] = False
    numbers = text.where(is_readable).str.replace(",", ".").astype("float64[pyarrow]")
    return numbers.to_numpy(np.float64, na_value=np.nan), ~is_readable & ~is_blank(text)


def _expected_marks(text: pd.Series, file_marks: str) -> str:
    """Return the column's own decimal marks, or else those of its file, or else a point."""
    column_marks = decimal_marks(text)
    if column_marks:
        return column_marks
    # Among whole numbers such as 302, 1.234 is as likely to be thousands.
    if full_match(text, r"[-+]?[1-9]\d\d").any() and not full_match(text, r"[-+]?\d{4,}").any():
        return ""
    return file_marks or "."


def decimal_marks(text: pd.Series) -> str:
    """Return those of "." and "," that some cell surely uses as its decimal mark."""
    marks = ""
    for mark, pattern in DECIMAL_FORMS.items():
        with_mark = text[text.str.contains(mark, regex=False)]
        # The first cells settle it for nearly every column.
        for cells in (with_mark.iloc[:100], with_mark.iloc[100:]):
            if (full_match(cells, pattern) & ~full_match(cells, DECIMAL_OR_THOUSANDS)).any():
                marks += mark
                break
    return marks


def is_blank(text: pd.Series) -> np.ndarray:
    """Mark the cells that mean missing in a column of numbers."""
    return text.isin(BLANKS + BLANK_WORDS).to_numpy(bool)


def full_match(text: pd.Series, pattern: str) -> np.ndarray:
    """Mark the cells that match a regular expression from start to end."""
    return text.str.fullmatch(f"({pattern})").to_numpy(bool, copy=True)


def row_name(table: pd.DataFrame | pd.Series, label: Any) -> str:
    """Name the row with an index `label` for a message, by its number in the file if the table came from one."""
    if FILE_ROWS in table.attrs:
        return f"row {np.frombuffer(table.attrs[FILE_ROWS], np.int64)[label]} of the file"
    return f"row {label}"


def without_file_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows' numbers from a table that goes back to the user, who may reorder or save it."""
    table = table.copy(deep=False)
    table.attrs = {key: value for key, value in table.attrs.items() if key != FILE_ROWS}
    return table
