"""The result of cross-validating configurations: scores, ranking, comparisons and out-of-fold rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_known
from xsoilcnn._core.workers import Workers
from xsoilcnn.evaluation.metrics import METRICS, score
from xsoilcnn.evaluation.ranking import (
    DIRECTIONS,
    direction,
    folds_are_scored_apart,
    hopeless,
    one_standard_error,
    paired_difference,
)
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.training.data import TrainingData, prediction_table
from xsoilcnn.training.folder import RunFolder
from xsoilcnn.training.tasks import FitResult, FitTask, median_of, raise_first_failure, seeds_for

UnitKey = tuple[str, int, int]  # configuration, fold and seed


@dataclass(frozen=True, eq=False)
class SearchResult:
    """The (configuration, fold, seed) units that were trained and scored. No reserved row is.

    Attributes
    ----------
    metric
        What ranks the configurations.
    """

    data: TrainingData
    plan: FoldPlan
    grid: dict[str, Learner]
    seeds: tuple[int, ...]
    outcomes: dict[UnitKey, FitResult]
    metric: str
    folder: RunFolder | None

    @cached_property
    def scores(self) -> pd.DataFrame:
        lines = []
        for (config, fold, seed), outcome in self.outcomes.items():
            train, validation = self.plan.folds[fold]
            predicted = median_of([outcome], self.data, train)
            info = {key: value for key, value in outcome.info.items() if np.isscalar(value)}
            info["error"] = f"{type(outcome.error).__name__}: {outcome.error}" if outcome.error else ""
            for t, target in enumerate(self.data.recipe.targets):
                observed = self.data.observed[validation, t]
                unit = {"config": config, "fold": fold, "seed": seed, "target": target}
                lines.append(unit | {"n": np.isfinite(observed).sum()} | score(observed, predicted[:, t]) | info)
        return pd.DataFrame(lines)

    @cached_property
    def failed(self) -> pd.Series:
        """The number of failed units of each configuration."""
        errors = pd.Series({key: outcome.error is not None for key, outcome in self.outcomes.items()})
        return errors.groupby(level=0, sort=False).sum()

    @cached_property
    def stopped(self) -> pd.Series:
        """Whether each configuration was dropped from the race before all its units were run."""
        run = Counter(config for config, *_ in self.outcomes)
        planned = {c: len(self.plan.folds) * len(seeds_for(learner, self.seeds)) for c, learner in self.grid.items()}
        return pd.Series({config: run[config] < planned[config] and not self.failed[config] for config in self.grid})

    def trailing(self, contenders: Sequence[str]) -> list[str]:
        """Those of `contenders`, which have run the same units, that have failed or are hopeless."""
        scores = self.scores[self.scores.config.isin(contenders) & (self.scores.config.map(self.failed) == 0)]
        gains = direction(self.metric) * scores.groupby(["config", "fold"])[self.metric].mean().unstack()
        return [*hopeless(gains), *(config for config in contenders if self.failed[config])]

    @cached_property
    def replicates(self) -> pd.DataFrame:
        """The metrics by (config, target, fold) of the configurations that finished.

        Seeds repeat one measurement, so they are averaged before folds are treated as data. Folds too
        small to score apart count as one.
        """
        finished = self.failed.index[(self.failed == 0) & ~self.stopped]
        if folds_are_scored_apart([len(validation) for _, validation in self.plan.folds]):
            scores = self.scores[self.scores.config.isin(finished)]
            return scores.groupby(["config", "target", "fold"], sort=False)[list(METRICS)].mean()
        lines = {
            (config, target, 0): score(rows.observed, rows.predicted)
            for config in finished
            for target, rows in self.out_of_fold(config).groupby("target", sort=False)
        }
        return pd.DataFrame.from_dict(lines, orient="index").rename_axis(["config", "target", "fold"])

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """Finished configurations, best first. `gain` is the metric, signed so that higher is better."""
        by_fold = self.replicates.groupby(["config", "fold"], sort=False).mean().groupby("config", sort=False)
        table = pd.DataFrame({"gain": direction(self.metric) * by_fold[self.metric].mean()})
        table["se"], table["mae"] = by_fold[self.metric].sem(), by_fold["mae"].mean()
        table["complexity"] = self._sizes.complexity
        table["family"] = [self.grid[config].family for config in table.index]
        return table.sort_values(["gain", "mae"], ascending=[False, True], kind="stable")

    @cached_property
    def _sizes(self) -> pd.DataFrame:
        return self.scores.reindex(columns=["config", "complexity", "map_cost"]).groupby("config").max()

    @cached_property
    def summary(self) -> pd.DataFrame:
        over_folds = self.replicates.groupby(["config", "target"], sort=False)
        parts = [over_folds.mean(), over_folds.std().add_suffix("_sd"), over_folds.sem().add_suffix("_se")]
        every = pd.MultiIndex.from_product([self.grid, self.data.recipe.targets], names=["config", "target"])
        table = pd.concat(parts, axis=1).reindex(every).reset_index("target")
        table.insert(0, "rank", pd.Series(range(1, len(self.ranking) + 1), self.ranking.index, "Int64"))
        table.insert(1, "family", pd.Series({config: learner.family for config, learner in self.grid.items()}))
        table = table.assign(failed=self.failed, stopped=self.stopped).join(self._sizes)
        parameters = pd.DataFrame([learner.parameters() for learner in self.grid.values()], list(self.grid))
        parameters = parameters.rename(columns={name: f"{name}_parameter" for name in table.columns})
        return table.join(parameters).rename_axis("config").sort_values("rank", kind="stable")

    def by_rule(self, rule: str) -> str:
        return one_standard_error(self.ranking) if rule == "one_se" else str(self.ranking.index[0])

    def require_finished(self, config: str) -> None:
        require_known([config], self.grid, "configuration")
        if self.failed[config]:
            raise ValueError(f"{self.failed[config]} units of {config} failed. See the column 'error' of run.scores.")
        if self.stopped[config]:
            raise ValueError(
                f"{config} trailed in the race and was stopped; run.scores has its units. Train with race=False to "
                "finish every configuration."
            )

    def out_of_fold(self, config: str, **by_row: np.ndarray) -> pd.DataFrame:
        """Each validated row's prediction by the median of the seeds that held it out, in the samples' order.

        `by_row` are further columns, given for all samples.
        """
        return self.table_of(self.by_fold(config), **by_row)

    def by_fold(self, config: str) -> list[list[FitResult]]:
        """Each fold's outcomes, by seed."""
        self.require_finished(config)
        seeds = seeds_for(self.grid[config], self.seeds)
        return [[self.outcomes[config, fold, seed] for seed in seeds] for fold in range(len(self.plan.folds))]

    def table_of(self, by_fold: Sequence[Sequence[FitResult]], **by_row: np.ndarray) -> pd.DataFrame:
        pairs, rows = zip(by_fold, self.plan.folds, strict=True), self.plan.validated
        medians = [median_of(outcomes, self.data, train) for outcomes, (train, _) in pairs]
        folds, order = np.repeat(range(len(medians)), list(map(len, medians))), np.argsort(rows)
        labels = {"role": "cv", "fold": folds[order]} | {name: values[rows[order]] for name, values in by_row.items()}
        return prediction_table(self.data, rows[order], np.concatenate(medians)[order], **labels)

    def fold_models(self, config: str, scored: np.ndarray, workers: Workers[TrainingData]) -> list[list[FitResult]]:
        """By fold and seed, the members with their predictions of `scored`: kept, stored, or trained again."""
        learner, units = self.grid[config], []
        seeds = seeds_for(learner, self.seeds)
        for fold, (train, _) in enumerate(self.plan.folds):
            for seed in seeds:
                unit, known = (
                    FitTask(learner, train, scored, seed, keeps_member=True),
                    self.outcomes[config, fold, seed],
                )
                stored = known if known.member else self.folder and self.folder.load(unit, f"fold{fold}")
                units.append(replace(unit, trained=stored.member if stored else None))
        if not len(scored) and all(unit.trained for unit in units):
            outcomes = [unit(self.data) for unit in units]
        else:
            outcomes = workers.run(units, f"Fold models of {config}")
        raise_first_failure(outcomes, "as fold models")
        return [outcomes[start : start + len(seeds)] for start in range(0, len(outcomes), len(seeds))]


