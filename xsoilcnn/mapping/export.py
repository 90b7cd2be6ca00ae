"""Maps as cloud-optimised GeoTIFFs, in bounded memory."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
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
from xsoilcnn.cube.predictors import HISTORY, is_categorical
from xsoilcnn.cube.stores import require_complete
from xsoilcnn.geo.grid import Grid, GridSlice

PREFIX, LOCK = ".xsoilcnn-export-", "lock"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`. Its lock, which the system frees when a process dies, shows that it is in use."""
    from filelock import FileLock

    for folder in parent.glob(f"{PREFIX}*"):
        # A folder without any file may be an instant away from its lock. A held lock raises a TimeoutError.
        with suppress(OSError):
            if any(folder.iterdir()):
                with FileLock(folder / LOCK, timeout=0):
                    is_abandoned = any(file.name != LOCK for file in folder.iterdir())
                if is_abandoned:
                    shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent) as name, FileLock(Path(name, LOCK)):
        yield Path(name)


BLOCK = 512
NAN = np.float32("nan")
VALUES_AT_ONCE = 2**25
GDAL_CACHE_BYTES = 2**27
# A process may have as few as 256 handles. Further files are reopened for each window, which is slower.
MAX_OPEN = 64
# A GIS leaves statistics and overviews in these, and would show them for the new file too.
SIDE_FILES = (".aux.xml", ".ovr")


@dataclass(frozen=True)
class _File:
    """One variable's GeoTIFF. `planes` maps each band's layer to its description, and `units` holds each one's."""

    name: str
    planes: dict[str, str]
    units: list[str]
    attrs: dict[Any, Any]

    @property
    def is_bytes(self) -> bool:
        codes = np.ravel(self.attrs.get("flag_values", -1))
        return bool(codes.min() >= 0 and codes.max() < 255)


def to_cog(
    maps: xr.Dataset,
    folder: Any,
    *,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    progress: bool | None = None,
) -> list[str]:
    """Write each variable to ``<folder>/<name>.tif``, a north-up cloud-optimised GeoTIFF, and return the paths.

    With depths, each target and depth has a file, such as ``soc_0-5cm_ensemble_median.tif``. Otherwise targets
    become a file's bands, as times always do. Flags are bytes with nodata 255, and all else is float32 with NaN.
    Overviews average the cells that have data, and take the commonest value of flags and classes.

    Parameters
    ----------
    folder
        A local folder or a URL. Files are assembled on local disk, and appear only once all of them have
        been read back whole.
    overwrite
        Replace files of the same names.

    Examples
    --------
    >>> import tempfile, xsoilcnn as xs
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = xs.example_landscape().cube[["clay"]].dsm.to_cog(folder)
    >>> paths[0][-8:]
    'clay.tif'
    """
    require_complete(maps.attrs, "The map")
    target, (layers, files) = Location(folder, storage_options), _planes_of(with_regular_axes(maps))
    require_unique((file.name.lower() for file in files), "file name", "Rename variables that differ only in case.")
    if not overwrite and (taken := sorted({file.name for file in files} & set(target.names()))):
        raise FileExistsError(f"{target} already holds {join_names(taken)}. Pass overwrite=True to replace them.")
    if not target.is_remote:
        Path(target.place).mkdir(parents=True, exist_ok=True)
    parent = Path(tempfile.gettempdir() if target.is_remote else target.place)
    with scratch_folder(parent) as scratch, rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
        checksums = _write_tiled(layers, files, scratch, progress)
        with progress_bar("Adding overviews", len(files), "file", progress) as bar:
            for file in files:
                with _writing(scratch / file.name):
                    _optimise(scratch / file.name, file)
                    _require_whole(scratch / file.name, checksums[file.name])
                bar.update()
        for file in files:
            _publish(scratch / file.name, target / file.name)
    return [str(target / file.name) for file in files]


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RasterioError, GdalError, SystemError) as error:
        free = shutil.disk_usage(path.parent).free
        raise OSError(
            f"Cannot write {path.name} in {path.parents[1]}, whose disk may be full: it has {free / 1e6:,.1f} MB free. "
            f"No file was replaced. Make room, or choose another folder. ({error})"
        ) from error


def _optimise(path: Path, file: _File) -> None:
    """Replace a tiled GeoTIFF with its cloud-optimised copy."""
    copy = path.with_name("cog")
    resampling = "mode" if is_categorical(file.attrs) else "average"
    options = {"compress": "deflate", "predictor": "yes", "bigtiff": "if_safer", "blocksize": BLOCK}
    rasterio.shutil.copy(path, copy, driver="COG", overview_resampling=resampling, **options)
    copy.replace(path)


def _require_whole(path: Path, checksums: dict[GridSlice, int]) -> None:
    """GDAL does not report a write that fails as it closes a file, and reads the lost blocks as nodata."""
    with path.open("rb+") as written:
        os.fsync(written.fileno())
    with rasterio.open(path) as raster:
        for span, checksum in checksums.items():
            if _checksum(raster.read(window=_window(span))) != checksum:
                raise OSError(f"{span} read back differently")
        levels = len(raster.overviews(1))
    for level in range(levels):
        with rasterio.open(path, overview_level=level) as overview:
            for (row, column), window in overview.block_windows(1):
                # It raises for a block that was never written.
                overview.block_size(1, row, column)
                overview.read(window=window)


def _publish(path: Path, destination: Location) -> None:
    if destination.is_remote:
        fs, remote_path = destination.filesystem
        fs.put_file(str(path), remote_path)
        return
    path.replace(path.parents[1] / path.name)
    for suffix in SIDE_FILES:
        (path.parents[1] / (path.name + suffix)).unlink(missing_ok=True)


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).data)


