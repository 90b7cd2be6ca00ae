"""Objects that fill their caches while a worker sends them on."""

from typing import Any


class Caching:
    """Pickles a copy of its attributes, since pickle fails on a dict that another thread adds to."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self).copy()
