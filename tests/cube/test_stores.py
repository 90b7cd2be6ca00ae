"""Maps in Zarr stores: resuming, refusing, clusters and object storage."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.shutil
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from zarr.storage import LocalStore, MemoryStore

import xsoilcnn as xs
from tests.helpers import NORTH, UTM, WEST, assert_same_map, make_cube, quick_fit, with_holes, with_random_weights
from xsoilcnn._core.storage import Location
from xsoilcnn.bands.band_set import BandSet
from xsoilcnn.cube import tile_jobs
from xsoilcnn.cube.tile_store import PROGRESS_GROUP, TileStore
from xsoilcnn.mapping import stored


def dask_serial():
    return dask.config.set(scheduler="synchronous")


def snapshot(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*") if file.is_file()}


def marks(folder):
    return [file for file in Path(folder).glob(f"{PROGRESS_GROUP}/*/c/*/*/*") if file.name.isdecimal()]


def fail_at(monkeypatch, call):
    """Make the disk fill up as a tile's marks are about to be written, after its bands."""
    write = TileStore.write
    calls = []

    def failing(self, index, values, checksum):
        calls.append(index)
        if len(calls) >= call:
            write(self, index, values * 0, checksum)
            self._marks[self._mark_index(index)] = self._marks.fill_value
            raise OSError("No space left on device")
        write(self, index, values, checksum)

    monkeypatch.setattr(TileStore, "write", failing)


@given(st.integers(5, 40), st.booleans(), st.booleans(), st.sampled_from([None, 7, 16]))
def test_a_stored_map_equals_the_lazy_one(model, tile_size, flip_y, flip_x, chunks):
    cube = with_holes(make_cube(), 0).isel(
        y=slice(None, None, -1 if flip_y else 1), x=slice(None, None, -1 if flip_x else 1)
    )
    cube = cube.chunk(chunks) if chunks else cube
    bands = ["pi90_upper", "aoa", "valid_mask"]
    maps, lazy = (cube.dsm.predict(model, bands=bands, tile_size=tile_size, store=s) for s in (MemoryStore(), None))
    assert_same_map(maps[bands], lazy.compute())
    xr.testing.assert_equal(maps.coords.to_dataset(), lazy.coords.to_dataset())


def test_targets_times_attributes_and_plain_xarray(tmp_path, cube, points):
    days = pd.date_range("2021-03-01", periods=3)
    series = cube.assign(rain=xr.DataArray([5.0, 40, 12], {"time": days}))
    points = points.assign(date=list(days) * 40, ph=points.soc**0.2)
    model = quick_fit(series, points, ["soc", "ph"], transform="log", units="1")
    maps = series.dsm.predict(model, store=tmp_path / "map", tile_size=16)
    lazy = series.dsm.predict(model)
    assert maps.pi90_upper.dims == ("target", "time", "y", "x")
    assert maps.pi90_upper.attrs == lazy.pi90_upper.attrs
    assert maps.probe == lazy.probe
    for opened in (maps, xs.open_map(tmp_path / "map"), xr.open_zarr(tmp_path / "map")):
        xr.testing.assert_allclose(opened, lazy.compute(), rtol=2e-5, atol=2e-5)
        assert opened.di.rio.crs == UTM
    maps.to_netcdf(tmp_path / "map.nc")
    maps.to_zarr(tmp_path / "copy.zarr")


