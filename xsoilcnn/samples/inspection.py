"""The one look at the cube that deciding which points to keep needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from xsoilcnn.cube.predictors import Predictor, find_missing
from xsoilcnn.cube.windows import centre_cells
from xsoilcnn.samples.declarations import require_few_classes
from xsoilcnn.samples.patches import Windows, merge


@dataclass(frozen=True)
class Inspection:
    """Per (point, predictor): the centre's value, whether it is missing, and whether any of the window is.

    `kept` is what the keeper made of each fragment.
    """

    windows: Windows
    centres: np.ndarray
    missing: np.ndarray
    gaps: np.ndarray
    kept: list[Any]


def inspect_windows(windows: Windows, predictors: Sequence[Predictor], keeper: Callable[..., Any] | None) -> Inspection:
    centres, counts, kept = zip(*windows.map(partial(_inspect, tuple(predictors), keeper)), strict=True)
    values, present = merge(windows.shape[0], windows.fragments, centres), np.zeros(windows.shape[:2], np.int64)
    for points, count in zip(windows.fragments, counts, strict=True):
        present[points] += count
    gaps = present < windows.shape[-1] ** 2
    return Inspection(windows, values, find_missing(values, predictors), gaps, list(kept))


def _inspect(
    predictors: Sequence[Predictor],
    keeper: Callable[..., Any] | None,
    index: int,
    fragment: np.ndarray,
    block: np.ndarray,
) -> tuple[Any, ...]:
    require_few_classes(predictors, block)
    present = (~find_missing(fragment, predictors)).sum(axis=(2, 3), dtype=np.int16)
    return centre_cells(fragment).copy(), present, keeper and keeper(index, fragment)
