"""Writing maps as cloud-optimised GeoTIFFs (COGs), in bounded memory.

An export writes plain tiled GeoTIFFs to a scratch folder, window by window. It converts each to a COG and reads that
back. Only when all are sound does it move them into place.
"""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
import xarray as xr
from rasterio.errors import RasterioError
from rasterio.windows import Window

from xsoilcnn._core.checks import join_names, require_unique
from xsoilcnn._core.compat import GdalError, unloaded_data
from xsoilcnn._core.display import progress_bar
from xsoilcnn._core.storage import Location, StorageOptions, file_stem
from xsoilcnn.cube.axes import with_regular_axes
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.nodata import UNDECLARED_ATTRIBUTE
from xsoilcnn.cube.packing import STALE_ATTRIBUTES, UNSCALED
from xsoilcnn.cube.predictors import HISTORY_KEY, is_categorical
from xsoilcnn.cube.stores import require_complete
from xsoilcnn.geo.grid import Grid, GridSlice
from xsoilcnn.mapping.scratch import scratch_folder

# The side of a GeoTIFF's internal tiles, in cells.
BLOCK = 512
# A window is as many blocks as hold about so many values, over all layers: 128 MB of float32.
VALUES_AT_ONCE = 2**25
GDAL_CACHE_BYTES = 2**27
# How many files stay open, since a process may have as few as 256 handles. The rest are reopened for each window.
MAX_OPEN = 64
BYTE_NODATA = 255
# A GIS leaves statistics and overviews in these, and would show them for the new file too.
SIDE_FILES = (".aux.xml", ".ovr")


@dataclass(frozen=True)
class _OutputFile:
    """One GeoTIFF to write.

    Attributes
    ----------
    name : str
        The file's name, with its suffix.
    descriptions, units : list of str
        Those of each of its bands.
    attrs : dict
        The attributes that become its tags.
    """

    name: str
    descriptions: list[str]
    units: list[str]
    attrs: dict[Any, Any]

    @property
    def n_bands(self) -> int:
        return len(self.descriptions)

    @property
    def is_bytes(self) -> bool:
        """Whether it holds flags or classes whose codes fit in a byte."""
        if "flag_values" not in self.attrs:
            return False
        codes = np.ravel(self.attrs["flag_values"])
        return bool(codes.min() >= 0 and codes.max() < BYTE_NODATA)


def to_cog(
    maps: xr.Dataset,
    folder: Any,
    *,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    progress: bool | None = None,
) -> list[str]:
    """Write each variable to ``<folder>/<name>.tif``, as a north-up cloud-optimised GeoTIFF.

    With depths, each target and depth has a file, such as ``soc_0-5cm_ensemble_median.tif``. Otherwise targets
    become a file's bands, as times always do. Flags are bytes with nodata 255, and all else is float32 with NaN.
    Overviews average the cells that have data, and take the commonest value of flags and classes.

    Parameters
    ----------
    folder : str or path
        A local folder or a URL. Files are assembled on local disk, and appear only once all of them have
        been read back whole.
    overwrite : bool, default False
        Whether to replace files of the same names. Otherwise they raise a ``FileExistsError``.
    storage_options : dict, optional
        fsspec's options for a URL, such as credentials.
    progress : bool, optional
        Whether to show progress bars. By default, they show in a terminal or a notebook.

    Returns
    -------
    list of str
        The path or URL of each file.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> import xsoilcnn as xs
    >>> maps = xs.example_landscape().cube[["clay", "elevation"]]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = maps.dsm.to_cog(folder)
    >>> [Path(path).name for path in paths]
    ['clay.tif', 'elevation.tif']
    """
    require_complete(maps.attrs, "The map")
    destination = Location(folder, storage_options)
    layers, files = _plan_files(with_regular_axes(maps))
    require_unique((file.name.lower() for file in files), "file name", "Rename variables that differ only in case.")
    if not overwrite:
        _require_free_names(destination, files)

    if destination.is_remote:
        scratch_parent = Path(tempfile.gettempdir())
    else:
        # On the same disk, so that a file can be moved into place in one step.
        scratch_parent = Path(destination.place)
        scratch_parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(scratch_parent) as scratch, rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
        checksums = _write_tiled_files(layers, files, scratch, progress)
        with progress_bar("Adding overviews", len(files), "file", progress) as bar:
            for file in files:
                path = scratch / file.name
                with _reporting_write_errors(path):
                    _convert_to_cog(path, file)
                    _verify_file(path, checksums[file.name])
                bar.update()
        for file in files:
            _move_into_place(scratch / file.name, destination / file.name)
    return [str(destination / file.name) for file in files]


def _require_free_names(destination: Location, files: list[_OutputFile]) -> None:
    taken = sorted({file.name for file in files} & set(destination.names()))
    if taken:
        raise FileExistsError(f"{destination} already holds {join_names(taken)}. Pass overwrite=True to replace them.")


# Deciding the files and their bands


