"""A name for each predictor, where bands and variables have none that is of use."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
import xarray as xr

from xsoilcnn._checks import require_unique

# What GDAL, Earth Engine, ArcGIS, R and xarray call a band that nobody named.
PLACEHOLDER = r"(?i)(b|band|layer|lyr|var|variable|constant|data|band_data|z|__xarray_dataarray_variable__)?[ _.]?\d*"
BAND_DIMENSIONS = ("band", "bands", "variable")
PER_BAND_ATTRIBUTES = {"long_name": "long_name", "units": "units", "scales": "scale_factor", "offsets": "add_offset"}


def distinct_band_names(names: Sequence[str], stem: str, label: str) -> list[str]:
    """Number a file's bands if they repeat a placeholder, or the name of the file."""
    repeated = {name for name, count in Counter(names).items() if count > 1}
    useless = {name for name in repeated if re.fullmatch(PLACEHOLDER, name) or name.lower() in stem.lower()}
    distinct = [f"{stem}_{band}" if name in useless else name for band, name in enumerate(names, 1)]
    require_unique(distinct, f"band name in {label}:", "Give each band its own description.")
    return distinct


def predictor_names(layers: Sequence[Sequence[str]], stems: Sequence[str | None]) -> list[list[str]]:
    """Put a file's name before those of its layers, where another file has the same placeholders or the same layers.

    >>> predictor_names([["b1", "b2"], ["b1"], ["slope"]], ["climate", "dem", "terrain"])
    [['climate_b1', 'climate_b2'], ['dem'], ['slope']]
    """
    counts = Counter(name for names in layers for name in names)
    repeats = Counter(map(tuple, layers))
    result = []
    for names, stem in zip(layers, stems, strict=True):
        shares_placeholder = any(counts[name] > 1 and re.fullmatch(PLACEHOLDER, name) for name in names)
        if stem is None or not (shares_placeholder or repeats[tuple(names)] > 1):
            result.append(list(names))
        else:
            result.append([stem] if len(names) == 1 else [f"{stem}_{name}" for name in names])
    every_name = [name for names in result for name in names]
    require_unique(every_name, "layer name", "Rename the files or bands, so that each predictor has its own name.")
    return result


def as_dataset(array: xr.DataArray) -> xr.Dataset:
    name = array.name
    # stackstac names its arrays by their Dask token.
    if str(name).startswith("stackstac-") and "band" in array.coords and not array["band"].ndim:
        name = str(array["band"].item())
    if name is None and (source := array.encoding.get("source")):
        name = PurePath(source).stem
    if name is None and (dim := _band_dimension(array)) and _labels(array, dim):
        name = dim + "s"
    if name is None:
        raise ValueError("A DataArray needs a name to be a predictor: use array.rename('elevation').")
    return array.to_dataset(name=name)


def with_bands_apart(dataset: xr.Dataset) -> xr.Dataset:
    """Give each band its own variable, where rioxarray or stackstac put them on a dimension."""
    variables = {}
    for name, array in dataset.data_vars.items():
        if array.ndim < 3 or (dim := _band_dimension(array)) is None:
            variables[name] = array.variable
            continue
        source = array.encoding.get("source")
        stem = PurePath(source).stem if source and name == "band_data" else str(name)
        for position, label in enumerate(_layer_names(array, dim, stem)):
            key = f"{stem}_{label}" if label in variables or label in set(dataset.variables) - {name} else label
            variables[key] = _band(array, dim, position)
    return xr.Dataset(variables, dataset.coords, dataset.attrs)


def _band_dimension(array: xr.DataArray) -> str | None:
    return next((str(dim) for dim in array.dims if str(dim).lower() in BAND_DIMENSIONS), None)


def _labels(array: xr.DataArray, dim: str) -> list[str]:
    return list(map(str, array[dim].values)) if array[dim].dtype.kind in "OUST" else []


def _layer_names(array: xr.DataArray, dim: str, stem: str) -> list[str]:
    labels = _labels(array, dim)
    descriptions = [_band(array, dim, position).attrs.get("long_name") for position in range(array.sizes[dim])]
    if array.sizes[dim] == 1:
        if labels and stem.startswith("stackstac-"):
            return labels
        is_one_of_several = np.size(array.attrs.get("long_name", "")) > 1 and stem == _file_stem(array)
        return [descriptions[0] if is_one_of_several and descriptions[0] else stem]
    if not labels:
        is_per_band = np.size(array.attrs.get("long_name", "")) > 1
        numbered = zip(array[dim].values, descriptions, strict=True)
        labels = [text if is_per_band and text else f"{stem}_{number}" for number, text in numbered]
    return distinct_band_names(labels, stem, repr(stem))


def _file_stem(array: xr.DataArray) -> str:
    return PurePath(array.encoding.get("source", "")).stem


def _band(array: xr.DataArray, dim: str, position: int) -> xr.Variable:
    """One band, with its share of the attributes that list something for each band of the file."""
    band = array.variable.isel({dim: position}).copy(deep=False)
    number = array[dim].values[position]
    for key, single in PER_BAND_ATTRIBUTES.items():
        if np.ndim(listed := band.attrs.get(key, "")) != 1:
            continue
        # After a selection, the coordinate still counts the file's bands.
        if dim in array.coords and array[dim].dtype.kind in "iu" and 1 <= number <= len(listed):
            del band.attrs[key]
            band.attrs[single] = listed[number - 1]
        elif len(listed) == array.sizes[dim]:
            del band.attrs[key]
            band.attrs[single] = listed[position]
    band.attrs = {key: value for key, value in band.attrs.items() if value is not None}
    return band
