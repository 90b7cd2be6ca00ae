"""A view of any georeferenced Dataset as north-up float32 layers."""

import copy
import sys
import uuid
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from affine import Affine

from xsoilcnn._core.checks import join_names, require_unique
from xsoilcnn._core.compat import cull_graph, is_in_memory, unloaded_data
from xsoilcnn.cube.axes import with_regular_axes
from xsoilcnn.cube.derived import DerivedLayer
from xsoilcnn.cube.packing import PACKING_ATTRIBUTES, UNSCALED, Packing, flags_mark_gaps, is_as_read, scaling_of
from xsoilcnn.cube.predictors import HISTORY_KEY, Predictor, find_missing
from xsoilcnn.cube.stores import require_complete
from xsoilcnn.cube.tiles import lazy_tile_shape, map_tiles
from xsoilcnn.geo.coordinates import Chunks, GridCoords
from xsoilcnn.geo.grid import Grid, GridSlice

# A part of a layer with more chunks than this gets a graph of its own, since Dask would cull the whole one slowly.
MANY_CHUNKS = 64
TIME_NAMES = {"time", "t", "date", "valid_time", "year"}


class Layers:
    """The variables of a Dataset that can be predictors. Nothing here reads their values.

    Parameters
    ----------
    dataset : xarray.Dataset
        The cube.
    declared_only : bool, default False
        Whether to mask only the nodata that the layers declare.

    Attributes
    ----------
    frame : GridCoords
        The cube's spatial coordinates, and their directions.
    grid : Grid
        The north-up grid of `frame`.
    names : list of str
        The data variables that vary in space or in time, except those in `ancillary`; then any derived layers.
    ancillary : list of str
        The variables that CF attributes mark as describing another: its quality flags, its error, or the cells' areas.
    on_grid : list of str
        The layers that vary in space.
    available : list of str
        Everything that a model can be given, which includes constants and coordinates.
    time : hashable or None
        The name of the time dimension.
    moment : scalar or None
        The single time that was selected from the time dimension, if one was.
    """

    def __init__(self, dataset: xr.Dataset, declared_only: bool = False) -> None:
        dataset = with_regular_axes(dataset)
        self.coords = GridCoords.from_xarray(dataset)
        self.grid = self.coords.grid
        self.time = _time_dimension(dataset)
        self.moment = _selected_time(dataset)
        require_unique(map(str, dataset.variables), "layer name", "Rename one of each pair.")
        require_complete(dataset.attrs, "The cube")

        self._declared_only = declared_only
        self._attrs = dataset.attrs
        self._times = _time_axis(dataset, self.time)
        self._variables = {str(name): variable for name, variable in dataset.variables.items()}
        # By name, a predictor and any values that it had in training.
        self._rules: dict[str, tuple[Predictor, np.ndarray | None]] = {}
        self._derived: dict[str, _Derivation] = {}

        data_vars = {str(name): dataset.variables[name] for name in dataset.data_vars}
        self.available = list(self._variables)
        self.on_grid = [name for name, variable in data_vars.items() if set(self.coords.dims) <= set(variable.dims)]
        if not self.on_grid:
            raise ValueError(f"The cube has no data variable on the dimensions {join_names(self.coords.dims)}.")
        varying = [name for name, variable in data_vars.items() if name in self.on_grid or self._is_series(variable)]
        self.ancillary = _ancillary_names(data_vars, varying)
        self.names = [name for name in varying if name not in self.ancillary]

    # What the layers are

    def variable(self, name: str) -> xr.Variable:
        """Return a variable of the Dataset, as it is there."""
        return self._variables[name]

    def count_steps(self, names: Sequence[str]) -> int:
        """Return the number of time steps of `names`, or 0 if none of them has the time dimension."""
        return max(variable.sizes.get(self.time, 0) for variable in self._variables_behind(names).values())

    @property
    def times(self) -> xr.Variable:
        """The time coordinate, decoded."""
        return xr.decode_cf(xr.Dataset({"axis": self._times})).variables["axis"]

    def time_labels(self, names: Sequence[str]) -> list[str]:
        """Return the time steps of `names` as text."""
        if not self.count_steps(names):
            return []
        return [str(time) for time in self.times.to_index()]

    def attrs(self, name: str) -> dict[Hashable, Any]:
        """Return a layer's attributes, with the packing that remains to be applied and with its history."""
        if name in self._derived:
            return {}
        attrs = self._stored_attrs(name)
        encoding = self._variables[name].encoding
        if flags_mark_gaps(attrs, encoding):
            attrs = {key: value for key, value in attrs.items() if key not in {"flag_values", "flag_meanings"}}
        return attrs | {HISTORY_KEY: encoding.get(HISTORY_KEY, {})}

    def packing(self, name: str, label: str | None = None) -> Packing:
        """Return how to unpack a layer. Messages call it by `label`, if that is given."""
        if name in self._derived:
            return Packing(label or name)
        variable = self._variables[name]
        # After `open_predictors`, the history tells how the numbers were stored.
        encoding = variable.encoding.get(HISTORY_KEY, {}).get("stored", variable.encoding)
        packing = Packing.from_attrs(label or name, self._stored_attrs(name), encoding, variable.dtype)
        if self._declared_only:
            return replace(packing, search=None)
        if name in self._rules:
            return packing.for_predictor(*self._rules[name])
        return packing

    # How they are stored

    def is_in_memory(self, names: Sequence[str]) -> bool:
        """Return whether all of `names` are loaded."""
        return all(is_in_memory(variable) for variable in self._variables_behind(names).values())

    def is_striped(self, names: Sequence[str]) -> bool:
        """Return whether one of `names` is cut into several chunks that each span the grid's width."""
        y, x = self.coords.dims
        return any(
            len(variable.chunksizes.get(y, ())) > 1 and len(variable.chunksizes.get(x, ())) == 1
            for variable in self._variables_behind(names).values()
        )

    @cached_property
    def is_persisted(self) -> bool:
        """Whether any values are held by a cluster's workers."""
        if "distributed" not in sys.modules:
            return False
        return any(_holds_futures(variable) for variable in self._variables.values())

    def chunks(self, depth: int) -> Chunks:
        """Return north-up chunks that follow the layers' own, so that stacking them moves nothing.

        Layers without chunks get tiles that suit `depth` values per cell.
        """
        variable = self._first_on_grid()
        if variable is None or not variable.chunksizes:
            return self.coords.chunks(lazy_tile_shape(self.grid.shape, depth))
        y, x = self.coords.dims
        return self._flip_chunks((variable.chunksizes[y], variable.chunksizes[x]))

    def tile_shape(self, depth: int) -> tuple[int, int]:
        """Return a tile shape that suits `depth` values per cell, and the cube's own chunks if it can."""
        variable = self._first_on_grid()
        if variable is None:
            return lazy_tile_shape(self.grid.shape, depth)
        largest = {dim: max(sizes) for dim, sizes in variable.chunksizes.items()}
        sides = largest or variable.encoding.get("preferred_chunks", {})
        y, x = self.coords.dims
        existing = (sides[y], sides[x]) if y in sides and x in sides else None
        return lazy_tile_shape(self.grid.shape, depth, existing)

    # Other views of the same cube

    def select(self, names: Sequence[str]) -> "Layers":
        """Return these layers without the others, which then need not travel to workers."""
        variables = self._variables_behind(names)
        selected = copy.copy(self)
        selected._variables = {name: variable.to_base_variable() for name, variable in variables.items()}
        selected._derived = {name: self._derived[name] for name in names if name in self._derived}
        selected.names = list(names)
        selected.available = list(names)
        selected.on_grid = [name for name in self.on_grid if name in variables or name in selected._derived]
        return selected

    def part(self, span: GridSlice, names: Sequence[str], step: int | None = None) -> "Layers":
        """Return some layers on `span`, at one time `step` if given. The work does not grow with the whole cube."""
        part = self.select(names)
        part.coords = self.coords.subset(span)
        part.grid = part.coords.grid
        part._derived = {name: derivation.part(span, step) for name, derivation in part._derived.items()}

        selections = self.coords.indexers(span)
        if step is not None and self.count_steps(names):
            first = selections[0] if selections else {}
            selections = [{self.time: slice(step, step + 1)} | first, *selections[1:]]
        for name, variable in part._variables.items():
            data = unloaded_data(variable)
            is_large = isinstance(data, da.Array) and data.npartitions > MANY_CHUNKS
            for selection in selections:
                variable = variable.isel(selection, missing_dims="ignore")
            if is_large and selections and not self.is_persisted:
                variable = variable.copy(deep=False, data=cull_graph(variable.data))  # type: ignore[arg-type]
            part._variables[name] = variable
        return part

    def as_predictors(
        self, predictors: Sequence[Predictor], training: Mapping[str, np.ndarray] | None = None
    ) -> "Layers":
        """Return the same layers, with undeclared nodata judged by the `predictors`' rules and `training` values."""
        training = training or {}
        ruled = copy.copy(self)
        ruled._rules = {predictor.name: (predictor, training.get(predictor.name)) for predictor in predictors}
        return ruled

    def with_derived(self, derived: Sequence[DerivedLayer], inputs: Sequence[Predictor]) -> "Layers":
        """Return these layers and the `derived` ones, which replace any variables of the same names.

        `inputs` says which values are missing in the layers that they are computed from. Call this after
        `as_predictors`, so that an input that is also a predictor is read alike for both.
        """
        if not derived:
            return self
        predictors = {predictor.name: predictor for predictor in inputs}
        derivations = {}
        for layer in derived:
            lacking = [name for name in layer.inputs if name not in self._variables]
            if lacking:
                raise ValueError(
                    f"The cube lacks {join_names(lacking)}, from which the predictor {layer.name!r} is derived. "
                    f"Layers match by name, so add or rename them. Present are: {join_names(self.names)}."
                )
            source = self.select(layer.inputs)
            source._rules = {name: self._rules.get(name, (predictors[name], None)) for name in layer.inputs}
            rules = tuple(predictors[name] for name in layer.inputs)
            derivations[layer.name] = _Derivation(layer, rules, source, GridSlice(0, 0, *self.grid.shape))

        def with_new_names(names: list[str]) -> list[str]:
            return [name for name in names if name not in derivations] + list(derivations)

        extended = copy.copy(self)
        extended._derived = self._derived | derivations
        extended.names = with_new_names(self.names)
        extended.on_grid = with_new_names(self.on_grid)
        extended.available = with_new_names(self.available)
        return extended

    # Their values, lazily

    def stack(self, names: Sequence[str], chunks: Chunks) -> da.Array:
        """Return unpacked, north-up layers with shape (n_steps, n_predictors, n_rows, n_columns).

        A chunk has one time step and all the predictors. `chunks` are north-up.
        """
        letters = dict(zip((self.time, *self.coords.dims), "tyx", strict=True))
        layers = [self.stored_values(name, chunks) for name in names]
        indices = ["".join(letters[dim] for dim in layer.dims) for layer in layers]

        # Blank axes give each block its shape, whichever dimensions the layers have.
        time_chunks = (1,) * max(1, self.count_steps(names))
        operands: list[Any] = []
        for letter, sizes in zip("tyx", (time_chunks, *self._flip_chunks(chunks)), strict=True):
            operands += [da.zeros(sum(sizes), chunks=(sizes,), dtype=bool), letter]
        for layer, index in zip(layers, indices, strict=True):
            operands += [layer.data, index]

        stacked = da.blockwise(
            partial(_stack_blocks, [self.packing(name) for name in names], indices),
            "tpyx",
            *operands,
            new_axes={"p": len(names)},
            align_arrays=False,
            meta=np.empty((0, 0, 0, 0), np.float32),
            token="stack",
        )
        return self.coords.flip(stacked)

    def stored_values(self, name: str, chunks: Chunks) -> xr.Variable:
        """Return a layer's numbers before unpacking, in a Dask array.

        It has those of the dimensions (time, y, x) that the layer has, in the cube's own directions.
        """
        if name in self._derived:
            values = self.coords.flip(self._derived[name].values(chunks))
            if self.count_steps([name]):
                return xr.Variable((self.time, *self.coords.dims), values)
            return xr.Variable(self.coords.dims, values[0])

        variable = self._on_time_and_space(name)
        sizes = {self.time: 1} | dict(zip(self.coords.dims, self._flip_chunks(chunks), strict=True))
        # An explicit name keeps Dask from hashing, and so loading, the layer.
        chunked = variable.chunk({dim: sizes[dim] for dim in variable.dims}, name=f"layer-{uuid.uuid4().hex}")
        return chunked.transpose(self.time, *self.coords.dims, missing_dims="ignore")

    def _is_series(self, variable: xr.Variable) -> bool:
        return variable.dims == (self.time,) and variable.dtype.kind in "biuf"

    def _variables_behind(self, names: Sequence[str]) -> dict[str, xr.Variable]:
        """Return the Dataset's variables that `names` are read from: themselves, or a derived layer's inputs."""
        sources: list[str] = []
        for name in names:
            sources += self._derived[name].layer.inputs if name in self._derived else [name]
        return {name: self._variables[name] for name in sources}

    def _first_on_grid(self) -> xr.Variable | None:
        return next((self._variables[name] for name in self.on_grid if name not in self._derived), None)

    def _flip_chunks(self, chunks: Chunks) -> Chunks:
        """Turn chunks from the cube's own directions to north-up, or back."""
        rows, columns = chunks
        down, across = self.coords.steps
        return rows[::down], columns[::across]

    def _on_time_and_space(self, name: str) -> xr.Variable:
        """Return a layer without any other dimensions, refusing one that cannot be a predictor."""
        variable = self._variables[name].to_base_variable()
        if variable.dtype.kind not in "biuf":
            raise ValueError(
                f"Layer {name!r} holds {variable.dtype} values. Store classes as integer codes, "
                f"or leave it out with cube.drop_vars({name!r})."
            )
        extra = {dim: size for dim, size in variable.sizes.items() if dim not in (self.time, *self.coords.dims)}
        for dim, size in extra.items():
            if size > 1:
                raise ValueError(
                    f"Layer {name!r} has {size} steps along {dim!r}, and a predictor varies only in space and time. "
                    f"Select or average along it, or split it with cube[{name!r}].to_dataset({dim!r}). "
                    "xs.open_predictors(cube) splits a dimension called band."
                )
        return variable.isel(dict.fromkeys(extra, 0)) if extra else variable

    def _stored_attrs(self, name: str) -> dict[Hashable, Any]:
        """Return a layer's attributes, with any packing that was given for its whole file."""
        variable = self._variables[name]
        attrs = dict(variable.attrs)
        if "rasterio_dtype" in variable.encoding and not attrs:
            # to_dataset("band") moves a file's attributes to the Dataset.
            attrs = {key: value for key, value in self._attrs.items() if key in PACKING_ATTRIBUTES}
        for plural, singular in [("scales", "scale_factor"), ("offsets", "add_offset")]:
            if plural in attrs and singular not in attrs:
                attrs[singular] = self._value_for_band(name, plural, attrs[plural])
        if scaling_of(attrs) != UNSCALED and variable.dtype.kind == "f" and not is_as_read(variable.encoding):
            raise ValueError(
                f"Layer {name!r} was changed after it was read, and still has a scale_factor or add_offset attribute, "
                "which may or may not have been applied. Open it with xs.open_predictors or mask_and_scale=True; "
                "or apply them, and remove the attributes with .drop_attrs()."
            )
        return attrs

    def _value_for_band(self, name: str, attribute: str, per_band: Sequence[float]) -> float:
        """Pick a layer's entry from an attribute that has one for each band of its file."""
        descriptions = list(np.ravel(self._attrs.get("long_name", ())))
        if len(set(per_band)) == 1:
            return per_band[0]
        if name in descriptions:
            return per_band[descriptions.index(name)]
        if name.isdecimal() and 1 <= int(name) <= len(per_band):
            return per_band[int(name) - 1]
        raise ValueError(
            f"The cube lists {attribute} per band, and does not say which band {name!r} was. Open the file with "
            "xs.open_predictors, or with rioxarray.open_rasterio(..., mask_and_scale=True)."
        )


