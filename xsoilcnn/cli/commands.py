"""What each command does, through the library."""

import io
import logging
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

import xarray as xr

import xsoilcnn as xs
from xsoilcnn._storage import Location
from xsoilcnn.cli.output import MODEL, REPORT, TIFFS, UNFINISHED, ZONES_TABLE, Output, as_csv, require_apart
from xsoilcnn.cube.extent import resolve_extent
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.rasters import path_of
from xsoilcnn.cube.sources import FOLDER_SUFFIXES
from xsoilcnn.cube.stores import STATE, OtherJobError
from xsoilcnn.training.catalogue import require_band_name

logger = logging.getLogger(__name__)

# As `fit`'s own, they hold out no test set.
DESIGNS: dict[str, Callable[[xr.Dataset], xs.Design]] = {
    "blocks": lambda cube: xs.SpatialCV(test_frac=0),
    "knndm": lambda cube: xs.KNNDM(cube, test_frac=0),
    "random": lambda cube: xs.RandomCV(test_frac=0),
}
FOR_PREPARE = ["crs", "x", "y", "transform", "units", "target_min", "profile", "time", "time_period"]
FOR_TRAIN = ["model", "tune_length", "n_seeds", "seeds", "random_state", "device"]
FOR_PREDICT = ["bands", "extent", "device", "probe"]
FOR_ZONES = ["variables", "depths", "log", "order_by", "n_components", "pca", "id"]


def fit(options: Namespace) -> None:
    output = Output.claimed(options, MODEL, REPORT)
    _fit(options, _open(options), output)
    output.finish()


def fit_and_map(options: Namespace) -> None:
    require_apart(options)
    output, cube = Output.claimed(options, MODEL, REPORT, TIFFS, UNFINISHED), _open(options)
    # A slip in the map's options should not cost the training.
    resolve_extent(Layers(cube).grid, options.extent)
    for band in options.bands or ():
        require_band_name(band)
    model = _fit(options, cube, output)
    try:
        _map(options, cube, model, output)
    except Exception as error:
        command = "xsoilcnn predict" + " --overwrite" * options.overwrite
        error.add_note(f"The model is saved, so go on with `{command}` and {output.folder / MODEL}.")
        raise


def predict(options: Namespace) -> None:
    require_apart(options)
    saved, out = Location(options.saved), Location(options.out)
    model = xs.load_model((saved / MODEL if MODEL in saved.names() else saved).place)
    cube = _open(options, model.categorical)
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
    settings, is_table = _given(options, FOR_ZONES), _is_table(options.predictors)
    if is_table and (options.categorical or options.like):
        raise ValueError("--categorical and --like are for rasters. Choose a table's columns with --variable.")
    if is_table and options.nodata:
        settings["nodata"] = _one_nodata(options)
    source = options.predictors[0] if is_table else _open(options)
    logger.info("Searching for zones")
    found, maps = xs.soil_zones(source, **settings), None
    output.save("zones.zip", found)
    output.write("report.txt", f"{found}\n".encode())
    output.show(found)
    if isinstance(source, xr.Dataset):
        output.export(maps := source.dsm.zones(found))
    else:
        output.write(ZONES_TABLE, as_csv(found.classification.join(found.posterior.add_prefix("posterior_"))))
    found.plot(maps).savefig(picture := io.BytesIO(), format="png")
    output.write("zones.png", picture.getvalue())
    output.finish()


def _is_table(sources: list[str]) -> bool:
    if len(sources) > 1 or path_of(sources[0]).suffix.lower() in {"", *FOLDER_SUFFIXES}:
        return False
    # A folder of rasters may have a dot in its name.
    return not any(path_of(name).suffix.lower() in FOLDER_SUFFIXES for name in Location(sources[0]).names())


def _open(options: Namespace, categorical: Iterable[str] = ()) -> xr.Dataset:
    by_layer = dict(options.nodata)
    nodata = _one_nodata(options) if "" in by_layer else by_layer
    classes = list(dict.fromkeys([*options.categorical, *categorical]))
    return xs.open_predictors(options.predictors, categorical=classes, nodata=nodata, like=options.like)


def _one_nodata(options: Namespace) -> float:
    (layer, value), *others = options.nodata
    if layer or others:
        raise ValueError("Give --nodata once with a value for everything or, for rasters, once for each layer.")
    return value


def _fit(options: Namespace, cube: xr.Dataset, output: Output) -> xs.Model:
    logger.info("Fitting a model on %d predictors", len(cube))
    settings = _given(options, FOR_PREPARE + FOR_TRAIN) | {"resampling": DESIGNS[options.resampling](cube)}
    model = cube.dsm.fit(options.points, options.target, progress=output.progress, **settings)
    output.save(MODEL, model)
    output.write(REPORT, model.report().encode())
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
    output.export(maps)
    store.remove()
    output.finish()


def _fill(options: Namespace, cube: xr.Dataset, model: xs.Model, store: Location) -> xr.Dataset:
    logger.info("Resuming the map in %s" if store.names() else "Mapping into %s", store)
    progress = False if options.quiet else None
    return cube.dsm.predict(model, store=store.place, progress=progress, **_given(options, FOR_PREDICT))


def _given(options: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The options that were set. The library has the defaults of the others."""
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}
