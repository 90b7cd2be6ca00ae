"""Ranking, failures, resuming, the frozen test set and the report."""

import html
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from scipy.stats import ttest_rel
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge

import xsoilcnn as xs
from tests.helpers import TINY
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.tasks import FitTask

FOLDS = xs.SpatialCV(k=4)
FOREST = xs.RandomForest(8)
LEAVES = {"min_samples_leaf": [1, 4, 60]}


class Fragile(RegressorMixin, BaseEstimator):
    def __init__(self, most_rows=0):
        self.most_rows = most_rows

    def fit(self, X, y):
        if len(X) > self.most_rows:
            raise MemoryError("too many rows")
        self.inner_ = Ridge().fit(X, y)
        return self

    def predict(self, X):
        return self.inner_.predict(X)


@pytest.fixture
def run(samples):
    return samples.dsm.train(FOREST, param_grid=LEAVES, resampling=FOLDS, n_seeds=3)


@pytest.fixture
def trained_seeds(monkeypatch):
    """The seeds that forests were trained with."""
    seeds = []
    fit = xs.RandomForest.fit

    def recording_fit(self, patches, targets, groups, seed):
        seeds.append(seed)
        return fit(self, patches, targets, groups, seed)

    monkeypatch.setattr(xs.RandomForest, "fit", recording_fit)
    return seeds


@pytest.mark.parametrize(("metric", "sign"), [("ccc", 1), ("rmse", -1)])
def test_one_se_takes_the_simplest_near_the_best(samples, metric, sign):
    grid = {"n_estimators": [40, 20], "min_samples_leaf": [3, 60]}
    run = samples.dsm.train(FOREST, param_grid=grid, resampling=FOLDS, n_seeds=2, metric=metric, race=False)
    summary = run.summary
    gain = sign * summary[metric]
    assert gain.is_monotonic_decreasing
    near = summary[gain >= gain.iloc[0] - summary[f"{metric}_se"].iloc[0]]
    assert 1 < len(near) < 4
    assert run.chosen == near.complexity.idxmin()
    assert run.finalize(1, select="rank1").config == run.configs[summary.index[0]]


def test_the_noise_floor_is_the_spread_of_seeds(run):
    repeats = run.scores.rmse.to_numpy().reshape(3 * 4, 3)
    expected = [np.median(repeats.std(axis=1, ddof=1)), np.ptp(repeats, axis=1).max()]
    assert run.noise_floor.loc["soc", "rmse"].tolist() == pytest.approx(expected)


def test_metrics_pooled_by_fold_and_by_quantile(run):
    rows = run.predictions
    errors = (rows.predicted - rows.observed).abs()
    assert run.metrics().mae["soc", "cv", "native"] == pytest.approx(errors.mean())
    by_fold = run.metrics("fold").query("scale == 'native'")
    np.testing.assert_allclose(by_fold.mae, errors.groupby(rows.fold).mean())
    by_quantile = run.metrics("quantile").query("scale == 'native'")
    groups = errors.groupby(pd.qcut(rows.observed, [0, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1]), observed=True)
    assert by_quantile.n.tolist() == groups.size().tolist()
    assert by_quantile.index[0][-1] == "Q0–Q25"
    np.testing.assert_allclose(by_quantile.mae[:5], groups.mean()[:5])


def test_runs_are_compared_over_paired_folds(samples, run):
    ridge = samples.dsm.train(Ridge(), resampling=run.plan)
    ours = run.scores.query("config == @run.chosen").groupby("fold").rmse.mean()
    test = ttest_rel(ours, ridge.scores.groupby("fold").rmse.mean())
    plain, corrected = (run.compare(ridge, corrected=flag).loc["soc", "rmse"] for flag in (False, True))
    assert [plain.p_value, plain.lower, plain.upper] == pytest.approx([test.pvalue, *test.confidence_interval()])
    assert (corrected.upper - corrected.lower) / (plain.upper - plain.lower) == pytest.approx(np.sqrt(1 + 4 / 3))
    assert run.compare("cfg_003", config="cfg_001").difference["soc", "ccc"] > 0
    with pytest.raises(ValueError, match="do not pair"):
        run.compare(samples.dsm.train(Ridge(), resampling=xs.RandomCV(k=4)))


