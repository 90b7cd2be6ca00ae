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
from xsoilcnn.learners._torch.layers import restored
from xsoilcnn.learners._torch.network import Network, as_batch


def centred_effects(table, model, labels):
    """A linear model's SHAP values: each term less its mean over the training rows."""
    effects = true_effects(table)
    return effects.loc[labels] - effects.loc[fitted_model(model).training["sample"]].mean()


@pytest.fixture(scope="module")
def network():
    """The network of random weights, with its own predictions in place of those that training stored."""
    _, samples, model = coastal_network()
    training = fitted_model(model).training
    own = model.predict(samples.sel(sample=training["sample"].to_numpy()), bands="ensemble_median")
    training = training.assign(predicted_0=own.ensemble_median.to_numpy())
    return xs.Model(replace(fitted_model(model), training=training), samples)


@pytest.mark.parametrize("estimator", ["exact", "sampled"])
def test_shap_of_a_linear_model(estimator):
    table, model = linear()
    found = model.importance(xs.SHAP(estimator, max_draws=360, tolerance=0, max_rows=30))
    expected = centred_effects(table, model, found.values.index)
    pd.testing.assert_frame_equal(found.values, expected, atol=1e-4, check_names=False)
    np.testing.assert_allclose(found.table.importance, expected.abs().mean()[found.table.index], atol=1e-4)
    assert found.table.direction[["a", "b"]].tolist() == pytest.approx([1, -1])
    assert np.isnan(found.table.direction["rock"])


def test_shap_stops_on_its_tolerance_and_its_errors_are_honest():
    table, model = linear()
    loose, tight = (model.importance("shap", tolerance=tolerance) for tolerance in (0.3, 0.15))
    for found, tolerance in [(loose, 0.3), (tight, 0.15)]:
        assert 0.7 * tolerance < np.linalg.norm(found.errors) / np.linalg.norm(found.values) <= tolerance
        scores = ((found.values - centred_effects(table, model, found.values.index)) / found.errors)[["a", "b", "c"]]
        assert 0.7 < scores.stack().std() < 1.3


def test_shapley_values_of_an_interaction_by_brute_force():
    _, model = formula_model()
    found = model.importance(xs.SHAP(max_draws=500, tolerance=0, max_rows=6))
    assert found.method.estimator == "exact"
    backgrounds = encoded(model, fitted_model(model).training["sample"])[0]
    # Their gaps, beyond the grid's edge, take the value of their centre.
    backgrounds = np.where(backgrounds == 0, backgrounds[:, 2:3, 2:3], backgrounds)
    expected = np.zeros((6, 3))
    for row, (cell, place) in enumerate(zip(*encoded(model, found.values.index), strict=True)):
        for order in permutations(range(3)):
            known = [np.isin([0, 1, 2, 2, 2], order[:size]) | (cell == 0) for size in range(4)]
            worths = [formula(np.where(own, cell, backgrounds), place[None]).mean() for own in known]
            expected[row, list(order)] += np.diff(worths) / 6
    np.testing.assert_allclose(found.values, expected, atol=1e-4)
    sampled = model.importance(xs.SHAP("sampled", max_draws=4 * len(backgrounds), tolerance=0, max_rows=6))
    assert (np.abs(sampled.values - expected) <= 4 * sampled.errors + 1e-4).all(axis=None)


def test_what_a_model_takes_from_the_place_is_in_the_reference():
    _, model = formula_model()
    found = model.importance("shap", tolerance=0)
    cells, places = encoded(model, found.values.index)
    inland = (cells != 0).all(axis=(1, 2, 3))
    assert np.ptp((found.predictions.reference - trend(places))[inland]) < 1e-4
    np.testing.assert_allclose(found.predictions.reference + found.values.sum(axis=1), formula(cells, places), 1e-5)


def plain_networks(model):
    final = fitted_model(model).final
    return [restored(Network(final.learner, len(final.encoding.channels), 1), one.arrays) for one in final.members]


def by_variable(attributions):
    return np.add.reduceat(attributions.sum((2, 3)).detach().numpy(), [0, 1, 2], axis=1)


def test_integrated_gradients_are_captums(network):
    captum = pytest.importorskip("captum.attr")
    found = network.importance(xs.SHAP("integrated_gradients", steps=20, max_rows=12), rows="training")
    cells = as_batch(encoded(network, found.values.index)[0])
    options = {"n_steps": 20, "method": "riemann_middle", "target": 0}
    theirs = sum(captum.IntegratedGradients(one).attribute(cells, **options) for one in plain_networks(network)) / 2
    np.testing.assert_allclose(found.values, by_variable(theirs), atol=1e-4 * found.values.abs().max(axis=None))
    np.testing.assert_allclose(found.pixels, theirs.sum(1).abs().mean(0).detach(), rtol=1e-3, atol=1e-8)
    assert found.rings.pixels.tolist() == [1, 8, 16, 24]
    assert found.rings.importance[0] == pytest.approx(found.pixels.loc[0, 0])


def test_expected_gradients_are_the_mean_of_captums_paths_even_beside_gaps(network):
    captum = pytest.importorskip("captum.attr")
    method = xs.SHAP(backgrounds=4, max_draws=160, tolerance=0, max_rows=6)
    found = network.importance(method, rows="training")
    assert found.method.estimator == "expected_gradients"
    rng, training = np.random.default_rng(method.random_state), fitted_model(network).training["sample"]
    rng.permutation(len(training))
    cells, backgrounds = (
        encoded(network, own)[0] for own in (found.values.index, training[rng.permutation(len(training))[:4]])
    )
    assert (cells == 0).any()
    theirs = [
        captum.IntegratedGradients(one).attribute(as_batch(cells), as_batch(start * (cells != 0)), 0, n_steps=60)
        for one in plain_networks(network)
        for start in np.where(backgrounds == 0, backgrounds[:, 3:4, 3:4], backgrounds)
    ]
    expected = by_variable(sum(theirs) / len(theirs))
    np.testing.assert_allclose(found.values, expected, atol=0.04 * np.abs(expected).max())
    np.testing.assert_allclose(found.values.sum(axis=1), found.predictions.prediction - found.predictions.reference)


