"""How far values resemble their neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._core.display import Summarised, Summary, axes_or_new
from xsoilcnn.evaluation.blocks import longitude_latitude
from xsoilcnn.geo.geodesy import Space

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A class with fewer pairs is too weak a test to say that autocorrelation has ended.
ENOUGH_PAIRS = 30


@dataclass(frozen=True, eq=False, repr=False)
class Correlogram(Summarised):
    """Moran's I by distance class. `lower` and `upper` hold 95% of I when the values are shuffled."""

    table: pd.DataFrame

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        ax, table = axes_or_new(ax), self.table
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
        above = self.table.moran > self.table.upper
        leading = self.table.index[(above | (self.table.pairs < ENOUGH_PAIRS)).cummin() & above]
        reach = f"up to {leading[-1].right:g} km" if len(leading) else "none at the shortest distance"
        return Summary("xsoilcnn.Correlogram", {"Autocorrelation": reach}, self.table)


def correlogram(
    x: ArrayLike, y: ArrayLike, values: ArrayLike, *, crs: Any, edges_km: Sequence[float] | None = None
) -> Correlogram:
    """Moran's I of `values`, such as errors or their differences, by great-circle distance.

    Parameters
    ----------
    crs
        The CRS of `x` and `y`, or None for metres on a plane.
    edges_km
        The classes' edges, each class closed on the left. By default eight classes that double in width,
        up to about half the points' extent.

    Examples
    --------
    >>> x = 1000.0 * np.arange(20)
    >>> correlogram(x, 0 * x, [1, -1] * 10, crs=None, edges_km=[0, 1.5, 2.5]).table.moran.round(1).tolist()
    [-1.0, 1.0]
    """
    from scipy.spatial import KDTree

    x, y, sphere = longitude_latitude(x, y, crs)
    values = np.asarray(values, np.float64)
    if values.shape != x.shape:
        raise ValueError(f"There are {values.size} values for {len(x)} points.")
    space, known = Space(sphere), np.isfinite(values)
    if known.sum() < 4 or np.ptp(values[known]) == 0:
        raise ValueError("A correlogram needs at least four points, whose values are not all the same.")
    points, z, n = space.embed(x[known], y[known]), values[known] - values[known].mean(), int(known.sum())
    if edges_km is None:
        reach = float(f"{np.linalg.norm(np.ptp(points, axis=0)) / 2000 / 128:.1g}")
        edges_km = [0, *(reach * 2**step for step in range(8))]
    edges = np.array(edges_km, np.float64)
    if len(edges) < 2 or edges[0] < 0 or (np.diff(edges) <= 0).any():
        raise ValueError(f"edges_km must rise from 0 or more, not {list(edges_km)}.")

    # Sums over all ordered pairs nearer than each edge, self-pairs included, without listing the pairs.
    tree, radii = KDTree(points), np.nextafter(space.straight(1000 * edges[edges > 0]), 0)
    products = tree.count_neighbors(tree, radii, weights=z) - z @ z
    neighbours = np.array([tree.query_ball_point(points, radius, return_length=True) - 1 for radius in radii])
    if edges[0] == 0:
        products, neighbours = np.r_[0, products], np.vstack([np.zeros(n), neighbours])
    degrees = np.diff(neighbours, axis=0).astype(np.float64)
    links = np.where(degrees.any(axis=1), degrees.sum(axis=1), np.nan)
    moran, expected = np.diff(products) / links / np.mean(z**2), -1 / (n - 1)

    # The variance of I over all permutations of the values (Cliff and Ord), for weights of 0 or 1.
    s1, s2, kurtosis = 2 * links, 4 * (degrees**2).sum(axis=1), np.mean(z**4) / np.mean(z**2) ** 2
    second_moment = n * ((n**2 - 3 * n + 3) * s1 - n * s2 + 3 * links**2)
    second_moment -= kurtosis * ((n**2 - n) * s1 - 2 * n * s2 + 6 * links**2)
    spread = 1.96 * np.sqrt(np.maximum(second_moment / ((n - 1) * (n - 2) * (n - 3) * links**2) - expected**2, 0))
    columns = {"pairs": degrees.sum(axis=1).astype(int) // 2, "moran": moran, "expected": expected}
    classes = pd.IntervalIndex.from_breaks(edges, closed="left", name="distance_km")
    return Correlogram(pd.DataFrame(columns | {"lower": expected - spread, "upper": expected + spread}, classes))
