"""Rewriting a trained network with fewer, faster layers and the same outputs.

After training, dropout does nothing, and batch norm only scales and shifts each channel. The linear layer or
convolution before it can do that by itself, with ``gain = norm.weight / sqrt(running_var + eps)``::

    weight = layer.weight * gain
    bias = (layer.bias - running_mean) * gain + norm.bias

A residual connection is a 1×1 convolution, or the identity, of the cell under the 3×3 kernel's centre. So it can be
added to that tap (a tap is the matrix of weights at one of a kernel's nine positions), and a whole block becomes one
convolution. The new weights are computed in float64, and rounded once.

Wide unpadded blocks then run by Winograd's algorithm, which `winograd_convolve` explains.
"""

import copy
from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn

from xsoilcnn._core.tensors import convolve, linear
from xsoilcnn.learners._torch.layers import Dropout
from xsoilcnn.learners._torch.network import Block, Network

# The smallest convolution to run by Winograd's algorithm. Narrower ones spend more on the additions than they save.
MIN_WEIGHTS = 9 * 64 * 64
# The output rows that Winograd's algorithm computes at once, which limits its intermediate tensors. It must be even.
ROWS_PER_STRIP = 32
# How much of a kernel's three rows goes into each of Winograd's four kernels.
WINOGRAD_KERNEL_MIX = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]


def fold_network(network: Network, dtype: torch.dtype = torch.float32) -> Network:
    """Return a folded copy of `network` that computes in `dtype`.

    The copy is for tiles only. Its blocks have no ``forward``, since `shared_features` runs them.
    """
    folded = copy.deepcopy(network)
    for branch in folded.each_branch():
        blocks = [FoldedBlock(block, dtype) for block in branch.blocks if isinstance(block, Block)]
        branch.blocks = nn.Sequential(*blocks)
        branch.embed = _fold_layers(branch.embed, dtype)
        if branch.excite is not None:
            branch.excite = _fold_layers(branch.excite, dtype)
    if folded.context is not None:
        folded.context.embed = _fold_layers(folded.context.embed, dtype)
    if folded.gate is not None:
        folded.gate = _fold_layers(folded.gate, dtype)
    *hidden_layers, output_layer = folded.head
    folded.head = _fold_layers(hidden_layers, dtype)
    # The output holds the target's mean, which bfloat16 would round to three digits.
    folded.head.append(FoldedLinear(output_layer, None, torch.float32))
    return folded


class FoldedBlock(nn.Module):
    """A `Block`, up to its activation, as one convolution.

    Attributes
    ----------
    weight : Tensor of shape (n_out, n_in, 3, 3)
    bias : Tensor of shape (n_out,)
    taps : Tensor of shape (3, 3, n_out, n_in, 1, 1)
        The same weights as nine 1×1 kernels, for a padded block.
    """

    def __init__(self, block: Block, dtype: torch.dtype) -> None:
        super().__init__()
        weight, bias = _fold_batch_norm(*block.main)
        if block.skip is not None:
            is_identity = len(block.skip) == 0
            if is_identity:
                weight[:, :, 1, 1] += torch.eye(len(weight), device=weight.device)
            else:
                skip_weight, skip_bias = _fold_batch_norm(*block.skip)
                weight[:, :, 1, 1] += skip_weight[:, :, 0, 0]
                bias += skip_bias
        self.weight = weight.to(dtype).contiguous(memory_format=torch.channels_last)
        self.bias = bias.to(dtype)
        self.taps = self.weight.permute(2, 3, 0, 1).contiguous()[..., None, None]

        is_unpadded = block.margin > 0
        suits_winograd = is_unpadded and weight.is_cpu and dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS
        self._winograd_kernels = winograd_kernels(self.weight) if suits_winograd else None

    def convolve(self, cells: Tensor) -> Tensor:
        """Convolve (n_rows, n_columns, n_in) without padding, to give (n_rows - 2, n_columns - 2, n_out)."""
        if self._winograd_kernels is not None and len(cells) >= 4:
            return winograd_convolve(cells, self._winograd_kernels, self.bias)
        return convolve(cells, self.weight, self.bias)


