"""`fit` spells out the keywords of its three steps, and must keep up with them."""

from inspect import signature
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

import xsoilcnn as xs
from tests.helpers import quick_fit
from xsoilcnn.api.fit import fit
from xsoilcnn.api.run import train
from xsoilcnn.samples.prepare import prepare
from xsoilcnn.training import workflow

# `fit` aims at one good map, also from samples that are prepared already.
DIFFERENT_DEFAULTS = {"points": None, "target": None, "windows": None, "model": "auto", "tune_length": 1}
# It chooses these by the cube and the model.
DIFFERENT_DEFAULTS |= {"resampling": None, "n_seeds": None, "seeds": None}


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
