"""`maps.dsm.validate`, on maps whose values are known at every cell."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.metrics import brier_score_loss, mean_pinball_loss

import xsoilcnn as xs
from tests.helpers import make_cube, make_points

CRS = "EPSG:32633"
SIDE = 20
LAYERS = ["0-5cm", "5-15cm"]


def make_map(**leading):
    rng = np.random.default_rng(0)
    median = rng.normal(10, 2, (*map(len, leading.values()), SIDE, SIDE)).astype("float32")
    dims = (*leading, "y", "x")
    offsets = {"ensemble_median": 0, "pi80_lower": -1, "pi80_upper": 1.5, "q97p5": 2}
    bands = {name: (dims, median + offset) for name, offset in offsets.items()}
    bands["aoa"] = (("y", "x"), (rng.random((SIDE, SIDE)) < 0.7).astype("float32"))
    centres = 100 * (np.arange(SIDE) + 0.5)
    return xr.Dataset(bands, {**leading, "y": 5_002_000 - centres, "x": 500_000 + centres}).rio.write_crs(CRS)


def make_sample(maps, n=60):
    """Points at distinct cells, with the map's values beside a noisy `soc`."""
    rng = np.random.default_rng(1)
    cells = maps.drop_vars("spatial_ref").to_dataframe().reset_index().sample(n, random_state=1).reset_index(drop=True)
    return cells.assign(soc=cells.ensemble_median + rng.normal(0.3, 1, n), zone=rng.choice(["a", "b", "c"], n))


@pytest.fixture
def maps():
    return make_map()


@pytest.fixture
def sample(maps):
    return make_sample(maps)


def test_scores_are_those_of_the_cells_under_the_points(maps, sample):
    table = maps.dsm.validate(sample, "soc", crs=CRS).table.estimate
    parts = {"all": sample, "inside_aoa": sample[sample.aoa == 1], "outside_aoa": sample[sample.aoa == 0]}
    for area, rows in parts.items():
        expected = xs.metrics.score(rows.soc, rows.ensemble_median)
        for metric in ["bias", "mae", "rmse", "nse", "ccc"]:
            assert table["soc", area, "ensemble_median", metric] == pytest.approx(expected[metric])
        interval = xs.coverage(rows.soc, rows.pi80_lower, rows.pi80_upper, 0.8).iloc[0]
        for metric in ["coverage", "mean_width", "interval_score"]:
            assert table["soc", area, "pi80", metric] == pytest.approx(interval[metric])
        assert table["soc", area, "q97p5", "coverage"] == pytest.approx((rows.soc <= rows.q97p5).mean())
        loss = mean_pinball_loss(rows.soc, rows.q97p5, alpha=0.975)
        assert table["soc", area, "q97p5", "pinball_loss"] == pytest.approx(loss)


def test_probabilities_get_a_brier_score(maps, sample):
    chance = maps.ensemble_median / 20
    summary = xr.Dataset({"above_9p5": chance, "below_9p5": 1 - chance}).dsm.validate(sample, "soc", crs=CRS).summary
    expected = brier_score_loss(sample.soc > 9.5, sample.ensemble_median / 20)
    assert summary.estimate.xs("brier_score", level="metric").tolist() == pytest.approx([expected, expected])


def test_areas_and_inclusion_weights_give_the_stratified_estimate(maps, sample):
    areas = pd.Series({"a": 700, "b": 200, "c": 100})
    errors = (sample.ensemble_median - sample.soc).groupby(sample.zone)
    shares = areas / 1000
    expected = [shares @ errors.mean(), (shares**2 @ errors.sem() ** 2) ** 0.5, 60]
    sample["stands_for"] = sample.zone.map(areas / errors.size())
    for weights in [areas, areas.to_dict(), "stands_for"]:
        result = maps.dsm.validate(sample, "soc", crs=CRS, strata="zone", weights=weights)
        assert result.summary.loc["soc", "ensemble_median", "bias"].tolist() == pytest.approx(expected)
        assert result.predictions.weight.groupby(sample.zone).sum().tolist() == pytest.approx(shares.tolist())


