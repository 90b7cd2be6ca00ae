"""A plan half made: its test and calibration rows are reserved, and its folds are still to be cut."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from xsoilcnn._core.groups import split_groups_evenly
from xsoilcnn.folds.plan import Fold, FoldPlan
from xsoilcnn.folds.sites import Buffer, Sites


@dataclass(frozen=True, eq=False)
class Partition:
    """The samples' rows, as a test set, a calibration set, and the `final` rows from which folds are cut.

    The fields are those of `FoldPlan`. `buffer` is the distance from a validation row within which no row trains.
    """

    name: str
    ids: np.ndarray
    sites: Sites
    buffer: Buffer
    test: np.ndarray
    calibration: np.ndarray
    final: np.ndarray

    def count_groups(self, groups: np.ndarray) -> int:
        """Count the groups that have a final row. `groups` has one number per sample."""
        return len(np.unique(groups[self.final]))

    def require_groups(self, groups: np.ndarray, k: int, noun: str, remedy: str) -> None:
        """Raise if fewer than `k` groups are left. The message calls them `noun`, and advises `remedy`."""
        n_left = self.count_groups(groups)
        if n_left >= k:
            return
        n_groups = len(np.unique(groups))
        problem = f"{k} folds need at least {k} {noun}, but the {len(groups)} points occupy {n_groups}"
        if n_left < n_groups:
            problem += f", of which the test set leaves {n_left}"
            remedy += " Or reserve fewer rows, with test_frac=0 or fewer test_ids."
        raise ValueError(f"{problem}. {remedy}")

    def folds_from_groups(
        self,
        groups: np.ndarray,
        k: int,
        rng: np.random.Generator,
        noun: str = "groups",
        remedy: str = "Use fewer folds.",
    ) -> list[Fold]:
        """Share whole groups among `k` folds of about equal size. With one group a fold, they keep their order.

        `groups` has one number per sample. `noun` and `remedy` are as in `require_groups`.
        """
        self.require_groups(groups, k, noun, remedy)
        labels, group_of_row = np.unique(groups[self.final], return_inverse=True)
        fold_of_row = group_of_row if len(labels) == k else split_groups_evenly(group_of_row, k, rng)
        return self.folds_from_labels(fold_of_row, k)

    def folds_from_labels(self, fold_of_row: np.ndarray, k: int) -> list[Fold]:
        """Make `k` folds from a fold number for each final row. A row numbered −1 only ever trains.

        Rows that share a site with a fold's validation rows, or lie within the buffer of one, do not train it.
        """
        folds = []
        for fold in range(k):
            validation = self.final[fold_of_row == fold]
            train = self.sites.drop_near(self.final[fold_of_row != fold], validation, self.buffer)
            folds.append((train, validation))
        return folds

    def to_plan(
        self,
        description: str,
        folds: Iterable[Fold],
        groups: np.ndarray,
        *,
        speaks_for: str | None = None,
        block_size: float | None = None,
        wasserstein: float | None = None,
    ) -> FoldPlan:
        """Complete the plan, which checks itself.

        `groups` numbers, for each sample, the group that was kept whole. `speaks_for` ends the sentence "the scores
        speak for ...", which a model repeats beside its scores.
        """
        if speaks_for is not None:
            description += f"; the scores speak for {speaks_for}"
        return FoldPlan(
            name=self.name,
            design=description,
            folds=tuple(folds),
            test=self.test,
            calibration=self.calibration,
            final=self.final,
            groups=groups,
            ids=self.ids,
            sites=self.sites,
            block_size=block_size,
            wasserstein=wasserstein,
        )
