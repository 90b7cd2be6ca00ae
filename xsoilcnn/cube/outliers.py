"""Limits that keep a stray cell, such as an elevation of 1e6, from disabling its layer."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from xsoilcnn.cube.predictors import Predictor

# At either end, up to this share of the distinct values may be stray, and two always may.
MAX_STRAY_SHARE, MIN_SUSPECTS = 0.02, 2
# Values that more of the rows have are part of the layer.
MAX_STRAY_ROWS = 0.1
# Stray values lie beyond a gap of at least this many times the range of the others.
MIN_GAP = 10
# Where no value is stray, the limit lies this many ranges beyond the training values.
REACH = 3
# Among fewer rows, a wide gap may be chance.
MIN_ROWS = 15


def with_limits(predictors: Sequence[Predictor], centres: np.ndarray) -> tuple[Predictor, ...]:
    """Give each continuous predictor the range that models clip it to, from raw (row, predictor) training values."""
    return tuple(
        replace(predictor, limits=_limits(values)) if predictor.type == "continuous" else predictor
        for predictor, values in zip(predictors, centres.T, strict=True)
    )


def without_limits(predictors: Sequence[Predictor]) -> tuple[Predictor, ...]:
    return tuple(replace(p, limits=None) if p.type == "continuous" else p for p in predictors)


def stray_values(values: np.ndarray) -> np.ndarray:
    """Those of the finite `values` that a wide gap sets apart from the others."""
    lowest, highest = _limits(values) or (-np.inf, np.inf)
    return values[(values < lowest) | (values > highest)]


def _limits(values: np.ndarray) -> tuple[float, float] | None:
    """
    >>> _limits(np.r_[100:151, 1e6])
    (-50.0, 150.0)
    """
    ordered = np.sort(values).astype(np.float64)
    if len(ordered) < MIN_ROWS:
        return None
    below = _count_suspects(ordered)
    above = _count_suspects(-ordered[::-1])
    highest = _last_before_gap(ordered[below:], above)
    lowest = -_last_before_gap(-ordered[::-1][above:], below)
    if lowest == highest:
        return None
    margin = REACH * (highest - lowest)
    return (
        lowest if lowest > ordered[0] else lowest - margin,
        highest if highest < ordered[-1] else highest + margin,
    )


def _count_suspects(ordered: np.ndarray) -> int:
    """How many of the first rows may be stray. Rows that share a cell share its value, and count as one."""
    distinct, counts = np.unique(ordered, return_counts=True)
    by_value = counts[: max(MIN_SUSPECTS, int(MAX_STRAY_SHARE * len(distinct)))].sum()
    by_row = int(MAX_STRAY_SHARE * len(ordered))
    return max(1, min(max(by_value, by_row), int(MAX_STRAY_ROWS * len(ordered))))


def _last_before_gap(ordered: np.ndarray, count: int) -> float:
    """The highest of the rising values that is not stray. Only the last `count` can be."""
    ends = ordered[-count - 1 :]
    spans = ends[:-1] - ordered[0]
    first, third = np.quantile(np.unique(ordered[:-count]), [0.25, 0.75])
    if first == third:
        return float(ordered[-1])
    # A skewed layer, such as upslope area, has wide gaps in its tail by nature.
    ratios = np.maximum(MIN_GAP, spans / (third - first))
    is_gap = np.diff(ends) > ratios * spans
    return float(ends[is_gap.argmax()] if is_gap.any() else ordered[-1])
