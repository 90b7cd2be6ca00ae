"""A row or two in the far tail of a log target must not carry its mean."""

import numpy as np
import pytest

import xsoilcnn as xs
from tests.helpers import make_points

STACK = xs.Stack(members={"forest": xs.ContextForest(9), "kernel_ridge": xs.KernelRidge(20)})
QUICK = {"model": STACK, "windows": 3, "n_seeds": 1, "seeds": 1}


@pytest.mark.parametrize(("share", "seed"), [(0.3, 4), (0.6, 2), (0.8, 2)])
def test_many_zeros(cube, share, seed):
    points = make_points(cube, 120, seed)
    points["soc"] = np.maximum(0, points.soc - points.soc.quantile(share))
    model = cube.dsm.fit(points, "soc", transform="log1p", **QUICK)
    maps = cube.dsm.predict(model, bands=["smeared_mean", "q99", "above_0", "above_1000"]).compute()
    assert maps.smeared_mean.mean() == pytest.approx(points.soc.mean(), rel=0.15)
    assert maps.above_0.mean() == pytest.approx(1 - share, abs=0.06)
    assert maps.q99.max() < 15 * points.soc.max()
    assert maps.above_1000.max() == 0


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_one_outlier_among_few_profiles(cube, seed):
    points = make_points(cube, 30, seed)
    points.loc[0, "soc"] *= 30
    model = cube.dsm.fit(points, "soc", transform="log", **QUICK)
    mean = cube.dsm.predict(model, bands="smeared_mean").smeared_mean.values.mean()
    assert abs(mean - points.soc.mean()) < 2 * points.soc.sem()
