"""The convolutional network, defined on patches. `dense` gets the same outputs faster for a whole tile.

::

    patches (n_samples, n_channels, side, side)
       |-- Branch, small window --.
       |                          +-- gate --.
       |-- Branch, large window --'          +-- head -- (n_samples, n_targets)
       '-- window means -- DirectPath -------'

Each branch, and the direct path, gives an embedding of shape (n_samples, embedding_dim). The second branch, the gate
and the direct path are optional.

Shapes are in torch's order, but the channels come last in memory, where convolutions are fastest. The encoding sets
missing cells to exactly 0, which is how the network recognises them.

The names of submodules and buffers, and their positions in each ``Sequential``, are the keys of stored models. The
order in which they are assigned decides a seed's initial weights.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xsoilcnn.learners._torch.layers import Conv2d, Dropout, Linear, load_weights, window_means
from xsoilcnn.learners.architecture import Architecture

# A channel's ramps rise together, so each counts for less than a standardised value.
RAMP_GAIN = 0.4
# Added to a ramp's width and to a contrast's standard deviation, since tied values make either zero.
MIN_SPREAD = 1e-3
# The largest contrast, in standard deviations.
MAX_CONTRAST = 6.0
# The largest magnitude of a bounded branch's inputs and features.
BOUND = 6.0
# A feature's weight in the average falls by a factor of e for each 1/25 of its inputs that is missing.
GAP_PENALTY = 25.0


class Network(nn.Module):
    """The whole network. `n_continuous` counts the channels that are not classes, and by default is all of them."""

    def __init__(
        self, architecture: Architecture, n_channels: int, n_targets: int, n_continuous: int | None = None
    ) -> None:
        super().__init__()
        size = architecture.embedding_dim
        rates = architecture.dropout_rates
        self._has_zero_sum_kernels = architecture.zero_sum_kernels

        self.branches = nn.ModuleList(Branch(architecture, n_channels, window) for window in architecture.windows)
        n_embeddings = len(self.branches)

        self.gate = None
        if len(self.branches) == 2 and architecture.gate_type != "no_gate_concat":
            n_gates = size if architecture.gate_type == "vector_featurewise" else 1
            self.gate = nn.Sequential(
                *_hidden_layer(4 * size, size, rates["gate"]), Linear(size, n_gates), nn.Sigmoid()
            )

        self.context = None
        if architecture.context_windows:
            self.context = DirectPath(
                architecture.context_windows,
                n_channels,
                n_continuous=n_channels if n_continuous is None else n_continuous,
                bins=architecture.context_bins,
                dropout=architecture.context_dropout,
                size=size,
            )
            n_embeddings += 1

        self.head = nn.Sequential(
            *_hidden_layer(n_embeddings * size, size, rates["head_1"]),
            *_hidden_layer(size, 128, rates["head_2"]),
            Linear(128, 64),
            nn.SiLU(),
            Linear(64, n_targets),
        )

    @classmethod
    def from_arrays(
        cls, architecture: Architecture, n_channels: int, n_targets: int, arrays: Mapping[str, np.ndarray]
    ) -> "Network":
        """Return the network that has these trained weights, ready to predict."""
        n_continuous = arrays["context.continuous"].shape[1] if architecture.context_windows else None
        return load_weights(cls(architecture, n_channels, n_targets, n_continuous), arrays)

    def each_branch(self) -> list["Branch"]:
        """Return the branches, smallest window first, with the type that ``ModuleList`` loses."""
        return [branch for branch in self.branches if isinstance(branch, Branch)]

    def centre_kernels(self) -> None:
        """Make the kernels of each branch's first convolution sum to zero, if the architecture asks for that.

        Such kernels see a layer's texture and ignore its level. Training calls this before its first step and after
        each.
        """
        if not self._has_zero_sum_kernels:
            return
        for branch in self.each_branch():
            kernels = next(branch.parameters()).data
            kernels -= kernels.mean((2, 3), keepdim=True)

    def forward(self, patches: Tensor, means: Tensor | None = None) -> Tensor:
        """Predict the targets.

        Parameters
        ----------
        patches : Tensor of shape (n_samples, n_channels, side, side)
            Encoded patches of the largest window. With `means`, they need be no wider than the branches.
        means : Tensor of shape (n_samples, n_windows * n_channels), optional
            The window means for the direct path. By default they are computed from `patches`.

        Returns
        -------
        Tensor of shape (n_samples, n_targets)
        """
        if self.context is not None and means is None:
            means = window_means(patches, self.context.windows)
        embeddings = []
        for branch in self.each_branch():
            margin = (patches.shape[-1] - branch.window) // 2
            embeddings.append(branch(crop(patches, margin)))
        return self.fuse(embeddings, means)

    def fuse(self, embeddings: Sequence[Tensor], means: Tensor | None) -> Tensor:
        """Predict (n_samples, n_targets) from each branch's embedding and from the window means."""
        if self.gate is not None:
            small, large = embeddings
            difference = (small - large).abs()
            gate = self.gate(torch.cat([small, large, difference, small * large], 1))
            embeddings = [torch.lerp(large, small, gate), difference]
        if self.context is not None:
            embeddings = [*embeddings, self.context(means)]
        return self.head(concatenate(embeddings, dim=1))


