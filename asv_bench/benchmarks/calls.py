"""Every public call, on the example landscape and on ten times Macedonia's points and cells.

``python -m benchmarks.calls [small | large]`` prints the CPU time of each one's first call in a new process. The
stack gets one seed a fold and two final ones.
"""

import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import xsoilcnn as xs

SIZES = {"small": {}, "large": {"size": 750, "n_profiles": 39_000}}


def seconds_by_call(size):
    seconds = {}

    @contextmanager
    def timed(name):
        start = time.process_time()
        yield
        seconds[name] = time.process_time() - start
        print(f"{name:24} {seconds[name]:7.2f} s", flush=True)

    cube, profiles = xs.example_landscape(**SIZES[size])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cube.rio.to_raster(folder / "cube.tif", tiled=True)
        with timed("open_predictors"):
            cube = xs.open_predictors(folder / "cube.tif", categorical="geology")
        with timed("convert"):
            cube.dsm.convert(folder / "cube.zarr")
        with timed("prepare"):
            samples = cube.dsm.prepare(profiles, "soc_stock", windows=(3, 9, 31), transform="log").load()
        with timed("SpatialCV.plan"):
            plan = xs.SpatialCV(test_frac=0).plan(samples)
        with timed("KNNDM.plan"):
            xs.KNNDM(cube).plan(samples)
        with timed("geodist"):
            samples.dsm.geodist(cube, plan)
        with timed("select_features"):
            samples.dsm.select_features(xs.RandomForest(20, features="centre"), resampling=xs.SpatialCV(k=3))
        with timed("train"):
            run = samples.dsm.train("auto", resampling=plan, n_seeds=1)
        with timed("finalize"):
            model = run.finalize(2)
        with timed("repr and report"):
            repr(run), repr(model), model.report()
        with timed("check_intervals"):
            model.check_intervals()
        with timed("error_profile"):
            model.error_profile()
        with timed("save and load_model"):
            model.save(folder / "model")
            xs.load_model(folder / "model")
        with timed("Model.predict"):
            model.predict(samples)
        with timed("predict"):
            maps = cube.dsm.predict(model).compute()
        with timed("predict(store=)"):
            cube.dsm.predict(model, store=folder / "map.zarr")
        with timed("estimate"):
            cube.dsm.estimate(model)
        with timed("aoa(lpd=True)"):
            cube.dsm.aoa(model, lpd=True).compute()
        with timed("to_cog"):
            maps.dsm.to_cog(folder / "cogs")
        with timed("importance"):
            model.importance()
        with timed("zones"):
            cube.drop_vars("geology").dsm.zones().compute()
    return seconds


class Calls:
    params = list(SIZES)
    param_names = ["size"]
    timeout = 3600
    unit = "seconds"

    def track_all(self, size):
        return sum(seconds_by_call(size).values())


if __name__ == "__main__":
    for size in sys.argv[1:] or SIZES:
        seconds_by_call(size)
