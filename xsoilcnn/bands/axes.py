"""Between a model's flat list of targets and a map's `target` and `depth` dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn.samples.depths import depth_label
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.targets.units import conversion_factor


def target_axes(recipe: Recipe) -> dict[str, int]:
    """Return the size of each dimension that a band's targets span. A dimension of size 1 is left out."""
    sizes = {"target": len(recipe.properties), "depth": len(recipe.depths)}
    return {dim: size for dim, size in sizes.items() if size > 1}


def target_coords(recipe: Recipe) -> dict[str, xr.Variable]:
    """Return the coordinates of `target_axes`. With depths, a single target or depth is a scalar coordinate."""
    axes = target_axes(recipe)

    def coordinate(dim: str, values: Any, dtype: type, **attrs: str) -> xr.Variable:
        variable = xr.Variable(dim, np.array(values, dtype), attrs)
        return variable if dim in axes else variable[0]

    coords = {}
    if axes or recipe.depths:
        n_depths = len(recipe.depths) or 1
        coords["target"] = coordinate("target", recipe.properties, object)
        coords["target_units"] = coordinate("target", recipe.units[::n_depths], object)
    if recipe.depths:
        tops, bottoms = np.transpose(recipe.depths)
        coords["depth"] = coordinate("depth", _depth_labels(recipe), object)
        coords["depth_top"] = coordinate("depth", tops, float, units="cm")
        coords["depth_bottom"] = coordinate("depth", bottoms, float, units="cm")
    return coords


def target_positions(band: xr.DataArray, recipe: Recipe) -> xr.Variable:
    """Return the position among the model's targets of each plane of `band`.

    The result has those of the dimensions `target` and `depth` that the band has.
    """
    positions = _label_positions(band, "target", recipe.properties, _property_in_long_name(band))
    if recipe.depths or "depth_top" in band.coords:
        depth_positions = _label_positions(band, "depth", _depth_labels(recipe))
        positions = positions * len(recipe.depths) + depth_positions
    return positions


def _depth_labels(recipe: Recipe) -> list[str]:
    return [depth_label(depth) for depth in recipe.depths]


def _property_in_long_name(band: xr.DataArray) -> str | None:
    """Return the property that opens the long name of a single property's band, as in "soc: mean"."""
    name, separator, _ = band.attrs.get("long_name", "").rpartition(": ")
    return name if separator and "summable" in band.attrs else None


def _label_positions(
    band: xr.DataArray, dim: str, model_labels: Sequence[str], implied_label: str | None = None
) -> xr.Variable:
    """Return where the band's labels along `dim` stand among the model's.

    A band without that coordinate has the `implied_label`, or else the model's only one.
    """
    if dim in band.coords:
        labels = band[dim].variable
    elif implied_label is not None:
        labels = xr.Variable((), implied_label)
    elif len(model_labels) == 1:
        labels = xr.Variable((), model_labels[0])
    else:
        raise _other_labels_error(dim, model_labels)
    flat_labels = labels.values.ravel().tolist()
    if not set(flat_labels) <= set(model_labels):
        raise _other_labels_error(dim, model_labels)
    positions = [model_labels.index(label) for label in flat_labels]
    return xr.Variable(labels.dims, np.reshape(positions, labels.shape))


def _other_labels_error(dim: str, model_labels: Sequence[str]) -> ValueError:
    return ValueError(
        f"The map's {dim}s are not the model's, which are {join_names(model_labels) or 'none'}. "
        f"Use the model that made it, and keep its {dim} coordinate."
    )


def band_units(band: xr.DataArray, recipe: Recipe) -> tuple[xr.Variable, xr.Variable]:
    """Return the units that each plane of `band` says it is in, and the factor from those to the model's.

    Both have the dimensions of `target_positions`.
    """
    positions = target_positions(band, recipe)
    all_model_units = [recipe.units[position] for position in positions.values.ravel()]
    all_coordinate_units = all_model_units
    if "target_units" in band.coords:
        coordinate = band.coords["target_units"].variable
        all_coordinate_units = coordinate.set_dims(positions.sizes).values.ravel().tolist()

    all_units = []
    factors = []
    for model_units, coordinate_units in zip(all_model_units, all_coordinate_units, strict=True):
        # The user may have changed either the attribute or the coordinate.
        units = str(band.attrs.get("units", model_units))
        if units == model_units:
            units = str(coordinate_units)
        all_units.append(units)
        factors.append(_factor_to_model_units(units, model_units))
    return (
        positions.copy(data=np.reshape(all_units, positions.shape)),
        positions.copy(data=np.reshape(factors, positions.shape)),
    )


def _factor_to_model_units(units: str, model_units: str) -> float:
    factor = 1.0 if model_units == "unknown" else conversion_factor(units, model_units)
    if factor is None:
        raise ValueError(
            f"The map's units are {units!r} and the model's {model_units!r}, with no known factor between them. "
            "Use the band as the model gave it, and convert the result."
        )
    return factor
