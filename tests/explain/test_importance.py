"""Permutation, context and refit; what all methods share; and bad input."""

import pickle
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, Ridge

import xsoilcnn as xs
from tests.helpers import (
    TINY,
    fitted_model,
    forbid_computing,
    make_cube,
    make_points,
    on_grid,
    points_in_cells,
    quick_fit,
)
from tests.known_models import fit_table, formula_model, linear, linear_table, true_effects
from xsoilcnn.evaluation.bootstrap import Bootstrap
from xsoilcnn.learners.regressor import Regressor

QUICK_OPTIONS = {
    "permutation": {"draws": 2},
    "context": {"draws": 1, "by": "window"},
    "occlusion": {"draws": 1},
    "shap": {"max_draws": 16, "max_rows": 20},
    "sage": {"max_draws": 2, "max_rows": 20},
    "refit": {"seeds": 1},
    "ale": {"bins": 4},
}
FAMILIES = [replace(TINY, max_epochs=2), xs.MLP(hidden=(6,), max_epochs=2), xs.RandomForest(10), Ridge()]


def rows_of_test_set(table, model):
    return table.loc[model.predictions.query("role == 'test'").index]


def test_permuting_a_term_of_a_linear_model_adds_twice_its_variance():
    table, model = linear()
    importances = model.importance(metric="rmse", draws=30).table
    expected = np.sqrt(2 * true_effects(rows_of_test_set(table, model)).var())[importances.index]
    np.testing.assert_allclose(importances.importance, expected, rtol=0.03, atol=1e-4)
    assert importances.index.tolist() == ["a", "b", "rock", "c", "noise"]
    assert importances["rank"].tolist() == [1, 2, 3, 4, 5]
    assert (importances.lower <= importances.importance).all() and (importances.importance <= importances.upper).all()


def test_the_mean_as_fill_by_hand_in_every_metric():
    table = linear_table(200, noise=1).assign(soc=lambda frame: np.exp(frame.soc / 5))
    samples = xs.from_table(table, "soc", ["a", "b"], crs=32633, transform="log")
    run = samples.dsm.train(LinearRegression(), resampling=xs.RandomCV(k=3, test_frac=0))
    changed = np.empty(len(table))
    for train, held in run.plan.folds:
        fitted = LinearRegression().fit(table.loc[train, ["a", "b"]], np.log(table.soc[train]))
        changed[held] = np.exp(fitted.predict(table.loc[held, ["a", "b"]].assign(a=table.a[train].mean())))
    result = run.finalize().importance(fill="mean")
    before = run.predictions.predicted
    ccc = xs.metrics.ccc
    rmse = xs.metrics.rmse
    expected = {
        "importance": ccc(table.soc, before) - ccc(table.soc, changed),
        "percent": 100 - 100 * ccc(table.soc, changed) / ccc(table.soc, before),
        "rmse_gained": rmse(table.soc, changed) - rmse(table.soc, before),
        "rmse_gained_modelled": rmse(*np.log([table.soc, changed])) - rmse(*np.log([table.soc, before])),
    }
    assert result.rows == "folds"
    assert result.table.loc["a", list(expected)].to_dict() == pytest.approx(expected, rel=1e-4)


def test_within_asks_what_a_variable_adds_beyond_the_place_or_class():
    table = linear_table(400).assign(
        b=lambda frame: frame.x / 1000, side=lambda frame: np.where(frame.a > 0, "up", None)
    )
    model = fit_table(table.assign(soc=true_effects(table).sum(axis=1)), test_frac=0)

    def importance(**options):
        return model.importance(metric="rmse", **options).table.importance

    anywhere = importance()
    nearby = importance(within=2000)
    assert nearby["b"] == pytest.approx(anywhere["b"] / 5, rel=0.15)
    assert nearby["a"] == pytest.approx(anywhere["a"], rel=0.1)
    assert importance(within="rock")["rock"] < 1e-6 < anywhere["rock"]
    pd.testing.assert_series_equal(importance(within="rock"), importance(within=table.rock))
    with pytest.warns(UserWarning, match="alone in their stratum or have no label"):
        assert 0 < importance(within="side")["a"] < 0.6 * anywhere["a"]


