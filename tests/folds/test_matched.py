"""`MatchedCV` against distances by brute force, and against errors that are known in closed form."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

import xsoilcnn as xs
from xsoilcnn.folds import place_folds

SIDE = 80
CELL = 100.0
CRS = "EPSG:32633"
ALL_CELLS = np.indices((SIDE, SIDE)).reshape(2, -1).T
DAYS = pd.date_range("2020-01-01", periods=60)


def cube_of(values, days=None):
    """A cube with one layer, whose last two axes are y and x."""
    n_rows, n_columns = values.shape[-2:]
    coords = {"x": CELL * (np.arange(n_columns) + 0.5), "y": -CELL * (np.arange(n_rows) + 0.5)}
    if days is not None:
        coords["time"] = days
    return xr.Dataset({"dem": (("time", "y", "x")[-values.ndim :], values)}, coords).rio.write_crs(CRS)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def points_at(cells, **columns):
    return pd.DataFrame({"x": CELL * (cells[:, 1] + 0.5), "y": -CELL * (cells[:, 0] + 0.5), "z": 1.0} | columns)


def samples_at(cube, cells, target="z", profile=None, **columns):
    return cube.dsm.prepare(points_at(cells, **columns), target, windows=1, crs=CRS, profile=profile)


def plan_for(cube, samples, **options):
    return xs.MatchedCV(cube, test_frac=0, **options).plan(samples)


def survey(kind, rng, n=200, n_clusters=8):
    if kind == "even":
        away = np.zeros((len(ALL_CELLS), 1))
    elif kind == "clustered":
        away = cdist(ALL_CELLS, rng.uniform(5, SIDE - 5, (n_clusters, 2))) / 2.5
    else:
        angles = rng.uniform(0, np.pi, 4)
        normals = np.column_stack([np.cos(angles), np.sin(angles)])
        away = ((ALL_CELLS[:, None] - rng.uniform(0, SIDE, (4, 2))) * normals).sum(axis=-1) / 1.2
    weights = np.exp(-(away**2) / 2).sum(axis=1)
    return rng.choice(ALL_CELLS, n, replace=False, p=weights / weights.sum())


def kriging_variance(known, wanted, reach):
    """The expected squared error of simple kriging, for an exponential covariance and a nugget."""
    to_wanted = np.exp(-cdist(known, wanted) / reach)
    among_known = np.exp(-cdist(known, known) / reach) + 0.05 * np.eye(len(known))
    return 1.05 - (to_wanted * np.linalg.solve(among_known, to_wanted)).sum(axis=0)


def claimed_over_true(plan, known, mapped, reach):
    claimed = [kriging_variance(known[train], known[validation], reach) for train, validation in plan.folds]
    return np.sqrt(np.concatenate(claimed).mean() / kriging_variance(known, mapped, reach).mean())


def held_out_distances(plan, cells):
    return np.concatenate([KDTree(cells[train]).query(cells[validation])[0] for train, validation in plan.folds])


@pytest.fixture(scope="module")
def plain():
    return cube_of(noise(SIDE, SIDE))


@pytest.mark.parametrize("kind", ["even", "clustered", "roads"])
def test_folds_claim_the_error_that_the_map_has(plain, kind):
    rng = np.random.default_rng(1)
    ratios = []
    for _ in range(4):
        cells = survey(kind, rng)
        plan = plan_for(plain, samples_at(plain, cells))
        ratios.append(claimed_over_true(plan, cells, ALL_CELLS[::7], reach=12))
        assert sorted(plan.validated) == list(range(len(cells)))
    # Random folds overstate an even survey's error by over 4%.
    assert np.mean(ratios) == pytest.approx(1, abs=0.025 if kind == "even" else 0.05)


def test_a_clustered_survey_is_validated_both_near_and_far(plain):
    cells = survey("clustered", np.random.default_rng(2))
    plan = plan_for(plain, samples_at(plain, cells))
    map_distances, _ = KDTree(cells).query(ALL_CELLS)
    distances = held_out_distances(plan, cells)
    nearest_fifth, farthest_fifth = np.quantile(map_distances, [0.2, 0.8])
    assert 0.1 < (distances <= nearest_fifth).mean() < 0.35
    assert 0.1 < (distances >= farthest_fifth).mean() < 0.35
    stated = float(plan.design.split("as far from profiles as this map's cells (median ")[1].split()[0])
    assert stated == pytest.approx(CELL * np.median(map_distances), rel=0.06)


def test_a_survey_of_three_clusters_gets_fewer_folds_unless_told_otherwise(plain):
    square = np.indices((5, 5)).reshape(2, -1).T
    cells = np.concatenate([square + corner for corner in [(5, 5), (5, 35), (35, 5)]])
    samples = samples_at(plain, cells)
    plan = plan_for(plain, samples)
    five_folds = plan_for(plain, samples, k=5)
    assert plan.get_n_splits() < five_folds.get_n_splits() == 5
    map_distance = KDTree(cells).query(ALL_CELLS)[0].mean()
    assert 1.3 * held_out_distances(five_folds, cells).mean() < held_out_distances(plan, cells).mean() < map_distance


@pytest.mark.parametrize(
    "cells",
    [
        np.repeat(ALL_CELLS[[0, 500, 900, 3000, 6000]], 5, axis=0),
        np.repeat(ALL_CELLS[::700], [60, *[1] * 9], axis=0),
        np.column_stack([np.full(30, 7), np.arange(30)]),
        np.indices((5, 4)).reshape(2, -1).T,
    ],
    ids=["five sites", "one large site", "transect", "one corner"],
)
def test_awkward_surveys_get_folds_of_whole_cells(plain, cells):
    plan = plan_for(plain, samples_at(plain, cells))
    assert sorted(plan.validated) == list(range(len(cells)))
    assert held_out_distances(plan, cells).min() >= 1


def test_the_design_admits_folds_that_cannot_resemble_the_map(plain):
    corner = np.indices((5, 6)).reshape(2, -1).T
    assert "farther" in plan_for(plain, samples_at(plain, corner)).design
    lattice = 8 * np.indices((10, 10)).reshape(2, -1).T + 4
    assert "median of 800 m from profiles, while this map's cells are nearer" in (
        plan_for(plain, samples_at(plain, lattice)).design
    )


def test_a_profile_that_spans_cells_stays_in_one_fold(plain):
    cells = survey("even", np.random.default_rng(3), 60)
    pits = np.arange(60) // 2
    plan = plan_for(plain, samples_at(plain, cells, profile="pit", pit=pits))
    assert all(not set(pits[train]) & set(pits[validation]) for train, validation in plan.folds)


def test_every_fold_trains_on_most_rows_of_a_target_from_one_cluster(plain):
    cells = survey("clustered", np.random.default_rng(4))
    _, measured = KDTree(cells).query(cells[0], 20)
    rare = np.full(len(cells), np.nan)
    rare[measured] = 1
    plan = plan_for(plain, samples_at(plain, cells, ["z", "rare"], rare=rare))
    assert min(np.isin(measured, train).sum() for train, _ in plan.folds) >= 11
    assert np.median(held_out_distances(plan, cells)) > 5


def test_only_complete_cells_count(plain):
    cells = survey("clustered", np.random.default_rng(5))
    is_near = KDTree(cells).query(ALL_CELLS)[0].reshape(SIDE, SIDE) < 2
    cube = plain.assign(cropland=plain.dem.where(is_near))
    assert np.median(held_out_distances(plan_for(cube, samples_at(cube, cells)), cells)) < 2
    assert np.median(held_out_distances(plan_for(cube.cropland.rename("x1"), samples_at(plain, cells)), cells)) < 2


def test_points_far_outside_a_small_cube_get_folds(plain):
    cells = survey("even", np.random.default_rng(6), 60)
    plan = plan_for(plain.isel(x=slice(4), y=slice(4)), samples_at(plain, cells))
    assert len(plan.validated) == 60


def test_a_huge_and_mostly_empty_cube_is_read_sparsely():
    tiles_read = set()

    def read_tile(block_id):
        tiles_read.add(block_id)
        return noise(128, 128) if block_id == (17, 23) else np.full((128, 128), np.nan, np.float32)

    cube = cube_of(da.map_blocks(read_tile, chunks=((128,) * 30,) * 2, meta=np.empty((0, 0), np.float32)))
    cells = survey("even", np.random.default_rng(7), 50) + np.array([17, 23]) * 128
    plan = plan_for(cube, samples_at(cube, cells))
    assert len(plan.validated) == 50
    assert len(tiles_read) < 0.25 * 30**2


def test_distances_are_on_the_ground_in_a_geographic_cube():
    coords = {"lon": np.arange(40) + 0.5, "lat": 70 - np.arange(20) - 0.5}
    cube = xr.Dataset({"dem": (("lat", "lon"), noise(20, 40))}, coords).rio.write_crs(4326)
    lon, lat = np.meshgrid(coords["lon"][::2], coords["lat"])
    points = pd.DataFrame({"lon": lon.ravel(), "lat": lat.ravel(), "z": 1.0})
    plan = plan_for(cube, cube.dsm.prepare(points, "z", windows=1, crs=4326))
    # The nearest profile is a degree of latitude away, or in the north two of longitude.
    assert "a median of 110 km from profiles" in plan.design


def test_a_survey_too_large_for_ward_is_matched_too(monkeypatch, plain):
    monkeypatch.setattr(place_folds, "MAX_WARD_SITES", 60)
    monkeypatch.setattr(place_folds, "N_PROBES", 400)
    cells = survey("clustered", np.random.default_rng(8), 1200, n_clusters=14)
    distances = held_out_distances(plan_for(plain, samples_at(plain, cells)), cells)
    assert distances.mean() == pytest.approx(KDTree(cells).query(ALL_CELLS)[0].mean(), rel=0.15)


def test_a_test_set_lies_as_far_away_as_the_map(plain):
    cells = survey("clustered", np.random.default_rng(9), n_clusters=12)
    plan = xs.MatchedCV(plain).plan(samples_at(plain, cells))
    assert 0.08 < len(plan.test) / len(cells) < 0.25
    assert KDTree(cells[plan.final]).query(cells[plan.test])[0].mean() > 3


def test_a_domain_that_is_no_cube_or_is_empty_is_refused(plain):
    with pytest.raises(TypeError, match="xs.KNNDM"):
        xs.MatchedCV(points_at(ALL_CELLS))
    with pytest.raises(ValueError, match="No complete cell"):
        plan_for(plain.where(plain.dem > 99), samples_at(plain, ALL_CELLS[::100]))


# Time


STATIONS = np.random.default_rng(0).choice(np.indices((20, 20)).reshape(2, -1).T, 25, replace=False)


def visits(steps):
    """Every station on each of the time `steps`, as rows of (row, column, step)."""
    return np.column_stack([np.repeat(STATIONS, len(steps), axis=0), np.tile(steps, len(STATIONS))])


def plan_in_time(rows, values=None, times=DAYS, **columns):
    cube = cube_of(noise(len(times), 20, 20) if values is None else values, times)
    return plan_for(cube, samples_at(cube, rows, date=times[rows[:, 2]], **columns))


def gaps_in_time(plan, rows):
    return held_out_distances(plan, rows[:, 2:])


@pytest.mark.parametrize("steps", [np.r_[:15, 23:38, 45:55], np.arange(2, 60, 5)], ids=["seasons", "every fifth"])
def test_folds_claim_the_error_of_a_map_on_new_dates(steps):
    rows = visits(steps)
    plan = plan_in_time(rows)
    mapped = np.indices((20, 20, 60)).reshape(3, -1).T[::23]
    assert "places and dates" in plan.design
    assert gaps_in_time(plan, rows).max() >= 4
    assert held_out_distances(plan, rows[:, :2]).min() >= 1
    # A day counts as two cells.
    assert claimed_over_true(plan, rows * [1, 1, 2], mapped * [1, 1, 2], reach=12) == pytest.approx(1, abs=0.12)


def test_no_date_is_held_out_if_the_map_has_only_sampled_dates():
    rows = visits(np.arange(6))
    plan = plan_in_time(rows, times=DAYS[:6])
    assert len(plan.validated) == len(rows)
    assert plan.design.endswith("on the sampled dates and no others")


def test_only_dates_are_held_out_if_the_map_has_only_sampled_places():
    values = np.full((60, 20, 20), np.nan, np.float32)
    values[:, *STATIONS.T] = noise(60, len(STATIONS))
    rows = visits(np.arange(30))
    plan = plan_in_time(rows, values)
    assert "folds of dates" in plan.design
    assert len(plan.validated) == len(rows)
    assert np.median(held_out_distances(plan, rows[:, :2])) == 0
    # A profile id ties a station's dates together.
    tied = plan_in_time(rows, values, profile="pit", pit=np.repeat(np.arange(len(STATIONS)), 30))
    assert held_out_distances(tied, rows[:, :2]).min() >= 1


@pytest.mark.parametrize("steps", [[0], [0, 1], [0, 1, 2]], ids=len)
def test_a_few_years_of_a_long_series_are_admitted_to_be_too_near(steps):
    plan = plan_in_time(visits(np.array(steps)), times=np.arange(2000, 2020))
    assert "its time steps are farther" in plan.design
