import logging
import os
import threading
import uuid
from pathlib import Path

import matplotlib
import pytest
from hypothesis import HealthCheck, settings

import xsoilcnn as xs
from tests.helpers import make_cube, make_points, quick_fit
from xsoilcnn.cube import nodata

matplotlib.use("agg")
os.environ["PROJ_NETWORK"] = "OFF"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None,
                          suppress_health_check=list(HealthCheck))  # fmt: skip
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=400, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference values."""
    if "XSOILCNN_TEST_DATA" not in os.environ:
        pytest.skip("XSOILCNN_TEST_DATA does not point to the real data and reference values")
    return Path(os.environ["XSOILCNN_TEST_DATA"])


@pytest.fixture(autouse=True)
def _nodata_is_reported_anew():
    nodata._log_once.cache_clear()


@pytest.fixture
def ax():
    from matplotlib.figure import Figure

    return Figure().add_subplot()


@pytest.fixture
def cube():
    return make_cube()


@pytest.fixture
def points():
    return make_points(make_cube())


@pytest.fixture
def samples(cube, points):
    return cube.dsm.prepare(points, "soc", windows=(3, 7), transform="log1p")


@pytest.fixture(scope="session")
def model() -> xs.Model:
    cube = make_cube()
    return quick_fit(cube, make_points(cube), transform="log1p", units="g kg-1", seeds=3)


class LoopbackS3:
    """moto's S3 server on 127.0.0.1, behind a switch that makes it drop out."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        backend = DomainDispatcherApplication(create_backend_app)
        self.fails_after, self.writes = None, 0

        def application(environ, start_response):
            self.writes += environ["REQUEST_METHOD"] == "PUT"
            if self.fails_after is not None and self.writes > self.fails_after:
                start_response("503 Service Unavailable", [("Connection", "close")])
                return []
            return backend(environ, start_response)

        self.server = make_server("127.0.0.1", 0, application, threaded=True)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        self.options = {
            "key": "testing",
            "secret": "testing",
            "endpoint_url": f"http://127.0.0.1:{self.server.port}",
            "client_kwargs": {"region_name": "eu-west-1"},
            "config_kwargs": {"retries": {"max_attempts": 0}},
        }


@pytest.fixture(scope="session")
def _s3_server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = LoopbackS3()
    yield server
    server.server.shutdown()


@pytest.fixture
def s3(_s3_server):
    """The server, with a new bucket at `url`."""
    import s3fs

    _s3_server.fails_after, _s3_server.url = None, f"s3://bucket-{uuid.uuid4().hex}"
    _s3_server.fs = s3fs.S3FileSystem(use_listings_cache=False, **_s3_server.options)
    _s3_server.fs.mkdir(_s3_server.url)
    return _s3_server


@pytest.fixture
def cluster():
    """A client of two worker processes."""
    from distributed import Client, LocalCluster

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(processes=True, silence_logs=logging.CRITICAL, **options) as workers, Client(workers) as client:
        yield client
