"""The one look at the cube that deciding which points to keep needs."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from xsoilcnn.cube.packing import COMMON_NODATA
from xsoilcnn.cube.predictors import Predictor, find_missing
from xsoilcnn.samples.patches import Windows


@dataclass(frozen=True)
class Inspection:
    """Per (point, predictor): the centre's value, whether it is missing, and whether any of the window is.

    `suspects` maps a predictor's name to a likely nodata value that nothing declares.
    """

    centres: np.ndarray
    missing: np.ndarray
    gaps: np.ndarray
    suspects: dict[str, float]

    def warn_of_undeclared_nodata(self) -> None:
        for name, value in self.suspects.items():
            warnings.warn(
                f"Layer {name!r} holds {value:.0f}, which looks like nodata that is not declared, and is being "
                f"used as a value. To mask it, open the cube with xs.open_predictors(..., nodata={{{name!r}: "
                f"{value:.0f}}}).",
                stacklevel=4,
            )


def inspect_windows(windows: Windows, predictors: Sequence[Predictor]) -> Inspection:
    centres, missing, gaps, extremes = zip(*windows.reduce(partial(_inspect, tuple(predictors))), strict=True)
    values = windows.in_order(centres)
    suspects = find_suspects(predictors, values, np.hstack(extremes))
    return Inspection(values, windows.in_order(missing), windows.in_order(gaps), suspects)


def find_suspects(predictors: Sequence[Predictor], centres: np.ndarray, seen: np.ndarray) -> dict[str, float]:
    """Find likely nodata codes at either end of the (predictor, n) values `seen`, and far from `centres`."""
    suspects = {}
    for predictor, column, values in zip(predictors, centres.T, seen, strict=True):
        for end in (np.fmin.reduce(values), np.fmax.reduce(values)):
            if end in np.array(COMMON_NODATA, np.float32) and not find_missing(np.array([[end]]), [predictor]).item():
                # A layer that really reaches such a value has others near it.
                others = column[np.isfinite(column) & (column != end)]
                if not (others / end > 0.9).any():
                    suspects[predictor.name] = float(end)
    return suspects


def _inspect(predictors: Sequence[Predictor], windows: np.ndarray, blocks: Sequence[np.ndarray]) -> tuple[Any, ...]:
    middle = windows.shape[-1] // 2
    missing = find_missing(windows, predictors)
    # Whole chunks, since undeclared nodata usually lies in the sea and not under a profile.
    extremes = [extreme.reduce(block, axis=(1, 2)) for block in blocks for extreme in (np.fmin, np.fmax)]
    centres = windows[:, :, middle, middle].copy(), missing[:, :, middle, middle].copy()
    return *centres, missing.any(axis=(2, 3)), np.column_stack(extremes)
