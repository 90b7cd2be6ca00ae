import os
import shutil
import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import pytest
import rasterio

import xsoilcnn as xs
from tests.helpers import UTM, make_cube, make_points, write_tif
from xsoilcnn.cli import main
from xsoilcnn.cube.tile_store import TileStore

pytestmark = pytest.mark.filterwarnings("default::UserWarning")

QUICK = "--target soc --crs EPSG:32633 --categorical geology --model rf --n-seeds 1 --seeds 1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds rasters and points, and returns its status, output and messages."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layers").mkdir()
    for name, layer in make_cube().items():
        write_tif(f"layers/{name}.tif", layer.values)
    points = make_points(make_cube())
    points.get_coordinates().assign(soc=points.soc).to_csv("points.csv", index=False)

    def command(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return command


def read(path):
    with rasterio.open(path) as raster:
        return raster.read(1)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_map_writes_what_the_library_gives_and_keeps_it(run, tmp_path):
    with (tmp_path / "points.csv").open("a") as table:
        table.write("400000.5,5000000,3\n")
    status, output, messages = run(f"map layers points.csv {QUICK} --transform log --units g/kg --out soc")
    assert status == 0
    assert "90% interval" in output
    assert "xsoilcnn: warning: Kept 120 of 121 points" in messages
    assert "| 400000.5 | 5000000.0 | outside the grid |" in (tmp_path / "soc/report.md").read_text()

    cube = xs.open_predictors("layers", categorical="geology")
    options = {"crs": UTM, "model": "rf", "n_seeds": 1, "seeds": 1, "transform": "log"}
    expected = cube.dsm.predict(cube.dsm.fit("points.csv", "soc", **options)).compute()
    assert {path.name for path in (tmp_path / "soc").iterdir()} == {
        "model",
        "report.md",
        "observed_predicted.png",
        *(f"{b}.tif" for b in expected),
    }
    for band in expected:
        np.testing.assert_allclose(read(f"soc/{band}.tif"), expected[band], rtol=1e-6)

    before = contents(tmp_path / "soc")
    for line in (f"map layers points.csv {QUICK}", f"fit layers points.csv {QUICK}", "predict layers soc", "demo"):
        status, _, messages = run(f"{line} --out soc")
        assert (status, "--overwrite" in messages, contents(tmp_path / "soc")) == (1, True, before)
    assert run("map layers points.csv --target sand --crs EPSG:32633 --out soc --overwrite")[0] == 1
    assert contents(tmp_path / "soc") == before

    status, output, messages = run(f"map layers points.csv {QUICK} --out soc --overwrite --quiet")
    assert (status, output) == (0, "")
    assert "Removed smeared_mean.tif" in messages
    assert not (tmp_path / "soc/smeared_mean.tif").exists()
    assert "Wrote" not in messages
    assert not np.allclose(read("soc/ensemble_median.tif"), expected.ensemble_median)
    assert "also holds 'aoa.tif'" in run(f"fit layers points.csv {QUICK} --out soc --overwrite")[2]


def test_predict_resumes_with_the_missing_tiles(run, tmp_path, monkeypatch, model):
    model.save("saved")
    monkeypatch.setattr("xsoilcnn.mapping.stored.tile_that_fits", lambda *_: 10)
    write, written, most = TileStore.write, [], [5]

    def interrupted(store, index, *rest):
        if len(written) >= most[0]:
            raise KeyboardInterrupt
        written.append(index)
        write(store, index, *rest)

    monkeypatch.setattr(TileStore, "write", interrupted)
    with dask.config.set(scheduler="synchronous"):
        assert run("predict layers saved --out map")[0] == 130
        assert [path.name for path in (tmp_path / "map").iterdir()] == ["unfinished.zarr"]
        most[0] = 100
        shutil.copytree("map", "other")
        shutil.copy("layers/ndvi.tif", "other/di.tif")
        assert "already holds 'di.tif'" in run("predict layers saved --out other")[2]
        status, _, messages = run("predict layers saved --out map")
    assert (status, "Resuming" in messages) == (0, True)
    assert len(written) == len(set(written)) == 12
    assert not (tmp_path / "map/unfinished.zarr").exists()
    np.testing.assert_allclose(read("map/pi90_upper.tif"), make_cube().dsm.predict(model).pi90_upper, rtol=2e-5)
    assert run("predict layers saved --band di --out other --overwrite")[0] == 0
    np.testing.assert_array_equal(read("other/di.tif"), read("map/di.tif"))


def test_predict_fills_a_store_on_a_cluster(run, model, cluster):
    model.save("saved")
    box = "500500 4998000 502000 4999500"
    status, *_ = run(
        f"predict layers saved --scheduler {cluster.scheduler.address} --band di --extent {box} --out a.zarr"
    )
    assert status == 0
    assert any(cluster.run(lambda dask_worker: dask_worker.state.executed_count).values())
    expected = make_cube().dsm.predict(model, bands="di", extent=list(map(float, box.split())))
    np.testing.assert_allclose(xs.open_map("a.zarr").di, expected.di, rtol=2e-5)


def test_a_model_knows_which_layers_must_not_be_blended(run, model):
    model.save("saved")
    write_tif("layers/geology.tif", make_cube().geology.values[::2, ::2], cell=200)
    assert run("predict layers saved --like layers/ndvi.tif --no-probe --band unseen_classes --out map")[0] == 0
    assert not read("map/unseen_classes.tif").any()


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("", 2, "COMMAND"),
        ("map layers points.csv --out o", 2, "--target"),
        (f"map layers points.csv {QUICK} --model forest --out o", 2, "invalid choice"),
        (f"fit layers points.csv {QUICK} --nodata none --out o", 2, "dem=-9999"),
        ("map layers points.csv --target soc --out o", 1, "--crs EPSG:4326"),
        ("fit layers points.csv --target sco --crs EPSG:32633 --out o", 1, "'soc'"),
        (f"fit nowhere points.csv {QUICK} --out o", 1, "nowhere"),
        (f"fit layers missing.csv {QUICK} --out o", 1, "missing.csv"),
        (f"fit layers points.csv {QUICK} --out points.csv", 1, "Choose another --out"),
        (f"fit layers points.csv {QUICK} --nodata 0 --nodata ndvi=1 --out o", 1, "--nodata once"),
        (f"fit layers points.csv {QUICK} --x x --out o", 1, "both --x and --y"),
        (f"map layers points.csv {QUICK} --band pi90_uper --out o", 1, "pi90_uper"),
        (f"map layers points.csv {QUICK} --within lost.gpkg --out o", 1, "lost.gpkg"),
        (f"map layers points.csv {QUICK} --out layers --overwrite", 1, "holds the predictors"),
        (f"map layers/ndvi.tif points.csv {QUICK} --out layers/ --overwrite", 1, "holds the predictors"),
        ("predict layers saved --out layers/map.zarr", 1, "holds the predictors"),
        ("zones points.csv --like layers/ndvi.tif --out o", 1, "for rasters"),
        ("predict layers layers --out o", 1, "No model"),
        ("zones points.csv --variable clay --out o", 1, "'clay'"),
    ],
)
def test_an_error_is_one_line(run, tmp_path, line, status, words):
    found, output, messages = run(f"{line} --quiet" if line else line)
    assert (found, output, messages.count("\n")) == (status, "", 1)
    assert messages.startswith("xsoilcnn: error: ")
    assert words in messages
    assert not contents(tmp_path / "o")


