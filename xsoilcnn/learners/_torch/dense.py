"""Running folded networks over a tile, so that each cell gets the prediction for its own patch.

A whole tile's feature maps would not fit the processor's cache, so the tile is cut twice::

    tile -> pieces    An unpadded branch has one feature map, and convolves a piece at a time.
    piece -> parts    A padded branch has many maps, and convolves a part at a time. The embeddings, the gate and the
                      head also work on a part, and only on its valid cells.

Each piece and part shrinks to the box around its valid cells, and is skipped if it has none. What does not depend on
the weights (the cells, the pooling weights and the window means) is prepared once for a piece, and serves all seeds.

Cells are counted without the halo. So the patch of cell (r, c) has its corner at (r, c) of the array with the halo.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xsoilcnn.learners._torch.layers import count_linear_work
from xsoilcnn.learners._torch.network import Branch, Network, concatenate
from xsoilcnn.learners._torch.shared_features import (
    FeatureMaps,
    PatchFeatures,
    average_features,
    feature_maps,
    pooling_weights,
    tap_routes,
)

# The rows and the columns of a rectangle of cells.
Box = tuple[slice, slice]
# Returns the (n_cells, n_windows * n_channels) window means at (n_cells, 2) rows and columns of the tile, or None if
# the networks have no direct path.
MeansAt = Callable[[np.ndarray], Tensor | None]


class Sizes(NamedTuple):
    """The largest piece and part, in rows and columns, and the most feature values to gather for patches at once."""

    piece: tuple[int, int]
    part: tuple[int, int]
    max_gathered_values: int


ON_CPU = Sizes(piece=(128, 256), part=(32, 64), max_gathered_values=2**22)
ON_GPU = Sizes(piece=(512, 512), part=(128, 256), max_gathered_values=2**27)


class _BranchInput(NamedTuple):
    """A rectangle that a branch convolves at once.

    Attributes
    ----------
    cells : Tensor of shape (n_rows, n_columns, n_channels)
        With the branch's halo.
    pooling : tuple or None
        The result of `pooling_weights`, if the branch needs pooling.
    corners_by_part : list of Tensor of shape (n_valid_cells, 2)
        For each part in the rectangle, where the patches of its valid cells start in `cells`.
    """

    cells: Tensor
    pooling: tuple[FeatureMaps, Tensor] | None
    corners_by_part: list[Tensor]


def predict_cells(networks: Sequence[Network], channels: Tensor, valid: np.ndarray, means_at: MeansAt) -> np.ndarray:
    """Predict the valid cells of a tile.

    Parameters
    ----------
    networks : sequence of Network
        Folded networks of one architecture.
    channels : Tensor of shape (n_rows + window - 1, n_columns + window - 1, n_channels)
        The encoded tile, with the halo of the widest branch.
    valid : ndarray of shape (n_rows, n_columns)
        True for the cells to predict.
    means_at : callable
        Gives the direct path's input for some cells.

    Returns
    -------
    ndarray of shape (n_networks, n_valid_cells, n_targets)
        The cells are in row-major order.
    """
    sizes = ON_CPU if channels.is_cpu else ON_GPU
    window = channels.shape[0] - len(valid) + 1
    cell_numbers = np.cumsum(valid).reshape(valid.shape) - 1
    predictions = []
    predicted_numbers = []
    for piece in _split_into_boxes(valid, sizes.piece):
        valid_in_piece = valid[piece]
        parts = list(_split_into_boxes(valid_in_piece, sizes.part))
        cells_by_part = [np.argwhere(valid_in_piece[part]) for part in parts]
        corners_by_part = [torch.from_numpy(cells).to(channels.device) for cells in cells_by_part]
        means_by_part = [
            means_at(cells + _top_left(piece) + _top_left(part))
            for part, cells in zip(parts, cells_by_part, strict=True)
        ]
        inputs_by_branch = [
            _prepare_branch_inputs(branch, _slice_with_halo(channels, piece, window), window, parts, corners_by_part)
            for branch in networks[0].each_branch()
        ]
        predictions.append(
            torch.stack([_predict_piece(network, inputs_by_branch, means_by_part, sizes) for network in networks])
        )
        for part in parts:
            predicted_numbers.append(cell_numbers[piece][part][valid_in_piece[part]])
    # The cells were predicted part by part.
    row_major_order = np.argsort(np.concatenate(predicted_numbers))
    return torch.cat(predictions, 1).cpu().numpy()[:, row_major_order]


def _prepare_branch_inputs(
    branch: Branch, piece_cells: Tensor, window: int, parts: list[Box], corners_by_part: list[Tensor]
) -> list[_BranchInput]:
    """Cut a piece, which has the halo for `window`, into the rectangles that `branch` convolves."""
    margin = (window - branch.window) // 2
    height, width = piece_cells.shape[:2]
    cells = branch.clip(piece_cells[margin : height - margin, margin : width - margin])
    parts_and_corners = zip(parts, corners_by_part, strict=True)
    if branch.is_padded:
        rectangles = [(_slice_with_halo(cells, part, branch.window), [corners]) for part, corners in parts_and_corners]
    else:
        corners_in_piece = [corners + corners.new_tensor(_top_left(part)) for part, corners in parts_and_corners]
        rectangles = [(cells, corners_in_piece)]
    inputs = []
    for rectangle, corners_in_rectangle in rectangles:
        contiguous_cells = rectangle.contiguous()
        pooling = pooling_weights(branch, rectangle) if branch.needs_pooling else None
        inputs.append(_BranchInput(contiguous_cells, pooling, corners_in_rectangle))
    return inputs


def _predict_piece(
    network: Network, inputs_by_branch: list[list[_BranchInput]], means_by_part: list[Tensor | None], sizes: Sizes
) -> Tensor:
    """Return one network's predictions for a piece, part after part, with shape (n_valid_cells, n_targets)."""
    # These are generators, so each part goes through the head before the next is embedded.
    embeddings_by_branch = [
        _embed_parts(branch, inputs, sizes.max_gathered_values)
        for branch, inputs in zip(network.each_branch(), inputs_by_branch, strict=True)
    ]
    embeddings_by_part = zip(*embeddings_by_branch, strict=True)
    return torch.cat(list(map(network.fuse, embeddings_by_part, means_by_part)))


