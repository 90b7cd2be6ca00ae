"""The targets as the user declared them, and reading their values from a table of points."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_names, join_names, require_choice, require_known, require_unique
from xsoilcnn.cube.nodata import USUAL_CODES, format_code, undeclared_codes
from xsoilcnn.samples.declarations import Names, target_units
from xsoilcnn.samples.depth_columns import DepthUnits
from xsoilcnn.samples.depths import (
    DepthColumns,
    DepthLayer,
    find_layers,
    number_places,
    one_row_per_profile,
    target_names,
)
from xsoilcnn.samples.points import Points
from xsoilcnn.samples.pooled_layers import refuse_pooled_layers
from xsoilcnn.tables.cells import as_text, numeric_column, row_name
from xsoilcnn.tables.names import require_column
from xsoilcnn.targets.compositions import TEXTURE
from xsoilcnn.targets.kinds import SUM_TOLERANCE, TargetSet
from xsoilcnn.targets.scales import LOGIT, ScaleName, TransformName

logger = logging.getLogger(__name__)

# What the arguments `transform`, `composition` and `target_min` take.
TransformChoice = TransformName | Mapping[str, TransformName]
CompositionChoice = Literal["auto"] | Sequence[str] | None
MinimumChoice = float | Mapping[str, float] | None
# The codes for "not measured". None refuses what looks like a code, and False says that there are none.
TableNodata = float | Sequence[float] | None

# Laboratories write -9999, -8888, -999.9 or 9999 for what they did not measure.
CODE_PATTERN = r"(-99+|-888+|-777+|-999+[78]|999+)(\.9+)?"
# Numbers such as -11, 777 or 998 count as codes only beside a usual one, which they would otherwise hide.
COMPANION_CODE_PATTERN = r"-(\d)\1+|(\d)\2{2,}|-?99+\d"
# Codes are looked for among so many of the lowest and of the highest distinct values.
MAX_CODES = 5
# No soil property is this large. Models and formats fill gaps with 1e20 and more.
MIN_FILL_VALUE = 9e19


@dataclass(frozen=True)
class TargetDeclaration:
    """The soil properties to model, and how. Each property at each depth is one target.

    Attributes
    ----------
    properties
        The columns of the points that hold them.
    scales, units, minima
        One for each property. A value at or below the minimum counts as not measured.
    nodata
        The codes for "not measured".
    depths
        The layers that all properties have, or none.
    """

    properties: tuple[str, ...]
    scales: tuple[ScaleName, ...]
    units: tuple[str, ...]
    minima: tuple[float, ...]
    nodata: TableNodata = None
    depths: tuple[DepthLayer, ...] = ()

    @classmethod
    def from_arguments(
        cls,
        target: Names,
        transform: TransformChoice,
        composition: CompositionChoice,
        units: str | Mapping[str, str] | None,
        target_min: MinimumChoice,
        nodata: TableNodata,
    ) -> "TargetDeclaration":
        """Check the arguments of ``prepare`` or ``from_table`` that describe the targets, and spell them out."""
        if target is None:
            raise TypeError("A target is needed. Name the column of the points that holds the soil property to model.")
        names = as_names(target)
        scales = _by_name(transform, names, "transform")
        minima = _by_name(target_min, names, "target_min")
        for scale in scales.values():
            require_choice("transform", scale, [None, "log", "log1p"])
        with_transform = list(transform) if isinstance(transform, Mapping) else []
        parts = _composition_parts(composition, names, with_transform)
        units_by_name = dict(zip(names, target_units(units, names), strict=True))

        for part in parts:
            scales[part] = LOGIT
            units_by_name[part] = "%"
            # A part that is 0 was measured, and takes a small share. Only a negative minimum, a code, applies to parts.
            if minima[part] is not None and minima[part] >= 0:
                minima[part] = None
        return cls(
            properties=names,
            scales=tuple(scales[name] for name in names),
            units=tuple(units_by_name[name] for name in names),
            minima=tuple(-np.inf if minima[name] is None else minima[name] for name in names),
            nodata=nodata,
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each target, such as "soc_0-5cm"."""
        return target_names(self.properties, self.depths)

    @property
    def target_set(self) -> TargetSet:
        """The targets, with their kinds and scales."""
        return TargetSet(self.names, self.repeat_for_depths(self.scales), len(self.depths) or 1)

    def repeat_for_depths(self, by_property: Sequence[Any]) -> tuple[Any, ...]:
        """Turn a value for each property into a value for each target."""
        n_depths = len(self.depths) or 1
        return tuple(value for value in by_property for _ in range(n_depths))

    def resolve_depths(
        self,
        points: Points,
        depth: DepthColumns,
        depth_units: DepthUnits,
        profile: str | None,
        time: str | None,
        predictors: Sequence[str] = (),
    ) -> tuple["TargetDeclaration", Points]:
        """Find the layers that `points` hold, and return the declaration with them and one point for each profile.

        Rows that differ in their `profile`, their `time` or any of the columns `predictors` stay apart. Without
        layers, both are returned as they are.
        """
        if depth is None:
            return self, points
        layers = find_layers(points.table, depth, depth_units, [*self.properties, *predictors])
        values = read_target_values(points.table, self.properties, self.minima, self.nodata)
        if layers is None:
            self._refuse_undeclared_layers(points, values, profile, time, predictors)
            return self, points
        time_columns = [time] if time else []
        profile_columns = [profile] if profile else []
        places = number_places(points, [*time_columns, *predictors, *profile_columns])
        values_by_property = dict(zip(self.properties, values.T, strict=True))
        points, depths = one_row_per_profile(points, *layers, values_by_property, places)
        # Each property was checked over all its depths, and one depth's values alone could look like a code.
        return replace(self, depths=depths, nodata=False), points

    def _refuse_undeclared_layers(
        self, points: Points, values: np.ndarray, profile: str | None, time: str | None, predictors: Sequence[str]
    ) -> None:
        """Refuse a table without depth columns whose rows look like several layers of each site."""
        has_place = np.isfinite(points.x + points.y)
        places = number_places(points, predictors)[has_place]
        visits = number_places(points, [time, *predictors])[has_place] if time else places
        site_numberings = [places]
        if profile in points.table.columns and not predictors:
            # Each layer may have a GPS fix of its own.
            profile_numbers, _ = pd.factorize(as_text(points.table[profile]))
            site_numberings.append(profile_numbers[has_place])
        other_columns = points.table[has_place].drop(columns=[*self.properties, *predictors])
        refuse_pooled_layers(other_columns, values[has_place], site_numberings, visits)

    def normalise(self, observed: np.ndarray) -> np.ndarray:
        """Return a copy of `observed`, of shape (n_rows, n_targets), in the form in which each kind stores it.

        Each composition then sums to 100 and is free of zeros, or is NaN if one of its parts is.
        """
        normalised = observed.copy()
        n_rescaled = 0
        for kind in self.target_set.kinds:
            columns = list(kind.targets)
            normalised[:, columns], n_unusual = kind.normalise(observed[:, columns])
            n_rescaled += n_unusual
        if n_rescaled:
            logger.warning(
                "%d compositions were rescaled from a sum over %g%% off the usual.", n_rescaled, 100 * SUM_TOLERANCE
            )
        n_lost = np.sum(np.isnan(normalised) & ~np.isnan(observed))
        if n_lost:
            logger.warning("%d values count as not measured, since their composition lacks a part or is all 0.", n_lost)
        return normalised


