"""Running a search: its units, raced in heats, and the record that freezes it."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import xarray as xr

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.storage import Location
from xsoilcnn._core.warnings import warn_user
from xsoilcnn._core.workers import Workers
from xsoilcnn.evaluation.ranking import FIRST_LOOK, MIN_RIVALS, direction, folds_are_scored_apart, heats
from xsoilcnn.folds.base import Resampling
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.learners.registry import ModelChoice, ParamGrid, configurations
from xsoilcnn.training.data import TrainingData, UserClamp, planned
from xsoilcnn.training.folder import SELECTION, RunFolder, run_resumably
from xsoilcnn.training.results import SearchResult, UnitKey
from xsoilcnn.training.tasks import FitTask, consecutive_seeds, raise_first_failure, seeds_for

Units = Mapping[UnitKey, tuple[FitTask, str]]

MAX_CV_PLUS_FOLDS = 20


def tune(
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
    output_dir: Location | None,
    random_state: int,
    clamp: UserClamp,
    device: str,
    progress: bool | None,
) -> SearchResult:
    seeds = consecutive_seeds(random_state, n_seeds)
    samples, plan = planned(dataset, resampling)
    direction(metric, len(samples.recipe.targets))
    search = {"tune_length": as_integer("tune_length", tune_length), "param_grid": param_grid, "fixed": fixed}
    smallest_fold = min(len(train) for train, _ in plan.folds)
    learners = configurations(model, samples.windows, smallest_fold, seed=seeds[0], **search)  # type: ignore[arg-type]
    grid = {f"cfg_{number:03d}": learner for number, learner in enumerate(learners, 1)}
    # A folder's fingerprint must not depend on which windows this grid happens to use.
    window = max(samples.window if output_dir else 1, *(learner.used_windows[-1] for learner in learners))
    data = TrainingData.load(samples, plan, window, clamp, device)
    folder = None if output_dir is None else RunFolder(output_dir, data, plan)
    if folder:
        frozen_selection(folder, grid, seeds, metric)
        data = data if folder.has_limits else data.unlimited()
    _warn_if_selected_on(samples.recipe.options.get("selection"), plan)

    # A single configuration is the one that will be finalised, which needs its fold models.
    keeps_members = not folder and len(grid) == 1 and suits_cv_plus(plan)
    units = {
        (config, fold, seed): (FitTask(learner, *rows, seed, keeps_member=keeps_members), f"fold{fold}")
        for config, learner in grid.items()
        for fold, rows in enumerate(plan.folds)
        for seed in seeds_for(learner, seeds)
    }
    tuning = _run_heats(SearchResult(data, plan, grid, seeds, {}, metric, folder), units, race, Workers(data, progress))
    _report_failures(tuning)
    return tuning


def _run_heats(tuning: SearchResult, units: Units, race: bool, workers: Workers[TrainingData]) -> SearchResult:
    """Run `units`, less those of configurations that trail their own family after a heat."""
    races = _races(tuning) if race else []
    if not races:
        return _after(tuning, units, units, workers, "Cross-validating")
    seeds = {config: seeds_for(learner, tuning.seeds) for config, learner in tuning.grid.items()}
    running, rounds = set(tuning.grid), heats(len(tuning.plan.folds), len(tuning.seeds))
    for number, heat in enumerate(rounds, 1):
        due = {(config, fold, seeds[config][turn % len(seeds[config])]) for config in running for fold, turn in heat}
        tuning = _after(tuning, units, due, workers, f"Heat {number} of {len(rounds)}")
        for rivals in races if number < len(rounds) else ():
            running -= set(tuning.trailing([config for config in rivals if config in running]))
    return tuning


def _races(tuning: SearchResult) -> list[list[str]]:
    """The sets of configurations that race each other; none, if the folds are too few or too small to judge by."""
    sizes = [len(validation) for _, validation in tuning.plan.folds]
    if len(sizes) <= FIRST_LOOK or not folds_are_scored_apart(sizes):
        return []
    families: defaultdict[tuple[str, bool], list[str]] = defaultdict(list)
    for config, learner in tuning.grid.items():
        families[learner.family, learner.is_random].append(config)
    return [configs for configs in families.values() if len(configs) >= MIN_RIVALS]


def _after(
    tuning: SearchResult, units: Units, due: Collection[UnitKey], workers: Workers[TrainingData], label: str
) -> SearchResult:
    """`tuning` once the `due` units have run. Outcomes keep the order of `units`."""
    waiting = {key: unit for key, unit in units.items() if key in due and key not in tuning.outcomes}
    outcomes = tuning.outcomes | run_resumably(workers, waiting, tuning.folder, label)
    return replace(tuning, outcomes={key: outcomes[key] for key in units if key in outcomes})


def suits_cv_plus(plan: FoldPlan) -> bool:
    return 2 <= len(plan.folds) <= MAX_CV_PLUS_FOLDS


def search_record(
    folder: RunFolder, grid: Mapping[str, Learner], seeds: tuple[int, ...], metric: str
) -> dict[str, Any]:
    return {"configs": list(map(folder.name_of, grid.values())), "seeds": list(seeds), "metric": metric}


def frozen_selection(
    folder: RunFolder, grid: Mapping[str, Learner], seeds: tuple[int, ...], metric: str
) -> dict[str, Any] | None:
    """The selection that `folder` holds, which must come from this very search: ids mean nothing in another."""
    frozen = folder.read_record(SELECTION)
    if frozen and frozen["search"] != search_record(folder, grid, seeds, metric):
        raise ValueError(
            f"The run in {folder.path} has a frozen selection from another search, which cannot change any more. "
            "Repeat that search's call to reopen it, or choose a new output_dir."
        )
    return frozen


def _warn_if_selected_on(selection: Mapping[str, Any] | None, plan: FoldPlan) -> None:
    if selection and not {*plan.test_ids, *plan.calibration_ids} <= set(selection["reserved"]):
        warn_user(
            "Some test or calibration rows helped to select these predictors, so they will flatter the model. "
            "Use selection.train(...), which keeps the rows that the selection reserved."
        )


def _report_failures(tuning: SearchResult) -> None:
    if (tuning.failed.astype(bool) | tuning.stopped).all():
        raise_first_failure(list(tuning.outcomes.values()), "and no configuration finished")
    for config, count in tuning.failed[tuning.failed > 0].items():
        error = next(o.error for (own, *_), o in tuning.outcomes.items() if own == config and o.error)
        warn_user(f"{count} units of {config} failed, so it is not ranked. The first: {type(error).__name__}: {error}")
