from dataclasses import replace

import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    ExtraTreesRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
    StackingRegressor,
)
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import xsoilcnn as xs
from tests.helpers import (
    STATISTICS,
    TINY,
    assert_map_equals_patches,
    fitted_model,
    forbid_computing,
    make_cube,
    quick_fit,
    with_holes,
)
from xsoilcnn.applicability.assessment import MEASURES
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.learners.registry import configurations
from xsoilcnn.learners.trees import grow_trees
from xsoilcnn.targets.kinds import DEFAULT_BANDS

pytestmark = pytest.mark.usefixtures("only_built_in_models")

FOLDS = xs.SpatialCV(k=3, test_frac=0)
FAMILIES = {
    "rf": xs.RandomForest(20, min_samples_leaf=1),
    "rf on means": xs.RandomForest(10, features="window_mean", windows=5),
    "kernel ridge": xs.KernelRidge(20),
    "mlp": xs.MLP((8, 4), max_epochs=3),
    "pipeline": make_pipeline(StandardScaler(), SVR()),
    "stack": StackingRegressor([("ridge", Ridge()), ("svm", SVR())]),
    "extra trees": ExtraTreesRegressor(5),
    "boosting": xs.Regressor(HistGradientBoostingRegressor(max_iter=5), features="centre"),
}


