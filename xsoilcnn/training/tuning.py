"""Cross-validating configurations, and choosing one."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._checks import whole_number
from xsoilcnn.evaluation.metrics import METRICS, score
from xsoilcnn.folds.designs import Design
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.families import ModelChoice, configurations
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.training.data import TrainingData, as_clamp, require_enough_rows
from xsoilcnn.training.tables import prediction_table
from xsoilcnn.training.units import Outcome, Unit, median_of, run_units


@dataclass(frozen=True, eq=False)
class Tuning:
    """Every (configuration, fold, seed), trained and scored. No test row is."""

    data: TrainingData
    plan: FoldPlan
    grid: dict[str, Learner]
    seeds: tuple[int, ...]
    outcomes: dict[tuple[str, int, int], Outcome]

    @cached_property
    def scores(self) -> pd.DataFrame:
        lines = []
        for (config, fold, seed), outcome in self.outcomes.items():
            train, validation = self.plan.folds[fold]
            predicted = median_of([outcome], self.data.transform, self.data.clamps(train))
            info = {key: value for key, value in outcome.member.info.items() if np.isscalar(value)}
            for t, target in enumerate(self.data.recipe.targets):
                observed = self.data.observed[validation, t]
                unit = {"config": config, "fold": fold, "seed": seed, "target": target}
                lines.append(unit | {"n": np.isfinite(observed).sum()} | score(observed, predicted[:, t]) | info)
        return pd.DataFrame(lines)

    @cached_property
    def summary(self) -> pd.DataFrame:
        # Seeds repeat one measurement, so they are averaged before folds are treated as data.
        by_fold = self.scores.groupby(["config", "target", "fold"], sort=False)[list(METRICS)].mean()
        over_folds = by_fold.groupby(["config", "target"], sort=False)
        parts = [over_folds.mean(), over_folds.std().add_suffix("_sd"), over_folds.sem().add_suffix("_se")]
        table = pd.concat(parts, axis=1).reset_index("target")
        ranked = table.groupby("config")[["ccc", "mae"]].mean().sort_values(["ccc", "mae"], ascending=[False, True])
        table.insert(0, "rank", pd.Series(range(1, len(ranked) + 1), ranked.index))
        table["complexity"] = self.scores.groupby("config")["complexity"].max()
        parameters = pd.DataFrame([learner.parameters() for learner in self.grid.values()], list(self.grid))
        return table.join(parameters).rename_axis("config").sort_values("rank", kind="stable")

    @property
    def chosen(self) -> str:
        return str(self.summary.index[0])

    def out_of_fold(self, config: str) -> pd.DataFrame:
        """Each validated row's prediction by the median of the seeds that held it out, in the samples' order."""
        rows = np.concatenate([validation for _, validation in self.plan.folds])
        folds = np.repeat(range(len(self.plan.folds)), [len(validation) for _, validation in self.plan.folds])
        medians = [
            median_of(
                [self.outcomes[config, fold, s] for s in self.seeds],
                self.data.transform,
                self.data.clamps(train),
            )
            for fold, (train, _) in enumerate(self.plan.folds)
        ]
        order = np.argsort(rows)
        return prediction_table(self.data, rows[order], np.concatenate(medians)[order], fold=folds[order])


def tune(
    dataset: xr.Dataset,
    model: ModelChoice,
    resampling: Design | FoldPlan,
    tune_length: int,
    n_seeds: int,
    random_state: int,
    clamp: tuple[float | None, float | None] | None,
    progress: bool | None,
) -> Tuning:
    samples = Samples(dataset)
    first_seed = whole_number("random_state", random_state, 0)
    seeds = tuple(range(first_seed, first_seed + whole_number("n_seeds", n_seeds)))
    windows = tuple(sorted({min(window, samples.window) for window in samples.recipe.windows}))
    learners = configurations(model, windows, whole_number("tune_length", tune_length), first_seed)
    grid = {f"cfg_{number:03d}": learner for number, learner in enumerate(learners, 1)}
    require_enough_rows(len(samples), "are left after preparation")
    plan = _plan_for(dataset, samples, resampling)
    window = max(learner.used_windows[-1] for learner in learners)
    data = TrainingData.load(samples, plan, window, as_clamp(clamp))

    keys = list(product(grid, range(len(plan.folds)), seeds))
    units = [Unit(grid[config], *plan.folds[fold], seed) for config, fold, seed in keys]
    outcomes = run_units(data, units, "Cross-validating", progress)
    return Tuning(data, plan, grid, seeds, dict(zip(keys, outcomes, strict=True)))


def _plan_for(dataset: xr.Dataset, samples: Samples, resampling: Design | FoldPlan) -> FoldPlan:
    if isinstance(resampling, Design):
        return resampling.plan(dataset)
    if not isinstance(resampling, FoldPlan):
        raise TypeError(
            f"resampling must be a design such as xs.SpatialCV(), or its plan, not {resampling!r}. "
            "For folds of your own, put them in a column and use xs.RegionCV('that column', test_frac=0)."
        )
    if not np.array_equal(resampling.coordinates, np.column_stack([samples.x, samples.y])):
        raise ValueError("This plan was made for other points. Pass its design instead, or plan these samples.")
    return resampling
