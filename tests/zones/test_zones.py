import json
import zipfile

import geopandas as gpd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA

import xsoilcnn as xs
from tests.helpers import read_reference
from tests.zoning import QUICK, converted, wide_table

TABLE, TRUTH = wide_table()
SOC = "soc|0_5cm"
PH = "phh2o|0_5cm"
TEXTURE = ["clay|0_5cm", "sand|0_5cm", "silt|0_5cm"]


def fit(table=TABLE, **options):
    return xs.soil_zones(table, **QUICK | {"order_by": "soc"} | options)


def zone_of(sites):
    return sites.zone.to_numpy(float, na_value=np.nan)


@pytest.fixture(scope="module")
def zones():
    return fit()


def test_every_row_gets_its_zone_in_order(zones):
    sites = zones.classification
    assert list(sites) == ["env", "zone", "max_posterior", "uncertainty", "uncertain"]
    pd.testing.assert_series_equal(sites.env, TABLE.env)
    np.testing.assert_array_equal(zone_of(sites), TRUTH)
    np.testing.assert_allclose(zones.posterior.sum(axis=1), 1)
    np.testing.assert_array_equal(zones.posterior.idxmax(axis=1), TRUTH)
    np.testing.assert_allclose(sites.uncertainty, 1 - zones.posterior.max(axis=1), atol=1e-15)
    expected = converted(TABLE).filter(like="|").groupby(TRUTH).mean()
    np.testing.assert_allclose(zones.profiles, np.c_[np.bincount(TRUTH)[1:], expected])
    assert zones.model.bic == zones.bic.max(axis=None)
    assert list(zones.features) == ["ilr1|0_5cm", "ilr2|0_5cm", SOC, PH]
    pd.testing.assert_frame_equal(xs.soil_zones(TABLE, **vars(zones.settings)).bic, zones.bic)


def test_the_reference_sites_give_mclusts_features_and_no_worse_a_model(shared):
    zones = xs.soil_zones(shared / "reference/inputs/soilgrids_sites.csv")
    np.testing.assert_allclose(zones.features, pd.read_csv(shared / "reference/inputs/mclust_soilgrids.csv"), atol=1e-9)
    assert zones.model.bic >= read_reference(shared, "mclust_soilgrids")["best"]["BIC"] - 0.5
    assert zones.profiles["bdod|5_15cm"].between(1, 1.5).all()


def test_zones_are_numbered_by_the_chosen_variables():
    np.testing.assert_array_equal(zone_of(fit(direction="low").classification), 4 - TRUTH)
    np.testing.assert_array_equal(zone_of(fit(order_by="phh2o").classification), 4 - TRUTH)
    by_cadmium = fit(TABLE.assign(cadmium=np.where(np.arange(150) % 2, np.nan, TRUTH % 3)), order_by="cadmium")
    np.testing.assert_array_equal(zone_of(by_cadmium.classification), TRUTH % 3 + 1)
    np.testing.assert_allclose(by_cadmium.profiles.cadmium, [0, 1, 2])
    default = fit(order_by=None)
    assert default.features.groupby(default.classification.zone).mean().mean(axis=1).is_monotonic_increasing


@pytest.mark.parametrize("spelling", ["Zinc", "zinc"])
def test_a_zoned_variable_orders_by_its_zoned_depths_in_any_spelling(spelling):
    means = {"Zinc|0_5cm": [100, 200], "Zinc|5_15cm": [900, 100], "Zinc|15_30cm": [900, 100]}
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.normal(pair, 5, (30, 2)).ravel() for name, pair in means.items()})
    zones = xs.soil_zones(table, depths="0_5cm", order_by=spelling, n_components=2)
    np.testing.assert_allclose(zones.profiles["Zinc|0_5cm"], [100, 200], atol=3)


def test_variables_and_depths_are_chosen_in_any_spelling():
    table, _ = wide_table(depths=("0_5cm", "30_60cm"))
    assert fit(table).features.shape[1] == 8
    assert list(fit(table, variables=["soc", "clay"], depths="30-60 cm").features) == ["soc|30_60cm", "clay|30_60cm"]
    assert list(fit(table, depths="0_5cm", texture=False, variables=["clay", "sand", "silt"]).features) == TEXTURE
    renamed = TABLE.rename(
        columns=lambda name: f"{name}_mean" if "|" in name else name.replace("env", "environmental_unit")
    )
    zones = fit(renamed.assign(**{"soc|0_5cm_q_95": 2 * TABLE[SOC]}))
    assert zones.features.shape[1] == 4
    assert "environmental_unit" in zones.classification
    np.testing.assert_array_equal(zone_of(zones.predict(TABLE)), TRUTH)


