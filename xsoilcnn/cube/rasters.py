"""GeoTIFFs and other GDAL rasters as lazy Datasets."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlparse

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from pyproj import CRS
from pyproj.exceptions import CRSError
from rasterio.enums import ColorInterp, Interleaving, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
from rasterio.windows import Window

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.formats import MODEL_ATTRIBUTE
from xsoilcnn._core.storage import StorageOptions
from xsoilcnn.cube.band_metadata import bands_of_classes
from xsoilcnn.cube.nodata import UNDECLARED_ATTRIBUTE
from xsoilcnn.cube.packing import RANGE_ATTRIBUTES, UNSCALED, numbers_in
from xsoilcnn.cube.predictors import TYPE_ATTRIBUTE
from xsoilcnn.cube.remote import open_raster
from xsoilcnn.geo.grid import GridSlice

logger = logging.getLogger(__name__)

# A raster that was converted from NetCDF or HDF, or written by `to_cog`, has these in its metadata.
NUMERIC_TAGS = (*RANGE_ATTRIBUTES, "_FillValue", "missing_value", "flag_values")
TEXT_TAGS = ("flag_meanings", "summable", "units", TYPE_ATTRIBUTE, UNDECLARED_ATTRIBUTE, MODEL_ATTRIBUTE)
# As a type of predictor: classes, unless the user says otherwise.
LEGEND = "legend"
MASK_NAMES = {"alpha", "datamask"}
CELLS_TO_JUDGE_ALPHA = (32, 32)


def path_of(location: str) -> PurePosixPath:
    """The path in a location, without a URL's query, which may hold a secret."""
    return PurePosixPath(urlparse(location).path if "://" in location else Path(location).as_posix())


@contextmanager
def open_header(location: str, options: StorageOptions = None) -> Iterator[Any]:
    """Open a raster that may lack a georeference, which the caller then reports."""
    with (
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        open_raster(location, options, path_of(location).name) as raster,
    ):
        yield raster


def open_rasters(location: str, options: StorageOptions) -> list["RasterFile"]:
    """Open a file's raster or, if it is a GeoPackage, an HDF file or a TIFF with several, each of them."""
    path = path_of(location)
    # The files of an Esri grid have fixed names, in a folder that has the layer's.
    stem = path.parent.name if path.suffix.lower() == ".adf" else PurePosixPath(path.name.removesuffix(".gz")).stem
    with open_header(location, options) as raster:
        parts = raster.subdatasets if raster.driver == "GTiff" or not raster.count else []
        if not parts:
            return [RasterFile(raster, location, stem, options)]
        has_pages = raster.driver == "GTiff"
    rasters: list[RasterFile] = []
    for number, part in enumerate(parts, 1):
        with open_header(part, options) as raster:
            if has_pages and number > 1 and raster.transform.is_identity:
                logger.warning("Page %d of %s is not georeferenced, so it is no predictor.", number, path.name)
                continue
            page_name = stem if number == 1 else f"{stem}_page{number}"
            name = page_name if has_pages else PurePosixPath(part.rpartition(":")[2]).name
            rasters.append(RasterFile(raster, part, name, options, file=location))
    return rasters


