"""A design that leaves out locations, times or both (Meyer et al. 2018)."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.groups import n_rows_in_fraction, number_groups
from xsoilcnn.folds.base import Design
from xsoilcnn.folds.partition import Partition
from xsoilcnn.folds.plan import Fold, FoldPlan
from xsoilcnn.folds.sites import Sites, groups_from_labels
from xsoilcnn.samples.dataset import Samples

MAX_DEFAULT_FOLDS = 10
# A reserved set of locations alone, or of times alone, grows until it holds this much of the rows asked for.
MIN_SHARE_OF_REQUEST = 0.75
# By what is left out.
SPEAKS_FOR: dict[tuple[str, ...], str] = {
    ("locations",): "new locations at the sampled times, not for new times",
    ("times",): "the sampled locations at times among the sampled ones, not for new locations or forecasts",
    ("locations", "times"): "new locations at times among the sampled ones, not for forecasts",
}


@dataclass(frozen=True)
class SpaceTimeCV(Design):
    """Folds for repeated measurements, which leave out locations, times, or both.

    Locations, and separately times, are shared at random among `k` groups. With both, fold i validates on the
    rows in both groups i and trains on the rows in neither, so most rows are never validated. `test_frac`
    and `calibration_frac` are shares of the locations and of the times, reserved by the same rule.

    Parameters
    ----------
    space, time : str or array-like of shape (n_samples,), optional
        A column's name, or one label per sample. Give either or both.
    test_frac : float, optional
        The share of rows that is frozen as a test set. By default 15%, but none in ``fit``.
    calibration_frac : float, default 0.0
        The share of rows that sets the final model's intervals, in place of out-of-fold residuals.
    test_ids, calibration_ids : array-like, optional
        Labels along ``sample``, which override the shares so that several designs use the same sets.
    random_state : int, default 42
        The seed of every random choice.
    k : int, optional
        The number of folds. By default 10, or the number of locations or times if that is lower.
    stratify : str or array-like of shape (n_samples,), optional
        A column of classes, such as land use, to spread evenly over the folds. A location with several
        classes counts as its commonest.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> table = pd.DataFrame({"logger": list("aabb"), "day": [1, 2, 1, 2], "x": [0, 0, 9, 9], "y": 0})
    >>> samples = xs.from_table(table.assign(rain=[5, 6, 7, 8], water=0.3), "water", "rain", crs="EPSG:28992")
    >>> plan = xs.SpaceTimeCV("logger", "day", test_frac=0).plan(samples)
    >>> [(train.tolist(), validation.tolist()) for train, validation in plan.split()]
    [([3], [0]), ([0], [3])]
    """

    name = "spacetime"

    space: Any = None
    time: Any = None
    k: int | None = field(default=None, kw_only=True)
    stratify: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.space is None and self.time is None:
            raise ValueError("SpaceTimeCV needs space=, time= or both: the columns that label locations and times.")
        if self.k is not None:
            as_integer("k", self.k, 2)

    def assign_roles(self, samples: Samples, sites: Sites) -> FoldPlan:
        groupings = {}
        if self.space is not None:
            groupings["locations"] = groups_from_labels(samples, self.space, "space")
        if self.time is not None:
            groupings["times"] = groups_from_labels(samples, self.time, "time")
        if self.stratify is None:
            classes = np.zeros(len(sites), int)
        else:
            classes = groups_from_labels(samples, self.stratify, "stratify")

        if "locations" in groupings:
            sites = sites.merge_dates()
            plan_groups = groupings["locations"]
        else:
            # Scoring a known place at a new time is the point of this design, so each time is a site of its own.
            sites = replace(sites, site=number_groups(sites.site, groupings["times"]))
            plan_groups = groupings["times"]

        partition = self._reserve(samples, sites, groupings, classes)
        n_groups = {noun: partition.count_groups(groups) for noun, groups in groupings.items()}
        k = self.k or max(2, min(MAX_DEFAULT_FOLDS, *n_groups.values()))
        folds = self._cut_folds(partition, groupings, classes, k)
        contents = " and ".join(f"{count} {noun}" for noun, count in n_groups.items())
        speaks_for = SPEAKS_FOR[tuple(groupings)]
        return partition.to_plan(f"{k} folds of {contents}", folds, plan_groups, speaks_for=speaks_for)

    def _reserve(
        self, samples: Samples, sites: Sites, groupings: dict[str, np.ndarray], classes: np.ndarray
    ) -> Partition:
        """Reserve the rows that have both a drawn location and a drawn time. Rows with only one get no role."""
        in_drawn_group = np.zeros(len(sites), bool)

        def draw(rows: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
            is_free = ~in_drawn_group[rows]
            free = rows[is_free]
            masks = []
            for groups in groupings.values():
                order = _shuffle_within_classes(groups[free], classes[free], rng)
                n_drawn = min(len(order), n_rows_in_fraction(fraction, groups.max() + 1))
                if len(groupings) == 1:
                    # A few small groups could make a set far too small to score on.
                    min_share = MIN_SHARE_OF_REQUEST * fraction
                    while n_drawn < len(order) and _mark_evenly(groups, order, n_drawn).mean() < min_share:
                        n_drawn += 1
                masks.append(_mark_evenly(groups, order, n_drawn))
            is_reserved = np.all(masks, axis=0)[rows] & is_free
            if not is_reserved.any():
                raise ValueError("No row has both a reserved location and a reserved time. Use test_frac=0.")
            in_drawn_group[np.any(masks, axis=0)] = True
            return is_reserved

        partition = self.reserve_rows(samples, sites, draw)
        return replace(partition, final=partition.final[~in_drawn_group[partition.final]])

    def _cut_folds(
        self, partition: Partition, groupings: dict[str, np.ndarray], classes: np.ndarray, k: int
    ) -> list[Fold]:
        """Give each location and each time a fold, which validates the rows that have both."""
        final = partition.final
        rng = self.rng("folds")
        fold_numbers = []
        for noun, groups in groupings.items():
            partition.require_groups(groups, k, noun, "Use fewer folds.")
            if partition.count_groups(groups) == k:
                order = np.unique(groups[final])
            else:
                order = _shuffle_within_classes(groups[final], classes[final], rng)
            position_in_order = pd.Index(order).get_indexer(pd.Index(groups[final]))
            fold_numbers.append(position_in_order % k)

        folds = []
        for fold in range(k):
            in_fold = np.equal(fold_numbers, fold)  # (n_groupings, n_final_rows)
            validation = final[in_fold.all(axis=0)]
            train = partition.sites.drop_near(final[~in_fold.any(axis=0)], validation)
            folds.append((train, validation))
        return folds


def _mark_evenly(groups: np.ndarray, order: np.ndarray, n_groups: int) -> np.ndarray:
    """Mark the rows of `n_groups` groups, taken at even steps along `order`."""
    positions = (np.arange(n_groups) + 0.5) * len(order) / n_groups
    return np.isin(groups, order[positions.astype(int)])


def _shuffle_within_classes(groups: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the distinct groups, class after class and in random order within each.

    Taking them in turn therefore stratifies. A group with several classes counts as its commonest.
    """
    pairs_by_frequency = pd.DataFrame({"group": groups, "class": classes}).value_counts().reset_index()
    class_of_group = pairs_by_frequency.drop_duplicates("group").sort_values("group")
    shuffled = class_of_group.iloc[rng.permutation(len(class_of_group))]
    return shuffled.sort_values("class", kind="stable")["group"].to_numpy()