def test_a_plain_table_is_zoned_without_its_ids_and_places():
    plain = converted(TABLE).rename(columns=lambda name: name.partition("|")[0].title()).assign(row=np.arange(150))
    zones = fit(plain, order_by="Soc")
    assert list(zones.features) == ["ilr1", "ilr2", "Soc", "Phh2O"]
    np.testing.assert_array_equal(zone_of(zones.classification), TRUTH)


@pytest.mark.parametrize("variables", [None, ["soc"], ["soc", "clay"], ["phh2o", "soc"]])
def test_units_are_converted_once(variables):
    once = fit(variables=variables)
    for table in (converted(TABLE), once.values):
        np.testing.assert_allclose(fit(table, variables=variables).profiles, once.profiles)
    untouched = fit(variables=variables, convert_units=False)
    np.testing.assert_allclose(untouched.profiles[SOC], 10 * once.profiles[SOC])
    pd.testing.assert_frame_equal(untouched.predict(TABLE), untouched.classification)


@pytest.mark.parametrize("spelling", ["{}|0-5CM", "{}_0-5cm_MEAN", "{}_0-5cm_mean_1000"])
def test_names_in_any_case_are_converted_and_matched(zones, spelling):
    table = TABLE.drop(columns="env").rename(columns=lambda name: spelling.format(name.partition("|")[0].upper()))
    np.testing.assert_allclose(fit(table.iloc[:, 2:], order_by="SOC").profiles, zones.profiles)
    np.testing.assert_array_equal(zone_of(zones.predict(table)), TRUTH)


