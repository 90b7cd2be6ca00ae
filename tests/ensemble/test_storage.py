import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import xsoilcnn as xs
from tests.helpers import TINY, fitted_model, quick_fit, with_random_weights


@pytest.fixture
def saved(tmp_path, model):
    model.save(tmp_path / "model")
    return tmp_path / "model"


def test_a_loaded_model_gives_the_same_map(tmp_path, cube, points):
    points = points.assign(ph=points.soc**0.1).set_axis([f"pit {i}" for i in range(120)])
    config = replace(TINY, embed_pool="flatten", dropout={"gate": 0.2})
    options = {"percentage": "ndvi", "na_below": {"elevation": 250}, "resampling": xs.RandomCV(k=2)}
    model = quick_fit(cube, points, ["soc", "ph"], model=config, transform="log", seeds=2, **options)
    model.save(tmp_path / "new" / "model")
    loaded = xs.load_model(tmp_path / "new" / "model")
    xr.testing.assert_identical(cube.dsm.predict(loaded).compute(), cube.dsm.predict(model).compute())
    pd.testing.assert_frame_equal(loaded.predictions, model.predictions)
    assert (loaded.config, repr(loaded)) == (model.config, repr(model))


def test_saving_destroys_nothing_unasked(tmp_path, model, saved):
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.save(saved)
    model.save(saved, overwrite=True)
    (saved / "notes.txt").write_text("mine")
    for path in (saved, saved / "notes.txt"):
        with pytest.raises(FileExistsError, match="other than a model"):
            model.save(path, overwrite=True)
    assert (saved / "notes.txt").read_text() == "mine"
    assert list(tmp_path.iterdir()) == [saved]


def test_a_failed_save_leaves_the_earlier_model(monkeypatch, tmp_path, model, saved):
    write_bytes = Path.write_bytes
    other = with_random_weights(model)

    def disk_full(path, content):
        if content.startswith(b"PAR1"):
            raise OSError("No space left on device")
        write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", disk_full)
    with pytest.raises(OSError, match="No space"):
        other.save(saved, overwrite=True)
    np.testing.assert_equal(*(fitted_model(m).final.members[0].arrays for m in (xs.load_model(saved), model)))
    monkeypatch.undo()
    other.save(saved, overwrite=True)
    assert len(list(saved.iterdir())) == 7


@pytest.mark.parametrize("name", ["manifest.json", "model.json", "arrays.safetensors", "out_of_fold.parquet"])
def test_a_truncated_file_is_named(saved, name):
    (file,) = saved.glob(f"*{name}")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name} of the model.*cut short"):
        xs.load_model(saved)


def test_newer_and_missing_models(tmp_path, saved):
    manifest = json.loads((saved / "manifest.json").read_text())
    (saved / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        xs.load_model(saved)
    with pytest.raises(FileNotFoundError, match="No model at"):
        xs.load_model(tmp_path)
