"""Ranking configurations by their scores over folds and seeds, and stopping the hopeless ones early in a race."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_choice
from xsoilcnn.evaluation.metrics import METRIC_TABLE

_SIGNS = {name: metric.direction for name, metric in METRIC_TABLE.items() if metric.direction}
# The metrics that can rank, in the order of a comparison's rows. Any that is not named here comes last.
DIRECTIONS = {name: _SIGNS[name] for name in ["ccc", "r2", "nse", "rpd", "rmse", "mae", *_SIGNS]}

# Below this many rows a fold's own score means little, and a mean over folds would hide or inflate it.
MIN_FOLD_ROWS = 5

# Fewer configurations are a comparison that the user wants whole, and give no estimate of the noise.
MIN_RACE_CONFIGS = 4
# The fits of each configuration before any is stopped: the fewest from which noise can be estimated.
FITS_IN_FIRST_ROUND = 2
# The significance level of the test that stops a configuration.
RACE_ALPHA = 0.05


def metric_direction(metric: str, n_targets: int = 1) -> int:
    """Return 1 if a higher `metric` is better and −1 if a lower one is, or raise if it cannot rank."""
    require_choice("metric", metric, DIRECTIONS)
    if n_targets > 1 and METRIC_TABLE[metric].has_units:
        raise ValueError(f"{metric} is in each target's own units, so it cannot rank several. Use 'nse' or 'ccc'.")
    return DIRECTIONS[metric]


def can_score_each_fold(validation_sizes: Sequence[int]) -> bool:
    """Return whether every fold is large enough for a score of its own. Otherwise the folds are pooled."""
    return bool(min(validation_sizes) >= MIN_FOLD_ROWS)


def choose_by_one_se(ranking: pd.DataFrame) -> str:
    """Return the simplest configuration whose gain is within one standard error of the best.

    `ranking` has a row per configuration, best first, and the columns ``gain``, ``se``, ``complexity`` and
    ``family``. Complexity is comparable only within a family, so the choice stays in the best one's. Without a
    standard error, as with a single fold, the best is chosen.

    >>> ranking = pd.DataFrame({"gain": [0.6, 0.58, 0.5], "se": 0.03, "complexity": [9, 4, 1], "family": "cnn"})
    >>> choose_by_one_se(ranking.set_axis(["a", "b", "c"]))
    'b'
    """
    best = ranking.iloc[0]
    candidates = ranking[(ranking.gain >= best.gain - best.se) & (ranking.family == best.family)]
    if not len(candidates):
        return str(ranking.index[0])
    return str(candidates.complexity.fillna(np.inf).idxmin())


def noise_floor(scores: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    """Return how much scores differ between the seeds of one configuration and fold.

    The table holds, by target and metric, the median standard deviation and the widest range.
    """
    over_seeds = scores.groupby(["target", "config", "fold"], sort=False)[list(metrics)]
    ranges = (over_seeds.max() - over_seeds.min()).where(over_seeds.count() > 1)
    columns = {
        "median_sd": over_seeds.std().groupby("target").median().stack(future_stack=True),
        "widest_range": ranges.groupby("target").max().stack(future_stack=True),
    }
    return pd.concat(columns, axis=1).rename_axis(["target", "metric"])


def paired_difference(differences: np.ndarray, overlap: float, level: float = 0.95) -> dict[str, float]:
    """Return a paired t interval over folds, widened for their shared training rows (Nadeau and Bengio 2003).

    `overlap` is the ratio of validation to training rows. At 0 this is the plain paired t test.
    """
    from scipy.stats import t

    differences = differences[np.isfinite(differences)]
    n_folds = len(differences)
    if n_folds < 3:
        return {"difference": np.nan, "lower": np.nan, "upper": np.nan, "p_value": np.nan, "folds": n_folds}
    mean = differences.mean()
    standard_error = differences.std(ddof=1) * np.sqrt(1 / n_folds + overlap)
    half_width = t.ppf((1 + level) / 2, n_folds - 1) * standard_error
    p_value = 2 * t.sf(abs(mean) / standard_error, n_folds - 1) if standard_error else float(mean == 0)
    return {
        "difference": mean,
        "lower": mean - half_width,
        "upper": mean + half_width,
        "p_value": p_value,
        "folds": n_folds,
    }


def race_rounds(n_folds: int, n_seeds: int) -> list[list[tuple[int, int]]]:
    """Split all (fold, seed position) pairs into rounds, each of which doubles the fits done so far.

    Every fold comes once before any is repeated.

    >>> race_rounds(3, 2)
    [[(0, 0), (1, 1)], [(2, 0), (0, 1)], [(1, 0), (2, 1)]]
    """
    fits = [(fold, (fold + repeat) % n_seeds) for repeat in range(n_seeds) for fold in range(n_folds)]
    rounds = []
    start = 0
    while start < len(fits):
        stop = max(2 * start, FITS_IN_FIRST_ROUND)
        rounds.append(fits[start:stop])
        start = stop
    return rounds


def hopeless_configs(gains: pd.DataFrame) -> list[str]:
    """Return the configurations that trail the leader by more than chance explains.

    `gains` has a row per configuration and a column per fold, and higher is better. The test is a one-sided t test,
    whose noise is the residual of an analysis of variance by configuration and fold. Any configuration might have
    led, so they share the significance level. None is stopped that the one-standard-error rule might choose.

    >>> hopeless_configs(pd.DataFrame([[0.60, 0.40], [0.58, 0.41], [0.59, 0.38], [0.30, 0.11]], index=list("abcd")))
    ['d']
    """
    from scipy.stats import t

    gains = gains.dropna(axis=0)
    n_configs, n_folds = gains.shape
    if n_configs < 2 or n_folds < 2:
        return []
    means = gains.mean(axis=1)
    residuals = gains.sub(means, axis=0) - gains.mean(axis=0) + means.mean()
    degrees_of_freedom = (n_configs - 1) * (n_folds - 1)
    residual_variance = np.square(residuals.to_numpy()).sum() / degrees_of_freedom
    se_of_difference = np.sqrt(residual_variance * 2 / n_folds)
    significant_gap = t.ppf(1 - RACE_ALPHA / (n_configs - 1), degrees_of_freedom) * se_of_difference
    se_of_leader = gains.loc[means.idxmax()].sem()
    gaps = means.max() - means
    return list(means.index[gaps > max(significant_gap, se_of_leader)])
