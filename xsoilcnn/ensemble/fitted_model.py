"""A fitted model: the final ensemble of seeds, and the held-out predictions that calibrate its bands."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pyproj import CRS

from xsoilcnn._core.workers import Caching
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.geo.geodesy import Space
from xsoilcnn.learners.protocol import Engine, Learner, Member
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.targets.kinds import TargetSet
from xsoilcnn.targets.scales import Clamp
from xsoilcnn.uncertainty.predictive import PredictiveDistribution


@dataclass(frozen=True, eq=False)
class SeedEnsemble(Caching):
    """One configuration, trained on one set of rows under several seeds.

    Attributes
    ----------
    learner
        The configuration.
    encoding
        How raw predictors become the members' inputs.
    members
        What was learned, one for each seed.
    clamps
        The range that each target's predictions are kept in.
    """

    learner: Learner
    encoding: Encoding
    members: tuple[Member, ...]
    clamps: tuple[Clamp, ...]

    _caches_not_pickled = ("engine",)

    @property
    def window(self) -> int:
        """The side of the largest window that the members read, in cells."""
        return self.learner.used_windows[-1]

    @property
    def n_outputs(self) -> int:
        """The number of values that a member predicts for each row, which is one for each numeric target."""
        return len(self.clamps)

    @cached_property
    def engine(self) -> Engine:
        """The object that runs all members on tiles or patches."""
        return self.learner.engine(self.members, len(self.encoding.channels), self.n_outputs)


@dataclass(frozen=True, eq=False)
class CVResult:
    """One cross-validation of the configuration, which calibrates intervals, smearing and the AOA.

    Attributes
    ----------
    design
        The name of the resampling design.
    rows
        The out-of-fold predictions, with each one's group, cross-fold DI, and position among the training rows.
    dissimilarity
        The dissimilarity index, with the threshold that these folds give.
    fold_models
        An ensemble for each fold if CV+ is possible, and otherwise none.
    reserved_by_fold
        The fold models' native predictions for the rows of `FittedModel.reserved`, of shape (n_folds, n_rows).
    """

    design: str
    rows: pd.DataFrame
    dissimilarity: Dissimilarity
    fold_models: tuple[SeedEnsemble, ...]
    reserved_by_fold: np.ndarray


class ReservedCells(NamedTuple):
    """The x and y, and the encoded predictors, of each sample in `FittedModel.reserved`."""

    coordinates: np.ndarray
    channels: np.ndarray


@dataclass(frozen=True, eq=False)
class FittedModel:
    """All that a map needs: the final ensemble, with what calibrates and describes it.

    Attributes
    ----------
    recipe
        How the training samples were made.
    final
        The ensemble that predicts.
    sources
        The cross-validations that can calibrate bands, by name. The first is that of the run that made the model.
    reserved
        The final ensemble's predictions of the calibration and test rows.
    training
        The training rows, with the columns `x`, `y`, `sample` and `group`, and `observed_<t>` and `predicted_<t>` for
        the target at each position t. For samples from a cube, it also holds what the probe compares.
    dropped
        The points that preparation lost.
    selection
        The frozen choice of configuration, and the values that the search tried.
    reserved_cells
        What the spread of the reserved rows depends on. Formats 1 and 2 lack it.
    distributions
        Each target's predictive distribution, by the name of its source or "split". Formats 1 and 2 lack them.
    """

    recipe: Recipe
    final: SeedEnsemble
    sources: dict[str, CVResult]
    reserved: pd.DataFrame
    training: pd.DataFrame
    dropped: pd.DataFrame
    selection: dict[str, Any]
    reserved_cells: ReservedCells | None = None
    distributions: dict[str, tuple[PredictiveDistribution, ...]] = field(default_factory=dict)

    @property
    def target_set(self) -> TargetSet:
        """The targets, with their kinds and scales."""
        return self.recipe.target_set

    @property
    def space(self) -> Space:
        """The space in which distances between rows are measured."""
        return Space(CRS.from_wkt(self.recipe.crs))

    @property
    def primary_source(self) -> str:
        """The name of the cross-validation that calibrates bands by default."""
        return next(iter(self.sources))

    @property
    def primary_cv(self) -> CVResult:
        """The cross-validation that calibrates bands by default."""
        return self.sources[self.primary_source]

    @property
    def predictions(self) -> pd.DataFrame:
        """All held-out predictions: the out-of-fold rows, then the calibration and test rows."""
        return pd.concat([self.primary_cv.rows.drop(columns="position"), self.reserved])

    def has_role(self, role: str) -> bool:
        """Return whether the design reserved any rows for the role "calibration" or "test"."""
        return bool((self.reserved.role == role).any())

    def training_predictions(self, target: str) -> pd.DataFrame:
        """Return a table like `predictions` of all rows that the final ensemble learned from.

        It includes the rows where `target` was not measured.
        """
        position = self.recipe.targets.index(target)
        rows = self.training.set_index("sample")
        return rows[["group", "x", "y"]].assign(
            role="train",
            fold=-1,
            target=target,
            observed=rows[f"observed_{position}"],
            predicted=rows[f"predicted_{position}"],
        )

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """A cache for calibrations and digests that were worked out from the model's rows."""
        return {}
