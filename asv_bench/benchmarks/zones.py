"""The mixture search and zone maps, in CPU seconds, beside mclust and scikit-learn."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.mixture import GaussianMixture

import xsoilcnn as xs

from .common import cpu_seconds, data_folder

MCLUST = """
suppressMessages(library(mclust))
rows <- read.csv(commandArgs(TRUE)[1])
cat(sum(system.time(Mclust(rows, verbose = FALSE))[1:2]))
"""


def search_seconds(rows):
    return cpu_seconds(lambda: xs.MixtureSearch().fit(rows))


def covariates(n):
    """`n` of Macedonia's cells, with the eight layers of mclust_2000x8.csv, standardised."""
    names = list(pd.read_csv(data_folder() / "reference/inputs/mclust_2000x8.csv"))
    cells = xs.open_predictors(data_folder() / "data/macedonia/covariates")[names].to_dataframe()[names].dropna()
    cells = cells.sample(n, random_state=0).astype(float)
    return (cells - cells.mean()) / cells.std()


class Search:
    """All 14 families and 1 to 9 components. The comparison needs Rscript, with mclust, on the path."""

    params = ["meuse", "soilgrids", "2000x8"]
    param_names = ["table"]
    timeout = 300

    def setup(self, table):
        self.path = data_folder() / f"reference/inputs/mclust_{table}.csv"

    def track_cpu_seconds(self, table):
        return search_seconds(pd.read_csv(self.path))

    def track_times_mclust(self, table):
        if not shutil.which("Rscript"):
            return np.nan  # asv's mark for a result that is not available
        theirs = subprocess.run(["Rscript", "-e", MCLUST, self.path], check=True, capture_output=True).stdout
        return float(theirs) / search_seconds(pd.read_csv(self.path))

    track_cpu_seconds.unit, track_times_mclust.unit = "s", "times mclust"


class Growth:
    timeout = 300

    def setup(self):
        self.few, self.many = covariates(2000), covariates(20_000)

    def track_ten_times_the_rows(self):
        return search_seconds(self.many) / search_seconds(self.few)

    track_ten_times_the_rows.unit = "times as long"


class Mapping:
    """The six São Paulo rasters in memory, or a corner of them, or nine copies.

    Ours starts from raw layers, and includes the graph, nodata, log-ratios and scaling. scikit-learn is handed the
    finished features of the valid cells, and only computes posteriors.
    """

    params = [["corner", "whole", "nine"], [3, 9]]
    param_names = ["grid", "zones"]
    timeout = 300

    def setup(self, grid, count):
        cube = xs.open_predictors(data_folder() / "data/soilgrids", nodata=0).load()
        self.zones = xs.soil_zones(cube, n_components=count, families="EEE")
        if grid == "nine":
            steps = {
                axis: cube[axis].values[0] + np.arange(3 * n) * np.diff(cube[axis])[0] for axis, n in cube.sizes.items()
            }
            cube = cube.pad({axis: (0, 2 * n) for axis, n in cube.sizes.items()}, mode="wrap").assign_coords(steps)
        self.cube = cube.isel(x=slice(300), y=slice(300)) if grid == "corner" else cube
        cells = np.array([self.cube[name].values.ravel() for name in self.zones.values], float)
        cells = self.zones.classifier.converted(cells[:, np.isfinite(cells[0])], None)
        self.features = np.ascontiguousarray(self.zones.classifier.features(cells).T)
        self.peer = GaussianMixture(count, covariance_type="tied", random_state=0).fit(self.zones.features.to_numpy())

    def _peer_seconds(self):
        return cpu_seconds(lambda: self.peer.predict_proba(self.features))

    def track_map_speedup(self, grid, count):
        return self._peer_seconds() / cpu_seconds(lambda: self.cube.dsm.zones(self.zones).compute())

    def track_predict_proba_speedup(self, grid, count):
        search = xs.MixtureSearch(count, "EEE").fit(self.zones.features.to_numpy())
        return self._peer_seconds() / cpu_seconds(lambda: search.predict_proba(self.features))

    track_map_speedup.unit = track_predict_proba_speedup.unit = "times scikit-learn"


class Example:
    """examples/soil_zones.py in a new process, by the clock. A cold one also compiles the kernels."""

    params = ["warm", "cold"]
    param_names = ["cache"]

    def setup(self, cache):
        script = Path(__file__).parents[2] / "examples/soil_zones.py"
        self.command = [sys.executable, script, data_folder() / "data/soilgrids"]

    def track_seconds(self, cache):
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(2 if cache == "warm" else 1):
                start = time.perf_counter()
                environment = os.environ | {"NUMBA_CACHE_DIR": folder}
                subprocess.run(self.command, cwd=folder, env=environment, check=True, capture_output=True)
            return time.perf_counter() - start

    track_seconds.unit = "s"
