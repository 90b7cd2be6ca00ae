"""Designs that deal whole groups of rows: blocks, sites or regions."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.folds.base import Design, automatic_block_size, blocks_of
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.folds.sites import Buffer, Sites, label_groups, link
from xsoilcnn.samples.dataset import Samples


@dataclass(frozen=True)
class SpatialCV(Design):
    """Folds of whole square blocks, which score a model on ground that it has not seen.

    Parameters
    ----------
    block_size
        A block's side, in the units of the samples' CRS. "auto" takes the largest size that leaves ten
        blocks a fold and none with over a tenth of the rows.
    buffer
        Rows this near a scored row, in both x and y, do not train. "auto" is the largest window's width,
        beyond which two patches share no cell.
    k
        The number of folds. The other keywords are those of `Design`.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> plan = SpatialCV(k=3, test_frac=0).plan(cube.dsm.prepare(profiles, "soc_stock", windows=3))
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
            as_float("block_size", self.block_size, zero=False)
        if self.buffer != "auto":
            as_float("buffer", self.buffer)

    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan:
        sites = sites.across_dates()
        size = automatic_block_size(sites, self.k) if self.block_size == "auto" else self.block_size
        unit = sites.crs.axis_info[0].unit_name
        groups, buffer = blocks_of(sites, size), self._buffer(samples)
        carving = self._carve_groups(samples, sites, groups, buffer)
        remedy = f"Use fewer folds, or a block_size below {size:g} (its unit is the {unit})."
        design, folds = self._deal(carving, groups, self.k, "blocks", remedy)
        buffered = f", buffer {max(buffer):g}" if buffer[0] else ""
        plan = carving.plan(f"{design} (side {size:g} {unit}{buffered})", folds, groups, block_size=size)
        fullest = np.bincount(groups).max() / len(groups)
        if fullest > 1 / self.k and self.block_size != "auto":
            warn_user(
                f"One block holds {fullest:.0%} of the rows, so {self.k} folds cannot be even. "
                "Use a smaller block_size."
            )
        rows = plan.sizes.sum()
        remaining = rows.train / (rows.train + rows.near_validation + rows.near_reserved)
        if remaining < 0.5:
            warn_user(
                f"The buffer leaves the folds {remaining:.0%} of their training rows, so the scores will understate "
                "the final model. Use a smaller buffer or larger blocks."
            )
        return plan

    def _buffer(self, samples: Samples) -> Buffer:
        if self.buffer != "auto":
            return self.buffer, self.buffer
        cell = samples.recipe.resolution
        if cell is None:
            raise ValueError("buffer='auto' needs a cell size, which a table lacks. Give a distance instead.")
        return samples.window * cell.width, samples.window * cell.height


@dataclass(frozen=True)
class RandomCV(Design):
    """Folds of random sites, which score a model between its samples and flatter it where they cluster.

    Parameters
    ----------
    k
        The number of folds. The other keywords are those of `Design`.
    group
        "auto" keeps the rows of one profile or one cell together. A column's name, or one label per sample,
        keeps those groups together too. None deals single rows, and warns if that splits a profile or cell.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3)
    >>> len(RandomCV(k=4, test_frac=0).plan(samples).validated)
    400
    """

    name = "random"

    k: int = 5
    group: Any = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        as_integer("k", self.k, 2)

    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan:
        sites = _grouped(samples, sites, self.group)
        carving = self._carve_groups(samples, sites, sites.site)
        design, folds = self._deal(carving, sites.site, self.k, "random sites", "Use fewer folds, or more points.")
        return carving.plan(design, folds, sites.site)


@dataclass(frozen=True)
class HoldoutCV(Design):
    """One random split: the quickest design, with no error bar on its scores.

    Parameters
    ----------
    validation_frac
        The share of the groups outside the reserved sets that validates.
    group
        As in `RandomCV`. The other keywords are those of `Design`.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3)
    >>> HoldoutCV(0.25, test_frac=0).plan(samples).get_n_splits()
    1
    """

    name = "holdout"

    validation_frac: float = 0.15
    group: Any = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        as_float("validation_frac", self.validation_frac, below=1, zero=False)

    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan:
        sites = _grouped(samples, sites, self.group)
        carving = self._carve_groups(samples, sites, sites.site)
        groups = sites.site[carving.final]
        shuffled = self._rng("folds").permutation(np.unique(groups))
        held = shuffled[: max(1, math.floor(self.validation_frac * len(shuffled) + 1e-9))]
        folds = carving.folds(np.where(np.isin(groups, held), 0, -1), 1)
        return carving.plan(f"a holdout of {len(held)} of {len(shuffled)} random sites", folds, sites.site)


@dataclass(frozen=True)
class RegionCV(Design):
    """Folds of whole regions, such as biomes, surveys, or folds that you assigned yourself.

    Labels are followed exactly. Where one profile or cell has rows in two regions, its other rows are
    withheld from training while either is scored.

    Parameters
    ----------
    group
        The name of a column of the points or of a categorical predictor, or one label per sample.
    k
        The number of folds. By default, each region that is not reserved is one. The other keywords are
        those of `Design`.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3)
    >>> RegionCV("geology", test_frac=0).plan(samples).design
    '3 folds of 3 regions'
    """

    name = "region"

    group: Any
    k: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k is not None:
            as_integer("k", self.k, 2)

    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan:
        groups = label_groups(samples, self.group, "group")
        carving = self._carve_groups(samples, sites, groups)
        k = self.k or max(2, len(np.unique(groups[carving.final])))
        design, folds = self._deal(carving, groups, k, "regions", "Use fewer folds, or a finer grouping.")
        return carving.plan(design, folds, groups)


def _grouped(samples: Samples, sites: Sites, group: Any) -> Sites:
    if group is not None:
        automatic = isinstance(group, str) and group == "auto"
        return sites if automatic else replace(sites, site=link([sites.site, label_groups(samples, group, "group")]))
    if len(np.unique(sites.site)) < len(sites):
        warn_user("group=None splits profiles or cells between training and validation, which flatters the scores.")
    return replace(sites, site=np.arange(len(sites)))
