"""A branch's features for all the patches in a rectangle of cells, computed once where the patches overlap.

Without padding this is simple. A feature depends only on the cells around it, so one convolution of the rectangle gives
one feature map, and each patch's features are a square of that map.

With padding, a feature near the edge of its patch also sees zeros, so the same cell has different features in different
patches. But after `depth` blocks, all that matters is its distance to each edge, up to `depth`. So a side of the patch
falls into at most ``2 * depth + 1`` *segments*, within which positions are alike. For a window of 9::

    position    0   1   2   3   4   5   6   7   8
    depth 1    [0] [1 ......................7] [8]
    depth 2    [0] [1] [2 ..............6] [7] [8]

Each pair of a row segment and a column segment has one feature map, which all patches share. That makes 25 maps at
depth 2, however wide the window. An unpadded branch is the case of a single segment.

A patch is known by its *corner*, the (row, column) of its top left cell in the rectangle. If there are (n_down,
n_across) patches, the map for the segments (rows, columns) has shape::

    (n_down + len(rows) - 1, n_across + len(columns) - 1, n_features)

Its element ``[r + i, c + j]`` is the feature at position ``(rows[i], columns[j])`` of the patch with corner (r, c).
"""

from collections import defaultdict
from functools import cache
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from xsoilcnn._core.tensors import convolve
from xsoilcnn.learners._torch.folding import FoldedBlock
from xsoilcnn.learners._torch.network import Branch, concatenate, gap_discount, missing_share

# One map for each pair of a row segment and a column segment.
FeatureMaps = dict[tuple[range, range], Tensor]
# For each (input segment, tap) along one side, the (output segment, offset) pairs that it contributes to.
TapRoutes = dict[tuple[range, int], list[tuple[range, int]]]


def segments(window: int, depth: int, is_padded: bool) -> list[range]:
    """Split a side of the patch into the runs of positions that are alike after `depth` blocks.

    >>> segments(9, 2, is_padded=True)
    [range(0, 1), range(1, 2), range(2, 7), range(7, 8), range(8, 9)]
    >>> segments(9, 2, is_padded=False)
    [range(2, 7)]
    """
    interior = range(depth, window - depth)
    if not is_padded:
        return [interior]
    runs = []
    for position in range(window):
        if position not in interior:
            runs.append(range(position, position + 1))
        elif position == interior.start:
            runs.append(interior)
    return runs


@cache
def tap_routes(window: int, depth: int) -> TapRoutes:
    """Work out, along one side of a padded patch, which input segment each tap of block number `depth` reads.

    Tap 0, 1 or 2 of the output at position p reads the input at ``p + tap - 1``. The offset is where the output
    segment's first position reads, counted from the start of the input segment. A tap that reads padding has no route.
    """
    input_segments = segments(window, depth - 1, is_padded=True)
    output_segments = segments(window, depth, is_padded=True)
    routes = defaultdict(list)
    for input_segment, output_segment, tap in product(input_segments, output_segments, range(3)):
        position_read = output_segment.start + tap - 1
        if position_read in input_segment:
            offset = position_read - input_segment.start
            routes[input_segment, tap].append((output_segment, offset))
    return dict(routes)


def feature_maps(branch: Branch, cells: Tensor) -> FeatureMaps:
    """Run a folded branch's blocks over `cells` of shape (n_rows, n_columns, n_channels), which include the halo."""
    whole_side = range(branch.window)
    maps = {(whole_side, whole_side): cells}
    n_patches = _count_patches(branch, cells)
    for depth, block in enumerate(branch.blocks, start=1):
        assert isinstance(block, FoldedBlock)
        if branch.is_padded:
            maps = _convolve_padded(block, maps, tap_routes(branch.window, depth), n_patches)
        else:
            (interior,) = segments(branch.window, depth, is_padded=False)
            (only_map,) = maps.values()
            maps = {(interior, interior): block.convolve(only_map)}
        maps = {key: branch.clip(F.silu(sums, inplace=True)) for key, sums in maps.items()}
    return maps


def _convolve_padded(
    block: FoldedBlock, maps: FeatureMaps, routes: TapRoutes, n_patches: tuple[int, int]
) -> FeatureMaps:
    """Multiply each input map by each tap once, and add the product to every output map that needs it."""
    n_down, n_across = n_patches
    sums: FeatureMaps = {}
    for (input_rows, row_tap), (input_columns, column_tap) in product(routes, repeat=2):
        tap_product = convolve(maps[input_rows, input_columns], block.taps[row_tap, column_tap])
        row_routes = routes[input_rows, row_tap]
        column_routes = routes[input_columns, column_tap]
        for (rows, top), (columns, left) in product(row_routes, column_routes):
            height = n_down + len(rows) - 1
            width = n_across + len(columns) - 1
            term = tap_product[top : top + height, left : left + width]
            if (rows, columns) in sums:
                sums[rows, columns] += term
            else:
                sums[rows, columns] = term + block.bias
    return sums


