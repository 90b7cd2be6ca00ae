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
Precision = Literal["float32", "bfloat16"]
# A name such as "cuda", a torch.device, or None for the CPU.
Device = Any


def kernel(function: Function) -> Function:
    """Compile `function` to serial code that releases the GIL, since Dask supplies the threads.

    Of the fast-math flags only fused multiply-add is on: the others would hide NaN.
    """
    return _compile(function, fastmath={"contract"})


def summing_kernel(function: Function) -> Function:
    """Compile `function` as `kernel` does, but let it add in any order, so that its sums use vector instructions."""
    return _compile(function, fastmath={"contract", "reassoc"})


def _compile(function: Function, fastmath: set[str]) -> Function:
    njit = partial(numba.njit, nogil=True, fastmath=fastmath, error_model="numpy")
    try:
        return cast(Function, njit(cache=True)(function))
    except RuntimeError:
        # numba can write no cache, as in a read-only container, so each process compiles anew.
        return cast(Function, njit()(function))


@dataclass(frozen=True)
class Hardware:
    """The device on which torch computes, such as "cpu" or "cuda:1", and the precision that it uses."""

    device: str = "cpu"
    precision: Precision = "float32"

    @classmethod
    def from_arguments(cls, device: Device, precision: Precision = "float32") -> "Hardware":
        """Check a user's ``device=`` and ``precision=``. On a cluster, only the workers need to have the device."""
        require_choice("precision", precision, get_args(Precision))
        name = "cpu" if device is None else str(device)
        if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
            raise ValueError(f"device must be 'cpu', 'cuda' or a numbered one such as 'cuda:1', not {device!r}.")
        if active_client() is None:
            require_device(name)
        return cls(name, precision)


CPU = Hardware()


def require_device(device: str) -> None:
    """Refuse a GPU that this machine lacks. Torch is not imported for the CPU."""
    if not device.startswith("cuda"):
        return
    import torch

    gpu_number = int(device.partition(":")[2] or 0)
    n_gpus = torch.cuda.device_count()
    if gpu_number >= n_gpus:
        raise ValueError(
            f"device={device!r} was asked for, but torch {torch.__version__} finds {n_gpus} GPUs here. "
            "Leave device out, or install a CUDA build of torch on a machine that has one."
        )
