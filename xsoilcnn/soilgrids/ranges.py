"""Rows of a GeoTIFF at a URL. We fetch and check their bytes, and GDAL decodes them from memory.

GDAL's own client accepts a reply that is cut short, and can then return wrong cells without an error.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import rasterio
from rasterio.errors import RasterioError
from rasterio.windows import Window

# Tiles are stored in strips of their whole width, so they are fetched and cached in bands of rows.
BAND = 16
HEAD = 8192


def read_bands(url: str, bands: Sequence[int], timeout: float) -> list[np.ndarray]:
    """The cells of these rising bands."""
    import requests

    with requests.Session() as session:
        head, size = _request(session, url, 0, HEAD, timeout)
        content = bytearray(head.ljust(size, b"\0"))
        for start, stop in _strips(content, bands) or [(HEAD, size)] * (size > HEAD):
            content[start:stop] = _request(session, url, start, stop, timeout)[0]
    with _decoding(content) as tile:
        return [tile.read(1, window=Window(0, band * BAND, tile.width, BAND)) for band in bands]


def _strips(content: bytearray, bands: Sequence[int]) -> list[tuple[int, int]]:
    """The ranges of bytes that hold the bands, joined where they touch; none, unless the head lists them."""
    if content[:4] != b"II*\0" or int.from_bytes(content[4:8], "little") > HEAD // 2:
        return []
    ranges: list[tuple[int, int]] = []
    with _decoding(content) as tile:

        def tag(name: str, strip: int) -> int:
            return int(tile.get_tag_item(f"BLOCK_{name}_0_{strip}", "TIFF", bidx=1) or 0)

        height, width = tile.block_shapes[0]
        if width < tile.width or not 0 < tag("OFFSET", 0) <= HEAD:
            return []
        rows = (row for band in bands for row in range(band * BAND, min((band + 1) * BAND, tile.height)))
        for strip in sorted({row // height for row in rows}):
            start, stop = tag("OFFSET", strip), tag("OFFSET", strip) + tag("SIZE", strip)
            if start < stop:
                ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, stop))
    return ranges


@contextmanager
def _decoding(content: bytearray) -> Iterator[Any]:
    try:
        with rasterio.MemoryFile(bytes(content)) as memory, memory.open(driver="GTiff") as tile:
            yield tile
    except RasterioError:
        raise OSError("the answer is not a whole GeoTIFF") from None


def _request(session: Any, url: str, start: int, stop: int, timeout: float) -> tuple[bytes, int]:
    """Some of a file's bytes, and its size."""
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    response = session.get(url, headers=headers, timeout=timeout)
    response.raise_for_status()
    sent = re.fullmatch(rf"bytes {start}-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if not sent or len(response.content) != min(stop, int(sent[1])) - start:
        raise OSError("the answer is not the range of bytes that was asked for")
    return response.content, int(sent[1])
