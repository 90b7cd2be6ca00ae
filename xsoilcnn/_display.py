"""Text, HTML and Markdown summaries of results."""

import re
from dataclasses import dataclass
from html import escape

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
        return "\n".join([f"<{self.title}>", *facts, self.table.to_string(float_format=short)])

    def html(self) -> str:
        facts = "".join(
            f"<li><strong>{escape(label)}:</strong> {escape(fact)}</li>" for label, fact in self.facts.items()
        )
        table = self.table.to_html(float_format=short, border=0)
        return f"<div><p><strong>{escape(self.title)}</strong></p><ul>{facts}</ul>{table}</div>"


class Summarised:
    """Gives a class both reprs from its `_summary`."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


def short(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def markdown_list(facts: dict[str, str]) -> str:
    return "\n".join(f"- **{_plain(label)}:** {_plain(fact)}" for label, fact in facts.items())


def markdown_table(table: pd.DataFrame) -> str:
    flat = table.reset_index()
    lines = [map(_plain, flat.columns), ["---"] * flat.shape[1], *(map(_plain, row) for row in flat.to_numpy(object))]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plain(value: object) -> str:
    """Text that Markdown shows as it is. An underscore inside a word is safe."""
    text = short(float(value)) if isinstance(value, float | np.floating) else " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape(text, quote=False))
