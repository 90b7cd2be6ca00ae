"""Predictors, points and folds that have a time."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.linear_model import LinearRegression

import xsoilcnn as xs
from tests.helpers import UTM, assert_same_map, forbid_computing, make_cube, make_points, quick_fit, read_reference

DAYS = pd.date_range("2021-03-01", periods=4, freq="MS")


@pytest.fixture
def series(cube):
    drift = xr.DataArray([0.0, 0.1, 0.3, -0.1], {"time": DAYS})
    return cube.assign(ndvi=(cube.ndvi + drift).transpose("y", "time", "x"), rain=drift.copy(data=[5, 40, 12, 80]))


@pytest.fixture
def dated(points):
    return points.assign(date=DAYS[np.arange(120) % 4])


def loggers(places=12, days=10):
    place, day = np.indices((places, days)).reshape(2, -1)
    columns = {"x": 100.0 * place, "y": 0.0, "logger": place, "day": day, "crop": place % 3, "soc": 1.0 + place + day}
    return pd.DataFrame(columns | {"a": place * 100 + day})


def test_points_take_the_values_of_their_own_date(series, dated):
    samples = series.chunk(x=16, time=2).dsm.prepare(dated, "soc", windows=3)
    for step, day in enumerate(DAYS):
        snapshot = series.sel(time=day).assign(rain=lambda ds: ds.rain.broadcast_like(ds.elevation))
        expected = snapshot.dsm.prepare(dated[step::4], "soc", windows=3)
        np.testing.assert_array_equal(samples.patches[step::4], expected.patches)


def test_dates_match_exactly_or_by_period_and_are_never_guessed(series, dated):
    dated["date"] = dated.date.dt.strftime("%Y-%m-%dT09:30")
    dated.loc[[0, 1, 2], "date"] = ["2021-03-20", None, "2030-01-01"]
    by_day = series.dsm.prepare(dated, "soc", windows=1).dsm.dropped.reason.to_dict()
    assert by_day == {0: "date not in the cube", 1: "missing date", 2: "date not in the cube"}
    assert series.dsm.prepare(dated, "soc", windows=1, time_period="M").dsm.dropped.index.tolist() == [1, 2]
    years = series.assign_coords(time=[2001, 2002, 2003, 2004])
    assert set(years.dsm.prepare(dated.assign(year=2003), "soc", windows=1, time="year").time_step.values) == {2}
    for points, options, message in [
        (dated.assign(date="01/04/2021"), {}, "'01/04/2021' in row 0.*ambiguous"),
        (dated.drop(columns="date"), {}, "each point needs a date. Name that column with time="),
        (dated, {"time_period": "Y"}, "several time steps in 2021"),
    ]:
        with pytest.raises(ValueError, match=message):
            series.dsm.prepare(points, "soc", windows=1, **options)


def test_the_map_keeps_the_time_dimension(series, dated):
    model = quick_fit(series, dated)
    with forbid_computing():
        maps = series.dsm.predict(model, tile_size=16)
    assert (maps.ensemble_median.dims, maps.aoa.rio.crs) == (("time", "y", "x"), UTM)
    maps = maps.compute()
    for day in DAYS:
        assert_same_map(maps.sel(time=day), series.sel(time=day).dsm.predict(model).compute())
    samples = series.dsm.prepare(dated, "soc", windows=7)
    at_points = maps.ensemble_median.values[samples.time_step, samples.grid_row, samples.grid_column]
    np.testing.assert_allclose(at_points, model.predict(samples).ensemble_median, rtol=2e-5)


def test_time_survives_opening_and_resampling(tmp_path, series):
    series.to_netcdf(tmp_path / "series.nc")
    xr.testing.assert_allclose(
        xs.open_predictors(tmp_path / "series.nc").drop_vars("spatial_ref"),
        series.transpose("time", "y", "x").drop_vars("spatial_ref"),
    )
    like = make_cube(15, 18, cell=200)
    coarse = xs.open_predictors(tmp_path / "series.nc", like=like)
    expected = series.ndvi.coarsen(x=2, y=2, boundary="trim").mean().transpose("time", "y", "x")
    np.testing.assert_allclose(coarse.ndvi, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="time steps of .* differ"):
        xs.open_predictors([series, series.ndvi.rename("evi").isel(time=[0, 1])])


def test_a_table_model_maps_with_constants_series_and_coordinates(cube):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((60, 5)), columns=["x", "y", "ndvi", "depth", "rain"])
    table["x"] = cube.x.values[0] + 3000 * table.x
    table["soc"] = 100 + 3 * table.ndvi - 5 * table.depth + 2 * table.rain + 0.001 * (table.x - cube.x.values[0])
    samples = xs.from_table(table, "soc", ["x", "ndvi", "depth", "rain"], crs=UTM)
    model = samples.dsm.train(LinearRegression(), resampling=xs.RandomCV()).finalize()
    scenario = cube.assign(depth=0.3, rain=xr.DataArray([0.0, 1.0], {"time": DAYS[:2]}))
    expected = 100 + 3 * cube.ndvi - 5 * 0.3 + 2 * scenario.rain + 0.001 * (cube.x - cube.x[0])
    mapped = scenario.dsm.predict(model, tile_size=16).ensemble_median
    np.testing.assert_allclose(mapped, expected.transpose(*mapped.dims), rtol=1e-5)
    with pytest.raises(ValueError, match="lacks the model's predictors 'depth'"):
        scenario.drop_vars("depth").dsm.predict(model)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("LLO", {"space": "space_fold"}),
        ("LTO", {"time": "time_fold"}),
        ("LLTO", {"space": "space_fold", "time": "time_fold"}),
    ],
)
def test_space_time_folds_match_cast(shared, name, columns):
    table = pd.read_csv(shared / "reference/inputs/cookfarm_spacetime.csv")
    samples = xs.from_table(table, "VW", ["DEM", "cday"], crs="EPSG:26911")
    plan = xs.SpaceTimeCV(**columns, test_frac=0).plan(samples)
    expected = read_reference(shared, "spacetime_folds")[name]
    assert [train.tolist() for train, _ in plan.split()] == expected["train"]
    assert [held.tolist() for _, held in plan.split()] == expected["test"]


@pytest.mark.field_case(19)
@pytest.mark.parametrize("reserved", [0, 0.2])
def test_19_leaving_out_locations_and_times(reserved):
    table = loggers(20, 20)
    samples = xs.from_table(table, "soc", ["a"], crs=UTM)
    plan = xs.SpaceTimeCV("logger", "day", k=4, test_frac=reserved, calibration_frac=reserved).plan(samples)
    for train, scored in [*plan.split(), (plan.final, plan.test), (plan.final, plan.calibration)]:
        assert not set(table.logger[train]) & set(table.logger[scored])
        assert not set(table.day[train]) & set(table.day[scored])
    side = 12 if reserved else 20
    assert len(plan.test) == len(plan.calibration) == (16 if reserved else 0)
    assert plan.never_validated == side**2 * 3 // 4
    assert f"Never validated: {plan.never_validated}" in repr(plan)


def test_locations_are_dealt_evenly_within_classes():
    table = loggers(24)
    samples = xs.from_table(table, "soc", ["a"], crs=UTM)
    plan = xs.SpaceTimeCV("logger", k=3, stratify="crop", test_frac=0.25).plan(samples)
    for rows in [plan.test, *(held for _, held in plan.split())]:
        assert table.iloc[rows].groupby("crop").logger.nunique().tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="30 folds need at least 30 locations.*occupy 24"):
        xs.SpaceTimeCV("logger", k=30, test_frac=0).plan(samples)


def test_a_date_separates_readings_only_where_predictors_follow_it():
    table = loggers()

    def places_split(predictor, design, **options):
        train, held = design.plan(xs.from_table(table, "soc", [predictor], crs=UTM, **options)).folds[0]
        return bool(set(table.logger[train]) & set(table.logger[held]))

    assert places_split("a", xs.RandomCV(), time="day")
    assert not places_split("a", xs.RandomCV())
    assert not places_split("crop", xs.RandomCV(), time="day")
    assert not places_split("a", xs.SpatialCV(), time="day")


def test_a_date_does_not_split_a_cell_of_a_static_cube(cube):
    points = make_points(cube, 30)
    twice = pd.concat([points.assign(date=day) for day in DAYS[:2]], ignore_index=True)
    plan = xs.RandomCV().plan(cube.dsm.prepare(twice, "soc", windows=1))
    assert all(not set(train % 30) & set(held % 30) for train, held in plan.split())


def test_dates_follow_the_local_calendar_and_a_bare_year_is_no_day(series, dated):
    local = dated.assign(date=dated.date.dt.tz_localize("Asia/Tokyo"))
    assert series.dsm.prepare(local, "soc", windows=1).time_step.values.tolist() == [0, 1, 2, 3] * 30
    with pytest.raises(ValueError, match="only a month or a year"):
        series.dsm.prepare(dated.assign(date=2021), "soc", windows=1)
    yearly = series.assign_coords(time=[2019, 2020, 2021, 2022]).rename(time="year")
    assert set(yearly.dsm.prepare(dated, "soc", windows=1, time_period="Y").time_step.values) == {2}
    with pytest.raises(ValueError, match="no layer has a dimension called time"):
        series.isel(time=0).dsm.prepare(dated, "soc", windows=1, time="date")


def test_a_test_set_of_locations_can_be_shared_with_any_space_time_design():
    samples = xs.from_table(loggers(20, 20), "soc", ["a"], crs=UTM, time="day")
    ids = xs.SpaceTimeCV("logger").plan(samples).test_ids
    for columns in ({"time": "day"}, {"space": "logger", "time": "day"}):
        assert len(xs.SpaceTimeCV(**columns, test_ids=ids).plan(samples).final) == 400 - len(ids)
