"""Write the fixtures of the current formats: ``python tests/stored/make.py [folder]``.

Each archive holds stored things with the values expected of them. A released folder is never written again.
"""

import json
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import dask
import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from zarr.storage import LocalStore

import xsoilcnn as xs
from xsoilcnn._core.formats import VERSIONS

SMALL = {"conv_channels": (3, 3), "embedding_dim": 4, "max_epochs": 3}
PLACE = {"x": "x", "y": "y", "crs": "EPSG:4326"}
STATISTICS = [f"ensemble_{name}" for name in ("median", "mean", "sd", "mad", "min", "max")]
BANDS = [*STATISTICS, "pi90_lower", "pi90_upper", "pi80_cv_level_di_upper", "pi80_cv_plus_constant_lower", "di", "aoa"]
BANDS += ["q05", "q50", "prediction_sd", "above_5p5"]


class FullDisk(LocalStore):
    """A store that runs out of space after two tiles."""

    async def set(self, key, value):
        if "progress/" in key and "/c/" in key and len(list(self.root.glob("*progress/*/c/*/*/*"))) >= 2:
            raise OSError("No space left on device")
        await super().set(key, value)


def inputs():
    """Return the cube and the points that everything is made from."""
    cube, profiles = xs.example_landscape(16, 90)
    cube = cube[["elevation", "ndvi", "clay", "geology"]].compute()
    cube.ndvi[:8, :8] = np.nan
    # Its Zarr array needs another name.
    cube["silt|0_5cm"] = (60 - cube.clay).where(cube.elevation > 0) ** 0.5
    x = profiles.geometry.x
    y = profiles.geometry.y
    soc = profiles.soc_stock
    # A trend that no predictor holds gives the stack something to krige.
    soc = soc * np.exp(np.sin((x - x.min()) / np.ptp(x) * 5) + np.cos((y - y.min()) / np.ptp(y) * 5))
    clay = 10 + 30 * soc.rank(pct=True)
    columns = {"soc": soc, "ph": 8 - np.log(soc) / 2, "clay_share": clay, "silt": 35 - clay / 2, "sand": 65 - clay / 2}
    return cube, pd.DataFrame({"x": x, "y": y, "pit": [f"pit {i}" for i in range(len(x))], **columns})


def models(cube, points):
    """Return fitted models by name, which between them use every part of the model format."""

    def fit(model, target="soc", table=points, **options):
        usual = {"resampling": xs.SpatialCV(k=2, test_frac=0), "n_seeds": 1, "seeds": 2, "transform": "log"}
        return cube.dsm.fit(table, target, model=model, windows=(3, 5), **PLACE, **usual | options)

    small = {f"cnn__{name}": value for name, value in SMALL.items()}
    layers = pd.concat([points.assign(top=0, bottom=5), points.assign(top=5, bottom=15, soc=points.soc / 2)])
    reserve = xs.RandomCV(k=2, test_frac=0.1, calibration_frac=0.2)
    parts = ["clay_share", "silt", "sand"]
    return {
        "stack": fit(xs.Stack().changed(small | {"forest__n_estimators": 3, "max_channels": 5})),
        "cnn": fit(
            xs.CNN(use_se_block=True, **SMALL), resampling=reserve, seeds=1, percentage="clay", transform="log1p"
        ),
        "mlp": fit(xs.MLP(hidden=(4,), max_epochs=3), ["soc", "ph"], layers.reset_index(drop=True), profile="pit"),
        "rf": fit(xs.RandomForest(3), "ph", transform=None, clamp=(0, 14), na_below={"elevation": -100}),
        "context_forest": fit(xs.ContextForest(3), parts, transform=None, composition=parts),
        "sklearn": fit(make_pipeline(StandardScaler(), Ridge())),
        "derived": fit(
            xs.ContextForest(3), derived=[xs.WindowMean("ndvi", 7), xs.Slope("elevation")], na_below={"ndvi": -1}
        ),
    }


def write(root):
    """Write one folder for each archive under `root`, and return the folders by name."""
    folders = {name: root / name for name in ("inputs", "samples", "run", "models", "stores", "zones")}
    for folder in folders.values():
        folder.mkdir()
    cube, points = inputs()
    cube.to_netcdf(root / "inputs/cube.nc")
    points.to_parquet(root / "inputs/points.parquet")

    options = {"windows": (3, 5), "transform": "log1p", "units": "t/ha", "profile": "pit", **PLACE}
    samples = cube.dsm.prepare(points, "soc", **options)
    samples.to_netcdf(root / "samples/samples.nc")
    samples.to_zarr(root / "samples/by_xarray.zarr")
    cube.dsm.prepare(points, "soc", store=root / "samples/prepared.zarr", **options)
    np.savez(root / "samples/expected.npz", patches=samples.patches, soc=samples.soc, dropped=samples.dsm.dropped.index)

    # test_fixtures.py repeats this call.
    configs = [xs.CNN(conv_channels=(3,), embedding_dim=4, max_epochs=2), xs.RandomForest(3)]
    run = samples.dsm.train(configs, resampling=xs.SpatialCV(k=2), n_seeds=1, output_dir=root / "run/run")
    run.finalize(1, select="cfg_001").predictions.to_parquet(root / "run/predictions.parquet")
    run.scores.to_parquet(root / "run/scores.parquet")
    shutil.rmtree(root / "run/run/cfg_001")  # the report's picture is large, and nothing reads it back

    fitted = models(cube, points)
    assert all(any(member.info["kriging_weight"]) for member in fitted["stack"]._fitted.final.members)
    for name, model in fitted.items():
        model.save(root / "models" / name)
        extra = {"stack": ["smeared_mean"], "cnn": ["smeared_mean_total", "pi50_split_constant_upper"]}.get(name, [])
        cube.dsm.predict(model, bands=[*BANDS, *extra]).to_netcdf(root / f"models/{name}.nc")
        model.predictions.to_parquet(root / f"models/{name}.parquet")
        (root / f"models/{name}.json").write_text(json.dumps(model.config.parameters(), default=str))

    request = {"model": fitted["stack"], "bands": ["ensemble_median", "pi90_upper", "aoa"], "tile_size": 8}
    cube.dsm.predict(store=root / "stores/map.zarr", **request)
    cube.dsm.convert(root / "stores/cube.zarr", chunks=8)
    with suppress(OSError):
        cube.dsm.predict(store=FullDisk(root / "stores/unfinished_map.zarr"), **request)
    with suppress(OSError):
        cube.dsm.convert(FullDisk(root / "stores/unfinished_cube.zarr"), chunks=8)

    variables = ["elevation", "ndvi", "clay"]
    zones = xs.soil_zones(cube, variables=variables, log="clay", pca=0.99, n_components=3, families=["EEE", "VVV"])
    zones.save(root / "zones/zones.zip")
    cube.dsm.zones(zones).to_netcdf(root / "zones/expected.nc")
    zones.classification.to_parquet(root / "zones/classification.parquet")
    return folders


def main(target):
    if target.exists():
        sys.exit(f"{target} exists, and later releases must open it as it is. Raise a format's version instead.")
    with tempfile.TemporaryDirectory() as scratch, dask.config.set(scheduler="synchronous"):
        warnings.filterwarnings("ignore", "Consolidated metadata")
        for name, folder in write(Path(scratch)).items():
            shutil.make_archive(str(target / name), "xztar", folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / f"v{max(VERSIONS.values())}")