class Branch(nn.Module):
    """Convolutions, then pooling, from (n_samples, n_channels, window, window) to (n_samples, embedding_dim).

    Attributes
    ----------
    window : int
        The side of the patch that it reads.
    is_padded : bool
        Whether the blocks pad with zeros. If not, each takes a cell off every edge.
    side : int
        The side of the last block's output.
    averages : bool
        Whether that output is averaged over its positions. If not, it is flattened.
    """

    def __init__(self, architecture: Architecture, n_channels: int, window: int) -> None:
        super().__init__()
        widths = architecture.conv_channels
        rates = architecture.dropout_rates
        self.window = window
        self.is_padded = window in architecture.padded_windows
        self.side = window if self.is_padded else window - 2 * len(widths)
        self.averages = architecture.embed_pool == "gap"
        self._is_bounded = architecture.bounded

        self.blocks = nn.Sequential()
        for n_in, n_out in pairwise((n_channels, *widths)):
            self.blocks.append(Block(n_in, n_out, architecture.use_residual, self.is_padded))
        n_features = widths[-1]

        # Squeeze and excitation: a factor for each channel, computed from the means of all channels.
        self.excite = None
        if architecture.use_se_block:
            n_squeezed = max(4, n_features // architecture.se_reduction)
            self.excite = nn.Sequential(
                Linear(n_features, n_squeezed), nn.SiLU(), Linear(n_squeezed, n_features), nn.Sigmoid()
            )

        self.dropout = Dropout(rates["channel"])
        n_pooled = n_features if self.averages else n_features * self.side**2
        self.embed = nn.Sequential(*_hidden_layer(n_pooled, architecture.embedding_dim, rates["embedding"]))

    @property
    def needs_pooling(self) -> bool:
        """Whether it averages, and has more than one position to average."""
        return self.averages and self.side > 1

    def forward(self, patches: Tensor) -> Tensor:
        features = self.clip(patches)
        for block in self.blocks:
            features = self.clip(block(features))
        if self.needs_pooling:
            # Excitation and dropout scale whole channels, so averaging may come first.
            weights = self.pooling_weights(patches)
            weights = weights / weights.sum((2, 3), keepdim=True)
            features = (features * weights).sum((2, 3), keepdim=True)
        return self.embed_features(features)

    def clip(self, values: Tensor) -> Tensor:
        """Limit inputs or features to `BOUND`, if the branch is bounded."""
        return values.clamp(-BOUND, BOUND) if self._is_bounded else values

    def pooling_weights(self, patches: Tensor) -> Tensor:
        """Return how much each position counts in the average, with shape (n_samples, 1, side, side).

        The weight falls with the missing share of the position's receptive field. Padding does not count as missing.
        """
        radius = len(self.blocks)
        missing = missing_share(patches, channel_axis=1)
        if self.is_padded:
            missing = F.pad(missing, [radius] * 4)
        return gap_discount(F.avg_pool2d(missing, 2 * radius + 1, stride=1))

    def embed_features(self, features: Tensor) -> Tensor:
        """Embed features of shape (n_samples, n_features, side, side), or their (n_samples, n_features, 1, 1) means."""
        if self.excite is not None:
            features = features * self.excite(features.mean((2, 3)))[..., None, None]
        features = self.dropout(features)
        # Flatten with the channels last, which is their order in memory.
        return self.embed(features.permute(0, 2, 3, 1).flatten(1))


class Block(nn.Module):
    """A 3×3 convolution, batch norm, an optional residual connection, and SiLU."""

    def __init__(self, n_in: int, n_out: int, is_residual: bool, is_padded: bool) -> None:
        super().__init__()
        # The number of cells that it takes off each edge.
        self.margin = 0 if is_padded else 1
        self.main = nn.Sequential(Conv2d(n_in, n_out, 3, padding=int(is_padded)), nn.BatchNorm2d(n_out))
        self.skip = None
        if is_residual and n_in == n_out:
            self.skip = nn.Sequential()  # the identity
        elif is_residual:
            self.skip = nn.Sequential(Conv2d(n_in, n_out, 1), nn.BatchNorm2d(n_out))

    def forward(self, features: Tensor) -> Tensor:
        output = self.main(features)
        if self.skip is not None:
            output = output + self.skip(crop(features, self.margin))
        return F.silu(output)


class DirectPath(nn.Module):
    """A path past the convolutions, from (n_samples, n_windows * n_channels) window means to (n_samples, size).

    The first window is the cell itself. Three kinds of feature go into one linear layer:

    - Ramps. A continuous mean becomes `bins` ramps, each rising from 0 to 1 between two of its training quantiles. So
      the network resolves values where training rows are dense, as trees do, and levels off beyond their range.
    - Contrasts, which are the cell's standardised differences from its means.
    - The shares of classes, as they are.

    Attributes
    ----------
    continuous : Tensor of shape (n_windows, n_continuous)
        The table's columns that hold continuous means.
    classes : Tensor of shape (n_windows * n_class_channels,)
        Its columns that hold shares of classes.
    low, slope, middle : Tensor of shape (bins, n_windows * n_continuous)
        Where each ramp starts, how steeply it rises, and its mean over the training rows.
    contrast_scale : Tensor of shape (n_windows - 1, n_continuous)
        One over each contrast's standard deviation.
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
        n_windows = len(windows)
        n_means = n_windows * n_continuous
        n_contrasts = (n_windows - 1) * n_continuous
        n_shares = n_windows * (n_channels - n_continuous)
        self.register_buffer("continuous", torch.zeros(n_windows, n_continuous, dtype=torch.int64))
        self.register_buffer("classes", torch.zeros(n_shares, dtype=torch.int64))
        for name in ["low", "slope", "middle"]:
            self.register_buffer(name, torch.zeros(bins, n_means))
        self.register_buffer("contrast_scale", torch.ones(n_windows - 1, n_continuous))
        n_inputs = bins * n_means + n_contrasts + n_shares
        self.embed = nn.Sequential(Dropout(dropout), Linear(n_inputs, size), nn.BatchNorm1d(size), nn.SiLU())

    def fit_ramps(self, table: np.ndarray, is_continuous: np.ndarray) -> None:
        """Place the ramps and scale the contrasts, before training.

        Parameters
        ----------
        table : ndarray of shape (n_samples, n_windows * n_channels)
            The window means of the training rows.
        is_continuous : ndarray of shape (n_channels,)
            False for the channels of classes.
        """
        columns = np.arange(table.shape[1]).reshape(len(self.windows), -1)
        continuous_columns = columns[:, is_continuous]
        means_by_window = table[:, continuous_columns]
        means = means_by_window.reshape(len(table), -1)
        n_bins = len(self.low)
        edges = np.quantile(means, np.linspace(0, 1, n_bins + 1), axis=0)
        lows = edges[:-1]
        slopes = 1 / (np.diff(edges, axis=0) + MIN_SPREAD)
        middles = [((means - low) * slope).clip(0, 1).mean(axis=0) for low, slope in zip(lows, slopes, strict=True)]
        contrasts = means_by_window[:, :1] - means_by_window[:, 1:]
        buffers = {
            "continuous": continuous_columns,
            "classes": columns[:, ~is_continuous].ravel(),
            "low": lows,
            "slope": slopes,
            "middle": np.array(middles),
            "contrast_scale": 1 / (contrasts.std(axis=0) + MIN_SPREAD),
        }
        for name, values in buffers.items():
            self.get_buffer(name).copy_(torch.tensor(values))

    def inputs(self, table: Tensor) -> Tensor:
        """Return the linear layer's inputs: the ramps, then the contrasts, then the shares of classes."""
        means = table.index_select(1, self.continuous.flatten())
        ramps = (means[:, None] - self.low) * self.slope  # (n_samples, bins, n_windows * n_continuous)
        ramps = ramps.clamp(0, 1)
        ramps = ramps.sub(self.middle)
        ramps = ramps.mul(RAMP_GAIN)
        means = means.view(len(table), *self.continuous.shape)  # (n_samples, n_windows, n_continuous)
        contrasts = (means[:, :1] - means[:, 1:]) * self.contrast_scale
        contrasts = contrasts.clamp(-MAX_CONTRAST, MAX_CONTRAST)
        return torch.cat([ramps.flatten(1), contrasts.flatten(1), table.index_select(1, self.classes)], 1)

    def forward(self, table: Tensor) -> Tensor:
        return self.embed(self.inputs(table))


def as_batch(patches: np.ndarray, device: str = "cpu") -> Tensor:
    """View (n_samples, side, side, n_channels) as (n_samples, n_channels, side, side), with no change in memory."""
    return torch.from_numpy(patches).to(device).permute(0, 3, 1, 2)


def crop(patches: Tensor, margin: int) -> Tensor:
    """Take `margin` cells off each edge of `patches`, of shape (..., n_channels, side, side)."""
    if not margin:
        return patches
    # Slicing with the channels last gives a gradient whose channels are last in memory too.
    channels_last = patches.movedim(-3, -1)
    return channels_last[..., margin:-margin, margin:-margin, :].movedim(-1, -3)


def concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate as ``torch.cat`` does, but without copying a single tensor."""
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]


def missing_share(cells: Tensor, channel_axis: int) -> Tensor:
    """Return the share of each cell's channels that are missing. The channel axis stays, with length 1."""
    n_missing = (cells == 0).sum(channel_axis, keepdim=True, dtype=torch.int32)
    return n_missing / cells.shape[channel_axis]


def gap_discount(missing: Tensor) -> Tensor:
    """Return a feature's weight in the average, which falls steeply from 1 with the `missing` share of its inputs.

    The encoding fills gaps with 0, the training mean. A plain average would drag the map towards that mean along every
    coast and border.
    """
    return torch.exp(-GAP_PENALTY * missing)


def _hidden_layer(n_in: int, n_out: int, dropout: float) -> list[nn.Module]:
    return [Linear(n_in, n_out), nn.BatchNorm1d(n_out), nn.SiLU(), Dropout(dropout)]
