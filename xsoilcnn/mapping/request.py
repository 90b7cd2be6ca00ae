"""What is to be mapped, checked once for lazy maps, stores and estimates alike."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import xarray as xr

from xsoilcnn._core.checks import as_integer, join_names, require_choice
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.cube.layers import Layers
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.geo.extent import resolve_extent
from xsoilcnn.geo.grid import GridSlice
from xsoilcnn.mapping.tile import halo_for, way_to_model
from xsoilcnn.samples.dataset import require_predictors
from xsoilcnn.samples.declarations import require_whole_codes
from xsoilcnn.samples.recipe import EDGES, Edge, Recipe

TileSize = int | tuple[int, int] | None


@dataclass(frozen=True, eq=False)
class Request:
    """`bands` over `span` of the `layers`. `tile` is the user's, if they chose one."""

    layers: Layers
    bands: BandSet
    span: GridSlice
    tile: tuple[int, int] | None
    edge: Edge

    @classmethod
    def of(
        cls,
        cube: xr.Dataset,
        bands: BandSet,
        extent: Any,
        tile_size: TileSize,
        ensemble: FittedModel | None = None,
        edge: Edge | None = None,
        recipe: Recipe | None = None,
    ) -> "Request":
        """Check a request. `recipe` lists any derived layers to compute, and is by default that of the model."""
        recipe = recipe or (ensemble.recipe if ensemble else None)
        edge = edge or (ensemble.recipe.edge if ensemble else "fill")
        require_choice("edge", edge, EDGES)
        layers, predictors = Layers(cube), bands.encoding.predictors
        dissimilarity = ensemble.primary_cv.dissimilarity if ensemble else bands.dissimilarity
        assert dissimilarity is not None
        layers = layers.as_predictors(predictors, dissimilarity.training_values)
        if recipe:
            layers = layers.with_derived(recipe.derived, recipe.derived_inputs)
        require_predictors(predictors, layers.available, "The cube lacks")
        require_whole_codes(predictors, {predictor.name: layers.attrs(predictor.name) for predictor in predictors})
        if ensemble:
            ensemble.require_resolution(layers.grid.resolution, "The cube has")
        if as_text := [predictor.name for predictor in predictors if predictor.labels]:
            raise ValueError(
                f"The model learned the classes of {join_names(as_text)} as text, and a raster holds codes. "
                "Put the raster's codes in the table, and train again."
            )
        rows, columns = tile_size if isinstance(tile_size, tuple | list) else (tile_size, tile_size)
        tile = None if tile_size is None else (as_integer("tile_size", rows), as_integer("tile_size", columns))
        span, area = resolve_extent(layers.grid, extent)
        to_model = way_to_model(ensemble, layers.grid.crs) if ensemble else None
        return cls(layers, replace(bands, area=area, to_model=to_model), span, tile, edge)

    @property
    def names(self) -> list[str]:
        return [predictor.name for predictor in self.bands.encoding.predictors]

    @property
    def depth(self) -> int:
        """Values per cell, raw or encoded."""
        return max(len(self.names), len(self.bands.encoding.channels))

    @property
    def halo(self) -> int:
        return halo_for(self.bands, self.edge)

    @cached_property
    def frame(self) -> GridCoords:
        """The map's."""
        return self.layers.frame.part(self.span)

    def dataset(self, planes: Any) -> xr.Dataset:
        """The map of (plane, time, y, x) `planes`, which run in the user's directions."""
        layers, dims = self.layers, self.frame.dims
        if not layers.steps(self.names):
            return self.frame.dataset(self.bands.variables(planes[:, 0], dims))
        return self.frame.dataset(self.bands.variables(planes, (layers.time, *dims))).assign_coords(
            {layers.time: layers.times}
        )
