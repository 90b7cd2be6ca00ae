"""Equal-area blocks, the block bootstrap and the correlogram."""

import numpy as np
import pytest
from pyproj import Geod, Transformer
from scipy.spatial.distance import cdist

import xsoilcnn as xs

DEGREES = "EPSG:4326"


def on_the_sphere(n, rng):
    return rng.uniform(-180, 180, n), np.degrees(np.arcsin(rng.uniform(-1, 1, n)))


def test_blocks_have_one_area_from_pole_to_pole():
    lon, lat = on_the_sphere(400_000, np.random.default_rng(0))
    blocks = xs.equal_area_blocks(lon, lat, 2000, crs=DEGREES)
    counts = np.bincount(blocks)
    assert len(counts) == round(510.07e6 / 2000**2)
    assert np.abs(counts - counts.mean()).max() < 4 * np.sqrt(counts.mean())
    np.testing.assert_array_equal(xs.equal_area_blocks(lon % 360, lat, 2000, crs=DEGREES), blocks)
    first = np.unique(blocks, return_index=True)[1][blocks]
    assert Geod(ellps="sphere").inv(lon, lat, lon[first], lat[first])[2].max() < 2 * 2000e3


def test_blocks_do_not_depend_on_the_projection():
    rng = np.random.default_rng(0)
    lon, lat = rng.uniform(0, 30, 500), rng.uniform(40, 70, 500)
    x, y = Transformer.from_crs(DEGREES, "EPSG:3857", always_xy=True).transform(lon, lat)
    expected = xs.equal_area_blocks(lon, lat, 300, crs=DEGREES)
    np.testing.assert_array_equal(xs.equal_area_blocks(x, y, 300, crs="EPSG:3857"), expected)
    assert xs.equal_area_blocks([0, 999, 1000], [0, 0, 0], 1, crs=None).tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="impossible coordinates"):
        xs.equal_area_blocks(x, y, 300, crs=DEGREES)


def test_the_bootstrap_against_a_plain_loop():
    rng = np.random.default_rng(0)
    blocks = rng.integers(40, size=400)
    observed = 1000 + rng.normal(size=400)
    first, second = observed + rng.normal(size=(2, 400)) * 0.5 + rng.normal(size=(2, 40))[:, blocks] * [[0.3], [0.6]]
    table = xs.block_bootstrap(observed, first, blocks, against=second, replicates=4000)
    members = [np.flatnonzero(blocks == block) for block in range(40)]
    draws = [np.concatenate([members[i] for i in rng.integers(40, size=40)]) for _ in range(2000)]
    for name in ["mae", "rmse", "ccc", "bias"]:
        metric = xs.metrics.METRICS[name]
        row = table.loc["point", name]
        loop = [metric(observed[rows], first[rows]) - metric(observed[rows], second[rows]) for rows in draws]
        assert row.estimate == pytest.approx(metric(observed, first) - metric(observed, second))
        assert [row.lower, row.upper] == pytest.approx(np.quantile(loop, [0.025, 0.975]), abs=0.25 * np.std(loop))
    gaps = abs(first - observed) - abs(second - observed)
    by_block = np.array([gaps[rows].mean() for rows in members])
    assert table.loc["group", "mae"][["estimate", "share_better"]].tolist() == pytest.approx(
        [by_block.mean(), np.mean(by_block < 0)]
    )
    assert table.share_better["point", "mae"] == np.mean(gaps < 0)


def test_effective_n_runs_from_the_blocks_to_the_points():
    rng = np.random.default_rng(0)
    observed = rng.normal(size=1000)
    blocks = np.arange(1000) // 20
    alike = observed + rng.normal(size=50)[blocks]
    apart = observed + rng.normal(size=1000)
    assert xs.block_bootstrap(observed, alike, blocks).n_effective["point", "bias"] == pytest.approx(50, rel=0.15)
    assert xs.block_bootstrap(observed, apart, blocks).n_effective["point", "bias"] > 650


def test_too_few_blocks():
    values = np.arange(40.0)
    with pytest.raises(ValueError, match="one block"):
        xs.block_bootstrap(values, values + 1, np.zeros(40))
    with pytest.warns(UserWarning, match="worth 4 equal ones"):
        xs.block_bootstrap(values, values + 1, values // 10)


def test_the_sweep_widens_until_blocks_hold_whole_clusters(ax):
    rng = np.random.default_rng(0)
    cluster = np.arange(600) // 20
    x, y = rng.random((2, 30))[:, cluster] * 1e6 + rng.normal(0, 2000, (2, 600))
    observed = rng.normal(size=600)
    predicted = observed + rng.normal(size=30)[cluster]
    sweep = xs.block_bootstrap_by_size(x, y, observed, predicted, crs=None, sizes_km=[0.1, 50, 5000], metric="bias")
    widths = (sweep.table.upper - sweep.table.lower).to_numpy()
    assert widths[1] > 3 * widths[0]
    assert np.isnan(widths[2])
    assert sweep.plot(ax).get_ylabel() == "bias, by point"


@pytest.mark.parametrize("crs", [None, DEGREES])
def test_the_correlogram_against_all_pairs_and_permutations(ax, crs):
    rng = np.random.default_rng(0)
    x, y = (170 + rng.random(150) * 20, 50 + rng.random(150) * 10) if crs else rng.random((2, 150)) * 1e6
    x[1], y[1] = x[0], y[0]
    if crs:
        grid = np.broadcast_arrays(x[:, None], y[:, None], x, y)
        km = Geod(a=6371.01, f=0).inv(*map(np.array, grid))[2]
    else:
        km = cdist(*[np.column_stack([x, y])] * 2) / 1000
    values = np.sin(3 * (x - x.min()) / np.ptp(x)) + rng.normal(0, 0.2, 150)
    result = xs.correlogram(x, y, values, crs=crs, edges_km=[0, 100, 300, 600, 5000, 6000])
    z = values - values.mean()
    shuffled = rng.permuted(np.tile(z, (3000, 1)), axis=1)
    for edges, row in result.table[:-1].iterrows():
        pairs = (km >= edges.left) & (km < edges.right) & ~np.eye(150, dtype=bool)
        assert row.pairs == pairs.sum() / 2
        assert row.moran == pytest.approx(z @ pairs @ z / pairs.sum() / z.var())
        null = ((shuffled @ pairs) * shuffled).sum(axis=1) / pairs.sum() / z.var()
        assert (row.upper - row.lower) / (2 * 1.96) == pytest.approx(null.std(), rel=0.08)
    assert np.isnan(result.table.moran.iloc[-1])
    assert "up to" in repr(result)
    assert result.plot(ax).get_ylabel() == "Moran's I"


def test_a_sparse_first_class_does_not_hide_autocorrelation():
    x = np.r_[1000.0 * np.arange(100), 10]
    values = np.r_[np.sin(x[:-1] / 5000), -1]
    result = xs.correlogram(x, 0 * x, values, crs=None, edges_km=[0, 0.5, 2.5, 5.5, 20])
    assert result.table.pairs.iloc[0] == 1 and result.table.moran.iloc[0] < result.table.upper.iloc[0]
    assert "up to 5.5 km" in repr(result)


def test_classes_are_closed_on_the_left():
    table = xs.correlogram(np.arange(5) * 1000, np.zeros(5), [1, 3, 2, 5, 4], crs=None, edges_km=[0, 1, 2, 3]).table
    assert table.pairs.tolist() == [0, 4, 3]
    with pytest.raises(ValueError, match="not all the same"):
        xs.correlogram(range(5), range(5), [1] * 5, crs=None)
