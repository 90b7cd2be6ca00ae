"""Convert a Dataset's spatial axes, as they come, to cell centres that run evenly and are in the units of its CRS."""

import re
from collections.abc import Hashable

import numpy as np
import xarray as xr
from affine import Affine
from pyproj import CRS

from xsoilcnn.cube.packing import UNSCALED, scaling_of
from xsoilcnn.geo.coordinates import axis_names, read_crs

METRES_PER_UNIT = {
    **dict.fromkeys(["m", "metre", "metres", "meter", "meters"], 1.0),
    **dict.fromkeys(["km", "kilometre", "kilometres", "kilometer", "kilometers"], 1000.0),
    **dict.fromkeys(["ft", "foot", "feet", "international foot", "international feet"], 0.3048),
    **dict.fromkeys(["us survey foot", "us survey feet", "ftus", "us-ft"], 1200 / 3937),
}
RADIAN_UNITS = {"rad", "radian", "radians"}
# A unit, after any multiple: "km", "100 m" or "1e3m".
UNITS_PATTERN = r"(\d+(?:\.\d+)?(?:e\+?\d+)?)? ?(.*)"
# Relative. Units this alike are the same, since "feet" stands for both the international and the US survey foot.
SAME_UNIT_TOLERANCE = 1e-5
# No projection reaches further, even with a zone's number in front of its eastings.
MAX_COORDINATE_METRES = 6.5e7
# In cells. A coordinate this close to the edge of a cell is on it.
CORNER_TOLERANCE = 0.01
# Longitudes jump if their widest step is at least so many times their narrowest.
MIN_JUMP_RATIO = 1.5
# These attributes of an axis no longer hold once its values have changed.
STALE_AXIS_ATTRIBUTES = {"bounds", "scale_factor", "add_offset"}


def with_regular_axes(dataset: xr.Dataset) -> xr.Dataset:
    """Return `dataset` with its axes in the CRS's units, at the cells' centres, and without a jump in longitude."""
    y_name, x_name = axis_names(dataset)
    if dataset.sizes[y_name] == 0 or dataset.sizes[x_name] == 0:
        return dataset
    dataset = _unpack_axis(dataset, y_name)
    dataset = _unpack_axis(dataset, x_name)
    crs = read_crs(dataset, dataset.attrs)
    if crs.is_geographic:
        dataset = _remove_longitude_jump(dataset, x_name)
    dataset = _move_to_centres(dataset, y_name, x_name)
    return _convert_to_crs_units(dataset, y_name, x_name, crs)


def _axis_values(dataset: xr.Dataset, name: Hashable) -> np.ndarray:
    return dataset[name].values.astype(np.float64)


def _replace_axis(dataset: xr.Dataset, name: Hashable, values: np.ndarray, **new_attrs: str) -> xr.Dataset:
    attrs = {key: value for key, value in dataset[name].attrs.items() if key not in STALE_AXIS_ATTRIBUTES}
    return dataset.assign_coords({name: (name, values, attrs | new_attrs)})


def _unpack_axis(dataset: xr.Dataset, name: Hashable) -> xr.Dataset:
    """Apply any scale and offset that an axis still has in its attributes."""
    scale, offset = scaling_of(dataset[name].attrs)
    if (scale, offset) == UNSCALED:
        return dataset
    return _replace_axis(dataset, name, _axis_values(dataset, name) * scale + offset)


def _remove_longitude_jump(dataset: xr.Dataset, name: Hashable) -> xr.Dataset:
    """Join the two halves of a region that was cut across 0° or 180°, whichever of them comes first."""
    longitudes = _axis_values(dataset, name)
    steps = np.abs(np.diff(longitudes))
    if len(longitudes) < 3 or steps.max() < MIN_JUMP_RATIO * steps.min():
        return dataset
    # Going east around the globe, the region starts after the widest gap.
    order = np.argsort(longitudes % 360)
    ascending = longitudes[order] % 360
    gaps = np.diff(ascending, prepend=ascending[-1] - 360)
    order = np.roll(order, -gaps.argmax())
    joined = np.unwrap(longitudes[order], period=360)
    if joined[-1] > 360:
        joined -= 360
    if (order != np.arange(len(order))).any():
        dataset = dataset.isel({name: order})
    return _replace_axis(dataset, name, joined)


def _move_to_centres(dataset: xr.Dataset, y_name: Hashable, x_name: Hashable) -> xr.Dataset:
    """Shift the axes by half a cell where a transform, or else CF's bounds, shows that they give the cells' corners."""
    transform = _stackstac_transform(dataset, y_name, x_name)
    if transform is not None and _has_corner_coordinates(dataset, y_name, x_name, transform):
        shifts = {y_name: transform.e / 2, x_name: transform.a / 2}
    else:
        shifts = {name: _shift_by_bounds(dataset, name) for name in (y_name, x_name)}
    for name, shift in shifts.items():
        if shift:
            dataset = _replace_axis(dataset, name, _axis_values(dataset, name) + shift)
    return dataset


def _is_from_stackstac(dataset: xr.Dataset) -> bool:
    """Return whether `dataset` has the coordinate that stackstac adds, which outlasts its attributes."""
    return "epsg" in dataset.coords


def _stackstac_transform(dataset: xr.Dataset, y_name: Hashable, x_name: Hashable) -> Affine | None:
    """Return the transform that stackstac gives beside its coordinates, which are the cells' corners by default."""
    layer_attrs = [layer.attrs for layer in dataset.data_vars.values()]
    for attrs in (dataset.attrs, *layer_attrs):
        terms = np.ravel(attrs.get("transform", ()))
        if terms.size >= 6 and terms.dtype.kind in "iuf":
            return Affine(*terms[:6].tolist())
    x = dataset[x_name].values
    y = dataset[y_name].values
    # A composite may have lost the attribute. stackstac's cells start at multiples of their size.
    if _is_from_stackstac(dataset) and len(x) > 1 and len(y) > 1:
        x_step = (x[-1] - x[0]) / (len(x) - 1)
        y_step = (y[-1] - y[0]) / (len(y) - 1)
        return Affine.scale(x_step, y_step)
    return None


