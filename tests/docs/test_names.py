"""Every name and keyword that docs/names.md offers to an R user exists."""

import ast
import inspect
import re
import sys
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.linear_model import Ridge

import xsoilcnn as xs
from tests.helpers import make_cube, make_points
from xsoilcnn.explain.methods import METHODS

PAGE = Path(__file__).parents[2] / "docs" / "names.md"


def our_cells(text):
    """(section, cell) for each row of a table that has a column "Ours"."""
    section, column = None, None
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if not line.startswith("|"):
            section, column = line[3:] if line.startswith("## ") else section, None
        elif "Ours" in cells:
            column = cells.index("Ours")
        elif column is not None and not line.startswith("|-"):
            yield section, cells[column]


@pytest.fixture(scope="module")
def objects():
    """What the page's names stand for."""
    cube = make_cube()
    samples = cube.dsm.prepare(make_points(cube, 200), "soc", windows=1, transform="log")
    plan = xs.SpatialCV(k=2, calibration_frac=0.2).plan(samples)
    run = samples.dsm.train(Ridge(), resampling=plan, n_seeds=1)
    model = run.finalize(1)
    table = pd.DataFrame({"zinc": np.random.default_rng(0).normal(size=40)})
    return {
        "xs": xs,
        "xr": xr,
        "dask": dask,
        "cube": cube,
        "samples": samples,
        "plan": plan,
        "run": run,
        "model": model,
        "maps": cube.dsm.predict(model),
        "selection": samples.dsm.select_features(Ridge(), resampling=plan),
        "zones": xs.soil_zones(table, n_components=1),
    }


def result_type(function):
    """The class that a call gives, or None if its annotation names none."""
    if inspect.isclass(function):
        return function
    found = inspect.signature(function).return_annotation
    if isinstance(found, str):
        found = getattr(sys.modules[function.__module__], found, None)
    return found if inspect.isclass(found) else None


def keywords_of(function, literals):
    """The keywords that `function` takes itself or passes on."""
    takers = [function]
    if function.__name__ == "importance":
        takers.append(type(METHODS[literals[0] if literals else "permutation"]))
    elif function.__name__ == "error_profile":
        takers.append(xs.ErrorProfile)
    elif function is dask.config.set:
        return {"num_workers"}  # It takes any key. test_source_features.py shows that this one works.
    parameters = [p for taker in takers for p in inspect.signature(taker).parameters.values()]
    return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def resolve(node, objects):
    """The object that `node` names or, for a call, the class of its result. Raises if any part does not exist."""
    if isinstance(node, ast.Name):
        return objects[node.id]
    if isinstance(node, ast.Attribute):
        return getattr(resolve(node.value, objects), node.attr)
    function = resolve(node.func, objects)
    literals = [argument.value for argument in node.args if isinstance(argument, ast.Constant)]
    keywords = {keyword.arg: keyword.value for keyword in node.keywords}
    if unknown := set(keywords) - keywords_of(function, literals):
        raise TypeError(f"{function.__name__} takes no {sorted(unknown)}")
    if function.__name__ in ("train", "select_features") and set(literals) - set(xs.list_models()):
        raise ValueError(f"No model is called {literals[0]}")
    if isinstance(keywords.get("bands"), ast.List):
        function(objects["model"], bands=ast.literal_eval(keywords["bands"]))
    for argument in [*node.args, *keywords.values()]:
        if isinstance(argument, ast.Call | ast.Attribute):
            resolve(argument, objects)
    return result_type(function)


def faults(text, objects):
    found = []
    for _, cell in our_cells(text):
        for code in re.findall(r"`([^`]+)`", cell) or [cell]:
            try:
                resolve(ast.parse(re.sub(r"=(?=[,)])", "=...", code), mode="eval").body, objects)
            except (AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
                found.append(f"{code}: {error!r}")
    return found


def test_every_name_on_the_page_resolves(objects):
    text = PAGE.read_text(encoding="utf-8")
    rows = pd.Series([section for section, _ in our_cells(text)]).value_counts()
    assert set(rows.index) == {"soilcnn", "CAST", "soil_classification"}
    assert rows.min() > 15
    assert faults(text, objects) == []


@pytest.mark.parametrize(
    "cell",
    [
        "`xs.spatial_cv()`",
        "`xs.SpatialCV(folds=)`",
        "`run.scores`, `run.by_config`",
        "`fit.summary`",
        "`zones.classification.cluster`",
        "`cube.dsm.prepare(subsample=xs.Subsample(share=))`",
        "`xs.Conformal().fit(observed, predicted).calibrate(alpha=)`",
        "`model.importance().draw()`",
        '`model.importance("ale", within=)`',
        '`model.importance("lime")`',
        '`samples.dsm.train("xgbTree")`',
        '`cube.dsm.predict(model, bands=["ensemble_mode"])`',
        "see the manual",
    ],
)
def test_a_name_that_does_not_resolve_is_caught(objects, cell):
    assert len(faults(f"| Theirs | Ours |\n|---|---|\n| `a` | {cell} |\n| `b` | `run.plan` |", objects)) == 1
