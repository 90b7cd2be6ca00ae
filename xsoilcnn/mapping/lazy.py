"""A map as a Dask graph."""

import uuid
from functools import partial

import dask
import xarray as xr

from xsoilcnn.cube.tiles import map_tiles
from xsoilcnn.mapping.probe import Probe, plan_probe, probe_note
from xsoilcnn.mapping.request import Request
from xsoilcnn.mapping.tile import predict_tile
from xsoilcnn.samples.patches import Windows
from xsoilcnn.training.catalogue import describe
from xsoilcnn.training.ensemble import Ensemble


def map_lazily(request: Request, ensemble: Ensemble | None = None, probe: bool = False) -> xr.Dataset:
    layers, span, bands = request.layers, request.span, request.bands
    # The part that is cut out of the cube has a rim of real neighbours, whose own tiles are never computed.
    rim = ensemble.final.window // 2 if ensemble else 0
    outer = (
        span
        if span.columns == layers.grid.columns and span.rows == layers.grid.rows
        else layers.grid.clip(span.grown(rim))
    )
    part, inner = layers.part(outer, request.names), span.moved(-outer.top, -outer.left)
    rows, columns = request.frame.chunks(request.tile or layers.tile(request.depth))
    chunks = _with_rim(rows, inner.top, outer.rows), _with_rim(columns, inner.left, outer.columns)
    stack = part.stack(request.names, chunks)

    # One key that every tile depends on. As a plain argument, the model would be copied into each task.
    shared = dask.delayed(bands, name=f"model-{uuid.uuid4().hex}", traverse=False)
    planned = plan_probe(ensemble, layers, span) if ensemble and probe else "switched off"
    if isinstance(planned, Probe):
        # Tiles receive the model from the probe, so none can start before it has passed.
        windows = Windows(stack, planned.cells - (0, outer.top, outer.left), 2 * rim + 1, part.grid.wraps)
        shared = dask.delayed(partial(planned), name="probe")(
            shared, windows.lazy().rechunk(-1).to_delayed(optimize_graph=False).item()
        )
    function = partial(predict_tile, edge=request.edge)
    planes = map_tiles(function, stack, part.grid, request.halo, bands.n_planes, bands=shared)
    maps = request.dataset(request.frame.flip(planes[..., *inner.slices]).swapaxes(0, 1))
    return describe(ensemble, maps).assign_attrs(probe=probe_note(planned)) if ensemble else maps


def _with_rim(sizes: tuple[int, ...], before: int, total: int) -> tuple[int, ...]:
    return tuple(size for size in (before, *sizes, total - before - sum(sizes)) if size)
