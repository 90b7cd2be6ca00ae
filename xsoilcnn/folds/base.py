"""What all resampling designs share: reserving rows, and turning labels into folds."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from xsoilcnn._core.checks import as_float, as_integer, join_names
from xsoilcnn._core.groups import deal_groups, draw_groups, share_of, square_blocks
from xsoilcnn.folds.plan import Fold, FoldPlan
from xsoilcnn.folds.sites import Buffer, Sites, first_of_group
from xsoilcnn.samples.dataset import Samples

MAX_SHARE = 0.1
BLOCKS_PER_FOLD = 10


def blocks_of(sites: Sites, size: float) -> np.ndarray:
    """Group rows by block. A site that straddles a border goes with its first row."""
    return square_blocks(sites.x, sites.y, size)[first_of_group(sites.site)]


def automatic_block_size(sites: Sites, k: int) -> float:
    """The largest size, down from the points' extent, that leaves enough blocks to balance `k` folds.

    That means ten blocks a fold, none with over a tenth of the rows. Both demands yield where sites are
    few or one site is large, since single-site blocks would make the folds random.
    """
    extent = max(np.ptp(sites.x), np.ptp(sites.y)) or 1.0
    site_sizes = np.bincount(sites.site)
    enough = min(len(site_sizes), max(2 * k, min(BLOCKS_PER_FOLD * k, len(site_sizes) // 3)))
    fullest = max(MAX_SHARE * len(sites.x), 2 * len(sites.x) / enough, 3 * site_sizes.max())
    for step in range(1, 100):
        size = float(f"{extent * 0.85**step:.2g}")
        counts = np.bincount(blocks_of(sites, size))
        if np.count_nonzero(counts) >= enough and counts.max() <= fullest:
            break
    return size


DEFAULT_TEST_SHARE = 0.15

# Marks, among some rows, about a fraction of all rows.
Draw = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]


@dataclass(frozen=True, eq=False)
class Carving:
    """The reserved rows, and the rest from which folds are cut."""

    name: str
    samples: Samples
    sites: Sites
    buffer: Buffer
    test: np.ndarray
    calibration: np.ndarray
    final: np.ndarray

    def require_groups(self, k: int, groups: np.ndarray, noun: str, remedy: str) -> int:
        """Count the groups that are left for `k` folds, which must be enough."""
        occupied, total = len(np.unique(groups[self.final])), len(np.unique(groups))
        if occupied < k:
            left = f", of which the test set leaves {occupied}" if occupied < total else ""
            raise ValueError(
                f"{k} folds need at least {k} {noun}, but the {len(groups)} points occupy {total}{left}. "
                f"{remedy}" + (" Or reserve fewer rows, with test_frac=0 or fewer test_ids." if left else "")
            )
        return occupied

    def folds(self, fold_of: np.ndarray, k: int) -> list[Fold]:
        """Folds from a label for each final row. A row labelled −1 only ever trains."""
        sides = [(self.final[fold_of != fold], self.final[fold_of == fold]) for fold in range(k)]
        return [(others[~self.sites.near(others, held, self.buffer)], held) for others, held in sides]

    def plan(self, design: str, folds: Iterable[Fold], groups: np.ndarray, **details: Any) -> FoldPlan:
        reserved = self.test, self.calibration, self.final
        return FoldPlan(self.name, design, tuple(folds), *reserved, groups, self.samples.ids, self.sites, **details)


@dataclass(frozen=True, kw_only=True)
class Design(ABC):
    """A rule for who trains and who scores. One criterion carves the test set, calibration set and folds.

    Parameters
    ----------
    test_frac
        The share of rows that is frozen until the final model is scored on it. By default 15%, but none in ``fit``,
        whose map learns from every row.
    calibration_frac
        The share of rows that sets the final model's intervals, in place of out-of-fold residuals.
    test_ids, calibration_ids
        Labels along ``sample``, which override the shares so that several designs use the same sets.
    """

    name: ClassVar[str]

    test_frac: float | None = None
    calibration_frac: float = 0.0
    test_ids: Any = field(default=None, repr=False, compare=False)
    calibration_ids: Any = field(default=None, repr=False, compare=False)
    random_state: int = 42

    def __post_init__(self) -> None:
        test = as_float("test_frac", self.test_share, below=1)
        calibration = as_float("calibration_frac", self.calibration_frac, below=1)
        as_float("test_frac + calibration_frac", test + calibration, below=1)
        as_integer("random_state", self.random_state, 0)

    @property
    def test_share(self) -> float:
        """`test_frac`, with its default filled in."""
        return DEFAULT_TEST_SHARE if self.test_frac is None else self.test_frac

    def plan(self, samples: xr.Dataset) -> FoldPlan:
        """Give each row of `samples` its role. No target is looked at."""
        rows = Samples(samples)
        return self._plan(rows, Sites.of(rows))

    @abstractmethod
    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan: ...

    def _rng(self, purpose: str) -> np.random.Generator:
        """A stream per purpose, so that the test set does not depend on k."""
        return np.random.default_rng([self.random_state, ["test", "folds", "calibration"].index(purpose)])

    def _carve(self, samples: Samples, sites: Sites, draw: Draw, buffer: Buffer = (0, 0)) -> Carving:
        given = {"test": self.test_ids, "calibration": self.calibration_ids}
        sets = {role: _positions(samples, ids, f"{role}_ids") for role, ids in given.items() if ids is not None}
        rest = np.arange(len(samples))
        for rows in sets.values():
            rest = rest[~sites.near(rest, rows)]
        for role, fraction in [("test", self.test_share), ("calibration", self.calibration_frac)]:
            if role not in sets:
                sets[role] = rest[draw(rest, fraction, self._rng(role))] if fraction and len(rest) else rest[:0]
                rest = rest[~sites.near(rest, sets[role])]
        final = rest[~sites.near(rest, np.concatenate(list(sets.values())), buffer)]
        if not len(final):
            raise ValueError(
                "No row is left to train on: all are reserved for testing or calibration, or within the buffer of "
                "one that is. Use smaller or more groups, a smaller buffer, or test_frac=0."
            )
        return Carving(self.name, samples, sites, buffer, sets["test"], sets["calibration"], final)

    def _carve_groups(self, samples: Samples, sites: Sites, groups: np.ndarray, buffer: Buffer = (0, 0)) -> Carving:
        def draw(rows: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
            return draw_groups(groups[rows], share_of(fraction, len(groups)), rng)

        return self._carve(samples, sites, draw, buffer)

    def _deal(self, carving: Carving, groups: np.ndarray, k: int, noun: str, remedy: str) -> tuple[str, list[Fold]]:
        """Deal whole groups into `k` folds, and describe that. With one group a fold, they keep their order."""
        occupied = carving.require_groups(k, groups, noun, remedy)
        in_order = np.unique(groups[carving.final], return_inverse=True)[1]
        fold_of = in_order if occupied == k else deal_groups(in_order, k, self._rng("folds"))
        return f"{k} folds of {occupied} {noun}", carving.folds(fold_of, k)


# A design, a plan, or (train, validation) pairs of positions along `sample`.
Resampling: TypeAlias = Design | FoldPlan | Iterable[tuple[ArrayLike, ArrayLike]]


def plan_for(samples: xr.Dataset, resampling: Resampling) -> FoldPlan:
    """The plan that a `resampling=` argument stands for."""
    if isinstance(resampling, Design):
        return resampling.plan(samples)
    if not isinstance(resampling, FoldPlan):
        return _plan_of_pairs(Samples(samples), resampling)
    rows = Samples(samples)
    if not (np.array_equal(resampling.sites.x, rows.x) and np.array_equal(resampling.sites.y, rows.y)):
        raise ValueError("This plan was made for other points. Pass its design instead, or plan these samples.")
    return resampling


def _plan_of_pairs(samples: Samples, pairs: Any) -> FoldPlan:
    """The user's own folds, with no test set. They are checked as any plan is."""
    try:
        folds = [(np.unique(train), np.unique(validation)) for train, validation in pairs]
    except (TypeError, ValueError):
        folds = []
    if not folds or any(rows.dtype.kind not in "iu" for fold in folds for rows in fold):
        raise TypeError(
            "resampling must be a design such as xs.SpatialCV(), its plan, or (train, validation) pairs of positions, "
            f"not {reprlib.repr(pairs)}. For a column of fold labels, use xs.RegionCV('that column', test_frac=0)."
        )
    used = np.concatenate([rows for fold in folds for rows in fold])
    # Positions in the points would be shifted by any that preparation dropped, and R's by one.
    if used.min() < 0 or used.max() >= len(samples):
        raise ValueError(
            f"The folds hold positions from {used.min()} to {used.max()}, for {len(samples)} samples. "
            "Count from 0, among the points that were kept: samples.dsm.dropped lists the others."
        )
    every, sites = np.arange(len(samples)), Sites.of(samples)
    design, none = f"{len(folds)} given folds", every[:0]
    return FoldPlan("given", design, tuple(folds), none, none, every, sites.site, samples.ids, sites)


def _positions(samples: Samples, ids: Any, argument: str) -> np.ndarray:
    wanted = pd.Index(list(ids) if isinstance(ids, set | frozenset) else np.asarray(ids).ravel())
    unknown = wanted[~wanted.isin(samples.ids)]
    if len(unknown) or wanted.dtype.kind == "b":
        raise ValueError(
            f"{argument} has labels that are not along `sample`: {join_names(unknown.tolist() or [True, False], 5)}. "
            "Give labels of the points' index, leaving out those in samples.dsm.dropped."
        )
    return np.flatnonzero(pd.Index(samples.ids).isin(wanted))
