"""The direct path: a cell's own values and its window means, which reach the head without convolution."""

import numpy as np
import torch
from torch import Tensor, nn

from xsoilcnn.learners.neural.layers import Dropout, Linear

# A channel's ramps rise together, so each counts for less than a standardised value.
RAMP_GAIN = 0.4
NARROWEST_RAMP = 1e-3
LARGEST_CONTRAST = 6.0


class DirectPath(nn.Module):
    """From a table of window means, whose first window is the cell, to an embedding.

    A continuous mean becomes `bins` ramps, each rising from 0 to 1 between two of its training quantiles. So
    the network resolves values where training rows are dense, as trees do, and levels off beyond their range.
    The cell's standardised difference from each mean goes in too, and so do the shares of classes.
    """

    continuous: Tensor
    classes: Tensor
    low: Tensor
    slope: Tensor
    middle: Tensor
    contrast_scale: Tensor

    def __init__(
        self, windows: tuple[int, ...], n_channels: int, n_continuous: int, bins: int, dropout: float, size: int
    ) -> None:
        super().__init__()
        self.windows = windows
        means, shares = len(windows) * n_continuous, len(windows) * (n_channels - n_continuous)
        self.register_buffer("continuous", torch.zeros(len(windows), n_continuous, dtype=torch.int64))
        self.register_buffer("classes", torch.zeros(shares, dtype=torch.int64))
        for name in ["low", "slope", "middle"]:
            self.register_buffer(name, torch.zeros(bins, means))
        self.register_buffer("contrast_scale", torch.ones(len(windows) - 1, n_continuous))
        n_inputs = bins * means + means - n_continuous + shares
        self.embed = nn.Sequential(Dropout(dropout), Linear(n_inputs, size), nn.BatchNorm1d(size), nn.SiLU())

    def adapt(self, table: np.ndarray, is_continuous: np.ndarray) -> None:
        """Place the ramps by the training rows' `table`."""
        columns = np.arange(table.shape[1]).reshape(len(self.windows), -1)
        means = table[:, columns[:, is_continuous]]
        flat = means.reshape(len(table), -1)
        edges = np.quantile(flat, np.linspace(0, 1, len(self.low) + 1), axis=0)
        slope = 1 / (np.diff(edges, axis=0) + NARROWEST_RAMP)
        middle = [((flat - low) * own).clip(0, 1).mean(axis=0) for low, own in zip(edges, slope, strict=False)]
        found = {"continuous": columns[:, is_continuous], "classes": columns[:, ~is_continuous].ravel()}
        found |= {"low": edges[:-1], "slope": slope, "middle": np.array(middle)}
        found["contrast_scale"] = 1 / ((means[:, :1] - means[:, 1:]).std(axis=0) + NARROWEST_RAMP)
        for name, values in found.items():
            self.get_buffer(name).copy_(torch.tensor(values))

    def inputs(self, table: Tensor) -> Tensor:
        means = table.index_select(1, self.continuous.flatten())
        ramps = ((means[:, None] - self.low) * self.slope).clamp(0, 1).sub(self.middle).mul(RAMP_GAIN)
        means = means.view(len(table), *self.continuous.shape)
        contrasts = ((means[:, :1] - means[:, 1:]) * self.contrast_scale).clamp(-LARGEST_CONTRAST, LARGEST_CONTRAST)
        return torch.cat([ramps.flatten(1), contrasts.flatten(1), table.index_select(1, self.classes)], 1)

    def forward(self, table: Tensor) -> Tensor:
        return self.embed(self.inputs(table))
