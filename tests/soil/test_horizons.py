import json
from itertools import combinations

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xsoilcnn as xs

COLUMNS = {"profile": "id", "top": "from", "bottom": "to", "values": "soc"}
FREE = {"limits": (None, None), "depth_units": "cm"}


def pit(top, bottom, soc, name="A", **others):
    return pd.DataFrame({"id": name, "from": top, "to": bottom, "soc": soc} | others)


def harmonize(*pits, **options):
    return xs.harmonize_depths(pd.concat(pits, ignore_index=True), **COLUMNS | options)


def random_pit(rng, n, gaps):
    edges = np.cumsum(np.column_stack([rng.integers(0, 8, n) * gaps, rng.integers(1, 40, n)]).ravel())
    return pit(edges[::2], edges[1::2], rng.normal(0, 10, n))


def by_the_paper(own, lam):
    """The dense equations for the fitted means, with gaps: the spline as a function of depth."""
    top, bottom, y = own[["from", "to", "soc"]].to_numpy(float).T
    n, delta = len(y), bottom - top
    r = np.diag(2 * (delta[:-1] + delta[1:]) + 6 * (top[1:] - bottom[:-1]))
    r = r + (np.diag(delta[1:-1], 1) + np.diag(delta[1:-1], -1) if n > 2 else 0)
    q = np.diff(np.eye(n), axis=0)
    fitted = np.linalg.solve(np.eye(n) + 6 * n * lam * q.T @ np.linalg.inv(r) @ q, y)
    slopes = np.r_[0, 6 * np.linalg.inv(r) @ q @ fitted, 0]
    gamma = np.diff(slopes) / (2 * delta)
    alpha = fitted - slopes[:-1] * delta / 2 - gamma * delta**2 / 3

    def spline(z):
        i = np.searchsorted(top, z, side="right") - 1
        inside = np.minimum(z, bottom[i]) - top[i]
        return alpha[i] + slopes[i] * inside + gamma[i] * inside**2 + slopes[i + 1] * np.maximum(z - bottom[i], 0)

    return spline


@given(st.integers(1, 9), st.booleans(), st.sampled_from([0, 0.1, 10]), st.integers(0, 2**16))
def test_the_spline_equals_a_dense_solution_of_the_papers_equations(n, gaps, lam, seed):
    rng = np.random.default_rng(seed)
    pits = [random_pit(rng, n, gaps).assign(id=name) for name in "AB"]
    result = harmonize(pd.concat(pits).sample(frac=1, random_state=seed), lam=lam, min_coverage=0, **FREE)
    # Two Gauss points integrate a quadratic exactly over each centimetre.
    nodes = 0.5 + np.array([-1, 1]) / np.sqrt(12)
    for own in pits:
        spline, rows = by_the_paper(own, lam), result[result.id == own.id[0]]
        covered = [
            np.arange(max(a, own["from"].min()), min(b, own.to.max()))
            for a, b in zip(rows.top, rows.bottom, strict=True)
        ]
        np.testing.assert_allclose(rows.soc, [spline(z[:, None] + nodes).mean() for z in covered], atol=1e-9)


@pytest.mark.parametrize("lam", [0, 0.1, 5])
def test_the_spline_minimises_the_penalised_misfit_without_assuming_its_form(lam):
    own, step = pit([0, 8, 30, 45], [8, 20, 45, 60], [9.0, 4, 5, 1]), 0.125
    z = np.arange(0, 60, step) + step / 2
    averages = np.array([(a < z) & (z < b) for a, b in zip(own["from"], own.to, strict=True)], float)
    averages /= averages.sum(axis=1, keepdims=True)
    rough = np.diff(np.eye(len(z)), axis=0)
    curve = np.linalg.solve(
        averages.T @ averages / 4 + (lam or 1e-7) * rough.T @ rough / step, averages.T @ own.soc / 4
    )
    expected = [curve[(a < z) & (z < b)].mean() for a, b in [(0, 5), (5, 15), (15, 30), (30, 60)]]
    np.testing.assert_allclose(harmonize(own, lam=lam).soc, expected, atol=2e-3)


@pytest.mark.field_case(26)
@given(st.integers(1, 9), st.sampled_from(["spline", "weighted_mean"]), st.integers(0, 2**16))
def test_mass_is_kept_in_each_horizon_and_in_all_with_negative_values_too(n, method, seed):
    own = random_pit(np.random.default_rng(seed), n, gaps=False)
    np.testing.assert_allclose(harmonize(own, depths=[0, *own.to], method=method).soc, own.soc, atol=1e-10)
    layers = harmonize(own, depths=(0, 5, 15, 30, 60, 100, 400), method=method, min_coverage=0)
    mass = layers.soc @ (layers.bottom.clip(upper=own.to.max()) - layers.top)
    assert mass == pytest.approx(own.soc @ (own.to - own["from"]), abs=1e-8)


