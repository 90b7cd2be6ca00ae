"""The link between a user's xarray coordinates and the north-up grid that the package works on."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import dask.array as da
import numpy as np
import rioxarray  # noqa: F401  (registers .rio)
import xarray as xr
from affine import Affine
from pyproj import CRS

from xsoilcnn._core.checks import join_names
from xsoilcnn.geo.grid import Grid, GridSlice, coordinate_tolerance, transformer

# The sizes of the chunks along the rows, and along the columns.
Chunks = tuple[tuple[int, ...], tuple[int, ...]]
Array = TypeVar("Array", np.ndarray, da.Array)

# The usual names of the spatial dimensions, in lower case.
AXIS_NAMES = [("y", "x"), ("lat", "lon"), ("latitude", "longitude"), ("northing", "easting")]
# The values of `axis`, `standard_name` or `units` by which the CF conventions mark a spatial dimension.
CF_AXES = {
    **dict.fromkeys(["Y", "latitude", "grid_latitude", "projection_y_coordinate", "degrees_north"], "Y"),
    **dict.fromkeys(["X", "longitude", "grid_longitude", "projection_x_coordinate", "degrees_east"], "X"),
}
# A variable with one of these attributes describes a CRS.
CRS_ATTRIBUTES = {"crs_wkt", "spatial_ref", "grid_mapping_name"}


@dataclass(frozen=True, eq=False)
class GridCoords:
    """A grid, with the names, values and directions of the coordinates that it was read from.

    Attributes
    ----------
    grid
        The north-up grid.
    y, x
        The user's coordinates, in the user's directions.
    steps
        For y and for x: 1 if the coordinate runs as on a north-up grid, and -1 if it runs the other way.
    """

    grid: Grid
    y: xr.Variable
    x: xr.Variable
    steps: tuple[int, int]

    @classmethod
    def from_xarray(cls, source: xr.Dataset | xr.DataArray) -> "GridCoords":
        """Read the grid from coordinates that are evenly spaced cell centres."""
        dataset = source.coords.to_dataset() if isinstance(source, xr.DataArray) else source
        y_name, x_name = axis_names(dataset)
        y = dataset[y_name].variable
        x = dataset[x_name].variable
        declared_height, declared_width = _declared_cell_size(dataset)
        cell_height = _cell_size(y, declared_height)
        cell_width = _cell_size(x, declared_width)
        west = float(x.values.min()) - cell_width / 2
        north = float(y.values.max()) + cell_height / 2
        grid = Grid(west, north, cell_width, cell_height, y.size, x.size, read_crs(dataset, source.attrs))
        y_step = -1 if y.values[0] < y.values[-1] else 1
        x_step = -1 if x.values[0] > x.values[-1] else 1
        return cls(grid, y, x, (y_step, x_step))

    @property
    def dims(self) -> tuple[Hashable, Hashable]:
        """The user's names for the y and x dimensions."""
        return self.y.dims[0], self.x.dims[0]

    @property
    def fingerprint(self) -> list[Any]:
        """A list that tells these coordinates from others. Stores keep it as JSON, and compare it to resume."""
        bounds = [f"{edge:.9g}" for edge in self.grid.bounds]
        dims = [str(dim) for dim in self.dims]
        return [*self.grid.shape, *bounds, *self.steps, *dims, *_crs_fingerprint(self.grid)]

    def slices(self, cells: GridSlice) -> tuple[slice, slice]:
        """Return the slices of rows and of columns that north-up `cells` take in the user's directions."""
        rows, columns = cells.slices
        y_step, x_step = self.steps
        if y_step == -1:
            rows = slice(self.grid.rows - cells.bottom, self.grid.rows - cells.top)
        if x_step == -1:
            columns = slice(self.grid.columns - cells.right, self.grid.columns - cells.left)
        return rows, columns

    def indexers(self, cells: GridSlice) -> list[dict[Hashable, slice | np.ndarray]]:
        """Return the arguments of the `isel` calls that, in turn, cut `cells` out of a variable.

        The whole grid takes no call. Cells that reach across the seam of a global grid take two, with the rows first.
        """
        if cells == (0, 0, *self.grid.shape):
            return []
        y_name, x_name = self.dims
        rows, columns = self.slices(cells)
        if columns.start >= 0 and columns.stop <= self.grid.columns:
            return [{y_name: rows, x_name: columns}]
        wrapped_columns = np.arange(columns.start, columns.stop) % self.grid.columns
        return [{y_name: rows}, {x_name: wrapped_columns}]

    def subset(self, cells: GridSlice) -> "GridCoords":
        """Return the coordinates of `cells`. Across the seam, longitudes keep counting: 175, 185, 195."""
        rows, columns = self.slices(cells)
        turns, wrapped_columns = np.divmod(np.arange(columns.start, columns.stop), self.grid.columns)
        x_values = self.x.values[wrapped_columns]
        if turns.any():
            x_values = x_values + 360 * self.steps[1] * turns
        y = xr.Variable(self.y.dims, self.y.values[rows])
        x = xr.Variable(self.x.dims, x_values)
        return GridCoords(self.grid.subgrid(*cells), y, x, self.steps)

    def flip(self, array: Array) -> Array:
        """Turn the last two axes from the user's directions to north-up, or back."""
        y_step, x_step = self.steps
        if y_step == x_step == 1:
            return array
        return array[..., ::y_step, ::x_step]

    def chunks(self, tile_shape: tuple[int, int]) -> Chunks:
        """Return north-up chunks that are regular in the user's directions, as Zarr needs."""
        row_chunks, column_chunks = da.core.normalize_chunks(tile_shape, self.grid.shape)
        y_step, x_step = self.steps
        return row_chunks[::y_step], column_chunks[::x_step]

    def dataset(self, variables: Mapping[str, xr.Variable]) -> xr.Dataset:
        """Return a georeferenced Dataset of `variables`, which are already in the user's directions."""
        y_name, x_name = self.dims
        template = xr.Dataset(coords={y_name: (self.y.dims, self.y.values), x_name: (self.x.dims, self.x.values)})
        template = template.rio.write_crs(self.grid.crs)
        template = template.rio.write_transform(self._transform())
        template = template.rio.set_spatial_dims(x_dim=x_name, y_dim=y_name).rio.write_coordinate_system()
        dataset = xr.Dataset(variables, coords=template.coords)
        for name in variables:
            dataset.variables[name].encoding |= {"grid_mapping": "spatial_ref", "_FillValue": np.float32("nan")}
        return dataset

    def _transform(self) -> Affine:
        """Return the affine transform of an array in the user's directions."""
        west, south, east, north = self.grid.bounds
        y_step, x_step = self.steps
        x_origin = west if x_step == 1 else east
        y_origin = north if y_step == 1 else south
        return Affine(x_step * self.grid.cell_width, 0.0, x_origin, 0.0, -y_step * self.grid.cell_height, y_origin)


