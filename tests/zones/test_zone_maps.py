import pickle
import runpy
import sys
from pathlib import Path

import dask
import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pytest
import rasterio
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

import xsoilcnn as xs
from tests.helpers import forbid_computing, make_cube, make_points, on_grid, quick_fit
from tests.zoning import QUICK, soil_cube, wide_table
from xsoilcnn.bands.band_kinds import BAND_KINDS
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.zones.sampling import even_sample

CUBE, TRUTH = soil_cube()
OPTIONS = QUICK | {"order_by": "soc", "sample_size": 300}


@pytest.fixture(scope="module")
def zones():
    return xs.soil_zones(wide_table()[0], **OPTIONS)


def sample_of(cube, size, chunks=-1, seed=0):
    stack = da.from_array(cube.to_dataarray().values[None], (1, -1, chunks, chunks))
    return even_sample(stack, GridCoords.from_xarray(cube).grid, size, seed)


def test_a_fitted_result_maps_lazily_in_either_units(zones):
    for cube in (CUBE, CUBE / 10):
        with forbid_computing():
            maps = cube.chunk(16).dsm.zones(zones)
        assert list(maps) == ["zone", "posterior", "uncertainty"]
        assert maps.rio.crs == CUBE.rio.crs
        maps = pickle.loads(pickle.dumps(maps)).compute()
        np.testing.assert_array_equal(maps.zone, TRUTH)
        np.testing.assert_array_equal(maps.posterior.idxmax("zone_number"), TRUTH)


@given(st.integers(0, 2**16), st.integers(1, 80), st.integers(32, 80), st.booleans())
def test_every_cell_equals_its_row_for_any_chunks_and_directions(zones, seed, down, across, flipped):
    rng = np.random.default_rng(seed)
    # Blends of two soils, so that some posteriors are neither 0 nor 1.
    share = rng.random((70, 75))
    cube = soil_cube(70, 75, seed)[0]
    cube = cube * share + cube.roll(x=11) * (1 - share)
    cube["soc|0_5cm"] = cube["soc|0_5cm"].where(rng.random(share.shape) > 0.1).where(cube.y < cube.y[rng.integers(40)])
    cube = cube.astype("float32")
    if flipped:
        cube = cube.isel(y=slice(None, None, -1)).transpose("x", "y")
    maps = cube.chunk(y=down, x=across).dsm.zones(zones).compute()
    table = cube.to_dataframe(["y", "x"])
    sites = zones.predict(table)
    np.testing.assert_array_equal(maps.zone.values.ravel(), sites.zone.to_numpy(float, na_value=np.nan))
    np.testing.assert_allclose(maps.uncertainty.values.ravel(), sites.uncertainty, atol=1e-6)
    np.testing.assert_allclose(maps.posterior.values.reshape(3, -1).T, zones.predict_proba(table), atol=1e-6)


def test_a_cube_is_fitted_on_its_own_sample():
    np.testing.assert_array_equal(CUBE.dsm.zones(**OPTIONS).zone, TRUTH)
    zones = xs.soil_zones(CUBE, **OPTIONS)
    cells = CUBE.sel(x=zones.places.x.to_xarray(), y=zones.places.y.to_xarray())
    np.testing.assert_allclose(zones.values, cells.to_dataframe()[list(zones.values)] / 10)
    assert len(zones.values) == 300


def test_a_cluster_and_another_order_of_layers_give_the_same_map(cluster):
    turned = CUBE[list(CUBE)[::-1]].isel(x=slice(None, None, -1)).chunk(x=32)
    maps = turned.dsm.zones(**OPTIONS).compute().sortby("x")
    with dask.config.set(scheduler="synchronous"):
        xr.testing.assert_allclose(maps.reset_coords(drop=True), CUBE.dsm.zones(**OPTIONS).reset_coords(drop=True))
    np.testing.assert_array_equal(maps.zone, TRUTH)


@pytest.mark.parametrize("chunks", [32, -1])
def test_codes_for_nodata_are_masked_whatever_shares_their_tile(zones, chunks):
    cube, truth = soil_cube(30, 96)
    cube["soc|0_5cm"][0, [0, 90]] = [-9999, -32768]
    expected = np.where(cube["soc|0_5cm"] > 0, truth, np.nan)
    np.testing.assert_array_equal(cube.chunk(chunks).dsm.zones(zones).zone, expected)


