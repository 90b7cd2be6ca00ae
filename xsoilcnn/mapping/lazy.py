"""A map as a Dask graph."""

from functools import partial

import dask
import xarray as xr

from xsoilcnn._core.workers import as_one_key
from xsoilcnn.bands.catalogue import describe
from xsoilcnn.cube.layers import chunks_with_rim
from xsoilcnn.cube.tiles import map_tiles
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.mapping.probe import Probe, plan_probe, probe_note
from xsoilcnn.mapping.request import Request
from xsoilcnn.mapping.tile import predict_tile
from xsoilcnn.samples.patches import Windows


def map_lazily(request: Request, ensemble: FittedModel | None = None, probe: bool = False) -> xr.Dataset:
    layers, span, bands = request.layers, request.span, request.bands
    # The part that is cut out of the cube has a rim of real neighbours, whose own tiles are never computed.
    rim = ensemble.final.window // 2 if ensemble else 0
    outer = span if (span.rows, span.columns) == layers.grid.shape else layers.grid.clip(span.grown(rim))
    part, inner = layers.part(outer, request.names), span.moved(-outer.top, -outer.left)
    rows, columns = request.frame.chunks(request.tile or layers.tile(request.depth))
    chunks = chunks_with_rim(rows, inner.top, outer.rows), chunks_with_rim(columns, inner.left, outer.columns)
    stack = part.stack(request.names, chunks)

    shared = as_one_key(bands, "model")
    planned = plan_probe(ensemble, layers, span) if ensemble and probe else "switched off"
    if isinstance(planned, Probe):
        # Tiles receive the model from the probe, so none can start before it has passed.
        windows = Windows(stack, planned.cells - (0, outer.top, outer.left), 2 * rim + 1, part.grid.wraps)
        patches = windows.lazy().rechunk(-1).to_delayed(optimize_graph=False).item()
        shared = dask.delayed(partial(planned), name="probe")(shared, patches)
    function = partial(predict_tile, edge=request.edge)
    planes = map_tiles(function, stack, part.grid, request.halo, bands.n_planes, bands=shared)
    maps = request.dataset(request.frame.flip(planes[..., *inner.slices]).swapaxes(0, 1))
    return describe(ensemble, maps).assign_attrs(probe=probe_note(planned)) if ensemble else maps
