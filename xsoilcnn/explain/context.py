"""How far from a point the model reads, and through which window."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args

import numpy as np
import pandas as pd

from xsoilcnn._checks import require_choice, whole_number
from xsoilcnn.evaluation.metrics import score
from xsoilcnn.explain.inquiry import Inquiry
from xsoilcnn.explain.permutation import Permutation, Region, hiding
from xsoilcnn.explain.results import Importance, axes_for, draw_bars, labelled, ranked
from xsoilcnn.explain.study import Batch, inspector_of
from xsoilcnn.explain.variables import Variables
from xsoilcnn.training.ensemble import Committee

if TYPE_CHECKING:
    from matplotlib.axes import Axes

By = Literal["ring", "window", "variable"]

BARS = ["importance", "lower", "upper", "seed_sd"]


@dataclass(frozen=True, eq=False, repr=False)
class ContextImportance(Importance):
    """The score lost by hiding parts of the patch. Rings and windows are in the table's index, from the centre out.

    Attributes
    ----------
    scores
        The nine metrics of the unchanged rows and with each part hidden, averaged over the draws.
    gate
        By window, for a CNN: each row's gate, which is 1 for the small window and 0 for the large, and the
        length of each branch's embedding. They are means over the seeds.
    """

    method: "Context"
    scores: pd.DataFrame
    gate: pd.DataFrame | None = None

    def weights(self) -> NoReturn:
        raise ValueError("Context tells where a model reads, not how much a predictor matters. Use 'permutation'.")

    def plot(self, ax: "Axes | None" = None, *, top: int = 20) -> Any:
        """Draw the cost of each ring and its pixels, of each window, or of each variable's centre and context."""
        if self.method.by == "variable":
            return self._titled(_draw_pairs(self.table.head(whole_number("top", top)), self.quantity, ax))
        table = self.table.drop("baseline", errors="ignore")
        if self.method.by == "ring":
            table.index = pd.Index(
                [f"{band.Index}: {band.pixels} × {band.per_pixel:.2g}" for band in table.itertuples()]
            )
        ax = draw_bars(table, self.quantity, ax)
        ax.set_ylabel("Pixels × cost of each" if self.method.by == "ring" else "")
        return self._titled(ax)


