"""One task of training: one configuration, on one set of rows, from one seed. The manual calls it a unit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xsoilcnn._core.checks import as_integer
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.learners.protocol import Learner, Member
from xsoilcnn.training.data import TrainingData

# A count, or the seeds themselves.
Seeds = int | Iterable[int]


@dataclass(eq=False)
class FitResult:
    """What a `FitTask` returns.

    Attributes
    ----------
    predicted : ndarray of shape (n_scored, n_outputs)
        On the modelled scale. It is NaN if the task failed.
    info : dict
        The member's `info`.
    member : Member or None
        What was learned, if the task was asked to return it.
    error : Exception or None
        Why the task failed, if it did.
    parts : dict of str to ndarray
        By name, the predictions of the models that a combined model is made of.
    """

    predicted: np.ndarray
    info: dict[str, Any] = field(default_factory=dict)
    member: Member | None = None
    error: Exception | None = None
    parts: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class FitTask:
    """Calling it with the run's data trains `learner` on the rows `train` and predicts the rows `scored`.

    Attributes
    ----------
    subset : tuple of int or None
        The positions of the predictors to use, if not all.
    returns_member : bool
        Whether the result carries the member. Those of a whole search would fill the memory.
    member : Member or None
        A member from an earlier call, which is used in place of training again.
    """

    learner: Learner
    train: np.ndarray
    scored: np.ndarray
    seed: int
    subset: tuple[int, ...] | None = None
    returns_member: bool = False
    member: Member | None = None

    def __call__(self, data: TrainingData) -> FitResult:
        try:
            encoding = data.fit_encoding(self.train, self.subset)
            member = self.member or self._fit(data, encoding)
            predicted, parts = self._predict(data, encoding, member)
        except Exception as error:  # One configuration's failure must not cost the others' results.
            return FitResult(self._no_predictions(data), error=error)
        return FitResult(predicted, member.info, member if self.returns_member else None, parts=parts)

    def _fit(self, data: TrainingData, encoding: Encoding) -> Member:
        if not encoding.channels:
            raise ValueError("Every predictor is constant in a fold's training rows. Use smaller groups.")
        patches = data.patches(self.train, encoding)
        return self.learner.fit(patches, data.encode_targets(self.train), data.groups[self.train], self.seed)

    def _predict(
        self, data: TrainingData, encoding: Encoding, member: Member
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the predictions of the scored rows by `member`, and by each of its parts."""
        if len(self.scored) == 0:
            return self._no_predictions(data), {}
        engine = self.learner.engine([member], len(encoding.channels), data.n_outputs)
        predicted, parts = engine.predict_with_parts(data.patches(self.scored, encoding))
        if not np.isfinite(predicted).all():
            raise FloatingPointError("The model predicted values that are not finite.")
        # An engine predicts for several members at once, and this one has a single member.
        return predicted[0], {name: values[0] for name, values in parts.items()}

    def _no_predictions(self, data: TrainingData) -> np.ndarray:
        return np.full((len(self.scored), data.n_outputs), np.nan, np.float32)


def median_prediction(results: Sequence[FitResult], data: TrainingData, train: np.ndarray) -> np.ndarray:
    """Return the median of tasks that trained on the rows `train` and scored the same rows.

    It is in native units, and has the shape ``(n_scored, n_targets)``.
    """
    predictions = np.stack([result.predicted for result in results])
    by_target = data.target_set.decode(predictions, data.clamps(train))
    return np.column_stack([statistics["median"] for statistics in by_target])


def raise_first_failure(results: Sequence[FitResult], context: str) -> None:
    """Raise the error of the first task that failed, if any did, with a note of how many did."""
    errors = [result.error for result in results if result.error]
    if errors:
        errors[0].add_note(f"{len(errors)} of {len(results)} units failed {context}; this is the first.")
        raise errors[0]


def consecutive_seeds(random_state: int, n_seeds: int) -> tuple[int, ...]:
    """Return `n_seeds` seeds that count up from `random_state`."""
    first = as_integer("random_state", random_state, 0)
    return tuple(range(first, first + as_integer("The number of seeds", n_seeds)))


def as_seeds(seeds: Seeds, random_state: int) -> list[int]:
    """Check a user's list of seeds, or turn their count into seeds from `random_state` on."""
    if not isinstance(seeds, Iterable):
        return list(consecutive_seeds(random_state, seeds))
    listed = [as_integer("A seed", seed, 0) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be a count, or a list of different seeds, not {listed}.")
    return listed


def seeds_for(learner: Learner, seeds: Sequence[int]) -> Sequence[int]:
    """Return the seeds that are worth training: only the first, if `learner` gives the same for all."""
    return seeds if learner.is_random else seeds[:1]
