"""Racing configurations: the order of their units, and which are hopeless after a few."""

import numpy as np
import pandas as pd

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
