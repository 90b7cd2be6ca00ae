"""Intervals for scores on clustered points, by resampling whole blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._core.checks import as_float, as_integer, require_choice
from xsoilcnn._core.display import Summarised, Summary, axes_or_new
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.evaluation.blocks import equal_area_blocks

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


if TYPE_CHECKING:
    from matplotlib.axes import Axes

WEIGHTINGS = ("point", "group")
FEW_BLOCKS = 15


def block_bootstrap(
    observed: ArrayLike,
    predicted: ArrayLike,
    blocks: ArrayLike,
    *,
    against: ArrayLike | None = None,
    replicates: int = REPLICATES,
    level: float = 0.95,
    random_state: int = 42,
) -> pd.DataFrame:
    """Percentile intervals of MAE, RMSE, CCC and bias, or of their difference between two models.

    Parameters
    ----------
    blocks
        Each point's block, for example from `equal_area_blocks`. Rows with a missing value are left out.
    against
        Another model's predictions. Results are then `predicted`'s score less this one's, on the same draws.

    Returns
    -------
    pandas.DataFrame
        By weighting and metric. "point" weighs points alike, and "group" gives each block one vote.
        ``n_effective`` is the number of independent points that would give the same interval.
        ``share_better`` is the share of points or blocks where `predicted` errs less than `against`.

    Examples
    --------
    >>> observed = np.arange(100.0)
    >>> block_bootstrap(observed, observed + 2, observed // 5).estimate["point", "bias"].item()
    2.0
    """
    table, equivalent = _bootstrap(observed, predicted, blocks, against, replicates, level, random_state)
    if equivalent < 1.0001:
        raise ValueError("All points lie in one block, which leaves nothing to resample. Use smaller blocks.")
    if equivalent < FEW_BLOCKS:
        warn_user(
            f"The blocks are few or unequal, worth {equivalent:.0f} equal ones, so these intervals are likely too "
            "narrow. Try smaller blocks, and see block_bootstrap_by_size."
        )
    return table


@dataclass(frozen=True, eq=False, repr=False)
class BlockSweep(Summarised):
    """One interval for each block size. Trust the size from which it stops widening."""

    table: pd.DataFrame
    quantity: str

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        ax, table = axes_or_new(ax), self.table
        ax.vlines(table.index, table.lower, table.upper, linewidth=2)
        ax.plot(table.index, table.estimate, "o")
        if "difference" in self.quantity:
            ax.axhline(0, color="black", linewidth=0.8)
        ax.set(xscale="log", xlabel="Block size in km (number of blocks)", ylabel=self.quantity)
        ax.set_xticks(table.index, [f"{size:g}\n({count})" for size, count in table.blocks.items()])
        ax.minorticks_off()
        return ax

    def _summary(self) -> Summary:
        return Summary("xsoilcnn.BlockSweep", {"Quantity": self.quantity}, self.table)


def block_bootstrap_by_size(
    x: ArrayLike,
    y: ArrayLike,
    observed: ArrayLike,
    predicted: ArrayLike,
    *,
    crs: Any,
    against: ArrayLike | None = None,
    sizes_km: Sequence[float] = (25, 50, 100, 200, 400),
    metric: str = "mae",
    weighting: str = "point",
    replicates: int = REPLICATES,
    level: float = 0.95,
    random_state: int = 42,
) -> BlockSweep:
    """Repeat `block_bootstrap` for one metric over `equal_area_blocks` of several sizes.

    A size that leaves one block has no interval.
    """
    require_choice("metric", metric, SCORES)
    require_choice("weighting", weighting, WEIGHTINGS)
    lines = {}
    for size in sizes_km:
        blocks = equal_area_blocks(x, y, size, crs=crs)
        every, _ = _bootstrap(observed, predicted, blocks, against, replicates, level, random_state)
        lines[size] = every.loc[weighting, metric]
    table = pd.DataFrame(lines).T.astype({"blocks": int}).rename_axis("size_km")
    table.loc[table.blocks < 2, ["lower", "upper", "n_effective"]] = np.nan
    name = metric if metric == "bias" else metric.upper()
    return BlockSweep(table, f"{name}{'' if against is None else ' difference'}, by {weighting}")


def rmse_differences(errors: pd.DataFrame, against: str, blocks: np.ndarray) -> pd.DataFrame:
    """Each column's RMSE, its ratio to that of `against`, and their difference with a 95% block-bootstrap interval."""
    bootstrap = Bootstrap(np.unique(blocks, return_inverse=True)[1], seed=42)
    rmse = pd.DataFrame(np.sqrt(bootstrap.means(errors.to_numpy() ** 2)), columns=errors.columns)
    differences = rmse.sub(rmse[against], axis=0)
    lower, upper = bootstrap.interval(differences.to_numpy())
    table = {"rmse": rmse.loc[0], "ratio": rmse.loc[0] / rmse[against][0], "difference": differences.loc[0]}
    return pd.DataFrame(table).assign(lower=lower, upper=upper, blocks=bootstrap.blocks.max() + 1)


def _bootstrap(
    observed: ArrayLike,
    predicted: ArrayLike,
    blocks: ArrayLike,
    against: ArrayLike | None,
    replicates: int,
    level: float,
    random_state: int,
) -> tuple[pd.DataFrame, float]:
    """The table, and how many equal blocks these are worth."""
    as_integer("replicates", replicates, 100)
    tail = (1 - as_float("level", level, below=1, zero=False)) / 2
    series = [np.asarray(values, np.float64) for values in (observed, predicted, against) if values is not None]
    labels = pd.factorize(np.asarray(blocks))[0]
    if len({values.shape for values in (*series, labels)}) > 1:
        raise ValueError("observed, predicted, against and blocks must be series of one length.")
    usable = np.isfinite(series).all(axis=0) & (labels >= 0)
    if usable.sum() < 2:
        raise ValueError("Fewer than two points have all their values and a block.")
    truth, *models = np.array(series)[:, usable] - series[0][usable].mean()
    block = np.unique(labels[usable], return_inverse=True)[1]
    sizes, bootstrap = np.bincount(block), Bootstrap(block, random_state, replicates)

    per_point = moments(truth[:, None], np.column_stack(models))
    drawn = scores_from(bootstrap.totals(np.stack([per_point, per_point / sizes[block, None, None]], axis=1)))
    one_by_one = scores_from(Bootstrap(np.arange(len(block)), random_state, replicates).totals(per_point))
    parts = {}
    for weighting, lines in zip(WEIGHTINGS, drawn.swapaxes(0, 1), strict=True):
        lower, upper = np.quantile(lines[1:], [tail, 1 - tail], axis=0)
        part = pd.DataFrame({"estimate": lines[0], "lower": lower, "upper": upper}, list(SCORES))
        part["n"], part["blocks"] = len(block), len(sizes)
        with np.errstate(divide="ignore", invalid="ignore"):
            share = np.fmin(1, one_by_one[1:].var(axis=0) / lines[1:].var(axis=0))
        part["n_effective"] = len(block) * share if weighting == "point" else np.nan
        if against is not None:
            excess = pd.DataFrame(per_point[:, 0, -2:] - per_point[:, 1, -2:])
            excess = excess if weighting == "point" else excess.groupby(block).sum()
            part["share_better"] = [*(excess < 0).mean(), np.nan, np.nan]
        parts[weighting] = part
    return pd.concat(parts, names=["weighting", "metric"]), bootstrap.effective
