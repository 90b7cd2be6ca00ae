"""One layer of SoilGrids as its VRT file describes it: a global grid, and the GeoTIFF tiles that cover the land."""

import posixpath
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
from pyproj import CRS

from xsoilcnn.geo.grid import Grid
from xsoilcnn.soilgrids.catalogue import Layer
from xsoilcnn.soilgrids.ranges import ROWS_PER_BLOCK
from xsoilcnn.soilgrids.server import PermanentError, Server

# SoilGrids' projection. The files name it by a private code, which PROJ rejects.
HOMOLOSINE = "+proj=igh +datum=WGS84 +units=m"
NODATA = -32768
# Added before rounding down, so that a centre on the edge between two of a tile's cells belongs to the second.
EDGE_TOLERANCE_CELLS = 1e-9


@dataclass(frozen=True, eq=False)
class Mosaic:
    """The tiles of one layer, and where each lies on the layer's grid.

    A few tiles are stretched over more cells than they have, or lie at a fraction of a cell. The coarsest come first,
    so that finer ones overwrite them.

    Attributes
    ----------
    paths : list of str
        Each tile's path on the server.
    grid_rectangles : ndarray of shape (n_tiles, 4)
        The cells of `grid` that each tile covers, as (top, left, n_rows, n_columns).
    tile_rectangles : ndarray of shape (n_tiles, 4)
        The tile's own cells that are shown there, in the same form.
    """

    server: Server
    layer: Layer
    grid: Grid
    paths: list[str]
    grid_rectangles: np.ndarray
    tile_rectangles: np.ndarray

    @classmethod
    def fetch(cls, server: Server, layer: Layer) -> "Mosaic":
        """Fetch and parse the layer's VRT."""
        parse = partial(_parse_vrt, layer.variable)
        grid, paths, grid_rectangles, tile_rectangles = server.document(layer.path, parse)
        return cls(server, layer, grid, paths, grid_rectangles, tile_rectangles)

    def sample(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the values at Homolosine coordinates, in conventional units, and NaN where SoilGrids has none."""
        rows, columns, is_on_grid = self.grid.locate(x, y)
        centres = np.stack([rows, columns], axis=-1) + 0.5
        values = np.full(x.shape, np.nan)
        for tile in self._tiles_near(rows[is_on_grid], columns[is_on_grid]):
            corner, size = self.grid_rectangles[tile].reshape(2, 2)
            # Where each cell's centre lies in the tile, as a fraction of its height and width.
            fractions = (centres - corner) / size
            is_in_tile = is_on_grid & ((fractions >= 0) & (fractions < 1)).all(axis=-1)
            if is_in_tile.any():
                stored = self._read_tile(tile, fractions[is_in_tile])
                converted = stored / self.layer.quantity.divisor
                values[is_in_tile] = np.where(stored == NODATA, values[is_in_tile], converted)
        return values

    def _tiles_near(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the numbers of the tiles that overlap the bounding box of some cells."""
        if len(rows) == 0:
            return np.empty(0, np.int64)
        tops, lefts, heights, widths = self.grid_rectangles.T
        overlaps_rows = (tops < rows.max() + 1) & (tops + heights > rows.min())
        overlaps_columns = (lefts < columns.max() + 1) & (lefts + widths > columns.min())
        return np.flatnonzero(overlaps_rows & overlaps_columns)

    def _read_tile(self, tile: int, fractions: np.ndarray) -> np.ndarray:
        """Return a tile's stored integers at `fractions` of its height and width, of shape (n_points, 2)."""
        corner, size = self.tile_rectangles[tile].reshape(2, 2)
        rows, columns = np.floor(corner + fractions * size + EDGE_TOLERANCE_CELLS).astype(np.int64).T
        blocks, rows_in_block = np.divmod(rows, ROWS_PER_BLOCK)
        needed_blocks, block_positions = np.unique(blocks, return_inverse=True)
        cells = np.concatenate(self.server.bands(self.paths[tile], needed_blocks.tolist()))
        return cells[block_positions * ROWS_PER_BLOCK + rows_in_block, columns]


def _parse_vrt(folder: str, content: bytes) -> tuple[Grid, list[str], np.ndarray, np.ndarray]:
    """Return the grid, paths and rectangles of a `Mosaic`, from a VRT that lies in `folder` on the server."""
    try:
        root = ElementTree.fromstring(content)
        geotransform = [float(number) for number in root.findtext("GeoTransform", "").split(",")]
        west, cell_width, _, north, _, y_step = geotransform
        n_rows = int(root.attrib["rasterYSize"])
        n_columns = int(root.attrib["rasterXSize"])
        sources = root.findall("VRTRasterBand/*[SourceFilename]")
        file_names = [source.findtext("SourceFilename", "") for source in sources]
        grid_rectangles = _parse_rectangles(sources, "DstRect")
        tile_rectangles = _parse_rectangles(sources, "SrcRect")
    except (ElementTree.ParseError, ValueError, LookupError):
        raise OSError("the answer is not a VRT") from None

    paths = [posixpath.normpath(posixpath.join(folder, name)) for name in file_names]
    are_in_folder = all(path.startswith(f"{folder}/") for path in paths)
    has_empty_tile = (grid_rectangles[:, 2:] <= 0).any()
    if not paths or not are_in_folder or has_empty_tile:
        raise PermanentError("the VRT is not a mosaic of tiles in its own folder")

    grid = Grid(west, north, cell_width, -y_step, n_rows, n_columns, CRS(HOMOLOSINE))
    tile_cells_per_grid_cell = (tile_rectangles[:, 2:] / grid_rectangles[:, 2:]).prod(axis=1)
    coarsest_first = np.argsort(tile_cells_per_grid_cell.round(6), kind="stable")
    quoted_paths = [quote(paths[tile]) for tile in coarsest_first]
    return grid, quoted_paths, grid_rectangles[coarsest_first], tile_rectangles[coarsest_first]


def _parse_rectangles(sources: list[ElementTree.Element], tag: str) -> np.ndarray:
    """Return the rectangle `tag` of each source as (top, left, n_rows, n_columns), in shape (n_sources, 4)."""
    rectangles = []
    for source in sources:
        attributes = source.findall(tag)[0].attrib
        rectangles.append([float(attributes[key]) for key in ("yOff", "xOff", "ySize", "xSize")])
    return np.array(rectangles).reshape(-1, 4)
