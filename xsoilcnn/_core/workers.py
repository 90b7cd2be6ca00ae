"""Running work through whichever Dask scheduler is active."""

import ctypes
import os
import pickle
import platform
import threading
import uuid
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, islice, pairwise
from typing import Any, ClassVar, Generic, TypeVar

import dask
from dask.base import get_scheduler
from dask.delayed import Delayed
from dask.system import CPU_COUNT

from xsoilcnn._core.compat import callbacks_with_posttask
from xsoilcnn._core.display import progress_bar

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


class Caching:
    """A base for classes that have cached properties and are sent to workers.

    It pickles a copy of the attributes, since pickle fails on a dict that another thread adds to meanwhile.
    A subclass names in `_caches_not_pickled` the cached properties that each process builds for itself, such as
    networks and connections. The others travel with the object.
    """

    _caches_not_pickled: ClassVar[tuple[str, ...]] = ()

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self).copy()
        for name in self._caches_not_pickled:
            state.pop(name, None)
        return state


FAN_IN = 16


def as_one_key(shared: Any, label: str) -> Delayed:
    """For many tasks to depend on. As a plain argument, it would be hashed, and copied into each of them."""
    return dask.delayed(shared, name=f"{label}-{uuid.uuid4().hex}", traverse=False)


def merged_in_tree(merge: Callable[..., Any], parts: Sequence[Delayed]) -> Delayed:
    """Merge a few results at a time, so that no task holds them all."""
    while len(parts) > 1:
        parts = [dask.delayed(merge)(*parts[start : start + FAN_IN]) for start in range(0, len(parts), FAN_IN)]
    return parts[0]


def chunk_edges(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Where each chunk along an axis starts and ends.

    >>> chunk_edges((4, 4, 2))
    [(0, 4), (4, 8), (8, 10)]
    """
    return list(pairwise(accumulate(map(int, sizes), initial=0)))


Shared = TypeVar("Shared")
Result = TypeVar("Result")

# Enough for an adaptive cluster to see the demand, while a world's jobs do not weigh on the scheduler.
JOBS_SUBMITTED = 2000


def active_client() -> Any:
    """The `distributed` client that computes, if any does."""
    client = getattr(get_scheduler(), "__self__", None)
    return client if hasattr(client, "scatter") else None


def capacity() -> tuple[int, int]:
    """How many tasks run at once, and the bytes of memory that each may count on."""
    import psutil

    client = active_client()
    if client is None:
        threads = dask.config.get("num_workers", None) or CPU_COUNT
        return threads, psutil.virtual_memory().total // 2 // threads
    workers = client.run_on_scheduler(_threads_and_memory)
    # A cluster that scales on demand may have no worker yet.
    memory = min((limit // threads for threads, limit in workers if limit), default=2 * 10**9)
    return max(1, sum(threads for threads, _ in workers)), memory


def _threads_and_memory(dask_scheduler: Any) -> list[tuple[int, int]]:
    return [(worker.nthreads, worker.memory_limit) for worker in dask_scheduler.workers.values()]


class _Parcel:
    """An object that passes between workers as it was packed.

    Pickling the object itself fails if a task fills one of its caches meanwhile, and the receiver then waits for ever.
    """

    def __init__(self, packed: bytes) -> None:
        self._packed, self._lock = packed, threading.Lock()
        self._content: Any = None

    def open(self) -> Any:
        with self._lock:
            if self._content is None:
                self._content = pickle.loads(self._packed)
            return self._content

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return _Parcel, (self._packed,)


def _run_job(job: Callable[[Any], Result], shared: Any) -> Result:
    reuse_freed_memory()
    return job(shared.open() if isinstance(shared, _Parcel) else shared)


class Workers(Generic[Shared]):
    """Holds `shared` where the jobs run. On a cluster it is sent once to each worker, however many rounds follow.

    If `durable`, the scheduler keeps a copy, so the jobs survive the loss of every worker.
    """

    def __init__(self, shared: Shared, progress: bool | None, durable: bool = False) -> None:
        self._shared, self._progress, self._durable = shared, progress, durable
        self._client = active_client()
        self._sent: Any = None

    def run(
        self,
        jobs: Sequence[Callable[[Shared], Result]],
        label: str,
        on_result: Callable[[int, Result], None] | None = None,
        *,
        sizes: Sequence[int] | None = None,
        unit: str = "unit",
    ) -> list[Result]:
        """Run each job as one task. `on_result` is called here, not on a worker, as each one finishes.

        `sizes` says how many of `unit` each job adds to the progress bar.
        """
        if not jobs:
            return []
        run, steps = uuid.uuid4().hex, sizes or [1] * len(jobs)
        keys = {f"{unit}-{run}-{index}": index for index in range(len(jobs))}
        results: dict[int, Result] = {}
        with progress_bar(label, sum(steps), unit, self._progress) as bar:

            def finished(key: Any, result: Result, *_: object) -> None:
                if key in keys:
                    results[keys[key]] = result
                    if on_result:
                        on_result(keys[key], result)
                    bar.update(steps[keys[key]])

            (self._on_cluster if self._client else self._locally)(dict(zip(keys, jobs, strict=True)), finished)
        return [results[index] for index in range(len(jobs))]

    def _locally(self, jobs: dict[str, Callable[..., Any]], finished: Callable[..., None]) -> None:
        shared = as_one_key(self._shared, "shared")
        tasks = [dask.delayed(job)(shared, dask_key_name=key) for key, job in jobs.items()]
        callbacks = callbacks_with_posttask(finished)
        dask.compute(*tasks, optimize_graph=False, callbacks=callbacks)

    def _on_cluster(self, jobs: dict[str, Callable[..., Any]], finished: Callable[..., None]) -> None:
        from distributed import as_completed

        if self._sent is None:
            self._sent = self._send()
        waiting = (
            self._client.submit(_run_job, job, self._sent, key=key, priority=-order)
            for order, (key, job) in enumerate(jobs.items())
        )
        submitted = {future.key: future for future in islice(waiting, max(JOBS_SUBMITTED, 4 * capacity()[0]))}
        completed = as_completed(list(submitted.values()))
        try:
            for future in completed:
                finished(future.key, future.result())
                submitted.pop(future.key).release()
                for following in islice(waiting, 1):
                    submitted[following.key] = following
                    completed.add(following)
        finally:
            self._client.cancel(list(submitted.values()))

    def _send(self) -> Any:
        import cloudpickle

        if not self._durable:
            return self._client.scatter(self._shared, broadcast=True, hash=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(_Parcel, cloudpickle.dumps(self._shared), key=f"shared-{uuid.uuid4().hex}")
