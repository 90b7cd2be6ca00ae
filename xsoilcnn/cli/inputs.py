"""The cube that a command's options describe."""

from argparse import Namespace
from functools import partial

import xarray as xr

import xsoilcnn as xs
from xsoilcnn._checks import require_known
from xsoilcnn._storage import Location
from xsoilcnn.cube.folders import RASTER_SUFFIXES, is_raster_name
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import is_categorical
from xsoilcnn.cube.rasters import path_of


def names_a_table(sources: list[str]) -> bool:
    if len(sources) > 1 or path_of(sources[0]).suffix.lower() in {"", *RASTER_SUFFIXES}:
        return False
    # A folder of rasters may have a dot in its name.
    return not any(map(is_raster_name, Location(sources[0]).names()))


def open_cube(options: Namespace, model: xs.Model | None = None) -> xr.Dataset:
    """The cube of the options. A `model` tells which of its predictors are classes, and which are not."""
    constants = dict(options.constant)
    if "" in constants:
        raise ValueError("--constant needs a name, as in depth=0.3.")
    known_classes = model.categorical if model else ()
    classes = [name for name in dict.fromkeys([*options.categorical, *known_classes]) if name not in constants]
    opening = partial(
        xs.open_predictors, options.predictors, categorical=classes, nodata=nodata_of(options), like=options.like
    )
    cube = opening(continuous=options.continuous)
    measured = [name for name in (model.predictors if model else ()) if name in cube and name not in classes]
    if with_legend := [name for name in measured if is_categorical(cube[name].attrs)]:
        cube = opening(continuous=[*options.continuous, *with_legend])
    require_known(options.exclude, list(map(str, cube)), "layer in --exclude:")
    return cube.drop_vars(options.exclude).assign(constants)


def on_dates(cube: xr.Dataset, dates: list[str] | None) -> xr.Dataset:
    if dates is None:
        return cube
    if (time := Layers(cube).time) not in cube.dims:
        raise ValueError("--dates was given, but no layer has time steps. Leave it out.")
    ends = map(float, dates) if cube[time].dtype.kind in "iuf" else dates
    chosen = cube.sortby(time).sel({time: slice(*ends)})
    if not chosen.sizes[time]:
        raise ValueError(f"No time step lies from {dates[0]} to {dates[1]}. Choose other --dates.")
    return chosen


def nodata_of(options: Namespace) -> float | dict[str, float]:
    by_layer = dict(options.nodata)
    return one_nodata(options) if "" in by_layer else by_layer


def one_nodata(options: Namespace) -> float:
    (layer, value), *others = options.nodata
    if layer or others:
        raise ValueError("Give --nodata once with a value for everything or, for rasters, once for each layer.")
    return value