def test_a_cube_is_mapped_in_the_units_of_its_own_fit():
    # The western tile looks like percentages.
    truth = np.indices((32, 64))[1] // 32 + 1
    clay = np.random.default_rng(0).normal(np.choose(truth - 1, [60, 400]), 5)
    maps = on_grid({"clay|0_5cm": clay}).chunk(32).dsm.zones(n_components=2)
    np.testing.assert_array_equal(maps.zone, truth)


def test_one_layer_with_a_given_nodata_can_be_zoned():
    layer = CUBE["soc|0_5cm"].rename("lead").where(TRUTH != 2, -99.9).astype("float32")
    zones = xs.soil_zones(layer, nodata=-99.9, n_components=2)
    np.testing.assert_array_equal(layer.to_dataset().dsm.zones(zones).zone, np.choose(TRUTH - 1, [1, np.nan, 2]))


def test_a_depth_dimension_is_split(zones):
    layered = CUBE.rename({name: name.partition("|")[0] for name in CUBE}).expand_dims(depth=["0-5cm", "5-15cm"])
    np.testing.assert_array_equal(layered.dsm.zones(zones).zone, TRUTH)
    assert list(xs.soil_zones(layered, variables="soc", depths="5_15cm", **OPTIONS).values) == ["soc|5-15cm"]


@pytest.mark.parametrize("seed", range(3))
def test_the_sample_is_even_over_the_land_whatever_the_chunks(seed):
    row, column = np.indices((200, 300))
    land = (np.hypot(row - 60, column - 60) < 50) | (column > 260)
    cube = on_grid({"a": np.where(land, 1.0, np.nan)}, cell=1)
    sample = sample_of(cube, 250, seed=seed)
    np.testing.assert_array_equal(sample, sample_of(cube, 250, 37, seed))
    assert sample.shape == (3, 250)
    assert np.isfinite(sample).all()
    # Random points would come much closer to each other, and leave wider gaps.
    spacing = np.sqrt(land.sum() / 250)
    tree = KDTree(sample[:2].T)
    assert tree.query(sample[:2].T, 2)[0][:, 1].min() > 0.7 * spacing
    assert tree.query(np.c_[cube.x.values[column[land]], cube.y.values[row[land]]])[0].max() < 1.5 * spacing
    assert sample_of(cube, 10**6).shape[1] == land.sum()


def test_degrees_are_sampled_by_area():
    latitudes = sample_of(on_grid({"a": np.ones((90, 360))}, west=-180, north=90, cell=1, crs=4326), 2000)[1]
    assert np.mean(latitudes < 30) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("variables", [None, "soc"])
def test_undeclared_zeros_are_no_zone_and_do_not_shrink_the_sample(variables):
    land = np.indices(TRUTH.shape)[1] > 25
    cube = (CUBE * land).astype("int16")
    with pytest.warns(UserWarning, match="sampled cells hold 0 in .* undeclared nodata"):
        zones = xs.soil_zones(cube, variables=variables, **OPTIONS)
    assert zones.model.n_rows == 300
    for fitted in (zones, xs.soil_zones(CUBE, variables=variables, **OPTIONS)):
        np.testing.assert_array_equal(cube.dsm.zones(fitted).zone, np.where(land, TRUTH, np.nan))


def test_a_predicted_contaminant_is_zoned_by_its_estimate():
    cube = make_cube()
    points = make_points(cube).rename(columns={"soc": "cadmium"})
    points["zinc"] = 30 * points.cadmium**0.5 + np.random.default_rng(0).random(120)
    model = quick_fit(cube, points, ["cadmium", "zinc"], model=xs.RandomForest(10), transform="log", windows=1)
    both = cube.dsm.predict(model)
    zones = xs.soil_zones(both, log="ensemble_median", order_by="cadmium", n_components=3, families="EEE")
    assert list(zones.features) == ["log cadmium", "log zinc"]
    assert both.dsm.zones(zones).zone.notnull().all()

    cadmium = both.sel(target="cadmium").compute()
    maps = cadmium.where(cadmium.aoa == 1).dsm.zones(log="ensemble_median", n_components=3).compute()
    np.testing.assert_array_equal(maps.zone.notnull(), cadmium.aoa == 1)
    by_zone = cadmium.ensemble_median.groupby(maps.zone)
    assert (by_zone.max().values[:-1] < by_zone.min().values[1:]).all()


