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
from tests.helpers import TINY, UTM, assert_same_map, every_cell, make_cube, make_points, on_grid, quick_fit, write_tif

RAMP = np.linspace(0, 30, 400).reshape(20, 20)
SEA = RAMP < 6


@pytest.mark.parametrize("code", [-9999, 9999, -999, -32768, 32767, 65535, -99999, 1e20])
def test_a_sea_far_from_the_points_is_neither_mapped_nor_summed(cube, code):
    model = quick_fit(cube, make_points(cube.isel(x=slice(16, None))), model=Ridge(), units="t/ha")
    is_sea = cube.x < cube.x[10]
    coded, clean = (cube.assign(ndvi=cube.ndvi.where(~is_sea, fill)) for fill in (code, np.nan))
    maps = coded.dsm.predict(model, tile_size=8)
    expected = clean.dsm.predict(model)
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


def read_for_a_model(cube, **options):
    """Every cell as `prepare` reads it."""
    samples = cube.dsm.prepare(every_cell(cube), "soc", windows=1, **options)
    values = np.full(SEA.shape, np.nan)
    values[samples.grid_row, samples.grid_column] = samples.patches.values[:, 0, 0, 0]
    return values


@pytest.mark.parametrize(
    ("code", "dtype", "land"),
    [
        (255, "uint8", 6 * RAMP),
        (-99, "int16", 4 * RAMP - 60),
        (999, "float32", 25 * RAMP),
        (9999, "float32", 1000 * RAMP),
        *((code, "float32", RAMP) for code in (-9999.9, -99.99, -9998, -1000, -32766, -9999999, -1e10, -9.99e8)),
    ],
)
def test_a_code_that_may_be_a_measurement_is_refused_until_it_is_settled(code, dtype, land):
    cube = on_grid({"a": np.where(SEA, code, land).astype(dtype)})
    shifted = cube.assign_coords(x=cube.x + 30)
    for unsettled in (cube, xs.open_predictors(cube), xs.open_predictors(cube, like=shifted)):
        with pytest.raises(ValueError, match=r"'a' holds.*nodata=\{'a': -?\d.*nodata=\{'a': False\}") as caught:
            read_for_a_model(unsettled)
    advised = float(str(caught.value).split("{'a': ")[1].partition("}")[0])
    np.testing.assert_array_equal(np.isnan(read_for_a_model(xs.open_predictors(cube, nodata=advised))), SEA)
    np.testing.assert_array_equal(read_for_a_model(xs.open_predictors(cube, nodata=False)), cube.a.astype("float32"))


def test_one_code_hides_no_other_and_both_can_be_named():
    values = np.where(SEA, -99, RAMP)
    values[-1, -2:] = -9999, -3.4e38
    with pytest.raises(ValueError, match="holds -99,"):
        read_for_a_model(on_grid({"a": values}))
    assert np.isnan(read_for_a_model(xs.open_predictors(on_grid({"a": values}), nodata=[-99, -9999]))).sum() == 82


def test_a_model_settles_what_it_was_told_and_judges_every_tile_alike(cube, points):
    cube["ndvi"] = cube.ndvi.where(cube.x > cube.x[3], -99)
    cube["elevation"] = -2 * cube.elevation
    cube.elevation[10:20, 10:20] = np.nan
    for options, opened in [({}, xs.open_predictors(cube, nodata={"ndvi": -99})), ({"na_below": {"ndvi": -50}}, cube)]:
        model = quick_fit(opened, points, model=Ridge(), **options)
        edited = cube.copy(deep=True)
        edited.elevation[14, 14:16] = -999
        maps = xs.open_predictors(cube).dsm.predict(model).compute()
        assert maps.di[:, :4].isnull().all()
        assert edited.dsm.predict(model, tile_size=4).di[14, 14:16].notnull().all()


def test_classes_that_are_declared_only_to_prepare_keep_their_codes():
    rock = np.choose((RAMP // 8).astype(int), [9999, 255, 999, 1])
    np.testing.assert_array_equal(
        read_for_a_model(xs.open_predictors(on_grid({"rock": rock})), categorical="rock"), rock
    )


def test_a_copy_does_not_turn_a_packed_code_into_a_value(tmp_path):
    cube = on_grid({"a": np.where(SEA, -9999, 100 * RAMP).astype("int16")})
    cube.a.attrs["scale_factor"] = 0.01
    np.testing.assert_array_equal(cube.dsm.convert(tmp_path / "cube.zarr").a.isnull(), SEA)
    np.testing.assert_array_equal(xs.open_predictors(cube.dsm.to_cog(tmp_path / "cogs")).a.isnull(), SEA)


def test_a_stray_cell_counts_once_however_many_rows_lie_in_it():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dem": np.r_[rng.normal(400, 80, 57), [1e6] * 3, 3e7], "ndvi": rng.random(61)})
    assert not xs.Applicability().fit(table).predict(table.assign(dem=table.dem + 3000)).aoa.any()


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
    with pytest.raises(ValueError, match="holds -9999 and 999.*target_nodata=False, or name only the codes"):
        xs.from_table(table, "soc", "slope", crs=UTM)
    assert xs.from_table(table, "soc", "slope", crs=UTM, target_nodata=-9999).soc.max() == 999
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


@pytest.mark.parametrize("value", [1e6, 1e10, -1e18])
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
