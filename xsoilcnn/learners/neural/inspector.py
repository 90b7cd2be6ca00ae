"""Gradients of trained networks with respect to their input."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from xsoilcnn._tensors import torch_task
from xsoilcnn.learners.inspection import Inspector
from xsoilcnn.learners.protocol import Member


class NeuralInspector(Inspector, ABC):
    has_gradients = True

    @abstractmethod
    def trained(self, member: Member) -> nn.Module: ...

    @abstractmethod
    def inputs(self, cells: Tensor) -> Tensor:
        """What a network takes for (row, y, x, channel) `cells`, by steps that torch can differentiate."""

    def prepared(self, network: nn.Module) -> nn.Module:
        """The same function, in a form that runs faster."""
        return network

    @cached_property
    def networks(self) -> list[nn.Module]:
        with torch_task():
            return [self.prepared(self.trained(member)).requires_grad_(False) for member in self.members]

    def gradients(self, cells: np.ndarray, path: tuple[np.ndarray, np.ndarray] | None = None) -> Iterator[np.ndarray]:
        return self._gradients(self.networks, cells)

    def _gradients(self, networks: Iterable[nn.Module], cells: np.ndarray) -> Iterator[np.ndarray]:
        for network in networks:
            with torch_task(), torch.enable_grad():
                leaf = torch.from_numpy(cells).requires_grad_()
                outputs = network(self.inputs(leaf))
                rest = outputs[:, self.other_parts].logsumexp(1) if self.other_parts else 0
                (gradient,) = torch.autograd.grad((outputs[:, self.target] - rest).sum(), leaf)
            yield gradient.numpy()
