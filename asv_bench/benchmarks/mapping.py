"""`ds.dsm.predict` beside the yardstick, soilcnn's mapping algorithm in plain PyTorch."""

import geopandas as gpd
import numpy as np

import xsoilcnn as xs

from .common import cpu_seconds, yardstick

SIDE = 256


def continent_model(shape, side=SIDE, n_profiles=60):
    """A window of the 181-layer continent, and ten seeds of `shape` trained on it for one epoch."""
    cube = yardstick("continent").Continent().cube(side, side).rio.write_crs("EPSG:3857")
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(side, size=(2, n_profiles))
    geometry = gpd.points_from_xy(cube.x[columns], cube.y[rows], crs=cube.rio.crs)
    points = gpd.GeoDataFrame({"soc": rng.gamma(3, 10, n_profiles)}, geometry=geometry)
    config = xs.CNN(**vars(shape), max_epochs=1)
    options = {"resampling": xs.SpatialCV(k=2, test_frac=0), "n_seeds": 1, "seeds": 10, "transform": "log1p"}
    return cube, cube.dsm.fit(points, "soc", model=config, **options)


def speedup(name, side, bands, n_profiles=60):
    """Our pixels per CPU second, from building the graph to the computed map, over the yardstick's."""
    network = yardstick("network")
    cube, model = continent_model(network.SHAPES[name][0], side, n_profiles)
    ours = side**2 / cpu_seconds(lambda: cube.dsm.predict(model, bands=bands).compute())
    theirs = network.pixels_per_core_second(name)
    print(f"{name}: {ours:.0f} px/s against {theirs:.0f}")
    return ours / theirs


class Shapes:
    params = ["deployed", "dual", "padded", "flatten", "dual-padded"]
    param_names = ["shape"]
    timeout = 600
    unit = "times the yardstick"

    def setup(self, name):
        yardstick("network")

    def track_median_speedup(self, name):
        return speedup(name, {"deployed": SIDE, "dual": 128, "flatten": 96}.get(name, 40), ["ensemble_median"])


class Deployed:
    timeout = 600
    unit = "times the yardstick"

    def setup(self):
        yardstick("network")

    def track_default_bands_speedup(self):
        return speedup("deployed", SIDE, None, n_profiles=3100)

    def track_four_tiles_speedup(self):
        return speedup("deployed", 2 * SIDE, ["ensemble_median"])


class Graph:
    """Building a map of 400 tiles, which computes nothing."""

    def setup(self):
        self.model = xs.example_run().finalize(seeds=2)
        self.cube = xs.example_landscape().cube.chunk(4)

    def time_build(self):
        self.cube.dsm.predict(self.model, tile_size=4)

    def track_tasks_per_tile(self):
        return len(self.cube.dsm.predict(self.model, tile_size=4).__dask_graph__()) / 400

    track_tasks_per_tile.unit = "tasks"


def timeraw_import():
    return "import xsoilcnn"
