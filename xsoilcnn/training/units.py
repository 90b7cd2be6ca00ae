"""Units of training, each one configuration on one set of rows from one seed, as Dask tasks."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import dask
import numpy as np

from xsoilcnn._progress import progress_bar
from xsoilcnn.learners.protocol import Learner, Member
from xsoilcnn.samples.transforms import Transform
from xsoilcnn.training.data import Clamp, TrainingData
from xsoilcnn.uncertainty.ensemble import ensemble_statistics


@dataclass(frozen=True, eq=False)
class Unit:
    learner: Learner
    train: np.ndarray
    scored: np.ndarray
    seed: int


@dataclass(frozen=True, eq=False)
class Outcome:
    """A trained member, and its (row, target) predictions of the scored rows on the modelled scale."""

    member: Member
    predicted: np.ndarray


def run_units(data: TrainingData, units: Sequence[Unit], label: str, progress: bool | None) -> list[Outcome]:
    run = uuid.uuid4().hex
    shared = dask.delayed(data, name=f"samples-{run}", traverse=False)
    # The unit is bound to the function, or Dask would take the dataclass apart.
    tasks = [
        dask.delayed(partial(_run_unit, unit), name=f"unit-{run}-{index}")(shared) for index, unit in enumerate(units)
    ]
    with progress_bar(label, progress):
        return list(dask.compute(*tasks))


def median_of(outcomes: Sequence[Outcome], transform: Transform, clamps: Sequence[Clamp]) -> np.ndarray:
    """The native (row, target) median of units that scored the same rows."""
    members = np.stack([outcome.predicted for outcome in outcomes])
    medians = [ensemble_statistics(members[..., t], transform, clamp)["median"] for t, clamp in enumerate(clamps)]
    return np.column_stack(medians)


def _run_unit(unit: Unit, data: TrainingData) -> Outcome:
    encoding = data.encoding(unit.train)
    if not encoding.channels:
        raise ValueError(
            "Every predictor is constant in a fold's training rows. Use smaller groups or more predictors."
        )
    targets = data.transform.forward(data.observed[unit.train])
    member = unit.learner.fit(data.patches(unit.train, encoding), targets, data.groups[unit.train], unit.seed)
    if not len(unit.scored):
        return Outcome(member, np.empty((0, targets.shape[1]), np.float32))
    engine = unit.learner.engine([member], len(encoding.channels), targets.shape[1])
    return Outcome(member, engine.predict_patches(data.patches(unit.scored, encoding))[0])
