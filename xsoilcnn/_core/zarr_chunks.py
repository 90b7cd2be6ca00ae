"""Writing and opening Zarr stores so that no chunk is lost or altered unnoticed.

This module imports Zarr, which is slow, so import it inside the function that needs it.
"""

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
# What reading a damaged chunk raises.
CHUNK_ERRORS = (ValueError, RuntimeError)
# The key of a chunk, such as "clay/c/0/3".
CHUNK_KEY = re.compile(r"(.+?)/c((?:/\d+)*)")


class CheckedStore(WrapperStore[Any]):
    """A read-only store that raises for a missing chunk, which Zarr would read as NaN or zeros.

    An array that is written tile by tile leaves out its blank tiles. Each of its tiles has a *mark*, an integer in
    another array, which is odd if the tile is blank.

    Parameters
    ----------
    location : Location
        The Zarr group.
    marks : mapping of str to str
        For each array that has marks, the key of a mark, with a ``{}`` for each of the chunk's last indices.
    unfinished : bool
        Whether the store is still being filled, so that a tile without a mark reads as blank too.
    """

    def __init__(self, location: Location, marks: Mapping[str, str], unfinished: bool) -> None:
        root = location.group("r")
        super().__init__(root.store)
        self.label = str(location)
        self.marks = marks
        self.unfinished = unfinished
        # Dask hashes the store, and must tell two stores apart that were written to the same path.
        self.token = digest(dict(root.attrs))

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        """Return the content of `key`, or raise if it is a chunk that should be there and is not."""
        content = await super().get(key, prototype, byte_range)
        if content is None and CHUNK_KEY.fullmatch(key):
            mark_key = self._mark_key(key)
            mark = await super().get(mark_key, prototype) if mark_key else None
            self._require_blank(key, mark)
        return content

    def get_sync(self, key: str, *, prototype: Any = None, byte_range: Any = None) -> Any:
        """Do as `get` does. Newer releases of Zarr read local stores this way, which would bypass the check."""
        store = wrapped_store(self)
        content = store.get_sync(key, prototype=prototype, byte_range=byte_range)
        if content is None and CHUNK_KEY.fullmatch(key):
            mark_key = self._mark_key(key)
            mark = store.get_sync(mark_key, prototype=prototype) if mark_key else None
            self._require_blank(key, mark)
        return content

    def _mark_key(self, chunk_key: str) -> str | None:
        """Return the key of a chunk's mark, or None if its array has no marks."""
        array_name, _, indices = chunk_key.rpartition("/c/")
        pattern = self.marks.get(array_name)
        if pattern is None:
            return None
        n_indices = pattern.count("{}")
        return pattern.format(*indices.split("/")[-n_indices:])

    def _require_blank(self, chunk_key: str, mark: Any) -> None:
        """Raise unless the missing chunk is that of a blank tile. `mark` is a Zarr buffer, or None."""
        if mark is None:
            is_blank = self.unfinished and self._mark_key(chunk_key) is not None
        else:
            is_blank = int.from_bytes(mark.to_bytes(), "little") % 2 == 1
        if not is_blank:
            raise damage_error(f"The chunk {chunk_key} of {self.label}")


def write_checked(dataset: xr.Dataset, location: Location) -> None:
    """Add `dataset` to a store. Every chunk is written, even an empty one, and has a checksum."""
    encoding: dict[Hashable, Any] = {name: {"compressors": COMPRESSORS} for name in dataset.variables}
    options: dict[str, Any] = {"storage_options": location.options, "consolidated": False, "write_empty_chunks": True}
    with quiet_zarr():
        dataset.to_zarr(location.place, mode="a", encoding=encoding, **options)


def open_checked(
    location: Location,
    names: list[str],
    marks: Mapping[str, str],
    unfinished: bool = False,
    chunks: str | None = "stored",
    **options: Any,
) -> xr.Dataset:
    """Open a store lazily, so that reading a lost or altered chunk raises a `FormatError`.

    Parameters
    ----------
    location, marks, unfinished
        As in `CheckedStore`.
    names : list of str
        The arrays that the store must hold.
    chunks : "stored" or None
        Whether the variables are Dask arrays in the store's chunks, or are read without Dask.
    **options
        Passed to ``xarray.open_zarr``.
    """
    # Zarr warns of an array that has lost its metadata, and the error below names it.
    with reporting_damage(f"Part of {location}", *CHUNK_ERRORS), quiet_zarr():
        store = CheckedStore(location, marks, unfinished)
        dataset = xr.open_zarr(store, consolidated=False, chunks=None, **options)
    for name in names:
        if name not in dataset.variables:
            raise damage_error(f"The array {name} of {location}")
    for name, variable in dataset.variables.items():
        # This attribute is for GDAL, and NetCDF could not hold it.
        variable.attrs.pop("_CRS", None)
        if name in dataset.indexes:
            continue
        # A codec's error says neither where the damage is nor what to do.
        naming_damage = partial(reporting_damage, f"A chunk of {name} in {location}", *CHUNK_ERRORS)
        variable.data = lazy_array_read_within(variable.copy(deep=False), naming_damage)
        if chunks and variable.ndim:
            variable.data = variable.chunk(variable.encoding.get("preferred_chunks", {})).data
    return dataset
