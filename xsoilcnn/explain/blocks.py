"""Groups of rows: the strata within which patches are permuted, and the blocks that the bootstrap resamples."""

from collections.abc import Sequence
from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_float
from xsoilcnn._core.groups import square_blocks
from xsoilcnn.folds.base import assign_blocks, automatic_block_size
from xsoilcnn.folds.sites import Sites, read_labels
from xsoilcnn.samples.dataset import Samples

# The side of square blocks in the CRS's units; a column or predictor of classes; or a label for each sample.
Strata: TypeAlias = float | str | Sequence[object] | np.ndarray | pd.Series

# Automatic blocks are sized as for this many folds, which makes about thirty.
N_FOLDS_FOR_BLOCK_SIZE = 3
# A design with fewer groups has too few to resample.
MIN_DESIGN_GROUPS = 10


def number_strata(strata: Strata, samples: Samples, rows: np.ndarray, argument: str) -> np.ndarray:
    """Return the number of the stratum of each of `rows` of the samples, or −1 where a row has no label.

    `argument` is the keyword that error messages name.
    """
    if isinstance(strata, Real):
        side = as_float(argument, strata, allow_zero=False)
        labels = square_blocks(samples.x, samples.y, side)
    elif isinstance(strata, str):
        labels = read_labels(samples, strata)
    else:
        labels = np.asarray(strata)
        if labels.shape != (len(samples),):
            raise ValueError(
                f"{argument} must be a block size, the name of a column or of a predictor, or a label for each of the "
                f"{len(samples)} samples; not {labels.size} labels. Points may have been dropped."
            )
    row_labels = pd.Series(labels[rows])
    numbers, _ = pd.factorize(row_labels.mask(row_labels == ""))
    return numbers


def automatic_blocks(samples: Samples, design_groups: np.ndarray) -> np.ndarray:
    """Return the number of each sample's block, among about thirty squares.

    The design's groups are used instead if they are larger than the squares and still enough to resample.
    """
    sites = Sites.from_samples(samples).merge_dates()
    squares = assign_blocks(sites, automatic_block_size(sites, N_FOLDS_FOR_BLOCK_SIZE))
    n_groups = len(np.unique(design_groups))
    n_squares = len(np.unique(squares))
    labels = design_groups if MIN_DESIGN_GROUPS <= n_groups < n_squares else squares
    _, numbers = np.unique(labels, return_inverse=True)
    return numbers


def derangement(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a donor for each row: another row of its stratum, with each row used once.

    A row that is alone in its stratum, or whose stratum is −1, is its own donor.
    """
    shuffled_by_stratum = np.lexsort((rng.random(len(strata)), strata))
    stratum_starts = 1 + np.flatnonzero(np.diff(strata[shuffled_by_stratum]))
    donors = np.arange(len(strata))
    for rows in np.split(shuffled_by_stratum, stratum_starts):
        if strata[rows[0]] >= 0:
            donors[rows] = np.roll(rows, 1)
    return donors