class RasterFile:
    """A raster's data bands as a (band, y, x) array.

    Each read opens and closes the file, so hundreds of layers need neither a lock nor open handles.

    Parameters
    ----------
    raster
        The open raster at `location`.
    stem
        What names its layers, unless its bands have descriptions.
    file
        The file that holds it, if `location` names one of several rasters there.
    """

    ndim = 3

    def __init__(
        self, raster: Any, location: str, stem: str, storage_options: StorageOptions = None, file: str | None = None
    ) -> None:
        self._file = file or location
        self._options = storage_options
        self.stem = stem
        self.folder = path_of(self._file).parent
        self.label = path_of(self._file).name
        _require_north_up(raster, self.label)
        self._crs = _read_crs(raster, Path(self._file))
        self._transform = raster.transform
        self._alphas = [band for band in raster.indexes if _is_alpha(raster, band)]
        left_out = [*self._alphas, *_bad_bands(raster, self.label)]
        self._bands = [band for band in raster.indexes if band not in left_out]
        self._parts = {location: GridSlice(0, 0, *raster.shape)}
        self.shape = (len(self._bands), *raster.shape)
        self.is_striped = raster.block_shapes[0][1] >= raster.width
        self._bands_together = raster.interleaving == Interleaving.pixel and len(set(raster.dtypes)) == 1
        # Nodata values and alpha bands are applied here, since GDAL's masks for them may be wrong or slow.
        self._has_mask = any(
            flags not in ([MaskFlags.all_valid], [MaskFlags.nodata]) and MaskFlags.alpha not in flags
            for flags in raster.mask_flag_enums
        )
        self._stored_types = [raster.dtypes[band - 1] for band in self._bands]
        if any("complex" in name for name in self._stored_types):
            raise ValueError(f"{self.label} holds complex numbers. Save their amplitude as a raster of its own.")
        saga = _saga_header(raster)
        self._nodata_range = numbers_in(saga.get("NODATA_VALUE", ""))
        needs_nan = self._has_mask or self._alphas or len(set(self._nodata_range)) == 2
        self.dtype = np.result_type(*self._stored_types, *(["float32"] if needs_nan else []))
        self.names = _band_names(raster, self._bands, stem)
        classes = bands_of_classes(raster)
        self._attrs = [_band_attributes(raster, band, band in classes) for band in self._bands]
        if saga:
            self._attrs[0]["scale_factor"] = float(saga.get("Z_FACTOR", 1)) or 1.0
            self._attrs[0]["add_offset"] = float(saga.get("Z_OFFSET", 0))

    def join(self, tiles: Sequence["RasterFile"], stem: str) -> None:
        """Take in the other `tiles` of the same image, which is called `stem`."""
        spans = dict(self._parts)
        for tile in tiles:
            column, row = ~self._transform * (tile._transform.c, tile._transform.f)
            aligned = self._transform * self._transform.translation(round(column), round(row))
            is_aligned = aligned.almost_equals(tile._transform, abs(self._transform.a) / 1e4)
            if not is_aligned or tile._layout() != self._layout():
                raise ValueError(
                    f"{self.label} and {tile.label} are named as tiles of one image, but their grids or bands differ. "
                    "Keep the tiles of one export, or rename the files."
                )
            spans |= {location: span.moved(round(row), round(column)) for location, span in tile._parts.items()}
        whole = GridSlice.around(list(spans.values()))
        self._parts = {location: span.moved(-whole.top, -whole.left) for location, span in spans.items()}
        self._transform *= self._transform.translation(whole.left, whole.top)
        self.shape = (self.shape[0], whole.rows, whole.columns)
        self.dtype = np.result_type(self.dtype, "float32")
        self.names = [stem + name[len(self.stem) :] if name.startswith(self.stem) else name for name in self.names]
        self.stem = stem
        covered = sum(span.rows * span.columns for span in spans.values()) / (whole.rows * whole.columns)
        if covered < 1:
            logger.warning(
                "The tiles of %r cover %.0f%% of their extent. Check that none is lost.", stem, 100 * covered
            )

    def overlaps(self, other: "RasterFile") -> bool:
        column, row = ~self._transform * (other._transform.c, other._transform.f)
        return (
            GridSlice(round(row), round(column), *other.shape[1:]).overlap(GridSlice(0, 0, *self.shape[1:])) is not None
        )

    def _layout(self) -> str:
        """All that the tiles of one image share. As text, since NaN equals nothing."""
        names = [name.removeprefix(self.stem) for name in self.names]
        return repr([self._crs, self._stored_types, names, self._attrs])

    def __getitem__(self, key: tuple[slice | int, ...]) -> np.ndarray:
        # Dask folds a user's indexing into the read, so the key may hold integers and steps.
        key = (*key, slice(None), slice(None))[:3]
        wanted = [np.arange(size)[index] for index, size in zip(key, self.shape, strict=True)]
        shape = [index.size for index in wanted if index.ndim]
        positions, rows, columns = map(np.atleast_1d, wanted)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        span = GridSlice(int(rows.min()), int(columns.min()), int(np.ptp(rows)) + 1, int(np.ptp(columns)) + 1)
        values = self._read_span([self._bands[position] for position in positions], span)
        down, across = (getattr(index, "step", None) for index in key[1:])
        return values[:, ::down, ::across].reshape(shape)

    def _read_span(self, bands: list[int], span: GridSlice) -> np.ndarray:
        if len(self._parts) == 1:
            return self._read(next(iter(self._parts)), bands, span)
        values = np.full((len(bands), span.rows, span.columns), np.nan, self.dtype)
        for location, part in self._parts.items():
            if common := span.overlap(part):
                piece = self._read(location, bands, common.moved(-part.top, -part.left))
                values[:, *common.moved(-span.top, -span.left).slices] = piece
        return values

    def _read(self, location: str, bands: list[int], span: GridSlice) -> np.ndarray:
        window = Window(span.left, span.top, span.columns, span.rows)
        label = path_of(location).name
        try:
            with open_raster(location, self._options, label) as raster:
                values = raster.read(bands, window=window, out_dtype=self.dtype)
                if self._has_mask:
                    values[raster.read_masks(bands, window=window) == 0] = np.nan
                for alpha in self._alphas:
                    values[:, raster.read(alpha, window=window) == 0] = np.nan
        except RasterioIOError as error:
            raise OSError(f"Cannot read {label} at {window}. The file may be damaged or gone.") from error
        if len(set(self._nodata_range)) == 2:
            values[(values >= self._nodata_range.min()) & (values <= self._nodata_range.max())] = np.nan
        return values

    def to_dataset(self, tile: tuple[int, int]) -> xr.Dataset:
        """The stored numbers, one variable per band, with their packing in the attributes."""
        files = map(Path, [self._file, *self._parts])
        modified = [file.stat().st_mtime_ns for file in files if file.is_file()]
        bands = da.from_array(
            self,
            # Interleaved bands are decompressed together, whichever is asked for.
            chunks=(-1 if self._bands_together else 1, *tile),
            name=f"read-{tokenize(list(self._parts), modified, tile)}",
            fancy=False,
            meta=np.empty((0, 0, 0), self.dtype),
        )
        t = self._transform
        coords = {
            "y": t.f + (np.arange(self.shape[1]) + 0.5) * t.e,
            "x": t.c + (np.arange(self.shape[2]) + 0.5) * t.a,
            "spatial_ref": ((), 0, {"crs_wkt": self._crs, "GeoTransform": " ".join(map(str, t.to_gdal()))}),
        }
        variables = {
            name: (("y", "x"), bands[i], self._attrs[i], {"dtype": np.dtype(self._stored_types[i])})
            for i, name in enumerate(self.names)
        }
        return xr.Dataset(variables, coords)


