"""`open_predictors`: files, stores and xarray objects to one lazy cube."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import xarray as xr

from xsoilcnn._checks import as_names, listing, require_known, require_unique, whole_number
from xsoilcnn._storage import StorageOptions
from xsoilcnn.cube.frame import Frame
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.packing import STALE_ATTRIBUTES, Packing
from xsoilcnn.cube.predictors import HISTORY, TYPE_ATTRIBUTE, is_categorical
from xsoilcnn.cube.rasters import RasterFile
from xsoilcnn.cube.resample import Resampler
from xsoilcnn.cube.sources import Source, expand, frame_of, label_of, open_source
from xsoilcnn.cube.tiles import choose_tile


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
    found = expand(source, storage_options)
    opened = [open_source(item, storage_options) for item in found]
    names = [name for item in opened for name in item.names]
    require_unique(names, "layer name", "Rename the files or bands, so that each predictor has its own name.")
    categorical = as_names(categorical)
    require_known(categorical, names, "categorical layer")
    overrides = nodata if isinstance(nodata, Mapping) else {} if nodata is None else dict.fromkeys(names, nodata)
    require_known(overrides, names, "layer in nodata:")

    frame = frame_of(opened[0] if like is None else like, storage_options)
    taken = [*map(str, frame.dims), "spatial_ref", "time"]
    require_unique([*names, *taken], "name", "It belongs to a coordinate of the cube: rename that layer.")
    tile = _automatic_tile(opened, frame, like is None) if chunks == "auto" else _explicit_tile(chunks, frame)

    variables, times = {}, {}
    for label, item in zip(map(label_of, found), opened, strict=True):
        layers = item if isinstance(item, Layers) else Layers(item.to_dataset(tile))
        resampler = None
        if not layers.grid.matches(frame.grid):
            if like is None:
                raise ValueError(
                    f"{label} ({layers.grid}) is not on the grid of {label_of(found[0])} ({frame.grid}). "
                    "To align the layers, pass like= with the file or xarray object whose grid the map should have."
                )
            resampler = Resampler(layers.grid, frame.grid, frame.chunks(tile))
            if not resampler.overlaps:
                raise ValueError(
                    f"{label} ({layers.grid}) does not overlap the grid of like= ({frame.grid}). "
                    "Check its CRS, or leave it out."
                )
        for name in layers.names:
            variables[name] = _on_frame(layers, name, frame, tile, resampler, name in categorical, overrides.get(name))
            if "time" in variables[name].dims:
                times[label] = layers.times.values
    shared_times = next(iter(times.values()), None)
    if not all(np.array_equal(own, shared_times) for own in times.values()):  # type: ignore[arg-type]
        raise ValueError(f"The time steps of {listing(times)} differ. Select or resample them to one set of dates.")
    cube = frame.dataset(variables)
    return cube.assign_coords(time=shared_times) if times else cube


def _on_frame(
    layers: Layers,
    name: str,
    frame: Frame,
    tile: tuple[int, int],
    resampler: Resampler | None,
    categorical: bool,
    nodata: float | None,
) -> xr.Variable:
    """One layer, unpacked and on the cube's grid, with a record of what was done to it."""
    described = layers.attrs(name)
    attrs = {key: value for key, value in described.items() if key not in STALE_ATTRIBUTES}
    packing, history = Packing.of(described), dict(attrs.pop(HISTORY))
    if nodata is not None:
        history["nodata"] = float(nodata) * packing.scale + packing.offset
        packing = replace(packing, nodata=(*packing.nodata, nodata))
    if categorical:
        attrs[TYPE_ATTRIBUTE] = "categorical"
    stored = layers.stored(name, (layers.frame if resampler else frame).chunks(tile))
    # A single step is a date stamp, which differs from file to file.
    stored = stored.isel({layers.time: 0}) if layers.steps([name]) == 1 else stored
    values = stored.data.map_blocks(packing.unpack, token="unpack", meta=np.empty((0,) * stored.ndim, np.float32))
    if stored.ndim > 1 and resampler:
        history["resampling"] = method = resampler.method(is_categorical(attrs))
        values = frame.flip(resampler(layers.frame.flip(values), method))
    elif stored.ndim > 1 and layers.frame.steps != frame.steps:
        values = frame.flip(layers.frame.flip(values))
    dims = ("time",) * (layers.time in stored.dims) + frame.dims * (stored.ndim > 1)
    return xr.Variable(dims, values, attrs, {HISTORY: history})


def _automatic_tile(opened: Sequence[RasterFile | Layers], frame: Frame, on_first_grid: bool) -> tuple[int, int]:
    grid, first, depth = frame.grid, opened[0], sum(len(item.names) for item in opened)
    tile = first.tile(depth) if on_first_grid and isinstance(first, Layers) else choose_tile(grid.shape, depth)
    striped = any(isinstance(item, RasterFile) and item.is_striped and item.shape[1:] == grid.shape for item in opened)
    return (min(tile[0], 256), grid.columns) if striped and grid.columns > 2 * tile[1] else tile


def _explicit_tile(chunks: object, frame: Frame) -> tuple[int, int]:
    if isinstance(chunks, Mapping):
        require_known(chunks, list(map(str, frame.dims)), "dimension in chunks:")
        chunks = tuple(chunks.get(dim, -1) for dim in frame.dims)
    sides = chunks if isinstance(chunks, tuple | list) and len(chunks) == 2 else (chunks, chunks)
    rows, columns = (side if side == -1 else whole_number("chunks", side) for side in sides)
    return rows, columns
