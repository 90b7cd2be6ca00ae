"""The three steps of ``dsm.fit``, with the choices that it makes for the user: the windows, and no test set."""

import math
from collections.abc import Mapping
from dataclasses import replace
from inspect import signature
from typing import Any

import xarray as xr

from xsoilcnn._core.warnings import warn_user
from xsoilcnn.cube.derived import as_derived_layers
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.folds.base import Design, Resampling
from xsoilcnn.learners.registry import ModelChoice, windows_to_prepare
from xsoilcnn.samples.declarations import Names
from xsoilcnn.samples.prepare import prepare
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE
from xsoilcnn.tables.files import TableSource, read_table
from xsoilcnn.training.choice import Select, SelectionStore
from xsoilcnn.training.final import finalize
from xsoilcnn.training.search import cross_validate
from xsoilcnn.training.tasks import Seeds, as_seeds

# Default windows are narrowed so that all patches hold at most this many values, which is a gigabyte of float32,
MAX_PATCH_VALUES = 2**28
# but not below this many cells.
MIN_WINDOW = 5
# With strict edges, a wider default window would take a wide border off the map.
MAX_STRICT_WINDOW = 9


def prepare_train_finalize(
    dataset: xr.Dataset,
    points: TableSource | None,
    target: Names | None,
    model: ModelChoice,
    *,
    prepare_options: Mapping[str, Any],
    train_options: Mapping[str, Any],
    seeds: Seeds,
    select: Select,
    cv_plus: bool,
) -> tuple[xr.Dataset, dict[str, FittedModel]]:
    """Fit `model` on a cube or on prepared samples. ``cube.dsm.fit`` documents the options.

    Returns
    -------
    samples : xarray.Dataset
        What the models were trained on.
    models : dict of str to FittedModel
        A model for each selected configuration.
    """
    # Checked first, so that a mistake costs no training.
    seeds = as_seeds(seeds, train_options["random_state"])
    if points is not None and target is not None:
        samples = _prepare_for_model(dataset, points, target, model, prepare_options, train_options)
    elif RECIPE_ATTRIBUTE not in dataset.attrs:
        raise TypeError("To fit on a cube, give the points and the target, as in fit('profiles.gpkg', 'soc').")
    elif points is not None or target is not None or _has_changed_defaults(prepare_options):
        raise TypeError("These samples are prepared already, so give fit only the keywords of train and finalize.")
    else:
        samples = dataset

    resampling = _without_default_test_set(train_options["resampling"])
    search = cross_validate(samples, model, **{**train_options, "resampling": resampling})
    if train_options["tune_length"] > 1 and len(search.grid) == 1:
        warn_user("tune_length has no effect, since this model has nothing to search. Try model='cnn'.")

    store = SelectionStore(search)
    models = finalize(store, seeds, select=select, sources={}, cv_plus=cv_plus, progress=train_options["progress"])
    return samples, models


def _prepare_for_model(
    cube: xr.Dataset,
    points: TableSource,
    target: Names,
    model: ModelChoice,
    prepare_options: Mapping[str, Any],
    train_options: Mapping[str, Any],
) -> xr.Dataset:
    """Prepare samples, with the windows that `model` wants unless the user named some."""
    options = {**prepare_options, "storage_options": train_options["storage_options"]}
    if options["windows"] is None:
        points = read_table(points, [options["profile"]])
        options["derived"] = as_derived_layers(options["derived"])
        n_predictors = len(cube.data_vars) + len(options["derived"])
        widest = _widest_default_window(len(points), n_predictors, options["edge"])
        options["windows"] = windows_to_prepare(model, train_options["param_grid"], train_options["fixed"], widest)
    return prepare(cube, points, target, **options)


def _widest_default_window(n_points: int, n_predictors: int, edge: str) -> int:
    if edge == "strict":
        return MAX_STRICT_WINDOW
    cells_per_patch = MAX_PATCH_VALUES // max(1, n_points * n_predictors)
    return max(MIN_WINDOW, math.isqrt(cells_per_patch))


def _has_changed_defaults(prepare_options: Mapping[str, Any]) -> bool:
    """Return whether the user gave any of `prepare_options` another value than its default."""
    defaults = {name: parameter.default for name, parameter in signature(prepare).parameters.items()}
    # `prepare` requires its windows, and `fit` does not.
    defaults["windows"] = None
    # The types are compared first, since an array or a CRS does not compare plainly.
    return any(
        type(value) is not type(defaults[name]) or value != defaults[name] for name, value in prepare_options.items()
    )


def _without_default_test_set(resampling: Resampling) -> Resampling:
    """Return a design that reserves test rows only if the user asked for them."""
    if isinstance(resampling, Design) and resampling.test_frac is None:
        return replace(resampling, test_frac=0)
    return resampling
