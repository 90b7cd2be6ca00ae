"""Running work through whichever Dask scheduler is active, and helpers for building its graphs."""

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

Shared = TypeVar("Shared")
Result = TypeVar("Result")

# How many jobs a cluster holds at once: enough for an adaptive one to see the demand, but not so many that the jobs
# of a global map weigh on the scheduler.
JOBS_SUBMITTED = 2000
# What a task may count on when no worker states a limit, as on a cluster that has not scaled up yet.
DEFAULT_TASK_MEMORY_BYTES = 2 * 10**9
# How many results one task merges.
FAN_IN = 16
# The numbers of two of glibc's `mallopt` parameters, and the value that Dask gives the first on its workers.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
DASK_TRIM_THRESHOLD = "65536"


class Workers(Generic[Shared]):
    """Runs jobs that all need one large object. Each job is a function that is called with that object.

    Parameters
    ----------
    shared : object
        What the jobs need. On a cluster it is sent once to each worker, however often `run` is called.
    progress : bool or None
        Whether to show a progress bar, as in `progress_bar`.
    durable : bool
        Whether the scheduler keeps a copy of `shared`, so that the jobs survive the loss of every worker.
    """

    def __init__(self, shared: Shared, progress: bool | None, durable: bool = False) -> None:
        self._shared = shared
        self._progress = progress
        self._durable = durable
        self._client = active_client()
        self._shared_future: Any = None

    def run(
        self,
        jobs: Sequence[Callable[[Shared], Result]],
        label: str,
        on_result: Callable[[int, Result], None] | None = None,
        *,
        sizes: Sequence[int] | None = None,
        unit: str = "unit",
    ) -> list[Result]:
        """Run each job as one task, and return the results in the jobs' order.

        Parameters
        ----------
        jobs : sequence of callable
            Each is called as ``job(shared)``.
        label : str
            The title of the progress bar.
        on_result : callable, optional
            Called as ``on_result(index, result)`` when a job finishes, in this process and not on a worker.
        sizes : sequence of int, optional
            How much each job adds to the progress bar. The default is 1.
        unit : str
            What the progress bar counts.
        """
        if not jobs:
            return []
        sizes = sizes or [1] * len(jobs)
        run_id = uuid.uuid4().hex
        index_by_key = {f"{unit}-{run_id}-{index}": index for index in range(len(jobs))}
        jobs_by_key = dict(zip(index_by_key, jobs, strict=True))
        results: dict[int, Result] = {}
        with progress_bar(label, sum(sizes), unit, self._progress) as bar:

            def on_task_done(key: Any, result: Result, *_: object) -> None:
                # A local scheduler reports its other tasks too.
                if key not in index_by_key:
                    return
                index = index_by_key[key]
                results[index] = result
                if on_result:
                    on_result(index, result)
                bar.update(sizes[index])

            if self._client:
                self._run_on_cluster(jobs_by_key, on_task_done)
            else:
                self._run_locally(jobs_by_key, on_task_done)
        return [results[index] for index in range(len(jobs))]

    def _run_locally(self, jobs: dict[str, Callable[..., Any]], on_task_done: Callable[..., None]) -> None:
        shared = as_shared_task(self._shared, "shared")
        tasks = [dask.delayed(job)(shared, dask_key_name=key) for key, job in jobs.items()]
        dask.compute(*tasks, optimize_graph=False, callbacks=callbacks_with_posttask(on_task_done))

    def _run_on_cluster(self, jobs: dict[str, Callable[..., Any]], on_task_done: Callable[..., None]) -> None:
        """Submit a first batch of jobs, and then one more for each that finishes."""
        from distributed import as_completed

        if self._shared_future is None:
            self._shared_future = self._send_shared()
        # A job is submitted only when its future is taken from this generator.
        futures = (
            self._client.submit(_run_job, job, self._shared_future, key=key, priority=-position)
            for position, (key, job) in enumerate(jobs.items())
        )
        n_threads, _ = capacity()
        batch_size = max(JOBS_SUBMITTED, 4 * n_threads)
        pending = {future.key: future for future in islice(futures, batch_size)}
        completed = as_completed(list(pending.values()))
        try:
            for future in completed:
                on_task_done(future.key, future.result())
                pending.pop(future.key).release()
                next_future = next(futures, None)
                if next_future is not None:
                    pending[next_future.key] = next_future
                    completed.add(next_future)
        finally:
            self._client.cancel(list(pending.values()))

    def _send_shared(self) -> Any:
        """Send the shared object to the cluster, and return its future."""
        import cloudpickle

        if not self._durable:
            return self._client.scatter(self._shared, broadcast=True, hash=False)
        # The scheduler keeps a task's arguments and can run it again, whereas scattered data die with their workers.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(_Pickled, cloudpickle.dumps(self._shared), key=f"shared-{uuid.uuid4().hex}")


