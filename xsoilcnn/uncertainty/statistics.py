"""Statistics over the members of an ensemble."""

from collections.abc import Sequence

import numpy as np

from xsoilcnn._core.compute import kernel
from xsoilcnn.targets.transforms import Transform, Transforms, inverse

STATISTICS = ("median", "mean", "sd", "mad", "min", "max")
NORMAL_MAD = 1.4826


def target_statistics(
    modelled: np.ndarray, transform: Transforms, clamps: Sequence[tuple[float, float]]
) -> list[dict[str, np.ndarray]]:
    """`ensemble_statistics` for each target of (member, row, target) predictions.

    Each member's parts sum to 100, and so do their means. Their medians are rescaled to.
    """
    found: dict[int, dict[str, np.ndarray]] = {}
    for parts in transform.compositions:
        shares = _shares(np.ascontiguousarray(modelled, np.float32), np.array(parts))
        found |= {t: ensemble_statistics(own, Transform(), (0, 100)) for t, own in zip(parts, shares, strict=True)}
        whole = sum(found[t]["median"] for t in parts) / 100
        for t in parts:
            found[t]["median"] /= whole
    return [found.get(t) or ensemble_statistics(modelled[..., t], transform[t], c) for t, c in enumerate(clamps)]


def ensemble_statistics(
    modelled: np.ndarray, transform: Transform, clamp: tuple[float, float]
) -> dict[str, np.ndarray]:
    """Summarise (member, row) predictions in native units. With one member, both spreads are 0."""
    values = _statistics(np.ascontiguousarray(modelled, np.float32), transform.code, *map(float, clamp))
    return dict(zip(STATISTICS, values, strict=True))


@kernel
def _shares(centred: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """From (member, row, target) centred log-ratios to (part, member, row) shares that sum to 100."""
    members, rows, _ = centred.shape
    shares = np.empty((len(parts), members, rows), np.float32)
    for m in range(members):
        for row in range(rows):
            highest, total = centred[m, row, parts[0]], np.float32(0)
            for part in parts:
                highest = max(highest, centred[m, row, part])
            for p, part in enumerate(parts):
                shares[p, m, row] = np.exp(centred[m, row, part] - highest)
                total += shares[p, m, row]
            for p in range(len(parts)):
                shares[p, m, row] *= 100 / total
    return shares


@kernel
def _statistics(modelled: np.ndarray, code: int, lower: float, upper: float) -> np.ndarray:
    members, rows = modelled.shape
    result = np.empty((len(STATISTICS), rows))
    native, deviations = np.empty(members), np.empty(members)
    for row in range(rows):
        total = 0.0
        for m in range(members):
            value = inverse(np.float64(modelled[m, row]), code)
            native[m] = lower if value < lower else upper if value > upper else value
            total += native[m]
        median, mean, squares = _sort_for_median(native), total / members, 0.0
        for m in range(members):
            squares += (native[m] - mean) ** 2
            deviations[m] = abs(native[m] - median)
        result[0, row], result[1, row], result[2, row] = median, mean, np.sqrt(squares / max(members - 1, 1))
        result[3, row] = NORMAL_MAD * _sort_for_median(deviations)
        result[4, row], result[5, row] = native[0], native[-1]
    return result


@kernel
def _sort_for_median(values: np.ndarray) -> float:
    """Sort a few values in place. numba's own sort allocates on every call."""
    for i in range(1, len(values)):
        value, j = values[i], i
        while j and values[j - 1] > value:
            values[j] = values[j - 1]
            j -= 1
        values[j] = value
    return (values[(len(values) - 1) // 2] + values[len(values) // 2]) / 2
