"""Running torch inside a Dask task."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from xsoilcnn._hardware import Hardware, require_device

LEAST_FOR_ONEDNN = 20_480  # torch's own limit, in values

_lock = threading.Lock()
_inside = 0
_users_settings = (1, True, False)


@contextmanager
def torch_task(device: str = "cpu") -> Iterator[None]:
    """Run torch on the calling thread alone, since Dask fills the cores; and on a GPU, repeatably and in full float32.

    These settings outlive the thread that makes them, so only a task that starts alone can read the user's own.
    """
    global _inside, _users_settings
    require_device(device)
    cudnn = torch.backends.cudnn
    with _lock:
        current = torch.get_num_threads(), cudnn.allow_tf32, cudnn.deterministic
        if not _inside:
            _users_settings = current
        _inside += 1
        torch.set_num_threads(1)
        cudnn.allow_tf32, cudnn.deterministic = False, True
    try:
        yield
    finally:
        with _lock:
            _inside -= 1
            torch.set_num_threads(_users_settings[0])
            if not _inside:
                cudnn.allow_tf32, cudnn.deterministic = _users_settings[1:]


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
    if pointwise and not (cells.is_cpu and cells.numel() > LEAST_FOR_ONEDNN):
        return F.linear(cells, weight[:, :, 0, 0], bias)
    # Dilation cannot change a 1×1 kernel, but it makes torch use oneDNN instead of MKL's matrix
    # product, which runs at under half the speed on AMD processors.
    batch = cells[None].permute(0, 3, 1, 2)
    return F.conv2d(batch, weight, bias, dilation=1 + pointwise, groups=groups)[0].permute(1, 2, 0)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As ``F.linear``."""
    return convolve(rows[:, None], weight[:, :, None, None], bias)[:, 0]
