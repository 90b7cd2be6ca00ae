"""Any georeferenced Dataset, seen as north-up float32 layers."""

import uuid
from collections.abc import Hashable, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from xsoilcnn._checks import listing, require_unique
from xsoilcnn.cube.frame import Chunks, Frame
from xsoilcnn.cube.packing import PACKING_ATTRIBUTES, Packing
from xsoilcnn.cube.tiles import choose_tile


class Layers:
    """The variables of a Dataset that lie on its grid. Nothing here reads their values."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self.frame = Frame.of(dataset)
        self.grid = self.frame.grid
        on_grid = [name for name in dataset.data_vars if set(self.frame.dims) <= set(dataset.variables[name].dims)]
        require_unique(map(str, on_grid), "layer name", "Rename one of each pair.")
        if not on_grid:
            raise ValueError(f"The cube has no data variable on the dimensions {listing(self.frame.dims)}.")
        self._variables = {str(name): dataset.variables[name] for name in on_grid}
        self._dataset_attrs = dataset.attrs

    @property
    def names(self) -> list[str]:
        return list(self._variables)

    def attrs(self, name: str) -> dict[Hashable, Any]:
        """A layer's attributes, including packing that `to_dataset("band")` left on the Dataset."""
        variable = self._variables[name]
        if any(key in variable.attrs or key in variable.encoding for key in ("scale_factor", "add_offset")):
            return dict(variable.attrs)
        inherited = {key: value for key, value in self._dataset_attrs.items() if key in PACKING_ATTRIBUTES}
        for plural, singular in [("scales", "scale_factor"), ("offsets", "add_offset")]:
            if plural in inherited:
                inherited[singular] = self._of_band(name, plural)
        return inherited | variable.attrs

    def tile(self, depth: int) -> tuple[int, int]:
        """A tile shape that suits `depth` values per cell, and the cube's own chunks if it can."""
        variable = next(iter(self._variables.values()))
        chunks = {dim: max(sizes) for dim, sizes in variable.chunksizes.items()}
        chunks = chunks or variable.encoding.get("preferred_chunks", {})
        y, x = self.frame.dims
        return choose_tile(self.grid.shape, depth, (chunks[y], chunks[x]) if {y, x} <= set(chunks) else None)

    def stored(self, name: str, chunks: Chunks) -> da.Array:
        """One layer's stored numbers, north-up."""
        variable = self._variables[name]
        if variable.dtype.kind not in "biuf":
            raise ValueError(
                f"Layer {name!r} holds {variable.dtype} values. Store classes as integer codes, "
                f"or leave it out with cube.drop_vars({name!r})."
            )
        extra = {dim: size for dim, size in variable.sizes.items() if dim not in self.frame.dims}
        for dim, size in extra.items():
            if size > 1:
                raise ValueError(
                    f"Layer {name!r} has {size} steps along {dim!r}, and a predictor must be one map. Select "
                    f"or average along it, or split it with cube[{name!r}].to_dataset({dim!r})."
                )
        variable = variable.isel(dict.fromkeys(extra, 0)) if extra else variable
        down, across = self.frame.steps
        sizes = dict(zip(self.frame.dims, (chunks[0][::down], chunks[1][::across]), strict=True))
        # An explicit name keeps Dask from hashing, and so loading, the layer.
        chunked = variable.chunk(sizes, name=f"layer-{uuid.uuid4().hex}")
        return self.frame.flip(chunked.transpose(*self.frame.dims).data)

    def stack(self, names: Sequence[str], chunks: Chunks) -> da.Array:
        """Unpacked layers as (predictor, row, column), with all predictors of a place in one chunk."""
        operands = [operand for name in names for operand in (self.stored(name, chunks), "yx")]
        return da.blockwise(
            _stack,
            "pyx",
            *operands,
            new_axes={"p": len(names)},
            align_arrays=False,
            meta=np.empty((0, 0, 0), np.float32),
            packings=[Packing.of(self.attrs(name)) for name in names],
        )

    def _of_band(self, name: str, key: str) -> float:
        per_band = self._dataset_attrs[key]
        descriptions = list(np.ravel(self._dataset_attrs.get("long_name", ())))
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


def _stack(*blocks: np.ndarray, packings: list[Packing]) -> np.ndarray:
    stacked = np.empty((len(blocks), *blocks[0].shape), np.float32)
    for plane, block, packing in zip(stacked, blocks, packings, strict=True):
        plane[...] = packing.unpack(np.asarray(block))
    return stacked
