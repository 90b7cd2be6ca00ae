"""A sample of the cells that a map of a cube will have, drawn from a few of its tiles however large it is."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from pyproj import CRS

from xsoilcnn.cube.blocks import read_block
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import Predictor, find_complete
from xsoilcnn.geo.grid import GridSlice, transformer
from xsoilcnn.samples.dataset import Samples

# At most this many tiles are read of those that hold a sample, and of the others.
N_SAMPLED_TILES = 24
N_OTHER_TILES = 40
# Where fewer of the others than this hold a complete cell, this many are read instead.
MIN_FILLED_TILES = 8
N_TILES_IF_MOSTLY_EMPTY = 160
N_CELLS = 4000


@dataclass(frozen=True, eq=False)
class MapCells:
    """Where and when a map predicts.

    Attributes
    ----------
    x, y : ndarray of shape (n_cells,)
        The centres of complete cells, drawn evenly by area, in the samples' CRS.
    times : ndarray of shape (n_steps,) or None
        The cube's time steps, if its predictors vary in time.
    """

    x: np.ndarray
    y: np.ndarray
    times: np.ndarray | None


def draw_map_cells(samples: Samples, cube: xr.Dataset, rng: np.random.Generator) -> MapCells:
    """Draw cells of `cube` that have all the samples' predictors. A cube with none of those is a mask."""
    reader = _TileReader(samples, cube, rng)
    sampled_tiles = reader.tiles_with_samples()
    other_tiles = np.setdiff1d(np.arange(reader.n_tiles), sampled_tiles)

    # Tiles with samples are drawn apart, so that the cells are found even in a cube that is nearly all empty.
    near_samples = reader.read_some(sampled_tiles, N_SAMPLED_TILES)
    elsewhere = reader.read_some(other_tiles, N_OTHER_TILES)
    if len(elsewhere) < MIN_FILLED_TILES and len(other_tiles) > N_OTHER_TILES:
        elsewhere = reader.read_some(other_tiles, N_TILES_IF_MOSTLY_EMPTY)
    if not near_samples and not elsewhere:
        raise ValueError(
            "No complete cell was found in the cube, so there is no map to match the folds to. "
            "Cut the cube down to the area that you will map, or use resampling=xs.SpatialCV()."
        )

    cells = pd.concat(near_samples + elsewhere)
    cumulative_share = (cells.area.cumsum() / cells.area.sum()).to_numpy()
    drawn = cells.iloc[np.searchsorted(cumulative_share, (np.arange(N_CELLS) + 0.5) / N_CELLS)]
    to_samples_crs = transformer(reader.grid.crs, CRS.from_wkt(samples.recipe.crs))
    x, y = to_samples_crs.transform(drawn.x.to_numpy(), drawn.y.to_numpy())
    is_placed = np.isfinite(x + y)
    return MapCells(x[is_placed], y[is_placed], reader.times)


class _TileReader:
    """Reads tiles of a cube, one time step at a time. They are numbered by row, then by column, then by step."""

    def __init__(self, samples: Samples, cube: xr.Dataset, rng: np.random.Generator) -> None:
        layers = Layers(cube)
        # Derived layers are left out: they are missing about where their inputs are, and dearer to read.
        known = {predictor.name: predictor for predictor in (*samples.recipe.derived_inputs, *samples.predictors)}
        self._predictors = [known[name] for name in layers.names if name in known]
        if not self._predictors:
            self._predictors = [Predictor(name) for name in layers.names]
        self._names = [predictor.name for predictor in self._predictors]
        self._layers = layers.as_predictors(self._predictors)
        self._samples = samples
        self._rng = rng
        self.grid = layers.grid

        n_steps = layers.count_steps(self._names)
        self.times = layers.times.values if n_steps else None
        self._tile_rows, self._tile_columns = layers.tile_shape(len(self._names))
        n_down = math.ceil(self.grid.rows / self._tile_rows)
        n_across = math.ceil(self.grid.columns / self._tile_columns)
        self._shape = (n_down, n_across, max(1, n_steps))
        self.n_tiles = math.prod(self._shape)

    def tiles_with_samples(self) -> np.ndarray:
        """Return the numbers of the tiles that hold a sample, in order."""
        samples = self._samples
        to_grid_crs = transformer(CRS.from_wkt(samples.recipe.crs), self.grid.crs)
        rows, columns, is_inside = self.grid.locate(*to_grid_crs.transform(samples.x, samples.y))
        steps = np.zeros(len(samples), int)
        centres = samples.cell_centres
        if self.times is not None and "time" in centres:
            steps = pd.Index(self.times).get_indexer_for(pd.Index(centres.time))
        is_inside &= steps >= 0
        positions = np.array([rows // self._tile_rows, columns // self._tile_columns, steps])
        return np.unique(np.ravel_multi_index(tuple(positions[:, is_inside]), self._shape))

    def read_some(self, tiles: np.ndarray, n_tiles: int) -> list[pd.DataFrame]:
        """Read up to `n_tiles`, spread through `tiles`, and return cells of each that has any complete ones.

        Each cell has its `x` and `y`, and the `area` that it stands for among all of `tiles`.
        """
        if not len(tiles):
            return []
        tables = []
        for run in np.array_split(tiles, min(n_tiles, len(tiles))):
            cells = self._read_cells(self._rng.choice(run))
            if len(cells):
                tables.append(cells.assign(area=cells.area * len(run)))
        return tables

    def _read_cells(self, tile: int) -> pd.DataFrame:
        down, across, step = map(int, np.unravel_index(tile, self._shape))
        span = GridSlice(down * self._tile_rows, across * self._tile_columns, self._tile_rows, self._tile_columns)
        span = self.grid.clip(span)
        block = read_block(self._layers, self._names, step, span)
        rows, columns = np.nonzero(find_complete(block[None], self._predictors)[0])

        drawn = np.sort(self._rng.choice(len(rows), min(N_CELLS, len(rows)), replace=False))
        x, y = self.grid.centres(span.top + rows[drawn], span.left + columns[drawn])
        cell_area = np.cos(np.radians(y)) if self.grid.crs.is_geographic else 1.0
        return pd.DataFrame({"x": x, "y": y, "area": cell_area * len(rows) / max(1, len(drawn))})
