"""Growing and evaluating regression trees, as flat arrays.

Best splits are exact, as scikit-learn's are. Each feature is sorted once for the whole forest. A node then
orders its rows by setting their ranks in a bitmap and reading the bits back, instead of sorting.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from xsoilcnn._core.compute import kernel

ROWS_PER_BLOCK = 256
# Multiplying a single bit by a de Bruijn number leaves a different pattern on top for each position.
DE_BRUIJN = 0x03F79D71B4CB0A89
POSITION_OF = np.argsort([(DE_BRUIJN << bit) % 2**64 >> 58 for bit in range(64)]).astype(np.uint64)


class Trees(NamedTuple):
    """Nodes of several trees. A row goes to `left`, or to the node after it if above the `threshold`.

    A leaf is its own `left`, with an infinite threshold.
    """

    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    value: np.ndarray

    def check(self, n_features: int) -> None:
        """The kernel does not check its indices, and these may come from a file."""
        nodes, indices = np.arange(len(self.value)), (self.roots, self.feature, self.left)
        sound = all(part.dtype == np.uint32 for part in indices) and len({part.shape for part in self[1:]}) == 1
        sound = sound and self.roots.max() < len(nodes) and self.feature.max() < n_features
        if sound:
            leads_on = (self.left > nodes) & (self.left < len(nodes) - 1)
            sound = bool(np.where(self.left == nodes, self.threshold == np.inf, leads_on).all())
        if not sound:
            raise ValueError("The forest's arrays do not fit together. Save the model again.")

    @property
    def steps(self) -> float:
        """About how many nodes a row passes, over all trees."""
        return len(self.roots) * float(np.log2(len(self.value) / len(self.roots) + 1))

    def predict(self, table: np.ndarray) -> np.ndarray:
        """The mean over the trees, for float32 (row, feature)."""
        return _average(table, *self)


def grow_trees(
    table: np.ndarray,
    values: np.ndarray,
    weights: Iterable[np.ndarray],
    tried: int,
    min_leaf: int,
    rng: np.random.Generator,
    random_cuts: bool = False,
    gains: np.ndarray | None = None,
) -> Trees:
    """Grow a tree for each of the rows' `weights`, choosing each split among `tried` random features.

    A feature offers its best cut or, with `random_cuts`, a uniform draw. Each feature's fall in squared error
    is added to `gains`.
    """
    columns = np.ascontiguousarray(table.T, np.float32)
    order = np.argsort(columns, axis=1, kind="stable").astype(np.uint32)
    ranked = np.take_along_axis(columns, order, 1), order, np.argsort(order, axis=1).astype(np.uint32)
    values, gains = values.astype(np.float64), np.zeros(len(columns)) if gains is None else gains
    grown = [
        _grow(*ranked, values, own.astype(np.float64), tried, min_leaf, random_cuts, gains, rng) for own in weights
    ]
    feature, threshold, left, value = map(np.concatenate, zip(*grown, strict=True))
    sizes = [len(tree[0]) for tree in grown]
    roots = np.cumsum([0, *sizes[:-1]], dtype=np.uint32)
    return Trees(roots, feature, threshold, left + np.repeat(roots, sizes), value)


@kernel
def _grow(
    ascending: np.ndarray,
    order: np.ndarray,
    ranks: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    tried: int,
    min_leaf: int,
    random_cuts: bool,
    gains: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    rows = np.flatnonzero(weights).astype(np.uint32)
    most = 2 * len(rows)
    feature, left = np.zeros(most, np.uint32), np.arange(most).astype(np.uint32)
    threshold, value = np.full(most, np.inf, np.float32), np.empty(most, np.float32)
    starts, ends = np.zeros(most, np.int64), np.full(most, len(rows))
    candidates, excess, in_order = np.arange(len(ranks)), np.empty(len(values)), np.empty_like(rows)
    bits, words = np.zeros(len(values) // 64 + 1, np.uint64), np.zeros(len(values) // 4096 + 1, np.uint64)
    node, count = 0, 1
    while node < count:
        own = rows[starts[node] : ends[node]]
        weight, total, varies = 0.0, 0.0, False
        for row in own:
            weight, total = weight + weights[row], total + weights[row] * values[row]
            varies |= values[row] != values[own[0]]
        value[node] = mean = total / weight
        for row in own:
            excess[row] = weights[row] * (values[row] - mean)
        best, below, above, any_varied = 0.0, 0, 0, False
        for drawn in range(len(candidates) if varies and len(own) >= 2 * min_leaf else 0):
            if drawn >= tried and any_varied:
                break
            swap = drawn + int(rng.random() * (len(candidates) - drawn))
            f, candidates[swap] = candidates[swap], candidates[drawn]
            candidates[drawn] = f
            if random_cuts:
                gain, lower, upper = _random_cut(ascending[f], ranks[f], own, weights, excess, weight, min_leaf, rng)
            else:
                _order_ranks(ranks[f], own, bits, words, in_order)
                gain, lower, upper = _best_cut(
                    ascending[f], order[f], in_order[: len(own)], weights, excess, weight, min_leaf
                )
            any_varied |= gain >= 0
            if gain > best:
                best, feature[node], below, above = gain, f, lower, upper
        if best > 0:
            gains[feature[node]] += best * weight
            low, high = ascending[feature[node], below], ascending[feature[node], above]
            midpoint = np.float32((np.float64(low) + high) / 2)
            threshold[node], left[node], middle = midpoint if midpoint < high else low, count, 0
            for i in range(len(own)):
                if ranks[feature[node], own[i]] <= below:
                    own[middle], own[i], middle = own[i], own[middle], middle + 1
            starts[count], ends[count] = starts[node], starts[node] + middle
            starts[count + 1], ends[count + 1] = starts[node] + middle, ends[node]
            count += 2
        node += 1
    return feature[:count].copy(), threshold[:count].copy(), left[:count].copy(), value[:count].copy()


@kernel
def _best_cut(
    levels: np.ndarray,
    row_at: np.ndarray,
    in_order: np.ndarray,
    weights: np.ndarray,
    excess: np.ndarray,
    weight: float,
    min_leaf: int,
) -> tuple[float, int, int]:
    """The gain, which is −1 for a constant feature, and the ranks on either side of the cut."""
    best, below, above = 0.0 if levels[in_order[0]] < levels[in_order[-1]] else -1.0, 0, 0
    weight_left, excess_left = 0.0, 0.0
    for i in range(len(in_order) - min_leaf):
        rank = in_order[i]
        weight_left += weights[row_at[rank]]
        excess_left += excess[row_at[rank]]
        # The fall in squared error is proportional to this square over the product of the weights.
        square, product = excess_left**2, weight_left * (weight - weight_left)
        if square > best * product and i + 1 >= min_leaf and levels[rank] < levels[in_order[i + 1]]:
            best, below, above = square / product, rank, in_order[i + 1]
    return best, below, above


@kernel
def _random_cut(
    levels: np.ndarray,
    ranks: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    excess: np.ndarray,
    weight: float,
    min_leaf: int,
    rng: np.random.Generator,
) -> tuple[float, int, int]:
    """As `_best_cut`, for one cut between the least and the greatest value of `rows`."""
    least = greatest = ranks[rows[0]]
    for row in rows:
        least, greatest = min(least, ranks[row]), max(greatest, ranks[row])
    if levels[least] == levels[greatest]:
        return -1.0, 0, 0
    cut = levels[least] + rng.random() * (np.float64(levels[greatest]) - levels[least])
    below = least + np.searchsorted(levels[least:greatest], cut, side="right") - 1
    count, weight_left, excess_left = 0, 0.0, 0.0
    for row in rows:
        goes_left = ranks[row] <= below
        count += goes_left
        weight_left += goes_left * weights[row]
        excess_left += goes_left * excess[row]
    if min(count, len(rows) - count) < min_leaf:
        return 0.0, 0, 0
    return excess_left**2 / (weight_left * (weight - weight_left)), below, below + 1


@kernel
def _order_ranks(ranks: np.ndarray, rows: np.ndarray, bits: np.ndarray, words: np.ndarray, result: np.ndarray) -> None:
    """Write the `ranks` of `rows` in rising order. `words` marks the words of `bits` in use; both end as zeros."""
    one, six, low = np.uint64(1), np.uint64(6), np.uint64(63)
    for row in rows:
        rank = np.uint64(ranks[row])
        bits[rank >> six] |= one << (rank & low)
        words[rank >> (six + six)] |= one << ((rank >> six) & low)
    filled = np.uint64(0)
    for group in range(len(words)):
        used, words[group] = words[group], 0
        while used:
            word = (np.uint64(group) << six) + _lowest_bit(used)
            pending, bits[word], used = bits[word], 0, used & (used - one)
            while pending:
                result[filled] = (word << six) + _lowest_bit(pending)
                pending, filled = pending & (pending - one), filled + one


@kernel
def _lowest_bit(word: np.uint64) -> np.uint64:
    return POSITION_OF[((word & (~word + np.uint64(1))) * np.uint64(DE_BRUIJN)) >> np.uint64(58)]


@kernel
def _average(
    table: np.ndarray,
    roots: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    left: np.ndarray,
    value: np.ndarray,
) -> np.ndarray:
    """Walk a block of rows down each tree level by level, so that their steps overlap and none branches."""
    total = np.zeros(len(table))
    nodes, walking = np.empty(ROWS_PER_BLOCK, np.uint32), np.empty(ROWS_PER_BLOCK, np.uint32)
    for start in range(0, len(table), ROWS_PER_BLOCK):
        block, sums = table[start : start + ROWS_PER_BLOCK], total[start : start + ROWS_PER_BLOCK]
        for root in roots:
            for row in range(len(block)):
                nodes[row], walking[row] = root, row
            count = np.uint64(len(block))
            while count:
                still = np.uint64(0)
                for i in range(count):
                    own = walking[i]
                    node = nodes[own]
                    nodes[own] = child = left[node] + np.uint32(block[own, feature[node]] > threshold[node])
                    walking[still] = own
                    still += np.uint64(child != node)
                count = still
            for row in range(len(block)):
                sums[row] += value[nodes[row]]
    return (total / len(roots)).astype(np.float32)
