"""Gradients of trained networks, and their short cuts to importance."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xsoilcnn._core.tensors import torch_task
from xsoilcnn.learners._torch.engine import NetworkEngine
from xsoilcnn.learners._torch.layers import window_means
from xsoilcnn.learners._torch.network import Block, DirectPath, Network, as_batch, crop
from xsoilcnn.learners._torch.perceptron import load_perceptron
from xsoilcnn.learners.inputs import patch_means
from xsoilcnn.learners.inspector import Change, Inspector, each_change
from xsoilcnn.learners.protocol import Member
from xsoilcnn.learners.tabular import TabularInspector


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


class Incremental(TorchFunctionMode):
    """While active, a convolution that reads `changed` adds the share of its `channels` to what `original` gave.

    Convolutions are linear, so that is exact. They are told by the memory that they read, so a network needs no
    particular shape: one that transforms its input first is simply run in full. A mode holds for its thread alone.
    """

    def __init__(self, original: Tensor, changed: Tensor) -> None:
        super().__init__()
        self._original, self._changed = original, changed
        self._unchanged: dict[tuple[Any, ...], Tensor] = {}
        self.channels = torch.empty(0, dtype=torch.int64)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.conv2d or kwargs or not self._reads_changed(*args[:2]):
            return function(*args, **(kwargs or {}))
        view, weight, bias, *geometry = args
        place = view.shape, view.stride(), view.storage_offset()
        before, key = self._original.as_strided(*place), (id(weight), *place)
        if key not in self._unchanged:
            self._unchanged[key] = function(before, weight, bias, *geometry)
        difference = _channels_last(view[:, self.channels] - before[:, self.channels])
        share = function(difference, _channels_last(weight[:, self.channels]), None, *geometry)
        return share.add_(self._unchanged[key])

    def _reads_changed(self, view: Tensor, weight: Tensor) -> bool:
        """Whether a convolution mixes all channels of the changed tensor, or of a crop of it."""
        same_memory = view.untyped_storage().data_ptr() == self._changed.untyped_storage().data_ptr()
        return same_memory and view.shape[1] == weight.shape[1] == self._changed.shape[1]


def _channels_last(values: Tensor) -> Tensor:
    """`contiguous` would leave a single channel as it is, and the layers after it would run the slow way round."""
    return torch.empty_like(values, memory_format=torch.channels_last).copy_(values)


class NetworkInspector(NeuralInspector):
    has_window_inputs = True

    engine: NetworkEngine

    @property
    def reads(self) -> tuple[int, tuple[int, ...]]:
        return self.learner.cell_window, self.learner.mean_windows

    def trained(self, member: Member) -> Network:
        return Network.trained(self.engine.architecture, len(self.encoding.channels), self.n_targets, member.arrays)

    def prepared(self, network: nn.Module) -> nn.Module:
        """Batch norm joins its convolution, and gradients keep their channels last, which torch would lose."""
        for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
            for place, (first, second) in enumerate(pairwise(list(layers))):
                if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                    layers[place], layers[place + 1] = nn.utils.fuse_conv_bn_eval(first, second), nn.Identity()
            layers.register_forward_hook(_keep_channels_last)
        for block in [module for module in network.modules() if isinstance(module, Block)]:
            block.register_forward_hook(_keep_channels_last)
        return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def inputs(self, cells: Tensor) -> Tensor:
        return cells.permute(0, 3, 1, 2)

    def gradients(self, cells: np.ndarray, path: tuple[np.ndarray, np.ndarray] | None = None) -> Iterator[np.ndarray]:
        if path is None or not self.learner.mean_windows:
            return super().gradients(cells)
        networks, ends = self._copies(), [torch.from_numpy(self._means(end)) for end in path]
        for context in (network.context for network in networks if network.context):
            context.inputs = partial(_along_chords, context, *ends)  # type: ignore[method-assign]
        return self._gradients(networks, cells)

    def predict_changed(
        self, cells: np.ndarray, coordinates: np.ndarray, changes: Iterable[Change]
    ) -> Iterator[np.ndarray]:
        if self.learner.mean_windows:
            # Its convolutions are small, and averaging only the changed channels saves more.
            yield from super().predict_changed(cells, coordinates, changes)
            return
        original, copy = cells.copy(), cells.copy()
        incremental = Incremental(as_batch(original), as_batch(copy))
        networks = self._copies()
        for branch in (branch for network in networks for branch in network.each_branch()):
            # They depend on the gaps alone, which no change moves.
            branch.pooling_weights = _Once(branch.pooling_weights)  # type: ignore[method-assign]
        for channels, changed in each_change(cells, copy, changes):
            incremental.channels = torch.from_numpy(channels)
            with incremental if 0 < 2 * len(channels) < cells.shape[-1] else nullcontext():
                predicted = self._run(networks, changed)
            yield predicted

    def predict_window_from(
        self, cells: np.ndarray, coordinates: np.ndarray, donors: np.ndarray, window: int
    ) -> np.ndarray:
        networks, other = self._copies(), crop(as_batch(donors), (donors.shape[1] - window) // 2)
        for network in networks:
            for branch in network.each_branch():
                if branch.window == window:
                    branch.register_forward_pre_hook(lambda *_: (other,))
        swapped = np.repeat(np.equal(self.learner.mean_windows, window), cells.shape[-1])
        return self._run(networks, cells, np.where(swapped, self._means(donors), self._means(cells)))

    def internals(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """The length of each branch's embedding; and the gate, which is 1 for the small window and 0 for the large."""
        networks, seen = self._copies(), defaultdict(list)

        def record(name: str, reduce: Any, _module: Any, _inputs: Any, output: Tensor) -> None:
            seen[name].append(reduce(output, dim=1).numpy())

        for network in networks:
            for branch in network.each_branch():
                branch.register_forward_hook(partial(record, f"norm_{branch.window}", torch.linalg.vector_norm))
            if network.gate is not None:
                network.gate.register_forward_hook(partial(record, "gate", torch.mean))
        self._run(networks, cells)
        return {name: np.stack(values) for name, values in seen.items()}

    def _copies(self) -> list[Network]:
        """Networks that may be altered, since no other task runs them. They share their weights."""
        weights = {id(values): values for network in self.networks for values in network.parameters()}
        return cast(list[Network], deepcopy(self.networks, weights))

    def _run(self, networks: Iterable[nn.Module], cells: np.ndarray, means: np.ndarray | None = None) -> np.ndarray:
        inputs = as_batch(cells), torch.from_numpy(self._means(cells) if means is None else means)
        with torch_task(), torch.inference_mode():
            return self.of_target(torch.stack([network(*inputs) for network in networks]).numpy())

    def _means(self, cells: np.ndarray) -> np.ndarray:
        windows = self.learner.mean_windows
        return patch_means(cells, windows) if windows else np.empty((len(cells), 0), np.float32)


