"""Scoring sets of predictors on the folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from xsoilcnn._core.workers import Workers
from xsoilcnn.evaluation.metrics import METRICS
from xsoilcnn.evaluation.ranking import direction, folds_are_scored_apart
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.tasks import FitResult, FitTask, median_of, seeds_for

Subset = tuple[int, ...]

SUBSETS_PER_GRAPH = 2000


@dataclass(frozen=True)
class Trial:
    """The score of some predictors, by position. `gain` is signed so that higher is better, and −inf if none."""

    subset: Subset
    score: float
    se: float
    gain: float
    error: Exception | None


class SubsetScorer:
    """Scores every set on the same folds and seeds, and keeps the record."""

    def __init__(
        self,
        data: TrainingData,
        plan: FoldPlan,
        learner: Learner,
        seeds: Sequence[int],
        metric: str,
        pooled: bool,
        progress: bool | None,
    ) -> None:
        self._data, self._plan, self._learner, self._seeds = data, plan, learner, seeds_for(learner, seeds)
        self._metric, self._sign = METRICS[metric], direction(metric, data.observed.shape[1])
        self.pooled = pooled or not folds_are_scored_apart([len(validation) for _, validation in plan.folds])
        self._workers = Workers(data, progress)
        self.n_predictors = len(data.recipe.predictors)
        self.trials: list[Trial] = []

    def best_of(self, subsets: Sequence[Subset]) -> Trial:
        """Try `subsets`, and return the best; the first on ties."""
        start, per_subset = len(self.trials), len(self._plan.folds) * len(self._seeds)
        for first in range(0, len(subsets), SUBSETS_PER_GRAPH):
            part = subsets[first : first + SUBSETS_PER_GRAPH]
            units = [unit for subset in part for unit in self._units(subset)]
            outcomes = self._workers.run(units, f"Trying sets of {len(part[0])}")
            for index, subset in enumerate(part):
                self._record(subset, outcomes[index * per_subset : (index + 1) * per_subset])
        return max(self.trials[start:], key=lambda trial: trial.gain)

    def ranked(self, subset: Subset) -> Trial:
        """Try `subset`, and order it by how much the validation error rises when each predictor is shuffled."""
        jobs = [partial(_predict_and_shuffle, unit) for unit in self._units(subset)]
        outcomes, rises = zip(*self._workers.run(jobs, f"Ranking {len(subset)} predictors"), strict=True)
        order = np.argsort(-np.sum(rises, axis=0), kind="stable")
        return self._record(tuple(subset[position] for position in order), outcomes)

    def _units(self, subset: Subset) -> list[FitTask]:
        return [FitTask(self._learner, *fold, seed, subset) for fold in self._plan.folds for seed in self._seeds]

    def _record(self, subset: Subset, outcomes: Sequence[FitResult]) -> Trial:
        error = next((outcome.error for outcome in outcomes if outcome.error), None)
        observed, seeds = self._data.observed, len(self._seeds)
        medians = [
            median_of(outcomes[fold * seeds : (fold + 1) * seeds], self._data, train)
            for fold, (train, _) in enumerate(self._plan.folds)
        ]
        held_out = [observed[validation] for _, validation in self._plan.folds]
        by_fold = pd.Series(map(self._over_targets, held_out, medians))
        score = self._over_targets(np.vstack(held_out), np.vstack(medians)) if self.pooled else by_fold.mean()
        score = np.nan if error else score
        self.trials.append(
            Trial(subset, score, by_fold.sem(), -np.inf if np.isnan(score) else self._sign * score, error)
        )
        return self.trials[-1]

    def _over_targets(self, observed: np.ndarray, predicted: np.ndarray) -> float:
        return float(np.mean(list(map(self._metric, observed.T, predicted.T))))


def _predict_and_shuffle(unit: FitTask, data: TrainingData) -> tuple[FitResult, np.ndarray]:
    """A unit's outcome, and each of its predictors' rise in the sum of squared, standardised errors."""
    assert unit.only is not None
    outcome = replace(unit, keeps_member=True)(data)
    if outcome.member is None:
        return outcome, np.zeros(len(unit.only))
    encoding, member, outcome.member = data.encoding(unit.train, unit.only), outcome.member, None
    engine = unit.learner.engine([member], len(encoding.channels), data.observed.shape[1])
    raw, truth = data.source.read(unit.scored, data.source.window), data.transform.forward(data.observed[unit.scored])
    variance = np.nanvar(data.transform.forward(data.observed[unit.train]), axis=0)
    patches = Patches(raw, data.places[unit.scored], np.arange(len(raw)), encoding)
    # Donors are training rows, since a fold may be one place, where shuffling its own rows changes nothing.
    donors = np.random.default_rng(unit.seed).choice(unit.train, len(raw))
    donated = data.source.read(donors, data.source.window)
    losses = []
    for predictor in unit.only:
        original = raw[:, predictor].copy()
        raw[:, predictor] = donated[:, predictor]
        losses.append(np.nansum((engine.predict_patches(patches)[0] - truth) ** 2 / variance))
        raw[:, predictor] = original
    return outcome, np.array(losses) - np.nansum((outcome.predicted - truth) ** 2 / variance)
