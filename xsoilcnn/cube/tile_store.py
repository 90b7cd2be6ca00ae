"""The arrays of a Zarr store that are written tile by tile, and the marks that tell which tiles are finished.

`xsoilcnn.cube.stores` handles the store as a whole: its record, its state, and opening it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from xsoilcnn._core.compat import run_on_zarr_loop
from xsoilcnn._core.formats import FormatError, reporting_damage
from xsoilcnn._core.storage import Location
from xsoilcnn._core.workers import Caching, chunk_edges
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.geo.grid import GridSlice

# The group of a store that holds the arrays of marks.
PROGRESS_GROUP = "xsoilcnn_progress"

# A time step, then a row and a column of tiles counted from the north-west.
TileIndex = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class TileStore(Caching):
    """Variables of a Zarr store that are written together, one tile at a time.

    Each tile is one Zarr chunk per plane, so no two tasks write the same object. Once its variables are written, a
    tile gets a *mark*: an integer that is twice a checksum of the cells that it was made from, plus 1 if the tile is
    blank (all NaN). A blank tile has no chunks, and any other has them all.

    Attributes
    ----------
    location : Location
        The store.
    coords : GridCoords
        The grid, and the directions in which the stored axes run.
    tile : tuple of int
        The rows and columns of a tile.
    n_steps : int
        The number of time steps, or 0 if the variables have no time axis.
    n_outputs : mapping of str to int or None
        For each variable, its number of outputs (targets and depths), or None if it has no axis for them.
    marks_name : str
        The name of the array of marks, in the progress group.
    """

    location: Location
    coords: GridCoords
    tile: tuple[int, int]
    n_steps: int
    n_outputs: Mapping[str, int | None]
    marks_name: str = "tiles"

    # Workers open their own connections.
    _caches_not_pickled = ("_root", "_marks", "_arrays", "_checked_arrays")

    # Layout

    @property
    def shape(self) -> TileIndex:
        """The numbers of time steps (at least 1), of rows of tiles and of columns of tiles."""
        row_edges, column_edges = self._edges
        return max(1, self.n_steps), len(row_edges), len(column_edges)

    @property
    def mark_key(self) -> str:
        """The key of a chunk's mark, with a ``{}`` for each of the chunk's last indices."""
        step = "{}" if self.n_steps else "0"
        return "/".join([self._marks_path, "c", step, "{}", "{}"])

    def tile_slice(self, index: TileIndex) -> GridSlice:
        """Return the cells of a tile, on the north-up grid."""
        _, row, column = index
        row_edges, column_edges = self._edges
        top, bottom = row_edges[row]
        left, right = column_edges[column]
        return GridSlice(top, left, bottom - top, right - left)

    def missing_arrays(self) -> list[str]:
        """Return the paths of the arrays that are missing or damaged, that of the marks included."""
        return [path for path in [*self.n_outputs, self._marks_path] if self._is_missing(path)]

    def create_missing_arrays(self, variables: Mapping[Any, xr.Variable], coordinates: str) -> None:
        """Create the arrays that are missing or damaged.

        They take their shapes, dimensions and attributes from `variables`. `coordinates` is the CF attribute that
        names their auxiliary coordinates.
        """
        root = self.location.group()
        for name in self.n_outputs:
            if self._is_missing(name):
                self._create_array(root, name, variables[name], coordinates)
        if self._is_missing(self._marks_path):
            root.require_group(PROGRESS_GROUP).create_array(
                self.marks_name,
                shape=self.shape,
                chunks=(1, 1, 1),
                dtype="int64",
                fill_value=-1,
                compressors=None,
                # xarray opens the whole store as a tree only if every array names its dimensions.
                dimension_names=[f"{self.marks_name}_{axis}" for axis in ("step", "row", "column")],
                overwrite=True,
            )

    def _create_array(self, root: Any, name: str, variable: xr.Variable, coordinates: str) -> None:
        from xsoilcnn._core.zarr_chunks import COMPRESSORS

        n_rows, n_columns = self.coords.grid.shape
        leading_shape = variable.shape[:-2]
        leading_chunks = [1] * len(leading_shape)
        attrs = json.loads(json.dumps(variable.attrs, default=_as_json))
        # GDAL reads the CRS from _CRS alone.
        georeference = {"grid_mapping": "spatial_ref", "_CRS": {"wkt": self.coords.grid.crs.to_wkt()}}
        root.create_array(
            name,
            shape=(*leading_shape, n_rows, n_columns),
            chunks=(*leading_chunks, min(self.tile[0], n_rows), min(self.tile[1], n_columns)),
            dtype="float32",
            fill_value=np.nan,
            compressors=COMPRESSORS,
            dimension_names=[str(dim) for dim in variable.dims],
            attributes=attrs | georeference | {"coordinates": coordinates},
            overwrite=True,
        )

    # Writing and checking tiles

    def write(self, index: TileIndex, values: np.ndarray | None, checksum: int) -> None:
        """Write a tile's values, unless it is blank, and then its mark.

        `values` is north-up, of shape (n_planes, n_rows, n_columns), with the planes of each variable in turn.
        None means a blank tile.
        """
        is_blank = values is None or all(np.isnan(plane).all() for plane in values)
        if values is not None and not is_blank:
            self._write_values(index, values)
        self._marks[self._mark_index(index)] = 2 * checksum + is_blank

    def _write_values(self, index: TileIndex, values: np.ndarray) -> None:
        selection = self._selection(index)
        start = 0
        for name, n_outputs in self.n_outputs.items():
            stop = start + (n_outputs or 1)
            planes = self.coords.flip(values[start:stop])
            array = self._arrays[name]
            outputs_shape = array.shape[: -len(selection)]
            array[..., *selection] = planes.reshape(outputs_shape + planes.shape[1:])
            start = stop

    def finished_tiles(self) -> np.ndarray:
        """Return a mask of the tiles that have a mark. It has this store's `shape`, and is north-up."""
        return self.coords.flip(has_mark(self._marks))

    def checksum(self, index: TileIndex) -> int | None:
        """Return the checksum of the cells that a finished tile was made from, or None if its mark is damaged."""
        from xsoilcnn._core.zarr_chunks import CHUNK_ERRORS

        try:
            return int(self._marks[self._mark_index(index)]) // 2
        except CHUNK_ERRORS:
            return None

    def checksums(self, tiles: Sequence[TileIndex]) -> np.ndarray:
        """Return the checksums in the marks of several tiles, and −1 for a tile without a mark."""
        mark_indices = np.transpose([self._mark_index(index) for index in tiles])
        return self._marks.vindex[tuple(mark_indices)] // 2

    def is_readable(self, index: TileIndex) -> bool:
        """Return whether all the chunks of a finished tile are there and undamaged."""
        from xsoilcnn._core.zarr_chunks import CHUNK_ERRORS

        is_blank = self._marks[self._mark_index(index)] % 2 == 1
        if is_blank:
            return True
        selection = self._selection(index)
        try:
            for array in self._checked_arrays:
                array[..., *selection]
        except CHUNK_ERRORS:
            return False
        return True

    # Where a tile lies in the stored arrays

    @cached_property
    def _edges(self) -> list[list[tuple[int, int]]]:
        """The start and stop of each row of tiles, and of each column of tiles."""
        return [chunk_edges(sizes) for sizes in self.coords.chunks(self.tile)]

    def _selection(self, index: TileIndex) -> tuple[Any, ...]:
        """Return the indexers of a tile along a variable's last axes: time, if it has any, then y and x."""
        slices = self.coords.slices(self.tile_slice(index))
        return (index[0], *slices) if self.n_steps else slices

    def _mark_index(self, index: TileIndex) -> TileIndex:
        """Return the index of a tile's mark. Marks run in the directions of the user's axes, as chunks do."""
        step, row, column = index
        _, n_rows, n_columns = self.shape
        y_direction, x_direction = self.coords.steps
        if y_direction != 1:
            row = n_rows - 1 - row
        if x_direction != 1:
            column = n_columns - 1 - column
        return step, row, column

    # The Zarr arrays

    @property
    def _marks_path(self) -> str:
        return f"{PROGRESS_GROUP}/{self.marks_name}"

    @cached_property
    def _root(self) -> Any:
        return self.location.group()

    @cached_property
    def _marks(self) -> Any:
        return self._open_array(self._marks_path)

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        """The variables, for writing."""
        return {name: self._open_array(name).with_config({"write_empty_chunks": True}) for name in self.n_outputs}

    @cached_property
    def _checked_arrays(self) -> list[Any]:
        """The variables, opened so that reading a missing chunk raises."""
        import zarr

        from xsoilcnn._core.zarr_chunks import CheckedStore

        store = CheckedStore(self.location, marks={}, unfinished=False)
        root = zarr.open_group(store, mode="r", use_consolidated=False)
        return [root[name] for name in self.n_outputs]

    def _open_array(self, path: str) -> Any:
        with reporting_damage(f"The array {path} of {self.location}", ValueError):
            return self._root[path]

    def _is_missing(self, path: str) -> bool:
        try:
            self._open_array(path)
        except FormatError:
            return True
        return False


def has_mark(marks: Any) -> np.ndarray:
    """Return a mask of the entries that are written in a Zarr array of marks.

    It comes from a listing of the store, since reading the marks of a global map would take a request each.
    """

    async def list_keys() -> list[str]:
        return [key async for key in marks.store.list_prefix(f"{marks.path}/c/")]

    is_written = np.zeros(marks.shape, bool)
    for key in run_on_zarr_loop(list_keys()):
        step, row, column = key.split("/")[-3:]
        # A killed writer can leave a temporary file.
        if step.isdecimal() and row.isdecimal() and column.isdecimal():
            is_written[int(step), int(row), int(column)] = True
    return is_written


def _as_json(value: object) -> object:
    """Convert an attribute that JSON has no type for: an array, or whatever else a library attached."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
