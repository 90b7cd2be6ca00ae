"""`prepare`: from a cube and points to samples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_float, as_windows, require_choice
from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn.cube.derived import DerivedLayer, as_derived_layers
from xsoilcnn.cube.layers import Layers
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.geo.grid import Grid
from xsoilcnn.samples.advice import (
    FROM_TABLE,
    warn_of_pooled_rows,
    warn_of_rows_that_need_no_raster,
    warn_of_undeclared_classes,
)
from xsoilcnn.samples.dataset import assemble_samples
from xsoilcnn.samples.dates import NO_DATE, NO_STEP, Period, match_steps, time_column
from xsoilcnn.samples.declarations import Dummies, Names, declare_predictors, require_derivable, settle_types
from xsoilcnn.samples.depth_columns import DepthUnits
from xsoilcnn.samples.depths import DepthColumns, depth_names
from xsoilcnn.samples.patch_cache import MemoryCache, StoreCache
from xsoilcnn.samples.patches import Windows
from xsoilcnn.samples.placement import describe_misplacement, require_unswapped_on_data, require_unswapped_on_grid
from xsoilcnn.samples.points import Points, read_points
from xsoilcnn.samples.recipe import EDGES, Edge, make_recipe
from xsoilcnn.samples.scan import PatchScan, scan_patches, snap_to_data
from xsoilcnn.samples.screening import Screening, Subsample, quality_attrs
from xsoilcnn.samples.targets import CompositionChoice, MinimumChoice, TableNodata, TargetDeclaration, TransformChoice
from xsoilcnn.tables.files import TableSource

# Larger patches are not kept from the scan, but read again when they are used.
VALUES_IN_MEMORY = 2**27  # 512 MB of float32


def prepare(
    cube: xr.Dataset,
    points: TableSource,
    target: Names,
    *,
    windows: int | Iterable[int],
    derived: DerivedLayer | Iterable[DerivedLayer] = (),
    transform: TransformChoice = None,
    composition: CompositionChoice = "auto",
    depth: DepthColumns = "auto",
    depth_units: DepthUnits = None,
    x: str | None = None,
    y: str | None = None,
    crs: Any = None,
    profile: str | None = None,
    time: str | None = None,
    time_period: Period = None,
    categorical: Names = (),
    percentage: Names = (),
    dummy: Dummies = "auto",
    percentage_limits: tuple[float, float] = (0, 100),
    na_below: Mapping[str, float] | None = None,
    target_min: MinimumChoice = None,
    target_nodata: TableNodata = None,
    units: str | Mapping[str, str] | None = None,
    edge: Edge = "fill",
    snap_metres: float = 0,
    subsample: Subsample | Mapping[str, Any] | None = None,
    store: Any = None,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Pair each point with the patch of predictors around it.

    The chunks under the points are read once now, to decide which points to keep. The patches are a raw
    Dask array: kept from that reading up to 512 MB, and beyond that read again when computed.
    ``samples.dsm.dropped`` lists the points that were lost and why.

    Parameters
    ----------
    points : GeoDataFrame, DataFrame, str or path
        The observations, or the path or URL of a CSV, Excel, Parquet or vector file of them. Names match its
        columns in any letter case. Its other columns become coordinates of the result.
    target : str or list of str
        The column to model, or several. With several, a row needs at least one.
    windows : int or list of int
        Odd patch sides, in cells. The largest is stored, and smaller ones are crops of it.
    derived : DerivedLayer or list of DerivedLayer, default ()
        Further predictors to compute from the cube's layers, such as ``xs.WindowMean("ndvi", 31)`` and
        ``xs.Slope("dem")``. A model computes them again from any cube that it maps.
    transform : {None, "log", "log1p"} or dict, default None
        The scale to model on, or a mapping by target. Results come back in native units.
    composition : "auto", list of str or None, default "auto"
        Targets that are parts of a whole. They are modelled as log-ratios, and map to percentages that sum to 100.
        By default, targets called sand, silt and clay. None models each by itself.
    depth : "auto", (str, str) or None, default "auto"
        The columns of each row's top and bottom. A profile's layers then make one sample, and the map gains
        a ``depth`` dimension. By default ``top`` and ``bottom``, if they hold several standard layers, as from
        ``xs.harmonize_depths``. Other rows that look like layers are refused. None pools them.
    depth_units : {"cm", "m", "dm", "mm", "in", "ft"}, optional
        The units of the depths. By default cm, and depths whose names or sizes suggest another unit are refused.
    x, y : str, optional
        The coordinate columns. By default the geometry, or columns with the usual names.
    crs : str, int or CRS, optional
        The CRS of the points, where they have no geometry that gives it.
    profile : str, optional
        A column of profile ids. Rows of one profile, like rows of one cell, are never split by a fold.
    time : str, optional
        The column of dates, for a cube with time steps. By default, the one called date or time.
        Each point takes the values of its own date, and is dropped if the cube lacks it.
    time_period : {"D", "M", "Y"}, optional
        Match a point with the step in its day, month or year. By default the day must match,
        or the second if the cube has several steps a day.
    categorical, percentage : str or list of str, default ()
        The predictors that hold classes, and those that hold percentages. Each is a name, or a regular expression
        for whole names. The others are continuous, or dummies.
    dummy : "auto" or list of str, default "auto"
        The predictors that are 0 or 1, named in the same way. By default, those that are 0 or 1 at every point.
    percentage_limits : (float, float), default (0, 100)
        The range that percentages are clipped to.
    na_below : dict, optional
        Per name or regular expression, a value at or below which the predictor is missing.
    target_min : float or dict, optional
        Targets at or below it count as not measured. It may be a mapping by target. A composition keeps its zeros.
    target_nodata : float, list of float or False, optional
        The code, or all the codes, for "not measured"; False if there are none. By default, a target that looks like
        one, such as -9999, is refused.
    units : str or dict, optional
        The target's units, or a mapping for several targets. They label the map.
    edge : {"fill", "strict"}, default "fill"
        "fill" needs only the centre cell, and fills missing context with the training mean.
        "strict" needs the whole window, here and in the model's maps.
    snap_metres : float, default 0
        A point on missing data moves to the nearest complete cell whose centre is this near.
        ``snap_distance`` records how far. Points off the grid never move.
    subsample : Subsample or dict, optional
        A `Subsample`, or its arguments, to keep a share of the points for a trial run.
    store : str, path or Zarr store, optional
        A new Zarr store, by path or URL, to write the samples to in one reading and in bounded memory.
    storage_options : dict, optional
        Options for the file system of a `store` that is a URL, such as credentials.

    Returns
    -------
    xarray.Dataset
        ``patches`` on (sample, predictor, patch_y, patch_x) and one variable per target, in the points' order.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape()
    >>> cube.dsm.prepare(profiles, "soc_stock", windows=(3, 9)).patches.shape
    (400, 6, 9, 9)
    >>> derived = [xs.WindowMean("ndvi", 31), xs.Slope("elevation")]
    >>> cube.dsm.prepare(profiles, "soc_stock", windows=3, derived=derived).predictor.values[-2:].tolist()
    ['ndvi_mean31', 'elevation_slope']
    """
    targets = TargetDeclaration.from_arguments(target, transform, composition, units, target_min, target_nodata)
    windows = as_windows(windows)
    derived = as_derived_layers(derived)
    require_choice("edge", edge, EDGES)
    as_float("snap_metres", snap_metres)
    if isinstance(subsample, Mapping):
        subsample = Subsample(**subsample)

    # Describe the predictors. No value is read yet.
    cube_layers = Layers(cube)
    grid = cube_layers.grid
    layer_attrs = {name: cube_layers.attrs(name) for name in cube_layers.names}
    predictors = declare_predictors(
        layer_attrs | {layer.name: {} for layer in derived},
        categorical=categorical,
        percentage=percentage,
        dummy=dummy,
        percentage_limits=percentage_limits,
        na_below=na_below,
    )
    require_derivable(derived, cube_layers, predictors)
    layers = cube_layers.as_predictors(predictors).with_derived(derived, predictors)
    stack = layers.stack(layers.names, layers.coords.chunks(layers.tile_shape(len(predictors))))

    # Find each point's time step and cell.
    as_read = read_points(points, x, y, crs, [*targets.properties, time, *depth_names(depth)], profile)
    targets, as_read = targets.resolve_depths(as_read, depth, depth_units, profile, time_column(as_read.table, time))
    placed = _in_grid_coordinates(as_read, grid)
    screening = Screening(placed, targets, profile)
    rows, columns, is_inside = grid.locate(placed.x, placed.y)
    require_unswapped_on_grid(as_read, grid, is_inside)
    screening.drop(~is_inside, "outside the grid", describe_misplacement(as_read, grid))
    time, steps = _find_steps(layers, placed.table, time, time_period, screening)
    cells = np.column_stack([steps, rows, columns])
    if subsample is not None:
        is_chosen = subsample.keep(placed.x[screening.is_kept], placed.y[screening.is_kept])
        screening.drop_among_kept(~is_chosen, "not in the subsample")

    # Read the cube under the points, and drop those without data.
    is_scanned = screening.is_kept
    n_values = is_scanned.sum() * len(predictors) * windows[-1] ** 2
    patch_cache = _choose_patch_cache(store, storage_options, n_values)
    reader = _PatchReader(stack, grid, predictors, windows[-1], edge, patch_cache)
    scan, cells, snap_distances = reader.scan_and_snap(as_read, placed, cells, is_scanned, snap_metres)
    screening.drop_incomplete(scan.is_missing, predictors)
    is_lacking = scan.has_gaps if edge == "strict" else scan.is_missing
    screening.drop_incomplete(is_lacking[screening.is_kept[is_scanned]], predictors, "incomplete window")
    screening.require_domain()

    is_kept = screening.is_kept
    centres = scan.centres[is_kept[is_scanned]]
    recipe = make_recipe(
        targets,
        settle_types(predictors, centres, dummy),
        grid.crs,
        windows,
        resolution=grid.resolution,
        origin=(grid.west, grid.north),
        edge=edge,
        profile=profile,
        time=time,
        derived=derived,
        derived_inputs=predictors,
        options={
            "target_min": target_min,
            "snap_metres": snap_metres,
            "subsample": asdict(subsample) if subsample else None,
        },
    )
    warn_of_undeclared_classes(recipe.predictors, centres)
    warn_of_rows_that_need_no_raster(placed, cube_layers.names, is_inside)
    if depth is not None:
        warn_of_pooled_rows(placed, steps, is_kept)

    cell_coords = {"grid_row": cells[is_kept, 1], "grid_column": cells[is_kept, 2]}
    if time is not None:
        cell_coords |= {"time_step": steps[is_kept], "step_time": layers.times.values[steps[is_kept]]}
    if snap_metres:
        cell_coords["snap_distance"] = snap_distances[is_kept]
    patches = reader.patches(scan, cells[is_scanned], is_kept[is_scanned])
    samples = assemble_samples(patches, placed, screening.observed, is_kept, recipe, cell_coords)
    samples = samples.assign_attrs(screening.dropped_attrs() | quality_attrs(recipe.predictors, is_lacking, centres))
    return patch_cache.finish(samples) if patch_cache else samples


