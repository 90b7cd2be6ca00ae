"""A model's intervals and smeared means, and the checks on them."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from sklearn.linear_model import LinearRegression

import xsoilcnn as xs
from tests.helpers import UTM, fitted_model, forbid_computing, make_cube, make_points, quick_fit

LINEAR = xs.Regressor(LinearRegression(), features="centre")
BLOCKS = xs.SpatialCV(k=4, test_frac=0.2, calibration_frac=0.15)


@pytest.fixture(scope="module")
def survey():
    cube = make_cube()
    return cube, cube.dsm.prepare(make_points(cube, 700), "soc", windows=1, transform="log")


@pytest.fixture(scope="module")
def runs(survey):
    blocks = survey[1].dsm.train(LINEAR, resampling=BLOCKS)
    reserve = {"test_ids": blocks.plan.test_ids, "calibration_ids": blocks.plan.calibration_ids}
    return blocks, survey[1].dsm.train(LINEAR, resampling=xs.RandomCV(3, **reserve))


@pytest.fixture(scope="module")
def linear(runs):
    return runs[0].finalize(sources={"random": runs[1]})


def log_errors(rows):
    return np.log(rows.observed / rows.predicted).to_numpy()


def rank(values, percent):
    return np.sort(values, axis=0)[-(-percent * (len(values) + 1) // 100) - 1]


def test_each_source_calibrates_its_own_bands_in_one_pass(survey, runs, linear):
    rows = {"": runs[0].predictions, "_random": runs[1].predictions}
    bands = ("pi80_cv_constant_upper", "smeared_mean_global", "aoa", "q95")
    names = [f"{band}{source}" for band in bands for source in rows]
    maps = survey[0].dsm.predict(linear, bands=["ensemble_median", "smeared_mean_split", "di", *names]).compute()
    assert linear.sources == ["block", "random"]
    for source, held_out in rows.items():
        upper = maps[f"pi80_cv_constant_upper{source}"]
        np.testing.assert_allclose(upper, maps.ensemble_median * np.exp(rank(abs(log_errors(held_out)), 80)), rtol=1e-5)
        assert upper.calibration_rows == len(held_out)
        factor = np.exp(log_errors(held_out)).mean()
        np.testing.assert_allclose(maps[f"smeared_mean_global{source}"], maps.ensemble_median * factor, rtol=1e-5)
    assert (maps.q95.method, maps.q95_random.method) == ("split", "cv")
    assert maps.q95_random.calibration_rows == len(rows["_random"])
    assert maps.aoa_random.threshold != maps.aoa.threshold
    np.testing.assert_array_equal(maps.aoa_random, maps.di <= maps.aoa_random.threshold)
    calibration = linear.predictions.query("role == 'calibration'")
    assert maps.smeared_mean_split.smearing_factor == pytest.approx(np.exp(log_errors(calibration)).mean())


def test_cv_plus_bands_equal_brute_force_with_each_folds_model(tmp_path, survey, runs, linear):
    cube, samples = survey

    def features(raw):
        return np.column_stack([raw[:, :2], raw[:, 2:] == [10, 20]]).astype(float)

    table = features(samples.patches.values[:, :, 0, 0])
    y = np.log(samples.soc.values)
    cells = features(cube.to_dataarray().values.reshape(3, -1).T)
    centres = []
    errors = []
    for train, held in runs[0].plan.split():
        fitted = LinearRegression().fit(table[train], y[train])
        errors += list(abs(y[held] - fitted.predict(table[held])))
        centres += [fitted.predict(cells)] * len(held)
    centres = np.array(centres)
    errors = np.array(errors)[:, None]
    linear.save(tmp_path / "model")
    names = ["pi90_cv_plus_constant_lower", "pi90_cv_plus_constant_upper"]
    maps = cube.dsm.predict(xs.load_model(tmp_path / "model"), bands=names, tile_size=16)
    expected = np.exp([-rank(errors - centres, 90), rank(centres + errors, 90)])
    np.testing.assert_allclose(maps.to_dataarray().values.reshape(2, -1), expected, rtol=1e-5)


def test_a_bands_attributes_are_enough_to_rebuild_it(survey, linear):
    maps = survey[0].dsm.predict(linear).compute()
    band = survey[0].dsm.predict(linear, bands="pi90_split_level_di_upper").pi90_split_level_di_upper.compute()
    level = np.log(maps.ensemble_median)
    assert (band.method, band.width) == ("split", "level_di")
    reach = np.maximum(
        np.interp(level, band.knots, band.reach_above) + band.reach_per_di[1] * maps.di, band.least_reach
    )
    np.testing.assert_allclose(band, np.exp(level + band.score_quantile * reach), rtol=1e-5)
    assert [name for name in maps if maps[name].attrs.get("summable") == "yes"] == ["smeared_mean"]
    assert "no prediction interval" in maps.ensemble_sd.comment


@pytest.mark.parametrize("weighting", ["point", "group"])
def test_the_check_measures_the_maps_own_bands_on_the_test_rows(survey, runs, linear, weighting):
    check = linear.check_intervals()
    tested = survey[1].isel(sample=runs[0].plan.test)
    widths = check.summary.index.get_level_values("width")
    assert (widths != "distribution").sum() == 2 * (2 * 2 * 2 * 2 + 2 * 2)
    assert check.summary.index[0] == ("soc", 0.9, "split", "distribution", "point", "block")
    for method in ("cv", "cv_plus", "split"):
        names = [f"pi90_{method}_level_di_{side}" for side in ("lower", "upper")]
        try:
            bands = linear.predict(tested, bands=[*names, "aoa"], weighting=weighting)
        except ValueError:  # too few groups in the calibration set
            assert np.isinf(check.summary.mean_width["soc", 0.9, method, "level_di", weighting, "block"])
            continue
        lower = bands[names[0]].values
        upper = bands[names[1]].values
        observed = tested.soc.values
        covered = (lower <= observed) & (observed <= upper)
        strata = check.table.query("level == 0.9 and width == 'level_di' and source == 'block'")
        strata = strata[(strata.method == method) & (strata.weighting == weighting)].set_index(["by", "stratum"])
        score = upper - lower + 20 * ((lower - observed).clip(0) + (observed - upper).clip(0))
        assert strata.loc[("all", "all"), ["coverage", "interval_score"]].tolist() == pytest.approx(
            [covered.mean(), score.mean()], 1e-5
        )
        assert strata.coverage["aoa", "inside"] == covered[bands.aoa == 1].mean()
        assert strata.coverage["group"].is_monotonic_increasing
        assert strata.n["fifth"].sum() == strata.n["group"].sum() == len(observed)


def test_without_a_test_set_each_fold_is_checked_from_the_others(ax, survey):
    model = survey[1].dsm.train(LINEAR, resampling=xs.SpatialCV(test_frac=0)).finalize()
    rows = model.predictions
    check = model.check_intervals([0.9])
    errors = abs(log_errors(rows))
    expected = np.mean(
        [error <= rank(errors[rows.fold != fold], 90) for error, fold in zip(errors, rows.fold, strict=True)]
    )
    assert check.summary.coverage["soc", 0.9, "cv", "constant", "point", "block"] == expected
    assert "only on a test set" in check.notes[0]
    assert "90% interval of soc: covers" in " ".join(repr(model).split())
    promised, measured = check.plot(ax=ax).lines[-1].get_data()
    np.testing.assert_allclose(measured, promised, atol=0.04)


def test_smearing_factors():
    rng = np.random.default_rng(0)
    level = rng.normal(2, 0.5, 50_000)
    spread = np.where(level > 2, 0.8, 0.2)
    observed = np.expm1(level + rng.normal(0, spread))
    predicted = np.expm1(level)
    fitted = {
        m: xs.Smearing(m, transform="log1p", clamp=(-1, np.inf)).fit(observed, predicted)
        for m in ("global", "level", "total")
    }
    assert fitted["global"].factor_ == pytest.approx(np.exp(spread**2 / 2).mean(), rel=0.01)
    assert fitted["total"].mean(predicted).sum() == pytest.approx(observed.sum())
    at = np.array([0.5, 3.5])
    np.testing.assert_allclose(fitted["level"].mean(np.expm1(at)), np.exp(at + np.array([0.02, 0.32])) - 1, rtol=0.03)
    assert "Uneven" in repr(fitted["global"])
    with pytest.raises(ValueError, match="needs 250 residuals, and there are 100"):
        xs.Smearing("level", transform="log1p").fit(observed[:100], predicted[:100])


def test_the_smearing_check_and_a_mean_map_from_a_stored_median(tmp_path, survey, linear):
    tested = linear.predictions.query("role == 'test'")
    check = linear.check_smearing()
    total = tested.predicted.sum() / tested.observed.sum()
    assert check.bias_pct["soc", "median"] == pytest.approx(100 * (total - 1))
    assert check.bias_pct["soc", "global"] == pytest.approx(100 * (total * linear.smearing().factor_ - 1))

    maps = survey[0].dsm.predict(linear, bands=["ensemble_median", "smeared_mean_level"])
    maps[["ensemble_median"]].to_zarr(tmp_path / "median.zarr")
    stored = xr.open_zarr(tmp_path / "median.zarr", decode_coords="all")
    with forbid_computing():
        mean = stored.dsm.smear(linear, "level")
    np.testing.assert_allclose(mean, maps.smeared_mean_level, rtol=1e-6)
    assert (mean.summable, mean.rio.crs) == ("yes", UTM)


def test_each_target_has_its_own_calibration(tmp_path, cube, points):
    model = quick_fit(
        cube, points.assign(noisy=points.soc * np.tile([0.3, 3], 60)), ["soc", "noisy"], model=LINEAR, transform="log"
    )
    bands = ["ensemble_median", "smeared_mean", "smeared_mean_global", "q95", "pi90_cv_plus_level_di_upper"]
    maps = cube.dsm.predict(model, bands=bands).compute()
    ratios = (maps / maps.ensemble_median).mean(["x", "y"])
    assert (
        (ratios.sel(target="noisy") > 1.3 * ratios.sel(target="soc")).drop_vars("ensemble_median").to_dataarray().all()
    )
    np.testing.assert_allclose(maps.dsm.smear(model), maps.smeared_mean_global, rtol=1e-6)
    np.testing.assert_allclose(maps.sel(target="noisy").dsm.smear(model), maps.smeared_mean_global[1], rtol=1e-6)
    maps.to_netcdf(tmp_path / "maps.nc")


def test_bands_that_cannot_be_calibrated_are_refused(cube, points, model):
    regions = quick_fit(
        cube, points, model=LINEAR, resampling=xs.RegionCV(np.arange(120) % 4, test_frac=0), cv_plus=False
    )
    for refusing_model, options, message in [
        (model, {"bands": "pi99p9_upper"}, "needs 999 out-of-fold residuals, and this model has 120"),
        (model, {"bands": "pi90_split_constant_upper"}, "needs a calibration set"),
        (model, {"bands": "pi90_upper_knndm"}, "Unknown calibration source 'knndm'"),
        (regions, {"weighting": "group"}, "needs 9 out-of-fold groups of residuals, and this model has 4"),
        (regions, {"bands": "pi90_cv_plus_constant_upper"}, "CV\\+ needs the models"),
        (regions, {"bands": "smeared_mean"}, "use ensemble_mean"),
    ]:
        with pytest.raises(ValueError, match=message):
            cube.dsm.predict(refusing_model, **options)
    assert "smeared_mean" not in cube.dsm.predict(regions)
    small = quick_fit(cube, points[:25], model=LINEAR, transform="log")
    assert "smeared_mean" in cube.dsm.predict(small)
    with pytest.warns(UserWarning, match="smeared_mean is left out.*needs 30"):
        cube.dsm.predict(xs.Model(replace(fitted_model(small), distributions={})))


def test_a_source_must_be_the_same_model_on_the_same_rows(survey, runs):
    samples = survey[1]
    blocks, random = runs
    for sources, message in [
        ({"Split": random}, "cannot name a source"),
        (
            {"other": samples.dsm.train(LINEAR, resampling=xs.RandomCV())},
            "trained on this run's test or calibration rows",
        ),
        ({"other": samples.dsm.train(replace(LINEAR, raw=True), resampling=BLOCKS)}, "did not try cfg_001"),
        ({"other": samples.assign(soc=samples.soc * 2).dsm.train(LINEAR, resampling=BLOCKS)}, "other samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            blocks.finalize(sources=sources)


def test_fold_models_are_trained_again_after_a_search(survey):
    cube, samples = survey
    forests = [xs.RandomForest(5), xs.RandomForest(2)]
    models = [
        samples.dsm.train(grid, resampling=BLOCKS).finalize(2, select="cfg_001") for grid in (forests, forests[0])
    ]
    xr.testing.assert_identical(*(cube.dsm.predict(m, bands="pi90_cv_plus_level_di_lower").compute() for m in models))
