"""Progress bars for work that runs on Dask's local schedulers."""

from contextlib import AbstractContextManager


def progress_bar(label: str, show: bool | None) -> AbstractContextManager[object]:
    """Follow computations inside the context. `None` shows a bar in terminals and notebooks only."""
    from tqdm.dask import TqdmCallback

    return TqdmCallback(desc=label, unit="task", disable=None if show is None else not show)
