"""Growing and evaluating regression trees, as flat arrays.

Best splits are exact, as scikit-learn's are. Each feature is sorted once for the whole forest. A node then orders its
rows by setting their ranks in a bitmap and reading the bits back, instead of sorting.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from xsoilcnn._core.compute import kernel

# This many rows walk down a tree together.
ROWS_PER_BLOCK = 256
# Multiplying a single bit by a de Bruijn number leaves a different pattern in the top six bits for each position.
DE_BRUIJN = 0x03F79D71B4CB0A89
BIT_OF_PATTERN = np.argsort([(DE_BRUIJN << bit) % 2**64 >> 58 for bit in range(64)]).astype(np.uint64)
# The gain of a feature that is constant in a node.
CONSTANT_FEATURE = -1.0


class Trees(NamedTuple):
    """The nodes of several trees. `roots` has an entry for each tree, and the other arrays one for each node.

    A row goes to the node `left` or, if its `feature` is above the `threshold`, to the node after that one. A leaf is
    its own `left`, with an infinite threshold, and predicts its `value`.
    """

    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    value: np.ndarray

    def check(self, n_features: int) -> None:
        """Refuse arrays that do not make trees. They may come from a file, and the kernel checks no index."""
        if not self._is_valid(n_features):
            raise ValueError("The forest's arrays do not fit together. Save the model again.")

    def _is_valid(self, n_features: int) -> bool:
        if any(indices.dtype != np.uint32 for indices in (self.roots, self.feature, self.left)):
            return False
        if any(values.shape != self.value.shape for values in (self.feature, self.threshold, self.left)):
            return False
        n_nodes = len(self.value)
        if self.roots.max() >= n_nodes or self.feature.max() >= n_features:
            return False
        nodes = np.arange(n_nodes)
        is_leaf = (self.left == nodes) & (self.threshold == np.inf)
        has_later_children = (self.left > nodes) & (self.left < n_nodes - 1)
        return bool((is_leaf | has_later_children).all())

    @property
    def steps_per_row(self) -> float:
        """About how many nodes a row passes, over all trees."""
        nodes_per_tree = len(self.value) / len(self.roots)
        return len(self.roots) * float(np.log2(nodes_per_tree + 1))

    def predict(self, table: np.ndarray) -> np.ndarray:
        """Return the mean of the trees' predictions for a float32 table of shape (n_samples, n_features)."""
        return _average_trees(table, *self)


def grow_trees(
    table: np.ndarray,
    values: np.ndarray,
    weights: Iterable[np.ndarray],
    n_candidates: int,
    min_leaf: int,
    rng: np.random.Generator,
    random_cuts: bool = False,
    gains: np.ndarray | None = None,
) -> Trees:
    """Grow a forest.

    Parameters
    ----------
    table : ndarray of shape (n_samples, n_features)
        The features.
    values : ndarray of shape (n_samples,)
        The values to predict.
    weights : iterable of ndarray of shape (n_samples,)
        For each tree, the weight of each row.
    n_candidates : int
        The number of random features that each split chooses from.
    min_leaf : int
        The fewest rows in a leaf.
    rng : Generator
        The source of the random features and cuts.
    random_cuts : bool
        Whether a feature offers a uniformly drawn cut, and not its best.
    gains : ndarray of shape (n_features,), optional
        Each feature's fall in squared error is added to this array.
    """
    columns = np.ascontiguousarray(table.T, np.float32)
    row_of_rank = np.argsort(columns, axis=1, kind="stable").astype(np.uint32)
    rank_of_row = np.argsort(row_of_rank, axis=1).astype(np.uint32)
    sorted_columns = np.take_along_axis(columns, row_of_rank, 1)
    values = values.astype(np.float64)
    if gains is None:
        gains = np.zeros(len(columns))

    trees = []
    for row_weights in weights:
        tree = _grow_tree(
            sorted_columns,
            row_of_rank,
            rank_of_row,
            values,
            row_weights.astype(np.float64),
            n_candidates,
            min_leaf,
            random_cuts,
            gains,
            rng,
        )
        trees.append(tree)

    feature, threshold, left, value = (np.concatenate(arrays) for arrays in zip(*trees, strict=True))
    n_nodes = [len(tree[0]) for tree in trees]
    roots = np.cumsum([0, *n_nodes[:-1]], dtype=np.uint32)
    return Trees(roots, feature, threshold, left + np.repeat(roots, n_nodes), value)


