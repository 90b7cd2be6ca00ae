"""Rasters as they come, and cloud-optimised GeoTIFFs going out."""

import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.shutil
import xarray as xr

import xsoilcnn as xs
from tests.helpers import UTM, make_cube, on_grid, quick_fit, with_holes, write_tif
from xsoilcnn.cube import conversion
from xsoilcnn.cube.rasters import RasterFile
from xsoilcnn.mapping import export


@pytest.fixture
def reads(monkeypatch):
    """The (file, first row) of each read of a raster."""
    seen = []
    read = RasterFile.__getitem__
    monkeypatch.setattr(RasterFile, "__getitem__", lambda r, key: seen.append((r.label, key[1].start)) or read(r, key))
    return seen


def test_hundreds_of_files_under_a_limit_of_256_open_files(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "layers").mkdir()
    for index in range(300):
        layout = {"tiled": True, "blockxsize": 16, "blockysize": 16} if index % 2 else {"blockysize": 1}
        write_tif(tmp_path / f"layers/p{index}.tif", rng.random((20, 24), "float32"), compress="lzw", **layout)
    script = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import numpy as np, pandas as pd, xsoilcnn as xs
cube = xs.open_predictors("layers")
points = pd.DataFrame({"x": np.resize(cube.x, 40), "y": np.resize(cube.y, 40), "soc": np.arange(40)})
model = cube.dsm.fit(points, "soc", crs=cube.rio.crs, model=xs.RandomForest(2), windows=3, n_seeds=1, seeds=1)
maps = cube.dsm.predict(model, store="map.zarr")
assert maps.ensemble_median.notnull().all() and len(model.predictors) == 300
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_strip_is_read_once_by_a_lazy_map_and_by_a_conversion(monkeypatch, tmp_path, model, reads):
    cube = make_cube(300, 1100, west=0)
    (tmp_path / "strips").mkdir()
    for name in cube:
        write_tif(tmp_path / f"strips/{name}.tif", cube[name].values, west=0, blockysize=1, compress="lzw")
    opened = xs.open_predictors(tmp_path / "strips", categorical="geology")
    opened.dsm.predict(model, bands="ensemble_median", tile_size=128).compute()
    assert len(reads) == len(set(reads)) == 3 * 2
    reads.clear()
    monkeypatch.setattr(conversion, "VALUES_PER_ROW", 2 * 256 * 1100)
    converted = opened.dsm.convert(tmp_path / "cube.zarr")
    assert len(reads) == len(set(reads)) == 3 * 2
    assert converted.ndvi.data.chunksize == (256, 256)
    xr.testing.assert_equal(converted[list(cube)], cube)
    assert xs.open_predictors(tmp_path / "cube.zarr").geology.predictor_type == "categorical"


def test_a_conversion_resumes_and_keeps_time(tmp_path, cube):
    drift = xr.DataArray([0.0, 1], {"time": pd.date_range("2021-01-01", periods=2)})
    series = cube.assign(ndvi=(drift + cube.ndvi).astype("float32"), rain=drift * 9, depth=0.3).sortby("y")
    broken = [True]

    def flaky(block, block_id):
        if broken and block_id == (1, 1, 1):
            raise OSError("the disk is gone")
        return block

    lazy = series.chunk(time=1, y=16, x=16)
    lazy["ndvi"].data = lazy.ndvi.data.map_blocks(flaky, dtype="float32")
    with pytest.raises(OSError, match="the disk is gone"), dask.config.set(scheduler="synchronous"):
        lazy.dsm.convert(tmp_path / "cube.zarr", chunks=16)
    with pytest.raises(ValueError, match="unfinished"):
        xs.open_predictors(tmp_path / "cube.zarr")
    with pytest.raises(ValueError, match="another cube"):
        lazy.assign(elevation=lazy.elevation + 1).dsm.convert(tmp_path / "cube.zarr", chunks=16)
    with pytest.raises(ValueError, match="another series"):
        lazy.assign(rain=lazy.rain + 1).dsm.convert(tmp_path / "cube.zarr", chunks=16)
    broken.clear()
    converted = lazy.dsm.convert(tmp_path / "cube.zarr", chunks=16)
    xr.testing.assert_equal(converted.drop_vars("spatial_ref"), series.drop_vars("spatial_ref"))


