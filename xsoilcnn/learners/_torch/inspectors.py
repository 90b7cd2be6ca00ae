"""What importance methods need from trained networks: gradients, swapped windows, and fast reruns.

Permutation importance predicts the same patches many times, each time with a few channels changed. With many channels,
most of the work is in the convolutions that read the input, and those are linear::

    conv(changed) = conv(original) + conv(changed - original)

The first term is computed once. The difference is zero outside the changed channels, so the second term needs only
those. `IncrementalConvolution` does this without touching the network's definition.

`cells` are encoded patches of shape (n_samples, side, side, n_channels), and predictions have shape (n_members,
n_samples). `Inspector` documents the methods that are overridden here.
"""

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
    """The base of the inspectors whose gradients come from torch."""

    has_gradients = True

    @abstractmethod
    def load_network(self, member: Member) -> nn.Module:
        """Return a member's network, ready to predict."""

    @abstractmethod
    def network_input(self, cells: Tensor) -> Tensor:
        """Convert `cells` to what the network takes, by steps that torch can differentiate."""

    @cached_property
    def networks(self) -> list[nn.Module]:
        """Each member's network, with its weights frozen. Tasks share them, so they must not be altered."""
        with torch_task():
            return [self.load_network(member).requires_grad_(False) for member in self.members]

    def gradients(self, cells: np.ndarray, path: tuple[np.ndarray, np.ndarray] | None = None) -> Iterator[np.ndarray]:
        return self._gradients(self.networks, cells)

    def _gradients(self, networks: Iterable[nn.Module], cells: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each network's gradient of the target, in the shape of `cells`."""
        for network in networks:
            with torch_task(), torch.enable_grad():
                leaf = torch.from_numpy(cells).requires_grad_()
                outputs = network(self.network_input(leaf))
                # A part of a composition is explained as its logit against the other parts.
                log_other_parts = outputs[:, self.other_parts].logsumexp(1) if self.other_parts else 0
                target = outputs[:, self.target] - log_other_parts
                # Samples do not affect each other, so the gradient of their sum holds each sample's gradient.
                (gradient,) = torch.autograd.grad(target.sum(), leaf)
            yield gradient.numpy()


class MLPInspector(TabularInspector, NeuralInspector):
    """The inspector of an `MLP`, whose gradients reach the cells through their window means."""

    def load_network(self, member: Member) -> nn.Module:
        return load_perceptron(member.arrays)

    def network_input(self, cells: Tensor) -> Tensor:
        return window_means(cells.permute(0, 3, 1, 2), self.learner.used_windows)


class NetworkInspector(NeuralInspector):
    """The inspector of a `CNN`."""

    has_window_inputs = True

    engine: NetworkEngine

    @property
    def reads(self) -> tuple[int, tuple[int, ...]]:
        return self.learner.cell_window, self.learner.mean_windows

    def load_network(self, member: Member) -> Network:
        n_channels = len(self.encoding.channels)
        network = Network.from_arrays(self.engine.architecture, n_channels, self.n_targets, member.arrays)
        _speed_up(network)
        return network

    def network_input(self, cells: Tensor) -> Tensor:
        return cells.permute(0, 3, 1, 2)

    def gradients(self, cells: np.ndarray, path: tuple[np.ndarray, np.ndarray] | None = None) -> Iterator[np.ndarray]:
        if path is None or not self.learner.mean_windows:
            return super().gradients(cells)
        networks = self._copy_networks()
        start_means = torch.from_numpy(self._window_means(path[0]))
        end_means = torch.from_numpy(self._window_means(path[1]))
        for network in networks:
            if network.context is not None:
                smooth_inputs = partial(_inputs_with_straight_ramps, network.context, start_means, end_means)
                network.context.inputs = smooth_inputs  # type: ignore[method-assign]
        return self._gradients(networks, cells)

    def predict_changed(
        self, cells: np.ndarray, coordinates: np.ndarray, changes: Iterable[Change]
    ) -> Iterator[np.ndarray]:
        if self.learner.mean_windows:
            # Such a network's convolutions are small, and averaging only the changed channels saves more.
            yield from super().predict_changed(cells, coordinates, changes)
            return
        original = cells.copy()
        working_copy = cells.copy()
        incremental = IncrementalConvolution(as_batch(original), as_batch(working_copy))
        networks = self._copy_networks()
        for network in networks:
            for branch in network.each_branch():
                # The pooling weights depend on the gaps alone, which no change moves.
                branch.pooling_weights = _KeepFirstResult(branch.pooling_weights)  # type: ignore[method-assign]
        n_channels = cells.shape[-1]
        for channels, changed in each_change(cells, working_copy, changes):
            incremental.channels = torch.from_numpy(channels)
            saves_work = 0 < len(channels) < n_channels / 2
            with incremental if saves_work else nullcontext():
                predicted = self._predict_with(networks, changed)
            yield predicted

    def predict_window_from(
        self, cells: np.ndarray, coordinates: np.ndarray, donors: np.ndarray, window: int
    ) -> np.ndarray:
        networks = self._copy_networks()
        margin = (donors.shape[1] - window) // 2
        donor_patches = crop(as_batch(donors), margin)
        for network in networks:
            for branch in network.each_branch():
                if branch.window == window:
                    # What a pre-hook returns replaces the module's arguments.
                    branch.register_forward_pre_hook(lambda *_: (donor_patches,))
        n_channels = cells.shape[-1]
        is_from_donor = np.repeat(np.equal(self.learner.mean_windows, window), n_channels)
        means = np.where(is_from_donor, self._window_means(donors), self._window_means(cells))
        return self._predict_with(networks, cells, means)

    def internals(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """Return the length of each branch's embedding, and the gate: 1 for the small window and 0 for the large."""
        networks = self._copy_networks()
        recorded = defaultdict(list)

        def record(name: str, reduce: Any, _module: Any, _inputs: Any, output: Tensor) -> None:
            recorded[name].append(reduce(output, dim=1).numpy())

        for network in networks:
            for branch in network.each_branch():
                branch.register_forward_hook(partial(record, f"norm_{branch.window}", torch.linalg.vector_norm))
            if network.gate is not None:
                network.gate.register_forward_hook(partial(record, "gate", torch.mean))
        self._predict_with(networks, cells)
        return {name: np.stack(values) for name, values in recorded.items()}

    def _copy_networks(self) -> list[Network]:
        """Return copies that this task may alter. They share the originals' weights."""
        # deepcopy takes whatever is in its memo as copied already.
        memo = {id(parameter): parameter for network in self.networks for parameter in network.parameters()}
        return cast(list[Network], deepcopy(self.networks, memo))

    def _predict_with(
        self, networks: Iterable[nn.Module], cells: np.ndarray, means: np.ndarray | None = None
    ) -> np.ndarray:
        """Predict the target with `networks`. The direct path reads `means`, or by default those of `cells`."""
        if means is None:
            means = self._window_means(cells)
        inputs = (as_batch(cells), torch.from_numpy(means))
        with torch_task(), torch.inference_mode():
            outputs = torch.stack([network(*inputs) for network in networks])
            return self.select_target(outputs.numpy())

    def _window_means(self, cells: np.ndarray) -> np.ndarray:
        """Return the direct path's input, with shape (n_samples, n_windows * n_channels)."""
        if not self.learner.mean_windows:
            return np.empty((len(cells), 0), np.float32)
        return patch_means(cells, self.learner.mean_windows)


class IncrementalConvolution(TorchFunctionMode):
    """A context in which convolutions of `changed` recompute only the contribution of a few channels.

    Such a convolution is recognised by the memory that it reads, so the network needs no particular shape. One that
    transforms its input first is simply run in full. The context holds only for the thread that enters it.

    Parameters
    ----------
    original, changed : Tensor of shape (n_samples, n_channels, side, side)
        The patches before and after a change, with the same layout in memory. `changed` is altered in place between
        runs.

    Attributes
    ----------
    channels : Tensor of shape (n_changed,)
        The channels in which they differ. Set it before each run.
    """

    def __init__(self, original: Tensor, changed: Tensor) -> None:
        super().__init__()
        self._original = original
        self._changed = changed
        self._original_outputs: dict[tuple[Any, ...], Tensor] = {}
        self.channels = torch.empty(0, dtype=torch.int64)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.conv2d or kwargs or not self._reads_changed(*args[:2]):
            return function(*args, **(kwargs or {}))
        changed_crop, weight, bias, *options = args
        layout = (changed_crop.shape, changed_crop.stride(), changed_crop.storage_offset())
        original_crop = self._original.as_strided(*layout)
        key = (id(weight), *layout)
        if key not in self._original_outputs:
            self._original_outputs[key] = function(original_crop, weight, bias, *options)
        difference = _copy_channels_last(changed_crop[:, self.channels] - original_crop[:, self.channels])
        output_change = function(difference, _copy_channels_last(weight[:, self.channels]), None, *options)
        return output_change.add_(self._original_outputs[key])

    def _reads_changed(self, patches: Tensor, weight: Tensor) -> bool:
        """Return whether a convolution mixes all channels of the changed tensor, or of a crop of it."""
        is_same_memory = patches.untyped_storage().data_ptr() == self._changed.untyped_storage().data_ptr()
        return is_same_memory and patches.shape[1] == weight.shape[1] == self._changed.shape[1]


def _copy_channels_last(values: Tensor) -> Tensor:
    """Copy a tensor so that its channels are last in memory.

    ``contiguous`` would leave a single channel as it is, and the layers after it would run in the slower layout.
    """
    return torch.empty_like(values, memory_format=torch.channels_last).copy_(values)


class _KeepFirstResult:
    """A wrapper that calls a function once, and from then on returns that result whatever the argument."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function
        self._result: Tensor | None = None

    def __call__(self, patches: Tensor) -> Tensor:
        if self._result is None:
            self._result = self._function(patches)
        return self._result


def _speed_up(network: Network) -> None:
    """Fuse batch norm into the convolutions, and keep the channels last in memory, in gradients too."""
    for module in list(network.modules()):
        if isinstance(module, nn.Sequential):
            _fuse_batch_norm(module)
        if isinstance(module, nn.Sequential | Block):
            module.register_forward_hook(_keep_gradient_channels_last)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _fuse_batch_norm(layers: nn.Sequential) -> None:
    for position, (layer, next_layer) in enumerate(pairwise(list(layers))):
        if isinstance(layer, nn.Conv2d) and isinstance(next_layer, nn.BatchNorm2d):
            layers[position] = nn.utils.fuse_conv_bn_eval(layer, next_layer)
            layers[position + 1] = nn.Identity()


def _keep_gradient_channels_last(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
    """Restore the layout of an output's gradient, which torch would lose. This is a forward hook."""
    if output.requires_grad and output.ndim == 4:
        output.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))


