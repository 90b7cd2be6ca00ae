"""`fit`: prepare, train and finalize in one call."""

import math
from collections.abc import Iterable
from dataclasses import replace
from inspect import signature
from typing import Any

import xarray as xr

from xsoilcnn._core.checks import require_known
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.api.model import Model
from xsoilcnn.api.run import DEFAULT_DESIGN, train
from xsoilcnn.folds.base import Design, Resampling
from xsoilcnn.learners.registry import ModelChoice, windows_for
from xsoilcnn.samples.declarations import Names
from xsoilcnn.samples.prepare import prepare
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE
from xsoilcnn.tables.files import TableSource, read_table
from xsoilcnn.training.tasks import Seeds, as_seeds

MAX_PATCH_VALUES = 2**28
STRICT_WINDOW, MIN_WINDOW = 9, 5


def fit(
    cube: xr.Dataset,
    points: TableSource | None = None,
    target: Names | None = None,
    *,
    model: ModelChoice = "auto",
    windows: int | Iterable[int] | None = None,
    resampling: Resampling = DEFAULT_DESIGN,
    tune_length: int = 1,
    seeds: Seeds = 10,
    select: str | None = None,
    cv_plus: bool = True,
    progress: bool | None = None,
    **options: Any,
) -> Model:
    """Train a model for the best map: `prepare`, `train` and `finalize`, with their keywords.

    By default it trains the `Stack` of a CNN, a forest and kriging, and holds out no test set. Spatial folds give the
    scores and calibrate the intervals, and the final ensemble learns from every row.

    Parameters
    ----------
    points, target
        As in ``cube.dsm.prepare``. Leave them out to fit samples, as in ``xs.from_table(...).dsm.fit()``.
    windows
        By default those of `model`. The stack takes 3, 9 and 31, or less where patches would exceed a gigabyte.
    resampling
        As in ``train``, but a design reserves test rows only if it is given a `test_frac` or `test_ids`.
    seeds, select, cv_plus
        As in ``run.finalize``. `seeds` is the size of the final ensemble, and `n_seeds` that of each fold's.
    **options
        Any other keyword of ``prepare`` (`transform`, `crs`, ...) or ``train`` (`n_seeds`, `clamp`, ...).

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> quick = {"model": xs.CNN(max_epochs=2), "n_seeds": 1, "seeds": 2}
    >>> cube.dsm.fit(profiles, "soc_stock", transform="log", **quick).windows
    (1, 9)
    """
    for_prepare, for_train = signature(prepare).parameters, signature(train).parameters
    require_known(options, {**for_prepare, **for_train}, "keyword")
    seeds = as_seeds(seeds, options.get("random_state", for_train["random_state"].default))
    training = {name: options.pop(name) for name in list(options) if name in for_train}
    if points is not None and target is not None:
        options["storage_options"] = training.get("storage_options")
        if windows is None:
            points = table = read_table(points, [options.get("profile")])
            widest = _widest_window(len(table) * len(cube.data_vars), options.get("edge"))
            windows = windows_for(model, training.get("param_grid"), training.get("fixed"), widest)
        samples = prepare(cube, points, target, windows=windows, **options)
    elif RECIPE_ATTRIBUTE not in cube.attrs:
        raise TypeError("To fit on a cube, give the points and the target, as in fit('profiles.gpkg', 'soc').")
    elif options or any(own is not None for own in (points, target, windows)):
        raise TypeError("These samples are prepared already, so give fit only the keywords of train and finalize.")
    else:
        samples = cube
    if isinstance(resampling, Design) and resampling.test_frac is None:
        resampling = replace(resampling, test_frac=0)
    run = train(samples, model, resampling=resampling, tune_length=tune_length, progress=progress, **training)
    if tune_length > 1 and len(run.configs) == 1:
        warn_user("tune_length has no effect, since this model has nothing to search. Try model='cnn'.")
    return run.finalize(seeds, select=select, cv_plus=cv_plus, progress=progress)


def _widest_window(patches: int, edge: str | None) -> int:
    """A limit for default windows: wide ones take memory and, with strict edges, a wide border off the map."""
    if edge == "strict":
        return STRICT_WINDOW
    return max(MIN_WINDOW, math.isqrt(MAX_PATCH_VALUES // max(1, patches)))
