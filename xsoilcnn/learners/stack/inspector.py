"""What a stack reads of a patch."""

from typing import TYPE_CHECKING

from xsoilcnn.learners.inspection import Inspector

if TYPE_CHECKING:
    from xsoilcnn.learners.stack.config import Stack


class StackInspector(Inspector):
    learner: "Stack"

    @property
    def reads(self) -> tuple[int, tuple[int, ...]]:
        """Patches remember one set of means, the forest's. A network with another needs the cells behind it."""
        network, windows = self.learner.cnn, self.learner.forest.used_windows
        return network.widest_branch if network.context_windows == windows else network.used_windows[-1], windows