def test_a_failure_names_its_tile_and_a_rerun_does_only_what_is_missing(monkeypatch, tmp_path, cube, model):
    cube.ndvi[:10, :10] = np.nan
    with monkeypatch.context() as patch, dask_serial():
        fail_at(patch, 6)
        with pytest.raises(
            OSError, match=r"Cannot write the tile at rows \d+–\d+.*No space left(.|\n)*Repeat the call"
        ):
            cube.dsm.predict(model, store=tmp_path, tile_size=10)
    assert len(marks(tmp_path)) == 5
    for use in (
        lambda: xs.open_map(tmp_path),
        lambda: xs.open_predictors(tmp_path),
        lambda: xs.open_map(tmp_path, partial=True).dsm.to_cog(tmp_path / "cogs"),
    ):
        with pytest.raises(ValueError, match="is unfinished"):
            use()
    partial = xs.open_map(tmp_path, partial=True).compute()
    whole = cube.dsm.predict(model).compute()
    assert 5 * 70 <= partial.finished.sum() <= 5 * 100
    np.testing.assert_allclose(partial.di.where(partial.finished), whole.di.where(partial.finished))

    (marks(tmp_path)[0].parent / "3.abc.partial").write_bytes(b"left by a killed writer")
    tiles = []
    predict_tile = stored.predict_tile
    monkeypatch.setattr(stored, "predict_tile", lambda *a, **k: tiles.append(1) or predict_tile(*a, **k))
    assert_same_map(cube.dsm.predict(model, store=tmp_path)[list(whole)], whole)
    assert len(tiles) == 12 - 5
    before = snapshot(tmp_path)
    cube.chunk(9).dsm.predict(model, store=tmp_path)
    assert (len(tiles), snapshot(tmp_path)) == (7, before)


