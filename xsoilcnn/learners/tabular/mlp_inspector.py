"""The MLP's gradients, through its window means."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from xsoilcnn.learners.neural.inspector import NeuralInspector
from xsoilcnn.learners.tabular.inspector import TabularInspector

if TYPE_CHECKING:
    from xsoilcnn.learners.tabular.mlp import MLP


class MLPInspector(TabularInspector, NeuralInspector):
    learner: "MLP"

    def untrained(self) -> nn.Module:
        return self.learner._network(self.n_features, self.n_targets)

    def inputs(self, cells: Tensor) -> Tensor:
        """`TabularLearner.table`, in torch."""
        side = cells.shape[1]
        crops = (slice((side - window) // 2, (side + window) // 2) for window in self.learner.used_windows)
        windows = (cells[:, crop, crop] for crop in crops)
        return torch.cat([part.sum((1, 2)) / (part != 0).sum((1, 2)).clamp(min=1) for part in windows], 1)
