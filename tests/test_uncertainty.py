import json
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist
from scipy.stats import median_abs_deviation

import xsoilcnn as xs
from xsoilcnn.samples.transforms import Transform
from xsoilcnn.uncertainty.conformal import half_width
from xsoilcnn.uncertainty.distances import mean_pairwise_distance, nearest_distances
from xsoilcnn.uncertainty.ensemble import ensemble_statistics

from .helpers import TINY, quick_fit


@given(st.integers(2, 11), st.integers(0, 99))
def test_ensemble_statistics_equal_numpy(members, seed):
    modelled = np.random.default_rng(seed).normal(size=(members, 40)).astype("float32")
    native = np.expm1(modelled.astype(float)).clip(0, 3)
    expected = {name: getattr(np, name)(native, axis=0) for name in ["median", "mean", "min", "max"]}
    expected |= {"sd": native.std(axis=0, ddof=1), "mad": 1.4826 * median_abs_deviation(native)}
    for name, values in ensemble_statistics(modelled, Transform("log1p"), (0, 3)).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-12)


@given(st.integers(1, 150), st.integers(2, 600), st.integers(1, 21), st.integers(0, 99))
def test_distances_equal_scipy(n_queries, n_reference, features, seed):
    rng = np.random.default_rng(seed)
    queries, reference = (rng.normal(50, 1, (n, features)).astype("float32") for n in (n_queries, n_reference))
    queries[0] = reference[-1]
    np.testing.assert_allclose(nearest_distances(queries, reference), cdist(queries, reference).min(axis=1), rtol=1e-6)
    assert mean_pairwise_distance(reference) == pytest.approx(pdist(reference).mean(), rel=1e-6)


def test_the_conformal_rank_is_exact():
    # In floating point, 100 * 0.55 is above 55.
    assert half_width(-np.arange(1.0, 100), Fraction("0.55")) == 55


def test_a_new_residual_is_covered_as_promised():
    draws = np.random.default_rng(0).standard_t(3, (5000, 20))
    covered = [abs(row[0]) <= half_width(row[1:], Fraction("0.9")) for row in draws]
    assert np.mean(covered) == pytest.approx(0.9, abs=0.012)


def test_bands_follow_from_the_out_of_fold_residuals(cube, model):
    residuals = np.log1p(model.predictions.observed) - np.log1p(model.predictions.predicted)
    maps = cube.dsm.predict(model, bands=["ensemble_median", "smeared_mean", "pi90_lower", "pi87p5_upper"]).compute()
    z, ranked = np.log1p(maps.ensemble_median), np.sort(residuals.abs())
    np.testing.assert_allclose(maps.pi90_lower, np.expm1(z - ranked[109 - 1]).clip(0), rtol=1e-5)
    np.testing.assert_allclose(maps.pi87p5_upper, np.expm1(z + ranked[106 - 1]), rtol=1e-5)
    np.testing.assert_allclose(maps.smeared_mean, np.exp(z) * np.exp(residuals).mean() - 1, rtol=1e-5)
    assert maps.pi90_lower.half_width == pytest.approx(ranked[108])


def test_bands_that_cannot_be_calibrated_are_refused(cube, points, model):
    with pytest.raises(ValueError, match="needs 999 out-of-fold residuals, and this model has 120"):
        cube.dsm.predict(model, bands="pi99p9_upper")
    untransformed = quick_fit(cube, points)
    assert "smeared_mean" not in cube.dsm.predict(untransformed)
    with pytest.raises(ValueError, match="use ensemble_mean"):
        cube.dsm.predict(untransformed, bands="smeared_mean")
    with pytest.warns(UserWarning, match="smeared_mean is left out. It needs 30"):
        cube.dsm.predict(quick_fit(cube, points[:25], transform="log"))


def test_di_and_threshold_equal_brute_force_on_the_real_training_rows(cube, samples):
    run = samples.dsm.train(TINY, resampling=xs.SpatialCV(1000, 200, k=4), n_seeds=1)
    maps = cube.dsm.predict(run.finalize(1), bands=["di", "aoa"]).compute()

    def features(raw):
        return np.column_stack([raw[:, :2], raw[:, 2:] == [10, 20, 70]]).astype(float)

    rows = features(samples.patches.sel(patch_y=0, patch_x=0).values)
    sd = rows[run.plan.final].std(axis=0, ddof=1)
    rows, cells = rows / sd, features(cube.to_dataarray().values.reshape(3, -1).T) / sd
    unit = pdist(rows[run.plan.final]).mean()
    held_out = np.concatenate([cdist(rows[held], rows[train]).min(axis=1) for train, held in run.plan.split()]) / unit
    q1, q3 = np.quantile(held_out, [0.25, 0.75])
    np.testing.assert_allclose(maps.di.values.ravel(), cdist(cells, rows[run.plan.final]).min(axis=1) / unit, atol=1e-6)
    assert maps.aoa.threshold == pytest.approx(min(q3 + 1.5 * (q3 - q1), held_out.max()), rel=1e-5)
    np.testing.assert_array_equal(maps.aoa, maps.di <= maps.aoa.threshold)
    assert 0 < maps.aoa.mean() < 1


def test_di_and_threshold_match_cast(shared):
    reference = json.loads((shared / "reference/aoa_cookfarm.json").read_text())["unweighted_cv"]
    loggers = pd.read_csv(shared / "reference/inputs/cookfarm_loggers.csv").assign(target=np.arange(42.0))
    samples = xs.from_table(loggers, "target", reference["variables"], crs="EPSG:26911")
    run = samples.dsm.train(xs.CNN(max_epochs=1), resampling=xs.RegionCV("fold", test_frac=0), n_seeds=1)
    cube = xs.open_predictors(shared / "data/cookfarm/predictors_2012-03-25.tif")
    maps = cube.dsm.predict(run.finalize(1), bands=["di", "aoa"]).compute()
    cells = pd.read_csv(shared / "reference/aoa_cookfarm_cells.csv")
    np.testing.assert_allclose(maps.di.values[cells.row, cells.col], cells.DI_unweighted_cv, atol=1e-5)
    assert maps.aoa.threshold == pytest.approx(reference["threshold"], abs=1e-5)
    assert maps.aoa.sum() == reference["n_inside"]
