"""Statistics over the seeds of an ensemble, in a target's native units."""

import numpy as np

from xsoilcnn._core.compute import kernel
from xsoilcnn.targets.scales import Clamp, Transform, to_native

# Each of `STATISTIC_NAMES`, as an array of shape (n_rows,).
SeedStatistics = dict[str, np.ndarray]

STATISTIC_NAMES = ("median", "mean", "sd", "mad", "min", "max")
# This factor makes the median absolute deviation of normal values equal to their standard deviation.
MAD_TO_SD = 1.4826


def ensemble_statistics(modelled: np.ndarray, transform: Transform, clamp: Clamp) -> SeedStatistics:
    """Convert predictions of shape (n_seeds, n_rows) to native units, clamp them, and summarise each row.

    With one seed, "sd" and "mad" are 0.
    """
    lower, upper = map(float, clamp)
    statistics = _summarise_rows(np.ascontiguousarray(modelled, np.float32), transform.code, lower, upper)
    return dict(zip(STATISTIC_NAMES, statistics, strict=True))


@kernel
def _summarise_rows(modelled: np.ndarray, transform_code: int, lower: float, upper: float) -> np.ndarray:
    """Return the statistics, of shape (n_statistics, n_rows), from a single pass over the rows."""
    n_seeds, n_rows = modelled.shape
    statistics = np.empty((len(STATISTIC_NAMES), n_rows))
    native = np.empty(n_seeds)
    deviations = np.empty(n_seeds)
    for row in range(n_rows):
        total = 0.0
        for seed in range(n_seeds):
            value = to_native(np.float64(modelled[seed, row]), transform_code)
            if value < lower:
                value = lower
            elif value > upper:
                value = upper
            native[seed] = value
            total += value
        median = _sort_and_take_median(native)
        mean = total / n_seeds
        sum_of_squares = 0.0
        for seed in range(n_seeds):
            sum_of_squares += (native[seed] - mean) ** 2
            deviations[seed] = abs(native[seed] - median)
        statistics[0, row] = median
        statistics[1, row] = mean
        statistics[2, row] = np.sqrt(sum_of_squares / max(n_seeds - 1, 1))
        statistics[3, row] = MAD_TO_SD * _sort_and_take_median(deviations)
        statistics[4, row] = native[0]
        statistics[5, row] = native[-1]
    return statistics


@kernel
def _sort_and_take_median(values: np.ndarray) -> float:
    """Sort a few values in place, by insertion, since numba's sort allocates on every call."""
    for i in range(1, len(values)):
        value = values[i]
        j = i
        while j and values[j - 1] > value:
            values[j] = values[j - 1]
            j -= 1
        values[j] = value
    return (values[(len(values) - 1) // 2] + values[len(values) // 2]) / 2
