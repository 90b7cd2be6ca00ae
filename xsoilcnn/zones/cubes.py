"""Read a cube or a predicted map as the layers of a zoning."""

from collections.abc import Sequence

import dask.array as da
import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn.bands.band_kinds import starts_with_band_name
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import is_categorical
from xsoilcnn.cube.tiles import lazy_tile_shape
from xsoilcnn.soilgrids.catalogue import PROPERTIES
from xsoilcnn.zones.columns import parse_columns

# For layers in memory. A cell is so little work that smaller tiles would spend their time in the scheduler.
TILE_SHAPE = (512, 1024)
# A predicted map's estimate is the first of these bands that it has.
ESTIMATE_BANDS = ("ensemble_median", "ensemble_mean", "smeared_mean")
# What a predicted map may hold beside the bands of `BAND_KINDS`: an error profile's layer, and a partial store's mask.
OTHER_MAP_LAYERS = ("expected_error", "finished")


class SoilLayers:
    """A cube with one layer per variable and depth.

    A `depth` dimension is split into ``name|depth``. A map's estimate is split into layers named after its targets,
    and its other bands into ``band_target``.

    Attributes
    ----------
    layers : Layers
        The cube after splitting.
    names : list of str
        All its layers.
    default_names : list of str
        The layers that are zoned by default: not classes, nor a map's intervals and diagnostics.
    """

    def __init__(self, cube: xr.Dataset) -> None:
        estimate = next((name for name in ESTIMATE_BANDS if name in cube), None)
        self.default_names: list[str] = []
        self._variables_of_band: dict[str, list[str]] = {}
        # A zoning settles undeclared nodata when it is fitted, and keeps that.
        unsplit = Layers(cube, declared_only=True)
        split_cube = cube
        for name in unsplit.on_grid:
            parts = _split_band(cube[name], is_estimate=name == estimate)
            if name not in parts:
                split_cube = _replace_band(split_cube, name, parts)
                self._variables_of_band[name] = [column.variable for column in parse_columns(parts)]
            is_map_band = estimate is not None and (starts_with_band_name(name) or name in OTHER_MAP_LAYERS)
            if name == estimate or not (is_map_band or is_categorical(cube[name].attrs)):
                self.default_names += parts
        self.layers = unsplit if split_cube is cube else Layers(split_cube, declared_only=True)
        self.names = self.layers.on_grid

    def expand_bands(self, labels: Sequence[str] | None) -> list[str] | None:
        """Replace the name of each band that was split by the variables that it became."""
        if labels is None:
            return None
        expanded = []
        for label in labels:
            expanded += self._variables_of_band.get(label, [label])
        return expanded

    def stack(self, names: Sequence[str]) -> da.Array:
        """Return the named layers' lazy values, north up, of shape (1, n_layers, height, width)."""
        categorical = [name for name in names if is_categorical(self.layers.attrs(name))]
        if categorical:
            raise ValueError(f"{join_names(categorical)} holds classes, whose codes are no distances. Leave it out.")
        n_steps = self.layers.count_steps(names)
        if n_steps > 1:
            raise ValueError(
                f"The cube has {n_steps} steps along {self.layers.time!r}, and zones are made for one. "
                "Select one, or average over them."
            )
        selected = self.layers.select(names)
        if selected.is_in_memory(names):
            tile_shape = lazy_tile_shape(selected.grid.shape, len(names), TILE_SHAPE)
        else:
            tile_shape = selected.tile_shape(len(names))
        return selected.stack(names, selected.coords.chunks(tile_shape))

    def has_conventional_units(self, names: Sequence[str]) -> bool:
        """Return whether each of SoilGrids' layers among `names` says in its attributes that it is converted."""
        return all(
            self.layers.attrs(column.name).get("units") == PROPERTIES[column.code].units
            for column in parse_columns(names)
            if column.is_convertible
        )


def _split_band(band: xr.DataArray, is_estimate: bool) -> dict[str, xr.Variable]:
    """Split a band along `target` and `depth`, and name the parts. A band with neither is its own only part."""
    parts = {str(band.name): band}
    if "target" in band.dims:
        prefix = "" if is_estimate else f"{band.name}_"
        parts = {f"{prefix}{target}": band.isel(target=i) for i, target in enumerate(band["target"].values)}
    if "depth" in band.dims:
        parts_by_depth = {}
        for name, part in parts.items():
            for i, depth in enumerate(band["depth"].values):
                parts_by_depth[f"{name}|{depth}"] = part.isel(depth=i)
        parts = parts_by_depth
    return {name: part.variable for name, part in parts.items()}


def _replace_band(cube: xr.Dataset, name: str, parts: dict[str, xr.Variable]) -> xr.Dataset:
    taken = [part for part in parts if part in cube.variables]
    if taken:
        raise ValueError(f"{name!r} splits into {join_names(taken)}, which the cube has already. Rename those.")
    return cube.drop_vars(name).assign(parts)
