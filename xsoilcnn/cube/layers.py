"""Any georeferenced Dataset, seen as north-up float32 layers."""

import copy
import sys
import uuid
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from xsoilcnn._core.checks import join_names, require_unique
from xsoilcnn._core.compat import culled
from xsoilcnn.cube.axes import with_regular_axes
from xsoilcnn.cube.packing import PACKING_ATTRIBUTES, UNSCALED, Packing, is_as_read, marks_gaps, scaling_of
from xsoilcnn.cube.predictors import HISTORY, Predictor
from xsoilcnn.cube.stores import require_complete
from xsoilcnn.cube.tiles import choose_tile
from xsoilcnn.geo.coordinates import Chunks, GridCoords
from xsoilcnn.geo.grid import GridSlice

MANY_CHUNKS = 64
TIME_NAMES = {"time", "t", "date", "valid_time", "year"}


class Layers:
    """The variables of a Dataset that can be predictors. Nothing here reads their values.

    Parameters
    ----------
    declared_only
        Whether to leave nodata that the layers do not declare as it is.

    Attributes
    ----------
    names
        The data variables that vary in space or in time, but for those in `ancillary`.
    ancillary
        Those that CF attributes mark as describing another: its quality flags, its error, or the cells' areas.
    on_grid
        The data variables that vary in space.
    available
        All that a model can be given, which includes constants and coordinates.
    time, moment
        The name of the time dimension; or the one time that was selected from it.
    """

    def __init__(self, dataset: xr.Dataset, declared_only: bool = False) -> None:
        dataset = with_regular_axes(dataset)
        self._declared_only = declared_only
        self._rules: dict[str, tuple[Predictor, np.ndarray | None]] = {}
        self.frame = GridCoords.of(dataset)
        self.grid = self.frame.grid
        self.time = _time_dimension(dataset)
        stamps = [c for name, c in dataset.coords.items() if str(name).lower() in TIME_NAMES and not c.ndim]
        self.moment = stamps[0].values[()] if stamps else None
        require_unique(map(str, dataset.variables), "layer name", "Rename one of each pair.")
        require_complete(dataset.attrs, "The cube")
        self._attrs, self._times = dataset.attrs, _times(dataset, self.time)
        self._variables = {str(name): variable for name, variable in dataset.variables.items()}
        self.available = list(self._variables)
        data = {str(name): dataset.variables[name] for name in dataset.data_vars}
        self.on_grid = [name for name, variable in data.items() if set(self.frame.dims) <= set(variable.dims)]
        if not self.on_grid:
            raise ValueError(f"The cube has no data variable on the dimensions {join_names(self.frame.dims)}.")
        series = [name for name, v in data.items() if v.dims == (self.time,) and v.dtype.kind in "biuf"]
        varying = [name for name in data if name in self.on_grid or name in series]
        self.ancillary = _ancillary(data, varying)
        self.names = [name for name in varying if name not in self.ancillary]

    def steps(self, names: Sequence[str]) -> int:
        """How many time steps `names` span; 0 if none of them has the time dimension."""
        return max(self._variables[name].sizes.get(self.time, 0) for name in names)

    @property
    def times(self) -> xr.Variable:
        """The time coordinate, decoded."""
        return xr.decode_cf(xr.Dataset({"axis": self._times})).variables["axis"]

    def time_labels(self, names: Sequence[str]) -> list[str]:
        return list(map(str, self.times.to_index())) if self.steps(names) else []

    def variable(self, name: str) -> xr.Variable:
        return self._variables[name]

    def only(self, names: Sequence[str]) -> "Layers":
        """These layers without the others, which then need not travel to workers."""
        narrowed = copy.copy(self)
        narrowed._variables = {name: self._variables[name].to_base_variable() for name in names}
        narrowed.names = narrowed.available = list(names)
        narrowed.on_grid = [name for name in self.on_grid if name in names]
        return narrowed

    def as_predictors(
        self, predictors: Sequence[Predictor], training: Mapping[str, np.ndarray] | None = None
    ) -> "Layers":
        """The same layers, whose undeclared nodata is judged by the `predictors`' rules and `training` values."""
        marked = copy.copy(self)
        marked._rules = {p.name: (p, (training or {}).get(p.name)) for p in predictors}
        return marked

    def part(self, span: GridSlice, names: Sequence[str], step: int | None = None) -> "Layers":
        """Some layers on `span`, at one time `step` if given. The work does not grow with the whole cube."""
        part = self.only(names)
        part.frame = self.frame.part(span)
        part.grid = part.frame.grid
        selections = self.frame.indexers(span)
        if step is not None and self.steps(names):
            selections = [{self.time: slice(step, step + 1)} | (selections or [{}])[0], *selections[1:]]
        for name, variable in part._variables.items():
            is_large = isinstance(variable._data, da.Array) and variable._data.npartitions > MANY_CHUNKS
            for selection in selections:
                variable = variable.isel(selection, missing_dims="ignore")
            if is_large and selections and not self.is_persisted:
                variable = variable.copy(deep=False, data=culled(variable.data))  # type: ignore[arg-type]
            part._variables[name] = variable
        return part

    def is_in_memory(self, names: Sequence[str]) -> bool:
        return all(self._variables[name]._in_memory for name in names)

    def is_striped(self, names: Sequence[str]) -> bool:
        """Whether a layer is cut into several chunks that each span the grid's width."""
        chunks = ([len(self._variables[name].chunksizes.get(dim, ())) for dim in self.frame.dims] for name in names)
        return any(down > 1 and across == 1 for down, across in chunks)

    @cached_property
    def is_persisted(self) -> bool:
        """Whether any values are held by a cluster's workers."""
        if "distributed" not in sys.modules:
            return False
        from distributed import Future

        graphs = (variable.data.dask for variable in self._variables.values() if variable.chunks is not None)
        layers = (layer for graph in graphs for layer in graph.layers.values() if layer.is_materialized())
        return any(isinstance(next(iter(layer.values()), None), Future) for layer in layers)

    def chunks(self, depth: int) -> Chunks:
        """North-up chunks along the layers' own, so that stacking them moves nothing."""
        own = self._variables[self.on_grid[0]].chunksizes if self.on_grid else {}
        if not own:
            return self.frame.chunks(choose_tile(self.grid.shape, depth))
        rows, columns = (own[dim][::step] for dim, step in zip(self.frame.dims, self.frame.steps, strict=True))
        return rows, columns

    def attrs(self, name: str) -> dict[Hashable, Any]:
        """A layer's attributes, with the packing that remains to be applied and with its history."""
        attrs = self._stored_attrs(name)
        encoding = self._variables[name].encoding
        if marks_gaps(attrs, encoding):
            attrs = {key: value for key, value in attrs.items() if key not in {"flag_values", "flag_meanings"}}
        return attrs | {HISTORY: encoding.get(HISTORY, {})}

    def _stored_attrs(self, name: str) -> dict[Hashable, Any]:
        variable = self._variables[name]
        attrs, encoding = dict(variable.attrs), variable.encoding
        if "rasterio_dtype" in encoding and not attrs:
            # to_dataset("band") moves a file's attributes to the Dataset.
            attrs = {key: value for key, value in self._attrs.items() if key in PACKING_ATTRIBUTES}
        for plural, singular in [("scales", "scale_factor"), ("offsets", "add_offset")]:
            if plural in attrs and singular not in attrs:
                attrs[singular] = self._of_band(name, plural, attrs[plural])
        if scaling_of(attrs) != UNSCALED and variable.dtype.kind == "f" and not is_as_read(encoding):
            raise ValueError(
                f"Layer {name!r} was changed after it was read, and still has a scale_factor or add_offset attribute, "
                "which may or may not have been applied. Open it with xs.open_predictors or mask_and_scale=True; "
                "or apply them, and remove the attributes with .drop_attrs()."
            )
        return attrs

    def packing(self, name: str, label: str | None = None) -> Packing:
        """How to unpack a layer, which messages call by any `label`."""
        variable = self._variables[name]
        # After `open_predictors`, the history tells how the numbers were stored.
        encoding = variable.encoding.get(HISTORY, {}).get("stored", variable.encoding)
        packing = Packing.from_attrs(label or name, self._stored_attrs(name), encoding, variable.dtype)
        if self._declared_only:
            return replace(packing, search=None)
        return packing.for_predictor(*self._rules[name]) if name in self._rules else packing

    def tile(self, depth: int) -> tuple[int, int]:
        """A tile shape that suits `depth` values per cell, and the cube's own chunks if it can."""
        variable = self._variables[self.on_grid[0]]
        chunks = {dim: max(sizes) for dim, sizes in variable.chunksizes.items()}
        chunks = chunks or variable.encoding.get("preferred_chunks", {})
        y, x = self.frame.dims
        return choose_tile(self.grid.shape, depth, (chunks[y], chunks[x]) if {y, x} <= set(chunks) else None)

    def stored(self, name: str, chunks: Chunks) -> xr.Variable:
        """One layer's stored numbers in a Dask array, on those of (time, y, x) that it has, in its own directions."""
        variable, axes = self._variables[name].to_base_variable(), (self.time, *self.frame.dims)
        if variable.dtype.kind not in "biuf":
            raise ValueError(
                f"Layer {name!r} holds {variable.dtype} values. Store classes as integer codes, "
                f"or leave it out with cube.drop_vars({name!r})."
            )
        extra = {dim: size for dim, size in variable.sizes.items() if dim not in axes}
        for dim, size in extra.items():
            if size > 1:
                raise ValueError(
                    f"Layer {name!r} has {size} steps along {dim!r}, and a predictor varies only in space and time. "
                    f"Select or average along it, or split it with cube[{name!r}].to_dataset({dim!r}). "
                    "xs.open_predictors(cube) splits a dimension called band."
                )
        variable = variable.isel(dict.fromkeys(extra, 0)) if extra else variable
        steps = dict(zip(self.frame.dims, self.frame.steps, strict=True))
        sizes = {self.time: 1} | {dim: own[:: steps[dim]] for dim, own in zip(steps, chunks, strict=True)}
        # An explicit name keeps Dask from hashing, and so loading, the layer.
        chunked = variable.chunk({dim: sizes[dim] for dim in variable.dims}, name=f"layer-{uuid.uuid4().hex}")
        return chunked.transpose(*axes, missing_dims="ignore")

    def stack(self, names: Sequence[str], chunks: Chunks) -> da.Array:
        """Unpacked, north-up layers as (time, predictor, row, column). A chunk has one time and all predictors."""
        letters = dict(zip((self.time, *self.frame.dims), "tyx", strict=True))
        layers = [self.stored(name, chunks) for name in names]
        indices = ["".join(letters[dim] for dim in layer.dims) for layer in layers]
        # Blank axes give each block its shape, whichever dimensions the layers have.
        sizes = [
            (1,) * max(1, self.steps(names)),
            *(own[::step] for own, step in zip(chunks, self.frame.steps, strict=True)),
        ]
        axes = [da.zeros(sum(own), chunks=(own,), dtype=bool) for own in sizes]
        operands = zip([*axes, *(layer.data for layer in layers)], [*"tyx", *indices], strict=True)
        stacked = da.blockwise(
            partial(_stack, list(map(self.packing, names)), indices),
            "tpyx",
            *chain.from_iterable(operands),
            new_axes={"p": len(names)},
            align_arrays=False,
            meta=np.empty((0, 0, 0, 0), np.float32),
            token="stack",
        )
        return self.frame.flip(stacked)

    def _of_band(self, name: str, key: str, per_band: Sequence[float]) -> float:
        descriptions = list(np.ravel(self._attrs.get("long_name", ())))
        if len(set(per_band)) == 1:
            return per_band[0]
        if name in descriptions:
            return per_band[descriptions.index(name)]
        if name.isdecimal() and 1 <= int(name) <= len(per_band):
            return per_band[int(name) - 1]
        raise ValueError(
            f"The cube lists {key} per band, and does not say which band {name!r} was. Open the file with "
            "xs.open_predictors, or with rioxarray.open_rasterio(..., mask_and_scale=True)."
        )


