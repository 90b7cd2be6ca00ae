"""Accumulated local effects: how the prediction changes along a variable's range (Apley and Zhu 2020)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.display import escape_mathtext
from xsoilcnn.cube.predictors import Predictor, code_of
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.evaluation.bootstrap import Bootstrap
from xsoilcnn.explain.data import Batch, ExplainData, with_gaps_of
from xsoilcnn.explain.results import Importance, ranked
from xsoilcnn.explain.runner import ImportanceRunner, Method
from xsoilcnn.explain.variables import Groups, Variables
from xsoilcnn.learners.inspector import Change

# The arithmetic of accumulated local effects, for a continuous range and for classes.
#
# An effect is a function of sums over rows, so the bootstrap only has to add up the blocks that it drew.


@dataclass(frozen=True, eq=False)
class Range:
    """Right-closed bins between the edges in `index`. `level` is each row's bin, and `centres` its raw value."""

    index: pd.Index
    level: np.ndarray
    centres: np.ndarray

    n_settings = 2

    def settings(self, batch: Batch, channels: np.ndarray) -> Iterator[np.ndarray]:
        """The channels, shifted so that each row's centre is on the lower edge of its bin, and then on the upper."""
        own, scales = batch.cells[..., channels], [batch.inspector.encoding.channels[c].scale for c in channels]
        for side in (0, 1):
            shift = self.index.to_numpy()[self.level[batch.rows] + side] - self.centres[batch.rows]
            yield with_gaps_of(own, own + shift[:, None, None, None] / scales)

    def terms(self, predicted: np.ndarray) -> np.ndarray:
        """From (setting, row) to (row, 2, bin): each row's place, and its step from edge to edge."""
        inside = np.eye(len(self.index) - 1)[self.level]
        return np.stack([inside, inside * (predicted[1] - predicted[0])[:, None]], axis=1)

    def effects(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From (line, 2, bin) sums of `terms` to the (line, edge) effects and each line's spread."""
        counts, steps = sums[:, 0], sums[:, 1] / sums[:, 0].clip(1)
        curve = np.pad(steps.cumsum(axis=1), [(0, 0), (1, 0)])
        return _centred(curve, (curve[:, 1:] + curve[:, :-1]) / 2, counts)


@dataclass(frozen=True, eq=False)
class Classes:
    """The classes in `index`. `level` is each row's class, and `examples` holds a row of each."""

    index: pd.Index
    level: np.ndarray
    examples: np.ndarray

    @property
    def n_settings(self) -> int:
        return len(self.index)

    def settings(self, batch: Batch, channels: np.ndarray) -> Iterator[np.ndarray]:
        codes = batch.inspector.encoding.encode_table(batch.study.centres[self.examples])[:, channels]
        return (with_gaps_of(batch.cells[..., channels], code) for code in codes)

    def terms(self, predicted: np.ndarray) -> np.ndarray:
        return np.stack([np.eye(len(self.index))[self.level], (predicted - predicted[0]).T], axis=1)

    def effects(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means = sums[:, 1] / sums[:, 0].sum(axis=1, keepdims=True)
        return _centred(means, means, sums[:, 0])


Shape = Range | Classes


def shape_of(study: ExplainData, variable: int, bins: int) -> Shape:
    """A variable's bins or classes at the explained rows. One that is constant there is a single class."""
    columns = study.variables.predictors_of(variable)
    predictors = [study.variables.encoding.predictors[column] for column in columns]
    centres = study.centres[: study.n_rows, columns].astype(np.float64)
    if predictors[0].type in {"continuous", "percentage"}:
        values = centres[:, 0].clip(*predictors[0].limits or (-np.inf, np.inf))
        edges = np.unique(np.quantile(values, np.linspace(0, 1, bins + 1), method="inverted_cdf"))
        if len(edges) > 1:
            return Range(pd.Index(edges, name="value"), np.searchsorted(edges[1:], values), values)
        centres = values[:, None]
    classes, examples, level = np.unique(centres, axis=0, return_index=True, return_inverse=True)
    return Classes(pd.Index([_label(predictors, own) for own in classes], name="class"), level.ravel(), examples)


def _label(predictors: list[Predictor], values: np.ndarray) -> str:
    if len(predictors) > 1:
        return "+".join(predictor.name for predictor, on in zip(predictors, values, strict=True) if on) or "none"
    return {code_of(label): label for label in predictors[0].labels or ()}.get(values[0], f"{values[0]:.10g}")


def _centred(effects: np.ndarray, at_rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`effects` less the mean of the values that the rows have, and those values' standard deviation."""
    mean = np.average(at_rows, axis=1, weights=counts, keepdims=True)
    return effects - mean, np.sqrt(np.average((at_rows - mean) ** 2, axis=1, weights=counts))


if TYPE_CHECKING:
    from matplotlib.axes import Axes

MONOTONE = 0.9


@dataclass(frozen=True, eq=False, repr=False)
class AleImportance(Importance):
    """Effects on the seeds' mean, on the modelled scale. The table adds each variable's `trend`.

    Attributes
    ----------
    curves
        By variable: the centred `effect` at each bin edge or class, with `lower`, `upper` and `seed_sd`. `rows`
        counts those of the class, or of the bin that ends there.
    """

    curves: dict[str, pd.DataFrame]

    def plot(self, ax: "Axes | Sequence[Axes] | None" = None, *, top: int = 12) -> Any:
        """Draw the `top` variables' effects on one scale, and return the panels. Given axes, fill those."""
        import matplotlib.pyplot as plt

        names = [name for name in self.table.index if name in self.curves][: as_integer("top", top)]
        if ax is None:
            columns = min(len(names), 3 if len(names) <= 9 else 4) or 1
            rows = -(-len(names) // columns) or 1
            figure = plt.figure(figsize=(1 + 2.5 * columns, 0.8 + 2.1 * rows), layout="constrained")
            ax = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
            for spare in ax[len(names) :]:
                spare.remove()
            figure.suptitle(f"{self._title}, with 95% intervals", fontsize="medium")
            figure.supylabel(escape_mathtext(self.quantity.replace("RMS effect", "Effect")), fontsize="medium")
        panels = np.ravel(np.array(ax, object))[: len(names)]
        for panel, name in zip(panels, names, strict=False):
            _draw_curve(panel, name, self.curves[name])
        return panels


@dataclass(frozen=True, kw_only=True)
class ALE(Method):
    """How does the prediction change along a variable's range? Each patch moves only across its own narrow bin.

    The whole patch is shifted, so its texture stays. A class fills the patch. The importance is the spread of the
    effect over the rows. A theme has no range, so `groups` are not used.

    Parameters
    ----------
    bins
        How many bins, at the quantiles of the centre cells. Ties merge some.
    """

    name = "ALE"
    needs_held_out = False

    bins: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        as_integer("bins", self.bins)

    def variables(self, ensemble: FittedModel, groups: Groups) -> Variables:
        super().variables(ensemble, groups)
        return super().variables(ensemble, None)

    def measure(self, inquiry: ImportanceRunner) -> AleImportance:
        study, bootstrap, names = inquiry.study, inquiry.bootstrap, inquiry.study.variables.names
        shapes = [shape_of(study, variable, self.bins) for variable in range(len(names))]
        parts = inquiry.over_rows(partial(_predict, shapes), self.name)
        resampled, by_seed, curves, trends = [], [], {}, []
        for index, (name, shape) in enumerate(zip(names, shapes, strict=True)):
            predicted = np.concatenate([part[index] for part in parts], axis=-1, dtype=np.float64)
            effects, spread = shape.effects(bootstrap.totals(shape.terms(predicted.mean(axis=1))))
            sums = np.stack([shape.terms(member).sum(axis=0) for member in predicted.swapaxes(0, 1)])
            seed_effects, seed_spread = shape.effects(sums)
            resampled.append(spread)
            by_seed.append(seed_spread)
            if len(shape.index) > 1:
                curves[name] = _curve(shape, effects, seed_effects, bootstrap)
            trends.append(_trend(shape, effects[0]))
        table = inquiry.table(names, np.column_stack(resampled), np.column_stack(by_seed), trend=trends)
        facts = {"Variables": "single predictors, whatever the groups"}
        fields = inquiry.described(f"RMS effect on {inquiry.modelled_target}", **facts)
        return AleImportance(ranked(table), curves=curves, **fields)


def _predict(shapes: Sequence[Shape], batch: Batch) -> list[np.ndarray]:
    """For each variable, (setting, member, row) predictions."""

    def changes() -> Iterator[Change]:
        for variable, shape in enumerate(shapes):
            channels = batch.channels_of(variable)
            yield from ((channels, values) for values in shape.settings(batch, channels))

    predicted = np.array(list(batch.inspector.predict_changed(batch.cells, batch.coordinates, changes())))
    return np.split(predicted, np.cumsum([shape.n_settings for shape in shapes])[:-1])


def _curve(shape: Shape, effects: np.ndarray, by_seed: np.ndarray, bootstrap: Bootstrap) -> pd.DataFrame:
    lower, upper = bootstrap.interval(effects)
    columns = {"effect": effects[0], "lower": lower, "upper": upper, "seed_sd": pd.DataFrame(by_seed).std().to_numpy()}
    rows = np.bincount(shape.level + isinstance(shape, Range), minlength=len(shape.index))
    return pd.DataFrame(columns | {"rows": rows}, shape.index)


def _trend(shape: Shape, effects: np.ndarray) -> str:
    if not np.ptp(effects):
        return "flat"
    if isinstance(shape, Classes):
        return "classes"
    correlation = np.corrcoef(pd.Series(effects).rank(), range(len(effects)))[0, 1]
    return "rising" if correlation > MONOTONE else "falling" if correlation < -MONOTONE else "bending"


def _draw_curve(ax: "Axes", name: str, curve: pd.DataFrame) -> None:
    ax.axhline(0, color="black", linewidth=0.6)
    ax.set_xlabel(escape_mathtext(name))
    if curve.index.name == "class":
        places = range(len(curve))
        ax.bar(places, curve.effect, color="#9ec5e0")
        ax.vlines(places, curve.lower, curve.upper, color="black", linewidth=1)
        crowded = sum(map(len, curve.index)) > 20
        ax.set_xticks(places, [escape_mathtext(label) for label in curve.index], rotation=90 * crowded)
        return
    ax.fill_between(curve.index, curve.lower, curve.upper, color="#9ec5e0", linewidth=0)
    ax.plot(curve.index, curve.effect, color="#08519c")
    # The edges are quantiles, so their marks show where the rows are.
    ax.plot(curve.index, np.full(len(curve), 0.03), "|", color="0.3", transform=ax.get_xaxis_transform())
    ax.locator_params(axis="x", nbins=4)
