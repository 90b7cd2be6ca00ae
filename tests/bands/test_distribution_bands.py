"""The bands that are read from the predictive distribution."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.linear_model import LinearRegression

import xsoilcnn as xs
from tests.helpers import NORTH, UTM, WEST, assert_map_equals_patches, fitted_model, make_cube, make_points, quick_fit
from xsoilcnn.ensemble import distributions

LINEAR = xs.Regressor(LinearRegression(), features="centre")
QUANTILES = [f"q{percent:02}p5" for percent in range(100)]


@pytest.fixture(scope="module")
def logged():
    cube = make_cube()
    return quick_fit(cube, make_points(cube, 200), model=LINEAR, transform="log", resampling=xs.RandomCV(test_frac=0))


def zoned_samples(n, seed, shift=0.0):
    """Return samples that are five times as noisy where `b` is high, and their table."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "c"])
    table["z"] = table.a + shift + np.where(table.b > 0.5, 1.5, 0.3) * rng.normal(size=n)
    table = table.assign(x=WEST + rng.uniform(0, 1e4, n), y=NORTH + rng.uniform(0, 1e4, n))
    return xs.from_table(table, "z", ["a", "b", "c"], crs=UTM), table


def test_all_bands_describe_one_distribution(cube, logged):
    others = ["q05", "q95", "pi90_lower", "pi90_upper", "pi95_upper", "smeared_mean", "prediction_sd"]
    maps = cube.dsm.predict(logged, bands=[*QUANTILES, *others, "above_12p5", "below_12p5"]).compute()
    quantiles = maps[QUANTILES].to_dataarray("level")
    assert (quantiles.diff("level") > 0).all()
    np.testing.assert_array_equal([maps.q05, maps.q95, maps.q97p5], [maps.pi90_lower, maps.pi90_upper, maps.pi95_upper])
    np.testing.assert_allclose(maps.smeared_mean, quantiles.mean("level"), rtol=0.005)
    np.testing.assert_allclose(maps.prediction_sd, quantiles.std("level"), rtol=0.08)
    np.testing.assert_allclose(maps.above_12p5, (quantiles > 12.5).mean("level"), atol=0.0051)
    np.testing.assert_allclose(maps.above_12p5 + maps.below_12p5, 1, rtol=1e-6)
    assert np.ptp(maps.above_12p5.values) > 0.9
    assert (maps.above_12p5.units, maps.above_12p5.threshold) == ("1", 12.5)


@pytest.mark.parametrize("calibration_frac", [0, 0.3])
def test_noisy_and_quiet_zones_are_each_covered(calibration_frac):
    design = xs.RandomCV(test_frac=0, calibration_frac=calibration_frac)
    samples, table = zoned_samples(5000, 0)
    coverage = []
    for seed in range(1, 6):
        model = zoned_samples(1000, seed)[0].dsm.train(LINEAR, resampling=design).finalize()
        bands = model.predict(samples, bands=["pi90_lower", "pi90_upper", "below_m0p5"])
        is_covered = table.z.between(bands.pi90_lower.values, bands.pi90_upper.values)
        coverage.append(is_covered.groupby(table.b > 0.5).mean())
        assert bands.below_m0p5.values.mean() == pytest.approx((table.z <= -0.5).mean(), abs=0.03)
    np.testing.assert_allclose(np.mean(coverage, axis=0), 0.9, atol=0.05)
    assert bands.pi90_upper.method == ("split" if calibration_frac else "cv")


def test_the_calibration_set_is_covered_to_its_conformal_rank():
    samples, table = zoned_samples(400, 0)
    run = samples.dsm.train(LINEAR, resampling=xs.RandomCV(test_frac=0.1, calibration_frac=0.25))
    bands = run.finalize().predict(samples, bands=["pi80_lower", "pi80_upper"])
    is_covered = table.z.between(bands.pi80_lower.values - 1e-5, bands.pi80_upper.values + 1e-5)
    assert is_covered[run.plan.calibration].sum() == np.ceil(0.8 * (len(run.plan.calibration) + 1))


def test_a_mass_at_zero_is_as_likely_as_predicted():
    def censored(n, seed):
        table = zoned_samples(n, seed, shift=0.5)[1]
        table["z"] = table.z.clip(0)
        return xs.from_table(table, "z", ["a", "b", "c"], crs=UTM), table

    model = censored(1000, 0)[0].dsm.train(xs.RandomForest(30), resampling=xs.RandomCV(test_frac=0), n_seeds=1)
    samples, table = censored(4000, 1)
    bands = model.finalize(seeds=1).predict(samples, bands=["q05", "below_0", "below_m1"]).to_dataframe()
    by_third = bands.assign(is_zero=table.z.values == 0).groupby(pd.qcut(bands.below_0, 3, labels=False))
    np.testing.assert_allclose(by_third.below_0.mean(), by_third.is_zero.mean(), atol=0.1)
    assert np.ptp(by_third.is_zero.mean()) > 0.6
    np.testing.assert_array_equal(bands.q05 == 0, bands.below_0 >= 0.05)
    assert bands.q05.min() == bands.below_m1.max() == 0


def test_maps_equal_point_predictions_for_any_tiles(cube, logged):
    assert_map_equals_patches(cube, logged, bands=["q05", "above_12", "prediction_sd", "smeared_mean"], tile_size=13)


def test_a_saved_model_keeps_its_distribution_without_fitting_it_again(tmp_path, monkeypatch, cube, logged):
    logged.save(tmp_path / "model")
    monkeypatch.delattr(distributions, "fit_distribution")
    loaded = xs.load_model(tmp_path / "model")
    xr.testing.assert_identical(cube.dsm.predict(loaded).compute(), cube.dsm.predict(logged).compute())


def test_a_model_of_an_earlier_format_keeps_its_bands_and_gains_the_new_ones(cube, points):
    design = xs.RandomCV(test_frac=0.1, calibration_frac=0.2)
    model = quick_fit(cube, points, model=LINEAR, transform="log", resampling=design)
    earlier = xs.Model(replace(fitted_model(model), distributions={}, reserved_cells=None))
    maps = cube.dsm.predict(earlier, bands=["pi90_upper", "smeared_mean", "q05", "q95"]).compute()
    explicit = cube.dsm.predict(model, bands=["pi90_split_level_di_upper", "smeared_mean_global", "q95_random"])
    np.testing.assert_array_equal(maps.pi90_upper, explicit.pi90_split_level_di_upper)
    np.testing.assert_array_equal(maps.smeared_mean, explicit.smeared_mean_global)
    assert (maps.q05 < maps.q95).all()
    assert (maps.q95 / explicit.q95_random).values.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["q0", "q00", "q0p0", "q100", "q97.5", "above_-1", "above_5.5", "below"])
def test_a_misspelt_quantile_or_threshold_is_explained(cube, logged, name):
    with pytest.raises(ValueError, match="q05 or q97p5.*above_5p5"):
        cube.dsm.predict(logged, bands=name)
