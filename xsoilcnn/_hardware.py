"""Where networks and the DI search compute, and how precisely."""

import re
from dataclasses import dataclass
from typing import Any, Literal, get_args

from xsoilcnn._checks import require_choice
from xsoilcnn._workers import active_client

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
