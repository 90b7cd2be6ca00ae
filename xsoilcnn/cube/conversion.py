"""Converting a cube to Zarr once, so that maps can read it in tiles."""

from operator import itemgetter
from typing import Any

import numpy as np
import xarray as xr

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.storage import Location, StorageOptions, array_names, with_array_names
from xsoilcnn._core.workers import Workers
from xsoilcnn.cube import stores
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.packing import STALE_ATTRIBUTES
from xsoilcnn.cube.predictors import HISTORY
from xsoilcnn.cube.tile_jobs import TileJob, fill, sound_tiles
from xsoilcnn.geo.coordinates import CRS_ATTRIBUTES
from xsoilcnn.geo.grid import GridSlice

# Layers are converted in groups, small enough that a row of tiles across the whole grid stays under this.
VALUES_PER_ROW = 2**26


def convert(
    cube: xr.Dataset,
    store: Any,
    *,
    chunks: int = 256,
    verify: bool = True,
    storage_options: StorageOptions = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Write the cube to a Zarr store in square chunks, resumably, and return it opened from there.

    Do this once for GeoTIFFs in strips, for resampled or derived layers, and for files on a slow disk. Each
    strip is decompressed once, and values are stored unpacked, as float32. Repeating the call finishes an
    interrupted conversion, and repairs lost chunks. `verify` is as in ``predict``.
    """
    location = Location(store, storage_options)
    side = as_integer("chunks", chunks)
    with stores.locked(location):
        _fill_store(cube, location, side, verify, progress)
    return stores.open_store(location)


def _fill_store(cube: xr.Dataset, location: Location, side: int, verify: bool, progress: bool | None) -> None:
    layers = Layers(cube)
    frame = layers.frame
    template = _template(cube, layers)
    small = {
        str(name): str(template[name].values.tolist()) for name in template.data_vars if name not in layers.on_grid
    }
    record: dict[str, Any] = {
        "kind": "cube",
        "grid": frame.description,
        "list of layers": sorted([*layers.names, *layers.ancillary]),
        "tile": [side, side],
    }
    record |= {"time axis": layers.time_labels(layers.names), "series or constant": small}
    settled = {
        "layers per part": max(1, VALUES_PER_ROW // (side * layers.grid.columns)),
        "array names": array_names(map(str, template.variables)),
    }
    record, state = stores.claim(location, record, settled)

    at_once = record["layers per part"]
    # Format version 1 stored every array under its variable's name.
    renamed = record.get("array names", {})
    fillings: list[TileJob] = []
    for steps in sorted({layers.steps([name]) for name in layers.on_grid}):
        alike = [name for name in sorted(layers.on_grid) if layers.steps([name]) == steps]
        for names in (alike[start : start + at_once] for start in range(0, len(alike), at_once)):
            planes = {renamed.get(name, name): 0 for name in names}
            tiles = stores.TileStore(location, frame, (side, side), steps, planes, f"part{len(fillings)}")
            fillings.append(TileJob(layers, names, GridSlice(0, 0, *layers.grid.shape), 0, _unchanged, tiles))
    workers = Workers(fillings, progress, durable=True)
    parts = [filling.store for filling in fillings]
    if not stores.is_laid_out(parts, state):
        stores.begin(record, with_array_names(template, renamed), parts, state)
        state = "unfinished"
    done = [sound_tiles(filling, workers, itemgetter(part), verify) for part, filling in enumerate(fillings)]
    if state == "complete" and not all(map(np.all, done)):
        stores.reopen(location)
        state = "unfinished"
    for part, filling in enumerate(fillings):
        fill(filling, workers, done[part], f"Converting part {part + 1} of {len(fillings)}", itemgetter(part))
    if state != "complete":
        stores.complete(location)


def _unchanged(block: np.ndarray, transform: object) -> np.ndarray:
    return block


def _template(cube: xr.Dataset, layers: Layers) -> xr.Dataset:
    """The result's layout, with the series and constants that have no grid and so are written at once."""
    variables = {}
    for name in layers.on_grid:
        stale = {*STALE_ATTRIBUTES, HISTORY} - {"ancillary_variables", "cell_measures"}
        attrs = {key: value for key, value in layers.attrs(name).items() if key not in stale}
        dims = {layers.time: layers.steps([name])} if layers.steps([name]) else {}
        dims |= dict(zip(layers.frame.dims, layers.grid.shape, strict=True))
        variables[name] = xr.Variable(list(dims), np.broadcast_to(np.float32("nan"), list(dims.values())), attrs)
    off_grid = [name for name, variable in cube.variables.items() if not set(variable.dims) & set(layers.frame.dims)]
    # The frame writes the CRS anew.
    others = cube[[name for name in off_grid if not CRS_ATTRIBUTES & set(cube[name].attrs)]]
    others = others.drop_vars("spatial_ref", errors="ignore").compute()
    # stackstac attaches Python objects, which Zarr cannot hold.
    objects = [name for name, coord in others.coords.items() if coord.dtype.kind == "O" and name not in others.dims]
    others = others.drop_vars(
        [name for name in objects if not all(isinstance(v, str) for v in others[name].values.flat)]
    )
    template = layers.frame.dataset(variables).assign(others.data_vars).assign_coords(others.coords)
    attrs = {key: value for key, value in cube.attrs.items() if key not in STALE_ATTRIBUTES}
    return template[[name for name in cube if name in template]].assign_attrs(attrs)
