"""Samples loaded for training."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.warnings import warn_user
from xsoilcnn._core.workers import Caching
from xsoilcnn.cube.encoding import Encoding, with_limits
from xsoilcnn.cube.predictors import Predictor, find_complete
from xsoilcnn.folds.base import Resampling, automatic_block_size, blocks_of, plan_for
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.learners.neural import STOPPING_PARTS
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.samples.patch_source import InMemoryPatches, PatchSource
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.targets.transforms import MIN_ROWS, Clamp, Transforms
from xsoilcnn.targets.units import natural_range

UserClamp = tuple[float | None, float | None] | None


@dataclass(frozen=True, eq=False)
class TrainingData(Caching):
    """What every unit of a run shares.

    Attributes
    ----------
    recipe
        The samples' recipe, with only the predictors that are in `raw`.
    raw
        (sample, predictor, y, x) patches.
    observed
        (sample, target) in native units.
    coordinates, places
        Each point's x and y, and those that a model is given.
    groups
        Rows that stay together when a learner splits its training rows.
    clamp
        The range that the user allows predictions, if they gave one.
    predictors
        Those of the recipe, with the limits that models clip them to.
    ceilings
        Per target, the whole that it is a share of, such as 100, or else infinity.
    """

    recipe: Recipe
    source: PatchSource
    observed: np.ndarray
    ids: np.ndarray
    coordinates: np.ndarray
    places: np.ndarray
    groups: np.ndarray
    clamp: Clamp | None
    dropped: pd.DataFrame
    cell_centres: pd.DataFrame
    device: str
    predictors: tuple[Predictor, ...]
    ceilings: tuple[float, ...]

    @classmethod
    def load(cls, samples: Samples, plan: FoldPlan, window: int, user_clamp: UserClamp, device: str) -> "TrainingData":
        observed, clamp = samples.observed, _as_clamp(user_clamp)
        _check_targets(samples.recipe, observed, plan, clamp)
        predictors = samples.predictors
        source: PatchSource = InMemoryPatches(samples.patches(predictors, window))
        centres = source.centres
        if (incomplete := ~find_complete(centres, predictors)).any():
            raise ValueError(
                f"{incomplete.sum()} samples have a missing value in their centre cell, so the patches or their "
                "files changed after they were prepared. Prepare them again."
            )
        encoding = Encoding.fit(predictors, centres[plan.final])
        if not encoding.channels:
            raise ValueError("Every predictor is constant at the training points, so there is nothing to learn from.")
        if encoding.constant:
            names, used = join_names(predictor.name for predictor in encoding.constant), encoding.informative
            warn_user(f"Dropped as constant at the training points: {names}.")
            predictors, source = tuple(predictors[i] for i in used), source.select_predictors(used)
        recipe = replace(samples.recipe, predictors=predictors)
        coordinates = np.column_stack([samples.x, samples.y])
        return cls(
            recipe,
            source,
            observed,
            samples.ids,
            coordinates,
            samples.places,
            _inner_groups(plan),
            clamp,
            samples.dropped,
            samples.cell_centres,
            device,
            with_limits(predictors, source.centres[plan.final]),
            _ceilings(recipe, observed[plan.final]),
        )

    def unlimited(self) -> "TrainingData":
        """As a run of format version 1 was trained: with no predictor clipped, and no ceiling."""
        return replace(self, predictors=self.recipe.predictors, ceilings=(math.inf,) * len(self.ceilings))

    @property
    def transform(self) -> Transforms:
        return self.recipe.transform

    @property
    def centres(self) -> np.ndarray:
        return self.source.centres

    def encoding(self, rows: np.ndarray, only: tuple[int, ...] | None = None) -> Encoding:
        return Encoding.fit(self.predictors, self.centres[rows], only)

    def patches(self, rows: np.ndarray, encoding: Encoding) -> Patches:
        return Patches(self.source, self.places, rows, encoding, self.device, self.recipe.on_sphere)

    def clamps(self, rows: np.ndarray) -> tuple[Clamp, ...]:
        """Per target, the user's range; or else from zero, if `rows` hold no negative value, to its ceiling."""
        lowest = np.nanmin(self.observed[rows], axis=0)
        floors = [0.0 if value >= 0 else -math.inf for value in lowest]
        return tuple(self.clamp or natural for natural in zip(floors, self.ceilings, strict=True))


