"""Tune a model and map it on a Dask cluster.

    python examples/pangeo.py [SCHEDULER_ADDRESS]

Without an address it starts a cluster on this machine. On a Pangeo hub, take the client from Dask Gateway instead,
and keep the stores where the workers reach them.
"""

import sys

import xarray as xr
from distributed import Client

import xsoilcnn as xs

if __name__ == "__main__":  # Local workers import this file again.
    client = Client(sys.argv[1]) if sys.argv[1:] else Client(n_workers=2, threads_per_worker=1)

    # Any georeferenced Dataset is a cube, however it was opened.
    landscape = xs.example_landscape()
    landscape.cube.dsm.convert("predictors.zarr", chunks=40)
    cube = xr.open_zarr("predictors.zarr", decode_coords="all")

    # Each configuration, fold and seed is a task. The folds match the distances that the map faces.
    samples = cube.dsm.prepare(landscape.profiles, "soc_stock", windows=(3, 9), transform="log", units="t ha-1")
    run = samples.dsm.train("cnn", resampling=xs.KNNDM(cube, k=3), tune_length=2, n_seeds=1)
    model = run.finalize(seeds=3)
    print(run, model, cube.dsm.estimate(model), sep="\n\n")

    # The map is one lazy graph. Persisted, its bands stay on the workers for whatever follows.
    maps = cube.dsm.predict(model).persist()
    print(f"{float(maps.aoa.mean()):.0%} of the map is in the area of applicability.")
    maps.to_zarr("soc_stock.zarr", consolidated=False)
    client.close()
