"""The predictive distribution, against errors whose distribution is known."""

import numpy as np
import pytest
from scipy import stats

from xsoilcnn.learners.kriging import Covariance
from xsoilcnn.targets.scales import Transform
from xsoilcnn.uncertainty.predictive import CellDistributions, PredictiveDistribution
from xsoilcnn.uncertainty.shape import Shape, StandardisedErrors, calibrate_shape, fit_shape
from xsoilcnn.uncertainty.spread import Conditions, fit_spread

SCORES = np.array([-18.0, 0.0, 18.0])
NORMAL = Shape(knots=np.array([0.0, 1.0]), scores=SCORES, quantiles=np.array([SCORES, SCORES]))


def random_conditions(n, rng):
    channels = rng.normal(size=(n, 6)).astype("float32")
    return Conditions(rng.normal(size=n), channels, rng.uniform(0, 1, n), rng.uniform(300, 1000, n))


def spread_of(conditions, errors, covariance=None):
    rows = np.arange(len(errors))
    return fit_spread(conditions, errors, rows % 5, rows % 16, covariance)


def shape_of(errors, predicted, censoring=None, blocks=None):
    rows = np.arange(len(errors))
    censoring = np.zeros(len(rows), int) if censoring is None else censoring
    blocks = rows % 16 if blocks is None else blocks
    shape, scores = fit_shape(StandardisedErrors(errors, predicted, censoring), blocks % 5, blocks)
    return calibrate_shape(shape, scores, np.ones(len(rows)))


def cells_of(shape, centre, spread, scale=None, clamp=(-np.inf, np.inf)):
    distribution = PredictiveDistribution(None, shape, Transform(scale), clamp, np.ones(1), 100)
    return CellDistributions(distribution, np.array(centre, float), np.array(spread, float))


def test_normal_errors_on_a_log_scale_give_the_lognormal_distribution():
    centre = np.array([-1, 0.5, 3])
    spread = np.array([0.1, 0.4, 0.7])
    cells = cells_of(NORMAL, centre, spread, "log", (0, np.inf))
    expected = stats.lognorm(spread, scale=np.exp(centre))
    np.testing.assert_allclose(cells.quantile(0.975), expected.ppf(0.975))
    np.testing.assert_allclose(cells.cdf(2.0), expected.cdf(2.0), atol=1e-12)
    np.testing.assert_allclose(cells.mean, expected.mean(), rtol=0.003)
    np.testing.assert_allclose(cells.sd, expected.std(), rtol=0.03)
    np.testing.assert_array_equal([cells.cdf(0), cells.cdf(-5)], 0)


def test_a_clamp_puts_a_mass_on_its_bound():
    centre = np.array([0.0, 1.0])
    cells = cells_of(NORMAL, centre, [1, 1], clamp=(0, np.inf))
    np.testing.assert_allclose(cells.cdf(0), stats.norm.cdf(-centre))
    np.testing.assert_array_equal([cells.cdf_below(0), cells.quantile(0.1)], 0)
    np.testing.assert_allclose(cells.mean, centre * stats.norm.cdf(centre) + stats.norm.pdf(centre), atol=0.003)


@pytest.mark.parametrize(("n_rows", "percent", "rank"), [(19, 90, 18), (99, 90, 90), (100, 90, 91), (50, 50, 26)])
def test_intervals_reach_to_the_conformal_rank(n_rows, percent, rank):
    scores = np.random.default_rng(0).normal(0, 2, n_rows)
    cells = cells_of(calibrate_shape(NORMAL, scores, np.ones(n_rows)), [0], [1])
    reach = np.sort(abs(scores))[rank - 1]
    assert cells.quantile(0.5 + percent / 200) == pytest.approx(reach)
    assert cells.quantile(0.5 - percent / 200) == pytest.approx(-reach)


def test_the_skew_follows_the_prediction():
    rng = np.random.default_rng(0)
    predicted = rng.uniform(-1, 1, 8000)
    shape = shape_of(-np.sign(predicted) * (rng.exponential(size=8000) - 1), predicted)
    cells = cells_of(shape, [-0.8, 0.8], [1, 1])
    for level in (0.05, 0.5, 0.95):
        expected = [stats.expon.ppf(level) - 1, 1 - stats.expon.ppf(1 - level)]
        np.testing.assert_allclose(cells.quantile(level) - cells.centre, expected, atol=0.15)


