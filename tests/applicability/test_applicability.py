from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist
from sklearn.linear_model import LinearRegression

import xsoilcnn as xs
from tests.helpers import TINY, UTM, forbid_computing, read_reference, with_holes
from xsoilcnn.applicability import distances
from xsoilcnn.applicability.distances import NeighbourSearch, mean_pairwise_distance
from xsoilcnn.applicability.shortlist import Shortlister

CASES = [
    *[("cookfarm", name) for name in ["unweighted", "unweighted_cv", "weighted_cv", "categorical_cv"]],
    *[("cookfarm", name) for name in ["spacetime_llo", "spacetime_llto", "cast_test_suite"]],
    *[("meuse", name) for name in ["categorical_cv", "unseen_level"]],
]


def cookfarm_cube(shared):
    cube = xs.open_predictors(shared / "data/cookfarm/predictors_2012-03-25.tif")
    return cube.assign(TWI_class=1.0 + (cube.TWI >= 3.5) + (cube.TWI >= 4.5))


@pytest.mark.parametrize(("data", "name"), CASES)
def test_di_threshold_and_lpd_match_cast(shared, data, name):
    case = read_reference(shared, f"aoa_{data}")[name]
    table = pd.read_csv(shared / "reference" / case["train"].split(",")[0])
    table = {"cast_test_suite": table[:30], "unseen_level": table[table.get("soil", table.index) != 3]}.get(name, table)
    if name == "spacetime_llto":
        folds = zip(*read_reference(shared, "spacetime_folds")["LLTO"].values(), strict=True)
    else:
        folds = None if case["folds"] == "none" else table[case["folds"].removeprefix("column ")]
    fitted = xs.Applicability(case["weights"], case["categorical"]).fit(table[case["variables"]], folds)
    assert [fitted.mean_distance_, fitted.threshold_] == pytest.approx([case["mean_distance"], case["threshold"]], 1e-6)
    np.testing.assert_allclose(fitted.train_di_, np.array(case["train_DI"], float), atol=1e-6)
    np.testing.assert_array_equal(fitted.train_lpd_, np.array(case["train_LPD"], float))

    cube = cookfarm_cube(shared) if data == "cookfarm" else xs.open_predictors(shared / "data/meuse/meuse_grid.tif")
    maps = cube.dsm.aoa(fitted, lpd=True, bands=["di", "aoa", "unseen_classes"], tile_size=40).compute()
    cells = pd.read_csv(shared / f"reference/aoa_{data}_cells.csv")
    at_cells = {band: maps[band].values[cells.row, cells.col] for band in maps}
    np.testing.assert_allclose(at_cells["di"], cells[f"DI_{name}"], atol=2e-6, rtol=1e-6)
    # A training row that lies on the threshold, to within float32 rounding, may count or not.
    assert np.abs(at_cells["lpd"] - cells[f"LPD_{name}"]).sum() <= 1
    # CAST lets an unseen class be inside if its DI is low enough.
    inside = (cells[f"DI_{name}"] <= case["threshold"]) & (at_cells["unseen_classes"] == 0)
    np.testing.assert_array_equal(at_cells["aoa"], inside)


def test_error_profiles_match_cast(shared):
    reference = read_reference(shared, "error_profiles")
    table = pd.read_csv(shared / "reference/inputs/meuse_train.csv")
    samples = xs.from_table(table, "log_zinc", reference["variables"], crs="EPSG:28992")
    model = samples.dsm.train(LinearRegression(), resampling=xs.RegionCV("fold", test_frac=0)).finalize()
    alone = xs.Applicability().fit(table[[*reference["variables"], "fold"]], "fold")
    unweighted = model.applicability("equal")
    for variable in ("di", "lpd"):
        expected = reference[variable.upper()]
        pairs = (reference["observed"], reference["cv_prediction"])
        for line in (
            unweighted.error_profile(*pairs, variable, curve="linear", through_squares=False),
            alone.error_profile(*pairs, variable, curve="linear", through_squares=False),
        ):
            np.testing.assert_allclose(
                line.windows_, np.transpose([expected["window_x"], expected["window_RMSE"]]), atol=1e-5
            )
            np.testing.assert_allclose(line.coefficients_, expected["lm_intercept_slope"], atol=1e-4)
        smooth = unweighted.error_profile(*pairs, variable, through_squares=False).predict(expected["scam_x"])
        np.testing.assert_allclose(smooth, expected["scam_RMSE"], rtol=0.05)
        weighted = model.applicability().error_profile(*pairs, variable)
        np.testing.assert_allclose(model.error_profile(variable).windows_, weighted.windows_, atol=1e-5)