def _require_north_up(raster: Any, label: str) -> None:
    if raster.transform.is_identity and (raster.gcps[0] or raster.rpcs):
        raise ValueError(
            f"{label} is placed by control points or RPCs, so its cells form no regular grid. "
            "Put it on one first, for example with gdalwarp."
        )
    if raster.transform.is_identity:
        raise ValueError(
            f"{label} is not georeferenced: it has no transform to give its place and cell size. "
            "Keep its world file or header beside it, or export it again as a GeoTIFF."
        )
    if raster.transform.b or raster.transform.d:
        raise ValueError(f"{label} is rotated. Make it north-up first, for example with gdalwarp.")


def _read_crs(raster: Any, file: Path) -> str:
    if raster.crs:
        return raster.crs.to_wkt()
    # ArcGIS reads this file beside a raster of any format, and GDAL only for a few.
    for side_file in (file.with_suffix(".prj"), file.with_suffix(".PRJ")):
        if side_file.is_file():
            try:
                return CRS.from_user_input(side_file.read_text("utf-8-sig", "replace")).to_wkt()
            except CRSError:
                raise ValueError(f"{side_file.name} holds no CRS that PROJ knows. Export {file.name} again.") from None
    raise ValueError(
        f"{file.name} has no CRS. Write it into the file, for example with `rio edit-info --crs EPSG:... {file.name}`."
    )


