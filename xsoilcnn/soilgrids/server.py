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
from xsoilcnn.soilgrids.ranges import read_bands

Result = TypeVar("Result")

# Timeouts and rate limits. Any other error of the client would only recur.
PASSING_STATUSES = {408, 425, 429}


class PermanentError(OSError):
    """A whole answer that is of no use, so that asking again would not help."""


@dataclass(frozen=True)
class Server:
    """Where SoilGrids' files are, and how to ask for them.

    Parameters
    ----------
    base_url
        The folder that holds one folder per property, at ISRIC or on a mirror.
    cache
        A folder in which to keep all that is fetched, for later calls too. ISRIC can change what it publishes under
        ``latest``: delete the folder to start afresh.
    timeout
        Seconds that the server may stay silent.
    retries, backoff
        How often to repeat a request whose failure may pass, and the seconds before the first repeat.
        Each wait doubles.
    connections
        How many requests ``at_points`` makes at once. A lazy cube makes one per Dask thread.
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
        as_float("timeout", self.timeout, zero=False)
        as_float("backoff", self.backoff)
        as_integer("retries", self.retries, 0)
        as_integer("connections", self.connections)
        # Resolved now, since a lazy cube is read later, perhaps from another working directory.
        object.__setattr__(self, "cache", None if self.cache is None else Location(self.cache).place)
        object.__setattr__(self, "base_url", self.base_url.rstrip("/"))

    def document(self, path: str, parse: Callable[[bytes], Result]) -> Result:
        """Fetch and parse a whole file. Only what parses is cached."""
        import requests

        if kept := self._recall(path):
            return parse(kept)

        def fetch() -> tuple[bytes, Result]:
            response = requests.get(f"{self.base_url}/{path}", timeout=self.timeout)
            response.raise_for_status()
            return response.content, parse(response.content)

        content, parsed = self._attempt(path, fetch)
        self._keep(path, content)
        return parsed

    def bands(self, path: str, wanted: Sequence[int]) -> list[np.ndarray]:
        """Some bands of rows of a GeoTIFF. Only their bytes are requested."""
        kept = {band: self._recall(f"{path}#{band}") for band in wanted}
        found = {band: np.load(io.BytesIO(content)) for band, content in kept.items() if content}
        if due := [band for band in wanted if band not in found]:
            fetched = self._attempt(path, lambda: read_bands(f"{self.base_url}/{path}", due, self.timeout))
            for band, values in zip(due, fetched, strict=True):
                found[band] = values
                np.save(content := io.BytesIO(), values)
                self._keep(f"{path}#{band}", content.getvalue())
        return [found[band] for band in wanted]

    def _attempt(self, path: str, request: Callable[[], Result]) -> Result:
        for attempt in range(self.retries + 1):
            time.sleep(self.backoff * 2 ** (attempt - 1) if attempt else 0)
            try:
                return request()
            except OSError as error:
                failure = error
                status = getattr(getattr(error, "response", None), "status_code", 0)
                if isinstance(error, PermanentError) or (400 <= status < 500 and status not in PASSING_STATUSES):
                    raise OSError(f"SoilGrids' {path} cannot be read: {error}. Check base_url.") from error
        raise OSError(
            f"SoilGrids' {path} could not be fetched in {self.retries + 1} attempt(s): {failure}. "
            "Check base_url, or try later or with a longer timeout. With cache=, what was fetched is kept."
        ) from failure

    def _entry(self, path: str) -> Location:
        return Location(self.cache) / hashlib.sha256(f"{self.base_url}/{path}".encode()).hexdigest()

    def _recall(self, path: str) -> bytes | None:
        """What was kept, unless it has been damaged since."""
        stored = self._entry(path).read() if self.cache else None
        return stored[32:] if stored and hashlib.sha256(stored[32:]).digest() == stored[:32] else None

    def _keep(self, path: str, content: bytes) -> None:
        if self.cache:
            self._entry(path).write(hashlib.sha256(content).digest() + content)