def test_laboratory_values_and_overshooting_predictions_are_not_converted():
    sand = np.r_[np.linspace(10, 90, 149), 100.4]
    for name, values in {"SOC_0_30": TABLE[SOC] // 10, "sand|0_5cm": sand}.items():
        np.testing.assert_array_equal(xs.soil_zones(pd.DataFrame({name: values})).values[name], values)


def test_a_lone_part_of_a_texture_in_other_units_is_asked_about():
    resampled = TABLE[TEXTURE[:1]] + 0.25
    for fitted_on, new_sites in [(resampled, resampled / 10), (resampled // 10, resampled)]:
        zones = fit(fitted_on, order_by=None)
        pd.testing.assert_frame_equal(zones.predict(fitted_on), zones.classification)
        with pytest.raises(ValueError, match="may be in other units"):
            zones.predict(new_sites)


def test_mixed_and_resampled_units_are_told_apart(zones):
    np.testing.assert_allclose(fit(TABLE.assign(**{SOC: TABLE[SOC] / 10})).profiles, zones.profiles)
    np.testing.assert_allclose(fit(TABLE.assign(**{PH: TABLE[PH] / 10})).profiles[PH], zones.profiles[PH])
    resampled = TABLE.assign(**{name: TABLE[name] + 0.25 for name in zones.values})
    np.testing.assert_allclose(fit(resampled).profiles[SOC], zones.profiles[SOC] + 0.025)
    rounded = converted(TABLE).round()
    assert not fit(rounded, variables=["clay", "soc"]).classifier.units.converted


def test_new_sites_may_come_in_either_units(zones):
    new, truth = wide_table(40, seed=5)
    for fitted in (zones, fit(converted(TABLE))):
        for table in (new, converted(new), new.iloc[:, ::-1].drop(columns="env")):
            np.testing.assert_array_equal(zone_of(fitted.predict(table)), truth)
        assert fitted.predict(converted(new)[:1]).zone.item() == truth[0]
    pd.testing.assert_frame_equal(zones.predict_proba(TABLE), zones.posterior)
    with pytest.raises(ValueError, match=r"The table lacks 'soc\|0_5cm'"):
        zones.predict(new.drop(columns=SOC))


def test_units_that_cannot_be_told_are_asked_for():
    for fitted_on, new_sites, stored in [(TABLE, converted(TABLE), False), (converted(TABLE), TABLE, True)]:
        zones = fit(fitted_on, variables="soc")
        with pytest.raises(ValueError, match="Pass convert_units=True"):
            zones.predict(new_sites)
        np.testing.assert_array_equal(zone_of(zones.predict(new_sites, convert_units=stored)), TRUTH)


def test_new_sites_in_mixed_units_are_read_as_at_fitting_or_asked_about(zones):
    mixed = TABLE.assign(**{SOC: TABLE[SOC] / 10})
    np.testing.assert_array_equal(zone_of(fit(mixed).predict(mixed.round())), TRUTH)
    resampled = TABLE.assign(**{SOC: TABLE[SOC] + 0.25})
    with pytest.raises(ValueError, match=r"'soc\|0_5cm' may be in other units"):
        zones.predict(resampled)
    np.testing.assert_array_equal(zone_of(zones.predict(resampled, convert_units=True)), TRUTH)


def test_scaling_logs_and_components_follow_their_definitions(zones):
    np.testing.assert_allclose(zones.features.agg(["mean", "std"]).T, [[0, 1]] * 4, atol=1e-12)
    np.testing.assert_allclose(fit(scale=False, log="soc").features[f"log {SOC}"], np.log(TABLE[SOC] / 10))
    assert zones.pca is None
    reduced = fit(pca=0.95)
    expected = PCA(0.95).fit(zones.features)
    np.testing.assert_allclose(reduced.pca.variance_share, expected.explained_variance_ratio_)
    np.testing.assert_allclose(reduced.features, expected.transform(zones.features), atol=1e-9)
    np.testing.assert_array_equal(zone_of(reduced.predict(TABLE)), zone_of(reduced.classification))
    assert len(fit(TABLE.assign(**{"cec|0_5cm": TABLE[SOC]}), pca=1).pca) == 4


def test_overlapping_zones_flag_their_boundary():
    values = np.random.default_rng(0).normal([10, 13], 1, (200, 2)).ravel()
    zones = xs.soil_zones(pd.DataFrame({"zinc": values}), n_components=2, families="E")
    for threshold, flagged in [(0.7, zones), (0.9, zones.with_threshold(0.9))]:
        sites = flagged.classification
        np.testing.assert_array_equal(sites.uncertain, sites.max_posterior < threshold)
        assert sites.uncertain.any()
        assert np.abs(values[sites.uncertain.to_numpy(bool)] - 11.5).max() < 1


def test_the_zones_of_one_variable_are_intervals():
    values = np.random.default_rng(0).normal(50, [1, 10], (200, 2)).reshape(-1, 1)
    assert xs.MixtureSearch().fit(values).family_ == "V"
    assert xs.soil_zones(pd.DataFrame({"zinc": np.sort(values.ravel())})).classification.zone.is_monotonic_increasing


def test_values_beyond_the_fitted_ones_take_the_outer_zones(tmp_path):
    values = np.random.default_rng(0).normal([100, 200, 300], [3, 20, 3], (100, 3)).ravel()
    xs.soil_zones(pd.DataFrame({"zinc": values}), n_components=3).save(tmp_path / "zones.zip")
    zones = xs.load_zones(tmp_path / "zones.zip")
    assert zones.model.family == "V"
    np.testing.assert_array_equal(zone_of(zones.predict(pd.DataFrame({"zinc": [10, np.nan, 3000]}))), [1, np.nan, 3])


def test_equal_variances_do_not_collapse_onto_the_mode_of_a_skewed_variable():
    values = np.random.default_rng(0).normal(np.repeat([200, 600, 1000], [800, 120, 80]), 40)
    zones = xs.soil_zones(pd.DataFrame({"zinc": values}), n_components=3, families="E")
    assert zones.profiles.n_sites.tolist() == [800, 120, 80]


@pytest.mark.filterwarnings("ignore:.*complete rows are few")
def test_a_few_rows_of_noise_are_one_zone_and_a_few_of_two_soils_are_two():
    tables = [pd.DataFrame(np.random.default_rng(seed).normal(50, 5, (8, 2)), columns=["a", "b"]) for seed in range(12)]
    assert {xs.soil_zones(table, n_components=[1, 2, 3]).n_zones for table in tables} == {1}
    assert xs.soil_zones(tables[0].add(100 * (np.arange(8) % 2), axis=0), n_components=[1, 2]).n_zones == 2


def test_one_zone_is_an_answer_and_few_rows_a_warning():
    zones = fit(TABLE[TRUTH == 1], families=None)
    assert zones.n_zones == 1
    assert (zones.classification.max_posterior == 1).all()
    assert zones.bic_gap > 0
    assert "no evidence of more than one zone" in repr(zones)
    with pytest.warns(UserWarning, match="3 complete rows are few for 4 features") as caught:
        assert xs.soil_zones(TABLE[:3]).n_zones == 1
    assert caught[0].filename == __file__


def test_a_few_close_sites_are_no_zone():
    rows = np.random.default_rng(0).normal(size=(40, 2))
    rows[:3] = 4 + 1e-3 * rows[:3]
    options = {"n_components": [1, 2], "families": "VVV"}
    assert xs.MixtureSearch(**options).fit(rows).n_components_ == 2
    assert xs.soil_zones(pd.DataFrame(rows, columns=["a", "b"]), **options).n_zones == 1


def test_texture_classes_give_zones_that_are_neither_lines_nor_empty():
    rng = np.random.default_rng(0)
    classes = rng.dirichlet([4, 4, 4], 14)
    table = pd.DataFrame(100 * rng.choice(classes, 500, p=rng.dirichlet(np.ones(14))), columns=["clay", "sand", "silt"])
    zones = xs.soil_zones(table.mul(rng.uniform(0.9, 1, 500), axis=0))
    assert zones.profiles.n_sites.min() > 0
    assert np.sqrt(np.linalg.eigvalsh(zones.model.covariances).min()) > 0.1


def test_rows_with_gaps_stay_unclassified_and_extreme_textures_are_zoned():
    table = converted(TABLE)
    table.iloc[3, -1] = np.nan
    table.iloc[8, 4] = np.nan
    table.iloc[9, -2] = np.inf
    table.loc[table.index[[20, 21]], TEXTURE] = [[100, 0, 0], [33, 33, 33]]
    zones = fit(table)
    assert np.flatnonzero(zones.classification.iloc[:, 1:].isna().all(axis=1)).tolist() == [3, 8, 9]
    assert np.flatnonzero(zones.posterior.isna().any(axis=1)).tolist() == [3, 8, 9]
    assert zones.profiles.n_sites.sum() == 147
    assert "147 zoned, 3 unclassified" in repr(zones)


@pytest.mark.parametrize(("code", "variables"), [(0, None), (0, "soc"), (-9999, None), (-32768, "soc")])
def test_undeclared_nodata_is_not_a_zone(code, variables):
    table = TABLE.copy()
    table.iloc[:20, 3:] = code
    with pytest.warns(UserWarning, match=f"20 of 150 rows hold {code} in .*undeclared nodata"):
        zones = fit(table, variables=variables)
    np.testing.assert_array_equal(zone_of(zones.classification), np.r_[np.full(20, np.nan), TRUTH[20:]])
    pd.testing.assert_frame_equal(fit(table, variables=variables, nodata=code).classification, zones.classification)


@pytest.mark.parametrize("stray", [123456.5, 1e6, 1e10, -5e4])
def test_a_stray_value_costs_only_its_site(tmp_path, stray):
    table = TABLE.astype({SOC: float})
    table.loc[table.index[7], SOC] = stray
    with pytest.warns(UserWarning, match="1 of 150 rows hold .* wrong entry"):
        zones = fit(table)
    expected = np.where(np.arange(150) == 7, np.nan, TRUTH)
    np.testing.assert_array_equal(zone_of(zones.classification), expected)
    zones.save(tmp_path / "zones.zip")
    with pytest.warns(UserWarning, match="wrong entry"):
        np.testing.assert_array_equal(zone_of(xs.load_zones(tmp_path / "zones.zip").predict(table)), expected)
    assert fit(table, nodata=None).classification.zone.notna().all()


def test_a_small_group_far_from_the_rest_is_a_zone():
    is_peat = np.arange(600) < 8
    soc = np.random.default_rng(0).normal(np.where(is_peat, 450, 20), np.where(is_peat, 20, 2))
    zones = xs.soil_zones(pd.DataFrame({"carbon": soc}), n_components=2)
    assert np.flatnonzero(zones.classification.zone == zones.classification.zone[0]).tolist() == list(range(8))


@pytest.mark.parametrize(("name", "source"), [(SOC, SOC), ("pH", PH)])
def test_zeros_in_one_column_are_not_a_zone(name, source):
    table = pd.DataFrame({name: TABLE[source] * (np.arange(150) >= 20), "height": TABLE["clay|0_5cm"]})
    with pytest.warns(UserWarning, match="20 of 150 rows hold 0 in"):
        zones = fit(table, variables=list(table), order_by=None)
    assert np.flatnonzero(zones.classification.zone.isna()).tolist() == list(range(20))


def test_a_code_that_the_values_come_near_is_a_value():
    table = pd.DataFrame({"height": np.r_[-999, np.linspace(-950, 300, 99)]})
    assert xs.soil_zones(table).classification.zone.notna().all()


def test_plausible_zeros_are_kept_and_told_of():
    table = pd.DataFrame({"stones": np.random.default_rng(0).normal(3, 4, 200).clip(0)})
    with pytest.warns(UserWarning, match="are 0 throughout, and may become a zone"):
        assert xs.soil_zones(table).classification.zone.notna().all()
    assert xs.soil_zones(table, nodata=None).classification.zone.notna().all()


def test_a_constant_column_is_left_out():
    with pytest.warns(UserWarning, match=r"'cec\|0_5cm' is constant"):
        zones = fit(TABLE.assign(**{"cec|0_5cm": 123}))
    np.testing.assert_array_equal(zone_of(zones.classification), TRUTH)
    np.testing.assert_allclose(zones.profiles["cec|0_5cm"], 12.3)


def test_a_column_that_follows_from_others_is_left_out(zones):
    with pytest.warns(UserWarning, match=r"'om\|0_5cm' follows from the other"):
        pd.testing.assert_frame_equal(fit(TABLE.assign(**{"om|0_5cm": 1.724 * TABLE[SOC]})).bic, zones.bic)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE.assign(env=["a", "a ", *TABLE.env[2:]]), {}, "'env' has duplicate ids: 'a'"),
        (TABLE, {"id": "farm"}, "Unknown id column 'farm'"),
        (TABLE, {"variables": ["caly"]}, "Unknown variable 'caly'. Did you mean 'clay'"),
        (TABLE, {"variables": []}, "variables is empty"),
        (TABLE, {"depths": "5_15cm"}, "Unknown depth '5_15cm'.*'0_5cm'"),
        (TABLE.assign(**{"cec|5_15cm": 1}), {"variables": ["cec", "soc"], "depths": "0_5cm"}, "no 'cec' at '0_5cm'"),
        (TABLE.assign(**{"soc|0-5cm": 1}), {}, "Duplicate variable and depth"),
        (TABLE, {"order_by": "lead"}, "Unknown variable in order_by: 'lead'"),
        (TABLE.assign(lead=1), {"order_by": "lead"}, "'lead' never varies"),
        (TABLE, {"log": "clay"}, "part of a texture"),
        (TABLE.assign(**{SOC: TABLE[SOC] - 200}), {"log": "soc"}, "needs positive values"),
        (TABLE.assign(**{SOC: np.nan}), {}, r"Only 0 of 150 rows.*'soc\|0_5cm' is missing most"),
        (TABLE.assign(**{SOC: "<5"}), {}, "not numeric.*'<5'"),
        (TABLE.assign(**{SOC: 7}), {"variables": "soc"}, "nothing to zone"),
        (pd.concat([TABLE, TABLE.iloc[:, 3:].sum().to_frame().T]), {}, "last row.*looks like a total"),
        (TABLE[:0], {}, "no rows"),
        (TABLE[:4], {"n_components": 6}, "more than 6 distinct rows, and the data have 4"),
        (TABLE[["env", "lon", "lat"]], {}, "None of .* is a soil property"),
        (TABLE, {"threshold": 70}, "threshold must be"),
        (TABLE, {"pca": 3}, "pca must be a share"),
        (TABLE, {"direction": "up"}, "direction must be one of"),
        (TABLE, {"nodata": "0"}, "nodata must be"),
    ],
)
def test_bad_input_names_its_cause(table, options, message):
    with pytest.raises(ValueError, match=message):
        fit(table, **options)


