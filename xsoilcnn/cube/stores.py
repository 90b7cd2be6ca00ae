"""Starting, resuming and opening the Zarr stores that ``predict`` and ``convert`` fill tile by tile.

Such a store has two attributes of ours. Its *record* describes the job, so that only the same job can resume it.
Its *state* is "new" while the arrays are being created, then "unfinished", and "complete" once every tile is written.
Before the store exists, its state is called "absent". `TileStore` writes the tiles themselves.
"""

import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from xsoilcnn._core.formats import (
    MODEL_ATTRIBUTE,
    FormatError,
    damage_error,
    dump_record,
    load_record,
    reporting_damage,
)
from xsoilcnn._core.storage import Location, with_original_names
from xsoilcnn.cube.tile_store import PROGRESS_GROUP, TileStore, has_mark
from xsoilcnn.geo.coordinates import GridCoords

RECORD_ATTRIBUTE = "xsoilcnn_store"
STATE_ATTRIBUTE = "xsoilcnn_state"


class OtherJobError(ValueError):
    """A store holds the tiles of another model, cube or option."""


# Writing a store


@contextmanager
def lock_store(location: Location) -> Iterator[None]:
    """Keep other calls out of a local store, by a lock on its folder that the system frees if this process dies.

    URLs, store objects and folders on Windows are not locked.
    """
    if location.is_remote or not isinstance(location.place, str) or os.name != "posix":
        yield
        return
    import fcntl

    folder = Path(location.place)
    is_new = not folder.exists()
    if is_new:
        folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise ValueError(f"Another call is writing the store {location}. Wait for it, or choose a new store.") from None
    except OSError:
        pass  # Some network file systems have no locks, which leaves the checks that object stores have.
    try:
        yield
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
        os.close(descriptor)


