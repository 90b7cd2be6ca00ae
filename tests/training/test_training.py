from dataclasses import replace

import dask
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from sklearn.linear_model import Ridge

import xsoilcnn as xs
from tests.helpers import TINY, assert_same_map, fitted_model, make_cube, make_points, quick_fit
from xsoilcnn.learners.registry import configurations

FOLDS = xs.SpatialCV(k=3)


def weights(model, seed):
    return next(member.arrays for member in fitted_model(model).final.members if member.seed == seed)


def test_a_seed_gives_the_same_weights_whatever_runs_beside_it(samples):
    run = samples.dsm.train(replace(TINY, dropout=0.3), resampling=FOLDS, n_seeds=1)
    state = torch.get_rng_state()
    threads = torch.get_num_threads()
    with dask.config.set(scheduler="synchronous"), torch.no_grad():
        alone = run.finalize([44])
    with dask.config.set(num_workers=4):
        among_others = run.finalize(6)
    np.testing.assert_equal(weights(alone, 44), weights(among_others, 44))
    assert not np.array_equal(*(weights(among_others, seed)["head.0.weight"] for seed in (43, 44)))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == threads


def test_the_test_rows_change_nothing_but_the_test_scores(cube, samples):
    test = FOLDS.plan(samples).test
    changed = samples.compute().copy(deep=True)
    changed.soc.values[test] = -0.5
    changed.patches.values[test] += 5
    runs = [s.dsm.train([TINY, replace(TINY, windows=(5,))], resampling=FOLDS, n_seeds=1) for s in (samples, changed)]
    pd.testing.assert_frame_equal(runs[0].summary, runs[1].summary)
    assert not set(runs[0].predictions.index) & set(samples["sample"].values[test])
    first, second = (run.finalize(2) for run in runs)
    xr.testing.assert_identical(cube.dsm.predict(first).compute(), cube.dsm.predict(second).compute())
    assert first.scores.n["soc", "test", "native"] == len(test)
    assert first.scores.rmse["soc", "test", "native"] != second.scores.rmse["soc", "test", "native"]
    tested = first.predictions.query("role == 'test'")
    np.testing.assert_allclose(tested.predicted, first.predict(samples).ensemble_median[test], rtol=1e-5)


def test_the_units_of_the_target_do_not_matter(cube, points):
    maps = [cube.dsm.predict(quick_fit(cube, points.assign(soc=points.soc * factor))) for factor in (1, 1000)]
    np.testing.assert_allclose(maps[1].ensemble_median, 1000 * maps[0].ensemble_median, rtol=1e-4)


@pytest.mark.parametrize("loss", ["smooth_l1", "mse", "mae"])
def test_each_loss_learns_a_signal_that_only_the_context_holds(loss):
    cube = make_cube(40, 40)[["ndvi", "geology"]]
    cube["ndvi"] = cube.ndvi.copy(data=np.random.default_rng(0).normal(size=(40, 40)).astype("float32"))
    points = make_points(cube.isel(x=slice(1, -1), y=slice(1, -1)), 600)
    ring = cube.ndvi.rolling(x=3, y=3, center=True).sum() - cube.ndvi
    points["soc"] = ring.sel(x=xr.DataArray(points.geometry.x), y=xr.DataArray(points.geometry.y)).values
    config = xs.CNN((3,), (8,), embedding_dim=16, loss_fn=loss, max_epochs=25, batch_size=32)
    samples = cube.dsm.prepare(points, "soc", windows=3)
    run = samples.dsm.train(config, resampling=xs.RandomCV(k=2, test_frac=0), n_seeds=1)
    assert run.summary.nse.item() > 0.75


def test_the_summary_averages_seeds_before_folds(samples):
    run = samples.dsm.train([replace(TINY, max_epochs=1), replace(TINY, max_epochs=8)], resampling=FOLDS, n_seeds=2)
    assert len(run.scores) == 2 * 3 * 2
    by_fold = run.scores.query("config == 'cfg_001'").rmse.to_numpy().reshape(3, 2).mean(axis=1)
    row = run.summary.loc["cfg_001"]
    assert (row.rmse, row.rmse_se) == pytest.approx((by_fold.mean(), by_fold.std(ddof=1) / np.sqrt(3)))
    assert run.summary.ccc.idxmax() == run.summary.index[0]
    assert row.complexity == TINY.n_parameters(5)
    np.testing.assert_array_equal(run.predictions.observed, samples.soc[run.plan.final])
    assert run.finalize(1).config == run.configs[run.chosen]


def test_a_family_name_gives_its_default_and_distinct_draws():
    grid = configurations("soilcnn", (3, 9, 15), 1100, tune_length=40, seed=42)
    assert grid[0] == xs.CNN((3, 15))
    assert len(set(grid)) == 40
    assert {config.batch_size for config in grid} == {128, 256}
    assert {config.windows for config in grid} == {(3,), (9,), (15,), (3, 9), (3, 15), (9, 15)}
    assert (
        grid
        == configurations("soilcnn", (3, 9, 15), 1100, tune_length=40, seed=42)
        != configurations("soilcnn", (3, 9, 15), 1100, tune_length=40, seed=1)
    )


