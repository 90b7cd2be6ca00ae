"""A Dataset's spatial axes as they come, to cell centres that run evenly and are in the units of its CRS."""

import re
from collections.abc import Hashable

import numpy as np
import xarray as xr
from pyproj import CRS

from xsoilcnn.cube.packing import UNSCALED, scaling_of
from xsoilcnn.geo.coordinates import axis_names, read_crs

METRES_PER_UNIT = {
    **dict.fromkeys(["m", "metre", "metres", "meter", "meters"], 1.0),
    **dict.fromkeys(["km", "kilometre", "kilometres", "kilometer", "kilometers"], 1000.0),
    **dict.fromkeys(["ft", "foot", "feet", "international foot", "international feet"], 0.3048),
    **dict.fromkeys(["us survey foot", "us survey feet", "ftus", "us-ft"], 1200 / 3937),
}
RADIANS = {"rad", "radian", "radians"}
# In metres. No projection reaches further, even with a zone's number in front of its eastings.
MAX_COORDINATE = 6.5e7
# In cells.
CORNER_TOLERANCE = 0.01


def with_regular_axes(dataset: xr.Dataset) -> xr.Dataset:
    """Return `dataset` with its axes in the CRS's units, at the cells' centres, and without a jump in longitude."""
    y_name, x_name = axis_names(dataset)
    if min(dataset.sizes[y_name], dataset.sizes[x_name]) == 0:
        return dataset
    for name in (y_name, x_name):
        if (scaling := scaling_of(dataset[name].attrs)) != UNSCALED:
            values = dataset[name].values.astype(np.float64) * scaling[0] + scaling[1]
            dataset = _with_axis(dataset, name, values)
    crs = read_crs(dataset, dataset.attrs)
    if crs.is_geographic:
        dataset = _without_jump(dataset, x_name)
    dataset = _at_centres(dataset, y_name, x_name)
    return _in_crs_units(dataset, (y_name, x_name), crs)


def _with_axis(dataset: xr.Dataset, name: Hashable, values: np.ndarray, **attrs: str) -> xr.Dataset:
    kept = {
        key: value for key, value in dataset[name].attrs.items() if key not in {"bounds", "scale_factor", "add_offset"}
    }
    return dataset.assign_coords({name: (name, values, kept | attrs)})


def _without_jump(dataset: xr.Dataset, name: Hashable) -> xr.Dataset:
    """Join the two halves of a region that was cut across 0° or 180°, whichever comes first."""
    given = dataset[name].values.astype(np.float64)
    steps = np.abs(np.diff(given))
    if len(given) < 3 or steps.max() < 1.5 * steps.min():
        return dataset
    order = np.argsort(given % 360)
    gaps = np.diff(given[order] % 360, prepend=given[order[-1]] % 360 - 360)
    order = np.roll(order, -gaps.argmax())
    longitudes = np.unwrap(given[order], period=360)
    if longitudes[-1] > 360:
        longitudes -= 360
    if (order != np.arange(len(order))).any():
        dataset = dataset.isel({name: order})
    return _with_axis(dataset, name, longitudes)


def _at_centres(dataset: xr.Dataset, y_name: Hashable, x_name: Hashable) -> xr.Dataset:
    shifts = {name: _shift_by_bounds(dataset, name) for name in (y_name, x_name)}
    if (terms := _transform(dataset, y_name, x_name)) is not None:
        width, _, west, _, height, north = terms
        axes = [(dataset[x_name].values, west, width), (dataset[y_name].values, north, height)]
        if all(_are_edges(*axis, may_be_coarsened="epsg" in dataset.coords) for axis in axes):
            shifts = {y_name: height / 2, x_name: width / 2}
    for name, shift in shifts.items():
        if shift:
            dataset = _with_axis(dataset, name, dataset[name].values.astype(np.float64) + shift)
    return dataset