def test_near_copies():
    """Alone, a copy is relied on for its half only, and is not needed. SAGE splits the signal; a theme holds it all."""
    table = linear_table(500, seed=2).assign(b=lambda frame: frame.a + 0.02 * frame.c)
    table["soc"] = 2 * table.a + np.random.default_rng(1).normal(0, 0.5, len(table))
    model = fit_table(table, ["a", "b", "noise"], Ridge(1))
    theme = {"both": ["a", "b"]}

    def importance(method, groups=None):
        return model.importance(method, groups=groups).table

    single = importance("permutation").importance
    together = importance("permutation", theme).importance
    assert single[["a", "b"]].max() < 0.4 * together["both"]
    assert abs(single["noise"]) < 0.003
    refit = importance("refit")
    without_both = importance("refit", theme)
    assert refit.importance.abs().max() < 0.005 < 0.8 < without_both.importance["both"]
    assert not refit.significant.any() and without_both.significant.tolist() == [True, False]
    sage = importance("sage").importance
    whole = importance("sage", theme).importance["both"]
    assert sage[["a", "b"]].tolist() == pytest.approx([whole / 2] * 2, rel=0.15)


def test_a_refit_is_a_fit_without_the_variable(tmp_path, monkeypatch):
    table = linear_table(200, noise=0.5)
    model = fit_table(table)
    without = fit_table(table, ["a", "b", "c", "noise"])
    result = model.importance("refit", output_dir=tmp_path)
    expected = (model.scores.ccc - without.scores.ccc)["soc", "test", "native"]
    assert result.table.importance["rock"] == pytest.approx(expected, rel=1e-3)
    monkeypatch.setattr(Regressor, "fit", None)
    pd.testing.assert_frame_equal(model.importance("refit", output_dir=tmp_path).table, result.table)
    with pytest.raises(TypeError, match="not callable"):
        model.importance("refit", output_dir=tmp_path, rows="folds")


@pytest.mark.parametrize(
    "damage", [lambda content: content[:-9], lambda content: content[:-40] + bytes(8) + content[-32:]]
)
def test_a_damaged_entry_of_the_refit_cache_is_trained_again(tmp_path, monkeypatch, caplog, damage):
    model = fit_table(linear_table(200, noise=0.5))
    expected = model.importance("refit", output_dir=tmp_path).table
    file = min(tmp_path.iterdir())
    content = file.read_bytes()
    file.write_bytes(damage(content))
    fits = []
    fit = Regressor.fit

    def counting_fit(*arguments):
        fits.append(1)
        return fit(*arguments)

    monkeypatch.setattr(Regressor, "fit", counting_fit)
    pd.testing.assert_frame_equal(model.importance("refit", output_dir=tmp_path).table, expected)
    assert len(fits) == 1
    assert "cut short or altered" in caplog.text
    assert file.read_bytes() == content


def test_a_seed_that_does_not_come_back_stops_the_refit():
    model = fit_table(linear_table(200, noise=0.5), model=xs.RandomForest(10))
    final = fitted_model(model).final
    relabelled = replace(final, members=tuple(replace(member, seed=member.seed + 9) for member in final.members))
    other = xs.Model(replace(fitted_model(model), final=relabelled), model._samples)
    with pytest.raises(ArithmeticError, match="Seed 51, trained again.*baseline='retrained'"):
        other.importance("refit")
    result = other.importance("refit", baseline="retrained", seeds=[52])
    assert result.table.index[0] == "a" and result.table.noise["a"] > 0


@pytest.fixture(scope="module")
def ring_survey():
    """White noise, and a target that is the mean of one layer's second ring."""
    rng = np.random.default_rng(0)
    cube = on_grid({name: rng.normal(size=(60, 60)).astype("float32") for name in ("signal", "noise")})
    rows, columns = 3 + np.array(np.divmod(rng.choice(54**2, 600, replace=False), 54))
    ring = [(i, j) for i in range(-2, 3) for j in range(-2, 3) if 2 in (abs(i), abs(j))]
    soc = np.mean([cube.signal.values[rows + i, columns + j] for i, j in ring], axis=0)
    return cube, points_in_cells(cube, rows, columns, soc=soc), xs.RandomCV(k=2, test_frac=0.25)


