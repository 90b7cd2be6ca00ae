"""One torch thread per Dask task."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_inside = 0
_users_threads = 1


@contextmanager
def single_threaded() -> Iterator[None]:
    """Run torch on the calling thread alone: Dask fills the cores, and sums keep one order.

    torch's setting is per thread, yet also becomes the default of new threads. So only a task that
    starts alone can read what the user chose.
    """
    global _inside, _users_threads
    with _lock:
        current = torch.get_num_threads()
        if not _inside:
            _users_threads = current
        _inside += 1
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            _inside -= 1
            torch.set_num_threads(_users_threads)