def _time_dimension(dataset: xr.Dataset) -> Hashable | None:
    by_name = [dim for dim in dataset.dims if str(dim).lower() in TIME_NAMES]
    by_values = [
        dim
        for dim in dataset.dims
        if dataset[dim].size > 1
        and (dataset[dim].dtype.kind == "M" or " since " in str(dataset[dim].attrs.get("units")))
    ]
    return next(iter(by_name + by_values), None)


def _ancillary(variables: Mapping[str, xr.Variable], names: Sequence[str]) -> list[str]:
    mentioned: set[str] = set()
    for name, variable in variables.items():
        for key in ("ancillary_variables", "cell_measures"):
            mentioned |= set(str(variable.attrs.get(key, "")).split()) - {name}
    # A layer that was derived from another inherits its attributes, and two may name each other.
    return [name for name in names if name in mentioned] if set(names) - mentioned else []


def _times(dataset: xr.Dataset, time: Hashable | None) -> xr.Variable | None:
    if getattr(index := dataset.indexes.get(time), "tz", None):
        return xr.Variable((time,), index.tz_localize(None).to_numpy())  # type: ignore[union-attr]
    return None if time is None else dataset[time].variable.to_base_variable()


def _stack(
    packings: list[Packing], indices: list[str], _: object, rows: np.ndarray, columns: np.ndarray, *blocks: np.ndarray
) -> np.ndarray:
    stacked = np.empty((1, len(blocks), len(rows), len(columns)), np.float32)
    for plane, block, packing, index in zip(stacked[0], blocks, packings, indices, strict=True):
        shape = len(rows) if "y" in index else 1, len(columns) if "x" in index else 1
        plane[...] = packing.unpack(np.asarray(block).reshape(shape))
    return stacked
