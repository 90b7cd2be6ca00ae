"""From a tuned configuration to the calibrated ensemble."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from xsoilcnn._core.workers import Workers
from xsoilcnn.applicability.assessment import Assessment
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.cube.predictors import find_missing
from xsoilcnn.ensemble.fitted_model import CVResult, FittedModel, SeedEnsemble
from xsoilcnn.training.choice import Choice
from xsoilcnn.training.contributions import with_contributions
from xsoilcnn.training.data import TrainingData, prediction_table
from xsoilcnn.training.folder import run_resumably
from xsoilcnn.training.report import report_files, shown
from xsoilcnn.training.results import SearchResult
from xsoilcnn.training.tasks import FitResult, FitTask, median_of, raise_first_failure, seeds_for


def named_runs(tuning: SearchResult, others: Mapping[str, SearchResult]) -> dict[str, SearchResult]:
    """The runs that calibrate a model, its own first. Others must share its samples and leave its reserve alone."""
    own, reserved = tuning.plan.name, np.r_[tuning.plan.calibration, tuning.plan.test]
    for name, other in others.items():
        if not re.fullmatch(r"(?!(split|level|total)(_|$))[a-z][a-z0-9_]*", name) or name == own:
            raise ValueError(
                f"{name!r} cannot name a source. Use lower-case letters, digits and underscores, and none of "
                f"'split', 'level', 'total' or {own!r}, which is this run's own."
            )
        ours, theirs = tuning.data, other.data
        alike = (ours.recipe.predictors, ours.recipe.transform) == (theirs.recipe.predictors, theirs.recipe.transform)
        pairs = [(ours.centres, theirs.centres), (ours.observed, theirs.observed)]
        if not alike or not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
            raise ValueError(f"The run {name!r} was trained on other samples, so its residuals are not this model's.")
        if np.isin(other.plan.final, reserved).any():
            raise ValueError(
                f"The run {name!r} trained on this run's test or calibration rows. Give its design "
                "test_ids=run.plan.test_ids and calibration_ids=run.plan.calibration_ids."
            )
    return {own: tuning, **others}


def finalize(
    runs: Mapping[str, SearchResult],
    choice: Choice,
    seeds: Sequence[int],
    with_folds: Collection[str],
    progress: bool | None,
) -> dict[str, FittedModel]:
    """The ensemble of each chosen configuration. It keeps the fold models of the runs named in `with_folds`."""
    tuning = next(iter(runs.values()))
    data, plan = tuning.data, tuning.plan
    twins = {
        config: {name: _twin(run, tuning, config, name) for name, run in runs.items()} for config in choice.configs
    }
    every_row = np.r_[plan.calibration, plan.test, plan.final]
    units = {
        (config, seed): (FitTask(tuning.grid[config], plan.final, every_row, seed, keeps_member=True), "final")
        for config in choice.configs
        for seed in seeds_for(tuning.grid[config], seeds)
    }
    workers = {name: Workers(run.data, progress) for name, run in runs.items()}
    outcomes = run_resumably(workers[plan.name], units, tuning.folder, "Training the ensemble")
    raise_first_failure(list(outcomes.values()), "in the final fit")

    encoding, reserved = data.encoding(plan.final), every_row[: -len(plan.final)]
    reference, weights = encoding.encode_table(data.centres[plan.final]), np.ones(len(encoding.predictors))
    dissimilarity = Dissimilarity.fit(encoding.unclipped(), reference, weights, _folds_within(tuning, plan.final))
    assessed = Assessment(dissimilarity, data.centres[reserved])
    roles = np.repeat(["calibration", "test"], [len(plan.calibration), len(plan.test)])
    labels = {"role": roles, "fold": -1, "group": plan.groups[reserved], "di": assessed.di, "aoa": assessed.aoa}

    ensembles = {}
    for config in choice.configs:
        own = [outcome for (name, _), outcome in outcomes.items() if name == config]
        predicted = median_of(own, data, plan.final)
        sources = {
            name: _source(
                run, twins[config][name], dissimilarity, plan.final, reserved, workers[name], name in with_folds
            )
            for name, run in runs.items()
        }
        ensembles[config] = ensemble = FittedModel(
            data.recipe,
            _committee(tuning, config, plan.final, own),
            sources,
            prediction_table(data, reserved, predicted[: len(reserved)], **labels),
            _training_table(data, plan.final, tuning.grid[config].used_windows[-1], predicted[len(reserved) :]),
            data.dropped,
            asdict(choice) | {"configs": list(choice.configs), "config": config} | _search_behind(tuning, config),
        )
        if tuning.folder:
            for name, content in report_files(ensemble).items():
                tuning.folder.write(f"{config}/{name}", content)
    return ensembles


def provisional(tuning: SearchResult, config: str, progress: bool | None) -> FittedModel:
    """One seed round `config`'s fold models. Nothing is frozen or stored, and no reserved row is predicted."""
    tuning.require_finished(config)
    none, outcomes = tuning.plan.test[:0], dict(tuning.outcomes)
    for fold, own in enumerate(tuning.fold_models(config, none, Workers(tuning.data, progress))):
        for member in (outcome.member for outcome in own if outcome.member):
            outcomes[config, fold, member.seed] = replace(outcomes[config, fold, member.seed], member=member)
    unreserved = replace(tuning, plan=replace(tuning.plan, test=none, calibration=none), outcomes=outcomes, folder=None)
    choice = Choice((config,), "manual", tuning.metric, "")
    return finalize({tuning.plan.name: unreserved}, choice, tuning.seeds[:1], [tuning.plan.name], progress)[config]


