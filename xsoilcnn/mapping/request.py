"""What is to be mapped, checked once for lazy maps, stored maps and cost estimates alike."""

from dataclasses import dataclass, replace
from typing import Any

import xarray as xr

from xsoilcnn._core.checks import as_integer, join_names, require_choice
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.cube.layers import Layers
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.geo.extent import resolve_extent
from xsoilcnn.geo.grid import GridSlice
from xsoilcnn.mapping.tile import required_halo, transformer_to_model
from xsoilcnn.samples.dataset import require_predictors
from xsoilcnn.samples.declarations import require_whole_codes
from xsoilcnn.samples.recipe import EDGES, Edge, Recipe

TileSize = int | tuple[int, int] | None


@dataclass(frozen=True, eq=False)
class MapRequest:
    """The bands to compute over a part of a cube.

    Attributes
    ----------
    layers
        The whole cube.
    bands
        The bands of the map.
    extent
        The cells of the cube that the map covers.
    tile_shape
        The rows and columns of a tile, if the user chose them.
    edge
        Whether a cell with gaps in its window is predicted ("fill") or left missing ("strict").
    """

    layers: Layers
    bands: BandSet
    extent: GridSlice
    tile_shape: tuple[int, int] | None
    edge: Edge

    @classmethod
    def from_cube(
        cls,
        cube: xr.Dataset,
        bands: BandSet,
        extent: Any,
        tile_size: TileSize,
        fitted: FittedModel | None = None,
        edge: Edge | None = None,
        recipe: Recipe | None = None,
    ) -> "MapRequest":
        """Check that `cube` can give `bands`, and return the request.

        `recipe` lists any derived layers to compute. It and `edge` are by default those of the model.
        """
        if fitted:
            recipe = recipe or fitted.recipe
            edge = edge or fitted.recipe.edge
        edge = edge or "fill"
        require_choice("edge", edge, EDGES)
        layers = _predictor_layers(cube, bands, fitted, recipe)
        tile = _tile_shape(tile_size)
        span, area = resolve_extent(layers.grid, extent)
        to_model = transformer_to_model(fitted, bands, layers.grid.crs) if fitted else None
        return cls(layers, replace(bands, area=area, to_model=to_model), span, tile, edge)

    @property
    def predictor_names(self) -> list[str]:
        """The names of the layers that are read, in the model's order."""
        return [predictor.name for predictor in self.bands.encoding.predictors]

    @property
    def values_per_cell(self) -> int:
        """The number of raw predictors or of encoded channels, whichever is larger."""
        return max(len(self.predictor_names), len(self.bands.encoding.channels))

    @property
    def n_steps(self) -> int:
        """The number of time steps of the map, or 0 if it has no time axis."""
        return self.layers.count_steps(self.predictor_names)

    @property
    def halo(self) -> int:
        """The number of cells to read beyond each side of a tile."""
        return required_halo(self.bands, self.edge)

    @property
    def coords(self) -> GridCoords:
        """The coordinates of the map."""
        return self.layers.coords.subset(self.extent)

    def to_dataset(self, planes: Any) -> xr.Dataset:
        """Label `planes`, of shape (n_planes, n_steps, n_rows, n_columns), whose axes run as the user's do."""
        coords = self.coords
        if not self.n_steps:
            return coords.dataset(self.bands.variables(planes[:, 0], coords.dims))
        time_dim = self.layers.time
        maps = coords.dataset(self.bands.variables(planes, (time_dim, *coords.dims)))
        return maps.assign_coords({time_dim: self.layers.times})


def _predictor_layers(cube: xr.Dataset, bands: BandSet, fitted: FittedModel | None, recipe: Recipe | None) -> Layers:
    """Return the cube's layers with any derived ones, and raise if they cannot serve as the predictors of `bands`."""
    predictors = bands.encoding.predictors
    dissimilarity = fitted.primary_cv.dissimilarity if fitted else bands.dissimilarity
    assert dissimilarity is not None
    layers = Layers(cube).as_predictors(predictors, dissimilarity.training_values)
    if recipe:
        layers = layers.with_derived(recipe.derived, recipe.derived_inputs)

    require_predictors(predictors, layers.available, "The cube lacks")
    require_whole_codes(predictors, {predictor.name: layers.attrs(predictor.name) for predictor in predictors})
    if fitted:
        fitted.recipe.require_resolution(layers.grid.resolution, "The cube has")
    learned_as_text = [predictor.name for predictor in predictors if predictor.labels]
    if learned_as_text:
        raise ValueError(
            f"The model learned the classes of {join_names(learned_as_text)} as text, and a raster holds codes. "
            "Put the raster's codes in the table, and train again."
        )
    return layers


def _tile_shape(tile_size: TileSize) -> tuple[int, int] | None:
    """Convert the user's `tile_size` to rows and columns."""
    if tile_size is None:
        return None
    n_rows, n_columns = tile_size if isinstance(tile_size, tuple | list) else (tile_size, tile_size)
    return as_integer("tile_size", n_rows), as_integer("tile_size", n_columns)
