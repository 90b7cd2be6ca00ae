"""Stacks of other members than the default ones."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import xsoilcnn as xs
from tests.helpers import (
    TINY,
    assert_map_equals_patches,
    assert_same_map,
    fitted_model,
    make_cube,
    make_points,
    quick_fit,
    with_holes,
)

FOREST = xs.ContextForest(5)
TRIO = xs.Stack(members={"ridge": Ridge(), "cnn": TINY, "forest": FOREST}, inner_folds=2)
FOLDS = xs.SpatialCV(k=2, test_frac=0)
OPTIONS = {"windows": (3, 7, 9), "transform": "log"}


class Constant(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.value_ = y.mean() + 1
        return self

    def predict(self, X):
        return np.full(len(X), self.value_)


@pytest.fixture(scope="module")
def trio():
    cube = make_cube()
    return quick_fit(cube, make_points(cube), model=TRIO, seeds=2, **OPTIONS)


def weights_of(model):
    return fitted_model(model).final.members[0].info["weights"]


def test_the_map_equals_the_patches_and_a_saved_stack_gives_it_again(tmp_path, cube, trio):
    holed = with_holes(cube, 0)
    maps = assert_map_equals_patches(holed, trio, tile_size=13)
    trio.save(tmp_path / "model")
    loaded = xs.load_model(tmp_path / "model")
    assert list(loaded.config.members) == ["ridge", "cnn", "forest"]
    assert loaded.config.digest == trio.config.digest
    assert repr(loaded) == repr(trio)
    assert_same_map(holed.dsm.predict(loaded, bands=list(maps), probe=False).compute(), maps)


def test_a_seed_is_the_weighted_mean_of_each_members_fold_models(cube, points):
    members = {"ridge": Ridge(), "strong": Ridge(300)}
    stack = xs.Stack(members={name: xs.Regressor(ridge, features="centre") for name, ridge in members.items()})
    model = quick_fit(cube, points, model=stack.changed({"kriging": False}), clamp=(None, None), **OPTIONS)
    samples = cube.dsm.prepare(points, "soc", **OPTIONS)
    final = fitted_model(model).final
    table = final.encoding.encode_table(samples.patches.values[:, :, 4, 4])
    seed = final.members[0]
    expected = 0
    for name in members:
        by_fold = [seed.part(part).estimators[0].predict(table) for part in (name, f"{name}/1", f"{name}/2")]
        assert np.std(by_fold, axis=0).min() > 0
        expected += weights_of(model)[name][0] * np.mean(by_fold, axis=0)
    np.testing.assert_allclose(np.log(model.predict(samples).ensemble_median), expected, atol=1e-4)


def test_each_inner_fold_trains_a_member_once_and_keeps_the_rows_of_a_place_together(monkeypatch, cube, points):
    training_places = []
    fit = xs.ContextForest.fit

    def recording_fit(self, patches, *arguments):
        training_places.append(pd.Series(map(tuple, patches.coordinates)).value_counts())
        return fit(self, patches, *arguments)

    monkeypatch.setattr(xs.ContextForest, "fit", recording_fit)
    samples = cube.dsm.prepare(pd.concat([points] * 2, ignore_index=True), "soc", windows=3)
    samples.dsm.train(xs.Stack(members={"forest": FOREST}), resampling=xs.HoldoutCV(test_frac=0), n_seeds=1)
    counts = pd.concat(training_places, axis=1)
    assert counts.shape[1] == 3
    assert (counts.notna().sum(axis=1) == 2).all()
    assert (counts.nunique(axis=1) == 1).all()


def test_the_report_names_every_member(trio):
    assert list(trio.comparison().loc["soc"].index) == ["plain_forest", "ridge", "cnn", "forest", "blend", "stack"]
    assert trio.comparison("ridge").difference["soc", "ridge"] == 0
    ridge_weight = np.mean([member.info["weights"]["ridge"] for member in fitted_model(trio).final.members])
    assert f"ridge {ridge_weight:.2f}, cnn " in repr(trio)
    assert "| ridge |" in trio.report()
    assert trio.hyperparameters.value["ridge__alpha"] == "1"


def test_importance_works_and_its_short_cut_changes_nothing(trio):
    assert trio.importance(draws=2).table.index[0] == "ndvi"
    assert trio.importance("refit", seeds=1).table.index[0] == "ndvi"
    shap = trio.importance("shap", max_rows=5, max_draws=2)
    np.testing.assert_allclose(shap.values.sum(axis=1), -shap.predictions.diff(axis=1).reference, atol=1e-4)

    final = fitted_model(trio).final
    inspector = final.learner.inspector()(final.learner, final.members, final.engine, final.encoding, 1, 0)
    cells = np.random.default_rng(0).normal(size=(4, 9, 9, 5)).astype("float32")
    places = np.zeros((4, 2))
    assert inspector.reads == (7, (1, 3, 7, 9))
    condensed = inspector.condensed(cells)
    np.testing.assert_allclose(inspector.predict_condensed(condensed, places), inspector.predict(cells, places), 1e-5)


@pytest.mark.parametrize("tuned", [Ridge(), xs.RandomForest(5)], ids=["with an estimator", "without"])
def test_a_search_reaches_into_members_and_resumes(monkeypatch, tmp_path, samples, tuned):
    stack = xs.Stack(members={"tuned": tuned, "forest": FOREST}, inner_folds=2)
    grid = {"tuned__features": ["centre", "window_mean"]}

    def train():
        return samples.dsm.train(stack, param_grid=grid, resampling=FOLDS, n_seeds=1, output_dir=tmp_path)

    first = train()
    assert set(first.summary.tuned__features) == {("centre",), ("window_mean",)}
    assert first.summary.rmse.nunique() == 2
    with monkeypatch.context() as patch:
        patch.setattr(xs.Stack, "fit", None)
        resumed = train()
    pd.testing.assert_frame_equal(resumed.predictions, first.predictions)
    model = first.finalize(seeds=1)
    again = resumed.finalize(seeds=1)
    pd.testing.assert_frame_equal(again.predictions, model.predictions)
    assert_same_map(again.predict(samples), model.predict(samples), 0, 0)


def test_a_run_stores_a_stack_whose_parameters_are_not_json(tmp_path, samples):
    stack = xs.Stack(members={"pipeline": make_pipeline(FunctionTransformer(np.cbrt), Ridge())})
    run = samples.dsm.train(stack, resampling=FOLDS, n_seeds=1, output_dir=tmp_path)
    assert weights_of(run.finalize(seeds=1)) == {"pipeline": [1]}


def test_each_target_has_its_weights_and_a_foreign_member_loads_only_on_trust(tmp_path, cube, points):
    points = points.assign(ph=(9 - np.log(points.soc)).where(np.arange(len(points)) % 2 == 0))
    stack = xs.Stack(members={"biased": Constant(), "ridge": Ridge()})
    model = quick_fit(cube, points, ["soc", "ph"], model=stack, transform="log", windows=3)
    assert len(weights_of(model)["ridge"]) == 2
    assert min(weights_of(model)["ridge"]) > 0.9
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="pass trusted=.*Constant"):
        xs.load_model(tmp_path / "model")
    loaded = xs.load_model(tmp_path / "model", trusted=[f"{__name__}.Constant"])
    assert_same_map(cube.dsm.predict(loaded).compute(), cube.dsm.predict(model).compute(), 0, 0)


def test_a_stack_in_a_stack_screens_again_and_a_pipeline_still_finds_its_column(tmp_path, cube, points):
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["ndvi"])), Ridge(1e-6))
    inner = xs.Stack(members={"pipeline": pipeline}, max_channels=2, inner_folds=2)
    outer = xs.Stack(members={"inner": inner, "mlp": xs.MLP((4,), max_epochs=1, windows=3)}, max_channels=4)
    model = quick_fit(cube, points, model=outer, windows=(3, 5), transform="log")
    assert model.comparison().rmse["soc", "inner"] < 0.35
    model.save(tmp_path / "model")
    assert_map_equals_patches(with_holes(cube, 0), xs.load_model(tmp_path / "model"))


def test_the_default_is_the_same_however_it_is_spelled():
    default = xs.Stack()
    spelled_out = xs.Stack(members={"cnn": "cnn", "forest": xs.ContextForest(150), "kernel_ridge": "kernel_ridge"})
    assert spelled_out == default == xs.Stack(xs.CNN.with_context())
    assert hash(spelled_out) == hash(default)
    assert spelled_out.digest == default.digest
    assert replace(default, cnn=TINY) == xs.Stack(cnn=TINY) != default
    assert xs.Stack.from_parameters(default.parameters()) == default


def test_the_stack_of_formats_1_and_2_keeps_its_digest():
    assert xs.Stack(members={"cnn": "cnn", "forest": xs.ContextForest(50)}).digest == "55358fe3d4ae866b"


def test_stacks_that_differ_have_different_digests():
    stacks = [
        TRIO,
        TRIO.changed({"ridge__alpha": 2}),
        TRIO.changed({"inner_folds": 3}),
        replace(TRIO, members=dict(reversed(TRIO.members.items()))),
        replace(TRIO, members={"ridge": Ridge(), "cnn": TINY, "trees": FOREST}),
    ]
    assert len({stack.digest for stack in stacks}) == len(stacks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"members": [("ridge", Ridge())]}, "members must be a dict"),
        ({"members": {}}, "members is empty"),
        *[({"members": {name: "rf"}}, "must be a Python identifier") for name in [0, "", "a.b", "a__b", "a_"]],
        *[({"members": {name: "rf"}}, "uses itself") for name in ["stack", "blend", "plain_forest", "kriging0"]],
        ({"members": {"a": "mpl"}}, "Unknown model 'mpl'. Did you mean 'mlp'"),
        *[({"members": {"a": model}}, "member 'a' must be") for model in [Ridge, xs.CNN, LogisticRegression(), None]],
        ({"members": {"a": "rf"}, "cnn": TINY}, "there is none. Add it to members"),
    ],
)
def test_bad_members(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xs.Stack(**options)


def test_bad_changes():
    with pytest.raises(ValueError, match="Did you mean 'ridge__alpha'"):
        TRIO.changed({"ridge__alhpa": 2})
    with pytest.raises(ValueError, match="pass a list of stacks"):
        TRIO.changed({"members": {"a": "rf"}})


def test_a_rare_target_does_not_cost_the_others_their_inner_folds():
    places = np.random.default_rng(0).random((90, 3))
    targets = np.ones((90, 2))
    targets[9:, 1] = np.nan
    assert [len(TRIO._inner_folds(places, targets, seed)) for seed in (0, 1, 2)] == [2, 2, 2]
