"""Maps and samples of 181 layers at scale. `python -m benchmarks.continent the_world` prints one of them."""

import logging
import multiprocessing
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import psutil
import xarray as xr
from distributed import Client, LocalCluster

import xsoilcnn as xs

from .common import yardstick
from .speed import continent_model

NAMES, CELL, CHUNK = [f"p{i:03d}" for i in range(181)], 250.0, 256
LIGHT = xs.CNN((5,), (4,), embedding_dim=8, max_epochs=1)


class Noise:
    """A layer that is generated as it is read: the same chunk is always the same."""

    dtype, ndim = np.dtype("float32"), 2

    def __init__(self, layer, shape, counter):
        self.layer, self.shape, self.counter = layer, shape, counter

    def __getitem__(self, key):
        if self.counter and self.layer == 0:
            with Path(self.counter).open("ab") as file:
                file.write(b".")
        (top, bottom, _), (left, right, _) = (own.indices(size) for own, size in zip(key, self.shape, strict=True))
        chunk = np.random.default_rng([self.layer, top // CHUNK, left // CHUNK]).random((CHUNK, CHUNK), np.float32)
        return chunk[top % CHUNK :, left % CHUNK :][: bottom - top, : right - left]


def lazy_cube(rows, columns, counter=None):
    meta = np.empty((0, 0), np.float32)
    arrays = [
        da.from_array(Noise(i, (rows, columns), counter), CHUNK, name=False, meta=meta) for i in range(len(NAMES))
    ]
    layers = {name: (("y", "x"), array) for name, array in zip(NAMES, arrays, strict=True)}
    coords = {"y": -(np.arange(rows) + 0.5) * CELL, "x": (np.arange(columns) + 0.5) * CELL}
    return xr.Dataset(layers, coords).rio.write_crs("EPSG:6933")


def points_on(cube, n):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"x": rng.choice(cube.x, n), "y": rng.choice(cube.y, n), "soc": rng.gamma(3, 10, n)})


def light_model():
    """Trained on the north-west corner that all lazy cubes share."""
    cube = lazy_cube(CHUNK, CHUNK)
    return cube.dsm.fit(points_on(cube, 100), "soc", crs=cube.rio.crs, model=LIGHT, n_seeds=1, seeds=1)


@contextmanager
def cluster(workers=2):
    options = {"threads_per_worker": 1, "memory_limit": "2GB", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=workers, silence_logs=logging.ERROR, **options) as own, Client(own) as client:
        yield client


@contextmanager
def watching(pids):
    """Yields a dict that ends with the `seconds` passed, and the highest resident `GB` of any of the processes."""
    seen, stop, processes = {"GB": 0.0}, threading.Event(), list(map(psutil.Process, pids))

    def watch():
        while not stop.wait(0.02):
            seen["GB"] = max(seen["GB"], *(process.memory_info().rss / 1e9 for process in processes))

    watcher, start = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    try:
        yield seen
    finally:
        seen["seconds"] = time.perf_counter() - start
        stop.set()
        watcher.join()


def on_workers(cube, model, workers=2, **options):
    """Time and worker memory of a stored map, on a new cluster that has mapped one tile per worker."""
    with tempfile.TemporaryDirectory() as folder, cluster(workers) as client:
        cube.isel(y=slice(16), x=slice(64)).dsm.predict(
            model, store=f"{folder}/warm", tile_size=16, probe=False, **options
        )
        with watching(client.run(lambda: psutil.Process().pid).values()) as seen:
            cube.dsm.predict(model, store=f"{folder}/map", probe=False, **options)
    return seen | {"px/s": cube.x.size * cube.y.size / seen["seconds"]}


def larger_than_memory():
    model, results = light_model(), {}
    for name, (rows, columns) in {"27 GB": (6144, 6144), "2.7 GB": (1792, 2048)}.items():
        seen = on_workers(lazy_cube(rows, columns), model)
        results |= {f"{name}: worker GB": seen["GB"], f"{name}: px/s": seen["px/s"]}
    return results


def save_light_model(folder):
    light_model().save(folder)