def axis_names(dataset: xr.Dataset) -> tuple[Hashable, Hashable]:
    """Return the names of the y and x dimensions, found by their usual names or else by their CF attributes."""
    dims = {str(dim).lower(): dim for dim in dataset.dims}
    for y, x in AXIS_NAMES:
        if y in dims and x in dims:
            if dims[y] not in dataset.coords or dims[x] not in dataset.coords:
                raise ValueError(
                    f"The dimensions {y!r} and {x!r} have no coordinates, so the cube is not georeferenced. "
                    "Assign the cell centres with cube.assign_coords(...)."
                )
            return dims[y], dims[x]
    y_dims = [dim for dim in dataset.dims if _cf_axis(dataset[dim].attrs) == "Y"]
    x_dims = [dim for dim in dataset.dims if _cf_axis(dataset[dim].attrs) == "X"]
    if len(y_dims) == len(x_dims) == 1:
        return y_dims[0], x_dims[0]
    raise ValueError(
        f"No spatial dimensions among {join_names(dataset.dims) or 'none'}. A cube needs x and y, lon and lat, "
        "or longitude and latitude; use cube.rename(...)."
    )


def read_crs(dataset: xr.Dataset, attrs: Mapping[Hashable, Any]) -> CRS:
    """Return the CRS of `dataset`, from the first of the places where libraries keep it.

    `attrs` are those of the user's object, which may be a DataArray whose coordinates `dataset` holds.
    """
    crs = _crs_of_grid_mappings(dataset)
    if crs is not None:
        return crs
    variable_attrs = [variable.attrs for variable in dataset.variables.values()]
    for attributes in (attrs, *variable_attrs):
        if "crs" in attributes:
            return CRS.from_user_input(attributes["crs"])
        # GDAL writes this one in Zarr stores.
        if "wkt" in attributes.get("_CRS", ()):
            return CRS.from_wkt(attributes["_CRS"]["wkt"])
    # stackstac gives a scalar coordinate.
    if "epsg" in dataset.coords and dataset["epsg"].ndim == 0:
        return CRS.from_epsg(int(dataset["epsg"]))
    if _looks_like_degrees(dataset):
        return CRS.from_epsg(4326)
    raise ValueError("The cube has no CRS. Set it with cube = cube.rio.write_crs('EPSG:...').")


