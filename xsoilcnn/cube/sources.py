"""Finding the files and stores that a `source` names, and opening each."""

import fnmatch
import glob
import os
from pathlib import Path
from typing import Any

import xarray as xr

from xsoilcnn._checks import require_unique
from xsoilcnn._storage import Location, StorageOptions
from xsoilcnn.cube.frame import Frame
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.rasters import RasterFile, path_of
from xsoilcnn.cube.stores import open_zarr

Source = str | os.PathLike[str] | xr.Dataset | xr.DataArray

NETCDF_SUFFIXES = {".nc", ".nc4", ".cdf"}
FOLDER_SUFFIXES = {".tif", ".tiff", ".vrt", ".img", ".sdat", ".asc", ".bil", ".jp2", ".zarr", *NETCDF_SUFFIXES}


def expand(source: Any, options: StorageOptions) -> list[str | xr.Dataset]:
    """Resolve lists, folders and globs into single files, stores and Datasets."""
    if isinstance(source, xr.Dataset):
        return [source]
    if isinstance(source, xr.DataArray):
        if source.name is None:
            raise ValueError("A DataArray needs a name to be a predictor: use array.rename('elevation').")
        return [source.to_dataset()]
    if not isinstance(source, str | os.PathLike):
        found = [single for item in source for single in expand(item, options)]
        if not found:
            raise ValueError("source is empty. Give at least one folder, file or xarray object.")
        return found
    location = os.fspath(source)
    if "://" in location or location.startswith("/vsi"):
        return _expand_url(location, options)
    # Absolute, because the layers are read later, perhaps from another working directory.
    path = Path(location).expanduser().absolute()
    if path.is_file() or (path.is_dir() and _is_zarr(str(path))):
        return [str(path)]
    candidates = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    suffixes = FOLDER_SUFFIXES if path.is_dir() else {*FOLDER_SUFFIXES, path.suffix.lower()} - {""}
    files = [file for file in candidates if file.suffix.lower() in suffixes and file.name[0] != "."]
    if not files:
        raise FileNotFoundError(f"No GeoTIFF, NetCDF, Zarr or other raster found at {location}. Check the path.")
    return [str(file) for file in sorted(files)]


def _expand_url(url: str, options: StorageOptions) -> list[str | xr.Dataset]:
    is_pattern = "*" in path_of(url).name
    if url.startswith("/vsi") or (path_of(url).suffix and not is_pattern):
        return [url]
    folder = Location(url.rpartition("/")[0] if is_pattern else url, options)
    names = folder.names()
    if {"zarr.json", ".zgroup"} & set(names):
        return [open_zarr(folder, chunks=None, mask_and_scale=False, decode_times=False)]
    wanted = [
        name
        for name in fnmatch.filter(names, path_of(url).name if is_pattern else "*")
        if Path(name).suffix.lower() in FOLDER_SUFFIXES
    ]
    if not wanted:
        raise FileNotFoundError(
            f"No GeoTIFF, Zarr or other raster found at {folder}. Check the URL and storage_options."
        )
    return [(folder / name).place for name in wanted]


def _is_zarr(location: str) -> bool:
    markers = (Path(location, marker) for marker in ("zarr.json", ".zgroup"))
    return path_of(location).suffix.lower() == ".zarr" or any(map(Path.exists, markers))


def label_of(item: str | xr.Dataset) -> str:
    return path_of(item).name if isinstance(item, str) else f"The Dataset with {next(iter(item), 'nothing')!r}"


def open_source(item: str | xr.Dataset, options: StorageOptions) -> RasterFile | Layers:
    if isinstance(item, xr.Dataset):
        return Layers(item)
    engine = "zarr" if _is_zarr(item) else "netcdf4" if path_of(item).suffix.lower() in NETCDF_SUFFIXES else None
    if engine is None:
        raster = RasterFile(item, options)
        require_unique(raster.names, f"band name in {raster.label}:", "Give each band its own description.")
        return raster
    raw: dict[str, Any] = {"chunks": None, "mask_and_scale": False, "decode_times": False}
    if engine == "netcdf4" and Location(item).is_remote:
        raise ValueError(
            f"{label_of(item)}: NetCDF cannot be read in parts from a URL. Download it, or convert it to Zarr."
        )
    dataset = (
        open_zarr(Location(item, options), **raw)
        if engine == "zarr"
        else xr.open_dataset(item, engine=engine, cache=False, **raw)
    )
    try:
        return Layers(dataset)
    except ValueError as error:
        raise ValueError(f"{label_of(item)}: {error}") from None


def frame_of(item: Source | RasterFile | Layers, options: StorageOptions) -> Frame:
    if isinstance(item, Layers):
        return item.frame
    if isinstance(item, RasterFile):
        return Frame.of(item.to_dataset((-1, -1)))
    if isinstance(item, xr.Dataset | xr.DataArray):
        return Frame.of(item)
    return frame_of(open_source(expand(item, options)[0], options), options)
