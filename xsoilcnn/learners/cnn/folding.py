"""A trained network with fewer, faster layers and the same outputs."""

import copy
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xsoilcnn.learners.cnn.network import Block, Network
from xsoilcnn.learners.neural.layers import Dropout


class FoldedBlock(nn.Module):
    """A block as one convolution: batch norm is in its weights, and the skip in its centre tap."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        weight, bias = _with_norm(*block.main)
        if block.skip is not None and len(block.skip):
            skip_weight, skip_bias = _with_norm(*block.skip)
            weight[:, :, 1, 1] += skip_weight[:, :, 0, 0]
            bias += skip_bias
        elif block.skip is not None:
            weight[:, :, 1, 1] += torch.eye(len(weight))
        self.weight = weight.float().contiguous(memory_format=torch.channels_last)
        self.bias, self.padding = bias.float(), 1 - block.margin

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(F.conv2d(x, self.weight, self.bias, padding=self.padding), inplace=True)


class FoldedLinear(nn.Module):
    """A linear layer with its batch norm, run as a 1×1 convolution."""

    def __init__(self, linear: nn.Module, norm: nn.Module | None) -> None:
        super().__init__()
        weight, bias = _with_norm(linear, norm)
        self.weight, self.bias = weight.float()[:, :, None, None], bias.float()

    def forward(self, x: Tensor) -> Tensor:
        # Dilation cannot change a 1×1 kernel, but it makes torch use oneDNN instead of MKL's matrix
        # product, which runs at under half the speed on AMD processors.
        cells = x[None, :, None, :].permute(0, 3, 1, 2)
        return F.conv2d(cells, self.weight, self.bias, dilation=2).permute(0, 2, 3, 1)[0, :, 0]


def fold(network: Network) -> Network:
    """A copy of `network` for prediction only."""
    folded = copy.deepcopy(network)
    for branch in folded.each_branch():
        branch.blocks = nn.Sequential(*(FoldedBlock(block) for block in branch.blocks if isinstance(block, Block)))
        branch.embed = _fold_layers(branch.embed)
    folded.head = _fold_layers(folded.head)
    folded.gate = None if folded.gate is None else _fold_layers(folded.gate)
    return folded


def _fold_layers(layers: nn.Sequential) -> nn.Sequential:
    folded: list[nn.Module] = []
    for layer, following in pairwise([*layers, nn.Identity()]):
        if isinstance(layer, nn.Linear):
            folded.append(FoldedLinear(layer, following if isinstance(following, nn.BatchNorm1d) else None))
        elif isinstance(layer, nn.SiLU):
            folded.append(nn.SiLU(inplace=True))
        elif not isinstance(layer, nn.BatchNorm1d | Dropout):
            folded.append(layer)
    return nn.Sequential(*folded)


def _with_norm(layer: nn.Module, norm: nn.Module | None) -> tuple[Tensor, Tensor]:
    """The weight and bias, in float64, of `layer` followed by `norm`."""
    own = {name: values.double() for name, values in layer.state_dict().items()}
    if not isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
        return own["weight"], own["bias"]
    state = {name: values.double() for name, values in norm.state_dict().items()}
    gain = state["weight"] / (state["running_var"] + norm.eps).sqrt()
    weight = own["weight"] * gain.view(-1, *[1] * (own["weight"].ndim - 1))
    return weight, (own["bias"] - state["running_mean"]) * gain + state["bias"]
