"""Rasters at URLs. GDAL reads them itself, so it needs fsspec's options in its own terms."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlparse

import rasterio
from rasterio.session import Session

from xsoilcnn._storage import StorageOptions

# GDAL would otherwise list the whole folder, in search of side files, at every read.
REMOTE = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_HTTP_MAX_RETRY": 3, "GDAL_HTTP_RETRY_DELAY": 1}


@contextmanager
def gdal_access(location: str, options: StorageOptions) -> Iterator[str]:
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
