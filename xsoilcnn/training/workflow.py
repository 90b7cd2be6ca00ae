"""The three steps of ``dsm.fit``, with the choices that it makes for the user: the windows, folds and seeds."""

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
from xsoilcnn.folds.designs import SpatialCV
from xsoilcnn.folds.matched import MatchedCV
from xsoilcnn.learners.registry import ModelChoice, as_learner, windows_to_prepare
from xsoilcnn.samples.declarations import Names
from xsoilcnn.samples.prepare import prepare
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE
from xsoilcnn.tables.files import TableSource, read_table
from xsoilcnn.training.choice import ChoiceStore, Select
from xsoilcnn.training.final import finalize
from xsoilcnn.training.folder import holds_early_run, with_early_stack
from xsoilcnn.training.search import cross_validate
from xsoilcnn.training.tasks import Seeds, as_seeds

# Default windows are narrowed so that all patches hold at most this many values, which is a gigabyte of float32,
MAX_PATCH_VALUES = 2**28
# but not below this many cells.
MIN_WINDOW = 5
# With strict edges, a wider default window would take a wide border off the map.
MAX_STRICT_WINDOW = 9
# The seeds in each fold and in the final model, for every family, of runs in format versions 1 and 2.
EARLY_SEEDS = (3, 10)


def prepare_train_finalize(
    dataset: xr.Dataset,
    points: TableSource | None,
    target: Names | None,
    model: ModelChoice,
    *,
    prepare_options: Mapping[str, Any],
    train_options: Mapping[str, Any],
    seeds: Seeds | None,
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
    # A run must open with the call that made it, so it keeps the defaults of its time.
    is_early_run = holds_early_run(train_options["output_dir"], train_options["storage_options"])
    if is_early_run:
        model = with_early_stack(model)
    n_fold_seeds, n_final_seeds = EARLY_SEEDS if is_early_run else _default_seeds(model)
    # Checked first, so that a mistake costs no training.
    seeds = as_seeds(n_final_seeds if seeds is None else seeds, train_options["random_state"])
    if points is not None and target is not None:
        samples = _prepare_for_model(dataset, points, target, model, prepare_options, train_options)
    elif RECIPE_ATTRIBUTE not in dataset.attrs:
        raise TypeError("To fit on a cube, give the points and the target, as in fit('profiles.gpkg', 'soc').")
    elif points is not None or target is not None or _has_changed_defaults(prepare_options):
        raise TypeError("These samples are prepared already, so give fit only the keywords of train and finalize.")
    else:
        samples = dataset

    options = dict(train_options)
    if options["n_seeds"] is None:
        options["n_seeds"] = n_fold_seeds
    if options["resampling"] is None:
        has_cube = points is not None
        options["resampling"] = MatchedCV(dataset) if has_cube and not is_early_run else SpatialCV()
    options["resampling"] = _without_default_test_set(options["resampling"])
    search = cross_validate(samples, model, **options)
    if train_options["tune_length"] > 1 and len(search.grid) == 1:
        warn_user("tune_length has no effect, since this model has nothing to search. Try model='cnn'.")

    store = ChoiceStore(search)
    models = finalize(store, seeds, select=select, sources={}, cv_plus=cv_plus, progress=train_options["progress"])
    return samples, models


def _default_seeds(model: ModelChoice) -> tuple[int, int]:
    """Return the most seeds that any of the models wants in each fold, and for the final model."""
    choices = model if isinstance(model, list | tuple) else [model]
    wanted = [as_learner(choice).default_seeds for choice in choices]
    # An empty list is refused later, with its remedy.
    n_fold_seeds = max((in_fold for in_fold, _ in wanted), default=1)
    n_final_seeds = max((in_final for _, in_final in wanted), default=1)
    return n_fold_seeds, n_final_seeds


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
