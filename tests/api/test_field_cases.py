"""Inputs that break soil-mapping tools, each with the right result."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import rioxarray
import xarray as xr
from pyproj import Geod, Transformer

import xsoilcnn as xs
from tests.helpers import (
    CELL,
    NORTH,
    UTM,
    WEST,
    assert_same_map,
    indexed_cube,
    make_cube,
    make_points,
    on_grid,
    points_at,
    points_in_cells,
    quick_fit,
    write_tif,
)


def centres(samples):
    return samples.patches.sel(patch_y=0, patch_x=0).values


def write_layers(folder, cube, **profile):
    folder.mkdir()
    for name in cube:
        write_tif(folder / f"{name}.tif", cube[name].values, **profile)
    return folder


@pytest.mark.field_case(1)
def test_01_declared_nodata_is_masked_in_patches_scaling_and_maps(tmp_path, cube, points):
    hole = (cube.x < WEST + 600) & (cube.y > NORTH - 900)
    folder = write_layers(tmp_path / "layers", cube)
    write_tif(folder / "elevation.tif", cube.elevation.where(~hole, -9999).values, nodata=-9999)
    opened = xs.open_predictors(folder, categorical="geology")
    clean = cube.assign(elevation=cube.elevation.where(~hole))[list(opened)]

    patches = opened.dsm.prepare(points, "soc", windows=7).patches
    np.testing.assert_array_equal(patches, clean.dsm.prepare(points, "soc", windows=7).patches)
    maps = opened.dsm.predict(quick_fit(opened, points)).compute()
    assert_same_map(maps, clean.dsm.predict(quick_fit(clean, points)).compute())
    np.testing.assert_array_equal(maps.ensemble_median.isnull(), hole.transpose("y", "x"))


@pytest.mark.field_case(1)
def test_01_undeclared_nodata_is_masked_and_has_an_override(caplog, tmp_path, cube):
    points = make_points(cube.isel(x=slice(10, None)))
    cube.elevation[:3, :3] = -9999  # under no point
    folder = write_layers(tmp_path / "layers", cube)
    assert xs.open_predictors(folder, chunks=2).elevation.isnull().sum() == 9
    assert caplog.text.count("nodata={'elevation': -9999}") == 1
    assert (xs.open_predictors(folder, nodata={"elevation": False}).elevation == -9999).sum() == 9

    masked = xs.open_predictors(folder, nodata={"elevation": -9999})
    assert masked.elevation.isnull().sum() == 9
    model = quick_fit(masked, points)
    # The model remembers the override, for whoever opens the rasters without it.
    assert xs.open_predictors(folder).dsm.predict(model).ensemble_median.isnull().sum() == 9


@pytest.mark.field_case(2)
def test_02_float64_nodata_tag_on_a_float32_layer(tmp_path):
    values = np.ones((4, 5), "float32")
    values[0, 0] = -3.4e38
    values[1, 1] = -9999.9
    path = write_tif(tmp_path / "a.tif", values, nodata=-3.4e38)
    assert np.argwhere(xs.open_predictors(path).a.isnull().values).tolist() == [[0, 0]]

    tagged = on_grid({"a": values})
    tagged.a.attrs["missing_value"] = np.float64([-3.4e38, -9999.9])
    assert np.argwhere(xs.open_predictors(tagged).a.isnull().values).tolist() == [[0, 0], [1, 1]]


@pytest.mark.field_case(3)
@pytest.mark.filterwarnings("ignore:(Scales|Offsets) differ across bands")
@pytest.mark.parametrize(
    "open_file",
    [
        xs.open_predictors,
        lambda path: xs.open_predictors(xs.open_predictors(path)),
        lambda path: rioxarray.open_rasterio(path, band_as_variable=True),
        lambda path: rioxarray.open_rasterio(path, band_as_variable=True, masked=True),
        lambda path: rioxarray.open_rasterio(path, band_as_variable=True, mask_and_scale=True),
        lambda path: rioxarray.open_rasterio(path).to_dataset("band"),
        lambda path: rioxarray.open_rasterio(path, mask_and_scale=True).to_dataset("band"),
    ],
)
def test_03_scales_apply_once_per_band(tmp_path, open_file):
    path = write_tif(tmp_path / "packed.tif", np.full((2, 4, 5), 100, "int16"), scales=(0.1, 0.01), nodata=-1)
    samples = open_file(path).dsm.prepare(points_at([WEST + 150], [NORTH - 150]), "soc", windows=1)
    np.testing.assert_allclose(centres(samples), [[10, 1]], rtol=1e-6)


@pytest.mark.field_case(4)
@pytest.mark.parametrize("flipped", [("y",), ("x",), ("y", "x")])
def test_04_direction_of_the_axes_changes_nothing(cube, points, model, flipped):
    turned = cube.isel(dict.fromkeys(flipped, slice(None, None, -1))).transpose("x", "y").chunk(16)
    xr.testing.assert_equal(turned.dsm.prepare(points, "soc", windows=5), cube.dsm.prepare(points, "soc", windows=5))
    maps = turned.dsm.predict(model, tile_size=16).compute()
    np.testing.assert_array_equal(maps.y, turned.y)
    np.testing.assert_array_equal(maps.x, turned.x)
    assert_same_map(maps.sel(x=cube.x, y=cube.y), cube.dsm.predict(model).compute())


@pytest.mark.field_case(5)
def test_05_longitudes_from_0_to_360():
    world = indexed_cube(180, 360, west=-0.5, north=90, cell=1, crs="EPSG:4326").chunk(100)
    samples = world.dsm.prepare(points_at([-56, 0.2, -0.7], [10.5] * 3, "EPSG:4326"), "soc", windows=3)
    across = samples.patches.sel(predictor="column", patch_y=0).values
    assert across.tolist() == [[303, 304, 305], [359, 0, 1], [358, 359, 0]]


@pytest.mark.field_case(5)
@pytest.mark.parametrize("tile_size", [13, 100])
def test_05_global_maps_wrap_at_the_seam(tile_size):
    world = make_cube(18, 36, west=0, north=90, cell=10, crs="EPSG:4326")
    model = quick_fit(world, make_points(world))
    rolled = world.roll(x=18).assign_coords(x=world.x - 180)
    maps = world.dsm.predict(model, tile_size=tile_size).compute()
    assert_same_map(maps.roll(x=18), rolled.dsm.predict(model, tile_size=tile_size).compute())


@pytest.mark.field_case(6)
def test_06_points_are_reprojected_and_need_a_crs():
    lon, lat = Transformer.from_crs(UTM, "EPSG:4326", always_xy=True).transform([WEST + 450], [NORTH - 250])
    table = pd.DataFrame({"lon": lon, "lat": lat, "soc": 1.0})
    assert centres(indexed_cube().dsm.prepare(table, "soc", windows=1, crs="EPSG:4326")).tolist() == [[2, 4]]
    for without_crs in (table, points_at(lon, lat, crs=None)):
        with pytest.raises(ValueError, match=r"no CRS.*crs='EPSG:4326'"):
            indexed_cube().dsm.prepare(without_crs, "soc", windows=1)


@pytest.mark.field_case(7)
def test_07_points_outside_the_grid_are_dropped_and_listed():
    points = points_at([WEST - 1, WEST + 50, WEST + 50, WEST + 1501], [NORTH - 50, NORTH - 50, NORTH + 1, NORTH - 50])
    samples = indexed_cube().dsm.prepare(points, "soc", windows=3, snap_metres=500)
    assert samples["sample"].values.tolist() == [1]
    assert samples.dsm.dropped.reason.to_dict() == dict.fromkeys([0, 2, 3], "outside the grid")


@pytest.mark.field_case(8)
@pytest.mark.parametrize(("west", "north", "cell", "crs"), [(WEST, NORTH, CELL, UTM), (20.3, 42.1, 0.1, "EPSG:4326")])
def test_08_edges_go_east_and_south_and_the_boundary_is_inside(west, north, cell, crs):
    cube = indexed_cube(12, 15, west=west, north=north, cell=cell, crs=crs)
    row, column = np.indices((13, 16)).reshape(2, -1)
    corners = points_at(np.round(west + column * cell, 6), np.round(north - row * cell, 6), crs)
    expected = np.column_stack([row.clip(max=11), column.clip(max=14)])
    np.testing.assert_array_equal(centres(cube.dsm.prepare(corners, "soc", windows=1)), expected)


@pytest.mark.field_case(9)
def test_09_coastal_points_are_listed_or_snapped():
    cube = indexed_cube()
    cube["row"] = cube.row.where(cube.column >= 5)
    points = points_at(WEST + np.array([430, 120, 760]), NORTH - np.array([250, 250, 250]))
    listed = cube.dsm.prepare(points, "soc", windows=3).dsm.dropped
    assert listed[["reason", "predictors"]].values.tolist() == [["missing predictor", "row"]] * 2

    snapped = cube.dsm.prepare(points, "soc", windows=3, snap_metres=150)
    assert centres(snapped).tolist() == [[2, 5], [2, 7]]
    assert snapped.snap_distance.values.tolist() == [120, 0]
    assert snapped.dsm.dropped.index.tolist() == [1]


@pytest.mark.field_case(9)
def test_09_snapping_measures_metres_on_a_grid_in_degrees():
    cube = indexed_cube(west=10, north=60.06, cell=0.01, crs="EPSG:4326")
    cube.row[5:7, 4:9] = np.nan
    # At 60°N, three columns are nearer than two rows.
    point = points_in_cells(cube, [6], [5])
    cube.row[7, 3:9] = np.nan
    samples = cube.dsm.prepare(point, "soc", windows=1, snap_metres=1500)
    assert centres(samples).tolist() == [[6, 3]]
    geodesic = Geod(ellps="WGS84").inv(cube.x[5], cube.y[6], cube.x[3], cube.y[6])[2]
    assert samples.snap_distance.item() == pytest.approx(geodesic, rel=0.005)


@pytest.mark.field_case(10)
def test_10_rounded_coordinates_are_one_grid_and_a_shift_is_not():
    cell = 1 / 1200
    first = on_grid({"a": np.ones((50, 2000))}, west=100, north=40, cell=cell, crs="EPSG:4326")
    other = first.rename(a="b")
    for coords in ({"x": other.x + 1e-9}, {"x": other.x.astype("float32"), "y": other.y.astype("float32")}):
        for pair in ([first, other.assign_coords(coords)], [other.assign_coords(coords), first]):
            merged = xs.open_predictors(pair)
            assert merged.sizes == first.sizes
            assert merged.to_dataarray().notnull().all()
    shifted = other.assign_coords(x=other.x + cell / 2)
    with pytest.raises(ValueError, match=r"not on the grid.*like="):
        xs.open_predictors([first, shifted])
    assert xs.open_predictors([first, shifted], like=first).sizes == first.sizes


@pytest.mark.field_case(11)
@pytest.mark.parametrize(("cell", "method"), [(37, "nearest"), (260, "mode")])
def test_11_resampling_invents_no_class(cube, points, cell, method):
    like = on_grid({"a": np.zeros((2900 // cell, 3600 // cell))}, west=WEST + 13, cell=cell)
    resampled = xs.open_predictors(cube, like=like).geology
    assert resampled.encoding["xsoilcnn_history"]["resampling"] == method
    assert set(np.unique(resampled)) == {10, 20, 70}

    undeclared = xs.open_predictors(cube.assign(geology=cube.geology.drop_attrs(deep=False)), like=like)
    with pytest.raises(ValueError, match=r"blended.*categorical=\['geology'\]"):
        undeclared.dsm.prepare(points, "soc", windows=3, categorical="geology")


@pytest.mark.field_case(12)
def test_12_layers_match_by_name(tmp_path, cube, model):
    shuffled = cube.assign(extra=cube.ndvi * np.nan)[["extra", "geology", "ndvi", "elevation"]]
    xr.testing.assert_identical(shuffled.dsm.predict(model).compute(), cube.dsm.predict(model).compute())
    with pytest.raises(ValueError, match="lacks the model's predictors 'ndvi'"):
        cube.drop_vars("ndvi").dsm.predict(model)
    twice = write_tif(tmp_path / "twice.tif", np.zeros((2, 4, 5)), names=("ndvi", "ndvi"))
    with pytest.raises(ValueError, match=r"Duplicate band name in twice\.tif: 'ndvi'"):
        xs.open_predictors(twice)
    with pytest.raises(ValueError, match="Duplicate layer name 'ndvi'"):
        xs.open_predictors([cube, cube.ndvi])


@pytest.mark.field_case(13)
def test_13_names_survive(tmp_path, cube, points):
    names = ["2020_ndvi", "b1", "b10"]
    path = write_tif(tmp_path / "stack.tif", cube.to_dataarray().values, names=names)
    opened = xs.open_predictors(path, categorical="b10")
    assert list(opened) == names
    opened.dsm.prepare(points, "soc", windows=3).to_zarr(tmp_path / "samples.zarr")
    assert xr.open_zarr(tmp_path / "samples.zarr").predictor.values.tolist() == names
    quick_fit(opened, points).save(tmp_path / "model")
    assert xs.load_model(tmp_path / "model").predictors == names
    opened.rio.to_raster(tmp_path / "exported.tif")
    xr.testing.assert_equal(xs.open_predictors(tmp_path / "exported.tif"), opened)
    assert list(xs.open_predictors(opened.dsm.to_cog(tmp_path / "cogs"))) == names


@pytest.mark.field_case(14)
def test_14_an_unseen_class_is_outside_and_counted(cube, model):
    bands = ["ensemble_median", "di", "aoa", "unseen_classes"]
    before = cube.dsm.predict(model, bands=bands).compute()
    maps = {}
    for code in (11, 5000):
        cube.geology[10:13, 10:14] = code
        maps[code] = cube.dsm.predict(model, bands=bands).compute()
    assert maps[11].unseen_classes.sum() == 12
    assert (maps[11].aoa[10:13, 10:14] == 0).all()
    assert np.isfinite(maps[11].to_dataarray()).all()
    xr.testing.assert_identical(maps[11], maps[5000])
    assert_same_map(maps[11].isel(y=slice(17, None)), before.isel(y=slice(17, None)))


@pytest.mark.field_case(14)
def test_14_a_class_is_unseen_when_training_met_only_one(cube, points):
    cube.geology[:] = 10
    with pytest.warns(UserWarning, match="'geology'"):
        model = quick_fit(cube, points)
    cube.geology[0] = 20
    assert (cube.dsm.predict(model).aoa[0] == 0).all()


@pytest.mark.field_case(15)
def test_15_a_constant_predictor_is_dropped_by_name(cube, points):
    with_constant = cube.assign(flat=xr.full_like(cube.ndvi, 0.1))
    assert "flat" in with_constant.dsm.prepare(points, "soc", windows=3).predictor
    with pytest.warns(UserWarning, match="constant.*'flat'") as caught:
        model = quick_fit(with_constant, points)
    assert sum("'flat'" in str(warning.message) for warning in caught) == 1
    assert "flat" not in model.predictors
    maps = cube.dsm.predict(model).compute()
    assert np.isfinite(maps.di).all()
    assert_same_map(maps, cube.dsm.predict(quick_fit(cube, points)).compute())


@pytest.mark.field_case(16)
@pytest.mark.parametrize("design", [xs.RandomCV(k=3), xs.SpatialCV(k=3, block_size=250)])
def test_16_rows_of_one_cell_share_a_fold(cube, points, design):
    deeper = points.set_geometry(points.translate(30, -30))
    both = pd.concat([points, points, deeper], ignore_index=True)
    samples = cube.dsm.prepare(both, "soc", windows=7)
    assert samples.sizes["sample"] == 360
    plan = design.plan(samples)
    cells = (samples.grid_row * 100 + samples.grid_column).values
    for train, validation in plan.split():
        assert len(train) + len(validation) + len(plan.test) == 360
        assert not set(cells[train]) & set(cells[validation])
        assert not set(cells[plan.test]) & set(cells[np.r_[train, validation]])
    thresholds = [cube.dsm.predict(quick_fit(cube, p, resampling=design)).aoa.threshold for p in (both, points)]
    assert thresholds[0] == pytest.approx(thresholds[1], rel=0.3)


@pytest.mark.field_case(17)
def test_17_a_chunk_without_data(cube, model):
    cube.ndvi[:15, :15] = np.nan
    maps = cube.dsm.predict(model, tile_size=15)
    empty = maps.isel(y=slice(15), x=slice(15)).compute()
    full = maps.isel(y=slice(15, None)).compute()
    assert empty.to_dataarray().isnull().all()
    assert full.to_dataarray().notnull().all()
    assert empty.dtypes == full.dtypes == maps.dtypes


@pytest.mark.field_case(18)
def test_18_more_folds_than_blocks(samples):
    with pytest.raises(ValueError, match=r"5 folds need at least 5 blocks.*occupy 4\b"):
        xs.SpatialCV(k=5, block_size=2000, test_frac=0).plan(samples)
    with pytest.raises(ValueError, match=r"5 folds.*occupy 4, of which the test set leaves 3"):
        xs.SpatialCV(k=5, block_size=2000, test_frac=0.01).plan(samples)
    with pytest.warns(UserWarning, match="cannot be even"):
        tightest = xs.SpatialCV(k=4, block_size=2000, test_frac=0).plan(samples)
    assert (tightest.sizes.validation > 0).tolist() == [True] * 4


def test_the_shared_inputs_from_practice(shared):
    script = shared / "failing-inputs.py"
    if not script.exists():
        pytest.skip("The test data lack failing-inputs.py")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
