"""Searching for folds whose nearest-neighbour distances match those of the map."""

import heapq
import math
from collections.abc import Iterator, Sequence

import numpy as np

from xsoilcnn._core.compute import kernel
from xsoilcnn._core.groups import deal_groups
from xsoilcnn.folds.domain import Layout


def ward_cuts(points: np.ndarray, counts: Sequence[int]) -> Iterator[np.ndarray]:
    """For each of the falling `counts`, yield each point's cluster, numbered from 0."""
    kept, absorbed, costs = _merges(np.ascontiguousarray((points - points.mean(axis=0)).T, np.float64))
    order = np.argsort(costs, kind="stable")
    root, done = np.arange(len(points)), 0
    for count in counts:
        merges = order[done : len(points) - count]
        root[absorbed[merges]], done = kept[merges], len(points) - count
        while not np.array_equal(jumped := root[root], root):
            root = jumped
        yield (np.cumsum(root == np.arange(len(root))) - 1)[root]


@kernel
def _merges(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Follow chains of nearest neighbours over (axis, cluster) centres, merging each mutual pair.

    Live clusters fill the first columns, so the inner loops run over contiguous memory.
    """
    n = live = centres.shape[1]
    sizes, names, heights = np.ones(n), np.arange(n), np.zeros(n)
    kept, absorbed, costs = np.empty(n - 1, np.int64), np.empty(n - 1, np.int64), np.empty(n - 1)
    chain, length, cost = np.zeros(n + 1, np.int64), 0, np.empty(n)
    while live > 1:
        if length == 0:
            chain[0], length = 0, 1
        tip = chain[length - 1]
        cost[:live] = 0
        for axis in range(len(centres)):
            along, own = centres[axis], centres[axis, tip]
            for other in range(live):
                cost[other] += (along[other] - own) ** 2
        own_size = sizes[tip]
        for other in range(live):
            cost[other] *= sizes[other] * own_size / (sizes[other] + own_size)
        cost[tip] = np.inf
        # A tie, up to rounding, goes to the previous link, or the chain could circle.
        best = np.argmin(cost[:live])
        if length < 2 or cost[best] < cost[chain[length - 2]] * (1 - 1e-12):
            chain[length], length = best, length + 1
            continue
        partner, length, live = chain[length - 2], length - 2, live - 1
        a, b, step = min(tip, partner), max(tip, partner), n - 1 - live
        # Never below its parts, so that sorting by cost keeps merges in order.
        heights[a] = costs[step] = max(cost[partner], heights[a], heights[b])
        kept[step], absorbed[step] = names[a], names[b]
        for axis in range(len(centres)):
            centres[axis, a] += (centres[axis, b] - centres[axis, a]) * sizes[b] / (sizes[a] + sizes[b])
            centres[axis, b] = centres[axis, live]
        sizes[a] += sizes[b]
        sizes[b], names[b], heights[b] = sizes[live], names[live], heights[live]
        for link in range(length):
            chain[link] = b if chain[link] == live else chain[link]
    return kept, absorbed, costs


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
