"""Running a network again when few of its input channels have changed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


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
