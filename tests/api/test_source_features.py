"""Behaviour that users of the R packages rely on, through the public API alone."""

import threading

import dask
import numpy as np
import pandas as pd
import pytest
from scipy.stats import median_abs_deviation
from sklearn.linear_model import Ridge

import xsoilcnn as xs
from tests.helpers import UTM, make_cube, make_points, points_in_cells, quick_fit

CUBE = make_cube()
FOREST = xs.RandomForest(n_estimators=3, features="centre")


@pytest.fixture(scope="module")
def survey():
    return CUBE.dsm.prepare(make_points(CUBE, 300), "soc", windows=1, transform="log")


@pytest.fixture(scope="module")
def run(survey):
    design = xs.SpatialCV(k=2, block_size=500, calibration_frac=0.15)
    return survey.dsm.train(FOREST, resampling=design, n_seeds=1)


def test_the_mad_band_is_that_of_the_single_seeds_maps(run):
    single = [CUBE.dsm.predict(run.finalize([seed]), bands="ensemble_median").ensemble_median for seed in (1, 2, 3)]
    mad = CUBE.dsm.predict(run.finalize([1, 2, 3]), bands="ensemble_mad").ensemble_mad.values
    assert mad.max() > 0
    np.testing.assert_allclose(mad, median_abs_deviation(single, scale="normal"), rtol=1e-4, atol=1e-4)


def test_every_held_out_split_is_scored_in_the_same_quantile_groups(run):
    model = run.finalize(1)
    table = model.metrics("quantile").xs(("soc", "native"), level=("target", "scale"))
    assert set(table.index.get_level_values("role")) == {"cv", "calibration", "test"}
    for role, rows in model.predictions.groupby("role"):
        lowest = rows[rows.observed <= model.predictions.observed.quantile(0.25)]
        assert table.n[role].sum() == len(rows)
        assert table.bias[role, "Q0–Q25"] == pytest.approx((lowest.predicted - lowest.observed).mean())


class Stretched(Ridge):
    """Stretching by a power of two leaves a correlation as it is, to the last bit."""

    def __init__(self, factor=1):
        super().__init__()
        self.factor = factor

    def predict(self, X):
        return self.factor * super().predict(X)


def test_the_lower_mae_breaks_a_tie(cube, points):
    samples = cube.dsm.prepare(points, "soc", windows=1)
    grid = {"factor": [4, 1, 2]}
    design = xs.SpatialCV(k=2)
    summary = samples.dsm.train(Stretched(), param_grid=grid, resampling=design, n_seeds=1, metric="r2").summary
    assert summary.r2.nunique() == 1
    assert summary.factor.tolist() == [1, 2, 4]


def test_a_holdout_validates_the_share_that_is_asked_for(survey):
    ((train, validation),) = xs.HoldoutCV(validation_frac=0.4, test_frac=0).plan(survey).split()
    assert (len(train), len(validation)) == (180, 120)


def test_a_maps_interval_can_weigh_groups_alike(run):
    model = run.finalize(1)
    band = "pi90_cv_constant_upper"
    maps = CUBE.dsm.predict(model, bands=["ensemble_median", band], weighting="group").compute()
    rows = model.predictions.query("role == 'cv'")
    alone = xs.Conformal(weighting="group", transform="log").fit(rows.observed, rows.predicted, groups=rows.group)
    np.testing.assert_allclose(maps[band], alone.calibrate(0.9).bounds(maps.ensemble_median.values)[1], rtol=1e-5)
    assert not np.allclose(maps[band], CUBE.dsm.predict(model, bands=band)[band])


def test_features_of_a_named_family_are_fixed_for_the_whole_search(samples):
    fixed = {"features": "centre", "n_estimators": 2}
    run = samples.dsm.train("rf", fixed=fixed, tune_length=2, n_seeds=1, resampling=xs.SpatialCV(k=2))
    assert [config.features for config in run.configs.values()] == [("centre",)] * 2
    assert run.finalize(1).windows == (1,)


def test_the_number_of_cores_is_dasks_and_changes_no_score(survey):
    threads = set()
    scores = []

    class Watched(Ridge):
        def fit(self, X, y):
            threads.add(threading.get_ident())
            return super().fit(X, y)

    for workers in (1, 3):
        with dask.config.set(num_workers=workers):
            scores.append(survey.dsm.train([Watched(), FOREST], resampling=xs.SpatialCV(k=4), n_seeds=2).scores.rmse)
        if workers == 1:
            assert len(threads) == 1
    np.testing.assert_array_equal(*scores)


def test_leaving_times_out_keeps_every_logger_in_training():
    logger, day = np.indices((8, 6)).reshape(2, -1)
    table = {"x": logger * 100.0, "y": 0.0, "logger": logger, "day": day, "a": day * 1.0, "soc": 1.0}
    samples = xs.from_table(pd.DataFrame(table), "soc", ["a"], crs=UTM)
    plan = xs.SpaceTimeCV(time="day", k=3, test_frac=0).plan(samples)
    assert (plan.get_n_splits(), plan.never_validated) == (3, 0)
    for train, validation in plan.split():
        assert not set(day[train]) & set(day[validation])
        assert set(logger[train]) == set(logger[validation]) == set(range(8))


