"""The check, before any tile is mapped, that the cube is the one the model was trained on."""

import pandas as pd
import pytest
import xarray as xr

import xsoilcnn as xs
from tests.helpers import NORTH, WEST, forbid_computing, make_cube, quick_fit, with_random_weights
from xsoilcnn.mapping import lazy


@pytest.mark.parametrize(
    ("change", "layers"),
    [
        (lambda cube: cube.assign(elevation=cube.elevation * 3.28), "'elevation'"),
        (lambda cube: cube.rename(ndvi="elevation", elevation="ndvi"), "'elevation', 'ndvi'"),
        (lambda cube: cube.assign(ndvi=cube.ndvi.roll(x=1)), "'ndvi'"),
    ],
)
@pytest.mark.parametrize("bands", [None, "aoa"])
def test_wrong_layers_stop_the_map_before_any_tile(monkeypatch, cube, model, change, layers, bands):
    tiles = []
    predict_tile = lazy.predict_tile
    monkeypatch.setattr(lazy, "predict_tile", lambda *a, **k: tiles.append(1) or predict_tile(*a, **k))
    with forbid_computing():
        maps = change(cube).dsm.predict(model, bands=bands, tile_size=10)
    with pytest.raises(ValueError, match=f"other values in {layers}.*pass probe=False"):
        maps.isel(x=slice(3), y=slice(3)).compute()
    assert not tiles
    scenario = change(cube).dsm.predict(model, bands=bands, probe=False).compute()
    assert (scenario.probe, scenario.aoa.count()) == ("switched off", 30 * 37)


def test_a_stale_model_is_stopped(tmp_path, cube, model):
    with_random_weights(model).save(tmp_path / "model")
    with pytest.raises(ValueError, match="other predictions from the same centre cells"):
        cube.dsm.predict(xs.load_model(tmp_path / "model")).compute()


def test_the_same_data_pass_however_they_are_cut_masked_or_stored(cube, model):
    for same in (
        cube,
        cube.isel(x=slice(9, 30), y=slice(4, 22)).sortby("y"),
        cube.where(cube.x - WEST > NORTH - cube.y),
        cube.assign(elevation=cube.elevation.round(1)),
    ):
        assert "training profiles are compared" in same.dsm.predict(model).compute().probe


def test_a_local_edit_is_logged_and_mapped(caplog, cube, model):
    cube.elevation[:12, :12] += 100
    assert cube.dsm.predict(model).ensemble_median.notnull().all()
    assert "differs locally" in caplog.text


def test_the_map_says_when_no_profile_could_be_probed(model):
    for elsewhere in (make_cube(seed=5, west=WEST + 1e5), make_cube(seed=5, west=WEST + 50)):
        assert elsewhere.dsm.predict(model).compute().probe.startswith("none: no training profile")


def test_a_cube_narrower_than_the_window_is_probed_too(cube, model):
    assert cube.isel(y=slice(6)).dsm.predict(model).compute().probe.startswith("before any tile")
    with pytest.raises(ValueError, match="not the cube"):
        make_cube(6, 37, seed=5).dsm.predict(model).compute()


def test_profiles_are_probed_on_their_own_dates(cube, points):
    days = pd.date_range("2021-03-01", periods=3)
    series = cube.assign(ndvi=cube.ndvi + xr.DataArray([0, 0.1, 0.3], {"time": days}))
    model = quick_fit(series, points.assign(date=list(days[:2]) * 60))
    assert "compared" in series.isel(time=[2, 1]).dsm.predict(model).compute().probe
    with pytest.raises(ValueError, match="other values in 'elevation'"):
        series.assign(elevation=cube.elevation * 3).isel(time=0).dsm.predict(model).compute()
    assert series.isel(time=[2]).dsm.predict(model).compute().probe.startswith("none")
    with pytest.raises(ValueError, match="other values in 'ndvi'"):
        series.assign_coords(time=days[::-1]).isel(time=[2]).dsm.predict(model).compute()


def test_a_mask_hides_no_wrong_layer_and_filled_gaps_are_no_fault(cube, points, model):
    speckle = (cube.x // 100 + cube.y // 100) % 3 > 0
    with pytest.raises(ValueError, match="other values in 'elevation'"):
        cube.assign(elevation=cube.elevation * 3.28).where(speckle).dsm.predict(model).compute()
    assert cube.dsm.predict(quick_fit(cube.where(speckle), points)).ensemble_median.notnull().all()
