"""Damaged, newer and mistaken files give a clear error, and never wrong values. The fixtures serve as material."""

import hashlib
import json
import pickle
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import skops.io
import xarray as xr
import zarr
from sklearn.ensemble import BaggingRegressor, GradientBoostingRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import xsoilcnn as xs
from tests.helpers import assert_same_map, make_cube, make_points
from tests.stored.test_fixtures import STORED_VERSIONS, unpack
from xsoilcnn._core.formats import digest, dump_record
from xsoilcnn._core.storage import Location
from xsoilcnn._core.zarr_chunks import CheckedStore
from xsoilcnn.learners.foreign_estimators import dump_estimators, load_estimators

DAMAGED = r"cut short or altered(.|\n)*Restore it"
BANDS = ["ensemble_median", "pi90_upper", "aoa"]


@pytest.fixture
def old(tmp_path):
    return unpack(STORED_VERSIONS[-1], tmp_path)


def spoiled(file, delete=True):
    """Leave `file` in each damaged state in turn, and then whole."""
    content = file.read_bytes()
    middle = len(content) * 2 // 3
    for other in (content[:-5], b"", content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]):
        file.write_bytes(other)
        yield
    if delete:
        file.unlink()
        yield
    file.write_bytes(content)


def altered(text):
    """A record with a value changed, with each key missing, cut short, and from a later release."""
    record = json.loads(text)
    yield json.dumps(record | {list(record)[-2]: 0}), DAMAGED
    yield from ((json.dumps({k: v for k, v in record.items() if k != key}), DAMAGED) for key in record)
    yield text[:-1], DAMAGED
    yield json.dumps(record | {"format_version": 99}), "format version 99.*Upgrade xsoilcnn"
    yield dump_record("zones", {}), "has the format 'xsoilcnn zones'"


def replace_part(folder, name, content):
    """As a faulty tool might, with the checksums made to fit."""
    digests = json.loads((folder / "manifest.json").read_text())["sha256"] | {name: hashlib.sha256(content).hexdigest()}
    (folder / f"{digests[name][:8]}-{name}").write_bytes(content)
    (folder / "manifest.json").write_text(dump_record("model", {"sha256": digests}))


def resume(old, forest=xs.RandomForest):
    configs = [xs.CNN(conv_channels=(3,), embedding_dim=4, max_epochs=2), forest(3)]
    samples = xr.load_dataset(old / "samples/samples.nc")
    return samples.dsm.train(configs, resampling=xs.SpatialCV(k=2), n_seeds=1, output_dir=old / "run/run")


def test_every_file_of_a_model(old):
    for file in (old / "models/sklearn").iterdir():
        for _ in spoiled(file, delete=file.name != "manifest.json"):
            with pytest.raises(ValueError, match=f"{file.name} of the model.*{DAMAGED}"):
                xs.load_model(file.parent)


def test_a_model_that_lacks_a_key(old):
    (file,) = (old / "models/stack").glob("*model.json")
    settings = json.loads(file.read_text())
    for key in settings:
        replace_part(file.parent, "model.json", json.dumps({k: v for k, v in settings.items() if k != key}).encode())
        with pytest.raises(ValueError, match=f"altered.*'{key}'.*Restore it"):
            xs.load_model(file.parent)


@pytest.mark.parametrize("name", ["models/rf/manifest.json", "run/run/run.json", "run/run/selection.json"])
def test_records_in_files(old, name):
    for text, message in altered((old / name).read_text()):
        (old / name).write_text(text)
        with pytest.raises(ValueError, match=message):
            xs.load_model(old / "models/rf") if "models" in name else resume(old)