def match_record(location: Location, record: dict[str, Any], defaults: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Check that `location` is empty or holds the same job. Nothing is written.

    Parameters
    ----------
    location : Location
        The store.
    record : dict
        The fields that describe the job. An existing store must have the same values.
    defaults : dict
        Further fields for a new store. An existing one keeps the values that it was begun with.

    Returns
    -------
    record : dict
        The store's whole record.
    state : str
        The store's state, or "absent" if there is no store yet.
    """
    # Compare the values as they are read back, where a tuple is a list.
    record = json.loads(json.dumps(record))
    attributes = location.attributes()
    if attributes is None:
        # The token tells this call's record from that of another call of the same job.
        return defaults | record | {"token": uuid.uuid4().hex}, "absent"
    # A new store may not have its progress group yet.
    is_new = attributes.get(STATE_ATTRIBUTE) == "new"
    if RECORD_ATTRIBUTE not in attributes or (not is_new and location.subgroup(PROGRESS_GROUP) is None):
        raise ValueError(
            f"{location} holds something that xsoilcnn did not write there, or is damaged. Choose a new store."
        )
    stored_record, state = _read_record_and_state(location, attributes)
    changed = [name for name, value in record.items() if stored_record.get(name) != value]
    if changed:
        raise OtherJobError(
            f"The store {location} was begun with another {' and '.join(changed)}, and is left as it is. "
            "Repeat the first call to finish it, or choose a new store."
        )
    return stored_record, state


def lay_out_store(record: dict[str, Any], template: xr.Dataset, stores: list[TileStore], state: str) -> None:
    """Create a store with the layout of `template`, or repair that of an existing one, and leave it unfinished.

    The variables that `stores` fill are created empty, and keep any tiles that they have. The other variables and the
    coordinates are written now. `record` and `state` come from `match_record`.
    """
    from xsoilcnn._core.zarr_chunks import write_checked

    location = stores[0].location
    mark_keys = {name: store.mark_key for store in stores for name in store.n_outputs}
    layout = {
        "order": [str(name) for name in template.data_vars],
        "coordinates": [str(name) for name in template.coords],
        "marks": mark_keys,
    }
    attrs = {RECORD_ATTRIBUTE: dump_record("store", record | layout), STATE_ATTRIBUTE: "new"}
    # The group and its record appear in one step, since another call may have found the same place empty.
    if state == "absent" and not location.create_group(attrs):
        raise ValueError(f"Another call began the store {location} at the same moment. Choose a new store.")
    location.group().attrs.update(attrs)

    untiled = template.drop_vars(mark_keys).drop_encoding().reset_coords()
    if state != "absent":
        damaged = [path for store in stores for path in store.missing_arrays()]
        for path in [*untiled.variables, *damaged]:
            location.remove_array(str(path))
    write_checked(untiled.assign_attrs(attrs), location)

    for store in stores:
        first_variable = template[next(iter(store.n_outputs))]
        auxiliary_coords = [str(name) for name in first_variable.coords if name not in template.dims]
        store.create_missing_arrays(template.variables, " ".join(auxiliary_coords))
    mark_unfinished(location)


def is_laid_out(stores: Sequence[TileStore], state: str) -> bool:
    """Return whether all that `lay_out_store` writes is there and undamaged."""
    if state in {"absent", "new"} or any(store.missing_arrays() for store in stores):
        return False
    try:
        dataset, record = _open_with_record(stores[0].location, partial=True, chunks=None)
        untiled = dataset.drop_vars(record["marks"])
        untiled.load()
    except FormatError:
        return False
    return True


def mark_unfinished(location: Location) -> None:
    """Record that the store lacks tiles, so that it is not opened as a whole map."""
    location.group().attrs[STATE_ATTRIBUTE] = "unfinished"


def mark_complete(location: Location) -> None:
    """Record that every tile is written, and consolidate the store's metadata."""
    location.group().attrs[STATE_ATTRIBUTE] = "complete"
    location.consolidate()


# Opening a store


def require_complete(attrs: Mapping[Any, Any], subject: object) -> None:
    """Refuse a Dataset whose `attrs` say that it comes from an unfinished store. `subject` names it."""
    if attrs.get(STATE_ATTRIBUTE, "complete") != "complete":
        raise ValueError(
            f"{subject} is unfinished: its missing tiles would pass for cells without data. Repeat the call that "
            "began it, or look at what there is with xs.open_map(..., partial=True)."
        )


def open_zarr(location: Location, **options: Any) -> xr.Dataset:
    """Open any Zarr store. One that xsoilcnn filled must be complete, and its chunks are checked as they are read."""
    if not _is_tiled_store(location):
        return location.dataset(**options)
    dataset, _ = _open_with_record(location, partial=False, **options)
    return dataset


def open_store(location: Location, partial: bool = False) -> xr.Dataset:
    """Open a store that xsoilcnn filled, with its variables in their first order and under their own names.

    With `partial`, the store may be unfinished, and a variable ``finished`` tells which cells are written.
    """
    if not _is_tiled_store(location):
        raise FileNotFoundError(
            f"No store written by predict or convert at {location}, or its zarr.json or {PROGRESS_GROUP} is lost or "
            "damaged. Check the path, or restore it from a copy. Open other stores with xarray."
        )
    dataset, record = _open_with_record(location, partial, decode_coords="all")
    variables = {name: dataset[name].variable for name in record["order"]}
    dataset = xr.Dataset(variables, dataset.coords, dataset.attrs)
    for coordinate in dataset.coords.values():
        coordinate.variable.load()
    # A copy, or a part, of this Dataset is not the store and need not share its layout.
    del dataset.attrs[RECORD_ATTRIBUTE]
    if "probe" in dataset.attrs:
        # A model's map of format version 1 names its model only in the record.
        dataset.attrs.setdefault(MODEL_ATTRIBUTE, record["model"])
    dataset = with_original_names(dataset)
    for variable in dataset.variables.values():
        is_on_grid = "grid_mapping" in variable.encoding
        variable.encoding = {"grid_mapping": "spatial_ref", "_FillValue": np.float32("nan")} if is_on_grid else {}
    if partial:
        dataset = dataset.assign(finished=_finished_cells(location, dataset, record))
    return dataset


def _is_tiled_store(location: Location) -> bool:
    """Return whether xsoilcnn filled the store. A copy that xarray made has the record, but not the marks."""
    attributes = location.attributes() or {}
    return RECORD_ATTRIBUTE in attributes and location.subgroup(PROGRESS_GROUP) is not None


def _read_record_and_state(location: Location, attributes: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    record = load_record("store", attributes[RECORD_ATTRIBUTE], f"The record of the store {location}")
    if attributes.get(STATE_ATTRIBUTE) not in {"new", "unfinished", "complete"}:
        raise damage_error(f"The attribute {STATE_ATTRIBUTE} of {location}")
    return record, attributes[STATE_ATTRIBUTE]


def _open_with_record(location: Location, partial: bool, **options: Any) -> tuple[xr.Dataset, dict[str, Any]]:
    """Open the store as it is laid out. Even with `partial`, a store whose arrays are not all created is refused."""
    from xsoilcnn._core.zarr_chunks import open_checked

    record, state = _read_record_and_state(location, location.attributes() or {})
    if not partial or state == "new":
        require_complete({STATE_ATTRIBUTE: state}, f"The store {location}")
    names = [*record["order"], *record["coordinates"]]
    dataset = open_checked(location, names, record["marks"], unfinished=state != "complete", **options)
    return dataset, record


def _finished_cells(location: Location, dataset: xr.Dataset, record: Mapping[str, Any]) -> xr.Variable:
    """Return a lazy mask of the cells whose tile is written, for every variable and at every time."""
    coords = GridCoords.from_xarray(dataset)
    root = location.group("r")
    marks_paths = {mark_key.partition("/c/")[0] for mark_key in record["marks"].values()}
    with reporting_damage(f"An array in {location}/{PROGRESS_GROUP}", ValueError):
        marks_arrays = [root[path] for path in marks_paths]
    is_tile_finished = np.all([has_mark(marks).all(axis=0) for marks in marks_arrays], axis=0)
    tile_chunks = da.core.normalize_chunks(tuple(record["tile"]), coords.grid.shape)
    by_tile = da.from_array(is_tile_finished, chunks=1)
    by_cell = by_tile.map_blocks(_repeat_over_tile, chunks=tile_chunks, meta=np.empty((0, 0), bool))
    return xr.Variable(coords.dims, by_cell, {"long_name": "cells whose tile is written, at every time"})


def _repeat_over_tile(value: np.ndarray, block_info: Any) -> np.ndarray:
    return np.full(block_info[None]["chunk-shape"], value.item())
