"""Field cases followed from the input to the map, and the index of all thirty.

`pytest -m field_case` runs every test that covers one.
"""

import re
import tracemalloc
from pathlib import Path

import cloudpickle
import dask
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from sklearn.linear_model import Ridge
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import xsoilcnn as xs
from tests.helpers import UTM, forbid_computing, make_cube, on_grid, quick_fit, write_tif


def test_all_thirty_field_cases_are_marked():
    sources = "\n".join(path.read_text(encoding="utf-8") for path in Path(__file__).parents[1].rglob("test_*.py"))
    marked = re.findall(r"^@pytest\.mark\.field_case\((\d+)\)$", sources, re.MULTILINE)
    assert set(map(int, marked)) == set(range(1, 31))


@pytest.mark.field_case(14)
def test_an_unseen_code_is_not_taken_for_a_known_one(cube, points):
    model = quick_fit(cube, points, model=Ridge())
    maps = {}
    for code in (10, 20, 70, 11):
        cube.geology[:] = code
        maps[code] = cube.dsm.predict(model, bands="ensemble_median", probe=False).ensemble_median.values
    assert all(np.abs(maps[11] - maps[known]).max() > 1e-3 for known in (10, 20, 70))


@pytest.mark.field_case(22)
def test_a_band_from_eight_calibration_points_is_refused_and_nine_give_the_largest_residual(cube, points):
    def calibrated_on(n):
        design = xs.RandomCV(k=2, test_frac=0, calibration_ids=range(n))
        return quick_fit(cube, points, model=Ridge(), resampling=design)

    band = "pi90_split_constant_upper"
    with pytest.raises(ValueError, match=r"needs 9 .* has 8"):
        cube.dsm.predict(calibrated_on(8), bands=band)
    model = calibrated_on(9)
    rows = model.predictions.query("role == 'calibration'")
    maps = cube.dsm.predict(model, bands=[band, "ensemble_median"])
    reach = (maps[band] - maps.ensemble_median).values
    np.testing.assert_allclose(reach, (rows.observed - rows.predicted).abs().max(), rtol=1e-4)


@pytest.mark.field_case(23)
def test_the_memory_of_a_cv_plus_map_follows_the_tile_and_not_the_cells_or_profiles():
    rng = np.random.default_rng(0)
    band = "pi90_cv_plus_constant_upper"
    table = pd.DataFrame(rng.random((25_000, 4)), columns=["x", "y", "a", "noise"]).eval("soc = 5 + a + noise")
    samples = xs.from_table(table, "soc", ["a"], crs=UTM)
    model = samples.dsm.train(Ridge(), resampling=xs.RandomCV(k=2, test_frac=0), n_seeds=1).finalize(1)
    cube = on_grid({"a": rng.random((2000, 2000), "float32")}).chunk(100)
    upper = cube.dsm.predict(model, bands=band, tile_size=100)[band]

    def peak(rows):
        tracemalloc.start()
        try:
            assert 6 < upper[:rows, :400].mean().compute(scheduler="synchronous") < 7
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    upper[:100, :100].compute()  # compiles
    few = peak(100)
    many = peak(800)
    assert many < few + 700 * 400 * 4  # less than the added cells themselves
    assert many < 100 * 100 * 25_000 * 4 / 50  # far less than one tile by the profiles


@pytest.mark.field_case(24)
def test_a_lazy_cube_stays_unread_and_more_chunks_ship_no_more_forests(cube, points):
    def graph_bytes(model, side):
        with forbid_computing():
            maps = make_cube(100, 160).chunk(side).dsm.predict(model, tile_size=side)
        return len(cloudpickle.dumps(dict(dask.optimize(maps)[0].__dask_graph__())))

    small, large = (quick_fit(cube, points, model=xs.RandomForest(n, features="centre")) for n in (1, 200))
    forest = graph_bytes(large, 160) - graph_bytes(small, 160)
    assert forest > 50_000
    assert graph_bytes(large, 4) - graph_bytes(small, 4) < 1.5 * forest


@pytest.mark.field_case(27)
def test_pure_sand_and_open_sums_train_a_model_whose_parts_sum_to_100(cube, points):
    parts = ["sand", "silt", "clay"]
    points[parts] = np.random.default_rng(0).dirichlet([4, 3, 2], len(points)) * 99
    points.loc[:9, parts] = [100.0, 0, 0]
    model = quick_fit(cube, points, parts, model=Ridge())
    assert model.dropped.empty
    median = cube.dsm.predict(model, bands="ensemble_median").ensemble_median.compute()
    assert (median > 0).all()
    np.testing.assert_allclose(median.sum("target"), 100, rtol=1e-6)


@pytest.mark.field_case(28)
def test_tonnes_a_hectare_are_summed_by_the_true_area_of_degree_cells(cube, points):
    model = quick_fit(cube, points, model=Ridge(), transform="log", units="t ha-1")
    maps = on_grid({"smeared_mean": np.full((62, 2), 50.0)}, west=10, north=62, cell=1, crs=4326)
    totals = [maps.dsm.totals(shapely.box(10, south, 11, south + 1), model).iloc[0] for south in (0, 60)]
    np.testing.assert_allclose([row.total for row in totals], [50 * 1_230_800, 50 * 612_300], rtol=1e-4)
    assert {row.total_units for row in totals} == {"t"}


@pytest.mark.field_case(29)
def test_a_map_from_packed_layers_inherits_no_packing_in_any_format(tmp_path, cube, points):
    path = write_tif(tmp_path / "ndvi.tif", (cube.ndvi.values * 100).astype("int16"), scales=(0.01,), nodata=-1)
    packed = xs.open_predictors(path)
    maps = packed.dsm.predict(quick_fit(packed, points, model=Ridge()), bands="ensemble_median").compute()
    maps.to_netcdf(tmp_path / "map.nc")
    maps.to_zarr(tmp_path / "map.zarr")
    (cog,) = maps.dsm.to_cog(tmp_path / "cogs")
    for file, engine in [(tmp_path / "map.nc", "netcdf4"), (tmp_path / "map.zarr", "zarr"), (cog, "rasterio")]:
        with xr.open_dataset(file, engine=engine, mask_and_scale=False) as stored:
            band = stored["band_data" if engine == "rasterio" else "ensemble_median"].squeeze()
            assert (band.dtype, band.attrs.get("scale_factor", 1)) == ("float32", 1)
            np.testing.assert_array_equal(band, maps.ensemble_median)


@pytest.mark.field_case(30)
def test_soil_zones_finds_the_parallel_clusters_that_a_k_means_start_cuts_across():
    side = np.arange(300) % 2
    rows = np.random.default_rng(0).normal(size=(300, 2)) * [10, 0.25] + np.outer(side, [0, 2])
    table = pd.DataFrame(rows @ [[1, 1], [-1, 1]] + 100, columns=["zinc", "lead"])
    assert adjusted_rand_score(GaussianMixture(2, random_state=0).fit_predict(table), side) < 0.1
    zones = xs.soil_zones(table, n_components=range(1, 4))
    assert zones.n_zones == 2
    assert adjusted_rand_score(zones.classification.zone, side) > 0.98
