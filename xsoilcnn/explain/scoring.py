"""Importance as the score that held-out rows lose, which permutation, context and refit share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_choice
from xsoilcnn.evaluation.bootstrap import SCORES, moments, scores_from
from xsoilcnn.explain.runner import ImportanceRunner, Method

Metric = Literal["ccc", "rmse", "mae"]
Scale = Literal["native", "modelled"]

# Columns of every table, whichever metric ranks it.
KEPT: dict[str, tuple[Metric, Scale]] = {
    "ccc_lost": ("ccc", "native"),
    "rmse_gained": ("rmse", "native"),
    "rmse_gained_modelled": ("rmse", "modelled"),
}


@dataclass(frozen=True, kw_only=True)
class Scored(Method):
    """A method that measures how much worse the map's median scores.

    Parameters
    ----------
    metric, scale
        The importance is the "ccc" lost, or the "rmse" or "mae" gained, in "native" units or on the "modelled" scale.
    """

    metric: Metric = "ccc"
    scale: Scale = "native"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("metric", self.metric, get_args(Metric))
        require_choice("scale", self.scale, get_args(Scale))

    def quantity(self, inquiry: ImportanceRunner) -> str:
        subject = inquiry.target if self.scale == "native" else inquiry.modelled_target
        return f"{self.metric.upper()} {'lost' if self.metric == 'ccc' else 'gained'}, of {subject}"

    def losses(
        self, inquiry: ImportanceRunner, names: Sequence[str], changed: np.ndarray, baseline: np.ndarray
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """The table, and its (1 + replicate, variant) importances.

        `changed` is (variant, draw, 1 + member, row) and `baseline` (1 + member, row), as `Study.native` gives them.
        """

        def resampled_cost(medians: np.ndarray) -> np.ndarray:
            return _cost(inquiry.bootstrap.totals(_moments(inquiry, medians, self.scale)), self.metric).mean(axis=1)

        def lost(predicted: np.ndarray, before: np.ndarray, metric: Metric, scale: Scale) -> np.ndarray:
            after = np.array([cost(inquiry, one, metric, scale) for one in predicted])
            return after - cost(inquiry, before, metric, scale)

        # Every variant meets the same replicates as the baseline, so the interval is that of a paired difference.
        resampled = np.column_stack([resampled_cost(one[:, 0]) for one in changed])
        resampled -= resampled_cost(baseline[:1])[:, None]
        each = lost(changed, baseline, self.metric, self.scale)
        by_seed, level = each[:, :, 1:].mean(axis=1).T, abs(cost(inquiry, baseline[0], self.metric, self.scale))
        columns = {
            "se": pd.DataFrame(each[:, :, 0].T).sem().to_numpy(),
            "seeds_positive": (by_seed > 0).sum(axis=0),
            "percent": 100 * resampled[0] / (level or np.nan),
        }
        columns |= {name: lost(changed[:, :, 0], baseline[0], *how).mean(axis=1) for name, how in KEPT.items()}
        return inquiry.table(names, resampled, by_seed, **columns), resampled

    def unchanged(self, inquiry: ImportanceRunner, baseline: np.ndarray) -> str:
        score = cost(inquiry, baseline[0], self.metric, self.scale)
        return f"{self.metric.upper()} {-score if self.metric == 'ccc' else score:.3g}"


def cost(inquiry: ImportanceRunner, predicted: np.ndarray, metric: Metric, scale: Scale) -> np.ndarray:
    """The metric of native (..., row) predictions, signed so that more is worse."""
    return _cost(_moments(inquiry, predicted, scale).sum(axis=0), metric)


def _moments(inquiry: ImportanceRunner, predicted: np.ndarray, scale: Scale) -> np.ndarray:
    """(row, ..., moment)."""
    observed = inquiry.observed
    if scale == "modelled":
        observed, predicted = map(inquiry.study.transform.forward, (observed, predicted))
    return np.moveaxis(moments(observed - observed.mean(), np.float64(predicted) - observed.mean()), -2, 0)


def _cost(sums: np.ndarray, metric: Metric) -> np.ndarray:
    return scores_from(sums[..., None, :])[..., SCORES.index(metric)] * (-1 if metric == "ccc" else 1)