def test_copies_of_a_point_in_one_cluster_add_no_certainty(maps, sample):
    once = maps.dsm.validate(sample, "soc", crs=CRS).table
    thrice = pd.concat([sample.assign(site=sample.index)] * 3)
    clustered = maps.dsm.validate(thrice, "soc", crs=CRS, clusters="site", depth=None).table
    np.testing.assert_allclose(clustered.standard_error, once.standard_error, atol=1e-12)


def test_doubts_about_strata_are_warned_of(maps, sample):
    with pytest.warns(xs.XsoilcnnWarning, match="in proportion to their areas"):
        maps.dsm.validate(sample, "soc", crs=CRS, strata="zone")
    with pytest.warns(xs.XsoilcnnWarning, match="'d' have no usable point.*25.0% of the area"):
        maps.dsm.validate(sample, "soc", crs=CRS, strata="zone", weights=dict.fromkeys("abcd", 1))


def test_any_orientation_crs_and_file_gives_the_same(maps, sample, tmp_path):
    expected = maps.dsm.validate(sample, "soc", crs=CRS).table
    places = gpd.points_from_xy(sample.x, sample.y)
    gpd.GeoDataFrame({"SOC": sample.soc}, geometry=places, crs=CRS).to_crs(4326).to_file(tmp_path / "points.gpkg")
    turned = maps.isel(y=slice(None, None, -1), x=slice(None, None, -1)).transpose("x", "y").chunk(7)
    pd.testing.assert_frame_equal(turned.dsm.validate(tmp_path / "points.gpkg", "soc").table, expected)


def test_each_chunk_under_a_point_is_computed_once_and_no_other(maps, sample):
    computed = []

    def record(block, block_id=None):
        computed.append(block_id)
        return block

    median = maps.ensemble_median.chunk(10)
    median = median.copy(data=median.data.map_blocks(record, meta=np.empty((0, 0), "float32")))
    lazy = xr.Dataset({"ensemble_median": median, "q95": median + 2})
    lazy.dsm.validate(sample[sample.x < 501_000], "soc", crs=CRS)
    assert sorted(computed) == [(0, 0), (1, 0)]


def test_points_that_cannot_be_used_are_listed(maps, sample):
    maps.ensemble_median.loc[sample.y[3], sample.x[3]] = np.nan
    sample.loc[0, "x"] = np.nan
    sample.loc[1, "x"] = 400_000
    sample.loc[2, "soc"] = -9999
    result = maps.dsm.validate(sample, "soc", crs=CRS, target_nodata=-9999)
    reasons = ["missing coordinates", "outside the grid", "missing target", "no prediction"]
    assert result.dropped.reason.to_dict() == dict(enumerate(reasons))
    pd.testing.assert_frame_equal(result.table, maps.dsm.validate(sample[4:], "soc", crs=CRS).table)
    for text in [repr(result), result._repr_html_()]:
        assert "outside the grid" in text
        assert "standard_error" in text


def test_targets_and_depths_are_matched_by_name():
    maps = make_map(target=["ph", "soc"], depth=LAYERS).chunk(7)
    sample = make_sample(maps.sel(target="soc"))
    sample["top"] = sample.depth.map({"0-5cm": 0, "5-15cm": 5})
    sample["bottom"] = sample.depth.map({"0-5cm": 5, "5-15cm": 15})
    sample.loc[0, ["top", "bottom"]] = 15, 30
    sample["ph"] = np.linspace(4, 8, 60)
    result = maps.dsm.validate(sample, ["soc", "ph"], crs=CRS)
    assert result.dropped.reason.tolist() == ["depth not in the map"] * 2
    for layer, rows in sample[1:].groupby("depth"):
        expected = pytest.approx(xs.metrics.rmse(rows.soc, rows.ensemble_median))
        assert result.summary.estimate[f"soc_{layer}", "ensemble_median", "rmse"] == expected
        one_layer = maps.dsm.validate(rows, "soc", crs=CRS)
        assert one_layer.summary.estimate[f"soc_{layer}", "ensemble_median", "rmse"] == expected
        selected = maps.sel(depth=layer).dsm.validate(sample, "soc", crs=CRS)
        assert selected.summary.estimate[f"soc_{layer}", "ensemble_median", "rmse"] == expected
    with pytest.raises(ValueError, match="each row needs one"):
        maps.dsm.validate(sample[["x", "y", "soc"]], "soc", crs=CRS)
    with pytest.raises(ValueError, match="the map has no depths"):
        make_map().dsm.validate(sample, "soc", crs=CRS)
    with pytest.raises(ValueError, match=r"maps.sel\(target"):
        maps.dsm.validate(sample.assign(carbon=sample.soc), "carbon", crs=CRS)