def _window(span: GridSlice) -> Window:
    return Window(span.left, span.top, span.columns, span.rows)


def _planes_of(maps: xr.Dataset) -> tuple[Layers, list[_File]]:
    """Every (y, x) slice of every variable as a layer."""
    whole, files = Layers(maps), []
    planes: dict[str, xr.Variable] = {}
    for name in whole.on_grid:
        attrs = {key: value for key, value in whole.attrs(name).items() if key != HISTORY}
        # Floats are written as they are. The codes of packed numbers would be lost in unpacking.
        is_packed = maps[name].dtype.kind in "iu" or whole.packing(name).stored_scaling != UNSCALED
        as_it_is = {} if is_packed else {UNDECLARED_ATTRIBUTE: "none"}
        for stem, band in _by_target_and_depth(maps[name], name):
            own, units, others = {}, [], [dim for dim in band.dims if dim not in whole.frame.dims]
            for position in np.ndindex(*(band.sizes[dim] for dim in others)):
                at = dict(zip(others, position, strict=True))
                plane, labels = band.variable[at], [str(band[dim].to_index()[i]) for dim, i in at.items()]
                # Messages call a layer by its key.
                key = f"{stem} ({len(planes)})" if stem in planes else stem
                planes[key] = xr.Variable(plane.dims, unloaded_data(plane), attrs | as_it_is, band.encoding)
                own[key] = " ".join([stem, *(text.removesuffix(" 00:00:00") for text in labels)])
                units.append(str((_target_units(band[at]) | attrs).get("units", "")))
            files.append(_File(f"{file_stem(stem)}.tif", own, units, _target_units(band) | attrs))
    return Layers(whole.frame.dataset(planes)), files


def _by_target_and_depth(band: xr.DataArray, name: str) -> Iterator[tuple[str, xr.DataArray]]:
    """The parts of a band that each get a file, with its name."""
    dims = [dim for dim in ("target", "depth") if dim in band.dims]
    if not {"target", "depth"} <= set(band.coords) or not (dims or "summable" in band.attrs):
        yield name, band
        return
    for position in np.ndindex(*(band.sizes[dim] for dim in dims)):
        part = band.isel(dict(zip(dims, position, strict=True)))
        yield f"{part['target'].values}_{part['depth'].values}_{name}", part


def _target_units(band: xr.DataArray) -> dict[str, Any]:
    """The units of a single target, which a band of several cannot hold in its attributes."""
    units = band.coords.get("target_units")
    return {"units": units.values.item()} if units is not None and not units.ndim else {}


def _write_tiled(
    layers: Layers, files: list[_File], scratch: Path, progress: bool | None
) -> dict[str, dict[GridSlice, int]]:
    """Write plain tiled GeoTIFFs, and return the checksum of each file's windows."""
    # All variables of a window are computed together, since a lazy map's bands share their tasks.
    spans = list(_spans(layers.grid, len(layers.names)))
    checksums: dict[str, dict[GridSlice, int]] = {file.name: {} for file in files}
    with ExitStack() as opened, progress_bar("Writing", len(spans), "window", progress) as bar:
        kept: dict[str, Any] = {}
        for file in files:
            with _writing(scratch / file.name):
                raster = _create(scratch / file.name, file, layers.grid)
                if len(kept) < MAX_OPEN:
                    kept[file.name] = opened.enter_context(raster)
                else:
                    raster.close()
        for span in spans:
            part = layers.part(span, layers.names)
            values = part.stack(layers.names, part.chunks(len(layers.names)))[0].compute()
            ends = np.cumsum([len(file.planes) for file in files])
            for file, planes in zip(files, np.split(values, ends[:-1]), strict=True):
                # NaN has many bit patterns, and GDAL need not keep them.
                planes = _as_bytes(planes, file) if file.is_bytes else np.where(np.isnan(planes), NAN, planes)
                checksums[file.name][span] = _checksum(planes)
                path = scratch / file.name
                with (
                    _writing(path),
                    nullcontext(kept[file.name]) if file.name in kept else rasterio.open(path, "r+") as raster,
                ):
                    raster.write(planes, window=_window(span))
            bar.update()
    return checksums


def _as_bytes(values: np.ndarray, file: _File) -> np.ndarray:
    if not (np.isin(values, np.arange(255)) | np.isnan(values)).all():
        raise ValueError(f"{file.name} is marked as flags, but holds other values. Remove its attribute flag_values.")
    return np.nan_to_num(values, nan=255).astype(np.uint8)


def _spans(grid: Grid, depth: int) -> Iterator[GridSlice]:
    side = BLOCK * max(1, int(np.sqrt(VALUES_AT_ONCE / depth)) // BLOCK)
    for top, left in product(range(0, grid.rows, side), range(0, grid.columns, side)):
        yield GridSlice(top, left, min(side, grid.rows - top), min(side, grid.columns - left))


def _create(path: Path, file: _File, grid: Grid) -> Any:
    dtype, nodata = ("uint8", 255) if file.is_bytes else ("float32", np.nan)
    layout = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, "interleave": "band", "bigtiff": "yes"}
    raster = rasterio.open(
        path, "w", "GTiff", grid.columns, grid.rows, len(file.planes), grid.crs.to_wkt(), grid.transform, dtype, nodata,
        photometric="minisblack", compress="zstd", zstd_level=1, sparse_ok=True, **layout,
    )  # fmt: skip
    raster.descriptions = tuple(file.planes.values())
    raster.units = file.units
    raster.update_tags(**{str(k): _tag(v) for k, v in file.attrs.items() if k not in {*STALE_ATTRIBUTES, "bidx", "ns"}})
    return raster


def _tag(value: object) -> str:
    """NumPy would abridge a long array, and spell its scalars' types."""
    return str(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
