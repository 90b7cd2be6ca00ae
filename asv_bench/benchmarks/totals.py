"""Totals by region: the coverage of their intervals on simulated fields, and their speed."""

import logging

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
import xarray as xr
from sklearn.linear_model import Ridge

import xsoilcnn as xs

from .common import cpu_seconds

CRS, WEST, SOUTH, CELL, SIDE = "EPSG:3035", 4_321_000, 3_210_000, 100, 96
# The errors' correlation by distance in cells, their nugget's share, and what else differs.
CASES = {
    "short range": {"correlation": lambda h: np.exp(-h / 3), "nugget": 0.1},
    "long range": {"correlation": lambda h: np.exp(-h / 15), "nugget": 0.3},
    "log-normal": {"correlation": lambda h: np.exp(-h / 8), "nugget": 0.3, "transform": "log"},
    "clustered": {"correlation": lambda h: np.exp(-h / 8), "nugget": 0.3, "clustered": True},
    "forest": {
        "correlation": lambda h: np.exp(-((h / 10) ** 2)),
        "nugget": 0.3,
        "model": xs.RandomForest(n_estimators=50),
    },
}


def as_cube(**layers):
    rows, columns = next(iter(layers.values())).shape
    coords = {"y": SOUTH + CELL * (np.arange(rows)[::-1] + 0.5), "x": WEST + CELL * (np.arange(columns) + 0.5)}
    return xr.Dataset({name: (("y", "x"), values) for name, values in layers.items()}, coords).rio.write_crs(CRS)


def random_field(correlation, rng):
    """Cut from a torus wide enough that opposite edges are unrelated."""
    lags = np.minimum(np.arange(3 * SIDE), np.arange(3 * SIDE, 0, -1))
    spectrum = np.fft.rfft2(correlation(np.hypot(*np.meshgrid(lags, lags)))).real.clip(0)
    return np.fft.irfft2(np.sqrt(spectrum) * np.fft.rfft2(rng.normal(size=(3 * SIDE,) * 2)))[:SIDE, :SIDE]


def squares(across, side=SIDE):
    """From the north-west, row by row."""
    step, (row, column) = CELL * side / across, np.indices((across, across)).reshape(2, -1)
    west, north = WEST + step * column, SOUTH + CELL * side - step * row
    return list(shapely.box(west, north - step, west + step, north))


def simulate(seed, correlation, nugget, transform=None, clustered=False, model=None, profiles=400):
    """Whether each region's interval covers its true total; and one that takes the cells as independent."""
    rng = np.random.default_rng(seed)
    covariate = random_field(lambda h: np.exp(-h / 6), rng)
    error = np.sqrt(1 - nugget) * random_field(correlation, rng) + np.sqrt(nugget) * rng.normal(size=covariate.shape)
    truth = np.exp(1 + 0.5 * (covariate + error)) if transform else 20 + 2 * (covariate + error)
    odds = np.exp(1.5 * random_field(lambda h: np.exp(-((h / 12) ** 2)), rng) * clustered).ravel()
    row, column = np.divmod(rng.choice(SIDE**2, profiles, replace=False, p=odds / odds.sum()), SIDE)
    cube = as_cube(covariate=covariate)
    points = pd.DataFrame({"x": cube.x[column], "y": cube.y[row], "soc": truth[row, column]})
    options = {"crs": CRS, "transform": transform, "windows": 1, "n_seeds": 1, "seeds": 1, "cv_plus": False}
    fitted = cube.dsm.fit(points, "soc", model=model or Ridge(), **options)
    maps = cube.dsm.predict(fitted, bands="smeared_mean" if transform else "ensemble_mean", probe=False)
    table = maps.dsm.totals([*squares(1), *squares(2), *squares(6)], fitted)
    true = np.concatenate([truth.reshape(n, SIDE // n, n, SIDE // n).mean(axis=(1, 3)).ravel() for n in (1, 2, 6)])
    independent = 1.645 * np.std(fitted.predictions.eval("observed - predicted")) * CELL / np.sqrt(table["area"])
    return pd.DataFrame(
        {
            "regions": np.repeat([1, 4, 36], [1, 4, 36]),
            "correlated": (true * table["area"]).between(table.lower, table.upper),
            "independent": (true - table["mean"]).abs() <= independent,
        }
    )


def simulate_stack(seed):
    """The default model, briefly trained. Its kriging takes up some of the error. Fields take the cases in turn."""
    stack = xs.Stack().changed({"cnn__max_epochs": 4})
    return simulate(seed, **list(CASES.values())[seed % len(CASES)] | {"model": stack})


class Coverage:
    """Of the 90% interval, over 150 fields with 400 profiles each, for the map cut into 1, 4 and 36 regions."""

    params = [[*CASES, "stack"], [1, 4, 36]]
    param_names = ["errors", "regions"]
    timeout = 1800

    def setup_cache(self, fields=150):
        runs = {name: pd.concat(simulate(seed, **case) for seed in range(fields)) for name, case in CASES.items()}
        runs["stack"] = pd.concat(map(simulate_stack, range(fields)))
        return pd.concat({name: rows.groupby("regions").mean() for name, rows in runs.items()})

    def track_coverage(self, table, errors, regions):
        return table.correlated[errors, regions]

    def track_coverage_if_independent(self, table, errors, regions):
        return table.independent[errors, regions]

    track_coverage.unit = track_coverage_if_independent.unit = "share"


class Speed:
    """A map in memory, cut into irregular regions."""

    params = [[500, 3000], [10, 1000], [False, True]]
    param_names = ["side", "regions", "kriged"]
    timeout = 300

    def setup(self, side, regions, kriged):
        logging.disable(logging.WARNING)
        rng = np.random.default_rng(0)
        cube = as_cube(covariate=rng.normal(size=(side, side)).astype("float32"))
        row, column = rng.integers(side, size=(2, 2000))
        soc = 20 + cube.covariate.values[row, column] + np.sin(30 * row / side) + rng.normal(size=2000)
        points = pd.DataFrame({"x": cube.x[column], "y": cube.y[row], "soc": soc})
        family = xs.Stack(members={"ridge": Ridge()}) if kriged else Ridge()
        self.model = cube.dsm.fit(points, "soc", crs=CRS, model=family, windows=1, seeds=1, n_seeds=1)
        self.maps = cube.dsm.predict(self.model, bands="ensemble_mean").compute()
        whole, seeds = squares(1, side)[0], shapely.multipoints(points[["x", "y"]][:regions].to_numpy())
        cells = shapely.get_parts(shapely.voronoi_polygons(seeds, extend_to=whole))
        self.regions = gpd.GeoSeries(shapely.intersection(cells, whole), crs=CRS)

    def track_cpu_seconds(self, side, regions, kriged):
        return cpu_seconds(lambda: self.maps.dsm.totals(self.regions, self.model), repeats=1)

    track_cpu_seconds.unit = "seconds"
