"""One layer's VRT: its grid and its tiles."""

import posixpath
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
from pyproj import CRS

from xsoilcnn.cube.grid import Grid, Span
from xsoilcnn.soilgrids.catalogue import Layer
from xsoilcnn.soilgrids.ranges import BAND
from xsoilcnn.soilgrids.server import Server

# The files name it by a private code, which PROJ rejects.
HOMOLOSINE = "+proj=igh +datum=WGS84 +units=m"
NODATA = -32768


@dataclass(frozen=True, eq=False)
class Mosaic:
    """`boxes` has, for each of `paths`: its top, left, rows and columns on the grid, and its first row and column."""

    server: Server
    layer: Layer
    grid: Grid
    paths: list[str]
    boxes: np.ndarray

    @classmethod
    def fetch(cls, server: Server, layer: Layer) -> "Mosaic":
        return cls(server, layer, *server.document(layer.path, partial(_parse, layer.variable)))

    def sample(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The values at Homolosine coordinates, in conventional units. NaN where SoilGrids has none."""
        rows, columns, inside = self.grid.locate(x, y)
        values = np.full(x.shape, np.nan)
        for index in self._tiles_around(rows[inside], columns[inside]):
            top, left, height, width, first_row, first_column = self.boxes[index]
            here = inside & Span(top, left, height, width).holds(rows, columns)
            if here.any():
                bands, within = np.divmod(rows[here] - top + first_row, BAND)
                wanted, position = np.unique(bands, return_inverse=True)
                cells = np.concatenate(self.server.bands(self.paths[index], wanted.tolist()))
                stored = cells[position * BAND + within, columns[here] - left + first_column]
                values[here] = np.where(stored == NODATA, values[here], stored / self.layer.measure.divisor)
        return values

    def _tiles_around(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        near = np.full(len(self.boxes), len(rows) > 0)
        for axis, cells in enumerate((rows, columns) if len(rows) else ()):
            starts, sizes = self.boxes[:, axis], self.boxes[:, axis + 2]
            near &= (starts <= cells.max()) & (starts + sizes > cells.min())
        return np.flatnonzero(near)


def _parse(folder: str, content: bytes) -> tuple[Grid, list[str], np.ndarray]:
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
    if not paths or not all(path.startswith(f"{folder}/") for path in paths) or (placed != taken)[:, 2:].any():
        raise OSError("the VRT is not a plain mosaic of tiles in its own folder")
    grid = Grid(west, north, width, -height, *shape, CRS(HOMOLOSINE))
    return grid, list(map(quote, paths)), np.column_stack([placed, taken[:, :2]])


def _rectangle(element: ElementTree.Element) -> list[int]:
    return [round(float(element.attrib[key])) for key in ("yOff", "xOff", "ySize", "xSize")]