def _crs_of_grid_mappings(dataset: xr.Dataset) -> CRS | None:
    """Return the CRS that CF's grid mapping variables describe, or None if there are none. All must agree."""
    mappings = [variable.attrs for variable in dataset.variables.values() if CRS_ATTRIBUTES & set(variable.attrs)]
    if not mappings:
        return None
    first, *others = [CRS.from_cf(mapping) for mapping in mappings]
    if not all(crs.equals(first, ignore_axis_order=True) for crs in others):
        raise ValueError(
            f"The cube holds several CRSs ({join_names(crs.name for crs in [first, *others])}). "
            "Align its layers with xs.open_predictors([...], like=one_of_them)."
        )
    return first


def _looks_like_degrees(dataset: xr.Dataset) -> bool:
    """Return whether the y axis is called a latitude, and both axes stay within the range of degrees."""
    y_name, x_name = axis_names(dataset)
    y, x = dataset[y_name], dataset[x_name]
    is_latitude = str(y_name).lower().startswith("lat") or y.attrs.get("units") == "degrees_north"
    return bool(is_latitude and np.abs(y.values).max() <= 90 and np.abs(x.values).max() <= 360)


def _crs_fingerprint(grid: Grid) -> list[str]:
    """Return the longitudes and latitudes of the grid's middle cell and of one near it, as text.

    One CRS has many spellings, so it is recognised by where it puts cells. A local CRS gives an empty list.
    """
    if not grid.crs.geodetic_crs:
        return []
    offsets = np.array([0, 10])
    x, y = grid.centres(grid.rows // 2 + offsets, grid.columns // 2 + offsets)
    longitudes, latitudes = transformer(grid.crs, CRS.from_epsg(4326)).transform(x, y)
    return [f"{degrees:.4f}" for degrees in (*longitudes, *latitudes)]


def _cf_axis(attrs: Mapping[Hashable, Any]) -> str | None:
    """Return "X" or "Y" if a coordinate's attributes mark it as that axis, and otherwise None."""
    for key in ("axis", "standard_name", "units"):
        mark = str(attrs.get(key))
        if mark in CF_AXES:
            return CF_AXES[mark]
    return None


def _declared_cell_size(dataset: xr.Dataset) -> tuple[float | None, float | None]:
    """Return a cell's height and width by GDAL's attribute. One that is missing or malformed gives None for both."""
    for variable in dataset.variables.values():
        with suppress(ValueError):
            _, width, _, _, _, height = map(float, str(variable.attrs.get("GeoTransform")).split())
            return abs(height), abs(width)
    return None, None


def _cell_size(axis: xr.Variable, declared_size: float | None) -> float:
    """Return the size of the cells along an axis, and refuse one that is not evenly spaced.

    The size comes from the axis' ends, since single float32 steps jitter. A declared size goes stale when a cube is
    coarsened, so it serves only for an axis of one cell.
    """
    name = axis.dims[0]
    values = axis.values.astype(np.float64)
    if values.size == 1 and declared_size:
        return declared_size
    if values.size < 2:
        raise ValueError(
            f"The cube has {values.size} cell(s) along {name!r}, which gives no cell size. If you selected "
            "a part of it, check that the slice runs in the direction of the coordinate."
        )
    size = abs(values[-1] - values[0]) / (values.size - 1)
    deviation = np.abs(values - np.linspace(values[0], values[-1], values.size)).max()
    is_even = size > 0 and deviation <= coordinate_tolerance(size, np.abs(values).max())
    if not is_even:
        raise ValueError(
            f"The {name!r} coordinates are not evenly spaced. That happens when layers on different grids "
            "are merged: align them with xs.open_predictors([...], like=one_of_them). If the coordinates "
            "are only out of order, use cube.sortby(...)."
        )
    return float(size)
