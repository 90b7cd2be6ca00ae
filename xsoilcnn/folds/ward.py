"""Ward's hierarchical clustering, in memory that grows only linearly with the number of points."""

from collections.abc import Iterator, Sequence

import numpy as np

from xsoilcnn._core.compute import kernel


def ward_cuts(points: np.ndarray, cluster_counts: Sequence[int]) -> Iterator[np.ndarray]:
    """For each of the falling `cluster_counts`, yield each point's cluster, numbered from 0."""
    n_points = len(points)
    centred = points - points.mean(axis=0)
    kept, absorbed, costs = _find_merges(np.ascontiguousarray(centred.T, np.float64))
    cheapest_first = np.argsort(costs, kind="stable")

    # Each cluster is a tree of points, and is known by the point at its root.
    parent = np.arange(n_points)
    n_merged = 0
    for n_clusters in cluster_counts:
        merges = cheapest_first[n_merged : n_points - n_clusters]
        parent[absorbed[merges]] = kept[merges]
        n_merged = n_points - n_clusters
        parent = _find_roots(parent)
        is_root = parent == np.arange(n_points)
        cluster_of_root = np.cumsum(is_root) - 1
        yield cluster_of_root[parent]


def _find_roots(parent: np.ndarray) -> np.ndarray:
    """Follow each point's parents to the root of its tree."""
    while True:
        grandparent = parent[parent]
        if np.array_equal(grandparent, parent):
            return parent
        parent = grandparent


@kernel
def _find_merges(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Follow chains of nearest neighbours, and merge each two clusters that are nearest to each other.

    `centres` has the shape (n_axes, n_points), and is overwritten. The clusters that remain fill its first columns,
    so that the inner loops run over contiguous memory.

    Returns
    -------
    kept, absorbed, costs : ndarray of shape (n_points - 1,)
        For each merge, the root points of its two clusters, and its cost. They are not sorted by cost.
    """
    n_axes, n_points = centres.shape
    kept = np.empty(n_points - 1, np.int64)
    absorbed = np.empty(n_points - 1, np.int64)
    costs = np.empty(n_points - 1)

    # These hold one entry per column of `centres`.
    sizes = np.ones(n_points)
    roots = np.arange(n_points)
    last_merge_cost = np.zeros(n_points)
    cost_from_tip = np.empty(n_points)

    chain = np.zeros(n_points + 1, np.int64)
    chain_length = 0
    n_clusters = n_points
    while n_clusters > 1:
        if chain_length == 0:
            chain[0] = 0
            chain_length = 1
        tip = chain[chain_length - 1]
        _fill_merge_costs(centres, sizes, n_clusters, tip, cost_from_tip)
        nearest = np.argmin(cost_from_tip[:n_clusters])
        # A tie, up to rounding, goes to the previous link, or the chain could circle.
        if chain_length < 2 or cost_from_tip[nearest] < cost_from_tip[chain[chain_length - 2]] * (1 - 1e-12):
            chain[chain_length] = nearest
            chain_length += 1
            continue

        partner = chain[chain_length - 2]
        chain_length -= 2
        merge = n_points - n_clusters
        n_clusters -= 1
        low = min(tip, partner)
        high = max(tip, partner)
        # A merge never costs less than those within its parts, so that sorting by cost keeps merges in order.
        last_merge_cost[low] = max(cost_from_tip[partner], last_merge_cost[low], last_merge_cost[high])
        costs[merge] = last_merge_cost[low]
        kept[merge] = roots[low]
        absorbed[merge] = roots[high]

        # Column `low` takes the merged cluster, and the last cluster moves into column `high`.
        last = n_clusters
        for axis in range(n_axes):
            centres[axis, low] += (centres[axis, high] - centres[axis, low]) * sizes[high] / (sizes[low] + sizes[high])
            centres[axis, high] = centres[axis, last]
        sizes[low] += sizes[high]
        sizes[high] = sizes[last]
        roots[high] = roots[last]
        last_merge_cost[high] = last_merge_cost[last]
        for link in range(chain_length):
            if chain[link] == last:
                chain[link] = high
    return kept, absorbed, costs


@kernel
def _fill_merge_costs(centres: np.ndarray, sizes: np.ndarray, n_clusters: int, tip: int, costs: np.ndarray) -> None:
    """Fill `costs` with Ward's cost of merging the cluster `tip` with each of the others."""
    costs[:n_clusters] = 0
    for axis in range(len(centres)):
        coordinates = centres[axis]
        tip_coordinate = coordinates[tip]
        for other in range(n_clusters):
            costs[other] += (coordinates[other] - tip_coordinate) ** 2
    tip_size = sizes[tip]
    for other in range(n_clusters):
        costs[other] *= sizes[other] * tip_size / (sizes[other] + tip_size)
    costs[tip] = np.inf
