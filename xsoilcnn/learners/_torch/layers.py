"""Layers that draw from a generator of their own.

torch's layers use the global generator, so seeds trained side by side would change each other.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from xsoilcnn.cube.tiles import central

Module = TypeVar("Module", bound=nn.Module)


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Left to `initialise`."""


class Conv2d(nn.Conv2d):
    def reset_parameters(self) -> None:
        """Left to `initialise`."""


class Dropout(nn.Module):
    """Drops features; on (n, channel, y, x), whole channels."""

    generator: torch.Generator | None = None

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return x
        draws = torch.rand(*x.shape[:2], *[1] * (x.ndim - 2), generator=self.generator)
        return x * ((draws >= self.rate) / (1 - self.rate)).to(x.device)


def initialise(network: nn.Module, generator: torch.Generator) -> None:
    """Draw weights as torch's defaults would, and hand the generator to the dropout layers."""
    for module in network.modules():
        if isinstance(module, Linear | Conv2d):
            bound = 1 / math.sqrt(module.weight[0].numel())
            for weights in module.parameters():
                nn.init.uniform_(weights, -bound, bound, generator=generator)
        elif isinstance(module, Dropout):
            module.generator = generator


def window_means(patches: Tensor, windows: Sequence[int]) -> Tensor:
    """`means.patch_means` of (n, channel, y, x), by steps that have gradients."""
    sides = (central(patches.shape[-1], window) for window in windows)
    crops = (patches[..., side, side] for side in sides)
    return torch.cat([own.sum((2, 3)) / own.detach().sign().abs_().sum((2, 3)).clamp(min=1) for own in crops], 1)


def linear_work(network: nn.Module) -> tuple[int, int]:
    """The multiply-adds and the outputs of its linear layers, for one row."""
    layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
    return sum(layer.weight.numel() for layer in layers), sum(layer.out_features for layer in layers)


def to_arrays(network: nn.Module) -> dict[str, np.ndarray]:
    return {name: np.array(values.cpu().numpy(), order="C") for name, values in network.state_dict().items()}


def restored(network: Module, arrays: Mapping[str, np.ndarray]) -> Module:
    """`network` with trained weights, ready to predict."""
    network.load_state_dict({name: torch.tensor(values) for name, values in arrays.items()})
    return network.eval()
