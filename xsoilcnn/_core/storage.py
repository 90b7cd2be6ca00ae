"""Folders and Zarr stores, on disk or at a URL, and the names of the files in them.

Zarr is slow to import, so the functions that need it import it.
"""

import json
import os
import re
import uuid
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import xarray as xr

from xsoilcnn._core.compat import run_on_zarr_loop, set_if_absent
from xsoilcnn._core.formats import reporting_damage

# fsspec's options for a URL, such as credentials.
StorageOptions = Mapping[str, Any] | None

# An array that is stored under an escaped name has the variable's name in this attribute.
NAME_ATTRIBUTE = "xsoilcnn_name"
# The ASCII characters that are safe in paths and URLs.
SAFE_CHARACTER = re.compile(r"[A-Za-z0-9 ()+,=@_.~-]")
# What Windows refuses in a name, or at its end.
REFUSED_ON_WINDOWS = re.compile(r'[<>:"/\\|?*\x00-\x1f]|[. ]$')
# A leading dot, which hides a file, or the name of a device on Windows.
RESERVED_START = re.compile(r"(?i)\.|(con|prn|aux|nul|com\d|lpt\d) *(\.|$)")


class Location:
    """A file, folder or Zarr store, given as a path, a URL or a Zarr store object. It can be sent to workers.

    Attributes
    ----------
    place : str or zarr.abc.store.Store
        The absolute path, the URL or the store object.
    is_remote : bool
        Whether it is a URL.
    options : dict or None
        fsspec's options, for a URL.
    """

    def __init__(self, place: Any, storage_options: StorageOptions = None) -> None:
        self.place: Any = place
        self.is_remote = False
        self.options: dict[str, Any] | None = None
        if not isinstance(place, str | os.PathLike):
            return
        path = os.fspath(place).removeprefix("file://")
        if "://" in path:
            self.place = path
            self.is_remote = True
            # Cached listings would hide what workers have written.
            self.options = {"use_listings_cache": False, **(storage_options or {})}
        else:
            # Absolute, since a worker has another working directory.
            self.place = str(Path(path).expanduser().resolve())

    def __str__(self) -> str:
        # A URL's query may hold a secret.
        return str(self.place).partition("?")[0]

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.place.rstrip('/')}/{name}", self.options)

    # As a file or folder

    @property
    def filesystem(self) -> tuple[Any, str]:
        """The fsspec file system, and the path in it."""
        from fsspec.core import url_to_fs

        return url_to_fs(self.place, **(self.options or {}))

    def names(self) -> list[str]:
        """Return the sorted names of what lies directly in this folder, hidden files apart. A file lists itself."""
        fs, root = self.filesystem
        if not fs.exists(root):
            return []
        paths = [path.rstrip("/") for path in fs.ls(root, detail=False)]
        # An object store may list a folder among its own contents.
        names = [path.rpartition("/")[2] for path in paths if path != root or fs.isfile(root)]
        return sorted(name for name in names if not name.startswith("."))

    def read(self) -> bytes | None:
        """Return the file's content, or None if there is no such file."""
        fs, path = self.filesystem
        try:
            return bytes(fs.cat_file(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, content: bytes) -> None:
        """Write the file atomically: whole or not at all, as object stores do by themselves."""
        if self.is_remote:
            fs, path = self.filesystem
            fs.pipe_file(path, content)
            return
        target = Path(self.place)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            temporary.write_bytes(content)
            temporary.replace(target)
        except OSError as error:
            # Name the user's file, not the temporary one.
            raise OSError(error.errno, error.strerror or str(error), str(target)) from None
        finally:
            temporary.unlink(missing_ok=True)

    def create(self, content: bytes) -> None:
        """Write the file unless it exists. Of several processes that try at once, one succeeds."""
        from zarr.storage import LocalStore

        if not self.is_remote:
            target = Path(self.place)
            set_if_absent(LocalStore(target.parent), target.name, content)
            return
        fs, path = self.filesystem
        try:
            fs.pipe_file(path, content, mode="create")
        except (OSError, NotImplementedError):
            # Either it exists, or the server has no conditional writes.
            if not fs.exists(path):
                self.write(content)

    def remove(self) -> None:
        """Remove the file, or the folder with all that it holds."""
        fs, path = self.filesystem
        fs.rm(path, recursive=True)

    # As a Zarr group

    def create_group(self, attributes: Mapping[str, Any]) -> bool:
        """Start a Zarr group unless there is one, and return whether the group there has these `attributes`."""
        content = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()
        if isinstance(self.place, str):
            (self / "zarr.json").create(content)
        else:
            set_if_absent(self.place, "zarr.json", content)
        return self.attributes() == attributes

    def group(self, mode: Any = "r+", **options: Any) -> Any:
        """Open the Zarr group, without its consolidated metadata."""
        import zarr

        return zarr.open_group(self.place, mode=mode, storage_options=self.options, use_consolidated=False, **options)

    def subgroup(self, name: str) -> Any:
        """Open a group inside this Zarr group for reading, or return None if there is none of that name."""
        with reporting_damage(f"{self}/{name}/zarr.json", ValueError):
            return self.group("r").get(name)

    def attributes(self) -> dict[str, Any] | None:
        """Return the Zarr group's attributes.

        The result is None if there is nothing at this location, and empty if there is something other than a group.
        """
        from zarr.abc.store import Store

        if not isinstance(self.place, str | Store):
            raise TypeError(f"store must be a path, a URL or a Zarr store, not {type(self.place).__name__}.")
        try:
            return dict(self.group("r").attrs)
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, LookupError, AttributeError):
            return None if self._is_empty() else {}

    def _is_empty(self) -> bool:
        if isinstance(self.place, str):
            return not self.names()
        return run_on_zarr_loop(self.place.is_empty(""))

    def dataset(self, **options: Any) -> xr.Dataset:
        """Open the Zarr group with ``xarray.open_zarr``, which is given the `options`."""
        with reporting_damage(f"A record of the Zarr store {self}", json.JSONDecodeError, UnicodeDecodeError):
            return xr.open_zarr(self.place, storage_options=self.options, consolidated=False, **options)

    def remove_array(self, path: str) -> None:
        """Remove what lies at `path` in this Zarr group, without reading its metadata, which may be damaged."""
        array_path = self.group().store_path / path
        run_on_zarr_loop(array_path.delete_dir())

    def consolidate(self) -> None:
        """Gather the metadata into one object, which spares plain xarray a request per variable."""
        import zarr

        with quiet_zarr(), reporting_damage(f"A zarr.json in {self}", ValueError):
            zarr.consolidate_metadata(self.group().store_path)