def test_holdouts_and_leave_one_out_designs_rank_too(cube, samples):
    for design in (xs.HoldoutCV(0.3), xs.NNDM(cube)):
        run = samples.dsm.train(Ridge(), param_grid={"alpha": [1e6, 1]}, resampling=design)
        assert run.chosen == "cfg_002"
        assert run.summary.ccc.iloc[0] == pytest.approx(run.metrics().ccc["soc", "cv", "native"])
        assert np.isfinite(cube.dsm.predict(run.finalize()).aoa.threshold)
        with pytest.raises(ValueError, match="needs 3 folds"):
            run.compare("cfg_001")


def test_a_failed_unit_is_reported_and_unranks_its_configuration(samples):
    design = xs.RegionCV(np.repeat([0, 1, 2], [20, 50, 50]), test_frac=0)
    with pytest.warns(UserWarning, match="1 units of cfg_001 failed.*MemoryError: too many rows"):
        run = samples.dsm.train([Fragile(80), Ridge(1e6)], resampling=design)
    assert run.summary.failed.to_dict() == {"cfg_002": 0, "cfg_001": 1}
    assert run.summary.loc["cfg_001", ["rank", "ccc", "rmse"]].isna().all()
    assert run.scores.error[0] == "MemoryError: too many rows"
    assert run.chosen == "cfg_002"
    with pytest.raises(ValueError, match="1 units of cfg_001 failed"):
        run.finalize(select="cfg_001")
    with pytest.raises(MemoryError, match="too many rows"):
        samples.dsm.train(Fragile(80), resampling=design)
    with pytest.raises(MemoryError, match="in the final fit"):
        samples.dsm.train(Fragile(110), resampling=design).finalize()


def test_a_killed_run_resumes_from_its_finished_units(tmp_path, samples, trained_seeds):
    samples.to_zarr(tmp_path / "samples.zarr")
    script = """
import time, xarray as xr, xsoilcnn as xs
fit = xs.RandomForest.fit
xs.RandomForest.fit = lambda *arguments: time.sleep(0.2) or fit(*arguments)
grid, folds = {"min_samples_leaf": [1, 4, 60]}, xs.SpatialCV(k=4)
xr.open_zarr("samples.zarr").dsm.train(xs.RandomForest(8), param_grid=grid, resampling=folds, output_dir="run")
"""

    def finished():
        return list((tmp_path / "run").glob("units/*.safetensors"))

    with subprocess.Popen([sys.executable, "-W", "ignore", "-c", script], cwd=tmp_path) as process:
        while len(finished()) < 3 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    kept = len(finished())
    assert 3 <= kept < 36
    finished()[0].write_bytes(b"cut short")
    resumed = samples.dsm.train(FOREST, param_grid=LEAVES, resampling=FOLDS, output_dir=tmp_path / "run")
    assert len(trained_seeds) == 36 - kept + 1
    pd.testing.assert_frame_equal(resumed.scores, samples.dsm.train(FOREST, param_grid=LEAVES, resampling=FOLDS).scores)


def test_a_folder_refuses_changed_inputs_but_takes_a_wider_search(tmp_path, samples, trained_seeds):
    def train(changed=samples, model=FOREST, **options):
        return changed.dsm.train(model, **{"resampling": FOLDS, "n_seeds": 1, "output_dir": tmp_path} | options)

    train()
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    for changes, name in [
        ({"changed": samples.assign(soc=samples.soc + 1)}, "targets"),
        ({"changed": samples.assign(patches=samples.patches + 1)}, "predictors"),
        ({"resampling": replace(FOLDS, k=3)}, "folds"),
        ({"clamp": (0, 1e4)}, "clamp"),
    ]:
        with pytest.raises(ValueError, match=f"started with other {name}"):
            train(**changes)
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    train(model=[xs.RandomForest(3, features="centre"), FOREST])
    assert len(trained_seeds) == 8
    with pytest.raises(FileExistsError, match="not a run"):
        train(output_dir=tmp_path / "units")


