"""Folders and Zarr stores, on disk or at a URL, and the names of the files in them."""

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
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), str(target)) from None
        finally:
            partial.unlink(missing_ok=True)

    def create(self, content: bytes) -> None:
        """Write the file unless it exists. Of several processes that try at once, one succeeds."""
        from zarr.storage import LocalStore

        if not self.is_remote:
            set_if_absent(LocalStore(Path(self.place).parent), Path(self.place).name, content)
            return
        fs, path = self.filesystem
        try:
            fs.pipe_file(path, content, mode="create")
        except (OSError, NotImplementedError):
            # Either it exists, or the server has no conditional writes.
            if not fs.exists(path):
                self.write(content)

    def create_group(self, attributes: Mapping[str, Any]) -> bool:
        """Start a Zarr group unless there is one, and tell whether the group there has these `attributes`."""
        content = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()
        if isinstance(self.place, str):
            (self / "zarr.json").create(content)
        else:
            set_if_absent(self.place, "zarr.json", content)
        return self.attributes() == attributes

    def remove(self) -> None:
        fs, path = self.filesystem
        fs.rm(path, recursive=True)

    def group(self, mode: Any = "r+", **options: Any) -> Any:
        import zarr

        return zarr.open_group(self.place, mode=mode, storage_options=self.options, use_consolidated=False, **options)

    def attributes(self) -> dict[str, Any] | None:
        """A Zarr group's attributes: None where there is nothing, and empty where there is something else."""
        from zarr.abc.store import Store

        if not isinstance(self.place, str | Store):
            raise TypeError(f"store must be a path, a URL or a Zarr store, not {type(self.place).__name__}.")
        try:
            return dict(self.group("r").attrs)
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, LookupError, AttributeError):
            is_empty = not self.names() if isinstance(self.place, str) else run_on_zarr_loop(self.place.is_empty(""))
            return None if is_empty else {}

    def subgroup(self, name: str) -> Any:
        """A group inside this Zarr group, or None if it has none of that name."""
        with reporting_damage(f"{self}/{name}/zarr.json", ValueError):
            return self.group("r").get(name)

    def dataset(self, **options: Any) -> xr.Dataset:
        with reporting_damage(f"A record of the Zarr store {self}", json.JSONDecodeError, UnicodeDecodeError):
            return xr.open_zarr(self.place, storage_options=self.options, consolidated=False, **options)

    def remove_array(self, path: str) -> None:
        """Remove what lies at `path` in this Zarr group, without reading its record, which may be damaged."""

        run_on_zarr_loop((self.group().store_path / path).delete_dir())

    def consolidate(self) -> None:
        """Gather the metadata into one object, which spares plain xarray a request per variable."""
        import zarr

        with quiet_zarr(), reporting_damage(f"A zarr.json in {self}", ValueError):
            zarr.consolidate_metadata(self.group().store_path)


def quiet_zarr() -> AbstractContextManager[Any]:
    """Zarr warns that consolidated metadata is outside its specification, though xarray expects it."""
    from zarr.errors import ZarrUserWarning

    return warnings.catch_warnings(action="ignore", category=ZarrUserWarning)


# On an array that is stored under an escaped name: the variable's own.
NAME_ATTRIBUTE = "xsoilcnn_name"
SAFE = r"[A-Za-z0-9 ()+,=@_.~-]"
# What Windows refuses in a name, and its devices. A leading dot hides a file.
UNPORTABLE = r'[<>:"/\\|?*\x00-\x1f]|[. ]$'
RESERVED_START = r"(?i)\.|(con|prn|aux|nul|com\d|lpt\d) *(\.|$)"


def file_stem(name: str) -> str:
    """Percent-encode all but letters, digits and a few marks that are safe in paths and URLs.

    >>> file_stem("élévation"), file_stem("clay|0_5cm"), file_stem("../up"), file_stem("aux")
    ('élévation', 'clay%7C0_5cm', '%2E.%2Fup', '%61ux')
    """
    stem = "".join(c if re.fullmatch(SAFE, c) or (not c.isascii() and c.isprintable()) else _encoded(c) for c in name)
    return _encoded(stem[0]) + stem[1:] if re.match(RESERVED_START, stem) else stem


def array_names(names: Iterable[str]) -> dict[str, str]:
    """New names for the variables whose Zarr arrays, being folders, could not lie on every file system.

    >>> array_names(["clay|0_5cm", "pH (water)", "dem", "DEM"])
    {'clay|0_5cm': 'clay%7C0_5cm', 'DEM': '%44%45%4D'}
    """
    renamed = {}
    taken = set()
    for name in names:
        stored = name
        if re.search(UNPORTABLE, name) or re.match(RESERVED_START, name):
            stored = re.sub(r"[. ]$", lambda match: _encoded(match[0]), file_stem(name))
        # Windows and macOS ignore case.
        if stored.casefold() in taken:
            stored = _encoded(name)
        taken.add(stored.casefold())
        if stored != name:
            renamed[name] = stored
    return renamed


def with_array_names(dataset: xr.Dataset, renamed: dict[str, str]) -> xr.Dataset:
    dataset = dataset.rename(renamed).copy()
    for name, stored in renamed.items():
        dataset.variables[stored].attrs[NAME_ATTRIBUTE] = name
    return dataset


def with_original_names(dataset: xr.Dataset) -> xr.Dataset:
    """Undo `with_array_names`."""
    originals = {str(name): variable.attrs.get(NAME_ATTRIBUTE) for name, variable in dataset.variables.items()}
    renamed = {stored: name for stored, name in originals.items() if name == unquote(stored) != stored}
    if not renamed:
        return dataset
    dataset = dataset.rename(renamed).copy()
    for name in renamed.values():
        del dataset.variables[name].attrs[NAME_ATTRIBUTE]
    return dataset


def _encoded(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode(errors="replace"))