@pytest.mark.parametrize(
    ("name", "attribute", "opener"),
    [
        ("stores/map.zarr", "xsoilcnn_store", xs.open_map),
        ("stores/cube.zarr", "xsoilcnn_store", xs.open_predictors),
        ("samples/prepared.zarr", "xsoilcnn_recipe", xs.open_samples),
    ],
)
def test_records_in_stores(old, name, attribute, opener):
    attrs = zarr.open_group(old / name).attrs
    for text, message in altered(attrs[attribute]):
        attrs[attribute] = text
        with pytest.raises(ValueError, match=message):
            opener(old / name)


@pytest.mark.parametrize(
    ("name", "chunks", "opener"),
    [
        ("stores/map.zarr", ["aoa/c/0/1", "x/c/0", "spatial_ref/c"], xs.open_map),
        ("stores/cube.zarr", ["clay/c/1/1", "ndvi/c/0/0"], xs.open_predictors),
        ("samples/prepared.zarr", ["patches/c/0/0/0/0", "soc/c/0", "grid_row/c/0", "pit/c/0"], xs.open_samples),
    ],
)
def test_chunks_and_arrays(old, name, chunks, opener):
    for chunk in chunks:
        for _ in spoiled(old / name / chunk):
            with pytest.raises(ValueError, match=DAMAGED):
                opener(old / name).compute()
    array = old / name / chunks[0].partition("/")[0]
    (array / "zarr.json").write_text("{")
    with pytest.raises(ValueError, match=DAMAGED):
        opener(old / name)
    shutil.rmtree(array)
    with pytest.raises(ValueError, match=f"The array {array.name} .*{DAMAGED}"):
        opener(old / name)


@pytest.mark.parametrize(
    "part",
    [
        "aoa/c/0/1",
        "x/c/0",
        "spatial_ref/c",
        "aoa/zarr.json",
        "y/zarr.json",
        "xsoilcnn_progress/tiles/c/0/0/1",
        "xsoilcnn_progress/tiles/zarr.json",
    ],
)
def test_repeating_the_call_repairs_a_map(old, part):
    cube = xs.open_predictors(old / "inputs/cube.nc")
    model = xs.load_model(old / "models/stack")
    store = old / "stores/map.zarr"
    expected = xs.open_map(store).compute()
    for spoil in (Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-3])):
        spoil(store / part)
        assert_same_map(cube.dsm.predict(model, bands=BANDS, store=store), expected, 1e-4, 1e-4)
        assert_same_map(xr.open_zarr(store)[BANDS], expected, 1e-4, 1e-4)


def test_repeating_the_call_repairs_a_cube(old):
    cube = xr.load_dataset(old / "inputs/cube.nc", decode_coords="all")
    (old / "stores/cube.zarr/clay/c/1/1").unlink()
    assert_same_map(cube.dsm.convert(old / "stores/cube.zarr", chunks=8), cube, 0, 0)


def test_a_lost_chunk_is_noticed_however_zarr_reads(old):
    from zarr.core.buffer import default_buffer_prototype

    (old / "stores/map.zarr/aoa/c/0/1").unlink()
    store = CheckedStore(Location(old / "stores/map.zarr"), {"aoa": "xsoilcnn_progress/tiles/c/0/{}/{}"}, False)
    if not hasattr(zarr.storage.LocalStore, "get_sync"):
        pytest.skip("This release of Zarr reads only asynchronously")
    assert store.get_sync("aoa/c/0/0", prototype=default_buffer_prototype()) is None
    with pytest.raises(ValueError, match=f"The chunk aoa/c/0/1.*{DAMAGED}"):
        store.get_sync("aoa/c/0/1", prototype=default_buffer_prototype())


