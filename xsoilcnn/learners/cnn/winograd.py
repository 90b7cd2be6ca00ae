"""A 3×3 convolution with a third fewer multiplications: Winograd's F(2, 3) down the rows.

Larger forms save more, but mix cells outside a window into its sum, where an extreme one would not cancel.
"""

import torch
from torch import Tensor

from xsoilcnn._tensors import convolve

# Narrower layers spend more on the additions than they save.
LEAST_WEIGHTS = 9 * 64 * 64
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