def planned(dataset: xr.Dataset, resampling: Resampling) -> tuple[Samples, FoldPlan]:
    samples = Samples(dataset)
    _require_enough_rows(len(samples), "are left after preparation")
    return samples, plan_for(dataset, resampling)


def _ceilings(recipe: Recipe, observed: np.ndarray) -> tuple[float, ...]:
    """A property has one ceiling at all its depths."""
    depths = len(recipe.depths) or 1
    by_property = zip(
        recipe.properties, recipe.units[::depths], np.hsplit(observed, len(recipe.properties)), strict=True
    )
    return tuple(natural_range(*described)[1] for described in by_property for _ in range(depths))


def _as_clamp(clamp: UserClamp) -> Clamp | None:
    if clamp is None:
        return None
    if isinstance(clamp, tuple | list) and len(clamp) == 2:
        lower = -math.inf if clamp[0] is None else float(clamp[0])
        upper = math.inf if clamp[1] is None else float(clamp[1])
        if lower < upper:
            return lower, upper
    raise ValueError(f"clamp must be (lower, upper), with None for an open end, not {clamp!r}.")


def _require_enough_rows(rows: int, what: str) -> None:
    if rows < MIN_ROWS:
        raise ValueError(
            f"Too few points: {rows} {what}, and training needs at least {MIN_ROWS}. "
            "samples.dsm.dropped lists any that were lost in preparation. Leave out a target or depth that is rare."
        )


def _check_targets(recipe: Recipe, observed: np.ndarray, plan: FoldPlan, clamp: Clamp | None) -> None:
    for name, values in zip(recipe.targets, observed.T, strict=True):
        recipe.transform[name].require_domain(name, values)
        known = values[plan.final][~np.isnan(values[plan.final])]
        _require_enough_rows(len(known), f"outside the test set have a value of {name!r}")
        if known.min() == known.max():
            raise ValueError(f"The target {name!r} is {known[0]:g} at every point, so there is nothing to learn.")
        if clamp and not clamp[0] <= known.min() <= known.max() <= clamp[1]:
            raise ValueError(
                f"{name!r} runs from {known.min():g} to {known.max():g}, which is outside clamp={clamp}. "
                "Widen the clamp, or correct those rows."
            )
        if any(np.isnan(values[train]).all() for train, _ in plan.folds):
            raise ValueError(
                f"A fold has no training row with a value of {name!r}. Use smaller groups, or model it alone."
            )


def _inner_groups(plan: FoldPlan) -> np.ndarray:
    """The plan's groups, unless they are so few that stopping on one would cost a large share of the rows."""
    if all(len(np.unique(plan.groups[train])) >= 2 * STOPPING_PARTS for train, _ in plan.folds):
        return plan.groups
    sites = plan.sites.across_dates()
    blocks = blocks_of(sites, automatic_block_size(sites, STOPPING_PARTS))
    return blocks if len(np.unique(blocks)) >= STOPPING_PARTS else plan.sites.site


def prediction_table(data: TrainingData, rows: np.ndarray, predicted: np.ndarray, **labels: object) -> pd.DataFrame:
    """One line per measured (row, target), in native units, indexed by sample."""
    row, target = np.nonzero(~np.isnan(data.observed[rows]))
    columns = {
        **{name: np.broadcast_to(np.asarray(value), len(rows))[row] for name, value in labels.items()},
        "target": np.array(data.recipe.targets)[target],
        "x": data.coordinates[rows[row], 0],
        "y": data.coordinates[rows[row], 1],
        "observed": data.observed[rows[row], target],
        "predicted": predicted[row, target],
    }
    return pd.DataFrame(columns, index=pd.Index(data.ids[rows[row]], name="sample"))
