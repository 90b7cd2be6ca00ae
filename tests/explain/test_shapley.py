"""SHAP, SAGE and ALE, against closed forms, brute force and Captum."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import xsoilcnn as xs
from tests.helpers import fitted_model
from tests.known_models import (
    CLASS_EFFECTS,
    SLOPES,
    FormulaEngine,
    coastal_network,
    encoded,
    fit_table,
    formula,
    formula_model,
    linear,
    linear_table,
    trend,
    true_effects,
)
from xsoilcnn.learners._torch.inspectors import NeuralInspector
from xsoilcnn.learners._torch.layers import load_weights
from xsoilcnn.learners._torch.network import Network, as_batch


def centred_effects(table, model, labels):
    """A linear model's SHAP values: each term less its mean over the training rows."""
    effects = true_effects(table)
    return effects.loc[labels] - effects.loc[fitted_model(model).training["sample"]].mean()


def random_network(**options):
    """Return a network of random weights, with its own predictions in place of those that training stored."""
    _, samples, model = coastal_network(**options)
    training = fitted_model(model).training
    predicted = model.predict(samples.sel(sample=training["sample"].to_numpy()), bands="ensemble_median")
    training = training.assign(predicted_0=predicted.ensemble_median.to_numpy())
    return xs.Model(replace(fitted_model(model), training=training), samples)


@pytest.mark.parametrize("estimator", ["exact", "sampled"])
def test_shap_of_a_linear_model(estimator):
    table, model = linear()
    result = model.importance(xs.SHAP(estimator, max_draws=360, tolerance=0, max_rows=30))
    expected = centred_effects(table, model, result.values.index)
    pd.testing.assert_frame_equal(result.values, expected, atol=1e-4, check_names=False)
    np.testing.assert_allclose(result.table.importance, expected.abs().mean()[result.table.index], atol=1e-4)
    assert result.table.direction[["a", "b"]].tolist() == pytest.approx([1, -1])
    assert np.isnan(result.table.direction["rock"])


def test_shap_stops_on_its_tolerance_and_its_errors_are_honest():
    table, model = linear()
    loose, tight = (model.importance("shap", tolerance=tolerance) for tolerance in (0.3, 0.15))
    for result, tolerance in [(loose, 0.3), (tight, 0.15)]:
        assert 0.7 * tolerance < np.linalg.norm(result.errors) / np.linalg.norm(result.values) <= tolerance
        scores = ((result.values - centred_effects(table, model, result.values.index)) / result.errors)[["a", "b", "c"]]
        assert 0.7 < scores.stack().std() < 1.3


def test_shapley_values_of_an_interaction_by_brute_force():
    _, model = formula_model()
    result = model.importance(xs.SHAP(max_draws=500, tolerance=0, max_rows=6))
    assert result.method.estimator == "exact"
    backgrounds = encoded(model, fitted_model(model).training["sample"])[0]
    # Their gaps, beyond the grid's edge, take the value of their centre.
    backgrounds = np.where(backgrounds == 0, backgrounds[:, 2:3, 2:3], backgrounds)
    expected = np.zeros((6, 3))
    for row, (cell, place) in enumerate(zip(*encoded(model, result.values.index), strict=True)):
        for order in permutations(range(3)):
            known = [np.isin([0, 1, 2, 2, 2], order[:size]) | (cell == 0) for size in range(4)]
            worths = [formula(np.where(is_known, cell, backgrounds), place[None]).mean() for is_known in known]
            expected[row, list(order)] += np.diff(worths) / 6
    np.testing.assert_allclose(result.values, expected, atol=1e-4)
    sampled = model.importance(xs.SHAP("sampled", max_draws=4 * len(backgrounds), tolerance=0, max_rows=6))
    assert (np.abs(sampled.values - expected) <= 4 * sampled.errors + 1e-4).all(axis=None)