class _Pickled:
    """An object that passes between workers as the bytes that it was first pickled to, and is loaded once on each.

    Pickling it anew fails if a task fills one of its caches meanwhile, and the receiver then waits for ever.
    """

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled
        self._lock = threading.Lock()
        self._content: Any = None

    def load(self) -> Any:
        with self._lock:
            if self._content is None:
                self._content = pickle.loads(self._pickled)
            return self._content

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return _Pickled, (self._pickled,)


def _run_job(job: Callable[[Any], Result], shared: Any) -> Result:
    """Run one job on a worker of a cluster."""
    reuse_freed_memory()
    if isinstance(shared, _Pickled):
        shared = shared.load()
    return job(shared)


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


# The scheduler and its workers


def active_client() -> Any:
    """Return the ``distributed`` client that Dask computes with, or None if the scheduler is local."""
    # With a client, the scheduler is its method `get`. Asking this way does not import distributed.
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "scatter") else None


def capacity() -> tuple[int, int]:
    """Return how many tasks run at once, and the bytes of memory that each may count on."""
    import psutil

    client = active_client()
    if client is None:
        n_threads = dask.config.get("num_workers", None) or CPU_COUNT
        return n_threads, psutil.virtual_memory().total // 2 // n_threads
    workers = client.run_on_scheduler(_threads_and_memory_of_workers)
    total_threads = sum(n_threads for n_threads, _ in workers)
    bytes_per_thread = [memory_limit // n_threads for n_threads, memory_limit in workers if memory_limit]
    return max(1, total_threads), min(bytes_per_thread, default=DEFAULT_TASK_MEMORY_BYTES)


def _threads_and_memory_of_workers(dask_scheduler: Any) -> list[tuple[int, int]]:
    return [(worker.nthreads, worker.memory_limit) for worker in dask_scheduler.workers.values()]


@cache
def reuse_freed_memory() -> None:
    """Restore glibc's usual limits on a worker where Dask's default has replaced them.

    With Dask's, each layer's features get new pages from the kernel, and a network takes half as long again.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == DASK_TRIM_THRESHOLD and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(M_TRIM_THRESHOLD, 64 * 2**20)


# Graphs


def as_shared_task(shared: Any, label: str) -> Delayed:
    """Wrap an object as one task that many can depend on.

    As a plain argument, it would be hashed, and copied into each of them.
    """
    return dask.delayed(shared, name=f"{label}-{uuid.uuid4().hex}", traverse=False)


def merge_in_tree(merge: Callable[..., Any], parts: Sequence[Delayed]) -> Delayed:
    """Reduce `parts` with ``merge(*some_parts)``, a few at a time, so that no task holds them all."""
    while len(parts) > 1:
        parts = [dask.delayed(merge)(*parts[start : start + FAN_IN]) for start in range(0, len(parts), FAN_IN)]
    return parts[0]


def chunk_edges(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Return where each chunk along an axis starts and stops.

    >>> chunk_edges((4, 4, 2))
    [(0, 4), (4, 8), (8, 10)]
    """
    boundaries = accumulate((int(size) for size in sizes), initial=0)
    return list(pairwise(boundaries))
