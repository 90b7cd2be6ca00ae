"""The result of cross-validating configurations: scores, ranking, out-of-fold rows and comparisons."""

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
    can_score_each_fold,
    choose_by_one_se,
    hopeless_configs,
    metric_direction,
    noise_floor,
    paired_difference,
)
from xsoilcnn.evaluation.tables import Breakdown, score_table
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.protocol import Learner, Member
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.folder import RunFolder
from xsoilcnn.training.tasks import FitResult, FitTask, median_prediction, raise_first_failure, seeds_for

# A configuration's id, a fold's position and a seed.
TaskKey = tuple[str, int, int]

MIN_PAIRED_FOLDS = 3


@dataclass(frozen=True, eq=False)
class SearchResult:
    """The tasks of a search that were trained and scored. None of them saw a test or calibration row.

    Attributes
    ----------
    grid : dict of str to Learner
        The configurations, by ids such as "cfg_001".
    results : dict
        By configuration, fold and seed. Those of a configuration that was stopped in the race are incomplete.
    metric : str
        What ranks the configurations.
    folder : RunFolder or None
        Where the tasks are stored, if the user gave an `output_dir`.
    """

    data: TrainingData
    plan: FoldPlan
    grid: dict[str, Learner]
    seeds: tuple[int, ...]
    results: dict[TaskKey, FitResult]
    metric: str
    folder: RunFolder | None

    @cached_property
    def n_failed(self) -> pd.Series:
        """The number of failed tasks of each configuration."""
        has_failed = pd.Series({key: result.error is not None for key, result in self.results.items()})
        return has_failed.groupby(level=0, sort=False).sum()

    @cached_property
    def is_stopped(self) -> pd.Series:
        """Whether each configuration was dropped from the race before all its tasks were run."""
        n_run = Counter(config for config, _, _ in self.results)
        is_stopped = {}
        for config, learner in self.grid.items():
            n_planned = len(self.plan.folds) * len(seeds_for(learner, self.seeds))
            is_stopped[config] = n_run[config] < n_planned and not self.n_failed[config]
        return pd.Series(is_stopped)

    @property
    def finished(self) -> list[str]:
        """The configurations whose tasks all ran and succeeded."""
        return [config for config in self.grid if not self.n_failed[config] and not self.is_stopped[config]]

    def require_finished(self, config: str) -> None:
        """Refuse a configuration that is unknown, failed or was stopped."""
        require_known([config], self.grid, "configuration")
        if self.n_failed[config]:
            raise ValueError(f"{self.n_failed[config]} units of {config} failed. See the column 'error' of run.scores.")
        if self.is_stopped[config]:
            raise ValueError(
                f"{config} trailed in the race and was stopped; run.scores has its units. Train with race=False to "
                "finish every configuration."
            )

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The metrics in native units, with a row for each task and target."""
        records = []
        for (config, fold, seed), result in self.results.items():
            train, validation = self.plan.folds[fold]
            predicted = median_prediction([result], self.data, train)
            info = {key: value for key, value in result.info.items() if np.isscalar(value)}
            info["error"] = f"{type(result.error).__name__}: {result.error}" if result.error else ""
            for column, target in enumerate(self.data.recipe.targets):
                observed = self.data.observed[validation, column]
                record = {"config": config, "fold": fold, "seed": seed, "target": target}
                record["n"] = np.isfinite(observed).sum()
                records.append(record | score(observed, predicted[:, column]) | info)
        return pd.DataFrame(records)

    @cached_property
    def fold_scores(self) -> pd.DataFrame:
        """The metrics of the finished configurations, by configuration, target and fold.

        Seeds repeat one measurement, so they are averaged before folds are treated as data. Folds that are too small to
        score apart count as one.
        """
        levels = ["config", "target", "fold"]
        if can_score_each_fold([len(validation) for _, validation in self.plan.folds]):
            scores = self.scores[self.scores.config.isin(self.finished)]
            return scores.groupby(levels, sort=False)[list(METRICS)].mean()
        pooled = {}
        for config in self.finished:
            for target, rows in self.out_of_fold(config).groupby("target", sort=False):
                pooled[config, target, 0] = score(rows.observed, rows.predicted)
        return pd.DataFrame.from_dict(pooled, orient="index").rename_axis(levels)

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """The finished configurations, best first. The column `gain` is the metric, signed so that higher is better."""
        mean_over_targets = self.fold_scores.groupby(["config", "fold"], sort=False).mean()
        by_config = mean_over_targets.groupby("config", sort=False)
        table = pd.DataFrame({"gain": metric_direction(self.metric) * by_config[self.metric].mean()})
        table["se"] = by_config[self.metric].sem()
        table["mae"] = by_config["mae"].mean()
        table["complexity"] = self._model_sizes.complexity
        table["family"] = [self.grid[config].family for config in table.index]
        return table.sort_values(["gain", "mae"], ascending=[False, True], kind="stable")

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The table of ``run.summary``: a row for each configuration and target, best first."""
        folds = self.fold_scores.groupby(["config", "target"], sort=False)
        table = pd.concat([folds.mean(), folds.std().add_suffix("_sd"), folds.sem().add_suffix("_se")], axis=1)
        # Configurations that did not finish get rows too, without scores.
        all_rows = pd.MultiIndex.from_product([self.grid, self.data.recipe.targets], names=["config", "target"])
        table = table.reindex(all_rows).reset_index("target")
        table.insert(0, "rank", pd.Series(range(1, len(self.ranking) + 1), index=self.ranking.index, dtype="Int64"))
        table.insert(1, "family", pd.Series({config: learner.family for config, learner in self.grid.items()}))
        table = table.assign(failed=self.n_failed, stopped=self.is_stopped).join(self._model_sizes)

        parameters = pd.DataFrame([learner.parameters() for learner in self.grid.values()], index=list(self.grid))
        # A hyperparameter may have the name of one of the columns above.
        parameters = parameters.rename(columns={name: f"{name}_parameter" for name in table.columns})
        return table.join(parameters).rename_axis("config").sort_values("rank", kind="stable")

    @cached_property
    def _model_sizes(self) -> pd.DataFrame:
        """The largest complexity and map cost among the members of each configuration."""
        return self.scores.reindex(columns=["config", "complexity", "map_cost"]).groupby("config").max()

    @property
    def noise_floor(self) -> pd.DataFrame:
        """How much each metric moves with the seed alone."""
        return noise_floor(self.scores, list(METRICS))

    def select_by_rule(self, rule: str) -> str:
        """Return the configuration that the rule "one_se" or "rank1" takes."""
        if rule == "one_se":
            return choose_by_one_se(self.ranking)
        return str(self.ranking.index[0])

    def find_trailing(self, contenders: Sequence[str]) -> list[str]:
        """Return the `contenders` that have failed or are hopeless. They must all have run the same folds and seeds."""
        failed = [config for config in contenders if self.n_failed[config]]
        others = [config for config in contenders if not self.n_failed[config]]
        scores = self.scores[self.scores.config.isin(others)]
        by_config_and_fold = scores.groupby(["config", "fold"])[self.metric].mean().unstack()
        return [*hopeless_configs(metric_direction(self.metric) * by_config_and_fold), *failed]

    def results_by_fold(self, config: str) -> list[list[FitResult]]:
        """Return the results of a finished configuration: for each fold, those of each seed."""
        self.require_finished(config)
        seeds = seeds_for(self.grid[config], self.seeds)
        return [[self.results[config, fold, seed] for seed in seeds] for fold in range(len(self.plan.folds))]

    def out_of_fold(self, config: str, **columns: np.ndarray) -> pd.DataFrame:
        """Return each validated row's prediction by the median of the seeds that held it out, in the samples' order.

        Further `columns` are given with a value for each of the samples.
        """
        return self.out_of_fold_table(self.results_by_fold(config), **columns)

    def out_of_fold_table(self, results_by_fold: Sequence[Sequence[FitResult]], **columns: np.ndarray) -> pd.DataFrame:
        """Return what `out_of_fold` does, for any results on the folds of this search."""
        medians = [
            median_prediction(results, self.data, train)
            for results, (train, _) in zip(results_by_fold, self.plan.folds, strict=True)
        ]
        folds = np.repeat(np.arange(len(medians)), [len(median) for median in medians])
        order = np.argsort(self.plan.validated)
        rows = self.plan.validated[order]
        labels = {name: values[rows] for name, values in columns.items()}
        return self.data.prediction_table(rows, np.concatenate(medians)[order], role="cv", fold=folds[order], **labels)

    def out_of_fold_metrics(self, config: str, by: Breakdown) -> pd.DataFrame:
        """Return the metrics of the out-of-fold rows: pooled, by fold, or by quantile group."""
        return score_table(self.out_of_fold(config), self.data.target_set, by)

    def run_fold_models(self, config: str, scored: np.ndarray, workers: Workers[TrainingData]) -> list[list[FitResult]]:
        """Predict the rows `scored` with each fold model of `config`, which is trained again if it was not kept.

        The results carry their members. They come as a list for each fold, with one for each seed.
        """
        learner = self.grid[config]
        seeds = seeds_for(learner, self.seeds)
        tasks = []
        for fold, (train, _) in enumerate(self.plan.folds):
            for seed in seeds:
                task = FitTask(learner, train, scored, seed, returns_member=True)
                tasks.append(replace(task, member=self._kept_member(config, fold, task)))
        if len(scored) == 0 and all(task.member for task in tasks):
            # There is nothing to compute, so the members need not travel to workers.
            results = [task(self.data) for task in tasks]
        else:
            results = workers.run(tasks, f"Fold models of {config}")
        raise_first_failure(results, "as fold models")
        return [results[start : start + len(seeds)] for start in range(0, len(results), len(seeds))]

    def _kept_member(self, config: str, fold: int, task: FitTask) -> Member | None:
        """Return the member that the search trained for `task`, if it is in memory or in the folder."""
        member = self.results[config, fold, task.seed].member
        if member is not None or self.folder is None:
            return member
        stored = self.folder.load(task, f"fold{fold}")
        return None if stored is None else stored.member