def test_nothing_is_extrapolated_and_a_layer_needs_half_its_thickness():
    own = pit([4, 20], [20, 44], [2.0, 2.0])
    assert harmonize(own).top.tolist() == [5, 15]
    assert harmonize(own, min_coverage=0).top.tolist() == [0, 5, 15, 30]
    assert harmonize(pit([0], [45], [2.0])).top.tolist() == [0, 5, 15, 30]


def test_the_weighted_mean_skips_gaps_and_each_value_has_its_own_horizons():
    own = pit([0, 10, 20], [10, 20, 60], [6.0, np.nan, 3], ph=[5, 6, np.nan])
    result = harmonize(own, values=["soc", "ph"], depths=(0, 30, 60), method="weighted_mean")
    np.testing.assert_allclose(result[["soc", "ph"]], [[4.5, 5.5], [3, np.nan]])


@pytest.mark.field_case(26)
def test_limits_stop_an_overshoot_and_keep_the_mass():
    peat, mild = pit([0, 15], [15, 100], [50, 0.5]), pit([0, 15], [15, 100], [3.0, 2], "B")
    free = harmonize(peat, mild, limits=(None, None))
    assert free.soc.min() < 0
    bounded = harmonize(peat, mild, limits={"soc": (0, None)})
    assert bounded.soc[:5].tolist() == [50, 50, 0.5, 0.5, 0.5]
    assert bounded.soc[5:].equals(free.soc[5:])
    pd.testing.assert_frame_equal(harmonize(peat, mild), bounded)


@pytest.mark.field_case(25)
def test_a_faulty_horizon_costs_only_itself_and_is_reported(caplog):
    sound = pit([0, 10], [10, 30], [2.0, 1])
    extra = {
        "overlapping horizons": (0, 30),
        "inverted horizon": (60, 30),
        "zero thickness": (30, 30),
        "negative depth": (-5, 0),
        "missing depth": (30, np.nan),
    }
    faulty = [pd.concat([sound, pit([top], [bottom], 7.0)]).assign(id=why) for why, (top, bottom) in extra.items()]
    lost = {"missing profile id": sound.assign(id=""), "summary row": pit([30], [120], 9.0, "Total")}
    result = harmonize(*faulty, *lost.values(), sound)
    pd.testing.assert_frame_equal(result, harmonize(*(sound.assign(id=name) for name in [*extra, "A"])))
    faults = json.loads(json.dumps(result.attrs["faults"]))
    assert faults == {why: why for why in extra} | {rows.id[0]: why for why, rows in lost.items()}
    dropped = pd.DataFrame(result.attrs["dropped"]).query("what == 'horizon'")
    assert dropped.reason.tolist() == dropped.id.tolist() == list(extra)
    np.testing.assert_array_equal(dropped[["top", "bottom"]], list(extra.values()))
    assert "Of 8 profiles, left out" in caplog.text


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 6)), min_size=1, max_size=7, unique=True))
def test_overlaps_cost_as_few_horizons_as_can_be(spans):
    top, bottom = np.array([(10 * start, 10 * (start + size)) for start, size in spans]).T
    subsets = (list(rows) for size in range(len(top)) for rows in combinations(np.argsort(top), size + 1))
    best = max(
        (len(rows), (bottom - top)[rows].sum()) for rows in subsets if (top[rows][1:] >= bottom[rows][:-1]).all()
    )
    result = harmonize(pit(top, bottom, 1.0), depths=(0, 200), method="weighted_mean", min_coverage=0, **FREE)
    assert (len(top) - len(result.attrs["dropped"]["id"]), result.thickness.item()) == best


def test_replicates_are_averaged_and_rows_may_share_out_the_properties():
    rows = pit([0, 0, 0, 0], [30, 30, 30, 20], [2.0, 4, np.nan, np.nan], ph=[np.nan, np.nan, np.nan, 6])
    result = harmonize(rows, values=["soc", "ph"], depths=(0, 30))
    assert result[["soc", "ph"]].to_numpy().tolist() == [[3, 6]]
    assert result.attrs["faults"] == {}


