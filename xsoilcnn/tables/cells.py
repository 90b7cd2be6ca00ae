"""Columns of cells to numbers or labels."""

from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn.tables.names import require_column

# Arrow's strings match patterns without a Python call per cell.
TEXT = "string[pyarrow]"
# A table's attribute: each row's number in its file. Bytes, since pandas deep-copies attributes at every step.
FILE_ROWS = "xsoilcnn_file_rows"

BLANKS = ["", "NaN", "nan", "-nan", "<NA>", "#N/A", "#NA"]
# A formula's error, which a workbook gives as a blank.
BLANKS += ["#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"]
# Missing among numbers. Among labels, NA may be Namibia and None a degree of erosion.
BLANK_WORDS = ["NA", "N/A", "n/a", "NULL", "null", "None"]

NUMBER = r"([-+]?((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|[iI]nf(inity)?))"
DECIMAL_OR_THOUSANDS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
DECIMAL_FORMS = {
    ".": r"[-+]?(\d*|\d{1,3}([, ]\d{3})+)\.\d+([eE][-+]?\d+)?",
    ",": r"[-+]?(\d*|\d{1,3}([. ]\d{3})+),\d+([eE][-+]?\d+)?",
}
GROUPED = r"[-+]?\d{1,3}([., ']\d{3})+([.,]\d+)?"
CENSORED = r"(?i)[<>≤≥].+|(.*\b)?(lo[dq]|m?dl|b\.?d\.?l?|n\.?d|traces?|below det.*|not det.*)\.?"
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
    """Stripped strings in one Unicode form, with "" for missing entries."""
    return column.astype(object).where(column.notna(), "").astype(str).str.normalize("NFC").pipe(with_plain_spaces)


def with_plain_spaces(text: pd.Series) -> pd.Series:
    """Stripped text, without the no-break spaces that spreadsheets and web pages leave."""
    return text.str.replace("\xa0", " ").str.replace("\u202f", " ").str.strip()


def numeric_column(table: pd.DataFrame, name: str, what: str) -> np.ndarray:
    """A column as float64, with NaN for blanks. Anything else that is no sure number is refused."""
    require_column(table, name, what)
    column = table[name]
    if column.dtype.kind in "iuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    text = as_text(column).astype(TEXT).str.replace("−", "-")
    values, unread = as_numbers(text)
    if unread.any():
        first = text[unread].iloc[:1]
        remedy = next(remedy for form, remedy in REMEDIES.items() if matches(first, form)[0])
        raise ValueError(
            f"The {what} {name!r} is not numeric: {unread.sum()} of its {len(column)} rows hold text, "
            f"such as {column[unread].astype(str).iloc[0]!r} in {row_name(table, first.index[0])}. {remedy}"
        )
    return values


def as_numbers(text: pd.Series, other_marks: str = "") -> tuple[np.ndarray, np.ndarray]:
    """The values of stripped `text`, and a mask of the cells that are neither blank nor a sure number.

    1.234 and 1,234 are decimals if that is the only decimal mark in the column or, where it shows none, among the
    `other_marks` of its file. With no sign either way, a point is a decimal mark. Among whole numbers such as 302,
    and with no sure mark in the column, they are as likely to be thousands.
    """
    readable = matches(text, NUMBER)
    if (doubtful := matches(text, DECIMAL_OR_THOUSANDS)).any():
        among_hundreds = matches(text, r"[-+]?[1-9]\d\d").any() and not matches(text, r"[-+]?\d{4,}").any()
        marks = decimal_marks(text) or ("" if among_hundreds else other_marks or ".")
        readable[doubtful] = len(marks) == 1 and text[doubtful].str.contains(marks, regex=False).to_numpy(bool)
    numbers = text.where(readable).str.replace(",", ".").astype("float64[pyarrow]")
    return numbers.to_numpy(np.float64, na_value=np.nan), ~readable & ~is_blank(text)


def decimal_marks(text: pd.Series) -> str:
    """Which of point and comma some cell surely uses as its decimal mark."""
    marks = ""
    for mark, form in DECIMAL_FORMS.items():
        holding = text[text.str.contains(mark, regex=False)]
        # The first cells settle it for nearly every column.
        parts = (holding.iloc[:100], holding.iloc[100:])
        if any((matches(part, form) & ~matches(part, DECIMAL_OR_THOUSANDS)).any() for part in parts):
            marks += mark
    return marks


def is_blank(text: pd.Series) -> np.ndarray:
    return text.isin(BLANKS + BLANK_WORDS).to_numpy(bool)


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    return text.str.fullmatch(f"({pattern})").to_numpy(bool, copy=True)


def row_name(table: pd.DataFrame | pd.Series, label: Any) -> str:
    """The row with this index `label`, numbered as a spreadsheet shows it if the table came from one."""
    if FILE_ROWS in table.attrs:
        return f"row {np.frombuffer(table.attrs[FILE_ROWS], np.int64)[label]} of the file"
    return f"row {label}"


def without_file_rows(table: pd.DataFrame) -> pd.DataFrame:
    """For a table that goes back to the user, who may reorder or save it."""
    table = table.copy(deep=False)
    table.attrs = {key: value for key, value in table.attrs.items() if key != FILE_ROWS}
    return table
