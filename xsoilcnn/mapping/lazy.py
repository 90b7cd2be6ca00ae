"""A map as a Dask graph."""

from functools import partial
from typing import Any

import dask
import dask.array as da
import xarray as xr

from xsoilcnn._core.workers import as_shared_task
from xsoilcnn.bands.catalogue import add_map_metadata
from xsoilcnn.cube.layers import chunks_with_rim
from xsoilcnn.cube.tiles import map_tiles
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.geo.grid import GridSlice
from xsoilcnn.mapping.probe import SWITCHED_OFF, Probe, describe_probe, plan_probe
from xsoilcnn.mapping.request import MapRequest
from xsoilcnn.mapping.tile import predict_tile
from xsoilcnn.samples.patches import Windows


def map_lazily(request: MapRequest, fitted: FittedModel | None = None, use_probe: bool = False) -> xr.Dataset:
    """Return the map as Dask arrays, without computing anything. `fitted` is None for a map of applicability alone."""
    # The part that is cut out of the cube has a rim of real neighbours, whose own tiles are never computed.
    rim = fitted.final.window // 2 if fitted else 0
    cutout = _cells_with_rim(request, rim)
    cutout_layers = request.layers.part(cutout, request.predictor_names)
    map_cells = request.extent.moved(-cutout.top, -cutout.left)

    coords = request.coords
    row_chunks, column_chunks = coords.chunks(request.tile_shape or request.layers.tile_shape(request.values_per_cell))
    chunks = (
        chunks_with_rim(row_chunks, map_cells.top, cutout.rows),
        chunks_with_rim(column_chunks, map_cells.left, cutout.columns),
    )
    stack = cutout_layers.stack(request.predictor_names, chunks)

    bands_task = as_shared_task(request.bands, "model")
    probe = plan_probe(fitted, request.layers, request.extent) if fitted and use_probe else SWITCHED_OFF
    if isinstance(probe, Probe):
        probed_cells = probe.cells - (0, cutout.top, cutout.left)
        windows = Windows(stack, probed_cells, 2 * rim + 1, cutout_layers.grid.wraps)
        # Tiles receive the model from the probe, so none can start before it has passed.
        bands_task = dask.delayed(partial(probe.check), name="probe")(bands_task, _as_one_task(windows.to_dask()))

    predict = partial(predict_tile, edge=request.edge)
    planes = map_tiles(predict, stack, cutout_layers.grid, request.halo, request.bands.n_planes, bands=bands_task)
    planes = coords.flip(planes[..., *map_cells.slices])
    maps = request.to_dataset(planes.swapaxes(0, 1))
    if not fitted:
        return maps
    return add_map_metadata(fitted, maps).assign_attrs(probe=describe_probe(probe))


def _cells_with_rim(request: MapRequest, rim: int) -> GridSlice:
    """Return the map's cells, and `rim` more on each side as far as the cube has them."""
    grid = request.layers.grid
    if (request.extent.rows, request.extent.columns) == grid.shape:
        return request.extent
    return grid.clip(request.extent.grown(rim))


def _as_one_task(array: da.Array) -> Any:
    """Return the whole array as one delayed value. Unoptimised, it shares its reads of the cube with the tiles."""
    return array.rechunk(-1).to_delayed(optimize_graph=False).item()
