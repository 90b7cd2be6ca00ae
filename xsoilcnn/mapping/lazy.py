"""A model's bands over a whole cube, as a Dask graph."""

from collections.abc import Iterable
from functools import partial

import dask
import xarray as xr

from xsoilcnn._checks import listing, require_choice, whole_number
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.tiles import map_tiles
from xsoilcnn.mapping.tile import halo_for, predict_tile
from xsoilcnn.samples.dataset import require_predictors
from xsoilcnn.samples.declarations import require_whole_codes
from xsoilcnn.samples.recipe import EDGES, Edge
from xsoilcnn.training.bands import count_planes, resolve_bands
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.training.labels import band_variables, describe


def map_cube(
    cube: xr.Dataset,
    ensemble: Ensemble,
    band_names: str | Iterable[str] | None,
    tile_size: int | tuple[int, int] | None,
    edge: Edge | None,
) -> xr.Dataset:
    bands, edge = resolve_bands(ensemble, band_names), edge or ensemble.recipe.edge
    require_choice("edge", edge, EDGES)
    layers = Layers(cube)
    names = _matched_predictors(layers, ensemble)
    if tile_size is None:
        tile = layers.tile(max(len(names), len(ensemble.encoding.channels)))
    else:
        rows, columns = tile_size if isinstance(tile_size, tuple | list) else (tile_size, tile_size)
        tile = whole_number("tile_size", rows), whole_number("tile_size", columns)
    planes = map_tiles(
        partial(predict_tile, bands=bands, edge=edge),
        layers.stack(names, layers.frame.chunks(tile)),
        layers.grid,
        halo_for(ensemble, bands, edge),
        count_planes(ensemble, bands),
        # One key that every tile depends on. As a plain argument, the model would be copied into each task.
        ensemble=dask.delayed(ensemble, name=f"model-{ensemble.token}", traverse=False),
    )
    planes, dims = layers.frame.flip(planes), layers.frame.dims
    if not layers.steps(names):
        return describe(ensemble, layers.frame.dataset(band_variables(ensemble, bands, planes[0], dims)))
    variables = band_variables(ensemble, bands, planes.swapaxes(0, 1), (layers.time, *dims))
    return describe(ensemble, layers.frame.dataset(variables).assign_coords({layers.time: layers.times}))


def _matched_predictors(layers: Layers, ensemble: Ensemble) -> list[str]:
    predictors = ensemble.encoding.predictors
    require_predictors(predictors, layers.available, "The cube lacks")
    ensemble.require_resolution(layers.grid.resolution, "The cube has")
    require_whole_codes(predictors, {predictor.name: layers.attrs(predictor.name) for predictor in predictors})
    if as_text := [predictor.name for predictor in predictors if predictor.labels]:
        raise ValueError(
            f"The model learned the classes of {listing(as_text)} as text, and a raster holds codes. "
            "Put the raster's codes in the table, and train again."
        )
    return [predictor.name for predictor in predictors]
