import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mapie.regression import CrossConformalRegressor, SplitConformalRegressor
from scipy.stats import norm
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold

import xsoilcnn as xs
from xsoilcnn.uncertainty.coverage import fifths


def weighted_rank(values, weights, level):
    """The first sorted value whose cumulative weight reaches level · (voters + 1), in exact arithmetic."""
    needed = level * (sum(weights) + 1)
    reached = 0
    for value, weight in sorted(zip(values, weights, strict=True)):
        reached += weight
        if reached >= needed:
            return value
    return np.inf


@pytest.mark.field_case(22)
def test_22_nine_points_give_the_largest_residual_and_eight_give_infinity():
    def bounds(n):
        return np.ravel(xs.Conformal().fit(np.arange(1, n + 1), np.zeros(n)).calibrate(0.9).bounds([0])).tolist()

    assert bounds(9) == [-9, 9]
    assert bounds(8) == [-np.inf, np.inf]


def test_the_rank_is_exact():
    # In floating point, 100 * 0.55 is above 55.
    assert xs.Conformal().fit(-np.arange(1, 100), np.zeros(99)).calibrate(0.55).quantile == 55


@given(
    st.integers(25, 300),
    st.integers(2, 7),
    st.sampled_from(["0.5", "0.8", "0.9", "0.95"]),
    st.sampled_from(["point", "group"]),
    st.sampled_from(["constant", "level_di"]),
    st.sampled_from([0, 0.1, 5]),
    st.integers(0, 999),
)
def test_bounds_equal_brute_force(n, k, level, weighting, width, spread, seed):
    rng = np.random.default_rng(seed)
    level = Fraction(level)
    predicted = rng.normal(size=n).round(1)
    di = rng.random(n)
    observed = predicted + rng.standard_t(3, n).round(seed % 3)  # with many ties, or few
    groups = rng.integers(n // 2, size=n)
    folds = np.arange(n) % k
    interval = (
        xs.Conformal(width, weighting).fit(observed, predicted, di=di, groups=groups, folds=folds).calibrate(level)
    )
    weights = [Fraction(1, int(np.sum(groups == g))) if weighting == "group" else 1 for g in groups]
    new = rng.normal(size=12)
    new_di = rng.random(12) * 2
    by_fold = new + rng.normal(0, spread, (k, 12))
    if width == "constant":
        np.testing.assert_allclose(interval.scores, abs(observed - predicted))
    reach = interval.widths(new, new_di)
    for centres, fold_predictions in [(np.tile(new, (k, 1)), None), (by_fold, by_fold)]:
        lower, upper = interval.bounds(new, new_di, fold_predictions)
        for cell in range(12):
            centre = centres[folds, cell]
            assert upper[cell] == pytest.approx(
                weighted_rank(centre + reach[1, cell] * interval.scores, weights, level)
            )
            assert -lower[cell] == pytest.approx(
                weighted_rank(reach[0, cell] * interval.scores - centre, weights, level)
            )


def test_split_and_cv_plus_equal_mapie():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(203, 3))
    new = rng.normal(size=(40, 3))
    y = x @ [1, 2, 0] + rng.standard_t(3, 203)

    fitted = LinearRegression().fit(x[:100], y[:100])
    theirs = SplitConformalRegressor(fitted, confidence_level=0.9).conformalize(x[100:], y[100:])
    ours = xs.Conformal().fit(y[100:], fitted.predict(x[100:])).calibrate(0.9).bounds(fitted.predict(new))
    np.testing.assert_allclose(np.transpose(ours), theirs.predict_interval(new)[1][..., 0])

    theirs = CrossConformalRegressor(LinearRegression(), confidence_level=0.9, method="plus", cv=KFold(5))
    expected = theirs.fit_conformalize(x, y).predict_interval(new)[1][..., 0]
    folds = np.empty(203, int)
    held_out = np.empty(203)
    by_fold = []
    for fold, (train, held) in enumerate(KFold(5).split(x)):
        fitted = LinearRegression().fit(x[train], y[train])
        folds[held] = fold
        held_out[held] = fitted.predict(x[held])
        by_fold.append(fitted.predict(new))
    ours = xs.Conformal().fit(y, held_out, folds=folds).calibrate(0.9).bounds(by_fold[0], fold_predictions=by_fold)
    np.testing.assert_allclose(np.transpose(ours), expected)


def test_groups_of_one_weigh_as_points_and_a_dense_survey_gets_one_vote():
    errors = np.random.default_rng(0).normal(size=99)
    by_point, by_group = (
        xs.Conformal(weighting=w).fit(errors, 0 * errors, groups=range(99)) for w in ("point", "group")
    )
    assert by_point.calibrate(0.9).quantile == by_group.calibrate(0.9).quantile
    dense = np.r_[errors, np.zeros(5000)]
    groups = np.r_[range(99), [99] * 5000]
    assert xs.Conformal().fit(dense, 0 * dense).calibrate(0.9).quantile == 0
    assert xs.Conformal(weighting="group").fit(dense, 0 * dense, groups=groups).calibrate(0.9).quantile > 1.4


