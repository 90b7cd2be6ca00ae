"""A trained network with fewer, faster layers and the same outputs."""

import copy
from collections.abc import Callable, Iterable
from itertools import pairwise
from operator import methodcaller

import torch
from torch import Tensor, nn

from xsoilcnn._core.tensors import convolve, linear
from xsoilcnn.learners._torch import folding as winograd
from xsoilcnn.learners._torch.layers import Dropout
from xsoilcnn.learners._torch.network import Block, Network

# A 3×3 convolution with a third fewer multiplications: Winograd's F(2, 3) down the rows.
#
# Larger forms save more, but mix cells outside a window into its sum, where an extreme one would not cancel.


# Narrower layers spend more on the additions than they save.
MIN_WEIGHTS = 9 * 64 * 64
ROWS_PER_STRIP = 32
KERNEL_MIX = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]


def row_kernels(weight: Tensor) -> list[Tensor]:
    """The four 1×3 kernels that stand for (out, in, 3, 3) `weight`."""
    mixed = torch.einsum("ky,oiyx->koix", weight.new_tensor(KERNEL_MIX), weight)
    return [kernel[:, :, None].contiguous(memory_format=torch.channels_last) for kernel in mixed]


def convolve_row_pairs(cells: Tensor, kernels: list[Tensor], bias: Tensor) -> Tensor:
    """As `convolve` with the kernel behind `kernels`, for (y, x, channel) `cells` of four rows or more."""
    height = len(cells) - 2
    result = cells.new_empty(height, cells.shape[1] - 2, len(bias))
    even = height - height % 2
    strips = [(top, min(top + ROWS_PER_STRIP, even)) for top in range(0, even, ROWS_PER_STRIP)]
    for top, bottom in strips + [(height - 2, height)] * (height % 2):
        a, b, c, d = (cells[top + row : bottom + row : 2] for row in range(4))
        both, either = convolve(b + c, kernels[1], bias), convolve(c - b, kernels[2])
        torch.add(convolve(a - c, kernels[0]).add_(both), either, out=result[top:bottom:2])
        torch.sub(both.sub_(either), convolve(b - d, kernels[3]), out=result[top + 1 : bottom : 2])
    return result


Cast = Callable[[Tensor], Tensor]


class FoldedBlock(nn.Module):
    """A block as one convolution: batch norm is in its weights, and the skip in its centre tap."""

    def __init__(self, block: Block, cast: Cast) -> None:
        super().__init__()
        weight, bias = _with_norm(*block.main)
        if block.skip is not None and len(block.skip):
            skip_weight, skip_bias = _with_norm(*block.skip)
            weight[:, :, 1, 1] += skip_weight[:, :, 0, 0]
            bias += skip_bias
        elif block.skip is not None:
            weight[:, :, 1, 1] += torch.eye(len(weight), device=weight.device)
        self.weight = cast(weight).contiguous(memory_format=torch.channels_last)
        self.bias = cast(bias)
        # Each tap as a 1×1 kernel, by (row, column).
        self.taps = self.weight.permute(2, 3, 0, 1).contiguous()[..., None, None]
        worthwhile = block.margin and weight.is_cpu and weight.numel() >= winograd.MIN_WEIGHTS
        self._row_kernels = (
            winograd.row_kernels(self.weight) if worthwhile and self.weight.dtype == torch.float32 else []
        )

    def convolve(self, cells: Tensor) -> Tensor:
        """The sums of an unpadded block over (y, x, channel)."""
        if self._row_kernels and len(cells) > 3:
            return winograd.convolve_row_pairs(cells, self._row_kernels, self.bias)
        return convolve(cells, self.weight, self.bias)


class FoldedLinear(nn.Module):
    """A linear layer with its batch norm."""

    def __init__(self, layer: nn.Module, norm: nn.Module | None, cast: Cast) -> None:
        super().__init__()
        self.weight, self.bias = map(cast, _with_norm(layer, norm))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.to(self.weight.dtype), self.weight, self.bias)


def fold(network: Network, dtype: torch.dtype = torch.float32) -> Network:
    """A copy of `network` for tiles only. `shared_features` runs its blocks."""
    folded, cast = copy.deepcopy(network), methodcaller("to", dtype)
    for branch in folded.each_branch():
        blocks = (FoldedBlock(block, cast) for block in branch.blocks if isinstance(block, Block))
        branch.blocks, branch.embed = nn.Sequential(*blocks), _fold_layers(branch.embed, cast)
        branch.excite = branch.excite and _fold_layers(branch.excite, cast)
    if folded.context is not None:
        folded.context.embed = _fold_layers(folded.context.embed, cast)
    folded.gate = folded.gate and _fold_layers(folded.gate, cast)
    # The output holds the target's mean, which bfloat16 would round to three digits.
    *hidden, output = folded.head
    folded.head = _fold_layers(hidden, cast).append(FoldedLinear(output, None, Tensor.float))
    return folded


def _fold_layers(layers: Iterable[nn.Module], cast: Cast) -> nn.Sequential:
    folded: list[nn.Module] = []
    for layer, following in pairwise([*layers, nn.Identity()]):
        if isinstance(layer, nn.Linear):
            folded.append(FoldedLinear(layer, following if isinstance(following, nn.BatchNorm1d) else None, cast))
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
