"""kNNDM, NNDM and geodist, against CAST's values and against brute force."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import cut_tree, ward
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

import xsoilcnn as xs
from tests.helpers import NORTH, UTM, WEST, make_cube, make_points, on_grid, read_reference, table_samples
from xsoilcnn.folds.ward import ward_cuts

FEATURES = ["bio_1", "bio_4", "bio_12", "elev"]


def inputs_of(shared, case):
    train, domain = (pd.read_csv(shared / "reference" / case[name]) for name in ("train", "predpoints"))
    in_features = "standardised" in case["distance"]
    crs = "EPSG:4326" if "lon" in train else UTM
    samples = xs.from_table(train.assign(soc=1.0, a=0), "soc", FEATURES if in_features else ["a"], crs=crs)
    return samples, domain, "feature" if in_features else "geographic"


def clustered(n=200, seed=0):
    rng = np.random.default_rng(seed)
    return rng.random((8, 2))[rng.integers(8, size=n)] * 10_000 + rng.normal(0, 200, (n, 2))


@pytest.mark.parametrize("name", ["meuse", "splot", "splot_feature"])
def test_geodist_matches_cast(shared, name):
    case = read_reference(shared, "geodist")[name]
    samples, domain, space = inputs_of(shared, case)
    result = xs.geodist(samples, domain, xs.RegionCV("fold", test_frac=0), space=space)
    np.testing.assert_allclose(result.sample_to_sample, case["sample_to_sample"], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(result.prediction_to_sample, case["prediction_to_sample"], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(result.cv, case["CV_distances"], rtol=1e-5, atol=1e-6)
    assert result.table.W[["sample to sample", "cv"]].tolist() == pytest.approx([case["W_sample"], case["W_CV"]], 1e-5)


@pytest.mark.parametrize("name", ["meuse", "meuse_riverside", "meuse_riverside_phi", "splot_chile"])
def test_nndm_matches_cast(shared, name):
    case = read_reference(shared, "nndm")[name]
    samples, domain, _ = inputs_of(shared, case)
    plan = xs.NNDM(domain, phi=case["phi_argument"], min_train=case["min_train"], test_frac=0).plan(samples)
    all_rows = set(range(case["n_train"]))
    assert [held.tolist() for _, held in plan.split()] == [[row] for row in range(case["n_train"])]
    assert [sorted(all_rows - {*train, *held}) for train, held in plan.split()] == case["excluded"]
    assert plan.wasserstein == pytest.approx(case["W"], rel=1e-6)


@pytest.mark.parametrize("name", ["meuse_random", "meuse_riverside", "splot", "splot_chile", "splot_feature", "eberg"])
def test_knndm_is_no_worse_than_cast(shared, name):
    case = read_reference(shared, "knndm")[name]
    samples, domain, space = inputs_of(shared, case)
    plan = xs.KNNDM(domain, case["maxp"], k=case["k"], space=space, test_frac=0).plan(samples)
    assert plan.wasserstein == pytest.approx(xs.geodist(samples, domain, plan, space=space).table.W["cv"])
    assert plan.wasserstein <= 1.05 * case["W"]
    assert plan.sizes.validation.max() <= case["maxp"] * case["n_train"]
    assert ("random" in plan.design) == (case["q"] == "random CV")


@given(st.integers(5, 80), st.integers(1, 4), st.integers(0, 999))
def test_ward_equals_scipy(n, dimensions, seed):
    points = np.random.default_rng(seed).normal(size=(n, dimensions))
    counts = list(range(n - 1, 1, -2))
    for count, ours in zip(counts, ward_cuts(points, counts), strict=True):
        theirs = cut_tree(ward(points), count)[:, 0]
        assert len(set(zip(ours, theirs, strict=True))) == len(set(ours)) == count


def test_ward_ends_on_a_lattice_full_of_ties():
    points = np.repeat(np.indices((12, 12)).reshape(2, -1).T, 2, axis=0) * 0.1
    assert [len(set(labels)) for labels in ward_cuts(points, [144, 9])] == [144, 9]


def test_knndm_brings_the_folds_to_the_distances_of_the_map():
    places = clustered()
    domain = np.random.default_rng(1).random((500, 2)) * 10_000
    samples = table_samples(*places.T)

    def mismatch(design):
        held_out = [cdist(places[held], places[train]).min(axis=1) for train, held in design.plan(samples).split()]
        return wasserstein_distance(np.concatenate(held_out), cdist(domain, places).min(axis=1))

    matched = xs.KNNDM(domain, test_frac=0)
    assert matched.plan(samples).wasserstein == pytest.approx(mismatch(matched))
    for design in (matched, xs.NNDM(domain, test_frac=0)):
        assert mismatch(design) < 0.5 * mismatch(xs.RandomCV(test_frac=0))


@pytest.mark.parametrize("design", [xs.KNNDM, xs.NNDM])
def test_rows_of_one_place_stay_together(design):
    samples = table_samples(*np.tile(clustered(60), (3, 1)).T)
    plan = design(np.random.default_rng(1).random((300, 2)) * 10_000).plan(samples)
    assert all(len(held) % 3 == 0 for _, held in plan.split())
    assert plan.never_validated == 0


@pytest.mark.field_case(20)
def test_20_a_polygon_or_a_cube_is_sampled_and_a_missing_domain_is_named(tmp_path, cube):
    samples = cube.dsm.prepare(make_points(cube.isel(x=slice(8), y=slice(10)), 40), "soc", windows=1)
    triangle = shapely.Polygon([(WEST, NORTH), (WEST + 3700, NORTH), (WEST, NORTH - 3000)])
    masked = cube.where((cube.x - WEST) / 3700 + (NORTH - cube.y) / 3000 < 1)
    random = np.random.default_rng(0).random((20_000, 2))
    inside = random[random.sum(axis=1) < 1] * [3700, -3000] + [WEST, NORTH]
    expected = cdist(inside, np.column_stack([samples.x, samples.y])).min(axis=1)
    in_degrees = gpd.GeoSeries([triangle], crs=UTM).to_crs("EPSG:4326")
    in_degrees.to_file(tmp_path / "area.gpkg")
    for domain in (triangle, in_degrees, tmp_path / "area.gpkg", masked, masked.ndvi.rename("mask")):
        distances = xs.geodist(samples, domain).prediction_to_sample
        assert 1800 <= len(distances) <= 2400
        assert wasserstein_distance(distances, expected) < 25
        assert "clusters" in xs.KNNDM(domain, test_frac=0).plan(samples).design
    for design in (xs.KNNDM(), xs.NNDM()):
        with pytest.raises(ValueError, match="domain is missing. Pass domain="):
            design.plan(samples)


def test_a_global_domain_is_sampled_by_area():
    world = on_grid({"a": np.ones((18, 36))}, west=-180, north=90, cell=10, crs="EPSG:4326")
    from_pole = xs.geodist(table_samples([0, 1], [90, 90], "EPSG:4326"), world).prediction_to_sample
    # A quarter of the sphere lies within 60° of a point.
    assert np.mean(from_pole < np.radians(60) * 6_371_010) == pytest.approx(0.25, abs=0.02)


def test_feature_space_reads_the_cube_and_never_treats_codes_as_distances(cube, points):
    def distances(codes):
        recoded = cube.assign(geology=cube.geology.copy(data=np.float32(codes)[np.digitize(cube.geology, [15, 30])]))
        return xs.geodist(recoded.dsm.prepare(points, "soc", windows=1), recoded, space="feature")

    np.testing.assert_allclose(distances([1, 2, 3]).prediction_to_sample, distances([900, 1, 5]).prediction_to_sample)
    with pytest.raises(ValueError, match="space='feature'.*lacks.*'ndvi'"):
        xs.geodist(cube.dsm.prepare(points, "soc", windows=1), make_cube().drop_vars("ndvi"), space="feature")


def test_the_geodist_plot_has_a_curve_per_kind(ax, cube, samples):
    samples.dsm.geodist(cube, xs.SpatialCV()).plot(ax)
    assert [line.get_label().split(" (")[0] for line in ax.lines] == [
        *["prediction to sample", "sample to sample", "cv", "test"]
    ]


def test_limits():
    with pytest.raises(ValueError, match="maxp must lie between 1/k = 0.2 and 1"):
        xs.KNNDM(maxp=0.2)
    with pytest.raises(ValueError, match="limit is 5000. Use xs.KNNDM"):
        xs.NNDM(clustered()).plan(table_samples(*clustered(5001).T))
