"""Scoring the whole grid on the test set, after the choice is frozen."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn._core.workers import Workers
from xsoilcnn.evaluation.bootstrap import Bootstrap
from xsoilcnn.evaluation.metrics import METRICS, score
from xsoilcnn.evaluation.ranking import metric_direction
from xsoilcnn.training.choice import Choice
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.results import SearchResult
from xsoilcnn.training.tasks import median_prediction

# Each replicate scores every fold model of every configuration, so they are fewer than elsewhere.
N_REPLICATES = 200
# Draws are counted for this many groups at a time, to bound the memory.
GROUPS_AT_ONCE = 256


@dataclass(frozen=True, eq=False, repr=False)
class Optimism(Summarised):
    """How much a choice made on the test set would have overstated its score.

    ``run.score_test_grid`` returns it. It is no reason to switch to another configuration.

    Attributes
    ----------
    table : pandas.DataFrame
        By configuration: the test metrics, averaged over its fold models and targets, and its rank in
        cross-validation and on the test set.
    metric : str
        What ranks the configurations.
    chosen : str
        The id of the configuration that was frozen.
    best : str
        The id of the configuration that scores best on the test set.
    optimism : float
        The best configuration's lead over the chosen one on the test set, in `metric`.
    interval : tuple of float
        The middle 95% of that lead when the plan's groups of test rows are resampled.
    noise : float
        The median standard deviation of `metric` between the fold models of one configuration.
    """

    table: pd.DataFrame
    metric: str
    chosen: str
    best: str
    optimism: float
    interval: tuple[float, float]
    noise: float

    def _summary(self) -> Summary:
        verdict = "within" if self.optimism <= self.noise else "beyond"
        lower, upper = self.interval
        facts = {
            "Chosen": f"{self.chosen}, rank {self.table.test_rank[self.chosen]} of {len(self.table)} on the test set",
            "Best on test": self.best,
            "Optimism": f"{self.optimism:.3g} {self.metric} ({lower:.3g} to {upper:.3g})",
            "Noise": f"{self.noise:.3g}; the optimism is {verdict} it",
        }
        return Summary("xsoilcnn.Optimism", facts, self.table[["cv_rank", "test_rank", "ccc", "nse", "rmse", "mae"]])


def score_test_grid(search: SearchResult, choice: Choice | None, progress: bool | None) -> Optimism:
    """Score the fold models of every finished configuration on the test set, and compare the best with `choice`."""
    plan = search.plan
    metric = search.metric
    if len(plan.test) == 0:
        raise ValueError("This run has no test set. Give its design a test_frac above 0.")
    if choice is None:
        raise ValueError("The test set stays frozen until a configuration is chosen. Call run.finalize() first.")
    chosen = choice.configs[0]
    observed = search.data.observed[plan.test]
    workers = Workers(search.data, progress)
    predictions = {config: _predict_test_rows(search, config, workers) for config in search.ranking.index}

    model_scores = pd.concat({config: _score_models(observed, predictions[config]) for config in predictions})
    by_config = model_scores.groupby(level=0, sort=False)
    table = by_config.mean().rename_axis("config")
    test_ranks = (metric_direction(metric) * table[metric]).rank(ascending=False, method="min")
    table.insert(0, "cv_rank", range(1, len(table) + 1))
    table.insert(1, "test_rank", test_ranks.astype("Int64"))
    table = table.sort_values("test_rank", kind="stable")

    resamples = _resample_groups(plan.groups[plan.test], search.seeds[0])
    leads = pd.Series([_lead_of_best(observed, predictions, rows, chosen, metric) for rows in resamples], dtype=float)
    return Optimism(
        table=table,
        metric=metric,
        chosen=chosen,
        best=str(table.index[0]),
        optimism=_lead_of_best(observed, predictions, np.arange(len(observed)), chosen, metric),
        interval=(float(leads.quantile(0.025)), float(leads.quantile(0.975))),
        noise=float(by_config[metric].std().median()),
    )


def _predict_test_rows(search: SearchResult, config: str, workers: Workers[TrainingData]) -> np.ndarray:
    """Return each fold model's predictions in native units, of shape ``(n_models, n_test_rows, n_targets)``."""
    results_by_fold = search.run_fold_models(config, search.plan.test, workers)
    predictions = []
    for (train, _), results in zip(search.plan.folds, results_by_fold, strict=True):
        predictions += [median_prediction([result], search.data, train) for result in results]
    return np.array(predictions)


def _score_models(observed: np.ndarray, predictions: np.ndarray) -> pd.DataFrame:
    """Return a row of metrics for each model in `predictions`, averaged over the targets."""
    scores_by_model = [pd.DataFrame(map(score, observed.T, predicted.T)) for predicted in predictions]
    return pd.DataFrame([scores.mean() for scores in scores_by_model])


def _lead_of_best(
    observed: np.ndarray, predictions: Mapping[str, np.ndarray], rows: np.ndarray, chosen: str, metric: str
) -> float:
    """Return how far the configuration that scores best on `rows` is ahead of the `chosen` one there."""
    gains = {}
    for config, by_model in predictions.items():
        scores: list[float] = []
        for predicted in by_model:
            scores += map(METRICS[metric], observed[rows].T, predicted[rows].T)
        gains[config] = metric_direction(metric) * np.mean(scores)
    return float(max(gains.values()) - gains[chosen])


def _resample_groups(groups: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Yield the rows of each replicate of a bootstrap over whole `groups`. A single group has no replicates."""
    labels, blocks = np.unique(groups, return_inverse=True)
    if len(labels) < 2:
        return
    bootstrap = Bootstrap(blocks, seed, N_REPLICATES)
    # A replicate's total of "is in this block" is the block's size times how often it was drawn.
    batches = np.array_split(np.arange(len(labels)), 1 + len(labels) // GROUPS_AT_ONCE)
    totals = np.hstack([bootstrap.totals(blocks[:, None] == batch) for batch in batches])
    block_sizes = totals[0]
    for times_drawn in (totals[1:] // block_sizes).astype(int):
        yield np.repeat(np.arange(len(blocks)), times_drawn[blocks])
