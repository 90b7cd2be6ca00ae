from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score

import xsoilcnn as xs
from tests.helpers import TINY, UTM, forbid_computing, read_reference

FOLDS = xs.RandomCV(k=4, test_frac=0)
CAST_OPTIONS = {
    "withinSE": "within_se",
    "globalval": "pooled",
    "minVar": "min_features",
    "earlyStopping": "early_stopping",
}


def linear_case(n_predictors, n=200):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(n, n_predictors))).add_prefix("p")
    names = list(table)
    table = table.assign(x=rng.random(n), y=rng.random(n), soc=3 * table.p4 - 2 * table.p1 + table.p2)
    table["soc"] += rng.normal(0, 0.3, n)
    return table, xs.from_table(table, "soc", names, crs=UTM)


@pytest.mark.parametrize("name", ["rmse", "rsquared", "within_se", "pooled", "from_one", "no_early_stop"])
def test_forward_selection_matches_cast(shared, name):
    reference = read_reference(shared, "ffs")
    case = reference["cases"][name]
    table = pd.read_csv(shared / "reference/inputs/meuse_train.csv")
    samples = xs.from_table(table, "log_zinc", reference["candidates"], crs="EPSG:28992")
    options = {CAST_OPTIONS[key]: value for key, value in dict(case["options"]).items()}
    metric = {"RMSE": "rmse", "Rsquared": "r2"}[case["metric"]]
    folds = xs.RegionCV("fold", test_frac=0)
    result = samples.dsm.select_features(LinearRegression(), resampling=folds, metric=metric, **options)
    assert result.selected == case["selected"]
    assert result.tried.predictors.map("+".join).tolist() == case["tried"]["variables"]
    np.testing.assert_allclose(result.tried.score, case["tried"]["score"], atol=1e-5)
    np.testing.assert_allclose(result.tried.se, case["tried"]["SE"], atol=1e-5)


def test_forward_selection_adds_in_order_of_use():
    result = linear_case(7)[1].dsm.select_features(LinearRegression(), resampling=FOLDS, min_features=1, within_se=True)
    assert result.selected == ["p4", "p1", "p2"]


def test_best_subset_equals_brute_force():
    table, samples = linear_case(5)
    options = {"cv": FOLDS.plan(samples), "scoring": "neg_mean_absolute_error"}
    scores = {
        names: -cross_val_score(LinearRegression(), table[list(names)], table.soc, **options).mean()
        for size in range(2, 6)
        for names in combinations(table.columns[:5], size)
    }
    result = samples.dsm.select_features(LinearRegression(), resampling=FOLDS, method="best_subset", metric="mae")
    assert dict(zip(result.tried.predictors, result.tried.score, strict=True)) == pytest.approx(scores, abs=1e-5)
    assert tuple(result.selected) == min(scores, key=scores.get)


def test_recursive_elimination_finds_three_of_160_layers_in_a_few_rounds():
    samples = linear_case(160, 400)[1]
    result = samples.dsm.select_features(LinearRegression(), resampling=FOLDS, method="recursive", within_se=True)
    assert len(result.tried) < 25
    assert result.selected[:3] == ["p4", "p1", "p2"]
    assert result.tried.score[result.tried["size"] == 3].item() == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize("model", [xs.RandomForest(10), TINY], ids=["rf", "cnn"])
def test_the_result_trains_and_maps_directly(ax, cube, samples, model):
    result = samples.dsm.select_features(model, resampling=xs.SpatialCV(k=2), min_features=1)
    assert result.train().summary.rmse.item() == pytest.approx(result.score)
    final = result.finalize(2)
    assert set(final.predictors) == set(result.selected)
    assert final.predictions.query("role == 'test'").index.tolist() == result.plan.test_ids.tolist()
    assert cube[result.selected].dsm.predict(final).ensemble_median.notnull().all()
    assert len(result.plot(ax).collections[0].get_offsets()) == len(result.tried)
    assert "Selected" in repr(result)


def test_bad_searches_are_refused():
    samples = linear_case(16)[1]
    for options, message in [
        ({"method": "best_subset"}, "limit is 15 predictors"),
        ({"method": "backward"}, "method must be one of"),
        ({"min_features": 17}, "only 16 predictors"),
        ({"pooled": True, "within_se": True}, "no standard error"),
    ]:
        with forbid_computing(), pytest.raises(ValueError, match=message):
            samples.dsm.select_features(LinearRegression(), **options)


def test_rows_that_selected_never_pass_for_a_test_set(samples):
    result = samples.dsm.select_features(LinearRegression(), resampling=xs.SpatialCV(k=3))
    run = result.train(resampling=xs.RandomCV())
    np.testing.assert_array_equal(run.plan.test, result.plan.test)
    assert "forward search" in repr(run.finalize())
    with pytest.warns(UserWarning, match="helped to select"):
        result.samples.dsm.train(LinearRegression(), resampling=xs.RandomCV())


def test_a_failed_round_ends_recursive_elimination_and_keeps_the_others():
    with pytest.warns(UserWarning, match="1 sets failed"):
        result = linear_case(5)[1].dsm.select_features(PLSRegression(2), method="recursive", min_features=1)
    assert result.selected[:3] == ["p4", "p1", "p2"]