def test_the_selection_is_frozen_in_memory_and_on_disk(tmp_path, cube, samples, trained_seeds):
    def train(**options):
        return samples.dsm.train(FOREST, param_grid=LEAVES, resampling=FOLDS, output_dir=tmp_path, **options)

    run = train()
    with pytest.raises(ValueError, match="select is empty"):
        run.finalize(select=[])
    with pytest.raises(ValueError, match="stays frozen"):
        run.score_test_grid()
    models = run.finalize(2, select=["cfg_003", "cfg_001"])
    assert [model.config.min_samples_leaf for model in models.values()] == [60, 1]
    assert (run.chosen, run.selection.rule) == ("cfg_003", "manual")
    assert "](observed_predicted.png)" in (tmp_path / "cfg_003/report.md").read_text()
    trained_seeds.clear()
    for same in (run, train()):
        with pytest.raises(ValueError, match="frozen as 'cfg_003', 'cfg_001'.*cannot change to 'cfg_002'"):
            same.finalize(select="cfg_002")
        again = same.finalize(2)
        xr.testing.assert_identical(cube.dsm.predict(again).compute(), cube.dsm.predict(models["cfg_003"]).compute())
        same.score_test_grid()
    assert not trained_seeds
    with pytest.raises(ValueError, match="frozen selection"):
        train(n_seeds=4)


def test_optimism_is_the_lead_of_the_best_on_the_test_set(samples):
    run = samples.dsm.train(Ridge(), param_grid={"alpha": [1, 1e4]}, resampling=FOLDS)
    run.finalize(select="cfg_002")
    result = run.score_test_grid()
    data = run._search.data
    test = run.plan.test

    def test_ccc(config):
        fits = [FitTask(run.configs[config], train, test, 0)(data) for train, _ in run.plan.split()]
        return np.mean([xs.metrics.ccc(samples.soc[test], np.expm1(fit.predicted[:, 0])) for fit in fits])

    assert (result.chosen, result.best) == ("cfg_002", "cfg_001")
    assert result.optimism == pytest.approx(test_ccc("cfg_001") - test_ccc("cfg_002"), abs=1e-6)
    assert 0 < result.interval[0] < result.optimism < result.interval[1]
    assert "beyond" in repr(result)
    with pytest.raises(ValueError, match="no test set"):
        samples.dsm.train(Ridge(), resampling=xs.SpatialCV(test_frac=0)).score_test_grid()


def test_tuning_never_touches_a_reserved_row(monkeypatch, samples):
    seen = set()
    patches = TrainingData.patches

    def recording_patches(self, rows, encoding):
        seen.update(rows)
        return patches(self, rows, encoding)

    monkeypatch.setattr(TrainingData, "patches", recording_patches)
    run = samples.dsm.train([TINY, FOREST], resampling=replace(FOLDS, calibration_frac=0.15), n_seeds=1)
    assert seen == set(run.plan.final)


def test_test_targets_move_nothing_in_selection_tuning_or_calibration(cube, samples):
    design = replace(FOLDS, calibration_frac=0.15)
    changed = samples.copy(deep=True)
    changed.soc.values[design.plan(samples).test] = -0.9
    results = []
    for version in (samples, changed):
        selection = version.dsm.select_features(FOREST, resampling=design, method="recursive")
        run = selection.train(param_grid=LEAVES)
        results.append((selection.tried, run.summary, cube.dsm.predict(run.finalize(2)).compute()))
    pd.testing.assert_frame_equal(results[0][0], results[1][0])
    pd.testing.assert_frame_equal(results[0][1], results[1][1])
    xr.testing.assert_identical(results[0][2], results[1][2])


