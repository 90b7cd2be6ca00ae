"""A stack's weights, against answers that are worked out in other ways."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from xsoilcnn.learners.blending import blend, blend_weights


def noisy_models(n_models, n_rows, seed):
    """Return predictions of unequal skill with correlated errors, the observations, and groups that share an error."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(n_rows) % 6
    signal = rng.normal(size=n_rows)
    errors = rng.normal(size=(n_models, n_models)) @ rng.normal(0, 0.5, (n_models, n_rows))
    return signal + errors, signal + rng.normal(0, 0.3, 6)[groups], groups


@given(st.integers(2, 6), st.integers(12, 300), st.integers(0, 999))
def test_weights_equal_those_of_a_general_optimiser(n_models, n_rows, seed):
    predictions, observed, groups = noisy_models(n_models, n_rows, seed)
    design = (predictions - predictions.mean(axis=0)).T
    response = observed - predictions.mean(axis=0)
    residuals = response - design @ np.linalg.pinv(design, rcond=1e-10) @ response
    group_scores = np.array([design[groups == group].T @ residuals[groups == group] for group in range(6)])
    noise_variance = 6 / 5 * np.trace(group_scores.T @ group_scores) / np.trace(design.T @ design)

    def objective(weights):
        misfit = np.square(observed - weights @ predictions).sum()
        return (misfit + noise_variance / 0.5 * np.square(weights - 1 / n_models).sum()) / n_rows

    sums_to_one = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    start = np.full(n_models, 1 / n_models)
    expected = minimize(objective, start, bounds=[(0, 1)] * n_models, constraints=sums_to_one, tol=1e-13).x
    weights = blend_weights(predictions, observed, groups)
    np.testing.assert_allclose(weights, expected, atol=1e-4)
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1, abs=1e-12)
    np.testing.assert_allclose(blend(predictions, weights), weights @ predictions, atol=1e-12)


@given(st.integers(12, 300), st.integers(0, 999))
def test_the_weight_of_one_of_two_is_a_slope_drawn_towards_a_half(n_rows, seed):
    predictions, observed, groups = noisy_models(2, n_rows, seed)
    x = predictions[0] - predictions[1]
    y = observed - predictions[1]
    slope = x @ y / (x @ x)
    variance = 6 / 5 * np.square(np.bincount(groups, x * (y - slope * x))).sum() / (x @ x) ** 2
    expected = np.clip(0.5 + (slope - 0.5) * 0.5**2 / (0.5**2 + variance), 0, 1)
    assert blend_weights(predictions, observed, groups)[0] == pytest.approx(expected, abs=1e-10)


@given(st.permutations(range(4)), st.sampled_from([1e-6, 1, 1e6]), st.integers(0, 999))
def test_weights_depend_on_neither_the_order_nor_the_units(order, scale, seed):
    predictions, observed, groups = noisy_models(4, 60, seed)
    weights = blend_weights(predictions, observed, groups)
    np.testing.assert_allclose(
        blend_weights(scale * predictions[order], scale * observed, groups), weights[order], atol=1e-8
    )


def test_weights_follow_the_evidence_and_stay_in_range():
    groups = np.arange(5000) // 10
    truth, first, second, third = np.random.default_rng(0).normal(size=(4, 5000))

    def weights(*errors):
        return blend_weights(truth + np.array(errors), truth, groups).tolist()

    assert weights(first, 2 * second) == pytest.approx([0.8, 0.2], abs=0.02)
    assert weights(first, second, 2**0.5 * third) == pytest.approx([0.4, 0.4, 0.2], abs=0.02)
    assert weights(3 * first, first) == [0, 1]
    assert weights(first, first) == [0.5, 0.5]
    assert weights(first, first, second) == pytest.approx([0.25, 0.25, 0.5], abs=0.02)
    assert weights(0 * first, first, second) == pytest.approx([1, 0, 0], abs=1e-6)
    assert weights(first) == [1]


@pytest.mark.parametrize("n_rows", [0, 1, 50])
def test_without_two_groups_the_weights_are_even(n_rows):
    observed, *predictions = np.random.default_rng(0).normal(size=(5, n_rows))
    groups = np.zeros(n_rows, int)
    assert blend_weights(np.array(predictions), observed, groups).tolist() == [0.25] * 4
