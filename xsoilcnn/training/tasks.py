"""A unit of training: one configuration, on one set of rows, from one seed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xsoilcnn._core.checks import as_integer
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.learners.protocol import Learner, Member
from xsoilcnn.training.data import TrainingData
from xsoilcnn.uncertainty.statistics import target_statistics

# A count, or the seeds themselves.
Seeds = int | Iterable[int]


def consecutive_seeds(random_state: int, count: int) -> tuple[int, ...]:
    first = as_integer("random_state", random_state, 0)
    return tuple(range(first, first + as_integer("The number of seeds", count)))


def as_seeds(seeds: Seeds, first: int) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(consecutive_seeds(first, seeds))
    listed = [as_integer("A seed", seed, 0) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be a count, or a list of different seeds, not {listed}.")
    return listed


def seeds_for(learner: Learner, seeds: Sequence[int]) -> Sequence[int]:
    return seeds if learner.is_random else seeds[:1]


@dataclass(eq=False)
class FitResult:
    """A unit's (row, target) predictions on the modelled scale and its member's `info`, or its `error`.

    `parts` are the predictions of the models that it combines.
    """

    predicted: np.ndarray
    info: dict[str, Any] = field(default_factory=dict)
    member: Member | None = None
    error: Exception | None = None
    parts: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class FitTask:
    """Calling it trains on the rows `train` and predicts the rows `scored`.

    Attributes
    ----------
    only
        The positions of the predictors to use, if not all.
    keeps_member
        Whether the outcome carries the weights. A search's would fill the memory.
    trained
        Weights from an earlier call, which save training again.
    """

    learner: Learner
    train: np.ndarray
    scored: np.ndarray
    seed: int
    only: tuple[int, ...] | None = None
    keeps_member: bool = False
    trained: Member | None = None

    def __call__(self, data: TrainingData) -> FitResult:
        predicted = np.full((len(self.scored), data.observed.shape[1]), np.nan, np.float32)
        parts: dict[str, np.ndarray] = {}
        try:
            encoding, member = self._fit(data)
            if len(self.scored):
                engine = self.learner.engine([member], len(encoding.channels), predicted.shape[1])
                (result,), each = engine.predict_with_parts(data.patches(self.scored, encoding))
                if not np.isfinite(result).all():
                    raise FloatingPointError("The model predicted values that are not finite.")
                predicted, parts = result, {name: own for name, (own,) in each.items()}
        except Exception as error:  # one configuration's failure must not cost the others' results
            return FitResult(predicted, error=error)
        return FitResult(predicted, member.info, member if self.keeps_member else None, parts=parts)

    def _fit(self, data: TrainingData) -> tuple[Encoding, Member]:
        encoding = data.encoding(self.train, self.only)
        if not encoding.channels:
            raise ValueError("Every predictor is constant in a fold's training rows. Use smaller groups.")
        targets = data.transform.forward(data.observed[self.train])
        patches, groups = data.patches(self.train, encoding), data.groups[self.train]
        return encoding, self.trained or self.learner.fit(patches, targets, groups, self.seed)


def median_of(outcomes: Sequence[FitResult], data: TrainingData, train: np.ndarray) -> np.ndarray:
    """The native (row, target) median of units that trained on `train` and scored the same rows."""
    members = np.stack([outcome.predicted for outcome in outcomes])
    return np.column_stack([own["median"] for own in target_statistics(members, data.transform, data.clamps(train))])


def raise_first_failure(outcomes: Sequence[FitResult], context: str) -> None:
    errors = [outcome.error for outcome in outcomes if outcome.error]
    if errors:
        errors[0].add_note(f"{len(errors)} of {len(outcomes)} units failed {context}; this is the first.")
        raise errors[0]