@kernel
def _grow_tree(
    sorted_columns: np.ndarray,
    row_of_rank: np.ndarray,
    rank_of_row: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    n_candidates: int,
    min_leaf: int,
    random_cuts: bool,
    gains: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Grow one tree breadth first, and return its `feature`, `threshold`, `left` and `value`.

    The first three arguments have the shape (n_features, n_samples).
    """
    all_rows = np.flatnonzero(weights).astype(np.uint32)
    max_nodes = 2 * len(all_rows)
    # Every node starts as a leaf.
    feature = np.zeros(max_nodes, np.uint32)
    left = np.arange(max_nodes).astype(np.uint32)
    threshold = np.full(max_nodes, np.inf, np.float32)
    value = np.empty(max_nodes, np.float32)
    # A node's rows are a slice of `all_rows`.
    starts = np.zeros(max_nodes, np.int64)
    ends = np.full(max_nodes, len(all_rows))

    # Scratch space that all nodes share.
    shuffled_features = np.arange(len(rank_of_row))
    residuals = np.empty(len(values))
    sorted_ranks = np.empty_like(all_rows)
    rank_bits = np.zeros(len(values) // 64 + 1, np.uint64)
    word_bits = np.zeros(len(values) // 4096 + 1, np.uint64)

    node = 0
    n_nodes = 1
    while node < n_nodes:
        rows = all_rows[starts[node] : ends[node]]
        total_weight = 0.0
        weighted_sum = 0.0
        values_differ = False
        for row in rows:
            total_weight += weights[row]
            weighted_sum += weights[row] * values[row]
            values_differ |= values[row] != values[rows[0]]
        mean = weighted_sum / total_weight
        value[node] = mean
        for row in rows:
            residuals[row] = weights[row] * (values[row] - mean)

        # Draw features without replacement, and go on past `n_candidates` while all of them were constant.
        best_gain = 0.0
        best_below = 0
        best_above = 0
        any_feature_varied = False
        can_split = values_differ and len(rows) >= 2 * min_leaf
        for n_drawn in range(len(shuffled_features) if can_split else 0):
            if n_drawn >= n_candidates and any_feature_varied:
                break
            pick = n_drawn + int(rng.random() * (len(shuffled_features) - n_drawn))
            candidate = shuffled_features[pick]
            shuffled_features[pick] = shuffled_features[n_drawn]
            shuffled_features[n_drawn] = candidate
            levels = sorted_columns[candidate]
            if random_cuts:
                gain, below, above = _random_cut(
                    levels, rank_of_row[candidate], rows, weights, residuals, total_weight, min_leaf, rng
                )
            else:
                _sort_ranks(rank_of_row[candidate], rows, rank_bits, word_bits, sorted_ranks)
                gain, below, above = _best_cut(
                    levels,
                    row_of_rank[candidate],
                    sorted_ranks[: len(rows)],
                    weights,
                    residuals,
                    total_weight,
                    min_leaf,
                )
            any_feature_varied |= gain >= 0
            if gain > best_gain:
                best_gain = gain
                best_below = below
                best_above = above
                feature[node] = candidate

        if best_gain > 0:
            gains[feature[node]] += best_gain * total_weight
            low = sorted_columns[feature[node], best_below]
            high = sorted_columns[feature[node], best_above]
            midpoint = np.float32((np.float64(low) + high) / 2)
            # Between neighbouring floats, the midpoint may round up to the higher one.
            threshold[node] = midpoint if midpoint < high else low
            left[node] = n_nodes
            # Move the rows that go left to the front of the slice.
            n_left = 0
            for i in range(len(rows)):
                row = rows[i]
                if rank_of_row[feature[node], row] <= best_below:
                    rows[i] = rows[n_left]
                    rows[n_left] = row
                    n_left += 1
            starts[n_nodes] = starts[node]
            ends[n_nodes] = starts[node] + n_left
            starts[n_nodes + 1] = starts[node] + n_left
            ends[n_nodes + 1] = ends[node]
            n_nodes += 2
        node += 1
    return feature[:n_nodes].copy(), threshold[:n_nodes].copy(), left[:n_nodes].copy(), value[:n_nodes].copy()


@kernel
def _best_cut(
    levels: np.ndarray,
    row_of_rank: np.ndarray,
    sorted_ranks: np.ndarray,
    weights: np.ndarray,
    residuals: np.ndarray,
    total_weight: float,
    min_leaf: int,
) -> tuple[float, int, int]:
    """Return the gain of one feature's best cut through a node, and the ranks below and above that cut.

    `levels` are the feature's sorted values, `sorted_ranks` are those of the node's rows, and `residuals` are weighted.
    """
    feature_varies = levels[sorted_ranks[0]] < levels[sorted_ranks[-1]]
    best_gain = 0.0 if feature_varies else CONSTANT_FEATURE
    below = 0
    above = 0
    weight_left = 0.0
    residual_left = 0.0
    for i in range(len(sorted_ranks) - min_leaf):
        rank = sorted_ranks[i]
        weight_left += weights[row_of_rank[rank]]
        residual_left += residuals[row_of_rank[rank]]
        # The fall in squared error is proportional to this square over this product.
        square = residual_left**2
        product = weight_left * (total_weight - weight_left)
        if square > best_gain * product and i + 1 >= min_leaf and levels[rank] < levels[sorted_ranks[i + 1]]:
            best_gain = square / product
            below = rank
            above = sorted_ranks[i + 1]
    return best_gain, below, above


@kernel
def _random_cut(
    levels: np.ndarray,
    rank_of_row: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    residuals: np.ndarray,
    total_weight: float,
    min_leaf: int,
    rng: np.random.Generator,
) -> tuple[float, int, int]:
    """Return the same as `_best_cut`, for one cut drawn between the lowest and the highest value of `rows`."""
    lowest = rank_of_row[rows[0]]
    highest = lowest
    for row in rows:
        lowest = min(lowest, rank_of_row[row])
        highest = max(highest, rank_of_row[row])
    if levels[lowest] == levels[highest]:
        return CONSTANT_FEATURE, 0, 0
    cut = levels[lowest] + rng.random() * (np.float64(levels[highest]) - levels[lowest])
    below = lowest + np.searchsorted(levels[lowest:highest], cut, side="right") - 1
    n_left = 0
    weight_left = 0.0
    residual_left = 0.0
    for row in rows:
        goes_left = rank_of_row[row] <= below
        n_left += goes_left
        weight_left += goes_left * weights[row]
        residual_left += goes_left * residuals[row]
    if min(n_left, len(rows) - n_left) < min_leaf:
        return 0.0, 0, 0
    return residual_left**2 / (weight_left * (total_weight - weight_left)), below, below + 1


@kernel
def _sort_ranks(
    rank_of_row: np.ndarray, rows: np.ndarray, rank_bits: np.ndarray, word_bits: np.ndarray, sorted_ranks: np.ndarray
) -> None:
    """Write the ranks of `rows` to `sorted_ranks` in rising order.

    `rank_bits` has a bit for each rank, and `word_bits` has one for each 64-bit word of `rank_bits`, so that empty
    words are skipped. Both start and end as zeros.
    """
    # The constants are unsigned, because numba would turn a mix of signed and unsigned into floats.
    bit = np.uint64(1)
    shift = np.uint64(6)
    mask = np.uint64(63)
    for row in rows:
        rank = np.uint64(rank_of_row[row])
        word = rank >> shift
        rank_bits[word] |= bit << (rank & mask)
        word_bits[word >> shift] |= bit << (word & mask)
    n_written = np.uint64(0)
    for group in range(len(word_bits)):
        words_left = word_bits[group]
        word_bits[group] = 0
        while words_left:
            word = (np.uint64(group) << shift) + _lowest_bit(words_left)
            words_left &= words_left - bit
            ranks_left = rank_bits[word]
            rank_bits[word] = 0
            while ranks_left:
                sorted_ranks[n_written] = (word << shift) + _lowest_bit(ranks_left)
                ranks_left &= ranks_left - bit
                n_written += np.uint64(1)


@kernel
def _lowest_bit(word: np.uint64) -> np.uint64:
    """Return the position of the lowest bit that is set."""
    isolated = word & (~word + np.uint64(1))
    return BIT_OF_PATTERN[(isolated * np.uint64(DE_BRUIJN)) >> np.uint64(58)]


@kernel
def _average_trees(
    table: np.ndarray,
    roots: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    left: np.ndarray,
    value: np.ndarray,
) -> np.ndarray:
    """Walk a block of rows down each tree level by level, so that their steps overlap and the code never branches."""
    totals = np.zeros(len(table))
    node_of_row = np.empty(ROWS_PER_BLOCK, np.uint32)
    walking_rows = np.empty(ROWS_PER_BLOCK, np.uint32)
    for start in range(0, len(table), ROWS_PER_BLOCK):
        block = table[start : start + ROWS_PER_BLOCK]
        block_totals = totals[start : start + ROWS_PER_BLOCK]
        for root in roots:
            for row in range(len(block)):
                node_of_row[row] = root
                walking_rows[row] = row
            n_walking = np.uint64(len(block))
            while n_walking:
                n_still_walking = np.uint64(0)
                for i in range(n_walking):
                    walker = walking_rows[i]
                    node = node_of_row[walker]
                    child = left[node] + np.uint32(block[walker, feature[node]] > threshold[node])
                    node_of_row[walker] = child
                    # A row at its leaf is not counted, so the next row overwrites it.
                    walking_rows[n_still_walking] = walker
                    n_still_walking += np.uint64(child != node)
                n_walking = n_still_walking
            for row in range(len(block)):
                block_totals[row] += value[node_of_row[row]]
    return (totals / len(roots)).astype(np.float32)
