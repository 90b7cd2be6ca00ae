"""Matching dated points to a cube's time steps."""

from typing import Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names, require_choice
from xsoilcnn.tables.cells import as_text, numeric_column, row_name
from xsoilcnn.tables.names import require_column

Period = Literal["D", "M", "Y"] | None

DATE_NAMES = {"date", "time", "datetime"}
NO_DATE, NO_STEP = -2, -1
YEAR_LAST = ("%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y")


def time_column(table: pd.DataFrame, name: str | None) -> str | None:
    """The column that was named; or else the only one called date or time, or the only one holding dates."""
    if name is not None:
        require_column(table, name, "time column")
        return name
    named = [column for column in table.columns if column.lower() in DATE_NAMES]
    candidates = named or [column for column in table.columns if table[column].dtype.kind == "M"]
    return candidates[0] if len(candidates) == 1 else None


def match_steps(table: pd.DataFrame, name: str | None, times: np.ndarray, period: Period) -> np.ndarray:
    """Each row's position in `times`, or `NO_DATE` or `NO_STEP`. The nearest step is never substituted."""
    require_choice("time_period", period, ["D", "M", "Y", None])
    if name is None:
        raise ValueError(
            f"The cube has {len(times)} time steps, so each point needs a date. Name that column with time=, "
            f"or select or average the cube along time. The columns are: {join_names(table.columns, 30)}."
        )
    if times.dtype.kind in "iuf":
        own = _dates(table[name], "Y").year if period == "Y" else pd.Index(numeric_column(table, name, "time column"))
        steps = pd.Index(times.astype(np.float64))
    elif times.dtype.kind == "M":
        steps = pd.DatetimeIndex(times)
        unit = period or ("D" if steps.normalize().is_unique else "s")
        own, steps = _dates(table[name], unit), steps.to_period(unit)
    else:
        raise ValueError("The cube's times are neither dates nor numbers. Use cube.convert_calendar('standard').")
    if not steps.is_unique:
        raise ValueError(
            f"The cube has several time steps in {steps[steps.duplicated()][0]}. Average them, for example with "
            "cube.resample(time=...).mean(), or use a shorter time_period."
        )
    return np.where(own.isna(), NO_DATE, steps.get_indexer(own))


def _year_first(text: pd.Series) -> pd.Series:
    """Dates that end in the year as year-month-day, if there is only one way to read them all."""
    parts = text.str.replace(r"[-./ ]+", " ", regex=True)
    if not parts[text != ""].str.fullmatch(r"\d\d? \w+ \d{4}").all():
        return text
    readings = (pd.to_datetime(parts, format=form, errors="coerce") for form in YEAR_LAST)
    whole = [dates for dates in readings if dates[text != ""].notna().all()]
    return whole[0].dt.strftime("%Y-%m-%d").fillna("") if whole and whole[0].equals(whole[-1]) else text


def _dates(column: pd.Series, unit: str) -> pd.PeriodIndex:
    text = _year_first(as_text(column).str.removesuffix(".0"))
    if unit != "s":
        # A day, month or year is the one on the local calendar, not the one at Greenwich.
        text = text.str.replace(r"[T ].*", "", regex=True)
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    too_coarse = text.str.len() < {"Y": 4, "M": 6}.get(unit, 8)
    unread = text[(dates.isna() | too_coarse) & (text != "")]
    if len(unread):
        raise ValueError(
            f"The time column {column.name!r} holds {unread.iloc[0]!r} in {row_name(column, unread.index[0])}, which "
            "is not year-month-day and so may be ambiguous. Write the dates as 2024-01-31, or convert them with "
            "pandas.to_datetime(..., format=...). If it gives only a month or a year, pass time_period='M' or 'Y'."
        )
    return pd.DatetimeIndex(dates).tz_convert(None).to_period(unit)