def the_world():
    """The client also hosts the scheduler. It loads a model that another process trained."""
    world, results = lazy_cube(58_000, 160_000), {}
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(save_light_model, f"{folder}/model").result()
        model, store = xs.load_model(f"{folder}/model"), Path(folder, "map")

        def predict():
            with suppress(Exception):  # the cluster is shut down under it
                world.dsm.predict(model, store=store)

        with cluster() as client, watching([psutil.Process().pid]) as seen:
            mapper, start = threading.Thread(target=predict), time.perf_counter()
            mapper.start()
            while mapper.is_alive() and not any(store.glob("xsoilcnn_progress/tiles/c/*/*/*")):
                time.sleep(0.1)
            results["seconds to the first tile"] = time.perf_counter() - start if mapper.is_alive() else np.nan
            mapper.join(10)
            client.shutdown()
            mapper.join()
    start = time.perf_counter()
    part = world.dsm.predict(model, extent=(2e7, -7.25e6, 2.025e7, -7e6))
    results["extent: seconds to build"] = time.perf_counter() - start
    part.isel(x=slice(1), y=slice(1)).compute(scheduler="threads")
    results["extent: seconds to its first cell"] = time.perf_counter() - start
    return results | {"client and scheduler GB": seen["GB"]}


def scaling_and_storage():
    cube, model = continent_model(yardstick("network").SHAPES["deployed"][0], 2 * CHUNK)
    tiled = {name: (("y", "x"), np.tile(cube[name].values, (2, 4))) for name in cube}
    cube, bands = lazy_cube(4 * CHUNK, 8 * CHUNK).assign(tiled), ["ensemble_median"]
    with tempfile.TemporaryDirectory() as folder:
        cube.chunk(CHUNK).to_zarr(folder, consolidated=False)
        stored = xr.open_zarr(folder, consolidated=False, decode_coords="all")
        rates = [on_workers(stored, model, workers, bands=bands)["px/s"] for workers in (1, 2)]
    in_memory = cube.isel(y=slice(2 * CHUNK), x=slice(4 * CHUNK))
    with dask.config.set(scheduler="synchronous"):
        in_memory.isel(y=slice(16)).dsm.predict(model, bands=bands, probe=False).compute()
        with watching([psutil.Process().pid]) as seen:
            in_memory.dsm.predict(model, bands=bands, probe=False).compute()
    reference = 8 * CHUNK**2 / seen["seconds"]
    rates_by_name = {"in memory, one thread: px/s": reference, "Zarr, one worker: px/s": rates[0]}
    return rates_by_name | {"two workers over one": rates[1] / rates[0], "Zarr over memory": rates[0] / reference}


def patches():
    """25,000 points over a 12 GB cube, whose 15 × 15 patches are 4 GB."""
    with tempfile.TemporaryDirectory() as folder:
        cube = lazy_cube(16 * CHUNK, 16 * CHUNK, f"{folder}/reads")
        with watching([psutil.Process().pid]) as seen:
            cube.dsm.prepare(points_on(cube, 25_000), "soc", crs=cube.rio.crs, windows=15, store=f"{folder}/samples")
        return seen | {"reads per chunk": Path(folder, "reads").stat().st_size / 16**2}


MEASURES = {
    larger_than_memory: ["27 GB: worker GB", "2.7 GB: worker GB", "27 GB: px/s", "2.7 GB: px/s"],
    the_world: ["seconds to the first tile", "client and scheduler GB", "extent: seconds to build"],
    scaling_and_storage: ["two workers over one", "Zarr over memory"],
    patches: ["GB", "reads per chunk", "seconds"],
}


class Measured:
    param_names, timeout = ["measure"], 1800

    def track(self, results, measure):
        return results[measure]


class LargerThanMemory(Measured):
    params = MEASURES[larger_than_memory]

    def setup_cache(self):
        return larger_than_memory()


class World(Measured):
    params = MEASURES[the_world]

    def setup_cache(self):
        return the_world()


class ScalingAndStorage(Measured):
    params = MEASURES[scaling_and_storage]

    def setup_cache(self):
        return scaling_and_storage()


class Patches(Measured):
    params = MEASURES[patches]

    def setup_cache(self):
        return patches()


del Measured

if __name__ == "__main__":
    for benchmark in MEASURES:
        if benchmark.__name__ in sys.argv[1:]:
            print(benchmark.__name__, pd.Series(benchmark()).round(2).to_string(), sep="\n")
