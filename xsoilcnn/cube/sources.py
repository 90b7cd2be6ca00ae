"""Open each of the files, stores and xarray objects that a `source` argument names."""

import fnmatch
import glob
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import xarray as xr

from xsoilcnn._core.storage import Location, StorageOptions, with_original_names
from xsoilcnn.cube.axes import with_regular_axes
from xsoilcnn.cube.band_names import as_dataset, distinct_band_names, split_bands
from xsoilcnn.cube.discovery import (
    NETCDF_SUFFIXES,
    ZARR_MARKERS,
    is_raster_name,
    is_zarr,
    locations_of,
    log_left_out,
    rasters_among,
)
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.rasters import RasterFile, open_rasters, path_of
from xsoilcnn.cube.stores import open_zarr
from xsoilcnn.geo.coordinates import CRS_ATTRIBUTES, GridCoords, axis_names

RasterSource = str | os.PathLike[str] | xr.Dataset | xr.DataArray

# Earth Engine adds the first row and column of each tile to the image's name.
EARTH_ENGINE_TILE_PATTERN = r"(.+?)-?\d{10}-\d{10}"
# xarray's keywords to leave the numbers as they are stored, for `Packing` to unpack.
AS_STORED: dict[str, Any] = {"chunks": None, "mask_and_scale": False, "decode_times": False}


@dataclass(frozen=True)
class OpenedSource:
    """The layers of one raster, NetCDF group, Zarr store or xarray object.

    Attributes
    ----------
    content
        The layers. A raster is still to be chunked, once the cube's chunks are known.
    label
        What messages call the source.
    stem
        The stem of its file, if it has one.
    """

    content: RasterFile | Layers
    label: str
    stem: str | None

    @property
    def coords(self) -> GridCoords:
        """The grid that the layers are on."""
        if isinstance(self.content, Layers):
            return self.content.coords
        return GridCoords.from_xarray(self.content.to_dataset((-1, -1)))

    def to_layers(self, tile_shape: tuple[int, int]) -> Layers:
        """Return the layers. Those of a raster are read in chunks of `tile_shape`."""
        if isinstance(self.content, Layers):
            return self.content
        return Layers(self.content.to_dataset(tile_shape))


def open_sources(source: Any, options: StorageOptions) -> list[OpenedSource]:
    """Open all that `source` names, without reading the layers' values."""
    opened = []
    for item in _expand(source, options):
        if isinstance(item, xr.Dataset):
            layers = _to_layers(item)
            opened.append(OpenedSource(layers, label=f"The Dataset with {layers.names[0]!r}", stem=None))
        else:
            opened += _open_location(item, options)
    return _join_earth_engine_tiles(opened)


def read_grid_coords(source: RasterSource, options: StorageOptions) -> GridCoords:
    """Return the grid of an xarray object, or of the first raster that `source` names."""
    if isinstance(source, xr.DataArray):
        source = source.coords.to_dataset().assign_attrs(source.attrs)
    if isinstance(source, xr.Dataset):
        return GridCoords.from_xarray(with_regular_axes(source))
    return open_sources(source, options)[0].coords


def _expand(source: Any, options: StorageOptions) -> list[str | xr.Dataset]:
    """Resolve lists, folders and patterns into Datasets and the locations of single files and stores."""
    if isinstance(source, xr.Dataset):
        return [source]
    if isinstance(source, xr.DataArray):
        return [as_dataset(source)]
    if isinstance(source, str | os.PathLike):
        location = os.fspath(source)
        if location.startswith("/vsi"):
            return [location]
        if "://" in location:
            return _expand_url(location, options)
        return list(_expand_path(location))
    items = [item for element in source for item in _expand(element, options)]
    if not items:
        raise ValueError("source is empty. Give at least one folder, file or xarray object.")
    return items


def _expand_path(location: str) -> list[str]:
    """Return the locations of the rasters at a local file, folder or pattern."""
    # Absolute, because the layers are read later, perhaps from another working directory.
    path = Path(location).expanduser().absolute()
    if path.exists():
        locations = locations_of(path) or rasters_among(path.iterdir())
    else:
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207
        locations = rasters_among(Path(match) for match in matches)
    if not locations:
        raise FileNotFoundError(
            f"No GeoTIFF, NetCDF, Zarr or other raster found at {location}. Check the path. "
            "For rasters in subfolders, give a pattern such as 'predictors/**/*.tif'."
        )
    return locations


