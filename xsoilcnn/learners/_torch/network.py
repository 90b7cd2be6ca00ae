"""The network on patches. This is its definition; `dense` derives the form that maps."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xsoilcnn.learners._torch.layers import Conv2d, Dropout, Linear, restored, window_means
from xsoilcnn.learners.architecture import Architecture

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


GAP_PENALTY = 25.0
BOUND = 6.0


def crop(x: Tensor, margin: int) -> Tensor:
    """Take `margin` cells off each side of (..., channel, y, x); with the channels last, so its gradient's are too."""
    return x.movedim(-3, -1)[..., margin:-margin, margin:-margin, :].movedim(-1, -3) if margin else x


def filled_share(cells: Tensor, channel_axis: int) -> Tensor:
    return (cells == 0).sum(channel_axis, keepdim=True, dtype=torch.int32) / cells.shape[channel_axis]


def gap_discount(filled: Tensor) -> Tensor:
    """1, falling steeply with the share of missing context that a feature saw.

    The encoding fills gaps with 0, the training mean. A plain average would drag the map towards that
    mean along every coast and border.
    """
    return torch.exp(-GAP_PENALTY * filled)


def _hidden(n_in: int, n_out: int, dropout: float) -> list[nn.Module]:
    return [Linear(n_in, n_out), nn.BatchNorm1d(n_out), nn.SiLU(), Dropout(dropout)]


class Block(nn.Module):
    def __init__(self, n_in: int, n_out: int, residual: bool, padded: bool) -> None:
        super().__init__()
        self.margin = 0 if padded else 1
        self.main = nn.Sequential(Conv2d(n_in, n_out, 3, padding=int(padded)), nn.BatchNorm2d(n_out))
        projection = [] if n_in == n_out else [Conv2d(n_in, n_out, 1), nn.BatchNorm2d(n_out)]
        self.skip = nn.Sequential(*projection) if residual else None

    def forward(self, x: Tensor) -> Tensor:
        main = self.main(x)
        return F.silu(main if self.skip is None else main + self.skip(crop(x, self.margin)))