def _along_chords(context: DirectPath, start: Tensor, end: Tensor, table: Tensor) -> Tensor:
    """`DirectPath.inputs`, with each ramp rising evenly between its values at the two ends of a path.

    Tied quantiles make a ramp a step, whose whole gradient lies where no draw and no midpoint would find it.
    """
    first, last, own = (DirectPath.inputs(context, one) for one in (start, end, table))
    origin, goal, here = (one.index_select(1, context.continuous.flatten()) for one in (start, end, table))
    way, ramps = goal - origin, context.low.numel()
    along = ((here - origin) / way.where(way != 0, torch.inf)).repeat(1, len(context.low))
    return torch.cat([torch.lerp(first[:, :ramps], last[:, :ramps], along), own[:, ramps:]], 1)


def _keep_channels_last(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
    if output.requires_grad and output.ndim == 4:
        output.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))


class _Once:
    """A function that keeps giving its first result."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function
        self._result: Tensor | None = None

    def __call__(self, cells: Tensor) -> Tensor:
        if self._result is None:
            self._result = self._function(cells)
        return self._result


class MLPInspector(TabularInspector, NeuralInspector):
    def trained(self, member: Member) -> nn.Module:
        return load_perceptron(member.arrays)

    def inputs(self, cells: Tensor) -> Tensor:
        return window_means(cells.permute(0, 3, 1, 2), self.learner.used_windows)
