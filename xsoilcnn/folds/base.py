"""What all designs share: their base class, the ``resampling=`` argument, and square blocks."""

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
from xsoilcnn._core.groups import draw_groups, n_rows_in_fraction, square_blocks
from xsoilcnn.folds.partition import Partition
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.folds.sites import NO_BUFFER, Buffer, Sites, first_row_of_group
from xsoilcnn.samples.dataset import Samples

DEFAULT_TEST_SHARE = 0.15
# Each has a random stream of its own, seeded by its position here.
RANDOM_STREAMS = ("test", "folds", "calibration")
# Automatic blocks are this many and this small, so that the folds can be even.
BLOCKS_PER_FOLD = 10
MAX_BLOCK_SHARE = 0.1

# draw(rows, fraction, rng) marks, among the positions `rows`, about `fraction` of all the samples.
Draw = Callable[[np.ndarray, float, np.random.Generator], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Design(ABC):
    """The base class of cross-validation designs: a rule for which rows train and which are scored.

    A design reserves the test and calibration sets by the same rule that it cuts its folds with.

    Parameters
    ----------
    test_frac : float, optional
        The share of rows that is frozen until the final model is scored on it. By default 15%, but none in ``fit``,
        whose map learns from every row.
    calibration_frac : float, default 0.0
        The share of rows that sets the final model's intervals, in place of out-of-fold residuals.
    test_ids, calibration_ids : array-like, optional
        Labels along ``sample``, which override the shares so that several designs use the same sets.
    random_state : int, default 42
        The seed of every random choice.

    Notes
    -----
    To write a design, subclass this as a frozen dataclass, give it a one-word ``name``, and implement
    `assign_roles` in four steps:

    1. Give each row the number of a group that must stay whole. ``sites.x`` and ``sites.y`` are the rows'
       coordinates, ``sites.site`` is equal for the rows of one profile or cell, and ``samples.column(name)`` reads
       a column of the points.
    2. Call `reserve_groups`, which draws the test and calibration sets and returns a partition. Its ``final``
       attribute holds the positions of the rows that remain. For a rule that is not about groups, call
       `reserve_rows`.
    3. Cut the folds. ``partition.folds_from_groups(groups, k, self.rng("folds"))`` shares out whole groups evenly.
       ``partition.folds_from_labels(fold_of_row, k)`` takes a fold number for each final row. Both withhold from
       training any row that shares a profile or cell with a validation row.
    4. Return ``partition.to_plan(description, folds, groups)``. The plan checks itself for leaks. Add
       ``speaks_for="unseen strips"`` to tell the users of a model what its scores mean.

    Check any settings of your own in ``__post_init__``, after calling the one of this class.

    Examples
    --------
    A design whose folds are made of strips that run from north to south:

    >>> from dataclasses import dataclass
    >>> import pandas as pd
    >>> import xsoilcnn as xs
    >>> @dataclass(frozen=True)
    ... class StripCV(xs.Design):
    ...     name = "strip"
    ...     n_strips: int = 12
    ...     k: int = 3
    ...
    ...     def assign_roles(self, samples, sites):
    ...         strips = pd.cut(sites.x, self.n_strips, labels=False)
    ...         partition = self.reserve_groups(samples, sites, strips)
    ...         folds = partition.folds_from_groups(strips, self.k, self.rng("folds"))
    ...         return partition.to_plan(f"{self.k} folds of strips", folds, strips)
    >>> cube, profiles = xs.example_landscape()
    >>> plan = StripCV().plan(cube.dsm.prepare(profiles, "soc_stock", windows=1))
    >>> plan.get_n_splits(), len(plan.test) > 0
    (3, True)
    """

    name: ClassVar[str]

    test_frac: float | None = None
    calibration_frac: float = 0.0
    test_ids: Any = field(default=None, repr=False, compare=False)
    calibration_ids: Any = field(default=None, repr=False, compare=False)
    random_state: int = 42

    def __post_init__(self) -> None:
        test_share = as_float("test_frac", self.test_share, below=1)
        calibration_share = as_float("calibration_frac", self.calibration_frac, below=1)
        as_float("test_frac + calibration_frac", test_share + calibration_share, below=1)
        as_integer("random_state", self.random_state, 0)

    @property
    def test_share(self) -> float:
        """The value of `test_frac`, with its default filled in."""
        return DEFAULT_TEST_SHARE if self.test_frac is None else self.test_frac

    def plan(self, samples: xr.Dataset) -> FoldPlan:
        """Give each sample its role, without looking at any target.

        Parameters
        ----------
        samples : xarray.Dataset
            Samples from ``cube.dsm.prepare`` or `from_table`.

        Returns
        -------
        FoldPlan
            The folds, and the test and calibration sets.
        """
        view = Samples(samples)
        return self.assign_roles(view, Sites.from_samples(view))

    @abstractmethod
    def assign_roles(self, samples: Samples, sites: Sites) -> FoldPlan:
        """Make the plan. Each design implements this, and `plan` calls it.

        Parameters
        ----------
        samples : Samples
            A view of the samples' Dataset, with their ``ids`` and a ``column(name)`` method.
        sites : Sites
            Each row's ``x``, ``y`` and ``site``, and their ``crs``. Where a place was sampled on several dates,
            ``sites.merge_dates()`` makes those one site.

        Returns
        -------
        FoldPlan
            The folds, and the test and calibration sets.
        """

    def rng(self, purpose: str) -> np.random.Generator:
        """Start the random stream for one purpose, in `assign_roles`.

        The streams are separate so that the test set does not depend on the number of folds.

        Parameters
        ----------
        purpose : {"test", "folds", "calibration"}
            What will be drawn.

        Returns
        -------
        numpy.random.Generator
            A new generator, which depends only on `random_state` and `purpose`.
        """
        return np.random.default_rng([self.random_state, RANDOM_STREAMS.index(purpose)])

    def reserve_groups(
        self, samples: Samples, sites: Sites, groups: np.ndarray, buffer: Buffer = NO_BUFFER
    ) -> Partition:
        """Reserve whole groups, drawn at random, as the test and calibration sets.

        Parameters
        ----------
        samples : Samples
            As passed to `assign_roles`.
        sites : Sites
            As passed to `assign_roles`.
        groups : ndarray of shape (n_samples,)
            Each row's group, as an integer from 0.
        buffer : (float, float), default (0, 0)
            Rows this near a scored row in x and in y do not train. The units are those of the CRS.

        Returns
        -------
        Partition
            The positions of the ``test``, ``calibration`` and ``final`` rows, with methods that cut the folds.
        """

        def draw(rows: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
            return draw_groups(groups[rows], n_rows_in_fraction(fraction, len(groups)), rng)

        return self.reserve_rows(samples, sites, draw, buffer)

    def reserve_rows(self, samples: Samples, sites: Sites, draw: Draw, buffer: Buffer = NO_BUFFER) -> Partition:
        """Reserve the test and calibration sets by any rule, unless their ids were given.

        Parameters
        ----------
        samples : Samples
            As passed to `assign_roles`.
        sites : Sites
            As passed to `assign_roles`.
        draw : callable
            ``draw(rows, fraction, rng)`` is given the positions of the rows that are still free. It returns a
            boolean mask over them, which marks about `fraction` of all the samples.
        buffer : (float, float), default (0, 0)
            Rows this near a scored row in x and in y do not train. The units are those of the CRS.

        Returns
        -------
        Partition
            The positions of the ``test``, ``calibration`` and ``final`` rows, with methods that cut the folds.
        """
        reserved = {}
        free = np.arange(len(samples))
        # Sets that were given come first, so that a drawn set cannot take their rows.
        for role, ids in [("test", self.test_ids), ("calibration", self.calibration_ids)]:
            if ids is not None:
                reserved[role] = _positions_of_ids(samples, ids, f"{role}_ids")
                free = sites.drop_near(free, reserved[role])
        for role, fraction in [("test", self.test_share), ("calibration", self.calibration_frac)]:
            if role in reserved:
                continue
            if fraction and len(free):
                reserved[role] = free[draw(free, fraction, self.rng(role))]
                free = sites.drop_near(free, reserved[role])
            else:
                reserved[role] = np.empty(0, int)

        final = sites.drop_near(free, np.concatenate(list(reserved.values())), buffer)
        if not len(final):
            raise ValueError(
                "No row is left to train on: all are reserved for testing or calibration, or within the buffer of "
                "one that is. Use smaller or more groups, a smaller buffer, or test_frac=0."
            )
        return Partition(self.name, samples.ids, sites, buffer, reserved["test"], reserved["calibration"], final)


def _positions_of_ids(samples: Samples, ids: Any, argument: str) -> np.ndarray:
    """Return the positions of the samples labelled `ids`. `argument` is their name in the error message."""
    labels = pd.Index(list(ids) if isinstance(ids, set | frozenset) else np.asarray(ids).ravel())
    unknown = labels[~labels.isin(samples.ids)].tolist()
    if not unknown and labels.dtype.kind == "b":
        # A boolean mask would pass for the labels 1 and 0.
        unknown = [True, False]
    if unknown:
        raise ValueError(
            f"{argument} has labels that are not along `sample`: {join_names(unknown, 5)}. "
            "Give labels of the points' index, leaving out those in samples.dsm.dropped."
        )
    return np.flatnonzero(pd.Index(samples.ids).isin(labels))


# A design, a plan, or (train, validation) pairs of positions along `sample`.
Resampling: TypeAlias = Design | FoldPlan | Iterable[tuple[ArrayLike, ArrayLike]]


def resolve_plan(samples: xr.Dataset, resampling: Resampling) -> FoldPlan:
    """Return the plan that a ``resampling=`` argument stands for."""
    if isinstance(resampling, Design):
        return resampling.plan(samples)
    view = Samples(samples)
    if not isinstance(resampling, FoldPlan):
        return _plan_from_pairs(view, resampling)
    if not (np.array_equal(resampling.sites.x, view.x) and np.array_equal(resampling.sites.y, view.y)):
        raise ValueError("This plan was made for other points. Pass its design instead, or plan these samples.")
    return resampling


def _plan_from_pairs(samples: Samples, pairs: Any) -> FoldPlan:
    """Make a plan of the user's own folds, with no test set. They are checked as any plan is."""
    try:
        folds = [(np.unique(train), np.unique(validation)) for train, validation in pairs]
    except (TypeError, ValueError):
        folds = []
    row_sets = [rows for fold in folds for rows in fold]
    if not folds or any(rows.dtype.kind not in "iu" for rows in row_sets):
        raise TypeError(
            "resampling must be a design such as xs.SpatialCV(), its plan, or (train, validation) pairs of positions, "
            f"not {reprlib.repr(pairs)}. For a column of fold labels, use xs.RegionCV('that column', test_frac=0)."
        )
    positions = np.concatenate(row_sets)
    # Positions in the points would be shifted by any that preparation dropped, and R's by one.
    if positions.min() < 0 or positions.max() >= len(samples):
        raise ValueError(
            f"The folds hold positions from {positions.min()} to {positions.max()}, for {len(samples)} samples. "
            "Count from 0, among the points that were kept: samples.dsm.dropped lists the others."
        )
    sites = Sites.from_samples(samples)
    return FoldPlan(
        name="given",
        design=f"{len(folds)} given folds; the scores speak for rows like those that they hold out",
        folds=tuple(folds),
        test=np.empty(0, int),
        calibration=np.empty(0, int),
        final=np.arange(len(samples)),
        groups=sites.site,
        ids=samples.ids,
        sites=sites,
    )


def assign_blocks(sites: Sites, size: float) -> np.ndarray:
    """Number each row's square block of side `size`. A site that straddles a border goes with its first row."""
    return square_blocks(sites.x, sites.y, size)[first_row_of_group(sites.site)]


def automatic_block_size(sites: Sites, k: int) -> float:
    """Return the largest block size, down from the points' extent, that leaves enough blocks to balance `k` folds.

    That means ten blocks a fold, none with over a tenth of the rows. Both demands yield where sites are
    few or one site is large, since single-site blocks would make the folds random.
    """
    n_rows = len(sites)
    site_sizes = np.bincount(sites.site)
    n_sites = len(site_sizes)
    # Aim for three sites a block or more, but for two blocks a fold at least.
    min_blocks = max(2 * k, min(BLOCKS_PER_FOLD * k, n_sites // 3))
    min_blocks = min(min_blocks, n_sites)
    max_rows_per_block = max(MAX_BLOCK_SHARE * n_rows, 2 * n_rows / min_blocks, 3 * site_sizes.max())

    extent = max(np.ptp(sites.x), np.ptp(sites.y)) or 1.0
    for step in range(1, 100):
        # Each size is 15% below the last, rounded to two digits.
        size = float(f"{extent * 0.85**step:.2g}")
        block_sizes = np.bincount(assign_blocks(sites, size))
        if np.count_nonzero(block_sizes) >= min_blocks and block_sizes.max() <= max_rows_per_block:
            break
    return size