def _expand_url(url: str, options: StorageOptions) -> list[str | xr.Dataset]:
    """Return the rasters at the URL of a file, a folder or a pattern. A folder that is a Zarr store is opened."""
    path = path_of(url)
    if "*" in path.name:
        folder = Location(url.rpartition("/")[0], options)
        pattern = path.name
    elif path.suffix:
        return [url]
    else:
        folder = Location(url, options)
        pattern = "*"
    names = folder.names()
    if ZARR_MARKERS & set(names):
        return [open_zarr(folder, **AS_STORED)]
    matches = fnmatch.filter(names, pattern)
    raster_names = [name for name in matches if is_raster_name(name)]
    if not raster_names:
        raise FileNotFoundError(
            f"No GeoTIFF, Zarr or other raster found at {folder}. Check the URL and storage_options."
        )
    log_left_out(set(matches) - set(raster_names))
    return [(folder / name).place for name in raster_names]


def _open_location(location: str, options: StorageOptions) -> list[OpenedSource]:
    """Open a Zarr store or a NetCDF file with xarray, and any other file with GDAL."""
    path = path_of(location)
    if path.suffix.lower() == ".zarr" or is_zarr(Path(location)):
        datasets = [open_zarr(Location(location, options), **AS_STORED)]
    elif _is_netcdf(path):
        datasets = _open_netcdf(location)
    else:
        rasters = open_rasters(location, options)
        for raster in rasters:
            raster.names = distinct_band_names(raster.names, raster.stem, raster.label)
        return [OpenedSource(raster, raster.label, raster.stem) for raster in rasters]
    try:
        return [OpenedSource(_to_layers(dataset), path.name, path.stem) for dataset in datasets]
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _to_layers(dataset: xr.Dataset) -> Layers:
    return Layers(split_bands(with_original_names(dataset)))


def _is_netcdf(path: PurePosixPath) -> bool:
    """Return whether a file is for the NetCDF reader, which also takes HDF5, and says why it cannot take gzip."""
    return path.suffix.lower() in {*NETCDF_SUFFIXES, ".h5"} or path.name.lower().endswith(".nc.gz")


def _open_netcdf(location: str) -> list[xr.Dataset]:
    """Open each group of a NetCDF file that has layers. If none has, return the root, for `Layers` to say why."""
    label = path_of(location).name
    if Location(location).is_remote:
        raise ValueError(f"{label}: NetCDF cannot be read in parts from a URL. Download it, or convert it to Zarr.")
    if location.startswith("/vsi"):
        raise ValueError(f"{label}: NetCDF cannot be read in parts from an archive. Unpack it.")
    groups = xr.open_groups(location, engine="netcdf4", cache=False, **AS_STORED)
    datasets = [_with_inherited_coords(groups, name) for name in groups]
    return [dataset for dataset in datasets if _has_layers(dataset)] or [groups["/"]]


def _with_inherited_coords(groups: Mapping[str, xr.Dataset], group_name: str) -> xr.Dataset:
    """Return a group with the coordinates and the CRS that it lacks, from the nearest groups above it."""
    group = groups[group_name]
    for parent_name in path_of(group_name).parents:
        inherited = {}
        for name, variable in groups[str(parent_name)].variables.items():
            is_axis_or_crs = name in group.dims or CRS_ATTRIBUTES & set(variable.attrs)
            if is_axis_or_crs and name not in group.variables:
                inherited[name] = variable
        group = group.assign_coords(inherited)
    return group


def _has_layers(dataset: xr.Dataset) -> bool:
    """Return whether any variable lies on two spatial dimensions."""
    try:
        axes = set(axis_names(dataset))
    except ValueError:
        return False
    return any(axes <= set(array.dims) for array in dataset.data_vars.values())


def _join_earth_engine_tiles(sources: list[OpenedSource]) -> list[OpenedSource]:
    """Put each image that Earth Engine exported as several files together again, in the place of its first tile."""
    other_tiles: list[RasterFile] = []
    for (_, image_name), (first, *others) in _group_tiles_by_image(sources).items():
        # A pair of dates in a name looks like a row and a column, but such files overlap.
        if others and not any(first.overlaps(other) for other in others):
            first.join_tiles(others, image_name)
            other_tiles += others
    joined = []
    for source in sources:
        if not isinstance(source.content, RasterFile):
            joined.append(source)
        elif source.content not in other_tiles:
            joined.append(replace(source, stem=source.content.stem))
    return joined


def _group_tiles_by_image(sources: list[OpenedSource]) -> dict[tuple[PurePosixPath, str], list[RasterFile]]:
    """Return the rasters that are named as Earth Engine's tiles, by their folder and the name of their image."""
    rasters = [source.content for source in sources if isinstance(source.content, RasterFile)]
    images: dict[tuple[PurePosixPath, str], list[RasterFile]] = {}
    for raster in rasters:
        match = re.fullmatch(EARTH_ENGINE_TILE_PATTERN, raster.stem)
        if match:
            images.setdefault((raster.folder, match[1]), []).append(raster)
    return images
