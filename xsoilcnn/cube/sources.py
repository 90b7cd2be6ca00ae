"""`open_predictors`: files, stores and xarray objects to one lazy cube."""

import fnmatch
import glob
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr

from xsoilcnn._checks import as_names, listing, require_known, require_unique, whole_number
from xsoilcnn._storage import Location, StorageOptions
from xsoilcnn.cube.frame import Frame
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.packing import STALE_ATTRIBUTES, Packing
from xsoilcnn.cube.predictors import HISTORY, TYPE_ATTRIBUTE, is_categorical
from xsoilcnn.cube.rasters import RasterFile, path_of
from xsoilcnn.cube.resample import Resampler
from xsoilcnn.cube.stores import open_zarr
from xsoilcnn.cube.tiles import choose_tile

Source = str | os.PathLike[str] | xr.Dataset | xr.DataArray

NETCDF_SUFFIXES = {".nc", ".nc4", ".cdf"}
FOLDER_SUFFIXES = {".tif", ".tiff", ".vrt", ".img", ".sdat", ".asc", ".bil", ".jp2", ".zarr", *NETCDF_SUFFIXES}


def open_predictors(
    source: Source | Iterable[Source],
    *,
    categorical: str | Iterable[str] = (),
    nodata: float | Mapping[str, float] | None = None,
    like: Source | None = None,
    chunks: Literal["auto"] | int | tuple[int, int] | Mapping[str, int] = "auto",
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Open covariate rasters as a lazy cube, one float32 variable per predictor.

    Nodata becomes NaN, and scale and offset are applied. A single-band file is named by its stem, the
    bands of any other by their descriptions, and NetCDF and Zarr variables keep their names and any
    time dimension.

    Parameters
    ----------
    source
        A folder, a glob, a raster, a NetCDF file, a Zarr store, a URL, an xarray object, or a list of these.
    categorical
        Layers that hold class codes. They are never interpolated, and models code them one-hot.
    nodata
        A stored value that means "missing" but is not declared: one for all layers, or one per name.
    like
        A file or an xarray object whose grid the cube takes. Layers on another grid are resampled:
        bilinear or nearest, and by average or mode when the new cells are 1.5 times as wide or more.
        Without it, all layers must share one grid.
    chunks
        The side of a chunk in cells, (rows, columns), or sizes by dimension. By default, wide files in strips
        get chunks of their whole width, so that no strip is decompressed twice.
    storage_options
        For URLs, the options of their fsspec file system, such as credentials or an endpoint.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube = xs.example_landscape().cube
    >>> coarse = xs.open_predictors(cube, like=cube.coarsen(x=2, y=2).mean())
    >>> coarse.elevation.shape, np.unique(coarse.geology).tolist()
    ((40, 40), [1.0, 2.0, 3.0])
    """
    opened = [(_label(item), _open(item, storage_options)) for item in _expand(source, storage_options)]
    names = [name for _, item in opened for name in item.names]
    require_unique(names, "layer name", "Rename the files or bands, so that each predictor has its own name.")
    categorical = as_names(categorical)
    require_known(categorical, names, "categorical layer")
    overrides = nodata if isinstance(nodata, Mapping) else {} if nodata is None else dict.fromkeys(names, nodata)
    require_known(overrides, names, "layer in nodata:")

    first_label, first = opened[0]
    frame = frame_of(first if like is None else like, storage_options)
    taken = [*map(str, frame.dims), "spatial_ref", "time"]
    require_unique([*names, *taken], "name", "It belongs to a coordinate of the cube: rename that layer.")
    if chunks != "auto":
        tile = _explicit_tile(chunks, frame)
    elif like is None and isinstance(first, Layers):
        tile = first.tile(len(names))
    else:
        tile = choose_tile(frame.grid.shape, len(names))
    striped = any(
        isinstance(item, RasterFile) and item.is_striped and item.shape[1:] == frame.grid.shape for _, item in opened
    )
    if chunks == "auto" and striped and frame.grid.columns > 2 * tile[1]:
        tile = min(tile[0], 256), frame.grid.columns
    target_chunks = frame.chunks(tile)

    variables, times = {}, {}
    for label, item in opened:
        layers = item if isinstance(item, Layers) else Layers(item.to_dataset(tile))
        resampler = None
        if not layers.grid.matches(frame.grid):
            if like is None:
                raise ValueError(
                    f"{label} ({layers.grid}) is not on the grid of {first_label} ({frame.grid}). "
                    "To align the layers, pass like= with the file or xarray object whose grid the map should have."
                )
            resampler = Resampler(layers.grid, frame.grid, target_chunks)
            if not resampler.overlaps:
                raise ValueError(
                    f"{label} ({layers.grid}) does not overlap the grid of like= ({frame.grid}). "
                    "Check its CRS, or leave it out."
                )
        is_turned = resampler is not None or layers.frame.steps != frame.steps
        for name in layers.names:
            attrs, packing = layers.attrs(name), Packing.of(layers.attrs(name))
            attrs = {key: value for key, value in attrs.items() if key not in STALE_ATTRIBUTES}
            history = dict(attrs.pop(HISTORY))
            if name in overrides:
                history["nodata"] = float(overrides[name]) * packing.scale + packing.offset
                packing = replace(packing, nodata=(*packing.nodata, overrides[name]))
            if name in categorical:
                attrs[TYPE_ATTRIBUTE] = "categorical"
            stored = layers.stored(name, layers.frame.chunks(tile) if resampler else target_chunks)
            # A single step is a date stamp, which differs from file to file.
            stored = stored.isel({layers.time: 0}) if layers.steps([name]) == 1 else stored
            values = stored.data.map_blocks(
                packing.unpack, token="unpack", meta=np.empty((0,) * stored.ndim, np.float32)
            )
            values = layers.frame.flip(values) if stored.ndim > 1 and is_turned else values
            dims = ("time",) * (layers.time in stored.dims) + frame.dims * (stored.ndim > 1)
            if "time" in dims:
                times[label] = layers.times.values
            if resampler and stored.ndim > 1:
                history["resampling"] = method = resampler.method(is_categorical(attrs))
                values = resampler(values, method)
            variables[name] = xr.Variable(
                dims, frame.flip(values) if stored.ndim > 1 and is_turned else values, attrs, {HISTORY: history}
            )
    shared_times = next(iter(times.values()), None)
    if not all(np.array_equal(own, shared_times) for own in times.values()):  # type: ignore[arg-type]
        raise ValueError(f"The time steps of {listing(times)} differ. Select or resample them to one set of dates.")
    cube = frame.dataset(variables)
    return cube.assign_coords(time=shared_times) if times else cube


def _expand(source: Any, options: StorageOptions) -> list[str | xr.Dataset]:
    """Resolve lists, folders and globs into single files, stores and Datasets."""
    if isinstance(source, xr.Dataset):
        return [source]
    if isinstance(source, xr.DataArray):
        if source.name is None:
            raise ValueError("A DataArray needs a name to be a predictor: use array.rename('elevation').")
        return [source.to_dataset()]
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


def _label(item: str | xr.Dataset) -> str:
    return path_of(item).name if isinstance(item, str) else f"The Dataset with {next(iter(item), 'nothing')!r}"


def _open(item: str | xr.Dataset, options: StorageOptions) -> RasterFile | Layers:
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
            f"{_label(item)}: NetCDF cannot be read in parts from a URL. Download it, or convert it to Zarr."
        )
    dataset = (
        open_zarr(Location(item, options), **raw)
        if engine == "zarr"
        else xr.open_dataset(item, engine=engine, cache=False, **raw)
    )
    try:
        return Layers(dataset)
    except ValueError as error:
        raise ValueError(f"{_label(item)}: {error}") from None


def frame_of(item: Source | RasterFile | Layers, options: StorageOptions) -> Frame:
    if isinstance(item, Layers):
        return item.frame
    if isinstance(item, RasterFile):
        return Frame.of(item.to_dataset((-1, -1)))
    if isinstance(item, xr.Dataset | xr.DataArray):
        return Frame.of(item)
    return frame_of(_open(_expand(item, options)[0], options), options)


def _explicit_tile(chunks: object, frame: Frame) -> tuple[int, int]:
    if isinstance(chunks, Mapping):
        require_known(chunks, list(map(str, frame.dims)), "dimension in chunks:")
        chunks = tuple(chunks.get(dim, -1) for dim in frame.dims)
    sides = chunks if isinstance(chunks, tuple | list) and len(chunks) == 2 else (chunks, chunks)
    rows, columns = (side if side == -1 else whole_number("chunks", side) for side in sides)
    return rows, columns
