import logging
import multiprocessing
import time
import uuid
from contextlib import suppress
from types import SimpleNamespace

import dask
import numpy as np
import pytest
import rasterio.shutil

import xsoilcnn as xs
from tests.helpers import write_tif
from tests.soilgrids_server import LoopbackSoilGrids

VALUES = np.random.default_rng(0).integers(-1, 99, (450, 450)).astype("int16")
EXPECTED = np.where(VALUES == -1, np.nan, VALUES)


def serve(root, share, port):
    def cut_header(path, start):
        return share.value if start == 0 and share.value else None

    with LoopbackSoilGrids(root) as server:
        server.fault = cut_header
        port.value = server.server_port
        time.sleep(600)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """It sends `share` of each header, if set. It is another process, since rasterio holds the GIL in some reads."""
    root = tmp_path_factory.mktemp("host")
    context = multiprocessing.get_context("spawn")
    plain = write_tif(root / "plain.tif", VALUES, nodata=-1)
    rasterio.shutil.copy(plain, root / "clay.tif", driver="COG", blocksize=128)
    share = context.Value("d", 0)
    port = context.Value("i", 0)
    server = context.Process(target=serve, args=(root, share, port), daemon=True)
    server.start()
    while not port.value and server.is_alive():
        time.sleep(0.05)
    yield SimpleNamespace(server_port=port.value, share=share)
    server.kill()
    server.join()


def new_url(host):
    """Return a new URL each time, since GDAL caches by URL."""
    return f"http://127.0.0.1:{host.server_port}/{uuid.uuid4().hex}/clay.tif"


def test_a_header_that_is_cut_short_gives_no_wrong_cells_and_is_not_kept(host):
    for size in range(8, 1400, 16):
        host.share.value = size / 16384
        url = new_url(host)
        # On threads, a read that outlives the failed one could fetch the cut header again after the retry began.
        with suppress(OSError), dask.config.set(scheduler="synchronous"):
            np.testing.assert_array_equal(xs.open_predictors(url).clay, EXPECTED)
        host.share.value = 0
        np.testing.assert_array_equal(xs.open_predictors(url).clay, EXPECTED)


def test_silenced_logs_stay_silent_and_hide_nothing(host, caplog):
    host.share.value = 0.03
    logging.disable()
    try:
        with pytest.raises(OSError, match=r"The header of clay\.tif is cut short"):
            xs.open_predictors(new_url(host))
    finally:
        logging.disable(logging.NOTSET)
    assert not caplog.records


def test_a_local_header_that_is_cut_short_is_an_error_too(tmp_path):
    rasterio.shutil.copy(write_tif(tmp_path / "plain.tif", VALUES, nodata=-1), tmp_path / "whole.tif", driver="COG")
    (tmp_path / "clay.tif").write_bytes((tmp_path / "whole.tif").read_bytes()[:490])
    with pytest.raises(OSError, match=r"The header of clay\.tif is cut short"):
        xs.open_predictors(tmp_path / "clay.tif")
