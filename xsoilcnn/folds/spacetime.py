"""Leaving out locations, times or both (Meyer et al. 2018)."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.groups import number_groups, share_of
from xsoilcnn.folds.base import Design
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.folds.sites import Sites, label_groups
from xsoilcnn.samples.dataset import Samples

MAX_FOLDS_BY_DEFAULT = 10


@dataclass(frozen=True)
class SpaceTimeCV(Design):
    """Folds for repeated measurements: leave locations out, times out, or both.

    Locations, and separately times, are dealt at random into `k` groups. With both, fold i validates on the
    rows in both groups i and trains on the rows in neither, so most rows are never validated. `test_frac`
    and `calibration_frac` are shares of the locations and of the times, reserved by the same rule.

    Parameters
    ----------
    space, time
        A column's name, or one label per sample. Give either or both.
    k
        The number of folds. By default 10, or the number of locations or times if that is lower.
    stratify
        A column of classes, such as land use, to spread evenly over the folds. A location with several
        classes counts as its commonest. The other keywords are those of `Design`.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> table = pd.DataFrame({"logger": list("aabb"), "day": [1, 2, 1, 2], "x": [0, 0, 9, 9], "y": 0})
    >>> samples = xs.from_table(table.assign(rain=[5, 6, 7, 8], water=0.3), "water", "rain", crs="EPSG:28992")
    >>> plan = SpaceTimeCV("logger", "day", test_frac=0).plan(samples)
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

    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan:
        given = {"locations": ("space", self.space), "times": ("time", self.time)}
        axes = {
            noun: label_groups(samples, labels, name) for noun, (name, labels) in given.items() if labels is not None
        }
        if "locations" in axes:
            sites = sites.across_dates()
        else:
            # Scoring a known place at a new time is the point of this design.
            sites = replace(sites, site=number_groups(sites.site, axes["times"]))
        classes = (
            np.zeros(len(sites), int) if self.stratify is None else label_groups(samples, self.stratify, "stratify")
        )
        spent = np.zeros(len(sites), bool)

        def draw(rows: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
            marks = []
            for units in axes.values():
                order = _shuffled_by_class(units[rows[~spent[rows]]], classes[rows[~spent[rows]]], rng)
                count = min(len(order), share_of(fraction, units.max() + 1))
                # Alone, a few small locations could make a set far too small to score on.
                while len(axes) == 1 and count < len(order) and _spread(units, order, count).mean() < 0.75 * fraction:
                    count += 1
                marks.append(_spread(units, order, count))
            held = np.all(marks, axis=0)[rows] & ~spent[rows]
            spent[np.any(marks, axis=0)] = True
            if not held.any():
                raise ValueError("No row has both a reserved location and a reserved time. Use test_frac=0.")
            return held

        carving = self._carve(samples, sites, draw)
        carving = replace(carving, final=carving.final[~spent[carving.final]])
        final = carving.final

        counts = [len(np.unique(units[final])) for units in axes.values()]
        k = self.k or max(2, min(MAX_FOLDS_BY_DEFAULT, *counts))
        rng, dealt = self._rng("folds"), []
        for noun, units in axes.items():
            occupied = carving.require_groups(k, units, noun, "Use fewer folds.")
            order = np.unique(units[final]) if occupied == k else _shuffled_by_class(units[final], classes[final], rng)
            dealt.append(pd.Index(order).get_indexer(pd.Index(units[final])) % k)
        folds = []
        for fold in range(k):
            inside = np.equal(dealt, fold)
            validation, others = final[inside.all(axis=0)], final[~inside.any(axis=0)]
            folds.append((others[~sites.near(others, validation)], validation))
        described = " and ".join(f"{count} {noun}" for count, noun in zip(counts, axes, strict=True))
        return carving.plan(f"{k} folds of {described}", folds, next(iter(axes.values())))


def _spread(units: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """Mark the rows of `count` units taken evenly along `order`."""
    return np.isin(units, order[((np.arange(count) + 0.5) * len(order) / count).astype(int)])


def _shuffled_by_class(units: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The distinct units, class after class and at random within each. Dealing them in turn stratifies."""
    pairs = pd.DataFrame({"unit": units, "class": classes}).value_counts().reset_index()
    commonest = pairs.drop_duplicates("unit").sort_values("unit")
    return commonest.iloc[rng.permutation(len(commonest))].sort_values("class", kind="stable").unit.to_numpy()