class Branch(nn.Module):
    """One window's patches to an embedding."""

    def __init__(self, architecture: Architecture, n_channels: int, window: int) -> None:
        super().__init__()
        widths = architecture.conv_channels
        self.window, self.padded = window, window in architecture.padded_windows
        self.side = window if self.padded else window - 2 * len(widths)
        self.averages, self._bounded = architecture.embed_pool == "gap", architecture.bounded
        self.blocks = nn.Sequential(
            *(Block(a, b, architecture.use_residual, self.padded) for a, b in pairwise((n_channels, *widths)))
        )
        last, squeezed = widths[-1], max(4, widths[-1] // architecture.se_reduction)
        excite = [Linear(last, squeezed), nn.SiLU(), Linear(squeezed, last), nn.Sigmoid()]
        self.excite = nn.Sequential(*excite) if architecture.use_se_block else None
        self.dropout = Dropout(architecture.dropout_rates["channel"])
        pooled = last if self.averages else last * self.side**2
        self.embed = nn.Sequential(
            *_hidden(pooled, architecture.embedding_dim, architecture.dropout_rates["embedding"])
        )

    def forward(self, patches: Tensor) -> Tensor:
        features = self.capped(patches)
        for block in self.blocks:
            features = self.capped(block(features))
        if self.averages and self.side > 1:
            # Excitation and dropout scale whole channels, so averaging may come first.
            weights = self.pooling_weights(patches)
            features = (features * (weights / weights.sum((2, 3), keepdim=True))).sum((2, 3), keepdim=True)
        return self.summarise(features)

    def capped(self, values: Tensor) -> Tensor:
        return values.clamp(-BOUND, BOUND) if self._bounded else values

    def pooling_weights(self, cells: Tensor) -> Tensor:
        """How much each position counts in the average."""
        filled, reach = filled_share(cells, 1), len(self.blocks)
        filled = F.pad(filled, [reach] * 4) if self.padded else filled
        return gap_discount(F.avg_pool2d(filled, 2 * reach + 1, 1))

    def summarise(self, features: Tensor) -> Tensor:
        """Embed (n, channel, y, x) features, or their means as (n, channel, 1, 1) if the branch averages."""
        if self.excite is not None:
            features = features * self.excite(features.mean((2, 3)))[..., None, None]
        # Flattened as (y, x, channel), which is the order in memory.
        return self.embed(self.dropout(features).permute(0, 2, 3, 1).flatten(1))


class Network(nn.Module):
    """(n, channel, y, x) patches of the largest window to (n, target)."""

    def __init__(
        self, architecture: Architecture, n_channels: int, n_targets: int, n_continuous: int | None = None
    ) -> None:
        super().__init__()
        size, windows = architecture.embedding_dim, architecture.windows
        self._zero_sum = architecture.zero_sum_kernels
        self.branches = nn.ModuleList(Branch(architecture, n_channels, window) for window in windows)
        self.gate = None
        if len(windows) == 2 and architecture.gate_type != "no_gate_concat":
            weights = size if architecture.gate_type == "vector_featurewise" else 1
            hidden = _hidden(4 * size, size, architecture.dropout_rates["gate"])
            self.gate = nn.Sequential(*hidden, Linear(size, weights), nn.Sigmoid())
        self.context = None
        if means := architecture.context_windows:
            n_continuous = n_channels if n_continuous is None else n_continuous
            self.context = DirectPath(
                means, n_channels, n_continuous, architecture.context_bins, architecture.context_dropout, size
            )
        self.head = nn.Sequential(
            *_hidden((len(windows) + bool(means)) * size, size, architecture.dropout_rates["head_1"]),
            *_hidden(size, 128, architecture.dropout_rates["head_2"]),
            Linear(128, 64),
            nn.SiLU(),
            Linear(64, n_targets),
        )

    @classmethod
    def trained(
        cls, architecture: Architecture, n_channels: int, n_targets: int, arrays: Mapping[str, np.ndarray]
    ) -> "Network":
        n_continuous = arrays["context.continuous"].shape[1] if architecture.context_windows else None
        return restored(cls(architecture, n_channels, n_targets, n_continuous), arrays)

    def each_branch(self) -> list[Branch]:
        return [branch for branch in self.branches if isinstance(branch, Branch)]

    def constrain(self) -> None:
        """Training calls this before its first step and after each. Kernels that sum to zero ignore a layer's level."""
        for branch in self.each_branch() if self._zero_sum else ():
            kernels = next(branch.parameters()).data
            kernels -= kernels.mean((2, 3), keepdim=True)

    def forward(self, patches: Tensor, means: Tensor | None = None) -> Tensor:
        """Given the context's table of `means`, `patches` need be no wider than the branches."""
        if self.context is not None and means is None:
            means = window_means(patches, self.context.windows)
        return self.fuse([b(crop(patches, (patches.shape[-1] - b.window) // 2)) for b in self.each_branch()], means)

    def fuse(self, embeddings: Sequence[Tensor], means: Tensor | None) -> Tensor:
        if self.gate is not None:
            small, large = embeddings
            difference = (small - large).abs()
            gate = self.gate(torch.cat([small, large, difference, small * large], 1))
            embeddings = [torch.lerp(large, small, gate), difference]
        if self.context is not None:
            embeddings = [*embeddings, self.context(means)]
        return self.head(torch.cat(list(embeddings), 1) if len(embeddings) > 1 else embeddings[0])


def as_batch(patches: np.ndarray, device: str = "cpu") -> Tensor:
    """View (n, y, x, channel) as torch's (n, channel, y, x), with the channels still last in memory."""
    return torch.from_numpy(patches).to(device).permute(0, 3, 1, 2)
