"""Trained networks, ready to predict patches and tiles."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from xsoilcnn.learners.cnn.dense import predict_cells
from xsoilcnn.learners.cnn.folding import fold
from xsoilcnn.learners.cnn.network import Network, as_batch
from xsoilcnn.learners.cnn.threads import single_threaded
from xsoilcnn.learners.protocol import Engine, Member, Patches, Tile

if TYPE_CHECKING:
    from xsoilcnn.learners.cnn.config import CNN

CELLS_PER_BATCH = 2**15


class NetworkEngine(Engine):
    def __init__(self, config: "CNN", members: Sequence[Member], n_channels: int, n_targets: int) -> None:
        with single_threaded():
            self._networks = [Network(config, n_channels, n_targets).load_arrays(m.arrays).eval() for m in members]

    @cached_property
    def _folded(self) -> list[Network]:
        return [fold(network) for network in self._networks]

    def predict_patches(self, patches: Patches) -> np.ndarray:
        with single_threaded():
            return predict_rows(self._networks, patches, np.arange(len(patches))).numpy()

    def predict_tile(self, tile: Tile) -> np.ndarray:
        with single_threaded(), torch.inference_mode():
            return predict_cells(self._folded, tile.channels, tile.valid)


def predict_rows(networks: Sequence[Network], patches: Patches, rows: np.ndarray) -> Tensor:
    """(network, row, target) for some `rows` of `patches`."""
    window = networks[0].window
    step = max(1, CELLS_PER_BATCH // window**2)
    with torch.inference_mode():
        batches = (as_batch(patches.take(rows[start : start + step], window)) for start in range(0, len(rows), step))
        return torch.cat([torch.stack([network(batch) for network in networks]) for batch in batches], 1)
