"""Scoring the whole grid on the test set, after the choice is frozen."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn._core.workers import Workers
from xsoilcnn.evaluation.metrics import METRICS, score
from xsoilcnn.evaluation.ranking import direction
from xsoilcnn.training.choice import Choice
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.results import SearchResult
from xsoilcnn.training.tasks import median_of

REPLICATES = 200


@dataclass(frozen=True, eq=False, repr=False)
class Optimism(Summarised):
    """How much a choice made on the test set would have overstated its score. It is no reason to switch.

    Attributes
    ----------
    table
        By configuration: the test metrics, averaged over its fold models and targets, and both ranks.
    optimism
        The best configuration's lead over the chosen one on the test set, in `metric`.
    interval
        The middle 95% of that lead when the plan's groups of test rows are resampled.
    noise
        The median sd of `metric` between the fold models of one configuration.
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
        facts = {
            "Chosen": f"{self.chosen}, rank {self.table.test_rank[self.chosen]} of {len(self.table)} on the test set",
            "Best on test": self.best,
            "Optimism": f"{self.optimism:.3g} {self.metric} ({self.interval[0]:.3g} to {self.interval[1]:.3g})",
            "Noise": f"{self.noise:.3g}; the optimism is {verdict} it",
        }
        return Summary("xsoilcnn.Optimism", facts, self.table[["cv_rank", "test_rank", "ccc", "nse", "rmse", "mae"]])


def score_test_grid(tuning: SearchResult, choice: Choice | None, progress: bool | None) -> Optimism:
    data, plan, metric = tuning.data, tuning.plan, tuning.metric
    if not len(plan.test):
        raise ValueError("This run has no test set. Give its design a test_frac above 0.")
    if choice is None:
        raise ValueError("The test set stays frozen until a configuration is chosen. Call run.finalize() first.")
    workers = Workers(data, progress)
    predictions = {config: _predict_test_rows(tuning, config, workers) for config in tuning.ranking.index}
    observed, sign, chosen = data.observed[plan.test], direction(metric), choice.configs[0]
    targets = range(observed.shape[1])

    def unit_scores(own: np.ndarray) -> pd.DataFrame:
        lines = [score(observed[:, t], predicted[:, t]) for predicted in own for t in targets]
        return pd.DataFrame(lines).groupby(np.arange(len(lines)) // len(targets)).mean()

    def lead(rows: np.ndarray) -> float:
        gains = {
            config: sign * np.mean([METRICS[metric](observed[rows, t], p[rows, t]) for p in own for t in targets])
            for config, own in predictions.items()
        }
        return float(max(gains.values()) - gains[chosen])

    by_unit = pd.concat({config: unit_scores(own) for config, own in predictions.items()}).groupby(level=0, sort=False)
    table = by_unit.mean().rename_axis("config")
    table.insert(0, "cv_rank", range(1, len(table) + 1))
    table.insert(1, "test_rank", (sign * table[metric]).rank(ascending=False, method="min").astype("Int64"))
    groups = list(pd.RangeIndex(len(observed)).to_series().groupby(plan.groups[plan.test]).indices.values())
    draws = np.random.default_rng(tuning.seeds[0]).integers(len(groups), size=(REPLICATES, len(groups)))
    leads = pd.Series(
        [lead(np.concatenate([groups[i] for i in draw])) for draw in draws] if len(groups) > 1 else [np.nan]
    )
    table = table.sort_values("test_rank", kind="stable")
    interval = float(leads.quantile(0.025)), float(leads.quantile(0.975))
    noise = float(by_unit[metric].std().median())
    return Optimism(table, metric, chosen, str(table.index[0]), lead(np.arange(len(observed))), interval, noise)


def _predict_test_rows(tuning: SearchResult, config: str, workers: Workers[TrainingData]) -> np.ndarray:
    """Native (unit, row, target) predictions by each fold model."""
    by_fold = zip(tuning.plan.folds, tuning.fold_models(config, tuning.plan.test, workers), strict=True)
    return np.array([median_of([outcome], tuning.data, train) for (train, _), own in by_fold for outcome in own])