def _plan_files(maps: xr.Dataset) -> tuple[Layers, list[_OutputFile]]:
    """Return every (y, x) plane of every variable as a layer, and the files whose bands they are, in the same order."""
    source = Layers(maps)
    planes: dict[str, xr.Variable] = {}
    files = []
    for name in source.on_grid:
        attrs = {key: value for key, value in source.attrs(name).items() if key != HISTORY_KEY}
        # Floats are written as they are. Packed numbers are searched for nodata codes, which unpacking would disguise.
        is_packed = maps[name].dtype.kind in "iu" or source.packing(name).stored_scaling != UNSCALED
        plane_attrs = attrs if is_packed else attrs | {UNDECLARED_ATTRIBUTE: "none"}
        for stem, array in _split_by_target_and_depth(maps[name], name):
            descriptions = []
            units = []
            for indexers in _plane_indexers(array, source.coords.dims):
                plane = array.variable[indexers]
                # Error messages call a layer by its key, so it starts with the file's name.
                key = f"{stem} ({len(planes)})" if stem in planes else stem
                planes[key] = xr.Variable(plane.dims, unloaded_data(plane), plane_attrs, array.encoding)
                descriptions.append(_describe_plane(stem, array, indexers))
                attrs_with_units = _target_units(array[indexers]) | attrs
                units.append(str(attrs_with_units.get("units", "")))
            files.append(_OutputFile(f"{file_stem(stem)}.tif", descriptions, units, _target_units(array) | attrs))
    return Layers(source.coords.dataset(planes)), files


def _split_by_target_and_depth(array: xr.DataArray, name: str) -> Iterator[tuple[str, xr.DataArray]]:
    """Yield the parts of a variable that each get a file, with the file's stem. Only a map with depths is split."""
    dims = [dim for dim in ("target", "depth") if dim in array.dims]
    has_depths = "target" in array.coords and "depth" in array.coords
    # With a single target and depth selected, every variable has their coordinates. The targets' own have "summable".
    varies_by_target = bool(dims) or "summable" in array.attrs
    if not (has_depths and varies_by_target):
        yield name, array
        return
    for position in np.ndindex(*(array.sizes[dim] for dim in dims)):
        part = array.isel(dict(zip(dims, position, strict=True)))
        yield f"{part['target'].values}_{part['depth'].values}_{name}", part


def _plane_indexers(array: xr.DataArray, grid_dims: tuple[Any, ...]) -> Iterator[dict[Any, int]]:
    """Yield the indexers that select each (y, x) plane of an array."""
    other_dims = [dim for dim in array.dims if dim not in grid_dims]
    for position in np.ndindex(*(array.sizes[dim] for dim in other_dims)):
        yield dict(zip(other_dims, position, strict=True))


def _describe_plane(stem: str, array: xr.DataArray, indexers: dict[Any, int]) -> str:
    """Return a band's description, such as "ensemble_median soc 2021-03-01"."""
    labels = [str(array[dim].to_index()[position]) for dim, position in indexers.items()]
    return " ".join([stem, *(label.removesuffix(" 00:00:00") for label in labels)])


def _target_units(array: xr.DataArray) -> dict[str, Any]:
    """Return the units of a single target as attributes. A variable of several targets has them in a coordinate."""
    units = array.coords.get("target_units")
    if units is None or units.ndim > 0:
        return {}
    return {"units": units.values.item()}


# Writing plain tiled files


def _write_tiled_files(
    layers: Layers, files: list[_OutputFile], scratch: Path, progress: bool | None
) -> dict[str, dict[GridSlice, int]]:
    """Write plain tiled GeoTIFFs, and return the checksum of each window of each file."""
    windows = _split_into_windows(layers.grid, len(layers.names))
    file_starts = np.cumsum([file.n_bands for file in files])[:-1]
    checksums: dict[str, dict[GridSlice, int]] = {file.name: {} for file in files}
    with ExitStack() as exit_stack, progress_bar("Writing", len(windows), "window", progress) as bar:
        open_rasters = _create_files(files, layers.grid, scratch, exit_stack)
        for window in windows:
            # All variables of a window are computed together, since a lazy map's bands share their tasks.
            part = layers.part(window, layers.names)
            planes = part.stack(layers.names, part.chunks(len(layers.names)))[0].compute()
            for file, file_planes in zip(files, np.split(planes, file_starts), strict=True):
                values = _as_stored(file_planes, file)
                checksums[file.name][window] = _checksum(values)
                _write_window(scratch / file.name, open_rasters.get(file.name), values, window)
            bar.update()
    return checksums


