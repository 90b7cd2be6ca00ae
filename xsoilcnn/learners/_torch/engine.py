"""Trained networks, ready to predict patches and tiles."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from xsoilcnn._core.compute import Hardware
from xsoilcnn._core.tensors import dtype_on, torch_task
from xsoilcnn.learners._torch.dense import predict_cells
from xsoilcnn.learners._torch.folding import fold
from xsoilcnn.learners._torch.network import Network, as_batch
from xsoilcnn.learners._torch.training import Inputs, turn_randomly
from xsoilcnn.learners.architecture import Architecture
from xsoilcnn.learners.inputs import Patches, Tile, cell_means
from xsoilcnn.learners.protocol import Engine, Member


class NetworkEngine(Engine):
    def __init__(self, architecture: Architecture, members: Sequence[Member], n_channels: int, n_targets: int) -> None:
        self.architecture, self._members, self._sizes = architecture, members, (n_channels, n_targets)
        self._plain: dict[str, list[Network]] = {}
        self._folded: dict[Hardware, list[Network]] = {}

    def networks(self, device: str) -> list[Network]:
        if device not in self._plain:
            trained = (Network.trained(self.architecture, *self._sizes, member.arrays) for member in self._members)
            self._plain[device] = [network.to(device) for network in trained]
        return self._plain[device]

    def predict_patches(self, patches: Patches) -> np.ndarray:
        inputs, step = inputs_from(self.architecture, patches), patches.rows_per_batch(self.architecture.widest_branch)
        with torch_task(patches.device):
            networks = self.networks(patches.device)
            batches = (
                inputs(rows, None) for rows in np.split(np.arange(len(patches)), range(step, len(patches), step))
            )
            with torch.inference_mode():
                results = [torch.stack([network(*batch) for network in networks]) for batch in batches]
                return torch.cat(results, 1).cpu().numpy()

    def predict_tile(self, tile: Tile) -> np.ndarray:
        device, dtype, windows = tile.hardware.device, dtype_on(tile.hardware), self.architecture.context_windows

        def means_at(cells: np.ndarray) -> Tensor | None:
            return (
                torch.from_numpy(cell_means(tile.channels, cells, windows, tile.halo)).to(device) if windows else None
            )

        with torch_task(device):
            if tile.hardware not in self._folded:
                self._folded[tile.hardware] = [fold(network, dtype) for network in self.networks(device)]
            with torch.inference_mode():
                margin = tile.halo - self.architecture.widest_branch // 2
                inside = tile.channels[margin : len(tile.channels) - margin, margin : tile.channels.shape[1] - margin]
                channels = torch.from_numpy(inside).to(device, dtype)
                return predict_cells(self._folded[tile.hardware], channels, tile.valid, means_at)


def inputs_from(architecture: Architecture, patches: Patches) -> Inputs:
    means = patches.means(architecture.context_windows) if architecture.context_windows else None

    def inputs(rows: np.ndarray, rng: np.random.Generator | None) -> tuple[Tensor, ...]:
        cells = patches.take(rows, architecture.widest_branch)
        batch = as_batch(turn_randomly(cells, rng) if rng and architecture.augment else cells, patches.device)
        return (batch,) if means is None else (batch, torch.from_numpy(means[rows]).to(patches.device))

    return inputs