def _by_name(choice: Any, names: Sequence[str], argument: str) -> dict[str, Any]:
    """Spell out an argument that is one value for all `names`, or a mapping for some. The others get None."""
    if not isinstance(choice, Mapping):
        return dict.fromkeys(names, choice)
    require_known(choice, names, f"target in {argument}:")
    return {name: choice.get(name) for name in names}


def _composition_parts(
    composition: CompositionChoice, names: Sequence[str], with_transform: Sequence[str]
) -> Sequence[str]:
    """Return those of `names` that are parts of a whole. The user gave a transform by name for `with_transform`."""
    if composition is None:
        return ()
    if isinstance(composition, str) and composition == "auto":
        texture = [name for name in names if name.lower() in TEXTURE and name not in with_transform]
        is_complete = sorted(name.lower() for name in texture) == sorted(TEXTURE)
        return texture if is_complete else ()
    parts = as_names(composition)
    require_known(parts, names, "target in composition:")
    require_unique(parts, "part", "Name each once.")
    if len(parts) == 1:
        raise ValueError(f"A composition needs two or more parts, not only {join_names(parts)}.")
    transformed_parts = [name for name in parts if name in with_transform]
    if transformed_parts:
        raise ValueError(
            f"{join_names(transformed_parts)} is modelled as a log-ratio of the composition. Take it out of transform."
        )
    return parts


