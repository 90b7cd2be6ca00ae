"""A Zarr store that is filled tile by tile, and knows which tiles are whole."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from xsoilcnn._core.compat import run_on_zarr_loop
from xsoilcnn._core.formats import (
    MODEL_ATTRIBUTE,
    FormatError,
    damage_error,
    dump_record,
    load_record,
    reporting_damage,
)
from xsoilcnn._core.storage import Location, with_original_names
from xsoilcnn._core.workers import Caching, chunk_edges
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.geo.grid import GridSlice

RECORD, STATE, PROGRESS = "xsoilcnn_store", "xsoilcnn_state", "xsoilcnn_progress"

# A time step, then a row and a column of tiles counted from the north-west.
TileIndex = tuple[int, int, int]


class OtherJobError(ValueError):
    """A store holds the tiles of another model, cube or option."""


@dataclass(frozen=True, eq=False)
class TileStore(Caching):
    """Variables that are written together: `planes` gives each one's number of outputs, or 0 for no such axes.

    Each tile is one Zarr chunk per variable, so no two tasks write one object. After its variables, a tile
    gets a mark in the array `part` of the progress group: twice a checksum of the cells that it was made from,
    plus 1 if it is blank. A blank tile has no chunks, and any other has them all.
    """

    location: Location
    frame: GridCoords
    tile: tuple[int, int]
    steps: int
    planes: Mapping[str, int]
    part: str = "tiles"

    _caches_not_pickled = ("_root", "_marks", "_arrays", "_guarded_arrays")

    @cached_property
    def edges(self) -> list[list[tuple[int, int]]]:
        return list(map(chunk_edges, self.frame.chunks(self.tile)))

    @property
    def shape(self) -> TileIndex:
        return max(1, self.steps), len(self.edges[0]), len(self.edges[1])

    def span(self, index: TileIndex) -> GridSlice:
        (top, bottom), (left, right) = self.edges[0][index[1]], self.edges[1][index[2]]
        return GridSlice(top, left, bottom - top, right - left)

    def lay_out(self, variables: Mapping[str, xr.Variable], coordinates: str) -> None:
        """Create the arrays that are missing or damaged, taking dimensions and attributes from `variables`."""
        from xsoilcnn._core.zarr_chunks import COMPRESSORS

        root = self.location.group()
        rows, columns = self.frame.grid.shape
        # GDAL reads the CRS from _CRS alone.
        georeference = {"grid_mapping": "spatial_ref", "_CRS": {"wkt": self.frame.grid.crs.to_wkt()}}
        for name in filter(self._lacks, self.planes):
            leading = variables[name].shape[:-2]
            attrs = json.loads(json.dumps(variables[name].attrs, default=_as_json))
            root.create_array(
                name,
                shape=(*leading, rows, columns),
                chunks=(*[1] * len(leading), min(self.tile[0], rows), min(self.tile[1], columns)),
                dtype="float32",
                fill_value=np.nan,
                compressors=COMPRESSORS,
                dimension_names=list(map(str, variables[name].dims)),
                attributes=attrs | georeference | {"coordinates": coordinates},
                overwrite=True,
            )
        if self._lacks(f"{PROGRESS}/{self.part}"):
            marks = {"shape": self.shape, "chunks": (1, 1, 1), "dtype": "int64", "fill_value": -1, "compressors": None}
            # xarray opens the whole store as a tree only if every array names its dimensions.
            dims = [f"{self.part}_{axis}" for axis in ("step", "row", "column")]
            root.require_group(PROGRESS).create_array(self.part, overwrite=True, dimension_names=dims, **marks)

    def lacking(self) -> list[str]:
        """The paths of its arrays that are missing or damaged."""
        return list(filter(self._lacks, [*self.planes, f"{PROGRESS}/{self.part}"]))

    def write(self, index: TileIndex, values: np.ndarray | None, checksum: int) -> None:
        """Write north-up (plane, row, column) `values`, if there are any, and then the mark."""
        span, start, is_blank = self.span(index), 0, values is None or all(np.isnan(plane).all() for plane in values)
        for name, targets in () if is_blank else self.planes.items():
            assert values is not None
            own, start = self.frame.flip(values[start : start + max(1, targets)]), start + max(1, targets)
            array, place = self._arrays[name], (index[0],) * bool(self.steps) + self.frame.slices(span)
            array[..., *place] = own.reshape(array.shape[: -len(place)] + own.shape[1:])
        self._marks[self._stored(index)] = 2 * checksum + is_blank

    def finished(self) -> np.ndarray:
        """Mark the tiles that are whole."""
        return self.frame.flip(_finished(self._marks))

    def checksum(self, index: TileIndex) -> int | None:
        """That of the cells which a finished tile was made from, or None if its mark is damaged."""
        from xsoilcnn._core.zarr_chunks import UNREADABLE

        try:
            return int(self._marks[self._stored(index)]) // 2
        except UNREADABLE:
            return None

    def is_whole(self, index: TileIndex) -> bool:
        """Whether all the chunks of a finished tile can be read."""
        from xsoilcnn._core.zarr_chunks import UNREADABLE

        place = (index[0],) * bool(self.steps) + self.frame.slices(self.span(index))
        is_blank = self._marks[self._stored(index)] % 2
        try:
            for array in () if is_blank else self._guarded_arrays:
                array[..., *place]
        except UNREADABLE:
            return False
        return True

    def checksums(self, tiles: Sequence[TileIndex]) -> np.ndarray:
        """Those in the marks of `tiles`, and −1 where there is no mark."""
        return self._marks.vindex[tuple(np.transpose(list(map(self._stored, tiles))))] // 2

    @property
    def mark_key(self) -> str:
        """The key of a chunk's mark, with a {} for each of the chunk's last indices."""
        return f"{PROGRESS}/{self.part}/c/{'{}' if self.steps else 0}/{{}}/{{}}"

    def _stored(self, index: TileIndex) -> tuple[int, ...]:
        """Marks run in the user's directions, as chunks do."""
        axes = zip(index, (1, *self.frame.steps), self.shape, strict=True)
        return tuple(own if step == 1 else size - 1 - own for own, step, size in axes)

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        return {name: self._array(name).with_config({"write_empty_chunks": True}) for name in self.planes}

    @cached_property
    def _guarded_arrays(self) -> list[Any]:
        import zarr

        from xsoilcnn._core.zarr_chunks import WholeStore

        root = zarr.open_group(WholeStore(self.location, {}, False), mode="r", use_consolidated=False)
        return [root[name] for name in self.planes]

    def _lacks(self, path: str) -> bool:
        try:
            self._array(path)
        except FormatError:
            return True
        return False

    @cached_property
    def _marks(self) -> Any:
        return self._array(f"{PROGRESS}/{self.part}")

    def _array(self, path: str) -> Any:
        with reporting_damage(f"The array {path} of {self.location}", ValueError):
            return self._root[path]

    @cached_property
    def _root(self) -> Any:
        return self.location.group()


