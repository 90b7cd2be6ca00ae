"""Spatial blocks, and their size when the user gives none."""

import numpy as np

from xsoilcnn.folds.sites import Sites, first_of_group
from xsoilcnn.samples.groups import square_blocks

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
