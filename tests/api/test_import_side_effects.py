"""Importing the package changes no other library's state, apart from registering ``Dataset.dsm``."""

import json
import subprocess
import sys

LIST_FOREIGN_MODULES = """
import sys, xsoilcnn
print("\\n".join(name for name in sys.modules if not name.startswith(("xsoilcnn", "__"))))
"""

# What the dependencies do when they are imported is their own affair, so they are imported before the first look.
COMPARE_STATE = """
import importlib, json, logging, os, signal, sys, threading, warnings

for name in sys.stdin.read().split():
    try:
        importlib.import_module(name)
    except ImportError:
        pass  # Some extension modules register names that cannot be imported.

import dask, numba, numpy, pandas, rasterio, xarray, zarr
from dask.callbacks import Callback
from dask.sizeof import sizeof
from dask.tokenize import normalize_token


def state():
    loggers = {"root": logging.root, **logging.root.manager.loggerDict}
    return {
        **{
            f"logger {name}": {key: value for key, value in vars(logger).items() if key != "_cache"}
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger) and not name.startswith("xsoilcnn")
        },
        "logging": (logging.root.manager.disable, logging.getLoggerClass(), logging.getLogRecordFactory()),
        "warnings": (warnings.filters, warnings.showwarning, warnings.formatwarning),
        "environment": dict(os.environ),
        "interpreter": (sys.path, sys.meta_path, sys.excepthook, signal.getsignal(signal.SIGINT)),
        "threads": threading.active_count(),
        "dask": (dask.config.config, Callback.active),
        "dask's dispatch": [(list(table._lookup), list(table._lazy)) for table in (normalize_token, sizeof)],
        "numba": {name: value for name, value in vars(numba.config).items() if name.isupper()},
        "numpy": (numpy.geterr(), numpy.get_printoptions(), numpy.random.get_state()[1].tobytes()),
        "pandas": (pandas.options.d, dir(pandas.DataFrame), dir(pandas.Series)),
        "rasterio": (rasterio.env.hasenv(), rasterio.env.get_gdal_config("GDAL_CACHEMAX")),
        "xarray": (dict(xarray.get_options()), dir(xarray.DataArray)),
        "xarray.Dataset": [name for name in dir(xarray.Dataset) if name != "dsm"],
        "zarr": zarr.config.config,
    }


before = {name: repr(value) for name, value in state().items()}
assert not hasattr(xarray.Dataset, "dsm")
import xsoilcnn
assert hasattr(xarray.Dataset, "dsm")
after = {name: repr(value) for name, value in state().items()}
print(json.dumps([before, after]))
"""


def run_python(script, stdin=""):
    process = subprocess.run([sys.executable, "-c", script], input=stdin, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_the_import_leaves_other_libraries_as_they_were():
    modules = run_python(LIST_FOREIGN_MODULES)
    assert not {"torch", "geopandas", "sklearn", "matplotlib", "distributed", "zarr"} & set(modules.split())
    before, after = json.loads(run_python(COMPARE_STATE, modules))
    assert after == before
