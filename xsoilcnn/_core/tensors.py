"""Running torch inside a Dask task. This module imports torch, so import it only where a network needs it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, backends

from xsoilcnn._core.compute import Hardware, require_device

# Torch hands a convolution to oneDNN only if its input has more values than this.
MIN_FOR_ONEDNN = 20_480

# The (backend, attribute, value) that hold during a task. TF32 or bfloat16 inside a float32 product would break the
# exactness of maps, and the bounds of the dissimilarity index's shortlist.
PINNED = [
    (backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    (backends.cuda.matmul, "fp32_precision", "ieee"),
    (backends.mkldnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    (backends.mkldnn.matmul, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    (backends.cudnn, "deterministic", True),
]

# The lock guards the count of running tasks, and the user's settings that are to be restored.
_lock = threading.Lock()
_n_running_tasks = 0
_user_n_threads = 1
_user_settings: list[tuple[object, str, object]] = []


@contextmanager
def torch_task(device: str = "cpu") -> Iterator[None]:
    """Run torch repeatably, in full float32, and on the calling thread alone, since Dask fills the cores.

    Torch's settings outlive the thread that makes them. So the first task to start saves the user's, and the last to
    end restores them.
    """
    global _n_running_tasks, _user_n_threads, _user_settings
    require_device(device)
    with _lock:
        # Every thread must ask: torch sets a thread's count up at its first call, which would undo ours.
        n_threads = torch.get_num_threads()
        if _n_running_tasks == 0:
            _user_n_threads = n_threads
            _user_settings = [(backend, name, getattr(backend, name)) for backend, name, _ in PINNED]
            for backend, name, value in PINNED:
                setattr(backend, name, value)
        _n_running_tasks += 1
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            _n_running_tasks -= 1
            torch.set_num_threads(_user_n_threads)
            if _n_running_tasks == 0:
                for backend, name, user_value in _user_settings:
                    setattr(backend, name, user_value)


def compute_dtype(hardware: Hardware) -> torch.dtype:
    """Return the dtype to compute in. A CPU that would only emulate bfloat16 is faster in float32."""
    if hardware.precision == "float32":
        return torch.float32
    if hardware.device != "cpu":
        return torch.bfloat16
    capabilities = torch.cpu.get_capabilities()
    has_bfloat16 = any(is_present for name, is_present in capabilities.items() if "bf16" in name)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def convolve(cells: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1) -> Tensor:
    """Convolve `cells` of shape (n_rows, n_columns, n_channels), without padding. The result has channels last too."""
    is_pointwise = weight.shape[2:] == (1, 1)
    suits_onednn = cells.is_cpu and cells.numel() > MIN_FOR_ONEDNN
    if is_pointwise and not suits_onednn:
        return F.linear(cells, weight[:, :, 0, 0], bias)
    # Dilation cannot change a 1×1 kernel, but it makes torch use oneDNN instead of MKL's matrix
    # product, which runs at under half the speed on AMD processors.
    dilation = 2 if is_pointwise else 1
    batch = cells[None].permute(0, 3, 1, 2)
    result = F.conv2d(batch, weight, bias, dilation=dilation, groups=groups)
    return result[0].permute(1, 2, 0)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute ``F.linear`` of `rows` of shape (n_rows, n_features), through `convolve` for its speed."""
    return convolve(rows[:, None], weight[:, :, None, None], bias)[:, 0]
