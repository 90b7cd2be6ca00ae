"""The block bootstrap, for any statistic that is a function of sums over rows."""

from dataclasses import dataclass

import numpy as np

SCORES = ("mae", "rmse", "ccc", "bias")
REPLICATES, LEVEL = 2000, 0.95
DRAWS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """Resamples whole `blocks` of rows, numbered from 0. The first of its lines is always the rows as they are.

    Every call meets the same replicates, so differences between statistics are paired.
    """

    blocks: np.ndarray
    seed: int
    replicates: int = REPLICATES

    def totals(self, per_row: np.ndarray) -> np.ndarray:
        """Sum (row, ...) values into (1 + replicate, ...)."""
        from scipy.sparse import csr_array

        membership = csr_array((np.ones(len(self.blocks)), (self.blocks, np.arange(len(self.blocks)))))
        per_block = membership @ per_row.reshape(len(per_row), -1)
        rng, m, totals = np.random.default_rng(self.seed), len(per_block), [per_block.sum(axis=0)]
        for lines in np.array_split(
            range(self.replicates), min(self.replicates, 1 + self.replicates * m // DRAWS_AT_ONCE)
        ):
            drawn = rng.integers(m, size=(len(lines), m)) + m * np.arange(len(lines))[:, None]
            totals.append(np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape) @ per_block)
        return np.vstack(totals).reshape(-1, *per_row.shape[1:])

    def means(self, per_row: np.ndarray) -> np.ndarray:
        """Average (row, variable) values into (1 + replicate, variable)."""
        totals = self.totals(np.column_stack([per_row, np.ones(len(per_row))]))
        return totals[:, :-1] / totals[:, -1:]

    def interval(self, lines: np.ndarray) -> np.ndarray:
        """The lower and upper ends, from a statistic's (1 + replicate, ...) values.

        Plain percentiles cover too rarely when blocks are few or unequal, so they are moved out as far as
        Student's t lies beyond the normal.
        """
        from scipy.special import ndtr, stdtrit

        if (m := self.effective) < 2:
            return np.full((2, *lines.shape[1:]), np.nan)
        tail = ndtr(np.sqrt(m / (m - 1)) * stdtrit(m - 1, (1 - LEVEL) / 2))
        return np.quantile(lines[1:], [tail, 1 - tail], axis=0)

    @property
    def effective(self) -> float:
        """How many equal blocks these are worth."""
        return len(self.blocks) ** 2 / float(np.sum(np.bincount(self.blocks) ** 2))

    def __str__(self) -> str:
        return f"{LEVEL:.0%}, by resampling {self.blocks.max() + 1} blocks, worth {self.effective:.0f} equal ones"


def moments(truth: np.ndarray, model: np.ndarray) -> np.ndarray:
    """On a new last axis, the terms whose sums `scores_from` takes."""
    error = model - truth
    return np.stack(np.broadcast_arrays(1.0, truth, model, truth**2, model**2, abs(error), error**2), axis=-1)


def scores_from(sums: np.ndarray) -> np.ndarray:
    """From (..., model, sum) to (..., score): the first model's `SCORES`, less the second's if there is one."""
    _, truth, model, truth_squared, model_squared, absolute, squared = np.moveaxis(sums / sums[..., :1], -1, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        concordance = 1 - squared / (truth_squared + model_squared - 2 * truth * model)
    scores = np.stack([absolute, np.sqrt(squared), concordance, model - truth], axis=-1)
    return scores[..., 0, :] - scores[..., 1:, :].sum(axis=-2)
