"""`open_predictors`: files, stores and xarray objects to one lazy cube."""

import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import dask.array as da
import numpy as np
import xarray as xr

from xsoilcnn._core.checks import as_integer, as_names, join_names, require_known, require_unique
from xsoilcnn._core.storage import StorageOptions
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.cube.band_names import predictor_names
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.nodata import CODES_AMONG_CLASSES, UNDECLARED_ATTRIBUTE, USUAL_CODES
from xsoilcnn.cube.packing import NODATA_ATTRIBUTES, STALE_ATTRIBUTES, UNBOUNDED, Packing, mask_fills
from xsoilcnn.cube.predictors import HISTORY_KEY, TYPE_ATTRIBUTE, is_categorical
from xsoilcnn.cube.raster_metadata import LEGEND_TYPE
from xsoilcnn.cube.rasters import RasterFile
from xsoilcnn.cube.resample import Resampler
from xsoilcnn.cube.sources import OpenedSource, RasterSource, open_sources, read_grid_coords
from xsoilcnn.cube.tiles import lazy_tile_shape
from xsoilcnn.geo.coordinates import Chunks, GridCoords
from xsoilcnn.geo.grid import Grid

logger = logging.getLogger(__name__)

# A stored value or several; False for none; or None to go by the usual codes.
Nodata = float | Sequence[float] | None

# Usual nodata codes that may be classes too, such as 9999.
POSSIBLE_CLASS_CODES = set(USUAL_CODES) - set(CODES_AMONG_CLASSES)
# A chunk with up to so many distinct whole numbers may hold classes.
MAX_UNDECLARED_CLASSES = 16
# A chunk that spans the width of a file in strips has at most so many rows.
MAX_STRIP_ROWS = 256


@dataclass(frozen=True)
class LayerSettings:
    """What the cube calls a layer, and the type and the nodata that the user gave for it, if any."""

    name: str
    declared_type: str | None
    nodata: Nodata


