"""`from_table`: samples from predictors that were already extracted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_names, join_names, require_known, require_unique
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.cube.nodata import NodataSearch, holds
from xsoilcnn.cube.predictors import Predictor, code_of, find_missing
from xsoilcnn.samples.dataset import assemble
from xsoilcnn.samples.dates import time_column
from xsoilcnn.samples.declarations import Dummies, Names, declare_predictors, settle_types
from xsoilcnn.samples.depth_columns import DepthUnits
from xsoilcnn.samples.depths import DepthColumns, depth_names
from xsoilcnn.samples.placement import require_on_earth
from xsoilcnn.samples.points import read_points
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.samples.screening import Screening, quality_record
from xsoilcnn.samples.targets import Composition, Minimum, TableNodata, Targets, TransformChoice
from xsoilcnn.tables.cells import as_text, numeric_column
from xsoilcnn.tables.files import TableSource
from xsoilcnn.tables.names import require_column


def from_table(
    table: TableSource,
    target: Names,
    predictors: Names,
    *,
    x: str | None = None,
    y: str | None = None,
    crs: Any = None,
    categorical: Names = (),
    transform: TransformChoice = None,
    composition: Composition = "auto",
    depth: DepthColumns = "auto",
    depth_units: DepthUnits = None,
    profile: str | None = None,
    time: str | None = None,
    percentage: Names = (),
    dummy: Dummies = "auto",
    percentage_limits: tuple[float, float] = (0, 100),
    na_below: Mapping[str, float] | None = None,
    nodata: float | Mapping[str, float] | None = None,
    target_min: Minimum = None,
    target_nodata: TableNodata = None,
    units: str | Mapping[str, str] | None = None,
) -> xr.Dataset:
    """Make samples, with a window of one cell, from a table that holds the predictors.

    `predictors` names the columns to use. A categorical one may hold text. `time` names a column of dates,
    by default the one called date or time: readings of one place on different dates are separate
    observations. `nodata` is as in `open_predictors`, for the predictors' columns. The other parameters are
    those of ``cube.dsm.prepare``.

    Examples
    --------
    >>> table = pd.DataFrame({"x": [0, 1, 2], "y": 0, "ph": [5.5, None, 7], "rock": ["chalk", "sand", "clay"]})
    >>> samples = from_table(table, "ph", ["rock"], crs="EPSG:28992", categorical=["rock"])
    >>> samples.sizes["sample"], samples.dsm.dropped.reason.tolist()
    (2, ['missing target'])
    """
    targets = Targets.declared(target, transform, composition, units, target_min, target_nodata)
    names = as_names(predictors)
    points = read_points(table, x, y, crs, [*targets.properties, *names, time, *depth_names(depth)], profile)
    require_on_earth(points)
    for name in names:
        require_column(points.table, name, "predictor")
    require_unique(names, "predictor", "Name each once.")
    if not names:
        raise ValueError("predictors is empty. Name the columns to predict from.")
    if leaked := [name for name in names if name in targets.properties]:
        raise ValueError(f"{join_names(leaked)} is both a target and a predictor. Take it out of predictors.")
    targets, points = targets.by_depth(points, depth, depth_units, profile, time_column(points.table, time), names)
    screening = Screening(points, targets, profile)
    declared = declare_predictors(
        {name: {} for name in names},
        categorical=categorical,
        percentage=percentage,
        dummy=dummy,
        percentage_limits=percentage_limits,
        na_below=na_below,
    )
    described, exact = read_predictors(points.table, declared)
    with np.errstate(over="ignore"):
        values = exact.astype(np.float32)
    overrides = nodata if isinstance(nodata, Mapping) else dict.fromkeys(names, nodata)
    require_known(overrides, names, "predictor in nodata:")
    for predictor, column in zip(described, values.T, strict=True):
        _mask_nodata(predictor, column, overrides.get(predictor.name))
    missing = find_missing(values[screening.kept], described)
    screening.drop_incomplete(missing, described)
    screening.require_domain()

    centres = values[screening.kept]
    recipe = Recipe(
        targets.names,
        targets.each(targets.units),
        targets.each(targets.scales),
        (1,),
        settle_types(described, centres, dummy),
        points.crs.to_wkt(),
        profile=profile,
        time=time_column(points.table, time),
        options={"target_min": target_min},
        depths=targets.depths,
    )
    samples = assemble(centres[:, :, None, None], points, screening.observed, screening.kept, recipe, {})
    return samples.assign_attrs(screening.record() | quality_record(recipe.predictors, missing, centres))


def _mask_nodata(predictor: Predictor, column: np.ndarray, nodata: float | None) -> None:
    """Set a predictor's `nodata` to NaN, in place, and any undeclared nodata unless it is False."""
    if nodata is False or predictor.labels:
        return
    for code in () if nodata is None else np.ravel(nodata):
        column[holds(column, code)] = np.nan
    column[find_missing(column[:, None], [predictor])[:, 0]] = np.nan
    search = NodataSearch(f"Predictor {predictor.name!r}", f"nodata={{{predictor.name!r}: {{}}}}")
    if (undeclared := (search.for_classes() if predictor.type == "categorical" else search).find(column)) is not None:
        column[undeclared] = np.nan


def read_predictors(table: pd.DataFrame, declared: Sequence[Predictor]) -> tuple[tuple[Predictor, ...], np.ndarray]:
    """The predictors with any text classes noted, and their raw float64 (row, predictor) values."""
    described, columns = zip(*(_read_predictor(table, predictor) for predictor in declared), strict=True)
    return described, np.column_stack(columns)


def _read_predictor(table: pd.DataFrame, predictor: Predictor) -> tuple[Predictor, np.ndarray]:
    column = table[predictor.name]
    if column.dtype.kind == "b":
        return predictor, column.to_numpy(np.float64, na_value=np.nan)
    try:
        if not predictor.labels:
            return predictor, numeric_column(table, predictor.name, "predictor")
    except ValueError as error:
        if predictor.type != "categorical":
            raise ValueError(f"{error} If it holds classes, name it in categorical=.") from None
    text = as_text(column)
    labels = sorted(set(text) - {""})
    require_unique(
        map(str, map(code_of, labels)), "class code", f"Two classes of {predictor.name!r} clash: rename one."
    )
    letters = pd.Series(labels).str.casefold().str.strip(" .,;")
    if alike := np.array(labels)[letters.duplicated(keep=False)].tolist():
        warn_user(
            f"The classes {join_names(alike)} of {predictor.name!r} differ only in case or punctuation, and count as "
            "separate. If they are the same, spell them alike."
        )
    codes = text.map({label: code_of(label) for label in labels})
    return replace(predictor, labels=tuple(labels)), codes.to_numpy(np.float64)