class FoldedLinear(nn.Module):
    """A linear layer and its batch norm, if it has one, as one layer."""

    def __init__(self, layer: nn.Module, norm: nn.Module | None, dtype: torch.dtype) -> None:
        super().__init__()
        weight, bias = _fold_batch_norm(layer, norm)
        self.weight = weight.to(dtype)
        self.bias = bias.to(dtype)

    def forward(self, features: Tensor) -> Tensor:
        return linear(features.to(self.weight.dtype), self.weight, self.bias)


def _fold_layers(layers: Iterable[nn.Module], dtype: torch.dtype) -> nn.Sequential:
    """Fold each batch norm into the linear layer before it, remove dropout, and activate in place."""
    folded = nn.Sequential()
    for layer, next_layer in pairwise([*layers, nn.Identity()]):
        if isinstance(layer, nn.Linear):
            norm = next_layer if isinstance(next_layer, nn.BatchNorm1d) else None
            folded.append(FoldedLinear(layer, norm, dtype))
        elif isinstance(layer, nn.SiLU):
            folded.append(nn.SiLU(inplace=True))
        elif not isinstance(layer, nn.BatchNorm1d | Dropout):
            folded.append(layer)
    return folded


def _fold_batch_norm(layer: nn.Module, norm: nn.Module | None) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias, in float64, of one layer that equals `layer` followed by `norm`."""
    layer_state = _float64_state(layer)
    weight = layer_state["weight"]
    bias = layer_state["bias"]
    if not isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
        return weight, bias
    norm_state = _float64_state(norm)
    gain = norm_state["weight"] / (norm_state["running_var"] + norm.eps).sqrt()
    one_per_output = (-1,) + (1,) * (weight.ndim - 1)
    weight = weight * gain.view(one_per_output)
    bias = (bias - norm_state["running_mean"]) * gain + norm_state["bias"]
    return weight, bias


def _float64_state(module: nn.Module) -> dict[str, Tensor]:
    return {name: values.double() for name, values in module.state_dict().items()}


def winograd_kernels(weight: Tensor) -> list[Tensor]:
    """Convert a `weight` of shape (n_out, n_in, 3, 3) to Winograd's four kernels, of shape (n_out, n_in, 1, 3)."""
    kernels = torch.einsum("ky,oiyx->koix", weight.new_tensor(WINOGRAD_KERNEL_MIX), weight)
    return [kernel[:, :, None].contiguous(memory_format=torch.channels_last) for kernel in kernels]


def winograd_convolve(cells: Tensor, kernels: list[Tensor], bias: Tensor) -> Tensor:
    """Compute a 3×3 convolution with a third fewer multiplications, by Winograd's F(2, 3) down the rows.

    Two output rows read four input rows, a to d. With kernel rows g0, g1 and g2, that plainly takes six 1×3
    convolutions, but four are enough::

        m0 = (a - c) * g0
        m1 = (b + c) * (g0 + g1 + g2) / 2
        m2 = (c - b) * (g0 - g1 + g2) / 2
        m3 = (b - d) * g2

        upper row = m0 + m1 + m2
        lower row = m1 - m2 - m3

    Larger forms of the algorithm save more. But they mix cells from outside a window into its sum, and an extreme one
    would not cancel in floating point.

    Parameters
    ----------
    cells : Tensor of shape (n_rows, n_columns, n_in)
        At least four rows.
    kernels : list of Tensor
        The result of `winograd_kernels`.
    bias : Tensor of shape (n_out,)

    Returns
    -------
    Tensor of shape (n_rows - 2, n_columns - 2, n_out)
    """
    height = len(cells) - 2
    output = cells.new_empty(height, cells.shape[1] - 2, len(bias))
    even_height = height - height % 2
    strips = [(top, min(top + ROWS_PER_STRIP, even_height)) for top in range(0, even_height, ROWS_PER_STRIP)]
    if height % 2:
        # The last row is paired with the one above it, which is computed again.
        strips.append((height - 2, height))
    for top, bottom in strips:
        a, b, c, d = (cells[top + offset : bottom + offset : 2] for offset in range(4))
        # Both rows add m1 once, so it carries the bias. m0 and m3 have no names, so that they are freed at once.
        m1 = convolve(b + c, kernels[1], bias)
        m2 = convolve(c - b, kernels[2])
        torch.add(convolve(a - c, kernels[0]).add_(m1), m2, out=output[top:bottom:2])
        torch.sub(m1.sub_(m2), convolve(b - d, kernels[3]), out=output[top + 1 : bottom : 2])
    return output