def open_predictors(
    source: RasterSource | Iterable[RasterSource],
    *,
    categorical: str | Iterable[str] = (),
    continuous: str | Iterable[str] = (),
    nodata: Nodata | Mapping[str, Nodata] = None,
    like: RasterSource | None = None,
    chunks: Literal["auto"] | int | tuple[int, int] | Mapping[str, int] = "auto",
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Open covariate rasters as a lazy cube, with one float32 variable per predictor.

    Nodata, masked cells and values outside a declared valid range become NaN, and scale and offset are applied.
    A single-band file is named by its stem, the bands of any other by their descriptions, and NetCDF and Zarr
    variables keep their names and any time dimension.

    Parameters
    ----------
    source : str, path, Dataset, DataArray or a list of these
        A folder, a glob, a raster, a NetCDF file, a Zarr store, a URL or an xarray object.
    categorical : str or list of str, default ()
        The layers that hold class codes. They are never interpolated, and models code them one-hot. A layer whose file
        has a legend, of names or of colours, is categorical without this.
    continuous : str or list of str, default ()
        The layers that hold measurements, although their files have a legend.
    nodata : float, list of float, False or dict, optional
        A stored value, or several, that means "missing" but is not declared: for all layers, or in a dict by name.
        Usual codes, such as -9999, are masked anyway where they stand apart from a layer's values. False keeps them,
        and disregards a valid range.
    like : str, path, Dataset or DataArray, optional
        A file or an xarray object whose grid the cube takes. Layers on another grid are resampled: measurements
        bilinearly and classes from the nearest cell, or by average and mode when the new cells are 1.5 times as wide
        or more. Without it, all layers must share one grid.
    chunks : "auto", int, (int, int) or dict, default "auto"
        The side of a chunk in cells, its (rows, columns), or its sizes by dimension; -1 is a whole axis. With "auto",
        wide files in strips get chunks of their whole width, so that no strip is decompressed twice.
    storage_options : dict, optional
        For URLs, the options of their fsspec file system, such as credentials or an endpoint.

    Returns
    -------
    xarray.Dataset
        The predictors as Dask arrays, on the grid of `like` or else of the first source, with its CRS. Their values
        are read when they are needed.

    Examples
    --------
    Open a folder of GeoTIFFs, which is here written from the example landscape:

    >>> import tempfile
    >>> import xsoilcnn as xs
    >>> layers = xs.example_landscape().cube[["elevation", "geology"]]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     layers.elevation.rio.to_raster(f"{folder}/dem.tif")
    ...     layers.geology.rio.to_raster(f"{folder}/rock.tif")
    ...     cube = xs.open_predictors(folder, categorical="rock").compute()
    >>> list(cube), cube.dem.shape
    (['dem', 'rock'], (80, 80))

    Resample it to cells twice as wide. The elevations are averaged, and the classes stay classes:

    >>> coarse = xs.open_predictors(cube, like=cube.coarsen(x=2, y=2).mean())
    >>> coarse.dem.shape, np.unique(coarse.rock).tolist()
    ((40, 40), [1.0, 2.0, 3.0])
    """
    sources = open_sources(source, storage_options)
    names_by_source = predictor_names([opened.content.names for opened in sources], [opened.stem for opened in sources])
    names = [name for source_names in names_by_source for name in source_names]
    settings = _layer_settings(names, as_names(categorical), as_names(continuous), nodata)

    coords = sources[0].coords if like is None else read_grid_coords(like, storage_options)
    coordinate_names = [*map(str, coords.dims), "spatial_ref", "time"]
    require_unique([*names, *coordinate_names], "name", "It belongs to a coordinate of the cube: rename that layer.")
    if chunks == "auto":
        tile_shape = _automatic_tile_shape(sources, coords.grid, is_first_grid=like is None)
    else:
        tile_shape = _parse_chunks(chunks, coords)

    variables = {}
    times_by_source = {}
    for opened, source_names in zip(sources, names_by_source, strict=True):
        layers = opened.to_layers(tile_shape)
        if layers.ancillary:
            logger.warning("Left out of the predictors, as describing other layers: %s.", join_names(layers.ancillary))
        if layers.grid.matches(coords.grid):
            resampler = None
        elif like is None:
            raise _other_grid_error(opened.label, layers.grid, sources[0].label, coords.grid)
        else:
            resampler = _make_resampler(opened.label, layers.grid, coords, tile_shape)
        for stored_name, name in zip(layers.names, source_names, strict=True):
            variables[name] = _open_layer(layers, stored_name, settings[name], coords, tile_shape, resampler)
            if "time" in variables[name].dims:
                times_by_source[opened.label] = layers.times.values

    if not times_by_source:
        return coords.dataset(variables)
    times = _shared_times(times_by_source)
    return coords.dataset(variables).assign_coords(time=times)


def _layer_settings(
    names: Sequence[str], categorical: Sequence[str], continuous: Sequence[str], nodata: Nodata | Mapping[str, Nodata]
) -> dict[str, LayerSettings]:
    """Check what the user declared about the layers, and return it by layer."""
    require_known(categorical, names, "categorical layer")
    require_known(continuous, names, "continuous layer")
    in_both = sorted(set(categorical) & set(continuous))
    if in_both:
        raise ValueError(f"{join_names(in_both)} is declared both categorical and continuous. Choose one.")
    types = dict.fromkeys(categorical, "categorical") | dict.fromkeys(continuous, "continuous")
    nodata_by_name = nodata if isinstance(nodata, Mapping) else dict.fromkeys(names, nodata)
    require_known(nodata_by_name, names, "layer in nodata:")
    return {name: LayerSettings(name, types.get(name), nodata_by_name.get(name)) for name in names}


def _automatic_tile_shape(sources: Sequence[OpenedSource], grid: Grid, is_first_grid: bool) -> tuple[int, int]:
    """Choose the cube's chunks. If `grid` is that of the first source, they follow any chunks that it has."""
    contents = [opened.content for opened in sources]
    n_layers = sum(len(content.names) for content in contents)
    if is_first_grid and isinstance(contents[0], Layers):
        n_rows, n_columns = contents[0].tile_shape(n_layers)
    else:
        n_rows, n_columns = lazy_tile_shape(grid.shape, n_layers)
    rasters = [content for content in contents if isinstance(content, RasterFile)]
    has_strips = any(raster.is_striped and raster.shape[1:] == grid.shape for raster in rasters)
    if has_strips and grid.columns > 2 * n_columns:
        # Each chunk along a row would decompress the same strips again.
        return min(n_rows, MAX_STRIP_ROWS), grid.columns
    return n_rows, n_columns


def _parse_chunks(chunks: object, coords: GridCoords) -> tuple[int, int]:
    """Convert the user's `chunks` to numbers of rows and of columns, where -1 is a whole axis."""
    if isinstance(chunks, Mapping):
        require_known(chunks, [str(dim) for dim in coords.dims], "dimension in chunks:")
        sides = [chunks.get(dim, -1) for dim in coords.dims]
    elif isinstance(chunks, tuple | list) and len(chunks) == 2:
        sides = list(chunks)
    else:
        sides = [chunks, chunks]
    n_rows, n_columns = [side if side == -1 else as_integer("chunks", side) for side in sides]
    return n_rows, n_columns


def _other_grid_error(label: str, grid: Grid, first_label: str, first_grid: Grid) -> ValueError:
    """Return the error for a source that is not on the first one's grid, with the likelier remedy."""
    finding = f"{label} ({grid}) is not on the grid of {first_label} ({first_grid})."
    if _look_like_tiles(grid, first_grid):
        return ValueError(
            f"{finding} They look like tiles of one image. Join each layer's tiles into one file, for example with "
            "gdalbuildvrt, and open those. If they are separate layers, align them with like=."
        )
    return ValueError(
        f"{finding} To align the layers, pass like= with the file or xarray object whose grid the map should have."
    )


def _look_like_tiles(grid: Grid, other: Grid) -> bool:
    """Return whether two grids have the same kind of cells, and the middle of the first lies off the other."""
    west, south, east, north = grid.bounds
    _, _, is_inside = other.locate(np.array([(west + east) / 2]), np.array([(south + north) / 2]))
    return grid.crs == other.crs and grid.resolution.matches(other.resolution) and not is_inside.item()


def _make_resampler(label: str, grid: Grid, coords: GridCoords, tile_shape: tuple[int, int]) -> Resampler:
    """Return the resampler from a source's `grid` to the cube's, and refuse a source that lies elsewhere."""
    resampler = Resampler(grid, coords.grid, coords.chunks(tile_shape))
    if not resampler.overlaps:
        raise ValueError(
            f"{label} ({grid}) does not overlap the grid of like= ({coords.grid}). Check its CRS, or leave it out."
        )
    return resampler


def _shared_times(times_by_source: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the time steps of the sources that have any, and refuse them if they differ."""
    first, *_ = times_by_source.values()
    if not all(np.array_equal(times, first) for times in times_by_source.values()):
        raise ValueError(
            f"The time steps of {join_names(times_by_source)} differ. Select or resample them to one set of dates."
        )
    return first


def _open_layer(
    layers: Layers,
    stored_name: str,
    settings: LayerSettings,
    coords: GridCoords,
    tile_shape: tuple[int, int],
    resampler: Resampler | None,
) -> xr.Variable:
    """Return one layer, lazily unpacked and on the cube's grid, with the history of what was done to it."""
    is_resampled = resampler is not None
    attrs = _layer_attrs(layers.attrs(stored_name), settings)
    history = dict(attrs.pop(HISTORY_KEY))

    packing = layers.packing(stored_name, settings.name)
    if settings.nodata is False:
        packing = replace(packing, search=None, valid_range=UNBOUNDED)
    elif settings.nodata is not None:
        codes = np.ravel(settings.nodata).astype(float).tolist()
        packing = replace(packing, nodata=(*packing.nodata, *codes))
        # A model remembers the first code, as an unpacked value.
        history["nodata"] = codes[0] * packing.scale + packing.offset
    if packing.search and is_categorical(attrs):
        packing = replace(packing, search=packing.search.for_classes())
    if is_resampled:
        # Resampling blends a code into its neighbours, so a doubtful one is refused now or never.
        history.pop("stored", None)
    elif packing.search:
        # A doubtful code waits for `prepare` or `predict`, which know the predictor's type and rules.
        history.setdefault("stored", _stored_encoding(layers.variable(stored_name), packing))
        packing = replace(packing, search=packing.search.without_refusals())

    source_coords = layers.coords
    chunks = source_coords.chunks(tile_shape) if is_resampled else coords.chunks(tile_shape)
    values, has_time = _unpack_lazily(layers, stored_name, packing, chunks, is_resampled)
    dims: tuple[Hashable, ...] = ("time",) if has_time else ()
    varies_in_space = values.ndim > 1
    if varies_in_space:
        dims += coords.dims
        if resampler is not None:
            method = resampler.choose_method(is_categorical(attrs))
            history["resampling"] = method
            values = coords.flip(resampler.resample(source_coords.flip(values), method))
        elif source_coords.steps != coords.steps:
            values = coords.flip(source_coords.flip(values))
    return xr.Variable(dims, values, attrs, encoding={HISTORY_KEY: history})


def _layer_attrs(stored_attrs: Mapping[Hashable, Any], settings: LayerSettings) -> dict[Hashable, Any]:
    """Return the attributes that a layer has once it is unpacked, with what the user declared about it."""
    attrs = {key: value for key, value in stored_attrs.items() if key not in STALE_ATTRIBUTES}
    if settings.declared_type == "continuous":
        attrs.pop(TYPE_ATTRIBUTE, None)
        attrs.pop("flag_values", None)
    elif settings.declared_type == "categorical":
        attrs[TYPE_ATTRIBUTE] = "categorical"
    elif attrs.get(TYPE_ATTRIBUTE) == LEGEND_TYPE:
        attrs[TYPE_ATTRIBUTE] = "categorical"
        warn_user(
            f"{settings.name!r} has a legend, so it is taken as classes. If it is a measurement, pass continuous=."
        )
    if settings.nodata is False:
        attrs[UNDECLARED_ATTRIBUTE] = "none"
    return attrs


def _stored_encoding(variable: xr.Variable, packing: Packing) -> dict[str, Any]:
    """Return how a layer was stored, so that later searches for nodata can judge its stored numbers."""
    scale, offset = packing.stored_scaling
    candidates = [*packing.nodata, *(variable.encoding.get(key) for key in NODATA_ATTRIBUTES)]
    fill_values = [value for value in candidates if value is not None and np.ndim(value) == 0]
    return {
        "dtype": np.dtype(variable.encoding.get("dtype", variable.dtype)).name,
        "scale_factor": scale,
        "add_offset": offset,
        "_FillValue": float(fill_values[0]) if fill_values else None,
    }


def _unpack_lazily(
    layers: Layers, name: str, packing: Packing, chunks: Chunks, is_resampled: bool
) -> tuple[da.Array, bool]:
    """Return a layer's values on its own grid, and whether they have a time axis."""
    stored = layers.stored_values(name, chunks)
    if layers.count_steps([name]) == 1:
        # A single step is a date stamp, which differs from file to file.
        stored = stored.isel({layers.time: 0})
    unpack = partial(_unpack_block, packing, is_resampled=is_resampled)
    values = stored.data.map_blocks(unpack, token="unpack", meta=np.empty((0,) * stored.ndim, np.float32))
    return values, layers.time in stored.dims


def _unpack_block(packing: Packing, block: np.ndarray, is_resampled: bool) -> np.ndarray:
    """Convert one chunk of stored numbers to float32 values, with NaN for all that is missing."""
    if packing.search and not is_resampled and _may_be_classes(block):
        packing = replace(packing, search=packing.search.for_classes())
    values = packing.unpack(block)
    return mask_fills(values) if block.dtype.kind == "f" else values


def _may_be_classes(block: np.ndarray) -> bool:
    """Return whether a chunk has a 9999 or the like above a few whole numbers, which `prepare` may take as classes."""
    if not block.size or np.fmax.reduce(block, axis=None) not in POSSIBLE_CLASS_CODES:
        return False
    distinct = np.unique(block[np.isfinite(block)])
    return len(distinct) <= MAX_UNDECLARED_CLASSES and not (distinct % 1).any()