def test_the_swapped_cook_farm_bands_are_named_as_the_reason(shared):
    table = pd.read_csv(shared / "reference/inputs/cookfarm_spacetime.csv")
    names = ["DEM", "TWI", "NDRE.M", "BLD", "Precip_cum", "MaxT_wrcc"]
    fitted = xs.Applicability().fit(table[names], table.space_fold)
    cube = cookfarm_cube(shared)
    maps = cube.dsm.aoa(fitted, bands=["aoa", "di_predictor"]).compute()
    assert maps.aoa.max() == 0
    assert (maps.di_predictor == names.index("MaxT_wrcc")).sum() > 0.95 * maps.aoa.count()
    assert maps.di_predictor.flag_meanings.split() == names
    assert cube.rename(Precip_cum="MaxT_wrcc", MaxT_wrcc="Precip_cum").dsm.aoa(fitted).aoa.mean() > 0.8


@given(st.integers(1, 150), st.integers(2, 600), st.integers(1, 21), st.integers(0, 99))
def test_distances_equal_scipy(n_queries, n_reference, features, seed):
    rng = np.random.default_rng(seed)
    queries, reference = (rng.normal(50, 1, (n, features)).astype("float32") for n in (n_queries, n_reference))
    queries[0] = reference[-1]
    expected = cdist(queries, reference)
    radius = np.sqrt(features)
    neighbours = NeighbourSearch(reference).query(queries, radius=radius)
    np.testing.assert_allclose(neighbours.distance, expected.min(axis=1), rtol=1e-6)
    np.testing.assert_array_equal(neighbours.nearest, expected.argmin(axis=1))
    np.testing.assert_array_equal(neighbours.n_within, (expected < radius).sum(axis=1))
    assert mean_pairwise_distance(reference) == pytest.approx(pdist(reference).mean(), rel=1e-6)