def test_dates_take_their_own_step_and_a_place_is_one_draw():
    maps = make_map(time=pd.date_range("2024-05-01", periods=3))
    rows = maps.isel(y=4).drop_vars("spatial_ref").to_dataframe().reset_index()
    rows["soc"] = rows.ensemble_median + np.random.default_rng(0).normal(size=len(rows))
    late = rows[:1].assign(time=pd.Timestamp("2025-01-01"))
    result = maps.dsm.validate(pd.concat([rows, late]), "soc", crs=CRS)
    by_place = (rows.ensemble_median - rows.soc).groupby(rows.x).mean()
    expected = [by_place.mean(), by_place.sem(), 60]
    assert result.summary.loc["soc", "ensemble_median", "bias"].tolist() == pytest.approx(expected)
    assert result.dropped.reason.tolist() == ["date not in the map"]


def test_a_map_from_elsewhere_is_scored_by_its_bands_name(maps, sample):
    other = maps[["ensemble_median"]].rename(ensemble_median="carbon")
    with pytest.raises(ValueError, match="name it with bands="):
        other.dsm.validate(sample, "soc", crs=CRS)
    summary = other.dsm.validate(sample, "soc", crs=CRS, bands="carbon").summary
    assert summary.estimate["soc", "carbon", "mae"] == pytest.approx(xs.metrics.mae(sample.soc, sample.ensemble_median))


def test_lazy_and_stored_maps_score_as_the_models_point_predictions(model, tmp_path):
    cube = make_cube()
    points = make_points(cube)[:30]
    samples = cube.dsm.prepare(points, "soc", windows=model.windows)
    expected = xs.metrics.rmse(samples.soc, model.predict(samples).smeared_mean)
    for store in [None, tmp_path / "map.zarr"]:
        summary = cube.dsm.predict(model, store=store, tile_size=16).dsm.validate(points, "soc").summary
        assert summary.estimate["soc", "smeared_mean", "rmse"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"a": 1}}, "with strata="),
        ({"strata": "zone", "weights": {"a": 1, "b": 2}}, "no area for the strata 'c'"),
        ({"strata": "zone", "weights": {"a": 1, "b": 2, "c": 0}}, "must be positive"),
        ({"strata": "zone", "weights": pd.Series(np.ones(60))}, "name of a column"),
        ({"strata": "gaps", "weights": "soc"}, "every point needs a label"),
        ({"strata": "zones"}, "Did you mean 'zone'"),
        ({"weights": "gaps"}, "must be positive, but row 0"),
        ({"bands": "aoa"}, "has no score"),
        ({"time": "zone"}, "no time dimension"),
        ({"crs": "EPSG:32733"}, "No point is left.*Check crs="),
        ({"x": "east", "y": "north"}, "look swapped"),
    ],
)
def test_bad_arguments_are_refused_with_a_remedy(maps, sample, options, message):
    sample = sample.assign(gaps=[np.nan] + [1] * 59, east=sample.y, north=sample.x)
    with pytest.raises((ValueError, TypeError), match=message):
        maps.dsm.validate(sample, "soc", **{"crs": CRS} | options)
