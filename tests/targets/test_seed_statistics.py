import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import median_abs_deviation

from xsoilcnn.targets.scales import Transform
from xsoilcnn.targets.seed_statistics import ensemble_statistics


@given(st.integers(2, 11), st.integers(0, 99))
def test_ensemble_statistics_equal_numpy(n_seeds, seed):
    modelled = np.random.default_rng(seed).normal(size=(n_seeds, 40)).astype("float32")
    native = np.expm1(modelled.astype(float)).clip(0, 3)
    expected = {name: getattr(np, name)(native, axis=0) for name in ["median", "mean", "min", "max"]}
    expected |= {"sd": native.std(axis=0, ddof=1), "mad": 1.4826 * median_abs_deviation(native)}
    for name, values in ensemble_statistics(modelled, Transform("log1p"), (0, 3)).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-12)
