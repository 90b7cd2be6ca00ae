"""Means over depth layers, from horizons. Profiles lie one after another, each sorted by depth and without overlaps."""

import numpy as np

from xsoilcnn._kernel import kernel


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
