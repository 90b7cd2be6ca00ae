"""Progress bars. `show=None` draws one in terminals and notebooks only."""

from contextlib import AbstractContextManager
from typing import Any


def counter(label: str, total: int, unit: str, show: bool | None) -> Any:
    """A bar to `update` by hand, as a context manager."""
    from tqdm.auto import tqdm

    return tqdm(desc=label, total=total, unit=unit, smoothing=0, disable=None if show is None else not show)


def following_dask(label: str, show: bool | None) -> AbstractContextManager[object]:
    """A bar that follows the tasks computed inside the context, on a local scheduler."""
    from tqdm.dask import TqdmCallback

    return TqdmCallback(desc=label, unit="task", disable=None if show is None else not show)
