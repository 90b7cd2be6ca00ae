"""Give each band its own variable and a name that no other predictor has.

A *stem* is what a file or an array is called, such as "dem" for dem.tif. It names the bands that have no useful name.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
import xarray as xr

from xsoilcnn._core.checks import require_unique

# What GDAL, Earth Engine, ArcGIS, R and xarray call a band that nobody named.
PLACEHOLDER_PATTERN = re.compile(
    r"(b|band|layer|lyr|var|variable|constant|data|band_data|z|__xarray_dataarray_variable__)?[ _.]?\d*", re.IGNORECASE
)
# stackstac names an array by its Dask token, after this prefix.
STACKSTAC_PREFIX = "stackstac-"
# What rioxarray's backend for xarray calls the only variable of a file.
RIOXARRAY_VARIABLE = "band_data"
BAND_DIMENSIONS = ("band", "bands", "variable")
# The attributes in which rioxarray lists something for each band, and what each is called on a single band.
PER_BAND_ATTRIBUTES = {"long_name": "long_name", "units": "units", "scales": "scale_factor", "offsets": "add_offset"}


def distinct_band_names(names: Sequence[str], stem: str, label: str) -> list[str]:
    """Number the bands of one file that repeat a placeholder or the file's name. Any other repeat is an error.

    `label` is what the error calls the file.
    """
    repeated = {name for name, count in Counter(names).items() if count > 1}
    useless = {name for name in repeated if _is_placeholder(name) or name.lower() in stem.lower()}
    distinct = [f"{stem}_{band}" if name in useless else name for band, name in enumerate(names, 1)]
    require_unique(distinct, f"band name in {label}:", "Give each band its own description.")
    return distinct


def predictor_names(names_by_file: Sequence[Sequence[str]], stems: Sequence[str | None]) -> list[list[str]]:
    """Put a file's stem before the names of its layers, where another file has the same placeholder or the same names.

    Examples
    --------
    >>> predictor_names([["b1", "b2"], ["b1"], ["slope"]], ["climate", "dem", "terrain"])
    [['climate_b1', 'climate_b2'], ['dem'], ['slope']]
    """
    name_counts = Counter(name for names in names_by_file for name in names)
    list_counts = Counter(tuple(names) for names in names_by_file)
    renamed = []
    for names, stem in zip(names_by_file, stems, strict=True):
        shares_placeholder = any(name_counts[name] > 1 and _is_placeholder(name) for name in names)
        shares_all_names = list_counts[tuple(names)] > 1
        if stem is None or not (shares_placeholder or shares_all_names):
            renamed.append(list(names))
        elif len(names) == 1:
            renamed.append([stem])
        else:
            renamed.append([f"{stem}_{name}" for name in names])
    all_names = [name for names in renamed for name in names]
    require_unique(all_names, "layer name", "Rename the files or bands, so that each predictor has its own name.")
    return renamed


def as_dataset(array: xr.DataArray) -> xr.Dataset:
    """Convert a DataArray to a Dataset. One without a useful name is named by its band or its file."""
    is_one_band = "band" in array.coords and array["band"].ndim == 0
    if str(array.name).startswith(STACKSTAC_PREFIX) and is_one_band:
        return array.to_dataset(name=str(array["band"].item()))
    if array.name is not None:
        return array.to_dataset()
    if array.encoding.get("source"):
        return array.to_dataset(name=_file_stem(array))
    dim = _band_dimension(array)
    if dim and _text_labels(array, dim):
        # Any name but the dimension's will do, since `split_bands` names the layers by their labels.
        return array.to_dataset(name=dim + "s")
    raise ValueError("A DataArray needs a name to be a predictor: use array.rename('elevation').")


def split_bands(dataset: xr.Dataset) -> xr.Dataset:
    """Give each band its own variable, where rioxarray or stackstac put the bands on a dimension."""
    variables = {}
    for name, array in dataset.data_vars.items():
        dim = _band_dimension(array)
        if array.ndim < 3 or dim is None:
            variables[name] = array.variable
            continue
        is_named_by_file = name == RIOXARRAY_VARIABLE and array.encoding.get("source")
        stem = _file_stem(array) if is_named_by_file else str(name)
        other_names = set(dataset.variables) - {name}
        for position, band_name in enumerate(_band_names(array, dim, stem)):
            if band_name in variables or band_name in other_names:
                band_name = f"{stem}_{band_name}"
            variables[band_name] = _select_band(array, dim, position)
    return xr.Dataset(variables, dataset.coords, dataset.attrs)


def _is_placeholder(name: str) -> bool:
    return PLACEHOLDER_PATTERN.fullmatch(name) is not None


def _file_stem(array: xr.DataArray) -> str:
    """Return the stem of the file that `array` was read from, or "" if there is none."""
    return PurePath(array.encoding.get("source", "")).stem


def _band_dimension(array: xr.DataArray) -> str | None:
    return next((str(dim) for dim in array.dims if str(dim).lower() in BAND_DIMENSIONS), None)


def _text_labels(array: xr.DataArray, dim: str) -> list[str]:
    """Return the labels along `dim` if they are text, and otherwise an empty list."""
    if array[dim].dtype.kind not in "OUST":
        return []
    return [str(label) for label in array[dim].values]


def _band_names(array: xr.DataArray, dim: str, stem: str) -> list[str]:
    """Name the bands along `dim` as their file would: by their labels, else their descriptions, else their numbers."""
    n_bands = array.sizes[dim]
    labels = _text_labels(array, dim)
    descriptions: list[str | None] = [None] * n_bands
    # A single long_name describes the whole array, and none of its bands.
    if np.size(array.attrs.get("long_name", "")) > 1:
        descriptions = [_select_band(array, dim, position).attrs.get("long_name") for position in range(n_bands)]

    if n_bands == 1:
        if labels and stem.startswith(STACKSTAC_PREFIX):
            return labels
        # A band that was selected from a file keeps its description, unless the user named the array.
        if descriptions[0] and stem == _file_stem(array):
            return [descriptions[0]]
        return [stem]
    if not labels:
        numbers = array[dim].values
        labels = [text or f"{stem}_{number}" for number, text in zip(numbers, descriptions, strict=True)]
    return distinct_band_names(labels, stem, repr(stem))


def _select_band(array: xr.DataArray, dim: str, position: int) -> xr.Variable:
    """Return one band, with its own entry of each attribute that lists something for all bands of the file."""
    band = array.variable.isel({dim: position}).copy(deep=False)
    number = array[dim].values[position]
    # After a selection of bands, such a coordinate still counts the file's.
    has_band_numbers = dim in array.coords and array[dim].dtype.kind in "iu"
    for list_key, band_key in PER_BAND_ATTRIBUTES.items():
        entries = band.attrs.get(list_key, "")
        if np.ndim(entries) != 1:
            continue
        if has_band_numbers and 1 <= number <= len(entries):
            index = number - 1
        elif len(entries) == array.sizes[dim]:
            index = position
        else:
            continue
        del band.attrs[list_key]
        band.attrs[band_key] = entries[index]
    band.attrs = {key: value for key, value in band.attrs.items() if value is not None}
    return band