def _in_grid_coordinates(points: Points, grid: Grid) -> Points:
    projected = points.to_crs(grid.crs)
    return Points(projected.table, grid.wrap_longitude(projected.x), projected.y, grid.crs)


def _find_steps(
    layers: Layers, table: pd.DataFrame, time: str | None, period: Period, screening: Screening
) -> tuple[str | None, np.ndarray]:
    """Return the column of dates and each row's time step, and drop the rows that have none.

    If the layers do not change with time, the column is None and every step is 0.
    """
    n_steps = layers.count_steps(layers.names)
    if time is not None and n_steps == 0:
        raise ValueError(
            f"time= was given, but no layer has a dimension called time. Rename it, if one has. {FROM_TABLE}"
        )
    if time is None and n_steps <= 1:
        return None, np.zeros(len(table), np.int64)
    column = time_column(table, time)
    steps = match_steps(table, column, layers.times.values, period)
    screening.drop(steps == NO_DATE, "missing date")
    screening.drop(steps == NO_STEP, "date not in the cube", "For monthly or yearly layers, pass time_period=.")
    return column, steps


def _choose_patch_cache(store: Any, storage_options: StorageOptions, n_values: int) -> MemoryCache | StoreCache | None:
    if store is not None:
        return StoreCache(Location(store, storage_options))
    return MemoryCache() if n_values <= VALUES_IN_MEMORY else None


