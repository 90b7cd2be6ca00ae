"""How far from a point the model reads, and through which window."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_integer, require_choice
from xsoilcnn.cube.tiles import ring_numbers
from xsoilcnn.ensemble.fitted_model import SeedEnsemble
from xsoilcnn.evaluation.metrics import score
from xsoilcnn.explain.data import Batch, inspector_of
from xsoilcnn.explain.permutation import Continuation, Permutation, Region, hiding
from xsoilcnn.explain.results import Importance, axes_for, draw_bars, labelled, ranked
from xsoilcnn.explain.runner import ImportanceRunner
from xsoilcnn.explain.variables import Variables

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class ContextImportance(Importance):
    """The score lost by hiding parts of the patch. Rings and windows are in the table's index, from the centre out.

    The table's `beyond_centre` is the score lost when the donor's cells are first moved to fit the row's centre.
    The rest of the importance is what the centre implies anyway, and the step between it and a stranger's cells.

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
            return self._titled(_draw_sides(self.table.head(as_integer("top", top)), self.quantity, ax))
        table = self.table.drop("baseline", errors="ignore")
        if self.method.by == "ring":
            table.index = pd.Index(
                [f"{band.Index}: {band.pixels} × {band.per_pixel:.2g}" for band in table.itertuples()]
            )
        ax = (_draw_sides if "beyond_centre" in table else draw_bars)(table, self.quantity, ax)
        ax.set_ylabel("Pixels × cost of each" if self.method.by == "ring" else "")
        return self._titled(ax)


def _draw_sides(table: pd.DataFrame, quantity: str, ax: "Axes | None") -> "Axes":
    ax, lines = axes_for(table.index, ax), np.arange(len(table))
    sides = {
        "centre": ("centre cell hidden", "#fdb863"),
        "importance": ("context hidden" if "centre" in table else "hidden", "#9ec5e0"),
        "beyond_centre": ("beyond what the centre implies", "#3182bd"),
    }
    columns = [column for column in sides if column in table]
    for place, column in enumerate(columns):
        (label, colour), height = sides[column], 0.8 / len(columns)
        prefix, at = "" if column == "importance" else f"{column}_", lines - 0.4 + (place + 0.5) * height
        ax.barh(at, table[column], 0.95 * height, color=colour, label=label)
        ax.hlines(at, table[f"{prefix}lower"], table[f"{prefix}upper"], color="black", linewidth=1)
    return labelled(ax, f"{quantity}, with 95% intervals")


By = Literal["ring", "window", "variable"]

BARS = ["importance", "lower", "upper", "seed_sd"]
# More rings than this, which a model only averages together, make one band: singly, none would seem to matter.
MAX_SINGLE_RINGS = 7


