"""The one look at the cube that deciding which points to keep needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from xsoilcnn.cube.packing import COMMON_NODATA
from xsoilcnn.cube.predictors import Predictor, find_missing
from xsoilcnn.cube.windows import centre_cells
from xsoilcnn.samples.declarations import require_few_classes
from xsoilcnn.samples.patches import Windows, merge


@dataclass(frozen=True)
class Inspection:
    """Per (point, predictor): the centre's value, whether it is missing, and whether any of the window is.

    `extremes` is (predictor, n): the lowest and highest values of the chunks that were read. `kept` is what
    the keeper made of each fragment.
    """

    windows: Windows
    centres: np.ndarray
    missing: np.ndarray
    gaps: np.ndarray
    extremes: np.ndarray
    kept: list[Any]


def inspect_windows(windows: Windows, predictors: Sequence[Predictor], keeper: Callable[..., Any] | None) -> Inspection:
    centres, counts, extremes, kept = zip(*windows.map(partial(_inspect, tuple(predictors), keeper)), strict=True)
    values, present = merge(windows.shape[0], windows.fragments, centres), np.zeros(windows.shape[:2], np.int64)
    for points, count in zip(windows.fragments, counts, strict=True):
        present[points] += count
    gaps = present < windows.shape[-1] ** 2
    return Inspection(windows, values, find_missing(values, predictors), gaps, np.hstack(extremes), list(kept))


def likely_nodata(
    predictor: Predictor, centres: np.ndarray, seen: np.ndarray, scale: float = 1, offset: float = 0
) -> int | None:
    """The usual nodata code, if any, that is the lowest or highest of the values `seen` and far from `centres`."""
    for end, code in product((np.fmin.reduce(seen), np.fmax.reduce(seen)), COMMON_NODATA):
        if end == np.float32(code * scale + offset) and not find_missing(np.array([[end]]), [predictor]).item():
            # A layer that really reaches such a value has others near it.
            stored = (centres[np.isfinite(centres) & (centres != end)] - offset) / scale
            if not (stored / code > 0.9).any():
                return code
    return None


def _inspect(
    predictors: Sequence[Predictor],
    keeper: Callable[..., Any] | None,
    index: int,
    fragment: np.ndarray,
    block: np.ndarray,
) -> tuple[Any, ...]:
    require_few_classes(predictors, block)
    present = (~find_missing(fragment, predictors)).sum(axis=(2, 3), dtype=np.int16)
    # The whole chunk, since undeclared nodata usually lies in the sea and not under a profile.
    extremes = np.column_stack([extreme.reduce(block, axis=(1, 2)) for extreme in (np.fmin, np.fmax)])
    return centre_cells(fragment).copy(), present, extremes, keeper and keeper(index, fragment)
