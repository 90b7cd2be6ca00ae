"""How results are shown: text, HTML and Markdown summaries, plots and progress bars."""

import math
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Summary:
    """A title, labelled facts and a table."""

    title: str
    facts: dict[str, str]
    table: pd.DataFrame

    def text(self) -> str:
        width = max(map(len, self.facts)) + 2
        facts = [f"{label + ':':{width}}{fact}" for label, fact in self.facts.items()]
        return "\n".join([f"<{self.title}>", *facts, self.table.to_string(float_format=format_number)])

    def html(self) -> str:
        facts = "".join(
            f"<li><strong>{escape(label)}:</strong> {escape(fact)}</li>" for label, fact in self.facts.items()
        )
        table = self.table.to_html(float_format=format_number, border=0)
        return f"<div><p><strong>{escape(self.title)}</strong></p><ul>{facts}</ul>{table}</div>"


class Summarised:
    """Gives a class both reprs from its `_summary`."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


def format_number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def markdown_list(facts: dict[str, str]) -> str:
    return "\n".join(f"- **{_plain(label)}:** {_plain(fact)}" for label, fact in facts.items())


def markdown_table(table: pd.DataFrame) -> str:
    flat = table.reset_index()
    lines = [map(_plain, flat.columns), ["---"] * flat.shape[1], *(map(_plain, row) for row in flat.to_numpy(object))]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plain(value: object) -> str:
    """Text that Markdown shows as it is. An underscore inside a word is safe."""
    text = format_number(float(value)) if isinstance(value, float | np.floating) else " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape(text, quote=False))


if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_or_new(ax: "Axes | None", size: tuple[float, float] = (6.4, 4.4)) -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=size, layout="constrained")[1]


def aspect_at(latitude: float) -> float:
    """What makes a map in degrees true to shape there."""
    return 1 / math.cos(math.radians(min(abs(latitude), 80)))


def escape_mathtext(text: str) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")


def progress_bar(label: str, total: int, unit: str, show: bool | None) -> Any:
    """A bar to `update` by hand, as a context manager."""
    from tqdm.auto import tqdm

    return tqdm(desc=label, total=total, unit=unit, smoothing=0, disable=None if show is None else not show)


def dask_progress_bar(label: str, show: bool | None) -> AbstractContextManager[object]:
    """A bar that follows the tasks computed inside the context, on a local scheduler."""
    from tqdm.dask import TqdmCallback

    return TqdmCallback(desc=label, unit="task", disable=None if show is None else not show)
