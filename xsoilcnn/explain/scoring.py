"""Importance as the score that held-out rows lose. Permutation, context and refit all measure it so.

A "loss" here is a metric with its sign set so that more is worse. A "variant" is one way of changing the rows, such
as one variable permuted. Predictions are native, as `ExplainData.to_native` returns them: the median, then each seed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_choice
from xsoilcnn.evaluation.bootstrap import BOOTSTRAP_METRICS, moment_terms, scores_from_sums
from xsoilcnn.evaluation.ranking import DIRECTIONS, metric_direction
from xsoilcnn.explain.runner import ImportanceRunner, Method

Scale = Literal["native", "modelled"]

# The metrics of the metric table that have a better direction and can be resampled.
IMPORTANCE_METRICS = tuple(name for name in DIRECTIONS if name in BOOTSTRAP_METRICS)
# Every table has these columns, whichever metric ranks it.
FIXED_COLUMNS: dict[str, tuple[str, Scale]] = {
    "ccc_lost": ("ccc", "native"),
    "rmse_gained": ("rmse", "native"),
    "rmse_gained_modelled": ("rmse", "modelled"),
}


@dataclass(frozen=True, kw_only=True)
class Scored(Method):
    """The base class of the methods that measure how much worse the map's median scores.

    Parameters
    ----------
    max_rows : int or None, default 4000
        The most rows to score. From more, this many are drawn at random. None keeps them all.
    random_state : int, default 42
        The seed of every random draw, such as of rows and of bootstrap replicates.
    metric : {"ccc", "rmse", "mae"}, default "ccc"
        The importance is the CCC that is lost, or the RMSE or MAE that is gained.
    scale : {"native", "modelled"}, default "native"
        Whether to score in the target's own units, or on the scale that it is modelled on.
    """

    metric: str = "ccc"
    scale: Scale = "native"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("metric", self.metric, IMPORTANCE_METRICS)
        require_choice("scale", self.scale, get_args(Scale))

    def _describe_quantity(self, runner: ImportanceRunner) -> str:
        """Return what the importance is, such as "CCC lost, of soc"."""
        change = "lost" if metric_direction(self.metric) > 0 else "gained"
        target = runner.target if self.scale == "native" else runner.modelled_target
        return f"{self.metric.upper()} {change}, of {target}"

    def _describe_baseline(self, runner: ImportanceRunner, baseline: np.ndarray) -> str:
        """Return the score of the unchanged rows, such as "CCC 0.81"."""
        loss = compute_loss(runner, baseline[0], self.metric, self.scale)
        score = -metric_direction(self.metric) * loss
        return f"{self.metric.upper()} {score:.3g}"

    def _score_variants(
        self, runner: ImportanceRunner, names: Sequence[str], changed: np.ndarray, baseline: np.ndarray
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Measure how much each variant raises the loss.

        Parameters
        ----------
        changed : ndarray of shape (n_variants, n_draws, 1 + n_seeds, n_rows)
            The predictions of each variant.
        baseline : ndarray of shape (1 + n_seeds, n_rows)
            The predictions of the unchanged rows.

        Returns
        -------
        table : pandas.DataFrame
            A row for each of `names`.
        resampled : ndarray of shape (1 + n_replicates, n_variants)
            The importances, and then those of each bootstrap replicate.
        """
        changed_medians = changed[:, :, 0]
        baseline_median = baseline[0]
        # Every variant meets the same replicates as the baseline, so the interval is that of a paired difference.
        resampled = np.column_stack([self._resample_loss(runner, medians) for medians in changed_medians])
        resampled -= self._resample_loss(runner, baseline_median[None])[:, None]

        increase = _loss_increase(runner, changed, baseline, self.metric, self.scale)
        by_draw = increase[:, :, 0].T
        by_seed = increase[:, :, 1:].mean(axis=1).T
        baseline_size = abs(compute_loss(runner, baseline_median, self.metric, self.scale))
        columns = {
            "se": pd.DataFrame(by_draw).sem().to_numpy(),
            "seeds_positive": (by_seed > 0).sum(axis=0),
            "percent": 100 * resampled[0] / (baseline_size or np.nan),
        }
        for column, (metric, scale) in FIXED_COLUMNS.items():
            columns[column] = _loss_increase(runner, changed_medians, baseline_median, metric, scale).mean(axis=1)
        return runner.importance_table(names, resampled, by_seed, **columns), resampled

    def _resample_loss(self, runner: ImportanceRunner, medians: np.ndarray) -> np.ndarray:
        """Return the loss of `medians` of shape (n_draws, n_rows), averaged over draws, as (1 + n_replicates,)."""
        sums = runner.bootstrap.totals(_moments_by_row(runner, medians, self.scale))
        return _loss_from_sums(sums, self.metric).mean(axis=1)


def compute_loss(runner: ImportanceRunner, predicted: np.ndarray, metric: str, scale: Scale) -> np.ndarray:
    """Return the loss of native predictions of shape (..., n_rows), over their last axis."""
    sums = _moments_by_row(runner, predicted, scale).sum(axis=0)
    return _loss_from_sums(sums, metric)


def _loss_increase(
    runner: ImportanceRunner, changed: np.ndarray, baseline: np.ndarray, metric: str, scale: Scale
) -> np.ndarray:
    """Return each variant's loss minus the baseline's. Variants are scored one at a time, which bounds the memory."""
    losses = np.array([compute_loss(runner, variant, metric, scale) for variant in changed])
    return losses - compute_loss(runner, baseline, metric, scale)


def _moments_by_row(runner: ImportanceRunner, predicted: np.ndarray, scale: Scale) -> np.ndarray:
    """Convert native predictions of shape (..., n_rows) to moments of shape (n_rows, ..., n_moments)."""
    observed = runner.observed
    if scale == "modelled":
        observed = runner.data.transform.forward(observed)
        predicted = runner.data.transform.forward(predicted)
    # Centred values keep their precision in sums of squares.
    mean = observed.mean()
    moments = moment_terms(observed - mean, np.asarray(predicted, np.float64) - mean)
    return np.moveaxis(moments, -2, 0)


def _loss_from_sums(sums: np.ndarray, metric: str) -> np.ndarray:
    """Return the loss for sums of moments, of shape (..., n_moments)."""
    sums_of_one_model = sums[..., None, :]
    score = scores_from_sums(sums_of_one_model)[..., BOOTSTRAP_METRICS.index(metric)]
    return -metric_direction(metric) * score
