"""GeoTIFFs and other GDAL rasters as lazy Datasets."""

import warnings
from pathlib import Path, PurePosixPath
from urllib.parse import urlparse

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from rasterio.enums import Interleaving, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
from rasterio.windows import Window

from xsoilcnn._storage import StorageOptions
from xsoilcnn.cube.remote import open_raster


def path_of(location: str) -> PurePosixPath:
    """The path in a location, without a URL's query, which may hold a secret."""
    return PurePosixPath(urlparse(location).path if "://" in location else Path(location).as_posix())


class RasterFile:
    """A raster as a (band, y, x) array.

    Each read opens and closes the file, so hundreds of layers need neither a lock nor open handles.
    """

    ndim = 3

    def __init__(self, location: str, storage_options: StorageOptions = None) -> None:
        self.location, self.label, self._options = location, path_of(location).name, storage_options
        with (
            warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
            open_raster(location, storage_options, self.label) as raster,
        ):
            if raster.crs is None:
                raise ValueError(
                    f"{self.label} has no CRS. Write it into the file, for example with "
                    f"`rio edit-info --crs EPSG:... {self.label}`."
                )
            if raster.transform.b or raster.transform.d:
                raise ValueError(f"{self.label} is rotated. Make it north-up first, for example with gdalwarp.")
            self.shape = (raster.count, *raster.shape)
            self._crs, self._transform = raster.crs.to_wkt(), raster.transform
            self.is_striped = raster.block_shapes[0][1] >= raster.width
            self._bands_together = raster.interleaving == Interleaving.pixel
            self._has_mask = any(MaskFlags.per_dataset in flags for flags in raster.mask_flag_enums)
            self.dtype = np.result_type(*raster.dtypes, *(["float32"] if self._has_mask else []))
            stem = path_of(location).stem
            described = [name or f"{stem}_{band}" for band, name in enumerate(raster.descriptions, 1)]
            self.names = [stem] if raster.count == 1 else described
            self._attrs = [
                {"_FillValue": nodata, "scale_factor": scale, "add_offset": offset}
                | ({"units": units} if units else {})
                for nodata, scale, offset, units in zip(
                    raster.nodatavals, raster.scales, raster.offsets, raster.units, strict=True
                )
            ]

    def __getitem__(self, key: tuple[slice | int, ...]) -> np.ndarray:
        # Dask folds a user's indexing into the read, so the key may hold integers and steps.
        key = (*key, slice(None), slice(None))[:3]
        wanted = [np.arange(size)[index] for index, size in zip(key, self.shape, strict=True)]
        shape = [index.size for index in wanted if index.ndim]
        bands, rows, columns = map(np.atleast_1d, wanted)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        window = Window.from_slices((rows.min(), rows.max() + 1), (columns.min(), columns.max() + 1))
        try:
            with open_raster(self.location, self._options, self.label) as raster:
                values = raster.read(list(bands + 1), window=window, out_dtype=self.dtype, masked=self._has_mask)
        except RasterioIOError as error:
            raise OSError(f"Cannot read {self.label} at {window}. The file may be damaged or gone.") from error
        down, across = (getattr(index, "step", None) for index in key[1:])
        return (values.filled(np.nan) if self._has_mask else values)[:, ::down, ::across].reshape(shape)

    def to_dataset(self, tile: tuple[int, int]) -> xr.Dataset:
        """The stored numbers, one variable per band, with their packing in the attributes."""
        modified = Path(self.location).stat().st_mtime_ns if Path(self.location).is_file() else None
        bands = da.from_array(
            self,
            # Interleaved bands are decompressed together, whichever is asked for.
            chunks=(-1 if self._bands_together else 1, *tile),
            name=f"read-{tokenize(self.location, modified, tile)}",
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
            name: (("y", "x"), bands[i], self._attrs[i], {"dtype": self.dtype}) for i, name in enumerate(self.names)
        }
        return xr.Dataset(variables, coords)
