"""The partitions that EM starts from, found by model-based agglomeration (Fraley 1998) on partly sphered data."""

import math
from collections.abc import Iterable

import numpy as np

from xsoilcnn._core.compute import kernel

# A principal axis whose singular value is below this share of the largest holds only rounding error.
MIN_SINGULAR_SHARE = 1e-6
# In place of a cluster's nearest neighbour, when that must be searched for again.
UNKNOWN = -1


def starting_partitions(
    rows: np.ndarray, component_counts: Iterable[int], sphering: float = 0.5
) -> dict[int, np.ndarray]:
    """Partition the rows into each of several numbers of clusters.

    Parameters
    ----------
    rows : ndarray of shape (n_rows, n_features)
    component_counts : iterable of int
        The numbers of clusters. Those above the number of distinct rows are left out.
    sphering : float
        The power of the singular values that the principal axes are divided by. One feature is cut at its quantiles
        instead or, for a `sphering` of 1, into bins of equal width.

    Returns
    -------
    dict
        For each number of clusters, largest first, each row's cluster, numbered from 0.
    """
    distinct, distinct_of_row, n_repeats = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    counts = sorted((count for count in component_counts if count <= len(distinct)), reverse=True)
    if rows.shape[1] == 1 or max(counts, default=1) == 1:
        by_width = sphering == 1
        labels = {count: _cut_into_bins(distinct[:, 0], n_repeats, count, by_width) for count in counts}
    else:
        labels = _cut_hierarchy(_sphere(distinct, rows, sphering), n_repeats, counts)
    return {count: distinct_labels[distinct_of_row] for count, distinct_labels in labels.items()}


def _cut_into_bins(values: np.ndarray, n_repeats: np.ndarray, n_bins: int, by_width: bool) -> np.ndarray:
    """Return the bin of each of the sorted, distinct `values`. However many rows are tied, no bin is empty.

    The bins have about equal widths, or else about equal numbers of rows. From the second kind alone, components of
    equal variance collapse onto the mode of skewed values.
    """
    cuts = np.arange(1, n_bins)
    if by_width:
        bin_starts = np.searchsorted(values, values[0] + cuts * np.ptp(values) / n_bins)
    else:
        n_rows_so_far = np.cumsum(n_repeats)
        quantile_rows = np.ceil(cuts * (n_rows_so_far[-1] - 1) / n_bins)
        bin_starts = np.searchsorted(n_rows_so_far, quantile_rows, side="right")
    # Move the starts apart until each bin has a value.
    n_spare_before = (bin_starts - cuts).clip(0, len(values) - n_bins)
    bin_starts = np.maximum.accumulate(n_spare_before) + cuts
    return np.searchsorted(bin_starts, np.arange(len(values)), side="right")


def _sphere(points: np.ndarray, rows: np.ndarray, sphering: float) -> np.ndarray:
    """Project `points` on the principal axes of the standardised `rows`, and divide by singular value ** sphering."""
    # An infinite scale turns a constant feature into zeros.
    scale = np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0, ddof=1), np.inf)
    centre = rows.mean(axis=0)
    _, singular_values, axes = np.linalg.svd((rows - centre) / scale, full_matrices=False)
    is_kept = singular_values > MIN_SINGULAR_SHARE * singular_values[0]
    scores = (points - centre) / scale @ axes[is_kept].T
    return scores / singular_values[is_kept] ** sphering


def _cut_hierarchy(points: np.ndarray, n_repeats: np.ndarray, counts: list[int]) -> dict[int, np.ndarray]:
    """Merge the distinct `points` into a hierarchy, and return their clusters at each of the `counts`."""
    n_points, n_features = points.shape
    mean_square = n_repeats @ (points**2).sum(axis=1) / (n_repeats.sum() * n_features)
    merges = np.empty((n_points - 1, 2), np.int64)
    scatter = np.zeros((n_points, n_features, n_features))
    _agglomerate(points, n_repeats.astype(np.float64), scatter, mean_square, merges)

    labels = {}
    cluster_of_point = np.arange(n_points)
    for n_merges in range(n_points):
        if n_merges > 0:
            kept, absorbed = merges[n_merges - 1]
            cluster_of_point[cluster_of_point == absorbed] = kept
        n_clusters = n_points - n_merges
        if n_clusters in counts:
            _, labels[n_clusters] = np.unique(cluster_of_point, return_inverse=True)
    return labels


