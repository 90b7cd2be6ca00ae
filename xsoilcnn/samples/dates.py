"""Matching dated points to a cube's time steps."""

from typing import Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names, require_choice
from xsoilcnn.tables.cells import as_text, numeric_column, row_name
from xsoilcnn.tables.names import require_column

Period = Literal["D", "M", "Y"] | None

DATE_NAMES = {"date", "time", "datetime"}
# In place of a time step: the row has no date, or the cube lacks it. The second is what `get_indexer` gives.
NO_DATE = -2
NO_STEP = -1
YEAR_LAST_FORMATS = ("%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y")
# Per pandas frequency, the fewest characters that give a date so precisely, as in 2024, 202401 and 20240131.
MIN_DATE_LENGTHS = {"Y": 4, "M": 6, "D": 8, "s": 8}


def time_column(table: pd.DataFrame, name: str | None) -> str | None:
    """Return the column that was named; or else the only one called date or time, or the only one holding dates."""
    if name is not None:
        require_column(table, name, "time column")
        return name
    by_name = [column for column in table.columns if column.lower() in DATE_NAMES]
    candidates = by_name or [column for column in table.columns if table[column].dtype.kind == "M"]
    return candidates[0] if len(candidates) == 1 else None


def match_steps(table: pd.DataFrame, name: str | None, times: np.ndarray, period: Period) -> np.ndarray:
    """Return the position in `times` of each date in the column `name`, or `NO_DATE` or `NO_STEP`.

    The nearest step is never substituted.
    """
    require_choice("time_period", period, ["D", "M", "Y", None])
    if name is None:
        raise ValueError(
            f"The cube has {len(times)} time steps, so each point needs a date. Name that column with time=, "
            f"or select or average the cube along time. The columns are: {join_names(table.columns, 30)}."
        )
    if times.dtype.kind in "iuf":
        steps = pd.Index(times.astype(np.float64))
        if period == "Y":
            dates = _read_dates(table[name], "Y").year
        else:
            dates = pd.Index(numeric_column(table, name, "time column"))
    elif times.dtype.kind == "M":
        instants = pd.DatetimeIndex(times)
        default_frequency = "D" if instants.normalize().is_unique else "s"
        frequency = period or default_frequency
        steps = instants.to_period(frequency)
        dates = _read_dates(table[name], frequency)
    else:
        raise ValueError("The cube's times are neither dates nor numbers. Use cube.convert_calendar('standard').")
    if not steps.is_unique:
        raise ValueError(
            f"The cube has several time steps in {steps[steps.duplicated()][0]}. Average them, for example with "
            "cube.resample(time=...).mean(), or use a shorter time_period."
        )
    return np.where(dates.isna(), NO_DATE, steps.get_indexer(dates))


def _read_dates(column: pd.Series, frequency: str) -> pd.PeriodIndex:
    """Read a column as periods of a pandas `frequency`, refusing dates that are ambiguous or too coarse."""
    # A column of years with gaps arrives as floats.
    text = _with_year_first(as_text(column).str.removesuffix(".0"))
    if frequency != "s":
        # A day, month or year is the one on the local calendar, not the one at Greenwich.
        text = text.str.replace(r"[T ].*", "", regex=True)
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    is_too_coarse = text.str.len() < MIN_DATE_LENGTHS[frequency]
    unread = text[(dates.isna() | is_too_coarse) & (text != "")]
    if len(unread):
        raise ValueError(
            f"The time column {column.name!r} holds {unread.iloc[0]!r} in {row_name(column, unread.index[0])}, which "
            "is not year-month-day and so may be ambiguous. Write the dates as 2024-01-31, or convert them with "
            "pandas.to_datetime(..., format=...). If it gives only a month or a year, pass time_period='M' or 'Y'."
        )
    return pd.DatetimeIndex(dates).tz_convert(None).to_period(frequency)


def _with_year_first(text: pd.Series) -> pd.Series:
    """Rewrite dates that end in the year as year-month-day, if there is only one way to read them all."""
    is_filled = text != ""
    spaced = text.str.replace(r"[-./ ]+", " ", regex=True)
    if not spaced[is_filled].str.fullmatch(r"\d\d? \w+ \d{4}").all():
        return text
    readings = [pd.to_datetime(spaced, format=date_format, errors="coerce") for date_format in YEAR_LAST_FORMATS]
    complete = [dates for dates in readings if dates[is_filled].notna().all()]
    if not complete or not complete[0].equals(complete[-1]):
        return text
    return complete[0].dt.strftime("%Y-%m-%d").fillna("")
