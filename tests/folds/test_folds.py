from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score

import xsoilcnn as xs
from tests.helpers import UTM, table_samples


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
    assert plan.sizes.near_validation.sum() == 2


def test_the_automatic_buffer_separates_patches_and_warns_of_its_cost(samples):
    with pytest.warns(UserWarning, match="leaves the folds"):
        plan = xs.SpatialCV(900, "auto", k=5, test_frac=0).plan(samples)
    cells = np.column_stack([samples.grid_row, samples.grid_column])
    assert all(np.abs(cells[train][:, None] - cells[held]).max(axis=-1).min() >= 7 for train, held in plan.split())
    with pytest.raises(ValueError, match="needs a cell size"):
        xs.SpatialCV(buffer="auto").plan(scattered())
    with pytest.raises(ValueError, match="smaller buffer"):
        xs.SpatialCV(900, 9000, test_frac=0).plan(samples)


def test_regions_are_followed_exactly_and_a_shared_site_never_leaks():
    samples = table_samples([0, 1, 2, 2, 3, 4], [0] * 6, region=[*"aaabbc"])
    plan = xs.RegionCV("region", test_frac=0).plan(samples)
    folds = [(train.tolist(), validation.tolist()) for train, validation in plan.split()]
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


@dataclass(frozen=True)
class StripCV(xs.Design):
    """A user's design, written as the docstring of `Design` says."""

    name = "strip"

    def assign_roles(self, samples, sites):
        strips = (sites.x // 400).astype(int)
        partition = self.reserve_groups(samples, sites, strips)
        folds = partition.folds_from_labels(strips[partition.final] % 3, k=3)
        return partition.to_plan("3 folds of strips", folds, strips)


def test_a_users_design_trains_a_model(samples):
    plan = samples.dsm.train(LinearRegression(), resampling=StripCV()).plan
    strips = samples.x.values // 400
    assert plan.design == "3 folds of strips"
    assert [set(strips[validation] % 3) for _, validation in plan.split()] == [{0}, {1}, {2}]
    assert not set(strips[plan.test]) & set(strips[plan.final])


DOMAIN = np.random.default_rng(5).random((400, 2)) * 30_000
DESIGNS = [
    xs.SpatialCV(buffer=150),
    xs.RandomCV(),
    xs.HoldoutCV(),
    xs.RegionCV("region", k=3),
    xs.SpaceTimeCV("region", k=3),
    xs.KNNDM(DOMAIN),
    xs.NNDM(DOMAIN),
    StripCV(),
]


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: type(design).__name__)
def test_every_design_reserves_and_shares_reserved_sets(design):
    samples = scattered(region=np.arange(300) % 20).assign_coords(sample=[f"p{i}" for i in range(300)])
    drawn = replace(design, test_frac=0.2, calibration_frac=0.1).plan(samples)
    assert 45 <= len(drawn.test) <= 80
    assert 20 <= len(drawn.calibration) <= 45
    assert not set(drawn.final) & {*drawn.test, *drawn.calibration}

    source = xs.SpatialCV(calibration_frac=0.1).plan(samples)
    sharing = replace(design, test_ids=source.test_ids, calibration_ids=source.calibration_ids)
    if not isinstance(design, xs.SpaceTimeCV):
        plan = sharing.plan(samples)
        np.testing.assert_array_equal(plan.test, source.test)
        np.testing.assert_array_equal(plan.calibration, source.calibration)
        assert (plan.leakage().identical == 0).all()


def test_explicit_ids_are_checked_and_withhold_the_rest_of_a_site():
    samples = table_samples(np.arange(40) // 2, np.zeros(40))
    plan = xs.RandomCV(test_ids=[0]).plan(samples)
    assert plan.test.tolist() == [0]
    assert 1 not in plan.final
    with pytest.raises(ValueError, match="not along `sample`: 99"):
        xs.RandomCV(test_ids=[0, 99]).plan(samples)
    with pytest.raises(ValueError, match="both the test and calibration sets"):
        xs.RandomCV(test_ids=[0], calibration_ids=[1]).plan(samples)


def test_a_holdout_validates_a_share_of_the_sites():
    plan = xs.HoldoutCV(0.25, test_frac=0).plan(scattered(100))
    assert plan.sizes[["train", "validation"]].values.tolist() == [[75, 25]]
    assert plan.never_validated == 75


def test_a_plan_checks_itself():
    plan = xs.RandomCV(k=2).plan(scattered())
    (train, validation), second = plan.folds
    for folds, message in [
        ([(np.r_[train, validation[0]], validation)], "both training and validation in fold 0"),
        ([(train, validation), (train, validation)], "more than one fold"),
        ([(np.r_[train, plan.test[0]], validation)], "reserved"),
        ([second, (train, validation[:0])], "Fold 1 has .* 0 validation rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            replace(plan, folds=folds)
    with pytest.raises(ValueError, match="X has 5 rows"):
        plan.split(np.zeros((5, 2)))


def test_leakage_tells_identical_cells_from_shared_pixels(cube, points):
    samples = cube.dsm.prepare(pd.concat([points, points[:40]], ignore_index=True), "soc", windows=(3, 7))
    with pytest.warns(UserWarning, match="group=None splits"):
        plan = xs.RandomCV(k=3, group=None).plan(samples)
    cells = np.column_stack([samples.grid_row, samples.grid_column])
    report = plan.leakage()
    for name, (train, scored) in [*enumerate(plan.folds), ("test", (plan.final, plan.test))]:
        apart = np.abs(cells[scored][:, None] - cells[train]).max(axis=-1).min(axis=1)
        expected = [(apart == 0).sum(), (apart <= 2).sum(), (apart <= 6).sum()]
        assert report.loc[name, ["identical", "overlap_3", "overlap_7"]].tolist() == expected
    assert report.identical.sum() > 0
    assert xs.RandomCV(k=3).plan(samples).leakage().identical.sum() == 0


def test_the_plot_of_a_plan_shows_every_row(ax):
    xs.SpatialCV(buffer=100, calibration_frac=0.1).plan(scattered()).plot(ax)
    assert sum(len(points.get_offsets()) for points in ax.collections) == 300
