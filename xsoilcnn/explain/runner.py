"""The base class of the importance methods, and the runner that gives a method its rows and its workers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.workers import Workers
from xsoilcnn.ensemble.fitted_model import FittedModel, SeedEnsemble
from xsoilcnn.evaluation.bootstrap import Bootstrap
from xsoilcnn.explain.blocks import Strata, automatic_blocks, number_strata
from xsoilcnn.explain.data import Batch, ExplainData
from xsoilcnn.explain.loading import (
    ROW_DESCRIPTIONS,
    TOLERANCE,
    Rows,
    assign_rows,
    choose_rows,
    largest_deviation,
    load_explain_data,
    refuse_samples,
)
from xsoilcnn.explain.results import Importance
from xsoilcnn.explain.variables import Groups, Variables
from xsoilcnn.samples.dataset import Samples

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """The base class of the methods that ``model.importance`` takes.

    Parameters
    ----------
    max_rows : int or None, default 4000
        The most rows to explain. From more, this many are drawn at random. None keeps them all.
    random_state : int, default 42
        The seed of every draw: of rows, donors, backgrounds and bootstrap replicates.
    """

    name: ClassVar[str]
    # A method that scores predictions refuses the training rows.
    needs_held_out: ClassVar[bool] = True

    max_rows: int | None = 4000
    random_state: int = 42

    def __post_init__(self) -> None:
        as_integer("random_state", self.random_state, 0)
        if self.max_rows is not None:
            as_integer("max_rows", self.max_rows, 2)

    @property
    def max_training_rows(self) -> int | None:
        """How many of an ensemble's training rows to load, or None for all of them in their order."""
        return 0

    def variables(self, fitted: FittedModel, groups: Groups) -> Variables:
        """Return the variables that each get an importance.

        Parameters
        ----------
        fitted : FittedModel
            The model to explain.
        groups : dict of str to list of str, "channel" or None
            The `groups` of ``model.importance``.

        Returns
        -------
        Variables
            Their names, and the channels of each.
        """
        return Variables.from_groups(fitted.final.encoding, fitted.primary_cv.dissimilarity.reference, groups)

    def resolve(self, ensemble: SeedEnsemble, variables: Variables) -> "Method":
        """Decide the options that depend on the model, and refuse what cannot be done before any work starts.

        Parameters
        ----------
        ensemble : SeedEnsemble
            The model's final ensemble.
        variables : Variables
            The variables that each get an importance.

        Returns
        -------
        Method
            This method, or a copy with its "auto" options decided.
        """
        return self

    @abstractmethod
    def measure(self, runner: "ImportanceRunner") -> Importance:
        """Measure the importance of each variable.

        Parameters
        ----------
        runner : ImportanceRunner
            The checked rows, and the workers that run tasks on them.

        Returns
        -------
        Importance
            The result that ``model.importance`` returns.
        """


