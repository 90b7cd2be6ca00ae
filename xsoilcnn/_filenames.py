"""Variables' names as names of files, which every system allows and from which the variable's can be restored."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

import xarray as xr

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
