"""Rows of totals and means at the foot of a table, which would pass for sites."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn.tables.cells import as_text, row_name

SUMMARY_LABEL = r"(?i)((grand|sub)[ -]?)?totals?:?|(sum|mean|average):?"
STATISTICS: dict[str, Callable[..., Any]] = {"a total": np.nansum, "the mean": np.nanmean, "the median": np.nanmedian}
# Mean, standard deviation, minimum, maximum and the like may follow each other.
MAX_SUMMARY_ROWS = 8
MIN_ROWS_ABOVE = 4


def refuse_labelled_summary(table: pd.DataFrame) -> None:
    """Refuse a last row that starts with an English word for a total or a mean."""
    cells = as_text(table.iloc[-1])
    position = int((cells != "").to_numpy().argmax())
    label = cells.iloc[position]
    if re.fullmatch(SUMMARY_LABEL, label) and (as_text(table.iloc[:, position]) == label).sum() == 1:
        raise _summary_error(table, len(table) - 1, "a total")


def refuse_computed_summary(table: pd.DataFrame) -> None:
    """Refuse a row near the end whose numbers are the sums, means or medians of those above, whatever its label."""
    numbers = table.select_dtypes("number").to_numpy(np.float64, na_value=np.nan)
    first = max(MIN_ROWS_ABOVE, len(table) - MAX_SUMMARY_ROWS)
    if numbers.shape[1] < 2:
        return
    for end in range(len(table) - 1, first - 1, -1):
        for name in STATISTICS:
            if (row := _find_summary(numbers[:end], numbers[end:], name)) is not None:
                raise _summary_error(table, end + row, name)


def _find_summary(above: np.ndarray, below: np.ndarray, statistic: str) -> int | None:
    """The first of the rows `below` that is the `statistic` of the rows `above`, up to its own rounding."""
    candidates = np.flatnonzero(np.isfinite(below).sum(axis=1) > 1)
    rounding = _rounding(below)
    evidence = np.zeros(len(below), int)
    # Column by column, since the first that differs settles it for nearly every table.
    for column in range(above.shape[1]):
        if not len(candidates):
            return None
        values = above[:, column]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            expected = STATISTICS[statistic](values)
            spread = np.nanstd(values)
        if not spread > 0:
            continue
        given = below[candidates, column]
        tolerance = rounding[candidates, column] + 1e-7 * abs(expected)
        agrees = np.abs(given - expected) <= tolerance
        # A site may well equal a mean that is rounded coarsely, or the median of a few distinct values.
        is_telling = tolerance < spread / 20 if statistic != "a total" else given != 0
        evidence[candidates] += agrees & is_telling & (expected not in values)
        candidates = candidates[agrees | np.isnan(given) | (given == 0)]
    found = candidates[evidence[candidates] > 1]
    return int(found[0]) if len(found) else None


def _rounding(values: np.ndarray) -> np.ndarray:
    """Half a unit of each value's last decimal."""
    rounding = np.zeros(values.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        for decimals in range(8, -1, -1):
            rounding[np.round(values, decimals) == values] = 0.5 * 10.0**-decimals
    return rounding


def _summary_error(table: pd.DataFrame, position: int, statistic: str) -> ValueError:
    label = next(cell for cell in as_text(table.iloc[position]) if cell)
    row = row_name(table, table.index[position])
    if position == len(table) - 1:
        row = f"the last row, {row.removeprefix('row ').removesuffix(' of the file')},"
    return ValueError(
        f"{row} starts with {label!r} and looks like {statistic} of the rows above. Delete it, and any other row that "
        "sums them up."
    )
