"""What a raster says of its bands: their names, and whether they hold classes."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
import xarray as xr
from rasterio.enums import ColorInterp

from xsoilcnn._core.checks import require_unique

# GDAL's number for a column of text in an attribute table.
TEXT_FIELD = "2"
# A palette with up to so many colours, one to a code, may be a legend however alike they are.
FEW_COLOURS = 32
# Of 255. A ramp changes less than this from one value to the next.
MAX_RAMP_STEP = 16
# A ramp has at least so many colours, and its steps change by at most so much.
MIN_RAMP, MAX_BEND = 8, 3


def bands_of_classes(raster: Any) -> set[int]:
    """Return the numbers of the bands of an open raster that hold classes."""
    coloured = {band for band, kind in enumerate(raster.colorinterp, 1) if kind == ColorInterp.palette}
    bands = {band for band in coloured if _is_legend(raster.colormap(band))}
    if raster.tags().get("PCRASTER_VALUESCALE") == "VS_NOMINAL" or _has_esri_names(Path(f"{raster.name}.vat.dbf")):
        bands.add(1)
    return bands | _bands_with_names(raster)


def _is_legend(palette: dict[int, tuple[int, ...]]) -> bool:
    """Tell a colour for each class from a ramp for a measurement, such as tree cover in percent."""
    colours = np.array([palette[code][:3] for code in sorted(palette)])
    # Formats fill the unused entries with one colour, which is mostly black.
    distinct, counts = np.unique(colours, axis=0, return_counts=True)
    if counts.max() > 1:
        colours = colours[(colours != distinct[counts.argmax()]).any(axis=1)]
    if len(colours) < 2:
        return False
    is_gradual = len(colours) >= MIN_RAMP and np.median(np.abs(np.diff(colours, 2, axis=0)).max(axis=1)) <= MAX_BEND
    if len(colours) <= FEW_COLOURS:
        # A short ramp takes large steps, but steady ones.
        return not is_gradual
    return bool(np.median(np.abs(np.diff(colours, axis=0)).max(axis=1)) > MAX_RAMP_STEP)


def _bands_with_names(raster: Any) -> set[int]:
    """rasterio reads neither category names nor attribute tables, but a VRT of any format lists both."""
    with rasterio.MemoryFile(ext="vrt") as memory:
        rasterio.shutil.copy(raster, memory.name, driver="VRT")
        root = ElementTree.fromstring(memory.read().decode(errors="replace"))
    named = set()
    for number, band in enumerate(root.findall("VRTRasterBand"), 1):
        names = {category.text for category in band.iterfind("CategoryNames/Category")}
        fields = band.findall("GDALRasterAttributeTable/FieldDefn")
        texts = [at for at, field in enumerate(fields) if field.findtext("Type") == TEXT_FIELD]
        names |= {row[at].text for row in band.iterfind("GDALRasterAttributeTable/Row") for at in texts}
        if len(names - {None}) > 1:
            named.add(number)
    return named


def _has_esri_names(table: Path) -> bool:
    """ArcGIS writes a table of counts for any raster of whole numbers. Only one of classes has text in it."""
    import pyogrio

    return table.is_file() and "object" in pyogrio.read_info(table)["dtypes"]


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
