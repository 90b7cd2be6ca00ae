"""Reading some rows of a GeoTIFF at a URL, by HTTP range requests.

We fetch and check the bytes, and GDAL decodes them from memory. GDAL's own client accepts a reply that is cut short,
and can then return wrong cells without an error.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import rasterio
from rasterio.errors import RasterioError
from rasterio.windows import Window

# SoilGrids' tiles are stored in strips of their whole width, so they are fetched and cached in blocks of rows.
ROWS_PER_BLOCK = 16
# The first request is for so many bytes, which hold the header of such a tile and its list of strips.
HEADER_BYTES = 8192
LITTLE_ENDIAN_TIFF = b"II*\0"


def read_row_blocks(url: str, blocks: Sequence[int], timeout: float) -> list[np.ndarray]:
    """Return the cells of some blocks of rows, whose numbers are in rising order.

    A file that is not laid out in strips after its header is fetched whole.
    """
    import requests

    with requests.Session() as session:
        header, file_size = _fetch_range(session, url, 0, HEADER_BYTES, timeout)
        # A copy of the file, with zeros for what is not fetched.
        content = bytearray(header.ljust(file_size, b"\0"))
        byte_ranges = _byte_ranges_of_blocks(content, blocks)
        if not byte_ranges and file_size > HEADER_BYTES:
            byte_ranges = [(HEADER_BYTES, file_size)]
        for start, stop in byte_ranges:
            fetched, _ = _fetch_range(session, url, start, stop, timeout)
            content[start:stop] = fetched
    with _open_in_memory(content) as tile:
        return [tile.read(1, window=Window(0, block * ROWS_PER_BLOCK, tile.width, ROWS_PER_BLOCK)) for block in blocks]


def _byte_ranges_of_blocks(content: bytearray, blocks: Sequence[int]) -> list[tuple[int, int]]:
    """Return the ranges of bytes that hold the blocks, joined where they touch; or none if the header does not tell."""
    directory_offset = int.from_bytes(content[4:8], "little")
    if content[:4] != LITTLE_ENDIAN_TIFF or directory_offset > HEADER_BYTES // 2:
        return []
    with _open_in_memory(content) as tile:
        strip_height, strip_width = tile.block_shapes[0]
        # If the first strip starts within the bytes that we have, then the list of strips ends within them.
        first_start, _ = _byte_range_of_strip(tile, 0)
        if strip_width < tile.width or not 0 < first_start <= HEADER_BYTES:
            return []
        strips: set[int] = set()
        for block in blocks:
            rows = range(block * ROWS_PER_BLOCK, min((block + 1) * ROWS_PER_BLOCK, tile.height))
            strips.update(row // strip_height for row in rows)
        return _join_touching([_byte_range_of_strip(tile, strip) for strip in sorted(strips)])


def _byte_range_of_strip(tile: Any, strip: int) -> tuple[int, int]:
    """Return where a strip starts and stops in the file. The range is empty if the strip was never written."""
    start = int(tile.get_tag_item(f"BLOCK_OFFSET_0_{strip}", "TIFF", bidx=1) or 0)
    size = int(tile.get_tag_item(f"BLOCK_SIZE_0_{strip}", "TIFF", bidx=1) or 0)
    return start, start + size


def _join_touching(byte_ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join each range to the one before it if they touch, and drop the empty ones."""
    joined: list[tuple[int, int]] = []
    for start, stop in byte_ranges:
        if start == stop:
            continue
        if joined and joined[-1][1] == start:
            start, _ = joined.pop()
        joined.append((start, stop))
    return joined


@contextmanager
def _open_in_memory(content: bytearray) -> Iterator[Any]:
    """Open a GeoTIFF from its bytes. An error in decoding it becomes an OSError, so that the request is repeated."""
    try:
        with rasterio.MemoryFile(bytes(content)) as memory, memory.open(driver="GTiff") as tile:
            yield tile
    except RasterioError:
        raise OSError("the answer is not a whole GeoTIFF") from None


def _fetch_range(session: Any, url: str, start: int, stop: int, timeout: float) -> tuple[bytes, int]:
    """Return the bytes from `start` up to `stop` or the file's end, and the file's size."""
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    response = session.get(url, headers=headers, timeout=timeout)
    response.raise_for_status()
    content_range = re.fullmatch(rf"bytes {start}-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if content_range:
        file_size = int(content_range[1])
        if len(response.content) == min(stop, file_size) - start:
            return response.content, file_size
    raise OSError("the answer is not the range of bytes that was asked for")