def quiet_zarr() -> AbstractContextManager[Any]:
    """Silence Zarr inside a context. It warns of consolidated metadata, for one, which xarray expects."""
    from zarr.errors import ZarrUserWarning

    return warnings.catch_warnings(action="ignore", category=ZarrUserWarning)


def file_stem(name: str) -> str:
    """Make a file name of `name`, by percent-encoding all but letters, digits and safe punctuation.

    >>> file_stem("élévation"), file_stem("clay|0_5cm"), file_stem("../up"), file_stem("aux")
    ('élévation', 'clay%7C0_5cm', '%2E.%2Fup', '%61ux')
    """
    stem = "".join(character if _is_safe(character) else _percent_encode(character) for character in name)
    if RESERVED_START.match(stem):
        return _percent_encode(stem[0]) + stem[1:]
    return stem


def array_names(names: Iterable[str]) -> dict[str, str]:
    """Return escaped names for those variables whose Zarr arrays, being folders, some file system would refuse.

    >>> array_names(["clay|0_5cm", "pH (water)", "dem", "DEM"])
    {'clay|0_5cm': 'clay%7C0_5cm', 'DEM': '%44%45%4D'}
    """
    renamed = {}
    taken = set()
    for name in names:
        stored_name = name
        if REFUSED_ON_WINDOWS.search(name) or RESERVED_START.match(name):
            stored_name = file_stem(name)
            if stored_name.endswith((".", " ")):
                stored_name = stored_name[:-1] + _percent_encode(stored_name[-1])
        # Windows and macOS ignore case.
        if stored_name.casefold() in taken:
            stored_name = _percent_encode(name)
        taken.add(stored_name.casefold())
        if stored_name != name:
            renamed[name] = stored_name
    return renamed


def with_array_names(dataset: xr.Dataset, renamed: dict[str, str]) -> xr.Dataset:
    """Rename variables as `array_names` says, and keep each original name in an attribute."""
    dataset = dataset.rename(renamed).copy()
    for name, stored_name in renamed.items():
        dataset.variables[stored_name].attrs[NAME_ATTRIBUTE] = name
    return dataset


def with_original_names(dataset: xr.Dataset) -> xr.Dataset:
    """Undo `with_array_names`. A variable that the user has renamed since keeps its new name."""
    original_names = {}
    for key, variable in dataset.variables.items():
        stored_name = str(key)
        name = unquote(stored_name)
        if name != stored_name and variable.attrs.get(NAME_ATTRIBUTE) == name:
            original_names[stored_name] = name
    if not original_names:
        return dataset
    dataset = dataset.rename(original_names).copy()
    for name in original_names.values():
        del dataset.variables[name].attrs[NAME_ATTRIBUTE]
    return dataset


def _is_safe(character: str) -> bool:
    if character.isascii():
        return bool(SAFE_CHARACTER.fullmatch(character))
    return character.isprintable()


def _percent_encode(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode(errors="replace"))
