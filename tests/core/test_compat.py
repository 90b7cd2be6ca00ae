"""Each private name of another library still does what the package needs it for."""

import ast
import logging
from contextlib import contextmanager
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
from dask.callbacks import Callback
from zarr.storage import MemoryStore, WrapperStore

import xsoilcnn
from tests.helpers import write_tif
from xsoilcnn._core import compat

VALUES = np.arange(48.0).reshape(6, 8)


@pytest.fixture
def on_disk(tmp_path):
    """A variable that is still in its file, without Dask."""
    xr.Dataset({"clay": (("y", "x"), VALUES)}).to_netcdf(tmp_path / "clay.nc")
    with xr.open_dataset(tmp_path / "clay.nc") as dataset:
        yield dataset.variables["clay"]


def test_a_culled_graph_gives_the_same_values_from_few_tasks():
    corner = (da.from_array(VALUES, chunks=2) + 1)[:2, 1:4]
    small = compat.cull_graph(corner)
    np.testing.assert_array_equal(small, VALUES[:2, 1:4] + 1)
    assert small.chunks == corner.chunks
    assert len(small.dask) <= 6 < len(corner.dask)


def test_culling_does_not_list_the_keys_of_a_large_graph():
    world = da.ones((300, 300), chunks=1) * 2
    assert compat.cull_graph(world[:1, :2]).sum().compute() == 4
    assert not any(layer.is_materialized() for layer in world.dask.layers.values())


def test_a_posttask_callback_joins_the_active_ones_for_one_computation():
    ours = []
    users = []
    with Callback(posttask=lambda key, result, *_: users.append(result)):
        callbacks = compat.callbacks_with_posttask(lambda key, result, *_: ours.append((key, result)))
        dask.compute(dask.delayed(abs)(-1, dask_key_name="first"), callbacks=callbacks, scheduler="threads")
        dask.compute(dask.delayed(abs)(-2), scheduler="threads")
    assert ours == [("first", 1)]
    assert users == [1, 2]


def test_small_chunks_are_merged():
    assert compat.merge_small_chunks((5, 5, 1), 3) == (5, 6)
    assert compat.merge_small_chunks((5, 5, 3), 3) == (5, 5, 3)


def test_taking_a_variables_array_reads_nothing(on_disk):
    twin = xr.Variable(on_disk.dims, compat.unloaded_data(on_disk))
    assert not compat.is_in_memory(on_disk)
    assert not compat.is_in_memory(twin)
    np.testing.assert_array_equal(twin, VALUES)
    assert isinstance(compat.unloaded_data(on_disk.chunk(2)), da.Array)


def test_only_loaded_values_are_in_memory(on_disk):
    assert not compat.is_in_memory(on_disk.chunk(2))
    assert compat.is_in_memory(on_disk.load())


def test_a_lazy_array_enters_its_context_at_each_read_and_not_before(on_disk):
    reads = []

    @contextmanager
    def counting():
        reads.append(1)
        yield

    variable = xr.Variable(on_disk.dims, compat.lazy_array_read_within(on_disk, counting))
    part = variable[[0, 3], 1:5][:, ::2]
    assert not reads
    np.testing.assert_array_equal(part.values, VALUES[[0, 3], 1:5:2])
    assert len(reads) == 1


def test_the_first_write_of_a_zarr_key_stays():
    contents = {}
    store = MemoryStore(contents)
    assert compat.run_on_zarr_loop(store.is_empty(""))
    compat.set_if_absent(store, "key", b"first")
    compat.set_if_absent(store, "key", b"second")
    assert contents["key"].to_bytes() == b"first"


def test_a_wrapper_gives_up_its_store():
    store = MemoryStore()
    assert compat.wrapped_store(WrapperStore(store)) is store


def test_a_failed_copy_raises_gdals_error(tmp_path):
    source = write_tif(tmp_path / "clay.tif", VALUES)
    with pytest.raises(compat.GdalError):
        rasterio.shutil.copy(source, tmp_path / "no folder" / "copy.tif", driver="GTiff")


def test_rasterio_logs_what_gdal_carries_on_from(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        write_tif(tmp_path / "clay.tif", VALUES, no_such_option="yes")
    loggers = {record.name for record in caplog.records if "NO_SUCH_OPTION" in record.getMessage()}
    assert loggers
    assert loggers <= set(compat.GDAL_LOGGERS)


def test_no_other_module_imports_from_a_private_one():
    private = ("dask.core", "xarray.core", "zarr.core", "numba.core")
    offenders = []
    for path in Path(xsoilcnn.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_foreign = isinstance(node, ast.ImportFrom) and not node.module.startswith("xsoilcnn")
            if is_foreign and path.name != "compat.py" and (node.module.startswith(private) or "._" in node.module):
                offenders.append(f"{path.name}: {node.module}")
    assert offenders == []
