"""What each command does, through the library."""

import io
import logging
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import dask
import pandas as pd
import xarray as xr

import xsoilcnn as xs
from xsoilcnn._core.checks import require_known
from xsoilcnn._core.storage import Location
from xsoilcnn.api.model import fitted_model_of
from xsoilcnn.bands.catalogue import require_band_name
from xsoilcnn.cli.output import MODEL, TIFFS, UNFINISHED, ZONES_TABLE, Output, as_csv, require_apart
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import is_categorical
from xsoilcnn.cube.rasters import path_of
from xsoilcnn.cube.sources import RASTER_SUFFIXES, is_raster_name
from xsoilcnn.cube.stores import STATE, OtherJobError
from xsoilcnn.ensemble.storage import fingerprint
from xsoilcnn.geo.extent import resolve_extent
from xsoilcnn.training.report import PICTURE, REPORT, report_files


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


logger = logging.getLogger(__name__)

DESIGNS: dict[str, Callable[[xr.Dataset], xs.Design]] = {
    "blocks": lambda cube: xs.SpatialCV(),
    "knndm": xs.KNNDM,
    "random": lambda cube: xs.RandomCV(),
}
FOR_PREPARE = ["crs", "x", "y", "transform", "units", "target_min", "profile", "time", "depth", "composition"]
FOR_PREPARE += ["target_nodata", "depth_units"]
FOR_TRAIN = ["model", "tune_length", "n_seeds", "seeds", "random_state", "device"]
FOR_RASTERS = ["categorical", "continuous", "exclude", "constant", "like"]
FOR_PREDICT = ["bands", "extent", "device", "probe", "verify"]
FOR_ZONES = ["variables", "depths", "log", "order_by", "n_components", "pca", "id"]


def fit(options: Namespace) -> None:
    output = Output.claimed(options, MODEL, REPORT, PICTURE)
    _fit(options, open_cube(options), output)
    output.finish()


def fit_and_map(options: Namespace) -> None:
    require_apart(options)
    output, cube = Output.claimed(options, MODEL, REPORT, PICTURE, TIFFS, UNFINISHED), open_cube(options)
    # A slip in the map's options should not cost the training.
    resolve_extent(Layers(cube).grid, options.extent)
    to_map = on_dates(cube, options.dates)
    for band in options.bands or ():
        require_band_name(band)
    model = _fit(options, cube, output)
    try:
        _map(options, to_map, model, output)
    except Exception as error:
        command = "xsoilcnn predict" + " --overwrite" * options.overwrite
        error.add_note(f"The model is saved, so go on with `{command}` and {output.folder / MODEL}.")
        raise


def predict(options: Namespace) -> None:
    require_apart(options)
    saved, out = Location(options.saved), Location(options.out)
    model = xs.load_model((saved / MODEL if MODEL in saved.names() else saved).place)
    cube = on_dates(open_cube(options, model), options.dates)
    if path_of(options.out).suffix == ".zarr":
        _fill(options, cube, model, out)
        logger.info("Wrote %s", out)
        return
    # GeoTIFFs beside a complete store are those of an export that was cut short.
    was_exporting = ((out / UNFINISHED).attributes() or {}).get(STATE) == "complete"
    _map(options, cube, model, Output.claimed(options, *([] if was_exporting else [TIFFS])))


def zones(options: Namespace) -> None:
    require_apart(options)
    output = Output.claimed(options, "zones.zip", "zones.png", ZONES_TABLE, "report.txt", TIFFS)
    settings, is_table = _given(options, FOR_ZONES), names_a_table(options.predictors)
    if is_table and (unfit := [name for name in FOR_RASTERS if getattr(options, name)]):
        raise ValueError(f"--{unfit[0]} is for rasters. Choose a table's columns with --variable.")
    if is_table and options.nodata:
        settings["nodata"] = one_nodata(options)
    if options.nodata and dict(options.nodata).get("") is False:
        settings["nodata"] = None
    source = options.predictors[0] if is_table else open_cube(options)
    logger.info("Searching for zones")
    found, maps = xs.soil_zones(source, **settings), None
    output.save("zones.zip", found)
    output.write("report.txt", f"{found}\n".encode())
    output.show(found)
    if isinstance(source, xr.Dataset):
        output.export(maps := source.dsm.zones(found))
    else:
        columns = found.classification, found.places, found.posterior.add_prefix("posterior_")
        output.write(ZONES_TABLE, as_csv(pd.concat(columns, axis=1)))
    found.plot(maps).savefig(picture := io.BytesIO(), format="png")
    output.write("zones.png", picture.getvalue())
    output.finish()


def _fit(options: Namespace, cube: xr.Dataset, output: Output) -> xs.Model:
    logger.info("Fitting a model on %d predictors", len(cube))
    training = _given(options, FOR_TRAIN) | {"resampling": DESIGNS[options.resampling](cube)}
    settings = _given(options, FOR_PREPARE)
    if options.pool_depths:
        settings["depth"] = None
    if options.from_table:
        classes = [str(name) for name in cube if name in options.categorical or is_categorical(cube[name].attrs)]
        samples = xs.from_table(
            options.points,
            options.target,
            list(map(str, cube)),
            categorical=classes,
            nodata=nodata_of(options),
            **settings,
        )
        model = samples.dsm.fit(progress=output.progress, **training)
    else:
        settings |= training | {"time_period": options.time_period}
        model = cube.dsm.fit(options.points, options.target, progress=output.progress, **settings)
    output.save(MODEL, model)
    for name, content in report_files(fitted_model_of(model)).items():
        output.write(name, content)
    output.show(model)
    return model


def _map(options: Namespace, cube: xr.Dataset, model: xs.Model, output: Output) -> None:
    store = output.folder / UNFINISHED
    try:
        maps = _fill(options, cube, model, store)
    except OtherJobError:
        if not options.overwrite:
            raise
        store.remove()
        maps = _fill(options, cube, model, store)
    if "aoa" in maps and not options.quiet:
        mapped, inside = dask.compute(maps.aoa.count().data, (maps.aoa == 1).sum().data)
        shares = 100 * mapped / maps.aoa.size, 100 * inside / max(mapped, 1)
        logger.info("%.0f%% of the cells are mapped, and %.0f%% of those lie in the area of applicability", *shares)
    output.export(maps)
    if options.overwrite:
        output.remove_other_models_maps(fingerprint(fitted_model_of(model)))
    store.remove()
    output.finish()


def _fill(options: Namespace, cube: xr.Dataset, model: xs.Model, store: Location) -> xr.Dataset:
    logger.info("Resuming the map in %s" if store.names() else "Mapping into %s", store)
    progress = False if options.quiet else None
    return cube.dsm.predict(model, store=store.place, progress=progress, **_given(options, FOR_PREDICT))


def _given(options: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The options that were set. The library has the defaults of the others."""
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}
