"""Trained networks, ready to predict patches and tiles."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from xsoilcnn._hardware import Hardware
from xsoilcnn._tensors import dtype_on, torch_task
from xsoilcnn.learners.cnn.dense import predict_cells
from xsoilcnn.learners.cnn.folding import fold
from xsoilcnn.learners.cnn.network import Network, as_batch
from xsoilcnn.learners.neural.layers import restored
from xsoilcnn.learners.protocol import Engine, Member, Patches, Tile

if TYPE_CHECKING:
    from xsoilcnn.learners.cnn.config import CNN


class NetworkEngine(Engine):
    def __init__(self, config: "CNN", members: Sequence[Member], n_channels: int, n_targets: int) -> None:
        self._build, self._members = partial(Network, config, n_channels, n_targets), members
        self._plain: dict[str, list[Network]] = {}
        self._folded: dict[Hardware, list[Network]] = {}

    def networks(self, device: str) -> list[Network]:
        if device not in self._plain:
            self._plain[device] = [restored(self._build(), member.arrays).to(device) for member in self._members]
        return self._plain[device]

    def predict_patches(self, patches: Patches) -> np.ndarray:
        with torch_task(patches.device):
            networks = self.networks(patches.device)
            batches = (as_batch(batch, patches.device) for batch in patches.batches(networks[0].window))
            with torch.inference_mode():
                results = [torch.stack([network(batch) for network in networks]) for batch in batches]
                return torch.cat(results, 1).cpu().numpy()

    def predict_tile(self, tile: Tile) -> np.ndarray:
        device, dtype = tile.hardware.device, dtype_on(tile.hardware)
        with torch_task(device):
            if tile.hardware not in self._folded:
                self._folded[tile.hardware] = [fold(network, dtype) for network in self.networks(device)]
            with torch.inference_mode():
                channels = torch.from_numpy(tile.channels).to(device, dtype)
                return predict_cells(self._folded[tile.hardware], channels, tile.valid)
