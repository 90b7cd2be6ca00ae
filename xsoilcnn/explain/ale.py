"""Accumulated local effects: how the prediction changes along a variable's range (Apley and Zhu 2020)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from xsoilcnn._checks import whole_number
from xsoilcnn._figures import literal
from xsoilcnn.evaluation.resampling import Bootstrap
from xsoilcnn.explain.effects import Classes, Range, Shape, shape_of
from xsoilcnn.explain.inquiry import Inquiry, Method
from xsoilcnn.explain.results import Importance, ranked
from xsoilcnn.explain.study import Batch
from xsoilcnn.explain.variables import Groups, Variables
from xsoilcnn.learners.inspection import Change
from xsoilcnn.training.ensemble import Ensemble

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

        names = [name for name in self.table.index if name in self.curves][: whole_number("top", top)]
        if ax is None:
            columns = min(len(names), 3 if len(names) <= 9 else 4) or 1
            rows = -(-len(names) // columns) or 1
            figure = plt.figure(figsize=(1 + 2.5 * columns, 0.8 + 2.1 * rows), layout="constrained")
            ax = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
            for spare in ax[len(names) :]:
                spare.remove()
            figure.suptitle(f"{self._title}, with 95% intervals", fontsize="medium")
            figure.supylabel(literal(self.quantity.replace("RMS effect", "Effect")), fontsize="medium")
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
        whole_number("bins", self.bins)

    def variables(self, ensemble: Ensemble, groups: Groups) -> Variables:
        super().variables(ensemble, groups)
        return super().variables(ensemble, None)

    def measure(self, inquiry: Inquiry) -> AleImportance:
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
    ax.set_xlabel(literal(name))
    if curve.index.name == "class":
        places = range(len(curve))
        ax.bar(places, curve.effect, color="#9ec5e0")
        ax.vlines(places, curve.lower, curve.upper, color="black", linewidth=1)
        crowded = sum(map(len, curve.index)) > 20
        ax.set_xticks(places, [literal(label) for label in curve.index], rotation=90 * crowded)
        return
    ax.fill_between(curve.index, curve.lower, curve.upper, color="#9ec5e0", linewidth=0)
    ax.plot(curve.index, curve.effect, color="#08519c")
    # The edges are quantiles, so their marks show where the rows are.
    ax.plot(curve.index, np.full(len(curve), 0.03), "|", color="0.3", transform=ax.get_xaxis_transform())
    ax.locator_params(axis="x", nbins=4)
