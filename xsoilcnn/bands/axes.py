"""Between a model's flat list of targets and a map's `target` and `depth` dimensions."""

from typing import Any

import numpy as np
import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn.samples.depths import depth_label
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.targets.units import conversion_factor


def target_axes(recipe: Recipe) -> dict[str, int]:
    """The dimensions of a band, with their sizes. One of length 1 is left out."""
    sizes = {"target": len(recipe.properties), "depth": len(recipe.depths)}
    return {dim: size for dim, size in sizes.items() if size > 1}


def target_coords(recipe: Recipe) -> dict[str, xr.Variable]:
    """The labels of `target_axes`. With depths, a single target or depth is a scalar coordinate."""
    axes, coords = target_axes(recipe), {}

    def along(dim: str, values: Any, dtype: type, **attrs: str) -> xr.Variable:
        return xr.Variable(dim, np.array(values, dtype), attrs)[slice(None) if dim in axes else 0]

    if axes or recipe.depths:
        coords["target"] = along("target", recipe.properties, object)
        coords["target_units"] = along("target", recipe.units[:: len(recipe.depths) or 1], object)
    if recipe.depths:
        coords["depth"] = along("depth", list(map(depth_label, recipe.depths)), object)
        for name, edges in zip(["depth_top", "depth_bottom"], np.transpose(recipe.depths), strict=True):
            coords[name] = along("depth", edges, float, units="cm")
    return coords


def targets_in(band: xr.DataArray, recipe: Recipe) -> xr.Variable:
    """Which of the model's targets each plane of `band` is, by position, on those dimensions that it has."""
    subject, named, _ = band.attrs.get("long_name", "").rpartition(": ")
    known = {"target": list(recipe.properties)} | (
        {"depth": list(map(depth_label, recipe.depths))} if recipe.depths or "depth_top" in band.coords else {}
    )
    found = xr.Variable((), 0)
    for dim, labels in known.items():
        implied = [subject] if named and dim == "target" and "summable" in band.attrs else labels
        own = band[dim].variable if dim in band.coords else None
        present = implied if own is None else own.values.ravel().tolist()
        if not set(present) <= set(labels) or (own is None and len(present) != 1):
            raise ValueError(
                f"The map's {dim}s are not the model's, which are {join_names(labels) or 'none'}. "
                f"Use the model that made it, and keep its {dim} coordinate."
            )
        positions = np.array(list(map(labels.index, present)))
        dims, shape = ((), ()) if own is None else (own.dims, own.shape)
        found = found * len(labels) + xr.Variable(dims, positions.reshape(shape))
    return found


def band_units(band: xr.DataArray, recipe: Recipe) -> tuple[xr.Variable, xr.Variable]:
    """For each plane of `targets_in`: the units that `band` says it is in, and the factor from those to the model's."""
    targets = targets_in(band, recipe)
    model_units = targets.copy(data=np.array(recipe.units, object)[targets.values.ravel()].reshape(targets.shape))
    listed = band.coords["target_units"].variable if "target_units" in band.coords else model_units
    listed = listed.set_dims(targets.sizes).values.ravel()
    units = []
    factors = []
    for of_model, of_target in zip(model_units.values.ravel(), listed, strict=True):
        # Whichever of the two labels the user changed.
        labels = (str(band.attrs.get("units", of_model)), str(of_target))
        label = next((label for label in labels if label != of_model), of_model)
        factor = 1.0 if of_model == "unknown" else conversion_factor(label, of_model)
        if factor is None:
            raise ValueError(
                f"The map's units are {label!r} and the model's {of_model!r}, with no known factor between them. "
                "Use the band as the model gave it, and convert the result."
            )
        units.append(label)
        factors.append(factor)
    return targets.copy(data=np.reshape(units, targets.shape)), targets.copy(data=np.reshape(factors, targets.shape))