def compare(
    first: SearchResult, first_config: str, second: SearchResult, second_config: str, corrected: bool
) -> pd.DataFrame:
    """Return the first configuration's metrics less the second's, with paired intervals over the folds.

    If `corrected`, the intervals allow for the training rows that the folds share.
    """
    first.require_finished(first_config)
    second.require_finished(second_config)
    if not _have_same_validation_rows(first, second):
        raise ValueError(
            "The runs differ in their folds or their observed values, so their scores do not pair. "
            "Train both with one plan: resampling=run.plan."
        )
    first_scores = first.fold_scores.loc[first_config]
    second_scores = second.fold_scores.loc[second_config]
    n_folds = first_scores.index.get_level_values("fold").nunique()
    if n_folds < MIN_PAIRED_FOLDS:
        raise ValueError(
            f"A paired interval needs {MIN_PAIRED_FOLDS} folds that can be scored apart, and this plan has {n_folds}. "
            "Compare the runs' predictions with xs.block_bootstrap instead."
        )
    sizes = first.plan.sizes
    overlap = sizes.validation.sum() / sizes.train.sum() if corrected else 0.0
    records = {}
    for first_target, second_target in zip(first.data.recipe.targets, second.data.recipe.targets, strict=True):
        for metric in DIRECTIONS:
            first_by_fold = first_scores.loc[first_target, metric]
            second_by_fold = second_scores.loc[second_target, metric]
            means = {"this": first_by_fold.mean(), "other": second_by_fold.mean()}
            differences = (first_by_fold - second_by_fold).to_numpy()
            records[first_target, metric] = means | paired_difference(differences, overlap)
    return pd.DataFrame.from_dict(records, orient="index").rename_axis(["target", "metric"])


def _have_same_validation_rows(first: SearchResult, second: SearchResult) -> bool:
    """Return whether each fold of both searches is scored at the same points against the same values."""
    if len(first.plan.folds) != len(second.plan.folds):
        return False
    first_points = np.column_stack([first.data.coordinates, first.data.observed])
    second_points = np.column_stack([second.data.coordinates, second.data.observed])
    return all(
        np.array_equal(first_points[first_rows], second_points[second_rows], equal_nan=True)
        for (_, first_rows), (_, second_rows) in zip(first.plan.folds, second.plan.folds, strict=True)
    )
