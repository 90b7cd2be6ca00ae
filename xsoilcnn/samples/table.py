"""`from_table`: samples from predictors that were already extracted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_names, join_names, require_known, require_unique
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.cube.nodata import NodataSearch, equals_code
from xsoilcnn.cube.predictors import Predictor, find_missing, label_code
from xsoilcnn.samples.dataset import assemble_samples
from xsoilcnn.samples.dates import time_column
from xsoilcnn.samples.declarations import Dummies, Names, declare_predictors, settle_types
from xsoilcnn.samples.depth_columns import DepthUnits
from xsoilcnn.samples.depths import DepthColumns, depth_names
from xsoilcnn.samples.placement import require_on_earth
from xsoilcnn.samples.points import read_points
from xsoilcnn.samples.recipe import make_recipe
from xsoilcnn.samples.screening import Screening, quality_attrs
from xsoilcnn.samples.targets import CompositionChoice, MinimumChoice, TableNodata, TargetDeclaration, TransformChoice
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
    composition: CompositionChoice = "auto",
    depth: DepthColumns = "auto",
    depth_units: DepthUnits = None,
    profile: str | None = None,
    time: str | None = None,
    percentage: Names = (),
    dummy: Dummies = "auto",
    percentage_limits: tuple[float, float] = (0, 100),
    na_below: Mapping[str, float] | None = None,
    nodata: float | Mapping[str, float] | None = None,
    target_min: MinimumChoice = None,
    target_nodata: TableNodata = None,
    units: str | Mapping[str, str] | None = None,
) -> xr.Dataset:
    """Make samples, with a window of one cell, from a table that holds the predictors.

    Parameters
    ----------
    table : GeoDataFrame, DataFrame, str or path
        The observations with their predictors, or the path or URL of a CSV, Excel, Parquet or vector file of them.
    target : str or list of str
        The column to model, or several. With several, a row needs at least one.
    predictors : str or list of str
        The columns to predict from.
    x, y : str, optional
        The coordinate columns. By default the geometry, or columns with the usual names.
    crs : str, int or CRS, optional
        The CRS of the points, where they have no geometry that gives it.
    categorical : str or list of str, default ()
        The predictors that hold classes, as codes or as text. Each is a name, or a regular expression for whole names.
    transform : {None, "log", "log1p"} or dict, default None
        The scale to model on, or a mapping by target. Results come back in native units.
    composition : "auto", list of str or None, default "auto"
        Targets that are parts of a whole, and are modelled as log-ratios. By default, targets called sand, silt and
        clay. None models each by itself.
    depth : "auto", (str, str) or None, default "auto"
        The columns of each row's top and bottom, as in ``cube.dsm.prepare``. None pools all depths.
    depth_units : {"cm", "m", "dm", "mm", "in", "ft"}, optional
        The units of the depths. By default cm, and depths whose names or sizes suggest another unit are refused.
    profile : str, optional
        A column of profile ids. Rows of one profile are never split by a fold.
    time : str, optional
        The column of dates; by default, the one called date or time. Readings of one place on different dates are
        separate observations.
    percentage : str or list of str, default ()
        The predictors that hold percentages, named as for `categorical`.
    dummy : "auto" or list of str, default "auto"
        The predictors that are 0 or 1. By default, those that are 0 or 1 in every row.
    percentage_limits : (float, float), default (0, 100)
        The range that percentages are clipped to.
    na_below : dict, optional
        Per name or regular expression, a value at or below which the predictor is missing.
    nodata : float, False or dict, optional
        The predictors' code for missing values, or a mapping by predictor, as in `open_predictors`. False says that
        there is none. By default, usual codes such as -9999 are recognised.
    target_min : float or dict, optional
        Targets at or below it count as not measured. It may be a mapping by target. A composition keeps its zeros.
    target_nodata : float, list of float or False, optional
        The code, or all the codes, for "not measured"; False if there are none. By default, a target that looks like
        one, such as -9999, is refused.
    units : str or dict, optional
        The target's units, or a mapping for several targets. They label the map.

    Returns
    -------
    xarray.Dataset
        Samples, laid out as those of ``cube.dsm.prepare``. ``samples.dsm.dropped`` lists the rows that were lost.

    Examples
    --------
    >>> table = pd.DataFrame({"x": [0, 1, 2], "y": 0, "ph": [5.5, None, 7], "rock": ["chalk", "sand", "clay"]})
    >>> samples = from_table(table, "ph", ["rock"], crs="EPSG:28992", categorical=["rock"])
    >>> samples.sizes["sample"], samples.dsm.dropped.reason.tolist()
    (2, ['missing target'])
    """
    targets = TargetDeclaration.from_arguments(target, transform, composition, units, target_min, target_nodata)
    names = as_names(predictors)
    points = read_points(table, x, y, crs, [*targets.properties, *names, time, *depth_names(depth)], profile)
    require_on_earth(points)
    _require_predictor_columns(points.table, names, targets.properties)
    targets, points = targets.resolve_depths(
        points, depth, depth_units, profile, time_column(points.table, time), names
    )
    screening = Screening(points, targets, profile)

    declared = declare_predictors(
        {name: {} for name in names},
        categorical=categorical,
        percentage=percentage,
        dummy=dummy,
        percentage_limits=percentage_limits,
        na_below=na_below,
    )
    labelled, values = read_predictors(points.table, declared)
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    nodata_by_name = nodata if isinstance(nodata, Mapping) else dict.fromkeys(names, nodata)
    require_known(nodata_by_name, names, "predictor in nodata:")
    for predictor, column in zip(labelled, values.T, strict=True):
        _mask_nodata(predictor, column, nodata_by_name.get(predictor.name))
    is_missing = find_missing(values[screening.is_kept], labelled)
    screening.drop_incomplete(is_missing, labelled)
    screening.require_domain()

    centres = values[screening.is_kept]
    recipe = make_recipe(
        targets,
        settle_types(labelled, centres, dummy),
        points.crs,
        windows=(1,),
        profile=profile,
        time=time_column(points.table, time),
        options={"target_min": target_min},
    )
    samples = assemble_samples(centres[:, :, None, None], points, screening.observed, screening.is_kept, recipe, {})
    return samples.assign_attrs(screening.dropped_attrs() | quality_attrs(recipe.predictors, is_missing, centres))


def read_predictors(table: pd.DataFrame, declared: Sequence[Predictor]) -> tuple[tuple[Predictor, ...], np.ndarray]:
    """Read the predictors' columns.

    Return the predictors with the labels of any text classes, and raw float64 values of shape (n_rows, n_predictors).
    """
    predictors = []
    columns = []
    for predictor in declared:
        column = _read_numbers(table, predictor)
        if column is None:
            predictor, column = _read_text_classes(table, predictor)
        predictors.append(predictor)
        columns.append(column)
    return tuple(predictors), np.column_stack(columns)


def _require_predictor_columns(table: pd.DataFrame, names: Sequence[str], targets: Sequence[str]) -> None:
    for name in names:
        require_column(table, name, "predictor")
    require_unique(names, "predictor", "Name each once.")
    if not names:
        raise ValueError("predictors is empty. Name the columns to predict from.")
    leaked = [name for name in names if name in targets]
    if leaked:
        raise ValueError(f"{join_names(leaked)} is both a target and a predictor. Take it out of predictors.")


def _read_numbers(table: pd.DataFrame, predictor: Predictor) -> np.ndarray | None:
    """Return a predictor's column as numbers, or None if it holds classes as text."""
    column = table[predictor.name]
    if column.dtype.kind == "b":
        return column.to_numpy(np.float64, na_value=np.nan)
    if predictor.labels:
        return None
    try:
        return numeric_column(table, predictor.name, "predictor")
    except ValueError as error:
        if predictor.type == "categorical":
            return None
        raise ValueError(f"{error} If it holds classes, name it in categorical=.") from None


