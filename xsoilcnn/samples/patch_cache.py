"""Where patches wait between the look that decides which points to keep, and their use."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from xsoilcnn._core.formats import reporting_damage
from xsoilcnn._core.storage import Location, StorageOptions, array_names, with_array_names, with_original_names
from xsoilcnn.samples.patches import Windows, merge, patch_chunks
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE, Recipe

VALUES_IN_MEMORY = 2**27  # 512 MB of float32
SCRATCH, ARRAYS = "xsoilcnn_scratch", "xsoilcnn_arrays"


class InMemory:
    """Fragments come back with the look, so the cube is read once."""

    def keeper(self, windows: Windows) -> Callable[[int, np.ndarray], Any]:
        return _hand_back

    def patches(self, windows: Windows, kept: np.ndarray, fragments: list[Any]) -> da.Array:
        position = np.where(kept, np.cumsum(kept) - 1, -1)
        # Popped, so that each fragment is freed as it is copied.
        used_up = (fragments.pop(0) for _ in windows.fragments)
        patches = merge(int(kept.sum()), (position[points] for points in windows.fragments), used_up)
        return da.from_array(patches, patch_chunks(patches.shape), name=False)

    def finish(self, samples: xr.Dataset) -> xr.Dataset:
        return samples


class InStore:
    """Fragments go to a scratch array of the samples' own store, so neither memory nor reading grows."""

    def __init__(self, location: Location) -> None:
        attributes = location.attributes()
        if attributes is not None and SCRATCH not in attributes:
            holding = "samples" if RECIPE_ATTRIBUTE in attributes else "other data"
            raise FileExistsError(f"{location} already holds {holding}. Choose a new store.")
        self._location = location
        self._token = uuid.uuid4().hex
        # What a killed call left is taken over. If that call still runs, it notices before it finishes.
        self._is_taken_over = attributes is not None

    def keeper(self, windows: Windows) -> Callable[[int, np.ndarray], Any]:
        self._starts = np.cumsum([0, *map(len, windows.fragments)])
        if not (self._is_taken_over or self._location.create_group({SCRATCH: self._token})):
            raise FileExistsError(f"Another call is writing samples to {self._location}. Choose a new store.")
        root = self._location.group()
        root.attrs[SCRATCH] = self._token
        shape = windows.shape[1:]
        layout = {"shape": (int(self._starts[-1]), *shape), "chunks": (1, *shape), "dtype": "float32"}
        for leftover in list(root.array_keys()):
            del root[leftover]
        self._scratch = root.create_group(SCRATCH, overwrite=True).create_array(
            "fragments", fill_value=np.nan, **layout
        )
        return partial(_write_fragment, self._scratch, self._starts)

    def patches(self, windows: Windows, kept: np.ndarray, fragments: list[Any]) -> da.Array:
        position = np.where(kept, np.cumsum(kept) - 1, -1)[np.concatenate(windows.fragments)]
        chunks = patch_chunks((int(kept.sum()), *windows.shape[1:]))
        gather = partial(_gather, self._scratch, position)
        return da.map_blocks(gather, chunks=chunks, meta=np.empty((0,) * 4, np.float32))

    def finish(self, samples: xr.Dataset) -> xr.Dataset:
        from xsoilcnn._core.zarr_chunks import write_whole

        location = self._location
        # Without its recipe, a store that is cut short here cannot pass for samples.
        if (location.attributes() or {}).get(SCRATCH) != self._token:
            raise FileExistsError(f"Another call is writing samples to {location}. Choose a new store.")
        samples = with_array_names(samples, array_names(map(str, samples.variables)))
        write_whole(samples.drop_attrs(deep=False).assign_attrs({SCRATCH: self._token}), location)
        root = location.group()
        del root[SCRATCH]
        # In a group, which a copy by xarray lacks, as it does the empty chunks.
        root.create_group(ARRAYS, attributes={"names": list(samples.variables)}, overwrite=True)
        root.attrs.put({key: value for key, value in root.attrs.items() if key != SCRATCH} | samples.attrs)
        location.consolidate()
        return open_samples(location.place, storage_options=location.options)


def open_samples(store: Any, *, storage_options: StorageOptions = None) -> xr.Dataset:
    """Open the samples that ``prepare(store=...)`` wrote, lazily.

    Unlike ``xr.open_zarr``, which reads a lost chunk as NaN or zeros, it raises an error for one.

    Examples
    --------
    >>> import tempfile, xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> with tempfile.TemporaryDirectory() as store:
    ...     _ = cube.dsm.prepare(profiles, "soc_stock", windows=(3,), store=store)
    ...     print(xs.open_samples(store).dsm.recipe.windows)
    (3,)
    """
    from xsoilcnn._core.zarr_chunks import open_whole

    location = Location(store, storage_options)
    if RECIPE_ATTRIBUTE not in (location.attributes() or {}) or location.subgroup(ARRAYS) is None:
        raise FileNotFoundError(
            f"No samples that prepare(store=...) finished at {location}, or their zarr.json is damaged. Prepare them "
            "again. Open samples that xarray wrote with xarray."
        )
    with reporting_damage(f"The group {ARRAYS} of {location}"):
        names = location.subgroup(ARRAYS).attrs["names"]
    samples = with_original_names(open_whole(location, names, {}))
    Recipe.of(samples)
    return samples


def _hand_back(index: int, fragment: np.ndarray) -> np.ndarray:
    return fragment


def _write_fragment(scratch: Any, starts: np.ndarray, index: int, fragment: np.ndarray) -> None:
    scratch[starts[index] : starts[index + 1]] = fragment


def _gather(scratch: Any, position: np.ndarray, block_info: Any) -> np.ndarray:
    start, end = block_info[None]["array-location"][0]
    lines = np.flatnonzero((start <= position) & (position < end))
    return merge(end - start, (position[line, None] - start for line in lines), scratch.oindex[lines][:, None])
