"""The arithmetic of accumulated local effects, for a continuous range and for classes.

An effect is a function of sums over rows, so the bootstrap only has to add up the blocks that it drew.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from xsoilcnn.cube.predictors import Predictor, code_of
from xsoilcnn.explain.study import Batch, Study, with_gaps_of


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


def shape_of(study: Study, variable: int, bins: int) -> Shape:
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
