import os
from pathlib import Path

import matplotlib
import pytest
from hypothesis import HealthCheck, settings

import xsoilcnn as xs

from .helpers import make_cube, make_points, quick_fit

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