def _transform(dataset: xr.Dataset, y_name: Hashable, x_name: Hashable) -> list[float] | None:
    """The transform that stackstac gives beside its coordinates, which are the cells' corners by default."""
    for attrs in (dataset.attrs, *(variable.attrs for variable in dataset.data_vars.values())):
        terms = np.ravel(attrs.get("transform", ()))
        if terms.size >= 6 and terms.dtype.kind in "iuf":
            return terms[:6].tolist()
    x = dataset[x_name].values
    y = dataset[y_name].values
    # A composite may have lost the attribute. stackstac's cells start at multiples of their size.
    if "epsg" in dataset.coords and min(len(x), len(y)) > 1:
        return [(x[-1] - x[0]) / (len(x) - 1), 0, 0, 0, (y[-1] - y[0]) / (len(y) - 1), 0]
    return None


def _are_edges(coordinates: np.ndarray, origin: float, step: float, may_be_coarsened: bool) -> bool:
    """Whether the coordinates lie on the edges of cells of this `step`, or are the means of such."""
    if not step:
        return False
    cells = (coordinates.astype(np.float64) - origin) / step
    merged = abs(cells[1] - cells[0]) if len(cells) > 1 else 1.0
    # Any other transform of smaller cells may be stale.
    if abs(merged - round(merged)) > CORNER_TOLERANCE or (round(merged) != 1 and not may_be_coarsened):
        return False
    edges = cells - (round(merged) - 1) / 2
    return bool((np.abs(edges - np.rint(edges)) < CORNER_TOLERANCE).all())


def _shift_by_bounds(dataset: xr.Dataset, name: Hashable) -> float:
    """Half a cell if the axis' CF bounds put each coordinate on an edge of its cell, and otherwise 0."""
    axis = dataset[name]
    bounds = axis.attrs.get("bounds", axis.encoding.get("bounds"))
    if bounds not in dataset.variables or dataset[bounds].shape != (axis.size, 2):
        return 0.0
    edges = dataset[bounds].values.astype(np.float64)
    # Medians, since the cells at the poles are often cut in half.
    shift = float(np.median(edges.mean(axis=1) - axis.values))
    side = float(np.median(np.ptp(edges, axis=1)))
    return shift if abs(abs(shift) - side / 2) < CORNER_TOLERANCE * side else 0.0


def _in_crs_units(dataset: xr.Dataset, names: tuple[Hashable, Hashable], crs: CRS) -> xr.Dataset:
    reach = max(float(np.abs(dataset[name].values).max()) for name in names)
    # Files often give the units of one axis only.
    factors = {
        _factor(str(dataset[name].attrs["units"]), crs, reach) for name in names if dataset[name].attrs.get("units")
    }
    if len(factors) > 1:
        raise ValueError(f"The axes {names[0]!r} and {names[1]!r} have different units. Put both in those of the CRS.")
    factor = factors.pop() if factors else 1.0
    if factor == 1:
        return dataset
    for name in names:
        dataset = _with_axis(dataset, name, dataset[name].values.astype(np.float64) * factor, units="")
    dataset = dataset.copy()
    for variable in dataset.variables.values():
        attrs = variable.attrs
        if "grid_mapping_name" in attrs and not {"crs_wkt", "spatial_ref"} & set(attrs):
            # The conventions give a false origin in the axes' units, and PROJ takes it as metres.
            origin = {key: float(attrs[key]) * factor for key in ("false_easting", "false_northing") if key in attrs}
            if all(abs(value) <= MAX_COORDINATE for value in origin.values()):
                variable.attrs = attrs | origin
    return dataset


def _factor(units: str, crs: CRS, reach: float) -> float:
    """What turns coordinates in `units`, such as "km" or "100 m", which go as far as `reach`, into the CRS's own."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?)? ?(.*)", " ".join(units.lower().replace("_", " ").split()))
    assert match is not None
    multiple, unit = match.groups()
    if unit in RADIANS and reach <= 2 * np.pi:
        # A geostationary satellite's axes are the angles that it scans.
        return float(np.degrees(1) if crs.is_geographic else crs.to_cf().get("perspective_point_height", 1.0))
    if crs.is_geographic or unit not in METRES_PER_UNIT:
        return 1.0
    metres = METRES_PER_UNIT[unit] * float(multiple or 1)
    factor = metres / crs.axis_info[0].unit_conversion_factor
    # "Feet" stands for either foot. An axis that would leave the Earth was converted, and kept its attribute.
    return 1.0 if abs(factor - 1) < 1e-5 or reach * metres > MAX_COORDINATE else factor
