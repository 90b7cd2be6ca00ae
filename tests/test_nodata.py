"""Undeclared nodata, and single cells that are far off, harm no map."""

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import xsoilcnn as xs

from .helpers import TINY, UTM, assert_same_map, make_cube, make_points, on_grid, quick_fit, write_tif

RAMP = np.linspace(0, 30, 400).reshape(20, 20)
SEA = RAMP < 6


@pytest.mark.parametrize("code", [-9999, 9999, -999, -32768, 32767, 65535, -99999])
def test_a_sea_far_from_the_points_is_neither_mapped_nor_summed(cube, code):
    model = quick_fit(cube, make_points(cube.isel(x=slice(16, None))), model=Ridge(), units="t/ha")
    is_sea = cube.x < cube.x[10]
    coded, clean = (cube.assign(ndvi=cube.ndvi.where(~is_sea, fill)) for fill in (code, np.nan))
    maps, expected = coded.dsm.predict(model, tile_size=8), clean.dsm.predict(model)
    assert_same_map(maps, expected)
    region = shapely.box(*cube.rio.bounds())
    assert maps.dsm.totals(region, model).total.item() == pytest.approx(expected.dsm.totals(region, model).total.item())


def test_a_code_is_masked_through_a_scale_and_before_resampling(tmp_path):
    stored = np.where(SEA, -9999, 10 * RAMP).astype("int16")
    coded = write_tif(tmp_path / "a.tif", stored, scales=(0.1,))
    (tmp_path / "clean").mkdir()
    declared = write_tif(tmp_path / "clean/a.tif", stored, scales=(0.1,), nodata=-9999)
    like = on_grid({"b": np.zeros((12, 12))}, cell=130)
    xr.testing.assert_equal(xs.open_predictors(coded, like=like), xs.open_predictors(declared, like=like))
    decoded = xr.load_dataset(coded, engine="rasterio")
    np.testing.assert_array_equal(xs.open_predictors(decoded).a.isnull(), SEA)


@given(st.sampled_from([-999, -9999, 9999, 32767]), st.integers(4, 20))
def test_a_layer_that_passes_through_a_code_keeps_it(code, chunks):
    values = code + np.arange(-200.0, 200).reshape(20, 20)
    np.testing.assert_array_equal(xs.open_predictors(on_grid({"a": values}), chunks=chunks).a, values)


def test_a_sea_of_a_code_within_the_layers_range_is_masked():
    distance = np.where(SEA, 9999, 1000 * RAMP)
    np.testing.assert_array_equal(xs.open_predictors(on_grid({"a": distance})).a.isnull(), SEA)


@pytest.mark.parametrize(("code", "dtype"), [(255, "uint8"), (-99, "int16"), (999, "float32"), (-9999.9, "float32")])
def test_a_code_that_may_be_a_measurement_is_refused_until_it_is_settled(code, dtype):
    cube = on_grid({"a": np.where(SEA, code, RAMP).astype(dtype)})
    with pytest.raises(ValueError, match=rf"'a' holds {code}.*nodata=\{{'a': {code}\}}.*nodata=\{{'a': False\}}"):
        xs.open_predictors(cube).compute()
    np.testing.assert_array_equal(xs.open_predictors(cube, nodata=code).a.isnull(), SEA)
    kept = xs.open_predictors(cube, nodata=False)
    np.testing.assert_array_equal(xs.open_predictors(kept).a, cube.a.astype("float32"))


def test_masks_classes_and_packed_extremes_are_no_codes(tmp_path):
    layers = {"mask": np.uint8(255 * SEA), "rock": np.where(SEA, 9999, RAMP // 10)}
    assert xs.open_predictors(on_grid(layers), categorical="rock").notnull().all().to_dataarray().all()
    share = write_tif(tmp_path / "a.tif", np.where(SEA, 32767, -100).astype("int16"), scales=(1e-4,), nodata=-32768)
    assert xs.open_predictors(share).a.notnull().all()


def test_a_table_follows_the_same_rule():
    table = pd.DataFrame({"x": np.arange(400), "y": 0, "soc": 1.0, "slope": np.where(SEA, -9999, RAMP).ravel()})
    assert xs.from_table(table, "soc", "slope", crs=UTM).dsm.dropped.index.tolist() == np.flatnonzero(SEA).tolist()
    assert xs.from_table(table, "soc", "slope", crs=UTM, nodata=False).sizes["sample"] == 400
    table = table.assign(slope=RAMP.ravel(), soc=[999, -9999, *np.geomspace(20, 480, 398)])
    with pytest.raises(ValueError, match="holds 999.*keep it with target_nodata=False"):
        xs.from_table(table, "soc", "slope", crs=UTM, target_nodata=-9999)
    assert xs.from_table(table, "soc", "slope", crs=UTM, target_nodata=[999, -9999]).sizes["sample"] == 398
    assert xs.from_table(table, "soc", "slope", crs=UTM, target_nodata=False, target_min=0).soc.max() == 999


def with_stray_cell(value, offset):
    cube = make_cube(40, 40)
    points = make_points(cube.isel(x=slice(0, -1)), 300)
    at_points = cube.elevation.sel(x=points.geometry.x.to_xarray(), y=points.geometry.y.to_xarray())
    points["soc"] = at_points.values / 40 + np.random.default_rng(0).normal(0, 0.3, 300)
    spoiled = cube.copy(deep=True)
    spoiled.elevation.loc[points.geometry.y[0], points.geometry.x[0] + offset] = value
    return cube, spoiled, points


@pytest.mark.parametrize("value", [1e6, 1e10, -1e20])
@pytest.mark.parametrize("family", [Ridge(), xs.MLP(max_epochs=30)], ids=["ridge", "mlp"])
def test_one_stray_cell_under_a_point_disables_neither_the_model_nor_its_aoa(tmp_path, family, value):
    cube, spoiled, points = with_stray_cell(value, 0)
    clean, model = (quick_fit(layers, points, model=family) for layers in (cube, spoiled))
    assert model.scores.nse.iloc[0] > clean.scores.nse.iloc[0] - 0.08 > 0.5
    model.save(tmp_path)
    for fitted in (model, xs.load_model(tmp_path)):
        assert cube.assign(elevation=cube.elevation + 3000).dsm.aoa(fitted).aoa.sum() == 0
        maps = spoiled.dsm.predict(fitted).compute()
        assert maps.aoa.mean() > 0.85
        assert maps.aoa.sel(y=points.geometry.y[0], x=points.geometry.x[0]) == 0


def test_a_stray_cell_does_not_spread_through_the_windows_around_it():
    cube, spoiled, points = with_stray_cell(1e10, 100)
    model = quick_fit(spoiled, points, model=TINY)
    maps, clean = (layers.dsm.predict(model, probe=False).ensemble_median for layers in (spoiled, cube))
    assert abs(maps - clean).max() < np.ptp(points.soc)


def test_applicability_is_robust_and_leaves_a_long_tail_alone():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dem": rng.normal(400, 80, 200), "area": rng.lognormal(0, 2.5, 200)})
    standardised = (table / table.std()).to_numpy()
    distances = np.linalg.norm(standardised[:, None] - standardised, axis=-1)
    clean = xs.Applicability().fit(table)
    assert clean.mean_distance_ == pytest.approx(distances.sum() / (200 * 199), rel=1e-5)
    spoiled = xs.Applicability().fit(table.assign(dem=table.dem.mask(table.index == 0, 1e6)))
    assert spoiled.threshold_ == pytest.approx(clean.threshold_, rel=0.1)
    assert not spoiled.predict(table.assign(dem=table.dem + 3000)).aoa.any()