class Mean(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.mean_ = y.mean()
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_finalised_saved_and_mapped_with_every_band(tmp_path, cube, points, name):
    model = quick_fit(cube, points, model=FAMILIES[name], windows=(3, 7), transform="log", seeds=2)
    model.save(tmp_path / "model")
    loaded = xs.load_model(tmp_path / "model")
    holed = with_holes(cube, 0)
    bands = sorted({*DEFAULT_BANDS, *STATISTICS, *MEASURES, "pi80_cv_plus_level_di_upper"})
    maps = assert_map_equals_patches(holed, loaded, bands, tile_size=13)
    xr.testing.assert_allclose(maps, holed.dsm.predict(model, bands=bands).compute(), rtol=1e-5, atol=1e-5)
    assert maps.ensemble_median.std() > 0.01
    assert loaded.hyperparameters.equals(model.hyperparameters)


@pytest.mark.parametrize("name", ["rf", "mlp", "pipeline"])
def test_every_family_takes_several_targets_with_gaps(cube, points, name):
    points = points.assign(ph=(5 + points.soc / 50).where(np.arange(120) % 2 == 0))
    maps = cube.dsm.predict(quick_fit(cube, points, ["soc", "ph"], model=FAMILIES[name])).compute()
    assert 4.5 < maps.ensemble_median.sel(target="ph").mean() < 6 < maps.ensemble_median.sel(target="soc").mean()


def test_features_are_centre_values_and_means_of_the_cells_that_exist(cube, points):
    samples = with_holes(cube, 2)[["elevation", "ndvi"]].dsm.prepare(points, "soc", windows=(3, 7)).compute()
    raw = samples.patches.values.astype(float)
    table = np.hstack([raw[:, :, 3, 3], np.nanmean(raw[:, :, 2:5, 2:5], axis=(2, 3)), np.nanmean(raw, axis=(2, 3))])
    run = samples.dsm.train(LinearRegression(), resampling=FOLDS, clamp=(None, None))
    expected = cross_val_predict(LinearRegression(), table, samples.soc, cv=run.plan)
    np.testing.assert_allclose(run.predictions.predicted, expected, atol=1e-4)
    assert len(run.scores) == 3, "an estimator without randomness is trained once per fold"


@given(st.sampled_from([30, 300, 5000]), st.integers(3, 12), st.integers(0, 999))
def test_a_tree_splits_as_scikit_learn_does(n, min_leaf, seed):
    rng = np.random.default_rng(seed)
    # scikit-learn never cuts between values that are under 1e-7 apart, and we do.
    continuous = rng.normal(size=(n, 2)).round(5)
    table = np.column_stack([continuous, rng.integers(5, size=n), np.ones(n)]).astype("float32")
    values = table[:, 0] * table[:, 2] + rng.normal(size=n)
    weights = rng.poisson(1, n)
    ours = grow_trees(table, values, [weights], 4, min_leaf, rng)
    theirs = DecisionTreeRegressor(min_samples_leaf=min_leaf, random_state=0).fit(table, values, weights)
    assert len(ours.value) == theirs.tree_.node_count
    np.testing.assert_allclose(ours.predict(table)[weights > 0], theirs.predict(table)[weights > 0], atol=1e-5)
    # Two features can split the training rows alike, and then either may be taken.
    assert np.isclose(ours.predict(table), theirs.predict(table), atol=1e-5).mean() > 0.85


def test_the_forest_agrees_with_scikit_learns(cube, points):
    models = [xs.RandomForest(400), RandomForestRegressor(400, max_features=1 / 3, min_samples_leaf=5)]
    ours, theirs = (cube.dsm.predict(quick_fit(cube, points, model=model)).ensemble_median for model in models)
    assert (ours - theirs).std() < 0.06 * theirs.std()


def test_a_forest_with_broken_arrays_is_refused(cube, points):
    fitted = fitted_model(quick_fit(cube, points, model=xs.RandomForest(3)))
    fitted.final.members[0].arrays["0.left"][0] = 2**31
    with pytest.raises(ValueError, match="do not fit together"):
        cube.dsm.predict(xs.Model(fitted)).compute()


@pytest.mark.field_case(24)
def test_24_a_forest_is_in_a_graph_of_a_thousand_chunks_once(cube, points):
    model = quick_fit(cube, points, model=xs.RandomForest(200, features="centre"))
    with forbid_computing():
        maps = make_cube(100, 160).dsm.predict(model, tile_size=4)
        graph = dict(dask.optimize(maps)[0].__dask_graph__())
    assert maps.di.data.npartitions == 1000
    assert sum(isinstance(getattr(task, "value", task), BandSet) for task in graph.values()) == 1


def test_families_share_one_run(samples):
    run = samples.dsm.train([TINY, FAMILIES["rf"], FAMILIES["mlp"], Ridge()], resampling=FOLDS, n_seeds=2)
    assert sorted(run.summary.family) == ["cnn", "mlp", "rf", "sklearn"]
    assert run.summary.rmse.notna().all()
    assert all(run.out_of_fold(config).fold.equals(run.predictions.fold) for config in run.configs)


def test_manual_grids_are_cartesian_and_reach_into_pipelines(samples):
    grid = {"windows": [(3,), (3, 7)], "gate_type": ["vector_featurewise", "scalar_per_sample"], "dropout": 0.3}
    configs = configurations("cnn", (3, 7), 100, param_grid=grid, fixed={"conv_channels": (4, 4)})
    assert [(c.windows, c.gate_type) for c in configs] == [
        *[((3,), "no_gate_concat"), ((3, 7), "vector_featurewise"), ((3, 7), "scalar_per_sample")]
    ]
    assert {(c.dropout, c.conv_channels) for c in configs} == {(0.3, (4, 4))}
    grid = {"svr__C": np.array([0.1, 10]), "features": ["centre", "window_mean"]}
    run = samples.dsm.train(FAMILIES["pipeline"], param_grid=grid, resampling=FOLDS, race=False)
    assert run.summary.rmse.nunique() == 4
    assert set(run.summary.svr__C) == {0.1, 10}


def test_random_grids_respect_fixed_values_and_the_smallest_fold():
    fixed = {"conv_padding": ["valid"], "windows": [(9,), (3, 9), (15,)], "max_epochs": 7}
    fixed_ok = fixed | {"windows": [(9,), (5, 9), (15,)]}
    configs = configurations("cnn", (5, 9, 15), 100, tune_length=25, fixed=fixed_ok)
    assert len(configs) == 25
    assert {(c.conv_padding, c.max_epochs, c.batch_size) for c in configs} == {("valid", 7, 16)}
    assert len(configurations("rf", (3,), 100, tune_length=99)) == 28
    assert len(configurations(["rf", "mlp"], (3,), 100, tune_length=4)) == 8
    with pytest.raises(ValueError, match="leaves nothing of a window of 3"):
        configurations("cnn", (3, 9, 15), 100, tune_length=25, fixed=fixed)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("cnn", {"fixed": {"dropuot": 0.1}}, "Unknown hyperparameter 'dropuot'. Did you mean 'dropout'"),
        ("cnn", {"param_grid": {"loss_fn": ["mse", "huber"]}}, "loss_fn must be one of"),
        ("cnn", {"fixed": {"dropout": [0.1, 2]}}, "dropout must be"),
        ("rf", {"param_grid": {"mtry": [2]}}, "Unknown hyperparameter 'mtry'"),
        (Ridge(), {"param_grid": {"alhpa": [1]}}, "Did you mean 'alpha'"),
        ("rf", {"metric": "mqi"}, "metric must be one of"),
        (LogisticRegression(), {}, "scikit-learn regressor"),
        (Ridge, {}, "an instance of"),
    ],
)
def test_mistakes_are_refused_before_any_training(samples, model, options, message):
    with forbid_computing(), pytest.raises((ValueError, TypeError), match=message):
        samples.dsm.train(model, **options)


