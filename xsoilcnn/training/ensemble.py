"""The calibrated ensemble: all that a map needs."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from dask.base import tokenize

from xsoilcnn._checks import whole_number
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.cube.grid import Resolution
from xsoilcnn.learners.protocol import Engine, Learner, Member
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.samples.transforms import Transform
from xsoilcnn.training.data import Clamp
from xsoilcnn.training.tables import prediction_table
from xsoilcnn.training.tuning import Tuning
from xsoilcnn.training.units import Unit, median_of, run_units
from xsoilcnn.uncertainty.applicability import Dissimilarity


@dataclass(frozen=True, eq=False)
class Ensemble:
    """One configuration under several seeds, with its encoding and calibration.

    Attributes
    ----------
    design
        The folds that calibrated it, in words.
    predictions
        Out-of-fold rows (role "cv"), which calibrate intervals and smearing, and any test rows.
    """

    recipe: Recipe
    learner: Learner
    encoding: Encoding
    members: tuple[Member, ...]
    clamps: tuple[Clamp, ...]
    dissimilarity: Dissimilarity
    design: str
    predictions: pd.DataFrame

    @property
    def transform(self) -> Transform:
        return Transform(self.recipe.transform)

    @property
    def window(self) -> int:
        return self.learner.used_windows[-1]

    @cached_property
    def token(self) -> str:
        """A digest of everything that shapes a map."""
        weights = [sorted(member.arrays.items()) for member in self.members]
        settings = repr((self.recipe.to_json(), self.learner, self.encoding, self.clamps))
        return tokenize(settings, weights, self.residuals, vars(self.dissimilarity))

    @cached_property
    def engine(self) -> Engine:
        return self.learner.engine(self.members, len(self.encoding.channels), len(self.recipe.targets))

    @cached_property
    def residuals(self) -> tuple[np.ndarray, ...]:
        """Per target, out-of-fold observed − predicted on the modelled scale."""
        held_out = self.predictions[self.predictions.role == "cv"]
        pairs = (held_out.loc[held_out.target == name, ["observed", "predicted"]] for name in self.recipe.targets)
        return tuple(np.subtract(*self.transform.forward(pair.to_numpy().T)) for pair in pairs)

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


def finalize(tuning: Tuning, seeds: int | Iterable[int], progress: bool | None) -> Ensemble:
    data, plan, config = tuning.data, tuning.plan, tuning.chosen
    units = [Unit(tuning.grid[config], plan.final, plan.test, seed) for seed in as_seeds(seeds, tuning.seeds[0])]
    outcomes = run_units(data, units, "Training the ensemble", progress)
    encoding, clamps = data.encoding(plan.final), data.clamps(plan.final)
    tested = prediction_table(data, plan.test, median_of(outcomes, data.transform, clamps), fold=-1)
    return Ensemble(
        data.recipe,
        tuning.grid[config],
        encoding,
        tuple(outcome.member for outcome in outcomes),
        clamps,
        Dissimilarity.fit(encoding.encode_table(data.centres), plan.final, plan.folds),
        plan.design,
        pd.concat([tuning.out_of_fold(config).assign(role="cv"), tested.assign(role="test")]),
    )


def as_seeds(seeds: int | Iterable[int], first: int) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(first, first + whole_number("seeds", seeds)))
    listed = [whole_number("A seed", seed, 0) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be a count, or a list of different seeds, not {listed}.")
    return listed