def pooling_weights(branch: Branch, cells: Tensor) -> tuple[FeatureMaps, Tensor]:
    """Compute `Branch.pooling_weights` for all patches. They depend only on the gaps, so all seeds share them.

    Returns
    -------
    weights : dict of Tensor
        Laid out as the last block's feature maps, with one channel.
    total : Tensor of shape (n_down, n_across, 1)
        Their sum over each patch.
    """
    radius = len(branch.blocks)
    field_area = (2 * radius + 1) ** 2
    n_down, n_across = _count_patches(branch, cells)
    missing = missing_share(cells, channel_axis=-1)
    weights = {}
    for rows, columns in product(segments(branch.window, radius, branch.is_padded), repeat=2):
        field_rows = _receptive_field(rows.start, radius, branch.window)
        field_columns = _receptive_field(columns.start, radius, branch.window)
        # The field moves by one cell for each further element of the map.
        map_height = n_down + len(rows) - 1
        map_width = n_across + len(columns) - 1
        missing_in_fields = missing[
            field_rows.start : field_rows.stop + map_height - 1,
            field_columns.start : field_columns.stop + map_width - 1,
        ]
        weights[rows, columns] = gap_discount(
            _box_sums(missing_in_fields, len(field_rows), len(field_columns)) / field_area
        )
    total = sum(_box_sums(weight, len(rows), len(columns)) for (rows, columns), weight in weights.items())
    assert isinstance(total, Tensor)
    return {key: weight.to(cells.dtype) for key, weight in weights.items()}, total.to(cells.dtype)


def average_features(maps: FeatureMaps, weights: FeatureMaps, total_weight: Tensor) -> FeatureMaps:
    """Take each patch's weighted mean of features. This overwrites `maps`.

    The result is one map of shape (n_down, n_across, n_features), as if each patch had a single position.
    """
    # A patch covers a box of each map. Maps with boxes of the same size are added first, which saves box sums.
    weighted_by_size: dict[tuple[int, int], Tensor] = {}
    for (rows, columns), features in maps.items():
        size = (len(rows), len(columns))
        if size in weighted_by_size:
            weighted_by_size[size].addcmul_(features, weights[rows, columns])
        else:
            weighted_by_size[size] = features.mul_(weights[rows, columns])
    patch_sums = [_box_sums(features, *size) for size, features in weighted_by_size.items()]
    total = patch_sums[0]
    for patch_sum in patch_sums[1:]:
        total += patch_sum
    return {(range(1), range(1)): total.div_(total_weight)}


class PatchFeatures:
    """Gathers the features of single patches from the shared maps.

    All maps are flattened into one table with a row for each element. Position (i, j) of the patch with corner (r, c)
    is then at row ``starts[i, j] + widths[i, j] * r + c``, where `starts` holds the rows of the patch at (0, 0), and
    `widths` the width of each position's map.

    Attributes
    ----------
    n_values_per_patch : int
        The number of positions times the number of features.
    """

    def __init__(self, maps: FeatureMaps) -> None:
        first_position = min(rows.start for rows, _ in maps)
        end_position = max(rows.stop for rows, _ in maps)
        self._table = concatenate([features.flatten(0, 1) for features in maps.values()])
        self.n_values_per_patch = (end_position - first_position) ** 2 * self._table.shape[1]

        starts, widths = torch.zeros((2, end_position, end_position), dtype=torch.int64)
        map_start = 0
        for (rows, columns), features in maps.items():
            height, width = features.shape[:2]
            positions = (slice(rows.start, rows.stop), slice(columns.start, columns.stop))
            starts[positions] = map_start + width * torch.arange(len(rows))[:, None] + torch.arange(len(columns))
            widths[positions] = width
            map_start += height * width
        self._starts = starts[first_position:, first_position:].to(self._table.device)
        self._widths = widths[first_position:, first_position:].to(self._table.device)

    def gather(self, corners: Tensor) -> Tensor:
        """Return features of shape (n_patches, n_features, side, side) for `corners` of shape (n_patches, 2)."""
        table_rows = self._starts + self._widths * corners[:, 0, None, None] + corners[:, 1, None, None]
        features = self._table.index_select(0, table_rows.flatten())
        return features.unflatten(0, table_rows.shape).permute(0, 3, 1, 2)


def _count_patches(branch: Branch, cells: Tensor) -> tuple[int, int]:
    """Count the branch's patches that fit down and across `cells`."""
    return cells.shape[0] - branch.window + 1, cells.shape[1] - branch.window + 1


def _receptive_field(position: int, radius: int, window: int) -> range:
    """Return the positions along a side of the patch that the feature at `position` depends on."""
    return range(max(0, position - radius), min(window, position + radius + 1))


def _box_sums(cells: Tensor, height: int, width: int) -> Tensor:
    """Sum each channel of (n_rows, n_columns, n_channels) over every box of this size that fits.

    A running sum would be cheaper, but one extreme cell would spoil its precision for the rest of the row.
    """
    n_channels = cells.shape[2]
    for kernel_shape in [(height, 1), (1, width)]:
        if kernel_shape != (1, 1):
            cells = convolve(cells, cells.new_ones(n_channels, 1, *kernel_shape), groups=n_channels)
    return cells
