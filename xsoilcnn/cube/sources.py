"""Finding the files and stores that a `source` names, and opening each."""

import fnmatch
import glob
import logging
import os
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.storage import Location, StorageOptions, with_original_names
from xsoilcnn.cube.axes import with_regular_axes
from xsoilcnn.cube.band_metadata import as_dataset, distinct_band_names, with_bands_apart
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.rasters import RasterFile, open_header, open_rasters, path_of
from xsoilcnn.cube.stores import open_zarr
from xsoilcnn.geo.coordinates import CRS_ATTRIBUTES, GridCoords, axis_names

logger = logging.getLogger(__name__)

NETCDF_SUFFIXES = {".nc", ".nc4", ".cdf", ".netcdf"}
# A file with one of these is a raster, so it is an error if it does not open.
RASTER_SUFFIXES = {
    *NETCDF_SUFFIXES,
    *(".tif", ".tiff", ".vrt", ".img", ".sdat", ".sg-grd-z", ".asc", ".bil", ".bip", ".bsq", ".flt", ".grd", ".ers"),
    *(".jp2", ".ecw", ".sid", ".kea", ".hgt", ".hdf", ".he5", ".grb", ".grb2", ".grib", ".grib2", ".zarr"),
}
SIDE_FILE_SUFFIXES = {
    *(".aux", ".xml", ".ovr", ".rrd", ".msk", ".prj", ".hdr", ".stx", ".clr", ".qml", ".cpg", ".dbf", ".shx"),
    *(".tfw", ".tifw", ".wld", ".pgw", ".jgw", ".rdc", ".ref", ".smp", ".gri", ".sgrd", ".mgrd", ".ige", ".rde"),
}
# GDAL would search a table for a grid of points.
TABLE_SUFFIXES = {".csv", ".tsv"}
# In an archive: folders, and what macOS adds.
NO_CONTENT = r"/$|__MACOSX"
PICTURE_DRIVERS = {"PNG", "JPEG", "GIF", "BMP", "WEBP", "PDF"}


def is_zarr(path: Path) -> bool:
    return path.suffix.lower() == ".zarr" or any((path / marker).exists() for marker in ("zarr.json", ".zgroup"))


def is_raster_name(name: str) -> bool:
    return PurePath(name).suffix.lower() in RASTER_SUFFIXES


def locations_of(path: Path) -> list[str]:
    """What to open for a file, a Zarr store or an Esri grid. Nothing, for any other folder."""
    if path.is_dir():
        header = next(path.glob("[hH][dD][rR].[aA][dD][fF]"), None)
        return [str(path)] if is_zarr(path) else [str(header)] if header else []
    if path.suffix.lower() == ".gz":
        return [f"/vsigzip/{path}"]
    if path.suffix.lower() == ".zip" and (members := _rasters_in_archive(path)):
        with zipfile.ZipFile(path) as archive:
            log_left_out(name for name in archive.namelist() if name not in members and not re.search(NO_CONTENT, name))
        return [f"/vsizip/{path}/{member}" for member in members]
    return [str(path)]


def rasters_among(paths: Iterable[Path]) -> list[str]:
    """The locations of the rasters among a folder's entries or a pattern's matches, in the order of their names."""
    visible = sorted(path for path in paths if not path.name.startswith("."))
    rasters = [path for path in visible if _is_surely_raster(path)]
    taken = {path.with_suffix("") for path in rasters}
    left_out = []
    # The largest first: beside a header, GDAL takes any file of that name for the cells.
    for path in sorted(set(visible) - set(rasters), key=_size, reverse=True):
        if path.is_file() and path.suffix.lower() in SIDE_FILE_SUFFIXES:
            continue
        if path.suffix.lower() == ".zip":
            _require_unpacked(path)
        elif _opens_as_raster(path, beside_raster=path.with_suffix("") in taken):
            rasters.append(path)
            taken.add(path.with_suffix(""))
            continue
        # ER Mapper keeps the cells in a file without a suffix. A recursive pattern matches folders as well.
        if not (path.is_file() and path in taken) and not any(path in raster.parents for raster in rasters):
            left_out.append(path.name + "/" * path.is_dir())
    if rasters:
        log_left_out(left_out)
    return [location for path in sorted(rasters) for location in locations_of(path)]


def log_left_out(names: Iterable[str]) -> None:
    if others := sorted(name for name in names if PurePath(name).suffix.lower() not in SIDE_FILE_SUFFIXES):
        logger.warning(
            "Left out of the predictors: %s. Only the rasters directly in a folder are read, so name any others.",
            join_names(others),
        )


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _is_surely_raster(path: Path) -> bool:
    if path.is_dir():
        return bool(locations_of(path))
    if path.suffix.lower() == ".gz":
        return is_raster_name(path.stem) and not path.with_suffix("").exists()
    return is_raster_name(path.name)


def _opens_as_raster(path: Path, beside_raster: bool) -> bool:
    is_backup = is_raster_name(path.stem) or path.name.endswith("~") or path.suffix.lower() in {".bak", ".old"}
    if not path.is_file() or is_backup or path.suffix.lower() in TABLE_SUFFIXES:
        return False
    try:
        with open_header(str(path)) as raster:
            if raster.driver in PICTURE_DRIVERS:
                return not raster.transform.is_identity
            if raster.driver == "XYZ":
                return path.suffix.lower() == ".xyz"
            if raster.driver in {"EHdr", "ENVI", "GenBin"} and beside_raster:
                return False
            return bool(raster.count or raster.subdatasets)
    except OSError:
        return False


def _rasters_in_archive(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        names = {name for name in archive.namelist() if not re.search(NO_CONTENT, name)}
    # An Idrisi raster is told from reStructuredText by its header.
    idrisi = {name for name in names if name.endswith(".rst") and f"{name.removesuffix('.rst')}.rdc" in names}
    return sorted(idrisi.union(filter(is_raster_name, names)))


def _require_unpacked(archive: Path) -> None:
    """An archive beside the rasters may hold more predictors, or old ones, or maps."""
    members = [PurePath(member).name for member in _rasters_in_archive(archive)]
    if packed := [name for name in members if not (archive.parent / name).exists()]:
        raise ValueError(
            f"{archive.name} holds the rasters {join_names(packed, 3)}, which would be left out. "
            "If they are predictors, "
            "unpack it there. If not, move it, or name the predictors with a pattern such as '*.tif'."
        )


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
    def frame(self) -> GridCoords:
        if isinstance(self.content, Layers):
            return self.content.frame
        return GridCoords.of(self.content.to_dataset((-1, -1)))


def open_sources(source: Any, options: StorageOptions) -> list[OpenSource]:
    opened = [part for item in _expand(source, options) for part in _open(item, options)]
    return _with_tiles_joined(opened)


def frame_of(source: Source, options: StorageOptions) -> GridCoords:
    """The grid of an xarray object, or of the first raster that `source` names."""
    if isinstance(source, xr.DataArray):
        source = source.coords.to_dataset().assign_attrs(source.attrs)
    if isinstance(source, xr.Dataset):
        return GridCoords.of(with_regular_axes(source))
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
