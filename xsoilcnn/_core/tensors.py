"""Running torch inside a Dask task."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, backends

from xsoilcnn._core.compute import Hardware, require_device

MIN_FOR_ONEDNN = 20_480  # torch's own limit, in values

# TF32 or bfloat16 inside a float32 product would break the exactness of maps, and the DI shortlist's bounds.
PINNED = [
    *((part, "fp32_precision", "ieee") for part in (backends.cudnn.conv, backends.cuda.matmul)),  # type: ignore[attr-defined]
    *((part, "fp32_precision", "ieee") for part in (backends.mkldnn.conv, backends.mkldnn.matmul)),  # type: ignore[attr-defined]
    (backends.cudnn, "deterministic", True),
]

_lock = threading.Lock()
_inside = 0
_users_threads, _users_settings = 1, list[object]()


@contextmanager
def torch_task(device: str = "cpu") -> Iterator[None]:
    """Run torch on the calling thread alone, since Dask fills the cores; repeatably, and in full float32.

    These settings outlive the thread that makes them, so only a task that starts alone can read the user's own.
    """
    global _inside, _users_threads, _users_settings
    require_device(device)
    with _lock:
        current = torch.get_num_threads()
        if not _inside:
            _users_threads, _users_settings = current, [getattr(part, name) for part, name, _ in PINNED]
            for setting in PINNED:
                setattr(*setting)
        _inside += 1
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            _inside -= 1
            torch.set_num_threads(_users_threads)
            for (part, name, _), value in zip(PINNED, _users_settings, strict=True) if not _inside else ():
                setattr(part, name, value)


def dtype_on(hardware: Hardware) -> torch.dtype:
    """A processor that would only emulate bfloat16 is faster in float32."""
    if hardware.precision == "float32":
        return torch.float32
    native = hardware.device != "cpu" or any(
        has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name
    )
    return torch.bfloat16 if native else torch.float32


def convolve(cells: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1) -> Tensor:
    """An unpadded convolution of (y, x, channel)."""
    pointwise = weight.shape[2:] == (1, 1)
    if pointwise and not (cells.is_cpu and cells.numel() > MIN_FOR_ONEDNN):
        return F.linear(cells, weight[:, :, 0, 0], bias)
    # Dilation cannot change a 1×1 kernel, but it makes torch use oneDNN instead of MKL's matrix
    # product, which runs at under half the speed on AMD processors.
    batch = cells[None].permute(0, 3, 1, 2)
    return F.conv2d(batch, weight, bias, dilation=1 + pointwise, groups=groups)[0].permute(1, 2, 0)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As ``F.linear``."""
    return convolve(rows[:, None], weight[:, :, None, None], bias)[:, 0]
