"""Designs that validate at the distances at which the map will predict."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer
from xsoilcnn.folds.base import Carving, Design
from xsoilcnn.folds.domain import Layout, SpaceName, lay_out
from xsoilcnn.folds.matching import Matcher
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.folds.sites import Sites
from xsoilcnn.samples.dataset import Samples

MAX_LEAVE_ONE_OUT = 5000


@dataclass(frozen=True, eq=False)
class _Matching(Design):
    domain: Any = field(default=None, repr=False)
    space: SpaceName = field(default="geographic", kw_only=True)
    n_points: int = field(default=1000, kw_only=True)

    def _carve_by_distance(self, samples: Samples, sites: Sites) -> tuple[Carving, Layout]:
        """A reserved set is made of kNNDM folds, so it lies as far from the rest as the map does."""
        sites = sites.across_dates()
        layout = lay_out(samples, self.domain, self.space, as_integer("n_points", self.n_points))

        def draw(rows: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
            matcher, site_of = _matcher(layout, sites, rows)
            wanted = fraction * len(sites)
            k = round(len(rows) / wanted) if wanted < 0.27 * len(rows) else 10
            if site_of.max() < k:
                raise ValueError(f"{site_of.max() + 1} sites are too few to reserve {fraction:.0%}. Use test_frac=0.")
            largest_site = np.bincount(site_of).max() / len(rows)
            fold_of = matcher.k_folds(k, max(1.5 / k, 1 / k + largest_site), rng)[0][site_of]
            order = np.argsort(np.abs(np.bincount(fold_of) - wanted), kind="stable")[:-1]
            return np.isin(fold_of, order[: np.abs(np.bincount(fold_of)[order].cumsum() - wanted).argmin() + 1])

        return self._carve(samples, sites, draw), layout


@dataclass(frozen=True, eq=False)
class KNNDM(_Matching):
    """k folds that hold samples as far from their training rows as the map's cells are from the samples.

    Prefer it when the samples cluster and the map covers the gaps. If they are not clustered, it gives the best
    of ten random deals. Linnenbrink et al. (2024), k-fold nearest-neighbour distance matching.

    Parameters
    ----------
    domain
        Where the map predicts: a cube, polygons or points, or a file of either. Points are used as they are.
    maxp
        The largest share of the rows that a fold may hold, between 1/k and 1. By default 0.5, or 0.7 for two folds.
    space
        "geographic", or "feature" for distances between standardised predictors, which `domain` must then hold.
    n_points
        About how many points are spread over a cube or polygons. The other keywords are those of `Design`.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> plan = KNNDM(cube, k=4).plan(cube.dsm.prepare(profiles, "soc_stock", windows=3))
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

    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan:
        carving, layout = self._carve_by_distance(samples, sites)
        carving.require_groups(self.k, carving.sites.site, "sites", "Use fewer folds, or more points.")
        matcher, site_of = _matcher(layout, carving.sites, carving.final)
        fold_of, made_of = matcher.k_folds(self.k, self.maxp or max(0.5, 1.4 / self.k), self._rng("folds"))
        mismatch = matcher.mismatch(fold_of)
        design = f"{self.k} kNNDM folds of {made_of} ({self.space} W {mismatch:.4g})"
        return carving.plan(design, carving.folds(fold_of[site_of], self.k), carving.sites.site, wasserstein=mismatch)


@dataclass(frozen=True, eq=False)
class NNDM(_Matching):
    """Leave one site out, withholding its nearest neighbours until distances match the map's.

    It trains a model per site, so it suits small surveys and quick families; otherwise use `KNNDM`.
    Milà et al. (2022), nearest-neighbour distance matching.

    Parameters
    ----------
    domain, space, n_points
        As in `KNNDM`. The other keywords are those of `Design`.
    phi
        The range of autocorrelation, in metres: farther neighbours are never withheld.
    min_train
        No more is withheld from a fold once it is down to this share of the sites.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> NNDM(cube, test_frac=0).plan(cube.dsm.prepare(profiles[:12], "soc_stock", windows=1)).get_n_splits()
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

    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan:
        if (count := sites.across_dates().site.max() + 1) > MAX_LEAVE_ONE_OUT:
            raise ValueError(f"NNDM would train {count} models, and the limit is {MAX_LEAVE_ONE_OUT}. Use xs.KNNDM.")
        carving, layout = self._carve_by_distance(samples, sites)
        carving.require_groups(2, carving.sites.site, "sites", "Use more points.")
        matcher, site_of = _matcher(layout, carving.sites, carving.final)
        allowed, mismatch = matcher.exclusions(math.inf if self.phi == "max" else self.phi, self.min_train)
        folds = [(carving.final[may[site_of]], carving.final[site_of == site]) for site, may in enumerate(allowed)]
        design = f"{len(folds)} NNDM folds of one site ({self.space} W {mismatch:.4g})"
        return carving.plan(design, folds, carving.sites.site, wasserstein=mismatch)


def _matcher(layout: Layout, sites: Sites, rows: np.ndarray) -> tuple[Matcher, np.ndarray]:
    """A matcher over the sites of `rows`, each standing at its first row, and each row's site in it."""
    _, first, site_of, sizes = np.unique(sites.site[rows], return_index=True, return_inverse=True, return_counts=True)
    return Matcher(layout, rows[first], sizes), site_of