@pytest.mark.parametrize("estimator", ["expected_gradients", "integrated_gradients"])
def test_wrong_gradients_are_noticed(monkeypatch, estimator):
    table = linear_table(200)
    model, honest = fit_table(table, model=xs.MLP(hidden=(8,), max_epochs=10), seeds=1), NeuralInspector.gradients
    model.importance("shap", estimator=estimator)
    monkeypatch.setattr(
        NeuralInspector, "gradients", lambda self, cells, path: (0.5 * one for one in honest(self, cells))
    )
    with pytest.raises(ArithmeticError, match="miss the prediction less the reference"):
        model.importance("shap", estimator=estimator)


@pytest.mark.parametrize("method", ["shap", "sage"])
def test_a_model_that_depends_on_its_batch_is_noticed(monkeypatch, method):
    # The model is cached for other tests, so it must be trained before the patch.
    _, model = formula_model()
    honest = FormulaEngine.predict_patches
    monkeypatch.setattr(FormulaEngine, "predict_patches", lambda self, own: honest(self, own) + (len(own) > 50))
    with pytest.raises(ArithmeticError, match="depends on the rows predicted with it"):
        model.importance(method)


@pytest.mark.parametrize("estimator", ["exact", "sampled"])
def test_sage_of_a_linear_model(estimator):
    """For an additive model without error, a term's share of the squared loss is its product with all terms."""
    table, model = linear()
    found = model.importance(xs.SAGE(estimator, tolerance=0.01, max_draws=100))
    terms = centred_effects(table, model, model.predictions.query("role == 'test'").index)
    expected = terms.mul(terms.sum(axis=1), axis=0).mean()[found.table.index]
    assert (np.abs(found.table.importance - expected) <= 3.5 * found.table.se + 1e-4).all()
    assert found.table.se.max() <= 0.01 * found.table.importance.max()
    assert found.table.share.sum() == pytest.approx(1, abs=1e-4)
    assert abs(found.table.importance["noise"]) < 1e-4


def test_sage_of_the_absolute_error():
    table = linear_table(300).assign(soc=lambda own: 3 * own.a)
    model = fit_table(table, ["a", "noise"])
    terms = centred_effects(table, model, model.predictions.query("role == 'test'").index)
    found = model.importance(xs.SAGE(loss="mae", tolerance=0.005))
    assert found.table.importance["a"] == pytest.approx(terms.a.abs().mean(), rel=0.02)


def test_ale_of_a_linear_model():
    table, model = linear()
    found, rows = (
        model.importance("ale", groups={"ignored": ["a", "b"]}),
        table.loc[model.predictions.query("role == 'test'").index],
    )
    for name, slope in SLOPES.items():
        curve = found.curves[name]
        edges = np.quantile(np.float32(rows[name]), np.linspace(0, 1, 21), method="inverted_cdf")
        middles = pd.cut(np.float32(rows[name]), edges, labels=(edges[1:] + edges[:-1]) / 2, include_lowest=True)
        middles = np.asarray(middles, float)
        np.testing.assert_allclose(curve.index, edges)
        np.testing.assert_allclose(curve.effect, slope * (edges - middles.mean()), atol=1e-4)
        assert found.table.importance[name] == pytest.approx(abs(slope) * middles.std(), abs=1e-4)
        assert curve.rows.sum() == len(rows)
    effects = rows.rock.map(CLASS_EFFECTS)
    assert found.curves["rock"].effect.to_dict() == pytest.approx(
        dict(pd.Series(CLASS_EFFECTS) - effects.mean()), abs=1e-4
    )
    assert found.table.importance["rock"] == pytest.approx(effects.std(ddof=0), abs=1e-4)
    assert found.table.trend[["a", "b", "rock"]].tolist() == ["rising", "falling", "classes"]


def test_ale_follows_correlated_predictors_where_they_are():
    """The effect of a on a·b, where b = a, is a²/2. Averaging over all b would find none."""
    table = linear_table(400).assign(b=lambda own: own.a + 0.05 * own.noise, soc=lambda own: own.a * own.b)
    product = make_pipeline(PolynomialFeatures(interaction_only=True), LinearRegression())
    found = fit_table(table, ["a", "b"], product).importance("ale", rows="training", bins=30)
    inner = found.curves["a"].effect.iloc[2:-2]
    assert np.ptp(inner - inner.index**2 / 2) < 0.05
    assert found.table.trend["a"] == "bending"


def test_ale_shifts_the_whole_patch_and_keeps_its_gaps():
    _, model = formula_model()
    found = model.importance("ale", bins=1)
    cells, places = encoded(model, model.predictions.query("role == 'test'").index)
    centres, ndvi = cells[:, 2, 2, 1], (np.arange(5) == 1) * (cells != 0)
    low, high = (
        formula(cells + (edge - centres)[:, None, None, None] * ndvi, places) for edge in (centres.min(), centres.max())
    )
    assert np.diff(found.curves["ndvi"].effect).item() == pytest.approx((high - low).mean(), rel=1e-4)
