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
from xsoilcnn.cube.predictors import HISTORY_KEY
from xsoilcnn.cube.tile_jobs import TileJob, find_intact_tiles, write_missing_tiles
from xsoilcnn.cube.tile_store import TileStore
from xsoilcnn.geo.coordinates import CRS_ATTRIBUTES
from xsoilcnn.geo.grid import GridSlice

# Layers are converted in parts, small enough that a row of tiles across the whole grid has at most so many values.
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
    """Write the cube to a Zarr store in square chunks, and return it opened from there.

    Do this once for GeoTIFFs in strips, for resampled or derived layers, and for files on a slow disk. Each
    strip is decompressed once, and values are stored unpacked, as float32. Repeating the call finishes an
    interrupted conversion, and repairs lost chunks.

    Parameters
    ----------
    store : str, path or Zarr store
        A local folder, a URL or a store object. It must be empty, or hold a conversion of the same cube.
    chunks : int, default 256
        The side of a chunk, in cells.
    verify : bool, default True
        When the store already holds tiles, check all of them against the cube and for damage.
        If False, only a few are checked.
    storage_options : dict, optional
        fsspec's options for a URL, such as credentials.
    progress : bool, optional
        Whether to show progress bars. By default, they show in a terminal or a notebook.

    Returns
    -------
    xarray.Dataset
        The same cube, read lazily from the store.

    Examples
    --------
    >>> import tempfile
    >>> import xsoilcnn as xs
    >>> cube = xs.example_landscape().cube[["clay"]]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     converted = cube.dsm.convert(folder, chunks=64)
    >>> converted.clay.data.chunksize
    (64, 64)
    """
    location = Location(store, storage_options)
    side = as_integer("chunks", chunks)
    with stores.lock_store(location):
        _fill_store(cube, location, side, verify, progress)
    return stores.open_store(location)


def _fill_store(cube: xr.Dataset, location: Location, side: int, verify: bool, progress: bool | None) -> None:
    """Create the store if need be, and write the tiles that it lacks."""
    layers = Layers(cube)
    template = _make_template(cube, layers)
    defaults = {
        "layers per part": max(1, VALUES_PER_ROW // (side * layers.grid.columns)),
        "array names": array_names(str(name) for name in template.variables),
    }
    record, state = stores.match_record(location, _describe_job(layers, template, side), defaults)
    # Format version 1 stored every array under its variable's name.
    renamed = record.get("array names", {})
    jobs = _plan_jobs(layers, location, side, record["layers per part"], renamed)

    tile_stores = [job.store for job in jobs]
    if not stores.is_laid_out(tile_stores, state):
        stores.lay_out_store(record, with_array_names(template, renamed), tile_stores, state)
        state = "unfinished"

    # The workers share the list of jobs, and `itemgetter(part)` finds one in it.
    workers = Workers(jobs, progress, durable=True)
    is_done = [find_intact_tiles(job, workers, verify, itemgetter(part)) for part, job in enumerate(jobs)]
    if state == "complete" and not all(mask.all() for mask in is_done):
        stores.mark_unfinished(location)
        state = "unfinished"
    for part, job in enumerate(jobs):
        write_missing_tiles(job, workers, is_done[part], f"Converting part {part + 1} of {len(jobs)}", itemgetter(part))
    if state != "complete":
        stores.mark_complete(location)


def _describe_job(layers: Layers, template: xr.Dataset, side: int) -> dict[str, Any]:
    """Return the fields of the store's record that a call must share in order to resume it."""
    off_grid = [name for name in template.data_vars if name not in layers.on_grid]
    return {
        "kind": "cube",
        "grid": layers.coords.fingerprint,
        "list of layers": sorted([*layers.names, *layers.ancillary]),
        "tile": [side, side],
        "time axis": layers.time_labels(layers.names),
        "series or constant": {str(name): str(template[name].values.tolist()) for name in off_grid},
    }


def _plan_jobs(
    layers: Layers, location: Location, side: int, layers_per_part: int, renamed: dict[str, str]
) -> list[TileJob]:
    """Return one job for each part: a few layers that have the same number of time steps."""
    whole_grid = GridSlice(0, 0, *layers.grid.shape)
    names_by_n_steps: dict[int, list[str]] = {}
    for name in sorted(layers.on_grid):
        names_by_n_steps.setdefault(layers.count_steps([name]), []).append(name)
    jobs: list[TileJob] = []
    for n_steps, all_names in sorted(names_by_n_steps.items()):
        for start in range(0, len(all_names), layers_per_part):
            names = all_names[start : start + layers_per_part]
            n_outputs = dict.fromkeys(renamed.get(name, name) for name in names)
            store = TileStore(location, layers.coords, (side, side), n_steps, n_outputs, marks_name=f"part{len(jobs)}")
            jobs.append(TileJob(layers, names, whole_grid, halo=0, function=_unchanged, store=store))
    return jobs


def _unchanged(block: np.ndarray, transform: object) -> np.ndarray:
    return block


def _make_template(cube: xr.Dataset, layers: Layers) -> xr.Dataset:
    """Return the store's layout: placeholders for the layers on the grid, and the values of all else."""
    placeholders = {name: _placeholder(layers, name) for name in layers.on_grid}
    off_grid = _load_off_grid(cube, layers)
    template = layers.coords.dataset(placeholders).assign(off_grid.data_vars).assign_coords(off_grid.coords)
    in_cube_order = [name for name in cube if name in template]
    attrs = {key: value for key, value in cube.attrs.items() if key not in STALE_ATTRIBUTES}
    return template[in_cube_order].assign_attrs(attrs)


def _placeholder(layers: Layers, name: str) -> xr.Variable:
    """Return a variable with a layer's stored dimensions and attributes, whose values take no memory."""
    # The variables that these two attributes name are converted too.
    stale = {*STALE_ATTRIBUTES, HISTORY_KEY} - {"ancillary_variables", "cell_measures"}
    attrs = {key: value for key, value in layers.attrs(name).items() if key not in stale}
    n_steps = layers.count_steps([name])
    sizes = {layers.time: n_steps} if n_steps else {}
    sizes |= dict(zip(layers.coords.dims, layers.grid.shape, strict=True))
    values = np.broadcast_to(np.float32("nan"), list(sizes.values()))
    return xr.Variable(list(sizes), values, attrs)


def _load_off_grid(cube: xr.Dataset, layers: Layers) -> xr.Dataset:
    """Load the series, constants and coordinates that have no x or y axis, as far as Zarr can hold them."""
    names = []
    for name, variable in cube.variables.items():
        is_on_grid = any(dim in layers.coords.dims for dim in variable.dims)
        # The template has its own variable for the CRS.
        is_crs = any(key in variable.attrs for key in CRS_ATTRIBUTES)
        if not is_on_grid and not is_crs:
            names.append(name)
    off_grid = cube[names].drop_vars("spatial_ref", errors="ignore").compute()
    # stackstac attaches coordinates of Python objects.
    auxiliary_coords = [name for name in off_grid.coords if name not in off_grid.dims]
    return off_grid.drop_vars([name for name in auxiliary_coords if _holds_python_objects(off_grid[name])])


def _holds_python_objects(coord: xr.DataArray) -> bool:
    """Return whether a coordinate holds objects other than strings."""
    return coord.dtype.kind == "O" and not all(isinstance(value, str) for value in coord.values.flat)