@dataclass(frozen=True, eq=False)
class _Derivation:
    """A derived layer on a `span` of the cube, at one time `step` or at all.

    `source` holds its inputs on the whole cube, so that the edges of a part still have their real neighbours.
    `inputs` says which of their values are missing.
    """

    layer: DerivedLayer
    inputs: tuple[Predictor, ...]
    source: Layers
    span: GridSlice
    step: int | None = None

    def part(self, span: GridSlice, step: int | None) -> "_Derivation":
        """Narrow it to a `span` that counts from the corner of the present one."""
        on_cube = span.moved(self.span.top, self.span.left)
        return replace(self, span=on_cube, step=step if self.step is None else self.step)

    def values(self, chunks: Chunks) -> da.Array:
        """Return the north-up values, with shape (n_steps, n_rows, n_columns)."""
        grid = self.source.grid
        widened = grid.clip(self.span.grown(self.layer.halo))
        if grid.wraps and self.span.columns == grid.columns:
            # The span goes around the globe, so it holds its own neighbours to the east and west.
            widened = widened._replace(left=self.span.left, columns=self.span.columns)
        wanted = self.span.moved(-widened.top, -widened.left)
        rows = chunks_with_rim(chunks[0], wanted.top, widened.rows)
        columns = chunks_with_rim(chunks[1], wanted.left, widened.columns)

        part = self.source.part(widened, self.layer.inputs, self.step)
        stack = part.stack(self.layer.inputs, (rows, columns))
        derive = partial(_derive_block, self.layer, self.inputs, grid)
        return map_tiles(derive, stack, part.grid, self.layer.halo, 1)[:, 0, *wanted.slices]


