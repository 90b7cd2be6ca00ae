"""Resampling designs: rules that turn samples into a fold plan."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._checks import number, whole_number
from xsoilcnn.folds.blocks import automatic_block_size, blocks_of
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.folds.sites import Sites
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.samples.groups import deal_groups, draw_groups, share_of


@dataclass(frozen=True, kw_only=True)
class Design:
    """What all designs share: one grouping of the rows carves both the test set and the folds."""

    k: int | None = 5
    test_frac: float = 0.15
    random_state: int = 42

    def __post_init__(self) -> None:
        if self.k is not None:
            whole_number("k", self.k, 2)
        number("test_frac", self.test_frac, below=1)
        whole_number("random_state", self.random_state, 0)

    def plan(self, samples: xr.Dataset) -> FoldPlan:
        """Decide which rows of `samples` train, validate and test. No target is looked at."""
        rows = Samples(samples)
        return self._plan(rows, Sites.of(rows))

    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan:
        raise NotImplementedError

    def _carve(
        self, sites: Sites, groups: np.ndarray, noun: str, remedy: str, buffer: tuple[float, float] = (0, 0)
    ) -> FoldPlan:
        # Separate streams, so that the test set does not depend on k.
        test_rng, fold_rng = (np.random.default_rng([self.random_state, stream]) for stream in range(2))
        is_test = draw_groups(groups, share_of(self.test_frac, len(groups)), test_rng)
        test, rest = np.flatnonzero(is_test), np.flatnonzero(~is_test)
        final = rest[~sites.near(rest, test, buffer)]
        occupied = len(np.unique(groups[final]))
        k = self.k or max(occupied, 2)
        if occupied < k:
            total = len(np.unique(groups))
            after_test = f", of which the test set leaves {occupied}" if occupied < total else ""
            raise ValueError(
                f"{k} folds need at least {k} {noun}, but the {len(groups)} points occupy {total}{after_test}. "
                f"{remedy}" + (" Or hold out no test set, with test_frac=0." if after_test else "")
            )
        one_each = np.unique(groups[final], return_inverse=True)[1]
        fold_of = one_each if occupied == k else deal_groups(groups[final], k, fold_rng)
        folds = []
        for fold in range(k):
            validation, others = final[fold_of == fold], final[fold_of != fold]
            folds.append((others[~sites.near(others, validation, buffer)], validation))
            if not len(folds[-1][0]):
                raise ValueError(
                    f"Every training row of fold {fold} is within the buffer of a validation row, or shares its "
                    f"profile or cell. Use a smaller buffer or larger {noun}."
                )
        coordinates = np.column_stack([sites.x, sites.y])
        return FoldPlan(f"{k} folds of {occupied} {noun}", tuple(folds), test, final, groups, coordinates)


@dataclass(frozen=True)
class SpatialCV(Design):
    """Folds of whole square blocks, which score a model on ground that it has not seen.

    Parameters
    ----------
    block_size
        A block's side, in the units of the samples' CRS. "auto" takes the largest size that leaves ten
        blocks a fold and none with over a tenth of the rows.
    buffer
        Rows this near a validation or test row, in both x and y, do not train. "auto" is the largest
        window's width, beyond which two patches share no cell.
    k
        The number of folds.
    test_frac
        The share of rows, in whole blocks, that is frozen as a test set.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> plan = SpatialCV(k=3, test_frac=0).plan(cube.dsm.prepare(profiles, "soc_stock", windows=3))
    >>> plan.sizes.validation.tolist()
    [134, 133, 133]
    """

    block_size: float | Literal["auto"] = "auto"
    buffer: float | Literal["auto"] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("k", self.k, 2)
        if self.block_size != "auto":
            number("block_size", self.block_size, zero=False)
        if self.buffer != "auto":
            number("buffer", self.buffer)

    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan:
        assert self.k is not None
        size = automatic_block_size(sites, self.k) if self.block_size == "auto" else self.block_size
        unit = sites.crs.axis_info[0].unit_name
        groups, buffer = blocks_of(sites, size), self._buffer(samples)
        remedy = f"Use fewer folds, or a block_size below {size:g} (its unit is the {unit})."
        plan = self._carve(sites, groups, "blocks", remedy, buffer)
        fullest = np.bincount(groups).max() / len(groups)
        if fullest > 1 / self.k and self.block_size != "auto":
            warnings.warn(
                f"One block holds {fullest:.0%} of the rows, so {self.k} folds cannot be even. "
                "Use a smaller block_size.",
                stacklevel=3,
            )
        sizes = plan.sizes
        remaining = sizes.train.sum() / (sizes.train + sizes.withheld).sum()
        if remaining < 0.5:
            warnings.warn(
                f"The buffer leaves the folds {remaining:.0%} of their training rows, so the scores will understate "
                "the final model. Use a smaller buffer or larger blocks.",
                stacklevel=3,
            )
        buffered = f", buffer {max(buffer):g}" if buffer[0] else ""
        return replace(plan, design=f"{plan.design} (side {size:g} {unit}{buffered})", block_size=size)

    def _buffer(self, samples: Samples) -> tuple[float, float]:
        if self.buffer != "auto":
            return self.buffer, self.buffer
        cell = samples.recipe.resolution
        if cell is None:
            raise ValueError("buffer='auto' needs a cell size, which a table lacks. Give a distance instead.")
        return samples.window * cell.width, samples.window * cell.height


@dataclass(frozen=True)
class RandomCV(Design):
    """Folds of random sites, which score a model between its samples and flatter it where they cluster.

    Rows of one profile or one cell stay together. `k` and `test_frac` are as in `SpatialCV`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("k", self.k, 2)

    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan:
        return self._carve(sites, sites.site, "sites", "Use fewer folds, or more points.")


@dataclass(frozen=True)
class RegionCV(Design):
    """Folds of whole regions, such as biomes, surveys, or folds that you assigned yourself.

    Labels are followed exactly. Where one profile or cell has rows in two regions, its other rows are
    withheld from training while either is scored.

    Parameters
    ----------
    group
        The name of a column of the points, or one label per sample.
    k
        The number of folds. By default, each region that is not in the test set is one.
    test_frac
        The share of rows, in whole regions, that is frozen as a test set.
    """

    group: Any
    k: int | None = field(default=None, kw_only=True)

    def _plan(self, samples: Samples, sites: Sites) -> FoldPlan:
        groups = label_groups(samples, self.group, "group")
        return self._carve(sites, groups, "regions", "Use fewer folds, or a finer grouping.")


def label_groups(samples: Samples, labels: Any, argument: str) -> np.ndarray:
    """Number the labels in a column, or those given one per sample, in sorted order."""
    values = pd.Series(samples.column(labels) if isinstance(labels, str) else np.asarray(labels))
    if len(values) != len(samples):
        raise ValueError(
            f"{argument} has {len(values)} labels for {len(samples)} samples. Points may have been dropped: "
            "put the labels in a column of the points, and give its name."
        )
    unlabelled = values.isna() | (values == "")
    if unlabelled.any():
        raise ValueError(
            f"{unlabelled.sum()} samples have no label in {argument}, the first being "
            f"{samples.ids[unlabelled.argmax()]}. Label them or leave them out."
        )
    return pd.factorize(values, sort=True)[0]