def _split_into_windows(grid: Grid, n_layers: int) -> list[GridSlice]:
    """Cut the grid into squares of whole blocks that are small enough to hold."""
    blocks_per_side = max(1, int(np.sqrt(VALUES_AT_ONCE / n_layers)) // BLOCK)
    side = BLOCK * blocks_per_side
    return [
        GridSlice(top, left, min(side, grid.rows - top), min(side, grid.columns - left))
        for top, left in product(range(0, grid.rows, side), range(0, grid.columns, side))
    ]


def _create_files(files: list[_OutputFile], grid: Grid, scratch: Path, exit_stack: ExitStack) -> dict[str, Any]:
    """Create the files, and return by name those that stay open until `exit_stack` closes."""
    open_rasters: dict[str, Any] = {}
    for file in files:
        with _reporting_write_errors(scratch / file.name):
            raster = _create_file(scratch / file.name, file, grid)
            if len(open_rasters) < MAX_OPEN:
                open_rasters[file.name] = exit_stack.enter_context(raster)
            else:
                raster.close()
    return open_rasters


def _create_file(path: Path, file: _OutputFile, grid: Grid) -> Any:
    """Create an empty GeoTIFF with its metadata, and return it open."""
    raster = rasterio.open(
        path,
        "w",
        driver="GTiff",
        width=grid.columns,
        height=grid.rows,
        count=file.n_bands,
        crs=grid.crs.to_wkt(),
        transform=grid.transform,
        dtype="uint8" if file.is_bytes else "float32",
        nodata=BYTE_NODATA if file.is_bytes else np.nan,
        photometric="minisblack",
        compress="zstd",
        zstd_level=1,
        sparse_ok=True,
        tiled=True,
        blockxsize=BLOCK,
        blockysize=BLOCK,
        interleave="band",
        bigtiff="yes",
    )
    raster.descriptions = tuple(file.descriptions)
    raster.units = file.units
    # "bidx" and "ns" would be taken for arguments of update_tags.
    omitted = {*STALE_ATTRIBUTES, "bidx", "ns"}
    raster.update_tags(**{str(key): _as_tag(value) for key, value in file.attrs.items() if key not in omitted})
    return raster


def _as_tag(value: object) -> str:
    """Return an attribute as text. NumPy's own text would abridge a long array, and spell out its scalars' types."""
    return str(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)


def _as_stored(values: np.ndarray, file: _OutputFile) -> np.ndarray:
    """Convert float32 values to exactly what reading the file back will give."""
    is_missing = np.isnan(values)
    if not file.is_bytes:
        # NaN has many bit patterns, and GDAL need not keep them.
        return np.where(is_missing, np.float32("nan"), values)
    if not (np.isin(values, np.arange(BYTE_NODATA)) | is_missing).all():
        raise ValueError(f"{file.name} is marked as flags, but holds other values. Remove its attribute flag_values.")
    return np.nan_to_num(values, nan=BYTE_NODATA).astype(np.uint8)


def _write_window(path: Path, open_raster: Any, values: np.ndarray, window: GridSlice) -> None:
    """Write to `open_raster` or, if that is None, reopen the file at `path` for this window."""
    with _reporting_write_errors(path):
        if open_raster is not None:
            open_raster.write(values, window=_as_rasterio_window(window))
            return
        with rasterio.open(path, "r+") as raster:
            raster.write(values, window=_as_rasterio_window(window))


@contextmanager
def _reporting_write_errors(path: Path) -> Iterator[None]:
    """Report an error in writing the scratch file `path` with its likeliest cause, a full disk."""
    try:
        yield
    except (OSError, RasterioError, GdalError, SystemError) as error:
        free_mb = shutil.disk_usage(path.parent).free / 1e6
        raise OSError(
            f"Cannot write {path.name} in {path.parents[1]}, whose disk may be full: it has {free_mb:,.1f} MB free. "
            f"No file was replaced. Make room, or choose another folder. ({error})"
        ) from error


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).data)


def _as_rasterio_window(window: GridSlice) -> Window:
    return Window(window.left, window.top, window.columns, window.rows)


# Finishing the files


def _convert_to_cog(path: Path, file: _OutputFile) -> None:
    """Replace a tiled GeoTIFF with its cloud-optimised copy."""
    copy = path.with_name("cog")
    rasterio.shutil.copy(
        path,
        copy,
        driver="COG",
        overview_resampling="mode" if is_categorical(file.attrs) else "average",
        compress="deflate",
        predictor="yes",
        bigtiff="if_safer",
        blocksize=BLOCK,
    )
    copy.replace(path)


def _verify_file(path: Path, checksums: dict[GridSlice, int]) -> None:
    """Read a file and its overviews back, and raise if anything is lost.

    GDAL does not report a write that fails as it closes a file, and reads the lost blocks as nodata.
    """
    with path.open("rb+") as written:
        os.fsync(written.fileno())
    with rasterio.open(path) as raster:
        for window, checksum in checksums.items():
            if _checksum(raster.read(window=_as_rasterio_window(window))) != checksum:
                raise OSError(f"{window} read back differently")
        n_overviews = len(raster.overviews(1))
    for level in range(n_overviews):
        with rasterio.open(path, overview_level=level) as overview:
            for (row, column), block in overview.block_windows(1):
                # This raises for a block that was never written.
                overview.block_size(1, row, column)
                overview.read(window=block)


def _move_into_place(path: Path, destination: Location) -> None:
    """Upload a scratch file, or move it out of its scratch folder."""
    if destination.is_remote:
        fs, remote_path = destination.filesystem
        fs.put_file(str(path), remote_path)
        return
    folder = path.parents[1]
    path.replace(folder / path.name)
    for suffix in SIDE_FILES:
        (folder / f"{path.name}{suffix}").unlink(missing_ok=True)
