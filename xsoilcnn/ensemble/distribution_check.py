"""A model's predictive distribution at rows that took no part in fitting it, and how well it describes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller

import numpy as np
import pandas as pd

from xsoilcnn._core.groups import split_groups_evenly
from xsoilcnn.ensemble import distributions
from xsoilcnn.ensemble.calibration import cv_named, select_rows
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.evaluation.probabilistic import pinball_loss
from xsoilcnn.targets.scales import Transform
from xsoilcnn.uncertainty.conformal import Weighting
from xsoilcnn.uncertainty.predictive import CellDistributions

# The rows that calibrate, and the rows that are checked.
Split = tuple[pd.DataFrame, pd.DataFrame]

# Up to this many folds are checked one by one. Otherwise the groups are dealt into `N_DEALT_PARTS`.
MAX_FOLDS = 10
N_DEALT_PARTS = 5
# The CRPS is twice the mean pinball loss over all levels, for which these stand.
CRPS_LEVELS = (np.arange(100) + 0.5) / 100


@dataclass(frozen=True, eq=False)
class CheckedRows:
    """Rows of one target, in parts. Each part has distributions that were fitted without it."""

    parts: list[tuple[pd.DataFrame, CellDistributions]]
    transform: Transform

    @cached_property
    def rows(self) -> pd.DataFrame:
        """All the rows, in the order of every other result."""
        return pd.concat([rows for rows, _ in self.parts])

    def read(self, reading: Callable[[CellDistributions], np.ndarray]) -> np.ndarray:
        """Return what `reading` takes from each row's distribution."""
        return np.concatenate([reading(cells) for _, cells in self.parts])

    def quantile(self, level: float) -> np.ndarray:
        """Return each row's quantile, in native units."""
        return self.read(methodcaller("quantile", level))

    @cached_property
    def pit(self) -> np.ndarray:
        """The level at which each observation falls. On a bound, it is drawn from the levels of that bound's mass."""
        below = np.concatenate([cells.cdf_below(rows.observed) for rows, cells in self.parts])
        at_or_below = np.concatenate([cells.cdf(rows.observed) for rows, cells in self.parts])
        # Calibration draws with the seed 0, and the check must not repeat its draws.
        return below + np.random.default_rng(1).random(len(below)) * (at_or_below - below)

    @cached_property
    def crps(self) -> dict[str, float]:
        """The mean continuous ranked probability score, in native units and on the modelled scale."""
        observed = self.rows.observed.to_numpy()
        modelled = self.transform.forward(observed)
        losses = []
        for level in CRPS_LEVELS:
            quantile = self.quantile(level)
            native_loss = pinball_loss(observed, quantile, level)
            modelled_loss = pinball_loss(modelled, self.transform.forward(quantile), level)
            losses.append([native_loss.mean(), modelled_loss.mean()])
        return dict(zip(["crps", "crps_modelled"], (2 * np.mean(losses, axis=0)).tolist(), strict=True))

    def score_quantile(self, level: float) -> dict[str, float]:
        """Return the shares of the rows below their quantile, and at or below it, and its mean pinball loss."""
        observed = self.rows.observed.to_numpy()
        quantile = self.quantile(level)
        return {
            "below": np.mean(observed < quantile),
            "coverage": np.mean(observed <= quantile),
            "pinball_loss": pinball_loss(observed, quantile, level).mean(),
        }


def checked_rows(
    fitted: FittedModel, target: str, source: str | None = None, weighting: Weighting = "point"
) -> CheckedRows:
    """Return the test rows with the model's distribution or, without any, each fold with that of the other folds."""
    key = (checked_rows, target, distributions.calibration_name(fitted, source), weighting)
    if key not in fitted.memo:
        fitted.memo[key] = CheckedRows(_checked_parts(fitted, target, source, weighting), fitted.target_set[target])
    return fitted.memo[key]


def _checked_parts(
    fitted: FittedModel, target: str, source: str | None, weighting: Weighting
) -> list[tuple[pd.DataFrame, CellDistributions]]:
    test_rows = select_rows(fitted.reserved, target, "test")
    cv_rows = select_rows(cv_named(fitted, source).rows, target, "cv")
    if len(test_rows):
        position = fitted.recipe.targets.index(target)
        fits = [(test_rows, distributions.model_distribution(fitted, position, source, weighting))]
    elif distributions.calibration_name(fitted, source) == distributions.SPLIT:
        fits = [
            (checked, distributions.fit_distribution(fitted, cv_rows, calibrating, source, weighting))
            for calibrating, checked in split_by_fold(select_rows(fitted.reserved, target, "calibration"))
        ]
    else:
        fits = [
            (checked, distributions.fit_distribution(fitted, calibrating, None, source, weighting))
            for calibrating, checked in split_by_fold(cv_rows)
        ]
    return [(rows, distributions.distributions_at(fitted, distribution, rows, source)) for rows, distribution in fits]


def split_by_fold(rows: pd.DataFrame) -> list[Split]:
    """Hold out each fold in turn. Where there is one fold, or one for each site, whole groups are dealt instead."""
    if 2 <= rows.fold.nunique() <= MAX_FOLDS:
        parts = rows.fold.to_numpy()
    else:
        parts = split_groups_evenly(rows.group.to_numpy(), N_DEALT_PARTS, np.random.default_rng(0))
    splits = [(rows[parts != part], rows[parts == part]) for part in np.unique(parts)]
    if len(splits) < 2:
        raise ValueError("The held-out rows make under two groups, so none can be checked with the others.")
    return splits