def test_context_finds_the_one_ring_that_matters(ring_survey):
    cube, points, design = ring_survey
    model = quick_fit(cube, points, model=LinearRegression(), windows=(3, 5, 7), resampling=design)
    rings = model.importance("context").table
    assert rings.pixels.to_dict() == {"centre": 1, "ring_1": 8, "ring_2": 16, "ring_3": 24, "context": 48}
    assert rings.importance[["centre", "ring_1", "ring_3"]].abs().max() < 1e-6 < 0.9 < rings.importance["ring_2"]
    bands = model.importance(xs.Context(rings={"near": [0, 1], "far": range(2, 9)})).table
    assert bands.importance.tolist() == pytest.approx([0, rings.importance["ring_2"]], abs=1e-5)
    variables = model.importance("context", by="variable").table
    assert variables.importance.tolist() == pytest.approx([rings.importance["context"], 0], abs=1e-5)
    assert variables.centre.abs().max() < 1e-6
    windows = model.importance("context", by="window").table.importance
    assert windows[["window_1", "window_7"]].abs().max() < 1e-6 < 0.1 < windows["window_3"] < windows["window_5"]
    report = model.importance("occlusion")
    assert report.table.ccc["baseline"] == pytest.approx(model.scores.ccc["soc", "test", "native"])
    np.testing.assert_allclose(report.table.ccc["baseline"] - report.table.ccc, report.table.importance, atol=1e-6)
    assert "The neighbourhood carries more than the centre cell." in repr(report)


def test_a_cnn_reads_the_ring_and_ignores_the_noise_layer(ring_survey):
    cube, points, design = ring_survey
    config = xs.CNN((1, 7), (4,), embedding_dim=8, embed_pool="flatten", max_epochs=20, base_lr=0.01, dropout=0)
    model = quick_fit(cube, points, model=config, resampling=design)
    rings = model.importance("context").table.importance
    layers = model.importance().table.importance
    assert rings["ring_2"] > 0.7 > 0.1 > rings[["centre", "ring_1", "ring_3"]].abs().max()
    assert layers["signal"] > 0.7 > 0.05 > abs(layers["noise"])
    windows = model.importance("context", by="window")
    assert windows.table.importance["window_7"] > 10 * abs(windows.table.importance["window_1"])
    assert set(windows.gate) == {"gate", "norm_1", "norm_7"} and len(windows.gate) == 150


def test_a_family_with_only_the_protocol_has_every_method():
    _, model = formula_model()
    for method, options in QUICK_OPTIONS.items():
        assert np.isfinite(model.importance(method, **options).table.importance).all()
    rings = model.importance("context", metric="rmse").table.importance
    assert rings["ring_1"] == 0 != rings["ring_2"]
    windows = model.importance("context", by="window", metric="rmse").table.importance
    assert windows.tolist() == pytest.approx(rings[["centre", "context"]].tolist())
    with pytest.raises(ValueError, match="'formula' has no gradients.*'sampled'"):
        model.importance(xs.SHAP("integrated_gradients"))


@pytest.mark.parametrize("family", FAMILIES, ids=["cnn", "mlp", "rf", "sklearn"])
def test_every_method_on_a_reloaded_model_of_two_targets(shared, tmp_path, family):
    cube = xs.open_predictors(shared / "data/meuse/meuse_grid.tif", categorical=["ffreq", "soil"])
    points = pd.read_csv(shared / "data/meuse/meuse.csv")
    options = {"x": "x", "y": "y", "crs": 28992, "transform": "log", "windows": (3, 7)}
    samples = cube[["dist", "ffreq", "soil"]].dsm.prepare(points, ["zinc", "om"], **options).compute()
    model = samples.dsm.train(family, resampling=xs.SpatialCV(k=2, test_frac=0), n_seeds=1).finalize(seeds=1)
    model.save(tmp_path)
    loaded = xs.load_model(tmp_path)
    shuffled = samples.isel(sample=slice(None, None, -1), predictor=[2, 0, 1])
    for method, options in QUICK_OPTIONS.items():
        result = loaded.importance(method, samples=shuffled, target="om", **options)
        assert np.isfinite(result.table[["importance", "lower", "upper"]]).all(axis=None)
        if method in {"permutation", "shap"}:
            pd.testing.assert_frame_equal(result.table, model.importance(method, target="om", **options).table)
    assert "153 validation rows" in repr(result)
    maps = cube.dsm.explain(loaded, samples=shuffled, target="om", stride=8, max_draws=4).compute()
    expected = cube.dsm.predict(model, bands="ensemble_median").ensemble_median.sel(target="om")[4::8, 4::8]
    np.testing.assert_allclose(maps.prediction, expected, rtol=1e-4)


def test_workers_of_a_cluster_give_the_same_result(model, request):
    methods = [xs.Permutation(draws=1), xs.SHAP(max_draws=8), xs.Refit(seeds=1)]
    here = [model.importance(method).table for method in methods]
    request.getfixturevalue("cluster")
    for method, expected in zip(methods, here, strict=True):
        pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).importance(method).table, expected)


