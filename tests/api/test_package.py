import subprocess
import sys

import xarray as xr

import xsoilcnn as xs
from tests.helpers import quick_fit


def test_torch_is_imported_only_for_a_network(tmp_path, cube, model):
    model.save(tmp_path / "model")
    cube.to_netcdf(tmp_path / "cube.nc")
    script = """
import sys, xsoilcnn as xs
assert not {"torch", "geopandas", "sklearn", "matplotlib", "distributed"} & set(sys.modules)
cube, profiles = xs.example_landscape()
cube.dsm.prepare(profiles, "soc_stock", windows=3).compute()
xs.open_predictors("cube.nc").dsm.predict(xs.load_model("model"), bands="aoa").compute()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_example_is_reproducible_and_learnable():
    first = xs.example_landscape()
    second = xs.example_landscape()
    xr.testing.assert_identical(first.cube, second.cube)
    assert first.profiles.equals(second.profiles)
    assert xs.example_run() is xs.example_run()
    assert xs.example_run().summary.ccc.item() > 0.5


def test_users_text_stays_text_in_html(cube, points):
    name = "<b>a&b</b>"
    model = quick_fit(cube.rename(ndvi=name), points.rename(columns={"soc": f"{name}!"}), f"{name}!")
    assert name in repr(model)
    assert "<b>" not in model._repr_html_()
    assert "&lt;b&gt;a&amp;b" in model._repr_html_()
    for result in (xs.example_run(), xs.example_run().plan):
        assert "3 folds" in repr(result)
        assert "<table" in result._repr_html_()


def test_it_runs_where_numba_can_write_no_cache(tmp_path):
    script = """
from numba.core import caching
def refuse(self):
    raise PermissionError("Read-only file system")
caching._CacheLocator.ensure_cache_path = refuse
import xsoilcnn as xs
cube, profiles = xs.example_landscape()
assert cube.dsm.prepare(profiles, "soc_stock", windows=3).patches.notnull().any()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
