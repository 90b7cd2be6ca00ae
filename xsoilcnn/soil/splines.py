"""Means of each profile over depth layers, by equal-area splines or by thickness."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_float, require_choice
from xsoilcnn._core.compute import kernel
from xsoilcnn.samples.depth_columns import SHALLOWEST_PROFILE
from xsoilcnn.soil.profiles import TOLERANCE, Profiles
from xsoilcnn.targets.transforms import TEXTURE


@kernel
def layer_means(
    starts: np.ndarray,
    top: np.ndarray,
    bottom: np.ndarray,
    values: np.ndarray,
    edges: np.ndarray,
    spline: bool,
    lam: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Per (profile, layer): the mean over the thickness that the profile covers, or NaN, and that thickness.

    The spline bridges gaps between horizons, and the plain mean does not.
    """
    mass, covered = np.zeros((len(starts) - 1, len(edges) - 1)), np.zeros((len(starts) - 1, len(edges) - 1))
    slopes, scratch = np.empty(len(top) + 1), np.empty(len(top) + 1)
    for profile in range(len(starts) - 1):
        rows = slice(starts[profile], starts[profile + 1])
        upper, lower, means = top[rows], bottom[rows], values[rows]
        n = len(means)
        slopes[: n + 1] = 0
        if spline:
            _solve_slopes(upper, lower, means, 6 * n * lam, slopes, scratch)
        own_mass, own_covered = mass[profile], covered[profile]
        for i in range(n):
            thickness, above, below = lower[i] - upper[i], slopes[i], slopes[i + 1]
            fitted = means[i] + n * lam * (below - above)
            at_top, curvature = fitted - thickness * (2 * above + below) / 6, (below - above) / (2 * thickness)
            _add_piece(upper[i], lower[i], at_top, above, curvature, edges, own_mass, own_covered)
            if spline and i + 1 < n:
                at_bottom = at_top + thickness * (above + below) / 2
                _add_piece(lower[i], upper[i + 1], at_bottom, below, 0.0, edges, own_mass, own_covered)
    return mass / covered, covered


@kernel
def _solve_slopes(
    upper: np.ndarray, lower: np.ndarray, means: np.ndarray, penalty: float, slopes: np.ndarray, ratios: np.ndarray
) -> None:
    """Fill slopes[i], the spline's slope between horizons i − 1 and i. It is level at both ends.

    The equations for the fitted means are dense. In the slopes b, (R + 6nλ QQ')b = 6Qy, they are tridiagonal.
    """
    ratios[0] = 0
    for i in range(1, len(means)):
        before, after, gap = lower[i - 1] - upper[i - 1], lower[i] - upper[i], upper[i] - lower[i - 1]
        pivot = 2 * (before + after) + 6 * gap + 2 * penalty - (before - penalty) * ratios[i - 1]
        ratios[i] = (after - penalty) / pivot
        slopes[i] = (6 * (means[i] - means[i - 1]) - (before - penalty) * slopes[i - 1]) / pivot
    for i in range(len(means) - 2, 0, -1):
        slopes[i] -= ratios[i] * slopes[i + 1]


@kernel
def _add_piece(
    start: float,
    end: float,
    value: float,
    slope: float,
    curvature: float,
    edges: np.ndarray,
    mass: np.ndarray,
    covered: np.ndarray,
) -> None:
    """Add the exact integral of value + slope·z + curvature·z², with z counted from `start`, to each layer."""
    for layer in range(len(mass)):
        a, b = max(start, edges[layer]) - start, min(end, edges[layer + 1]) - start
        if b > a:
            mass[layer] += (b - a) * (value + slope * (a + b) / 2 + curvature * (a * a + a * b + b * b) / 3)
            covered[layer] += b - a


Method = Literal["spline", "weighted_mean"]


