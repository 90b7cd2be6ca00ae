import os
import pickle

import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from pyproj import CRS, Transformer

import xsoilcnn as xs
from tests.helpers import (
    CELL,
    NORTH,
    UTM,
    WEST,
    forbid_computing,
    indexed_cube,
    make_cube,
    on_grid,
    points_at,
    write_tif,
)


def test_a_folder_opens_lazily_with_names_nodata_and_packing(tmp_path):
    stored = np.arange(20, dtype="int16").reshape(4, 5)
    write_tif(tmp_path / "Rain fall.TIF", stored, nodata=7, scales=(0.5,))
    with rasterio.open(tmp_path / "Rain fall.TIF", "r+") as raster:
        raster.offsets = (100,)
        raster.units = ("mm",)
    write_tif(tmp_path / "stack.tif", np.stack([stored, -stored]))
    (tmp_path / "._stack.tif").write_text("left by macOS")
    (tmp_path / "notes.txt").write_text("not a raster")
    with forbid_computing():
        cube = xs.open_predictors(tmp_path, categorical=["stack_1"], chunks=3)
    assert list(cube) == ["Rain fall", "stack_1", "stack_2"]
    assert cube.chunksizes == {"y": (3, 1), "x": (3, 2)}
    assert (cube.rio.crs, cube.rio.transform()) == (UTM, Affine(CELL, 0, WEST, 0, -CELL, NORTH))
    assert cube["Rain fall"].attrs == {"units": "mm"}
    np.testing.assert_array_equal(cube["Rain fall"], np.where(stored == 7, np.nan, 100 + stored / 2))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(cube)).stack_2[::-2, 1], -stored[::-2, 1])
    assert list(xs.open_predictors(str(tmp_path / "st*"))) == ["stack_1", "stack_2"]


def test_a_mask_band_counts_as_nodata(tmp_path):
    path = write_tif(tmp_path / "a.tif", np.ones((4, 5), "uint8"))
    with rasterio.open(path, "r+") as raster:
        raster.write_mask(np.eye(4, 5) == 0)
    np.testing.assert_array_equal(xs.open_predictors(path).a.isnull(), np.eye(4, 5))


@pytest.mark.parametrize("name", ["cube.nc", "cube.zarr", "cube-without-suffix"])
def test_netcdf_and_zarr_keep_values_crs_and_classes(tmp_path, cube, name):
    cube.elevation[0, 0] = np.nan
    cube.elevation.encoding |= {"dtype": "int16", "scale_factor": 0.1, "add_offset": 300.0, "_FillValue": -32768}
    write = cube.to_netcdf if name.endswith(".nc") else cube.to_zarr
    write(tmp_path / name)
    with forbid_computing():
        opened = xs.open_predictors(tmp_path / name)
    assert opened.rio.crs == UTM
    assert opened.geology.predictor_type == "categorical"
    for layer in cube:
        np.testing.assert_allclose(opened[layer], cube[layer], atol=0.051)


def test_files_are_not_held_open_and_a_rewritten_file_is_read_again(tmp_path):
    for index in range(40):
        write_tif(tmp_path / f"layer{index}.tif", np.full((4, 5), index, "float32"))
    first = xs.open_predictors(tmp_path)
    assert first.compute().to_dataarray().sum() == 20 * sum(range(40))
    if os.path.isdir("/proc/self/fd"):  # noqa: PTH112
        assert len(os.listdir("/proc/self/fd")) < 40  # noqa: PTH208
    write_tif(tmp_path / "layer0.tif", np.full((4, 5), 9, "float32"))
    assert xs.open_predictors(tmp_path).layer0.data.name != first.layer0.data.name


@pytest.mark.parametrize("names", [("lat", "lon"), ("latitude", "longitude"), ("Y", "X")])
def test_other_names_for_the_axes(names):
    cube = indexed_cube(west=10, north=50, cell=0.1, crs="EPSG:4326")
    renamed = cube.rename(y=names[0], x=names[1]).transpose(names[1], names[0]).expand_dims(band=[1])
    renamed = renamed.drop_vars("spatial_ref") if names[0] == "lat" else renamed
    samples = renamed.dsm.prepare(points_at([10.45], [49.75], "EPSG:4326"), "soc", windows=1)
    assert samples.patches.values.ravel().tolist() == [2, 4]


