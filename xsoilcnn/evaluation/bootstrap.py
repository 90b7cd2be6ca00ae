"""Confidence intervals for scores on clustered points, by resampling whole blocks."""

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
from xsoilcnn.evaluation.metrics import METRIC_TABLE, Moments

if TYPE_CHECKING:
    from matplotlib.axes import Axes

REPLICATES = 2000
LEVEL = 0.95
# Replicates are drawn in batches of about this many blocks, which bounds the memory.
MAX_DRAWS_PER_BATCH = 2**20
# With fewer effective blocks, percentile intervals are likely too narrow.
MIN_EFFECTIVE_BLOCKS = 15
WEIGHTINGS = ("point", "group")

_FORMULAS = {name: metric.from_moments for name, metric in METRIC_TABLE.items() if metric.from_moments}
# The metrics that can be resampled, in the order of the tables' rows. Any that is not named here comes last.
BOOTSTRAP_METRICS = tuple(dict.fromkeys(["mae", "rmse", "ccc", "bias", *_FORMULAS]))


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """A bootstrap that resamples whole blocks of rows.

    Its results have a first axis of length ``1 + replicates``: the rows as they are, and then each replicate.
    Every call draws the same replicates, so differences between statistics are paired.

    Attributes
    ----------
    blocks
        Each row's block, numbered from 0 without gaps.
    """

    blocks: np.ndarray
    seed: int
    replicates: int = REPLICATES

    def totals(self, per_row: np.ndarray) -> np.ndarray:
        """Sum values of shape (n_rows, ...) into (1 + replicates, ...)."""
        from scipy.sparse import csr_array

        n_rows = len(self.blocks)
        membership = csr_array((np.ones(n_rows), (self.blocks, np.arange(n_rows))))
        per_block = membership @ per_row.reshape(len(per_row), -1)
        n_blocks = len(per_block)

        rng = np.random.default_rng(self.seed)
        n_batches = min(self.replicates, 1 + self.replicates * n_blocks // MAX_DRAWS_PER_BATCH)
        totals = [per_block.sum(axis=0)]
        for batch in np.array_split(range(self.replicates), n_batches):
            drawn = rng.integers(n_blocks, size=(len(batch), n_blocks))
            # Each replicate gets its own range of numbers, so that one bincount serves the whole batch.
            drawn += n_blocks * np.arange(len(batch))[:, None]
            times_drawn = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
            totals.append(times_drawn @ per_block)
        return np.vstack(totals).reshape(-1, *per_row.shape[1:])

    def means(self, per_row: np.ndarray) -> np.ndarray:
        """Average values of shape (n_rows, n_variables) into (1 + replicates, n_variables)."""
        totals = self.totals(np.column_stack([per_row, np.ones(len(per_row))]))
        n_rows_drawn = totals[:, -1:]
        return totals[:, :-1] / n_rows_drawn

    def interval(self, statistic: np.ndarray) -> np.ndarray:
        """Return the lower and upper ends, of shape (2, ...), for a statistic of shape (1 + replicates, ...).

        Plain percentiles cover too rarely when blocks are few or unequal, so they are moved out as far as
        Student's t lies beyond the normal.
        """
        from scipy.special import ndtr, stdtrit

        n_blocks = self.effective
        if n_blocks < 2:
            return np.full((2, *statistic.shape[1:]), np.nan)
        t_quantile = stdtrit(n_blocks - 1, (1 - LEVEL) / 2)
        tail = ndtr(np.sqrt(n_blocks / (n_blocks - 1)) * t_quantile)
        return np.quantile(statistic[1:], [tail, 1 - tail], axis=0)

    @property
    def effective(self) -> float:
        """The effective number of blocks: how many blocks of equal size these are worth."""
        return len(self.blocks) ** 2 / float(np.sum(np.bincount(self.blocks) ** 2))

    def __str__(self) -> str:
        return f"{LEVEL:.0%}, by resampling {self.blocks.max() + 1} blocks, worth {self.effective:.0f} equal ones"


def moment_terms(observed: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return each pair's `Moments`, on a new last axis."""
    error = predicted - observed
    terms = Moments(
        weight=np.ones(()),
        observed=observed,
        predicted=predicted,
        observed_squared=observed**2,
        predicted_squared=predicted**2,
        absolute_error=abs(error),
        squared_error=error**2,
    )
    return np.stack(np.broadcast_arrays(*terms), axis=-1)


def scores_from_sums(sums: np.ndarray) -> np.ndarray:
    """Compute the `BOOTSTRAP_METRICS` from sums of `moment_terms`.

    Parameters
    ----------
    sums : ndarray of shape (..., n_models, n_moments)
        For one model or two.

    Returns
    -------
    ndarray of shape (..., n_metrics)
        The first model's scores, minus the second's if there is one.
    """
    total_weight = sums[..., :1]
    means = _as_moments(sums / total_weight)
    scores = np.stack([_FORMULAS[name](means) for name in BOOTSTRAP_METRICS], axis=-1)
    return scores[..., 0, :] - scores[..., 1:, :].sum(axis=-2)


def _as_moments(terms: np.ndarray) -> Moments:
    """Name the entries of the last axis."""
    return Moments(*np.moveaxis(terms, -1, 0))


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
    """Compute percentile intervals of MAE, RMSE, CCC and bias, or of their difference between two models.

    Parameters
    ----------
    observed, predicted : array-like of shape (n_points,)
        The measured values and their predictions. Rows with a missing value are left out.
    blocks : array-like of shape (n_points,)
        Each point's block, for example from `equal_area_blocks`.
    against : array-like of shape (n_points,), optional
        Another model's predictions. Results are then the score of `predicted` minus this one's, on the same draws.
    replicates : int, default 2000
        The number of resamples, at least 100.
    level : float, default 0.95
        The intervals' confidence level.
    random_state : int, default 42
        The seed of the draws.

    Returns
    -------
    pandas.DataFrame
        The ``estimate`` and its ``lower`` and ``upper`` ends, by weighting and metric. "point" weighs points alike,
        and "group" gives each block one vote. ``n`` and ``blocks`` count the points and the blocks.
        ``n_effective`` is the number of independent points that would give the same interval.
        ``share_better`` is the share of points or blocks where `predicted` errs less than `against`.

    Examples
    --------
    >>> observed = np.arange(100.0)
    >>> block_bootstrap(observed, observed + 2, observed // 5).estimate["point", "bias"].item()
    2.0
    """
    table, n_effective_blocks = _interval_table(observed, predicted, blocks, against, replicates, level, random_state)
    if n_effective_blocks < 1.0001:
        raise ValueError("All points lie in one block, which leaves nothing to resample. Use smaller blocks.")
    if n_effective_blocks < MIN_EFFECTIVE_BLOCKS:
        warn_user(
            f"The blocks are few or unequal, worth {n_effective_blocks:.0f} equal ones, so these intervals are likely "
            "too narrow. Try smaller blocks, and see block_bootstrap_by_size."
        )
    return table


@dataclass(frozen=True, eq=False, repr=False)
class BlockSweep(Summarised):
    """One bootstrap interval for each block size.

    Trust the size from which the interval stops widening.

    Attributes
    ----------
    table : pandas.DataFrame
        The columns of `block_bootstrap`, by block size in kilometres.
    quantity : str
        What was estimated, such as "MAE difference, by point".
    """

    table: pd.DataFrame
    quantity: str

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each interval against its block size.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        ax = axes_or_new(ax)
        table = self.table
        ax.vlines(table.index, table.lower, table.upper, linewidth=2)
        ax.plot(table.index, table.estimate, "o")
        if "difference" in self.quantity:
            ax.axhline(0, color="black", linewidth=0.8)
        ax.set(xscale="log", xlabel="Block size in km (number of blocks)", ylabel=self.quantity)
        ax.set_xticks(table.index, [f"{size_km:g}\n({n_blocks})" for size_km, n_blocks in table.blocks.items()])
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
    """Repeat `block_bootstrap` for one metric, over `equal_area_blocks` of several sizes.

    Parameters
    ----------
    x, y : array-like of shape (n_points,)
        The points' coordinates.
    observed, predicted : array-like of shape (n_points,)
        The measured values and their predictions. Rows with a missing value are left out.
    crs : CRS-like or None
        The CRS of `x` and `y`, or None for metres on a plane.
    against : array-like of shape (n_points,), optional
        Another model's predictions. Results are then the score of `predicted` minus this one's.
    sizes_km : sequence of float, default (25, 50, 100, 200, 400)
        The block sizes to try, in kilometres.
    metric : {"mae", "rmse", "ccc", "bias"}, default "mae"
        The metric to estimate.
    weighting : {"point", "group"}, default "point"
        "point" weighs points alike, and "group" gives each block one vote.
    replicates : int, default 2000
        The number of resamples, at least 100.
    level : float, default 0.95
        The intervals' confidence level.
    random_state : int, default 42
        The seed of the draws.

    Returns
    -------
    BlockSweep
        An interval for each size. A size that leaves only one block has none.
    """
    require_choice("metric", metric, BOOTSTRAP_METRICS)
    require_choice("weighting", weighting, WEIGHTINGS)
    row_by_size = {}
    for size_km in sizes_km:
        blocks = equal_area_blocks(x, y, size_km, crs=crs)
        intervals, _ = _interval_table(observed, predicted, blocks, against, replicates, level, random_state)
        row_by_size[size_km] = intervals.loc[weighting, metric]
    table = pd.DataFrame(row_by_size).T.astype({"blocks": int}).rename_axis("size_km")
    table.loc[table.blocks < 2, ["lower", "upper", "n_effective"]] = np.nan

    quantity = metric if metric == "bias" else metric.upper()
    if against is not None:
        quantity += " difference"
    return BlockSweep(table, f"{quantity}, by {weighting}")


def rmse_differences(errors: pd.DataFrame, against: str, blocks: np.ndarray) -> pd.DataFrame:
    """Compare the RMSE of each column of `errors` with that of the column `against`.

    The table holds the RMSE, the ratio, and the difference with its 95% block-bootstrap interval.
    """
    bootstrap = Bootstrap(np.unique(blocks, return_inverse=True)[1], seed=42)
    mean_squares = bootstrap.means(errors.to_numpy() ** 2)
    resampled_rmse = pd.DataFrame(np.sqrt(mean_squares), columns=errors.columns)
    differences = resampled_rmse.sub(resampled_rmse[against], axis=0)
    lower, upper = bootstrap.interval(differences.to_numpy())
    rmse = resampled_rmse.loc[0]
    table = pd.DataFrame({"rmse": rmse, "ratio": rmse / rmse[against], "difference": differences.loc[0]})
    return table.assign(lower=lower, upper=upper, blocks=bootstrap.blocks.max() + 1)


def _interval_table(
    observed: ArrayLike,
    predicted: ArrayLike,
    blocks: ArrayLike,
    against: ArrayLike | None,
    replicates: int,
    level: float,
    random_state: int,
) -> tuple[pd.DataFrame, float]:
    """Return the table of `block_bootstrap`, and the effective number of blocks."""
    as_integer("replicates", replicates, 100)
    tail = (1 - as_float("level", level, below=1, allow_zero=False)) / 2
    terms, block_of_point = _terms_of_usable_points(observed, predicted, blocks, against)
    n_points = len(block_of_point)
    block_sizes = np.bincount(block_of_point)

    by_block = Bootstrap(block_of_point, random_state, replicates)
    one_vote_per_block = terms / block_sizes[block_of_point, None, None]
    # Of shape (1 + replicates, n_weightings, n_metrics).
    block_scores = scores_from_sums(by_block.totals(np.stack([terms, one_vote_per_block], axis=1)))
    # Resampling single points shows how narrow the interval would be if they were independent.
    by_point = Bootstrap(np.arange(n_points), random_state, replicates)
    independent_variance = scores_from_sums(by_point.totals(terms))[1:].var(axis=0)

    tables = {}
    for weighting, scores in zip(WEIGHTINGS, block_scores.swapaxes(0, 1), strict=True):
        lower, upper = np.quantile(scores[1:], [tail, 1 - tail], axis=0)
        table = pd.DataFrame({"estimate": scores[0], "lower": lower, "upper": upper}, list(BOOTSTRAP_METRICS))
        table["n"] = n_points
        table["blocks"] = len(block_sizes)
        if weighting == "point":
            with np.errstate(divide="ignore", invalid="ignore"):
                table["n_effective"] = n_points * np.fmin(1, independent_variance / scores[1:].var(axis=0))
        else:
            table["n_effective"] = np.nan
        if against is not None:
            table["share_better"] = _share_better(terms, block_of_point if weighting == "group" else None)
        tables[weighting] = table
    return pd.concat(tables, names=["weighting", "metric"]), by_block.effective


def _terms_of_usable_points(
    observed: ArrayLike, predicted: ArrayLike, blocks: ArrayLike, against: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the complete points' `moment_terms`, of shape (n_points, n_models, n_moments), and their blocks."""
    series = [np.asarray(values, np.float64) for values in (observed, predicted, against) if values is not None]
    block_codes = pd.factorize(np.asarray(blocks))[0]
    if any(values.shape != block_codes.shape for values in series):
        raise ValueError("observed, predicted, against and blocks must be series of one length.")
    is_usable = np.isfinite(series).all(axis=0) & (block_codes >= 0)
    if is_usable.sum() < 2:
        raise ValueError("Fewer than two points have all their values and a block.")

    observed_mean = series[0][is_usable].mean()
    centred_observed, *centred_predictions = np.array(series)[:, is_usable] - observed_mean
    terms = moment_terms(centred_observed[:, None], np.column_stack(centred_predictions))
    return terms, np.unique(block_codes[is_usable], return_inverse=True)[1]


def _share_better(terms: np.ndarray, blocks: np.ndarray | None) -> pd.Series:
    """Return, by metric, the share of points where the first model errs less; or the share of `blocks`, if given."""
    first_model = _as_moments(terms[:, 0])
    second_model = _as_moments(terms[:, 1])
    excess_loss = pd.DataFrame()
    for name, metric in METRIC_TABLE.items():
        if metric.row_loss:
            excess_loss[name] = metric.row_loss(first_model) - metric.row_loss(second_model)
    if blocks is not None:
        excess_loss = excess_loss.groupby(blocks).sum()
    return (excess_loss < 0).mean()
