"""Where patches wait between the scan that decides which points to keep, and their use: in memory or in a store.

Both caches work alike. `writer` takes each fragment during the scan, `patches` joins those of the kept points, and
`finish` turns the assembled samples into the result of ``prepare``.
"""

import uuid
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from xsoilcnn._core.formats import reporting_damage
from xsoilcnn._core.storage import Location, StorageOptions, array_names, with_array_names, with_original_names
from xsoilcnn.samples.patches import Windows, merge_fragments, patch_chunks
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE, Recipe
from xsoilcnn.samples.scan import FragmentWriter, PatchScan

# In an unfinished store: the group that holds the fragments, and the attribute with the writing call's token.
SCRATCH = "xsoilcnn_scratch"
# In a finished store: the group that lists its arrays.
ARRAYS = "xsoilcnn_arrays"


class MemoryCache:
    """Keeps the fragments that the scan cut in memory, so that the cube is read once."""

    def writer(self, windows: Windows) -> FragmentWriter:
        """Return the function that takes each fragment during the scan."""
        return _return_fragment

    def patches(self, scan: PatchScan, is_kept: np.ndarray) -> da.Array:
        """Return the patches of those scanned points that are kept. This empties ``scan.written``."""
        fragment_points = scan.windows.fragment_points
        sample_numbers = _sample_numbers(is_kept)
        positions = (sample_numbers[points] for points in fragment_points)
        # Popped, so that each fragment is freed as it is copied.
        fragments = (scan.written.pop(0) for _ in fragment_points)
        patches = merge_fragments(int(is_kept.sum()), positions, fragments)
        return da.from_array(patches, patch_chunks(patches.shape), name=False)

    def finish(self, samples: xr.Dataset) -> xr.Dataset:
        """Return the samples as they are."""
        return samples


class StoreCache:
    """Keeps the fragments in a scratch array of the samples' own store, so that neither memory nor reading grows."""

    def __init__(self, location: Location) -> None:
        attributes = location.attributes()
        if attributes is not None and SCRATCH not in attributes:
            contents = "samples" if RECIPE_ATTRIBUTE in attributes else "other data"
            raise FileExistsError(f"{location} already holds {contents}. Choose a new store.")
        self._location = location
        self._token = uuid.uuid4().hex
        # What a killed call left is taken over. If that call still runs, it notices before it finishes.
        self._is_taken_over = attributes is not None

    def writer(self, windows: Windows) -> FragmentWriter:
        """Claim the store, and return the function that writes each fragment to it during the scan."""
        is_claimed = self._is_taken_over or self._location.create_group({SCRATCH: self._token})
        if not is_claimed:
            raise self._other_call_error()
        root = self._location.group()
        root.attrs[SCRATCH] = self._token
        for leftover in list(root.array_keys()):
            del root[leftover]

        # The fragments lie one after another, with a row for each of their windows.
        starts = np.cumsum([0, *map(len, windows.fragment_points)])
        patch_shape = windows.shape[1:]
        self._scratch = root.create_group(SCRATCH, overwrite=True).create_array(
            "fragments",
            shape=(int(starts[-1]), *patch_shape),
            chunks=(1, *patch_shape),
            dtype="float32",
            fill_value=np.nan,
        )
        return partial(_write_fragment, self._scratch, starts)

    def patches(self, scan: PatchScan, is_kept: np.ndarray) -> da.Array:
        """Return the patches of those scanned points that are kept, lazily read from the scratch array."""
        sample_of_row = _sample_numbers(is_kept)[np.concatenate(scan.windows.fragment_points)]
        chunks = patch_chunks((int(is_kept.sum()), *scan.windows.shape[1:]))
        read_chunk = partial(_read_patches, self._scratch, sample_of_row)
        return da.map_blocks(read_chunk, chunks=chunks, meta=np.empty((0, 0, 0, 0), np.float32))

    def finish(self, samples: xr.Dataset) -> xr.Dataset:
        """Write the samples to the store, and return them opened from there."""
        from xsoilcnn._core.zarr_chunks import write_checked

        location = self._location
        if (location.attributes() or {}).get(SCRATCH) != self._token:
            raise self._other_call_error()
        samples = with_array_names(samples, array_names(map(str, samples.variables)))
        # The recipe is written last, so a store that is cut short cannot pass for samples.
        write_checked(samples.drop_attrs(deep=False).assign_attrs({SCRATCH: self._token}), location)

        root = location.group()
        del root[SCRATCH]
        # The list is in a group, which a copy by xarray lacks, as it lacks the empty chunks.
        root.create_group(ARRAYS, attributes={"names": list(samples.variables)}, overwrite=True)
        root.attrs.put({key: value for key, value in root.attrs.items() if key != SCRATCH} | samples.attrs)
        location.consolidate()
        return open_samples(location.place, storage_options=location.options)

    def _other_call_error(self) -> FileExistsError:
        return FileExistsError(f"Another call is writing samples to {self._location}. Choose a new store.")


def open_samples(store: Any, *, storage_options: StorageOptions = None) -> xr.Dataset:
    """Open the samples that ``prepare(store=...)`` wrote, lazily.

    Unlike ``xr.open_zarr``, which reads a lost chunk as NaN or zeros, it raises an error for one.

    Parameters
    ----------
    store : str, path or Zarr store
        The store, by path or URL.
    storage_options : dict, optional
        Options for the file system of a URL, such as credentials.

    Returns
    -------
    xarray.Dataset
        The samples, laid out as ``cube.dsm.prepare`` returns them.

    Examples
    --------
    >>> import tempfile, xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> with tempfile.TemporaryDirectory() as store:
    ...     _ = cube.dsm.prepare(profiles, "soc_stock", windows=(3,), store=store)
    ...     print(xs.open_samples(store).dsm.recipe.windows)
    (3,)
    """
    from xsoilcnn._core.zarr_chunks import open_checked

    location = Location(store, storage_options)
    has_recipe = RECIPE_ATTRIBUTE in (location.attributes() or {})
    if not has_recipe or location.subgroup(ARRAYS) is None:
        raise FileNotFoundError(
            f"No samples that prepare(store=...) finished at {location}, or their zarr.json is damaged. Prepare them "
            "again. Open samples that xarray wrote with xarray."
        )
    with reporting_damage(f"The group {ARRAYS} of {location}"):
        names = location.subgroup(ARRAYS).attrs["names"]
    samples = with_original_names(open_checked(location, names, {}))
    # A damaged recipe is refused now, and not at its first use.
    Recipe.from_dataset(samples)
    return samples


def _sample_numbers(is_kept: np.ndarray) -> np.ndarray:
    """Return each scanned point's position among the kept ones, or -1 if it is dropped."""
    return np.where(is_kept, np.cumsum(is_kept) - 1, -1)


def _return_fragment(index: int, fragment: np.ndarray) -> np.ndarray:
    return fragment


def _write_fragment(scratch: Any, starts: np.ndarray, index: int, fragment: np.ndarray) -> None:
    scratch[starts[index] : starts[index + 1]] = fragment


def _read_patches(scratch: Any, sample_of_row: np.ndarray, block_info: Any) -> np.ndarray:
    """Join the rows of the scratch array that belong to one chunk of the samples."""
    start, stop = block_info[None]["array-location"][0]
    rows = np.flatnonzero((start <= sample_of_row) & (sample_of_row < stop))
    # Each row goes in as a fragment of one window, since a sample may have several rows.
    positions = sample_of_row[rows, None] - start
    return merge_fragments(stop - start, positions, scratch.oindex[rows][:, None])
