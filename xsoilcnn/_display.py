"""Text and HTML summaries of results."""

from dataclasses import dataclass
from html import escape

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
