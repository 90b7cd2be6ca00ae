"""SoilGrids as a lazy cube, and as a wide table at points.

Both project each point to Homolosine by itself, and look its value up. So a cell equals the point at its centre, and
the projection's cuts, which would tear a window apart, need no care.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from pyproj import CRS

from xsoilcnn._core.checks import as_float, join_names
from xsoilcnn._core.groups import square_blocks
from xsoilcnn.cube.resample import MIN_COARSENING_RATIO
from xsoilcnn.cube.sources import RasterSource, read_grid_coords
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.geo.grid import Grid, metres_per_unit, transformer
from xsoilcnn.samples.declarations import Names
from xsoilcnn.samples.placement import require_on_earth
from xsoilcnn.samples.points import as_crs, read_points
from xsoilcnn.soilgrids.catalogue import Layer, choose_layers
from xsoilcnn.soilgrids.mosaic import HOMOLOSINE, Mosaic
from xsoilcnn.soilgrids.server import Server
from xsoilcnn.tables.cells import without_file_rows
from xsoilcnn.tables.files import TableSource, read_table

SOILGRIDS_CELL_METRES = 250.0
# The side of a chunk of the cube, and of the squares in which points are looked up together.
CHUNK_CELLS = 512
# A cell that is coarser than SoilGrids' is averaged over a square of points, with at most so many along a side.
MAX_POINTS_PER_SIDE = 8
CREDIT = "ISRIC SoilGrids 2.0 (Poggio et al. 2021, doi:10.5194/soil-7-217-2021), CC BY 4.0"


# A cube


def open_cube(
    variables: Names,
    depths: Names = "0_5cm",
    *,
    bounds: Sequence[float] | None = None,
    crs: Any = None,
    resolution: float | None = None,
    like: RasterSource | None = None,
    statistics: Names = "mean",
    server: Server = Server(),  # noqa: B008
) -> xr.Dataset:
    """Open SoilGrids as a lazy cube.

    The call fetches each layer's index, and computing fetches its cells. A request that fails is an error. A cell gets
    the value at its centre or, from a side of 375 m, the mean at up to 8 × 8 points in it.

    Parameters
    ----------
    variables : str or sequence of str
        Keys of `PROPERTIES`, such as "clay" and "soc".
    depths : str or sequence of str, default "0_5cm"
        Items of `DEPTHS`. The carbon stock, "ocs", always comes for 0–30 cm.
    bounds : sequence of float, optional
        The box (west, south, east, north), in `crs`. In degrees, a west above east crosses the antimeridian.
    crs : CRS or what pyproj takes for one, optional
        The CRS of `bounds` and of the cube. The default is longitude and latitude, EPSG:4326.
    resolution : float, optional
        The side of a cell, in the units of `crs`. By default a cell is 250 m from north to south.
    like : str, path or xarray object, optional
        A file or an xarray object whose grid the cube takes. Give it instead of `bounds`, `crs` and `resolution`.
    statistics : str or sequence of str, default "mean"
        Any of "mean", "Q0.05", "Q0.5", "Q0.95" and "uncertainty". All but the mean add to the layer's name, as in
        ``clay|0_5cm_q_5``.
    server : Server, default Server()
        The base URL, cache, timeout and retries.

    Returns
    -------
    xarray.Dataset
        One float32 variable per layer, such as ``clay|0_5cm``, in conventional units. It is NaN where SoilGrids has
        no value.
    """
    layers = choose_layers(variables, depths, statistics)
    if bounds is not None and like is None:
        coords = _coords_from_bounds(bounds, as_crs(crs or 4326), resolution)
    elif like is not None and bounds is None and crs is None and resolution is None:
        coords = read_grid_coords(like, None)
    else:
        raise ValueError("Give either bounds=(west, south, east, north), with any crs and resolution, or like= a grid.")
    # One array of projected points serves every layer.
    points = _lazy_points_in_cells(coords)
    arrays = {}
    for layer, mosaic in zip(layers, _fetch_mosaics(server, layers), strict=True):
        values = da.blockwise(
            _mean_over_points, "yx", points, "yxpc", mosaic=dask.delayed(mosaic, traverse=False),
            concatenate=True, meta=np.empty((0, 0), np.float32), token="soilgrids",
        )  # fmt: skip
        depth = layer.depth.replace("_", "–")
        attrs = {"long_name": f"{layer.quantity.long_name}, {depth}, {layer.statistic}", "units": layer.quantity.units}
        arrays[layer.name] = xr.Variable(coords.dims, coords.flip(values), attrs)
    return coords.dataset(arrays).assign_attrs(source=CREDIT)


def _coords_from_bounds(bounds: Any, crs: CRS, resolution: float | None) -> GridCoords:
    """Return the north-up grid that starts at the box's north-west corner and covers it."""
    if resolution is None:
        cell_size = SOILGRIDS_CELL_METRES / metres_per_unit(crs)
    else:
        cell_size = as_float("resolution", resolution, allow_zero=False)
    west, south, east, north = _check_bounds(bounds, crs)
    # The tolerance keeps a rounding error from adding a row or a column.
    n_rows = max(1, math.ceil((north - south) / cell_size - 1e-6))
    n_columns = max(1, math.ceil((east - west) / cell_size - 1e-6))
    grid = Grid(west, north, cell_size, cell_size, n_rows, n_columns, crs)
    x, y = grid.centres(np.arange(n_rows), np.arange(n_columns))
    return GridCoords(grid, xr.Variable("y", y), xr.Variable("x", x), (1, 1))


