"""Fitting a model's predictive distributions to its held-out rows.

`rows` are always rows of one target, from a cross-validation's table or from `FittedModel.reserved`. To check a
distribution on rows that did not shape it::

    cells = distributions_at(fitted, fit_distribution(fitted, some_rows), other_rows)
    cells.quantile(0.95), cells.cdf(other_rows.observed)
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from xsoilcnn._core.groups import bisect_points, split_groups_evenly
from xsoilcnn.ensemble.calibration import cv_named, default_interval_kind, select_rows
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.ensemble.profiles import held_out_distances, kriging_covariance, nearest_profile, training_places
from xsoilcnn.uncertainty.conformal import Weighting
from xsoilcnn.uncertainty.predictive import CellDistributions, PredictiveDistribution
from xsoilcnn.uncertainty.shape import StandardisedErrors, calibrate_shape, fit_shape, normal_scores
from xsoilcnn.uncertainty.spread import Conditions, fit_spread

# The key in `FittedModel.distributions` of those that the calibration set calibrates. No source has this name.
SPLIT = "split"
# Up to this many folds are parts as they are. More are dealt into `N_DEALT_PARTS`, as groups are if folds are too few.
MAX_PARTS = 10
MIN_PARTS = 3
N_DEALT_PARTS = 5
# The rows are halved this often into blocks of neighbours.
N_BISECTIONS = 4


def with_distributions(fitted: FittedModel) -> FittedModel:
    """Return the model with the distributions of all its sources, which it then keeps."""
    targets = range(len(fitted.recipe.targets))
    distributions = {}
    for source in [None, *fitted.sources]:
        name = calibration_name(fitted, source)
        rows_by_target = cv_named(fitted, source).rows.target.value_counts()
        # A target without held-out rows must not cost the model its other bands.
        if rows_by_target.reindex(fitted.recipe.targets, fill_value=0).min() >= 2:
            distributions[name] = tuple(model_distribution(fitted, target, source) for target in targets)
    return replace(fitted, distributions=distributions)


def calibration_name(fitted: FittedModel, source: str | None) -> str:
    """Return `SPLIT` if the calibration set calibrates the distribution of `source`, and else that source's name."""
    kind = default_interval_kind(fitted, source=source)
    return SPLIT if kind.method == "split" and fitted.reserved_cells is not None else kind.source


def model_distribution(
    fitted: FittedModel, target: int, source: str | None = None, weighting: Weighting = "point"
) -> PredictiveDistribution:
    """Return the distribution of the target at this position. One that the model does not hold is fitted now."""
    name = calibration_name(fitted, source)
    if weighting == "point" and name in fitted.distributions:
        return fitted.distributions[name][target]
    key = (model_distribution, name, weighting, target)
    if key not in fitted.memo:
        target_name = fitted.recipe.targets[target]
        rows = select_rows(cv_named(fitted, source).rows, target_name, "cv")
        calibration_rows = select_rows(fitted.reserved, target_name, "calibration") if name == SPLIT else None
        fitted.memo[key] = fit_distribution(fitted, rows, calibration_rows, source, weighting)
    return fitted.memo[key]


def held_out_distributions(fitted: FittedModel, target: int, source: str | None = None) -> CellDistributions:
    """Return the distribution at each out-of-fold row of a target, in the order of `select_rows`.

    Each row's spread comes from trees that never saw it. Its error did help to calibrate the shape.
    """
    distribution = model_distribution(fitted, target, source)
    rows = select_rows(cv_named(fitted, source).rows, fitted.recipe.targets[target], "cv")
    centre = distribution.transform.forward(rows.predicted.to_numpy())
    return CellDistributions(distribution, centre, distribution.held_out_spread)


def distributions_at(
    fitted: FittedModel, distribution: PredictiveDistribution, rows: pd.DataFrame, source: str | None = None
) -> CellDistributions:
    """Return `distribution` at reserved `rows`, or at out-of-fold ones of `source`."""
    return distribution.at(_conditions(fitted, rows, source))


