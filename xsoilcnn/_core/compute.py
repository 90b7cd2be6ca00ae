"""How numba kernels are compiled, and on which device and at what precision torch computes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar, cast, get_args

import numba

from xsoilcnn._core.checks import require_choice
from xsoilcnn._core.workers import active_client

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function) -> Function:
    """Compile `function` to serial code that releases the GIL, since Dask supplies the threads.

    Of the fast-math flags only fused multiply-add is on: the others would hide NaN.
    """
    return _compiled(function, {"contract"})


def summing_kernel(function: Function) -> Function:
    """A `kernel` that may add in any order, so that its sums use vector instructions."""
    return _compiled(function, {"contract", "reassoc"})


def _compiled(function: Function, flags: set[str]) -> Function:
    compile_ = partial(numba.njit, nogil=True, fastmath=flags, error_model="numpy")
    try:
        return cast(Function, compile_(cache=True)(function))
    except RuntimeError:
        # numba can write no cache, as in a read-only container, so each process compiles anew.
        return cast(Function, compile_()(function))


Precision = Literal["float32", "bfloat16"]
# A name such as "cuda", a torch.device, or None for the processor.
Device = Any


@dataclass(frozen=True)
class Hardware:
    device: str = "cpu"
    precision: Precision = "float32"

    @classmethod
    def of(cls, device: Device, precision: Precision = "float32") -> "Hardware":
        """Check a user's choice. On a cluster, only the workers need to have the device."""
        require_choice("precision", precision, get_args(Precision))
        name = "cpu" if device is None else str(device)
        if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
            raise ValueError(f"device must be 'cpu', 'cuda' or a numbered one such as 'cuda:1', not {device!r}.")
        if active_client() is None:
            require_device(name)
        return cls(name, precision)


CPU = Hardware()


def require_device(device: str) -> None:
    if device.startswith("cuda"):
        import torch

        if int(device.partition(":")[2] or 0) >= (found := torch.cuda.device_count()):
            raise ValueError(
                f"device={device!r} was asked for, but torch {torch.__version__} finds {found} GPUs here. "
                "Leave device out, or install a CUDA build of torch on a machine that has one."
            )