def _is_alpha(raster: Any, band: int) -> bool:
    """Whether a band says where the others have data.

    GDAL calls the last of any four bands of bytes alpha, so the values have to bear it out.
    """
    name = (raster.descriptions[band - 1] or "").lower()
    is_marked = raster.colorinterp[band - 1] == ColorInterp.alpha and name in {"", "mask"}
    if raster.count == 1 or not (is_marked or name in MASK_NAMES):
        return False
    sample = raster.read(band, out_shape=tuple(np.minimum(raster.shape, CELLS_TO_JUDGE_ALPHA)))
    opaque = np.isin(sample, (255, 32767, 65535, *([1] if name else [])))
    if not sample.any():
        # Where the others vary, it is a layer that is mostly 0.
        return len(np.unique(raster.read(1, out_shape=sample.shape))) == 1
    return bool(opaque.sum() >= 0.8 * np.count_nonzero(sample))


def _bad_bands(raster: Any, label: str) -> list[int]:
    """The bands that an ENVI header marks as bad, such as those that water vapour absorbs."""
    is_good = numbers_in(raster.tags(ns="ENVI").get("bbl", ""))
    if len(is_good) != raster.count or is_good.all():
        return []
    if not is_good.any():
        raise ValueError(f"The header of {label} marks every band as bad. Correct or delete its line 'bbl'.")
    bad = (np.flatnonzero(is_good == 0) + 1).tolist()
    logger.warning("The header of %s marks the bands %s as bad, so they are no predictors.", label, join_names(bad))
    return bad


def _saga_header(raster: Any) -> dict[str, str]:
    """The entries of a local SAGA grid's header, since GDAL reads neither its scale nor a range of nodata."""
    for file in map(Path, raster.files if raster.driver == "SAGA" else ()):
        if file.suffix.lower() == ".sgrd" and file.is_file():
            entries = (line.partition("=") for line in file.read_text("latin-1").splitlines())
            return {key.strip(): value.strip().replace(",", ".") for key, _, value in entries}
    return {}


def _band_names(raster: Any, bands: Sequence[int], stem: str) -> list[str]:
    descriptions = [raster.descriptions[band - 1] for band in bands]
    if len(bands) > 1:
        return [name or f"{stem}_{band}" for band, name in zip(bands, descriptions, strict=True)]
    # `to_cog` escapes in a file's name what some file systems refuse.
    is_escaped = descriptions[0] == unquote(stem)
    return [descriptions[0] if descriptions[0] and (is_escaped or raster.count > 1) else stem]


def _band_attributes(raster: Any, band: int, holds_classes: bool) -> dict[str, Any]:
    # A stack inherits the file's tags from its first layer, and they say nothing of the others.
    shared = {key: value for key, value in raster.tags().items() if raster.count == 1 or key in TEXT_TAGS}
    tags = shared | raster.tags(band)
    attrs: dict[str, Any] = {key: numbers_in(tags[key]).tolist() for key in NUMERIC_TAGS if key in tags}
    attrs |= {key: tags[key] for key in TEXT_TAGS if key in tags}
    stored_type = np.dtype(raster.dtypes[band - 1])
    if (nodata := raster.nodatavals[band - 1]) is not None:
        # Rounded now, since the band may be read in a wider type.
        with np.errstate(over="ignore"):
            attrs["nodata"] = float(stored_type.type(nodata)) if stored_type.kind == "f" else nodata
    scaling = raster.scales[band - 1], raster.offsets[band - 1]
    # Floats may have been unpacked by whatever copied the tags.
    if scaling == UNSCALED and stored_type.kind in "iu":
        scale = numbers_in(tags.get("scale_factor", ""))
        offset = numbers_in(tags.get("add_offset", ""))
        # Some MODIS products give a divisor there.
        if scale.size == 1 and 0 < scale[0] < 1:
            scaling = scale[0], offset[0] if offset.size == 1 else 0.0
    attrs["scale_factor"], attrs["add_offset"] = scaling
    if units := raster.units[band - 1]:
        attrs["units"] = units
    if holds_classes and scaling == UNSCALED:
        attrs.setdefault(TYPE_ATTRIBUTE, LEGEND)
    return attrs
