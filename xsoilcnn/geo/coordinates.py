"""The link between a user's xarray coordinates and the north-up grid used inside."""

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

Chunks = tuple[tuple[int, ...], tuple[int, ...]]
Array = TypeVar("Array", np.ndarray, da.Array)

AXIS_NAMES = [("y", "x"), ("lat", "lon"), ("latitude", "longitude"), ("northing", "easting")]
CF_AXES = {
    **dict.fromkeys(["Y", "latitude", "grid_latitude", "projection_y_coordinate", "degrees_north"], "Y"),
    **dict.fromkeys(["X", "longitude", "grid_longitude", "projection_x_coordinate", "degrees_east"], "X"),
}
CRS_ATTRIBUTES = {"crs_wkt", "spatial_ref", "grid_mapping_name"}


@dataclass(frozen=True, eq=False)
class GridCoords:
    """A grid, with the names, values and directions of the coordinates that it was read from.

    `steps` is, per axis, 1 if it runs as on a north-up grid and -1 if the other way.
    """

    grid: Grid
    y: xr.Variable
    x: xr.Variable
    steps: tuple[int, int]

    @classmethod
    def of(cls, source: xr.Dataset | xr.DataArray) -> "GridCoords":
        dataset = source.coords.to_dataset() if isinstance(source, xr.DataArray) else source
        y, x = (dataset[name].variable for name in axis_names(dataset))
        stored_height, stored_width = _stored_cell(dataset)
        height, width = _spacing(y, stored_height), _spacing(x, stored_width)
        west, north = float(x.values.min()) - width / 2, float(y.values.max()) + height / 2
        crs = read_crs(dataset, source.attrs)
        steps = -1 if y.values[0] < y.values[-1] else 1, -1 if x.values[0] > x.values[-1] else 1
        return cls(Grid(west, north, width, height, y.size, x.size, crs), y, x, steps)

    @property
    def dims(self) -> tuple[Hashable, Hashable]:
        return self.y.dims[0], self.x.dims[0]

    @property
    def description(self) -> list[Any]:
        """Enough to tell it from another frame, in JSON's terms."""
        bounds = [f"{edge:.9g}" for edge in self.grid.bounds]
        # One CRS has many spellings, so it is told by where it puts the grid's middle and a cell near it.
        crs, middle = self.grid.crs, np.add.outer(np.floor_divide(self.grid.shape, 2), [0, 10])
        on_earth = (
            transformer(crs, CRS.from_epsg(4326)).transform(*self.grid.centres(*middle)) if crs.geodetic_crs else ()
        )
        place = [f"{degrees:.4f}" for degrees in np.ravel(on_earth)]
        return [*self.grid.shape, *bounds, *self.steps, *map(str, self.dims), *place]

    def slices(self, span: GridSlice) -> tuple[slice, slice]:
        """Where a north-up `span` inside the grid lies in the user's directions."""
        rows, columns = (
            own if step == 1 else slice(size - own.stop, size - own.start)
            for own, step, size in zip(span.slices, self.steps, self.grid.shape, strict=True)
        )
        return rows, columns

    def indexers(self, span: GridSlice) -> list[dict[Hashable, slice | np.ndarray]]:
        """The selections, rows first, that cut `span` out of a variable; across the seam if it reaches there."""
        if span == (0, 0, *self.grid.shape):
            return []
        rows, columns = self.slices(span)
        crosses = columns.start < 0 or columns.stop > self.grid.columns
        wrapped = np.arange(columns.start, columns.stop) % self.grid.columns if crosses else columns
        return (
            [{self.dims[0]: rows}, {self.dims[1]: wrapped}]
            if crosses
            else [dict(zip(self.dims, (rows, columns), strict=True))]
        )

    def part(self, span: GridSlice) -> "GridCoords":
        """The frame of `span`. Across the seam, longitudes keep counting."""
        rows, columns = self.slices(span)
        turns, within = np.divmod(np.arange(columns.start, columns.stop), self.grid.columns)
        x = self.x.values[within] + 360 * self.steps[1] * turns if turns.any() else self.x.values[within]
        y, x = xr.Variable(self.y.dims, self.y.values[rows]), xr.Variable(self.x.dims, x)
        return GridCoords(self.grid.part(*span), y, x, self.steps)

    def flip(self, array: Array) -> Array:
        """Turn the last two axes from the user's directions to north-up, or back."""
        down, across = self.steps
        return array if down == across == 1 else array[..., ::down, ::across]

    def chunks(self, tile: tuple[int, int]) -> Chunks:
        """North-up chunks that are regular in the user's directions, as Zarr needs."""
        rows, columns = da.core.normalize_chunks(tile, self.grid.shape)
        return rows[:: self.steps[0]], columns[:: self.steps[1]]

    def dataset(self, variables: Mapping[str, xr.Variable]) -> xr.Dataset:
        """A georeferenced Dataset of variables that are already in the user's directions."""
        coords = {axis.dims[0]: (axis.dims, axis.values) for axis in (self.y, self.x)}
        west, south, east, north = self.grid.bounds
        down, across = self.steps
        transform = Affine(
            across * self.grid.cell_width, 0.0, west if across == 1 else east,
            0.0, -down * self.grid.cell_height, north if down == 1 else south,
        )  # fmt: skip
        rio = xr.Dataset(coords=coords).rio.write_crs(self.grid.crs).rio.write_transform(transform).rio
        template = rio.set_spatial_dims(x_dim=self.dims[1], y_dim=self.dims[0]).rio.write_coordinate_system()
        result = xr.Dataset(variables, coords=template.coords)
        for name in variables:
            result.variables[name].encoding |= {"grid_mapping": "spatial_ref", "_FillValue": np.float32("nan")}
        return result


