"""A smaller set of points for a trial run."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from xsoilcnn._checks import number, whole_number
from xsoilcnn.samples.groups import draw_groups, number_groups, share_of, square_blocks


@dataclass(frozen=True)
class Subsample:
    """Keep about `frac` of the points in whole blocks, so that clusters stay as validation will meet them.

    Parameters
    ----------
    frac
        The share to keep, at least.
    block_size
        The side of a block, in the units of the cube's CRS.
    strata
        The side of larger squares, a whole multiple of `block_size`. Each keeps its points up to one
        common quota, so no region vanishes and the cut falls where points are densest.

    Examples
    --------
    >>> x = np.array([0.0, 1.0, 2.0, 3.0, 10.0])
    >>> Subsample(0.4, block_size=1, strata=5).keep(x, np.zeros(5)).astype(int)
    array([0, 0, 0, 1, 1])
    """

    frac: float
    block_size: float
    strata: float | None = None
    random_state: int = 42

    def __post_init__(self) -> None:
        if self.frac != 1:
            number("frac", self.frac, below=1, zero=False)
        number("block_size", self.block_size, zero=False)
        whole_number("random_state", self.random_state, 0)
        if self.strata is not None:
            multiple = number("strata", self.strata, zero=False) / self.block_size
            if round(multiple) < 1 or not np.isclose(multiple, round(multiple)):
                raise ValueError(
                    f"strata ({self.strata}) must be a whole multiple of block_size ({self.block_size}), "
                    "so that no block lies in two strata."
                )

    def keep(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Mark the points to keep."""
        blocks = square_blocks(x, y, self.block_size)
        # From the blocks' own indices, so that rounding cannot split a block between strata.
        span = round(self.strata / self.block_size) if self.strata else np.inf
        strata = number_groups(*(np.floor((axis - axis.min()) / self.block_size) // span for axis in (x, y)))
        sizes = np.bincount(strata)
        wanted = share_of(self.frac, len(x))
        quota = bisect_left(range(len(x) + 1), wanted, key=lambda quota: np.minimum(sizes, quota).sum())
        rng = np.random.default_rng(self.random_state)
        keep = np.ones(len(x), bool)
        for stratum in np.flatnonzero(sizes > quota):
            keep[strata == stratum] = draw_groups(blocks[strata == stratum], quota, rng)
        return keep
