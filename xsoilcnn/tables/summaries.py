"""Rows of totals and means at the foot of a table, which would pass for sites."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn.tables.cells import as_text, row_name

SUMMARY_LABEL = r"(?i)((grand|sub)[ -]?)?totals?:?|(sum|mean|average|median|min(imum)?|max(imum)?):?"
STATISTICS: dict[str, Callable[..., Any]] = {"a total": np.nansum, "the mean": np.nanmean, "the median": np.nanmedian}
# Mean, standard deviation, minimum, maximum and the like may follow each other.
MAX_SUMMARY_ROWS = 8
MIN_ROWS_ABOVE = 4
# So many of a summary's columns may hold something else, such as a count or the year.
MAX_DIFFERING = 2
# A row is a summary if the probability that a site's values agree so well is below this.
MAX_CHANCE = 1e-6
# The probability that a site has a word in place of an id.
CHANCE_WITHOUT_ID = 1e-3
# The probability that a site's value is the total of its column, where that exceeds every value.
CHANCE_OF_TOTAL = 1e-4


def refuse_labelled_summary(table: pd.DataFrame) -> None:
    """Refuse a first or last row that starts with an English word for a total, a mean or the like."""
    for row in {0, len(table) - 1}:
        cells = as_text(table.iloc[row])
        position = int((cells != "").to_numpy().argmax())
        label = cells.iloc[position]
        if re.fullmatch(SUMMARY_LABEL, label) and (as_text(table.iloc[:, position]) == label).sum() == 1:
            raise _summary_error(table, row, "a total or another summary")


def refuse_computed_summary(table: pd.DataFrame) -> None:
    """Refuse a row near the end whose numbers are the sums, means or medians of those above, whatever its label."""
    numbers = table.select_dtypes("number").to_numpy(np.float64, na_value=np.nan)
    first = max(MIN_ROWS_ABOVE, len(table) - MAX_SUMMARY_ROWS)
    if numbers.shape[1] < 2 or first >= len(table):
        return
    lack_ids = _lack_ids(table, first)
    for end in range(len(table) - 1, first - 1, -1):
        for name in STATISTICS:
            row = _find_summary(numbers[:end], numbers[end:], name, lack_ids[end - first :])
            if row is not None:
                raise _summary_error(table, end + row, name)


def _find_summary(above: np.ndarray, below: np.ndarray, statistic: str, lack_ids: np.ndarray) -> int | None:
    """Return the first of the rows `below` that is the `statistic` of the rows `above`, up to its rounding."""
    rounding = _rounding(below)
    agreeing = np.zeros(len(below), int)
    differing = np.zeros(len(below), int)
    # For each row, roughly the probability that a site would agree so well.
    chance = np.where(lack_ids, CHANCE_WITHOUT_ID, 1.0)
    # Column by column, since the first few settle it for nearly every table.
    for column, values in enumerate(above.T):
        if (differing > MAX_DIFFERING).all():
            return None
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            expected = STATISTICS[statistic](values)
            spread = np.nanstd(values)
        if not spread > 0:
            continue
        candidates = below[:, column]
        tolerance = rounding[:, column] + 1e-7 * abs(expected)
        agrees = np.abs(candidates - expected) <= tolerance
        if statistic == "a total":
            by_chance = np.full(len(below), CHANCE_OF_TOTAL if expected > np.nanmax(values) else 1.0)
        else:
            share_agreeing = np.mean(np.abs(values - expected) <= tolerance[:, None], axis=1)
            by_chance = np.maximum(tolerance / spread, share_agreeing)
        chance *= np.where(agrees, np.minimum(by_chance, 1), 1)
        agreeing += agrees
        differing += ~(agrees | np.isnan(candidates) | (candidates == 0))
    # The centre of a plot has the mean x and y of its corners, so two columns are not enough by themselves.
    two_are_enough = (differing == 0) & (lack_ids | (statistic == "a total") | (above.shape[1] > 2))
    is_summary = (agreeing >= np.where(two_are_enough, 2, 3)) & (differing <= MAX_DIFFERING)
    is_summary &= chance <= MAX_CHANCE / 30.0**differing
    return int(is_summary.argmax()) if is_summary.any() else None


def _lack_ids(table: pd.DataFrame, first: int) -> np.ndarray:
    """Mark the rows from `first` on that have a word where the rows before them all have an id with digits."""
    lacking = np.zeros(len(table) - first, bool)
    for _, column in table.iloc[max(0, first - 50) :].select_dtypes(["object", "string"]).items():
        has_digits = column.astype(str).str.contains(r"\d", na=False).to_numpy(bool)
        if has_digits[: -len(lacking)].all():
            lacking |= ~has_digits[-len(lacking) :] & column.notna().to_numpy()[-len(lacking) :]
    return lacking


def _rounding(values: np.ndarray) -> np.ndarray:
    """Return half a unit of each value's last decimal."""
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
        f"{row} starts with {label!r} and looks like {statistic} of the other rows. Delete it, and any other row that "
        "sums them up."
    )
