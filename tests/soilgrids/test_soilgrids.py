import errno
import pickle
import shutil
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr

import xsoilcnn as xs
from tests.helpers import on_grid, points_at, write_tif
from tests.soilgrids_server import HOMOLOSINE, TO_HOMOLOSINE, LoopbackSoilGrids, expected_at, write_layers
from xsoilcnn.soilgrids import Server, at_points, open_cube

BOX = (5.3, 51.9, 5.7, 52.1)
SMALL = (5.45, 51.9, 5.55, 52.1)
MEANS = {
    "sand|0_5cm": ("sand_0-5cm_mean", 10),
    "soc|0_5cm": ("soc_0-5cm_mean", 10),
    "bdod|0_5cm": ("bdod_0-5cm_mean", 100),
}


@pytest.fixture(scope="module")
def _host(tmp_path_factory):
    root = tmp_path_factory.mktemp("soilgrids")
    write_layers(root)
    with LoopbackSoilGrids(root) as host:
        yield host
        host.shutdown()


@pytest.fixture
def host(_host):
    _host.log = []
    _host.fault = lambda path, start: None
    return _host


@pytest.fixture
def server(host):
    return Server(f"http://127.0.0.1:{host.server_port}/{uuid.uuid4().hex}/", timeout=10, retries=1, backoff=0)


@pytest.fixture
def sites():
    lon, lat = np.random.default_rng(0).uniform(BOX[:2], BOX[2:], (200, 2)).T
    return pd.DataFrame({"env": [f"s{i}" for i in range(200)], "lon": lon, "lat": lat}, np.arange(200)[::-1])


def assert_holds_centres(cube, names=("soc|0_5cm",)):
    lon, lat = np.meshgrid(cube.x, cube.y)
    for name in names:
        assert cube[name].dtype == "float32"
        np.testing.assert_allclose(cube[name], expected_at(MEANS[name][0], lon, lat, MEANS[name][1]), rtol=1e-6)


def test_the_stand_in_is_what_gdal_reads_at_the_published_check_point(host):
    x, y = TO_HOMOLOSINE.transform(5.5, 52)
    assert (x, y) == pytest.approx((1526100.13, 5744490.40), abs=0.01)
    for layer, _ in MEANS.values():
        with rasterio.open(host.root / layer.partition("_")[0] / f"{layer}.vrt") as vrt:
            assert next(vrt.sample([(x, y)])).item() == expected_at(layer, 5.5, 52, 1)


def test_points_get_each_layer_from_its_own_grid_in_conventional_units(server, sites):
    table = at_points(sites, ["sand", "soc", "bdod"], "0-5cm", crs=4326, server=server)
    assert list(table) == ["env", "lon", "lat", *MEANS]
    pd.testing.assert_frame_equal(table[list(sites)], sites)
    for name, (layer, divisor) in MEANS.items():
        np.testing.assert_array_equal(table[name], expected_at(layer, sites.lon, sites.lat, divisor))
    assert 0 < table["soc|0_5cm"].isna().sum() < 20


@pytest.mark.parametrize("quantile", ["Q0.05", "Q05"])
def test_quantiles_and_uncertainty_have_their_own_names_and_divisors(server, sites, quantile):
    low = at_points(sites, "soc", "5_15cm", statistics=quantile, crs=4326, server=server)["soc|5_15cm_q_5"]
    np.testing.assert_array_equal(low, expected_at("soc_5-15cm_Q0.05", sites.lon, sites.lat, 10))
    ratio = at_points(sites, "bdod", statistics="uncertainty", crs=4326, server=server)["bdod|0_5cm_uncertainty"]
    np.testing.assert_array_equal(ratio, expected_at("bdod_0-5cm_uncertainty", sites.lon, sites.lat, 10))


def test_points_at_sea_or_without_a_place_stay_and_projected_ones_are_carried(server):
    points = points_at([5.5, -30, np.nan, -40.01], [52, 0, np.nan, 65], 4326)
    expected = [
        expected_at("soc_0-5cm_mean", 5.5, 52, 10),
        np.nan,
        np.nan,
        expected_at("soc_0-5cm_mean", -40.01, 65, 10),
    ]
    for located in (points, points.to_crs(3857)):
        table = at_points(located, "soc", server=server)
        np.testing.assert_array_equal(table["soc|0_5cm"], expected)
        assert table.crs == located.crs


def test_a_point_fetches_a_small_part_of_its_tile(host, server):
    at_points(points_at([5.5], [52], 4326), "bdod", server=server)
    assert 0 < sum(size for path, size in host.log if path.endswith(".tif")) < 600 * 600 * 2 / 8


@pytest.mark.parametrize("layout", [{"compress": "deflate"}, {"tiled": True}, {"bigtiff": "yes"}, {}])
def test_tiles_may_be_laid_out_in_other_ways(host, server, tmp_path, layout):
    values = np.random.default_rng(0).integers(1000, size=(300, 420), dtype="int16")
    path = write_tif(host.root / f"{tmp_path.name}.tif", values, **layout)
    if not layout:
        with rasterio.open(path, "r+") as raster:
            raster.update_tags(note="This moves the directory to the end of the file.")
    bands = server.bands(path.name, [0, 7, 8, 18])
    np.testing.assert_array_equal(np.concatenate(bands), values[np.r_[:16, 112:144, 288:300]])


