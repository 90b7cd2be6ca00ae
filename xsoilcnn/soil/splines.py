"""Means of each profile over depth layers, by equal-area splines or by thickness."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_float, require_choice
from xsoilcnn._core.compute import kernel
from xsoilcnn.samples.depth_columns import SHALLOWEST_PROFILE_CM
from xsoilcnn.soil.profiles import TOLERANCE, Profiles
from xsoilcnn.targets.compositions import TEXTURE

Method = Literal["spline", "weighted_mean"]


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
    """Average each profile over the layers between `edges`.

    Parameters
    ----------
    starts : ndarray of shape (n_profiles + 1,)
        Where each profile's horizons start in the other arrays.
    top, bottom, values : ndarray of shape (n_horizons,)
        The horizons, sorted by profile and depth, without overlaps.
    spline : bool
        Whether to use the equal-area spline, which bridges gaps between horizons, or the plain mean, which does not.
    lam : float
        The spline's smoothing.

    Returns
    -------
    means, covered : ndarray of shape (n_profiles, n_layers)
        The mean over the thickness that the profile covers, or NaN, and that thickness.
    """
    shape = (len(starts) - 1, len(edges) - 1)
    mass = np.zeros(shape)
    covered = np.zeros(shape)
    slopes = np.empty(len(top) + 1)
    scratch = np.empty(len(top) + 1)
    for profile in range(len(starts) - 1):
        rows = slice(starts[profile], starts[profile + 1])
        upper = top[rows]
        lower = bottom[rows]
        means = values[rows]
        n = len(means)
        slopes[: n + 1] = 0
        if spline:
            _solve_slopes(upper, lower, means, 6 * n * lam, slopes, scratch)
        profile_mass = mass[profile]
        profile_covered = covered[profile]
        for i in range(n):
            thickness = lower[i] - upper[i]
            top_slope = slopes[i]
            bottom_slope = slopes[i + 1]
            smoothed_mean = means[i] + n * lam * (bottom_slope - top_slope)
            at_top = smoothed_mean - thickness * (2 * top_slope + bottom_slope) / 6
            curvature = (bottom_slope - top_slope) / (2 * thickness)
            _add_piece(upper[i], lower[i], at_top, top_slope, curvature, edges, profile_mass, profile_covered)
            if spline and i + 1 < n:
                # A straight line crosses any gap to the next horizon.
                at_bottom = at_top + thickness * (top_slope + bottom_slope) / 2
                _add_piece(lower[i], upper[i + 1], at_bottom, bottom_slope, 0.0, edges, profile_mass, profile_covered)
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
        before = lower[i - 1] - upper[i - 1]
        after = lower[i] - upper[i]
        gap = upper[i] - lower[i - 1]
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
        a = max(start, edges[layer]) - start
        b = min(end, edges[layer + 1]) - start
        if b > a:
            mass[layer] += (b - a) * (value + slope * (a + b) / 2 + curvature * (a * a + a * b + b * b) / 3)
            covered[layer] += b - a


@dataclass(frozen=True)
class LayerMeans:
    """The profiles' means over depth layers.

    Attributes
    ----------
    edges : ndarray of shape (n_layers + 1,)
        The layers' edges, in cm.
    means : dict of ndarray of shape (n_profiles, n_layers)
        Each property's means, with NaN where too little of the layer is covered.
    covered, soil : ndarray of shape (n_profiles, n_layers)
        The thickness that was measured, and the thickness above any bedrock.
    has_value, overlapping : ndarray of shape (n_horizons,)
        Whether anything was measured in a horizon, and whether it was left out for overlapping another.
    min_coverage : float
        The share of a layer's soil that had to be measured.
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
    """How horizons are averaged over layers. The fields are those of `layer_means`."""

    edges: np.ndarray
    spline: bool
    lam: float
    min_coverage: float

    @classmethod
    def from_arguments(
        cls, depths: Sequence[float], method: Method, lam: float, min_coverage: float, table_units: str | None
    ) -> "Averaging":
        """Check the arguments of `harmonize_depths`."""
        require_choice("method", method, get_args(Method))
        edges = np.array(depths)
        usable = edges.ndim == 1 and len(edges) > 1 and edges.dtype.kind in "iuf" and np.isfinite(edges).all()
        if not usable or edges[0] < 0 or (edges[1:] <= edges[:-1]).any():
            raise ValueError(
                f"depths must be two or more edges that rise from 0 or more, as (0, 30, 100), not {depths}."
            )
        if edges[-1] <= SHALLOWEST_PROFILE_CM and table_units != "cm":
            raise ValueError(f"depths={depths} looks like metres. Give the edges in cm, whatever the table's units.")
        if as_float("min_coverage", min_coverage) > 1:
            raise ValueError(f"min_coverage is a share of the layer, up to 1, not {min_coverage}.")
        is_spline = method == "spline"
        smoothing = as_float("lam", lam) if is_spline else 0.0
        return cls(edges, is_spline, smoothing, min_coverage)

    def apply(
        self, profiles: Profiles, measured: Mapping[str, np.ndarray], ranges: Mapping[str, tuple[float, float]]
    ) -> LayerMeans:
        """Average the `measured` properties. A profile whose spline leaves a property's range takes plain means."""
        soil = np.diff(np.minimum(self.edges, profiles.bedrock[:, None]), axis=1)
        needed = self.min_coverage * soil - TOLERANCE
        horizons = {}
        means = {}
        covered = {}
        overlapping = np.zeros(len(profiles.table), bool)
        for name, values in measured.items():
            horizons[name], is_left_out = profiles.measured_horizons(values)
            overlapping |= is_left_out
            means[name], covered[name] = self._means(horizons[name], needed)

        without_spline = replace(self, spline=False, lam=0.0)
        for name, rows in _find_overshoots(means, ranges).items():
            if rows.any():
                plain_means, plain_covered = without_spline._means(horizons[name], needed)
                # A mean that only rounding takes outside the range is put back.
                inside = plain_means.clip(*ranges[name])
                means[name][rows] = np.where(np.isclose(inside, plain_means), inside, plain_means)[rows]
                covered[name][rows] = plain_covered[rows]

        has_value = np.isfinite(list(measured.values())).sum(axis=0) > 0
        thickness = _common_thickness(means, covered)
        return LayerMeans(self.edges, means, thickness, soil, has_value, overlapping, self.min_coverage)

    def _means(self, horizons: pd.DataFrame, needed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = horizons.profile.to_numpy().searchsorted(np.arange(len(needed) + 1))
        top, bottom, values = (horizons[name].to_numpy(np.float64, copy=True) for name in ("top", "bottom", "value"))
        means, covered = layer_means(starts, top, bottom, values, self.edges.astype(np.float64), self.spline, self.lam)
        means[covered < needed] = np.nan
        return means, covered


def _find_overshoots(
    means: Mapping[str, np.ndarray], ranges: Mapping[str, tuple[float, float]]
) -> dict[str, np.ndarray]:
    """For each property, mark the profiles that have a mean outside its range."""
    overshoots: dict[str, np.ndarray] = {}
    for name, values in means.items():
        lower, upper = ranges[name]
        overshoots[name] = np.asarray(((values < lower) | (values > upper)).any(axis=1))
    # Sand, silt and clay keep their sum only if they are averaged alike.
    texture = [name for name in means if name.lower() in TEXTURE]
    in_any_part = np.logical_or.reduce([overshoots[name] for name in texture])
    for name in texture:
        overshoots[name] = in_any_part
    return overshoots


def _common_thickness(means: Mapping[str, np.ndarray], covered: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the least thickness that any of a layer's values covers, so that no stock exceeds what was measured.

    A layer without a value gets the most that any property covers of it.
    """
    least = np.fmin.reduce([np.where(np.isnan(means[name]), np.nan, covered[name]) for name in means])
    most = np.max(list(covered.values()), axis=0)
    return np.where(np.isnan(least), most, least)
