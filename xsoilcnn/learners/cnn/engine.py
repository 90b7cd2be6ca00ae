"""Trained networks, ready to predict patches and tiles."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from xsoilcnn.learners.cnn.dense import predict_cells
from xsoilcnn.learners.cnn.folding import fold
from xsoilcnn.learners.cnn.network import Network, as_batch
from xsoilcnn.learners.neural.layers import restored
from xsoilcnn.learners.neural.threads import single_threaded
from xsoilcnn.learners.protocol import Engine, Member, Patches, Tile

if TYPE_CHECKING:
    from xsoilcnn.learners.cnn.config import CNN


class NetworkEngine(Engine):
    def __init__(self, config: "CNN", members: Sequence[Member], n_channels: int, n_targets: int) -> None:
        with single_threaded():
            self._networks = [restored(Network(config, n_channels, n_targets), member.arrays) for member in members]

    @cached_property
    def _folded(self) -> list[Network]:
        return [fold(network) for network in self._networks]

    def predict_patches(self, patches: Patches) -> np.ndarray:
        batches = map(as_batch, patches.batches(self._networks[0].window))
        with single_threaded(), torch.inference_mode():
            results = [torch.stack([network(batch) for network in self._networks]) for batch in batches]
            return torch.cat(results, 1).numpy()

    def predict_tile(self, tile: Tile) -> np.ndarray:
        with single_threaded(), torch.inference_mode():
            return predict_cells(self._folded, tile.channels, tile.valid)
