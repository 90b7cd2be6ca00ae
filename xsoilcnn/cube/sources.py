"""Finding the files and stores that a `source` names, and opening each."""

import fnmatch
import glob
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xarray as xr

from xsoilcnn._filenames import with_original_names
from xsoilcnn._storage import Location, StorageOptions
from xsoilcnn.cube.axes import with_regular_axes
from xsoilcnn.cube.folders import NETCDF_SUFFIXES, is_raster_name, is_zarr, locations_of, log_left_out, rasters_among
from xsoilcnn.cube.frame import CRS_ATTRIBUTES, Frame, axis_names
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.naming import as_dataset, distinct_band_names, with_bands_apart
from xsoilcnn.cube.rasters import RasterFile, open_rasters, path_of
from xsoilcnn.cube.stores import open_zarr

Source = str | os.PathLike[str] | xr.Dataset | xr.DataArray

# Earth Engine adds the first row and column of each tile to the image's name.
EARTH_ENGINE_TILE = r"(.+?)-?\d{10}-\d{10}"
AS_STORED: dict[str, Any] = {"chunks": None, "mask_and_scale": False, "decode_times": False}


@dataclass(frozen=True)
class OpenSource:
    """Layers on one grid, with what to call them in messages, and the stem of their file if they have one."""

    content: RasterFile | Layers
    label: str
    stem: str | None

    @property
    def frame(self) -> Frame:
        if isinstance(self.content, Layers):
            return self.content.frame
        return Frame.of(self.content.to_dataset((-1, -1)))


def open_sources(source: Any, options: StorageOptions) -> list[OpenSource]:
    opened = [part for item in _expand(source, options) for part in _open(item, options)]
    return _with_tiles_joined(opened)


def frame_of(source: Source, options: StorageOptions) -> Frame:
    """The grid of an xarray object, or of the first raster that `source` names."""
    if isinstance(source, xr.DataArray):
        source = source.coords.to_dataset().assign_attrs(source.attrs)
    if isinstance(source, xr.Dataset):
        return Frame.of(with_regular_axes(source))
    return open_sources(source, options)[0].frame


def _expand(source: Any, options: StorageOptions) -> list[str | xr.Dataset]:
    """Resolve lists, folders and globs into single files, stores and Datasets."""
    if isinstance(source, xr.Dataset):
        return [source]
    if isinstance(source, xr.DataArray):
        return [as_dataset(source)]
    if not isinstance(source, str | os.PathLike):
        found = [single for item in source for single in _expand(item, options)]
        if not found:
            raise ValueError("source is empty. Give at least one folder, file or xarray object.")
        return found
    location = os.fspath(source)
    if "://" in location or location.startswith("/vsi"):
        return _expand_url(location, options)
    # Absolute, because the layers are read later, perhaps from another working directory.
    path = Path(location).expanduser().absolute()
    if path.exists():
        files = locations_of(path) or rasters_among(path.iterdir())
    else:
        files = rasters_among(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not files:
        raise FileNotFoundError(
            f"No GeoTIFF, NetCDF, Zarr or other raster found at {location}. Check the path. "
            "For rasters in subfolders, give a pattern such as 'predictors/**/*.tif'."
        )
    return list(files)


def _expand_url(url: str, options: StorageOptions) -> list[str | xr.Dataset]:
    is_pattern = "*" in path_of(url).name
    if url.startswith("/vsi") or (path_of(url).suffix and not is_pattern):
        return [url]
    folder = Location(url.rpartition("/")[0] if is_pattern else url, options)
    names = folder.names()
    if {"zarr.json", ".zgroup"} & set(names):
        return [open_zarr(folder, **AS_STORED)]
    names = fnmatch.filter(names, path_of(url).name if is_pattern else "*")
    wanted = list(filter(is_raster_name, names))
    if not wanted:
        raise FileNotFoundError(
            f"No GeoTIFF, Zarr or other raster found at {folder}. Check the URL and storage_options."
        )
    log_left_out(set(names) - set(wanted))
    return [(folder / name).place for name in wanted]


def _open(item: str | xr.Dataset, options: StorageOptions) -> list[OpenSource]:
    if isinstance(item, xr.Dataset):
        layers = _layers_of(item)
        return [OpenSource(layers, f"The Dataset with {layers.names[0]!r}", None)]
    path = path_of(item)
    if path.suffix.lower() == ".zarr" or is_zarr(Path(item)):
        datasets = [open_zarr(Location(item, options), **AS_STORED)]
    elif path.suffix.lower() in {*NETCDF_SUFFIXES, ".h5"} or path.name.lower().endswith(".nc.gz"):
        datasets = _open_netcdf(item)
    else:
        rasters = open_rasters(item, options)
        for raster in rasters:
            raster.names = distinct_band_names(raster.names, raster.stem, raster.label)
        return [OpenSource(raster, raster.label, raster.stem) for raster in rasters]
    try:
        return [OpenSource(_layers_of(dataset), path.name, path.stem) for dataset in datasets]
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _layers_of(dataset: xr.Dataset) -> Layers:
    return Layers(with_bands_apart(with_original_names(dataset)))


def _open_netcdf(location: str) -> list[xr.Dataset]:
    """Each group of the file that has layers, with the coordinates and the CRS of the groups above it."""
    if Location(location).is_remote:
        raise ValueError(
            f"{path_of(location).name}: NetCDF cannot be read in parts from a URL. Download it, or convert it to Zarr."
        )
    if location.startswith("/vsi"):
        raise ValueError(f"{path_of(location).name}: NetCDF cannot be read in parts from an archive. Unpack it.")
    groups = xr.open_groups(location, engine="netcdf4", cache=False, **AS_STORED)
    datasets = []
    for name, group in groups.items():
        for parent in (groups[str(path)] for path in path_of(name).parents):
            shared = [key for key, v in parent.variables.items() if key in group.dims or CRS_ATTRIBUTES & set(v.attrs)]
            group = group.assign_coords({key: parent[key].variable for key in shared if key not in group.variables})
        with suppress(ValueError):
            axes = set(axis_names(group))
            if any(axes <= set(array.dims) for array in group.data_vars.values()):
                datasets.append(group)
    return datasets or [groups["/"]]


def _with_tiles_joined(sources: list[OpenSource]) -> list[OpenSource]:
    """Put each image that Earth Engine exported as several files together again."""
    images: dict[tuple[object, str], list[RasterFile]] = {}
    for raster in (source.content for source in sources if isinstance(source.content, RasterFile)):
        if match := re.fullmatch(EARTH_ENGINE_TILE, raster.stem):
            images.setdefault((raster.folder, match[1]), []).append(raster)
    absorbed: list[RasterFile] = []
    for (_, stem), (first, *others) in images.items():
        # A pair of dates in a name looks like a row and a column.
        if others and not any(map(first.overlaps, others)):
            first.join(others, stem)
            absorbed += others
    kept = [source for source in sources if source.content not in absorbed]
    return [replace(item, stem=item.content.stem) if isinstance(item.content, RasterFile) else item for item in kept]