@given(st.integers(1, 1500), st.integers(2, 1500), st.integers(1, 60), st.sampled_from([0, 0.5, 2]), st.integers(0, 99))
def test_a_shortlist_changes_no_result(n_queries, n_reference, features, radius, seed):
    """With clusters far from the origin, repeated rows, near ties, and queries that overflow."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(100, 10.0 ** rng.integers(3), (8, features))
    queries, reference = (
        (centres[rng.integers(8, size=n)] + rng.normal(size=(n, features)) * 10.0 ** rng.integers(-4, 1, (n, 1)))
        .round(rng.integers(6))
        .astype("float32")
        for n in (n_queries, n_reference)
    )
    queries[::7] = reference[rng.integers(n_reference, size=len(queries[::7]))]
    queries[-1, 0] = [1e4, 1e15, 1e30][seed % 3]
    whole = NeighbourSearch(reference).query(queries, radius=radius)
    with patch.multiple(distances, MIN_VALUES=0, MIN_WORK=0):
        pruned = NeighbourSearch(reference).query(queries, radius=radius)
    finite = np.isfinite(whole.distance)
    np.testing.assert_array_equal(pruned.distance, whole.distance)
    np.testing.assert_array_equal(pruned.nearest[finite], whole.nearest[finite])
    np.testing.assert_array_equal(pruned.n_within, whole.n_within)


def test_a_shortlist_is_short():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=(3000, 40)).astype("float32")
    queries = reference[:5].repeat(200, axis=0) + rng.normal(0, 0.1, (1000, 40)).astype("float32")
    groups = Shortlister(reference, "cpu").shortlist(queries, 0)
    assert sorted(np.concatenate([group for group, _ in groups])) == list(range(1000))
    assert set(np.concatenate([rows for _, rows in groups])) == set(range(5))


def test_a_models_di_equals_brute_force_on_the_real_training_rows(cube, samples):
    run = samples.dsm.train(TINY, resampling=xs.SpatialCV(1000, 200, k=4), n_seeds=1)
    model = run.finalize(1)
    weights = {"elevation": 0.5, "ndvi": 3, "geology": -1}

    def features(raw):
        return np.column_stack([raw[:, :2], raw[:, 2:] == [10, 20, 70]]).astype(float)

    raw = features(samples.patches.sel(patch_y=0, patch_x=0).values)
    for source, factors in [
        (model, model.applicability().weights_.to_numpy().repeat([1, 1, 3])),
        (model.applicability("equal"), 1),
        (model.applicability(weights), np.array([0.5, 3, 0, 0, 0])),
    ]:
        with forbid_computing():
            maps = cube.dsm.aoa(source, lpd=True, bands=["di", "aoa", "di_normalized", "di_predictor"])
        maps = maps.compute()
        scale = factors / raw[run.plan.final].std(axis=0, ddof=1)
        rows = raw * scale
        cells = features(cube.to_dataarray().values.reshape(3, -1).T) * scale
        reference = rows[run.plan.final]
        unit = pdist(reference).mean()
        held_out = (
            np.concatenate([cdist(rows[held], rows[train]).min(axis=1) for train, held in run.plan.split()]) / unit
        )
        q1, q3 = np.quantile(held_out, [0.25, 0.75])
        threshold = min(q3 + 1.5 * (q3 - q1), held_out.max())
        di = cdist(cells, reference) / unit
        np.testing.assert_allclose(maps.di.values.ravel(), di.min(axis=1), atol=1e-6)
        np.testing.assert_allclose(maps.di_normalized.values.ravel(), di.min(axis=1) / threshold, atol=1e-5)
        np.testing.assert_array_equal(maps.aoa.values.ravel(), di.min(axis=1) <= threshold)
        np.testing.assert_array_equal(maps.lpd.values.ravel(), (di < threshold * (1 - 1e-7)).sum(axis=1))
        shares = np.add.reduceat((cells - reference[di.argmin(axis=1)]) ** 2, [0, 1, 2], axis=1)
        shares[:, scale[:3] == 0] = -1
        np.testing.assert_array_equal(maps.di_predictor.values.ravel(), shares.argmax(axis=1))
        assert 0 < maps.aoa.mean() < 1
    xr.testing.assert_equal(cube.dsm.aoa(model), cube.dsm.predict(model, bands=["di", "aoa"]))


@pytest.mark.field_case(21)
@pytest.mark.parametrize(("last", "threshold"), [(9, 9), (30, 13)])
def test_21_the_threshold_is_the_fence_but_no_more_than_the_largest(last, threshold):
    table = pd.DataFrame({"a": [0, 1, 2, 3, 4, 5, 6, 7, 8, last]})
    fitted = xs.Applicability().fit(table, [([0], range(1, 10))])
    assert fitted.threshold_ / fitted.train_di_[1] == pytest.approx(threshold)
    assert np.isnan(fitted.train_di_[0])


@pytest.mark.field_case(14)
@pytest.mark.field_case(15)
@pytest.mark.field_case(16)
def test_14_to_16_on_tables():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"rain": rng.normal(size=60), "rock": rng.choice(["chalk", "sand"], 60)})
    once = xs.Applicability(categorical="rock").fit(table)
    with pytest.warns(UserWarning, match="constant: 'flat'"):
        thrice = xs.Applicability(categorical="rock").fit(pd.concat([table] * 3).assign(flat=1))
    assert thrice.threshold_ == pytest.approx(once.threshold_, rel=0.05)
    new = pd.DataFrame({"rock": ["chalk", "granite", "sand"], "rain": [table.rain[0], 0, np.nan]}, index=[*"abc"])
    result = thrice.predict(new, bands=["aoa", "di_predictor", "unseen_classes"], lpd=True)
    assert result.loc["b", ["aoa", "di_predictor", "unseen_classes"]].tolist() == [0, "rock", 1]
    assert result.loc["c"].isna().all()
    assert result.lpd["a"] % 3 == 0


@pytest.mark.parametrize(("variable", "sign"), [("di", 1), ("lpd", -1), ("distance", 1)])
def test_a_monotone_profile_recovers_how_error_grows(ax, variable, sign):
    rng = np.random.default_rng(0)
    values = rng.uniform(1, 2, 4000)
    spread = 1 + (values - 1 if sign > 0 else 2 - values) ** 2
    profile = xs.ErrorProfile(variable, window=41).fit(rng.normal(0, spread), np.zeros(4000), values)
    np.testing.assert_allclose(profile.predict(values), spread, rtol=0.1)
    assert (sign * np.diff(profile.predict(np.linspace(0, 3, 99))) >= -1e-12).all()
    assert profile.plot(ax).get_ylabel() == "RMSE"


@pytest.mark.parametrize("variable", ["di", "lpd", "distance"])
def test_a_profile_becomes_a_map_of_expected_error(cube, points, model, variable):
    profile = model.error_profile(variable, curve="linear")
    with forbid_computing():
        maps = with_holes(cube, 0).sortby("y").dsm.aoa(model, errors=profile, tile_size=16)
    maps = maps.compute()
    np.testing.assert_allclose(
        maps.expected_error, np.where(maps.aoa == 1, profile.predict(maps[variable]), np.nan), rtol=1e-6
    )
    assert maps.expected_error.rio.crs == UTM
    if variable == "distance":
        nearest = cdist(np.reshape(np.meshgrid(maps.x, maps.y), (2, -1)).T, points.get_coordinates()).min(axis=1)
        np.testing.assert_allclose(maps.distance, np.where(maps.aoa >= 0, nearest.reshape(30, 37), np.nan), rtol=1e-6)


def test_bad_tables_and_weights():
    table = pd.DataFrame({"a": [1.0, 2, 4], "b": [3.0, 1, 2]})
    for options, rows, folds, message in [
        ({"weights": {"a": 1}}, table, None, "weights lacks 'b'"),
        ({"weights": [0, -1]}, table, None, "do not differ in any predictor that has a weight"),
        ({}, table.where(table < 4), None, "1 have a missing value"),
        ({}, table.assign(c=[*"xyz"]), None, "categorical="),
        ({}, table, [1, 1, 1], "two different labels"),
        ({}, table, [([0], [1]), ([2], [1])], "validates twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            xs.Applicability(**options).fit(rows, folds)


def test_the_expected_rmse_of_skewed_errors_is_not_understated():
    rng = np.random.default_rng(0)
    errors = rng.lognormal(0, 1, 3000)
    di = rng.random(3000)
    expected = xs.ErrorProfile().fit(errors, np.zeros(3000), di).predict(di)
    assert np.mean(expected**2) == pytest.approx(np.mean(errors**2), rel=0.02)


def test_a_profile_of_another_di_and_split_duplicates_are_caught(cube, model):
    with pytest.raises(ValueError, match="fitted on another DI"):
        cube.dsm.aoa(model.applicability([1, 5, 0]), errors=model.error_profile())
    with pytest.warns(UserWarning, match="threshold is 0"):
        xs.Applicability().fit(pd.DataFrame({"a": [1, 2, 3] * 2}), [0, 0, 0, 1, 1, 1])
