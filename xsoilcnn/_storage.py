"""Folders and Zarr stores, on disk or at a URL."""

import os
import uuid
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import xarray as xr

StorageOptions = Mapping[str, Any] | None


class Location:
    """A path, a URL with its `storage_options`, or a Zarr store object. It can be sent to workers."""

    def __init__(self, place: Any, storage_options: StorageOptions = None) -> None:
        named = isinstance(place, str | os.PathLike)
        place = os.fspath(place).removeprefix("file://") if named else place
        self.is_remote = named and "://" in place
        # Absolute, since a worker has another working directory.
        self.place: Any = str(Path(place).expanduser().resolve()) if named and not self.is_remote else place
        # Cached listings would hide what workers have written.
        self.options = {"use_listings_cache": False, **(storage_options or {})} if self.is_remote else None

    def __str__(self) -> str:
        return str(self.place).partition("?")[0]

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.place.rstrip('/')}/{name}", self.options)

    @property
    def filesystem(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        return url_to_fs(self.place, **(self.options or {}))

    def names(self) -> list[str]:
        """What lies directly in this folder, hidden files apart. A plain file lists itself."""
        fs, root = self.filesystem
        found = fs.ls(root, detail=False) if fs.exists(root) else []
        names = (name.rstrip("/").rpartition("/")[2] for name in found if name.rstrip("/") != root or fs.isfile(root))
        return sorted(name for name in names if not name.startswith("."))

    def read(self) -> bytes | None:
        fs, path = self.filesystem
        try:
            return bytes(fs.cat_file(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, content: bytes) -> None:
        """Write the file whole or not at all, as object stores do by themselves."""
        if self.is_remote:
            fs, path = self.filesystem
            fs.pipe_file(path, content)
            return
        target = Path(self.place)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self) -> None:
        fs, path = self.filesystem
        fs.rm(path, recursive=True)

    def group(self, mode: Any = "r+", **options: Any) -> Any:
        import zarr

        return zarr.open_group(self.place, mode=mode, storage_options=self.options, use_consolidated=False, **options)

    def attributes(self) -> dict[str, Any] | None:
        """A Zarr group's attributes: None where there is nothing, and empty where there is something else."""
        from zarr.abc.store import Store
        from zarr.core.sync import sync

        if not isinstance(self.place, str | Store):
            raise TypeError(f"store must be a path, a URL or a Zarr store, not {type(self.place).__name__}.")
        try:
            return dict(self.group("r").attrs)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            is_empty = not self.names() if isinstance(self.place, str) else sync(self.place.is_empty(""))
            return None if is_empty else {}

    def dataset(self, **options: Any) -> xr.Dataset:
        return xr.open_zarr(self.place, storage_options=self.options, consolidated=False, **options)

    def consolidate(self) -> None:
        """Gather the metadata into one object, which spares plain xarray a request per variable."""
        import zarr

        with quiet_zarr():
            zarr.consolidate_metadata(self.group().store_path)


def quiet_zarr() -> AbstractContextManager[Any]:
    """Zarr warns that consolidated metadata is outside its specification, though xarray expects it."""
    from zarr.errors import ZarrUserWarning

    return warnings.catch_warnings(action="ignore", category=ZarrUserWarning)