def test_the_summary_grades_the_gap_and_keeps_text_as_text(zones):
    first, second = np.sort(zones.bic.to_numpy().ravel())[:-3:-1]
    assert zones.bic_gap == first - second > 10
    assert f"{first - second:.1f} (very strong)" in repr(zones)
    assert "no other model" in repr(fit(n_components=3, families="EEE"))
    name = "<b>$x^$</b>|0_5cm"
    odd = fit(TABLE.rename(columns={PH: name}))
    assert "<b>" not in odd._repr_html_()
    figure = odd.plot()
    figure.canvas.draw()
    assert [ax.get_title() for ax in figure.axes[1:3]] == ["Means by zone", "Soil zones"]
    plt.close(figure)


def test_sites_are_drawn_at_their_places(ax):
    points = gpd.GeoDataFrame(TABLE.iloc[:, 3:], geometry=gpd.points_from_xy(TABLE.lon, TABLE.lat), crs=4326)
    dots = fit(points).plot_map(ax).collections[0]
    np.testing.assert_allclose(dots.get_offsets(), TABLE[["lon", "lat"]])
    np.testing.assert_array_equal(dots.get_array(), TRUTH)
    with pytest.raises(ValueError, match="no places"):
        fit(TABLE.iloc[:, 3:]).plot_map(ax)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (TABLE, {"pca": 0.9, "log": "soc"}),
        (TABLE.iloc[:, 3:].set_index([TABLE.env, TABLE.index]), {"nodata": 0, "scale": False}),
        (TABLE.assign(env=[1, *TABLE.env[1:]]).reset_index(drop=True), {"variables": "soc"}),
    ],
)
def test_saved_zones_come_back_the_same(tmp_path, table, options):
    zones = fit(table, **options)
    zones.save(tmp_path / "zones.zip")
    loaded = xs.load_zones(tmp_path / "zones.zip")
    assert (repr(loaded), loaded.settings) == (repr(zones), zones.settings)
    for name in ("posterior", "features", "bic", "profiles"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(zones, name), check_exact=True)
    pd.testing.assert_frame_equal(loaded.classification.astype(str), zones.classification.astype(str))
    pd.testing.assert_frame_equal(loaded.predict(table), zones.predict(table), check_exact=True)


