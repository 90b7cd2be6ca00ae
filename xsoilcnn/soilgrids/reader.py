"""SoilGrids as a lazy cube, and as a wide table at points.

Both carry places to Homolosine one by one. So a cell equals the point at its centre, and the projection's cuts, which
tear windows apart, need no care.
"""

import math
from collections.abc import Iterable, Sequence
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
from xsoilcnn.cube.resample import COARSENING
from xsoilcnn.cube.sources import Source, frame_of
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

CELL = 250.0
CHUNK = 512
MAX_PLACES = 8  # along the side of a coarser cell
CREDIT = "ISRIC SoilGrids 2.0 (Poggio et al. 2021, doi:10.5194/soil-7-217-2021), CC BY 4.0"


def open_cube(
    variables: Names,
    depths: Names = "0_5cm",
    *,
    bounds: Sequence[float] | None = None,
    crs: Any = None,
    resolution: float | None = None,
    like: Source | None = None,
    statistics: Names = "mean",
    server: Server = Server(),  # noqa: B008
) -> xr.Dataset:
    """Open SoilGrids as a lazy cube, with one float32 variable per layer, such as ``clay|0_5cm``.

    The call fetches each layer's index, and computing fetches its cells. A request that fails is an error.

    Parameters
    ----------
    variables, depths
        Keys of `PROPERTIES`, and items of `DEPTHS`. ``ocs`` always comes for 0–30 cm.
    bounds, crs, resolution
        (west, south, east, north), their CRS, and the side of a cell in its units. By default they are longitudes and
        latitudes, and a cell is 250 m from north to south. A `west` above `east` crosses the antimeridian.
    like
        Instead of `bounds`, a file or an xarray object whose grid the cube takes. A cell gets the value at its centre
        or, from 375 m, the mean at up to 8 × 8 places in it.
    statistics
        Of "mean", "Q0.05", "Q0.5", "Q0.95" and "uncertainty". All but the mean add to the name, as in
        ``clay|0_5cm_q_5``.
    server
        The base URL, cache, timeout and retries.
    """
    layers = choose_layers(variables, depths, statistics)
    if (bounds is None) == (like is None) or (like is not None and (crs, resolution) != (None, None)):
        raise ValueError("Give either bounds=(west, south, east, north), with any crs and resolution, or like= a grid.")
    frame = frame_of(like, None) if like is not None else _frame_around(bounds, as_crs(crs or 4326), resolution)
    grid = frame.grid
    ratio = max(grid.cell_height, grid.cell_width) * metres_per_unit(grid.crs) / CELL
    places = min(math.ceil(ratio), MAX_PLACES) if ratio >= COARSENING else 1
    chunks = frame.chunks((min(CHUNK, 2 * CHUNK // places),) * 2)
    rows, columns = (da.arange(sum(sizes), chunks=(sizes,)) for sizes in chunks)
    # One block of projected places serves every layer.
    projected = da.blockwise(
        partial(_project, grid, places), "yxpc", rows, "y", columns, "x",
        new_axes={"p": places**2, "c": 2}, align_arrays=False, meta=np.empty((0,) * 4), token="homolosine",
    )  # fmt: skip
    arrays = {}
    for layer, mosaic in zip(layers, _mosaics(server, layers), strict=True):
        values = da.blockwise(
            _mean_at, "yx", projected, "yxpc", mosaic=dask.delayed(mosaic, traverse=False),
            concatenate=True, meta=np.empty((0, 0), np.float32), token="soilgrids",
        )  # fmt: skip
        label = f"{layer.measure.long_name}, {layer.depth.replace('_', '–')}, {layer.statistic}"
        attrs = {"long_name": label, "units": layer.measure.units}
        arrays[layer.name] = xr.Variable(frame.dims, frame.flip(values), attrs)
    return frame.dataset(arrays).assign_attrs(source=CREDIT)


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
    """Return the `points`, in order, with one more column per layer, such as ``clay|0_5cm``.

    A point gets NaN where SoilGrids has no value, as on water or in towns. A request that fails is an error.

    Parameters
    ----------
    points, x, y, crs
        As in ``cube.dsm.prepare``: a GeoDataFrame, or a DataFrame or file with coordinates in `crs`.
    variables, depths, statistics, server
        As in `open_cube`.
    """
    layers, table = choose_layers(variables, depths, statistics), read_table(points)
    if taken := [layer.name for layer in layers if layer.name in table]:
        raise ValueError(f"The points already have the columns {join_names(taken)}. Drop or rename them first.")
    given = read_points(table, x, y, crs)
    require_on_earth(given)
    projected = given.to_crs(CRS(HOMOLOSINE))
    placed = np.isfinite(projected.x + projected.y)
    if len(lost := np.flatnonzero(~placed & np.isfinite(given.x + given.y))):
        raise ValueError(
            f"{len(lost)} point(s), such as ({given.x[lost[0]]:g}, {given.y[lost[0]]:g}), are not on the Earth in "
            f"{given.crs.name}. Check crs=, and that x and y are not swapped."
        )
    values = np.full((len(layers), len(table)), np.nan)
    if placed.any():
        blocks = square_blocks(projected.x[placed], projected.y[placed], CHUNK * CELL)
        groups = [np.flatnonzero(placed)[own] for own in pd.Series(blocks).groupby(blocks).indices.values()]
        jobs = [
            partial(m.sample, projected.x[own], projected.y[own]) for m in _mosaics(server, layers) for own in groups
        ]
        values[:, np.concatenate(groups)] = np.concatenate(_in_parallel(server, jobs)).reshape(len(layers), -1)
    return without_file_rows(table).assign(**{layer.name: column for layer, column in zip(layers, values, strict=True)})


_mosaic = lru_cache(128)(Mosaic.fetch)


def _mosaics(server: Server, layers: Sequence[Layer]) -> tuple[Mosaic, ...]:
    return _in_parallel(server, [partial(_mosaic, server, layer) for layer in layers])


def _in_parallel(server: Server, jobs: Iterable[Any]) -> tuple[Any, ...]:
    """The work is waiting, so it takes a thread per connection and not per core."""
    return dask.compute(*(dask.delayed(job)() for job in jobs), scheduler="threads", num_workers=server.connections)


def _frame_around(bounds: Any, crs: CRS, resolution: float | None) -> GridCoords:
    cell = CELL / metres_per_unit(crs) if resolution is None else as_float("resolution", resolution, zero=False)
    west, south, east, north = np.asarray(bounds, float) if np.shape(bounds) == (4,) else np.full(4, np.nan)
    on_earth = not crs.is_geographic or (max(abs(south), abs(north)) <= 90 and max(abs(west), abs(east)) <= 360)
    east += 360 * (crs.is_geographic and west > 0 > east)
    if not (on_earth and west < east and south < north and math.isfinite(west + south + east + north)):
        raise ValueError(f"bounds must be (west, south, east, north) in {crs.name}, not {bounds}. See also crs=.")
    rows, columns = (max(1, math.ceil(side / cell - 1e-6)) for side in (north - south, east - west))
    grid = Grid(west, north, cell, cell, rows, columns, crs)
    x, y = grid.centres(np.arange(rows), np.arange(columns))
    return GridCoords(grid, xr.Variable("y", y), xr.Variable("x", x), (1, 1))


def _project(grid: Grid, places: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The Homolosine (row, column, place, coordinate) of evenly spread places in each cell."""
    down, across = (np.indices((places, places)).reshape(2, -1) + 0.5) / places - 0.5
    x, y = np.broadcast_arrays(*grid.centres(rows[:, None, None] + down, columns[:, None] + across))
    return np.stack(transformer(grid.crs, CRS(HOMOLOSINE)).transform(x, y), axis=-1)


def _mean_at(projected: np.ndarray, mosaic: Mosaic) -> np.ndarray:
    values = mosaic.sample(projected[..., 0], projected[..., 1])
    with np.errstate(invalid="ignore"):
        return (np.nansum(values, axis=-1) / np.isfinite(values).sum(axis=-1)).astype(np.float32)