def test_fit_is_the_three_steps(cube, points):
    model = quick_fit(cube, points, transform="log", random_state=7, seeds=2)
    samples = cube.dsm.prepare(points, "soc", windows=(3, 7), transform="log")
    run = samples.dsm.train(TINY, resampling=xs.SpatialCV(k=2, test_frac=0), n_seeds=1, random_state=7)
    assert_same_map(cube.dsm.predict(model).compute(), cube.dsm.predict(run.finalize(2)).compute(), 0, 0)
    assert (model.seeds, model.windows, len(model.predictions)) == ([7, 8], (3, 7), 120)


def test_predictions_are_clamped_only_where_the_data_or_the_user_say_so(cube, points):
    def map_of(values, **options):
        return cube.dsm.predict(quick_fit(cube, points.assign(soc=values), **options)).compute()

    assert map_of(points.soc).pi90_lower.min() == 0
    assert map_of(points.soc - 20).ensemble_median.min() < 0
    assert map_of(points.soc, clamp=(None, None)).pi90_lower.min() < 0
    assert map_of(points.soc.clip(upper=9), clamp=(0, 9)).pi90_upper.max() == 9


def test_several_targets_with_gaps(cube, points):
    points = points.assign(ph=4 + np.log(points.soc).where(np.arange(120) % 3 > 0))
    model = quick_fit(cube, points, ["soc", "ph"], units={"ph": "1"}, seeds=2)
    assert model.scores.n.tolist() == [120, 80]
    maps = cube.dsm.predict(model).compute()
    assert (maps.pi90_upper.dims, maps.di.dims) == (("target", "y", "x"), ("y", "x"))
    ph = maps.sel(target="ph")
    assert 5 < ph.ensemble_median.min() < ph.ensemble_median.max() < 7
    assert (ph.pi90_upper - ph.ensemble_median).max() < (maps.pi90_upper - maps.ensemble_median).sel(target="soc").min()


def test_selected_rows_and_predictors_train(samples):
    part = samples.isel(sample=slice(0, 80)).sel(predictor=["geology", "ndvi"])
    model = part.dsm.train(TINY, resampling=FOLDS, n_seeds=1).finalize(1)
    assert model.predictors == ["geology", "ndvi"]
    assert model.predict(samples).ensemble_median.notnull().all()


def test_bad_training_calls(cube, points, samples):
    with pytest.raises(ValueError, match="not samples"):
        cube.dsm.train()
    with pytest.raises(ValueError, match="Unknown model 'cnm'"):
        samples.dsm.train("cnm")
    with pytest.raises(ValueError, match="window of 15 cells is needed, but the samples hold 7"):
        samples.dsm.train(xs.CNN((15,)))
    with pytest.raises(ValueError, match="made for other points"):
        samples.isel(sample=slice(None, None, -1)).dsm.train(resampling=FOLDS.plan(samples))
    with pytest.raises(ValueError, match="outside clamp"):
        samples.dsm.train(clamp=(0, 1))
    with pytest.raises(ValueError, match="nothing to learn"):
        cube.dsm.fit(points.assign(soc=3), "soc")


def test_fit_reserves_rows_only_when_asked(cube, points):
    def roles(design):
        return quick_fit(cube, points, model=xs.RandomForest(2), resampling=design).predictions.role

    for design in (xs.KNNDM(cube, k=2), xs.RandomCV(k=2), xs.SpatialCV(k=2)):
        assert roles(design).tolist() == ["cv"] * len(points)
    assert (roles(xs.RandomCV(k=2, test_frac=0.15)) == "test").sum() == 18
    assert len(xs.RandomCV().plan(cube.dsm.prepare(points, "soc", windows=1)).test) == 18


@pytest.mark.parametrize(
    ("name", "options", "is_share"),
    [
        ("SNDMHT_A", {}, True),
        ("sand", {"transform": "log1p"}, True),
        ("saturation", {"units": "%"}, True),
        ("TotalSand", {"units": "g/100g"}, True),
        ("soc_ton_ha", {}, False),
        ("depth_to_clay", {}, False),
        ("sand", {"units": "t/ha"}, False),
    ],
)
def test_a_percentage_stays_within_100_in_every_band(cube, points, name, options, is_share):
    values = 99 * points.soc.rank(pct=True) ** 0.3
    model = quick_fit(cube, points.assign(**{name: values}), name, model=Ridge(), **options)
    maps = cube.dsm.predict(model).drop_vars(["di", "aoa"]).to_dataarray().compute()
    assert maps.min() >= 0
    assert maps.max() == 100 if is_share else maps.max() > 100
