"""Opening a raster with GDAL, on disk or at a URL, so that a header that is cut short is an error.

GDAL fetches remote files itself, so fsspec's storage options are translated into its settings. Reading through fsspec,
with rasterio's ``opener``, would bypass GDAL's cache and take several times as many requests.
"""

import logging
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlparse

import rasterio
from rasterio.session import Session

from xsoilcnn._core.compat import GDAL_LOGGERS
from xsoilcnn._core.storage import StorageOptions

REMOTE_SETTINGS = {
    # GDAL would otherwise list the whole folder, in search of side files, at every read.
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "GDAL_HTTP_MAX_RETRY": 3,
    "GDAL_HTTP_RETRY_DELAY": 1,
    # It would also wait for ever on a server that has stalled. The times are in seconds.
    "GDAL_HTTP_CONNECTTIMEOUT": 60,
    "GDAL_HTTP_LOW_SPEED_TIME": 60,
    "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
}
UNCACHED_SETTINGS = {"CPL_VSIL_CURL_NON_CACHED": "/vsi", "GDAL_HTTP_MAX_RETRY": 0}
# libtiff's words for a tag, a list of blocks and a directory that it could not read.
SHORT_READ_MESSAGE = re.compile(
    "IO error during reading|Cannot read offset/size|Can not read TIFF directory|Error fetching dir"
)

# GDAL's messages during this thread's `open_raster`, and None outside it.
_gdal_messages: ContextVar[list[str] | None] = ContextVar("gdal_messages", default=None)
_patched_loggers: set[str] = set()
_patch_lock = threading.Lock()


@contextmanager
def open_raster(location: str, options: StorageOptions, label: str) -> Iterator[Any]:
    """Open a raster with rasterio, and raise an OSError that names `label` if part of its header could not be read.

    GDAL accepts and caches a reply that is cut short. It only logs what is then lost: blocks, which it returns as
    nodata, and tags such as the nodata value.
    """
    with _gdal_path(location, options) as path:
        try:
            with _raise_on_short_read(label), rasterio.open(path) as raster:
                yield raster
        except OSError:
            # Closing the file uncached drops GDAL's copy of it, which would make every later read fail too.
            with rasterio.Env(**UNCACHED_SETTINGS), suppress(OSError):
                rasterio.open(path).close()
            raise


@contextmanager
def _gdal_path(location: str, options: StorageOptions) -> Iterator[str]:
    """Yield the path that GDAL knows `location` by, with this thread set up to reach it."""
    if "://" not in location:
        yield location
    elif options and location.startswith("s3://"):
        with rasterio.Env(_S3Session(options), **REMOTE_SETTINGS):
            yield location.replace("s3://", "/vsis3/", 1)
    else:
        with rasterio.Env(**REMOTE_SETTINGS):
            yield location


class _S3Session(Session):
    """Translates the storage options of s3fs into GDAL's settings."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {**options.get("client_kwargs", {}), **options}

    def get_credential_options(self) -> dict[str, str]:
        options = self._options
        settings = {
            "AWS_ACCESS_KEY_ID": options.get("key"),
            "AWS_SECRET_ACCESS_KEY": options.get("secret"),
            "AWS_SESSION_TOKEN": options.get("token"),
            "AWS_PROFILE": options.get("profile"),
            "AWS_REGION": options.get("region_name"),
        }
        if options.get("anon"):
            settings["AWS_NO_SIGN_REQUEST"] = "YES"
        if options.get("requester_pays"):
            settings["AWS_REQUEST_PAYER"] = "requester"
        endpoint = urlparse(options.get("endpoint_url") or "")
        if endpoint.netloc:
            settings["AWS_S3_ENDPOINT"] = endpoint.netloc
            settings["AWS_VIRTUAL_HOSTING"] = "FALSE"
        if endpoint.scheme == "http":
            settings["AWS_HTTPS"] = "NO"
        return {name: value for name, value in settings.items() if value}


@contextmanager
def _raise_on_short_read(label: str) -> Iterator[None]:
    """Collect GDAL's messages inside the context, and raise at its end if one tells of a short read."""
    _patch_gdal_loggers()
    messages: list[str] = []
    token = _gdal_messages.set(messages)
    try:
        yield
    finally:
        _gdal_messages.reset(token)
        if any(SHORT_READ_MESSAGE.search(message) for message in messages):
            raise OSError(f"The header of {label} is cut short. Try again if it is on a server, or copy it anew.")


def _patch_gdal_loggers() -> None:
    """Patch rasterio's loggers at the first read. It has no other way to tell of errors that GDAL carries on from."""
    with _patch_lock:
        for name in GDAL_LOGGERS:
            if name not in _patched_loggers:
                _collect_messages_of(logging.getLogger(name))
                _patched_loggers.add(name)


def _collect_messages_of(logger: logging.Logger) -> None:
    """Make a logger add its messages to `_gdal_messages`. What it emits stays the same.

    A handler would not do, since it gets nothing from a logger that the user has silenced.
    """
    original_is_enabled_for = logger.isEnabledFor
    original_handle = logger.handle

    def is_enabled_for(level: int) -> bool:
        is_collecting = _gdal_messages.get() is not None
        return original_is_enabled_for(level) or (is_collecting and level >= logging.INFO)

    def handle(record: logging.LogRecord) -> None:
        messages = _gdal_messages.get()
        if messages is not None:
            messages.append(record.getMessage())
        if original_is_enabled_for(record.levelno):
            original_handle(record)

    vars(logger).update(isEnabledFor=is_enabled_for, handle=handle)
