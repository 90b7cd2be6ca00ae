"""Samples loaded and checked for training."""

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
from xsoilcnn.folds.base import Resampling, assign_blocks, automatic_block_size, resolve_plan
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.learners.neural import STOPPING_PARTS
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.samples.patch_source import InMemoryPatches, PatchSource
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.targets.kinds import MIN_ROWS, TargetSet
from xsoilcnn.targets.scales import Clamp
from xsoilcnn.targets.units import natural_range

# The range of predictions as a user gives it, with None for an open end.
UserClamp = tuple[float | None, float | None] | None


@dataclass(frozen=True, eq=False)
class TrainingData(Caching):
    """What all the tasks of a run share. Wherever `rows` are asked for, they are positions among these samples.

    Attributes
    ----------
    recipe : Recipe
        The samples' recipe, with only the predictors that are in `source`.
    source : PatchSource
        The raw patches.
    observed : ndarray of shape (n_samples, n_targets)
        The targets in native units, NaN where they were not measured.
    ids : ndarray of shape (n_samples,)
        The samples' labels.
    coordinates : ndarray of shape (n_samples, 2)
        Each point's x and y.
    model_coordinates : ndarray of shape (n_samples, 2)
        The x and y that a model is given. For samples from a cube, they are the centre of the point's cell.
    groups : ndarray of shape (n_samples,)
        Labels of the rows that stay together when a learner splits its training rows.
    user_clamp : tuple of float or None
        The range that the user allows predictions, if they gave one.
    dropped : pandas.DataFrame
        The points that preparation lost.
    cell_centres : pandas.DataFrame
        Where and when on their cube the samples were read. It has no columns for samples from a table.
    device : str
        Where networks are trained.
    predictors : tuple of Predictor
        Those of the recipe, with the limits that models clip them to.
    ceilings : tuple of float
        For each target, the whole that it is a share of, such as 100, or else infinity.
    """

    recipe: Recipe
    source: PatchSource
    observed: np.ndarray
    ids: np.ndarray
    coordinates: np.ndarray
    model_coordinates: np.ndarray
    groups: np.ndarray
    user_clamp: Clamp | None
    dropped: pd.DataFrame
    cell_centres: pd.DataFrame
    device: str
    predictors: tuple[Predictor, ...]
    ceilings: tuple[float, ...]

    @classmethod
    def load(cls, samples: Samples, plan: FoldPlan, window: int, user_clamp: UserClamp, device: str) -> "TrainingData":
        """Check that `samples` can be learned from under `plan`, and load their patches at the size `window`."""
        observed = samples.observed
        clamp = _as_clamp(user_clamp)
        _check_targets(samples.recipe, observed, plan, clamp)

        source: PatchSource = InMemoryPatches(samples.patches(samples.predictors, window))
        _require_complete_centres(source, samples.predictors)
        source, predictors = _drop_constant_predictors(source, samples.predictors, plan.final)
        recipe = replace(samples.recipe, predictors=predictors)
        return cls(
            recipe=recipe,
            source=source,
            observed=observed,
            ids=samples.ids,
            coordinates=np.column_stack([samples.x, samples.y]),
            model_coordinates=samples.places,
            groups=_inner_groups(plan),
            user_clamp=clamp,
            dropped=samples.dropped,
            cell_centres=samples.cell_centres,
            device=device,
            predictors=with_limits(predictors, source.centres[plan.final]),
            ceilings=_ceilings(recipe, observed[plan.final]),
        )

    def without_limits(self) -> "TrainingData":
        """Return the data as a run of format version 1 saw it: with no predictor clipped, and no ceiling."""
        return replace(self, predictors=self.recipe.predictors, ceilings=(math.inf,) * self.n_targets)

    @property
    def n_targets(self) -> int:
        return self.observed.shape[1]

    @property
    def n_outputs(self) -> int:
        """The number of values that a learner predicts for each row."""
        return self.target_set.n_outputs

    @property
    def target_set(self) -> TargetSet:
        return self.recipe.target_set

    @property
    def centres(self) -> np.ndarray:
        """The raw values of the centre cells, of shape ``(n_samples, n_predictors)``."""
        return self.source.centres

    def encode_targets(self, rows: np.ndarray) -> np.ndarray:
        """Return the targets of `rows` as a learner fits them, of shape ``(n_rows, n_outputs)``."""
        return self.target_set.encode(self.observed[rows])

    def fit_encoding(self, rows: np.ndarray, subset: tuple[int, ...] | None = None) -> Encoding:
        """Fit an encoding on `rows`, for all predictors or for those at the positions `subset`."""
        return Encoding.fit(self.predictors, self.centres[rows], subset)

    def patches(self, rows: np.ndarray, encoding: Encoding) -> Patches:
        """Return `rows` as a learner is given them."""
        return Patches(self.source, self.model_coordinates, rows, encoding, self.device, self.recipe.on_sphere)

    def clamps(self, rows: np.ndarray) -> tuple[Clamp, ...]:
        """Return, for each target, the range of the predictions of a model that was trained on `rows`.

        Unless the user gave one, it ends at the target's ceiling, and starts at zero if `rows` hold no negative value.
        """
        if self.user_clamp is not None:
            return (self.user_clamp,) * self.n_targets
        minima = np.nanmin(self.observed[rows], axis=0)
        floors = [0.0 if minimum >= 0 else -math.inf for minimum in minima]
        return tuple(zip(floors, self.ceilings, strict=True))

    def prediction_table(self, rows: np.ndarray, predicted: np.ndarray, **labels: object) -> pd.DataFrame:
        """Return a table with a row for each measured target of each of `rows`, indexed by sample.

        Parameters
        ----------
        predicted : ndarray of shape (n_rows, n_targets)
            In native units.
        **labels
            Further columns, each given as one value or as one for each of `rows`.
        """
        row_positions, targets = np.nonzero(~np.isnan(self.observed[rows]))
        samples = rows[row_positions]
        columns = {name: np.broadcast_to(np.asarray(label), len(rows))[row_positions] for name, label in labels.items()}
        columns["target"] = np.array(self.recipe.targets)[targets]
        columns["x"] = self.coordinates[samples, 0]
        columns["y"] = self.coordinates[samples, 1]
        columns["observed"] = self.observed[samples, targets]
        columns["predicted"] = predicted[row_positions, targets]
        return pd.DataFrame(columns, index=pd.Index(self.ids[samples], name="sample"))


