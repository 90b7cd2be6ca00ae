"""From a search to fitted models: the final fit of each chosen configuration, and what calibrates it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from xsoilcnn._core.warnings import warn_user
from xsoilcnn._core.workers import Workers
from xsoilcnn.applicability.assessment import Assessment
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.cube.predictors import find_missing
from xsoilcnn.ensemble.distributions import with_distributions
from xsoilcnn.ensemble.fitted_model import CVResult, FittedModel, ReservedCells, SeedEnsemble
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.protocol import Learner, Member
from xsoilcnn.training.choice import Choice, ChoiceStore, Select
from xsoilcnn.training.contributions import with_contributions
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.dissimilarity import fit_dissimilarity, folds_within
from xsoilcnn.training.folder import run_resumably
from xsoilcnn.training.report import describe_lack_of_skill, format_hyperparameter, report_files
from xsoilcnn.training.results import SearchResult
from xsoilcnn.training.search import suits_cv_plus
from xsoilcnn.training.tasks import (
    FitResult,
    FitTask,
    Seeds,
    as_seeds,
    median_prediction,
    raise_first_failure,
    seeds_for,
)

# A source's name becomes part of the names of bands, where "split", "global", "level" and "total" have a meaning.
SOURCE_NAME = re.compile(r"(?!(split|global|level|total)(_|$))[a-z][a-z0-9_]*")
# Gaps are counted in about this many patches at a time, to bound the memory.
ROWS_PER_READ = 1000


def finalize(
    store: ChoiceStore,
    seeds: Seeds,
    *,
    select: Select,
    sources: Mapping[str, SearchResult],
    cv_plus: bool,
    progress: bool | None,
) -> dict[str, FittedModel]:
    """Freeze the selection and return a model for each of its ids. ``Run.finalize`` documents the options."""
    search = store.search
    seeds = as_seeds(seeds, search.seeds[0])
    for name, source in sources.items():
        _check_source(name, source, search)
    choice = store.freeze(select)

    searches = {search.plan.name: search, **sources}
    cv_plus_names = [name for name in searches if cv_plus and suits_cv_plus(searches[name].plan)]
    models = _fit_models(searches, choice, seeds, cv_plus_names, progress)
    for fitted in models.values():
        finding = describe_lack_of_skill(fitted)
        if finding:
            warn_user(f"{finding} Its map is not to be trusted.")
    return models


def fit_provisional_model(search: SearchResult, config: str, progress: bool | None) -> FittedModel:
    """Return a model that holds the fold models of `config`, with a final ensemble of one seed.

    Nothing is frozen or stored, and no reserved row is predicted.
    """
    search.require_finished(config)
    no_rows = search.plan.test[:0]
    # The copy of the search below has no folder to load members from, so they are put into its results.
    results = dict(search.results)
    for fold, fold_results in enumerate(search.run_fold_models(config, no_rows, Workers(search.data, progress))):
        for member in _members(fold_results):
            key = (config, fold, member.seed)
            results[key] = replace(results[key], member=member)
    plan = replace(search.plan, test=no_rows, calibration=no_rows)
    searches = {plan.name: replace(search, plan=plan, results=results, folder=None)}
    choice = Choice((config,), "manual", search.metric, time="")
    return _fit_models(searches, choice, search.seeds[:1], [plan.name], progress)[config]


def _check_source(name: str, source: SearchResult, search: SearchResult) -> None:
    """Refuse a further search whose residuals cannot calibrate a model of `search`."""
    if not SOURCE_NAME.fullmatch(name) or name == search.plan.name:
        raise ValueError(
            f"{name!r} cannot name a source. Use lower-case letters, digits and underscores, and none of "
            f"'split', 'global', 'level', 'total' or {search.plan.name!r}, which is this run's own."
        )
    if not _are_same_samples(search.data, source.data):
        raise ValueError(f"The run {name!r} was trained on other samples, so its residuals are not this model's.")
    if np.isin(source.plan.final, _reserved_rows(search.plan)).any():
        raise ValueError(
            f"The run {name!r} trained on this run's test or calibration rows. Give its design "
            "test_ids=run.plan.test_ids and calibration_ids=run.plan.calibration_ids."
        )


def _are_same_samples(first: TrainingData, second: TrainingData) -> bool:
    return (
        first.recipe.predictors == second.recipe.predictors
        and first.target_set == second.target_set
        and np.array_equal(first.centres, second.centres, equal_nan=True)
        and np.array_equal(first.observed, second.observed, equal_nan=True)
    )


def _reserved_rows(plan: FoldPlan) -> np.ndarray:
    """Return the calibration rows and then the test rows."""
    return np.concatenate([plan.calibration, plan.test])


def _fit_models(
    searches: Mapping[str, SearchResult],
    choice: Choice,
    seeds: Sequence[int],
    cv_plus_names: Sequence[str],
    progress: bool | None,
) -> dict[str, FittedModel]:
    """Train and calibrate each configuration of `choice`.

    Parameters
    ----------
    searches : mapping of str to SearchResult
        The searches whose folds calibrate the models, by name. The first is the one that `choice` comes from.
    cv_plus_names : sequence of str
        The names of the searches whose fold models are kept.
    """
    search = next(iter(searches.values()))
    data = search.data
    plan = search.plan
    # Looked up first, so that a source that lacks a configuration costs no training.
    source_configs = {}
    for config in choice.configs:
        for name, source in searches.items():
            source_configs[config, name] = _find_config(source, name, search.grid[config], config)

    workers = {name: Workers(source.data, progress) for name, source in searches.items()}
    results = _train_final_members(search, choice.configs, seeds, workers[plan.name])
    dissimilarity = fit_dissimilarity(search)
    reserved = _reserved_rows(plan)
    reserved_labels = _reserved_labels(search, dissimilarity)

    models = {}
    for config in choice.configs:
        learner = search.grid[config]
        cv_results = {}
        for name, source in searches.items():
            cv_results[name] = _cv_result(
                source, source_configs[config, name], plan, dissimilarity, workers[name], name in cv_plus_names
            )
        predicted = median_prediction(results[config], data, plan.final)
        predicted_reserved, predicted_training = np.split(predicted, [len(reserved)])
        fitted = FittedModel(
            recipe=data.recipe,
            final=_seed_ensemble(data, learner, plan.final, results[config]),
            sources=cv_results,
            reserved=data.prediction_table(reserved, predicted_reserved, **reserved_labels),
            training=_training_table(data, plan.final, learner.used_windows[-1], predicted_training),
            dropped=data.dropped,
            selection=_selection_record(search, choice, config),
            reserved_cells=_reserved_cells(data, reserved, dissimilarity),
        )
        models[config] = with_distributions(fitted)
        if search.folder:
            for file_name, content in report_files(models[config]).items():
                (search.folder.path / f"{config}/{file_name}").write(content)
    return models


def _find_config(source: SearchResult, name: str, learner: Learner, config: str) -> str:
    """Return the id of `learner` in `source`. The source's `name` and the learner's own id `config` are for errors."""
    for source_config, source_learner in source.grid.items():
        if source_learner.digest == learner.digest:
            return source_config
    raise ValueError(f"The run {name!r} did not try {config}. Train it with model=run.configs[{config!r}].")


def _train_final_members(
    search: SearchResult, configs: Sequence[str], seeds: Sequence[int], workers: Workers[TrainingData]
) -> dict[str, list[FitResult]]:
    """Return, for each configuration, the result of each seed. It predicts the reserved and then the training rows."""
    plan = search.plan
    scored = np.concatenate([_reserved_rows(plan), plan.final])
    tasks = {}
    for config in configs:
        learner = search.grid[config]
        for seed in seeds_for(learner, seeds):
            tasks[config, seed] = (FitTask(learner, plan.final, scored, seed, returns_member=True), "final")
    results = run_resumably(workers, tasks, search.folder, "Training the ensemble")
    raise_first_failure(list(results.values()), "in the final fit")

    by_config: dict[str, list[FitResult]] = {config: [] for config in configs}
    for (config, _), result in results.items():
        by_config[config].append(result)
    return by_config


def _reserved_labels(search: SearchResult, dissimilarity: Dissimilarity) -> dict[str, object]:
    """Return the columns that describe the reserved rows in a table of predictions."""
    plan = search.plan
    rows = _reserved_rows(plan)
    assessment = Assessment(dissimilarity, search.data.centres[rows])
    return {
        "role": np.repeat(["calibration", "test"], [len(plan.calibration), len(plan.test)]),
        "fold": -1,
        "group": plan.groups[rows],
        "di": assessment.di,
        "aoa": assessment.aoa,
    }


def _reserved_cells(data: TrainingData, reserved: np.ndarray, dissimilarity: Dissimilarity) -> ReservedCells:
    """Describe those of the `reserved` rows that have any measured target, and so are in a table of predictions."""
    rows = reserved[~np.isnan(data.observed[reserved]).all(axis=1)]
    return ReservedCells(data.model_coordinates[rows], dissimilarity.encoding.encode_table(data.centres[rows]))


def _members(results: Sequence[FitResult]) -> tuple[Member, ...]:
    return tuple(result.member for result in results if result.member)


def _seed_ensemble(
    data: TrainingData, learner: Learner, train: np.ndarray, results: Sequence[FitResult]
) -> SeedEnsemble:
    """Gather the members of tasks that were trained on the rows `train`."""
    return SeedEnsemble(learner, data.fit_encoding(train), _members(results), data.clamps(train))


def _cv_result(
    source: SearchResult,
    config: str,
    model_plan: FoldPlan,
    model_dissimilarity: Dissimilarity,
    workers: Workers[TrainingData],
    keeps_fold_models: bool,
) -> CVResult:
    """Return what the folds of `source` offer to calibrate a model, whose own plan may have other folds."""
    data = source.data
    training_rows = model_plan.final
    dissimilarity = model_dissimilarity.with_folds(folds_within(source.plan, training_rows))

    di = np.full(len(data.ids), np.nan)
    di[training_rows] = dissimilarity.train_di
    position = np.full(len(data.ids), -1)
    position[training_rows] = np.arange(len(training_rows))
    is_in_aoa = di <= dissimilarity.threshold
    table = source.out_of_fold(config, group=source.plan.groups, di=di, aoa=is_in_aoa, position=position)
    table = with_contributions(table, source, config, workers)
    # The source may have validated rows that the model does not learn from.
    table = table[table.position >= 0]

    reserved = _reserved_rows(model_plan)
    is_measured = ~np.isnan(data.observed[reserved])
    fold_models = []
    reserved_predictions = []
    if keeps_fold_models:
        results_by_fold = source.run_fold_models(config, reserved, workers)
        for (train, _), results in zip(source.plan.folds, results_by_fold, strict=True):
            fold_models.append(_seed_ensemble(data, source.grid[config], train, results))
            reserved_predictions.append(median_prediction(results, data, train)[is_measured])
    reserved_by_fold = np.reshape(reserved_predictions, (len(fold_models), is_measured.sum()))
    return CVResult(source.plan.design, table, dissimilarity, tuple(fold_models), reserved_by_fold)


def _training_table(data: TrainingData, rows: np.ndarray, window: int, predicted: np.ndarray) -> pd.DataFrame:
    """Return `FittedModel.training` for a model that learned from `rows` and `predicted` them in native units."""
    table = pd.DataFrame(data.coordinates[rows], columns=["x", "y"])
    table["sample"] = data.ids[rows]
    table["group"] = data.groups[rows]
    table = table.join(pd.DataFrame(data.observed[rows]).add_prefix("observed_"))
    table = table.join(pd.DataFrame(predicted).add_prefix("predicted_"))
    is_from_table = data.cell_centres.columns.empty
    if is_from_table:
        return table
    cells = data.cell_centres.iloc[rows].reset_index(drop=True).add_prefix("cell_")
    return table.join(cells).assign(gaps=_count_gaps(data, rows, window))


def _count_gaps(data: TrainingData, rows: np.ndarray, window: int) -> np.ndarray:
    """Return the number of missing values in the central `window` of each row's patch."""
    counts = []
    for batch in np.array_split(rows, 1 + len(rows) // ROWS_PER_READ):
        is_missing = find_missing(data.source.read(batch, window), data.recipe.predictors)
        counts.append(is_missing.sum(axis=(1, 2, 3)))
    return np.concatenate(counts)


def _selection_record(search: SearchResult, choice: Choice, config: str) -> dict[str, object]:
    """Return `FittedModel.selection`: the choice, the size of the grid, and the values that the family tried."""
    chosen = search.grid[config]
    family_parameters = [learner.parameters() for learner in search.grid.values() if learner.family == chosen.family]
    tried = {}
    for name in chosen.parameters():
        values = [format_hyperparameter(parameters.get(name, "none")) for parameters in family_parameters]
        tried[name] = list(dict.fromkeys(values))
    return asdict(choice) | {
        "configs": list(choice.configs),
        "config": config,
        "candidates": len(search.grid),
        "tried": tried,
    }
