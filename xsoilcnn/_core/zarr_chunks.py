"""Zarr chunks that cannot be lost or altered unnoticed. It imports Zarr, which is slow, so import it when needed."""

import re
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import xarray as xr
from zarr.codecs import ZstdCodec
from zarr.storage import WrapperStore

from xsoilcnn._core.compat import lazy_array_read_within, wrapped_store
from xsoilcnn._core.formats import damage_error, digest, reporting_damage
from xsoilcnn._core.storage import Location, quiet_zarr

# Zstandard's own checksum needs no further codec, so whatever reads Zarr verifies it.
COMPRESSORS = (ZstdCodec(checksum=True),)
UNREADABLE = (ValueError, RuntimeError)
CHUNK_KEY = re.compile(r"(.+?)/c((?:/\d+)*)")


class WholeStore(WrapperStore[Any]):
    """Refuses to miss a chunk, which Zarr would read as NaN or zeros.

    `marks` gives, for an array that leaves out blank tiles, the key of its tiles' marks, with a {} for each of the
    chunk's last indices. An odd mark says that the tile is blank. While `unfinished`, so does no mark.
    """

    def __init__(self, location: Location, marks: Mapping[str, str], unfinished: bool) -> None:
        root = location.group("r")
        super().__init__(root.store)
        # The attributes tell Dask's tokens apart when a path is used again.
        self.label, self.marks, self.unfinished, self.token = str(location), marks, unfinished, digest(dict(root.attrs))

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        content = await super().get(key, prototype, byte_range)
        if content is None and CHUNK_KEY.fullmatch(key):
            mark_key = self._mark_key(key)
            self._require_blank(key, mark_key and await super().get(mark_key, prototype))
        return content

    def get_sync(self, key: str, *, prototype: Any = None, byte_range: Any = None) -> Any:
        """Newer releases of Zarr read local stores this way, and the wrapper would not check it."""
        read = partial(wrapped_store(self).get_sync, prototype=prototype)
        content = read(key, byte_range=byte_range)
        if content is None and CHUNK_KEY.fullmatch(key):
            mark_key = self._mark_key(key)
            self._require_blank(key, mark_key and read(mark_key))
        return content

    def _mark_key(self, key: str) -> str | None:
        array, _, indices = key.rpartition("/c/")
        pattern = self.marks.get(array)
        return pattern and pattern.format(*indices.split("/")[-pattern.count("{}") :])

    def _require_blank(self, key: str, mark: Any) -> None:
        if mark is None:
            is_blank = self.unfinished and self._mark_key(key) is not None
        else:
            is_blank = int.from_bytes(mark.to_bytes(), "little") % 2 == 1
        if not is_blank:
            raise damage_error(f"The chunk {key} of {self.label}")


def write_whole(dataset: xr.Dataset, location: Location) -> None:
    """Add `dataset` to a store, with every chunk and its checksum."""
    encoding: dict[Hashable, Any] = {name: {"compressors": COMPRESSORS} for name in dataset.variables}
    options: dict[str, Any] = {"storage_options": location.options, "consolidated": False, "write_empty_chunks": True}
    with quiet_zarr():
        dataset.to_zarr(location.place, mode="a", encoding=encoding, **options)


def open_whole(
    location: Location,
    names: list[str],
    marks: Mapping[str, str],
    unfinished: bool = False,
    chunks: str | None = "stored",
    **options: Any,
) -> xr.Dataset:
    """Open a store that must hold the arrays `names`, lazily: with Dask, unless `chunks` is None."""
    # Zarr warns of an array that has lost its record, and the error below names it.
    with reporting_damage(f"Part of {location}", *UNREADABLE), quiet_zarr():
        dataset = xr.open_zarr(WholeStore(location, marks, unfinished), consolidated=False, chunks=None, **options)
    if lost := [name for name in names if name not in dataset.variables]:
        raise damage_error(f"The array {lost[0]} of {location}")
    for variable in dataset.variables.values():
        # It is for GDAL, and NetCDF could not hold it.
        variable.attrs.pop("_CRS", None)
    for name, variable in dataset.variables.items():
        if name not in dataset.indexes:
            # A codec's error says neither where the damage is nor what to do.
            naming_damage = partial(reporting_damage, f"A chunk of {name} in {location}", *UNREADABLE)
            variable.data = lazy_array_read_within(variable.copy(deep=False), naming_damage)
            if chunks and variable.ndim:
                variable.data = variable.chunk(variable.encoding.get("preferred_chunks", {})).data
    return dataset