def read_target_values(
    table: pd.DataFrame,
    targets: Sequence[str],
    minima: Sequence[float] | None = None,
    nodata: TableNodata = None,
    keyword: str = "target_nodata",
) -> np.ndarray:
    """Return the columns `targets` as numbers of shape (n_rows, n_targets), with NaN where nothing was measured.

    If `nodata` is None, a value that looks like a code is refused, unless it is at or below its target's minimum.
    `keyword` is the caller's name for `nodata`, for messages.
    """
    _require_target_columns(table, targets)
    values = np.column_stack([numeric_column(table, name, "target") for name in targets])
    values[~np.isfinite(values)] = np.nan
    if nodata is None:
        minima = minima or [-np.inf] * len(targets)
        for name, column, minimum in zip(targets, values.T, minima, strict=True):
            _refuse_undeclared_codes(table, name, column, minimum, keyword)
    elif nodata is not False:
        if np.asarray(nodata).dtype.kind not in "iuf":
            raise TypeError(f"{keyword} must be a number, a list of numbers or False, not {nodata!r}.")
        for code in np.ravel(nodata):
            # A fractional or huge code that was stored as float32 has other last digits.
            is_inexact = code % 1 != 0 or abs(code) > 1e15
            values[np.isclose(values, code, rtol=1e-6 if is_inexact else 0, atol=0)] = np.nan
    return values


def _require_target_columns(table: pd.DataFrame, targets: Sequence[str]) -> None:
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


def _refuse_undeclared_codes(table: pd.DataFrame, name: str, values: np.ndarray, minimum: float, keyword: str) -> None:
    codes = _find_codes(values[values > minimum])
    if not codes:
        return
    is_code = np.isin(values, codes)
    first_row = row_name(table, table.index[is_code][0])
    spellings = [format_code(code) for code in codes]
    argument = spellings[0] if len(codes) == 1 else f"[{', '.join(spellings)}]"
    alternative = "" if len(codes) == 1 else ", or name only the codes"
    raise ValueError(
        f"The target {name!r} holds {' and '.join(spellings)} in {is_code.sum()} rows, from {first_row}, which looks "
        f"like a code for 'not measured'. If it is, pass {keyword}={argument}, or leave those cells empty. "
        f"If it is a real measurement, keep it with {keyword}=False{alternative}."
    )


def _find_codes(values: np.ndarray) -> list[float]:
    """Return the values that are written like a code for "not measured", and stand apart from the others.

    >>> _find_codes(np.array([-9999, -8888, 3, 999, 700]))
    [-9999.0, -8888.0]
    """
    distinct = np.unique(values).astype(np.float64)
    extremes = np.union1d(distinct[:MAX_CODES], distinct[-MAX_CODES:]).tolist()
    usual = [value for value in extremes if _is_usual_code(value)]
    if not usual:
        return []
    suspects = [value for value in extremes if value in usual or re.fullmatch(COMPANION_CODE_PATTERN, f"{value:.7g}")]
    codes = undeclared_codes(values, suspects)
    return codes if set(codes) & set(usual) else []


def _is_usual_code(value: float) -> bool:
    return value in USUAL_CODES or abs(value) >= MIN_FILL_VALUE or bool(re.fullmatch(CODE_PATTERN, f"{value:.7g}"))
