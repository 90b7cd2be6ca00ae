"""A fold plan: the rows that train, validate and test."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from xsoilcnn._display import Summarised, Summary


@dataclass(frozen=True, eq=False, repr=False)
class FoldPlan(Summarised):
    """Positions along ``sample`` for each role. scikit-learn accepts a plan as ``cv=``.

    Attributes
    ----------
    design
        The design in words, with the sizes that it chose.
    folds
        (train, validation) for each fold.
    test
        Rows that play no part until the final model is scored on them.
    final
        Rows that the final model learns from: all but the test rows and those too near them.
    groups
        For each row, the block, region or site that was dealt whole.
    coordinates
        Each row's x and y, which tie the plan to its samples.
    """

    design: str
    folds: tuple[tuple[np.ndarray, np.ndarray], ...]
    test: np.ndarray
    final: np.ndarray
    groups: np.ndarray
    coordinates: np.ndarray
    block_size: float | None = None

    def split(
        self, X: object = None, y: object = None, groups: object = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (train, validation) positions. The arguments are there for scikit-learn."""
        return iter(self.folds)

    def get_n_splits(self, X: object = None, y: object = None, groups: object = None) -> int:
        return len(self.folds)

    @property
    def sizes(self) -> pd.DataFrame:
        """Rows per fold: training, validating, and withheld for being too near a scored row."""
        available = len(self.groups) - len(self.test)
        rows = [(len(train), len(held), available - len(train) - len(held)) for train, held in self.folds]
        return pd.DataFrame(rows, columns=["train", "validation", "withheld"]).rename_axis("fold")

    def _summary(self) -> Summary:
        facts = {"Design": self.design, "Rows": f"{len(self.groups)}, of which {len(self.test)} test"}
        return Summary("xsoilcnn.FoldPlan", facts, self.sizes)