def _inputs_with_straight_ramps(context: DirectPath, start: Tensor, end: Tensor, table: Tensor) -> Tensor:
    """Compute `DirectPath.inputs`, but with each ramp rising evenly between its values at the two ends of a path.

    Tied quantiles make a ramp a step, whose whole gradient lies where no draw and no midpoint would find it.
    `start`, `end` and `table` are window means of shape (n_samples, n_windows * n_channels), at the path's ends and at
    a point on it.
    """
    # The call goes through the class, since this function replaces the instance's method.
    start_inputs = DirectPath.inputs(context, start)
    end_inputs = DirectPath.inputs(context, end)
    inputs = DirectPath.inputs(context, table)

    columns = context.continuous.flatten()
    start_means = start.index_select(1, columns)
    end_means = end.index_select(1, columns)
    means = table.index_select(1, columns)
    distance = end_means - start_means
    # Where a mean is the same at both ends, dividing by infinity gives no progress and no gradient.
    progress = (means - start_means) / distance.where(distance != 0, torch.inf)

    n_bins = len(context.low)
    n_ramps = context.low.numel()
    progress = progress.repeat(1, n_bins)
    ramps = torch.lerp(start_inputs[:, :n_ramps], end_inputs[:, :n_ramps], progress)
    return torch.cat([ramps, inputs[:, n_ramps:]], 1)
