"""What is modelled: properties, their depths, and the scale of each."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from xsoilcnn._checks import as_names, listing, require_choice, require_known, require_unique
from xsoilcnn.cube.packing import COMMON_NODATA
from xsoilcnn.cube.predictors import ABSURD
from xsoilcnn.samples.compositions import TEXTURE, from_log_ratios, to_log_ratios
from xsoilcnn.samples.declarations import Names, target_units
from xsoilcnn.samples.depths import DepthColumns, Layer, find_layers, one_row_per_profile, target_names
from xsoilcnn.samples.points import Points
from xsoilcnn.samples.transforms import PART, ScaleName, TransformName, Transforms
from xsoilcnn.tables.cells import numeric_column, row_name

logger = logging.getLogger(__name__)

TransformChoice = TransformName | Mapping[str, TransformName]
Composition = Literal["auto"] | Sequence[str] | None
Minimum = float | Mapping[str, float] | None

UNUSUAL_SUM = 0.1
# Laboratories write -9999, -8888, -999.9 or 9999 for what they did not measure.
CODE, MOST_CODES = r"(-99+|-888+|-777+|-999+[78]|999+)(\.9+)?", 5


@dataclass(frozen=True)
class Targets:
    """`properties` with the `scales`, `units` and `minima` of each, and the `depths` that they all have."""

    properties: tuple[str, ...]
    scales: tuple[ScaleName, ...]
    units: tuple[str, ...]
    minima: tuple[float, ...]
    depths: tuple[Layer, ...] = ()

    @classmethod
    def declared(
        cls,
        target: Names,
        transform: TransformChoice,
        composition: Composition,
        units: str | Mapping[str, str] | None,
        target_min: Minimum,
    ) -> "Targets":
        names = as_names(target)
        scales, minima = _by_name(transform, names, "transform"), _by_name(target_min, names, "target_min")
        for scale in scales.values():
            require_choice("transform", scale, [None, "log", "log1p"])
        parts = _parts(composition, names, list(transform) if isinstance(transform, Mapping) else [])
        # A part that is 0 was measured, and takes a small share. Only a negative minimum, a code, applies to parts.
        minima |= {name: None for name in parts if (minima.get(name) or 0) >= 0}
        scales |= dict.fromkeys(parts, PART)
        labels = dict(zip(names, target_units(units, names), strict=True)) | dict.fromkeys(parts, "%")
        return cls(
            names,
            tuple(map(scales.get, names)),
            tuple(labels[name] for name in names),
            tuple(-np.inf if minima.get(name) is None else minima[name] for name in names),
        )

    def by_depth(
        self, points: Points, depth: DepthColumns, keys: Sequence[str | None], predictors: Sequence[str] = ()
    ) -> tuple["Targets", Points]:
        """With the layers that `points` hold, if any. Rows that differ in a column of `keys` stay apart."""
        bounds = find_layers(points.table, depth, [*self.properties, *predictors])
        if bounds is None:
            return self, points
        values = target_values(points.table, self.properties, self.minima)
        apart = [*filter(None, keys), *predictors]
        points, depths = one_row_per_profile(points, bounds, dict(zip(self.properties, values.T, strict=True)), apart)
        return replace(self, depths=depths), points

    @property
    def names(self) -> tuple[str, ...]:
        return target_names(self.properties, self.depths)

    def each(self, by_property: Sequence[Any]) -> tuple[Any, ...]:
        """Repeat each property's value for its depths."""
        return tuple(value for value in by_property for _ in range(len(self.depths) or 1))

    @property
    def transform(self) -> Transforms:
        return Transforms(self.names, self.each(self.scales), len(self.depths) or 1)

    def closed(self, observed: np.ndarray) -> np.ndarray:
        """(row, target) values with each composition summing to 100 and free of zeros; or NaN, if a part is."""
        result, rescaled = observed.copy(), 0
        for parts in self.transform.compositions:
            own = observed[:, parts]
            sums = pd.Series(own.sum(axis=1))
            unusual = ((sums / sums[(own >= 0).all(axis=1)].median() - 1).abs() > UNUSUAL_SUM).to_numpy()
            # A spline's overshoot below 0 keeps the sum. A code such as -1 does not.
            own[unusual & (own < 0).any(axis=1)] = np.nan
            result[:, parts] = from_log_ratios(to_log_ratios(own))
            rescaled += np.sum(unusual & np.isfinite(result[:, parts[0]]))
        if rescaled:
            logger.warning(
                "%d compositions were rescaled from a sum over %g%% off the usual.", rescaled, 100 * UNUSUAL_SUM
            )
        if lost := np.sum(np.isnan(result) & ~np.isnan(observed)):
            logger.warning("%d values count as not measured, since their composition lacks a part or is all 0.", lost)
        return result


def target_values(table: pd.DataFrame, targets: Sequence[str], minima: Sequence[float] | None = None) -> np.ndarray:
    """The targets as (row, target), NaN where not measured."""
    if not targets:
        raise ValueError("target is empty. Name the column to model.")
    require_unique(targets, "target", "Name each once.")
    values = np.column_stack([numeric_column(table, name, "target") for name in targets])
    for name, column, minimum in zip(targets, values.T, minima or [-np.inf] * len(targets), strict=True):
        if codes := _lone_codes(column[np.isfinite(column) & (column > minimum)]):
            coded, droppable = np.isin(column, codes), minima and max(codes) < 0
            raise ValueError(
                f"The target {name!r} holds {' and '.join(f'{code:.7g}' for code in codes)} in {coded.sum()} rows, "
                f"from {row_name(table, table.index[coded][0])}, which looks like a code for 'not measured'. "
                "Leave those cells empty" + (f", or drop them with target_min={max(codes):.9g}." if droppable else ".")
            )
    return np.where(np.isfinite(values), values, np.nan)


def _lone_codes(values: np.ndarray) -> list[float]:
    """The values that are written like a code, and that no other comes half-way to.

    >>> _lone_codes(np.array([-9999, -8888, 3, 999, 700]))
    [-9999.0, -8888.0]
    """
    distinct = np.unique(values).astype(np.float64)
    ends = np.union1d(distinct[:MOST_CODES], distinct[-MOST_CODES:]).tolist()
    codes = [end for end in ends if end in COMMON_NODATA or abs(end) > ABSURD or re.fullmatch(CODE, f"{end:.7g}")]
    others = np.setdiff1d(distinct, codes)
    return [code for code in codes if (others / code < 0.5).all()]


def _by_name(choice: Any, names: Sequence[str], argument: str) -> dict[str, Any]:
    if not isinstance(choice, Mapping):
        return dict.fromkeys(names, choice)
    require_known(choice, names, f"target in {argument}:")
    return dict(choice)


def _parts(composition: Composition, names: Sequence[str], with_transform: Sequence[str]) -> Sequence[str]:
    if isinstance(composition, str) and composition == "auto":
        texture = [name for name in names if name.lower() in TEXTURE and name not in with_transform]
        return texture if sorted(map(str.lower, texture)) == sorted(TEXTURE) else ()
    parts = () if composition is None else as_names(composition)
    require_known(parts, names, "target in composition:")
    require_unique(parts, "part", "Name each once.")
    if len(parts) == 1:
        raise ValueError(f"A composition needs two or more parts, not only {listing(parts)}.")
    if twice := [name for name in parts if name in with_transform]:
        raise ValueError(f"{listing(twice)} is modelled as a log-ratio of the composition. Take it out of transform.")
    return parts