def chunks_with_rim(sizes: tuple[int, ...], before: int, total: int) -> tuple[int, ...]:
    """Add a chunk of `before` cells in front of `sizes`, and one behind them that makes up the `total`.

    >>> chunks_with_rim((4, 4), 1, 11)
    (1, 4, 4, 2)
    """
    after = total - before - sum(sizes)
    return tuple(size for size in (before, *sizes, after) if size)


def _derive_block(
    layer: DerivedLayer, inputs: Sequence[Predictor], grid: Grid, block: np.ndarray, transform: Affine
) -> np.ndarray:
    """Compute a derived layer from a block of its inputs, where `transform` places the block without its halo."""
    span = GridSlice(
        top=round((grid.north - transform.f) / grid.cell_height),
        left=round((transform.c - grid.west) / grid.cell_width),
        rows=block.shape[1] - 2 * layer.halo,
        columns=block.shape[2] - 2 * layer.halo,
    )
    is_missing = find_missing(block[None], inputs)[0]
    values = np.asarray(layer.compute(np.where(is_missing, np.float32("nan"), block), grid, span), np.float32)
    if values.shape != (span.rows, span.columns):
        raise ValueError(
            f"The derived layer {layer.name!r} returned the shape {values.shape} for a block of {block.shape}. "
            f"It must return the block's cells without the halo: {(span.rows, span.columns)}."
        )
    return values[None]


