"""Scoring sets of predictors on the folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from xsoilcnn._core.workers import Workers
from xsoilcnn.evaluation.metrics import METRICS
from xsoilcnn.evaluation.ranking import can_score_each_fold, metric_direction
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.tasks import FitResult, FitTask, median_prediction, seeds_for

# The positions of some predictors.
Subset = tuple[int, ...]

# A long list of sets is run in parts, which bounds the size of a Dask graph and of its results.
SUBSETS_PER_GRAPH = 2000


@dataclass(frozen=True, eq=False)
class Trial:
    """How one set of predictors scored.

    Attributes
    ----------
    score : float
        The metric, or NaN if a task failed.
    se : float
        The standard error of the metric over the folds.
    gain : float
        The score, signed so that higher is better, and −inf if there is none.
    error : Exception or None
        The first failure among its tasks.
    """

    subset: Subset
    score: float
    se: float
    gain: float
    error: Exception | None


class SubsetScorer:
    """Scores every set of predictors on the same folds and seeds.

    Attributes
    ----------
    is_pooled : bool
        Whether all out-of-fold rows are scored together, because that was asked for or because the folds are tiny.
    trials : list of Trial
        Every set that was scored, in order.
    """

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
        self._data = data
        self._plan = plan
        self._learner = learner
        self._seeds = seeds_for(learner, seeds)
        self._metric = METRICS[metric]
        self._sign = metric_direction(metric, data.n_targets)
        self._workers = Workers(data, progress)
        self.is_pooled = pooled or not can_score_each_fold([len(validation) for _, validation in plan.folds])
        self.n_predictors = len(data.recipe.predictors)
        self.trials: list[Trial] = []

    def find_best(self, subsets: Sequence[Subset]) -> Trial:
        """Score `subsets`, which are all of one size, and return the best. Of equals, the first wins."""
        tasks_per_subset = len(self._plan.folds) * len(self._seeds)
        trials = []
        for first in range(0, len(subsets), SUBSETS_PER_GRAPH):
            batch = subsets[first : first + SUBSETS_PER_GRAPH]
            tasks = [task for subset in batch for task in self._tasks(subset)]
            results = self._workers.run(tasks, f"Trying sets of {len(batch[0])}")
            for subset, subset_results in zip(batch, _split(results, tasks_per_subset), strict=True):
                trials.append(self._score(subset, subset_results))
        self.trials += trials
        return max(trials, key=lambda trial: trial.gain)

    def score_and_rank(self, subset: Subset) -> Trial:
        """Score `subset`, and order its predictors by how much shuffling each one raises the validation error."""
        jobs = [partial(_fit_and_shuffle, task) for task in self._tasks(subset)]
        outputs = self._workers.run(jobs, f"Ranking {len(subset)} predictors")
        results, loss_increases = zip(*outputs, strict=True)
        order = np.argsort(-np.sum(loss_increases, axis=0), kind="stable")
        trial = self._score(tuple(subset[position] for position in order), results)
        self.trials.append(trial)
        return trial

    def _tasks(self, subset: Subset) -> list[FitTask]:
        """Return a task for each fold and, within it, each seed."""
        return [
            FitTask(self._learner, train, validation, seed, subset)
            for train, validation in self._plan.folds
            for seed in self._seeds
        ]

    def _score(self, subset: Subset, results: Sequence[FitResult]) -> Trial:
        """Turn the results of a subset's `_tasks` into a trial."""
        observed = []
        predicted = []
        for (train, validation), fold_results in zip(self._plan.folds, _split(results, len(self._seeds)), strict=True):
            observed.append(self._data.observed[validation])
            predicted.append(median_prediction(fold_results, self._data, train))
        fold_scores = pd.Series(map(self._mean_over_targets, observed, predicted))

        error = next((result.error for result in results if result.error), None)
        if error:
            score = np.nan
        elif self.is_pooled:
            score = self._mean_over_targets(np.vstack(observed), np.vstack(predicted))
        else:
            score = fold_scores.mean()
        gain = -np.inf if np.isnan(score) else self._sign * score
        return Trial(subset, score, fold_scores.sem(), gain, error)

    def _mean_over_targets(self, observed: np.ndarray, predicted: np.ndarray) -> float:
        """Return the metric of arrays of shape ``(n_rows, n_targets)``, averaged over the targets."""
        return float(np.mean(list(map(self._metric, observed.T, predicted.T))))


def _split(results: Sequence[FitResult], size: int) -> list[Sequence[FitResult]]:
    """Cut `results` into consecutive parts of `size`."""
    return [results[start : start + size] for start in range(0, len(results), size)]


def _fit_and_shuffle(task: FitTask, data: TrainingData) -> tuple[FitResult, np.ndarray]:
    """Run `task`, and measure how much its model misses each of its predictors.

    Returns
    -------
    result : FitResult
        Without its member.
    loss_increases : ndarray of shape (n_predictors_in_subset,)
        How much the sum of squared, standardised errors rises when a predictor takes its patches from other rows.
    """
    assert task.subset is not None
    result = replace(task, returns_member=True)(data)
    if result.member is None:
        return result, np.zeros(len(task.subset))
    encoding = data.fit_encoding(task.train, task.subset)
    engine = task.learner.engine([result.member], len(encoding.channels), data.n_outputs)
    observed = data.encode_targets(task.scored)
    variance = np.nanvar(data.encode_targets(task.train), axis=0)

    def loss(predicted: np.ndarray) -> float:
        return np.nansum((predicted - observed) ** 2 / variance)

    # Donors are training rows, since a fold may be one place, where shuffling its own rows changes nothing.
    donors = np.random.default_rng(task.seed).choice(task.train, len(task.scored))
    donor_patches = data.source.read(donors, data.source.window)
    # `patches` reads from `shuffled`, in which one predictor at a time is replaced.
    shuffled = data.source.read(task.scored, data.source.window)
    patches = Patches(shuffled, data.model_coordinates[task.scored], np.arange(len(shuffled)), encoding)
    losses = []
    for predictor in task.subset:
        original = shuffled[:, predictor].copy()
        shuffled[:, predictor] = donor_patches[:, predictor]
        losses.append(loss(engine.predict_patches(patches)[0]))
        shuffled[:, predictor] = original
    return replace(result, member=None), np.array(losses) - loss(result.predicted)
