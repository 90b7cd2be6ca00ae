"""Accumulated local effects: how the prediction changes along a variable's range (Apley and Zhu 2020).

An effect is a function of sums over rows, so the bootstrap only has to add up the blocks that it drew.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.display import escape_mathtext
from xsoilcnn.cube.predictors import Predictor, label_code
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.evaluation.bootstrap import Bootstrap
from xsoilcnn.explain.data import Batch, ExplainData, with_gaps_of
from xsoilcnn.explain.results import Importance, sort_by_importance
from xsoilcnn.explain.runner import ImportanceRunner, Method
from xsoilcnn.explain.variables import Groups, Variables
from xsoilcnn.learners.inspector import Change

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A curve rises or falls if the rank correlation of its effects with the variable is beyond this.
MONOTONE_CORRELATION = 0.9
# Class labels that are longer than this together would overlap, so they are turned upright.
MAX_LABEL_CHARACTERS = 20


@dataclass(frozen=True, eq=False, repr=False)
class AleImportance(Importance):
    """The accumulated local effects on the seeds' mean prediction, on the modelled scale.

    The table adds each variable's `trend`: "rising", "falling", "bending", "flat" or "classes".

    Attributes
    ----------
    curves : dict of str to pandas.DataFrame
        For each variable, the centred `effect` at each bin edge or class, with `lower`, `upper` and `seed_sd`. The
        column `rows` counts the rows of the class, or of the bin that ends at that edge.
    """

    curves: dict[str, pd.DataFrame]

    def plot(self, ax: "Axes | Sequence[Axes] | None" = None, *, top: int = 12) -> Any:
        """Draw each variable's effect in a panel of its own.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or sequence of Axes, optional
            The panels to fill, one for each variable. By default a new figure is made, whose panels share one scale.
        top : int, default 12
            The number of variables to show, from the most important down.

        Returns
        -------
        ndarray of matplotlib.axes.Axes
            The panels that were drawn on.
        """
        names = [name for name in self.table.index if name in self.curves]
        names = names[: as_integer("top", top)]
        if ax is None:
            ax = self._new_panels(len(names))
        panels = np.ravel(np.array(ax, object))[: len(names)]
        for panel, name in zip(panels, names, strict=False):
            _draw_curve(panel, name, self.curves[name])
        return panels

    def _new_panels(self, n_panels: int) -> "list[Axes]":
        import matplotlib.pyplot as plt

        max_columns = 3 if n_panels <= 9 else 4
        n_columns = max(1, min(n_panels, max_columns))
        n_rows = max(1, math.ceil(n_panels / n_columns))
        figure = plt.figure(figsize=(1 + 2.5 * n_columns, 0.8 + 2.1 * n_rows), layout="constrained")
        panels = list(figure.subplots(n_rows, n_columns, sharey=True, squeeze=False).flat)
        for spare in panels[n_panels:]:
            spare.remove()
        figure.suptitle(f"{self._title}, with 95% intervals", fontsize="medium")
        figure.supylabel(escape_mathtext(self.quantity.replace("RMS effect", "Effect")), fontsize="medium")
        return panels[:n_panels]


@dataclass(frozen=True, kw_only=True)
class ALE(Method):
    """Measure how the prediction changes along each variable's range.

    Each patch moves only across its own narrow bin. The whole patch is shifted, so its texture stays, while a class
    fills the patch. The importance is the standard deviation of the effect over the rows. A theme has no range, so
    `groups` are not used.

    Parameters
    ----------
    max_rows : int or None, default 4000
        The most rows to measure on. If there are more, this many are drawn at random. None keeps them all.
    random_state : int, default 42
        Fixes the draws of rows and of bootstrap replicates.
    bins : int, default 20
        The number of bins. Their edges are quantiles of the centre cells, so tied values merge some bins.
    """

    name = "ALE"
    needs_held_out = False

    bins: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        as_integer("bins", self.bins)

    def variables(self, fitted: FittedModel, groups: Groups) -> Variables:
        # The groups are not used, but a mistake in them is still reported.
        super().variables(fitted, groups)
        return super().variables(fitted, None)

    def measure(self, runner: ImportanceRunner) -> AleImportance:
        names = runner.data.variables.names
        partitions = [_partition_rows(runner.data, variable, self.bins) for variable in range(len(names))]
        by_batch = runner.map_batches(partial(_predict_settings, partitions), self.name)

        resampled_spreads = []
        seed_spreads = []
        trends = []
        curves = {}
        for variable, (name, partition) in enumerate(zip(names, partitions, strict=True)):
            predicted = np.concatenate([batch[variable] for batch in by_batch], axis=-1, dtype=np.float64)
            resampled_sums = runner.bootstrap.totals(partition.row_terms(predicted.mean(axis=1)))
            resampled_effects, resampled_spread = partition.effects(resampled_sums)
            seed_sums = np.stack([partition.row_terms(seed).sum(axis=0) for seed in predicted.swapaxes(0, 1)])
            seed_effects, seed_spread = partition.effects(seed_sums)

            resampled_spreads.append(resampled_spread)
            seed_spreads.append(seed_spread)
            trends.append(_name_trend(partition, resampled_effects[0]))
            if len(partition.index) > 1:
                curves[name] = _curve_table(partition, resampled_effects, seed_effects, runner.bootstrap)

        table = runner.importance_table(
            names, np.column_stack(resampled_spreads), np.column_stack(seed_spreads), trend=trends
        )
        facts = {"Variables": "single predictors, whatever the groups"}
        fields = runner.result_fields(f"RMS effect on {runner.modelled_target}", **facts)
        return AleImportance(sort_by_importance(table), curves=curves, **fields)


@dataclass(frozen=True, eq=False)
class _Partition(ABC):
    """The explained rows, divided into groups by one variable: into bins of its range, or into its classes.

    Attributes
    ----------
    index
        The points at which the effect is given: the bins' edges, or the classes' labels.
    group_of_row
        The position of each row's bin or class.
    """

    index: pd.Index
    group_of_row: np.ndarray

    @property
    @abstractmethod
    def n_settings(self) -> int:
        """The number of values of the variable at which each row is predicted."""

    @abstractmethod
    def settings(self, batch: Batch, channels: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the variable's `channels` of the batch's patches, for each of the settings."""

    @abstractmethod
    def row_terms(self, predicted: np.ndarray) -> np.ndarray:
        """Convert predictions of shape (n_settings, n_rows) to terms of shape (n_rows, 2, n_groups).

        A row's first term marks its group with a 1. The second holds the changes in its prediction.
        """

    @abstractmethod
    def effects(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert sums of `row_terms` over rows, of shape (n_curves, 2, n_groups), to centred effects.

        Return the effects, of shape (n_curves, len(index)), and each curve's standard deviation over the rows.
        """

    @abstractmethod
    def count_rows(self) -> np.ndarray:
        """Return the number of rows that belong to each point of `index`."""


@dataclass(frozen=True, eq=False)
class _Bins(_Partition):
    """Right-closed bins between the edges in `index`. `centres` holds each row's raw value at its centre cell."""

    centres: np.ndarray

    @property
    def n_settings(self) -> int:
        return 2

    def settings(self, batch: Batch, channels: np.ndarray) -> Iterator[np.ndarray]:
        """Shift each patch so that its centre lies on the lower edge of its bin, and then on the upper edge."""
        cells = batch.cells[..., channels]
        scales = [batch.inspector.encoding.channels[channel].scale for channel in channels]
        edges = self.index.to_numpy()
        bins = self.group_of_row[batch.rows]
        for edge in (edges[bins], edges[bins + 1]):
            shift = edge - self.centres[batch.rows]
            yield with_gaps_of(cells, cells + shift[:, None, None, None] / scales)

    def row_terms(self, predicted: np.ndarray) -> np.ndarray:
        in_bin = np.eye(len(self.index) - 1)[self.group_of_row]
        step = predicted[1] - predicted[0]
        return np.stack([in_bin, in_bin * step[:, None]], axis=1)

    def effects(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts = sums[:, 0]
        mean_steps = sums[:, 1] / counts.clip(1)
        at_edges = np.pad(mean_steps.cumsum(axis=1), [(0, 0), (1, 0)])
        at_middles = (at_edges[:, 1:] + at_edges[:, :-1]) / 2
        mean, spread = _weighted_mean_and_sd(at_middles, counts)
        return at_edges - mean, spread

    def count_rows(self) -> np.ndarray:
        """Count each bin's rows at its upper edge."""
        return np.bincount(self.group_of_row + 1, minlength=len(self.index))


@dataclass(frozen=True, eq=False)
class _Classes(_Partition):
    """The classes whose labels are in `index`. `example_rows` holds one row of each."""

    example_rows: np.ndarray

    @property
    def n_settings(self) -> int:
        return len(self.index)

    def settings(self, batch: Batch, channels: np.ndarray) -> Iterator[np.ndarray]:
        """Fill the patches with each class in turn."""
        examples = batch.inspector.encoding.encode_table(batch.data.centres[self.example_rows])
        cells = batch.cells[..., channels]
        for encoded_class in examples[:, channels]:
            yield with_gaps_of(cells, encoded_class)

    def row_terms(self, predicted: np.ndarray) -> np.ndarray:
        in_class = np.eye(len(self.index))[self.group_of_row]
        change_from_first_class = (predicted - predicted[0]).T
        return np.stack([in_class, change_from_first_class], axis=1)

    def effects(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts = sums[:, 0]
        mean_changes = sums[:, 1] / counts.sum(axis=1, keepdims=True)
        mean, spread = _weighted_mean_and_sd(mean_changes, counts)
        return mean_changes - mean, spread

    def count_rows(self) -> np.ndarray:
        return np.bincount(self.group_of_row, minlength=len(self.index))


def _weighted_mean_and_sd(effects: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each curve's mean over the rows, of shape (n_curves, 1), and its standard deviation."""
    mean = np.average(effects, axis=1, weights=counts, keepdims=True)
    variance = np.average((effects - mean) ** 2, axis=1, weights=counts)
    return mean, np.sqrt(variance)


def _partition_rows(data: ExplainData, variable: int, n_bins: int) -> _Partition:
    """Divide the explained rows into a variable's bins or classes. If it is constant there, it has a single class."""
    columns = data.variables.predictors_of(variable)
    predictors = [data.variables.encoding.predictors[column] for column in columns]
    centres = data.centres[: data.n_rows, columns].astype(np.float64)
    if predictors[0].type in {"continuous", "percentage"}:
        lower, upper = predictors[0].limits or (-np.inf, np.inf)
        values = centres[:, 0].clip(lower, upper)
        edges = np.unique(np.quantile(values, np.linspace(0, 1, n_bins + 1), method="inverted_cdf"))
        if len(edges) > 1:
            return _Bins(pd.Index(edges, name="value"), np.searchsorted(edges[1:], values), values)
        centres = values[:, None]
    classes, example_rows, class_of_row = np.unique(centres, axis=0, return_index=True, return_inverse=True)
    labels = [_class_label(predictors, raw_values) for raw_values in classes]
    return _Classes(pd.Index(labels, name="class"), class_of_row.ravel(), example_rows)


def _class_label(predictors: list[Predictor], raw_values: np.ndarray) -> str:
    """Name the class that has these raw values, either of one predictor or of a set of dummies."""
    if len(predictors) > 1:
        dummies_set = [dummy.name for dummy, value in zip(predictors, raw_values, strict=True) if value]
        return "+".join(dummies_set) or "none"
    code = raw_values[0]
    label_of_code = {label_code(label): label for label in predictors[0].labels or ()}
    return label_of_code.get(code, f"{code:.10g}")


def _predict_settings(partitions: Sequence[_Partition], batch: Batch) -> list[np.ndarray]:
    """Return, for each variable, the batch's predictions of shape (n_settings, n_seeds, n_rows)."""

    def changes() -> Iterator[Change]:
        for variable, partition in enumerate(partitions):
            channels = batch.channels_of(variable)
            for values in partition.settings(batch, channels):
                yield channels, values

    predicted = np.array(list(batch.inspector.predict_changed(batch.cells, batch.coordinates, changes())))
    ends = np.cumsum([partition.n_settings for partition in partitions])
    return np.split(predicted, ends[:-1])


def _curve_table(
    partition: _Partition, resampled_effects: np.ndarray, seed_effects: np.ndarray, bootstrap: Bootstrap
) -> pd.DataFrame:
    lower, upper = bootstrap.interval(resampled_effects)
    columns = {
        "effect": resampled_effects[0],
        "lower": lower,
        "upper": upper,
        "seed_sd": pd.DataFrame(seed_effects).std().to_numpy(),
        "rows": partition.count_rows(),
    }
    return pd.DataFrame(columns, partition.index)


def _name_trend(partition: _Partition, effects: np.ndarray) -> str:
    if np.ptp(effects) == 0:
        return "flat"
    if isinstance(partition, _Classes):
        return "classes"
    correlation = np.corrcoef(pd.Series(effects).rank(), range(len(effects)))[0, 1]
    if correlation > MONOTONE_CORRELATION:
        return "rising"
    if correlation < -MONOTONE_CORRELATION:
        return "falling"
    return "bending"


def _draw_curve(ax: "Axes", name: str, curve: pd.DataFrame) -> None:
    """Draw one variable's effects, as bars for classes and as a line for a range."""
    ax.axhline(0, color="black", linewidth=0.6)
    ax.set_xlabel(escape_mathtext(name))
    if curve.index.name == "class":
        positions = range(len(curve))
        ax.bar(positions, curve.effect, color="#9ec5e0")
        ax.vlines(positions, curve.lower, curve.upper, color="black", linewidth=1)
        is_crowded = sum(map(len, curve.index)) > MAX_LABEL_CHARACTERS
        labels = [escape_mathtext(label) for label in curve.index]
        ax.set_xticks(positions, labels, rotation=90 if is_crowded else 0)
    else:
        ax.fill_between(curve.index, curve.lower, curve.upper, color="#9ec5e0", linewidth=0)
        ax.plot(curve.index, curve.effect, color="#08519c")
        # The edges are quantiles, so their marks show where the rows are.
        ax.plot(curve.index, np.full(len(curve), 0.03), "|", color="0.3", transform=ax.get_xaxis_transform())
        ax.locator_params(axis="x", nbins=4)
