import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import xsoilcnn as xs

ROOT = Path(__file__).parents[2]


def test_the_cook_farm_example_shows_what_the_cast_tutorial_does(shared, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["cookfarm.py", str(shared / "data/cookfarm")])
    variables = runpy.run_path(str(ROOT / "examples/cookfarm.py"))
    plt.close("all")
    random, new_places, selected = map(float, re.findall(r"R² (\S+)", capsys.readouterr().out))
    assert random > 0.85
    assert new_places < random - 0.4
    assert selected > new_places + 0.05

    with_all, with_selected = (ax.images[0].get_array().filled(np.nan) for ax in variables["maps"])
    np.testing.assert_array_equal(with_selected, variables["moisture"])
    assert 0.25 < np.nanmean(with_all) < 0.45
    assert np.nanstd(with_all - with_selected) > 0.005
    assert plt.imread("cookfarm.png").ndim == 3


@pytest.fixture
def script(tmp_path):
    """Runs an example as a user would, and returns what it prints. A warning fails it."""

    def run(name, *arguments, **variables):
        command, environment = [sys.executable, ROOT / "examples" / name, *arguments], os.environ | variables
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")
        assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
        return done.stdout

    return run


def test_the_pangeo_example(script, cluster, tmp_path):
    assert "of the map is in the area of applicability" in script("pangeo.py", cluster.scheduler.address)
    maps = xr.open_zarr(tmp_path / "soc_stock.zarr", consolidated=False)
    assert (maps.pi90_lower < maps.pi90_upper).all()


def test_the_object_storage_example(script, s3):
    keys = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_DEFAULT_REGION": "eu-west-1"}
    written = script("object_storage.py", s3.url, s3.options["endpoint_url"], **keys).split()
    assert len(written) == 7
    stored = xs.open_map(f"{s3.url}/soc_stock.zarr", storage_options=s3.options)
    exported = xs.open_predictors(written, storage_options=s3.options)
    np.testing.assert_array_equal(exported.ensemble_median, stored.ensemble_median)


def test_the_xarray_example(script, tmp_path):
    output = script("xarray_analysis.py")
    assert float(re.search(r"Mean stock: (\S+)", output)[1]) == pytest.approx(
        xs.example_landscape().profiles.soc_stock.mean(), rel=0.1
    )
    assert float(re.search(r"the model gives (\S+)", output)[1]) > 0
    assert xs.open_predictors(tmp_path / "stock_utm.tif").rio.crs == "EPSG:32722"