def _read_text_classes(table: pd.DataFrame, predictor: Predictor) -> tuple[Predictor, np.ndarray]:
    """Return the predictor with the labels that its column holds, and the column as their codes."""
    text = as_text(table[predictor.name])
    labels = sorted(set(text) - {""})
    codes = {label: label_code(label) for label in labels}
    require_unique(map(str, codes.values()), "class code", f"Two classes of {predictor.name!r} clash: rename one.")
    simplified = pd.Series(labels).str.casefold().str.strip(" .,;")
    alike = np.array(labels)[simplified.duplicated(keep=False)].tolist()
    if alike:
        warn_user(
            f"The classes {join_names(alike)} of {predictor.name!r} differ only in case or punctuation, and count as "
            "separate. If they are the same, spell them alike."
        )
    return replace(predictor, labels=tuple(labels)), text.map(codes).to_numpy(np.float64)


def _mask_nodata(predictor: Predictor, column: np.ndarray, nodata: float | None) -> None:
    """Set a predictor's `nodata` to NaN in place, and any undeclared nodata too, unless `nodata` is False."""
    if nodata is False or predictor.labels:
        return
    if nodata is not None:
        for code in np.ravel(nodata):
            column[equals_code(column, code)] = np.nan
    column[find_missing(column[:, None], [predictor])[:, 0]] = np.nan

    search = NodataSearch(f"Predictor {predictor.name!r}", f"nodata={{{predictor.name!r}: {{}}}}")
    if predictor.type == "categorical":
        search = search.for_classes()
    is_undeclared = search.find(column)
    if is_undeclared is not None:
        column[is_undeclared] = np.nan