def _check_bounds(bounds: Any, crs: CRS) -> tuple[float, float, float, float]:
    """Return (west, south, east, north), with east beyond 180° if the box crosses the antimeridian."""
    message = f"bounds must be (west, south, east, north) in {crs.name}, not {bounds}. See also crs=."
    if np.shape(bounds) != (4,):
        raise ValueError(message)
    west, south, east, north = np.asarray(bounds, float)
    if crs.is_geographic:
        if max(abs(south), abs(north)) > 90 or max(abs(west), abs(east)) > 360:
            raise ValueError(message)
        if west > 0 > east:
            east += 360
    if not (west < east and south < north and math.isfinite(west + south + east + north)):
        raise ValueError(message)
    return west, south, east, north


def _lazy_points_in_cells(coords: GridCoords) -> da.Array:
    """Return the Homolosine x and y of the points that stand for each cell: (n_rows, n_columns, n_points, 2)."""
    grid = coords.grid
    cell_metres = max(grid.cell_height, grid.cell_width) * metres_per_unit(grid.crs)
    size_ratio = cell_metres / SOILGRIDS_CELL_METRES
    points_per_side = min(math.ceil(size_ratio), MAX_POINTS_PER_SIDE) if size_ratio >= MIN_COARSENING_RATIO else 1
    # Chunks of coarse cells are smaller, so that none holds too many points.
    chunk_side = min(CHUNK_CELLS, 2 * CHUNK_CELLS // points_per_side)
    row_chunks, column_chunks = coords.chunks((chunk_side, chunk_side))
    rows = da.arange(grid.rows, chunks=(row_chunks,))
    columns = da.arange(grid.columns, chunks=(column_chunks,))
    return da.blockwise(
        partial(_points_in_cells, grid, points_per_side), "yxpc", rows, "y", columns, "x",
        new_axes={"p": points_per_side**2, "c": 2}, align_arrays=False, meta=np.empty((0, 0, 0, 0)), token="homolosine",
    )  # fmt: skip


def _points_in_cells(grid: Grid, points_per_side: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Compute one chunk of `_lazy_points_in_cells`. The points are spread evenly over each cell."""
    positions = np.indices((points_per_side, points_per_side)).reshape(2, -1)
    # From the cell's centre, in cells.
    row_offsets, column_offsets = (positions + 0.5) / points_per_side - 0.5
    x, y = grid.centres(rows[:, None, None] + row_offsets, columns[:, None] + column_offsets)
    x, y = np.broadcast_arrays(x, y)
    return np.stack(transformer(grid.crs, CRS(HOMOLOSINE)).transform(x, y), axis=-1)


def _mean_over_points(points: np.ndarray, mosaic: Mosaic) -> np.ndarray:
    """Return each cell's mean over those of its points that have a value."""
    values = mosaic.sample(points[..., 0], points[..., 1])
    n_valid = np.isfinite(values).sum(axis=-1)
    with np.errstate(invalid="ignore"):
        return (np.nansum(values, axis=-1) / n_valid).astype(np.float32)


# A table


def at_points(
    points: TableSource,
    variables: Names,
    depths: Names = "0_5cm",
    *,
    x: str | None = None,
    y: str | None = None,
    crs: Any = None,
    statistics: Names = "mean",
    server: Server = Server(),  # noqa: B008
) -> pd.DataFrame:
    """Add SoilGrids' values to a table of points.

    A point gets NaN where SoilGrids has no value, as on water or in towns. A request that fails is an error.

    Parameters
    ----------
    points : GeoDataFrame, DataFrame, str or path
        The points, as in ``cube.dsm.prepare``: a GeoDataFrame, or a table or file with columns of coordinates.
    variables : str or sequence of str
        Keys of `PROPERTIES`, such as "clay" and "soc".
    depths : str or sequence of str, default "0_5cm"
        Items of `DEPTHS`. The carbon stock, "ocs", always comes for 0–30 cm.
    x, y : str, optional
        The columns that hold the coordinates. By default they are recognised by their names.
    crs : CRS or what pyproj takes for one, optional
        The CRS of the coordinates, if the points do not carry one.
    statistics : str or sequence of str, default "mean"
        Any of "mean", "Q0.05", "Q0.5", "Q0.95" and "uncertainty", as in `open_cube`.
    server : Server, default Server()
        The base URL, cache, timeout and retries.

    Returns
    -------
    DataFrame
        The points in their order, with one more column per layer, such as ``clay|0_5cm``, in conventional units.
        A GeoDataFrame stays one.
    """
    layers = choose_layers(variables, depths, statistics)
    table = read_table(points)
    taken = [layer.name for layer in layers if layer.name in table]
    if taken:
        raise ValueError(f"The points already have the columns {join_names(taken)}. Drop or rename them first.")
    projected_x, projected_y = _project_points(table, x, y, crs)
    located = np.flatnonzero(np.isfinite(projected_x + projected_y))
    values = np.full((len(layers), len(table)), np.nan)
    if len(located):
        values[:, located] = _sample_layers(server, layers, projected_x[located], projected_y[located])
    columns = {layer.name: column for layer, column in zip(layers, values, strict=True)}
    return without_file_rows(table).assign(**columns)


def _project_points(table: pd.DataFrame, x: str | None, y: str | None, crs: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the points' Homolosine x and y. They are not finite for a point without coordinates."""
    points = read_points(table, x, y, crs)
    require_on_earth(points)
    projected = points.to_crs(CRS(HOMOLOSINE))
    off_earth = np.flatnonzero(np.isfinite(points.x + points.y) & ~np.isfinite(projected.x + projected.y))
    if len(off_earth):
        first = off_earth[0]
        raise ValueError(
            f"{len(off_earth)} point(s), such as ({points.x[first]:g}, {points.y[first]:g}), are not on the Earth in "
            f"{points.crs.name}. Check crs=, and that x and y are not swapped."
        )
    return projected.x, projected.y


def _sample_layers(server: Server, layers: Sequence[Layer], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the values at Homolosine points, of shape (n_layers, n_points).

    One job looks up one layer at points that lie together, and so share their tiles.
    """
    blocks = square_blocks(x, y, CHUNK_CELLS * SOILGRIDS_CELL_METRES)
    rows_by_block = list(pd.Series(blocks).groupby(blocks).indices.values())
    mosaics = _fetch_mosaics(server, layers)
    jobs = [partial(mosaic.sample, x[rows], y[rows]) for mosaic in mosaics for rows in rows_by_block]
    in_block_order = np.concatenate(_run_in_threads(server, jobs)).reshape(len(layers), -1)
    values = np.empty_like(in_block_order)
    values[:, np.concatenate(rows_by_block)] = in_block_order
    return values


# Fetching


@lru_cache(maxsize=128)
def _fetch_mosaic(server: Server, layer: Layer) -> Mosaic:
    """Fetch a layer's index once in this process, since it is megabytes long."""
    return Mosaic.fetch(server, layer)


def _fetch_mosaics(server: Server, layers: Sequence[Layer]) -> tuple[Mosaic, ...]:
    return _run_in_threads(server, [partial(_fetch_mosaic, server, layer) for layer in layers])


def _run_in_threads(server: Server, jobs: Iterable[Callable[[], Any]]) -> tuple[Any, ...]:
    """Run the jobs on a thread per connection, and not per core, since they mostly wait for the server."""
    tasks = [dask.delayed(job)() for job in jobs]
    return dask.compute(*tasks, scheduler="threads", num_workers=server.connections)