def axis_names(dataset: xr.Dataset) -> tuple[Hashable, Hashable]:
    dims = {str(dim).lower(): dim for dim in dataset.dims}
    for y, x in AXIS_NAMES:
        if y in dims and x in dims:
            if dims[y] not in dataset.coords or dims[x] not in dataset.coords:
                raise ValueError(
                    f"The dimensions {y!r} and {x!r} have no coordinates, so the cube is not georeferenced. "
                    "Assign the cell centres with cube.assign_coords(...)."
                )
            return dims[y], dims[x]
    rows, columns = ([dim for dim in dataset.dims if _cf_axis(dataset[dim].attrs) == axis] for axis in "YX")
    if len(rows) == len(columns) == 1:
        return rows[0], columns[0]
    raise ValueError(
        f"No spatial dimensions among {join_names(dataset.dims) or 'none'}. A cube needs x and y, lon and lat, "
        "or longitude and latitude; use cube.rename(...)."
    )


def _cf_axis(attrs: Mapping[Hashable, Any]) -> str | None:
    marks = (str(attrs.get(key)) for key in ("axis", "standard_name", "units"))
    return next((CF_AXES[mark] for mark in marks if mark in CF_AXES), None)


def _stored_cell(dataset: xr.Dataset) -> tuple[float | None, float | None]:
    """A cell's height and width by GDAL's attribute, which some producers get wrong."""
    for variable in dataset.variables.values():
        with suppress(ValueError):
            _, width, _, _, _, height = map(float, str(variable.attrs.get("GeoTransform")).split())
            return abs(height), abs(width)
    return None, None


def _spacing(axis: xr.Variable, stored: float | None) -> float:
    """The cell size, from the end points: single float32 steps jitter, and a stored transform goes stale."""
    values, name = axis.values.astype(np.float64), axis.dims[0]
    if values.size == 1 and stored:
        return stored
    if values.size < 2:
        raise ValueError(
            f"The cube has {values.size} cell(s) along {name!r}, which gives no cell size. If you selected "
            "a part of it, check that the slice runs in the direction of the coordinate."
        )
    step = abs(values[-1] - values[0]) / (values.size - 1)
    error = np.abs(values - np.linspace(values[0], values[-1], values.size)).max()
    if not (step > 0 and error <= coordinate_tolerance(step, np.abs(values).max())):
        raise ValueError(
            f"The {name!r} coordinates are not evenly spaced. That happens when layers on different grids "
            "are merged: align them with xs.open_predictors([...], like=one_of_them). If the coordinates "
            "are only out of order, use cube.sortby(...)."
        )
    return float(step)


def read_crs(dataset: xr.Dataset, attrs: Mapping[Hashable, Any]) -> CRS:
    described = [v.attrs for v in dataset.variables.values() if CRS_ATTRIBUTES & set(v.attrs)]
    found = [CRS.from_cf(attributes) for attributes in described]
    if any(not crs.equals(found[0], ignore_axis_order=True) for crs in found[1:]):
        raise ValueError(
            f"The cube holds several CRSs ({join_names(crs.name for crs in found)}). "
            "Align its layers with xs.open_predictors([...], like=one_of_them)."
        )
    if found:
        return found[0]
    for attributes in (attrs, *(variable.attrs for variable in dataset.variables.values())):
        if "crs" in attributes:
            return CRS.from_user_input(attributes["crs"])
        if "wkt" in attributes.get("_CRS", ()):
            return CRS.from_wkt(attributes["_CRS"]["wkt"])
    if "epsg" in dataset.coords and not dataset["epsg"].ndim:
        return CRS.from_epsg(int(dataset["epsg"]))
    y, x = (dataset[name] for name in axis_names(dataset))
    is_latitude = str(y.name).lower().startswith("lat") or y.attrs.get("units") == "degrees_north"
    if is_latitude and np.abs(y.values).max() <= 90 and np.abs(x.values).max() <= 360:
        return CRS.from_epsg(4326)
    raise ValueError("The cube has no CRS. Set it with cube = cube.rio.write_crs('EPSG:...').")
