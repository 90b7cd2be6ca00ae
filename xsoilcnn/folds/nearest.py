"""Designs that validate at the distances at which the map will predict."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer
from xsoilcnn.folds.base import Design
from xsoilcnn.folds.domain import Embedding, SpaceName, embed_samples_and_domain
from xsoilcnn.folds.matching import DistanceMatcher
from xsoilcnn.folds.partition import Partition
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.folds.sites import Sites
from xsoilcnn.samples.dataset import Samples

# NNDM trains a model per site, and holds the distances between all pairs of them.
MAX_LEAVE_ONE_OUT_SITES = 5000
# A reserved set below this share of the rows is one kNNDM fold. A larger one is put together from ten folds.
MAX_SINGLE_FOLD_SHARE = 0.27
N_FOLDS_FOR_LARGE_SET = 10


@dataclass(frozen=True, eq=False)
class _MatchingDesign(Design):
    """What `KNNDM` and `NNDM` share: the domain, and how rows are reserved."""

    domain: Any = field(default=None, repr=False)
    space: SpaceName = field(default="geographic", kw_only=True)
    n_points: int = field(default=1000, kw_only=True)

    def _reserve_by_distance(self, samples: Samples, sites: Sites) -> tuple[Partition, Embedding]:
        """Reserve sets that are made of kNNDM folds, so that they lie as far from the rest as the map does."""
        n_points = as_integer("n_points", self.n_points)
        embedding = embed_samples_and_domain(samples, self.domain, self.space, n_points)

        def draw(rows: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
            matcher = DistanceMatcher(embedding, sites, rows)
            largest_site_share = matcher.site_sizes.max() / len(rows)

            def cut_folds(k: int) -> np.ndarray:
                fold_of_site, _ = matcher.knndm_folds(k, max(1.5 / k, 1 / k + largest_site_share), rng)
                return fold_of_site[matcher.site_of_row]

            return draw_matched_rows(sites, rows, fraction, cut_folds)

        return self.reserve_rows(samples, sites, draw), embedding

    @property
    def _speaks_for(self) -> str:
        where = "on the ground" if self.space == "geographic" else "in their predictors"
        return f"places as far from profiles, {where}, as the domain's are, to within that W"


def draw_matched_rows(
    sites: Sites, rows: np.ndarray, fraction: float, cut_folds: Callable[[int], np.ndarray]
) -> np.ndarray:
    """Mark whole folds among `rows` that hold about `fraction` of all rows. ``cut_folds(k)`` gives each row's fold."""
    n_wanted = fraction * len(sites)
    is_single_fold = n_wanted < MAX_SINGLE_FOLD_SHARE * len(rows)
    k = round(len(rows) / n_wanted) if is_single_fold else N_FOLDS_FOR_LARGE_SET
    n_sites = len(np.unique(sites.site[rows]))
    if n_sites < k:
        raise ValueError(f"{n_sites} sites are too few to reserve {fraction:.0%}. Use test_frac=0.")
    fold_of_row = cut_folds(k)
    return np.isin(fold_of_row, _folds_adding_up_to(n_wanted, np.bincount(fold_of_row)))


def _folds_adding_up_to(n_rows: float, fold_sizes: np.ndarray) -> np.ndarray:
    """Choose folds that together hold about `n_rows`, starting with the nearest in size. One is always left."""
    candidates = np.argsort(np.abs(fold_sizes - n_rows), kind="stable")[:-1]
    running_total = fold_sizes[candidates].cumsum()
    n_chosen = np.abs(running_total - n_rows).argmin() + 1
    return candidates[:n_chosen]