def test_training_rows_are_scored_only_when_asked(model):
    cube = make_cube()
    samples = cube.dsm.prepare(make_points(cube), "soc", windows=model.windows)
    expected = xs.metrics.score(samples.soc, model.predict(samples).ensemble_median)
    scores = model.metrics(training=True).loc["soc", "train", "native"]
    assert scores[list(expected)].to_dict() == pytest.approx(expected, rel=1e-4)
    by_quantile = model.metrics("quantile", training=True).drop("train", level="role")
    pd.testing.assert_frame_equal(by_quantile, model.metrics("quantile"))
    assert "train" not in model.scores.index.get_level_values("role")


def test_the_calibration_table_has_the_numbers_of_each_band_and_target(cube, points):
    points["ph"] = np.log(points.soc) + np.random.default_rng(0).normal(size=len(points))
    model = quick_fit(cube, points, ["soc", "ph"], model=Ridge(), transform={"soc": "log"})
    table = model.calibration(["pi90_cv_constant_upper", "smeared_mean_global", "q95", "ensemble_sd", "aoa"])
    rows = model.predictions
    errors = np.log((rows.observed / rows.predicted)[rows.target == "soc"])
    assert table.score_quantile["pi90_cv_constant_upper", "soc"] == pytest.approx(np.sort(errors.abs())[108])
    assert table.smearing_factor["smeared_mean_global", "soc"] == pytest.approx(np.exp(errors).mean())
    assert table.calibration_rows["q95", "ph"] == len(points)
    assert table.threshold["aoa", "ph"] == model.applicability().threshold_
    assert "ensemble_sd" not in table.index


def test_folds_made_elsewhere_are_followed(samples):
    buffered = xs.SpatialCV(k=3, buffer=150, test_frac=0).plan(samples)
    pairs = [(train.tolist(), validation.tolist()) for train, validation in buffered.split()]
    from_pairs = samples.dsm.train(Ridge(), resampling=pairs)
    from_plan = samples.dsm.train(Ridge(), resampling=buffered)
    pd.testing.assert_frame_equal(from_pairs.predictions, from_plan.predictions)
    assert from_pairs.finalize().scores.n.iloc[0] == 120
    assert not samples.dsm.train(Ridge(), resampling=pairs[:1]).finalize().check_intervals([0.8]).summary.empty


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([(range(1, 61), range(61, 121))], "Count from 0"),
        ([(range(60), range(59, 120))], "in both training and validation"),
        ([(np.arange(120) < 60, np.arange(120) >= 60)], "pairs of positions"),
        ([0, 1] * 60, "RegionCV"),
        (5, "not 5"),
    ],
)
def test_unsound_folds_are_refused(samples, pairs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        samples.dsm.train(Ridge(), resampling=pairs)


def test_a_categorical_predictor_can_be_the_regions(samples):
    rock = samples.patches.sel(predictor="geology", patch_y=0, patch_x=0).values
    plan = xs.RegionCV("geology", test_frac=0).plan(samples)
    assert [set(rock[validation]) for _, validation in plan.split()] == [{10}, {20}, {70}]
    with pytest.raises(ValueError, match="'ndvi' holds measurements"):
        xs.RegionCV("ndvi").plan(samples)


def test_fit_takes_the_rule_of_selection(cube, points):
    options = {"model": Ridge(), "param_grid": {"alpha": [1, 1e6]}}
    assert quick_fit(cube, points, **options, select="cfg_002").config.estimator.alpha == 1e6


@pytest.mark.parametrize("stored", [False, True])
def test_any_configuration_is_explained_without_freezing_it(samples, tmp_path, stored, ax):
    forests = [xs.RandomForest(10), xs.RandomForest(10, min_samples_leaf=20)]
    run = samples.dsm.train(forests, n_seeds=2, output_dir=tmp_path if stored else None)
    files = sorted(tmp_path.rglob("*"))
    early = run.importance("occlusion", config="cfg_002")
    assert run.selection is None
    assert sorted(tmp_path.rglob("*")) == files
    late = run.finalize(1, select="cfg_002").importance("occlusion", rows="folds")
    pd.testing.assert_frame_equal(early.table, late.table)
    star = run.plot(ax).lines[-1]
    assert star.get_xdata() == pytest.approx([run.summary.ccc["cfg_002"]])


def test_a_holdout_run_is_explained_on_its_validation_rows(samples):
    run = samples.dsm.train(Ridge(), resampling=xs.HoldoutCV(validation_frac=0.4))
    assert f"{len(run.plan.folds[0][1])} " in repr(run.importance()).partition("Rows:")[2].splitlines()[0]


def test_shap_at_any_points_equals_the_map_there(model):
    cube = make_cube()
    rows = [0, 7, 29]
    columns = [3, 36, 20]
    at = cube.dsm.prepare(points_in_cells(cube, rows, columns, soc=[1, 2, 3], dominant=list("abc")), "soc", windows=7)
    at_points = model.explain(at, max_draws=12)
    maps = cube.dsm.explain(model, max_draws=12).compute()
    assert at_points.shap.dims == ("variable", "sample")
    for name in maps:
        np.testing.assert_allclose(at_points[name], maps[name].values[..., rows, columns], rtol=1e-3, atol=1e-5)


def test_errors_by_distance_need_the_model_and_are_refused_before_a_store_is_written(cube, model, tmp_path):
    errors = model.error_profile("distance")
    with pytest.raises(TypeError, match="needs a Model, not Applicability"):
        cube.dsm.aoa(model.applicability(), errors=errors, store=tmp_path / "aoa.zarr")
    assert not list(tmp_path.iterdir())