def compare(
    first: SearchResult, first_config: str, second: SearchResult, second_config: str, corrected: bool
) -> pd.DataFrame:
    first.require_finished(first_config)
    second.require_finished(second_config)
    if not _scored_alike(first, second):
        raise ValueError(
            "The runs differ in their folds or their observed values, so their scores do not pair. "
            "Train both with one plan: resampling=run.plan."
        )
    ours, theirs = first.replicates.loc[first_config], second.replicates.loc[second_config]
    if (folds := ours.index.get_level_values("fold").nunique()) < 3:
        raise ValueError(
            f"A paired interval needs 3 folds that can be scored apart, and this plan has {folds}. "
            "Compare the runs' predictions with xs.block_bootstrap instead."
        )
    sizes = first.plan.sizes
    overlap = sizes.validation.sum() / sizes.train.sum() if corrected else 0.0
    lines = {}
    for target, other_target in zip(first.data.recipe.targets, second.data.recipe.targets, strict=True):
        for metric in DIRECTIONS:
            own, other = ours.loc[target, metric], theirs.loc[other_target, metric]
            means = {"this": own.mean(), "other": other.mean()}
            lines[target, metric] = means | paired_difference((own - other).to_numpy(), overlap)
    return pd.DataFrame.from_dict(lines, orient="index").rename_axis(["target", "metric"])


def _scored_alike(first: SearchResult, second: SearchResult) -> bool:
    def scored(tuning: SearchResult) -> list[np.ndarray]:
        facts = np.column_stack([tuning.data.coordinates, tuning.data.observed])
        return [facts[validation] for _, validation in tuning.plan.folds]

    ours, theirs = scored(first), scored(second)
    return len(ours) == len(theirs) and all(np.array_equal(a, b, True) for a, b in zip(ours, theirs, strict=True))