def test_what_a_model_takes_from_the_place_is_in_the_reference():
    _, model = formula_model()
    result = model.importance("shap", tolerance=0)
    cells, places = encoded(model, result.values.index)
    inland = (cells != 0).all(axis=(1, 2, 3))
    assert np.ptp((result.predictions.reference - trend(places))[inland]) < 1e-4
    np.testing.assert_allclose(result.predictions.reference + result.values.sum(axis=1), formula(cells, places), 1e-5)


def plain_networks(model):
    final = fitted_model(model).final
    return [
        load_weights(Network(final.learner.architecture, len(final.encoding.channels), 1), member.arrays)
        for member in final.members
    ]


def by_variable(attributions):
    return np.add.reduceat(attributions.sum((2, 3)).detach().numpy(), [0, 1, 2], axis=1)


def test_integrated_gradients_are_captums():
    captum = pytest.importorskip("captum.attr")
    network = random_network()
    result = network.importance(xs.SHAP("integrated_gradients", steps=20, max_rows=12), rows="training")
    cells = as_batch(encoded(network, result.values.index)[0])
    options = {"n_steps": 20, "method": "riemann_middle", "target": 0}
    by_seed = [captum.IntegratedGradients(member).attribute(cells, **options) for member in plain_networks(network)]
    expected = sum(by_seed) / 2
    np.testing.assert_allclose(result.values, by_variable(expected), atol=1e-4 * result.values.abs().max(axis=None))
    np.testing.assert_allclose(result.pixels, expected.sum(1).abs().mean(0).detach(), rtol=1e-3, atol=1e-8)
    assert result.rings.pixels.tolist() == [1, 8, 16, 24]
    assert result.rings.importance[0] == pytest.approx(result.pixels.loc[0, 0])


def test_expected_gradients_are_the_mean_of_captums_paths_even_beside_gaps():
    """The model has so few training rows that all are backgrounds, so the expected values depend on no draw."""
    captum = pytest.importorskip("captum.attr")
    network = random_network(n_points=25)
    backgrounds, _ = encoded(network, fitted_model(network).training["sample"])
    # Their gaps take the value of their centre.
    backgrounds = np.where(backgrounds == 0, backgrounds[:, 3:4, 3:4], backgrounds)
    method = xs.SHAP(backgrounds=len(backgrounds), max_draws=20 * len(backgrounds), tolerance=0, max_rows=6)
    result = network.importance(method, rows="training")
    assert result.method.estimator == "expected_gradients"
    cells, _ = encoded(network, result.values.index)
    assert (cells == 0).any()
    paths = []
    for member in plain_networks(network):
        for background in backgrounds:
            start = as_batch(background * (cells != 0))
            paths.append(captum.IntegratedGradients(member).attribute(as_batch(cells), start, 0, n_steps=30))
    expected = by_variable(sum(paths) / len(paths))
    np.testing.assert_allclose(result.values, expected, atol=0.04 * np.abs(expected).max())
    np.testing.assert_allclose(result.values.sum(axis=1), result.predictions.prediction - result.predictions.reference)


@pytest.mark.parametrize("estimator", ["expected_gradients", "integrated_gradients"])
def test_wrong_gradients_are_noticed(monkeypatch, estimator):
    table = linear_table(200)
    model = fit_table(table, model=xs.MLP(hidden=(8,), max_epochs=10), seeds=1)
    honest = NeuralInspector.gradients
    model.importance("shap", estimator=estimator)
    monkeypatch.setattr(
        NeuralInspector, "gradients", lambda self, cells, path: (0.5 * gradient for gradient in honest(self, cells))
    )
    with pytest.raises(ArithmeticError, match="miss the prediction less the reference"):
        model.importance("shap", estimator=estimator)


@pytest.mark.parametrize("method", ["shap", "sage"])
def test_a_model_that_depends_on_its_batch_is_noticed(monkeypatch, method):
    # The model is cached for other tests, so it must be trained before the patch.
    _, model = formula_model()
    honest = FormulaEngine.predict_patches
    monkeypatch.setattr(
        FormulaEngine, "predict_patches", lambda self, patches: honest(self, patches) + (len(patches) > 50)
    )
    with pytest.raises(ArithmeticError, match="depends on the rows predicted with it"):
        model.importance(method)