def test_intervals_of_few_clustered_blocks_cover():
    rng = np.random.default_rng(0)
    blocks = np.repeat(range(8), 10)
    bootstrap = Bootstrap(blocks, 0)
    surveys = rng.normal(size=(8, 1000))[blocks] + rng.normal(size=(80, 1000))
    lower, upper = bootstrap.interval(bootstrap.means(surveys))
    assert 0.92 < np.mean((lower < 0) & (upper > 0)) < 0.97


def test_repeated_rows_do_not_narrow_the_interval():
    table = linear_table(100, noise=1)
    widths = []
    for copies in (1, 8):
        importances = fit_table(pd.concat([table] * copies, ignore_index=True), test_frac=0).importance("ale").table
        widths.append((importances.upper - importances.lower)["a"])
    assert widths[1] == pytest.approx(widths[0], rel=0.25)


def test_variables_are_predictors_dummy_sets_channels_or_themes():
    table = linear_table(200)
    dummies = pd.get_dummies(table.rock, prefix="geo_unit", dtype=float).assign(
        is_wet=(table.c > -5) * 1.0, is_steep=(table.b > 10) * 1.0
    )
    model = fit_table(table.join(dummies), ["a", "b", *dummies], Ridge(1e-6))
    result = model.importance("ale")
    assert set(result.table.index) == {"a", "b", "geo_unit", "is_wet", "is_steep"}
    assert result.curves["geo_unit"].effect.idxmax() == "geo_unit_granite"
    themed = model.importance(groups={"ground": ["geo_unit", "b"], "alone": "a"})
    assert set(themed.table.index) == {"ground", "alone", "is_wet", "is_steep"}
    channels = linear()[1].importance(groups="channel").table
    assert set(channels.index) == {"a", "b", "c", "noise", "rock=chalk", "rock=granite", "rock=loess"}
    with pytest.warns(UserWarning, match="split the classes of 'rock'"):
        linear()[1].importance(groups={"hard": "rock=granite"})


def test_a_class_that_one_fold_never_met(cube):
    points = make_points(cube)
    cube.geology.loc[points.geometry.y[0], points.geometry.x[0]] = 99
    model = quick_fit(cube, points, model=Ridge(), windows=3)
    assert len({len(fold.encoding.channels) for fold in fitted_model(model).primary_cv.fold_models}) == 2
    assert model.importance(groups="channel").table.index[0] == "ndvi"
    assert model.importance("ale").curves["geology"].rows["99"] == 1
    assert model.importance("shap", groups="channel", max_draws=8).table.index[0] == "ndvi"


def test_weights_come_from_fold_rows_and_are_shared_among_channels():
    table, model = linear()
    with pytest.raises(ValueError, match="rows='folds'"):
        model.applicability(model.importance())
    result = model.importance(rows="folds", groups={"theme": ["a", "b"]})
    value = result.table.importance.clip(lower=0)
    expected = {"a": value["theme"] / 2, "b": value["theme"] / 2, "c": value["c"], "rock": value["rock"] / 3}
    assert result.weights().to_dict() == pytest.approx(expected | {"noise": value["noise"]})
    strange = table.head(50).assign(noise=40)
    assert model.applicability("equal").predict(strange).aoa.max() == 0
    assert model.applicability(result).predict(strange).aoa.mean() > 0.9
    with pytest.raises(ValueError, match="No variable has a positive importance"):
        replace(result, table=-result.table[["importance"]].abs()).weights()
    with pytest.raises(ValueError, match="where a model reads"):
        formula_model()[1].importance("context").weights()


def test_comparison():
    from scipy.stats import spearmanr

    _, model = linear()
    results = [model.importance(), model.importance("shap"), model.importance("shap", random_state=1)]
    results.append(replace(results[0], table=results[0].table.assign(importance=[2, 5, 4, 1, 3.0])))
    comparison = xs.compare_importance(results)
    assert comparison.agreement.index.tolist() == ["Permutation 1", "SHAP 2", "SHAP 3", "Permutation 4"]
    assert comparison.agreement.iloc[0, 3] == pytest.approx(spearmanr([5, 4, 3, 2, 1], [2, 5, 4, 1, 3]).statistic)
    assert comparison.table.loc["a", (slice(None), "Permutation 4")].tolist() == [2, 4, 0.4]
    assert comparison.pointwise["SHAP 2", "SHAP 3"].correlation["a"] > 0.95
    with pytest.raises(ValueError, match="no variable in common"):
        xs.compare_importance({"one": results[0], "other": formula_model()[1].importance()})
    with pytest.raises(TypeError, match="two or more"):
        xs.compare_importance(results[0])