@contextmanager
def locked(location: Location) -> Iterator[None]:
    """Keep other calls out of a local store, by a lock on its folder that the system frees if this process dies."""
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


def claim(location: Location, record: dict[str, Any], settled: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Check that `location` is empty or holds the job that `record` describes. Nothing is written.

    Returns the record with its state, which is "absent" if there is no store yet. A store that was begun keeps
    its own values of `settled`.
    """
    record = json.loads(json.dumps(record))
    attributes = location.attributes()
    if attributes is None:
        # The token tells this call's record from that of another call of the same job.
        return settled | record | {"token": uuid.uuid4().hex}, "absent"
    if RECORD not in attributes or (attributes.get(STATE) != "new" and location.subgroup(PROGRESS) is None):
        raise ValueError(
            f"{location} holds something that xsoilcnn did not write there, or is damaged. Choose a new store."
        )
    stored, state = _record(location, attributes)
    if changed := [name for name, value in record.items() if stored.get(name) != value]:
        raise OtherJobError(
            f"The store {location} was begun with another {' and '.join(changed)}, and is left as it is. "
            "Repeat the first call to finish it, or choose a new store."
        )
    return stored, state


def begin(record: dict[str, Any], template: xr.Dataset, stores: list[TileStore], state: str) -> None:
    """Lay out `template`: its variables that `stores` fill stay as they are, and the rest are written now."""
    from xsoilcnn._core.zarr_chunks import write_whole

    location = stores[0].location
    marks = {name: store.mark_key for store in stores for name in store.planes}
    layout = {"order": list(map(str, template)), "coordinates": list(map(str, template.coords)), "marks": marks}
    attrs = {RECORD: dump_record("store", record | layout), STATE: "new"}
    # In one step, since another call may have found the same place empty.
    if state == "absent" and not location.create_group(attrs):
        raise ValueError(f"Another call began the store {location} at the same moment. Choose a new store.")
    location.group().attrs.update(attrs)
    at_once = template.drop_vars(marks).drop_encoding().reset_coords()
    if state != "absent":
        for name in [*map(str, at_once.variables), *(path for store in stores for path in store.lacking())]:
            location.remove_array(name)
    write_whole(at_once.assign_attrs(attrs), location)
    for store in stores:
        names = [name for name in template[next(iter(store.planes))].coords if name not in template.dims]
        store.lay_out(template.variables, " ".join(map(str, names)))  # type: ignore[arg-type]
    reopen(location)


def is_laid_out(stores: Sequence[TileStore], state: str) -> bool:
    """Whether all that `begin` writes is there and sound."""
    if state in {"absent", "new"} or any(store.lacking() for store in stores):
        return False
    try:
        dataset, record = _open(stores[0].location, partial=True, chunks=None)
        dataset.drop_vars(record["marks"]).load()
    except FormatError:
        return False
    return True


def reopen(location: Location) -> None:
    location.group().attrs[STATE] = "unfinished"


def complete(location: Location) -> None:
    location.group().attrs[STATE] = "complete"
    location.consolidate()


def require_complete(attrs: Mapping[Any, Any], subject: object) -> None:
    if attrs.get(STATE, "complete") != "complete":
        raise ValueError(
            f"{subject} is unfinished: its missing tiles would pass for cells without data. Repeat the call that "
            "began it, or look at what there is with xs.open_map(..., partial=True)."
        )


def open_zarr(location: Location, **options: Any) -> xr.Dataset:
    """Any Zarr store, and one that xsoilcnn filled with its checks."""
    return _open(location, False, **options)[0] if _is_own(location) else location.dataset(**options)


def open_store(location: Location, partial: bool = False) -> xr.Dataset:
    if not _is_own(location):
        raise FileNotFoundError(
            f"No store written by predict or convert at {location}, or its zarr.json or {PROGRESS} is lost or damaged. "
            "Check the path, or restore it from a copy. Open other stores with xarray."
        )
    dataset, record = _open(location, partial, decode_coords="all")
    dataset = xr.Dataset({name: dataset[name].variable for name in record["order"]}, dataset.coords, dataset.attrs)
    for coordinate in dataset.coords.values():
        coordinate.variable.load()
    # A copy, or a part, of this Dataset is not the store and need not share its layout.
    del dataset.attrs[RECORD]
    if "probe" in dataset.attrs:
        # A model's map of format version 1 names its model only in the record.
        dataset.attrs.setdefault(MODEL_ATTRIBUTE, record["model"])
    dataset = with_original_names(dataset)
    for variable in dataset.variables.values():
        on_grid = {"grid_mapping": "spatial_ref", "_FillValue": np.float32("nan")}
        variable.encoding = on_grid if "grid_mapping" in variable.encoding else {}
    return dataset.assign(finished=_finished_cells(location, dataset, record)) if partial else dataset


def _as_json(value: object) -> object:
    """An attribute that JSON has no type for: an array, or whatever else a library attached."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _is_own(location: Location) -> bool:
    """A copy that xarray made has the record, but not the marks."""
    return RECORD in (location.attributes() or {}) and location.subgroup(PROGRESS) is not None


def _record(location: Location, attributes: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    record = load_record("store", attributes[RECORD], f"The record of the store {location}")
    if attributes.get(STATE) not in {"new", "unfinished", "complete"}:
        raise damage_error(f"The attribute {STATE} of {location}")
    return record, attributes[STATE]


def _open(location: Location, partial: bool, **options: Any) -> tuple[xr.Dataset, dict[str, Any]]:
    from xsoilcnn._core.zarr_chunks import open_whole

    record, state = _record(location, location.attributes() or {})
    if not partial or state == "new":
        require_complete({STATE: state}, f"The store {location}")
    names = [*record["order"], *record["coordinates"]]
    return open_whole(location, names, record["marks"], state != "complete", **options), record


def _finished(marks: Any) -> np.ndarray:
    """From a listing, since reading a world's marks would take a request each."""

    async def keys() -> list[str]:
        return [key async for key in marks.store.list_prefix(f"{marks.path}/c/")]

    done = np.zeros(marks.shape, bool)
    for key in run_on_zarr_loop(keys()):
        # A killed writer can leave a temporary file.
        if all(map(str.isdecimal, index := key.split("/")[-3:])):
            done[tuple(map(int, index))] = True
    return done


def _finished_cells(location: Location, dataset: xr.Dataset, record: Mapping[str, Any]) -> xr.Variable:
    import dask.array as da

    frame = GridCoords.of(dataset)
    root = location.group("r")
    with reporting_damage(f"An array in {location}/{PROGRESS}", ValueError):
        marks = [root[path] for path in {key.partition("/c/")[0] for key in record["marks"].values()}]
    done = np.all([_finished(array).all(axis=0) for array in marks], axis=0)
    by_tile = da.from_array(done, chunks=1)
    chunks = da.core.normalize_chunks(tuple(record["tile"]), frame.grid.shape)
    cells = by_tile.map_blocks(_fill_tile, chunks=chunks, meta=np.empty((0, 0), bool))
    return xr.Variable(frame.dims, cells, {"long_name": "cells whose tile is written, at every time"})


def _fill_tile(done: np.ndarray, block_info: Any) -> np.ndarray:
    return np.full(block_info[None]["chunk-shape"], done.item())
