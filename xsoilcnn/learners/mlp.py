"""The multilayer perceptron."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.learners.neural import NeuralLearner, usable_batch_sizes
from xsoilcnn.learners.protocol import Member, map_cost
from xsoilcnn.learners.tabular import TablePredictor, TabularLearner

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class MLP(TabularLearner, NeuralLearner):
    """A fully connected network on centre values and window means.

    Parameters
    ----------
    hidden
        The width of each hidden layer: linear, batch norm, ReLU and dropout.
    dropout
        The rate after each hidden layer. The other keywords are those of `TabularLearner` and `NeuralLearner`.
    """

    family: ClassVar[str] = "mlp"

    hidden: tuple[int, ...] = (128, 64)
    dropout: float = 0.2

    def __post_init__(self) -> None:
        TabularLearner.__post_init__(self)
        NeuralLearner.__post_init__(self)
        self._set_fields(
            hidden=tuple(as_integer("hidden", width) for width in np.ravel(self.hidden)),
            dropout=as_float("dropout", self.dropout, below=1),
        )

    def search_space(self, windows: tuple[int, ...], n_train: int) -> dict[str, list[Any]]:
        return {
            "hidden": [(128, 64), (256, 128), (512, 256), (512, 256, 128)],
            "dropout": [0.0, 0.1, 0.2, 0.3, 0.4],
            "base_lr": [1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 3e-3],
            "batch_size": usable_batch_sizes([64, 128, 256], n_train),
        }

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        import torch

        from xsoilcnn.learners._torch.layers import linear_work
        from xsoilcnn.learners._torch.training import train_network

        def inputs(rows: np.ndarray, _: object) -> tuple[torch.Tensor]:
            return (torch.from_numpy(table[rows]).to(patches.device),)

        table = self.table(patches)
        network = self._network(table.shape[1], targets.shape[1])
        member = train_network(self, network, inputs, targets, groups, seed, patches.device)
        return replace(member, info=member.info | {"map_cost": map_cost(*linear_work(network))})

    def predictor(self, members: Sequence[Member], n_features: int, n_targets: int) -> TablePredictor:
        import torch

        from xsoilcnn._core.tensors import torch_task
        from xsoilcnn.learners._torch.layers import restored

        with torch_task():
            networks = [restored(self._network(n_features, n_targets), member.arrays) for member in members]

        def predict(table: np.ndarray) -> np.ndarray:
            with torch_task(), torch.inference_mode():
                batches = torch.from_numpy(table).split(2048)
                return torch.stack([torch.cat(list(map(network, batches))) for network in networks]).numpy()

        return predict

    def inspector(self) -> type:
        from xsoilcnn.learners._torch.inspectors import MLPInspector

        return MLPInspector

    def _network(self, n_features: int, n_targets: int) -> "nn.Module":
        from torch import nn

        from xsoilcnn.learners._torch.layers import Dropout, Linear

        widths, layers = (n_features, *self.hidden), []
        for n_in, n_out in pairwise(widths):
            layers += [Linear(n_in, n_out), nn.BatchNorm1d(n_out), nn.ReLU(), Dropout(self.dropout)]
        return nn.Sequential(*layers, Linear(widths[-1], n_targets))
