"""`prepare`: a cube and points to samples."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import xarray as xr

from xsoilcnn._core.checks import as_float, as_windows, require_choice
from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn.cube.layers import Layers
from xsoilcnn.samples import checks as advice
from xsoilcnn.samples.dataset import assemble
from xsoilcnn.samples.dates import NO_DATE, NO_STEP, Period, match_steps, time_column
from xsoilcnn.samples.declarations import Dummies, Names, declare_predictors, settle_types
from xsoilcnn.samples.depth_columns import DepthUnits
from xsoilcnn.samples.depths import DepthColumns, depth_names
from xsoilcnn.samples.patch_cache import VALUES_IN_MEMORY, InMemory, InStore
from xsoilcnn.samples.patches import Windows
from xsoilcnn.samples.placement import misplacement, require_unswapped_on_data, require_unswapped_on_grid
from xsoilcnn.samples.points import Points, read_points
from xsoilcnn.samples.recipe import EDGES, Edge, Recipe
from xsoilcnn.samples.scan import PatchScan, scan_patches, snap
from xsoilcnn.samples.screening import Screening, Subsample, quality_record
from xsoilcnn.samples.targets import Composition, Minimum, TableNodata, Targets, TransformChoice
from xsoilcnn.tables.files import TableSource


def prepare(
    cube: xr.Dataset,
    points: TableSource,
    target: Names,
    *,
    windows: int | Iterable[int],
    transform: TransformChoice = None,
    composition: Composition = "auto",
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
    target_min: Minimum = None,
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
    points
        A GeoDataFrame, a DataFrame, or the path or URL of a CSV, Excel, Parquet or vector file. Names match its
        columns in any letter case. Its other columns become coordinates of the result.
    target
        The column to model, or several. With several, a row needs at least one.
    windows
        Odd patch sides, in cells. The largest is stored, and smaller ones are crops of it.
    transform
        The scale to model on: None, "log" or "log1p", or a mapping by target. Results come back in native units.
    composition
        Targets that are parts of a whole. They are modelled as log-ratios, and map to percentages that sum to 100.
        By default, targets called sand, silt and clay. None models each by itself.
    depth
        The columns of each row's top and bottom. A profile's layers then make one sample, and the map gains
        a ``depth`` dimension. By default ``top`` and ``bottom``, if they hold several standard layers, as from
        ``xs.harmonize_depths``. Other rows that look like layers are refused. None pools them.
    depth_units
        Those of the depths: "cm", "m", "dm", "mm", "in" or "ft". By default cm, and depths whose names or sizes
        suggest another unit are refused.
    x, y, crs
        The coordinate columns and their CRS, where the points have no geometry that says so.
    profile
        A column of profile ids. Rows of one profile, like rows of one cell, are never split by a fold.
    time
        The column of dates, for a cube with time steps. By default, the one called date or time.
        Each point takes the values of its own date, and is dropped if the cube lacks it.
    time_period
        "M" or "Y" to match a point with the step in its month or year. By default, the day must match,
        or the second if the cube has several steps a day.
    categorical, percentage, dummy
        Predictors of these types, each a name or a regular expression for whole names. By default,
        a predictor that is 0 or 1 at every point is a dummy. The rest are continuous.
    percentage_limits
        The range that percentages are clipped to.
    na_below
        Per name or regular expression, a value at or below which the predictor is missing.
    target_min
        Targets at or below it count as not measured. It may be a mapping by target. A composition keeps its zeros.
    target_nodata
        The code, or all the codes, for "not measured"; False if there are none. By default, a target that looks like
        one, such as -9999, is refused.
    units
        The target's units, or a mapping for several targets. They label the map.
    edge
        "fill" needs only the centre cell, and fills missing context with the training mean.
        "strict" needs the whole window, here and in the model's maps.
    snap_metres
        A point on missing data moves to the nearest complete cell whose centre is this near.
        ``snap_distance`` records how far. Points off the grid never move.
    subsample
        A `Subsample`, or its arguments, to keep a share of the points for a trial run.
    store, storage_options
        A new Zarr store, by path or URL, to write the samples to in one reading and in bounded memory.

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
    """
    targets = Targets.declared(target, transform, composition, units, target_min, target_nodata)
    sizes = as_windows(windows)
    require_choice("edge", edge, EDGES)
    as_float("snap_metres", snap_metres)
    subsample = Subsample(**subsample) if isinstance(subsample, Mapping) else subsample
    layers = Layers(cube)
    grid = layers.grid
    predictors = declare_predictors(
        {name: layers.attrs(name) for name in layers.names},
        categorical=categorical,
        percentage=percentage,
        dummy=dummy,
        percentage_limits=percentage_limits,
        na_below=na_below,
    )
    layers = layers.as_predictors(predictors)
    stack = layers.stack(layers.names, layers.frame.chunks(layers.tile(len(predictors))))

    given = read_points(points, x, y, crs, [*targets.properties, time, *depth_names(depth)], profile)
    targets, given = targets.by_depth(given, depth, depth_units, profile, time_column(given.table, time))
    placed = given.to_crs(grid.crs)
    placed = Points(placed.table, grid.own_longitude(placed.x), placed.y, grid.crs)
    screening = Screening(placed, targets, profile)
    rows, columns, inside = grid.locate(placed.x, placed.y)
    require_unswapped_on_grid(given, grid, inside)
    screening.drop(~inside, "outside the grid", misplacement(given, grid))
    if time is not None and not layers.steps(layers.names):
        raise ValueError(
            f"time= was given, but no layer has a dimension called time. Rename it, if one has. {advice.FROM_TABLE}"
        )
    dated = layers.steps(layers.names) > 1 or (time is not None and layers.steps(layers.names) == 1)
    time, steps = time_column(placed.table, time), np.zeros_like(rows)
    if dated:
        steps = match_steps(placed.table, time, layers.times.values, time_period)
        screening.drop(steps == NO_DATE, "missing date")
        screening.drop(steps == NO_STEP, "date not in the cube", "For monthly or yearly layers, pass time_period=.")
    cells = np.column_stack([steps, rows, columns])
    if subsample is not None:
        chosen = subsample.keep(placed.x[screening.kept], placed.y[screening.kept])
        screening.drop_among_kept(~chosen, "not in the subsample")

    examined = screening.kept
    fits = examined.sum() * len(predictors) * sizes[-1] ** 2 <= VALUES_IN_MEMORY
    place = InStore(Location(store, storage_options)) if store is not None else InMemory() if fits else None

    def look() -> PatchScan:
        windows = Windows(stack, cells[examined], sizes[-1] if place or edge == "strict" else 1, grid.wraps)
        return scan_patches(windows, predictors, place.keeper(windows) if place else None)

    def has_data(which: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        centres = Windows(stack, np.column_stack([steps[which], rows, columns]), 1, grid.wraps)
        return scan_patches(centres, predictors, None).missing.sum(axis=1) == 0

    found = look()
    moved = np.zeros(len(rows))
    stranded = np.flatnonzero(examined)[found.missing.any(axis=1)]
    if len(stranded):
        require_unswapped_on_data(given, grid, examined, ~np.isin(np.arange(len(rows)), stranded), has_data)
    if snap_metres and len(stranded):
        cells[stranded], moved[stranded] = snap(
            stack, grid, predictors, cells[stranded], placed.x[stranded], placed.y[stranded], snap_metres
        )
        found = look()
    screening.drop_incomplete(found.missing, predictors)
    lost_to = found.gaps if edge == "strict" else found.missing
    screening.drop_incomplete(lost_to[screening.kept[examined]], predictors, "incomplete window")
    screening.require_domain()

    kept = screening.kept
    centres = found.centres[kept[examined]]
    recipe = Recipe(
        targets.names,
        targets.each(targets.units),
        targets.each(targets.scales),
        sizes,
        settle_types(predictors, centres, dummy),
        grid.crs.to_wkt(),
        grid.resolution,
        edge,
        profile,
        time if dated else None,
        (grid.west, grid.north),
        options={
            "target_min": target_min,
            "snap_metres": snap_metres,
            "subsample": subsample and asdict(subsample),
        },
        depths=targets.depths,
    )
    advice.warn_of_undeclared_classes(recipe.predictors, centres)
    advice.warn_of_rows_that_need_no_raster(placed, layers.names, inside)
    if depth is not None:
        advice.warn_of_pooled_rows(placed, steps, kept)
    own_coords = {"grid_row": cells[kept, 1], "grid_column": cells[kept, 2]}
    if dated:
        own_coords |= {"time_step": cells[kept, 0], "step_time": layers.times.values[cells[kept, 0]]}
    if snap_metres:
        own_coords["snap_distance"] = moved[kept]
    if place:
        patches = place.patches(found.windows, kept[examined], found.kept)
    else:
        patches = Windows(stack, cells[kept], sizes[-1], grid.wraps).lazy()
    samples = assemble(patches, placed, screening.observed, kept, recipe, own_coords)
    samples = samples.assign_attrs(screening.record() | quality_record(recipe.predictors, lost_to, centres))
    return place.finish(samples) if place else samples
