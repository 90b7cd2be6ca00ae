"""Memory allocation on Dask's workers."""

import ctypes
import os
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
DASK_TRIM_THRESHOLD = "65536"


@cache
def reuse_freed_memory() -> None:
    """Restore glibc's usual limits where Dask's default has replaced them.

    With Dask's, each layer's features get new pages from the kernel, and a network takes half as long again.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == DASK_TRIM_THRESHOLD and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 64 * 2**20)
