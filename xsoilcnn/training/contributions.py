"""What each part of a combined model contributes: its members and its simpler rivals, scored on the same folds."""

from dataclasses import replace

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_known
from xsoilcnn._core.workers import Workers
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.evaluation.bootstrap import rmse_differences
from xsoilcnn.folds.base import assign_blocks, automatic_block_size
from xsoilcnn.learners.protocol import WHOLE_MODEL
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.folder import run_resumably
from xsoilcnn.training.results import SearchResult
from xsoilcnn.training.tasks import FitResult, FitTask, raise_first_failure

# The out-of-fold predictions of a part or a rival are in a column of this prefix and its name.
COLUMN_PREFIX = "by_"
# The bootstrap resamples blocks of the size that a spatial cross-validation with this many folds would take.
FOLDS_FOR_BLOCK_SIZE = 5

# For each fold, the results of its seeds.
ResultsByFold = list[list[FitResult]]


def with_contributions(
    rows: pd.DataFrame, search: SearchResult, config: str, workers: Workers[TrainingData]
) -> pd.DataFrame:
    """Add to the out-of-fold `rows` of `config` a column for each rival and part, and the blocks to resample."""
    results = _train_rivals(search, config, workers) | _results_of_parts(search, config)
    if not results:
        return rows
    sites = search.plan.sites.merge_dates()
    blocks = assign_blocks(sites, automatic_block_size(sites, FOLDS_FOR_BLOCK_SIZE))
    columns = {}
    for name, by_fold in results.items():
        table = search.out_of_fold_table(by_fold, block=blocks)
        columns["block"] = table.block.to_numpy()
        columns[COLUMN_PREFIX + name] = table.predicted.to_numpy()
    return rows.assign(**columns)


def _train_rivals(search: SearchResult, config: str, workers: Workers[TrainingData]) -> dict[str, ResultsByFold]:
    """Train one seed of each of the configuration's rivals on every fold."""
    learner = search.grid[config]
    by_name = {}
    for name, rival in learner.rivals().items():
        adapted = rival.adapted(learner.used_windows)
        tasks = {
            fold: (FitTask(adapted, train, validation, search.seeds[0]), f"fold{fold}")
            for fold, (train, validation) in enumerate(search.plan.folds)
        }
        results = list(run_resumably(workers, tasks, search.folder, f"Training the {name}").values())
        raise_first_failure(results, f"for the {name}")
        by_name[name] = [[result] for result in results]
    return by_name


def _results_of_parts(search: SearchResult, config: str) -> dict[str, ResultsByFold]:
    """Return the configuration's results once for each of its parts, with that part's predictions."""
    by_fold = search.results_by_fold(config)
    names = search.grid[config].part_names or sorted(by_fold[0][0].parts)
    by_name = {}
    for name in names:
        by_name[name] = [[replace(result, predicted=result.parts[name]) for result in results] for results in by_fold]
    return by_name


def compared_models(fitted: FittedModel) -> list[str]:
    """Return the names of the model's rivals, its parts and itself; or none, if it has no rivals or parts."""
    columns = fitted.primary_cv.rows.columns
    others = [column.removeprefix(COLUMN_PREFIX) for column in columns if column.startswith(COLUMN_PREFIX)]
    return [*others, WHOLE_MODEL] if others else []


def contributions(fitted: FittedModel, against: str | None = None) -> pd.DataFrame:
    """Return each compared model's RMSE on the modelled scale, and its difference from that of the model `against`.

    The table is indexed by target and model. By default, the differences are from the first rival.
    """
    names = compared_models(fitted)
    if not names:
        raise ValueError(
            f"A model of the family {fitted.final.learner.family!r} has no members to compare. Fit model='auto', "
            "or train several families on one plan and use run.compare."
        )
    if against is None:
        against = names[0]
    require_known([against], names, "model")
    columns = [COLUMN_PREFIX + name for name in names[:-1]] + ["predicted"]
    tables = {}
    for target, rows in fitted.primary_cv.rows.groupby("target", sort=False):
        transform = fitted.target_set[str(target)]
        predicted = transform.forward(rows[columns].to_numpy(np.float64))
        observed = transform.forward(rows[["observed"]].to_numpy(np.float64))
        errors = pd.DataFrame(predicted - observed, columns=names)
        tables[target] = rmse_differences(errors, against, rows.block.to_numpy())
    return pd.concat(tables, names=["target", "model"])
