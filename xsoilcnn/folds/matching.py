"""Searching for folds whose nearest-neighbour distances match those of the map."""

import heapq
import math

import numpy as np

from xsoilcnn.folds.domain import Layout
from xsoilcnn.folds.ward import ward_cuts
from xsoilcnn.samples.groups import deal_groups

LISTED_NEIGHBOURS = 16
RANDOM_DEALS = 10


def wasserstein(first: np.ndarray, second: np.ndarray) -> float:
    """The area between two empirical distribution functions."""
    steps, gap = _distribution_gap(first, second)
    return float(np.abs(gap[:-1]) @ np.diff(steps))


def _distribution_gap(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first, second = np.sort(first), np.sort(second)
    steps = np.sort(np.concatenate([first, second]))
    below = [np.searchsorted(values, steps, side="right") / len(values) for values in (first, second)]
    return steps, below[0] - below[1]


class Matcher:
    """The distances among one row of each site, `rows`, and from the prediction points to them."""

    def __init__(self, layout: Layout, rows: np.ndarray, sizes: np.ndarray) -> None:
        from scipy.spatial import KDTree

        self._layout, self._rows, self._sizes = layout, rows, sizes
        self._points = layout.samples[rows]
        self.target = layout.nearest(layout.prediction, rows)
        listed = np.arange(1, min(LISTED_NEIGHBOURS, len(rows)) + 1)
        straight, self._neighbours = KDTree(self._points).query(self._points, listed)
        self._distances = layout.space.distance(straight)

    def is_clustered(self) -> bool:
        """Whether sites are nearer each other than the map is to them (one-sided Kolmogorov–Smirnov, 5%)."""
        n, m = len(self._rows), len(self.target)
        gap = max(0.0, _distribution_gap(self._distances[:, 1], self.target)[1].max())
        return math.exp(-2 * gap**2 * n * m / (n + m)) < 0.05

    def mismatch(self, fold_of: np.ndarray) -> float:
        """W between each site's distance to other folds, and the map's distance to the sites."""
        foreign = fold_of[self._neighbours] != fold_of[:, None]
        first = foreign.argmax(axis=1)
        distances = np.take_along_axis(self._distances, first[:, None], 1)[:, 0]
        deep = ~foreign.any(axis=1)
        for fold in np.unique(fold_of[deep]):
            searched = deep & (fold_of == fold)
            distances[searched] = self._layout.nearest(self._points[searched], self._rows[fold_of != fold])
        return wasserstein(distances, self.target)

    def k_folds(self, k: int, max_share: float, rng: np.random.Generator) -> tuple[np.ndarray, str]:
        """Each site's fold by kNNDM (Linnenbrink et al. 2024), and how that came about."""
        n = len(self._rows)
        if not self.is_clustered():
            site_of_row, last_rows = np.repeat(range(n), self._sizes), self._sizes.cumsum() - 1
            deals = [deal_groups(site_of_row, k, rng)[last_rows] for _ in range(RANDOM_DEALS)]
            return min(deals, key=self.mismatch), "random sites"
        axes = self._layout.axes[self._rows] - self._layout.axes[self._rows].mean(axis=0)
        along = axes @ np.linalg.eigh(axes.T @ axes)[1][:, -1]
        counts = np.unique(np.geomspace(k, max(k, n - 2), 100).round().astype(int))[::-1].tolist()
        best: tuple[float, int, np.ndarray] | None = None
        for count, cluster in zip(counts, ward_cuts(self._points, counts), strict=True):
            sizes = np.bincount(cluster, self._sizes)
            order = np.argsort(np.bincount(cluster, along) / np.bincount(cluster), kind="stable")
            large = sizes >= sizes.sum() / k
            # Dealing in turn from the other end of the axis gives the same folds under other numbers.
            fold = np.empty(count, np.int64)
            fold[order[large[order]]] = np.arange(large.sum())
            fold[order[~large[order]]] = large.sum() + np.arange(count - large.sum()) % max(1, k - large.sum())
            if np.bincount(fold, sizes).max() <= max_share * sizes.sum():
                mismatch = self.mismatch(fold[cluster])
                if best is None or mismatch <= best[0]:
                    best = mismatch, count, fold[cluster]
        if best is None:
            raise ValueError(f"No split into {k} folds keeps each under maxp={max_share} of the rows. Raise maxp.")
        return best[2], f"{best[1]} clusters"

    def exclusions(self, reach: float, min_train: float) -> tuple[list[np.ndarray], float]:
        """For each site left out, the sites that may train, by NNDM (Milà et al. 2022); and W."""
        from scipy.spatial.distance import cdist

        n, target = len(self._rows), np.sort(self.target)
        distances = self._layout.space.distance(cdist(self._points, self._points))
        np.fill_diagonal(distances, np.inf)
        ranked = np.sort(distances, axis=1)
        withheld, settled = [0] * n, 0
        queue = sorted(zip(ranked[:, 0].tolist(), range(n), strict=True))
        while queue and queue[0][0] <= reach:
            radius, tied = queue[0][0], []
            while queue and queue[0][0] == radius:
                tied.append(heapq.heappop(queue)[1])
            share = target.searchsorted(radius, "right") / len(target)
            for position, site in enumerate(tied):
                waiting, beyond = len(tied) - position, int(ranked[site].searchsorted(radius, "right"))
                has_spare = (n - 1 - withheld[site]) / n > min_train and beyond < n - 1
                if not ((settled + waiting - 1) / n >= share and has_spare):
                    settled += waiting
                    break
                withheld[site] = beyond
                heapq.heappush(queue, (ranked[site, beyond], site))
        nearest = ranked[range(n), withheld]
        allowed = [np.isfinite(line) & (line >= least) for line, least in zip(distances, nearest, strict=True)]
        return allowed, wasserstein(nearest, target)
