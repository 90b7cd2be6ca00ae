"""Designs whose folds are made of whole groups of rows: blocks, sites or regions."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.folds.base import Design, assign_blocks, automatic_block_size
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.folds.sites import Buffer, Sites, groups_from_labels, merge_groupings
from xsoilcnn.samples.dataset import Samples

# A buffer that leaves the folds less of their training rows draws a warning.
MIN_TRAINING_SHARE = 0.5

# What the scores of each design speak for.
UNSEEN_BLOCKS = "unsampled blocks of that size among the profiles, not for a map whose cells are nearer or farther"
BETWEEN_PROFILES = "places as near to profiles as those are to each other, not for the gaps of a clustered survey"
UNSEEN_REGIONS = "unsampled regions like these, not for places among the profiles"


@dataclass(frozen=True)
class SpatialCV(Design):
    """Folds of whole square blocks, which score a model on ground that it has not seen.

    Parameters
    ----------
    block_size : float or "auto", default "auto"
        A block's side, in the units of the samples' CRS. "auto" takes the largest size that leaves ten
        blocks a fold and none with over a tenth of the rows.
    buffer : float or "auto", default 0
        Rows this near a scored row, in both x and y, do not train. "auto" is the largest window's width,
        beyond which two patches share no cell.
    test_frac : float, optional
        The share of rows that is frozen as a test set. By default 15%, but none in ``fit``.
    calibration_frac : float, default 0.0
        The share of rows that sets the final model's intervals, in place of out-of-fold residuals.
    test_ids, calibration_ids : array-like, optional
        Labels along ``sample``, which override the shares so that several designs use the same sets.
    random_state : int, default 42
        The seed of every random choice.
    k : int, default 5
        The number of folds.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3)
    >>> plan = xs.SpatialCV(k=3, test_frac=0).plan(samples)
    >>> plan.sizes.validation.tolist()
    [134, 133, 133]
    """

    name = "block"

    block_size: float | Literal["auto"] = "auto"
    buffer: float | Literal["auto"] = 0
    k: int = field(default=5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        as_integer("k", self.k, 2)
        if self.block_size != "auto":
            as_float("block_size", self.block_size, allow_zero=False)
        if self.buffer != "auto":
            as_float("buffer", self.buffer)

    def assign_roles(self, samples: Samples, sites: Sites) -> FoldPlan:
        sites = sites.merge_dates()
        size = automatic_block_size(sites, self.k) if self.block_size == "auto" else self.block_size
        blocks = assign_blocks(sites, size)
        buffer = self._resolve_buffer(samples)
        partition = self.reserve_groups(samples, sites, blocks, buffer)

        unit = sites.crs.axis_info[0].unit_name
        remedy = f"Use fewer folds, or a block_size below {size:g} (its unit is the {unit})."
        folds = partition.folds_from_groups(blocks, self.k, self.rng("folds"), "blocks", remedy)

        sizes = f"side {size:g} {unit}"
        if any(buffer):
            sizes += f", buffer {max(buffer):g}"
        description = f"{self.k} folds of {partition.count_groups(blocks)} blocks ({sizes})"
        plan = partition.to_plan(description, folds, blocks, speaks_for=UNSEEN_BLOCKS, block_size=size)
        self._warn_if_uneven(blocks)
        _warn_if_buffer_is_costly(plan)
        return plan

    def _resolve_buffer(self, samples: Samples) -> Buffer:
        if self.buffer != "auto":
            return self.buffer, self.buffer
        cell = samples.recipe.resolution
        if cell is None:
            raise ValueError("buffer='auto' needs a cell size, which a table lacks. Give a distance instead.")
        return samples.window * cell.width, samples.window * cell.height

    def _warn_if_uneven(self, blocks: np.ndarray) -> None:
        largest_share = np.bincount(blocks).max() / len(blocks)
        if largest_share > 1 / self.k and self.block_size != "auto":
            warn_user(
                f"One block holds {largest_share:.0%} of the rows, so {self.k} folds cannot be even. "
                "Use a smaller block_size."
            )


def _warn_if_buffer_is_costly(plan: FoldPlan) -> None:
    totals = plan.sizes.sum()
    training_share = totals.train / (totals.train + totals.near_validation + totals.near_reserved)
    if training_share < MIN_TRAINING_SHARE:
        warn_user(
            f"The buffer leaves the folds {training_share:.0%} of their training rows, so the scores will understate "
            "the final model. Use a smaller buffer or larger blocks."
        )


@dataclass(frozen=True)
class RandomCV(Design):
    """Folds of random sites, which score a model between its samples and flatter it where they cluster.

    Parameters
    ----------
    k : int, default 5
        The number of folds.
    test_frac : float, optional
        The share of rows that is frozen as a test set. By default 15%, but none in ``fit``.
    calibration_frac : float, default 0.0
        The share of rows that sets the final model's intervals, in place of out-of-fold residuals.
    test_ids, calibration_ids : array-like, optional
        Labels along ``sample``, which override the shares so that several designs use the same sets.
    random_state : int, default 42
        The seed of every random choice.
    group : "auto", str, array-like of shape (n_samples,) or None, default "auto"
        "auto" keeps the rows of one profile or one cell together. A column's name, or one label per sample,
        keeps those groups together too. None splits single rows, and warns if that divides a profile or cell.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3)
    >>> len(xs.RandomCV(k=4, test_frac=0).plan(samples).validated)
    400
    """

    name = "random"

    k: int = 5
    group: Any = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        as_integer("k", self.k, 2)

    def assign_roles(self, samples: Samples, sites: Sites) -> FoldPlan:
        sites = _regroup_sites(samples, sites, self.group)
        partition = self.reserve_groups(samples, sites, sites.site)
        remedy = "Use fewer folds, or more points."
        folds = partition.folds_from_groups(sites.site, self.k, self.rng("folds"), "random sites", remedy)
        description = f"{self.k} folds of {partition.count_groups(sites.site)} random sites"
        return partition.to_plan(description, folds, sites.site, speaks_for=BETWEEN_PROFILES)


@dataclass(frozen=True)
class HoldoutCV(Design):
    """One random split: the quickest design, with no error bar on its scores.

    Parameters
    ----------
    validation_frac : float, default 0.15
        The share of the groups outside the reserved sets that validates.
    test_frac : float, optional
        The share of rows that is frozen as a test set. By default 15%, but none in ``fit``.
    calibration_frac : float, default 0.0
        The share of rows that sets the final model's intervals, in place of out-of-fold residuals.
    test_ids, calibration_ids : array-like, optional
        Labels along ``sample``, which override the shares so that several designs use the same sets.
    random_state : int, default 42
        The seed of every random choice.
    group : "auto", str, array-like of shape (n_samples,) or None, default "auto"
        "auto" keeps the rows of one profile or one cell together. A column's name, or one label per sample,
        keeps those groups together too. None splits single rows, and warns if that divides a profile or cell.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3)
    >>> xs.HoldoutCV(0.25, test_frac=0).plan(samples).get_n_splits()
    1
    """

    name = "holdout"

    validation_frac: float = 0.15
    group: Any = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        as_float("validation_frac", self.validation_frac, below=1, allow_zero=False)

    def assign_roles(self, samples: Samples, sites: Sites) -> FoldPlan:
        sites = _regroup_sites(samples, sites, self.group)
        partition = self.reserve_groups(samples, sites, sites.site)
        site_of_row = sites.site[partition.final]
        shuffled_sites = self.rng("folds").permutation(np.unique(site_of_row))
        # The small addition keeps a product such as 0.29 × 100 from rounding down to 28.
        n_held_out = max(1, math.floor(self.validation_frac * len(shuffled_sites) + 1e-9))
        is_held_out = np.isin(site_of_row, shuffled_sites[:n_held_out])
        folds = partition.folds_from_labels(np.where(is_held_out, 0, -1), k=1)
        description = f"a holdout of {n_held_out} of {len(shuffled_sites)} random sites"
        return partition.to_plan(description, folds, sites.site, speaks_for=BETWEEN_PROFILES)


def _regroup_sites(samples: Samples, sites: Sites, group: Any) -> Sites:
    """Return the sites as the ``group=`` argument of a random design defines them."""
    if isinstance(group, str) and group == "auto":
        return sites
    if group is not None:
        user_groups = groups_from_labels(samples, group, "group")
        return replace(sites, site=merge_groupings([sites.site, user_groups]))
    if len(np.unique(sites.site)) < len(sites):
        warn_user("group=None splits profiles or cells between training and validation, which flatters the scores.")
    return replace(sites, site=np.arange(len(sites)))


@dataclass(frozen=True)
class RegionCV(Design):
    """Folds of whole regions, such as biomes, surveys, or folds that you assigned yourself.

    Labels are followed exactly. Where one profile or cell has rows in two regions, its other rows are
    withheld from training while either is scored.

    Parameters
    ----------
    group : str or array-like of shape (n_samples,)
        The name of a column of the points or of a categorical predictor, or one label per sample.
    test_frac : float, optional
        The share of rows that is frozen as a test set. By default 15%, but none in ``fit``.
    calibration_frac : float, default 0.0
        The share of rows that sets the final model's intervals, in place of out-of-fold residuals.
    test_ids, calibration_ids : array-like, optional
        Labels along ``sample``, which override the shares so that several designs use the same sets.
    random_state : int, default 42
        The seed of every random choice.
    k : int, optional
        The number of folds. By default, each region that is not reserved is one.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3)
    >>> xs.RegionCV("geology", test_frac=0).plan(samples).design
    '3 folds of 3 regions; the scores speak for unsampled regions like these, not for places among the profiles'
    """

    name = "region"

    group: Any
    k: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k is not None:
            as_integer("k", self.k, 2)

    def assign_roles(self, samples: Samples, sites: Sites) -> FoldPlan:
        regions = groups_from_labels(samples, self.group, "group")
        partition = self.reserve_groups(samples, sites, regions)
        n_regions = partition.count_groups(regions)
        k = max(2, n_regions) if self.k is None else self.k
        remedy = "Use fewer folds, or a finer grouping."
        folds = partition.folds_from_groups(regions, k, self.rng("folds"), "regions", remedy)
        return partition.to_plan(f"{k} folds of {n_regions} regions", folds, regions, speaks_for=UNSEEN_REGIONS)
