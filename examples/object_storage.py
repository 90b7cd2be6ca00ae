"""Keep every step in an S3 bucket. If it is cut short, run it again: finished units and tiles are kept.

    python examples/object_storage.py s3://BUCKET/PREFIX [ENDPOINT_URL]

It needs the extra ``s3``. Credentials come from the environment, such as AWS_PROFILE or AWS_ACCESS_KEY_ID.
"""

import sys

import xsoilcnn as xs

root = sys.argv[1].rstrip("/")
remote = {"storage_options": {"endpoint_url": sys.argv[2]} if sys.argv[2:] else None}

# A stand-in for your own covariates: a folder of cloud-optimised GeoTIFFs.
landscape = xs.example_landscape()
landscape.cube.dsm.to_cog(f"{root}/predictors", overwrite=True, **remote)

# Only the parts under the profiles are read.
cube = xs.open_predictors(f"{root}/predictors/", categorical=["geology"], **remote)
samples = cube.dsm.prepare(landscape.profiles, "soc_stock", windows=(3, 9), transform="log", units="t ha-1")

run = samples.dsm.train("context_forest", tune_length=2, n_seeds=1, output_dir=f"{root}/run", **remote)
run.finalize(seeds=2).save(f"{root}/model", overwrite=True, **remote)

# From here on it could be another machine, or a cluster.
model = xs.load_model(f"{root}/model", **remote)
maps = cube.dsm.predict(model, store=f"{root}/soc_stock.zarr", **remote)
print(*maps.dsm.to_cog(f"{root}/maps", overwrite=True, **remote), sep="\n")
