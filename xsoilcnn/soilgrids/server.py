"""Requests to a server of SoilGrids' files: timeouts, retries and the cache."""

import hashlib
import io
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer
from xsoilcnn._core.storage import Location
from xsoilcnn.soilgrids.ranges import read_row_blocks

Result = TypeVar("Result")

# The HTTP statuses for timeouts and rate limits. Any other status from 400 to 499 would only recur.
TRANSIENT_STATUSES = {408, 425, 429}
# A file in the cache starts with the SHA-256 of the rest.
CHECKSUM_BYTES = 32


class PermanentError(OSError):
    """An answer arrived whole but is of no use, so asking again would not help."""


@dataclass(frozen=True)
class Server:
    """Where SoilGrids' files are, and how to ask for them.

    Parameters
    ----------
    base_url : str, default "https://files.isric.org/soilgrids/latest/data"
        The folder that holds one folder per property, at ISRIC or on a mirror that serves range requests.
    cache : str or path, optional
        A folder in which to keep all that is fetched, for later calls too. ISRIC can change what it publishes under
        ``latest``: delete the folder to start afresh.
    timeout : float, default 60
        The seconds that the server may stay silent.
    retries : int, default 4
        How often to repeat a request whose failure may pass.
    backoff : float, default 2
        The seconds before the first repeat. Each further wait is twice as long.
    connections : int, default 8
        How many requests are made at once for indexes and for points. A lazy cube makes one per Dask thread.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> xs.soilgrids.Server("https://mirror.example.org/soilgrids/", retries=2).base_url
    'https://mirror.example.org/soilgrids'
    """

    base_url: str = "https://files.isric.org/soilgrids/latest/data"
    cache: str | os.PathLike[str] | None = None
    timeout: float = 60
    retries: int = 4
    backoff: float = 2
    connections: int = 8

    def __post_init__(self) -> None:
        if not str(self.base_url).startswith(("http://", "https://")):
            raise ValueError(f"base_url must start with http:// or https://, not {self.base_url!r}.")
        as_float("timeout", self.timeout, allow_zero=False)
        as_float("backoff", self.backoff)
        as_integer("retries", self.retries, minimum=0)
        as_integer("connections", self.connections)
        object.__setattr__(self, "base_url", self.base_url.rstrip("/"))
        if self.cache is not None:
            # Resolved now, since a lazy cube is read later, perhaps from another working directory.
            object.__setattr__(self, "cache", Location(self.cache).place)

    def document(self, path: str, parse: Callable[[bytes], Result]) -> Result:
        """Fetch a whole file, or take it from the cache, and parse it.

        Parameters
        ----------
        path : str
            The file's path under `base_url`.
        parse : callable
            Called with the file's bytes. If it raises an ``OSError``, the request is repeated and nothing is cached.

        Returns
        -------
        object
            What `parse` returns.
        """
        import requests

        cached = self._read_cache(path)
        if cached:
            return parse(cached)

        def fetch_and_parse() -> tuple[bytes, Result]:
            response = requests.get(f"{self.base_url}/{path}", timeout=self.timeout)
            response.raise_for_status()
            return response.content, parse(response.content)

        content, parsed = self._with_retries(path, fetch_and_parse)
        self._write_cache(path, content)
        return parsed

    def bands(self, path: str, wanted: Sequence[int]) -> list[np.ndarray]:
        """Fetch some blocks of 16 rows of a GeoTIFF, or take them from the cache.

        Parameters
        ----------
        path : str
            The file's path under `base_url`.
        wanted : sequence of int
            The numbers of the blocks, from 0 at the top and in rising order. Only their bytes are requested.

        Returns
        -------
        list of ndarray of shape (16, n_columns)
            The stored values of each block. The file's last block may have fewer rows.
        """
        values_by_block = {}
        for block in wanted:
            cached = self._read_cache(f"{path}#{block}")
            if cached:
                values_by_block[block] = np.load(io.BytesIO(cached))
        missing = [block for block in wanted if block not in values_by_block]
        if missing:
            fetched = self._with_retries(
                path, lambda: read_row_blocks(f"{self.base_url}/{path}", missing, self.timeout)
            )
            for block, values in zip(missing, fetched, strict=True):
                values_by_block[block] = values
                buffer = io.BytesIO()
                np.save(buffer, values)
                self._write_cache(f"{path}#{block}", buffer.getvalue())
        return [values_by_block[block] for block in wanted]

    def _with_retries(self, path: str, request: Callable[[], Result]) -> Result:
        """Call `request` until it succeeds, fails for good, or has used up the retries."""
        n_attempts = self.retries + 1
        for attempt in range(n_attempts):
            if attempt > 0:
                time.sleep(self.backoff * 2 ** (attempt - 1))
            try:
                return request()
            except OSError as error:
                if _is_permanent(error):
                    raise OSError(f"SoilGrids' {path} cannot be read: {error}. Check base_url.") from error
                last_error = error
        raise OSError(
            f"SoilGrids' {path} could not be fetched in {n_attempts} attempt(s): {last_error}. "
            "Check base_url, or try later or with a longer timeout. With cache=, what was fetched is kept."
        ) from last_error

    def _cache_file(self, key: str) -> Location:
        return Location(self.cache) / hashlib.sha256(f"{self.base_url}/{key}".encode()).hexdigest()

    def _read_cache(self, key: str) -> bytes | None:
        """Return what is cached under `key`, or None if nothing is or it has been damaged."""
        stored = self._cache_file(key).read() if self.cache else None
        if not stored:
            return None
        checksum = stored[:CHECKSUM_BYTES]
        content = stored[CHECKSUM_BYTES:]
        return content if hashlib.sha256(content).digest() == checksum else None

    def _write_cache(self, key: str, content: bytes) -> None:
        """Cache `content`. The write is atomic, so threads and processes can share the folder."""
        if self.cache:
            self._cache_file(key).write(hashlib.sha256(content).digest() + content)


def _is_permanent(error: OSError) -> bool:
    """Return whether repeating the request would fail in the same way."""
    if isinstance(error, PermanentError):
        return True
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", 0)
    return 400 <= status < 500 and status not in TRANSIENT_STATUSES