def fit_distribution(
    fitted: FittedModel,
    rows: pd.DataFrame,
    calibration_rows: pd.DataFrame | None = None,
    source: str | None = None,
    weighting: Weighting = "point",
) -> PredictiveDistribution:
    """Fit a distribution to out-of-fold `rows` of `source`. Their ranks calibrate it, or `calibration_rows` do."""
    if len(rows) < 2:
        raise ValueError(f"Calibration needs at least 2 complete rows, not {len(rows)}.")
    target = _target_of(fitted, rows)
    conditions = _conditions(fitted, rows, source)
    parts = _parts(rows)
    blocks = bisect_points(training_places(fitted)[rows.position], N_BISECTIONS)
    observed = rows.observed.to_numpy(np.float64)
    errors = _errors(fitted, rows)
    spread, held_out_spread = fit_spread(conditions, errors, parts, blocks, kriging_covariance(fitted, target))
    shape, scores = fit_shape(_standardised(fitted, rows, held_out_spread), parts, blocks)
    if calibration_rows is not None:
        rows = calibration_rows
        scores = normal_scores(shape, _standardised(fitted, rows, spread.at(_conditions(fitted, rows, source))))

    votes = np.ones(len(rows))
    if weighting == "group":
        votes /= rows.groupby("group").group.transform("size").to_numpy()
    distribution = PredictiveDistribution(
        spread=spread,
        shape=calibrate_shape(shape, scores, votes),
        transform=fitted.target_set[target],
        clamp=fitted.final.clamps[target],
        held_out_spread=held_out_spread,
        n_votes=round(votes.sum()),
    )
    return distribution.with_tail_limits(observed, conditions.predicted, blocks)


def spread_reads_predictors(fitted: FittedModel) -> bool:
    """Return whether the predictors of all held-out rows are known. Earlier formats lack those of reserved rows."""
    return fitted.reserved.empty or fitted.reserved_cells is not None


def _target_of(fitted: FittedModel, rows: pd.DataFrame) -> int:
    return fitted.recipe.targets.index(rows.target.iloc[0])


def _conditions(fitted: FittedModel, rows: pd.DataFrame, source: str | None) -> Conditions:
    target = _target_of(fitted, rows)
    if rows.role.iloc[0] == "cv":
        channels = cv_named(fitted, source).dissimilarity.reference[rows.position]
        distance = held_out_distances(fitted, target, source or fitted.primary_source)[rows.position]
    elif fitted.reserved_cells is not None:
        positions = fitted.reserved.index.unique().get_indexer(rows.index)
        channels = fitted.reserved_cells.channels[positions]
        distance = nearest_profile(fitted, target).distance(fitted.reserved_cells.coordinates[positions])
    else:
        distance = nearest_profile(fitted, target).distance(rows[["x", "y"]].to_numpy())
    if not spread_reads_predictors(fitted):
        channels = np.empty((len(rows), 0), np.float32)
    predicted = fitted.target_set[target].forward(rows.predicted.to_numpy())
    return Conditions(predicted, channels, rows.di.to_numpy(np.float64), distance)


def _errors(fitted: FittedModel, rows: pd.DataFrame) -> np.ndarray:
    """Return what was observed less what was predicted, on the modelled scale."""
    transform = fitted.target_set[_target_of(fitted, rows)]
    return transform.forward(rows.observed.to_numpy()) - transform.forward(rows.predicted.to_numpy())


def _standardised(fitted: FittedModel, rows: pd.DataFrame, spread: np.ndarray) -> StandardisedErrors:
    target = _target_of(fitted, rows)
    lower, upper = fitted.final.clamps[target]
    observed = rows.observed.to_numpy()
    censoring = (observed == upper).astype(int) - (observed == lower)
    predicted = fitted.target_set[target].forward(rows.predicted.to_numpy())
    return StandardisedErrors(_errors(fitted, rows) / spread, predicted, censoring)


def _parts(rows: pd.DataFrame) -> np.ndarray:
    """Split rows into parts that are as far apart as folds are, and count the parts from 0."""
    n_folds = rows.fold.nunique()
    if MIN_PARTS <= n_folds <= MAX_PARTS:
        return pd.factorize(rows.fold, sort=True)[0]
    if n_folds > MAX_PARTS:
        wholes = rows.fold.to_numpy()
    else:
        wholes = rows.group.to_numpy() if rows.group.nunique() >= MIN_PARTS else np.arange(len(rows))
    return split_groups_evenly(wholes, N_DEALT_PARTS, np.random.default_rng(0))
