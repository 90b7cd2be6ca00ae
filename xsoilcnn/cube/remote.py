"""Rasters at URLs. GDAL reads them itself, so it needs fsspec's options in its own terms, and watching."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlparse

import rasterio
from rasterio.session import Session

from xsoilcnn._core.storage import StorageOptions

# GDAL would otherwise list the whole folder, in search of side files, at every read.
REMOTE = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_HTTP_MAX_RETRY": 3, "GDAL_HTTP_RETRY_DELAY": 1}
# It would also wait for ever on a server that has stalled.
REMOTE |= {"GDAL_HTTP_CONNECTTIMEOUT": 60, "GDAL_HTTP_LOW_SPEED_TIME": 60, "GDAL_HTTP_LOW_SPEED_LIMIT": 1}
FORGETFUL = {"CPL_VSIL_CURL_NON_CACHED": "/vsi", "GDAL_HTTP_MAX_RETRY": 0}
# libtiff's words for a tag, a list of blocks and a directory that it could not read.
SHORT_READ = re.compile(
    "IO error during reading|Cannot read offset/size|Can not read TIFF directory|Error fetching dir"
)

_messages: ContextVar[list[str] | None] = ContextVar("messages", default=None)


@contextmanager
def open_raster(location: str, options: StorageOptions, label: str) -> Iterator[Any]:
    """Open a raster, and raise if any part of its header could not be read.

    GDAL accepts and caches a reply that is cut short. It only logs what is then lost: blocks, which it gives as
    nodata, and tags such as the nodata value.
    """
    with _access(location, options) as path:
        try:
            with _refusing_short_reads(label), rasterio.open(path) as raster:
                yield raster
        except OSError:
            # Closing it uncached drops what GDAL holds of it, which would fail every later read too.
            with rasterio.Env(**FORGETFUL), suppress(OSError):
                rasterio.open(path).close()
            raise


@contextmanager
def _refusing_short_reads(label: str) -> Iterator[None]:
    token = _messages.set(messages := list[str]())
    try:
        yield
    finally:
        _messages.reset(token)
        if any(map(SHORT_READ.search, messages)):
            raise OSError(f"The header of {label} is cut short. Try again if it is on a server, or copy it anew.")


def _overhear(logger: logging.Logger) -> None:
    """Collect a logger's messages during our reads, however it is set. What it emits stays the same."""
    is_enabled, handle = logger.isEnabledFor, logger.handle

    def hear(record: logging.LogRecord) -> None:
        if (messages := _messages.get()) is not None:
            messages.append(record.getMessage())
        if is_enabled(record.levelno):
            handle(record)

    def is_wanted(level: int) -> bool:
        return is_enabled(level) or (level >= logging.INFO and _messages.get() is not None)

    vars(logger).update(isEnabledFor=is_wanted, handle=hear)


# rasterio has no other way to tell of errors that GDAL carries on from.
_overhear(logging.getLogger("rasterio._env"))
_overhear(logging.getLogger("rasterio._err"))


@contextmanager
def _access(location: str, options: StorageOptions) -> Iterator[str]:
    """Yield the path that GDAL knows `location` by, with this thread set up to reach it."""
    if "://" not in location:
        yield location
    elif options and location.startswith("s3://"):
        with rasterio.Env(_S3Session(options), **REMOTE):
            yield location.replace("s3://", "/vsis3/", 1)
    else:
        with rasterio.Env(**REMOTE):
            yield location


class _S3Session(Session):
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {**options.get("client_kwargs", {}), **options}

    def get_credential_options(self) -> dict[str, str]:
        own, endpoint = self._options, urlparse(self._options.get("endpoint_url") or "")
        settings = {
            "AWS_ACCESS_KEY_ID": own.get("key"),
            "AWS_SECRET_ACCESS_KEY": own.get("secret"),
            "AWS_SESSION_TOKEN": own.get("token"),
            "AWS_PROFILE": own.get("profile"),
            "AWS_REGION": own.get("region_name"),
            "AWS_NO_SIGN_REQUEST": own.get("anon") and "YES",
            "AWS_REQUEST_PAYER": own.get("requester_pays") and "requester",
            "AWS_S3_ENDPOINT": endpoint.netloc,
            "AWS_HTTPS": endpoint.scheme == "http" and "NO",
            "AWS_VIRTUAL_HOSTING": endpoint.netloc and "FALSE",
        }
        return {name: value for name, value in settings.items() if value}