@dataclass(frozen=True, kw_only=True)
class Context(Permutation):
    """Does the neighbourhood matter? Parts of each patch are taken from another row, as in `Permutation`.

    Parameters
    ----------
    by
        "ring" hides the centre, each ring, and all rings together. "variable" hides the centre and then the
        context of each variable. "window" replaces what one window reads and leaves the others.
    rings
        For "ring", bands of your own, such as ``{"near": [1, 2], "far": [3, 4]}``. Ring 0 is the centre.
    """

    name = "Context"

    by: By = "ring"
    rings: Mapping[str, int | Iterable[int]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("by", self.by, get_args(By))
        if self.rings is not None and (self.by != "ring" or not isinstance(self.rings, Mapping) or not self.rings):
            raise ValueError("rings goes with by='ring', and names bands of rings, such as {'near': [1, 2]}.")

    def settled(self, committee: Committee, variables: Variables) -> "Context":
        if committee.window == 1:
            raise ValueError("This model reads only the centre cell, so it has no context. Train with larger windows.")
        self._bands(committee.window)
        return self

    def measure(self, inquiry: Inquiry) -> ContextImportance:
        measure = {"ring": self._by_ring, "variable": self._by_variable, "window": self._by_window}[self.by]
        return measure(inquiry)

    def _by_ring(self, inquiry: Inquiry) -> ContextImportance:
        bands = self._bands(inquiry.study.window)
        table, scores = self._tables(inquiry, list(bands), hiding([Region(None, cells) for cells in bands.values()]))
        table.insert(0, "pixels", [cells.sum() for cells in bands.values()])
        table["per_pixel"] = table.importance / table.pixels
        verdict = {} if self.rings else {"Verdict": _verdict(table.loc["centre"], table.loc["context"])}
        return self._result(inquiry, table.rename_axis("band"), scores, **verdict)

    def _by_variable(self, inquiry: Inquiry) -> ContextImportance:
        names, context = inquiry.study.variables.names, ring_numbers(inquiry.study.window) > 0
        regions = [Region(variable, cells) for cells in (context, ~context) for variable in range(len(names))]
        labels = [f"{name}: {part}" for part in ("context", "centre") for name in names]
        both, scores = self._tables(inquiry, labels, hiding(regions))
        index = pd.Index(names, name="variable")
        table, centre = both.iloc[: len(names)].set_axis(index), both.iloc[len(names) :].set_axis(index)
        table = table.join(centre[BARS].add_prefix("centre_").rename(columns={"centre_importance": "centre"}))
        table["rank"] = table["rank"].rank(method="min").astype("Int64")
        table["per_pixel_ratio"] = table.importance / context.sum() / table.centre.where(table.centre > 0)
        return self._result(
            inquiry, ranked(table), scores, Hidden="each variable's context; then, as `centre`, its cell"
        )

    def _by_window(self, inquiry: Inquiry) -> ContextImportance:
        committee = inquiry.study.parts[0].committee
        windows, sides = committee.learner.used_windows, 2 * ring_numbers(committee.window) + 1
        names = [f"window_{window}" for window in windows]
        if not inspector_of(committee).has_window_inputs:
            shells = [Region(None, np.searchsorted(windows, sides) == index) for index in range(len(windows))]
            table, scores = self._tables(inquiry, names, hiding(shells))
            hidden = "the cells that each window adds, as this family has no separate input per window"
            return self._result(inquiry, table.rename_axis("window"), scores, Hidden=hidden)
        table, scores = self._tables(inquiry, names, partial(_swap_windows, windows))
        gate = pd.concat(inquiry.over_rows(_internals, "Reading the gate")).set_axis(inquiry.lines.index)
        facts = {"Hidden": "one window's input, while the others keep theirs"}
        if "gate" in gate:
            facts["Gate"] = f"{gate.gate.mean():.2f} on average, where 1 is {names[0]} and 0 is {names[-1]}"
        return self._result(inquiry, table.rename_axis("window"), scores, None if gate.empty else gate, **facts)

    def _bands(self, window: int) -> dict[str, np.ndarray]:
        numbers = ring_numbers(window)
        if self.rings is None:
            rings = {f"ring_{ring}": numbers == ring for ring in range(1, window // 2 + 1)}
            return {"centre": numbers == 0, **rings, "context": numbers > 0}
        bands = {}
        for name, given in self.rings.items():
            listed = [whole_number("A ring", ring, 0) for ring in (given if isinstance(given, Iterable) else [given])]
            bands[str(name)] = cells = np.isin(numbers, listed)
            if not cells.any():
                raise ValueError(f"The band {name!r} has no cell in the model's window. Use rings 0 to {window // 2}.")
        return bands

    def _tables(self, inquiry: Inquiry, names: list[str], variants: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
        changed = self.predict(inquiry, variants)
        scores = [
            pd.DataFrame([score(inquiry.observed, median) for median in draws]).mean()
            for draws in [inquiry.native[:1], *changed[:, :, 0]]
        ]
        return self.losses(inquiry, names, changed, inquiry.native)[0], pd.DataFrame(scores, ["baseline", *names])

    def _result(
        self, inquiry: Inquiry, table: pd.DataFrame, scores: pd.DataFrame, gate: Any = None, **facts: str
    ) -> ContextImportance:
        fields = inquiry.described(self.quantity(inquiry), **self.facts(inquiry), **facts)
        return ContextImportance(table, scores=scores, gate=gate, **fields)


@dataclass(frozen=True, kw_only=True)
class Occlusion(Context):
    """`Context` by ring, as a report: each band's nine metrics under the baseline's, and a verdict."""

    name = "Occlusion"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("by", self.by, ["ring"])

    def _result(
        self, inquiry: Inquiry, table: pd.DataFrame, scores: pd.DataFrame, gate: Any = None, **facts: str
    ) -> ContextImportance:
        report = table[["pixels", *BARS, "percent", "per_pixel"]].reindex(scores.index, fill_value=0).join(scores)
        return super()._result(inquiry, report.rename_axis("band"), scores, **facts)


def ring_numbers(window: int) -> np.ndarray:
    """Each cell's distance from the centre, in rings.

    >>> ring_numbers(5)[1].tolist()
    [2, 1, 1, 1, 2]
    """
    return np.abs(np.indices((window, window)) - window // 2).max(axis=0)


def _verdict(centre: pd.Series, context: pd.Series) -> str:
    larger = "The centre cell carries more than the whole neighbourhood"
    if context.importance > centre.importance:
        larger = "The neighbourhood carries more than the centre cell"
    apart = centre.lower > context.upper or context.lower > centre.upper
    doubt = "" if apart else ", but their intervals overlap"
    return (
        f"{larger}{doubt}. Hiding the neighbourhood {'costs' if context.lower > 0 else 'has no clear cost in'} skill."
    )


def _swap_windows(windows: Iterable[int], batch: Batch, donated: np.ndarray) -> Iterator[np.ndarray]:
    return (batch.inspector.predict_window_from(batch.cells, batch.coordinates, donated, own) for own in windows)


def _internals(batch: Batch) -> pd.DataFrame:
    means = {name: values.mean(axis=0) for name, values in batch.inspector.internals(batch.cells).items()}
    return pd.DataFrame(means, range(len(batch)))


def _draw_pairs(table: pd.DataFrame, quantity: str, ax: "Axes | None") -> "Axes":
    ax, lines = axes_for(table.index, ax), np.arange(len(table))
    sides = {
        "centre cell hidden": (-0.2, "#fdb863", table.centre, table.centre_lower, table.centre_upper),
        "context hidden": (0.2, "#9ec5e0", table.importance, table.lower, table.upper),
    }
    for label, (shift, colour, value, lower, upper) in sides.items():
        ax.barh(lines + shift, value, 0.38, color=colour, label=label)
        ax.hlines(lines + shift, lower, upper, color="black", linewidth=1)
    return labelled(ax, f"{quantity}, with 95% intervals")
