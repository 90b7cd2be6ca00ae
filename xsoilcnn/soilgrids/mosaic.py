"""One layer's VRT: its grid and its tiles."""

import posixpath
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
from pyproj import CRS

from xsoilcnn.geo.grid import Grid
from xsoilcnn.soilgrids.catalogue import Layer
from xsoilcnn.soilgrids.ranges import BAND
from xsoilcnn.soilgrids.server import PermanentError, Server

# Rows of a GeoTIFF at a URL. We fetch and check their bytes, and GDAL decodes them from memory.
#
# GDAL's own client accepts a reply that is cut short, and can then return wrong cells without an error.


# The files name it by a private code, which PROJ rejects.
HOMOLOSINE = "+proj=igh +datum=WGS84 +units=m"
NODATA = -32768
# In cells. A centre that lies on an edge between a tile's cells belongs to the second.
ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Mosaic:
    """For each of `paths`, the cells that are `taken` from it and where they are `placed` on the grid.

    Both are (top, left, rows, columns). A few tiles are stretched over more cells than they have, or lie at a fraction
    of a cell. The coarsest come first, so that finer ones overwrite them.
    """

    server: Server
    layer: Layer
    grid: Grid
    paths: list[str]
    placed: np.ndarray
    taken: np.ndarray

    @classmethod
    def fetch(cls, server: Server, layer: Layer) -> "Mosaic":
        return cls(server, layer, *server.document(layer.path, partial(_parse, layer.variable)))

    def sample(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The values at Homolosine coordinates, in conventional units. NaN where SoilGrids has none."""
        rows, columns, inside = self.grid.locate(x, y)
        values = np.full(x.shape, np.nan)
        for index in self._tiles_around(rows[inside], columns[inside]):
            corner, size = self.placed[index].reshape(2, 2)
            first, count = self.taken[index].reshape(2, 2)
            # Where each cell's centre lies in the tile, as a share of its sides.
            shares = (np.stack([rows, columns], axis=-1) + 0.5 - corner) / size
            here = inside & ((shares >= 0) & (shares < 1)).all(axis=-1)
            if here.any():
                tile_rows, tile_columns = np.floor(first + shares[here] * count + ROUNDING).astype(np.int64).T
                bands, within = np.divmod(tile_rows, BAND)
                wanted, position = np.unique(bands, return_inverse=True)
                cells = np.concatenate(self.server.bands(self.paths[index], wanted.tolist()))
                stored = cells[position * BAND + within, tile_columns]
                values[here] = np.where(stored == NODATA, values[here], stored / self.layer.measure.divisor)
        return values

    def _tiles_around(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        near = np.full(len(self.placed), len(rows) > 0)
        for axis, cells in enumerate((rows, columns) if len(rows) else ()):
            starts, sizes = self.placed[:, axis], self.placed[:, axis + 2]
            near &= (starts < cells.max() + 1) & (starts + sizes > cells.min())
        return np.flatnonzero(near)


def _parse(folder: str, content: bytes) -> tuple[Grid, list[str], np.ndarray, np.ndarray]:
    try:
        root = ElementTree.fromstring(content)
        west, width, _, north, _, height = map(float, root.findtext("GeoTransform", "").split(","))
        shape = int(root.attrib["rasterYSize"]), int(root.attrib["rasterXSize"])
        sources = root.findall("VRTRasterBand/*[SourceFilename]")
        paths = [posixpath.normpath(posixpath.join(folder, own.findtext("SourceFilename", ""))) for own in sources]
        placed, taken = (
            np.array([_rectangle(own.findall(tag)[0]) for own in sources]).reshape(-1, 4)
            for tag in ("DstRect", "SrcRect")
        )
    except (ElementTree.ParseError, ValueError, LookupError):
        raise OSError("the answer is not a VRT") from None
    if not paths or not all(path.startswith(f"{folder}/") for path in paths) or (placed[:, 2:] <= 0).any():
        raise PermanentError("the VRT is not a mosaic of tiles in its own folder")
    grid = Grid(west, north, width, -height, *shape, CRS(HOMOLOSINE))
    fineness = (taken[:, 2:] / placed[:, 2:]).prod(axis=1)
    order = np.argsort(fineness.round(6), kind="stable")
    return grid, [quote(paths[index]) for index in order], placed[order], taken[order]


def _rectangle(element: ElementTree.Element) -> list[float]:
    return [float(element.attrib[key]) for key in ("yOff", "xOff", "ySize", "xSize")]