def test_every_profile_and_layer_that_is_left_out_is_listed(tmp_path):
    result = harmonize(pit([0], [35], 2.0), pit([0], [2], 2.0, "thin"), pit([0], [30], np.nan, "empty"))
    result.to_parquet(tmp_path / "layers.parquet")
    dropped = pd.DataFrame(pd.read_parquet(tmp_path / "layers.parquet").attrs["dropped"]).fillna(-1)
    assert dropped.to_numpy().tolist() == [
        ["A", 30, 60, "layer", "too little covered"],
        ["A", 60, 100, "layer", "not covered"],
        ["A", 100, 200, "layer", "not covered"],
        ["thin", 0, 5, "layer", "too little covered"],
        ["thin", -1, -1, "profile", "too little of any layer covered"],
        ["empty", 0, 30, "horizon", "no value"],
        ["empty", -1, -1, "profile", "no value"],
    ]


def test_a_layer_tells_its_covered_thickness_and_ends_at_bedrock():
    pits = pit([0], [20], 2.0, "stopped"), pit([0], [20], 2.0, "rock", rock=20), pit([0], [90], 2.0, "cut", rock=40)
    result = harmonize(*pits, depths=(0, 15, 30, 60), bedrock="rock")
    assert result.groupby("id").thickness.agg(list).to_dict() == {"stopped": [15], "rock": [15, 5], "cut": [15, 15, 10]}


@given(st.integers(2, 6), st.integers(0, 2**16))
def test_percentages_stay_within_their_range_and_keep_their_sum(n, seed):
    rng = np.random.default_rng(seed)
    texture = dict(zip(["sand", "silt", "clay"], rng.dirichlet([0.2] * 3, n).T * 100, strict=True))
    rows = random_pit(rng, n, gaps=False).assign(**texture)
    result = harmonize(rows, values=list(texture), min_coverage=0, depth_units="cm")[list(texture)]
    assert result.min(axis=None) >= 0 and result.max(axis=None) <= 100
    np.testing.assert_allclose(result.sum(axis=1), 100)


@pytest.mark.parametrize(
    ("top", "bottom", "factor", "units", "cause"),
    [
        ("from", "to", 0.01, "m", "looks like metres"),
        ("from", "to", 10, "mm", "may be millimetres"),
        ("top_in", "bottom_in", 1 / 2.54, "in", "by their names to be in in"),
        ("Top (ft)", "Bottom (ft)", 1 / 30.48, "ft", "by their names to be in ft"),
    ],
)
def test_depths_in_other_units_are_refused_until_they_are_named(top, bottom, factor, units, cause):
    clean = pit([0, 10, 30], [10, 30, 80], [3.0, 2, 1])
    other = clean.assign(**{top: clean["from"] * factor, bottom: clean.to * factor})[["id", top, bottom, "soc"]]
    with pytest.raises(ValueError, match=f"{cause}.*depth_units='{units}'"):
        harmonize(other, top=top, bottom=bottom)
    pd.testing.assert_frame_equal(harmonize(other, top=top, bottom=bottom, depth_units=units), harmonize(clean))


def test_the_thickness_is_that_which_all_values_cover():
    rows = pit([0, 15], [15, 40], [2.0, np.nan], bd=1.2)
    assert harmonize(rows, values=["soc", "bd"], depths=(0, 30)).thickness.tolist() == [15]


def test_a_code_is_no_bottom_and_a_revisit_no_replicate():
    revisited = pit([0, 0], [30, 30], [2.0, 4], "B", date=["2005-05-01", "2020-05-01"])
    result = harmonize(pit([0, 30], [30, 999], 2.0), revisited)
    assert (result.bottom.max(), result.attrs["faults"]) == (30, {"A": "missing depth", "B": "several dates"})


def test_every_part_of_a_place_on_the_first_row_rides_along():
    place = {"lon_deg": 5, "lon_min": 30, "lat_deg": 50, "lat_min": 15, "lat_dir": "S"}
    rows = pit([0, 10], [10, 30], [2.0, 1], rain=1, **{name: [value, None] for name, value in place.items()})
    samples = xs.from_table(harmonize(rows), "soc", "rain", crs=4326)
    assert (samples.x.item(), samples.y.item()) == (5.5, -50.25)


def test_depths_as_surveys_write_them():
    clean = pit([0, 18, 60], [18, 60, 110], [30.0, 12, 4])
    ranges = clean[["id", "soc"]].assign(depth=["0-18", "18 – 60 cm", "60-110+"])
    pd.testing.assert_frame_equal(harmonize(ranges, top="depth", bottom="depth"), harmonize(clean))
    pd.testing.assert_frame_equal(harmonize(clean.assign(to=["18", "60", "110+"])), harmonize(clean))
    with pytest.raises(ValueError, match="'Oct-20' in row 1.*turns some ranges into dates"):
        harmonize(ranges.assign(depth=["0-10", "Oct-20", "20-40"]), top="depth", bottom="depth")