def _stack_blocks(
    packings: list[Packing],
    indices: list[str],
    blank_step: np.ndarray,
    blank_rows: np.ndarray,
    blank_columns: np.ndarray,
    *blocks: np.ndarray,
) -> np.ndarray:
    """Unpack one block of each layer into one chunk of the stack. `indices` has each block's axes, as in "tyx"."""
    n_rows, n_columns = len(blank_rows), len(blank_columns)
    stacked = np.empty((1, len(blocks), n_rows, n_columns), np.float32)
    for plane, block, packing, index in zip(stacked[0], blocks, packings, indices, strict=True):
        height = n_rows if "y" in index else 1
        width = n_columns if "x" in index else 1
        plane[...] = packing.unpack(np.asarray(block).reshape(height, width))
    return stacked


def _holds_futures(variable: xr.Variable) -> bool:
    from distributed import Future

    if variable.chunks is None:
        return False
    for graph_layer in variable.data.dask.layers.values():
        if graph_layer.is_materialized() and isinstance(next(iter(graph_layer.values()), None), Future):
            return True
    return False


def _time_dimension(dataset: xr.Dataset) -> Hashable | None:
    """Return the first dimension that is named like time or, failing that, the first that holds dates."""
    for dim in dataset.dims:
        if str(dim).lower() in TIME_NAMES:
            return dim
    for dim in dataset.dims:
        axis = dataset[dim]
        holds_dates = axis.dtype.kind == "M" or " since " in str(axis.attrs.get("units"))
        if axis.size > 1 and holds_dates:
            return dim
    return None


def _selected_time(dataset: xr.Dataset) -> Any:
    for name, coordinate in dataset.coords.items():
        if str(name).lower() in TIME_NAMES and coordinate.ndim == 0:
            return coordinate.values[()]
    return None


def _time_axis(dataset: xr.Dataset, time: Hashable | None) -> xr.Variable | None:
    """Return the time coordinate, in local time if it has a time zone."""
    if time is None:
        return None
    index: Any = dataset.indexes.get(time)
    if getattr(index, "tz", None):
        return xr.Variable((time,), index.tz_localize(None).to_numpy())
    return dataset[time].variable.to_base_variable()


def _ancillary_names(variables: Mapping[str, xr.Variable], names: Sequence[str]) -> list[str]:
    """Return those of `names` that another variable's attributes mention as describing it."""
    mentioned: set[str] = set()
    for name, variable in variables.items():
        for key in ("ancillary_variables", "cell_measures"):
            mentioned |= set(str(variable.attrs.get(key, "")).split()) - {name}
    # A layer that was made from another inherits its attributes, so all may name each other.
    if mentioned.issuperset(names):
        return []
    return [name for name in names if name in mentioned]
