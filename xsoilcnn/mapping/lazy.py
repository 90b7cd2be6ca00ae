"""Bands over a whole cube, as a Dask graph."""

import uuid
from functools import partial
from typing import Any

import dask
import dask.array as da
import xarray as xr

from xsoilcnn._checks import listing, require_choice, whole_number
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.tiles import map_tiles
from xsoilcnn.mapping.probe import plan_probe
from xsoilcnn.mapping.tile import halo_for, predict_tile
from xsoilcnn.samples.dataset import require_predictors
from xsoilcnn.samples.declarations import require_whole_codes
from xsoilcnn.samples.recipe import EDGES, Edge
from xsoilcnn.training.bands import BandSet
from xsoilcnn.training.catalogue import describe
from xsoilcnn.training.ensemble import Ensemble

TileSize = int | tuple[int, int] | None


def map_model(
    cube: xr.Dataset, ensemble: Ensemble, bands: BandSet, tile_size: TileSize, edge: Edge | None, probe: bool
) -> xr.Dataset:
    edge = edge or ensemble.recipe.edge
    require_choice("edge", edge, EDGES)
    layers = Layers(cube)
    stack = _stack(layers, ensemble.final.encoding, tile_size)
    ensemble.require_resolution(layers.grid.resolution, "The cube has")
    shared = _one_key(bands)
    planned = plan_probe(ensemble, layers, stack) if probe else "switched off"
    if not isinstance(planned, str):
        # Tiles receive the model from the probe, so none can start before it has passed.
        shared = dask.delayed(partial(planned[0]), name="probe")(shared, planned[1])
    note = planned if isinstance(planned, str) else f"{len(planned[1])} training profiles, checked before any tile"
    return describe(ensemble, _tiled(layers, stack, bands, shared, edge)).assign_attrs(probe=note)


def map_predictors(cube: xr.Dataset, bands: BandSet, tile_size: TileSize) -> xr.Dataset:
    """Bands that need no model."""
    layers = Layers(cube)
    return _tiled(layers, _stack(layers, bands.dissimilarity.encoding, tile_size), bands, _one_key(bands), "fill")


def _one_key(bands: BandSet) -> Any:
    """As a plain argument, the model would be copied into each task."""
    return dask.delayed(bands, name=f"model-{uuid.uuid4().hex}", traverse=False)


def _stack(layers: Layers, encoding: Encoding, tile_size: TileSize) -> da.Array:
    predictors = encoding.predictors
    require_predictors(predictors, layers.available, "The cube lacks")
    require_whole_codes(predictors, {predictor.name: layers.attrs(predictor.name) for predictor in predictors})
    if as_text := [predictor.name for predictor in predictors if predictor.labels]:
        raise ValueError(
            f"The model learned the classes of {listing(as_text)} as text, and a raster holds codes. "
            "Put the raster's codes in the table, and train again."
        )
    if tile_size is None:
        tile = layers.tile(max(len(predictors), len(encoding.channels)))
    else:
        rows, columns = tile_size if isinstance(tile_size, tuple | list) else (tile_size, tile_size)
        tile = whole_number("tile_size", rows), whole_number("tile_size", columns)
    return layers.stack([predictor.name for predictor in predictors], layers.frame.chunks(tile))


def _tiled(layers: Layers, stack: da.Array, bands: BandSet, shared: Any, edge: Edge) -> xr.Dataset:
    function = partial(predict_tile, edge=edge)
    planes = layers.frame.flip(
        map_tiles(function, stack, layers.grid, halo_for(bands, edge), bands.n_planes, bands=shared)
    )
    if not layers.steps([predictor.name for predictor in bands.dissimilarity.encoding.predictors]):
        return layers.frame.dataset(bands.variables(planes[0], layers.frame.dims))
    variables = bands.variables(planes.swapaxes(0, 1), (layers.time, *layers.frame.dims))
    return layers.frame.dataset(variables).assign_coords({layers.time: layers.times})
