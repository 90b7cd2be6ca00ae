import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xsoilcnn.targets.compositions import from_log_ratios, to_log_ratios


@given(st.integers(2, 7), st.integers(0, 2**16))
def test_log_ratios_keep_aitchison_distances_and_lead_back(parts, seed):
    shares = np.random.default_rng(seed).uniform(1, 20, (6, parts))
    ratios = to_log_ratios(shares)
    centred = np.log(shares) - np.log(shares).mean(axis=1, keepdims=True)
    np.testing.assert_allclose(ratios @ ratios.T, centred @ centred.T, atol=1e-12)
    np.testing.assert_allclose(from_log_ratios(ratios), 100 * shares / shares.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(to_log_ratios(9.9 * shares.T, axis=0), ratios.T, atol=1e-12)
    np.testing.assert_allclose(from_log_ratios(ratios.T, axis=0, total=1).sum(axis=0), 1)


@pytest.mark.field_case(27)
def test_zeros_and_open_sums_give_finite_ratios_and_nothing_gives_nan():
    ratios = to_log_ratios(np.array([[100, 0, 0], [33, 33, 33], [60, 41, -1], [0, 0, 0], [50, np.nan, 50]]))
    assert np.isfinite(ratios[:3]).all()
    assert np.isnan(ratios[3:]).all()
    expected = [[99.8, 0.1, 0.1], [100 / 3] * 3, [59.35, 40.55, 0.1]]
    np.testing.assert_allclose(from_log_ratios(ratios[:3]), expected, atol=0.005)
    np.testing.assert_allclose(from_log_ratios(np.array([2000.0, 0])), [100, 0, 0], atol=1e-9)


def test_the_basis_is_that_of_the_reference(shared):
    inputs = shared / "reference/inputs"
    ratios = to_log_ratios(pd.read_csv(inputs / "soilgrids_sites.csv").filter(regex="clay|sand|silt").to_numpy())
    expected = pd.read_csv(inputs / "mclust_soilgrids.csv")[["ilr1", "ilr2"]]
    np.testing.assert_allclose((ratios - ratios.mean(axis=0)) / ratios.std(axis=0, ddof=1), expected, atol=1e-10)
