"""The cube that a command's options describe."""

from argparse import Namespace
from collections.abc import Iterable

import xarray as xr

import xsoilcnn as xs
from xsoilcnn._checks import require_known
from xsoilcnn._storage import Location
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.rasters import path_of
from xsoilcnn.cube.sources import FOLDER_SUFFIXES


def names_a_table(sources: list[str]) -> bool:
    if len(sources) > 1 or path_of(sources[0]).suffix.lower() in {"", *FOLDER_SUFFIXES}:
        return False
    # A folder of rasters may have a dot in its name.
    return not any(path_of(name).suffix.lower() in FOLDER_SUFFIXES for name in Location(sources[0]).names())


def open_cube(options: Namespace, categorical: Iterable[str] = ()) -> xr.Dataset:
    by_layer = dict(options.nodata)
    nodata = one_nodata(options) if "" in by_layer else by_layer
    constants = dict(options.constant)
    if "" in constants:
        raise ValueError("--constant needs a name, as in depth=0.3.")
    classes = [name for name in dict.fromkeys([*options.categorical, *categorical]) if name not in constants]
    cube = xs.open_predictors(options.predictors, categorical=classes, nodata=nodata, like=options.like)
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


def one_nodata(options: Namespace) -> float:
    (layer, value), *others = options.nodata
    if layer or others:
        raise ValueError("Give --nodata once with a value for everything or, for rasters, once for each layer.")
    return value
