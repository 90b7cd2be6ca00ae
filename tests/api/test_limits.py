"""The hard limits: as docs/limits.md states them, and refused before any heavy work."""

import pkgutil
import re
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest

import xsoilcnn as xs
from tests.helpers import forbid_computing, make_cube, on_grid, points_in_cells, quick_fit, table_samples


def test_the_manual_states_the_limits_of_the_code():
    manual = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    rows = re.findall(r"^\|[^|]+\| ([\d,]+)[^|]*\|[^|]+\| `([\w.]+)` \|$", manual, re.MULTILINE)
    assert len(rows) == manual.count("\n| ") - 1
    for stated, constant in rows:
        assert int(stated.replace(",", "")) == pkgutil.resolve_name(f"xsoilcnn.{constant}"), constant


def test_windows_and_snapping(cube, points):
    with forbid_computing():
        for too_wide in (lambda: cube.chunk().dsm.prepare(points, "soc", windows=131), lambda: xs.CNN(windows=131)):
            with pytest.raises(ValueError, match="limit of 129 cells.*coarsen"):
                too_wide()
    with pytest.raises(ValueError, match="limit is 64. Use a smaller radius"):
        cube.where(cube.x > cube.x[5]).dsm.prepare(points, "soc", windows=1, snap_metres=6500)


@pytest.mark.parametrize(("step", "message"), [(1, "classes in one chunk; the limit is 1024"), (0.5, "no class code")])
def test_a_measurement_declared_categorical_is_refused_at_its_first_chunk(step, message):
    read = []

    def heights(block):
        read.append(1)
        return np.arange(block.size, dtype="float32").reshape(block.shape) % 3000 * step

    lazy = da.zeros((51_200, 51_200), chunks=512).map_blocks(heights, meta=np.empty((0, 0), "float32"))
    cube = on_grid({"height": lazy})
    cells = np.arange(100, 51_200, 512)
    with dask.config.set(scheduler="synchronous"), pytest.raises(ValueError, match=message):
        cube.dsm.prepare(points_in_cells(cube, cells, cells), "soc", windows=3, categorical="height")
    assert len(read) == 1


def test_classes_at_the_points():
    table = pd.DataFrame({"x": np.arange(257.0), "y": 0.0, "soc": 1.0, "unit": np.arange(257)})
    options = {"crs": 32633, "categorical": ["unit"]}
    assert xs.from_table(table[:256], "soc", ["unit"], **options).sizes["sample"] == 256
    with pytest.raises(ValueError, match="257 classes.*limit is 256. Merge"):
        xs.from_table(table, "soc", ["unit"], **options)
    with pytest.raises(ValueError, match="257 classes.*limit is 256. Merge"):
        xs.Applicability(categorical="unit").fit(table[["unit"]])
    with pytest.raises(ValueError, match="16,777,216 or more"):
        xs.from_table(table[:2].assign(unit=[1, 2**24]), "soc", ["unit"], **options)


def test_searches(samples):
    wide = samples.isel(predictor=[0, 1] * 8)
    with forbid_computing():
        with pytest.raises(ValueError, match="limit is 15 predictors. Use method='forward'"):
            wide.dsm.select_features("rf", method="best_subset")
        grid = {"n_estimators": range(1, 1001), "min_samples_leaf": range(1, 1001)}
        for options in ({"param_grid": grid}, {"tune_length": 10_001}):
            with pytest.raises(ValueError, match="limit of 10,000. Give fewer"):
                samples.dsm.train("rf", **options)
        with pytest.raises(ValueError, match="limit is 5000. Use xs.KNNDM"):
            xs.NNDM(make_cube()).plan(table_samples(np.arange(5001.0), np.zeros(5001)))


@pytest.mark.parametrize("method", [xs.SHAP, xs.SAGE])
def test_exact_shapley_values(cube, points, method):
    wide = cube.assign({f"power{n}": cube.ndvi**n for n in range(2, 10)})
    model = quick_fit(wide, points, model=xs.RandomForest(1))
    with pytest.raises(ValueError, match="limit is 10 variables. Gather"):
        model.importance(method(estimator="exact"))


def test_mixtures():
    rows = np.random.default_rng(0).random((300, 257))
    with forbid_computing():
        with pytest.raises(ValueError, match="101 components are past the limit of 100"):
            xs.soil_zones(pd.DataFrame(rows[:, :2]), n_components=range(1, 10**12))
        with pytest.raises(ValueError, match="257 features is past the limit of 256"):
            xs.MixtureSearch().fit(rows)