def test_a_box_is_a_lazy_georeferenced_cube(host, server):
    cube = open_cube(["sand", "soc", "bdod"], bounds=BOX, server=server)
    assert all(path.endswith(".vrt") for path, _ in host.log)
    assert cube.rio.crs == "EPSG:4326"
    assert cube.rio.bounds() == pytest.approx(BOX, abs=0.0023)
    assert cube["bdod|0_5cm"].units == "kg dm-3"
    assert_holds_centres(pickle.loads(pickle.dumps(cube)).compute(), MEANS)


@pytest.mark.parametrize("bounds", [(-40.1, 64.95, -39.9, 65.05), (179.95, -17.05, -179.95, -16.95)])
def test_a_box_may_straddle_a_cut_of_the_projection(server, bounds):
    cube = open_cube("soc", bounds=bounds, server=server).compute()
    assert cube["soc|0_5cm"].notnull().mean() > 0.9
    assert_holds_centres(cube)


def test_the_world_opens_lazily(host, server):
    cube = open_cube("soc", bounds=(-180, -56, 180, 84), server=server)
    assert (cube.x.size > 160_000, len(host.log)) == (True, 1)
    assert_holds_centres(cube.sel(x=slice(5.4, 5.5), y=slice(52.05, 52)))


def test_like_gives_that_grid_in_its_own_directions_over_several_chunks(server):
    like = on_grid({"a": np.zeros((530, 20))}, west=5.4, north=52.1, cell=0.0004, crs=4326).isel(
        y=slice(None, None, -1)
    )
    cube = open_cube("soc", like=like, server=server)
    assert cube.chunks["y"] == (512, 18)
    xr.align(cube, like, join="exact")
    assert_holds_centres(cube)


def test_coarser_cells_average_what_is_there(server):
    box = {"bounds": (1_520_000, 5_740_000, 1_530_000, 5_748_000), "crs": HOMOLOSINE, "server": server}
    fine, coarse = (open_cube("sand", resolution=size, **box)["sand|0_5cm"] for size in (None, 1000))
    assert fine.isnull().any()
    np.testing.assert_allclose(coarse, fine.coarsen(x=4, y=4).mean(), rtol=1e-6)


def test_the_cube_and_the_table_are_zoned_alike(server, sites):
    cube = open_cube(["soc", "sand"], bounds=BOX, server=server).compute()
    zones = xs.soil_zones(cube, n_components=2, families="EEE", sample_size=100)
    table = at_points(zones.places, ["soc", "sand"], crs=4326, server=server)
    np.testing.assert_allclose(zones.values, table[list(zones.values)], rtol=1e-6)
    at_sites = cube.dsm.zones(zones).zone.sel(x=table.lon.to_xarray(), y=table.lat.to_xarray(), method="nearest")
    # The stand-in's sand exceeds 100%.
    np.testing.assert_array_equal(at_sites, zones.predict(table, convert_units=False).zone.astype(float))


@pytest.mark.parametrize("fault", [404, 429, 504, 200, 0.015, 0.99])
@pytest.mark.parametrize("where", ["index", "header", "cells"])
def test_a_failed_request_is_an_error_and_is_not_kept(host, server, tmp_path, fault, where):
    def failing(path, start):
        requested = "cells" if start else "header"
        if path.endswith(".vrt"):
            requested = "index"
        return fault if requested == where else None

    server = replace(server, cache=tmp_path)
    host.fault = failing
    cause = "cannot be read: 404" if fault == 404 else "could not be fetched in 2 attempt"
    with pytest.raises(OSError, match=f"soc/soc_0-5cm_mean.* {cause}"):
        open_cube("soc", bounds=SMALL, server=server).compute()
    host.fault = lambda path, start: None
    assert_holds_centres(open_cube("soc", bounds=SMALL, server=server))


@pytest.mark.parametrize("suffix", [".vrt", ".tif"])
def test_a_stalled_reply_times_out(host, server, suffix):
    host.fault = lambda path, start: "stall" if path.endswith(suffix) else None
    with pytest.raises(OSError, match=r"(?i)timed out"):
        at_points(points_at([5.5], [52], 4326), "soc", server=replace(server, timeout=0.2, retries=0))


@pytest.mark.parametrize("suffix", [".vrt", ".tif"])
def test_retries_are_bounded_and_outlast_a_short_outage(host, server, suffix):
    point = points_at([5.5], [52], 4326)
    faults = [429] * 50
    host.fault = lambda path, start: faults.pop() if faults and path.endswith(suffix) else None
    with pytest.raises(OSError, match=r"3 attempt.*429"):
        at_points(point, "soc", server=replace(server, retries=2))
    assert len(faults) == 47
    faults[:] = [504, 429]
    table = at_points(point, "soc", server=replace(server, retries=2))
    assert table["soc|0_5cm"].item() == expected_at("soc_0-5cm_mean", 5.5, 52, 10)