@dataclass(frozen=True, kw_only=True)
class Context(Permutation):
    """Does the neighbourhood matter? Parts of each patch are taken from another row, as in `Permutation`.

    Parameters
    ----------
    by
        "ring" hides the centre, each ring, and all rings together; those that only a wide window's mean reads make
        one band. "variable" hides the centre and then the context of each variable. "window" replaces what one
        window reads and leaves the others.
    rings
        For "ring", bands of your own, such as ``{"near": [1, 2], "far": [3, 4]}``. Ring 0 is the centre.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> xs.example_run().finalize(seeds=1).importance(Context(draws=1)).table.pixels.to_dict()
    {'centre': 1, 'ring_1': 8, 'ring_2': 16, 'ring_3': 24, 'context': 48}
    """

    name = "Context"

    by: By = "ring"
    rings: Mapping[str, int | Iterable[int]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("by", self.by, get_args(By))
        if self.rings is not None and (self.by != "ring" or not isinstance(self.rings, Mapping) or not self.rings):
            raise ValueError("rings goes with by='ring', and names bands of rings, such as {'near': [1, 2]}.")

    def settled(self, committee: SeedEnsemble, variables: Variables) -> "Context":
        if committee.window == 1:
            raise ValueError("This model reads only the centre cell, so it has no context. Train with larger windows.")
        self._own_bands(committee.window)
        return self

    def measure(self, inquiry: ImportanceRunner) -> ContextImportance:
        measure = {"ring": self._by_ring, "variable": self._by_variable, "window": self._by_window}[self.by]
        return measure(inquiry)

    def _by_ring(self, inquiry: ImportanceRunner) -> ContextImportance:
        study = inquiry.study
        bands = self._own_bands(study.window) or _default_bands(study.window, *study.inspectors[0].reads)
        table, scores = self._hidden(inquiry, list(bands), [Region(None, cells) for cells in bands.values()])
        table.insert(0, "pixels", [cells.sum() for cells in bands.values()])
        table["per_pixel"] = table.importance / table.pixels
        verdict = {} if self.rings else {"Verdict": _verdict(table.loc["centre"], table.loc["context"])}
        return self._result(inquiry, table.rename_axis("band"), scores, **verdict)

    def _by_variable(self, inquiry: ImportanceRunner) -> ContextImportance:
        names, context = inquiry.study.variables.names, ring_numbers(inquiry.study.window) > 0
        regions = [Region(variable, cells) for cells in (context, ~context) for variable in range(len(names))]
        labels = [f"{name}: {part}" for part in ("context", "centre") for name in names]
        both, scores = self._hidden(inquiry, labels, regions)
        index = pd.Index(names, name="variable")
        table, centre = both.iloc[: len(names)].set_axis(index), both.iloc[len(names) :].set_axis(index)
        table = table.join(_bars_as("centre", centre))
        table["rank"] = table["rank"].rank(method="min").astype("Int64")
        table["per_pixel_ratio"] = table.importance / context.sum() / table.centre.where(table.centre > 0)
        return self._result(
            inquiry, ranked(table), scores, Hidden="each variable's context; then, as `centre`, its cell"
        )

    def _by_window(self, inquiry: ImportanceRunner) -> ContextImportance:
        committee = inquiry.study.parts[0].committee
        windows, sides = committee.learner.used_windows, 2 * ring_numbers(committee.window) + 1
        names = [f"window_{window}" for window in windows]
        if not inspector_of(committee).has_window_inputs:
            shells = [Region(None, np.searchsorted(windows, sides) == index) for index in range(len(windows))]
            table, scores = self._hidden(inquiry, names, shells)
            hidden = "the cells that each window adds, as this family has no separate input per window"
            return self._result(inquiry, table.rename_axis("window"), scores, Hidden=hidden)
        table, scores = self._tables(inquiry, names, self.predict(inquiry, partial(_swap_windows, windows)))
        gate = pd.concat(inquiry.over_rows(_internals, "Reading the gate")).set_axis(inquiry.lines.index)
        facts = {"Hidden": "one window's input, while the others keep theirs"}
        if "gate" in gate:
            facts["Gate"] = f"{gate.gate.mean():.2f} on average, where 1 is {names[0]} and 0 is {names[-1]}"
        return self._result(inquiry, table.rename_axis("window"), scores, None if gate.empty else gate, **facts)

    def _own_bands(self, window: int) -> dict[str, np.ndarray]:
        numbers, bands = ring_numbers(window), {}
        for name, given in (self.rings or {}).items():
            listed = [as_integer("A ring", ring, 0) for ring in (given if isinstance(given, Iterable) else [given])]
            bands[str(name)] = cells = np.isin(numbers, listed)
            if not cells.any():
                raise ValueError(f"The band {name!r} has no cell in the model's window. Use rings 0 to {window // 2}.")
        return bands

    def _hidden(
        self, inquiry: ImportanceRunner, names: list[str], regions: list[Region]
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """`_tables`, with `beyond_centre` for the regions that leave the centre cell."""
        study, middle = inquiry.study, inquiry.study.window // 2
        outer = {
            name: region
            for name, region in zip(names, regions, strict=True)
            if region.cells is not None and not region.cells[middle, middle]
        }
        continuations = [Continuation.of(study, part.committee.encoding) for part in study.parts]
        changed = self.predict(inquiry, partial(_plain_and_fitted, regions, list(outer.values()), continuations))
        table, scores = self._tables(inquiry, names, changed[: len(names)])
        if outer:
            beyond = self.losses(inquiry, list(outer), changed[len(names) :], inquiry.native)[0]
            table = table.join(_bars_as("beyond_centre", beyond))
        return table, scores

    def _tables(
        self, inquiry: ImportanceRunner, names: list[str], changed: np.ndarray
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        scores = [
            pd.DataFrame([score(inquiry.observed, median) for median in draws]).mean()
            for draws in [inquiry.native[:1], *changed[:, :, 0]]
        ]
        return self.losses(inquiry, names, changed, inquiry.native)[0], pd.DataFrame(scores, ["baseline", *names])

    def _result(
        self, inquiry: ImportanceRunner, table: pd.DataFrame, scores: pd.DataFrame, gate: Any = None, **facts: str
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
        self, inquiry: ImportanceRunner, table: pd.DataFrame, scores: pd.DataFrame, gate: Any = None, **facts: str
    ) -> ContextImportance:
        columns = ["pixels", *BARS, "percent", "per_pixel", *table.filter(like="beyond_centre")]
        report = table[columns].reindex(scores.index, fill_value=0).join(scores)
        return super()._result(inquiry, report.rename_axis("band"), scores, **facts)


def _default_bands(window: int, side: int, averaged: Sequence[int]) -> dict[str, np.ndarray]:
    """The centre, the rings and all of them, for a model that reads a patch of `side` and means over `averaged`.

    >>> list(_default_bands(31, 7, (1, 3, 9, 31)))
    ['centre', 'ring_1', 'ring_2', 'ring_3', 'ring_4', 'rings_5_to_15', 'context']
    """
    numbers, bands = ring_numbers(window), {}
    for inner, outer in pairwise(sorted({*range(side // 2 + 1), *(size // 2 for size in (*averaged, window))})):
        if outer - inner > MAX_SINGLE_RINGS:
            bands[f"rings_{inner + 1}_to_{outer}"] = (inner < numbers) & (numbers <= outer)
        else:
            bands |= {f"ring_{ring}": numbers == ring for ring in range(inner + 1, outer + 1)}
    return {"centre": numbers == 0, **bands, "context": numbers > 0}


def _bars_as(name: str, table: pd.DataFrame) -> pd.DataFrame:
    return table[BARS].add_prefix(f"{name}_").rename(columns={f"{name}_importance": name})


def _verdict(centre: pd.Series, context: pd.Series) -> str:
    larger = "The centre cell carries more than the whole neighbourhood"
    if context.importance > centre.importance:
        larger = "The neighbourhood carries more than the centre cell"
    apart = centre.lower > context.upper or context.lower > centre.upper
    doubt = "" if apart else ", but their intervals overlap"
    if not context.lower > 0:
        return f"{larger}{doubt}. Hiding the neighbourhood has no clear cost in skill."
    beyond = f"{context.beyond_centre:.2g}" if context.beyond_centre_lower > 0 else "nothing clear"
    return f"{larger}{doubt}. Hiding the neighbourhood costs {context.importance:.2g}, and {beyond} beyond the centre."


def _plain_and_fitted(
    regions: Sequence[Region],
    outer: Sequence[Region],
    continuations: Sequence[Continuation],
    batch: Batch,
    donated: np.ndarray,
) -> Iterator[np.ndarray]:
    yield from hiding(regions)(batch, donated)
    yield from hiding(outer)(batch, continuations[batch.part].fitted(donated, batch.cells))


def _swap_windows(windows: Iterable[int], batch: Batch, donated: np.ndarray) -> Iterator[np.ndarray]:
    return (batch.inspector.predict_window_from(batch.cells, batch.coordinates, donated, own) for own in windows)


def _internals(batch: Batch) -> pd.DataFrame:
    means = {name: values.mean(axis=0) for name, values in batch.inspector.internals(batch.cells).items()}
    return pd.DataFrame(means, range(len(batch)))