def test_bilinear_resampling_reproduces_a_plane_across_projections():
    source = indexed_cube(60, 90, west=14.9, north=45.2, cell=0.004, crs="EPSG:4326")
    like = on_grid({"a": np.zeros((40, 50))})
    with forbid_computing():
        resampled = xs.open_predictors(source, like=like, chunks=17)
    lon, lat = Transformer.from_crs(UTM, "EPSG:4326", always_xy=True).transform(*np.meshgrid(like.x, like.y))
    np.testing.assert_allclose(resampled.column, (lon - 14.9) / 0.004 - 0.5, atol=1e-4)
    np.testing.assert_allclose(resampled.row, (45.2 - lat) / 0.004 - 0.5, atol=1e-4)
    np.testing.assert_array_equal(resampled.x, like.x)


def test_coarsening_averages_and_takes_the_commonest_class():
    cube = make_cube(30, 36)
    coarse = cube.coarsen(x=3, y=3)
    resampled = xs.open_predictors(cube, like=coarse.mean(), chunks=4).compute()
    np.testing.assert_allclose(resampled.elevation, coarse.mean().elevation, rtol=1e-6)
    blocks = cube.geology.values.reshape(10, 3, 12, 3)
    votes = {code: (blocks == code).sum(axis=(1, 3)) for code in (10, 20, 70)}
    for code, count in votes.items():
        assert (resampled.geology.values[count >= 5] == code).all()


def test_an_aligned_grid_is_copied_and_padded(cube):
    like = on_grid({"a": np.zeros((20, 60))}, west=WEST + 5 * CELL, north=NORTH + 2 * CELL)
    resampled = xs.open_predictors(cube, like=like, chunks=10)
    np.testing.assert_array_equal(resampled.elevation, cube.elevation.reindex_like(like))


def test_resampling_crosses_the_seam_of_a_global_source():
    world = indexed_cube(18, 36, west=0, north=90, cell=10, crs="EPSG:4326")
    like = on_grid({"a": np.zeros((4, 12))}, west=-30, north=20, cell=5, crs="EPSG:4326")
    resampled = xs.open_predictors(world, like=like, categorical="column")
    assert resampled.column[0].values.tolist() == np.repeat([33, 34, 35, 0, 1, 2], 2).tolist()


@given(st.integers(3, 25), st.sampled_from([0.0004, 0.0011, 0.003]))
def test_resampling_does_not_depend_on_chunks(chunks, cell):
    source = make_cube()
    source.elevation[8:12, 5:9] = np.nan
    like = on_grid({"a": np.zeros((12, 20))}, west=14.999, north=45.15, cell=cell, crs="EPSG:4326")
    whole, parts = (xs.open_predictors(source, like=like, chunks=size).compute() for size in (-1, chunks))
    xr.testing.assert_allclose(whole, parts, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cube: cube.drop_vars("spatial_ref"), "no CRS.*write_crs"),
        (lambda cube: cube.rename(x="i", y="j"), "No spatial dimensions"),
        (lambda cube: cube.drop_vars(["x", "y"]), "not georeferenced"),
        (lambda cube: cube.drop_isel(x=5), "not evenly spaced"),
        (lambda cube: cube.sel(y=slice(0, NORTH)), "direction of the coordinate"),
        (lambda cube: cube.assign(rain=cube.ndvi.expand_dims(depth=3)), "'rain' has 3 steps along 'depth'"),
        (lambda cube: cube.assign(rock=cube.geology.astype(str)), "'rock' holds.*integer codes"),
    ],
)
def test_unusable_cubes_say_why(cube, points, change, message):
    with pytest.raises(ValueError, match=message):
        change(cube).dsm.prepare(points, "soc", windows=3)


def test_unusable_sources_say_why(tmp_path, cube):
    with pytest.raises(FileNotFoundError, match="No GeoTIFF"):
        xs.open_predictors(tmp_path)
    with pytest.raises(ValueError, match=r"bare\.tif has no CRS"):
        xs.open_predictors(write_tif(tmp_path / "bare.tif", np.ones((3, 3)), crs=None))
    with pytest.raises(ValueError, match="rotated"):
        xs.open_predictors(write_tif(tmp_path / "turned.tif", np.ones((3, 3)), transform=Affine(9, 1, 0, 1, -9, 0)))
    with pytest.raises(ValueError, match="Did you mean 'geology'"):
        xs.open_predictors(cube, categorical=["Geology"])
    with pytest.raises(ValueError, match="does not overlap"):
        xs.open_predictors(cube, like=make_cube(west=0))


def test_a_damaged_file_is_named(tmp_path):
    noise = np.random.default_rng(0).random((200, 200), "float32")
    path = write_tif(tmp_path / "cut.tif", noise, compress="deflate")
    cube = xs.open_predictors(path)
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(OSError, match=r"Cannot read cut\.tif"):
        cube.compute()