def test_a_table_of_predictors_trains_beyond_the_rasters(run):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(0, 9e5, 90), "y": rng.uniform(0, 9e5, 90), "ndvi": rng.random(90)})
    table = table.assign(depth=rng.choice([0.1, 0.5], 90), geology=rng.choice([10, 20, 70], 90))
    table.assign(soc=table.ndvi + 10 * table.depth).to_csv("far.csv", index=False)
    options = "--exclude elevation --constant depth=0.5 --from-table"
    status, _, messages = run(f"map layers far.csv {QUICK} {options} --out o")
    assert (status, "100% of the cells are mapped" in messages) == (0, True)
    assert (xs.load_model("o/model").categorical, read("o/ensemble_median.tif").min() > 4) == (["geology"], True)


def test_layers_by_depth_and_chosen_dates(run):
    points = pd.read_csv("points.csv")
    layers = pd.concat([points.assign(upper=0, lower=10), points.assign(upper=10, lower=30, soc=points.soc / 2)])
    layers.to_csv("layers.csv", index=False)
    status, _, messages = run(f"fit layers layers.csv {QUICK} --out pooled")
    assert (status, "pass --depth upper lower" in messages, "--pool-depths pools" in messages) == (1, True, True)
    assert run(f"fit layers layers.csv {QUICK} --pool-depths --out pooled")[0] == 0
    assert "warning" not in run(f"map layers layers.csv {QUICK} --depth upper lower --band ensemble_median --out o")[2]
    np.testing.assert_allclose(
        *(read(f"o/soc_{own}cm_ensemble_median.tif").mean() * n for own, n in [("0-10", 1), ("10-30", 2)]), rtol=0.05
    )

    days = pd.date_range("2020-06-01", periods=5)
    make_cube().assign(rain=("time", np.arange(5.0))).assign_coords(time=days).to_netcdf("series.nc")
    points.assign(date=np.resize(days, len(points))).to_csv("dated.csv", index=False)
    assert run(f"map series.nc dated.csv {QUICK} --dates 2020-06-02 2020-06-03 --band di --out june")[0] == 0
    with rasterio.open("june/di.tif") as raster:
        assert [name.split()[1][:10] for name in raster.descriptions] == ["2020-06-02", "2020-06-03"]
    assert "No time step" in run("predict series.nc june --dates 2021-01-01 2021-02-01 --out later")[2]


