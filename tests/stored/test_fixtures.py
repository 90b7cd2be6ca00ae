"""What earlier releases stored still opens whole. If a test here fails, migrate the format: keep the fixture."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import xsoilcnn as xs
from tests.helpers import assert_same_map, fitted_model
from xsoilcnn._core.formats import VERSIONS

FIXTURES = Path(__file__).parent
STORED_VERSIONS = sorted((folder.name for folder in FIXTURES.glob("v*")), key=lambda name: int(name[1:]))
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def unpack(version, folder):
    for archive in (FIXTURES / version).glob("*.tar.xz"):
        shutil.unpack_archive(archive, folder / archive.name.partition(".")[0], filter="data")
    return folder


@pytest.fixture(scope="module", params=STORED_VERSIONS)
def old(request, tmp_path_factory):
    return unpack(request.param, tmp_path_factory.mktemp("stored") / request.param)


@pytest.fixture
def cube(old):
    return xr.load_dataset(old / "inputs/cube.nc", decode_coords="all")


def test_the_current_version_has_fixtures():
    assert STORED_VERSIONS[-1] == f"v{max(VERSIONS.values())}", "Run python tests/stored/make.py"


@pytest.mark.parametrize(
    ("name", "opener"),
    [("samples.nc", xr.load_dataset), ("by_xarray.zarr", xr.open_zarr), ("prepared.zarr", xs.open_samples)],
)
def test_samples(old, name, opener):
    samples = opener(old / "samples" / name)
    with np.load(old / "samples/expected.npz") as expected:
        for part, values in {
            "patches": samples.patches,
            "soc": samples.soc,
            "dropped": samples.dsm.dropped.index,
        }.items():
            np.testing.assert_array_equal(values, expected[part])
    assert samples.pit.values.tolist() == [f"pit {i}" for i in samples["sample"].values]
    run = samples.dsm.train(xs.RandomForest(2), resampling=xs.RandomCV(k=2, test_frac=0), n_seeds=1)
    np.testing.assert_array_equal(run.predictions.observed, samples.soc)


def test_a_run_resumes_without_training(monkeypatch, old):
    for family in (xs.CNN, xs.RandomForest):
        monkeypatch.setattr(family, "fit", lambda *arguments: pytest.fail("A unit was trained again"))
    samples = xr.load_dataset(old / "samples/samples.nc")
    configs = [xs.CNN(conv_channels=(3,), embedding_dim=4, max_epochs=2), xs.RandomForest(3)]
    run = samples.dsm.train(configs, resampling=xs.SpatialCV(k=2), n_seeds=1, output_dir=old / "run/run")
    assert_holds(run.scores, old / "run/scores.parquet")
    assert (run.selection.configs, run.selection.rule) == (("cfg_001",), "manual")
    assert_holds(run.finalize(1).predictions, old / "run/predictions.parquet")


# scikit-learn promises nothing across its versions. A linear model, being plain arrays, tests our part of the file.
@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("family", ["stack", "cnn", "mlp", "rf", "context_forest", "sklearn", "derived"])
def test_models(old, cube, family):
    if family == "derived" and old.name in {"v1", "v2"}:
        pytest.skip("Derived layers came with format version 3")
    model = xs.load_model(old / "models" / family)
    expected = xr.load_dataset(old / f"models/{family}.nc")
    bands = [name for name in expected if name != "spatial_ref"]
    maps = cube.dsm.predict(model, bands=bands).compute()
    assert_same_map(maps[bands], expected[bands], **CLOSE)
    assert all(maps[dim].values.tolist() == expected[dim].values.tolist() for dim in expected.dims)
    assert_holds(model.predictions, old / f"models/{family}.parquet")
    if family != "sklearn":
        parameters = json.loads(json.dumps(model.config.parameters()))
        assert parameters | json.loads((old / f"models/{family}.json").read_text()) == parameters
    assert model.targets[0] in repr(model)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_maps_open_and_resume(old, cube):
    bands = ["ensemble_median", "pi90_upper", "aoa"]
    expected = xr.load_dataset(old / "models/stack.nc")[bands]
    maps = xs.open_map(old / "stores/map.zarr")
    assert_same_map(maps, expected, **CLOSE)
    assert maps.rio.crs == cube.rio.crs
    assert maps.dsm.smear(xs.load_model(old / "models/stack")).notnull().any()
    with pytest.raises(ValueError, match="made by another model"):
        maps.dsm.smear(xs.load_model(old / "models/sklearn"))
    assert xs.open_map(old / "stores/unfinished_map.zarr", partial=True).finished.mean() == 0.5
    for name in ("map.zarr", "unfinished_map.zarr"):
        resumed = cube.dsm.predict(xs.load_model(old / "models/stack"), bands=bands, store=old / "stores" / name)
        assert_same_map(resumed, expected, **CLOSE)


def test_cubes_open_and_resume(old, cube):
    opened = xs.open_predictors(old / "stores/cube.zarr")
    assert opened.geology.predictor_type == "categorical"
    for whole in (opened, cube.dsm.convert(old / "stores/unfinished_cube.zarr", chunks=8)):
        assert_same_map(whole[list(cube)], cube, 0, 0)


def test_zones(old, cube):
    zones = xs.load_zones(old / "zones/zones.zip")
    expected = xr.load_dataset(old / "zones/expected.nc")
    bands = ["zone", "uncertainty", "posterior"]
    assert_same_map(cube.dsm.zones(zones)[bands], expected[bands], **CLOSE)
    assert_holds(zones.classification, old / "zones/classification.parquet")


def assert_holds(table, file):
    """A later release may add columns."""
    expected = pd.read_parquet(file)
    pd.testing.assert_frame_equal(table[expected.columns], expected, check_dtype=False, check_index_type=False, **CLOSE)


def test_a_run_of_version_1_keeps_its_predictors_unclipped(tmp_path):
    """Its stored networks were trained on that scaling."""
    old = unpack("v1", tmp_path)
    samples = xr.load_dataset(old / "samples/samples.nc")
    configs = [xs.CNN(conv_channels=(3,), embedding_dim=4, max_epochs=2), xs.RandomForest(3)]
    run = samples.dsm.train(configs, resampling=xs.SpatialCV(k=2), n_seeds=1, output_dir=old / "run/run")
    assert not any(predictor.limits for predictor in fitted_model(run.finalize(1)).final.encoding.predictors)
