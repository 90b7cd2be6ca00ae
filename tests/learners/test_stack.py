"""The default model, and the parts that only it has."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import ExtraTreesRegressor

import xsoilcnn as xs
from tests.helpers import (
    UTM,
    assert_map_equals_patches,
    assert_same_map,
    every_cell,
    fitted_model,
    make_cube,
    make_points,
    quick_fit,
    with_holes,
)
from xsoilcnn.learners._torch.layers import window_means
from xsoilcnn.learners._torch.network import RAMP_GAIN, DirectPath
from xsoilcnn.learners.inputs import patch_means
from xsoilcnn.learners.neural import cycle_rates
from xsoilcnn.learners.registry import configurations
from xsoilcnn.learners.trees import grow_trees
from xsoilcnn.training import workflow

QUICK = xs.Stack().changed({"cnn__max_epochs": 4, "forest__n_estimators": 10})
WINDOWS = (3, 9)


def with_trend(points):
    """A regional trend that no predictor explains."""
    east = (points.geometry.x - points.geometry.x.mean()) / points.geometry.x.std()
    return points.assign(soc=points.soc * np.exp(east))


@pytest.fixture(scope="module")
def stack():
    cube = make_cube()
    options = {"resampling": xs.SpatialCV(k=3), "windows": WINDOWS, "transform": "log", "seeds": 2}
    return quick_fit(cube, with_trend(make_points(cube, 200)), model=QUICK, **options)


def test_the_map_equals_the_patches_and_a_saved_stack_gives_it_again(tmp_path, cube, stack):
    assert all(member.info["kriging_weight"][0] > 0.5 for member in fitted_model(stack).final.members)
    assert all(
        member.info["cnn_weight"] == member.info["weights"]["cnn"] for member in fitted_model(stack).final.members
    )
    maps = assert_map_equals_patches(with_holes(cube, 0), stack, tile_size=13)
    stack.save(tmp_path / "model")
    loaded = xs.load_model(tmp_path / "model")
    assert loaded.config == stack.config
    assert_same_map(with_holes(cube, 0).dsm.predict(loaded, bands=list(maps), probe=False).compute(), maps)
    pd.testing.assert_frame_equal(loaded.comparison(), stack.comparison())


def test_points_anywhere_in_a_cell_get_its_pixel_and_pass_the_probe(cube, stack):
    points = every_cell(cube)
    points.geometry = points.translate(40, -40)
    predicted = stack.predict(cube.dsm.prepare(points, "soc", windows=9)).ensemble_median
    np.testing.assert_allclose(predicted, cube.dsm.predict(stack).ensemble_median.values.ravel(), rtol=2e-5)


def test_kriging_follows_the_ground_into_another_crs(cube, stack):
    shifted_crs = "+proj=tmerc +lon_0=15 +k=0.9996 +x_0=700000 +datum=WGS84 +units=m"
    shifted = cube.assign_coords(x=cube.x + 200_000).rio.write_crs(shifted_crs)
    assert_same_map(shifted.dsm.predict(stack).compute(), cube.dsm.predict(stack).compute())
    assert_map_equals_patches(shifted, stack)
    elsewhere = shifted.rio.write_crs(UTM).dsm.predict(stack).ensemble_median.values
    assert np.abs(np.log(elsewhere / cube.dsm.predict(stack).ensemble_median.values)).mean() > 0.1


def test_kriging_is_seamless_across_the_antimeridian():
    cube = make_cube(west=178, north=10, cell=0.1, crs="EPSG:4326")
    model = quick_fit(cube, with_trend(make_points(cube)), model=QUICK, windows=3, transform="log")
    western = cube.assign_coords(x=cube.x - 360)
    assert_same_map(western.dsm.predict(model).compute(), cube.dsm.predict(model).compute())


def test_the_comparison_is_on_the_same_folds_and_shows_what_kriging_earned(cube, stack):
    table = stack.comparison().loc["soc"]
    rows = stack.predictions.query("role == 'cv'")
    assert list(table.index) == ["plain_forest", "cnn", "context_forest", "kernel_ridge", "blend", "stack"]
    assert table.rmse["stack"] == pytest.approx(stack.scores.rmse["soc", "cv", "log"])
    assert table.lower["stack"] < table.difference["stack"] < table.upper["stack"] < 0
    assert stack.comparison("blend").upper["soc", "stack"] < 0

    samples = cube.dsm.prepare(with_trend(make_points(cube, 200)), "soc", windows=WINDOWS, transform="log")
    forest = xs.RandomForest(200, features="centre")
    run = samples.dsm.train(forest, resampling=xs.SpatialCV(k=3, test_frac=0), n_seeds=1)
    np.testing.assert_allclose(rows.by_plain_forest, run.predictions.predicted, rtol=1e-5)
    assert "plain forest" in repr(stack)
    assert "context_forest" in stack.report()
    assert "context_forest" in stack._repr_html_()


def test_a_folds_own_targets_change_none_of_its_predictions(tmp_path, cube, points):
    def out_of_fold(points, **options):
        samples = cube.dsm.prepare(points, "soc", windows=3)
        run = samples.dsm.train(QUICK, resampling=xs.SpatialCV(k=3, test_frac=0), n_seeds=1, **options)
        return run.finalize(1).predictions

    before = out_of_fold(with_trend(points), output_dir=tmp_path)
    pd.testing.assert_frame_equal(out_of_fold(with_trend(points), output_dir=tmp_path), before)
    scored = (before.fold == 0).to_numpy()
    after = out_of_fold(with_trend(points).assign(soc=lambda table: table.soc.mask(scored, 750.0)))
    columns = ["predicted", "by_cnn", "by_context_forest", "by_plain_forest"]
    pd.testing.assert_frame_equal(after[scored][columns], before[scored][columns])
    assert (after.predicted != before.predicted)[~scored].all()


def test_without_kriging_a_prediction_does_not_depend_on_the_place(cube, points):
    model = quick_fit(cube, with_trend(points), model=QUICK.changed({"kriging": False}), windows=3)
    moved = cube.assign_coords(x=cube.x + 900).dsm.predict(model, bands="ensemble_median", probe=False)
    assert_same_map(moved, cube.dsm.predict(model, bands="ensemble_median"), 0, 0)


def test_several_targets_with_gaps_tables_and_very_few_rows(cube, points):
    points = points.assign(ph=np.where(np.arange(len(points)) % 3, np.nan, 9 - np.log(points.soc)))
    maps = cube.dsm.predict(quick_fit(cube, points, ["soc", "ph"], model=QUICK, windows=3)).ensemble_median
    assert np.corrcoef(maps.values.reshape(2, -1))[0, 1] < -0.7
    table = pd.DataFrame({"x": np.arange(24) * 1e3, "y": 0.0, "a": np.arange(24) % 7}).assign(soc=lambda t: 1.0 + t.a)
    samples = xs.from_table(table, "soc", ["a"], crs=UTM)
    assert samples.dsm.train("auto", resampling=xs.SpatialCV(k=2, test_frac=0), n_seeds=1).summary.nse.item() > 0.4


def test_of_many_predictors_the_useful_ones_are_kept(cube, points):
    rng = np.random.default_rng(0)
    noisy = cube.assign({f"noise{n}": (cube.ndvi.dims, rng.normal(size=cube.ndvi.shape)) for n in range(12)})
    model = quick_fit(noisy, points, model=QUICK.changed({"max_channels": 3}), windows=3, seeds=2)
    final = fitted_model(model).final
    first, second = ([final.encoding.channel_names[c] for c in member.arrays["kept"]] for member in final.members)
    assert first == second
    assert {"ndvi", "geology=20"} < set(first)
    assert_map_equals_patches(with_holes(noisy, 0), model)
    assert (model.importance(draws=1).table.importance == 0).sum() >= 11


def test_importance_works_for_the_stack(stack):
    assert stack.importance(draws=2).table.index[0] == "ndvi"
    shap = stack.importance("shap", max_rows=10, max_draws=4)
    np.testing.assert_allclose(shap.values.sum(axis=1), shap.predictions.diff(axis=1).reference * -1, atol=1e-4)
    assert stack.importance("refit", seeds=1).table.index[0] == "ndvi"


def test_fit_takes_the_stack_and_windows_that_fit_in_memory(monkeypatch, cube, points):
    def windows(**options):
        brief = {"resampling": xs.SpatialCV(k=2, test_frac=0), "n_seeds": 1, "seeds": 1}
        return cube.dsm.fit(points, "soc", **brief, fixed={"cnn__max_epochs": 1}, **options).config.forest.windows

    assert windows() == (3, 9, 31)
    assert windows(edge="strict") == (3, 9)
    monkeypatch.setattr(workflow, "MAX_PATCH_VALUES", 120 * 3 * 16**2)
    assert windows() == (3, 9, 15)


def test_bad_stacks(model):
    with pytest.raises(TypeError, match=r"cnn must be an xs.CNN"):
        xs.Stack(cnn="cnn")
    with pytest.raises(ValueError, match="Unknown hyperparameter 'dropout'"):
        xs.Stack().changed({"dropout": 0.1})
    with pytest.raises(ValueError, match="no members to compare"):
        model.comparison()


def test_random_cuts_do_as_well_as_scikit_learns():
    rng = np.random.default_rng(0)
    table = np.column_stack([rng.normal(size=(1600, 5)), rng.integers(2, size=1600), np.ones(1600)]).astype("float32")
    signal = np.sin(2 * table[:, 0]) + table[:, 1] * table[:, 5]
    values = (signal + rng.normal(0, 0.3, 1600))[:800]
    ours = grow_trees(table[:800], values, [np.ones(800)] * 100, 3, 3, rng, random_cuts=True)
    theirs = ExtraTreesRegressor(100, max_features=3, min_samples_leaf=3, random_state=0).fit(table[:800], values)
    errors = [np.std(model.predict(table[800:]) - signal[800:]) for model in (ours, theirs)]
    assert errors[0] < 1.08 * errors[1]
    assert len(ours.value) == pytest.approx(sum(tree.tree_.node_count for tree in theirs), rel=0.15)


def test_window_means_with_gradients_equal_the_kernels():
    rng = np.random.default_rng(0)
    patches = (rng.normal(size=(5, 9, 9, 4)) * (rng.random((5, 9, 9, 4)) > 0.3)).astype("float32")
    means = window_means(torch.from_numpy(patches).permute(0, 3, 1, 2), (1, 3, 7))
    np.testing.assert_allclose(means, patch_means(patches, (1, 3, 7)), atol=1e-6)


def test_ramps_add_up_to_the_rank_and_level_off():
    values = np.random.default_rng(0).lognormal(3, 1, (2000, 1)).astype("float32")
    context = DirectPath((1,), 1, 1, bins=8, dropout=0, size=2)
    context.fit_ramps(values, np.array([True]))
    probes = np.float32([*np.quantile(values, [0, 0.25, 0.5, 1]), 1e9])[:, None]
    ranks = context.inputs(torch.from_numpy(probes)).sum(1).numpy() / RAMP_GAIN / 8
    np.testing.assert_allclose(ranks - ranks[0], [0, 0.25, 0.5, 1, 1], atol=1e-3)


@pytest.mark.parametrize("cycle_epochs", [None, 2])
def test_zero_sum_kernels_stay_so(cube, points, cycle_epochs):
    config = xs.CNN((5,), (4, 4), zero_sum_kernels=True, cycle_epochs=cycle_epochs, max_epochs=3)
    arrays = fitted_model(quick_fit(cube, points, model=config)).final.members[0].arrays
    first, second = (np.abs(arrays[f"branches.0.blocks.{n}.main.0.weight"].sum((2, 3))).max() for n in (0, 1))
    assert first < 1e-6 < 0.01 < second


def test_a_cycle_rises_and_falls_within_max_epochs():
    rates = cycle_rates(xs.CNN(cycle_epochs=8, base_lr=0.01), 25)
    assert rates.shape == (8, 25)
    assert (rates.argmax(), rates.max()) == (30, pytest.approx(0.01, rel=0.01))
    assert max(rates[0, 0], rates[-1, -1]) < 2e-4
    assert cycle_rates(xs.CNN(cycle_epochs=8), 4).size == 120
    assert len(cycle_rates(xs.CNN(cycle_epochs=8, max_epochs=2), 4)) == 2


@pytest.mark.parametrize("value", [255, -3000])
def test_an_extreme_cell_leaves_its_neighbours_in_the_range_of_the_data(value):
    cube, profiles = xs.example_landscape(48, 200)
    cube.ndvi[20, 20] = value
    model = quick_fit(cube, profiles, "soc_stock", model="cnn", transform="log")
    cube.ndvi[40, 40] = cube.elevation[8, 8] = 1000 * value
    median = cube.dsm.predict(model, probe=False).ensemble_median
    assert profiles.soc_stock.min() / 2 < median.min() < median.max() < 2 * profiles.soc_stock.max()
    assert model.scores.nse["soc_stock", "cv", "log"] > 0.5


def test_a_search_round_the_cnn_stays_small():
    grid = configurations("cnn", (3, 9, 31), 1000, tune_length=20)
    assert len(grid) == 20
    assert max(config.n_parameters(15) for config in grid) < 300_000


def test_the_cnn_clearly_beats_a_centre_forest_where_position_matters():
    cube, profiles = xs.example_landscape()
    samples = cube.dsm.prepare(profiles, "soc_stock", windows=(3, 9, 31), transform="log")
    run = samples.dsm.train(["cnn", xs.RandomForest(200, features="centre")], tune_length=1, n_seeds=1)
    cnn, forest = (np.log(run.out_of_fold(config)[["observed", "predicted"]]) for config in run.configs)
    errors = [xs.metrics.rmse(rows.observed, rows.predicted) for rows in (cnn, forest)]
    assert errors[0] < 0.85 * errors[1]
