"""Starting partitions, from model-based agglomeration (Fraley 1998) on half-sphered data."""

import math
from collections.abc import Iterable

import numpy as np

from xsoilcnn._core.compute import kernel


def starting_partitions(rows: np.ndarray, counts: Iterable[int], sphering: float = 0.5) -> dict[int, np.ndarray]:
    """For each count that the distinct `rows` allow, each row's cluster, numbered from 0.

    `sphering` is the power of the singular values that the principal axes are divided by. One feature is cut at its
    quantiles instead or, for a `sphering` of 1, into bins of equal width.
    """
    distinct, of_row, sizes = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    counts = sorted((count for count in counts if count <= len(distinct)), reverse=True)
    if rows.shape[1] == 1 or max(counts, default=1) == 1:
        return {count: _bins(distinct[:, 0], sizes, count, sphering == 1)[of_row] for count in counts}
    spread = np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0, ddof=1), np.inf)
    centre = rows.mean(axis=0)
    _, singular, axes = np.linalg.svd((rows - centre) / spread, full_matrices=False)
    real = singular > 1e-6 * singular[0]
    points = (distinct - centre) / spread @ axes[real].T / singular[real] ** sphering
    n, d = points.shape
    prior = sizes @ (points**2).sum(axis=1) / (len(rows) * d)
    merges = np.empty((n - 1, 2), np.int64)
    _agglomerate(points, sizes.astype(np.float64), np.zeros((n, d, d)), prior, merges)
    partitions, root = {}, np.arange(n)
    for step, (kept, absorbed) in enumerate([*merges, (0, 0)]):
        if n - step in counts:
            partitions[n - step] = np.unique(root, return_inverse=True)[1][of_row]
        root[root == absorbed] = kept
    return partitions


def _bins(values: np.ndarray, sizes: np.ndarray, count: int, by_width: bool) -> np.ndarray:
    """Bins of about equal size or width for sorted distinct values. However many are tied, none is empty.

    From equal sizes alone, components of equal variance collapse onto the mode of skewed values.
    """
    ends, steps = np.cumsum(sizes), np.arange(1, count)
    if by_width:
        firsts = np.searchsorted(values, values[0] + steps * np.ptp(values) / count)
    else:
        firsts = np.searchsorted(ends, np.ceil(steps * (ends[-1] - 1) / count), side="right")
    firsts = np.maximum.accumulate((firsts - steps).clip(0, len(sizes) - count)) + steps
    return np.searchsorted(firsts, np.arange(len(sizes)), side="right")


@kernel
def _agglomerate(means: np.ndarray, sizes: np.ndarray, scatter: np.ndarray, prior: float, merges: np.ndarray) -> None:
    """Fill `merges` with the pairs that, in turn, least raise Σ n ln(det(W / n) + (tr W + prior) / n).

    A merge can bring its cluster nearer to others, so chains of nearest neighbours, as for Ward's, do not apply.
    """
    n, d = means.shape
    # Only pairs (a, b) with b < a are held.
    costs, work = np.empty((n, n)), np.empty((d, d))
    traces, terms, least, nearest = np.empty(n), np.empty(n), np.empty(n), np.empty(n, np.int64)
    for a in range(n):
        traces[a], terms[a], nearest[a] = 0.0, sizes[a] * math.log(prior / sizes[a]), -1
        for b in range(a):
            costs[a, b] = _joint_term(a, b, means, sizes, scatter, traces, prior, work) - terms[a] - terms[b]
    for step in range(n - 1):
        kept, lowest = 0, np.inf
        for a in range(n):
            if sizes[a] and nearest[a] < 0:
                least[a], nearest[a] = np.inf, a
                for b in range(a):
                    if costs[a, b] < least[a] and sizes[b]:
                        least[a], nearest[a] = costs[a, b], b
            if sizes[a] and least[a] < lowest:
                kept, lowest = a, least[a]
        gone = nearest[kept]
        merges[step, 0], merges[step, 1] = kept, gone
        size = sizes[kept] + sizes[gone]
        weight = sizes[kept] * sizes[gone] / size
        for i in range(d):
            gap = means[gone, i] - means[kept, i]
            traces[kept] += weight * gap**2
            for j in range(i + 1):
                scatter[kept, i, j] += scatter[gone, i, j] + weight * gap * (means[gone, j] - means[kept, j])
        for i in range(d):
            means[kept, i] += (means[gone, i] - means[kept, i]) * sizes[gone] / size
        traces[kept] += traces[gone]
        terms[kept] += terms[gone] + lowest
        sizes[kept], sizes[gone], nearest[kept] = size, 0.0, -1
        for other in range(n):
            if other == kept or not sizes[other]:
                continue
            cost = _joint_term(kept, other, means, sizes, scatter, traces, prior, work) - terms[kept] - terms[other]
            costs[max(kept, other), min(kept, other)] = cost
            if other > kept and cost < least[other]:
                least[other], nearest[other] = cost, kept
            elif nearest[other] == kept or nearest[other] == gone:
                nearest[other] = -1


@kernel
def _joint_term(
    a: int,
    b: int,
    means: np.ndarray,
    sizes: np.ndarray,
    scatter: np.ndarray,
    traces: np.ndarray,
    prior: float,
    work: np.ndarray,
) -> float:
    d, size = means.shape[1], sizes[a] + sizes[b]
    weight, trace = sizes[a] * sizes[b] / size, traces[a] + traces[b]
    for i in range(d):
        trace += weight * (means[a, i] - means[b, i]) ** 2
    bulk, determinant = (trace + prior) / size, 0.0
    # The determinant is at most that of a sphere with the same trace, which with many features is lost in rounding.
    if size > d and (trace / size / d) ** d > 1e-13 * bulk:
        determinant = 1.0
        for i in range(d):
            gap = weight * (means[a, i] - means[b, i])
            for j in range(i + 1):
                rest = scatter[a, i, j] + scatter[b, i, j] + gap * (means[a, j] - means[b, j])
                for m in range(j):
                    rest -= work[i, m] * work[m, j]
                work[j, i] = rest
                work[i, j] = rest if i == j else rest / work[j, j]
            determinant *= work[i, i] / size
            if not determinant > 0:
                determinant = 0.0
                break
    return size * math.log(determinant + bulk)