def test_the_registry(samples):
    xs.register_model("ridge", Ridge(), {"alpha": [0.1, 1.0, 10, 100]})
    assert xs.list_models() == ["auto", "cnn", "mlp", "rf", "context_forest", "kernel_ridge", "soilcnn", "ridge"]
    alphas = samples.dsm.train("ridge", tune_length=3, resampling=FOLDS).summary.alpha
    assert alphas.nunique() == 3
    assert alphas["cfg_001"] == 1
    for name, grid, message in [("ridge", None, "overwrite=True"), ("rf", None, "already"), ("a", {"b": [1]}, "'b'")]:
        with pytest.raises(ValueError, match=message):
            xs.register_model(name, Ridge(), grid)


def test_a_foreign_type_is_rebuilt_only_on_trust(tmp_path, cube, points):
    quick_fit(cube, points, model=Mean()).save(tmp_path / "model")
    with pytest.raises(ValueError, match=rf"trusted=\['{__name__}.Mean'\]"):
        xs.load_model(tmp_path / "model")
    loaded = xs.load_model(tmp_path / "model", trusted=[f"{__name__}.Mean"])
    np.testing.assert_allclose(cube.dsm.predict(loaded).ensemble_median, points.soc.mean(), rtol=1e-6)

    with_lambda = quick_fit(cube, points, model=make_pipeline(FunctionTransformer(lambda x: x), Ridge()))
    with pytest.raises(ValueError, match="importable function"):
        with_lambda.save(tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_the_mlp_learns(samples):
    run = samples.dsm.train(replace(FAMILIES["mlp"], hidden=(32,), max_epochs=80), resampling=FOLDS, n_seeds=1)
    assert run.metrics().nse["soc", "cv", "log1p"] > 0.6


def test_a_pipeline_gets_named_columns_in_their_own_units(samples):
    columns = make_column_transformer((FunctionTransformer(np.log), ["elevation"]), ("passthrough", ["geology=20"]))
    run = samples.dsm.train(make_pipeline(columns, LinearRegression()), resampling=FOLDS, clamp=(None, None))
    centre = samples.patches.sel(patch_y=0, patch_x=0).to_pandas()
    table = np.column_stack([np.log(centre.elevation), centre.geology == 20])
    expected = np.expm1(cross_val_predict(LinearRegression(), table, np.log1p(samples.soc), cv=run.plan))
    np.testing.assert_allclose(run.predictions.predicted, expected, rtol=1e-4)