def test_an_index_that_mixes_numbers_and_text_is_saved_as_text(tmp_path):
    fit(TABLE.set_index([pd.Index([1, "a"] * 75), TABLE.index])).save(tmp_path / "zones.zip")
    assert list(xs.load_zones(tmp_path / "zones.zip").posterior.index) == list(
        zip(["1", "a"] * 75, TABLE.index, strict=True)
    )


def test_saving_replaces_only_zones_and_only_when_asked(tmp_path, zones):
    path = tmp_path / "zones.zip"
    zones.save(path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        zones.save(path)
    zones.with_threshold(0.9).save(path, overwrite=True)
    assert xs.load_zones(path).settings.threshold == 0.9
    (tmp_path / "notes.txt").write_text("mine")
    for taken in (tmp_path / "notes.txt", tmp_path):
        with pytest.raises(FileExistsError, match="something other than zones"):
            zones.save(taken, overwrite=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["notes.txt", "zones.zip"]
    zones.save("memory://maps/zones.zip", overwrite=True)
    assert repr(xs.load_zones("memory://maps/zones.zip")) == repr(zones)


def test_damaged_and_newer_files_are_refused(tmp_path, zones):
    with pytest.raises(FileNotFoundError, match="No zones at"):
        xs.load_zones(tmp_path)
    path = tmp_path / "zones.zip"
    zones.save(path)
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for damaged in (content[:-200], content[:300] + b"x" + content[301:], b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="cut short or altered"):
            xs.load_zones(path)
    manifest = json.loads(members["zones.json"])
    misshapen = {"mixture": manifest["mixture"] | {"weights": [1.0]}}
    for change, message in [({"format_version": 2}, "Upgrade xsoilcnn"), (misshapen, "altered")]:
        with zipfile.ZipFile(path, "w") as archive:
            for name, member in (members | {"zones.json": json.dumps(manifest | change)}).items():
                archive.writestr(name, member)
        with pytest.raises(ValueError, match=message):
            xs.load_zones(path)
