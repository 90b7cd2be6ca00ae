"""Ward's hierarchical clustering in memory that grows with the points, not with their pairs."""

from collections.abc import Iterator, Sequence

import numpy as np

from xsoilcnn._kernel import kernel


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