@pytest.mark.parametrize(
    ("source", "like"),
    [
        ({"west": -10, "north": 50, "cell": 0.5, "crs": "EPSG:4326"}, {"west": 0, "north": 90, "cell": 2}),
        ({"west": 2e6, "north": 5.4e6, "cell": 1e5, "crs": "EPSG:3035"}, {"west": -180, "north": 90, "cell": 2}),
        ({"west": 4e5, "north": 5e6, "cell": 1e4, "crs": UTM}, {"west": -180, "north": 90, "cell": 2}),
        ({"west": -180, "north": 90, "cell": 9, "crs": "EPSG:4326"}, {"west": -2e7, "north": 1e7, "cell": 222_000}),
    ],
)
@pytest.mark.parametrize("chunks", [-1, 47])
def test_resampling_onto_the_world_loses_no_cell(source, like, chunks):
    source = on_grid({"a": np.ones((20, 40))}, **source)
    like = on_grid({"a": np.zeros((90, 180))}, crs="EPSG:4326" if like["cell"] == 2 else "ESRI:54052", **like)
    x, y = Transformer.from_crs(like.rio.crs, source.rio.crs, always_xy=True).transform(*np.meshgrid(like.x, like.y))
    west, south, east, north = source.rio.bounds()
    x = np.where(x > 180, x - 360, x) if source.rio.crs.is_geographic else x
    covered = (west < x) & (x < east) & (south < y) & (y < north)
    resampled = xs.open_predictors(source, like=like, chunks=chunks).a.values
    assert covered.any()
    assert (resampled[covered] == 1).all()
    assert np.isfinite(resampled).sum() <= 2 * covered.sum() + 8


def test_resampling_invents_no_values_in_chunks_that_the_source_misses():
    antarctica = on_grid({"a": np.full((30, 30), 7.0)}, west=-3e6, north=3e6, cell=2e5, crs="EPSG:3031")
    world = on_grid({"a": np.zeros((45, 90))}, west=0, north=90, cell=4, crs="EPSG:4326").sortby("y")
    resampled = xs.open_predictors(antarctica, like=world, chunks=23).a.compute()
    assert resampled.sel(y=slice(-45, None)).isnull().all()
    assert (resampled.sel(y=slice(None, -65)) == 7).all()


@pytest.mark.parametrize(
    ("first", "second"), [("EPSG:3035", CRS("EPSG:3035").to_wkt("WKT1_ESRI")), ("EPSG:28992", "EPSG:7415")]
)
def test_one_crs_spelled_two_ways_is_one_grid(first, second):
    layers = [on_grid({name: np.ones((4, 5))}, 2e5, 4e5, crs=crs) for name, crs in [("a", first), ("b", second)]]
    assert list(xs.open_predictors(layers)) == ["a", "b"]


def test_derived_layers_inherit_no_packing_nodata_or_classes(tmp_path, cube, points):
    def centres(dataset):
        return dataset.dsm.prepare(points, "soc", windows=1).patches.values[:, :, 0, 0]

    path = write_tif(tmp_path / "a.tif", np.full((30, 37), 100, "uint16"), scales=(0.1,), nodata=0)
    raw = rioxarray.open_rasterio(path).to_dataset("band").assign(zero=(("y", "x"), np.zeros((30, 37), "uint16")))
    np.testing.assert_allclose(centres(raw), [[10, 0]] * 120)

    opened = xs.open_predictors(path, nodata=0)
    np.testing.assert_allclose(centres(opened.assign(none=opened.a * 0)), [[10, 0]] * 120)

    masked = rioxarray.open_rasterio(path, masked=True).squeeze(drop=True)
    by_hand = (masked * masked.scale_factor).assign_attrs(masked.attrs)
    with pytest.raises(ValueError, match="may or may not have been applied"):
        centres(by_hand.to_dataset(name="a"))
    with pytest.raises(ValueError, match="no class code"):
        centres(cube.assign(product=(cube.geology * cube.ndvi).assign_attrs(cube.geology.attrs)))


@pytest.mark.filterwarnings("ignore:(Scales|Offsets) differ across bands")
def test_a_band_cut_from_its_scales_is_refused(tmp_path, points):
    path = write_tif(tmp_path / "two.tif", np.full((2, 30, 37), 100, "int16"), scales=(0.1, 0.01))
    with pytest.raises(ValueError, match="does not say which band 'b' was"):
        rioxarray.open_rasterio(path).sel(band=2, drop=True).to_dataset(name="b").dsm.prepare(points, "soc", windows=1)
