"""`fit`: prepare, train and finalize in one call."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, cast

import xarray as xr

from xsoilcnn._core.compute import Device
from xsoilcnn._core.storage import StorageOptions
from xsoilcnn.api.model import Model
from xsoilcnn.api.run import as_models
from xsoilcnn.cube.derived import DerivedLayer
from xsoilcnn.folds.base import Resampling
from xsoilcnn.learners.registry import ModelChoice, ParamGrid
from xsoilcnn.samples.dates import Period
from xsoilcnn.samples.declarations import Dummies, Names
from xsoilcnn.samples.depth_columns import DepthUnits
from xsoilcnn.samples.depths import DepthColumns
from xsoilcnn.samples.recipe import Edge
from xsoilcnn.samples.screening import Subsample
from xsoilcnn.samples.targets import CompositionChoice, MinimumChoice, TableNodata, TransformChoice
from xsoilcnn.tables.files import TableSource
from xsoilcnn.training.data import UserClamp
from xsoilcnn.training.tasks import Seeds
from xsoilcnn.training.workflow import prepare_train_finalize


# tests/training/test_fit.py holds these keywords and defaults to those of `prepare`, `train` and `Run.finalize`.
def fit(
    cube: xr.Dataset,
    points: TableSource | None = None,
    target: Names | None = None,
    *,
    model: ModelChoice = "auto",
    # The keywords of `prepare`.
    windows: int | Iterable[int] | None = None,
    derived: DerivedLayer | Iterable[DerivedLayer] = (),
    transform: TransformChoice = None,
    composition: CompositionChoice = "auto",
    depth: DepthColumns = "auto",
    depth_units: DepthUnits = None,
    x: str | None = None,
    y: str | None = None,
    crs: Any = None,
    profile: str | None = None,
    time: str | None = None,
    time_period: Period = None,
    categorical: Names = (),
    percentage: Names = (),
    dummy: Dummies = "auto",
    percentage_limits: tuple[float, float] = (0, 100),
    na_below: Mapping[str, float] | None = None,
    target_min: MinimumChoice = None,
    target_nodata: TableNodata = None,
    units: str | Mapping[str, str] | None = None,
    edge: Edge = "fill",
    snap_metres: float = 0,
    subsample: Subsample | Mapping[str, Any] | None = None,
    store: Any = None,
    # The keywords of `train`.
    resampling: Resampling | None = None,
    tune_length: int = 1,
    n_seeds: int | None = None,
    param_grid: ParamGrid | None = None,
    fixed: Mapping[str, Any] | None = None,
    metric: str = "ccc",
    race: bool = True,
    output_dir: str | os.PathLike[str] | None = None,
    storage_options: StorageOptions = None,
    random_state: int = 42,
    clamp: UserClamp = None,
    device: Device = None,
    # The keywords of `Run.finalize`.
    seeds: Seeds | None = None,
    select: str | None = None,
    cv_plus: bool = True,
    progress: bool | None = None,
) -> Model:
    """Train a model for the best map: `prepare`, `train` and `finalize` in one call.

    By default it trains the `Stack` of a CNN, a forest, a kernel ridge and kriging, and holds out no test set. Folds
    that resemble the cube's cells give the scores and calibrate the intervals, and the final ensemble learns from
    every row.

    It also fits samples that are prepared already, as in ``xs.from_table(...).dsm.fit()``. Then leave out `points`,
    `target`, and the keywords from `windows` to `store`, which ``cube.dsm.prepare`` describes in full.

    Parameters
    ----------
    points : GeoDataFrame, DataFrame, str or path, optional
        The soil observations, or the path or URL of a CSV, Excel, Parquet or vector file that holds them.
    target : str or list of str, optional
        The column to model, or several. With several, a row needs at least one.
    model : str, Learner, scikit-learn regressor or list, default "auto"
        A name from ``xs.list_models()``, a configuration such as ``xs.CNN(...)``, a scikit-learn regressor
        or pipeline, or a list of any of these.
    windows : int or list of int, optional
        Odd patch sides, in cells. By default, those that `model` wants. The stack takes 3, 9 and 31, or less where
        the patches would exceed a gigabyte or `edge` is "strict".
    derived : DerivedLayer or list of DerivedLayer, default ()
        Further predictors to compute from the cube's layers, such as ``xs.WindowMean("ndvi", 31)`` and
        ``xs.Slope("dem")``. The model computes them again from any cube that it maps.
    transform : {None, "log", "log1p"} or dict, default None
        The scale to model on, or a mapping by target. Results come back in native units.
    composition : "auto", list of str or None, default "auto"
        Targets that are parts of a whole, and map to percentages that sum to 100. By default, targets called sand,
        silt and clay. None models each by itself.
    depth : "auto", pair of str or None, default "auto"
        The columns of each row's top and bottom. The map then gains a ``depth`` dimension. By default ``top`` and
        ``bottom``, if they hold several standard layers. None pools the layers.
    depth_units : {"cm", "m", "dm", "mm", "in", "ft"}, optional
        The units of the depths. By default cm.
    x, y : str, optional
        The coordinate columns, where the points have no geometry.
    crs : CRS or str, optional
        The CRS of the points, where they do not say so themselves.
    profile : str, optional
        A column of profile ids. Rows of one profile, like rows of one cell, are never split by a fold.
    time : str, optional
        The column of dates, for a cube with time steps. By default, the one called date or time.
    time_period : {"M", "Y"}, optional
        Match a point with the time step in its month or year. By default, the day must match.
    categorical : str or list of str, default ()
        The predictors that hold classes, each a name or a regular expression for whole names.
    percentage : str or list of str, default ()
        The predictors that hold percentages, given likewise.
    dummy : "auto", str or list of str, default "auto"
        The predictors that hold 0 or 1, given likewise. By default, those that do so at every point.
    percentage_limits : tuple of float, default (0, 100)
        The range that percentages are clipped to.
    na_below : dict of str to float, optional
        By name or regular expression, a value at or below which the predictor is missing.
    target_min : float or dict, optional
        Targets at or below it count as not measured. It may be a mapping by target.
    target_nodata : float, list of float or False, optional
        The codes for "not measured", or False if there are none. By default, a target that looks like one, such as
        -9999, is refused.
    units : str or dict, optional
        The target's units, or a mapping for several targets. They label the map.
    edge : {"fill", "strict"}, default "fill"
        "fill" needs only the centre cell, and fills missing context with the training mean.
        "strict" needs the whole window, here and in the model's maps.
    snap_metres : float, default 0
        A point on missing data moves to the nearest complete cell whose centre is this near.
    subsample : Subsample or dict, optional
        A `Subsample`, or its arguments, to keep a share of the points for a trial run.
    store : str, path or Zarr store, optional
        A new Zarr store to write the samples to.
    resampling : design, FoldPlan or list of pairs, optional
        As in ``samples.dsm.train``, but a design reserves test rows only if it is given a `test_frac` or `test_ids`.
        By default ``MatchedCV(cube)``, whose held-out rows lie as far from the others, in space and in time, as the
        cube's cells lie from the profiles. Prepared samples have no cube, and take ``SpatialCV()``.
    tune_length : int, default 1
        How many configurations a name stands for: its default, then random ones.
    n_seeds : int, optional
        Repetitions of each configuration in each fold. By default 1 for a stack, and 3 for other models.
    param_grid : dict or list of dict, optional
        Lists of options by hyperparameter, whose every combination is tried in place of random ones.
    fixed : dict, optional
        Values, or lists of options, that override the search space. A tuple is one value.
    metric : {"ccc", "r2", "nse", "rpd", "rmse", "mae"}, default "ccc"
        What ranks the configurations, in native units.
    race : bool, default True
        Among four or more configurations of a family, stop those that clearly trail after the first folds.
    output_dir : str or path, optional
        A folder or URL that keeps each unit of training as it finishes. The same call resumes there.
    storage_options : dict, optional
        What fsspec needs to reach a remote `store` or `output_dir`.
    random_state : int, default 42
        The first seed, which also draws the configurations.
    clamp : tuple of (float or None), optional
        The range of predictions, such as (0, 100), with None for an open end. By default they stay at
        or above zero if all training values do, and a percentage stays at or below 100.
    device : str or torch.device, optional
        "cuda" trains networks on a GPU. By default, on the CPU. The model maps on any device.
    seeds : int or list of int, optional
        The size of the final ensemble, or its seeds. By default 3 for a stack, and 10 for other models.
    select : {"one_se", "rank1"} or str, optional
        Which of several configurations to take: the simplest within one standard error of the best, which is the
        default, the best, or the one with this id.
    cv_plus : bool, default True
        Whether to keep the fold models, which CV+ intervals need.
    progress : bool, optional
        Whether to show a progress bar. By default, in terminals and notebooks.

    Returns
    -------
    Model
        The calibrated ensemble, for ``cube.dsm.predict(model)``.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> model = cube.dsm.fit(profiles, "soc_stock", transform="log", model=xs.RandomForest(10), n_seeds=1, seeds=2)
    >>> model.windows, model.seeds
    ((1, 9), [42, 43])
    """
    prepare_options = {
        "windows": windows,
        "derived": derived,
        "transform": transform,
        "composition": composition,
        "depth": depth,
        "depth_units": depth_units,
        "x": x,
        "y": y,
        "crs": crs,
        "profile": profile,
        "time": time,
        "time_period": time_period,
        "categorical": categorical,
        "percentage": percentage,
        "dummy": dummy,
        "percentage_limits": percentage_limits,
        "na_below": na_below,
        "target_min": target_min,
        "target_nodata": target_nodata,
        "units": units,
        "edge": edge,
        "snap_metres": snap_metres,
        "subsample": subsample,
        "store": store,
    }
    train_options = {
        "resampling": resampling,
        "tune_length": tune_length,
        "n_seeds": n_seeds,
        "param_grid": param_grid,
        "fixed": fixed,
        "metric": metric,
        "race": race,
        "output_dir": output_dir,
        "storage_options": storage_options,
        "random_state": random_state,
        "clamp": clamp,
        "device": device,
        "progress": progress,
    }
    samples, fitted_models = prepare_train_finalize(
        cube,
        points,
        target,
        model,
        prepare_options=prepare_options,
        train_options=train_options,
        seeds=seeds,
        select=select,
        cv_plus=cv_plus,
    )
    return cast(Model, as_models(fitted_models, samples, select))
