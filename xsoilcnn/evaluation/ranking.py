"""From scores by fold and seed to a ranking of configurations, and to dropping the hopeless ones early."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import require_choice

# MQI and the signed biases have no best direction that is safe to search along.
DIRECTIONS = {"ccc": 1, "r2": 1, "nse": 1, "rpd": 1, "rmse": -1, "mae": -1}
# Below this many rows a fold's own score means little, and a mean over folds would hide or inflate it.
MIN_FOLD_ROWS = 5


def direction(metric: str, n_targets: int = 1) -> int:
    """1 if a higher `metric` is better, −1 if a lower one is."""
    require_choice("metric", metric, DIRECTIONS)
    if n_targets > 1 and DIRECTIONS[metric] < 0:
        raise ValueError(f"{metric} is in each target's own units, so it cannot rank several. Use 'nse' or 'ccc'.")
    return DIRECTIONS[metric]


def folds_are_scored_apart(validation_sizes: Sequence[int]) -> bool:
    return bool(min(validation_sizes) >= MIN_FOLD_ROWS)


def one_standard_error(table: pd.DataFrame) -> str:
    """The simplest configuration whose `gain` is within one `se` of the best's. `table` comes best first.

    Complexity is comparable only within a family, so the choice stays in the best one's. Without a standard
    error, as with a single fold, it is the best.

    >>> table = pd.DataFrame({"gain": [0.6, 0.58, 0.5], "se": 0.03, "complexity": [9, 4, 1], "family": "cnn"})
    >>> one_standard_error(table.set_axis(["a", "b", "c"]))
    'b'
    """
    best = table.iloc[0]
    rivals = table[(table.gain >= best.gain - best.se) & (table.family == best.family)]
    return str(rivals.complexity.fillna(np.inf).idxmin() if len(rivals) else table.index[0])


def noise_floor(scores: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    """By target and metric: the median sd between the seeds of one configuration and fold, and the widest range."""
    repeats = scores.groupby(["target", "config", "fold"], sort=False)[list(metrics)]
    ranges = (repeats.max() - repeats.min()).where(repeats.count() > 1)
    parts = {"median_sd": repeats.std().groupby("target").median(), "widest_range": ranges.groupby("target").max()}
    return pd.concat({name: part.stack(future_stack=True) for name, part in parts.items()}, axis=1).rename_axis(
        ["target", "metric"]
    )


def paired_difference(differences: np.ndarray, overlap: float, level: float = 0.95) -> dict[str, float]:
    """A paired t interval over folds, widened for their shared training rows (Nadeau and Bengio 2003).

    `overlap` is the ratio of validation to training rows. At 0 this is the plain paired t test.
    """
    from scipy.stats import t

    differences = differences[np.isfinite(differences)]
    k = len(differences)
    if k < 3:
        return dict.fromkeys(["difference", "lower", "upper", "p_value"], np.nan) | {"folds": k}
    mean, error = differences.mean(), differences.std(ddof=1) * np.sqrt(1 / k + overlap)
    reach = t.ppf((1 + level) / 2, k - 1) * error
    p_value = 2 * t.sf(abs(mean) / error, k - 1) if error else float(mean == 0)
    return {"difference": mean, "lower": mean - reach, "upper": mean + reach, "p_value": p_value, "folds": k}


# Fewer configurations are a comparison that the user wants whole, and give no estimate of the noise.
MIN_RIVALS = 4
FIRST_LOOK = 2
RISK = 0.05


def heats(n_folds: int, n_seeds: int) -> list[list[tuple[int, int]]]:
    """Every (fold, seed position), in heats that double what is known. Each fold comes once before any repeats.

    >>> heats(3, 2)
    [[(0, 0), (1, 1)], [(2, 0), (0, 1)], [(1, 0), (2, 1)]]
    """
    order = [(fold, (fold + turn) % n_seeds) for turn in range(n_seeds) for fold in range(n_folds)]
    starts = [0, *(FIRST_LOOK * 2**look for look in range(len(order).bit_length()))]
    return [heat for start in starts if (heat := order[start : max(2 * start, FIRST_LOOK)])]


def hopeless(gains: pd.DataFrame) -> list[str]:
    """The rows of (configuration, fold) `gains` that trail the leader by more than chance explains.

    It is a one-sided t test, whose noise is the residual of an analysis of variance by configuration and fold. Any
    of the rivals might have led, so they share the risk. None is stopped that the one-standard-error rule might take.

    >>> hopeless(pd.DataFrame([[0.60, 0.40], [0.58, 0.41], [0.59, 0.38], [0.30, 0.11]], index=list("abcd")))
    ['d']
    """
    from scipy.stats import t

    gains = gains.dropna(axis=0)
    rivals, folds = gains.shape
    if rivals < 2 or folds < 2:
        return []
    means, freedom = gains.mean(axis=1), (rivals - 1) * (folds - 1)
    residuals = gains.sub(means, axis=0) - gains.mean(axis=0) + means.mean()
    error = np.sqrt(np.square(residuals.to_numpy()).sum() / freedom * 2 / folds)
    least_gap = max(t.ppf(1 - RISK / (rivals - 1), freedom) * error, gains.loc[means.idxmax()].sem())
    return list(means.index[means.max() - means > least_gap])
