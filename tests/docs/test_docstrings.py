"""Every public callable has a numpydoc docstring with all its parameters and what it returns."""

import inspect
from functools import cached_property

import pytest
import xarray as xr
from numpydoc.docscrape import get_doc_object
from numpydoc.validate import validate

import xsoilcnn as xs

# numpydoc's checks of content: a docstring, a summary, known sections in order, parameters, and results.
CHECKS = {"GL06", "GL07", "GL08", "SS01", "SS03", "SS06", "PR01", "PR02", "PR03", "PR04", "PR07", "PR10"}
CHECKS |= {"RT01", "RT03", "YD01"}
# Users are handed these and never build them, so they list attributes and no parameters.
RESULT_CLASSES = {
    "AleImportance", "BlockSweep", "Choice", "ContextImportance", "Correlogram", "DSMAccessor", "Distances",
    "Estimate", "FeatureSelection", "FoldPlan", "Importance", "ImportanceComparison", "Inspector", "Interval",
    "IntervalCheck", "Model", "Optimism", "Patches", "Recipe", "Run", "ShapImportance", "SoilZones", "Tile",
    "Validation", "Variogram",
}  # fmt: skip
WITH_EXAMPLES = [
    "Applicability", "CNN", "Conformal", "KNNDM", "Learner", "MixtureSearch", "Model.importance", "Model.predict",
    "Run.finalize", "SpatialCV", "Stack", "carbon_stock", "dsm.aoa", "dsm.fit", "dsm.predict", "dsm.prepare",
    "dsm.select_features", "dsm.to_cog", "dsm.totals", "dsm.train", "from_table", "harmonize_depths", "load_model",
    "open_predictors", "profile_stocks", "soil_zones",
]  # fmt: skip


def members_of(cls):
    """The public methods and properties that the package defines for a class."""
    for name in dir(cls):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        if name.startswith("_") or not owner.__module__.startswith("xsoilcnn"):
            continue
        member = getattr(cls, name)
        if isinstance(member, cached_property):
            member = property(member.func)
        if not (inspect.isroutine(member) or isinstance(member, property)):
            continue
        # An override without a docstring shows that of the method it overrides.
        if member.__doc__ is None and any(hasattr(base, name) for base in owner.__mro__[1:]):
            continue
        yield f"{owner.__name__}.{name}", member


def public_surface():
    surface = {}
    for module in (xs, xs.metrics, xs.soilgrids):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value):
                surface[name] = value
            if inspect.isclass(value):
                surface.update(members_of(value))
    # Bound, the accessor's methods have the signatures that users call.
    for name, member in members_of(xs.DSMAccessor):
        method = name.removeprefix("DSMAccessor.")
        if not isinstance(member, property):
            del surface[name]
            if method not in xs.__all__:
                surface[f"dsm.{method}"] = getattr(xr.Dataset().dsm, method)
    return surface


SURFACE = public_surface()


def label(name):
    defined = getattr(SURFACE[name], "fget", SURFACE[name])
    return f"{defined.__module__.removeprefix('xsoilcnn.')}:{name}"


@pytest.mark.filterwarnings("ignore:Unknown section")
@pytest.mark.parametrize("name", SURFACE, ids=label)
def test_numpydoc_finds_nothing_missing(name):
    checks = CHECKS
    if name in RESULT_CLASSES:
        checks = checks - {"PR01"}
    if isinstance(SURFACE[name], property):
        checks = checks - {"RT01"}
    errors = validate(get_doc_object(SURFACE[name]))["errors"]
    assert [f"{code}: {message}" for code, message in errors if code in checks] == []


@pytest.mark.parametrize("name", WITH_EXAMPLES, ids=label)
def test_the_main_calls_have_an_example(name):
    assert ">>> " in SURFACE[name].__doc__
