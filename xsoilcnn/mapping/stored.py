"""A map written to a Zarr store, resumably."""

import hashlib
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from xsoilcnn._core.formats import digest
from xsoilcnn._core.storage import Location
from xsoilcnn._core.workers import Workers
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.bands.catalogue import describe
from xsoilcnn.cube import stores
from xsoilcnn.cube.blocks import read_block
from xsoilcnn.cube.tile_jobs import TileJob, fill, sound_tiles, tile_that_fits
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.storage import full_digest
from xsoilcnn.geo.grid import GridSlice
from xsoilcnn.mapping.probe import Probe, plan_probe, probe_note
from xsoilcnn.mapping.request import Request
from xsoilcnn.mapping.tile import predict_tile


def map_to_store(
    request: Request, ensemble: FittedModel | None, location: Location, probe: bool, verify: bool, progress: bool | None
) -> xr.Dataset:
    with stores.locked(location):
        _fill_store(request, ensemble, location, probe, verify, progress)
    return stores.open_store(location)


def _fill_store(
    request: Request, ensemble: FittedModel | None, location: Location, probe: bool, verify: bool, progress: bool | None
) -> None:
    layers, names, bands = request.layers, request.names, request.bands
    record: dict[str, Any] = {
        "kind": "map",
        "model": full_digest(ensemble) if ensemble else _applicability_digest(bands),
        "grid": layers.frame.description,
        "time axis": layers.time_labels(names),
        "extent": [request.span, bands.area and hashlib.sha256(bands.area.polygons.wkb).hexdigest()],
        "list of bands": [band.name for band in bands.bands],
        "weighting": [band.attrs.get("weighting") for band in bands.bands],
        "edge": request.edge,
        "precision": bands.hardware.precision,
    } | ({"tile": request.tile} if request.tile else {})
    record, state = stores.claim(location, record, {"tile": default_tile(request)})
    filling = tile_job_for(request, location, tuple(record["tile"]))
    workers = Workers(filling, progress, durable=True)

    is_laid_out = stores.is_laid_out([filling.store], state)
    done = sound_tiles(filling, workers, _itself, verify) if is_laid_out else np.zeros(filling.store.shape, bool)
    if state == "complete" and done.all():
        return
    planned = plan_probe(ensemble, layers, request.span) if ensemble and probe else "switched off"
    if ensemble and isinstance(planned, Probe):
        reads = [partial(_read_window, cell, ensemble.final.window) for cell in planned.cells.tolist()]
        planned(bands, np.array(workers.run(reads, "Probing", unit="profile")))
    if not is_laid_out:
        shape = (bands.n_planes, max(1, layers.steps(names)), *request.span[2:])
        template = request.dataset(np.broadcast_to(np.float32("nan"), shape))
        if ensemble:
            template = describe(ensemble, template).assign_attrs(probe=probe_note(planned))
        stores.begin(record, template, [filling.store], state)
        done = sound_tiles(filling, workers, _itself, verify)
    elif state == "complete":
        stores.reopen(location)
    fill(filling, workers, done, "Mapping", _itself)
    stores.complete(location)


def default_tile(request: Request) -> tuple[int, int]:
    side = tile_that_fits(request.depth, request.halo)
    return request.tile or (side, side)


def tile_job_for(request: Request, location: Location, tile: Any) -> TileJob:
    bands = request.bands
    planes = {band.name: len(band.planes) * (len(band.planes) > 1) for band in bands.bands}
    store = stores.TileStore(location, request.frame, tile, request.layers.steps(request.names), planes)
    function = partial(predict_tile, bands=bands, edge=request.edge)
    return TileJob(
        request.layers.only(request.names), request.names, request.span, request.halo, function, store, bands.area
    )


def _itself(filling: TileJob) -> TileJob:
    return filling


def _read_window(cell: list[int], window: int, filling: TileJob) -> np.ndarray:
    return read_block(filling.layers, filling.names, cell[0], GridSlice(cell[1], cell[2], 1, 1).grown(window // 2))


def _applicability_digest(bands: BandSet) -> str:
    core = bands.dissimilarity
    assert core is not None
    encoding = core.encoding
    channels = [(encoding.predictors[c.predictor].name, c.code, c.mean, c.scale) for c in encoding.channels]
    return digest(channels, core.reference, core.weights, core.train_di)