def test_cogs_over_http_and_s3_and_vrts(tmp_path, s3, cube):
    for name in cube:
        rasterio.shutil.copy(
            write_tif(tmp_path / "plain.tif", cube[name].values), tmp_path / f"{name}.tif", driver="COG"
        )
        s3.fs.put(str(tmp_path / f"{name}.tif"), f"{s3.url}/layers/{name}.tif", ACL="public-read")
    rasterio.shutil.copy(tmp_path / "ndvi.tif", tmp_path / "mosaic.vrt", driver="VRT")
    xr.testing.assert_equal(xs.open_predictors(tmp_path / "mosaic.vrt").mosaic.rename("ndvi"), cube.ndvi)
    s3.fs.put(str(tmp_path / "mosaic.vrt"), f"{s3.url}/layers/mosaic.vrt")
    for source in (f"{s3.url}/layers", f"{s3.url}/layers/*.tif"):
        opened = xs.open_predictors(source, storage_options=s3.options, chunks=16)
        xr.testing.assert_equal(opened[list(cube)], cube)
        np.testing.assert_array_equal(opened.get("mosaic", cube.ndvi), cube.ndvi)
    url = s3.url.replace("s3:/", s3.options["endpoint_url"]) + "/layers/ndvi.tif"
    xr.testing.assert_equal(xs.open_predictors(url, chunks=16).ndvi, cube.ndvi)


def test_cogs_have_names_units_nodata_and_values(monkeypatch, tmp_path, cube, points):
    monkeypatch.setattr(export, "BLOCK", 128)
    model = quick_fit(cube, points.assign(ph=6.0 + points.soc / 50), ["soc", "ph"], units="g kg-1")
    holed = with_holes(cube, 0)
    paths = holed.sortby("y").dsm.predict(model, tile_size=16).dsm.to_cog(tmp_path / "cogs")
    maps = holed.dsm.predict(model).compute()
    assert sorted(file.name for file in (tmp_path / "cogs").iterdir()) == sorted(f"{band}.tif" for band in maps)
    for band, path in zip(maps, paths, strict=True):
        with rasterio.open(path) as raster:
            assert (raster.crs, raster.transform) == (UTM, cube.rio.transform())
            assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
            assert (raster.units[0], raster.tags()["long_name"]) == (maps[band].units, maps[band].long_name)
            assert raster.descriptions == ((band,) if maps[band].ndim == 2 else (f"{band} soc", f"{band} ph"))
            assert raster.dtypes[0] == ("uint8" if band == "aoa" else "float32")
            values = raster.read(masked=True).astype(float).filled(np.nan).squeeze()
            np.testing.assert_allclose(values, maps[band], rtol=2e-5, atol=2e-5)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        maps.dsm.to_cog(tmp_path / "cogs")
    maps.dsm.to_cog(tmp_path / "cogs", overwrite=True)


@pytest.mark.field_case(29)
def test_29_no_inherited_packing_and_right_overviews(monkeypatch, tmp_path):
    monkeypatch.setattr(export, "VALUES_AT_ONCE", 1)
    rng = np.random.default_rng(0)
    stored = np.where(rng.random((1040, 600)) < 0.3, -1, rng.integers(100, 900, (1040, 600))).astype("int16")
    write_tif(tmp_path / "packed.tif", stored, nodata=-1, scales=(0.01,))
    write_tif(tmp_path / "rock.tif", rng.choice([10, 70], (1040, 600)).astype("int16"))
    cube = xs.open_predictors(tmp_path, categorical="rock")
    cube.dsm.to_cog(tmp_path / "cogs")
    expected = np.where(stored < 0, np.nan, stored * 0.01).astype("float32")
    with rasterio.open(tmp_path / "cogs/packed.tif") as raster:
        assert (raster.scales, raster.dtypes) == ((1,), ("float32",))
        np.testing.assert_array_equal(raster.read(1), expected)
    with rasterio.open(tmp_path / "cogs/packed.tif", overview_level=0) as overview:
        means = xr.DataArray(expected).coarsen(dim_0=2, dim_1=2).mean()
        np.testing.assert_allclose(overview.read(1), means, rtol=1e-6)
    with rasterio.open(tmp_path / "cogs/rock.tif", overview_level=0) as overview:
        assert set(np.unique(overview.read(1))) == {10, 70}


def test_a_variables_name_cannot_leave_the_folder(tmp_path):
    on_grid({"../a/b": np.ones((3, 3))}).dsm.to_cog(tmp_path / "cogs")
    assert [file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.tif")] == ["cogs/%2E.%2Fa%2Fb.tif"]