@pytest.mark.parametrize("finished", [False, True])
def test_another_model_cube_or_option_is_refused_and_changes_nothing(monkeypatch, tmp_path, cube, model, finished):
    with monkeypatch.context() as patch, dask_serial():
        fail_at(patch, 99 if finished else 12)
        try:
            cube.dsm.predict(model, store=tmp_path / "map", tile_size=10)
        except OSError:
            assert not finished
    before = snapshot(tmp_path)
    edited = cube.copy(deep=True)
    edited.ndvi[15, 15] += 0.01
    for other_cube, other_model, options, cause in [
        (cube, with_random_weights(model), {}, "model"),
        (edited, model, {}, "cube"),
        ((cube.assign(ndvi=cube.ndvi * 2)).chunk(8), model, {"probe": False}, "cube"),
        (cube.isel(x=slice(1, None)), model, {}, "grid"),
        (cube, model, {"bands": "di"}, "list of bands"),
        (cube, model, {"weighting": "group"}, "weighting"),
        (cube, model, {"edge": "strict"}, "edge"),
        (cube, model, {"tile_size": 11}, "tile"),
        (cube, model, {"extent": (WEST, NORTH - 900, WEST + 900, NORTH)}, "extent"),
    ]:
        with pytest.raises(ValueError, match=f"begun with another {cause}"):
            other_cube.dsm.predict(other_model, store=tmp_path / "map", **options)
    with pytest.raises(ValueError, match="did not write there"):
        cube.dsm.predict(model, store=tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("family", [xs.RandomForest(3), Ridge()], ids=["rf", "ridge"])
def test_a_reloaded_model_is_the_same_model(tmp_path, cube, points, family):
    model = quick_fit(cube, points, model=family)
    first = cube.dsm.predict(model, store=tmp_path / "map")
    model.save(tmp_path / "model")
    xr.testing.assert_identical(cube.dsm.predict(xs.load_model(tmp_path / "model"), store=tmp_path / "map"), first)


def test_a_weighted_area_of_applicability_resumes_and_refuses_other_weights(monkeypatch, tmp_path, cube, model):
    weighted = model.applicability([1, 5, 0])
    options = {"lpd": True, "tile_size": 10}
    with monkeypatch.context() as patch, dask_serial(), pytest.raises(Exception, match="No space left"):
        fail_at(patch, 5)
        cube.dsm.aoa(weighted, store=tmp_path, **options)
    for other in (model, model.applicability([5, 1, 0])):
        with pytest.raises(ValueError, match="begun with another model"):
            cube.dsm.aoa(other, store=tmp_path, **options)
    resumed = cube.dsm.aoa(model.applicability([1, 5, 0]), store=tmp_path, **options)
    assert_same_map(resumed, cube.dsm.aoa(weighted, **options))
    xr.testing.assert_identical(resumed, xs.open_map(tmp_path))


def test_the_probe_stops_a_store_before_it_is_begun(tmp_path, cube, model):
    with pytest.raises(ValueError, match="other values in 'elevation'"):
        cube.assign(elevation=cube.elevation * 3.28).dsm.predict(model, store=tmp_path / "map")
    assert not (tmp_path / "map").exists()


def test_a_corrupt_source_is_named_and_a_rerun_completes(tmp_path, cube, model):
    cube.rio.to_raster(tmp_path / "cube.tif", tiled=True, blockxsize=16, blockysize=16, compress="deflate")
    sound = (tmp_path / "cube.tif").read_bytes()
    opened = xs.open_predictors(tmp_path / "cube.tif", chunks=16)
    (tmp_path / "cube.tif").write_bytes(sound[:-3000] + bytes(1500) + sound[-1500:])
    with pytest.raises(OSError, match=r"Cannot read the cube at rows.*cube\.tif"), dask_serial():
        opened.dsm.predict(model, store=tmp_path / "map", tile_size=10, probe=False)
    (tmp_path / "cube.tif").write_bytes(sound)
    whole = cube.dsm.predict(model).compute()
    assert_same_map(opened.dsm.predict(model, store=tmp_path / "map")[list(whole)], whole)


def test_a_client_killed_by_sigkill_resumes(tmp_path, cube, model):
    cube.to_netcdf(tmp_path / "cube.nc")
    model.save(tmp_path / "model")
    script = """
import time, xsoilcnn as xs
cube = xs.open_predictors("cube.nc", chunks=8)
cube["ndvi"].data = cube.ndvi.data.map_blocks(lambda block: time.sleep(0.02) or block, dtype="float32")
cube.dsm.predict(xs.load_model("model"), store="map", tile_size=4)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as process:
        while len(marks(tmp_path / "map")) < 10 and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    kept = snapshot(tmp_path / "map" / PROGRESS_GROUP)
    assert 10 <= len(marks(tmp_path / "map")) < 80
    whole = cube.dsm.predict(model).compute()
    assert_same_map(cube.dsm.predict(model, store=tmp_path / "map")[list(whole)], whole)
    assert all(file.stat().st_mtime_ns == written for file, written in kept.items() if file.name.isdecimal())


def test_a_map_survives_the_death_of_its_workers(monkeypatch, tmp_path, cube, model, cluster):
    with dask_serial():
        whole = cube.dsm.predict(model).compute()

    def die_once_each(block):
        if len(marks(tmp_path / "map")) >= 4 and len(list(tmp_path.glob("died-*"))) < 2:
            (tmp_path / f"died-{os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    sent = []
    monkeypatch.setattr(BandSet, "__getstate__", lambda self: sent.append(1) or vars(self), raising=False)
    lazy = cube.chunk(10)
    lazy["ndvi"].data = lazy.ndvi.data.map_blocks(die_once_each, dtype="float32")
    maps = lazy.dsm.predict(model, store=tmp_path / "map", tile_size=5)
    assert len(list(tmp_path.glob("died-*"))) == 2
    assert len(sent) == 1
    assert_same_map(maps[list(whole)].compute(), whole)


def test_everything_by_url_on_a_cluster(s3, cube, points, cluster):
    url = s3.url
    options = {"storage_options": s3.options}
    cube.chunk(16).persist().dsm.convert(f"{url}/cube", chunks=16, **options)
    remote = xs.open_predictors(f"{url}/cube", **options)
    remote.dsm.prepare(points, "soc", windows=5, store=f"{url}/samples.zarr", **options)
    samples = xr.open_zarr(f"{url}/samples.zarr", **options)
    for _ in range(2):
        writes = s3.writes
        run = samples.dsm.train(xs.RandomForest(5), n_seeds=1, output_dir=f"{url}/run", **options)
    assert s3.writes == writes
    run.finalize(1).save(f"{url}/model", **options)
    model = xs.load_model(f"{url}/model", **options)
    maps = remote.dsm.predict(model, store=f"{url}/map.zarr", tile_size=20, **options)
    with dask_serial():
        whole = cube.dsm.predict(model).compute()
    assert_same_map(maps[list(whole)].compute(), whole)
    maps[["aoa", "di"]].dsm.to_cog(f"{url}/cogs", **options)
    assert_same_map(xs.open_predictors(f"{url}/cogs", **options).compute(), whole[["aoa", "di"]])
    assert all(b"testing" not in s3.fs.cat(name) for name in s3.fs.find(url) if name.endswith(".json"))


def test_an_s3_server_that_drops_out_part_way(s3, cube, model):
    options = {
        "store": f"{s3.url}/map.zarr",
        "storage_options": s3.options,
        "tile_size": 10,
        "bands": ["di", "pi90_upper"],
    }
    s3.fails_after = s3.writes + 35
    with pytest.raises(OSError, match="Cannot write the tile"), dask_serial():
        cube.dsm.predict(model, **options)
    s3.fails_after = None
    finished = xs.open_map(options["store"], partial=True, storage_options=s3.options).finished
    assert 0 < finished.mean() < 1
    whole = cube.dsm.predict(model, bands=options["bands"]).compute()
    assert_same_map(cube.dsm.predict(model, **options)[list(whole)], whole)


def test_tiles_and_regions_follow_the_channels_and_the_memory(monkeypatch):
    def side(depth, memory):
        monkeypatch.setattr(tile_jobs, "capacity", lambda: (2, memory))
        return tile_jobs.tile_that_fits(depth, 7)

    assert [side(13, 2e9), side(181, 2e9), side(181, 5e8), side(1000, 2e9)] == [512, 256, 128, 128]


def test_an_estimate(cube, model):
    cube.elevation[:15] = np.nan
    with_area = cube.dsm.estimate(model, tile_size=15, extent=(WEST, NORTH - 3000, WEST + 1000, NORTH))
    estimate = cube.dsm.estimate(model, tile_size=15)
    assert (estimate.cells, estimate.tiles, estimate.valid_share) == (30 * 37, 6, 0.5)
    assert with_area.cells == 300
    assert 0.4 < estimate.store_bytes / (7 * 4 * 15 * 37) < 1.2
    assert estimate.core_seconds > 0
    assert "core hours" in repr(estimate)


@pytest.mark.filterwarnings("ignore:Object at")
def test_nothing_else_in_a_folder_is_ever_deleted(tmp_path, cube, points, model):
    for name in ("visible/thesis.txt", "hidden/.env", "hidden too/.env"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="did not write there"):
        cube.dsm.predict(model, store=LocalStore(tmp_path / "visible"))
    with pytest.raises(FileExistsError, match="other data"):
        cube.dsm.prepare(points, "soc", windows=3, store=LocalStore(tmp_path / "visible"))
    with pytest.raises(TypeError, match="a path, a URL or a Zarr store"):
        cube.dsm.convert(fsspec.get_mapper(str(tmp_path / "visible")))
    cube.dsm.predict(model, store=f"file://{tmp_path}/hidden")
    cube.dsm.prepare(points, "soc", windows=3, store=tmp_path / "hidden too")
    assert [file.read_text() for file in [*tmp_path.glob("*/.env"), *tmp_path.glob("*/*.txt")]] == ["mine"] * 3


def test_a_local_edit_of_a_lazy_cube_is_refused_and_a_respelled_crs_is_not(tmp_path, cube, model):
    maps = cube.chunk(8).dsm.predict(model, store=tmp_path / "map", tile_size=5)
    assert list(maps) == list(cube.dsm.predict(model))
    maps.isel(x=slice(3, 30)).chunk(-1).to_zarr(tmp_path / "part", zarr_format=2)
    cube.rio.write_crs("+proj=utm +zone=33 +datum=WGS84").dsm.predict(model, store=tmp_path / "map")
    with pytest.raises(ValueError, match="another grid"):
        cube.rio.write_crs("EPSG:32634").dsm.predict(model, store=tmp_path / "map")
    cube.ndvi[29, 0] += 0.2
    with pytest.raises(ValueError, match="another cube"):
        cube.chunk(8).dsm.predict(model, store=tmp_path / "map")


def test_more_regions_than_are_submitted_at_once(monkeypatch, tmp_path, cube, model, cluster):
    monkeypatch.setattr("xsoilcnn._core.workers.JOBS_SUBMITTED", 1)
    monkeypatch.setattr("xsoilcnn.cube.tile_jobs.MAX_REGION_TILES", 1)
    stored = cube.dsm.predict(model, bands="ensemble_median", store=tmp_path / "map", tile_size=8)
    assert stored.ensemble_median.data.npartitions > 8
    np.testing.assert_allclose(stored.ensemble_median, cube.dsm.predict(model).ensemble_median, rtol=1e-5)


@pytest.mark.parametrize("kind", ["folder", "object", "s3"])
def test_of_two_models_that_find_one_store_empty_only_one_fills_it(monkeypatch, tmp_path, s3, cube, model, kind):
    store = {"folder": tmp_path / "map", "object": MemoryStore(), "s3": f"{s3.url}/map"}[kind]
    options = {"store": store, "bands": "ensemble_median", "probe": False, "storage_options": s3.options}
    other = with_random_weights(model)
    create_group = Location.create_group

    def overtaken(*arguments):
        monkeypatch.setattr(Location, "create_group", create_group)
        cube.dsm.predict(model, **options)
        return create_group(*arguments)

    monkeypatch.setattr(Location, "create_group", overtaken)
    # On disk, the lock would stop the second call before it looks.
    if os.name == "posix":
        monkeypatch.setattr("fcntl.flock", lambda descriptor, operation: None)
    for cause in ("at the same moment", "another model"):
        with pytest.raises(ValueError, match=cause):
            cube.dsm.predict(other, **options)
    assert_same_map(cube.dsm.predict(model, **options), cube.dsm.predict(model, bands="ensemble_median"))


@pytest.mark.skipif(os.name != "posix", reason="Only POSIX systems lock folders")
def test_a_local_store_has_one_writer_at_a_time(monkeypatch, tmp_path, cube, model):
    options = {"store": tmp_path / "map", "bands": "di", "probe": False}
    write = TileStore.write

    def joined(*arguments):
        with pytest.raises(ValueError, match="Another call is writing"):
            cube.assign(ndvi=cube.ndvi * 2).dsm.predict(model, **options)
        write(*arguments)

    monkeypatch.setattr(TileStore, "write", joined)
    assert_same_map(cube.dsm.predict(model, **options), cube.dsm.predict(model, bands="di"))


def test_a_repair_takes_no_other_cube(tmp_path, cube, model):
    options = {"store": tmp_path, "bands": ["di", "aoa"], "probe": False}
    expected = cube.dsm.predict(model, **options).compute()
    shutil.rmtree(tmp_path / "di")
    with pytest.raises(ValueError, match="another cube"):
        cube.assign(ndvi=cube.ndvi * 2).dsm.predict(model, **options)
    assert_same_map(cube.dsm.predict(model, **options), expected)


def test_tiles_that_another_cube_left_meanwhile_are_noticed(monkeypatch, tmp_path, cube, model):
    options = {"store": tmp_path, "bands": "di", "probe": False}
    write = TileStore.write

    def overtaken(store, index, values, checksum):
        write(store, index, values + 1, checksum + 4)

    monkeypatch.setattr(TileStore, "write", overtaken)
    with pytest.raises(ValueError, match="tiles of another cube"):
        cube.dsm.predict(model, **options)


def test_an_edit_of_one_cell_behind_a_vrt_is_refused_unless_the_user_opts_out(monkeypatch, tmp_path, cube, model):
    cube.rio.to_raster(tmp_path / "source.tif")
    rasterio.shutil.copy(tmp_path / "source.tif", tmp_path / "cube.vrt", driver="VRT")
    options = {"store": tmp_path / "map", "bands": "di", "tile_size": 5}
    xs.open_predictors(tmp_path / "cube.vrt").dsm.predict(model, **options)
    checked = []
    checksum = TileStore.checksum
    monkeypatch.setattr(TileStore, "checksum", lambda *arguments: checked.append(1) or checksum(*arguments))
    xs.open_predictors(tmp_path / "cube.vrt").dsm.predict(model, verify=False, **options)
    assert len(checked) == tile_jobs.SPOT_CHECKS
    with rasterio.open(tmp_path / "source.tif", "r+") as raster:
        raster.write(np.float32([[0.9]]), 2, window=((17, 18), (31, 32)))
    with pytest.raises(ValueError, match="another cube.*rows 15–19, columns 30–34"):
        xs.open_predictors(tmp_path / "cube.vrt").dsm.predict(model, **options)


def test_gdal_sees_the_crs_and_xarray_the_whole_tree(tmp_path, cube, model):
    maps = cube.dsm.predict(model, bands="di", store=tmp_path / "map.zarr")
    cube.dsm.convert(tmp_path / "cube.zarr")
    for store, name, expected in [("map.zarr", "di", maps.di), ("cube.zarr", "ndvi", cube.ndvi)]:
        np.testing.assert_array_equal(xr.open_datatree(tmp_path / store, engine="zarr")[name], expected)
        assert cube.rio.crs == zarr.open_array(tmp_path / store / name).attrs["_CRS"]["wkt"]
        # Earlier releases of GDAL do not read Zarr 3 in its final form.
        if tuple(map(int, rasterio.__gdal_version__.split(".")[:2])) < (3, 12):
            continue
        with rasterio.open(f'ZARR:"{tmp_path / store}":/{name}') as raster:
            assert (raster.crs, raster.transform) == (cube.rio.crs, cube.rio.transform())
            np.testing.assert_array_equal(raster.read(1), expected)


def test_names_survive_in_files_that_every_system_allows(tmp_path, cube, points):
    names = ["clay|0_5cm", "élévation", "a/b", 'x<"y">?', "aux", "ph.", "100%", "NDVI"]
    cube = cube.assign({name: cube.ndvi + number for number, name in enumerate(names)})
    cube.drop_vars("ndvi").dsm.to_cog(tmp_path / "cogs")
    cube.dsm.convert(tmp_path / "cube.zarr")
    points = points.rename(columns={"soc": "soc|0_5cm"}).assign(**{"lab: batch?": 3})
    samples = cube.dsm.prepare(points, "soc|0_5cm", windows=1, store=tmp_path / "samples.zarr")
    assert (tmp_path / "cogs/élévation.tif").exists()
    for path in tmp_path.rglob("*"):
        assert not path.name.endswith(".") and not set(path.name) & set('<>:"|?*\\'), path
        assert path.name.partition(".")[0].lower() != "aux"
    assert len({path.name.lower() for path in (tmp_path / "cube.zarr").iterdir()}) == len(cube) + 5
    for opened in map(xs.open_predictors, (tmp_path / "cogs", tmp_path / "cube.zarr")):
        assert_same_map(opened[names], cube[names], 0, 0)
    np.testing.assert_array_equal(samples["soc|0_5cm"], points["soc|0_5cm"])
    model = xr.open_zarr(tmp_path / "samples.zarr").dsm.fit(model=Ridge(), n_seeds=1, seeds=1)
    assert_same_map(xr.open_zarr(tmp_path / "cube.zarr").dsm.predict(model), cube.dsm.predict(model))


def test_two_runs_or_preparations_cannot_share_a_new_folder(monkeypatch, tmp_path, cube, points):
    create = Location.create

    def overtaken_by(job):
        def overtaken(*arguments):
            monkeypatch.setattr(Location, "create", create)
            job()
            create(*arguments)

        monkeypatch.setattr(Location, "create", overtaken)

    overtaken_by(lambda: cube.dsm.prepare(points[:50], "soc", windows=1, store=tmp_path / "samples"))
    with pytest.raises(FileExistsError, match="Another call"):
        cube.dsm.prepare(points, "soc", windows=1, store=tmp_path / "samples")
    first = xs.open_samples(tmp_path / "samples")
    assert first.sizes["sample"] == 50
    overtaken_by(lambda: first.dsm.train(Ridge(), output_dir=tmp_path / "run"))
    with pytest.raises(ValueError, match="started with other"):
        cube.dsm.prepare(points, "soc", windows=1).dsm.train(Ridge(), output_dir=tmp_path / "run")