def test_the_cache_serves_without_the_server_and_mends_itself(host, server, sites, tmp_path):
    server = replace(server, cache=tmp_path)
    first = at_points(sites, "soc", crs=4326, server=server)
    host.log.clear()
    # Other settings, so that the index is not remembered either.
    pd.testing.assert_frame_equal(at_points(sites, "soc", crs=4326, server=replace(server, retries=2)), first)
    assert not host.log
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9] + b"corrupted")
    pd.testing.assert_frame_equal(at_points(sites, "soc", crs=4326, server=replace(server, retries=3)), first)
    assert host.log


def test_a_write_to_the_cache_that_fails_leaves_no_file(monkeypatch, server, sites, tmp_path):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(OSError, match="No space left"):
        at_points(sites, "soc", crs=4326, server=replace(server, cache=tmp_path))
    assert not list(tmp_path.iterdir())


def test_an_index_cannot_lead_out_of_its_folder(host, server):
    folder = host.root / "silt"
    folder.mkdir()
    index = (host.root / "soc/soc_0-5cm_mean.vrt").read_text()
    (folder / "silt_0-5cm_mean.vrt").write_text(index.replace("./soc_", "../soc/soc_"))
    with pytest.raises(OSError, match="tiles in its own folder"):
        open_cube("silt", bounds=BOX, server=server)
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variables": "ph"}, "Unknown SoilGrids property 'ph'"),
        ({"variables": "../soc"}, "Did you mean 'soc'"),
        ({"variables": []}, "at least one variable"),
        ({"depths": "0-30cm"}, "Unknown SoilGrids depth '0_30cm'"),
        ({"statistics": "median"}, "Unknown SoilGrids statistic 'median'"),
        ({"bounds": None}, "either bounds"),
        ({"bounds": (5.7, 51.9, 5.3, 52.1)}, "west, south, east, north"),
        ({"bounds": (5e5, 5e6, 6e5, 6e6)}, "See also crs="),
        ({"bounds": (1, 2, 3)}, "west, south, east, north"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(host, server, options, message):
    with pytest.raises(ValueError, match=message):
        open_cube(**{"variables": "soc", "bounds": BOX, "server": server} | options)
    assert not host.log


def test_bad_points_and_servers_are_refused(server, sites):
    with pytest.raises(ValueError, match="not on the Earth"):
        at_points(sites.assign(lat=5e6), "soc", crs=4326, server=server)
    with pytest.raises(ValueError, match="already have"):
        at_points(sites.assign(**{"soc|0_5cm": 1}), "soc", crs=4326, server=server)
    with pytest.raises(ValueError, match="retries must be"):
        replace(server, retries=-1)
    with pytest.raises(OSError, match=r"ocs/ocs_0-30cm_mean\.vrt.*404"):
        at_points(sites, "ocs", crs=4326, server=server)


def test_a_permanent_error_is_not_retried(host, server):
    host.fault = lambda path, start: 403
    with pytest.raises(OSError, match="cannot be read: 403"):
        open_cube("soc", bounds=SMALL, server=server)
    assert len(host.log) == 1


@pytest.mark.parametrize(("rows", "columns", "offset"), [(124, 62, 0.5), (4, 2, 0), (34, 1, 0), (190, 1, 0.5)])
def test_a_stretched_tile_fills_its_place_and_displaces_no_finer_cell(host, server, rows, columns, offset):
    """ISRIC's mosaics have a few such tiles. This one comes last, and reaches under a tile at full resolution."""
    west = 1_500_000
    north = 5_750_000
    folder = host.root / "clay"
    folder.mkdir(exist_ok=True)
    place = {"west": west, "north": north, "cell": 250, "crs": HOMOLOSINE}
    write_tif(folder / "fine.tif", np.int16([[10], [-32768]]), **place)
    write_tif(folder / "coarse.tif", np.int16([[200], [300]]), **place)

    def source(name, top, height, width):
        return (
            f'<ComplexSource><SourceFilename relativeToVRT="1">{name}</SourceFilename>'
            '<SrcRect xOff="0" yOff="0" xSize="1" ySize="2"/>'
            f'<DstRect xOff="{top}" yOff="{top}" xSize="{width}" ySize="{height}"/></ComplexSource>'
        )

    (folder / "clay_0-5cm_mean.vrt").write_text(
        f'<VRTDataset rasterXSize="70" rasterYSize="200"><GeoTransform>{west}, 250, 0, {north}, 0, -250</GeoTransform>'
        f"<VRTRasterBand>{source('fine.tif', 0, 2, 1)}{source('coarse.tif', offset, rows, columns)}</VRTRasterBand>"
        "</VRTDataset>"
    )
    expected = np.full((200, 70), np.nan)
    expected[:rows, :columns] = np.repeat([20, 30], rows // 2)[:, None]
    expected[0, 0] = 1
    cube = open_cube("clay", like=on_grid({"a": expected}, **place), server=server)
    np.testing.assert_array_equal(cube["clay|0_5cm"], expected)
