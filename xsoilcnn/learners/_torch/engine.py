"""Prediction with the trained convolutional networks of all seeds, from NumPy arrays to NumPy arrays.

Patches go through the networks as `network` defines them. Tiles go through folded copies, which `dense` runs on all
cells at once. Both forms are built at their first use on a device, and then kept.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from xsoilcnn._core.compute import Hardware
from xsoilcnn._core.tensors import compute_dtype, torch_task
from xsoilcnn.learners._torch.dense import predict_cells
from xsoilcnn.learners._torch.folding import fold_network
from xsoilcnn.learners._torch.network import Network, as_batch
from xsoilcnn.learners._torch.training import BatchLoader, turn_randomly
from xsoilcnn.learners.architecture import Architecture
from xsoilcnn.learners.inputs import Patches, Tile, cell_means
from xsoilcnn.learners.protocol import Engine, Member


class NetworkEngine(Engine):
    """The engine of a `CNN`, with one network for each member."""

    def __init__(self, architecture: Architecture, members: Sequence[Member], n_channels: int, n_targets: int) -> None:
        self.architecture = architecture
        self._members = members
        self._n_channels = n_channels
        self._n_targets = n_targets
        self._networks_by_device: dict[str, list[Network]] = {}
        self._folded_by_hardware: dict[Hardware, list[Network]] = {}

    def predict_patches(self, patches: Patches) -> np.ndarray:
        """Return predictions of shape (n_members, n_samples, n_targets)."""
        load_batch = make_batch_loader(self.architecture, patches)
        n_samples = len(patches)
        batch_size = patches.rows_per_batch(self.architecture.widest_branch)
        batches = np.split(np.arange(n_samples), range(batch_size, n_samples, batch_size))
        with torch_task(patches.device):
            networks = self._networks(patches.device)
            with torch.inference_mode():
                predictions = []
                for rows in batches:
                    inputs = load_batch(rows, None)
                    predictions.append(torch.stack([network(*inputs) for network in networks]))
                return torch.cat(predictions, 1).cpu().numpy()

    def predict_tile(self, tile: Tile) -> np.ndarray:
        """Return predictions of shape (n_members, n_valid_cells, n_targets)."""
        device = tile.hardware.device
        dtype = compute_dtype(tile.hardware)
        context_windows = self.architecture.context_windows

        def means_at(cells: np.ndarray) -> Tensor | None:
            if not context_windows:
                return None
            means = cell_means(tile.channels, cells, context_windows, tile.halo)
            return torch.from_numpy(means).to(device)

        # The window means may need a wider halo than the branches do.
        margin = tile.halo - self.architecture.widest_branch // 2
        height, width = tile.channels.shape[:2]
        branch_cells = tile.channels[margin : height - margin, margin : width - margin]
        with torch_task(device):
            networks = self._folded_networks(tile.hardware, dtype)
            with torch.inference_mode():
                channels = torch.from_numpy(branch_cells).to(device, dtype)
                return predict_cells(networks, channels, tile.valid, means_at)

    def _networks(self, device: str) -> list[Network]:
        if device not in self._networks_by_device:
            self._networks_by_device[device] = [
                Network.from_arrays(self.architecture, self._n_channels, self._n_targets, member.arrays).to(device)
                for member in self._members
            ]
        return self._networks_by_device[device]

    def _folded_networks(self, hardware: Hardware, dtype: torch.dtype) -> list[Network]:
        if hardware not in self._folded_by_hardware:
            networks = self._networks(hardware.device)
            self._folded_by_hardware[hardware] = [fold_network(network, dtype) for network in networks]
        return self._folded_by_hardware[hardware]


def make_batch_loader(architecture: Architecture, patches: Patches) -> BatchLoader:
    """Return a function that gives the arguments of `Network.forward` for some rows of `patches`."""
    means = patches.means(architecture.context_windows) if architecture.context_windows else None

    def load_batch(rows: np.ndarray, rng: np.random.Generator | None) -> tuple[Tensor, ...]:
        cells = patches.take(rows, architecture.widest_branch)
        if rng is not None and architecture.augment:
            cells = turn_randomly(cells, rng)
        batch = as_batch(cells, patches.device)
        if means is None:
            return (batch,)
        return batch, torch.from_numpy(means[rows]).to(patches.device)

    return load_batch
