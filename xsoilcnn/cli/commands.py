"""What each command does."""

import io
import logging
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

import dask
import pandas as pd
import xarray as xr

import xsoilcnn as xs
from xsoilcnn._core.storage import Location
from xsoilcnn.api.model import fitted_model_of
from xsoilcnn.bands.catalogue import require_band_name
from xsoilcnn.cli.inputs import NO_NAME, is_table_source, open_cube, raster_nodata, select_dates, single_nodata
from xsoilcnn.cli.output import MODEL, TIFFS, UNFINISHED, ZONES_TABLE, Output, as_csv, require_out_apart_from_predictors
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import is_categorical
from xsoilcnn.cube.rasters import path_of
from xsoilcnn.cube.stores import STATE_ATTRIBUTE, OtherJobError
from xsoilcnn.ensemble.storage import fingerprint
from xsoilcnn.geo.extent import resolve_extent
from xsoilcnn.training.report import PICTURE_FILE, REPORT_FILE, report_files

logger = logging.getLogger(__name__)

DESIGNS: dict[str, Callable[[xr.Dataset], xs.Design]] = {
    "blocks": lambda cube: xs.SpatialCV(),
    "knndm": xs.MatchedCV,
    "random": lambda cube: xs.RandomCV(),
}
# The options that are passed on to each call, as keywords of the same name.
FOR_PREPARE = ["crs", "x", "y", "transform", "units", "target_min", "profile", "time", "depth", "composition"]
FOR_PREPARE += ["target_nodata", "depth_units"]
FOR_TRAIN = ["model", "tune_length", "n_seeds", "seeds", "random_state", "device"]
FOR_RASTERS = ["categorical", "continuous", "exclude", "constant", "like"]
FOR_PREDICT = ["bands", "extent", "device", "probe", "verify"]
FOR_ZONES = ["variables", "depths", "log", "order_by", "n_components", "pca", "id"]


def fit(options: Namespace) -> None:
    """Run ``xsoilcnn fit``."""
    output = Output.open(options, MODEL, REPORT_FILE, PICTURE_FILE)
    _fit_and_save(options, open_cube(options), output)
    output.finish()


def fit_and_map(options: Namespace) -> None:
    """Run ``xsoilcnn map``."""
    require_out_apart_from_predictors(options)
    output = Output.open(options, MODEL, REPORT_FILE, PICTURE_FILE, TIFFS, UNFINISHED)
    cube = open_cube(options)
    # A slip in the map's options should not cost the training.
    resolve_extent(Layers(cube).grid, options.extent)
    to_map = select_dates(cube, options.dates)
    for band in options.bands or ():
        require_band_name(band)
    model = _fit_and_save(options, cube, output)
    try:
        _map_to_tiffs(options, to_map, model, output)
    except Exception as error:
        command = "xsoilcnn predict --overwrite" if options.overwrite else "xsoilcnn predict"
        error.add_note(f"The model is saved, so go on with `{command}` and {output.folder / MODEL}.")
        raise


def predict(options: Namespace) -> None:
    """Run ``xsoilcnn predict``."""
    require_out_apart_from_predictors(options)
    out = Location(options.out)
    saved = Location(options.saved)
    if MODEL in saved.names():
        saved = saved / MODEL
    model = xs.load_model(saved.place)
    cube = select_dates(open_cube(options, model), options.dates)
    if path_of(options.out).suffix == ".zarr":
        _predict_to_store(options, cube, model, out)
        logger.info("Wrote %s", out)
        return
    # GeoTIFFs beside a complete store are those of an export that was cut short.
    store_attributes = (out / UNFINISHED).attributes() or {}
    was_exporting = store_attributes.get(STATE_ATTRIBUTE) == "complete"
    output = Output.open(options) if was_exporting else Output.open(options, TIFFS)
    _map_to_tiffs(options, cube, model, output)


