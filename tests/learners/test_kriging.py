"""Local kriging and the kernel ridge, against dense linear algebra and fields whose covariance is known."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import xsoilcnn as xs
from tests.helpers import UTM
from xsoilcnn.learners.kriging import (
    N_EARLIER_NEIGHBOURS,
    N_NEIGHBOURS,
    Covariance,
    KrigedResiduals,
    Kriging,
    Survey,
    as_places,
)

TRUTH = Covariance(nugget=0.2, short_sill=1.0, short_range=0.04, long_sill=0.5, long_range=0.4)


def dense_covariance(first, second, covariance=TRUTH):
    distances = cdist(first, second)
    short = covariance.short_sill * (1 + distances / covariance.short_range / 16) ** -16
    return short + covariance.long_sill * (1 + distances / covariance.long_range / 16) ** -16


def with_nugget(places):
    return dense_covariance(places, places) + TRUTH.nugget * np.eye(len(places))


def random_places(n, rng):
    return as_places(rng.random((n, 2)), on_sphere=False)


def simulate(places, rng):
    return np.linalg.cholesky(with_nugget(places)) @ rng.normal(size=len(places))


def krige(places, residuals, targets, covariance=TRUTH):
    return Kriging([KrigedResiduals(places, residuals, np.zeros(1), np.array(covariance))]).at(targets)[0]


@given(st.integers(1, N_NEIGHBOURS), st.integers(0, 99))
def test_few_places_give_the_dense_solution(n, seed):
    rng = np.random.default_rng(seed)
    places = random_places(n, rng) + 5e6
    targets = random_places(70, rng) + 5e6
    residuals = rng.normal(size=n)
    expected = dense_covariance(targets, places) @ np.linalg.solve(with_nugget(places), residuals)
    np.testing.assert_allclose(krige(places, residuals, targets), expected, atol=1e-5)


@given(st.integers(2, N_EARLIER_NEIGHBOURS + 1), st.integers(0, 99))
def test_whitening_gives_the_normal_equations_of_generalised_least_squares(n, seed):
    rng = np.random.default_rng(seed)
    places = random_places(n, rng)
    columns = rng.normal(size=(n, 3))
    whitened = Survey(places).whiten(columns, columns[:, 0], TRUTH)
    np.testing.assert_allclose(whitened.T @ whitened, columns.T @ np.linalg.solve(with_nugget(places), columns))


def test_a_fitted_covariance_predicts_nearly_as_well_as_dense_kriging_with_the_true_one():
    rng = np.random.default_rng(0)
    places = random_places(1500, rng)
    values = 3 + simulate(places, rng)
    survey = Survey(places[:800])
    fit = survey.fit_covariance(values[:800])
    assert fit.covariance.nugget == pytest.approx(TRUTH.nugget, abs=0.1)
    ours = Kriging([KrigedResiduals.from_fit(survey, values[:800], fit)]).at(places[800:])[0]
    best = 3 + dense_covariance(places[800:], places[:800]) @ np.linalg.solve(
        with_nugget(places[:800]), values[:800] - 3
    )
    assert xs.metrics.rmse(values[800:], ours) < 1.015 * xs.metrics.rmse(values[800:], best)


@pytest.mark.parametrize("on_lattice", [False, True])
def test_the_surface_has_no_step_where_neighbours_change(on_lattice):
    rng = np.random.default_rng(0)
    places = random_places(400, rng)
    if on_lattice:
        places = np.unique(places.round(1), axis=0)
    transect = as_places(np.linspace([-0.5, 0.3], [1.5, 0.6], 400_001), on_sphere=False)
    # With a large nugget, the last neighbour would have a twentieth of the weight.
    surface = krige(places, rng.normal(size=len(places)), transect, TRUTH._replace(nugget=5.0))
    assert np.abs(np.diff(surface)).max() < 0.002 * np.ptp(surface)


def test_kriging_noise_costs_next_to_nothing():
    rng = np.random.default_rng(0)
    added_variances = []
    for _ in range(10):
        survey = Survey(random_places(200, rng))
        noise = rng.normal(size=200)
        fit = survey.fit_covariance(noise)
        surface = (
            0 if fit is None else Kriging([KrigedResiduals.from_fit(survey, noise, fit)]).at(random_places(300, rng))
        )
        added_variances.append(np.square(surface).mean())
    assert np.count_nonzero(added_variances) <= 2
    assert np.mean(added_variances) < 0.02


def test_constant_residuals_and_one_place_have_no_covariance():
    rng = np.random.default_rng(0)
    assert Survey(random_places(50, rng)).fit_covariance(np.ones(50)) is None
    assert Survey(np.zeros((50, 3))).fit_covariance(rng.normal(size=50)) is None


def test_arrays_that_do_not_fit_together_are_refused():
    with pytest.raises(ValueError, match="do not fit together"):
        krige(np.zeros((30, 3)), np.zeros(29), np.zeros((1, 3)))


def fit_table(table, model):
    samples = xs.from_table(table, "z", ["a", "b"], crs=UTM)
    return samples.dsm.fit(model=model, resampling=xs.HoldoutCV(test_frac=0), n_seeds=1, seeds=1, clamp=(None, None))


def predict_table(model, table):
    return model.predict(xs.from_table(table, "z", ["a", "b"], crs=UTM)).ensemble_median.values


def test_the_kernel_ridge_learns_a_curved_trend_in_any_units():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(-2, 2, (600, 4)), columns=["x", "y", "a", "b"]) * [1e4, 1e4, 1, 1e3]
    trend = np.sin(1.5 * table.a) + table.b / 2e3
    table["z"] = 1e-4 * (trend + rng.normal(0, 0.2, 600))
    predicted = predict_table(fit_table(table[:400], xs.KernelRidge()), table[400:])
    assert xs.metrics.rmse(trend[400:], 1e4 * predicted) < 0.1


def test_the_kernel_ridge_gives_no_credit_to_a_smooth_predictor_for_a_spatial_pattern():
    """Least squares finds a slope between any two smooth fields."""
    ours = []
    least_squares = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        places = 0.1 * random_places(200, rng) + np.repeat(0.3 * np.arange(5), 40)[:, None] * [1, 0, 0]
        table = pd.DataFrame({"x": 1e4 * places[:, 0], "y": 1e4 * places[:, 1], "b": rng.normal(size=200)})
        table["a"] = np.repeat(rng.normal(size=5), 40) + rng.normal(0, 0.3, 200)
        table["z"] = table.b + np.repeat(rng.normal(0, 2, 5), 40) + rng.normal(0, 0.3, 200)
        model = fit_table(table, xs.KernelRidge())
        ours.append((predict_table(model, table.assign(a=table.a + 0.1)) - predict_table(model, table)).mean() / 0.1)
        least_squares.append(np.polyfit(table.a, table.z - table.b, 1)[0])
    assert np.abs(ours).mean() < 0.25 * np.abs(least_squares).mean()


def test_a_stack_leans_on_its_kernel_ridge_where_residuals_are_spatial():
    rng = np.random.default_rng(0)
    places = random_places(400, rng)
    observed = simulate(places, rng)
    # Both members are equally good, so the evidence alone gives even weights.
    predictions = rng.normal(0, 0.1, (2, 400))
    groups = np.arange(400)
    with_ridge, _ = xs.Stack(members={"a": "rf", "b": "kernel_ridge"})._combine(predictions, observed, places, groups)
    without, _ = xs.Stack(members={"a": "rf", "b": "mlp"})._combine(predictions, observed, places, groups)
    nugget, short_sill, _, long_sill, _ = Survey(places).fit_covariance(observed - predictions.mean(axis=0)).covariance
    spatial_share = 1 - nugget / (nugget + short_sill + long_sill)
    assert spatial_share > 0.5
    # The stack fits its covariance to a blend that is not quite even.
    assert with_ridge[0] / without[0] == pytest.approx(1 - spatial_share**2, abs=0.02)
    assert with_ridge.sum() == pytest.approx(1)