@dataclass(frozen=True)
class LayerMeans:
    """(profile, layer) arrays: each column's `means`, the thickness that is `covered`, and that of the `soil`.

    Per row of the horizons, `has_value` tells whether anything was measured, and `overlapping` whether it lost to
    a horizon that it overlaps.
    """

    edges: np.ndarray
    means: dict[str, np.ndarray]
    covered: np.ndarray
    soil: np.ndarray
    has_value: np.ndarray
    overlapping: np.ndarray
    min_coverage: float


@dataclass(frozen=True)
class Averaging:
    edges: np.ndarray
    spline: bool
    lam: float
    min_coverage: float

    @classmethod
    def checked(
        cls, depths: Sequence[float], method: Method, lam: float, min_coverage: float, table_units: str | None
    ) -> "Averaging":
        require_choice("method", method, get_args(Method))
        edges = np.array(depths)
        usable = edges.ndim == 1 and len(edges) > 1 and edges.dtype.kind in "iuf" and np.isfinite(edges).all()
        if not usable or edges[0] < 0 or (edges[1:] <= edges[:-1]).any():
            raise ValueError(
                f"depths must be two or more edges that rise from 0 or more, as (0, 30, 100), not {depths}."
            )
        if edges[-1] <= SHALLOWEST_PROFILE and table_units != "cm":
            raise ValueError(f"depths={depths} looks like metres. Give the edges in cm, whatever the table's units.")
        if as_float("min_coverage", min_coverage) > 1:
            raise ValueError(f"min_coverage is a share of the layer, up to 1, not {min_coverage}.")
        return cls(edges, method == "spline", as_float("lam", lam) if method == "spline" else 0.0, min_coverage)

    def apply(
        self, profiles: Profiles, measured: Mapping[str, np.ndarray], ranges: Mapping[str, tuple[float, float]]
    ) -> LayerMeans:
        soil = np.diff(np.minimum(self.edges, profiles.bedrock[:, None]), axis=1)
        needed = self.min_coverage * soil - TOLERANCE
        horizons = {}
        overlapping = np.zeros(len(profiles.table), bool)
        for name, values in measured.items():
            horizons[name], lost = profiles.measured(values)
            overlapping |= lost
        results = {name: self._means(horizons[name], needed) for name in measured}
        overshoots = {
            name: ((means < ranges[name][0]) | (means > ranges[name][1])).any(axis=1)
            for name, (means, _) in results.items()
        }
        # Sand, silt and clay keep their sum only if they are averaged alike.
        texture = [name for name in measured if name.lower() in TEXTURE]
        overshoots |= dict.fromkeys(texture, np.sum([overshoots[name] for name in texture], axis=0) > 0)
        for name, rows in overshoots.items():
            if rows.any():
                plain_means, plain_covered = replace(self, spline=False, lam=0.0)._means(horizons[name], needed)
                means, covered = results[name]
                # A mean that only rounding takes outside the range is put back.
                inside = plain_means.clip(*ranges[name])
                means[rows] = np.where(np.isclose(inside, plain_means), inside, plain_means)[rows]
                covered[rows] = plain_covered[rows]
        # The least that any value speaks for, so that their product with it is no more than was measured.
        thickness = np.fmin.reduce([np.where(np.isnan(means), np.nan, covered) for means, covered in results.values()])
        return LayerMeans(
            self.edges,
            {name: means for name, (means, _) in results.items()},
            np.where(np.isnan(thickness), np.max([covered for _, covered in results.values()], axis=0), thickness),
            soil,
            np.isfinite(list(measured.values())).sum(axis=0) > 0,
            overlapping,
            self.min_coverage,
        )

    def _means(self, horizons: pd.DataFrame, needed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = horizons.profile.to_numpy().searchsorted(np.arange(len(needed) + 1))
        top, bottom, values = (horizons[name].to_numpy(np.float64, copy=True) for name in ("top", "bottom", "value"))
        means, covered = layer_means(starts, top, bottom, values, self.edges.astype(np.float64), self.spline, self.lam)
        means[covered < needed] = np.nan
        return means, covered
