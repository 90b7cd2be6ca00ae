"""A map that is written to a Zarr store tile by tile, so that an interrupted call can be resumed."""

import hashlib
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from xsoilcnn._core.formats import digest
from xsoilcnn._core.storage import Location
from xsoilcnn._core.workers import Workers
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.bands.catalogue import add_map_metadata
from xsoilcnn.cube import stores
from xsoilcnn.cube.blocks import read_block
from xsoilcnn.cube.tile_jobs import TileJob, find_intact_tiles, tile_that_fits, write_missing_tiles
from xsoilcnn.cube.tile_store import TileStore
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.storage import full_digest
from xsoilcnn.geo.grid import GridSlice
from xsoilcnn.mapping.probe import SWITCHED_OFF, Probe, SkippedProbe, describe_probe, plan_probe
from xsoilcnn.mapping.request import MapRequest
from xsoilcnn.mapping.tile import predict_tile


def map_to_store(
    request: MapRequest,
    fitted: FittedModel | None,
    location: Location,
    use_probe: bool,
    verify: bool,
    progress: bool | None,
) -> xr.Dataset:
    """Write the tiles that the store lacks, and open it. `fitted` is None for a map of applicability alone."""
    with stores.lock_store(location):
        _write_store(request, fitted, location, use_probe, verify, progress)
    return stores.open_store(location)


def store_tile_shape(request: MapRequest) -> tuple[int, int]:
    """Return the user's tile shape, or else a square that fits a task's memory."""
    side = tile_that_fits(request.values_per_cell, request.halo)
    return request.tile_shape or (side, side)


def make_tile_job(request: MapRequest, location: Location, tile_shape: tuple[int, int]) -> TileJob:
    """Return the job that writes the requested map to `location`."""
    # A band with one plane has no axis for targets.
    n_outputs = {band.name: len(band.planes) if len(band.planes) > 1 else None for band in request.bands.bands}
    return TileJob(
        request.layers.select(request.predictor_names),
        request.predictor_names,
        request.extent,
        halo=request.halo,
        function=partial(predict_tile, bands=request.bands, edge=request.edge),
        store=TileStore(location, request.coords, tile_shape, request.n_steps, n_outputs),
        area=request.bands.area,
    )


def _write_store(
    request: MapRequest,
    fitted: FittedModel | None,
    location: Location,
    use_probe: bool,
    verify: bool,
    progress: bool | None,
) -> None:
    """Begin, resume or repair the store. Nothing is written until the cube has passed every check."""
    record, state = stores.match_record(location, _map_record(request, fitted), {"tile": store_tile_shape(request)})
    job = make_tile_job(request, location, tuple(record["tile"]))
    workers = Workers(job, progress, durable=True)

    is_laid_out = stores.is_laid_out([job.store], state)
    is_done = np.zeros(job.store.shape, bool)
    if is_laid_out:
        is_done = find_intact_tiles(job, workers, verify)
    was_complete = state == "complete"
    if was_complete and is_done.all():
        return

    probe = plan_probe(fitted, request.layers, request.extent) if fitted and use_probe else SWITCHED_OFF
    if fitted and isinstance(probe, Probe):
        reads = [partial(_read_patch, cell, fitted.final.window) for cell in probe.cells.tolist()]
        patches = workers.run(reads, "Probing", unit="profile")
        probe.check(request.bands, np.array(patches))

    if not is_laid_out:
        # The store is new, or has lost an array.
        stores.lay_out_store(record, _blank_map(request, fitted, probe), [job.store], state)
        # A store whose layout was repaired keeps the tiles that it had.
        is_done = find_intact_tiles(job, workers, verify)
    elif was_complete:
        # It has lost some tiles, and must not pass for whole until they are made again.
        stores.mark_unfinished(location)
    write_missing_tiles(job, workers, is_done, "Mapping")
    stores.mark_complete(location)


def _map_record(request: MapRequest, fitted: FittedModel | None) -> dict[str, Any]:
    """Return what a later call must repeat to resume the store. The keys are stored, and shown in errors."""
    bands = request.bands
    area_digest = hashlib.sha256(bands.area.polygons.wkb).hexdigest() if bands.area else None
    record: dict[str, Any] = {
        "kind": "map",
        "model": full_digest(fitted) if fitted else _applicability_digest(bands),
        "grid": request.layers.coords.fingerprint,
        "time axis": request.layers.time_labels(request.predictor_names),
        "extent": [request.extent, area_digest],
        "list of bands": [band.name for band in bands.bands],
        "weighting": [band.attrs.get("weighting") for band in bands.bands],
        "edge": request.edge,
        "precision": bands.hardware.precision,
    }
    if request.tile_shape:
        record["tile"] = request.tile_shape
    return record


def _applicability_digest(bands: BandSet) -> str:
    """Return the digest that takes the place of the model's in a map of applicability alone."""
    dissimilarity = bands.dissimilarity
    assert dissimilarity is not None
    encoding = dissimilarity.encoding
    channels = [
        (encoding.predictors[channel.predictor].name, channel.code, channel.mean, channel.scale)
        for channel in encoding.channels
    ]
    return digest(channels, dissimilarity.reference, dissimilarity.weights, dissimilarity.train_di)


def _blank_map(request: MapRequest, fitted: FittedModel | None, probe: Probe | SkippedProbe) -> xr.Dataset:
    """Return the map's layout and attributes, with NaN values that take no memory."""
    shape = (request.bands.n_planes, max(1, request.n_steps), request.extent.rows, request.extent.columns)
    blank = request.to_dataset(np.broadcast_to(np.float32("nan"), shape))
    if not fitted:
        return blank
    return add_map_metadata(fitted, blank).assign_attrs(probe=describe_probe(probe))


def _read_patch(cell: list[int], window: int, job: TileJob) -> np.ndarray:
    """Read the raw values in the window around one cell."""
    step, row, column = cell
    return read_block(job.layers, job.names, step, GridSlice(row, column, 1, 1).grown(window // 2))
