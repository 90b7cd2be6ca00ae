"""`open_predictors`: files, stores and xarray objects to one lazy cube."""

import glob
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr

from xsoilcnn._checks import as_names, listing, require_known, require_unique, whole_number
from xsoilcnn.cube.frame import Frame
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.packing import PACKING_ATTRIBUTES, Packing
from xsoilcnn.cube.predictors import HISTORY, TYPE_ATTRIBUTE, is_categorical
from xsoilcnn.cube.rasters import RasterFile, path_of
from xsoilcnn.cube.resample import Resampler
from xsoilcnn.cube.tiles import choose_tile

Source = str | os.PathLike[str] | xr.Dataset | xr.DataArray

NETCDF_SUFFIXES = {".nc", ".nc4", ".cdf"}
FOLDER_SUFFIXES = {".tif", ".tiff", ".vrt", ".img", ".sdat", ".asc", ".bil", ".jp2", ".zarr", *NETCDF_SUFFIXES}
# They describe the stored numbers, and would mislead whatever reads the unpacked ones.
STALE_ATTRIBUTES = {
    *PACKING_ATTRIBUTES,
    "grid_mapping",
    "coordinates",
    "valid_range",
    "valid_min",
    "valid_max",
}


def open_predictors(
    source: Source | Iterable[Source],
    *,
    categorical: str | Iterable[str] = (),
    nodata: float | Mapping[str, float] | None = None,
    like: Source | None = None,
    chunks: Literal["auto"] | int | tuple[int, int] | Mapping[str, int] = "auto",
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
        The side of a chunk in cells, (rows, columns), or sizes by dimension.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube = xs.example_landscape().cube
    >>> coarse = xs.open_predictors(cube, like=cube.coarsen(x=2, y=2).mean())
    >>> coarse.elevation.shape, np.unique(coarse.geology).tolist()
    ((40, 40), [1.0, 2.0, 3.0])
    """
    opened = [(_label(item), _open(item)) for item in _expand(source)]
    names = [name for _, item in opened for name in item.names]
    require_unique(names, "layer name", "Rename the files or bands, so that each predictor has its own name.")
    categorical = as_names(categorical)
    require_known(categorical, names, "categorical layer")
    overrides = nodata if isinstance(nodata, Mapping) else {} if nodata is None else dict.fromkeys(names, nodata)
    require_known(overrides, names, "layer in nodata:")

    first_label, first = opened[0]
    frame = _frame_of(first if like is None else like)
    taken = [*map(str, frame.dims), "spatial_ref", "time"]
    require_unique([*names, *taken], "name", "It belongs to a coordinate of the cube: rename that layer.")
    if chunks != "auto":
        tile = _explicit_tile(chunks, frame)
    elif like is None and isinstance(first, Layers):
        tile = first.tile(len(names))
    else:
        tile = choose_tile(frame.grid.shape, len(names))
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
            values = stored.data.map_blocks(packing.unpack, meta=np.empty((0,) * stored.ndim, np.float32))
            dims = ("time",) * (layers.time in stored.dims) + frame.dims * (stored.ndim > 1)
            if "time" in dims:
                times[label] = layers.times.values
            if resampler and stored.ndim > 1:
                history["resampling"] = method = resampler.method(is_categorical(attrs))
                values = resampler(values, method)
            variables[name] = xr.Variable(
                dims, frame.flip(values) if stored.ndim > 1 else values, attrs, {HISTORY: history}
            )
    shared_times = next(iter(times.values()), None)
    if not all(np.array_equal(own, shared_times) for own in times.values()):  # type: ignore[arg-type]
        raise ValueError(f"The time steps of {listing(times)} differ. Select or resample them to one set of dates.")
    cube = frame.dataset(variables)
    return cube.assign_coords(time=shared_times) if times else cube


def _expand(source: Any) -> list[str | xr.Dataset]:
    """Resolve lists, folders and globs into single files, stores and Datasets."""
    if isinstance(source, xr.Dataset):
        return [source]
    if isinstance(source, xr.DataArray):
        if source.name is None:
            raise ValueError("A DataArray needs a name to be a predictor: use array.rename('elevation').")
        return [source.to_dataset()]
    if not isinstance(source, str | os.PathLike):
        found = [single for item in source for single in _expand(item)]
        if not found:
            raise ValueError("source is empty. Give at least one folder, file or xarray object.")
        return found
    location = os.fspath(source)
    if "://" in location or location.startswith("/vsi"):
        return [location]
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


def _is_zarr(location: str) -> bool:
    markers = (Path(location, marker) for marker in ("zarr.json", ".zgroup"))
    return path_of(location).suffix.lower() == ".zarr" or any(map(Path.exists, markers))


def _label(item: str | xr.Dataset) -> str:
    return path_of(item).name if isinstance(item, str) else f"The Dataset with {next(iter(item), 'nothing')!r}"


def _open(item: str | xr.Dataset) -> RasterFile | Layers:
    if isinstance(item, xr.Dataset):
        return Layers(item)
    engine = "zarr" if _is_zarr(item) else "netcdf4" if path_of(item).suffix.lower() in NETCDF_SUFFIXES else None
    if engine is None:
        raster = RasterFile(item)
        require_unique(raster.names, f"band name in {raster.label}:", "Give each band its own description.")
        return raster
    dataset = xr.open_dataset(item, engine=engine, chunks=None, cache=False, mask_and_scale=False, decode_times=False)
    try:
        return Layers(dataset)
    except ValueError as error:
        raise ValueError(f"{_label(item)}: {error}") from None


def _frame_of(item: Source | RasterFile | Layers) -> Frame:
    if isinstance(item, Layers):
        return item.frame
    if isinstance(item, RasterFile):
        return Frame.of(item.to_dataset((-1, -1)))
    if isinstance(item, xr.Dataset | xr.DataArray):
        return Frame.of(item)
    return _frame_of(_open(_expand(item)[0]))


def _explicit_tile(chunks: object, frame: Frame) -> tuple[int, int]:
    if isinstance(chunks, Mapping):
        require_known(chunks, list(map(str, frame.dims)), "dimension in chunks:")
        chunks = tuple(chunks.get(dim, -1) for dim in frame.dims)
    sides = chunks if isinstance(chunks, tuple | list) and len(chunks) == 2 else (chunks, chunks)
    rows, columns = (side if side == -1 else whole_number("chunks", side) for side in sides)
    return rows, columns
