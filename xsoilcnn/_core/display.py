"""How results are shown: text, HTML and Markdown summaries, plots and progress bars."""

import math
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# What Markdown would read as markup. An underscore counts only at the start or end of a word.
MARKDOWN_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
# In degrees. Nearer the poles, a map that is true to shape would be too narrow to read.
MAX_ASPECT_LATITUDE = 80


# Summaries


@dataclass(frozen=True)
class Summary:
    """What the repr of a result shows: a title, labelled facts and a table."""

    title: str
    facts: dict[str, str]
    table: pd.DataFrame

    def text(self) -> str:
        """Return the summary as plain text, with the facts aligned."""
        label_width = max(len(label) for label in self.facts) + 2
        facts = [f"{label}:".ljust(label_width) + f"{fact}" for label, fact in self.facts.items()]
        table = self.table.to_string(float_format=format_number)
        return "\n".join([f"<{self.title}>", *facts, table])

    def html(self) -> str:
        """Return the summary as HTML, for a notebook."""
        facts = "".join(
            f"<li><strong>{escape(label)}:</strong> {escape(fact)}</li>" for label, fact in self.facts.items()
        )
        table = self.table.to_html(float_format=format_number, border=0)
        return f"<div><p><strong>{escape(self.title)}</strong></p><ul>{facts}</ul>{table}</div>"


class Summarised:
    """A base that gives a class its text and HTML reprs. The class implements `_summary`."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


def format_number(value: float) -> str:
    """Format a number with three significant digits, or as a whole number from 1000 on."""
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"


# Markdown


def markdown_list(facts: dict[str, str]) -> str:
    """Return labelled facts as a Markdown list."""
    return "\n".join(f"- **{_escape_markdown(label)}:** {_escape_markdown(fact)}" for label, fact in facts.items())


def markdown_table(table: pd.DataFrame) -> str:
    """Return a table, with its index, in Markdown."""
    table = table.reset_index()
    header = _markdown_row(table.columns)
    rule = _markdown_row(["---"] * len(table.columns))
    body = [_markdown_row(row) for row in table.to_numpy(object)]
    return "\n".join([header, rule, *body])


def _markdown_row(values: Iterable[object]) -> str:
    cells = " | ".join(_escape_markdown(value) for value in values)
    return f"| {cells} |"


def _escape_markdown(value: object) -> str:
    """Return a value as one line of text that Markdown shows as it is."""
    if isinstance(value, float | np.floating):
        value = format_number(float(value))
    text = " ".join(str(value).split())
    return MARKDOWN_MARKUP.sub(r"\\\g<0>", escape(text, quote=False))


# Plots


def axes_or_new(ax: "Axes | None", size: tuple[float, float] = (6.4, 4.4)) -> "Axes":
    """Return the user's axes or, if there are none, those of a new figure of `size` inches."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    _, new_ax = plt.subplots(figsize=size, layout="constrained")
    return new_ax


def aspect_at_latitude(latitude: float) -> float:
    """Return the aspect ratio that makes a map in degrees true to shape at a latitude."""
    return 1 / math.cos(math.radians(min(abs(latitude), MAX_ASPECT_LATITUDE)))


def escape_mathtext(text: str) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")


# Progress bars


def progress_bar(label: str, total: int, unit: str, show: bool | None) -> Any:
    """Return a bar to ``update`` by hand, as a context manager. With ``show=None``, tqdm decides whether to show it."""
    from tqdm.auto import tqdm

    return tqdm(desc=label, total=total, unit=unit, smoothing=0, disable=None if show is None else not show)


def dask_progress_bar(label: str, show: bool | None) -> AbstractContextManager[object]:
    """Return a bar that follows the tasks that a local scheduler computes inside the context."""
    from tqdm.dask import TqdmCallback

    return TqdmCallback(desc=label, unit="task", disable=None if show is None else not show)
