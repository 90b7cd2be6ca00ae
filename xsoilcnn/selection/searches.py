"""The three searches through sets of predictors. Each returns the trial that it selects."""

import math
from itertools import combinations

from xsoilcnn.selection.trials import Judge, Trial

MAX_BEST_SUBSET = 15
ELIMINATED_SHARE = 0.2


def forward(judge: Judge, smallest: int, within_se: bool, early_stopping: bool) -> Trial:
    """Start from the best set of `smallest`, and add the predictor that helps most (Meyer et al. 2018)."""
    everything = range(judge.n_predictors)
    best = current = judge.best_of(list(combinations(everything, smallest)))
    while remaining := [predictor for predictor in everything if predictor not in current.subset]:
        current = judge.best_of([(*current.subset, predictor) for predictor in remaining])
        if current.gain > best.gain + _margin(best, within_se):
            best = current
        elif early_stopping:
            break
    return best


def require_few_subsets(n_predictors: int) -> None:
    if n_predictors > MAX_BEST_SUBSET:
        raise ValueError(
            f"{n_predictors} predictors have 2^{n_predictors} subsets, and the limit is "
            f"{MAX_BEST_SUBSET} predictors. Use method='forward' or method='recursive'."
        )


def best_subset(judge: Judge, smallest: int, within_se: bool) -> Trial:
    """Try every set."""
    sizes = range(smallest, judge.n_predictors + 1)
    winners = [judge.best_of(list(combinations(range(judge.n_predictors), size))) for size in sizes]
    return _smallest_near_best(winners, within_se)


def recursive(judge: Judge, smallest: int, within_se: bool) -> Trial:
    """Start from all predictors, and drop the fifth that the models miss least, down to `smallest`."""
    rounds = [judge.ranked(tuple(range(judge.n_predictors)))]
    while (size := len(rounds[-1].subset)) > smallest and rounds[-1].error is None:
        kept = max(smallest, min(size - 1, math.ceil(size * (1 - ELIMINATED_SHARE))))
        rounds.append(judge.ranked(rounds[-1].subset[:kept]))
    return _smallest_near_best(rounds[::-1], within_se)


def _margin(trial: Trial, within_se: bool) -> float:
    return trial.se if within_se and math.isfinite(trial.se) else 0.0


def _smallest_near_best(rising_in_size: list[Trial], within_se: bool) -> Trial:
    best = max(rising_in_size, key=lambda trial: trial.gain)
    return next(trial for trial in rising_in_size if trial.gain >= best.gain - _margin(best, within_se))
