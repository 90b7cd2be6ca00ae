"""The CV+ quantile (Barber et al. 2021) of each cell, without a matrix of cells by residuals."""

from dataclasses import dataclass

import numpy as np

from xsoilcnn._core.compute import kernel

FEW = 6


@dataclass(frozen=True, eq=False)
class FoldScores:
    """Each fold's scores in rising order, closed by an infinity, one fold after another.

    Attributes
    ----------
    below
        The weight of the fold's scores before each position.
    index
        (fold, step): the position of the first score that is at least step / `resolution`.
    pooled
        All scores in rising order, and the weight at or below each.
    """

    scores: np.ndarray
    below: np.ndarray
    index: np.ndarray
    resolution: float
    pooled: tuple[np.ndarray, np.ndarray]

    @classmethod
    def of(cls, scores: np.ndarray, weights: np.ndarray, folds: np.ndarray, n_folds: int) -> "FoldScores":
        steps = 2 * len(scores) // n_folds + 2
        resolution = steps / (2 * float(np.quantile(scores, 0.99)) or 1.0)
        edges = np.r_[np.arange(steps + 1) / resolution, np.inf]
        ranked, below, index, start = [], [], [], 0
        for fold in range(n_folds):
            order = np.argsort(scores[folds == fold], kind="stable")
            ranked.append(np.r_[scores[folds == fold][order], np.inf])
            below.append(np.r_[0, np.cumsum(weights[folds == fold][order])])
            index.append(start + np.searchsorted(ranked[-1], edges))
            start += len(order) + 1
        pooled = np.sort(scores), np.cumsum(weights[np.argsort(scores)])
        return cls(np.concatenate(ranked), np.concatenate(below), np.array(index, np.int32), resolution, pooled)

    def quantile(self, centres: np.ndarray, widths: np.ndarray, weight: float) -> np.ndarray:
        """Per cell, the lowest of centres[fold(i)] + width · score(i) with `weight` at or below it.

        `centres` is (cell, fold).
        """
        ranked, reached = self.pooled
        rank, n = int(np.searchsorted(reached, weight)), len(ranked)
        near = max(0, rank - n // 50 - 1), min(n - 1, rank + n // 50 + 1)
        density: float = np.diff(reached[list(near)]).item() / (np.diff(ranked[list(near)]).item() or 1.0)
        # Where the answer lies if all folds' models agree, and a little short of that.
        short = float(ranked[max(0, rank - FEW // 2)] * (1 - 1e-9) - 1e-9)
        centres, widths = np.ascontiguousarray(centres, np.float64), np.ascontiguousarray(widths, np.float64)
        tables = self.scores, self.below, self.index, self.resolution
        return _quantile(centres, widths, weight, FEW * reached[-1] / n, short, ranked[rank], density, *tables)


@kernel
def _quantile(
    centres: np.ndarray,
    widths: np.ndarray,
    weight: float,
    few: float,
    short: float,
    pooled: float,
    density: float,
    scores: np.ndarray,
    below: np.ndarray,
    index: np.ndarray,
    resolution: float,
) -> np.ndarray:
    """Close in on the answer by interpolation until few scores lie short of it, then step through those."""
    n_folds, last_step = len(index), index.shape[1] - 2
    result, offsets = np.empty(len(centres)), np.empty(n_folds)
    positions, trial = np.empty(n_folds, np.int64), np.empty(n_folds, np.int64)
    for cell in range(len(centres)):
        lowest, highest, total, low_weight = np.inf, -np.inf, 0.0, 0.0
        for k in range(n_folds):
            offsets[k], positions[k] = centres[cell, k] / widths[cell], index[k, 0]
            lowest, highest, total = min(lowest, offsets[k]), max(highest, offsets[k]), total + offsets[k]
        if not np.isfinite(total):
            result[cell] = np.nan
            continue
        low, high, guess = lowest + short, highest + pooled, total / n_folds + short
        previous, previous_weight, aim = np.nan, np.nan, weight - few / 2
        for attempt in range(40):
            reached = 0.0
            for k in range(n_folds):
                score = guess - offsets[k]
                step = int(min(max(score * resolution, 0.0), last_step))
                first, end = index[k, step], index[k, step + 1]
                while first < end:
                    middle = (first + end) >> 1
                    first, end = (middle + 1, end) if scores[middle] < score else (first, middle)
                trial[k], reached = first, reached + below[first]
            if reached < weight:
                low, low_weight = guess, reached
                for k in range(n_folds):
                    positions[k] = trial[k]
                if weight - reached <= few:
                    break
            else:
                high = guess
            # The first step assumes the slope of the pooled scores.
            slope = (reached - previous_weight) / (guess - previous) if attempt else density
            previous, previous_weight, secant = guess, reached, guess + (aim - reached) / slope
            guess = secant if low < secant < high else (low + high) / 2
        value = low
        while low_weight < weight:
            value, nearest = np.inf, 0
            for k in range(n_folds):
                if offsets[k] + scores[positions[k]] < value:
                    value, nearest = offsets[k] + scores[positions[k]], k
            if value == np.inf:
                break
            low_weight += below[positions[nearest] + 1] - below[positions[nearest]]
            positions[nearest] += 1
        result[cell] = value * widths[cell]
    return result