def test_debug_shows_the_traceback(run):
    with pytest.raises(FileNotFoundError):
        run("predict layers nothing --out o --debug")


def test_a_warning_names_the_option_that_cures_it(run):
    elevation = make_cube().elevation.values.copy()
    elevation[0, 0] = -9999
    write_tif("layers/elevation.tif", elevation)
    assert "with --nodata elevation=-9999." in run(f"fit layers points.csv {QUICK} --out a")[2]
    assert "warning:" not in run(f"fit layers points.csv {QUICK} --nodata elevation=-9999 --out b")[2]


def test_a_value_that_looks_like_a_code_can_be_kept(run):
    elevation = make_cube().elevation.values.copy()
    elevation[0, 0] = 9999
    write_tif("layers/elevation.tif", elevation)
    points = pd.read_csv("points.csv")
    points.assign(soc=points.soc.mask(points.index == 3, 999)).to_csv("points.csv", index=False)
    assert "keep it with --target-nodata False." in run(f"map layers points.csv {QUICK} --out o")[2]
    assert run(f"map layers points.csv {QUICK} --target-nodata False --nodata elevation=False --out o")[0] == 0
    assert np.isfinite(read("o/ensemble_median.tif")).all()
    assert xs.load_model("o/model").predictions.observed.max() == 999


def test_overwriting_removes_only_the_maps_of_another_model(run, tmp_path, model):
    model.save("saved")
    assert run("predict layers saved --band di --out o")[0] == 0
    shutil.copy("o/di.tif", "o/mine.tif")
    assert run("predict layers saved --band aoa --out o --overwrite")[0] == 0
    assert {path.name for path in (tmp_path / "o").iterdir()} == {"aoa.tif", "di.tif", "mine.tif"}
    assert run(f"map layers points.csv {QUICK} --band aoa --out o --overwrite")[0] == 0
    assert {path.name for path in (tmp_path / "o").glob("*.tif")} == {"aoa.tif", "mine.tif"}


def test_zones_of_rasters(run):
    shutil.copytree("layers", "layers_v2.0")
    assert run("zones layers_v2.0 --categorical geology --n-components 3 --order-by ndvi --out z")[0] == 0
    cube, zones = xs.open_predictors("layers"), xs.load_zones("z/zones.zip")
    assert zones.profiles.ndvi.is_monotonic_increasing
    np.testing.assert_array_equal(read("z/zone.tif"), cube.dsm.zones(zones).zone)


def test_zones_of_a_table_keep_its_ids_as_text(run, tmp_path):
    ids = ["=1+1", "-2+3", "@A1", "Åre", *(f"s{n}" for n in range(76))]
    zinc = np.random.default_rng(0).normal([100, 900], 20, (40, 2)).ravel()
    pd.DataFrame({"site": ids, "zinc": np.r_[zinc[:-1], -1]}).to_csv("sites.csv", index=False)
    assert run("zones sites.csv --nodata -1 --out z")[0] == 0
    table = pd.read_csv("z/zones.csv")
    assert table.site[:4].tolist() == ["'=1+1", "'-2+3", "'@A1", "Åre"]
    np.testing.assert_array_equal(table.zone, [1, 2] * 39 + [1, np.nan])
    assert (tmp_path / "z/zones.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("command", ["", "map", "fit", "predict", "zones", "demo"])
def test_help(run, command):
    status, output, _ = run(f"{command} --help")
    assert (status, "--out" in output) == (0, True)


def test_the_demo_gives_maps_and_a_picture_without_a_warning(tmp_path):
    command = [sys.executable, "-m", "xsoilcnn", "demo"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, cwd=tmp_path, env=ascii_only, check=True, capture_output=True, encoding="ascii")
    assert "90% interval" in done.stdout
    assert [line.split()[1] for line in done.stderr.splitlines()] == ["Fitting", "Wrote", "See"]
    bands = [read(tmp_path / f"xsoilcnn-demo/{name}.tif") for name in ["pi90_lower", "ensemble_median", "pi90_upper"]]
    assert (np.diff(bands, axis=0) > 0).all()
    assert xs.open_predictors(tmp_path / "xsoilcnn-demo").rio.crs == "EPSG:4326"
    assert (tmp_path / "xsoilcnn-demo/map.png").read_bytes().startswith(b"\x89PNG")
