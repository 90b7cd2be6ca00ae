"""GeoTIFFs and other GDAL rasters as lazy Datasets. `raster_metadata` has the rules for reading their headers."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlparse

import dask.array as da
import numpy as np
import xarray as xr
from affine import Affine
from dask.base import tokenize
from rasterio.enums import Interleaving
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
from rasterio.windows import Window

from xsoilcnn._core.storage import StorageOptions
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.cube.raster_metadata import (
    band_attributes,
    band_names,
    bands_with_legends,
    envi_bad_bands,
    has_mask_band,
    is_alpha_band,
    read_crs_wkt,
    read_saga_header,
    require_north_up,
    saga_nodata_range,
    saga_scaling,
)
from xsoilcnn.cube.remote import open_raster
from xsoilcnn.geo.grid import GridSlice, cell_centres

logger = logging.getLogger(__name__)

# In cells. The transforms of two tiles of one image agree within this, apart from whole rows and columns.
TILE_ALIGNMENT_TOLERANCE = 1e-4


def path_of(location: str) -> PurePosixPath:
    """Return the path in a file name or a URL, without a URL's query, which may hold a secret."""
    if "://" in location:
        return PurePosixPath(urlparse(location).path)
    return PurePosixPath(Path(location).as_posix())


@contextmanager
def open_header(location: str, options: StorageOptions = None) -> Iterator[Any]:
    """Open a raster without rasterio's warning about a missing georeference, which the caller then reports."""
    with (
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        open_raster(location, options, path_of(location).name) as raster,
    ):
        yield raster


def open_rasters(location: str, options: StorageOptions) -> list["RasterFile"]:
    """Open a file's raster or, if it is a GeoPackage, an HDF file or a TIFF with several, each of them."""
    stem = _layer_stem(path_of(location))
    with open_header(location, options) as raster:
        is_tiff = raster.driver == "GTiff"
        subdatasets = raster.subdatasets if is_tiff or raster.count == 0 else []
        if not subdatasets:
            return [RasterFile(raster, location, stem, options)]
    if is_tiff:
        return _open_tiff_pages(location, subdatasets, stem, options)
    return [_open_subdataset(location, subdataset, options) for subdataset in subdatasets]


def _layer_stem(path: PurePosixPath) -> str:
    """Return the name that a file gives to its layer."""
    if path.suffix.lower() == ".adf":
        # The files of an Esri grid have fixed names, in a folder that has the layer's.
        return path.parent.name
    return PurePosixPath(path.name.removesuffix(".gz")).stem


def _open_tiff_pages(file: str, pages: Sequence[str], stem: str, options: StorageOptions) -> list["RasterFile"]:
    """Open the first page of a TIFF, and those of the others that are georeferenced."""
    rasters = []
    for number, page in enumerate(pages, 1):
        with open_header(page, options) as raster:
            if number == 1:
                rasters.append(RasterFile(raster, page, stem, options, file=file))
            elif raster.transform.is_identity:
                logger.warning("Page %d of %s is not georeferenced, so it is no predictor.", number, path_of(file).name)
            else:
                rasters.append(RasterFile(raster, page, f"{stem}_page{number}", options, file=file))
    return rasters


def _open_subdataset(file: str, subdataset: str, options: StorageOptions) -> "RasterFile":
    """Open one raster of a container, which GDAL locates as in "GPKG:soil.gpkg:DEM", under its own name."""
    stem = PurePosixPath(subdataset.rpartition(":")[2]).name
    with open_header(subdataset, options) as raster:
        return RasterFile(raster, subdataset, stem, options, file=file)


