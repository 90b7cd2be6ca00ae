"""The convolutional family: its hyperparameters, its preset and its search spaces. The network is in `_torch`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import combinations
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer, as_windows, require_choice, require_known
from xsoilcnn.learners.architecture import Architecture
from xsoilcnn.learners.inputs import Patches, context_windows
from xsoilcnn.learners.neural import Loss, NeuralLearner, usable_batch_sizes
from xsoilcnn.learners.protocol import Engine, Member, map_cost

Padding = Literal["same", "valid", "valid_large"]
Gate = Literal["vector_featurewise", "scalar_per_sample", "no_gate_concat"]
Pool = Literal["flatten", "gap"]

# Each site's share of a single `dropout` rate.
DROPOUT_SITES = {"channel": 0.25, "embedding": 0.0, "gate": 0.5, "head_1": 1.0, "head_2": 0.5}
# The side, in cells, of the one branch that a network with context has by default. The means cover the rest.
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
CONTEXT_SEARCH_SPACE: dict[str, Sequence[Any]] = {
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
    """A convolutional network, with a branch for each of one or two windows.

    ``CNN()`` is soilcnn's network, which ``model="soilcnn"`` names. ``CNN.with_context()`` is the smaller network with
    a direct path for window means, which ``model="cnn"`` names and the default `Stack` holds.

    Parameters
    ----------
    windows : tuple of int, optional
        One or two odd patch sides. By default, the smallest and the largest that the samples hold.
    conv_channels : tuple of int, default (32, 32)
        The width of each 3×3 block in a branch.
    use_residual : bool, default True
        Whether a skip connection goes around each block.
    use_se_block : bool, default False
        Whether squeeze-and-excitation follows the blocks.
    conv_padding : {"valid_large", "same", "valid"}, default "valid_large"
        "same" pads with zeros. "valid" never pads, so each block shrinks the patch by a ring. "valid_large" is
        "valid" on the largest window, if that is large enough, and "same" otherwise.
    gate_type : {"vector_featurewise", "scalar_per_sample", "no_gate_concat"}, default "vector_featurewise"
        How two branches are fused: by a learned weight per feature, by one per sample, or side by side.
    embedding_dim : int, default 64
        The size of a branch's output.
    embed_pool : {"gap", "flatten"}, default "gap"
        "gap" averages a branch's features over the patch, and "flatten" keeps every cell.
    max_epochs : int, default 200
        The most epochs to train for.
    patience : int, optional
        Training ends this many epochs after the best one. By default it is 8 epochs or 160 steps, whichever is
        longer. Steps of over 128 rows count for as much more.
    base_lr : float, default 0.002
        The highest learning rate.
    warmup_epochs : int, default 2
        The number of epochs over which the learning rate rises to `base_lr`.
    plateau_patience : int, optional
        The learning rate halves after this many epochs without progress. By default it is a third of the patience.
    loss_fn : {"smooth_l1", "mse", "mae"}, default "smooth_l1"
        The loss, on the standardised target.
    weight_decay : float, default 0.0001
        The L2 penalty on every parameter.
    batch_size : int, default 128
        The rows in a step. It is lowered, as far as 16, where an epoch would have fewer than four steps.
    averaged_epochs : float, default 2.0
        The weights that are judged and kept are a moving average over about this many epochs. Use 0 for no average.
    cycle_epochs : int, optional
        Instead of stopping early, learn from every row for this many epochs, or for 120 steps if that is longer,
        while the learning rate rises to `base_lr` and falls to zero. `max_epochs` still limits it. The patience,
        warm-up and averaging then play no part.
    se_reduction : int, default 16
        How many times narrower the squeeze is than the last block.
    dropout : float or mapping of str to float, default 0.1
        One rate, or a rate for each of "channel", "embedding", "gate", "head_1" and "head_2".
    augment : bool, default True
        Whether to turn and mirror each patch at random. Switch it off if a predictor's direction matters.
    context : bool or tuple of int, default False
        The windows whose means, with the cell's own values, reach the head directly. True takes all that the samples
        hold. With context, the default is a single branch of up to 7 cells.
    context_bins : int, default 8
        The number of ramps, between training quantiles, that each continuous mean is split into.
    context_dropout : float, default 0.4
        The dropout rate of the direct path.
    zero_sum_kernels : bool, default False
        Whether a branch's first kernels sum to zero, so that it learns texture and leaves levels to the `context`.
    bounded : bool, default False
        Whether to cap a branch's inputs and features at six standard deviations, so that an extreme cell cannot throw
        its neighbours' predictions far out.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> xs.CNN((15,), (64, 128), embedding_dim=256).n_parameters(n_channels=181)
    340225

    Train a small network briefly:

    >>> cube, profiles = xs.example_landscape(48, 200)
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=(1, 5))
    >>> network = xs.CNN(conv_channels=(8,), max_epochs=2)
    >>> run = samples.dsm.train(network, resampling=xs.SpatialCV(k=2), n_seeds=1)
    >>> run.configs["cfg_001"].windows
    (1, 5)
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

    @classmethod
    def with_context(cls, **changes: Any) -> Self:
        """Return the network that ``model="cnn"`` names.

        It has two blocks of 16 channels without skip connections, `context`, `zero_sum_kernels` and `bounded`. It
        learns the squared error in one cycle of 8 epochs, at a rate of up to 0.004.

        Parameters
        ----------
        **changes
            Any keyword of `CNN`, in place of the preset's value.

        Returns
        -------
        CNN
            The configuration.

        Examples
        --------
        >>> import xsoilcnn as xs
        >>> network = xs.CNN.with_context(dropout=0.2)
        >>> network.context, network.dropout
        (True, 0.2)
        """
        preset = cls(
            conv_channels=(16, 16),
            use_residual=False,
            context=True,
            zero_sum_kernels=True,
            bounded=True,
            cycle_epochs=8,
            base_lr=4e-3,
            loss_fn="mse",
        )
        return preset.changed(changes)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ["use_residual", "use_se_block", "augment", "zero_sum_kernels", "bounded"]:
            require_choice(name, getattr(self, name), [True, False])
            self._set_fields(**{name: bool(getattr(self, name))})
        for name, choices in {"conv_padding": Padding, "gate_type": Gate, "embed_pool": Pool}.items():
            require_choice(name, getattr(self, name), get_args(choices))
            self._set_fields(**{name: str(getattr(self, name))})
        self._set_fields(
            dropout=_as_dropout(self.dropout),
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
        """Refuse blocks and windows that make no network together."""
        n_blocks = len(self.conv_channels)
        if n_blocks == 0:
            raise ValueError("conv_channels is empty. Give one width per block, such as (32, 64).")
        if self.windows is None:
            return
        if len(self.windows) > 2:
            raise ValueError(f"A CNN has one or two windows, not {self.windows}. Try pairs as separate CNNs.")
        if self.conv_padding == "valid" and self.windows[0] <= 2 * n_blocks:
            raise ValueError(
                f"conv_padding='valid' leaves nothing of a window of {self.windows[0]} after {n_blocks} blocks. "
                f"Use windows of at least {2 * n_blocks + 1}, fewer blocks, or conv_padding='valid_large'."
            )

    @property
    def context_windows(self) -> tuple[int, ...]:
        """The windows of the direct path, starting with 1 for the cell; empty if there is none."""
        if isinstance(self.context, bool):
            return ()
        return tuple(sorted({1, *self.context}))

    @property
    def padded_windows(self) -> tuple[int, ...]:
        """The windows whose branch pads with zeros."""
        if self.windows is None or self.conv_padding == "valid":
            return ()
        is_largest_too_small = self.windows[-1] <= 2 * len(self.conv_channels)
        if self.conv_padding == "same" or is_largest_too_small:
            return self.windows
        return self.windows[:-1]

    @property
    def dropout_rates(self) -> dict[str, float]:
        """The dropout rate at each site."""
        if isinstance(self.dropout, Mapping):
            return dict(self.dropout)
        return {site: self.dropout * share for site, share in DROPOUT_SITES.items()}

    @property
    def architecture(self) -> Architecture:
        """The plain values that the network is built from."""
        if not self.used_windows:
            raise ValueError("The size of a CNN depends on its windows. Give windows=, and context= as windows.")
        return Architecture(**{entry.name: getattr(self, entry.name) for entry in fields(Architecture)})

    def n_parameters(self, n_channels: int, n_targets: int = 1) -> int:
        """Count the weights in the network.

        Parameters
        ----------
        n_channels : int
            The number of predictors, all taken as continuous.
        n_targets : int, default 1
            The number of targets.

        Returns
        -------
        int
            The number of trainable weights.
        """
        from xsoilcnn.learners._torch.network import Network

        network = Network(self.architecture, n_channels, n_targets)
        return sum(weights.numel() for weights in network.parameters())

    @property
    def used_windows(self) -> tuple[int, ...]:
        if self.windows is None or self.context is True:
            return ()
        return tuple(sorted({*self.windows, *self.context_windows}))

    @property
    def mean_windows(self) -> tuple[int, ...]:
        return self.context_windows

    @property
    def cell_window(self) -> int:
        return self.architecture.widest_branch

    def wanted_windows(self, widest: int) -> tuple[int, ...]:
        if self.context is False:
            return super().wanted_windows(widest)
        branch_windows = self.windows or ()
        mean_windows = self.context_windows or context_windows(widest)
        return branch_windows + mean_windows

    def adapted(self, windows: tuple[int, ...]) -> Self:
        if self.windows:
            branch_windows = self.windows
        elif self.context:
            branch_windows = (min(TEXTURE_WINDOW, windows[-1]),)
        else:
            branch_windows = tuple(sorted({windows[0], windows[-1]}))
        context = windows if self.context is True else self.context
        config = replace(self, windows=branch_windows, context=context)
        # Choices without effect take one spelling, so that equal networks compare equal.
        if len(branch_windows) == 1:
            config = replace(config, gate_type="no_gate_concat")
        if config.padded_windows == branch_windows:
            config = replace(config, conv_padding="same")
        return config

    def search_space(self, windows: tuple[int, ...], n_train: int) -> dict[str, list[Any]]:
        space: dict[str, Sequence[Any]]
        if self.context:
            branch_windows = sorted({(min(side, windows[-1]),) for side in (5, 7, 9)})
            space = {"windows": branch_windows, **CONTEXT_SEARCH_SPACE}
        else:
            space = {"windows": [*combinations(windows, 1), *combinations(windows, 2)], **SEARCH_SPACE}
        space["batch_size"] = usable_batch_sizes([128, 256, 512], n_train)
        return {name: list(options) for name, options in space.items()}

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        from xsoilcnn.learners._torch.dense import work_per_cell
        from xsoilcnn.learners._torch.engine import make_batch_loader
        from xsoilcnn.learners._torch.network import Network
        from xsoilcnn.learners._torch.training import train_network

        architecture = self.architecture
        is_continuous = np.array([channel.code is None for channel in patches.channels])
        network = Network(architecture, patches.n_channels, targets.shape[1], int(is_continuous.sum()))
        if network.context is not None:
            patches = patches.with_means(self.context_windows)
            network.context.fit_ramps(patches.means(self.context_windows), is_continuous)
        inputs = make_batch_loader(architecture, patches)
        member = train_network(self, network, inputs, targets, groups, seed, patches.device)
        return replace(member, info=member.info | {"map_cost": map_cost(*work_per_cell(network))})

    def engine(self, members: Sequence[Member], n_channels: int, n_targets: int) -> Engine:
        from xsoilcnn.learners._torch.engine import NetworkEngine

        return NetworkEngine(self.architecture, members, n_channels, n_targets)

    def inspector(self) -> type:
        from xsoilcnn.learners._torch.inspectors import NetworkInspector

        return NetworkInspector


def _as_dropout(dropout: float | Mapping[str, float]) -> float | dict[str, float]:
    """Return one checked rate, or a checked rate for every site."""
    if not isinstance(dropout, Mapping):
        return as_float("dropout", dropout, below=1)
    require_known(dropout, DROPOUT_SITES, "dropout site")
    return {site: as_float(site, dropout.get(site, 0), below=1) for site in DROPOUT_SITES}
