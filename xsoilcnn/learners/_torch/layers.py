"""Layers that take their random numbers from a given generator, and helpers that suit any network.

Torch's layers draw their initial weights and their dropout masks from one global generator, so seeds that train side by
side in threads would change each other. The layers here draw nothing when they are built. `initialise` then draws the
weights from the seed's generator, and hands that generator to the dropout layers.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from xsoilcnn.cube.tiles import central_slice

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Linear(nn.Linear):
    """A linear layer whose weights are undefined until they are initialised or loaded."""

    def reset_parameters(self) -> None:
        """Draw nothing from the global generator."""


class Conv2d(nn.Conv2d):
    """A convolution whose weights are undefined until they are initialised or loaded."""

    def reset_parameters(self) -> None:
        """Draw nothing from the global generator."""


class Dropout(nn.Module):
    """Dropout of single features in (n_samples, n_features), or of whole channels in (n_samples, n_channels, ...)."""

    generator: torch.Generator | None = None

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, features: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return features
        mask_shape = features.shape[:2] + (1,) * (features.ndim - 2)
        draws = torch.rand(mask_shape, generator=self.generator)
        mask = (draws >= self.rate) / (1 - self.rate)
        return features * mask.to(features.device)


def initialise(network: nn.Module, generator: torch.Generator) -> None:
    """Draw weights as torch's defaults would, and hand the generator to the dropout layers."""
    for module in network.modules():
        if isinstance(module, Linear | Conv2d):
            fan_in = module.weight[0].numel()
            bound = 1 / math.sqrt(fan_in)
            for parameter in module.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator=generator)
        elif isinstance(module, Dropout):
            module.generator = generator


def window_means(patches: Tensor, windows: Sequence[int]) -> Tensor:
    """Compute `inputs.patch_means` by steps that torch can differentiate.

    Parameters
    ----------
    patches : Tensor of shape (n_samples, n_channels, side, side)
        Encoded patches. Missing cells are 0, and are left out of the means.
    windows : sequence of int
        The sides of the central squares to average.

    Returns
    -------
    Tensor of shape (n_samples, n_windows * n_channels)
    """
    means = []
    for window in windows:
        inner = central_slice(patches.shape[-1], window)
        cells = patches[..., inner, inner]
        total = cells.sum((2, 3))
        n_present = cells.detach().sign().abs_().sum((2, 3))
        means.append(total / n_present.clamp(min=1))
    return torch.cat(means, 1)


def count_linear_work(network: nn.Module) -> tuple[int, int]:
    """Count the multiply-adds and the outputs of a network's linear layers, for one sample."""
    layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
    n_multiply_adds = sum(layer.weight.numel() for layer in layers)
    n_outputs = sum(layer.out_features for layer in layers)
    return n_multiply_adds, n_outputs


def to_arrays(network: nn.Module) -> dict[str, np.ndarray]:
    """Copy a network's weights and buffers to NumPy, under the names that its ``state_dict`` gives them."""
    return {name: np.array(values.cpu().numpy(), order="C") for name, values in network.state_dict().items()}


def load_weights(network: ModuleT, arrays: Mapping[str, np.ndarray]) -> ModuleT:
    """Load the result of `to_arrays` into `network`, and return it ready to predict."""
    network.load_state_dict({name: torch.tensor(values) for name, values in arrays.items()})
    return network.eval()
