"""`fit`: prepare, train and finalize in one call."""

from collections.abc import Iterable
from inspect import signature
from typing import Any

import xarray as xr

from xsoilcnn._checks import require_known
from xsoilcnn.folds.base import Design
from xsoilcnn.folds.designs import SpatialCV
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.families import ModelChoice
from xsoilcnn.learners.grids import windows_for
from xsoilcnn.model import Model
from xsoilcnn.run import train
from xsoilcnn.samples.declarations import Names
from xsoilcnn.samples.points import PointSource
from xsoilcnn.samples.prepare import prepare
from xsoilcnn.training.final import as_seeds

EVERY_ROW = SpatialCV(test_frac=0)


def fit(
    cube: xr.Dataset,
    points: PointSource,
    target: Names,
    *,
    model: ModelChoice = "cnn",
    windows: int | Iterable[int] | None = None,
    resampling: Design | FoldPlan = EVERY_ROW,
    tune_length: int = 1,
    seeds: int | Iterable[int] = 10,
    cv_plus: bool = True,
    progress: bool | None = None,
    **options: Any,
) -> Model:
    """Train a model for the best map: `prepare`, `train` and `finalize`, with their keywords.

    By default it trains one small CNN configuration and holds out no test set. Spatial folds give the
    scores and calibrate the intervals, and the final ensemble learns from every row.

    Parameters
    ----------
    points, target
        As in ``cube.dsm.prepare``.
    windows
        By default those of `model`, or 1 and 9: the cell itself and its surroundings.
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
    options["storage_options"] = training.get("storage_options")
    needed = windows_for(model, training.get("param_grid"), training.get("fixed"))
    samples = prepare(cube, points, target, windows=needed if windows is None else windows, **options)
    run = train(samples, model, resampling=resampling, tune_length=tune_length, progress=progress, **training)
    return run.finalize(seeds, cv_plus=cv_plus, progress=progress)
