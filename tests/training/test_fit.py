"""`fit` spells out the keywords of its three steps, and must keep up with them."""

import tarfile
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

import xsoilcnn as xs
from tests import stored
from tests.helpers import quick_fit
from xsoilcnn.api.fit import fit
from xsoilcnn.api.run import train
from xsoilcnn.samples.prepare import prepare
from xsoilcnn.training import workflow

# `fit` aims at one good map, also from samples that are prepared already.
DIFFERENT_DEFAULTS = {"points": None, "target": None, "windows": None, "model": "auto", "tune_length": 1}
# It chooses these by the cube and the model.
DIFFERENT_DEFAULTS |= {"resampling": None, "n_seeds": None, "seeds": None}
# What ``xs.Stack().digest`` gave while runs had format version 2.
DIGEST_OF_EARLY_STACK = "55358fe3d4ae866b"


def parameters_of(function):
    """All but the first, which is the cube, the samples or the run."""
    return dict(list(signature(function).parameters.items())[1:])


def test_fit_has_the_keywords_and_defaults_of_its_steps():
    of_steps = parameters_of(prepare) | parameters_of(train) | parameters_of(xs.Run.finalize)
    # It makes a single run, so there are no others to calibrate with.
    del of_steps["sources"]
    expected = {name: parameter.default for name, parameter in of_steps.items()} | DIFFERENT_DEFAULTS
    assert {name: parameter.default for name, parameter in parameters_of(fit).items()} == expected


def test_fit_passes_each_keyword_to_its_step(monkeypatch):
    received = {}

    def replace_step(name, result):
        def step(*arguments, **keywords):
            received[name] = (arguments[1:], keywords)
            return result

        monkeypatch.setattr(workflow, name, step)

    replace_step("prepare", xr.Dataset())
    replace_step("cross_validate", SimpleNamespace(grid={"cfg_001": None, "cfg_002": None}))
    replace_step("finalize", {"cfg_001": None})
    options = {name: f"the {name}" for name in parameters_of(fit)}
    options |= {"model": "rf", "seeds": [5], "tune_length": 2, "output_dir": None}
    xr.Dataset().dsm.fit(**options)

    def keywords_for(function):
        parameters = parameters_of(function).values()
        names = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
        return {name: options.get(name, {}) for name in names}

    assert received["prepare"] == (("the points", "the target"), keywords_for(prepare))
    assert received["cross_validate"] == (("rf",), keywords_for(train))
    assert received["finalize"] == (([5],), keywords_for(xs.Run.finalize))


@pytest.mark.parametrize(
    "keyword", [{"windows": 3}, {"target": "soc"}, {"edge": "strict"}, {"categorical": np.array(["a", "b"])}], ids=str
)
def test_prepared_samples_refuse_the_keywords_of_prepare(samples, keyword):
    with pytest.raises(TypeError, match="prepared already"):
        samples.dsm.fit(**keyword)


def test_derived_layers_count_towards_the_size_of_default_patches(monkeypatch, cube, points):
    monkeypatch.setattr(workflow, "MAX_PATCH_VALUES", len(points) * 3 * 9**2)
    forest = xs.ContextForest(2)
    assert quick_fit(cube, points, model=forest).windows[-1] == 9
    assert quick_fit(cube, points, model=forest, derived=iter([xs.Slope("elevation")])).windows[-1] == 7


def test_a_misspelled_keyword_is_named(cube, points):
    with pytest.raises(TypeError, match="unexpected keyword argument 'transfrom'"):
        cube.dsm.fit(points, "soc", transfrom="log")


def test_fit_matches_its_folds_to_a_cube_and_says_so(cube, points):
    options = {"model": xs.RandomForest(2), "n_seeds": 1, "seeds": 1}
    model = cube.dsm.fit(points, "soc", windows=1, **options)
    samples = cube.dsm.prepare(points, "soc", windows=1)
    plan = xs.MatchedCV(cube, test_frac=0).plan(samples)
    for fold, (_, validation) in enumerate(plan.folds):
        assert set(model.predictions.query(f"fold == {fold}").index) == set(plan.ids[validation])
    assert len(model.predictions) == len(points)
    assert "the scores speak for places" in repr(model)
    assert "the scores speak for unsampled blocks" in repr(samples.dsm.fit(**options))


@pytest.fixture
def choices_of_fit(monkeypatch, cube, points):
    """Calls `fit` without training, and returns the model, folds and seeds that it chose."""
    chosen = SimpleNamespace()

    def cross_validate(samples, model, *, resampling, n_seeds, **options):
        vars(chosen).update(model=model, resampling=resampling, n_seeds=n_seeds)

    def finalize(store, seeds, **options):
        chosen.seeds = len(seeds)
        return {}

    monkeypatch.setattr(workflow, "cross_validate", cross_validate)
    monkeypatch.setattr(workflow, "ChoiceStore", lambda search: None)
    monkeypatch.setattr(workflow, "finalize", finalize)

    def choices(**options):
        cube.dsm.fit(points, "soc", windows=3, select=[], **options)
        return chosen

    return choices


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, (1, 3)), ({"model": "rf"}, (3, 10)), ({"model": ["auto", "cnn"]}, (3, 10)), ({"n_seeds": 2}, (2, 3))],
    ids=str,
)
def test_default_seeds_follow_the_family(choices_of_fit, options, expected):
    chosen = choices_of_fit(**options)
    assert (chosen.n_seeds, chosen.seeds) == expected


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_early_run_keeps_the_defaults_of_its_time(choices_of_fit, tmp_path, version):
    with tarfile.open(Path(stored.__file__).parent / version / "run.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    [record] = tmp_path.rglob("run.json")
    chosen = choices_of_fit(output_dir=record.parent)
    assert (chosen.resampling, chosen.n_seeds, chosen.seeds) == (xs.SpatialCV(test_frac=0), 3, 10)
    assert chosen.model.digest == DIGEST_OF_EARLY_STACK


def test_a_new_run_resumes_with_the_new_defaults(monkeypatch, cube, points, tmp_path):
    options = {"model": xs.RandomForest(2), "windows": 1, "n_seeds": 1, "seeds": 1, "output_dir": tmp_path}
    first = cube.dsm.fit(points, "soc", **options)
    monkeypatch.setattr(xs.RandomForest, "fit", lambda *arguments: pytest.fail("A unit was trained again"))
    again = cube.dsm.fit(points, "soc", **options)
    assert again.predictions.equals(first.predictions)
    assert "kNNDM" in repr(again)
