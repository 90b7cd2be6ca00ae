"""A model's weights, on soils whose drivers are known."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.ndimage import gaussian_filter, uniform_filter
from scipy.stats import rankdata
from sklearn.linear_model import Ridge

import xsoilcnn as xs
from tests.helpers import UTM, on_grid, points_in_cells, quick_fit
from xsoilcnn.applicability import dissimilarity
from xsoilcnn.training import predictor_weights

SIDE = 60


def field(rng, reach=2):
    values = gaussian_filter(rng.normal(size=(SIDE, SIDE)), reach)
    return ((values - values.mean()) / values.std()).astype("float32")


def fit_on_cells(cube, soil, cells, **options):
    rows, columns = np.divmod(cells, SIDE)
    points = points_in_cells(cube, rows, columns, soc=soil[rows, columns])
    return quick_fit(cube, points, **{"model": Ridge(), "windows": 3} | options)


def random_table(names, n_rows=400):
    rng = np.random.default_rng(0)
    columns = ["x", "y", "noise", *names]
    return pd.DataFrame(rng.normal(size=(n_rows, len(columns))), columns=columns)


def fit_table(table, predictors, target="ph", **options):
    placed = table.assign(x=500_000 + 1000 * table.x, y=5_000_000 + 1000 * table.y)
    samples = xs.from_table(placed, target, list(predictors), crs=UTM, **options)
    return samples.dsm.train(Ridge(), resampling=xs.SpatialCV(k=3, test_frac=0)).finalize()


@pytest.mark.parametrize("n_idle", [0, 11, 40])
def test_idle_layers_do_not_hide_a_driver_beyond_its_sampled_range(n_idle):
    rng = np.random.default_rng(n_idle)
    driver = np.linspace(0, 4, SIDE) + 0.2 * field(rng)
    cube = on_grid({"driver": driver} | {f"idle{i}": field(rng) for i in range(n_idle)})
    soil = 10 + 2 * driver + rng.normal(0, 0.3, driver.shape)
    model = fit_on_cells(cube, soil, rng.choice(np.flatnonzero(driver < 2.5), 250, replace=False))
    aoa = cube.dsm.aoa(model).aoa.values
    assert aoa[driver > 3].mean() < 0.1
    assert aoa[driver < 2.5].mean() > 0.9
    if n_idle:
        assert cube.dsm.aoa(model.applicability("equal")).aoa.values[driver > 3].mean() > 0.5


def test_weights_follow_the_effects_whatever_the_units():
    table = random_table("abc", 1500)
    table["ph"] = 2 * table.a + table.b + 0.3 * table.noise
    weights = fit_table(table.assign(b=1000 * table.b), "abc").applicability().weights_
    assert weights.to_dict() == pytest.approx({"a": 1, "b": 0.5, "c": 0}, abs=0.08)


def test_near_copies_share_one_importance():
    copies = [f"copy{i}" for i in range(8)]
    table = random_table(["a", "b", *copies], 1000)
    table[copies] = 0.05 * table[copies] + table[["a"]].to_numpy()
    table["ph"] = table.a + table.b + 0.3 * table.noise
    weights = fit_table(table, ["b", *copies]).applicability().weights_
    assert np.linalg.norm(weights[copies]) == pytest.approx(weights.b, rel=0.2)


def test_a_layer_that_matters_only_through_its_window_has_weight():
    rng = np.random.default_rng(0)
    cube = on_grid({name: rng.normal(size=(SIDE, SIDE)).astype("float32") for name in ["rough", "own", "idle"]})
    surroundings = 9 * uniform_filter(cube.rough.values, 3) - cube.rough.values
    soil = 20 + surroundings / np.sqrt(8) + cube.own.values
    model = fit_on_cells(cube, soil, rng.choice(SIDE**2, 400, replace=False), model=xs.RandomForest(3))
    weights = model.applicability().weights_
    assert weights.rough > 0.7
    assert weights.idle < 0.15


def test_layers_that_only_tell_the_cluster_do_not_take_the_weight():
    rng = np.random.default_rng(0)
    idle = [f"idle{i}" for i in range(6)]
    cluster = np.arange(400) % 20
    by_cluster = random_table(idle, 20).iloc[cluster].reset_index(drop=True)
    table = by_cluster + 0.005 * rng.normal(size=by_cluster.shape)
    table["driver"] = rng.normal(size=400)
    table["ph"] = table.driver + by_cluster.noise
    weights = fit_table(table, ["driver", *idle]).applicability().weights_
    assert weights.driver == 1
    assert np.linalg.norm(weights[idle]) < 0.6


def test_a_target_that_nothing_explains_keeps_nearly_equal_weights():
    table = random_table("abcdefgh")
    for seed in range(5):
        noise = np.random.default_rng(seed + 1).normal(size=len(table))
        assert fit_table(table.assign(ph=noise), "abcdefgh").applicability().weights_.min() > 0.5


def test_each_target_that_can_be_explained_has_an_equal_say():
    table = random_table("abc")
    table = table.assign(ph=table.a, cec=(1000 * table.b).where(table.index % 2 == 0), salt=table.noise)
    weights = fit_table(table, "abc", ["ph", "cec", "salt"]).applicability().weights_
    assert weights.to_dict() == pytest.approx({"a": 1, "b": 1, "c": 0}, abs=0.1)


def test_a_class_map_gains_no_weight_by_its_number_of_classes():
    table = random_table("a", 1000)
    table["rock"] = table.index % 8
    table["ph"] = table.a + np.where(table.rock < 4, 1, -1)
    weights = fit_table(table, ["a", "rock"], categorical="rock").applicability().weights_
    assert weights.rock * np.sqrt(8) == pytest.approx(weights.a, rel=0.3)


def test_classes_as_the_only_driver_leave_a_threshold():
    table = random_table("a")
    table["rock"] = table.index % 3
    applicability = fit_table(table.assign(ph=1.0 * table.rock), ["a", "rock"], categorical="rock").applicability()
    assert applicability.threshold_ > 0
    assert applicability.predict(table.assign(a=table.noise)).aoa.mean() > 0.85


def test_an_unseen_class_is_outside_unless_the_user_ignores_its_layer():
    table = random_table("a")
    table["rock"] = table.index % 3
    model = fit_table(table.assign(ph=table.a.round(1)), ["a", "rock"], categorical="rock")
    new = table.assign(rock=7)
    assert model.applicability().weights_.rock == 0
    assert model.applicability().predict(new).aoa.max() == 0
    assert model.applicability({"a": 1, "rock": 0}).predict(new).aoa.min() == 1


def test_an_extreme_value_is_outside_even_in_a_layer_without_weight():
    table = random_table("ab")
    model = fit_table(table.assign(ph=table.a.round(1)), "ab")
    applicability = model.applicability()
    assert applicability.weights_.b == 0
    new = pd.DataFrame({"a": table.a[0], "b": table.b.max() + np.ptp(table.b) * np.array([2.9, 3.1, -4.1])})
    result = applicability.predict(new, bands=["aoa", "di_predictor"])
    assert result.aoa.tolist() == [1, 0, 0]
    assert result.di_predictor[1] == "b"
    assert model.applicability({"a": 1, "b": 0}).predict(new).aoa.all()


def test_the_search_skips_channels_without_weight(monkeypatch):
    widths = []

    class Search(dissimilarity.NeighbourSearch):
        def query(self, queries, **options):
            widths.append(queries.shape[1])
            return super().query(queries, **options)

    monkeypatch.setattr(dissimilarity, "NeighbourSearch", Search)
    table = random_table("ab", 30)
    applicability = xs.Applicability([0, 0, 1, 0, 2]).fit(table)
    result = applicability.predict(table.assign(x=99, b=9), bands=["di_predictor"])
    assert set(result.di_predictor) == {"b"}
    assert set(widths) == {2}


def test_a_saved_model_keeps_its_weights(cube, model, tmp_path):
    model.save(tmp_path / "model")
    loaded = xs.load_model(tmp_path / "model")
    weights = loaded.applicability().weights_
    assert weights.ndvi > 2 * weights.elevation
    xr.testing.assert_equal(cube.dsm.aoa(loaded), cube.dsm.aoa(model))
    with pytest.raises(ValueError, match="must be 'equal'"):
        model.applicability("importance")


def test_ranks_equal_scipy():
    values = np.random.default_rng(0).integers(9, size=50)
    np.testing.assert_allclose(predictor_weights._centred_ranks(values), (rankdata(values) - 25.5) / 50, atol=1e-12)