def test_widths_recover_how_errors_grow_with_level_and_di_and_are_skewed():
    rng = np.random.default_rng(0)
    predicted, di = rng.uniform(0, 10, (2, 20_000))
    z = rng.normal(size=20_000)
    errors = (1 + 0.3 * predicted + 0.1 * di) * np.where(z > 0, 2 * z, z)
    interval = xs.Conformal("level_di").fit(predicted + errors, predicted, di=di).calibrate(0.9)
    at = np.array([2.0, 8, 8])
    at_di = np.array([1.0, 1, 9])
    truth = norm.ppf(0.95) * (1 + 0.3 * at + 0.1 * at_di)
    np.testing.assert_allclose(interval.bounds(at, at_di) - at, [-truth, 2 * truth], rtol=0.12)


def test_an_unfamiliar_place_never_gets_a_narrower_interval():
    rng = np.random.default_rng(0)
    di = rng.random(2000)
    interval = xs.Conformal("level_di").fit(rng.normal(size=2000) * (2 - di), np.zeros(2000), di=di).calibrate(0.9)
    assert np.diff(interval.bounds([0, 0], [0, 50])[1]) >= 0


@pytest.mark.parametrize("width", ["constant", "level_di"])
def test_small_calibrations_cover_as_promised(width):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(120):
        predicted, di = rng.random((2, 139))
        observed = predicted + rng.standard_t(3, 139) * (0.3 + predicted)
        lower, upper = (
            xs.Conformal(width).fit(observed[:39], predicted[:39], di=di[:39]).calibrate().bounds(predicted, di)
        )
        covered.append(((lower <= observed) & (observed <= upper))[39:].mean())
    assert 0.885 < np.mean(covered) < 0.93


@pytest.mark.field_case(23)
def test_23_cv_plus_holds_no_matrix_of_cells_by_residuals():
    rng = np.random.default_rng(0)
    interval = xs.Conformal().fit(rng.normal(size=25_000), np.zeros(25_000), folds=np.arange(25_000) % 5).calibrate()
    by_fold = rng.normal(0, 0.2, (5, 50_000))
    interval.bounds(by_fold[0, :2], fold_predictions=by_fold[:, :2])
    tracemalloc.start()
    interval.bounds(by_fold[0], fold_predictions=by_fold)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * by_fold.nbytes


def test_calibrators_refuse_what_they_cannot_do():
    values = np.arange(1.0, 31)
    for call, message in [
        (lambda: xs.Conformal("level_di").fit(values, values), "needs each row's di"),
        (lambda: xs.Conformal(weighting="group").fit(values, values), "needs each row's group"),
        (lambda: xs.Conformal().fit([1, np.nan], [1, 2]), "at least 2 complete rows"),
        (lambda: xs.Conformal().fit(values, values).calibrate(90), "level must be"),
        (lambda: xs.Conformal("level_di").fit(values[:9], values[:9], di=values[:9]).calibrate(), "needs 20 rows"),
        (lambda: xs.Conformal("level_di").fit(values, values, di=values).calibrate().bounds([1]), "each new row's di"),
        (lambda: xs.Conformal().fit(values, values).calibrate().bounds([1], None, [[1], [1]]), "needs folds="),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_small_survey_with_multiplicative_errors_is_covered_in_every_fifth():
    rng = np.random.default_rng(0)
    parts = []
    for _ in range(15):
        predicted = rng.lognormal(0, 0.6, 1200)
        di = rng.random(1200)
        observed = predicted * rng.lognormal(0, 0.4, 1200)
        interval = xs.Conformal("level_di").fit(observed[:200], predicted[:200], di=di[:200]).calibrate()
        parts.append(np.array([observed, *interval.bounds(predicted, di), predicted])[:, 200:])
    *bounded, predicted = np.hstack(parts)
    assert xs.coverage(*bounded, groups=fifths(predicted)).coverage.min() > 0.85


def test_an_observation_on_a_bound_is_covered_through_a_logarithm():
    observed = np.repeat([20.0, 3], 50)
    predicted = np.full(100, 20.0)
    bounds = xs.Conformal(transform="log").fit(observed, predicted).calibrate().bounds(predicted)
    assert xs.coverage(observed, *bounds).coverage.item() == 1


def test_cv_plus_when_the_last_fold_has_no_rows():
    interval = xs.Conformal().fit(np.arange(20), np.zeros(20), folds=np.arange(20) % 2).calibrate()
    assert interval.bounds([0], None, [[0], [0], [99]])[1] == 18
