"""Running jobs on shared training data, through whichever Dask scheduler is active."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import dask
from dask.base import get_scheduler
from dask.callbacks import Callback

from xsoilcnn._progress import counter
from xsoilcnn.training.data import TrainingData

Result = TypeVar("Result")


class Workers:
    """Holds `data` where the jobs run. On a cluster it is sent once to each worker, however many rounds follow."""

    def __init__(self, data: TrainingData, progress: bool | None) -> None:
        self._progress, self._data = progress, data
        self._client: Any = getattr(get_scheduler(), "__self__", None)
        self._scattered: Any = None

    def run(
        self,
        jobs: Sequence[Callable[[TrainingData], Result]],
        label: str,
        on_result: Callable[[int, Result], None] | None = None,
    ) -> list[Result]:
        """Run each job as one task. `on_result` is called here, not on a worker, as each one finishes."""
        run = uuid.uuid4().hex
        keys = {f"unit-{run}-{index}": index for index in range(len(jobs))}
        results: dict[int, Result] = {}
        if not jobs:
            return []
        with counter(label, len(jobs), self._progress) as bar:

            def finished(key: Any, result: Result, *_: object) -> None:
                if key in keys:
                    results[keys[key]] = result
                    if on_result:
                        on_result(keys[key], result)
                    bar.update()

            schedule = self._on_cluster if hasattr(self._client, "scatter") else self._locally
            schedule(dict(zip(keys, jobs, strict=True)), finished)
        return [results[index] for index in range(len(jobs))]

    def _locally(self, jobs: dict[str, Callable[..., Any]], finished: Callable[..., None]) -> None:
        shared = dask.delayed(self._data, name=f"samples-{uuid.uuid4().hex}", traverse=False)
        tasks = [dask.delayed(job)(shared, dask_key_name=key) for key, job in jobs.items()]
        callbacks = [*Callback.active, Callback(posttask=finished)._callback]
        dask.compute(*tasks, optimize_graph=False, callbacks=callbacks)

    def _on_cluster(self, jobs: dict[str, Callable[..., Any]], finished: Callable[..., None]) -> None:
        from distributed import as_completed

        if self._scattered is None:
            self._scattered = self._client.scatter(self._data, broadcast=True, hash=False)
        futures = [self._client.submit(job, self._scattered, key=key) for key, job in jobs.items()]
        try:
            for future in as_completed(futures):
                finished(future.key, future.result())
                future.release()
        finally:
            self._client.cancel(futures)