@pytest.mark.parametrize("content", ["", "{", "[]", "{}", "\xff"])
def test_any_damaged_record_of_a_store_gives_its_result_or_names_the_store(old, content):
    openers = {
        "stores/map.zarr": xs.open_map,
        "stores/unfinished_map.zarr": partial(xs.open_map, partial=True),
        "stores/cube.zarr": xs.open_predictors,
        "samples/prepared.zarr": xs.open_samples,
    }
    for name, opener in openers.items():
        whole = opener(old / name).compute()
        for record in [
            *(old / name).glob("xsoilcnn_*/**/zarr.json"),
            old / name / "zarr.json",
            old / name / "x/zarr.json",
        ]:
            sound = record.read_bytes()
            record.write_text(content, "latin-1")
            try:
                xr.testing.assert_equal(opener(old / name), whole)
            except (ValueError, FileNotFoundError) as error:
                assert Path(name).name in str(error) and "JSONDecodeError" not in type(error).__name__, record
            record.write_bytes(sound)


def test_blank_tiles_take_no_chunks_in_any_direction_or_time(tmp_path):
    cube = make_cube(8, 8)[["ndvi"]].isel(y=slice(None, None, -1))
    cube["ndvi"] = cube.ndvi.expand_dims(time=np.array(["2020", "2021"], "M8[ns]")).copy()
    cube.ndvi[1, :4, 4:] = np.nan
    assert_same_map(cube.dsm.convert(tmp_path, chunks=4), cube, 0, 0)
    assert len(list(tmp_path.glob("ndvi/c/*/*/*"))) == 7
    (tmp_path / "ndvi/c/0/0/1").unlink()
    with pytest.raises(ValueError, match=DAMAGED):
        xs.open_map(tmp_path).compute()


def test_a_conversion_resumes_in_its_own_parts(monkeypatch, old):
    monkeypatch.setattr("xsoilcnn.cube.conversion.VALUES_PER_ROW", 1)
    cube = xr.load_dataset(old / "inputs/cube.nc", decode_coords="all")
    assert_same_map(cube.dsm.convert(old / "stores/unfinished_cube.zarr", chunks=8), cube, 0, 0)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_copies_by_xarray_open_as_predictors(old):
    whole = xr.open_zarr(old / "stores/cube.zarr")
    whole.drop_vars("clay").to_zarr(old / "copy.zarr")
    np.testing.assert_array_equal(xs.open_predictors(old / "copy.zarr").ndvi, whole.ndvi)


def test_samples_that_xarray_stored(old):
    cube = make_cube()
    samples = cube.dsm.prepare(make_points(cube), "soc", windows=3)
    file = old / "samples.nc"
    samples.to_netcdf(file)
    content = file.read_bytes()
    values = samples.soc.values.tobytes()
    file.write_bytes(content.replace(values, bytes(8) + values[8:]))
    with pytest.raises(RuntimeError, match="HDF error"):
        xr.load_dataset(file)
    with pytest.raises(ValueError, match="have lost 'grid_row'"):
        samples.drop_vars("grid_row").dsm.train("rf")
    with pytest.raises(ValueError, match=f"xsoilcnn_dropped.*{DAMAGED}"):
        samples.assign_attrs(xsoilcnn_dropped="[").dsm.train("rf")
    (old / "samples/by_xarray.zarr/patches/c/0/0/0/0").unlink()
    with pytest.raises(ValueError, match="files changed after they were prepared"):
        xr.open_zarr(old / "samples/by_xarray.zarr").dsm.train("rf")


def test_a_damaged_unit_is_trained_again(caplog, old):
    scores = resume(old).scores
    configs = json.loads((old / "run/run/run.json").read_text())["configs"]
    (name,) = (name for name, config in configs.items() if config["family"] == "rf")
    for count, _ in enumerate(spoiled(old / f"run/run/units/{name}-fold0-seed42.safetensors", delete=False), 1):
        np.testing.assert_allclose(resume(old).scores.rmse, scores.rmse, rtol=1e-5)
        assert caplog.text.count("trained again") == count


def test_a_run_resumes_after_its_family_gains_a_hyperparameter(old):
    @dataclass(frozen=True)
    class Later(xs.RandomForest):
        novelty: int = 0

        def fit(self, *arguments):
            pytest.fail("A unit was trained again")

    assert resume(old, Later).selection.configs == ("cfg_001",)