@pytest.mark.parametrize("model", [TINY, FOREST, xs.MLP(max_epochs=3), Ridge()], ids=["cnn", "rf", "mlp", "ridge"])
def test_validation_targets_never_reach_their_fold_model(samples, model):
    plan = FOLDS.plan(samples)
    changed = samples.copy(deep=True)
    changed.soc.values[plan.folds[0][1]] *= 30
    first, second = (s.dsm.train(model, resampling=plan, n_seeds=2).predictions for s in (samples, changed))
    np.testing.assert_array_equal(first.predicted[first.fold == 0], second.predicted[second.fold == 0])
    assert (first.predicted[first.fold == 1] != second.predicted[second.fold == 1]).mean() > 0.9


def test_a_calibration_set_sets_the_intervals(cube, samples):
    model = samples.dsm.train(FOREST, resampling=replace(FOLDS, calibration_frac=0.2), n_seeds=1).finalize(2)
    rows = model.predictions.query("role == 'calibration'")
    errors = np.sort(np.abs(np.log1p(rows.observed) - np.log1p(rows.predicted)))
    band = cube.dsm.predict(model, bands="pi90_split_constant_upper").pi90_split_constant_upper
    assert band.score_quantile == pytest.approx(errors[-(-9 * (len(rows) + 1) // 10) - 1])
    assert cube.dsm.predict(model).pi90_upper.method == "split"


def test_samples_travel_once_to_each_worker(monkeypatch, samples):
    pickled = []
    monkeypatch.setattr(TrainingData, "__getstate__", lambda self: pickled.append(1) or vars(self), raising=False)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(processes=True, **options) as cluster, Client(cluster):
        there = samples.dsm.train(FOREST, param_grid=LEAVES, resampling=FOLDS)
        assert len(pickled) == 1
        selected = samples.dsm.select_features(Ridge(), resampling=FOLDS, min_features=1).tried
        assert len(pickled) == 2
    pd.testing.assert_frame_equal(there.scores, samples.dsm.train(FOREST, param_grid=LEAVES, resampling=FOLDS).scores)
    pd.testing.assert_frame_equal(
        selected, samples.dsm.select_features(Ridge(), resampling=FOLDS, min_features=1).tried
    )


def test_the_report_declares_hyperparameters_scores_and_a_plot(ax, cube, points):
    name = "<b>a|b</b> *$^$*"
    points.loc[0, "soc"] = np.nan
    samples = cube.dsm.prepare(points.rename(columns={"soc": name}), name, windows=3)
    model = samples.dsm.train(FOREST, param_grid=LEAVES, resampling=FOLDS).finalize(2)
    declared = model.hyperparameters
    assert declared.loc["min_samples_leaf", ["chosen_by", "tried"]].tolist() == ["search", "1; 4; 60"]
    assert declared.loc["n_estimators", ["value", "chosen_by"]].tolist() == ["8", "fixed"]
    for text in (model.report(), model._repr_html_()):
        assert all(part in text for part in ["min_samples_leaf", "test", "data:image/png", "1 dropped as"])
        assert "1 dropped as 'missing target'" in html.unescape(text)
        assert "<b>" not in text
    assert r"| &lt;b&gt;a\|b&lt;/b&gt; \*\$^\$\* | test | native |" in model.report()
    assert sum(len(points.get_offsets()) for points in model.plot(ax=ax).collections) == 119


def test_a_tiny_fold_is_neither_hidden_nor_inflated(samples):
    run = samples.dsm.train(Ridge(), resampling=xs.RegionCV(np.repeat([0, 1, 2], [60, 59, 1]), test_frac=0))
    assert run.summary.rmse.item() == pytest.approx(run.metrics().rmse["soc", "cv", "native"])


def test_a_selection_frozen_by_another_search_is_never_taken_by_id(tmp_path, samples):
    first, second = (
        samples.dsm.train(Ridge(), param_grid={"alpha": alphas}, resampling=FOLDS, output_dir=tmp_path)
        for alphas in ([1, 1000], [1e5, 1, 1000])
    )
    first.finalize(1)
    with pytest.raises(ValueError, match="from another search"):
        second.finalize(1)
