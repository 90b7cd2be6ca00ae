"""Small cubes, points and models for tests."""

import json
from dataclasses import replace

import dask
import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
import xarray as xr
from affine import Affine
from scipy.ndimage import gaussian_filter

import xsoilcnn as xs

UTM = "EPSG:32633"
WEST, NORTH, CELL = 500_000.0, 5_000_000.0, 100.0
STATISTICS = [f"ensemble_{name}" for name in ("median", "mean", "sd", "mad", "min", "max")]
TINY = xs.CNN(windows=(3, 7), conv_channels=(6,), embedding_dim=8, max_epochs=3)


def on_grid(layers, west=WEST, north=NORTH, cell=CELL, crs=UTM):
    rows, columns = np.shape(next(iter(layers.values())))
    coords = {"y": north - (np.arange(rows) + 0.5) * cell, "x": west + (np.arange(columns) + 0.5) * cell}
    return xr.Dataset({name: (("y", "x"), values) for name, values in layers.items()}, coords).rio.write_crs(crs)


def make_cube(rows=30, columns=37, seed=0, **placement):
    rng = np.random.default_rng(seed)
    fields = [gaussian_filter(rng.normal(size=(rows, columns)), 1.5).astype("float32") * 5 for _ in range(3)]
    geology = np.float32([10, 20, 70])[np.digitize(fields[2], [-0.4, 0.4])]
    cube = on_grid({"elevation": 400 + 80 * fields[0], "ndvi": 0.5 + 0.1 * fields[1], "geology": geology}, **placement)
    cube.geology.attrs["predictor_type"] = "categorical"
    return cube


def indexed_cube(rows=12, columns=15, **placement):
    """Cells that hold their own row and column, which exposes any flip or shift."""
    row, column = np.indices((rows, columns), dtype="float32")
    return on_grid({"row": row, "column": column}, **placement)


def points_at(x, y, crs=UTM, **columns):
    columns = columns or {"soc": np.arange(1.0, len(x) + 1)}
    return gpd.GeoDataFrame(columns, geometry=gpd.points_from_xy(x, y), crs=crs)


def points_in_cells(cube, rows, columns, **values):
    return points_at(cube.x.values[columns], cube.y.values[rows], cube.rio.crs, **values)


def every_cell(cube):
    rows, columns = np.indices((cube.y.size, cube.x.size)).reshape(2, -1)
    return points_in_cells(cube, rows, columns)


def make_points(cube, n=120, seed=1):
    rng = np.random.default_rng(seed)
    rows, columns = np.divmod(rng.choice(cube.x.size * cube.y.size, n, replace=False), cube.x.size)
    signal = 8 * (cube.ndvi.values[rows, columns] - 0.5) + 0.4 * (cube.geology.values[rows, columns] == 20)
    return points_in_cells(cube, rows, columns, soc=np.exp(2 + signal + rng.normal(0, 0.2, n)))


def quick_fit(cube, points, target="soc", **options):
    defaults = {"model": TINY, "resampling": xs.SpatialCV(k=2, test_frac=0), "n_seeds": 1, "seeds": 1}
    return cube.dsm.fit(points, target, **defaults | options)


def fitted_model(model):
    """What a `Model` holds. Tests reach it through here alone."""
    return model._fitted


def with_random_weights(model, seed=0):
    """The model with weights and batch statistics far from their initial values, so every term matters."""
    rng = np.random.default_rng(seed)

    def redraw(name, values):
        if values.dtype.kind != "f" or (name.startswith("context.") and "embed" not in name):
            return values
        if name.endswith("running_var") or (values.ndim == 1 and name.endswith("weight")):
            return rng.uniform(0.5, 1.5, values.shape).astype("float32")
        spread = 1.2 / np.sqrt(values[0].size) if values.ndim > 1 else 0.2
        return rng.normal(0, spread, values.shape).astype("float32")

    members = [
        replace(m, arrays={k: redraw(k, v) for k, v in m.arrays.items()}) for m in fitted_model(model).final.members
    ]
    return xs.Model(replace(fitted_model(model), final=replace(fitted_model(model).final, members=tuple(members))))


def write_tif(path, values, *, west=WEST, north=NORTH, cell=CELL, crs=UTM, names=None, scales=None, **profile):
    values = np.asarray(values)
    values = values[None] if values.ndim == 2 else values
    count, height, width = values.shape
    profile.setdefault("transform", Affine(cell, 0, west, 0, -cell, north))
    with rasterio.open(path, "w", "GTiff", width, height, count, crs, dtype=values.dtype, **profile) as raster:
        raster.write(values)
        if names:
            raster.descriptions = names
        if scales:
            raster.scales = scales
    return path


def forbid_computing():
    def scheduler(*args, **kwargs):
        raise AssertionError("Something was computed")

    return dask.config.set(scheduler=scheduler)


def assert_same_map(first, second, rtol=2e-5, atol=2e-5):
    assert list(first) == list(second)
    for band in first:
        np.testing.assert_allclose(first[band].values, second[band].values, rtol=rtol, atol=atol, err_msg=band)


def table_samples(x, y, crs=UTM, profile=None, predictors=("a",), **columns):
    table = pd.DataFrame({"x": x, "y": y, "soc": 1.0, "a": np.arange(len(x))} | columns)
    return xs.from_table(table, "soc", predictors, crs=crs, profile=profile)


def read_reference(shared, name):
    return json.loads((shared / "reference" / f"{name}.json").read_text())


def with_holes(cube, seed):
    rng = np.random.default_rng(seed)
    cube = cube.copy(deep=True)
    for layer in cube.values():
        layer.values[rng.random(layer.shape) < 0.03] = np.nan
    cube.ndvi[: rng.integers(12), : rng.integers(20)] = np.nan
    return cube


def assert_map_equals_patches(
    cube, model, bands=("ensemble_min", "ensemble_max", "pi90_upper", "di", "aoa"), **options
):
    maps = cube.dsm.predict(model, bands=bands, probe=False, **options).compute()
    samples = cube.dsm.prepare(every_cell(cube), "soc", windows=model.windows)
    at_cells = model.predict(samples, bands=bands)
    for band in bands:
        expected = np.full(maps[band].shape, np.nan)
        expected[samples.grid_row, samples.grid_column] = at_cells[band]
        np.testing.assert_allclose(maps[band].values, expected, rtol=2e-5, atol=2e-5)
    return maps
