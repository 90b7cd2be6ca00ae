import logging
import uuid
from contextlib import suppress

import numpy as np
import pytest
import rasterio.shutil

import xsoilcnn as xs

from .helpers import write_tif
from .soilgrids_server import LoopbackSoilGrids

VALUES = np.random.default_rng(0).integers(-1, 99, (450, 450)).astype("int16")
EXPECTED = np.where(VALUES == -1, np.nan, VALUES)


@pytest.fixture
def host(tmp_path):
    rasterio.shutil.copy(
        write_tif(tmp_path / "plain.tif", VALUES, nodata=-1), tmp_path / "clay.tif", driver="COG", blocksize=128
    )
    with LoopbackSoilGrids(tmp_path) as server:
        yield server
        server.shutdown()


def url_of(host):
    """A new one each time, since GDAL caches by URL."""
    return f"http://127.0.0.1:{host.server_port}/{uuid.uuid4().hex}/clay.tif"


def test_a_header_that_is_cut_short_gives_no_wrong_cells_and_is_not_kept(host):
    for size in range(8, 1400, 16):
        host.fault, url = lambda path, start, share=size / 16384: None if start else share, url_of(host)
        with suppress(OSError):
            np.testing.assert_array_equal(xs.open_predictors(url).clay, EXPECTED)
        host.fault = lambda path, start: None
        np.testing.assert_array_equal(xs.open_predictors(url).clay, EXPECTED)


def test_silenced_logs_stay_silent_and_hide_nothing(host, caplog):
    host.fault = lambda path, start: 0.03
    logging.disable()
    try:
        with pytest.raises(OSError, match=r"The header of clay\.tif is cut short"):
            xs.open_predictors(url_of(host))
    finally:
        logging.disable(logging.NOTSET)
    assert not caplog.records
