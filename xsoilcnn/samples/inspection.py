"""The one look at the cube that deciding which points to keep needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from xsoilcnn.cube.packing import COMMON_NODATA
from xsoilcnn.cube.predictors import Predictor, find_missing
from xsoilcnn.samples.patches import Windows


@dataclass(frozen=True)
class Inspection:
    """Per (point, predictor): the centre's value, whether it is missing, and whether any of the window is.

    `extremes` is (predictor, n): the lowest and highest values of the chunks that were read.
    """

    centres: np.ndarray
    missing: np.ndarray
    gaps: np.ndarray
    extremes: np.ndarray


def inspect_windows(windows: Windows, predictors: Sequence[Predictor]) -> Inspection:
    centres, missing, gaps, extremes = zip(*windows.reduce(partial(_inspect, tuple(predictors))), strict=True)
    return Inspection(windows.in_order(centres), windows.in_order(missing), windows.in_order(gaps), np.hstack(extremes))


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


def _inspect(predictors: Sequence[Predictor], windows: np.ndarray, blocks: Sequence[np.ndarray]) -> tuple[Any, ...]:
    middle = windows.shape[-1] // 2
    missing = find_missing(windows, predictors)
    # Whole chunks, since undeclared nodata usually lies in the sea and not under a profile.
    extremes = [extreme.reduce(block, axis=(1, 2)) for block in blocks for extreme in (np.fmin, np.fmax)]
    centres = windows[:, :, middle, middle].copy(), missing[:, :, middle, middle].copy()
    return *centres, missing.any(axis=(2, 3)), np.column_stack(extremes)
