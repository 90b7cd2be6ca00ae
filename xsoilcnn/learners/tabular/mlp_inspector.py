"""The MLP's gradients, through its window means."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from xsoilcnn.learners.neural.inspector import NeuralInspector
from xsoilcnn.learners.neural.layers import restored, window_means
from xsoilcnn.learners.protocol import Member
from xsoilcnn.learners.tabular.inspector import TabularInspector

if TYPE_CHECKING:
    from xsoilcnn.learners.tabular.mlp import MLP


class MLPInspector(TabularInspector, NeuralInspector):
    learner: "MLP"

    def trained(self, member: Member) -> nn.Module:
        return restored(self.learner._network(self.n_features, self.n_targets), member.arrays)

    def inputs(self, cells: Tensor) -> Tensor:
        return window_means(cells.permute(0, 3, 1, 2), self.learner.used_windows)
