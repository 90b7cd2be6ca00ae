"""Training and importance need nothing of their patches but what a `PatchSource` offers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import xsoilcnn as xs
from tests.helpers import TINY, fitted_model
from xsoilcnn._core.formats import digest
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.samples import patch_source
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.samples.patch_source import InMemoryPatches, PatchSource

FOLDS = xs.SpatialCV(k=2)


class PatchesAsBytes(PatchSource):
    """Holds no array, and decodes each patch when it is read, as a source on disk would."""

    def __init__(self, array):
        self._shape = array.shape
        self._records = [patch.tobytes() for patch in array]

    @property
    def shape(self):
        return self._shape

    def read(self, rows, window):
        content = bytearray().join(self._records[row] for row in np.arange(len(self))[rows])
        patches = np.frombuffer(content, np.float32).reshape(-1, *self.shape[1:])
        start = (self.window - window) // 2
        return patches[:, :, start : start + window, start : start + window].copy()

    def select_predictors(self, positions):
        return PatchesAsBytes(self.read(slice(None), self.window)[:, positions])


def use_patches_as_bytes(monkeypatch):
    monkeypatch.setattr("xsoilcnn.training.data.InMemoryPatches", PatchesAsBytes)
    monkeypatch.setattr("xsoilcnn.explain.loading.InMemoryPatches", PatchesAsBytes)


def test_a_source_without_an_array_gives_the_identical_model(monkeypatch, cube, points):
    samples = cube.assign(flat=cube.ndvi * 0 + 7).dsm.prepare(points, "soc", windows=(3, 7))

    def results():
        with pytest.warns(UserWarning, match="Dropped as constant at the training points: 'flat'"):
            run = samples.dsm.train(TINY, resampling=FOLDS, n_seeds=1)
            selection = samples.dsm.select_features(Ridge(), resampling=FOLDS, method="recursive", min_features=1)
        model = run.finalize(1)
        fitted = fitted_model(model)
        tables = [model.predictions, fitted.training, selection.tried, model.importance().table]
        return fitted.final.members[0].arrays, tables

    expected_weights, expected_tables = results()
    use_patches_as_bytes(monkeypatch)
    weights, tables = results()
    np.testing.assert_equal(weights, expected_weights)
    for table, expected in zip(tables, expected_tables, strict=True):
        pd.testing.assert_frame_equal(table, expected, check_exact=True)


def test_a_run_resumes_from_another_kind_of_source(monkeypatch, tmp_path, samples):
    options = {"resampling": FOLDS, "n_seeds": 1, "output_dir": tmp_path}
    first = samples.dsm.train(xs.RandomForest(3), **options)
    use_patches_as_bytes(monkeypatch)
    monkeypatch.setattr(xs.RandomForest, "fit", None)
    pd.testing.assert_frame_equal(samples.dsm.train(xs.RandomForest(3), **options).scores, first.scores)


@pytest.mark.parametrize("kind", [InMemoryPatches, PatchesAsBytes])
def test_the_digest_is_that_of_the_whole_array(monkeypatch, kind):
    monkeypatch.setattr(patch_source, "VALUES_PER_SLAB", 60)
    array = np.random.default_rng(0).normal(size=(7, 2, 3, 3)).astype(np.float32)
    array[2, 1] = -np.float32("nan")
    others = [np.arange(14.0).reshape(2, 7).T, np.arange(3, dtype=np.int16), np.empty(0), {"b": None, "a": [1.5]}]
    assert kind(array).digest(*others) == digest(array, *others)


@pytest.fixture
def array_and_patches(samples):
    loaded = Samples(samples)
    array = loaded.patches(loaded.predictors, 7)
    encoding = Encoding.fit(loaded.predictors, loaded.centres)
    return array, xs.Patches(array, loaded.places, np.arange(10, 20), encoding)


def test_patches_in_memory_are_encoded_without_a_copy(monkeypatch, array_and_patches):
    array, patches = array_and_patches
    encoded = []
    monkeypatch.setattr(Encoding, "encode", lambda self, raw, *_: encoded.append(raw))
    patches.take(np.arange(3), 3)
    assert encoded[0] is array
    assert patches.raw.shape == array.shape
    assert np.shares_memory(patches.raw, array)


def test_channels_can_be_selected_twice(array_and_patches):
    _, patches = array_and_patches
    selected = patches.with_means((3,)).keeping(np.array([1, 2, 4])).select_channels(np.array([2, 0]))
    np.testing.assert_array_equal(selected.take(slice(None), 3), patches.take(slice(None), 3)[..., [4, 1]])
    np.testing.assert_array_equal(selected.means((3,)), patches.means((3,))[:, [4, 1]])