@kernel
def _agglomerate(means: np.ndarray, sizes: np.ndarray, scatter: np.ndarray, prior: float, merges: np.ndarray) -> None:
    """Fill `merges` with the (kept, absorbed) pairs of clusters that, in turn, least raise the criterion.

    The criterion is the sum over clusters of n ln(det(W / n) + (tr W + prior) / n), for a size n and a scatter matrix
    W. `means`, `sizes` and `scatter` describe the clusters, and are overwritten: an absorbed cluster gets the size 0.

    A merge can bring its cluster nearer to others, so chains of nearest neighbours, as for Ward's, do not apply.
    """
    n_points, n_features = means.shape
    scratch = np.empty((n_features, n_features))
    traces = np.empty(n_points)
    criteria = np.empty(n_points)
    # What merging a and b would add to the criterion. Only b < a is held, so a's nearest is among the earlier ones.
    costs = np.empty((n_points, n_points))
    nearest = np.empty(n_points, np.int64)
    nearest_cost = np.empty(n_points)
    for a in range(n_points):
        traces[a] = 0.0
        criteria[a] = sizes[a] * math.log(prior / sizes[a])
        nearest[a] = UNKNOWN
        for b in range(a):
            merged = _merged_criterion(a, b, means, sizes, scatter, traces, prior, scratch)
            costs[a, b] = merged - criteria[a] - criteria[b]

    for step in range(n_points - 1):
        kept = _find_cheapest(costs, sizes, nearest, nearest_cost)
        absorbed = nearest[kept]
        merges[step, 0] = kept
        merges[step, 1] = absorbed
        _merge(kept, absorbed, means, sizes, scatter, traces)
        criteria[kept] += criteria[absorbed] + nearest_cost[kept]
        nearest[kept] = UNKNOWN

        for other in range(n_points):
            if other == kept or sizes[other] == 0:
                continue
            merged = _merged_criterion(kept, other, means, sizes, scatter, traces, prior, scratch)
            cost = merged - criteria[kept] - criteria[other]
            costs[max(kept, other), min(kept, other)] = cost
            if other > kept and cost < nearest_cost[other]:
                nearest[other] = kept
                nearest_cost[other] = cost
            elif nearest[other] == kept or nearest[other] == absorbed:
                nearest[other] = UNKNOWN


@kernel
def _find_cheapest(costs: np.ndarray, sizes: np.ndarray, nearest: np.ndarray, nearest_cost: np.ndarray) -> int:
    """Fill in the unknown nearest neighbours, and return the cluster that is cheapest to merge with its nearest."""
    cheapest = 0
    lowest_cost = np.inf
    for a in range(len(sizes)):
        if sizes[a] == 0:
            continue
        if nearest[a] == UNKNOWN:
            nearest[a] = a
            nearest_cost[a] = np.inf
            for b in range(a):
                if costs[a, b] < nearest_cost[a] and sizes[b] != 0:
                    nearest[a] = b
                    nearest_cost[a] = costs[a, b]
        if nearest_cost[a] < lowest_cost:
            cheapest = a
            lowest_cost = nearest_cost[a]
    return cheapest


@kernel
def _merge(
    kept: int, absorbed: int, means: np.ndarray, sizes: np.ndarray, scatter: np.ndarray, traces: np.ndarray
) -> None:
    """Add the cluster `absorbed` to `kept`, and empty it. Only the lower triangle of the scatter is held."""
    n_features = means.shape[1]
    size = sizes[kept] + sizes[absorbed]
    weight = sizes[kept] * sizes[absorbed] / size
    for i in range(n_features):
        gap_i = means[absorbed, i] - means[kept, i]
        traces[kept] += weight * gap_i**2
        for j in range(i + 1):
            gap_j = means[absorbed, j] - means[kept, j]
            scatter[kept, i, j] += scatter[absorbed, i, j] + weight * gap_i * gap_j
    for i in range(n_features):
        means[kept, i] += (means[absorbed, i] - means[kept, i]) * sizes[absorbed] / size
    traces[kept] += traces[absorbed]
    sizes[kept] = size
    sizes[absorbed] = 0.0


@kernel
def _merged_criterion(
    a: int,
    b: int,
    means: np.ndarray,
    sizes: np.ndarray,
    scatter: np.ndarray,
    traces: np.ndarray,
    prior: float,
    scratch: np.ndarray,
) -> float:
    """Return the criterion of the cluster that `a` and `b` would make together."""
    n_features = means.shape[1]
    size = sizes[a] + sizes[b]
    weight = sizes[a] * sizes[b] / size
    trace = traces[a] + traces[b]
    for i in range(n_features):
        trace += weight * (means[a, i] - means[b, i]) ** 2
    trace_term = (trace + prior) / size

    determinant = 0.0
    # The determinant is at most that of a sphere with the same trace, which with many features is lost in rounding.
    if size > n_features and (trace / size / n_features) ** n_features > 1e-13 * trace_term:
        # It is the product of the pivots of an LDLᵀ factorisation.
        determinant = 1.0
        for i in range(n_features):
            weighted_gap = weight * (means[a, i] - means[b, i])
            for j in range(i + 1):
                remainder = scatter[a, i, j] + scatter[b, i, j] + weighted_gap * (means[a, j] - means[b, j])
                for m in range(j):
                    remainder -= scratch[i, m] * scratch[m, j]
                scratch[j, i] = remainder
                scratch[i, j] = remainder if i == j else remainder / scratch[j, j]
            determinant *= scratch[i, i] / size
            if not determinant > 0:
                determinant = 0.0
                break
    return size * math.log(determinant + trace_term)