def _twin(run: SearchResult, tuning: SearchResult, config: str, name: str) -> str:
    """The id, in `run`, of the configuration that `tuning` calls `config`."""
    for twin, learner in run.grid.items():
        if learner.digest == tuning.grid[config].digest:
            return twin
    raise ValueError(f"The run {name!r} did not try {config}. Train it with model=run.configs[{config!r}].")


def _folds_within(run: SearchResult, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The run's folds as positions in `rows`."""
    return [
        (np.flatnonzero(np.isin(rows, train)), np.flatnonzero(np.isin(rows, held))) for train, held in run.plan.folds
    ]


def _committee(run: SearchResult, config: str, rows: np.ndarray, outcomes: Sequence[FitResult]) -> SeedEnsemble:
    members = tuple(outcome.member for outcome in outcomes if outcome.member)
    return SeedEnsemble(run.grid[config], run.data.encoding(rows), members, run.data.clamps(rows))


def _source(
    run: SearchResult,
    config: str,
    own: Dissimilarity,
    final: np.ndarray,
    reserved: np.ndarray,
    workers: Workers[TrainingData],
    with_folds: bool,
) -> CVResult:
    """Calibration material from `run`, for a model trained on `final`. `with_folds`, its fold models too."""
    data, folds = run.data, _folds_within(run, final)
    dissimilarity = own.with_folds(folds)
    di, position = np.full(len(data.ids), np.nan), np.full(len(data.ids), -1)
    di[final], position[final] = dissimilarity.train_di, np.arange(len(final))
    labels = {"group": run.plan.groups, "di": di, "aoa": di <= dissimilarity.threshold, "position": position}
    rows = with_contributions(run.out_of_fold(config, **labels), run, config, workers)
    committees, by_fold, measured = [], [], ~np.isnan(data.observed[reserved])
    if with_folds:
        for (train, _), outcomes in zip(run.plan.folds, run.fold_models(config, reserved, workers), strict=True):
            committees.append(_committee(run, config, train, outcomes))
            by_fold.append(median_of(outcomes, data, train)[measured])
    reserved_by_fold = np.reshape(by_fold, (len(committees), measured.sum()))
    return CVResult(run.plan.design, rows[rows.position >= 0], dissimilarity, tuple(committees), reserved_by_fold)


def _training_table(data: TrainingData, rows: np.ndarray, window: int, predicted: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame(data.coordinates[rows], columns=["x", "y"])
    table["sample"], table["group"] = data.ids[rows], data.groups[rows]
    values = {"observed_": data.observed[rows], "predicted_": predicted}
    table = table.join([pd.DataFrame(own).add_prefix(prefix) for prefix, own in values.items()])
    if data.cell_centres.columns.empty:
        return table
    parts = np.array_split(rows, 1 + len(rows) // 1000)
    gaps = [find_missing(data.source.read(part, window), data.recipe.predictors).sum(axis=(1, 2, 3)) for part in parts]
    cells = data.cell_centres.iloc[rows].reset_index(drop=True).add_prefix("cell_")
    return table.join(cells).assign(gaps=np.concatenate(gaps))


def _search_behind(tuning: SearchResult, config: str) -> dict[str, object]:
    """How many configurations competed, and the values that those of `config`'s family tried."""
    family = [learner.parameters() for learner in tuning.grid.values() if learner.family == tuning.grid[config].family]
    tried = {
        name: list(dict.fromkeys(shown(parameters.get(name, "none")) for parameters in family))
        for name in tuning.grid[config].parameters()
    }
    return {"candidates": len(tuning.grid), "tried": tried}
