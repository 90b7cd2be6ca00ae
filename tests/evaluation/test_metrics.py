import json

import numpy as np
import pytest
from scipy.stats import pearsonr
from sklearn import metrics as sklearn_metrics

import xsoilcnn as xs
from xsoilcnn.evaluation.bootstrap import BOOTSTRAP_METRICS, moment_terms, scores_from_sums
from xsoilcnn.evaluation.metrics import METRIC_TABLE


@pytest.mark.parametrize("case", ["small", "meuse_cv"])
def test_ccc_matches_desctools(shared, case):
    reference = json.loads((shared / "reference/ccc.json").read_text())[case]
    assert xs.metrics.ccc(reference["x"], reference["y"]) == pytest.approx(reference["ccc"], abs=1e-12)


def test_the_nine_metrics_on_finite_pairs():
    rng = np.random.default_rng(0)
    observed = rng.gamma(3, size=50)
    predicted = 0.7 * observed + rng.normal(0.5, 0.5, 50)
    ccc = 2 * np.cov(observed, predicted, bias=True)[0, 1]
    ccc /= observed.var() + predicted.var() + (observed.mean() - predicted.mean()) ** 2
    nse = sklearn_metrics.r2_score(observed, predicted)
    mae = sklearn_metrics.mean_absolute_error(observed, predicted)
    rmse = sklearn_metrics.root_mean_squared_error(observed, predicted)
    assert xs.metrics.score([*observed, np.nan, 1], [*predicted, 1, np.inf]) == pytest.approx(
        {
            "ccc": ccc,
            "r2": pearsonr(observed, predicted)[0] ** 2,
            "mae": mae,
            "nse": nse,
            "rmse": rmse,
            "rpd": observed.std(ddof=1) / rmse,
            "mqi": ccc * nse * observed.mean() / mae,
            "bias": predicted.mean() - observed.mean(),
            "bias_pct": 100 * (predicted.mean() / observed.mean() - 1),
        }
    )


def test_degenerate_series():
    assert np.isnan(list(xs.metrics.score([1, np.nan], [1, 2]).values())).all()
    constant = xs.metrics.score([1, 2, 3], [0.1] * 3)
    assert constant["ccc"] == 0
    assert np.isnan(constant["r2"])
    assert np.isnan(xs.metrics.rpd([1, 2], [1, 2]))
    assert xs.metrics.mqi([1, 2, 3], [3, 2, 1]) < 0
    with pytest.raises(ValueError, match="must pair"):
        xs.metrics.rmse([1, 2, 3], [[1], [2], [3]])


@pytest.mark.parametrize("name", METRIC_TABLE)
def test_the_table_describes_each_metric_truly(name):
    metric = METRIC_TABLE[name]
    rng = np.random.default_rng(0)
    observed = rng.gamma(3, size=50)
    errors = rng.normal(0.2, 0.5, 50)
    predicted = observed + errors
    value = metric.function(observed, predicted)

    assert getattr(xs.metrics, name) is xs.metrics.METRICS[name] is metric.function
    rescaled = metric.function(10 * observed, 10 * predicted)
    assert rescaled == pytest.approx(10 * value if metric.has_units else value)
    shifted = metric.function(observed + 10, predicted + 10)
    assert (shifted != pytest.approx(value)) == metric.needs_true_zero
    if metric.direction:
        with_smaller_errors = metric.function(observed, observed + errors / 2)
        assert np.sign(with_smaller_errors - value) == metric.direction
    if metric.from_moments:
        sums = moment_terms(observed, predicted).sum(axis=0, keepdims=True)
        assert scores_from_sums(sums)[BOOTSTRAP_METRICS.index(name)] == pytest.approx(value)
