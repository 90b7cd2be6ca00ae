"""A branch's features for all the patches of a piece at once.

After b blocks, a feature depends on its cell and, if the branch pads, on its distance to each border of
the patch, up to b. So a side of the patch falls into at most 2b + 1 stretches of positions that are alike, and
each pair of stretches has one map of features that all patches share. Without padding there is only one.
"""

from collections import defaultdict
from functools import cache
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from xsoilcnn._core.tensors import convolve
from xsoilcnn.learners._torch.folding import FoldedBlock
from xsoilcnn.learners._torch.network import Branch, filled_share, gap_discount

# By (rows, columns) of the patch. Element [r + i, c + j] of a (y, x, channel) map belongs to position
# (rows[i], columns[j]) of the patch whose corner is cell (r, c).
Maps = dict[tuple[range, range], Tensor]


def stretches(window: int, depth: int, padded: bool) -> list[range]:
    """The runs of positions along a side that are alike after `depth` blocks.

    >>> stretches(9, 2, padded=True), stretches(9, 2, padded=False)
    ([range(0, 1), range(1, 2), range(2, 7), range(7, 8), range(8, 9)], [range(2, 7)])
    """
    inner = range(depth, window - depth)
    if not padded:
        return [inner]
    return [inner if p in inner else range(p, p + 1) for p in range(window) if p not in inner[1:]]


@cache
def links(window: int, depth: int) -> dict[tuple[range, int], list[tuple[range, int]]]:
    """Along a side of a padded patch: the (stretch, offset) of block `depth` that each (stretch, tap) before feeds."""
    found = defaultdict(list)
    for source, target, tap in product(stretches(window, depth - 1, True), stretches(window, depth, True), range(3)):
        if target.start + tap - 1 in source:
            found[source, tap].append((target, target.start + tap - 1 - source.start))
    return dict(found)


def feature_maps(branch: Branch, cells: Tensor) -> Maps:
    """Run the folded `branch`'s blocks over (y, x, channel) `cells`, which include its halo."""
    maps, shape = {(range(branch.window), range(branch.window)): cells}, _patches_in(branch, cells)
    for depth, block in enumerate(branch.blocks, 1):
        assert isinstance(block, FoldedBlock)
        if branch.padded:
            maps = _padded_block(block, maps, links(branch.window, depth), shape)
        else:
            (inner,), (source,) = stretches(branch.window, depth, False), maps.values()
            maps = {(inner, inner): block.convolve(source)}
        maps = {key: branch.capped(F.silu(sums, inplace=True)) for key, sums in maps.items()}
    return maps


def _padded_block(
    block: FoldedBlock, maps: Maps, feeds: dict[tuple[range, int], list[tuple[range, int]]], shape: tuple[int, int]
) -> Maps:
    """Multiply each map by each tap once, and add the product to every map that it feeds."""
    sums: Maps = {}
    for ((rows, dy), down), ((columns, dx), across) in product(feeds.items(), repeat=2):
        tapped = convolve(maps[rows, columns], block.taps[dy, dx])
        for (own_rows, top), (own_columns, left) in product(down, across):
            term = tapped[top : top + shape[0] + len(own_rows) - 1, left : left + shape[1] + len(own_columns) - 1]
            if (own_rows, own_columns) in sums:
                sums[own_rows, own_columns] += term
            else:
                sums[own_rows, own_columns] = term + block.bias
    return sums


def pooling_weights(branch: Branch, cells: Tensor) -> tuple[Maps, Tensor]:
    """`Branch.pooling_weights` for each map, and their sum over each patch. All seeds share them."""
    reach, (height, width) = len(branch.blocks), _patches_in(branch, cells)
    filled, weights = filled_share(cells, -1), {}
    for rows, columns in product(stretches(branch.window, reach, branch.padded), repeat=2):
        (top, bottom), (left, right) = (
            (max(0, own.start - reach), min(branch.window, own.start + reach + 1)) for own in (rows, columns)
        )
        seen = filled[top : bottom + height + len(rows) - 2, left : right + width + len(columns) - 2]
        weights[rows, columns] = gap_discount(_box_sums(seen, bottom - top, right - left) / (2 * reach + 1) ** 2)
    total = sum(_box_sums(weight, len(rows), len(columns)) for (rows, columns), weight in weights.items())
    assert isinstance(total, Tensor)
    return {key: weight.to(cells.dtype) for key, weight in weights.items()}, total.to(cells.dtype)


def pooled(maps: Maps, weights: Maps, total_weight: Tensor) -> Maps:
    """Each patch's weighted mean of features, as the map of a patch with one position. It overwrites `maps`."""
    by_size: dict[tuple[int, int], Tensor] = {}
    for (rows, columns), features in maps.items():
        if (size := (len(rows), len(columns))) in by_size:
            by_size[size].addcmul_(features, weights[rows, columns])
        else:
            by_size[size] = features.mul_(weights[rows, columns])
    total, *others = (_box_sums(features, *size) for size, features in by_size.items())
    for other in others:
        total += other
    return {(range(1), range(1)): total.div_(total_weight)}


class Boxes:
    """The features of single patches, `size` values each."""

    def __init__(self, maps: Maps) -> None:
        first, end = min(rows.start for rows, _ in maps), max(rows.stop for rows, _ in maps)
        lines = [features.flatten(0, 1) for features in maps.values()]
        self._table = torch.cat(lines) if len(lines) > 1 else lines[0]
        self.size = (end - first) ** 2 * self._table.shape[1]
        starts, widths = torch.zeros((2, end, end), dtype=torch.int64)
        start = 0
        for (rows, columns), features in maps.items():
            own, width = (slice(rows.start, rows.stop), slice(columns.start, columns.stop)), features.shape[1]
            starts[own], widths[own] = (
                start + width * torch.arange(len(rows))[:, None] + torch.arange(len(columns)),
                width,
            )
            start += len(features) * width
        self._starts, self._widths = (part[first:, first:].to(self._table.device) for part in (starts, widths))

    def at(self, corners: Tensor) -> Tensor:
        """(patch, channel, y, x) for the (patch, 2) `corners`."""
        lines = self._starts + self._widths * corners[:, 0, None, None] + corners[:, 1, None, None]
        return self._table.index_select(0, lines.flatten()).unflatten(0, lines.shape).permute(0, 3, 1, 2)


def _patches_in(branch: Branch, cells: Tensor) -> tuple[int, int]:
    return cells.shape[0] - branch.window + 1, cells.shape[1] - branch.window + 1


def _box_sums(cells: Tensor, height: int, width: int) -> Tensor:
    """A running sum would be cheaper, but one extreme cell would spoil its precision for the rest of the row."""
    depth = cells.shape[2]
    for kernel in [(height, 1), (1, width)]:
        if kernel != (1, 1):
            cells = convolve(cells, cells.new_ones(depth, 1, *kernel), groups=depth)
    return cells
