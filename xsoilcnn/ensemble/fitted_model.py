"""The calibrated ensemble: all that a map needs."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pyproj import CRS

from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.geo.geodesy import Space
from xsoilcnn.geo.grid import Resolution
from xsoilcnn.learners.protocol import Engine, Learner, Member
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.targets.transforms import Clamp, Transforms


@dataclass(frozen=True, eq=False)
class SeedEnsemble:
    """One configuration trained on one set of rows under several seeds, with each target's clamp."""

    learner: Learner
    encoding: Encoding
    members: tuple[Member, ...]
    clamps: tuple[Clamp, ...]

    @property
    def window(self) -> int:
        return self.learner.used_windows[-1]

    @cached_property
    def engine(self) -> Engine:
        return self.learner.engine(self.members, len(self.encoding.channels), len(self.clamps))

    def __getstate__(self) -> dict[str, Any]:
        """Workers build their own engine."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False)
class CVResult:
    """One cross-validation of the configuration, which calibrates intervals, smearing and the AOA.

    Attributes
    ----------
    rows
        The out-of-fold predictions, with each one's group, cross-fold DI, and position among the training rows.
    fold_models
        For CV+, a committee per fold; otherwise none.
    reserved_by_fold
        (fold, line): the fold models' native predictions for the lines of `FittedModel.reserved`.
    """

    design: str
    rows: pd.DataFrame
    dissimilarity: Dissimilarity
    fold_models: tuple[SeedEnsemble, ...]
    reserved_by_fold: np.ndarray


@dataclass(frozen=True, eq=False)
class FittedModel:
    """The final committee, with what calibrates and describes it.

    Attributes
    ----------
    sources
        By name. The first is the model's own run.
    reserved
        Its predictions of the calibration and test rows.
    training
        A line per training row: `x`, `y`, `sample`, `group`, and `observed_<t>` and `predicted_<t>` for each target's
        position. For samples from a cube, also what the probe compares.
    dropped
        The points that preparation lost.
    selection
        The frozen choice behind it, and the values that the search tried.
    """

    recipe: Recipe
    final: SeedEnsemble
    sources: dict[str, CVResult]
    reserved: pd.DataFrame
    training: pd.DataFrame
    dropped: pd.DataFrame
    selection: dict[str, Any]

    @property
    def transform(self) -> Transforms:
        return self.recipe.transform

    @property
    def space(self) -> Space:
        """Where distances between its rows are measured."""
        return Space(CRS.from_wkt(self.recipe.crs))

    @property
    def primary_cv(self) -> CVResult:
        return next(iter(self.sources.values()))

    @property
    def predictions(self) -> pd.DataFrame:
        return pd.concat([self.primary_cv.rows.drop(columns="position"), self.reserved])

    def at_training_rows(self, target: str) -> pd.DataFrame:
        """As `predictions`, for all rows that the final committee learned from; also those that lack `target`."""
        position, rows = self.recipe.targets.index(target), self.training.set_index("sample")
        values = {name: rows[f"{name}_{position}"] for name in ("observed", "predicted")}
        return rows[["group", "x", "y"]].assign(role="train", fold=-1, target=target, **values)

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """Calibrations that were already worked out from its rows."""
        return {}

    def require_resolution(self, resolution: Resolution | None, subject: str) -> None:
        own = self.recipe.resolution
        if own is not None and resolution is not None and not own.matches(resolution):
            raise ValueError(
                f"{subject} a resolution of {resolution}, but the model was trained at {own}, so its windows would "
                "cover other ground. Resample with xs.open_predictors(..., like=a_grid_at_that_resolution), "
                "or train at this one."
            )
