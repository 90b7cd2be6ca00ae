"""Running networks over a tile, with each cell's result equal to that of its own patch.

Without padding, a feature does not depend on where it lies in the patch. Such a branch is convolved
once over the tile, and each cell pools its own box of features. A padded branch goes patch by patch.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from xsoilcnn._kernel import kernel
from xsoilcnn.learners.cnn.network import Branch, Network, as_batch

# Large enough that the halo adds little, and small enough that features stay in the processor's cache.
PIECE_SHAPE = (128, 256)
CELLS_PER_BATCH = 1024
VALUES_PER_BATCH = 2**21


def predict_cells(networks: Sequence[Network], channels: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """(network, cell, target) for the `valid` cells of (y, x, channel), which includes the halo."""
    halo = networks[0].window // 2
    position = np.cumsum(valid).reshape(valid.shape) - 1
    positions, results = [], []
    for rows, columns in _pieces(valid):
        cells = np.argwhere(valid[rows, columns])
        with_halo = channels[rows.start : rows.stop + 2 * halo, columns.start : columns.stop + 2 * halo]
        piece = np.ascontiguousarray(with_halo)
        weights = [_pooling_weights(branch, piece) for branch in networks[0].each_branch()]
        results.append(torch.stack([_predict_piece(network, piece, weights, cells) for network in networks]))
        positions.append(position[rows, columns][valid[rows, columns]])
    return torch.cat(results, 1).numpy()[:, np.argsort(np.concatenate(positions))]


def _pieces(valid: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Split the tile evenly, and shrink each piece to the box round its valid cells."""
    down, across = (
        np.array_split(np.arange(size), -(-size // most)) for size, most in zip(valid.shape, PIECE_SHAPE, strict=True)
    )
    for rows in down:
        for columns in across:
            part = valid[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            if part.any():
                used_rows, used_columns = rows[part.any(axis=1)], columns[part.any(axis=0)]
                yield slice(used_rows[0], used_rows[-1] + 1), slice(used_columns[0], used_columns[-1] + 1)


def _pooling_weights(branch: Branch, piece: np.ndarray) -> np.ndarray | None:
    """The weights of a branch that averages over the piece's features. All seeds share them."""
    if branch.padded or not branch.averages:
        return None
    return branch.pooling_weights(as_batch(piece[None]))[0, 0].contiguous().numpy()


def _predict_piece(
    network: Network, piece: np.ndarray, weights: Sequence[np.ndarray | None], cells: np.ndarray
) -> Tensor:
    branches = network.each_branch()
    # Convolved over the whole piece; `cells + margin` is then the corner of a cell's box in either array.
    sources = [piece if branch.padded else _convolve(branch, piece) for branch in branches]
    results = []
    for start in range(0, len(cells), CELLS_PER_BATCH):
        batch = cells[start : start + CELLS_PER_BATCH]
        embeddings = [
            _embed(branch, source, weight, batch + (network.window - branch.window) // 2)
            for branch, source, weight in zip(branches, sources, weights, strict=True)
        ]
        results.append(network.fuse(embeddings))
    return torch.cat(results)


def _convolve(branch: Branch, piece: np.ndarray) -> np.ndarray:
    return branch.blocks(as_batch(piece[None]))[0].permute(1, 2, 0).contiguous().numpy()


def _embed(branch: Branch, source: np.ndarray, weights: np.ndarray | None, corners: np.ndarray) -> Tensor:
    if weights is not None:
        return branch.summarise(torch.from_numpy(_box_means(source, weights, corners, branch.side))[:, :, None, None])
    finish = branch if branch.padded else branch.summarise
    step = max(1, VALUES_PER_BATCH // (branch.side**2 * max(source.shape[2], 64)))
    boxes = (_boxes(source, corners[start : start + step], branch.side) for start in range(0, len(corners), step))
    return torch.cat([finish(as_batch(batch)) for batch in boxes])


@kernel
def _boxes(source: np.ndarray, corners: np.ndarray, side: int) -> np.ndarray:
    """The (n, y, x, channel) boxes of `source` that start at `corners`."""
    depth = source.shape[2]
    lines = source.reshape(source.shape[0], -1)
    boxes = np.empty((len(corners), side, side * depth), np.float32)
    for n in range(len(corners)):
        for y in range(side):
            line, box = lines[corners[n, 0] + y, corners[n, 1] * depth :], boxes[n, y]
            for i in range(side * depth):
                box[i] = line[i]
    return boxes.reshape(len(corners), side, side, depth)


@kernel
def _box_means(source: np.ndarray, weights: np.ndarray, corners: np.ndarray, side: int) -> np.ndarray:
    """The (n, channel) weighted means of the same boxes, for `corners` in row-major order.

    Neighbours share column sums. A running sum would be cheaper still, but one extreme cell would
    spoil its precision for the rest of the row, and the map would depend on its chunks.
    """
    depth = source.shape[2]
    means = np.zeros((len(corners), depth), np.float32)
    column_sums = np.empty((source.shape[1], depth), np.float32)
    summed_for_row = np.full(source.shape[1], -1)
    column_weights = np.empty(source.shape[1], np.float32)
    for n in range(len(corners)):
        top, mean, total = corners[n, 0], means[n], np.float32(0)
        for x in range(corners[n, 1], corners[n, 1] + side):
            column = column_sums[x]
            if summed_for_row[x] != top:
                summed_for_row[x] = top
                column[:], column_weights[x] = 0, 0
                for y in range(top, top + side):
                    cell, weight = source[y, x], weights[y, x]
                    column_weights[x] += weight
                    for c in range(depth):
                        column[c] += cell[c] * weight
            total += column_weights[x]
            for c in range(depth):
                mean[c] += column[c]
        for c in range(depth):
            mean[c] /= total
    return means
