"""What each command does, through the library's public calls."""

import io
import logging
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

import xarray as xr

import xsoilcnn as xs
from xsoilcnn._storage import Location
from xsoilcnn.cli.output import MODEL, REPORT, TIFFS, UNFINISHED, Output, as_csv
from xsoilcnn.cube.rasters import path_of
from xsoilcnn.cube.sources import FOLDER_SUFFIXES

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


def fit_and_map(options: Namespace) -> None:
    output, cube = Output.claimed(options, MODEL, REPORT, TIFFS, UNFINISHED), _open(options)
    model = _fit(options, cube, output)
    output.discard(UNFINISHED)
    try:
        _map(options, cube, model, output)
    except Exception as error:
        error.add_note(f"The model is saved, so go on with `xsoilcnn predict` and {output.folder / MODEL}.")
        raise


def predict(options: Namespace) -> None:
    saved = Location(options.saved)
    model = xs.load_model((saved / MODEL if MODEL in saved.names() else saved).place)
    cube = _open(options, model.categorical)
    if path_of(options.out).suffix == ".zarr":
        _fill(options, cube, model, Location(options.out))
        logger.info("Wrote %s", Location(options.out))
        return
    # The store is deleted last, so GeoTIFFs beside one are those of the call that was cut short.
    resumes = UNFINISHED in Location(options.out).names()
    _map(options, cube, model, Output.claimed(options, *([] if resumes else [TIFFS])))


def zones(options: Namespace) -> None:
    output = Output.claimed(options, "zones.zip", "zones.png", "zones.csv", "report.txt", TIFFS)
    (first, *others), settings = options.predictors, _given(options, FOR_ZONES)
    is_table = not others and path_of(first).suffix.lower() not in {"", *FOLDER_SUFFIXES}
    if is_table and options.nodata:
        settings["nodata"] = _one_nodata(options)
    source = first if is_table else _open(options)
    logger.info("Searching for zones")
    found, maps = xs.soil_zones(source, **settings), None
    found.save((output.folder / "zones.zip").place, overwrite=True)
    output.write("report.txt", f"{found}\n".encode())
    output.show(found)
    if isinstance(source, xr.Dataset):
        output.export(maps := source.dsm.zones(found))
    else:
        output.write("zones.csv", as_csv(found.classification.join(found.posterior.add_prefix("posterior_"))))
    found.plot(maps).savefig(picture := io.BytesIO(), format="png")
    output.write("zones.png", picture.getvalue())
    logger.info("Wrote the zones to %s", output.folder)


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
    model.save((output.folder / MODEL).place, overwrite=True)
    output.write(REPORT, model.report().encode())
    output.show(model)
    logger.info("Wrote %s and %s to %s", MODEL, REPORT, output.folder)
    return model


def _map(options: Namespace, cube: xr.Dataset, model: xs.Model, output: Output) -> None:
    output.export(_fill(options, cube, model, output.folder / UNFINISHED))
    output.discard(UNFINISHED)


def _fill(options: Namespace, cube: xr.Dataset, model: xs.Model, store: Location) -> xr.Dataset:
    logger.info("Resuming the map in %s" if store.names() else "Mapping into %s", store)
    progress = False if options.quiet else None
    return cube.dsm.predict(model, store=store.place, progress=progress, **_given(options, FOR_PREDICT))


def _given(options: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The options that were set. The library has the defaults of the others."""
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}