def test_digests_are_fixed_and_take_values_only():
    assert digest(np.int32([1, 2]), np.float32([np.nan])) == digest(np.int64([1, 2]), -np.array([np.nan], ">f4"))
    assert digest(np.zeros((2, 3))) != digest(np.zeros((3, 2)))
    assert digest({"b": 1, "a": None}) == hashlib.sha256(b'{"a": null, "b": 1}').hexdigest()


def test_a_zones_file(old):
    for _ in spoiled(old / "zones/zones.zip", delete=False):
        with pytest.raises(ValueError, match=DAMAGED):
            xs.load_zones(old / "zones/zones.zip")


def test_the_wrong_kind_of_thing(old):
    things = {
        xs.load_model: "models/rf",
        xs.load_zones: "zones/zones.zip",
        xs.open_map: "stores/map.zarr",
        xs.open_samples: "samples/prepared.zarr",
    }
    for opener, right_path in things.items():
        for other in {*things.values(), "run/run", "inputs/cube.nc", "nothing"} - {right_path}:
            with pytest.raises((FileNotFoundError, ValueError), match=r"No (model|zones|store|samples) |not a file of"):
                opener(old / other)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_loading_unpickles_nothing(monkeypatch, old):
    def refused(original):
        def guard(*arguments, **options):
            # numba keeps its compiled kernels as pickles, and reads them on their first use.
            if not sys._getframe(1).f_globals["__name__"].startswith("numba."):
                pytest.fail("Something was unpickled")
            return original(*arguments, **options)

        return guard

    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, refused(getattr(pickle, name)))
    models = [xs.load_model(file.parent) for file in old.glob("models/*/manifest.json")]
    assert len(models) >= 6
    assert xs.load_zones(old / "zones/zones.zip").n_zones == 3
    assert resume(old).chosen == "cfg_001"
    assert not [file for file in old.rglob("*") if file.is_file() and file.read_bytes()[:2] in (b"\x80\4", b"\x80\5")]


class Foreign:
    def __setstate__(self, state):
        pytest.fail("A foreign type was built")


def test_a_foreign_type_is_not_built(old):
    replace_part(old / "models/sklearn", "estimators.skops", skops.io.dumps({"unfitted": [Ridge(), Foreign()]}))
    with pytest.raises(ValueError, match=r"trusted=\['tests.stored.test_damage.Foreign'\]"):
        xs.load_model(old / "models/sklearn")


@pytest.mark.parametrize("field", [0, 1, 2], ids=["left", "right", "feature"])
@pytest.mark.parametrize(
    ("estimator", "tree_of"),
    [
        (make_pipeline(DecisionTreeRegressor()), lambda fitted: fitted[0].tree_),
        (BaggingRegressor(n_estimators=2, max_features=1), lambda fitted: fitted.estimators_[1].tree_),
        (GradientBoostingRegressor(n_estimators=2), lambda fitted: fitted.estimators_[1, 0].tree_),
        (HistGradientBoostingRegressor(max_iter=2), lambda fitted: fitted._predictors[1][0]),
    ],
)
def test_a_tree_with_indices_out_of_range(estimator, tree_of, field):
    table = np.random.default_rng(0).random((60, 2))
    tree = tree_of(estimator.fit(table, table.sum(axis=1)))
    loaded = load_estimators(dump_estimators([estimator]), (), "")
    np.testing.assert_array_equal(loaded[0].predict(table), estimator.predict(table))
    if hasattr(tree, "nodes"):
        tree.nodes[["left", "right", "feature_idx"][field]][0] = [0, 999, 2][field]
    else:
        [tree.children_left, tree.children_right, tree.feature][field][0] = [0, 999, 2][field]
    with pytest.raises(ValueError, match="indices are out of range"):
        load_estimators(dump_estimators([estimator]), (), "")
