"""The data sets and timing helpers that benchmarks share."""

import json
import os
import runpy
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import xarray as xr

import xsoilcnn as xs

# The surveys that have no reference forest: their raster, their table, the target and the options of `fit`.
OTHER_SURVEYS = {
    "amhara": ("amhara/grid.tif", "amhara/points.csv", "SOM", {"x": "s1", "y": "s2"}),
    "hunter pH": ("hunter/subarea.tif", "hunter/subsoil_ph.csv", "pH60_100cm", {}),
    "hunter carbon": ("hunter/terrain.tif", "hunter/topsoil.csv", "OC", {"transform": "log"}),
    "macedonia_wide": ("macedonia_wide/covariates.tif", "macedonia_wide/points.csv", "SOC", {"transform": "log"}),
    "carson": ("carson/covariates.tif", "carson/points.csv", "CLYPPT", {"depth": None}),
}
RASTER_SURVEYS = ["meuse", "eberg sand", "eberg clay", "macedonia", *OTHER_SURVEYS]


def data_folder():
    if "XSOILCNN_TEST_DATA" not in os.environ:
        raise NotImplementedError("XSOILCNN_TEST_DATA is not set")  # asv's way to skip
    return Path(os.environ["XSOILCNN_TEST_DATA"])


def yardstick(module):
    return SimpleNamespace(**runpy.run_path(str(data_folder() / "yardstick" / f"{module}.py")))


def cpu_seconds(job, repeats=2):
    """The best CPU time of `job`, over all threads, after one warm-up call."""
    job()
    times = []
    for _ in range(repeats):
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    return min(times)


@dataclass
class Survey:
    """A real data set. Its points have a `fold` column with the reference forest's folds."""

    cube: xr.Dataset
    points: pd.DataFrame
    target: str
    options: dict
    forest_rmse: float
    block_size: float


def survey(name):
    data = data_folder() / "data"
    if name == "macedonia":
        cube = xs.open_predictors(data / "macedonia/covariates", categorical=["LCEE10"])
        table, case, target = "macedonia/topsoil.csv", "macedonia ln(SOC)", "SOC"
        options = {"x": "X", "y": "Y", "crs": "EPSG:4326", "transform": "log"}
    elif name == "meuse":
        cube = xs.open_predictors(data / "meuse/meuse_grid.tif", categorical=["ffreq", "soil"])
        cube = cube[["dist", "ffreq", "soil"]]
        table, case, target = "meuse/meuse.csv", "meuse ln(zinc)", "zinc"
        options = {"x": "x", "y": "y", "crs": "EPSG:28992", "transform": "log"}
    else:
        grids = [data / "eberg/eberg_grid100.tif", data / "eberg/eberg_grid25.tif"]
        cube = xs.open_predictors(grids, categorical=["PRMGEO6", "LNCCOR6"], like=grids[1]).drop_vars("HBTSOLx")
        target = {"eberg sand": "SNDMHT_A", "eberg clay": "CLYMHT_A"}[name]
        table, case, options = "eberg/eberg.csv", f"eberg {target}", {"x": "X", "y": "Y", "crs": "EPSG:31467"}
    reference = json.loads((data_folder() / "reference/rf_baseline.json").read_text())["cases"][case]
    points = pd.read_csv(data / table)
    column, row = (np.floor(points[options[axis]] / reference["block"]) for axis in "xy")
    points["fold"] = (column + 2 * row) % 5 + 1
    return Survey(cube, points, target, options, reference["spatial_cv"]["RMSE"], reference["block"])


def raster_survey(name):
    """The cube, the points, the target and the options of `fit`, for any of `RASTER_SURVEYS`."""
    if name in {"meuse", "macedonia", "eberg sand", "eberg clay"}:
        known = survey(name)
        return known.cube, known.points, known.target, known.options
    raster, table, target, options = OTHER_SURVEYS[name]
    data = data_folder() / "data"
    cube = xs.open_predictors(data / raster, categorical=["LCEE10"] if name == "macedonia_wide" else [])
    return cube, pd.read_csv(data / table), target, {"crs": cube.rio.crs, **options}
