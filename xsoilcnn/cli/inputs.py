"""Opening the cube that a command's options describe."""

from argparse import Namespace
from functools import partial

import xarray as xr

import xsoilcnn as xs
from xsoilcnn._core.checks import require_known
from xsoilcnn._core.storage import Location
from xsoilcnn.cube.discovery import RASTER_SUFFIXES, is_raster_name
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import is_categorical
from xsoilcnn.cube.rasters import path_of

# The layer's name in a --nodata or --constant that gave only a value.
NO_NAME = ""


def is_table_source(sources: list[str]) -> bool:
    """Tell whether the sources are one table, and not rasters."""
    if len(sources) > 1 or path_of(sources[0]).suffix.lower() in {"", *RASTER_SUFFIXES}:
        return False
    # A folder of rasters may have a dot in its name.
    return not any(map(is_raster_name, Location(sources[0]).names()))


def open_cube(options: Namespace, model: xs.Model | None = None) -> xr.Dataset:
    """Open the predictors. A `model` tells which of them are classes, and which are not."""
    constants = dict(options.constant)
    if NO_NAME in constants:
        raise ValueError("--constant needs a name, as in depth=0.3.")
    declared = dict.fromkeys([*options.categorical, *(model.categorical if model else ())])
    categorical = [name for name in declared if name not in constants]
    open_predictors = partial(
        xs.open_predictors,
        options.predictors,
        categorical=categorical,
        nodata=raster_nodata(options),
        like=options.like,
    )
    cube = open_predictors(continuous=options.continuous)
    if model:
        continuous = [name for name in model.predictors if name in cube and name not in categorical]
        with_legend = [name for name in continuous if is_categorical(cube[name].attrs)]
        if with_legend:
            cube = open_predictors(continuous=[*options.continuous, *with_legend])
    require_known(options.exclude, list(map(str, cube)), "layer in --exclude:")
    return cube.drop_vars(options.exclude).assign(constants)


def select_dates(cube: xr.Dataset, dates: list[str] | None) -> xr.Dataset:
    """Keep the time steps from the first of `dates` to the second, or all if there are no dates."""
    if dates is None:
        return cube
    time = Layers(cube).time
    if time not in cube.dims:
        raise ValueError("--dates was given, but no layer has time steps. Leave it out.")
    ends = map(float, dates) if cube[time].dtype.kind in "iuf" else dates
    selected = cube.sortby(time).sel({time: slice(*ends)})
    if not selected.sizes[time]:
        raise ValueError(f"No time step lies from {dates[0]} to {dates[1]}. Choose other --dates.")
    return selected


def raster_nodata(options: Namespace) -> float | dict[str, float]:
    """Return --nodata as one value for all layers, or as a value by layer."""
    by_layer = dict(options.nodata)
    return single_nodata(options) if NO_NAME in by_layer else by_layer


def single_nodata(options: Namespace) -> float:
    """Return --nodata, which must have been given once and without a name."""
    (layer, value), *others = options.nodata
    if layer or others:
        raise ValueError("Give --nodata once with a value for everything or, for rasters, once for each layer.")
    return value