def test_what_describes_a_whole_profile_rides_along():
    table = pd.concat([pit([0, 10], [10, 30], [2.0, 1], n, horizon=["A", "B"], x=n, land="wood") for n in (7, 3)])
    table = gpd.GeoDataFrame(table, geometry=gpd.points_from_xy(table.x, table.x), crs=4326)
    result = harmonize(table)
    assert list(result) == ["id", "top", "bottom", "thickness", "soc", "x", "land", "geometry"]
    assert result.id.tolist() == result.geometry.x.tolist() == [7, 7, 7, 3, 3, 3]
    assert result.crs == table.crs


@pytest.mark.parametrize("as_geometry", [False, True])
def test_one_row_may_place_a_profile_and_two_places_are_a_fault(as_geometry):
    places = {"A": [np.nan, 1], "B": [2, 2], "C": [3, 4], "D": [np.nan, np.nan]}
    table = pd.concat([pit([0, 2], [2, 5], 1.0, name, X=x, Y=x) for name, x in places.items()])
    if as_geometry:
        points = gpd.points_from_xy(table.X, table.Y, crs=4326)
        points[table.X.isna().to_numpy()] = None
        table = gpd.GeoDataFrame(table.drop(columns=["X", "Y"]), geometry=points)
    before, result = table.copy(), xs.harmonize_depths(table, **COLUMNS)
    np.testing.assert_array_equal(result.to_crs(4326).geometry.x if as_geometry else result.X, [1, 2, np.nan])
    assert result.attrs["faults"] == {"C": "several places"}
    pd.testing.assert_frame_equal(table, before)


@pytest.mark.parametrize(("ids", "expected"), [(["1.1", "1.10"], ["1.1", "1.10"]), (["7", "8"], [7, 8])])
def test_a_files_ids_are_numbers_only_if_that_keeps_them_apart(tmp_path, ids, expected):
    pit([0, 5], [5, 15], [3.0, 1], ids).to_csv(tmp_path / "horizons.csv", index=False)
    assert xs.harmonize_depths(tmp_path / "horizons.csv", **COLUMNS).id.tolist() == expected


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"values": "sok"}, "Did you mean 'soc'"),
        ({}, {"depths": (0, 30, 30)}, "edges that rise"),
        ({}, {"depths": [(0, 5), (5, 15)]}, "edges that rise"),
        ({}, {"depths": (0, 0.3, 1)}, "looks like metres"),
        ({"rock": True}, {"bedrock": "rock"}, "only yes or no"),
        ({}, {"limits": 0}, "limits must be"),
        ({}, {"limits": (0, 1.5)}, "outside its limits in 1 horizons, such as 2 in row 0"),
        ({}, {"min_coverage": 50}, "up to 1"),
        ({"soc": ["2", "<0.1"]}, {}, "'<0.1' in row 1"),
        ({"id": ["A", None]}, {}, "1 of 2 horizons have no 'id'.*ffill"),
        ({"soc": [2, -9999]}, {}, "code for 'not measured'"),
        ({"from": [0, 0.1], "to": [0.1, 0.9]}, {}, "looks like metres"),
        ({"from": [0, -10], "to": [-10, -30]}, {}, "No profile has values.*negative depth.*count downwards"),
    ],
)
def test_bad_input_names_its_cause(changes, options, message):
    with pytest.raises(ValueError, match=message):
        harmonize(pit([0, 10], [10, 30], [2.0, 1]).assign(**changes), **options)


def test_macedonias_topsoil_is_near_the_published_spline(shared):
    folder = shared / "data/macedonia"
    columns = {"profile": "ProfID", "top": "top", "bottom": "bottom", "values": "SOC"}
    ours = xs.harmonize_depths(folder / "horizons.csv", depths=(0, 30), lam=0.1, min_coverage=1, **columns)
    both = ours.merge(pd.read_csv(folder / "topsoil.csv"), left_on="ProfID", right_on="id")
    assert len(both) > 2500
    assert (both.SOC_x / both.SOC_y - 1).abs().quantile(0.95) < 0.01


def test_macedonia_stays_within_its_ranges_and_loses_no_profile_unlisted(shared):
    horizons = pd.read_csv(shared / "data/macedonia/horizons.csv")
    layers = xs.harmonize_depths(horizons, profile="ProfID", top="top", bottom="bottom", values=["SOC", "SAND"])
    assert (layers.SOC.min(), layers.SAND.max()) == (0, 100)
    left_out = pd.DataFrame(layers.attrs["dropped"]).query("what == 'profile'").ProfID
    assert sorted([*left_out, *layers.ProfID.unique()]) == sorted(horizons.ProfID.unique())
