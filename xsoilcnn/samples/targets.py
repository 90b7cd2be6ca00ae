"""What is modelled: properties, their depths, and the scale of each."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_names, join_names, require_choice, require_known, require_unique
from xsoilcnn.cube.nodata import USUAL_CODES, spell, undeclared_codes
from xsoilcnn.samples.checks import refuse_pooled_layers
from xsoilcnn.samples.declarations import Names, target_units
from xsoilcnn.samples.depth_columns import DepthUnits
from xsoilcnn.samples.depths import DepthColumns, Layer, find_layers, number_places, one_row_per_profile, target_names
from xsoilcnn.samples.points import Points
from xsoilcnn.tables.cells import as_text, numeric_column, row_name
from xsoilcnn.tables.names import require_column
from xsoilcnn.targets.scales import LOGIT
from xsoilcnn.targets.transforms import (
    TEXTURE,
    ScaleName,
    TransformName,
    Transforms,
    from_log_ratios,
    to_log_ratios,
)

logger = logging.getLogger(__name__)

TransformChoice = TransformName | Mapping[str, TransformName]
Composition = Literal["auto"] | Sequence[str] | None
Minimum = float | Mapping[str, float] | None
# Codes for "not measured". None refuses what looks like one, and False says that there are none.
TableNodata = float | Sequence[float] | None

UNUSUAL_SUM = 0.1
# Laboratories write -9999, -8888, -999.9 or 9999 for what they did not measure.
CODE, MAX_CODES = r"(-99+|-888+|-777+|-999+[78]|999+)(\.9+)?", 5
COMPANION_CODE = r"-(\d)\1+|(\d)\2{2,}|-?99+\d"
# No soil property is this large. Models and formats fill with 1e20 and more.
HUGE = 9e19


@dataclass(frozen=True)
class Targets:
    """`properties` with the `scales`, `units` and `minima` of each, and the `depths` that they all have."""

    properties: tuple[str, ...]
    scales: tuple[ScaleName, ...]
    units: tuple[str, ...]
    minima: tuple[float, ...]
    nodata: TableNodata = None
    depths: tuple[Layer, ...] = ()

    @classmethod
    def declared(
        cls,
        target: Names,
        transform: TransformChoice,
        composition: Composition,
        units: str | Mapping[str, str] | None,
        target_min: Minimum,
        nodata: TableNodata,
    ) -> "Targets":
        if target is None:
            raise TypeError("A target is needed. Name the column of the points that holds the soil property to model.")
        names = as_names(target)
        scales, minima = _by_name(transform, names, "transform"), _by_name(target_min, names, "target_min")
        for scale in scales.values():
            require_choice("transform", scale, [None, "log", "log1p"])
        parts = _parts(composition, names, list(transform) if isinstance(transform, Mapping) else [])
        # A part that is 0 was measured, and takes a small share. Only a negative minimum, a code, applies to parts.
        minima |= {name: None for name in parts if (minima.get(name) or 0) >= 0}
        scales |= dict.fromkeys(parts, LOGIT)
        labels = dict(zip(names, target_units(units, names), strict=True)) | dict.fromkeys(parts, "%")
        return cls(
            names,
            tuple(map(scales.get, names)),
            tuple(labels[name] for name in names),
            tuple(-np.inf if minima.get(name) is None else minima[name] for name in names),
            nodata,
        )

    def by_depth(
        self,
        points: Points,
        depth: DepthColumns,
        depth_units: DepthUnits,
        profile: str | None,
        time: str | None,
        predictors: Sequence[str] = (),
    ) -> tuple["Targets", Points]:
        """With the layers that `points` hold, if any. Rows of another profile, time or `predictors` stay apart."""
        if depth is None:
            return self, points
        inputs = [*self.properties, *predictors]
        layers = find_layers(points.table, depth, depth_units, inputs)
        values = target_values(points.table, self.properties, self.minima, self.nodata)
        apart = [*filter(None, [time]), *predictors]
        if layers is None:
            placed = np.isfinite(points.x + points.y)
            sites = [number_places(points, predictors)[placed]]
            visits = sites[0] if time is None else number_places(points, apart)[placed]
            if profile in points.table.columns and not predictors:
                # Each layer may have its own GPS fix.
                sites.append(pd.factorize(as_text(points.table[profile]))[0][placed])
            others = points.table[placed].drop(columns=inputs)
            refuse_pooled_layers(others, values[placed], sites, visits)
            return self, points
        places = number_places(points, [*apart, *filter(None, [profile])])
        points, depths = one_row_per_profile(points, *layers, dict(zip(self.properties, values.T, strict=True)), places)
        # Each property was checked over all its depths, and one depth's values alone could look like a code.
        return replace(self, depths=depths, nodata=False), points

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


def target_values(
    table: pd.DataFrame,
    targets: Sequence[str],
    minima: Sequence[float] | None = None,
    nodata: TableNodata = None,
    keyword: str = "target_nodata",
) -> np.ndarray:
    """The targets as (row, target), NaN where not measured. `keyword` is the caller's name for `nodata`."""
    if not targets:
        raise ValueError("target is empty. Name the column to model.")
    require_unique(targets, "target", "Name each once.")
    for name in targets:
        require_column(table, name, "target")
        if isinstance(table[name].dtype, pd.CategoricalDtype):
            raise ValueError(
                f"The target {name!r} is a Categorical, so it holds classes, and only numbers can be mapped. "
                "If they are amounts, convert the column with .astype(float)."
            )
    values = np.column_stack([numeric_column(table, name, "target") for name in targets])
    values[~np.isfinite(values)] = np.nan
    if nodata is not False and nodata is not None and np.asarray(nodata).dtype.kind not in "iuf":
        raise TypeError(f"{keyword} must be a number, a list of numbers or False, not {nodata!r}.")
    if nodata is not None:
        # Closely, since a code that was stored as float32 has other last digits.
        for code in () if nodata is False else np.ravel(nodata):
            values[np.isclose(values, code, rtol=1e-6 * (code % 1 != 0 or abs(code) > 1e15), atol=0)] = np.nan
        return values
    for name, column, minimum in zip(targets, values.T, minima or [-np.inf] * len(targets), strict=True):
        if codes := _codes_among(column[column > minimum]):
            coded = np.isin(column, codes)
            spelled = list(map(spell, codes))
            raise ValueError(
                f"The target {name!r} holds {' and '.join(spelled)} in {coded.sum()} rows, from "
                f"{row_name(table, table.index[coded][0])}, which looks like a code for 'not measured'. If it is, pass "
                f"{keyword}={spelled[0] if len(codes) == 1 else '[' + ', '.join(spelled) + ']'}, or leave those cells "
                f"empty. If it is a real measurement, keep it with {keyword}=False"
                + (", or name only the codes." if len(codes) > 1 else ".")
            )
    return values


def _codes_among(values: np.ndarray) -> list[float]:
    """The values that are written like a code, and stand apart from the others.

    >>> _codes_among(np.array([-9999, -8888, 3, 999, 700]))
    [-9999.0, -8888.0]
    """
    distinct = np.unique(values).astype(np.float64)
    ends = np.union1d(distinct[:MAX_CODES], distinct[-MAX_CODES:]).tolist()
    codes = [end for end in ends if end in USUAL_CODES or abs(end) >= HUGE or re.fullmatch(CODE, f"{end:.7g}")]
    # These count only beside a usual code, which they would otherwise hide.
    companions = [end for end in ends if end not in codes and re.fullmatch(COMPANION_CODE, f"{end:.7g}")]
    found = undeclared_codes(values, sorted([*codes, *companions])) if codes else []
    return found if set(found) & set(codes) else []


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
        raise ValueError(f"A composition needs two or more parts, not only {join_names(parts)}.")
    if twice := [name for name in parts if name in with_transform]:
        raise ValueError(
            f"{join_names(twice)} is modelled as a log-ratio of the composition. Take it out of transform."
        )
    return parts
