"""The CV+ bound (Barber et al. 2021) of each cell, without a matrix of cells by residuals.

Each calibration row offers a cell one candidate: the prediction of the row's fold model, plus the cell's reach times
the row's score. The bound is a weighted quantile of those candidates. Within a fold they rise with the scores, so the
weight below any value takes one search in each fold's sorted scores.
"""

from dataclasses import dataclass

import numpy as np

from xsoilcnn._core.compute import kernel

# The search stops interpolating once it is at most so many candidates short of the bound, and steps through those.
MAX_STEPS = 6
MAX_GUESSES = 40


@dataclass(frozen=True, eq=False)
class FoldScores:
    """The calibration rows' scores, sorted within each fold and indexed for a quick search.

    Attributes
    ----------
    scores
        One fold after another, each in rising order and closed by an infinity.
    weight_before
        For each position in `scores`, the weight of its fold's earlier scores.
    bin_starts
        For each fold and bin, the position in `scores` of the first that is at least bin / `bins_per_unit`.
    bins_per_unit
        The number of bins in one unit of score.
    pooled_scores, pooled_weights
        The scores of all folds in rising order, and the weight at or below each.
    """

    scores: np.ndarray
    weight_before: np.ndarray
    bin_starts: np.ndarray
    bins_per_unit: float
    pooled_scores: np.ndarray
    pooled_weights: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray, weights: np.ndarray, folds: np.ndarray) -> "FoldScores":
        """Sort and index the scores. Each row has a score, a weight, and a fold that is counted from 0."""
        n_folds = int(folds.max()) + 1
        n_bins = 2 * len(scores) // n_folds + 2
        binned_range = 2 * float(np.quantile(scores, 0.99)) or 1.0
        bins_per_unit = n_bins / binned_range
        bin_edges = np.r_[np.arange(n_bins + 1) / bins_per_unit, np.inf]

        sorted_scores = []
        weight_before = []
        bin_starts = []
        fold_start = 0
        for fold in range(n_folds):
            in_fold = folds == fold
            order = np.argsort(scores[in_fold], kind="stable")
            fold_scores = np.r_[scores[in_fold][order], np.inf]
            sorted_scores.append(fold_scores)
            weight_before.append(np.r_[0, np.cumsum(weights[in_fold][order])])
            bin_starts.append(fold_start + np.searchsorted(fold_scores, bin_edges))
            fold_start += len(fold_scores)
        return cls(
            scores=np.concatenate(sorted_scores),
            weight_before=np.concatenate(weight_before),
            bin_starts=np.array(bin_starts, np.int32),
            bins_per_unit=bins_per_unit,
            pooled_scores=np.sort(scores),
            pooled_weights=np.cumsum(weights[np.argsort(scores)]),
        )

    def quantile(self, centres: np.ndarray, reaches: np.ndarray, needed_weight: float) -> np.ndarray:
        """Return each cell's lowest candidate that has `needed_weight` at or below it.

        `centres` holds the fold models' predictions, of shape (n_cells, n_folds), and `reaches` has shape (n_cells,).
        """
        n_scores = len(self.pooled_scores)
        rank = int(np.searchsorted(self.pooled_weights, needed_weight))
        # If all folds' models agree, the bound is at the pooled score. The search starts a little short of that.
        short_score = float(self.pooled_scores[max(0, rank - MAX_STEPS // 2)] * (1 - 1e-9) - 1e-9)
        return _search_quantiles(
            centres=np.ascontiguousarray(centres, np.float64),
            reaches=np.ascontiguousarray(reaches, np.float64),
            needed_weight=needed_weight,
            max_shortfall=MAX_STEPS * self.pooled_weights[-1] / n_scores,
            short_score=short_score,
            pooled_score=self.pooled_scores[rank],
            pooled_density=self._density_around(rank),
            scores=self.scores,
            weight_before=self.weight_before,
            bin_starts=self.bin_starts,
            bins_per_unit=self.bins_per_unit,
        )

    def _density_around(self, rank: int) -> float:
        """Return the weight in one unit of score, over the 2% of the pooled scores on either side of `rank`."""
        n_scores = len(self.pooled_scores)
        margin = n_scores // 50 + 1
        first = max(0, rank - margin)
        last = min(n_scores - 1, rank + margin)
        score_range = float(self.pooled_scores[last] - self.pooled_scores[first]) or 1.0
        return float(self.pooled_weights[last] - self.pooled_weights[first]) / score_range


@kernel
def _search_quantiles(
    centres: np.ndarray,
    reaches: np.ndarray,
    needed_weight: float,
    max_shortfall: float,
    short_score: float,
    pooled_score: float,
    pooled_density: float,
    scores: np.ndarray,
    weight_before: np.ndarray,
    bin_starts: np.ndarray,
    bins_per_unit: float,
) -> np.ndarray:
    """Find each cell's bound. The search works in units of the cell's reach, where a candidate is offset + score."""
    n_folds = len(bin_starts)
    last_bin = bin_starts.shape[1] - 2
    bounds = np.empty(len(centres))
    offsets = np.empty(n_folds)
    # For each fold, the position of its first candidate that is not below `low`, and not below `guess`.
    next_at_low = np.empty(n_folds, np.int64)
    next_at_guess = np.empty(n_folds, np.int64)
    for cell in range(len(centres)):
        min_offset = np.inf
        max_offset = -np.inf
        offset_sum = 0.0
        for fold in range(n_folds):
            offsets[fold] = centres[cell, fold] / reaches[cell]
            next_at_low[fold] = bin_starts[fold, 0]
            min_offset = min(min_offset, offsets[fold])
            max_offset = max(max_offset, offsets[fold])
            offset_sum += offsets[fold]
        if not np.isfinite(offset_sum):
            bounds[cell] = np.nan
            continue

        # Narrow the range from `low` to `high` by the secant method, aiming just short of the bound.
        low = min_offset + short_score
        high = max_offset + pooled_score
        guess = offset_sum / n_folds + short_score
        aim = needed_weight - max_shortfall / 2
        weight_at_low = 0.0
        previous_guess = np.nan
        previous_weight = np.nan
        for attempt in range(MAX_GUESSES):
            weight = 0.0
            for fold in range(n_folds):
                score = guess - offsets[fold]
                score_bin = int(min(max(score * bins_per_unit, 0.0), last_bin))
                # A binary search within the bin.
                start = bin_starts[fold, score_bin]
                stop = bin_starts[fold, score_bin + 1]
                while start < stop:
                    middle = (start + stop) >> 1
                    if scores[middle] < score:
                        start = middle + 1
                    else:
                        stop = middle
                next_at_guess[fold] = start
                weight += weight_before[start]
            if weight < needed_weight:
                low = guess
                weight_at_low = weight
                for fold in range(n_folds):
                    next_at_low[fold] = next_at_guess[fold]
                if needed_weight - weight <= max_shortfall:
                    break
            else:
                high = guess
            slope = (weight - previous_weight) / (guess - previous_guess) if attempt else pooled_density
            previous_guess = guess
            previous_weight = weight
            secant = guess + (aim - weight) / slope
            guess = secant if low < secant < high else (low + high) / 2

        # Take the next candidates one by one, lowest first, until their weight is enough.
        bound = low
        while weight_at_low < needed_weight:
            bound = np.inf
            lowest_fold = 0
            for fold in range(n_folds):
                candidate = offsets[fold] + scores[next_at_low[fold]]
                if candidate < bound:
                    bound = candidate
                    lowest_fold = fold
            if bound == np.inf:
                break
            position = next_at_low[lowest_fold]
            weight_at_low += weight_before[position + 1] - weight_before[position]
            next_at_low[lowest_fold] += 1
        bounds[cell] = bound * reaches[cell]
    return bounds