class ImportanceRunner:
    """Loads the rows of one importance, checks that the model reproduces its predictions there, and runs tasks on them.

    Attributes
    ----------
    data
        The data that all tasks share.
    predictions
        The model's stored predictions of the explained rows, in the order of the shared data.
    modelled
        The predictions of the unchanged rows on the modelled scale, of shape (n_seeds, n_rows).
    native
        The same in native units, with their median first, of shape (1 + n_seeds, n_rows).
    """

    def __init__(
        self,
        method: Method,
        fitted: FittedModel,
        dataset: xr.Dataset | None,
        variables: Variables,
        rows: Rows | None,
        target: str,
        blocks: Strata | None,
        progress: bool | None,
    ) -> None:
        self.method = method
        self.target = target
        self.rows = choose_rows(fitted, rows, target, method.needs_held_out)
        assignments = assign_rows(
            fitted, self.rows, target, method.max_rows, method.max_training_rows, method.random_state
        )
        self.predictions = pd.concat(assignment.predictions for assignment in assignments)
        self.data, positions = load_explain_data(fitted, dataset, assignments, variables, target)
        assert dataset is not None  # loading refuses None
        self._dataset = dataset
        self._positions = positions[: self.data.n_rows]
        self.bootstrap = Bootstrap(self._number_blocks(blocks), method.random_state)
        self.workers = Workers(self.data, progress)
        self.modelled = self._predict_and_check()
        self.native = self.data.all_to_native(self.modelled)

    @property
    def observed(self) -> np.ndarray:
        """The target's measured values at the explained rows, in native units."""
        return self.data.observed[: self.data.n_rows, self.data.target]

    @property
    def modelled_target(self) -> str:
        """The name of the target on its modelled scale, such as "log(soc)"."""
        scale = self.data.transform.name
        return f"{scale}({self.target})" if scale else self.target

    def map_batches(self, job: Callable[[Batch], Result], label: str, max_rows: int = 512) -> list[Result]:
        """Run `job` on each batch of up to `max_rows` explained rows, as one task each. Return the results in order."""
        batch_size = self.data.rows_per_batch(max_rows)
        tasks = []
        sizes = []
        for index, fold in enumerate(self.data.folds):
            n_batches = math.ceil(len(fold.rows) / batch_size)
            for rows in np.array_split(fold.rows, n_batches):
                tasks.append(partial(_run_on_batch, job, index, rows))
                sizes.append(len(rows))
        return self.workers.run(tasks, label, sizes=sizes, unit="row")

    def number_strata(self, strata: Strata, argument: str) -> np.ndarray:
        """Return the number of each explained row's stratum, or −1. `argument` is the keyword that errors name."""
        return number_strata(strata, Samples(self._dataset), self._positions, argument)

    def importance_table(
        self, names: Sequence[str], resampled: np.ndarray, by_seed: np.ndarray, **columns: Any
    ) -> pd.DataFrame:
        """Build a result's table from the columns that all methods share and the method's own `columns`.

        Parameters
        ----------
        resampled : ndarray of shape (1 + n_replicates, n_variables)
            The ensemble's importances, and then those of each bootstrap replicate.
        by_seed : ndarray of shape (n_seeds, n_variables)
            The importances of single seeds.
        """
        lower, upper = self.bootstrap.interval(resampled)
        seed_sd = pd.DataFrame(by_seed).std().to_numpy()
        shared_columns = {"importance": resampled[0], "lower": lower, "upper": upper, "seed_sd": seed_sd}
        table = pd.DataFrame(shared_columns | columns, pd.Index(names, name="variable"))
        table["rank"] = table.importance.rank(ascending=False, method="min").astype("Int64")
        return table

    def result_fields(self, quantity: str, **facts: str) -> dict[str, Any]:
        """Return the fields of an `Importance` other than its table. `facts` are extra lines for its summary."""
        n_seeds = len(self.modelled)
        seeds = "1 seed" if n_seeds == 1 else f"{n_seeds} seeds"
        shared_facts = {
            "Target": self.target,
            "Importance": quantity,
            "Rows": f"{self.data.n_rows} {ROW_DESCRIPTIONS[self.rows]}, of {seeds}",
            "Interval": str(self.bootstrap),
        }
        return {
            "method": self.method,
            "rows": self.rows,
            "quantity": quantity,
            "facts": shared_facts | facts,
            "variables": self.data.variables,
        }

    def _number_blocks(self, blocks: Strata | None) -> np.ndarray:
        """Return the number of each explained row's block for the bootstrap."""
        if blocks is None:
            explained = Samples(self._dataset.isel(sample=self._positions))
            return automatic_blocks(explained, self.predictions.group.to_numpy())
        numbers = self.number_strata(blocks, "blocks")
        if numbers.min() < 0:
            raise ValueError(f"{np.sum(numbers < 0)} rows have no label in blocks. Label them, or give a block size.")
        if numbers.max() == 0:
            raise ValueError("All rows lie in one block, which leaves nothing to resample. Use smaller blocks.")
        return numbers

    def _predict_and_check(self) -> np.ndarray:
        """Predict the unchanged rows on the modelled scale, and refuse them if the model stored other predictions."""
        by_batch = self.map_batches(_predict_unchanged, "Checking the model")
        medians = np.hstack([median for _, median in by_batch])
        deviation = largest_deviation(self.data, medians, self.predictions.predicted.to_numpy())
        if not deviation <= TOLERANCE:  # NaN fails too
            refuse_samples(f"its stored predictions come back changed, by up to {deviation:.2g} of their size")
        return np.hstack([modelled for modelled, _ in by_batch])


def _run_on_batch(job: Callable[[Batch], Result], fold: int, rows: np.ndarray, data: ExplainData) -> Result:
    return job(data.batch(fold, rows))


def _predict_unchanged(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Return each seed's predictions on the modelled scale, and the median that a map would show."""
    outputs = batch.inspector.outputs(batch.cells, batch.coordinates)
    return batch.inspector.select_target(outputs), batch.data.map_median(batch.fold, outputs)
