"""Rows in blocks: those that may donate to each other, and those that the bootstrap draws together."""

from collections.abc import Sequence
from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_float
from xsoilcnn._core.groups import square_blocks
from xsoilcnn.folds.base import automatic_block_size, blocks_of
from xsoilcnn.folds.sites import Sites, labels_of
from xsoilcnn.samples.dataset import Samples

# The side of square blocks in the CRS's units; a column or predictor of classes; or a label for each sample.
Strata: TypeAlias = float | str | Sequence[object] | np.ndarray | pd.Series

# Automatic blocks are cut as for this many folds, which makes about thirty.
FOLDS = 3
ENOUGH_DESIGN_GROUPS = 10


def strata_of(strata: Strata, samples: Samples, rows: np.ndarray, argument: str) -> np.ndarray:
    """Number the strata of `rows` of the samples, with −1 for rows that have no label."""
    if isinstance(strata, Real):
        labels = square_blocks(samples.x, samples.y, as_float(argument, strata, zero=False))
    elif isinstance(strata, str):
        labels = labels_of(samples, strata)
    elif np.shape(labels := np.asarray(strata)) != (len(samples),):
        raise ValueError(
            f"{argument} must be a block size, the name of a column or of a predictor, or a label for each of the "
            f"{len(samples)} samples; not {labels.size} labels. Points may have been dropped."
        )
    own = pd.Series(labels[rows])
    return pd.factorize(own.mask(own == ""))[0]


def automatic_blocks(explained: Samples, design_groups: np.ndarray) -> np.ndarray:
    """About thirty squares; or the design's own groups, if they are larger and still enough to resample."""
    sites = Sites.of(explained).across_dates()
    squares = blocks_of(sites, automatic_block_size(sites, FOLDS))
    use_design = ENOUGH_DESIGN_GROUPS <= len(np.unique(design_groups)) < len(np.unique(squares))
    return np.unique(design_groups if use_design else squares, return_inverse=True)[1]


def derangement(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give each row another of its stratum, using each once. A row that is alone, or has no stratum, keeps itself."""
    order = np.lexsort((rng.random(len(strata)), strata))
    donors = np.arange(len(strata))
    for members in np.split(order, 1 + np.flatnonzero(np.diff(strata[order]))):
        donors[members] = np.roll(members, strata[members[0]] >= 0)
    return donors