@pytest.mark.parametrize("estimator", ["exact", "sampled"])
def test_sage_of_a_linear_model(estimator):
    """For an additive model without error, a term's share of the squared loss is its product with all terms."""
    table, model = linear()
    result = model.importance(xs.SAGE(estimator, tolerance=0.01, max_draws=100))
    terms = centred_effects(table, model, model.predictions.query("role == 'test'").index)
    expected = terms.mul(terms.sum(axis=1), axis=0).mean()[result.table.index]
    assert (np.abs(result.table.importance - expected) <= 3.5 * result.table.se + 1e-4).all()
    assert result.table.se.max() <= 0.01 * result.table.importance.max()
    assert result.table.share.sum() == pytest.approx(1, abs=1e-4)
    assert abs(result.table.importance["noise"]) < 1e-4


def test_sage_of_the_absolute_error():
    table = linear_table(300).assign(soc=lambda rows: 3 * rows.a)
    model = fit_table(table, ["a", "noise"])
    terms = centred_effects(table, model, model.predictions.query("role == 'test'").index)
    result = model.importance(xs.SAGE(loss="mae", tolerance=0.005))
    assert result.table.importance["a"] == pytest.approx(terms.a.abs().mean(), rel=0.02)


def test_ale_of_a_linear_model():
    table, model = linear()
    result = model.importance("ale", groups={"ignored": ["a", "b"]})
    rows = table.loc[model.predictions.query("role == 'test'").index]
    for name, slope in SLOPES.items():
        curve = result.curves[name]
        edges = np.quantile(np.float32(rows[name]), np.linspace(0, 1, 21), method="inverted_cdf")
        middles = pd.cut(np.float32(rows[name]), edges, labels=(edges[1:] + edges[:-1]) / 2, include_lowest=True)
        middles = np.asarray(middles, float)
        np.testing.assert_allclose(curve.index, edges)
        np.testing.assert_allclose(curve.effect, slope * (edges - middles.mean()), atol=1e-4)
        assert result.table.importance[name] == pytest.approx(abs(slope) * middles.std(), abs=1e-4)
        assert curve.rows.sum() == len(rows)
    effects = rows.rock.map(CLASS_EFFECTS)
    assert result.curves["rock"].effect.to_dict() == pytest.approx(
        dict(pd.Series(CLASS_EFFECTS) - effects.mean()), abs=1e-4
    )
    assert result.table.importance["rock"] == pytest.approx(effects.std(ddof=0), abs=1e-4)
    assert result.table.trend[["a", "b", "rock"]].tolist() == ["rising", "falling", "classes"]


def test_ale_follows_correlated_predictors_where_they_are():
    """The effect of a on a·b, where b = a, is a²/2. Averaging over all b would find none."""
    table = linear_table(400).assign(b=lambda rows: rows.a + 0.05 * rows.noise, soc=lambda rows: rows.a * rows.b)
    product = make_pipeline(PolynomialFeatures(interaction_only=True), LinearRegression())
    result = fit_table(table, ["a", "b"], product).importance("ale", rows="training", bins=30)
    inner = result.curves["a"].effect.iloc[2:-2]
    assert np.ptp(inner - inner.index**2 / 2) < 0.05
    assert result.table.trend["a"] == "bending"


def test_ale_shifts_the_whole_patch_and_keeps_its_gaps():
    _, model = formula_model()
    result = model.importance("ale", bins=1)
    cells, places = encoded(model, model.predictions.query("role == 'test'").index)
    centres = cells[:, 2, 2, 1]
    ndvi = (np.arange(5) == 1) * (cells != 0)
    low, high = (
        formula(cells + (edge - centres)[:, None, None, None] * ndvi, places) for edge in (centres.min(), centres.max())
    )
    assert np.diff(result.curves["ndvi"].effect).item() == pytest.approx((high - low).mean(), rel=1e-4)