@dataclass(frozen=True, eq=False)
class KNNDM(_MatchingDesign):
    """Folds that hold samples as far from their training rows as the map's cells are from the samples.

    Prefer it when the samples cluster and the map covers the gaps. If they are not clustered, it gives the best
    of ten random splits. The method is k-fold nearest-neighbour distance matching (Linnenbrink et al. 2024).

    Parameters
    ----------
    domain : xarray.Dataset, xarray.DataArray, GeoDataFrame, geometry, table or path
        Where the map predicts: a cube, polygons or points, or a file of polygons or points. Points are used as
        they are.
    maxp : float, optional
        The largest share of the rows that a fold may hold, between 1/k and 1. By default 0.5, or 0.7 for two folds.
    test_frac : float, optional
        The share of rows that is frozen as a test set. By default 15%, but none in ``fit``.
    calibration_frac : float, default 0.0
        The share of rows that sets the final model's intervals, in place of out-of-fold residuals.
    test_ids, calibration_ids : array-like, optional
        Labels along ``sample``, which override the shares so that several designs use the same sets.
    random_state : int, default 42
        The seed of every random choice.
    space : {"geographic", "feature"}, default "geographic"
        "feature" measures distances between standardised predictors, which `domain` must then hold.
    n_points : int, default 1000
        About how many points are spread over a cube or polygons.
    k : int, default 5
        The number of folds.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3)
    >>> plan = xs.KNNDM(cube, k=4).plan(samples)
    >>> plan.get_n_splits(), len(plan.test) > 0
    (4, True)
    """

    name = "knndm"

    maxp: float | None = None
    k: int = field(default=5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        as_integer("k", self.k, 2)
        if self.maxp is not None and not 1 / self.k < as_float("maxp", self.maxp) < 1:
            raise ValueError(f"maxp must lie between 1/k = {1 / self.k:.3g} and 1, not {self.maxp}.")

    def assign_roles(self, samples: Samples, sites: Sites) -> FoldPlan:
        sites = sites.merge_dates()
        partition, embedding = self._reserve_by_distance(samples, sites)
        partition.require_groups(sites.site, self.k, "sites", "Use fewer folds, or more points.")

        matcher = DistanceMatcher(embedding, sites, partition.final)
        max_share = max(0.5, 1.4 / self.k) if self.maxp is None else self.maxp
        fold_of_site, contents = matcher.knndm_folds(self.k, max_share, self.rng("folds"))
        folds = partition.folds_from_labels(fold_of_site[matcher.site_of_row], self.k)
        mismatch = matcher.mismatch(fold_of_site)
        description = f"{self.k} kNNDM folds of {contents} ({self.space} W {mismatch:.4g})"
        return partition.to_plan(description, folds, sites.site, speaks_for=self._speaks_for, wasserstein=mismatch)


@dataclass(frozen=True, eq=False)
class NNDM(_MatchingDesign):
    """Folds that leave one site out, and withhold its nearest neighbours until distances match the map's.

    It trains a model per site, so it suits small surveys and quick families; otherwise use `KNNDM`.
    The method is nearest-neighbour distance matching (Milà et al. 2022).

    Parameters
    ----------
    domain : xarray.Dataset, xarray.DataArray, GeoDataFrame, geometry, table or path
        Where the map predicts: a cube, polygons or points, or a file of polygons or points. Points are used as
        they are.
    test_frac : float, optional
        The share of rows that is frozen as a test set. By default 15%, but none in ``fit``.
    calibration_frac : float, default 0.0
        The share of rows that sets the final model's intervals, in place of out-of-fold residuals.
    test_ids, calibration_ids : array-like, optional
        Labels along ``sample``, which override the shares so that several designs use the same sets.
    random_state : int, default 42
        The seed of every random choice.
    space : {"geographic", "feature"}, default "geographic"
        "feature" measures distances between standardised predictors, which `domain` must then hold.
    n_points : int, default 1000
        About how many points are spread over a cube or polygons.
    phi : float or "max", default "max"
        The range of autocorrelation, in metres: farther neighbours are never withheld.
    min_train : float, default 0.5
        No more is withheld from a fold once it is down to this share of the sites.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles[:12], "soc_stock", windows=1)
    >>> xs.NNDM(cube, test_frac=0).plan(samples).get_n_splits()
    12
    """

    name = "nndm"

    phi: float | Literal["max"] = field(default="max", kw_only=True)
    min_train: float = field(default=0.5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        as_float("min_train", self.min_train, below=1)
        if self.phi != "max":
            as_float("phi", self.phi)

    def assign_roles(self, samples: Samples, sites: Sites) -> FoldPlan:
        sites = sites.merge_dates()
        n_sites = sites.site.max() + 1
        if n_sites > MAX_LEAVE_ONE_OUT_SITES:
            raise ValueError(
                f"NNDM would train {n_sites} models, and the limit is {MAX_LEAVE_ONE_OUT_SITES}. Use xs.KNNDM."
            )
        partition, embedding = self._reserve_by_distance(samples, sites)
        partition.require_groups(sites.site, 2, "sites", "Use more points.")

        matcher = DistanceMatcher(embedding, sites, partition.final)
        max_radius = math.inf if self.phi == "max" else self.phi
        training_masks, mismatch = matcher.nndm_training_sites(max_radius, self.min_train)
        folds = []
        for site, may_train in enumerate(training_masks):
            train = partition.final[may_train[matcher.site_of_row]]
            validation = partition.final[matcher.site_of_row == site]
            folds.append((train, validation))
        description = f"{len(folds)} NNDM folds of one site ({self.space} W {mismatch:.4g})"
        return partition.to_plan(description, folds, sites.site, speaks_for=self._speaks_for, wasserstein=mismatch)
