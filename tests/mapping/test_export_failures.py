"""An export is whole or an error, and leaves nothing behind."""

import subprocess
import sys

import numpy as np
import pytest

import xsoilcnn as xs
from tests.helpers import on_grid
from xsoilcnn.mapping.scratch import scratch_folder

# A limit on the size of files fails a write as a full disk does.
LIMITED_EXPORTS = """
import resource, signal, sys, xarray as xr, xsoilcnn as xs
from pathlib import Path
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
maps = xr.load_dataset("maps.nc", decode_coords="all")
file = Path("cogs/soc.tif")
good = file.read_bytes()
for missing in (1, 3000, 50_000, len(good) // 10, len(good) // 3, len(good) - 500):
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) - missing, resource.RLIM_INFINITY))
    try:
        maps.dsm.to_cog("cogs", overwrite=True)
        sys.exit(f"No error with {missing} bytes missing")
    except OSError as error:
        assert "Cannot write soc.tif" in str(error) and "may be full" in str(error), error
    assert file.read_bytes() == good and list(file.parent.iterdir()) == [file]
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on the size of files")
def test_a_full_disk_is_an_error_and_replaces_nothing(tmp_path):
    maps = on_grid({"soc": np.random.default_rng(0).random((600, 700), "float32")})
    maps.to_netcdf(tmp_path / "maps.nc")
    maps.dsm.to_cog(tmp_path / "cogs")
    done = subprocess.run([sys.executable, "-c", LIMITED_EXPORTS], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def test_the_scratch_of_a_killed_export_is_cleared_and_that_of_a_running_one_is_not(tmp_path, cube):
    script = """
import os, pathlib
from xsoilcnn.mapping.scratch import scratch_folder
with scratch_folder(pathlib.Path()) as folder:
    (folder / "half.tif").write_text("II")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    assert len(list(tmp_path.glob("*/half.tif"))) == 1
    with scratch_folder(tmp_path / ".") as running:
        (running / "half.tif").write_text("II")
        cube[["ndvi"]].dsm.to_cog(tmp_path)
        assert set(tmp_path.iterdir()) == {running, tmp_path / "ndvi.tif"}


def test_overwriting_drops_the_statistics_that_a_gis_kept_of_the_old_file(tmp_path, cube):
    cube[["ndvi"]].dsm.to_cog(tmp_path)
    stale = '<PAMDataset><PAMRasterBand band="1"><Scale>9</Scale></PAMRasterBand></PAMDataset>'
    (tmp_path / "ndvi.tif.aux.xml").write_text(stale)
    cube[["ndvi"]].dsm.to_cog(tmp_path, overwrite=True)
    np.testing.assert_array_equal(xs.open_predictors(tmp_path).ndvi, cube.ndvi)