@dataclass(frozen=True, eq=False)
class _PatchReader:
    """Reads the patches around cells, which have shape (n_points, 3): time step, row and column."""

    stack: da.Array
    grid: Grid
    predictors: Sequence[Predictor]
    window: int
    edge: Edge
    patch_cache: MemoryCache | StoreCache | None

    def scan_and_snap(
        self, as_read: Points, placed: Points, cells: np.ndarray, is_scanned: np.ndarray, snap_metres: float
    ) -> tuple[PatchScan, np.ndarray, np.ndarray]:
        """Scan the points in `is_scanned`, moving those on missing data by up to `snap_metres`.

        Return the scan, and for all points their final cells and the distances that they moved.
        """
        scan = self._scan(cells[is_scanned])
        distances = np.zeros(len(cells))
        is_on_gap = np.zeros(len(cells), bool)
        is_on_gap[is_scanned] = scan.is_missing.any(axis=1)
        if not is_on_gap.any():
            return scan, cells, distances

        def has_data(which: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
            centres = Windows(self.stack, np.column_stack([cells[which, 0], rows, columns]), 1, self.grid.wraps)
            return scan_patches(centres, self.predictors).is_missing.sum(axis=1) == 0

        require_unswapped_on_data(as_read, self.grid, is_scanned, ~is_on_gap, has_data)
        if not snap_metres:
            return scan, cells, distances

        x, y = placed.x[is_on_gap], placed.y[is_on_gap]
        snapped = cells.copy()
        snapped[is_on_gap], distances[is_on_gap] = snap_to_data(
            self.stack, self.grid, self.predictors, cells[is_on_gap], x, y, snap_metres
        )
        return self._scan(snapped[is_scanned]), snapped, distances

    def patches(self, scan: PatchScan, cells: np.ndarray, is_kept: np.ndarray) -> da.Array:
        """Return the patches of those scanned `cells` that are kept: from the cache, or else lazily from the cube."""
        if self.patch_cache:
            return self.patch_cache.patches(scan, is_kept)
        return Windows(self.stack, cells[is_kept], self.window, self.grid.wraps).to_dask()

    def _scan(self, cells: np.ndarray) -> PatchScan:
        needs_whole_window = self.patch_cache is not None or self.edge == "strict"
        windows = Windows(self.stack, cells, self.window if needs_whole_window else 1, self.grid.wraps)
        writer = self.patch_cache.writer(windows) if self.patch_cache else None
        return scan_patches(windows, self.predictors, writer)
