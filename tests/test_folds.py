from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score

import xsoilcnn as xs

from .helpers import UTM


def table_samples(x, y, crs=UTM, profile=None, **columns):
    table = pd.DataFrame({"x": x, "y": y, "soc": 1.0, "a": np.arange(len(x))} | columns)
    return xs.from_table(table, "soc", ["a"], crs=crs, profile=profile)


def scattered(n=300, seed=0, scale=10_000.0, **options):
    return table_samples(*np.random.default_rng(seed).random((2, n)) * scale, **options)


@given(st.integers(0, 999), st.integers(2, 6), st.sampled_from([0, 0.15, 0.3]), st.sampled_from([0, 1, 2]))
def test_roles_are_disjoint_and_profiles_whole(seed, k, test_frac, which):
    rng = np.random.default_rng(seed)
    pits = rng.integers(150, size=300)
    x, y = rng.random((2, 150))[:, pits] * 10_000 + rng.normal(0, 20, (2, 300))
    samples = table_samples(x, y, profile="pit", pit=pits, region=pits % 11)
    design = [xs.SpatialCV(), xs.RandomCV(), xs.RegionCV("region")][which]
    plan = replace(design, k=k, test_frac=test_frac, random_state=seed).plan(samples)
    validated = np.concatenate([validation for _, validation in plan.split()])
    assert sorted([*validated, *plan.test]) == list(range(300))
    assert test_frac * 300 <= len(plan.test) < test_frac * 300 + np.bincount(plan.groups).max()
    assert plan.get_n_splits() == k
    for train, validation in plan.split():
        assert sorted([*train, *validation]) == list(plan.final)
        roles = [set(pits[rows]) for rows in (train, validation, plan.test)]
        assert sum(map(len, roles)) == len(set.union(*roles))


def test_blocks_are_whole_and_folds_even():
    samples = scattered(1000)
    plan = xs.SpatialCV(block_size=1000, test_frac=0).plan(samples)
    x, y = samples.x.values, samples.y.values
    block = (x - x.min()) // 1000 * 100 + (y - y.min()) // 1000
    assert all(not set(block[train]) & set(block[validation]) for train, validation in plan.split())
    assert np.ptp(plan.sizes.validation) < 10


def test_the_test_set_depends_on_the_seed_and_not_on_k():
    samples = scattered()
    tests = [xs.SpatialCV(1000, k=k, random_state=seed).plan(samples).test for k, seed in [(3, 1), (7, 1), (3, 2)]]
    assert np.array_equal(tests[0], tests[1])
    assert not np.array_equal(tests[0], tests[2])


@pytest.mark.parametrize(("scale", "crs"), [(0.02, "EPSG:4326"), (60, "EPSG:4326"), (300, UTM), (4e5, UTM)])
def test_automatic_blocks_follow_the_extent(scale, crs):
    plan = xs.SpatialCV(test_frac=0).plan(scattered(1000, scale=scale, crs=crs))
    assert 50 <= len(np.unique(plan.groups)) < 100
    assert scale / 10 < plan.block_size < scale / 6


def test_automatic_blocks_break_up_a_dominant_cluster():
    rng = np.random.default_rng(0)
    samples = table_samples(*np.hstack([rng.random((2, 300)) * 1e5, 5e4 + rng.normal(0, 2000, (2, 700))]))
    assert np.bincount(xs.SpatialCV().plan(samples).groups).max() <= 100


def test_the_buffer_removes_exactly_the_near_rows():
    samples = scattered()
    plain, buffered = (xs.SpatialCV(2000, buffer).plan(samples) for buffer in (0, 300))
    xy = np.column_stack([samples.x, samples.y])
    near = np.abs(xy[:, None] - xy).max(axis=-1) <= 300
    np.testing.assert_array_equal(buffered.test, plain.test)
    np.testing.assert_array_equal(buffered.final, plain.final[~near[np.ix_(plain.final, plain.test)].any(axis=1)])
    for train, validation in buffered.split():
        assert set(train) == {row for row in buffered.final if not near[row, validation].any()}


def test_the_buffer_reaches_across_the_antimeridian():
    x = np.r_[-179.9, 179.9, np.linspace(-150, 150, 10)]
    plan = xs.SpatialCV(10, 0.5, k=12, test_frac=0).plan(table_samples(x, np.zeros(12), "EPSG:4326"))
    assert plan.sizes.withheld.sum() == 2


def test_the_automatic_buffer_separates_patches_and_warns_of_its_cost(samples):
    with pytest.warns(UserWarning, match="leaves the folds"):
        plan = xs.SpatialCV(900, "auto", k=5, test_frac=0).plan(samples)
    cells = np.column_stack(np.divmod(samples.grid_cell.values, 37))
    assert all(np.abs(cells[train][:, None] - cells[held]).max(axis=-1).min() >= 7 for train, held in plan.split())
    with pytest.raises(ValueError, match="needs a cell size"):
        xs.SpatialCV(buffer="auto").plan(scattered())
    with pytest.raises(ValueError, match="smaller buffer"):
        xs.SpatialCV(900, 9000, test_frac=0).plan(samples)


def test_regions_are_followed_exactly_and_a_shared_site_never_leaks():
    samples = table_samples([0, 1, 2, 2, 3, 4], [0] * 6, region=[*"aaabbc"])
    folds = [(t.tolist(), v.tolist()) for t, v in xs.RegionCV("region", test_frac=0).plan(samples).split()]
    assert folds == [([4, 5], [0, 1, 2]), ([0, 1, 5], [3, 4]), ([0, 1, 2, 3, 4], [5])]


def test_scikit_learn_takes_a_plan():
    samples = scattered()
    x = samples.x.values[:, None]
    np.testing.assert_allclose(cross_val_score(LinearRegression(), x, 2 * x, cv=xs.SpatialCV().plan(samples)), [1] * 5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: xs.SpatialCV(k=1), "k must be a whole number of at least 2"),
        (lambda: xs.RandomCV(test_frac=1), "test_frac must be"),
        (lambda: xs.SpatialCV(block_size=0), "block_size must be"),
        (lambda: xs.RegionCV("biome"), "Unknown column 'biome'"),
        (lambda: xs.RegionCV([1, 2]), "2 labels for 300 samples"),
        (lambda: xs.RegionCV([None] + ["a"] * 299), "1 samples have no label"),
        (lambda: xs.RegionCV(["a"] * 300, test_frac=0), "at least 2 regions"),
    ],
)
def test_bad_designs(make, message):
    with pytest.raises(ValueError, match=message):
        make().plan(scattered())