def zones(options: Namespace) -> None:
    """Run ``xsoilcnn zones``."""
    require_out_apart_from_predictors(options)
    output = Output.open(options, "zones.zip", "zones.png", ZONES_TABLE, "report.txt", TIFFS)
    is_table = is_table_source(options.predictors)
    keywords = _zoning_keywords(options, is_table)
    source = options.predictors[0] if is_table else open_cube(options)
    logger.info("Searching for zones")
    zoning = xs.soil_zones(source, **keywords)
    output.save("zones.zip", zoning)
    output.write("report.txt", f"{zoning}\n".encode())
    output.show(zoning)

    maps = None
    if isinstance(source, xr.Dataset):
        maps = source.dsm.zones(zoning)
        output.export(maps)
    else:
        columns = [zoning.classification, zoning.places, zoning.posterior.add_prefix("posterior_")]
        output.write(ZONES_TABLE, as_csv(pd.concat(columns, axis=1)))
    picture = io.BytesIO()
    zoning.plot(maps).savefig(picture, format="png")
    output.write("zones.png", picture.getvalue())
    output.finish()


def _zoning_keywords(options: Namespace, is_table: bool) -> dict[str, Any]:
    keywords = _keywords(options, FOR_ZONES)
    if is_table:
        for name in FOR_RASTERS:
            if getattr(options, name):
                raise ValueError(f"--{name} is for rasters. Choose a table's columns with --variable.")
        if options.nodata:
            keywords["nodata"] = single_nodata(options)
    # --nodata False says that no value means missing, which soil_zones spells None.
    if dict(options.nodata).get(NO_NAME) is False:
        keywords["nodata"] = None
    return keywords


def _fit_and_save(options: Namespace, cube: xr.Dataset, output: Output) -> xs.Model:
    logger.info("Fitting a model on %d predictors", len(cube))
    training = _keywords(options, FOR_TRAIN) | {"resampling": DESIGNS[options.resampling](cube)}
    settings = _keywords(options, FOR_PREPARE)
    if options.pool_depths:
        settings["depth"] = None
    if options.from_table:
        classes = [str(name) for name in cube if name in options.categorical or is_categorical(cube[name].attrs)]
        samples = xs.from_table(
            options.points,
            options.target,
            list(map(str, cube)),
            categorical=classes,
            nodata=raster_nodata(options),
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


def _map_to_tiffs(options: Namespace, cube: xr.Dataset, model: xs.Model, output: Output) -> None:
    """Map into a store in the output folder, from which a stopped job resumes, and then export its bands."""
    store = output.folder / UNFINISHED
    try:
        maps = _predict_to_store(options, cube, model, store)
    except OtherJobError:
        if not options.overwrite:
            raise
        store.remove()
        maps = _predict_to_store(options, cube, model, store)
    if "aoa" in maps and not options.quiet:
        _log_coverage(maps.aoa)
    output.export(maps)
    if options.overwrite:
        output.remove_other_models_maps(fingerprint(fitted_model_of(model)))
    store.remove()
    output.finish()


def _log_coverage(aoa: xr.DataArray) -> None:
    n_mapped, n_inside = dask.compute(aoa.count().data, (aoa == 1).sum().data)
    logger.info(
        "%.0f%% of the cells are mapped, and %.0f%% of those lie in the area of applicability",
        100 * n_mapped / aoa.size,
        100 * n_inside / max(n_mapped, 1),
    )


def _predict_to_store(options: Namespace, cube: xr.Dataset, model: xs.Model, store: Location) -> xr.Dataset:
    logger.info("Resuming the map in %s" if store.names() else "Mapping into %s", store)
    progress = False if options.quiet else None
    return cube.dsm.predict(model, store=store.place, progress=progress, **_keywords(options, FOR_PREDICT))


def _keywords(options: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return those of the options `names` that were set. The library has the defaults of the others."""
    values = {name: getattr(options, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}
