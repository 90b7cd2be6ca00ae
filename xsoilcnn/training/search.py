"""Cross-validating a grid of configurations, and stopping those that trail early."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import xarray as xr

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.compute import Device, Hardware
from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn._core.warnings import warn_user
from xsoilcnn._core.workers import Workers
from xsoilcnn.evaluation.ranking import (
    FITS_IN_FIRST_ROUND,
    MIN_RACE_CONFIGS,
    can_score_each_fold,
    metric_direction,
    race_rounds,
)
from xsoilcnn.folds.base import Resampling
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.registry import ModelChoice, ParamGrid, configurations
from xsoilcnn.training.data import TrainingData, UserClamp, samples_and_plan
from xsoilcnn.training.folder import RunFolder, holds_early_run, run_resumably, with_early_stack
from xsoilcnn.training.results import SearchResult, TaskKey
from xsoilcnn.training.tasks import FitTask, consecutive_seeds, raise_first_failure, seeds_for

# Each task with the name of its split, as `run_resumably` takes them.
Tasks = Mapping[TaskKey, tuple[FitTask, str]]

# CV+ keeps every fold's models, and maps with them all.
MAX_CV_PLUS_FOLDS = 20


def cross_validate(
    dataset: xr.Dataset,
    model: ModelChoice,
    *,
    resampling: Resampling,
    tune_length: int,
    n_seeds: int,
    param_grid: ParamGrid | None,
    fixed: Mapping[str, Any] | None,
    metric: str,
    race: bool,
    output_dir: str | os.PathLike[str] | None,
    storage_options: StorageOptions,
    random_state: int,
    clamp: UserClamp,
    device: Device,
    progress: bool | None,
) -> SearchResult:
    """Score the configurations of `model` on the samples in `dataset`. ``samples.dsm.train`` documents the options."""
    device = Hardware.from_arguments(device).device
    seeds = consecutive_seeds(random_state, n_seeds)
    samples, plan = samples_and_plan(dataset, resampling)
    metric_direction(metric, len(samples.recipe.targets))  # Refuses an unsuitable metric before anything is trained.
    if holds_early_run(output_dir, storage_options):
        model = with_early_stack(model)
    learners = configurations(
        model,
        samples.windows,
        n_train=min(len(train) for train, _ in plan.folds),
        tune_length=as_integer("tune_length", tune_length),
        param_grid=param_grid,
        fixed=fixed,
        seed=seeds[0],
    )
    grid = {f"cfg_{number:03d}": learner for number, learner in enumerate(learners, 1)}

    window = max(learner.used_windows[-1] for learner in learners)
    if output_dir is not None:
        # The folder's digest of the patches must not depend on which windows this grid happens to use.
        window = max(window, samples.window)
    data = TrainingData.load(samples, plan, window, clamp, device)

    folder = None
    if output_dir is not None:
        folder = RunFolder(Location(output_dir, storage_options), data, plan)
        folder.read_selection(grid, seeds, metric)  # Refuses a folder that another search has frozen.
        if not folder.has_limits:
            data = data.without_limits()
    _warn_if_reserved_rows_selected_predictors(samples.recipe.options.get("selection"), plan)

    search = SearchResult(data, plan, grid, seeds, results={}, metric=metric, folder=folder)
    search = _run_search(search, race, Workers(data, progress))
    _report_failures(search)
    return search


def suits_cv_plus(plan: FoldPlan) -> bool:
    """Return whether `plan` has enough folds for CV+ intervals, and few enough to keep their models."""
    return 2 <= len(plan.folds) <= MAX_CV_PLUS_FOLDS


def _all_tasks(search: SearchResult) -> Tasks:
    """Return a task for each configuration, fold and seed."""
    # A single configuration is the one that will be finalised, which needs its fold models.
    returns_member = search.folder is None and len(search.grid) == 1 and suits_cv_plus(search.plan)
    tasks = {}
    for config, learner in search.grid.items():
        for fold, (train, validation) in enumerate(search.plan.folds):
            for seed in seeds_for(learner, search.seeds):
                task = FitTask(learner, train, validation, seed, returns_member=returns_member)
                tasks[config, fold, seed] = (task, f"fold{fold}")
    return tasks


def _run_search(search: SearchResult, race: bool, workers: Workers[TrainingData]) -> SearchResult:
    """Run the tasks of `search`. A race runs them in heats, and after each stops those that trail their family."""
    tasks = _all_tasks(search)
    races = _races(search) if race else []
    if not races:
        return _run_tasks(search, tasks, tasks.keys(), workers, "Cross-validating")

    running = set(search.grid)
    schedule = race_rounds(len(search.plan.folds), len(search.seeds))
    for number, heat in enumerate(schedule, 1):
        due: set[TaskKey] = set()
        for config in running:
            seeds = seeds_for(search.grid[config], search.seeds)
            due.update((config, fold, seeds[position % len(seeds)]) for fold, position in heat)
        search = _run_tasks(search, tasks, due, workers, f"Heat {number} of {len(schedule)}")
        if number < len(schedule):
            for rivals in races:
                running -= set(search.find_trailing([config for config in rivals if config in running]))
    return search


def _races(search: SearchResult) -> list[list[str]]:
    """Return the sets of configurations that race each other; none, if the folds are too few or too small."""
    fold_sizes = [len(validation) for _, validation in search.plan.folds]
    if len(fold_sizes) <= FITS_IN_FIRST_ROUND or not can_score_each_fold(fold_sizes):
        return []
    families: defaultdict[tuple[str, bool], list[str]] = defaultdict(list)
    for config, learner in search.grid.items():
        families[learner.family, learner.is_random].append(config)
    return [configs for configs in families.values() if len(configs) >= MIN_RACE_CONFIGS]


def _run_tasks(
    search: SearchResult, tasks: Tasks, due: Collection[TaskKey], workers: Workers[TrainingData], label: str
) -> SearchResult:
    """Return `search` with the results of the `due` tasks added. Its results keep the order of `tasks`."""
    waiting = {key: tasks[key] for key in tasks if key in due and key not in search.results}
    results = search.results | run_resumably(workers, waiting, search.folder, label)
    return replace(search, results={key: results[key] for key in tasks if key in results})


def _warn_if_reserved_rows_selected_predictors(selection: Mapping[str, Any] | None, plan: FoldPlan) -> None:
    """Warn if the feature `selection` behind the samples saw rows that `plan` reserves."""
    reserved = {*plan.test_ids, *plan.calibration_ids}
    if selection and not reserved.issubset(selection["reserved"]):
        warn_user(
            "Some test or calibration rows helped to select these predictors, so they will flatter the model. "
            "Use selection.train(...), which keeps the rows that the selection reserved."
        )


def _report_failures(search: SearchResult) -> None:
    """Raise the first failure if no configuration finished. Otherwise warn of each configuration that failed."""
    if not search.finished:
        raise_first_failure(list(search.results.values()), "and no configuration finished")
    first_errors: dict[str, Exception] = {}
    for (config, _, _), result in search.results.items():
        if result.error:
            first_errors.setdefault(config, result.error)
    for config, error in first_errors.items():
        warn_user(
            f"{search.n_failed[config]} units of {config} failed, so it is not ranked. "
            f"The first: {type(error).__name__}: {error}"
        )