class RasterFile:
    """A raster's data bands, as an array of (n_bands, n_rows, n_columns) that Dask can read from.

    Each read opens and closes the file, so hundreds of layers need neither a lock nor open handles.

    Parameters
    ----------
    raster
        The open raster at `location`.
    stem
        What names its layers, unless its bands have descriptions.
    file
        The file that holds it, if `location` names one of several rasters there.

    Attributes
    ----------
    names
        The name of each data band.
    label, folder
        The name of the file, which messages use, and the folder that it lies in.
    is_striped
        Whether the file's blocks span its whole width.
    """

    ndim = 3

    def __init__(
        self, raster: Any, location: str, stem: str, storage_options: StorageOptions = None, file: str | None = None
    ) -> None:
        self._file = file or location
        self._storage_options = storage_options
        self.stem = stem
        self.folder = path_of(self._file).parent
        self.label = path_of(self._file).name

        require_north_up(raster, self.label)
        self._crs_wkt = read_crs_wkt(raster, Path(self._file))
        self._transform = raster.transform
        # The cells that each file holds. There are several files once `join_tiles` has been called.
        self._tiles = {location: GridSlice(0, 0, *raster.shape)}

        self._alpha_bands = [band for band in raster.indexes if is_alpha_band(raster, band)]
        left_out = {*self._alpha_bands, *envi_bad_bands(raster, self.label)}
        self._data_bands = [band for band in raster.indexes if band not in left_out]
        self.shape = (len(self._data_bands), *raster.shape)
        self.names = band_names(raster, self._data_bands, stem)

        _, block_width = raster.block_shapes[0]
        self.is_striped = block_width >= raster.width
        self._is_interleaved = raster.interleaving == Interleaving.pixel and len(set(raster.dtypes)) == 1
        self._stored_types = [raster.dtypes[band - 1] for band in self._data_bands]
        if any("complex" in name for name in self._stored_types):
            raise ValueError(f"{self.label} holds complex numbers. Save their amplitude as a raster of its own.")

        # GDAL's masks for nodata values and alpha bands may be wrong or slow, so only a true mask band is read.
        self._has_mask_band = has_mask_band(raster)
        saga_header = read_saga_header(raster)
        self._nodata_range = saga_nodata_range(saga_header)
        self.dtype = np.result_type(*self._stored_types)
        if self._has_mask_band or self._alpha_bands or self._nodata_range:
            # The cells that these mask are read as NaN.
            self.dtype = np.result_type(*self._stored_types, "float32")

        legend_bands = bands_with_legends(raster)
        self._attrs = [band_attributes(raster, band, has_legend=band in legend_bands) for band in self._data_bands]
        if saga_header:
            self._attrs[0] |= saga_scaling(saga_header)

    def to_dataset(self, tile_shape: tuple[int, int]) -> xr.Dataset:
        """Return the stored numbers lazily, one variable per band, with their packing in the attributes."""
        # With the times of modification in its name, Dask takes a rewritten file for a new array.
        files = [Path(location) for location in (self._file, *self._tiles)]
        modified = [file.stat().st_mtime_ns for file in files if file.is_file()]
        # Interleaved bands are decompressed together, whichever is asked for.
        bands_per_chunk = -1 if self._is_interleaved else 1
        bands = da.from_array(
            self,
            chunks=(bands_per_chunk, *tile_shape),
            name=f"read-{tokenize(list(self._tiles), modified, tile_shape)}",
            fancy=False,
            meta=np.empty((0, 0, 0), self.dtype),
        )
        variables = {}
        for position, name in enumerate(self.names):
            encoding = {"dtype": np.dtype(self._stored_types[position])}
            variables[name] = (("y", "x"), bands[position], self._attrs[position], encoding)

        _, n_rows, n_columns = self.shape
        x, y = cell_centres(self._transform, np.arange(n_rows), np.arange(n_columns))
        geotransform = " ".join(str(term) for term in self._transform.to_gdal())
        spatial_ref = ((), 0, {"crs_wkt": self._crs_wkt, "GeoTransform": geotransform})
        return xr.Dataset(variables, {"y": y, "x": x, "spatial_ref": spatial_ref})

    def __getitem__(self, key: tuple[slice | int, ...]) -> np.ndarray:
        # Dask folds a user's indexing into the read, so the key may be short, and may hold integers and steps.
        key = (*key, slice(None), slice(None))[:3]
        indices = [np.arange(size)[index] for index, size in zip(key, self.shape, strict=True)]
        # An integer drops its axis.
        shape = [index.size for index in indices if index.ndim]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        positions, rows, columns = [np.atleast_1d(index) for index in indices]
        bands = [self._data_bands[position] for position in positions]
        cells = GridSlice(int(rows.min()), int(columns.min()), int(np.ptp(rows)) + 1, int(np.ptp(columns)) + 1)
        row_step, column_step = [index.step if isinstance(index, slice) else None for index in key[1:]]
        return self._read_cells(bands, cells)[:, ::row_step, ::column_step].reshape(shape)

    def _read_cells(self, bands: list[int], cells: GridSlice) -> np.ndarray:
        """Read a rectangle from the files that hold it. Cells between the tiles of an image are NaN."""
        if len(self._tiles) == 1:
            (location,) = self._tiles
            return self._read_file(location, bands, cells)
        values = np.full((len(bands), cells.rows, cells.columns), np.nan, self.dtype)
        for location, tile in self._tiles.items():
            common = cells.overlap(tile)
            if common is not None:
                in_file = common.moved(-tile.top, -tile.left)
                in_result = common.moved(-cells.top, -cells.left)
                values[:, *in_result.slices] = self._read_file(location, bands, in_file)
        return values

    def _read_file(self, location: str, bands: list[int], cells: GridSlice) -> np.ndarray:
        """Read a rectangle of one file, with NaN where a mask, an alpha band or a range of nodata says so."""
        window = Window(cells.left, cells.top, cells.columns, cells.rows)
        label = path_of(location).name
        try:
            with open_raster(location, self._storage_options, label) as raster:
                values = raster.read(bands, window=window, out_dtype=self.dtype)
                if self._has_mask_band:
                    values[raster.read_masks(bands, window=window) == 0] = np.nan
                for alpha_band in self._alpha_bands:
                    values[:, raster.read(alpha_band, window=window) == 0] = np.nan
        except RasterioIOError as error:
            raise OSError(f"Cannot read {label} at {window}. The file may be damaged or gone.") from error
        if self._nodata_range:
            lowest, highest = self._nodata_range
            values[(values >= lowest) & (values <= highest)] = np.nan
        return values

    def overlaps(self, other: "RasterFile") -> bool:
        """Return whether a raster with cells of the same size shares any cell with this one."""
        other_cells = GridSlice(*self._offset_of(other), *other.shape[1:])
        return other_cells.overlap(GridSlice(0, 0, *self.shape[1:])) is not None

    def join_tiles(self, others: Sequence["RasterFile"], stem: str) -> None:
        """Extend this raster, which is one tile of the image called `stem`, by the `others`."""
        tiles = dict(self._tiles)
        for other in others:
            self._require_same_image(other)
            top, left = self._offset_of(other)
            tiles |= {location: cells.moved(top, left) for location, cells in other._tiles.items()}
        image = GridSlice.enclosing(list(tiles.values()))
        self._tiles = {location: cells.moved(-image.top, -image.left) for location, cells in tiles.items()}
        self._transform *= Affine.translation(image.left, image.top)
        self.shape = (self.shape[0], image.rows, image.columns)
        self.dtype = np.result_type(self.dtype, "float32")
        self.names = [
            stem + name.removeprefix(self.stem) if name.startswith(self.stem) else name for name in self.names
        ]
        self.stem = stem

        n_covered = sum(cells.rows * cells.columns for cells in tiles.values())
        coverage = n_covered / (image.rows * image.columns)
        if coverage < 1:
            warn_user(f"The tiles of {stem!r} cover {100 * coverage:.0f}% of their extent. Check that none is lost.")

    def _offset_of(self, other: "RasterFile") -> tuple[int, int]:
        """Return the row and the column of this raster at which `other` starts, to the nearest cell."""
        column, row = ~self._transform * (other._transform.c, other._transform.f)
        return round(row), round(column)

    def _require_same_image(self, other: "RasterFile") -> None:
        """Refuse a tile that is not on this one's grid, or that has other bands."""
        top, left = self._offset_of(other)
        expected = self._transform * Affine.translation(left, top)
        is_aligned = expected.almost_equals(other._transform, TILE_ALIGNMENT_TOLERANCE * abs(self._transform.a))
        if not is_aligned or other._describe_bands() != self._describe_bands():
            raise ValueError(
                f"{self.label} and {other.label} are named as tiles of one image, but their grids or bands differ. "
                "Keep the tiles of one export, or rename the files."
            )

    def _describe_bands(self) -> str:
        """Return all that the tiles of one image share. It is text, since a nodata of NaN would equal nothing."""
        names = [name.removeprefix(self.stem) for name in self.names]
        return repr([self._crs_wkt, self._stored_types, names, self._attrs])