def test_every_result_shows_users_text_as_text(points):
    name = r"<b>$\oops$</b>"
    cube = make_cube().rename(ndvi=name)
    model = quick_fit(cube, points.rename(columns={"soc": f"{name}!"}), f"{name}!", model=Ridge(), windows=3)
    results = [
        model.importance(method, **QUICK_OPTIONS[method]) for method in ("permutation", "shap", "ale", "occlusion")
    ]
    results += [model.importance("context", by="variable"), xs.compare_importance({name: results[0], "b": results[1]})]
    figures = [xs.plot_explanation(cube.dsm.explain(model, stride=5, max_draws=2))]
    for result in results:
        assert name in repr(result)
        assert "<b>" not in result._repr_html_() and "&lt;b&gt;" in result._repr_html_()
        figures.append(np.ravel(result.plot())[0].figure)
    for figure in figures:
        figure.draw_without_rendering()
        assert any(r"\$\oops\$" in text.get_text() for text in figure.findobj(plt.Text))
        plt.close(figure)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "permute"}, "Did you mean 'permutation'"),
        ({"method": 3}, "method must be a name"),
        ({"draw": 3}, "option of Permutation: 'draw'. Did you mean 'draws'"),
        ({"groups": {"green": ["nvdi"]}}, "in the group 'green': 'nvdi'. Did you mean 'ndvi'"),
        ({"groups": {"one": ["ndvi"], "two": ["elevation", "ndvi"]}}, "overlap: 'ndvi' in 'two' is already in 'one'"),
        ({"groups": {"ndvi": ["elevation"]}}, "name of a variable that is not in it"),
        ({"groups": {"none": []}}, "holds no predictor"),
        ({"groups": ["ndvi"]}, "groups must be 'channel', or themes"),
        ({"rows": "test"}, "no test rows.*Use rows='folds'"),
        ({"rows": "training"}, "reward overfitting"),
        ({"target": "clay"}, "Unknown target"),
        ({"metric": "bias"}, "metric must be one of 'ccc', 'rmse', 'mae'"),
        ({"fill": "mean", "within": 500}, "takes no donors"),
        ({"method": "context", "rings": {"far": [4]}}, "no cell in the model's window. Use rings 0 to 3"),
        ({"method": "shap", "estimator": "kernel"}, "estimator must be one of"),
        ({"method": "sage", "tolerance": -1}, "tolerance must be a number"),
    ],
)
def test_bad_options_are_refused_before_any_work(model, options, message):
    with forbid_computing(), pytest.raises((ValueError, TypeError), match=message):
        model.importance(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"within": 1}, "No two rows share a stratum"),
        ({"within": [1, 2]}, "a label for each of the 600 samples"),
        ({"blocks": 1e9}, "one block"),
        ({"method": "context"}, "reads only the centre cell"),
        ({"method": "refit", "seeds": [7]}, "seeds must be among"),
    ],
)
def test_options_that_do_not_suit_the_rows_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        linear()[1].importance(**options)


def test_too_many_variables_for_exact_values_and_no_held_out_rows():
    table = linear_table(60).assign(**{f"v{i}": np.sin(np.arange(60) * (i + 1)) for i in range(11)})
    model = fit_table(table, [f"v{i}" for i in range(11)], test_frac=0, cv_plus=False)
    for method in (xs.SHAP("exact"), xs.SAGE("exact")):
        with forbid_computing(), pytest.raises(ValueError, match="11 variables.*groups=.*'sampled'"):
            model.importance(method)
    with pytest.raises(ValueError, match="kept no fold models.*cv_plus=False"):
        model.importance()
    assert model.importance("ale").rows == "training"


def test_samples_that_are_not_the_models_are_refused(model, samples):
    assert len(model.importance(samples=samples, draws=1).table) == 3
    rim = samples.patches.where((samples.patch_x == 0) | (samples.predictor != "ndvi"), 0.9)
    others = {
        "they lack the samples 0": samples.isel(sample=slice(1, None)),
        "their points lie elsewhere": samples.assign_coords(x=samples.x + 50),
        "other values of 'soc'": samples.assign(soc=samples.soc * 10),
        "other values of 'ndvi'": samples.assign(patches=samples.patches.where(samples.predictor != "ndvi", 0.9)),
        "stored predictions come back changed": samples.assign(patches=rim),
        "lack the model's predictors": samples.isel(predictor=[0, 1]),
        "These are not samples": make_cube(),
        "Pass samples=": None,
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            xs.Model(fitted_model(model)).importance(samples=other)
