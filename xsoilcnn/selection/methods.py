"""The three ways of searching through sets of predictors. Each returns the trial that it selects.

With `within_se`, a larger set must beat a smaller one by more than a standard error.
"""

import math
from itertools import combinations

from xsoilcnn.selection.scoring import SubsetScorer, Trial

# Beyond this, there are too many subsets to try them all.
MAX_BEST_SUBSET_PREDICTORS = 15
# Each round of recursive elimination drops this share of the predictors.
ELIMINATED_SHARE = 0.2


def forward_selection(scorer: SubsetScorer, min_features: int, within_se: bool, early_stopping: bool) -> Trial:
    """Start from the best set of `min_features`, and keep adding the predictor that helps most (Meyer et al. 2018)."""
    predictors = range(scorer.n_predictors)
    current = scorer.find_best(list(combinations(predictors, min_features)))
    best = current
    while len(current.subset) < scorer.n_predictors:
        unused = [predictor for predictor in predictors if predictor not in current.subset]
        current = scorer.find_best([(*current.subset, predictor) for predictor in unused])
        if current.gain > best.gain + _margin(best, within_se):
            best = current
        elif early_stopping:
            break
    return best


def best_subset_selection(scorer: SubsetScorer, min_features: int, within_se: bool) -> Trial:
    """Try every set of at least `min_features`."""
    predictors = range(scorer.n_predictors)
    sizes = range(min_features, scorer.n_predictors + 1)
    best_by_size = [scorer.find_best(list(combinations(predictors, size))) for size in sizes]
    return _smallest_near_best(best_by_size, within_se)


def require_few_subsets(n_predictors: int) -> None:
    """Refuse too many predictors for `best_subset_selection`."""
    if n_predictors > MAX_BEST_SUBSET_PREDICTORS:
        raise ValueError(
            f"{n_predictors} predictors have 2^{n_predictors} subsets, and the limit is "
            f"{MAX_BEST_SUBSET_PREDICTORS} predictors. Use method='forward' or method='recursive'."
        )


def recursive_elimination(scorer: SubsetScorer, min_features: int, within_se: bool) -> Trial:
    """Start from all predictors, and keep dropping the fifth that the models miss least, down to `min_features`."""
    current = scorer.score_and_rank(tuple(range(scorer.n_predictors)))
    trials = [current]
    while len(current.subset) > min_features and current.error is None:
        size = len(current.subset)
        n_kept = min(size - 1, math.ceil(size * (1 - ELIMINATED_SHARE)))
        current = scorer.score_and_rank(current.subset[: max(min_features, n_kept)])
        trials.append(current)
    return _smallest_near_best(trials[::-1], within_se)


def _margin(trial: Trial, within_se: bool) -> float:
    """Return the difference in gain from `trial` that counts as none."""
    return trial.se if within_se and math.isfinite(trial.se) else 0.0


def _smallest_near_best(trials: list[Trial], within_se: bool) -> Trial:
    """Return the first of `trials`, which rise in size, that is as good as the best."""
    best = max(trials, key=lambda trial: trial.gain)
    least_gain = best.gain - _margin(best, within_se)
    return next(trial for trial in trials if trial.gain >= least_gain)
