"""Design-based scores, against textbook formulae and against repeated sampling from a known map."""

import numpy as np
import pytest

import xsoilcnn as xs
from xsoilcnn.evaluation.design_based import SamplingDesign

METRICS = ["rmse", "nse", "ccc"]


def simple_random(n):
    return SamplingDesign(np.ones(n), np.zeros(n, int), np.arange(n))


def test_a_simple_random_sample_has_the_usual_standard_error():
    values = np.random.default_rng(0).gamma(2, size=30)
    assert simple_random(30).mean(values) == pytest.approx((values.mean(), values.std(ddof=1) / 30**0.5))


def test_a_stratified_sample_has_cochrans_variance():
    rng = np.random.default_rng(0)
    sizes = np.array([4, 9, 20])
    shares = np.array([0.6, 0.3, 0.1])
    parts = [rng.normal(stratum, 1 + stratum, size) for stratum, size in enumerate(sizes)]
    design = SamplingDesign(np.repeat(shares / sizes, sizes), np.repeat([7, 2, 5], sizes), np.arange(33))
    mean = shares @ [part.mean() for part in parts]
    variance = shares**2 @ [part.var(ddof=1) / len(part) for part in parts]
    assert design.mean(np.concatenate(parts)) == pytest.approx((mean, variance**0.5))


def test_equal_clusters_count_as_their_means():
    values = np.random.default_rng(0).normal(size=(8, 5))
    design = SamplingDesign(np.ones(40), np.zeros(40, int), np.repeat(np.arange(8), 5))
    assert design.mean(values.ravel()).standard_error == pytest.approx(values.mean(axis=1).std(ddof=1) / 8**0.5)


def test_strata_of_one_point_fall_back_on_the_spread_between_them():
    values = np.random.default_rng(0).normal(size=25)
    design = SamplingDesign(np.ones(25), np.arange(25), np.arange(25))
    assert design.mean(values).standard_error == pytest.approx(values.std() / 5)


def test_one_point_has_no_standard_error_and_a_constant_soil_no_efficiency():
    design = simple_random(5)
    assert np.isnan(design.within(np.arange(5) == 2).mean(np.arange(5.0)).standard_error)
    assert np.isnan(design.nse(np.full(5, 0.1), np.arange(5.0)).estimate)
    assert design.rmse(np.arange(5.0), np.arange(5.0)) == (0, 0)


@pytest.mark.parametrize("metric", METRICS)
def test_whole_weights_score_like_repeated_rows(metric):
    rng = np.random.default_rng(0)
    observed, noise = rng.normal(size=(2, 20))
    predicted = 0.5 + 0.6 * observed + noise
    weights = rng.integers(1, 5, 20)
    design = SamplingDesign(weights.astype(float), np.zeros(20, int), np.arange(20))
    expected = xs.metrics.METRICS[metric](np.repeat(observed, weights), np.repeat(predicted, weights))
    assert getattr(design, metric)(observed, predicted).estimate == pytest.approx(expected)


def draw_simple(rng, zone):
    return rng.integers(len(zone), size=200), simple_random(200)


def draw_stratified(rng, zone):
    sizes = np.array([40, 60, 100])
    cells = np.concatenate([rng.choice(np.flatnonzero(zone == number), size) for number, size in enumerate(sizes)])
    return cells, SamplingDesign((np.bincount(zone) / sizes)[zone[cells]], zone[cells], np.arange(200))


def draw_unequally(rng, zone):
    chances = np.linspace(1, 5, len(zone))
    cells = rng.choice(len(zone), 200, p=chances / chances.sum())
    return cells, SamplingDesign(1 / chances[cells], np.zeros(200, int), np.arange(200))


@pytest.mark.parametrize("share", [1, 0.6], ids=["whole map", "part"])
@pytest.mark.parametrize("draw", [draw_simple, draw_stratified, draw_unequally])
def test_standard_errors_are_the_spread_over_repeated_samples(draw, share):
    rng = np.random.default_rng(1)
    zone = np.repeat([0, 1, 2], [3000, 1500, 500])
    observed = 2 * zone + rng.normal(size=5000)
    predicted = 0.8 + 0.7 * observed + (0.5 + 0.5 * zone) * rng.normal(size=5000)
    is_inside = rng.random(5000) < share
    scores = []
    for _ in range(400):
        cells, design = draw(rng, zone)
        design = design.within(is_inside[cells])
        pairs = observed[cells], predicted[cells]
        scores.append([design.mean(pairs[1] - pairs[0]), *(getattr(design, name)(*pairs) for name in METRICS)])
    estimates, standard_errors = np.transpose(scores)
    truth = [xs.metrics.METRICS[name](observed[is_inside], predicted[is_inside]) for name in ["bias", *METRICS]]
    spread = estimates.std(axis=1)
    np.testing.assert_array_less(np.abs(estimates.mean(axis=1) - truth), 0.3 * spread)
    np.testing.assert_allclose(np.sqrt(np.mean(standard_errors**2, axis=1)), spread, rtol=0.1)