def samples_and_plan(dataset: xr.Dataset, resampling: Resampling) -> tuple[Samples, FoldPlan]:
    """Return the samples in `dataset` and their folds. Too few samples are refused before a design trips over them."""
    samples = Samples(dataset)
    _require_enough_rows(len(samples), "are left after preparation")
    return samples, resolve_plan(dataset, resampling)


def _as_clamp(clamp: UserClamp) -> Clamp | None:
    """Check a user's clamp, and make its open ends infinite."""
    if clamp is None:
        return None
    if isinstance(clamp, tuple | list) and len(clamp) == 2:
        lower = -math.inf if clamp[0] is None else float(clamp[0])
        upper = math.inf if clamp[1] is None else float(clamp[1])
        if lower < upper:
            return lower, upper
    raise ValueError(f"clamp must be (lower, upper), with None for an open end, not {clamp!r}.")


def _require_enough_rows(n_rows: int, which: str) -> None:
    if n_rows < MIN_ROWS:
        raise ValueError(
            f"Too few points: {n_rows} {which}, and training needs at least {MIN_ROWS}. "
            "samples.dsm.dropped lists any that were lost in preparation. Leave out a target or depth that is rare."
        )


def _check_targets(recipe: Recipe, observed: np.ndarray, plan: FoldPlan, clamp: Clamp | None) -> None:
    """Refuse a target that is too rare, is constant, or lies outside its transform's domain or the clamp."""
    for name, values in zip(recipe.targets, observed.T, strict=True):
        recipe.target_set[name].require_domain(name, values)
        training_values = values[plan.final]
        measured = training_values[~np.isnan(training_values)]
        _require_enough_rows(len(measured), f"outside the test set have a value of {name!r}")
        lowest = measured.min()
        highest = measured.max()
        if lowest == highest:
            raise ValueError(f"The target {name!r} is {lowest:g} at every point, so there is nothing to learn.")
        if clamp is not None and (lowest < clamp[0] or highest > clamp[1]):
            raise ValueError(
                f"{name!r} runs from {lowest:g} to {highest:g}, which is outside clamp={clamp}. "
                "Widen the clamp, or correct those rows."
            )
        if any(np.isnan(values[train]).all() for train, _ in plan.folds):
            raise ValueError(
                f"A fold has no training row with a value of {name!r}. Use smaller groups, or model it alone."
            )


def _require_complete_centres(source: PatchSource, predictors: tuple[Predictor, ...]) -> None:
    n_incomplete = np.count_nonzero(~find_complete(source.centres, predictors))
    if n_incomplete:
        raise ValueError(
            f"{n_incomplete} samples have a missing value in their centre cell, so the patches or their "
            "files changed after they were prepared. Prepare them again."
        )


def _drop_constant_predictors(
    source: PatchSource, predictors: tuple[Predictor, ...], rows: np.ndarray
) -> tuple[PatchSource, tuple[Predictor, ...]]:
    """Return `source` and `predictors` without the predictors that are constant at `rows`, and warn of those."""
    encoding = Encoding.fit(predictors, source.centres[rows])
    if not encoding.channels:
        raise ValueError("Every predictor is constant at the training points, so there is nothing to learn from.")
    if not encoding.constant_predictors:
        return source, predictors
    names = join_names(predictor.name for predictor in encoding.constant_predictors)
    warn_user(f"Dropped as constant at the training points: {names}.")
    kept = encoding.informative_indices
    return source.select_predictors(kept), tuple(predictors[position] for position in kept)


def _inner_groups(plan: FoldPlan) -> np.ndarray:
    """Return the groups that a learner keeps whole when it sets rows aside, as for early stopping.

    They are the plan's groups, unless those are so few that setting one aside would cost a large share of the rows.
    Then they are smaller blocks or, failing that, single sites.
    """
    fewest_groups = min(len(np.unique(plan.groups[train])) for train, _ in plan.folds)
    if fewest_groups >= 2 * STOPPING_PARTS:
        return plan.groups
    sites = plan.sites.merge_dates()
    blocks = assign_blocks(sites, automatic_block_size(sites, STOPPING_PARTS))
    if len(np.unique(blocks)) >= STOPPING_PARTS:
        return blocks
    return plan.sites.site


def _ceilings(recipe: Recipe, observed: np.ndarray) -> tuple[float, ...]:
    """Return the highest value that each target can take. A property has one ceiling at all its depths."""
    n_depths = len(recipe.depths) or 1
    units_by_property = recipe.units[::n_depths]
    values_by_property = np.hsplit(observed, len(recipe.properties))
    ceilings = []
    for name, units, values in zip(recipe.properties, units_by_property, values_by_property, strict=True):
        _, ceiling = natural_range(name, units, values)
        ceilings += [ceiling] * n_depths
    return tuple(ceilings)
