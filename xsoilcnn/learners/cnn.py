"""The CNN's hyperparameters and search space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer, as_windows, require_choice, require_known
from xsoilcnn.learners.inputs import Patches, context_windows
from xsoilcnn.learners.neural import Loss, NeuralLearner, usable_batch_sizes
from xsoilcnn.learners.protocol import Engine, Member, map_cost

Padding = Literal["same", "valid", "valid_large"]
Gate = Literal["vector_featurewise", "scalar_per_sample", "no_gate_concat"]
Pool = Literal["flatten", "gap"]

# Each site's share of a single `dropout` rate.
DROPOUT_SITES = {"channel": 0.25, "embedding": 0.0, "gate": 0.5, "head_1": 1.0, "head_2": 0.5}
TEXTURE_WINDOW = 7

SEARCH_SPACE: dict[str, Sequence[Any]] = {
    "conv_channels": [(32, 64), (64, 128), (64, 128, 128), (128, 256), (128, 256, 256)],
    "use_residual": [True, False],
    "use_se_block": [True, False],
    "conv_padding": ["same", "valid_large"],
    "gate_type": get_args(Gate),
    "embedding_dim": [128, 256, 384, 512],
    "embed_pool": get_args(Pool),
    "dropout": [0.0, 0.1, 0.2, 0.3],
    "base_lr": [1e-4, 3e-4, 5e-4, 1e-3, 2e-3, 3e-3],
    "loss_fn": get_args(Loss),
    "weight_decay": [0.0, 1e-5, 1e-4, 1e-3],
}
CONTEXT_SPACE: dict[str, Sequence[Any]] = {
    "conv_channels": [(16,), (16, 16), (32, 32)],
    "embedding_dim": [64, 128],
    "context_bins": [4, 8, 16],
    "context_dropout": [0.2, 0.4, 0.6],
    "dropout": [0.0, 0.1, 0.25],
    "cycle_epochs": [5, 8, 16],
    "base_lr": [2e-3, 4e-3, 8e-3],
    "loss_fn": ["mse", "smooth_l1"],
}


@dataclass(frozen=True)
class CNN(NeuralLearner):
    """One configuration of the convolutional network, with a branch for each of one or two windows.

    Parameters
    ----------
    windows
        One or two odd patch sides. By default, the smallest and the largest that the samples hold.
    conv_channels
        The width of each 3×3 block in a branch.
    use_residual, use_se_block
        Skip connections round the blocks; squeeze-and-excitation after them.
    conv_padding
        "same" pads with zeros. "valid" never pads, so each block shrinks the patch by a ring.
        "valid_large" is "valid" on the largest window, if that is large enough, and "same" otherwise.
    gate_type
        How two branches are fused: by a learned weight per feature, by one per sample, or side by side.
    embedding_dim
        The size of a branch's output.
    embed_pool
        "gap" averages a branch's features over the patch, and "flatten" keeps every cell.
    se_reduction
        How many times narrower the squeeze is than the last block.
    dropout
        One rate, or a rate for each of "channel", "embedding", "gate", "head_1" and "head_2".
    augment
        Turn and mirror each patch at random. Switch it off if a predictor's direction matters.
    context
        Windows whose means, with the cell's own values, reach the head directly; True for all that the samples
        hold. The default branch is then a single one of up to 7 cells.
    context_bins, context_dropout
        Into how many ramps, between training quantiles, each continuous mean is split; and their dropout rate.
    zero_sum_kernels
        Make a branch's first kernels sum to zero, so that it learns texture and leaves levels to the `context`.
    bounded
        Cap a branch's inputs and features at six standard deviations, so that an extreme cell cannot throw its
        neighbours' predictions far out.
    **training
        `max_epochs`, `base_lr`, `loss_fn` and the other keywords of `NeuralLearner`.

    Examples
    --------
    >>> CNN((15,), (64, 128), embedding_dim=256, embed_pool="gap").n_parameters(n_channels=181)
    340225
    """

    family: ClassVar[str] = "cnn"

    windows: tuple[int, ...] | None = None
    conv_channels: tuple[int, ...] = (32, 32)
    use_residual: bool = True
    use_se_block: bool = False
    conv_padding: Padding = "valid_large"
    gate_type: Gate = "vector_featurewise"
    embedding_dim: int = 64
    embed_pool: Pool = "gap"
    se_reduction: int = field(default=16, kw_only=True)
    dropout: float | Mapping[str, float] = field(default=0.1, kw_only=True)
    augment: bool = field(default=True, kw_only=True)
    context: bool | tuple[int, ...] = field(default=False, kw_only=True)
    context_bins: int = field(default=8, kw_only=True)
    context_dropout: float = field(default=0.4, kw_only=True)
    zero_sum_kernels: bool = field(default=False, kw_only=True)
    bounded: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ["use_residual", "use_se_block", "augment", "zero_sum_kernels", "bounded"]:
            require_choice(name, getattr(self, name), [True, False])
            self._set_fields(**{name: bool(getattr(self, name))})
        for name, kind in {"conv_padding": Padding, "gate_type": Gate, "embed_pool": Pool}.items():
            require_choice(name, getattr(self, name), get_args(kind))
            self._set_fields(**{name: str(getattr(self, name))})
        if isinstance(self.dropout, Mapping):
            require_known(self.dropout, DROPOUT_SITES, "dropout site")
            self._set_fields(
                dropout={site: as_float(site, self.dropout.get(site, 0), below=1) for site in DROPOUT_SITES}
            )
        else:
            self._set_fields(dropout=as_float("dropout", self.dropout, below=1))
        self._set_fields(
            windows=None if self.windows is None else as_windows(self.windows),
            conv_channels=tuple(as_integer("conv_channels", width) for width in np.ravel(self.conv_channels)),
            embedding_dim=as_integer("embedding_dim", self.embedding_dim),
            context=self.context if isinstance(self.context, bool) else as_windows(self.context),
            context_bins=as_integer("context_bins", self.context_bins),
            context_dropout=as_float("context_dropout", self.context_dropout, below=1),
            se_reduction=as_integer("se_reduction", self.se_reduction),
        )
        self._check_shape()

    def _check_shape(self) -> None:
        blocks = len(self.conv_channels)
        if not blocks:
            raise ValueError("conv_channels is empty. Give one width per block, such as (32, 64).")
        if len(self.windows or ()) > 2:
            raise ValueError(f"A CNN has one or two windows, not {self.windows}. Try pairs as separate CNNs.")
        if self.conv_padding == "valid" and self.windows and self.windows[0] <= 2 * blocks:
            raise ValueError(
                f"conv_padding='valid' leaves nothing of a window of {self.windows[0]} after {blocks} blocks. "
                f"Use windows of at least {2 * blocks + 1}, fewer blocks, or conv_padding='valid_large'."
            )

    @property
    def used_windows(self) -> tuple[int, ...]:
        if self.windows is None or self.context is True:
            return ()
        return tuple(sorted({*self.windows, *self.context_windows}))

    @property
    def context_windows(self) -> tuple[int, ...]:
        """Those of the direct path, if there is one. Window 1 stands for the cell."""
        return () if isinstance(self.context, bool) else tuple(sorted({1, *self.context}))

    @property
    def widest_branch(self) -> int:
        return max(self.windows or ())

    def wanted_windows(self, widest: int) -> tuple[int, ...]:
        if self.context is False:
            return super().wanted_windows(widest)
        return *(self.windows or ()), *(self.context_windows or context_windows(widest))

    def is_padded(self, window: int) -> bool:
        """Whether the branch on `window` pads with zeros."""
        if self.conv_padding == "valid_large":
            return window < self.widest_branch or window <= 2 * len(self.conv_channels)
        return self.conv_padding == "same"

    def dropout_at(self, site: str) -> float:
        return self.dropout[site] if isinstance(self.dropout, Mapping) else self.dropout * DROPOUT_SITES[site]

    def n_parameters(self, n_channels: int, n_targets: int = 1) -> int:
        """The number of weights in the network for `n_channels` continuous predictors."""
        from xsoilcnn.learners._torch.network import Network

        if not self.used_windows:
            raise ValueError("The size of a CNN depends on its windows. Give windows=, and context= as windows.")
        return sum(weights.numel() for weights in Network(self, n_channels, n_targets).parameters())

    def adapted(self, windows: tuple[int, ...]) -> Self:
        branches = (min(TEXTURE_WINDOW, windows[-1]),) if self.context else (windows[0], windows[-1])
        context = windows if self.context is True else self.context
        settled = replace(self, windows=self.windows or branches, context=context)
        assert settled.windows
        # Choices without effect take one spelling, so that equal networks compare equal.
        if len(settled.windows) == 1:
            settled = replace(settled, gate_type="no_gate_concat")
        if all(map(settled.is_padded, settled.windows or ())):
            settled = replace(settled, conv_padding="same")
        return settled

    def search_space(self, windows: tuple[int, ...], n_train: int) -> dict[str, list[Any]]:
        space = {"windows": [*combinations(windows, 1), *combinations(windows, 2)], **SEARCH_SPACE}
        if self.context:
            space = {"windows": sorted({(min(side, windows[-1]),) for side in (5, 7, 9)}), **CONTEXT_SPACE}
        return {name: list(options) for name, options in space.items()} | {
            "batch_size": usable_batch_sizes([128, 256, 512], n_train)
        }

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        from xsoilcnn.learners._torch.dense import work_per_cell
        from xsoilcnn.learners._torch.engine import inputs_from
        from xsoilcnn.learners._torch.network import Network
        from xsoilcnn.learners._torch.training import train_network

        is_continuous = np.array([channel.code is None for channel in patches.channels])
        network = Network(self, patches.n_channels, targets.shape[1], int(is_continuous.sum()))
        if network.context is not None:
            patches = patches.with_means(self.context_windows)
            network.context.adapt(patches.means(self.context_windows), is_continuous)
        member = train_network(self, network, inputs_from(self, patches), targets, groups, seed, patches.device)
        return replace(member, info=member.info | {"map_cost": map_cost(*work_per_cell(network))})

    def engine(self, members: Sequence[Member], n_channels: int, n_targets: int) -> Engine:
        from xsoilcnn.learners._torch.engine import NetworkEngine

        return NetworkEngine(self, members, n_channels, n_targets)

    def inspector(self) -> type:
        from xsoilcnn.learners._torch.inspectors import NetworkInspector

        return NetworkInspector


# What the name "cnn" stands for.
CONTEXT_CNN = CNN(
    conv_channels=(16, 16),
    use_residual=False,
    context=True,
    zero_sum_kernels=True,
    bounded=True,
    cycle_epochs=8,
    base_lr=4e-3,
    loss_fn="mse",
)
