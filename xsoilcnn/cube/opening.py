"""`open_predictors`: files, stores and xarray objects to one lazy cube."""

import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import xarray as xr

from xsoilcnn._core.checks import as_integer, as_names, join_names, require_known, require_unique
from xsoilcnn._core.storage import StorageOptions
from xsoilcnn.cube.band_metadata import predictor_names
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.nodata import CLASS_CODES, UNDECLARED_ATTRIBUTE, USUAL_CODES
from xsoilcnn.cube.packing import NODATA_ATTRIBUTES, STALE_ATTRIBUTES, UNBOUNDED, Packing, without_absurd
from xsoilcnn.cube.predictors import HISTORY, TYPE_ATTRIBUTE, is_categorical
from xsoilcnn.cube.rasters import LEGEND, RasterFile
from xsoilcnn.cube.resample import Resampler
from xsoilcnn.cube.sources import OpenSource, Source, frame_of, open_sources
from xsoilcnn.cube.tiles import choose_tile
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.geo.grid import Grid

logger = logging.getLogger(__name__)

# A stored value or several; False for none; or None to go by the usual codes.
Nodata = float | Sequence[float] | None
FEW_CLASSES = 16


def open_predictors(
    source: Source | Iterable[Source],
    *,
    categorical: str | Iterable[str] = (),
    continuous: str | Iterable[str] = (),
    nodata: Nodata | Mapping[str, Nodata] = None,
    like: Source | None = None,
    chunks: Literal["auto"] | int | tuple[int, int] | Mapping[str, int] = "auto",
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Open covariate rasters as a lazy cube, one float32 variable per predictor.

    Nodata, masked cells and values outside a declared valid range become NaN, and scale and offset are applied.
    A single-band file is named by its stem, the bands of any other by their descriptions, and NetCDF and Zarr
    variables keep their names and any time dimension.

    Parameters
    ----------
    source
        A folder, a glob, a raster, a NetCDF file, a Zarr store, a URL, an xarray object, or a list of these.
    categorical
        Layers that hold class codes. They are never interpolated, and models code them one-hot. A layer whose file
        has a legend, of names or of colours, is categorical without this.
    continuous
        Layers that hold measurements, although their files have a legend.
    nodata
        A stored value, or several, that means "missing" but is not declared: for all layers, or by name. Usual codes,
        such as -9999, are masked anyway where they stand apart from a layer's values. False keeps them, and
        disregards a valid range.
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
    sources = open_sources(source, storage_options)
    renamed = predictor_names([item.content.names for item in sources], [item.stem for item in sources])
    names = [name for group in renamed for name in group]
    types = _declared_types(as_names(categorical), as_names(continuous), names)
    overrides = nodata if isinstance(nodata, Mapping) else dict.fromkeys(names, nodata)
    require_known(overrides, names, "layer in nodata:")

    frame = sources[0].frame if like is None else frame_of(like, storage_options)
    taken = [*map(str, frame.dims), "spatial_ref", "time"]
    require_unique([*names, *taken], "name", "It belongs to a coordinate of the cube: rename that layer.")
    contents = [item.content for item in sources]
    tile = _automatic_tile(contents, frame, like is None) if chunks == "auto" else _explicit_tile(chunks, frame)

    variables = {}
    times = {}
    for item, new_names in zip(sources, renamed, strict=True):
        layers = item.content if isinstance(item.content, Layers) else Layers(item.content.to_dataset(tile))
        if layers.ancillary:
            logger.warning("Left out of the predictors, as describing other layers: %s.", join_names(layers.ancillary))
        resampler = None
        if not layers.grid.matches(frame.grid):
            if like is None:
                raise _other_grid_error(item, layers.grid, sources[0], frame.grid)
            resampler = Resampler(layers.grid, frame.grid, frame.chunks(tile))
            if not resampler.overlaps:
                raise ValueError(
                    f"{item.label} ({layers.grid}) does not overlap the grid of like= ({frame.grid}). "
                    "Check its CRS, or leave it out."
                )
        for stored_name, name in zip(layers.names, new_names, strict=True):
            layer = _unpacked(layers, stored_name, name, types.get(name), overrides.get(name), resampler is not None)
            variables[name] = _on_frame(layers, stored_name, *layer, frame, tile, resampler)
            if "time" in variables[name].dims:
                times[item.label] = layers.times.values
    shared_times = next(iter(times.values()), None)
    if not all(np.array_equal(own, shared_times) for own in times.values()):  # type: ignore[arg-type]
        raise ValueError(f"The time steps of {join_names(times)} differ. Select or resample them to one set of dates.")
    cube = frame.dataset(variables)
    return cube.assign_coords(time=shared_times) if times else cube


def _declared_types(categorical: Sequence[str], continuous: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    require_known(categorical, names, "categorical layer")
    require_known(continuous, names, "continuous layer")
    if both := sorted(set(categorical) & set(continuous)):
        raise ValueError(f"{join_names(both)} is declared both categorical and continuous. Choose one.")
    return dict.fromkeys(categorical, "categorical") | dict.fromkeys(continuous, "continuous")


def _other_grid_error(source: OpenSource, grid: Grid, first: OpenSource, first_grid: Grid) -> ValueError:
    finding = f"{source.label} ({grid}) is not on the grid of {first.label} ({first_grid})."
    west, south, east, north = grid.bounds
    holds_middle = first_grid.locate(np.array([(west + east) / 2]), np.array([(south + north) / 2]))[2].item()
    if grid.crs == first_grid.crs and grid.resolution.matches(first_grid.resolution) and not holds_middle:
        return ValueError(
            f"{finding} They look like tiles of one image. Join each layer's tiles into one file, for example with "
            "gdalbuildvrt, and open those. If they are separate layers, align them with like=."
        )
    return ValueError(
        f"{finding} To align the layers, pass like= with the file or xarray object whose grid the map should have."
    )


def _unpacked(
    layers: Layers, stored_name: str, name: str, declared_type: str | None, nodata: Nodata, is_resampled: bool
) -> tuple[Packing, dict[Hashable, Any]]:
    """How to unpack a layer, and its attributes after that, with what the user declares of it."""
    attrs = {key: value for key, value in layers.attrs(stored_name).items() if key not in STALE_ATTRIBUTES}
    history = attrs[HISTORY] = dict(attrs[HISTORY])
    if declared_type == "continuous":
        attrs = {key: value for key, value in attrs.items() if key not in {TYPE_ATTRIBUTE, "flag_values"}}
    elif declared_type == "categorical":
        attrs[TYPE_ATTRIBUTE] = "categorical"
    elif attrs.get(TYPE_ATTRIBUTE) == LEGEND:
        attrs[TYPE_ATTRIBUTE] = "categorical"
        logger.warning("%r has a legend, so it is taken as classes. If it is a measurement, pass continuous=.", name)

    packing = layers.packing(stored_name, name)
    if nodata is False:
        attrs[UNDECLARED_ATTRIBUTE] = "none"
        packing = replace(packing, search=None, valid=UNBOUNDED)
    elif nodata is not None:
        codes = np.ravel(nodata).astype(float).tolist()
        history["nodata"] = codes[0] * packing.scale + packing.offset
        packing = replace(packing, nodata=(*packing.nodata, *codes))
    if packing.search and is_categorical(attrs):
        packing = replace(packing, search=packing.search.for_classes())
    if is_resampled:
        history.pop("stored", None)
    elif packing.search:
        # What is doubtful waits for `prepare` or `predict`, which know the predictor's type and rules.
        history.setdefault("stored", _stored_encoding(layers.variable(stored_name), packing))
        packing = replace(packing, search=packing.search.without_refusals())
    return packing, attrs


def _stored_encoding(variable: xr.Variable, packing: Packing) -> dict[str, Any]:
    scale, offset = packing.stored_scaling
    fills = [*packing.nodata, *(variable.encoding.get(key) for key in NODATA_ATTRIBUTES)]
    return {
        "dtype": np.dtype(variable.encoding.get("dtype", variable.dtype)).name,
        "scale_factor": scale,
        "add_offset": offset,
        "_FillValue": next((float(fill) for fill in fills if fill is not None and not np.ndim(fill)), None),
    }


def _unpack_block(packing: Packing, block: np.ndarray, is_resampled: bool) -> np.ndarray:
    if packing.search and not is_resampled and _may_be_classes(block):
        packing = replace(packing, search=packing.search.for_classes())
    values = packing.unpack(block)
    return without_absurd(values) if block.dtype.kind == "f" else values


def _may_be_classes(block: np.ndarray) -> bool:
    """Whether a chunk has a 9999 or the like among a few whole numbers. `prepare` may yet be told they are classes."""
    if not block.size or np.fmax.reduce(block, axis=None) not in set(USUAL_CODES) - set(CLASS_CODES):
        return False
    distinct = np.unique(block[np.isfinite(block)])
    return len(distinct) <= FEW_CLASSES and not (distinct % 1).any()


def _on_frame(
    layers: Layers,
    name: str,
    packing: Packing,
    attrs: dict[Hashable, Any],
    frame: GridCoords,
    tile: tuple[int, int],
    resampler: Resampler | None,
) -> xr.Variable:
    """One layer, unpacked and on the cube's grid, with a record of what was done to it."""
    history = attrs.pop(HISTORY)
    stored = layers.stored(name, (layers.frame if resampler else frame).chunks(tile))
    # A single step is a date stamp, which differs from file to file.
    stored = stored.isel({layers.time: 0}) if layers.steps([name]) == 1 else stored
    meta = np.empty((0,) * stored.ndim, np.float32)
    values = stored.data.map_blocks(
        partial(_unpack_block, packing, is_resampled=resampler is not None), token="unpack", meta=meta
    )
    if stored.ndim > 1 and resampler:
        history["resampling"] = method = resampler.method(is_categorical(attrs))
        values = frame.flip(resampler(layers.frame.flip(values), method))
    elif stored.ndim > 1 and layers.frame.steps != frame.steps:
        values = frame.flip(layers.frame.flip(values))
    dims = ("time",) * (layers.time in stored.dims) + frame.dims * (stored.ndim > 1)
    return xr.Variable(dims, values, attrs, {HISTORY: history})


def _automatic_tile(opened: Sequence[RasterFile | Layers], frame: GridCoords, on_first_grid: bool) -> tuple[int, int]:
    grid, first, depth = frame.grid, opened[0], sum(len(item.names) for item in opened)
    tile = first.tile(depth) if on_first_grid and isinstance(first, Layers) else choose_tile(grid.shape, depth)
    striped = any(isinstance(item, RasterFile) and item.is_striped and item.shape[1:] == grid.shape for item in opened)
    return (min(tile[0], 256), grid.columns) if striped and grid.columns > 2 * tile[1] else tile


def _explicit_tile(chunks: object, frame: GridCoords) -> tuple[int, int]:
    if isinstance(chunks, Mapping):
        require_known(chunks, list(map(str, frame.dims)), "dimension in chunks:")
        chunks = tuple(chunks.get(dim, -1) for dim in frame.dims)
    sides = chunks if isinstance(chunks, tuple | list) and len(chunks) == 2 else (chunks, chunks)
    rows, columns = (side if side == -1 else as_integer("chunks", side) for side in sides)
    return rows, columns
