"""Converting a cube to Zarr once, so that maps can read it in tiles."""

from operator import itemgetter
from typing import Any

import numpy as np
import xarray as xr

from xsoilcnn._checks import listing, whole_number
from xsoilcnn._storage import Location, StorageOptions
from xsoilcnn._workers import Workers
from xsoilcnn.cube import stores
from xsoilcnn.cube.filling import Filling, fill, require_same_cube
from xsoilcnn.cube.frame import CRS_ATTRIBUTES
from xsoilcnn.cube.grid import Span
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.packing import STALE_ATTRIBUTES
from xsoilcnn.cube.predictors import HISTORY

# Layers are converted in groups, small enough that a row of tiles across the whole grid stays under this.
VALUES_PER_ROW = 2**26


def convert(
    cube: xr.Dataset,
    store: Any,
    *,
    chunks: int = 256,
    storage_options: StorageOptions = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Write the cube to a Zarr store in square chunks, resumably, and return it opened from there.

    Do this once for GeoTIFFs in strips, for resampled or derived layers, and for files on a slow disk. Each
    strip is decompressed once, and values are stored unpacked, as float32. Repeating the call finishes an
    interrupted conversion.
    """
    layers, location = Layers(cube), Location(store, storage_options)
    frame, side = layers.frame, whole_number("chunks", chunks)
    if slashed := [name for name in layers.names if "/" in name]:
        raise ValueError(f"Zarr cannot hold a variable whose name has a slash. Rename {listing(slashed)}.")
    template = _template(cube, layers)
    small = {
        str(name): str(template[name].values.tolist()) for name in template.data_vars if name not in layers.on_grid
    }
    record: dict[str, Any] = {
        "kind": "cube",
        "grid": frame.description,
        "list of layers": sorted(layers.names),
        "tile": [side, side],
    }
    record |= {"time axis": layers.time_labels(layers.names), "series or constant": small}
    graphs = {name: layers.graph_digest([name]) for name in layers.on_grid}
    settled = {"graphs": graphs, "layers per part": max(1, VALUES_PER_ROW // (side * layers.grid.columns))}
    record, state = stores.claim(location, record, settled)

    at_once = record["layers per part"]
    fillings: list[Filling] = []
    for steps in sorted({layers.steps([name]) for name in layers.on_grid}):
        alike = [name for name in sorted(layers.on_grid) if layers.steps([name]) == steps]
        for names in (alike[start : start + at_once] for start in range(0, len(alike), at_once)):
            own = stores.TileStore(
                location, frame, (side, side), steps, dict.fromkeys(names, 0), f"part{len(fillings)}"
            )
            fillings.append(Filling(layers, names, Span(0, 0, *layers.grid.shape), 0, _unchanged, own))
    workers = Workers(fillings, progress, durable=True)
    if state == "new":
        stores.begin(record, template, [filling.store for filling in fillings])
    done = [filling.store.finished() for filling in fillings]
    for part, filling in enumerate(fillings):
        is_known = all(record["graphs"][name] == graphs[name] for name in filling.names)
        require_same_cube(filling, workers, done[part], itemgetter(part), is_known)
    for part, filling in enumerate(fillings):
        fill(filling, workers, done[part], f"Converting part {part + 1} of {len(fillings)}", itemgetter(part))
    if state != "complete":
        stores.complete(location)
    return stores.open_store(location)


def _unchanged(block: np.ndarray, transform: object) -> np.ndarray:
    return block


def _template(cube: xr.Dataset, layers: Layers) -> xr.Dataset:
    """The result's layout, with the series and constants that have no grid and so are written at once."""
    variables = {}
    for name in layers.on_grid:
        attrs = {key: value for key, value in layers.attrs(name).items() if key not in {*STALE_ATTRIBUTES, HISTORY}}
        dims = {layers.time: layers.steps([name])} if layers.steps([name]) else {}
        dims |= dict(zip(layers.frame.dims, layers.grid.shape, strict=True))
        variables[name] = xr.Variable(list(dims), np.broadcast_to(np.float32("nan"), list(dims.values())), attrs)
    off_grid = [name for name, variable in cube.variables.items() if not set(variable.dims) & set(layers.frame.dims)]
    # The frame writes the CRS anew.
    others = cube[[name for name in off_grid if not CRS_ATTRIBUTES & set(cube[name].attrs)]]
    others = others.drop_vars("spatial_ref", errors="ignore").compute()
    template = layers.frame.dataset(variables).assign(others.data_vars).assign_coords(others.coords)
    attrs = {key: value for key, value in cube.attrs.items() if key not in STALE_ATTRIBUTES}
    return template[[name for name in cube if name in template]].assign_attrs(attrs)
