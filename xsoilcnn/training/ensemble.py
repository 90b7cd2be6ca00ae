"""The calibrated ensemble: all that a map needs."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from dask.base import tokenize

from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.cube.grid import Resolution
from xsoilcnn.learners.protocol import Engine, Learner, Member
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.samples.transforms import Transform
from xsoilcnn.training.data import Clamp
from xsoilcnn.uncertainty.applicability import Dissimilarity


@dataclass(frozen=True, eq=False)
class Ensemble:
    """One configuration under several seeds, with its encoding and calibration.

    Attributes
    ----------
    design
        The folds that calibrated it, in words.
    predictions
        Out-of-fold rows (role "cv"), and any "calibration" and "test" rows.
    dropped
        The points that preparation lost.
    selection
        The frozen choice behind it, and the values that the search tried.
    """

    recipe: Recipe
    learner: Learner
    encoding: Encoding
    members: tuple[Member, ...]
    clamps: tuple[Clamp, ...]
    dissimilarity: Dissimilarity
    design: str
    predictions: pd.DataFrame
    dropped: pd.DataFrame
    selection: dict[str, Any]

    @property
    def transform(self) -> Transform:
        return Transform(self.recipe.transform)

    @property
    def window(self) -> int:
        return self.learner.used_windows[-1]

    @cached_property
    def token(self) -> str:
        """A digest of everything that shapes a map."""
        weights = [(sorted(member.arrays.items()), member.estimators) for member in self.members]
        settings = repr((self.recipe.to_json(), self.learner.digest, self.encoding, self.clamps))
        return tokenize(settings, weights, self.residuals, vars(self.dissimilarity))

    @cached_property
    def engine(self) -> Engine:
        return self.learner.engine(self.members, len(self.encoding.channels), len(self.recipe.targets))

    @cached_property
    def residuals(self) -> dict[str, tuple[np.ndarray, ...]]:
        """By role and then target: observed − predicted, on the modelled scale. Test rows have none."""
        rows = self.predictions
        errors = np.subtract(*self.transform.forward(rows[["observed", "predicted"]].to_numpy().T))
        return {
            role: tuple(errors[(rows.role == role) & (rows.target == name)] for name in self.recipe.targets)
            for role in ("cv", "calibration")
        }

    @property
    def interval_role(self) -> str:
        """The rows whose residuals set the intervals: the calibration set if there is one."""
        return "calibration" if any(map(len, self.residuals["calibration"])) else "cv"

    def require_resolution(self, resolution: Resolution | None, subject: str) -> None:
        own = self.recipe.resolution
        if own is not None and resolution is not None and not own.matches(resolution):
            raise ValueError(
                f"{subject} a resolution of {resolution}, but the model was trained at {own}, so its windows would "
                "cover other ground. Resample with xs.open_predictors(..., like=a_grid_at_that_resolution), "
                "or train at this one."
            )

    def __getstate__(self) -> dict[str, Any]:
        """Workers build their own engine."""
        return {field.name: getattr(self, field.name) for field in fields(self)}