def test_no_kind_of_band_is_zoned_beside_the_estimate():
    layer = CUBE["soc|0_5cm"]
    names = [*(kind.name for kind in BAND_KINDS), "pi50_upper_knndm", "expected_error", "finished"]
    maps = xr.Dataset(dict.fromkeys(names, layer)).assign(distance=CUBE["phh2o|0_5cm"])
    assert list(xs.soil_zones(maps, n_components=1).values) == ["ensemble_median", "distance"]


def test_zones_export_and_plot_north_up(zones, tmp_path, ax):
    maps = CUBE.isel(y=slice(None, None, -1)).dsm.zones(zones)
    maps.dsm.to_cog(tmp_path)
    with rasterio.open(tmp_path / "zone.tif") as zone, rasterio.open(tmp_path / "posterior.tif") as posterior:
        assert (zone.dtypes, posterior.descriptions[2]) == (("uint8",), "posterior 3")
        np.testing.assert_array_equal(zone.read(1), TRUTH)
    maps.to_zarr(tmp_path / "zones.zarr")
    reopened = xr.open_zarr(tmp_path / "zones.zarr", decode_coords="all")
    np.testing.assert_array_equal(zones.plot_map(ax, maps=reopened).images[0].get_array(), TRUTH)


def test_bad_cubes_and_arguments_name_their_cause(zones):
    cases = {
        r"The cube lacks 'soc\|0_5cm'": lambda: CUBE.drop_vars("soc|0_5cm").dsm.zones(zones),
        "would need a new fit": lambda: CUBE.dsm.zones(zones, pca=0.9),
        "2 steps along 'time'": lambda: CUBE.expand_dims(time=[1, 2]).dsm.zones(zones),
        "'geology' holds classes": lambda: make_cube().dsm.zones(variables=["ndvi", "geology"]),
        "No cell of the cube has all": lambda: (CUBE * np.nan).dsm.zones(),
        "Give the whole result": lambda: zones.plot_map(maps=CUBE.dsm.zones(zones).zone),
        "a cube has none": lambda: CUBE.dsm.zones(id="env"),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="pass variables="):
        CUBE.dsm.zones(["soc"])


def test_the_published_rasters_zeros_are_masked_by_default(shared):
    cube = xs.open_predictors(shared / "data/soilgrids")
    with pytest.warns(UserWarning, match="undeclared nodata"):
        maps = cube.dsm.zones(**QUICK, sample_size=500)
    assert maps.zone.isnull().sum().compute() == 37_673


def test_the_example_finds_zones_that_hang_together(shared, tmp_path, monkeypatch):
    script = Path(__file__).parents[2] / "examples/soil_zones.py"
    monkeypatch.setattr(sys, "argv", ["", str(shared / "data/soilgrids"), "--out", str(tmp_path / "zones.png")])
    result = runpy.run_path(str(script))
    bic_ax, profile_ax, map_ax = plt.gcf().axes[:3]
    plt.close("all")
    zone = result["maps"].zone.values
    profiles = result["zones"].profiles
    assert np.isnan(zone).sum() == 37_673
    assert profiles.Clay_5_15.is_monotonic_increasing
    assert np.ptp(profiles.Soil_carbon_5_15) > 2 * result["zones"].values.Soil_carbon_5_15.std()
    assert len(result["zones"].classifier.units.converted) == 6
    assert profiles.pH_5_15.between(5, 6).all()
    by_chance = np.sum((profiles.n_sites / 2000) ** 2)
    assert np.mean(zone[1:] == zone[:-1]) > 2 * by_chance

    assert plt.imread(tmp_path / "zones.png").ndim == 3
    bic = result["zones"].bic
    *family_lines, best_marker = bic_ax.lines
    assert [line.get_label() for line in family_lines] == list(bic)
    np.testing.assert_array_equal([line.get_ydata() for line in family_lines], bic.T)
    np.testing.assert_array_equal(best_marker.get_xydata(), [[len(profiles), bic.max(axis=None)]])
    values = result["zones"].values
    z_scores = (profiles[list(values)] - values.mean()) / values.std()
    np.testing.assert_allclose(profile_ax.images[0].get_array(), z_scores.T)
    np.testing.assert_array_equal(map_ax.images[0].get_array().filled(np.nan), zone)