@pytest.mark.parametrize("side", [-1, 1])
def test_the_mass_on_a_bound_is_that_of_a_censored_normal(side):
    rng = np.random.default_rng(0)
    inside = rng.uniform(0, 2, 4000)
    observed = np.maximum(inside + rng.normal(size=4000), 0)
    shape = shape_of(-side * (observed - inside), -side * inside, censoring=side * (observed == 0))
    at = np.array([0.2, 0.8, 1.5])
    cells = cells_of(shape, -side * at, [1, 1, 1], clamp=(0, np.inf) if side < 0 else (-np.inf, 0))
    np.testing.assert_allclose(cells.cdf(0) - cells.cdf_below(0), stats.norm.cdf(-at), atol=0.03)


def test_a_bias_is_kept_unless_a_few_clusters_could_have_made_it():
    rng = np.random.default_rng(0)
    blocks = np.repeat(np.arange(6), 100)
    errors = np.array([1.5, -0.9, 0.8, 1.2, -0.6, 0.4])[blocks] + rng.normal(0, 0.4, 600)
    clustered = shape_of(errors, np.zeros(600), blocks=blocks)
    independent = shape_of(errors, np.zeros(600), blocks=rng.permutation(blocks))
    assert abs(cells_of(clustered, [0], [1]).mean) < 0.1
    assert cells_of(independent, [0], [1]).mean == pytest.approx(0.4, abs=0.1)


def test_the_spread_finds_a_noisy_zone_and_invents_none():
    rng = np.random.default_rng(0)
    conditions = random_conditions(1000, rng)
    new = random_conditions(2000, rng)
    noise = rng.normal(size=1000)
    spread, held_out = spread_of(conditions, noise * np.where(conditions.channels[:, 2] > 0.5, 1.5, 0.3))
    assert np.median(spread.at(new)[new.channels[:, 2] > 0.5]) == pytest.approx(1.5, rel=0.15)
    assert np.median(spread.at(new)[new.channels[:, 2] < 0.5]) == pytest.approx(0.3, rel=0.15)
    assert np.corrcoef(held_out, spread.at(conditions))[0, 1] > 0.95
    even, _ = spread_of(conditions, noise)
    np.testing.assert_allclose(np.quantile(even.at(new), [0.05, 0.95]), 1, atol=0.15)


def test_kriging_narrows_the_spread_nearer_to_a_profile_than_any_held_out_row():
    rng = np.random.default_rng(0)
    conditions = random_conditions(1000, rng)

    def kriging_sd(distance):
        return np.sqrt(1.05 - np.exp(-2 * distance / 800) / 1.05)

    errors = rng.normal(0, kriging_sd(conditions.distance))
    spread, _ = spread_of(conditions, errors, Covariance(0.05, 1.0, 800.0, 0.0, 1.0))
    distance = np.array([0, 100, 600, np.inf])
    at = Conditions(np.zeros(4), np.zeros((4, 6), "float32"), np.full(4, 0.5), distance)
    np.testing.assert_allclose(spread.at(at), kriging_sd(distance), atol=0.12)


def test_the_spread_grows_with_the_di_beyond_the_held_out_rows():
    rng = np.random.default_rng(0)
    conditions = random_conditions(2000, rng)
    spread, _ = spread_of(conditions, rng.normal(0, np.hypot(0.5, conditions.di)))
    di = np.array([0, 0.5, 1, 3])
    at = Conditions(np.zeros(4), np.zeros((4, 6), "float32"), di, np.full(4, 600))
    np.testing.assert_allclose(spread.at(at), np.hypot(0.5, di), rtol=0.3)


@pytest.mark.parametrize("errors", [np.zeros(20), np.ones(20), np.array([-1.0, 2.0]), np.r_[np.zeros(19), 1e6]])
def test_degenerate_errors_still_give_a_distribution(errors):
    conditions = random_conditions(len(errors), np.random.default_rng(0))
    spread, held_out = spread_of(conditions, errors)
    cells = cells_of(shape_of(errors / held_out, conditions.predicted), conditions.predicted, spread.at(conditions))
    assert np.isfinite([cells.quantile(0.05), cells.cdf(0.1), cells.mean, cells.sd]).all()
    assert (cells.quantile(0.05) <= cells.quantile(0.95)).all()
