"""What each part of a combined model earned: its members and its simpler rivals, on the same folds."""

from dataclasses import replace

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_known
from xsoilcnn._core.workers import Workers
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.evaluation.bootstrap import rmse_differences
from xsoilcnn.folds.base import automatic_block_size, blocks_of
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.folder import run_resumably
from xsoilcnn.training.results import SearchResult
from xsoilcnn.training.tasks import FitTask, raise_first_failure

PREFIX, WHOLE = "by_", "stack"
FOLDS_FOR_BLOCKS = 5


def with_contributions(
    rows: pd.DataFrame, run: SearchResult, config: str, workers: Workers[TrainingData]
) -> pd.DataFrame:
    """`config`'s out-of-fold `rows`, with a column for each rival and each part, and the blocks to resample."""
    by_fold, columns = run.by_fold(config), {}
    for name, rival in run.grid[config].rivals().items():
        settled = rival.adapted(run.grid[config].used_windows)
        units = {n: (FitTask(settled, *fold, run.seeds[0]), f"fold{n}") for n, fold in enumerate(run.plan.folds)}
        outcomes = list(run_resumably(workers, units, run.folder, f"Training the {name}").values())
        raise_first_failure(outcomes, f"for the {name}")
        columns[name] = [[outcome] for outcome in outcomes]
    for name in sorted(by_fold[0][0].parts):
        columns[name] = [[replace(outcome, predicted=outcome.parts[name]) for outcome in own] for own in by_fold]
    if not columns:
        return rows
    sites = run.plan.sites.across_dates()
    blocks = blocks_of(sites, automatic_block_size(sites, FOLDS_FOR_BLOCKS))
    tables = {PREFIX + name: run.table_of(outcomes, block=blocks) for name, outcomes in columns.items()}
    predicted = {name: table.predicted.to_numpy() for name, table in tables.items()}
    return rows.assign(block=next(iter(tables.values())).block.to_numpy(), **predicted)


def names_of(ensemble: FittedModel) -> list[str]:
    """The models that can be compared, rivals first; none unless the model combines others."""
    others = [name.removeprefix(PREFIX) for name in ensemble.primary_cv.rows if name.startswith(PREFIX)]
    return [*others, WHOLE] if others else []


def contributions(ensemble: FittedModel, against: str | None = None) -> pd.DataFrame:
    if not (names := names_of(ensemble)):
        raise ValueError(
            f"A model of the family {ensemble.final.learner.family!r} has no members to compare. Fit model='auto', "
            "or train several families on one plan and use run.compare."
        )
    require_known([] if against is None else [against], names, "model")
    tables = {}
    for target, rows in ensemble.primary_cv.rows.groupby("target", sort=False):
        columns = [*(PREFIX + name for name in names[:-1]), "predicted", "observed"]
        values = ensemble.transform[str(target)].forward(rows[columns].to_numpy(np.float64))
        errors = pd.DataFrame(values[:, :-1] - values[:, -1:], columns=names)
        tables[target] = rmse_differences(errors, against or names[0], rows.block.to_numpy())
    return pd.concat(tables, names=["target", "model"])
