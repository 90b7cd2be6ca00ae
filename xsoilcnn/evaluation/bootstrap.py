"""Intervals for scores on clustered points, by resampling whole blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._checks import number, require_choice, whole_number
from xsoilcnn._display import Summarised, Summary
from xsoilcnn._figures import axes_or_new
from xsoilcnn._warn import warn_user
from xsoilcnn.evaluation.blocks import equal_area_blocks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SCORES = ("mae", "rmse", "ccc", "bias")
WEIGHTINGS = ("profile", "block")
FEW_BLOCKS = 15


def block_bootstrap(
    observed: ArrayLike,
    predicted: ArrayLike,
    blocks: ArrayLike,
    *,
    against: ArrayLike | None = None,
    replicates: int = 2000,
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
        By weighting and metric. "profile" weighs points alike, and "block" gives each block one vote.
        ``n_effective`` is the number of independent points that would give the same interval.
        ``share_better`` is the share of points or blocks where `predicted` errs less than `against`.

    Examples
    --------
    >>> observed = np.arange(100.0)
    >>> block_bootstrap(observed, observed + 2, observed // 5).estimate["profile", "bias"].item()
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
    weights: str = "profile",
    replicates: int = 2000,
    level: float = 0.95,
    random_state: int = 42,
) -> BlockSweep:
    """Repeat `block_bootstrap` for one metric over `equal_area_blocks` of several sizes.

    A size that leaves one block has no interval.
    """
    require_choice("metric", metric, SCORES)
    require_choice("weights", weights, WEIGHTINGS)
    lines = {}
    for size in sizes_km:
        blocks = equal_area_blocks(x, y, size, crs=crs)
        lines[size] = _bootstrap(observed, predicted, blocks, against, replicates, level, random_state)[0].loc[
            weights, metric
        ]
    table = pd.DataFrame(lines).T.astype({"blocks": int}).rename_axis("size_km")
    table.loc[table.blocks < 2, ["lower", "upper", "n_effective"]] = np.nan
    name = metric if metric == "bias" else metric.upper()
    return BlockSweep(table, f"{name}{'' if against is None else ' difference'}, by {weights}")


def rmse_differences(errors: pd.DataFrame, against: str, blocks: np.ndarray, replicates: int = 2000) -> pd.DataFrame:
    """Each column's RMSE, its ratio to that of `against`, and their difference with a 95% block-bootstrap interval."""
    sums = np.square(errors).assign(n=1).groupby(blocks).sum()
    drawn = np.vstack([sums.sum(), _resample(sums.to_numpy(), replicates, np.random.default_rng(42))])
    rmse = pd.DataFrame(np.sqrt(drawn[:, :-1] / drawn[:, -1:]), columns=errors.columns)
    differences = rmse.sub(rmse[against], axis=0)
    lower, upper = differences[1:].quantile([0.025, 0.975]).to_numpy() * (1 if len(sums) > 1 else np.nan)
    table = {"rmse": rmse.loc[0], "ratio": rmse.loc[0] / rmse[against][0], "difference": differences.loc[0]}
    return pd.DataFrame(table).assign(lower=lower, upper=upper, blocks=len(sums))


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
    whole_number("replicates", replicates, 100)
    tail = (1 - number("level", level, below=1, zero=False)) / 2
    series = [np.asarray(values, np.float64) for values in (observed, predicted, against) if values is not None]
    labels = pd.factorize(np.asarray(blocks))[0]
    if len({values.shape for values in (*series, labels)}) > 1:
        raise ValueError("observed, predicted, against and blocks must be series of one length.")
    usable = np.isfinite(series).all(axis=0) & (labels >= 0)
    if usable.sum() < 2:
        raise ValueError("Fewer than two points have all their values and a block.")
    truth, *models = np.array(series)[:, usable] - series[0][usable].mean()
    block = np.unique(labels[usable], return_inverse=True)[1]
    sizes, rng = np.bincount(block), np.random.default_rng(random_state)

    # Every metric is a function of these sums, so a replicate only adds up the blocks that it drew.
    per_point = moments(truth[:, None], np.column_stack(models))
    per_block = np.zeros((len(sizes), *per_point.shape[1:]))
    np.add.at(per_block, block, per_point)
    units = {"profile": per_block, "block": per_block / sizes[:, None, None]}
    drawn = _resample(np.stack(list(units.values()), 1), replicates, rng)
    as_if_independent = np.var(scores_from(_resample(per_point, replicates, rng)), axis=0)
    parts = {}
    for position, (weighting, sums) in enumerate(units.items()):
        draws = scores_from(drawn[:, position])
        lower, upper = np.quantile(draws, [tail, 1 - tail], axis=0)
        part = pd.DataFrame({"estimate": scores_from(sums.sum(axis=0)), "lower": lower, "upper": upper}, list(SCORES))
        part["n"], part["blocks"] = len(block), len(sizes)
        with np.errstate(divide="ignore", invalid="ignore"):
            share = np.fmin(1, as_if_independent / draws.var(axis=0))
        part["n_effective"] = len(block) * share if weighting == "profile" else np.nan
        if against is not None:
            losses = (per_point if weighting == "profile" else per_block)[..., 5:]
            part["share_better"] = [*np.mean(losses[:, 0] < losses[:, 1], axis=0), np.nan, np.nan]
        parts[weighting] = part
    return pd.concat(parts, names=["weights", "metric"]), sizes.sum() ** 2 / (sizes**2).sum()


def moments(truth: np.ndarray, model: np.ndarray) -> np.ndarray:
    """On a new last axis, the terms whose sums `scores_from` takes."""
    error = model - truth
    return np.stack(np.broadcast_arrays(1.0, truth, model, truth**2, model**2, abs(error), error**2), axis=-1)


def _resample(sums: np.ndarray, replicates: int, rng: np.random.Generator) -> np.ndarray:
    """Totals of len(`sums`) lines drawn with replacement, for each replicate."""
    flat, m = sums.reshape(len(sums), -1), len(sums)
    totals = [np.bincount(rng.integers(m, size=m), minlength=m) @ flat for _ in range(replicates)]
    return np.reshape(totals, (replicates, *sums.shape[1:]))


def scores_from(sums: np.ndarray) -> np.ndarray:
    """From (..., model, sum) to (..., metric): the first model's, less the second's if there is one."""
    _, truth, model, truth_squared, model_squared, absolute, squared = np.moveaxis(sums / sums[..., :1], -1, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        concordance = 1 - squared / (truth_squared + model_squared - 2 * truth * model)
    scores = np.stack([absolute, np.sqrt(squared), concordance, model - truth], axis=-1)
    return scores[..., 0, :] - scores[..., 1:, :].sum(axis=-2)
