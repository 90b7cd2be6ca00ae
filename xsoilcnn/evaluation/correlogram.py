"""Spatial autocorrelation by distance, as Moran's I."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._core.display import Summarised, Summary, axes_or_new
from xsoilcnn.evaluation.blocks import to_degrees
from xsoilcnn.geo.geodesy import Space

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A class with fewer pairs is too weak a test to say that autocorrelation has ended.
MIN_PAIRS = 30
N_DEFAULT_CLASSES = 8


@dataclass(frozen=True, eq=False, repr=False)
class Correlogram(Summarised):
    """Moran's I by distance class.

    Attributes
    ----------
    table : pandas.DataFrame
        By distance class in kilometres: the number of ``pairs``, and ``moran``, their Moran's I. When the values are
        shuffled, I has the mean ``expected``, and lies between ``lower`` and ``upper`` 95% of the time.
    """

    table: pd.DataFrame

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw Moran's I by distance, over the band that shuffled values would give.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        ax = axes_or_new(ax)
        table = self.table
        classes = np.arange(len(table))
        ax.bar(classes, table.upper - table.lower, 1, table.lower, color="0.85", label="95% under no autocorrelation")
        ax.plot(classes, table.moran, "o-", label="Moran's I")
        ax.axhline(0, color="black", linewidth=0.8)
        ax.set_xticks(classes, [f"{edges.left:g}–{edges.right:g}" for edges in table.index], rotation=30)
        ax.use_sticky_edges = False
        ax.set(xlabel="Distance (km)", ylabel="Moran's I")
        ax.legend(frameon=False)
        return ax

    def _summary(self) -> Summary:
        is_correlated = self.table.moran > self.table.upper
        is_sparse = self.table.pairs < MIN_PAIRS
        # Autocorrelation ends at the first class that has enough pairs and shows none.
        is_before_end = (is_correlated | is_sparse).cummin()
        classes = self.table.index[is_before_end & is_correlated]
        extent = f"up to {classes[-1].right:g} km" if len(classes) else "none at the shortest distance"
        return Summary("xsoilcnn.Correlogram", {"Autocorrelation": extent}, self.table)


def correlogram(
    x: ArrayLike, y: ArrayLike, values: ArrayLike, *, crs: Any, edges_km: Sequence[float] | None = None
) -> Correlogram:
    """Compute Moran's I of `values` in classes of great-circle distance.

    Parameters
    ----------
    x, y : array-like of shape (n_points,)
        The points' coordinates.
    values : array-like of shape (n_points,)
        The values to correlate, such as errors or their differences. Missing ones are left out.
    crs : CRS-like or None
        The CRS of `x` and `y`, or None for metres on a plane.
    edges_km : sequence of float, optional
        The classes' edges in kilometres, each class closed on the left. By default eight classes that double in
        width, up to about half the points' extent.

    Returns
    -------
    Correlogram
        Moran's I in each class, with the range that chance would give.

    Examples
    --------
    >>> x = 1000.0 * np.arange(20)
    >>> correlogram(x, 0 * x, [1, -1] * 10, crs=None, edges_km=[0, 1.5, 2.5]).table.moran.round(1).tolist()
    [-1.0, 1.0]
    """
    x, y, geographic_crs = to_degrees(x, y, crs)
    values = np.asarray(values, np.float64)
    if values.shape != x.shape:
        raise ValueError(f"There are {values.size} values for {len(x)} points.")
    is_known = np.isfinite(values)
    values = values[is_known]
    if len(values) < 4 or np.ptp(values) == 0:
        raise ValueError("A correlogram needs at least four points, whose values are not all the same.")
    space = Space(geographic_crs)
    points = space.embed(x[is_known], y[is_known])
    deviations = values - values.mean()

    if edges_km is None:
        edges_km = _default_edges_km(points)
    edges = np.array(edges_km, np.float64)
    if len(edges) < 2 or edges[0] < 0 or (np.diff(edges) <= 0).any():
        raise ValueError(f"edges_km must rise from 0 or more, not {list(edges_km)}.")

    cross_products, n_neighbours = _sums_by_class(points, deviations, space, edges)
    n_ordered_pairs = n_neighbours.sum(axis=1)
    # NaN in place of 0 makes every statistic of an empty class NaN.
    total_weight = np.where(n_ordered_pairs > 0, n_ordered_pairs, np.nan)
    expected = -1 / (len(values) - 1)
    variance = _second_moment_when_shuffled(deviations, n_neighbours, total_weight) - expected**2
    half_width = 1.96 * np.sqrt(np.maximum(variance, 0))
    columns = {
        "pairs": n_ordered_pairs.astype(int) // 2,
        "moran": cross_products / total_weight / np.mean(deviations**2),
        "expected": expected,
        "lower": expected - half_width,
        "upper": expected + half_width,
    }
    classes = pd.IntervalIndex.from_breaks(edges, closed="left", name="distance_km")
    return Correlogram(pd.DataFrame(columns, classes))


def _default_edges_km(points: np.ndarray) -> list[float]:
    """Return edges that double up to about half the extent of `points`, which are in metres."""
    half_extent_km = np.linalg.norm(np.ptp(points, axis=0)) / 2000
    first_edge = half_extent_km / 2 ** (N_DEFAULT_CLASSES - 1)
    rounded_edge = float(f"{first_edge:.1g}")
    return [0, *(rounded_edge * 2**step for step in range(N_DEFAULT_CLASSES))]


def _sums_by_class(
    points: np.ndarray, deviations: np.ndarray, space: Space, edges_km: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sum over the ordered pairs in each distance class, without listing the pairs.

    Returns
    -------
    cross_products : ndarray of shape (n_classes,)
        The sum of the products of each pair's deviations.
    n_neighbours : ndarray of shape (n_classes, n_points)
        Each point's number of neighbours.
    """
    from scipy.spatial import KDTree

    tree = KDTree(points)
    # The tree counts up to and including a radius, and the classes are open on the right.
    radii = np.nextafter(space.to_euclidean_distance(1000 * edges_km[edges_km > 0]), 0)
    # It also pairs each point with itself, which is subtracted.
    products_within = tree.count_neighbors(tree, radii, weights=deviations) - deviations @ deviations
    n_within = np.array([tree.query_ball_point(points, radius, return_length=True) - 1 for radius in radii])
    if edges_km[0] == 0:
        products_within = np.r_[0, products_within]
        n_within = np.vstack([np.zeros(len(points)), n_within])
    return np.diff(products_within), np.diff(n_within, axis=0).astype(np.float64)


def _second_moment_when_shuffled(deviations: np.ndarray, n_neighbours: np.ndarray, s0: np.ndarray) -> np.ndarray:
    """Return the mean of I² over all permutations of the values, for weights of 0 or 1.

    The formula and its symbols are Cliff and Ord's. `s0` is the sum of each class's weights.
    """
    n = len(deviations)
    s1 = 2 * s0
    s2 = 4 * (n_neighbours**2).sum(axis=1)
    kurtosis = np.mean(deviations**4) / np.mean(deviations**2) ** 2
    numerator = n * ((n**2 - 3 * n + 3) * s1 - n * s2 + 3 * s0**2)
    numerator -= kurtosis * ((n**2 - n) * s1 - 2 * n * s2 + 6 * s0**2)
    return numerator / ((n - 1) * (n - 2) * (n - 3) * s0**2)
