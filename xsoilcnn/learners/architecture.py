"""The shape of a convolutional network, as plain values."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """All that the torch code needs to know of a `CNN`, whose hyperparameters of the same names explain the rest.

    Attributes
    ----------
    windows
        The side of each branch's patch, smallest first.
    padded_windows
        The windows whose branch pads with zeros.
    dropout_rates
        The rate at each of "channel", "embedding", "gate", "head_1" and "head_2".
    context_windows
        The windows whose means take the direct path, starting with 1 for the cell. Empty if there is no such path.
    """

    windows: tuple[int, ...]
    padded_windows: tuple[int, ...]
    conv_channels: tuple[int, ...]
    use_residual: bool
    use_se_block: bool
    se_reduction: int
    gate_type: str
    embedding_dim: int
    embed_pool: str
    dropout_rates: Mapping[str, float]
    augment: bool
    context_windows: tuple[int, ...]
    context_bins: int
    context_dropout: float
    zero_sum_kernels: bool
    bounded: bool

    @property
    def widest_branch(self) -> int:
        """The side of the largest patch that a branch reads."""
        return self.windows[-1]