def _embed_parts(branch: Branch, inputs: list[_BranchInput], max_gathered_values: int) -> Iterator[Tensor]:
    """Yield the branch's embeddings for each part in turn, with shape (n_valid_cells, embedding_dim)."""
    for cells, pooling, corners_by_part in inputs:
        maps = feature_maps(branch, cells)
        features = PatchFeatures(maps if pooling is None else average_features(maps, *pooling))
        batch_size = max(1, max_gathered_values // features.n_values_per_patch)
        for corners in corners_by_part:
            embeddings = [branch.embed_features(features.gather(batch)) for batch in corners.split(batch_size)]
            yield concatenate(embeddings)


def _split_into_boxes(valid: np.ndarray, max_shape: tuple[int, int]) -> Iterator[Box]:
    """Split a mask evenly into boxes of at most `max_shape`, and shrink each around its valid cells, if it has any."""
    row_groups = _split_evenly(valid.shape[0], max_shape[0])
    column_groups = _split_evenly(valid.shape[1], max_shape[1])
    for rows, columns in product(row_groups, column_groups):
        valid_in_box = valid[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        if valid_in_box.any():
            used_rows = rows[valid_in_box.any(axis=1)].tolist()
            used_columns = columns[valid_in_box.any(axis=0)].tolist()
            yield slice(used_rows[0], used_rows[-1] + 1), slice(used_columns[0], used_columns[-1] + 1)


def _split_evenly(length: int, max_length: int) -> list[np.ndarray]:
    return np.array_split(np.arange(length), math.ceil(length / max_length))


def _top_left(box: Box) -> tuple[int, int]:
    rows, columns = box
    return rows.start, columns.start


def _slice_with_halo(cells: Tensor, box: Box, window: int) -> Tensor:
    """Return all that the patches of `box` cover, from `cells` that have the halo for `window`."""
    rows, columns = box
    return cells[rows.start : rows.stop + window - 1, columns.start : columns.stop + window - 1]


def work_per_cell(network: Network) -> tuple[int, int]:
    """Estimate the multiply-adds and the activations that mapping one cell takes, leaving out the halo."""
    n_multiply_adds, n_activations = count_linear_work(network)
    if network.context is not None:
        n_ramps = network.context.low.numel()
        n_activations += n_ramps
    for branch in network.each_branch():
        for depth, block in enumerate(branch.blocks, start=1):
            n_out, n_in = next(block.parameters()).shape[:2]
            if branch.is_padded:
                routes = tap_routes(branch.window, depth)
                n_tap_products = len(routes) ** 2
                n_terms = sum(len(outputs) for outputs in routes.values()) ** 2
                n_multiply_adds += n_tap_products * n_in * n_out
                # Adding a term to a map counts as half an activation.
                n_activations += n_out * max(1, n_terms // 2)
            else:
                n_multiply_adds += 9 * n_in * n_out
                n_activations += n_out
        n_gathered_positions = 1 if branch.averages else branch.side**2
        n_activations += n_out * n_gathered_positions
    return n_multiply_adds, n_activations