def _has_corner_coordinates(dataset: xr.Dataset, y_name: Hashable, x_name: Hashable, transform: Affine) -> bool:
    """Return whether both axes lie on the edges of the cells of `transform`."""
    may_be_coarsened = _is_from_stackstac(dataset)
    x_is_on_edges = _is_on_edges(_axis_values(dataset, x_name), transform.c, transform.a, may_be_coarsened)
    return x_is_on_edges and _is_on_edges(_axis_values(dataset, y_name), transform.f, transform.e, may_be_coarsened)


def _is_on_edges(coordinates: np.ndarray, origin: float, step: float, may_be_coarsened: bool) -> bool:
    """Return whether an axis lies on the edges of cells of this `step`, or on the means of such, after coarsening."""
    if not step:
        return False
    positions = (coordinates - origin) / step
    spacing = abs(positions[1] - positions[0]) if len(positions) > 1 else 1.0
    coarsening = round(spacing)
    if abs(spacing - coarsening) > CORNER_TOLERANCE:
        return False
    # Unless it is stackstac's, a transform of smaller cells may just be stale.
    if coarsening != 1 and not may_be_coarsened:
        return False
    first_edges = positions - (coarsening - 1) / 2
    return bool((np.abs(first_edges - np.rint(first_edges)) < CORNER_TOLERANCE).all())


def _shift_by_bounds(dataset: xr.Dataset, name: Hashable) -> float:
    """Return the shift to the cells' centres if CF's bounds put the axis on their edges, and otherwise 0."""
    axis = dataset[name]
    bounds_name = axis.attrs.get("bounds", axis.encoding.get("bounds"))
    if bounds_name not in dataset.variables or dataset[bounds_name].shape != (axis.size, 2):
        return 0.0
    edges = dataset[bounds_name].values.astype(np.float64)
    # Medians, since the cells at the poles are often cut in half.
    shift = float(np.median(edges.mean(axis=1) - axis.values))
    cell_size = float(np.median(np.ptp(edges, axis=1)))
    is_half_a_cell = abs(abs(shift) - cell_size / 2) < CORNER_TOLERANCE * cell_size
    return shift if is_half_a_cell else 0.0


def _convert_to_crs_units(dataset: xr.Dataset, y_name: Hashable, x_name: Hashable, crs: CRS) -> xr.Dataset:
    """Convert both axes from the units in their attributes, such as km, to those of `crs`."""
    axes = [dataset[y_name], dataset[x_name]]
    magnitude = max(float(np.abs(axis.values).max()) for axis in axes)
    # Files often give the units of one axis only.
    units = [str(axis.attrs["units"]) for axis in axes if axis.attrs.get("units")]
    factors = {_conversion_factor(text, crs, magnitude) for text in units}
    if len(factors) > 1:
        raise ValueError(f"The axes {y_name!r} and {x_name!r} have different units. Put both in those of the CRS.")
    factor = factors.pop() if factors else 1.0
    if factor == 1:
        return dataset
    for name in (y_name, x_name):
        dataset = _replace_axis(dataset, name, _axis_values(dataset, name) * factor, units="")
    return _convert_false_origin(dataset, factor)


def _convert_false_origin(dataset: xr.Dataset, factor: float) -> xr.Dataset:
    """Convert the false origin of a CRS without WKT. CF gives it in the axes' units, and PROJ takes it as metres."""
    dataset = dataset.copy()
    for variable in dataset.variables.values():
        attrs = variable.attrs
        has_wkt = "crs_wkt" in attrs or "spatial_ref" in attrs
        if "grid_mapping_name" not in attrs or has_wkt:
            continue
        origin = {key: float(attrs[key]) * factor for key in ("false_easting", "false_northing") if key in attrs}
        # An origin that would leave the Earth was in metres already.
        if all(abs(value) <= MAX_COORDINATE_METRES for value in origin.values()):
            variable.attrs = attrs | origin
    return dataset


def _conversion_factor(units: str, crs: CRS, magnitude: float) -> float:
    """Return the factor from `units`, such as "km" or "100 m", to those of `crs`, for coordinates up to `magnitude`."""
    multiple, unit = _parse_units(units)
    if unit in RADIAN_UNITS and magnitude <= 2 * np.pi:
        if crs.is_geographic:
            return float(np.degrees(1))
        # A geostationary satellite's axes are the angles that it scans.
        return float(crs.to_cf().get("perspective_point_height", 1.0))
    if crs.is_geographic or unit not in METRES_PER_UNIT:
        return 1.0
    metres = METRES_PER_UNIT[unit] * multiple
    if magnitude * metres > MAX_COORDINATE_METRES:
        # An axis that would leave the Earth was converted already, and kept its attribute.
        return 1.0
    factor = metres / crs.axis_info[0].unit_conversion_factor
    return 1.0 if abs(factor - 1) < SAME_UNIT_TOLERANCE else factor


def _parse_units(units: str) -> tuple[float, str]:
    """Split units into their multiple and their name in lower case.

    Examples
    --------
    >>> _parse_units("100 m"), _parse_units("US_survey_foot")
    ((100.0, 'm'), (1.0, 'us survey foot'))
    """
    words = units.lower().replace("_", " ").split()
    match = re.fullmatch(UNITS_PATTERN, " ".join(words))
    assert match is not None
    multiple, unit = match.groups()
    return float(multiple or 1), unit
