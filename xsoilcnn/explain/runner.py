"""One call for an importance: its method, its checked rows, and the tasks that work on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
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
from xsoilcnn.explain.blocks import Strata, automatic_blocks, strata_of
from xsoilcnn.explain.data import Batch, ExplainData
from xsoilcnn.explain.loading import ROWS, TOLERANCE, Rows, assign, choose_rows, deviation, load_explain_data, refuse
from xsoilcnn.explain.results import Importance
from xsoilcnn.explain.variables import Groups, Variables
from xsoilcnn.samples.dataset import Samples

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A kind of importance.

    Parameters
    ----------
    max_rows
        More rows than this are drawn down to it at random. None keeps them all.
    random_state
        Fixes every draw: of rows, donors, backgrounds and bootstrap replicates.
    """

    name: ClassVar[str]
    needs_held_out: ClassVar[bool] = True

    max_rows: int | None = 4000
    random_state: int = 42

    def __post_init__(self) -> None:
        as_integer("random_state", self.random_state, 0)
        if self.max_rows is not None:
            as_integer("max_rows", self.max_rows, 2)

    @property
    def training_rows(self) -> int | None:
        """How many of a committee's training rows it needs; None for all, in their order."""
        return 0

    def variables(self, ensemble: FittedModel, groups: Groups) -> Variables:
        return Variables.of(ensemble.final.encoding, ensemble.primary_cv.dissimilarity.reference, groups)

    def settled(self, committee: SeedEnsemble, variables: Variables) -> "Method":
        """With whatever it left open decided for this model. It refuses here what it cannot do, before any work."""
        return self

    @abstractmethod
    def measure(self, inquiry: "ImportanceRunner") -> Importance: ...


class ImportanceRunner:
    """A study on its workers, whose committees have given back their stored predictions.

    Attributes
    ----------
    lines
        What the model stored about the explained rows, in the study's order.
    modelled, native
        The (member, row) predictions before anything is changed; and the same as `ExplainData.native` gives them.
    """

    def __init__(
        self,
        method: Method,
        ensemble: FittedModel,
        dataset: xr.Dataset | None,
        variables: Variables,
        rows: Rows | None,
        target: str,
        blocks: Strata | None,
        progress: bool | None,
    ) -> None:
        self.method, self.target = method, target
        self.rows = choose_rows(ensemble, rows, target, method.needs_held_out)
        assignments = assign(ensemble, self.rows, target, method.max_rows, method.training_rows, method.random_state)
        self.lines = pd.concat(assignment.lines for assignment in assignments)
        self.study, positions = load_explain_data(ensemble, dataset, assignments, variables, target)
        assert dataset is not None
        self._dataset, self._positions = dataset, positions[: len(self.lines)]
        self.bootstrap = Bootstrap(self._blocks(blocks), method.random_state)
        self.workers = Workers(self.study, progress)
        self.modelled, mapped = map(np.hstack, zip(*self.over_rows(_predict, "Checking the model"), strict=True))
        self.native = self.study.all_native(self.modelled)
        if not (found := deviation(self.study, mapped, self.lines.predicted.to_numpy())) <= TOLERANCE:
            refuse(f"its stored predictions come back changed, by up to {found:.2g} of their size")

    @property
    def observed(self) -> np.ndarray:
        return self.study.observed[: len(self.lines), self.study.target]

    @property
    def modelled_target(self) -> str:
        name = self.study.transform.name
        return f"{name}({self.target})" if name else self.target

    def over_rows(self, job: Callable[[Batch], Result], label: str, most: int = 512) -> list[Result]:
        """Run `job` on batches of up to `most` rows, in order, each as one task."""
        size = self.study.rows_per_batch(most)
        batches = [
            (index, rows)
            for index, part in enumerate(self.study.parts)
            for rows in np.array_split(part.rows, -(-len(part.rows) // size))
        ]
        jobs = [partial(_on_batch, job, *batch) for batch in batches]
        return self.workers.run(jobs, label, sizes=[len(rows) for _, rows in batches], unit="row")

    def strata(self, strata: Strata, argument: str) -> np.ndarray:
        return strata_of(strata, Samples(self._dataset), self._positions, argument)

    def table(self, names: Any, resampled: np.ndarray, by_seed: np.ndarray, **columns: Any) -> pd.DataFrame:
        """The columns that all methods share, from (1 + replicate, variable) and (member, variable) importances."""
        lower, upper = self.bootstrap.interval(resampled)
        seeds = {"seed_sd": pd.DataFrame(by_seed).std().to_numpy()}
        own = {"importance": resampled[0], "lower": lower, "upper": upper} | seeds | columns
        table = pd.DataFrame(own, pd.Index(names, name="variable"))
        return table.assign(rank=table.importance.rank(ascending=False, method="min").astype("Int64"))

    def described(self, quantity: str, **facts: str) -> dict[str, Any]:
        """The fields of an `Importance` beside its table."""
        rows = f"{len(self.lines)} {ROWS[self.rows]}, of {len(self.modelled)} seed{'s' * (len(self.modelled) > 1)}"
        common = {"Target": self.target, "Importance": quantity, "Rows": rows, "Interval": str(self.bootstrap)}
        fields = {"method": self.method, "rows": self.rows, "quantity": quantity, "variables": self.study.variables}
        return fields | {"facts": common | facts}

    def _blocks(self, blocks: Strata | None) -> np.ndarray:
        if blocks is None:
            return automatic_blocks(Samples(self._dataset.isel(sample=self._positions)), self.lines.group.to_numpy())
        labels = self.strata(blocks, "blocks")
        if labels.min() < 0:
            raise ValueError(f"{np.sum(labels < 0)} rows have no label in blocks. Label them, or give a block size.")
        if labels.max() == 0:
            raise ValueError("All rows lie in one block, which leaves nothing to resample. Use smaller blocks.")
        return labels


def _on_batch(job: Callable[[Batch], Result], part: int, rows: np.ndarray, study: ExplainData) -> Result:
    return job(study.batch(part, rows))


def _predict(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    outputs = batch.inspector.outputs(batch.cells, batch.coordinates)
    return batch.inspector.of_target(outputs), batch.study.mapped(batch.part, outputs)
