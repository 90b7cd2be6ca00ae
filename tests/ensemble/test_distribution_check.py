"""The checks of the predictive distribution, on soils whose errors are known."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import kstest
from sklearn.linear_model import LinearRegression

import xsoilcnn as xs
from xsoilcnn.ensemble.distribution_check import checked_rows

LINEAR = xs.Regressor(LinearRegression(), features="centre")
NOISE_SD = 0.5


def make_samples(soil=np.asarray, n=1000, **options):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(0, 1e4, (n, 2)), columns=["x", "y"]).assign(driver=rng.normal(size=n))
    table["soc"] = soil(table.driver + rng.normal(0, NOISE_SD, n))
    return xs.from_table(table, "soc", ["driver"], x="x", y="y", crs=32633, **options)


def fit(samples, **design):
    return samples.dsm.train(LINEAR, resampling=xs.RandomCV(**{"test_frac": 0} | design)).finalize(cv_plus=False)


@pytest.fixture(scope="module")
def lognormal():
    return make_samples(np.exp, transform="log")


@pytest.mark.parametrize("calibration_frac", [0, 0.5])
def test_normal_errors_have_the_known_crps_and_a_flat_pit(lognormal, calibration_frac):
    check = fit(lognormal, calibration_frac=calibration_frac).check_intervals([0.9])
    assert check.scores.n["soc"] == (500 if calibration_frac else 1000)
    assert check.scores.crps_modelled["soc"] == pytest.approx(NOISE_SD / np.sqrt(np.pi), rel=0.07)
    assert kstest(check.pit.pit, "uniform").pvalue > 0.05
    coverage = check.quantiles.coverage["soc"]
    levels = coverage.index.to_numpy()
    standard_errors = np.sqrt(levels * (1 - levels) / check.scores.n["soc"])
    np.testing.assert_array_less(np.abs(coverage - levels), 2.5 * standard_errors)


@pytest.mark.parametrize("calibration_frac", [0, 0.2])
def test_the_checks_measure_the_maps_own_bands_on_the_test_rows(lognormal, calibration_frac):
    model = fit(lognormal, test_frac=0.2, calibration_frac=calibration_frac)
    check = model.check_intervals([0.9])
    tested = lognormal.sel(sample=check.pit.index)
    observed = tested.soc.values
    percentiles = [f"q{percent:02}p5" for percent in range(100)]
    bands = model.predict(tested, bands=["pi90_lower", "pi90_upper", "q25", "smeared_mean", *percentiles])

    expected = xs.coverage(observed, bands.pi90_lower, bands.pi90_upper).iloc[0]
    default = check.summary.iloc[0]
    assert [default.coverage, default.interval_score] == pytest.approx(
        [expected.coverage, expected.interval_score], 1e-4
    )
    assert f"covers {expected.coverage:.1%} on the test rows" in repr(model)
    assert check.quantiles.coverage["soc", 0.25] == np.mean(observed <= bands.q25.values)
    bias = xs.metrics.bias_pct(observed, bands.smeared_mean)
    assert model.check_smearing().bias_pct["soc", "distribution"] == pytest.approx(bias, abs=1e-3)

    # The CRPS in its other form: E|X − y| − E|X − X'| / 2.
    draws = bands[percentiles].to_dataarray().values
    crps = np.abs(draws - observed).mean() - np.abs(draws[:, None] - draws).mean() / 2
    assert check.scores.crps["soc"] == pytest.approx(crps, rel=1e-4)
    np.testing.assert_allclose(check.pit.pit, np.mean(draws <= observed, axis=0), atol=0.0051)


def test_a_fold_takes_no_part_in_the_distribution_that_it_is_checked_with(lognormal):
    fitted = fit(lognormal)._fitted
    before = checked_rows(fitted, "soc")
    rows = fitted.primary_cv.rows
    rows.loc[rows.fold == rows.fold.min(), "observed"] *= 50
    fitted.memo.clear()
    is_changed = before.quantile(0.95) != checked_rows(fitted, "soc").quantile(0.95)
    np.testing.assert_array_equal(is_changed, before.rows.fold != rows.fold.min())


def test_a_mass_at_zero_is_spread_over_its_levels(ax):
    check = fit(make_samples(lambda values: np.maximum(values + 0.3, 0))).check_intervals([0.9])
    assert (check.pit.observed == 0).mean() > 0.3
    assert kstest(check.pit.pit, "uniform").pvalue > 0.05
    lowest = check.quantiles.loc["soc", 0.1]
    assert lowest.below < 0.1 < lowest.coverage
    heights = [bar.get_height() for bar in check.plot_pit(ax).containers[0]]
    np.testing.assert_allclose(heights, np.histogram(check.pit.pit, 10, (0, 1), density=True)[0])


def test_a_small_surveys_report_has_the_distribution():
    model = fit(make_samples(n=20))
    check = model.check_intervals([0.99])
    assert "needs 99 out-of-fold residuals" in check.notes[0]
    assert "CRPS of soc" in repr(check)
    assert "| target | q05 | q10 | q25 | q50 | q75 | q90 | q95 |" in model.report()
