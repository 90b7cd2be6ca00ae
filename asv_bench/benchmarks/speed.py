"""Each headline speed beside its baseline, in cells per CPU second, through the public API.

``python -m benchmarks.speed [row ...]`` prints the table. ``--all`` adds bfloat16's error and the search, which
take twenty minutes.
"""

import sys
from functools import partial
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.ensemble import RandomForestRegressor
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

import xsoilcnn as xs
from xsoilcnn.learners._torch.dense import work_per_cell
from xsoilcnn.learners._torch.network import Network

from . import tuning
from .common import cpu_seconds, survey, yardstick


class Rates(NamedTuple):
    ours: float
    baseline: float
    limit: float = np.nan
    by_map_cost: float = np.nan


def continent_model(shape, side=256, n_profiles=60):
    """A window of the 181-layer continent, and ten seeds of `shape` trained on it for one epoch."""
    cube = yardstick("continent").Continent().cube(side, side).rio.write_crs("EPSG:3857")
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(side, size=(2, n_profiles))
    geometry = gpd.points_from_xy(cube.x[columns], cube.y[rows], crs=cube.rio.crs)
    points = gpd.GeoDataFrame({"soc": rng.gamma(3, 10, n_profiles)}, geometry=geometry)
    config = xs.CNN(**vars(shape), max_epochs=1)
    options = {"resampling": xs.SpatialCV(k=2, test_frac=0), "n_seeds": 1, "seeds": 10, "transform": "log1p"}
    return cube, cube.dsm.fit(points, "soc", model=config, **options)


def peak_multiply_adds(precision):
    """Per CPU second, in a large convolution."""
    dtype, layout = getattr(torch, precision), torch.channels_last
    cells, kernel = (torch.randn(s).to(dtype, memory_format=layout) for s in [(1, 256, 98, 98), (256, 256, 3, 3)])
    with threadpool_limits(1):
        return 96**2 * kernel.numel() / cpu_seconds(lambda: F.conv2d(cells, kernel), 5)


def expected(model):
    """The rate that the tuning summary's `map_cost` promises."""
    return 1e6 / sum(member.info["map_cost"] for member in model._fitted.final.members)


def network(name, side, bands=("ensemble_median",), n_profiles=60, precision="float32"):
    """From building the graph to the computed map, beside the yardstick's network alone."""
    baseline = yardstick("network")
    cube, model = continent_model(baseline.SHAPES[name][0], side, n_profiles)
    ours = side**2 / cpu_seconds(lambda: cube.dsm.predict(model, bands=bands, precision=precision).compute())
    work = 10 * work_per_cell(Network(model.config.architecture, 181, 1))[0]
    return Rates(ours, baseline.pixels_per_core_second(name), peak_multiply_adds(precision) / work, expected(model))


def dissimilarity():
    """25,000 profiles × 181, beside scikit-learn's brute-force search of a ready table."""
    continent = yardstick("continent").Continent()
    cube = continent.cube(256, 256).rio.write_crs("EPSG:3857")
    table = pd.DataFrame(continent.at(continent.surveys(25_000)), columns=list(cube))
    fitted = xs.Applicability().fit(table, np.arange(len(table)) % 5)
    cells = np.ascontiguousarray(cube.to_dataarray().values.reshape(181, -1).T[:8192])
    brute = NearestNeighbors(n_neighbors=1, algorithm="brute").fit(table.to_numpy())
    with threadpool_limits(1):
        theirs = len(cells) / cpu_seconds(lambda: brute.kneighbors(cells))
    return Rates(256**2 / cpu_seconds(lambda: cube.dsm.aoa(fitted).compute()), theirs)


def forest(peer):
    """500 trees on Macedonia's centre cells. scikit-learn gets a ready table of the valid cells."""
    s = survey("macedonia")
    cube = s.cube.drop_vars("LCEE10").load()
    samples = cube.dsm.prepare(s.points, s.target, windows=1, **s.options).load()
    model = samples.dsm.train(xs.RandomForest(), resampling=xs.SpatialCV(k=2, test_frac=0), n_seeds=1).finalize(1)
    theirs = RandomForestRegressor(500, max_features=1 / 3, min_samples_leaf=5, random_state=0)
    stack = cube.to_dataarray().astype("float32")
    table = stack.values.reshape(len(stack), -1).T
    table = np.ascontiguousarray(table[np.isfinite(table).all(axis=1)])
    if peer == "sklearn-raster":
        from sklearn_raster import FeatureArrayEstimator

        theirs = FeatureArrayEstimator(theirs)
    theirs.fit(samples.patches.values[:, :, 0, 0], np.log(samples[s.target].values))
    cells = stack.values if peer == "sklearn-raster" else table
    ours = cpu_seconds(lambda: cube.dsm.predict(model, bands="ensemble_median").compute())
    return Rates(len(table) / ours, len(table) / cpu_seconds(lambda: theirs.predict(cells)), np.nan, expected(model))


def bfloat16_error():
    """Its RMS error in the median of four seeds of the deployed shape on Macedonia, over their RMS spread."""
    s = survey("macedonia")
    config = xs.CNN(**vars(yardstick("network").SHAPES["deployed"][0]), cycle_epochs=4)
    brief = {"resampling": xs.SpatialCV(k=2, test_frac=0), "n_seeds": 1, "seeds": 4}
    model = s.cube.dsm.fit(s.points, s.target, model=config, **brief, **s.options)
    exact, rough = (s.cube.dsm.predict(model, precision=precision).compute() for precision in ("float32", "bfloat16"))
    error, spread = (
        float(np.sqrt((own**2).mean())) for own in (rough.ensemble_median - exact.ensemble_median, exact.ensemble_sd)
    )
    print(f"bfloat16: RMS error {error:.4f}, seed spread {spread:.3f}, mean {float(exact.ensemble_median.mean()):.2f}")
    return error / spread


ROWS = {
    "deployed": partial(network, "deployed", 256),
    "deployed, four tiles": partial(network, "deployed", 512),
    "deployed, default bands": partial(network, "deployed", 256, None, 3100),
    "deployed, bfloat16": partial(network, "deployed", 256, precision="bfloat16"),
    "dual": partial(network, "dual", 128),
    "padded": partial(network, "padded", 128),
    "flatten": partial(network, "flatten", 64),
    "dual-padded": partial(network, "dual-padded", 64),
    "DI": dissimilarity,
    "forest, scikit-learn": partial(forest, "scikit-learn"),
    "forest, sklearn-raster": partial(forest, "sklearn-raster"),
}


class Speed:
    params = list(ROWS)
    param_names = ["row"]
    timeout = 900

    def setup(self, row):
        yardstick("network")

    def track_speedup(self, row):
        rates = ROWS[row]()
        return rates.ours / rates.baseline

    track_speedup.unit = "times the baseline"


def track_bfloat16_error_over_seed_spread():
    return bfloat16_error()


track_bfloat16_error_over_seed_spread.timeout = 900


if __name__ == "__main__":
    print(f"{'':24} {'cells/s':>9} {'baseline':>9} {'ratio':>6} {'of limit':>8} {'map_cost':>9}")
    for row in [row for row in sys.argv[1:] if row in ROWS] or ROWS:
        ours, baseline, limit, promised = ROWS[row]()
        share = "" if np.isnan(limit) else f"{ours / limit:.0%}"
        print(f"{row:24} {ours:9.0f} {baseline:9.0f} {ours / baseline:6.1f} {share:>8} {promised:9.0f}", flush=True)
    if "--all" in sys.argv:
        bfloat16_error()
        print("tuning", tuning.search())
