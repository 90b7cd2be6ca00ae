"""Running folded networks over a tile, in pieces that suit the cache. Each cell's result is that of its own patch."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xsoilcnn.learners._torch.layers import linear_work
from xsoilcnn.learners._torch.network import Branch, Network
from xsoilcnn.learners._torch.shared_features import Boxes, Maps, feature_maps, links, pooled, pooling_weights


class Sizes(NamedTuple):
    """Unpadded branches are convolved over a `piece`, and all else works on a `part` of it, in cells.

    `boxes` limits the values that a flattening branch gathers at once.
    """

    piece: tuple[int, int]
    part: tuple[int, int]
    boxes: int


ON_CPU = Sizes((128, 256), (32, 64), 2**22)
ON_GPU = Sizes((512, 512), (128, 256), 2**27)

Box = tuple[slice, slice]


def predict_cells(
    networks: Sequence[Network], channels: Tensor, valid: np.ndarray, means_at: Callable[[np.ndarray], Tensor | None]
) -> np.ndarray:
    """(network, cell, target) for the `valid` cells of (y, x, channel), which includes the halo.

    `means_at` gives the context's table for (cell, 2) rows and columns of `valid`.
    """
    sizes, window = ON_CPU if channels.is_cpu else ON_GPU, channels.shape[0] - len(valid) + 1
    position = np.cumsum(valid).reshape(valid.shape) - 1
    positions, results = [], []
    for piece in _split(valid, sizes.piece):
        own, by_network = valid[piece], []
        parts = list(_split(own, sizes.part))
        cells = [np.argwhere(own[part]) for part in parts]
        corners = [torch.from_numpy(some).to(channels.device) for some in cells]
        means = [means_at(some + _start(piece) + _start(part)) for part, some in zip(parts, cells, strict=True)]
        inputs = [
            _Inputs.of(branch, _with_halo(channels, piece, window), window, parts, corners)
            for branch in networks[0].each_branch()
        ]
        for network in networks:
            embeddings = [_embed(*pair, sizes.boxes) for pair in zip(network.each_branch(), inputs, strict=True)]
            by_network.append(torch.cat(list(map(network.fuse, zip(*embeddings, strict=True), means))))
        results.append(torch.stack(by_network))
        positions += [position[piece][part][own[part]] for part in parts]
    return torch.cat(results, 1).cpu().numpy()[:, np.argsort(np.concatenate(positions))]


def work_per_cell(network: Network) -> tuple[int, int]:
    """The multiply-adds and the activations that mapping a cell takes, were there no halo."""
    multiply_adds, activations = linear_work(network)
    if network.context is not None:
        activations += network.context.low.numel()
    for branch in network.each_branch():
        for depth, block in enumerate(branch.blocks, 1):
            n_out, n_in = next(block.parameters()).shape[:2]
            feeds = links(branch.window, depth).values() if branch.padded else [()] * 3
            multiply_adds += len(feeds) ** 2 * n_in * n_out
            activations += n_out * max(1, sum(map(len, feeds)) ** 2 // 2)
        activations += n_out * (1 if branch.averages else branch.side**2)
    return multiply_adds, activations


class _Inputs(NamedTuple):
    """Cells that a branch convolves at once, its pooling weights there, and each part's corners. Seeds share them."""

    cells: Tensor
    weights: tuple[Maps, Tensor] | None
    corners: list[Tensor]

    @classmethod
    def of(cls, branch: Branch, piece: Tensor, window: int, parts: list[Box], corners: list[Tensor]) -> list["_Inputs"]:
        margin, pairs = (window - branch.window) // 2, zip(parts, corners, strict=True)
        cells = branch.capped(piece[margin : piece.shape[0] - margin, margin : piece.shape[1] - margin])
        if branch.padded:
            # Its many maps would not fit the cache for a whole piece.
            shares = [(_with_halo(cells, part, branch.window), [own]) for part, own in pairs]
        else:
            shares = [(cells, [own + own.new_tensor(_start(part)) for part, own in pairs])]
        pools = branch.averages and branch.side > 1
        return [cls(some.contiguous(), pooling_weights(branch, some) if pools else None, own) for some, own in shares]


def _embed(branch: Branch, inputs: list[_Inputs], most_values: int) -> Iterator[Tensor]:
    """The embeddings of each part in turn."""
    for cells, weights, corners in inputs:
        maps = feature_maps(branch, cells)
        boxes = Boxes(pooled(maps, *weights) if weights else maps)
        for own in corners:
            embedded = [branch.summarise(boxes.at(some)) for some in own.split(max(1, most_values // boxes.size))]
            yield torch.cat(embedded) if len(embedded) > 1 else embedded[0]


def _start(box: Box) -> tuple[int, int]:
    return box[0].start, box[1].start


def _with_halo(cells: Tensor, box: Box, window: int) -> Tensor:
    return cells[box[0].start : box[0].stop + window - 1, box[1].start : box[1].stop + window - 1]


def _split(valid: np.ndarray, most: tuple[int, int]) -> Iterator[Box]:
    """Split evenly, and shrink each share to the box round its valid cells."""
    down, across = (
        np.array_split(np.arange(size), math.ceil(size / limit)) for size, limit in zip(valid.shape, most, strict=True)
    )
    for rows in down:
        for columns in across:
            share = valid[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            if share.any():
                used_rows, used_columns = rows[share.any(axis=1)].tolist(), columns[share.any(axis=0)].tolist()
                yield slice(used_rows[0], used_rows[-1] + 1), slice(used_columns[0], used_columns[-1] + 1)
