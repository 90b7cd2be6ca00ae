"""SHAP maps."""

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression

import xsoilcnn as xs
from tests.helpers import CELL, NORTH, WEST, fitted_model, make_cube, make_points, quick_fit
from tests.known_models import coastal_network, formula_model, trend


@pytest.fixture(scope="module")
def coastal():
    cube, samples, model = coastal_network()
    cube = cube.isel(y=slice(14), x=slice(17))

    def explain(cube, **options):
        return cube.dsm.explain(model, samples=samples, probe=False, max_draws=6, **options)

    return cube, explain, explain(cube).compute()


def test_layers_of_a_linear_model(cube, points):
    rows, columns = (cube.indexes[axis].get_indexer(getattr(points.geometry, axis)) for axis in "yx")
    terms = xr.Dataset(
        {"elevation": cube.elevation / 100, "ndvi": 20 * cube.ndvi, "geology": 2.0 * (cube.geology == 20)}
    )
    terms = terms.to_dataarray().values
    points["soc"] = terms.sum(axis=0)[rows, columns]
    model = quick_fit(cube, points, model=LinearRegression(), windows=1)
    expected = terms - terms[:, rows, columns].mean(axis=1)[:, None, None]
    maps = cube.dsm.explain(model, max_draws=len(points), stride=3).compute()
    np.testing.assert_allclose(maps.shap, expected[:, 1::3, 1::3], atol=1e-4)
    np.testing.assert_array_equal(maps.dominant, np.abs(expected).argmax(axis=0)[1::3, 1::3])
    assert maps.dominant.flag_meanings == "elevation ndvi geology"
    few = cube.dsm.explain(model, max_draws=16, stride=3, groups={"cover": ["ndvi"]}).compute()
    assert few["variable"].values.tolist() == ["elevation", "cover", "geology"]
    assert (np.abs(few.shap - maps.shap.values) < few.shap_se).all()


def test_layers_add_up_to_the_maps_own_prediction_up_to_gaps(coastal):
    cube, _, maps = coastal
    mapped = cube.dsm.predict(coastal_network()[2], bands=["ensemble_median"], probe=False).ensemble_median
    assert mapped.isnull().any()
    np.testing.assert_allclose(maps.prediction, mapped, atol=1e-5)
    np.testing.assert_allclose(maps.shap.sum("variable", skipna=False) + maps.reference, maps.modelled, atol=1e-5)


@settings(max_examples=6)
@given(st.integers(1, 4), st.integers(5, 12), st.integers(0, 6), st.integers(0, 8), st.sampled_from([1, -1]))
def test_no_stride_tile_extent_or_direction_changes_a_value(coastal, stride, tile, top, left, step):
    cube, explain, whole = coastal
    extent = WEST + left * CELL, NORTH - 13 * CELL, WEST + 16 * CELL, NORTH - top * CELL
    part = explain(cube.isel(y=slice(None, None, step)), stride=stride, tile_size=tile, extent=extent).compute()
    expected = whole.sel(x=part.x, y=part.y)
    for name in ("shap", "shap_se", "reference", "prediction"):
        np.testing.assert_allclose(part[name], expected[name], atol=2e-5)
    assert part.x.size == len([column for column in range(left, 16) if column % stride == stride // 2])
    np.testing.assert_allclose(rasterio.transform.xy(part.rio.transform(), 0, 0), (part.x[0], part.y[0]))
    assert part.rio.transform().a == stride * CELL


def test_cells_keep_their_coordinates():
    cube, model = formula_model()
    maps = cube.dsm.explain(model, stride=5, tile_size=11, max_draws=8).compute()
    places = np.column_stack([np.ravel(axis) for axis in np.meshgrid(maps.x, maps.y)])
    assert np.ptp((maps.reference - trend(places).reshape(maps.reference.shape)).values[:, :-1]) < 1e-4


def test_the_cube_is_read_only_on_demand_and_then_probed(model, cube):
    def unreadable(block):
        raise OSError("read")

    lazy = cube.chunk()
    ndvi = lazy.ndvi.data
    lazy["ndvi"] = lazy.ndvi.copy(data=ndvi.map_blocks(unreadable, meta=ndvi._meta))
    maps = lazy.dsm.explain(model, max_draws=2)
    with pytest.raises(OSError, match="read"):
        maps.compute()
    with pytest.raises(ValueError, match="not the cube that the model was trained on"):
        cube.assign(ndvi=cube.ndvi * 100).dsm.explain(model, max_draws=2).compute()


def test_times_are_kept_and_layers_are_exported(tmp_path):
    cube = make_cube()
    model = quick_fit(cube, make_points(cube), model=xs.RandomForest(5), windows=3)
    times = pd.Index(pd.to_datetime(["2020-01-01", "2021-01-01"]), name="time")
    dated = cube.assign(ndvi=xr.concat([cube.ndvi, cube.ndvi + 0.2], times))
    options = {"stride": 6, "max_draws": 4, "probe": False}
    maps = dated.dsm.explain(model, **options).compute()
    single = cube.dsm.explain(model, **options)
    np.testing.assert_allclose(maps.shap.sel(time="2020-01-01"), single.shap)
    assert maps.shap.sel(variable="ndvi").diff("time").mean() > 0
    single.dsm.to_cog(tmp_path)
    with rasterio.open(tmp_path / "shap.tif") as raster:
        assert raster.descriptions == ("shap elevation", "shap ndvi", "shap geology")
        assert raster.res == (600, 600) and raster.xy(0, 0) == (cube.x[3], cube.y[3])
    with pytest.raises(ValueError, match="select one"):
        xs.plot_explanation(maps)


def test_bad_requests(model, cube):
    with pytest.raises(TypeError, match="Permutation has no map"):
        cube.dsm.explain(model, "permutation")
    with pytest.raises(ValueError, match="stride=99 leaves none"):
        cube.dsm.explain(model, stride=99)
    with pytest.raises(ValueError, match="Pass samples="):
        cube.dsm.explain(xs.Model(fitted_model(model)))
