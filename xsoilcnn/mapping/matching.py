"""Pairing the observations of a validation sample with a finished map's values."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import join_names, require_known
from xsoilcnn.cube.layers import TIME_NAMES
from xsoilcnn.geo.coordinates import GridCoords
from xsoilcnn.samples.dataset import sample_ids
from xsoilcnn.samples.dates import NO_DATE, NO_STEP, Period, match_steps, time_column
from xsoilcnn.samples.depth_columns import DepthUnits
from xsoilcnn.samples.depths import DepthColumns, depth_label, find_layers
from xsoilcnn.samples.placement import describe_misplacement, require_unswapped_on_grid
from xsoilcnn.samples.points import Points
from xsoilcnn.samples.screening import count_reasons
from xsoilcnn.samples.targets import TargetDeclaration, read_target_values

# In place of a position along the map's depths.
NO_LAYER = -1


@dataclass(frozen=True)
class MatchOptions:
    """The arguments of ``validate`` that say where the points keep their depths and dates."""

    depth: DepthColumns
    depth_units: DepthUnits
    time: str | None
    time_period: Period


def match_points(maps: xr.Dataset, points: Points, targets: TargetDeclaration, options: MatchOptions) -> pd.DataFrame:
    """Return a row for each point and property, with the map's bands there. Only chunks under a point are computed.

    The index is the row's position in the points' table. The other columns are ``sample``, ``target``, ``x``, ``y``,
    ``observed``, and the ``reason`` why a row cannot be used, which is empty if it can.
    """
    coords = GridCoords.from_xarray(maps)
    time_dim = find_time_dimension(maps)
    properties = _select_properties(maps, targets.properties)
    observed = _read_observed(points.table, targets)
    placed = points.to_crs(coords.grid.crs)
    rows, columns, is_inside = coords.grid.locate(placed.x, placed.y)
    require_unswapped_on_grid(points, coords.grid, is_inside)
    layers, suffixes = _match_layers(maps, points, targets, options)
    steps = _match_dates(maps, time_dim, points.table, options)

    failures = {
        "missing coordinates": np.isnan(points.x + points.y),
        "outside the grid": ~is_inside,
        "depth not in the map": layers == NO_LAYER,
        "missing date": steps == NO_DATE,
        "date not in the map": steps == NO_STEP,
        "missing target": np.isnan(observed).all(axis=1),
    }
    reasons = np.select(list(failures.values()), list(failures), "")
    is_read = reasons == ""
    if not is_read.any():
        raise _nothing_left_error(reasons, "" if is_inside.any() else describe_misplacement(points, coords.grid))

    y_step, x_step = coords.steps
    positions: dict[Hashable, np.ndarray] = {
        coords.dims[0]: np.arange(coords.grid.rows)[::y_step][rows],
        coords.dims[1]: np.arange(coords.grid.columns)[::x_step][columns],
        "depth": layers,
        time_dim: steps,
    }
    indexers = {dim: xr.Variable("point", along[is_read]) for dim, along in positions.items() if dim in maps.dims}
    at_points = maps.isel(indexers).compute()

    tables = []
    for name, selection, values in zip(targets.properties, properties, observed.T, strict=True):
        bands = at_points.isel(selection)
        mapped = pd.DataFrame({band: bands[band].values for band in bands}, np.flatnonzero(is_read), dtype=np.float64)
        mapped = mapped.reindex(range(len(reasons)))
        is_unmapped = mapped.isna().any(axis=1)
        reason = np.select([~is_read, np.isnan(values), is_unmapped], [reasons, "missing target", "no prediction"], "")
        described = {"sample": sample_ids(points.table), "target": name + suffixes, "x": placed.x, "y": placed.y}
        tables.append(pd.DataFrame(described).assign(observed=values, reason=reason).join(mapped))
    table = pd.concat(tables)
    if (table.reason != "").all():
        raise _nothing_left_error(table.reason.to_numpy(), "")
    return table


def find_time_dimension(maps: xr.Dataset) -> Hashable | None:
    """Return the map's dimension of time steps, if it has one. Refuse any dimension that no point can be put on."""
    known = {*GridCoords.from_xarray(maps).dims, "target", "depth"}
    others = [dim for dim in maps.dims if dim not in known]
    times = [dim for dim in others if str(dim).lower() in TIME_NAMES or maps[dim].dtype.kind == "M"][:1]
    unknown = [dim for dim in others if dim not in times]
    if unknown:
        raise ValueError(
            f"The map has the dimension {join_names(unknown)}, on which the points have no place. "
            f"Select one of its values first, as in maps.isel({unknown[0]}=0)."
        )
    return times[0] if times else None


def _select_properties(maps: xr.Dataset, names: tuple[str, ...]) -> list[dict[str, int]]:
    """Return the argument of `isel` that picks each property. A map of one property takes a column of any name."""
    if "target" not in maps.dims:
        if len(names) > 1:
            raise ValueError(f"The map has one target, so name one column to compare it with, not {join_names(names)}.")
        return [{}]
    labels = [str(label) for label in maps["target"].values]
    by_lower_case = {label.lower(): label for label in labels}
    matched = [name if name in labels else by_lower_case.get(name.lower(), name) for name in names]
    try:
        require_known(matched, labels, "target of the map:")
    except ValueError as error:
        raise ValueError(f"{error} For a column of another name, select first with maps.sel(target=...).") from None
    return [{"target": labels.index(label)} for label in matched]


def _read_observed(table: pd.DataFrame, targets: TargetDeclaration) -> np.ndarray:
    """Return the measured values, of shape (n_rows, n_properties), as training would take them."""
    observed = read_target_values(table, targets.properties, targets.minima, targets.nodata)
    observed[observed <= np.array(targets.minima)] = np.nan
    return targets.normalise(observed)


def _match_layers(
    maps: xr.Dataset, points: Points, targets: TargetDeclaration, options: MatchOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's position among the map's depths, or `NO_LAYER`, and the end of its target's name."""
    table = points.table
    pooled = (np.zeros(len(table), np.int64), np.full(len(table), "", object))
    if "depth" not in maps.coords:
        time = time_column(table, options.time)
        layered, _ = targets.resolve_depths(points, options.depth, options.depth_units, None, time)
        if len(layered.depths) > 1:
            raise ValueError(
                f"The points hold the layers {join_names(map(depth_label, layered.depths))}, and the map has no "
                "depths. Keep the rows of the layer that was mapped, or pool them with depth=None."
            )
        return pooled

    map_labels = pd.Index(np.ravel(maps["depth"].values))
    layers = find_layers(table, _depth_columns(table, options.depth), options.depth_units, targets.properties)
    if layers is None and len(map_labels) == 1:
        return pooled
    if layers is None:
        raise ValueError(
            f"The map has the depths {join_names(map_labels)}, so each row needs one. Name its columns with "
            f"depth=('top', 'bottom'), or select a layer with maps.sel(depth={map_labels[0]!r})."
        )
    bounds, _ = layers
    labels = pd.Index([depth_label(layer) for layer in bounds])
    return map_labels.get_indexer(labels), ("_" + labels).to_numpy(object)


def _depth_columns(table: pd.DataFrame, depth: DepthColumns) -> DepthColumns:
    """Name the default columns, since "auto" passes over a table of one layer, and the map needs to know which."""
    if depth != "auto":
        return depth
    by_lower_case = {name.lower(): name for name in sorted(table.columns)}
    if "top" in by_lower_case and "bottom" in by_lower_case:
        return by_lower_case["top"], by_lower_case["bottom"]
    return None


def _match_dates(maps: xr.Dataset, dim: Hashable | None, table: pd.DataFrame, options: MatchOptions) -> np.ndarray:
    """Return each row's time step, or `NO_DATE` or `NO_STEP`. In a map that has one step or none, it is 0."""
    if dim is None and options.time is not None:
        raise ValueError("time= was given, but the map has no time dimension. Leave it out.")
    if dim is None or (options.time is None and maps.sizes[dim] == 1):
        return np.zeros(len(table), np.int64)
    return match_steps(table, time_column(table, options.time), maps[dim].values, options.time_period)


def _nothing_left_error(reasons: np.ndarray, advice: str) -> ValueError:
    return ValueError(f"No point is left: {count_reasons(reasons.tolist(), [''] * len(reasons))}. {advice}".strip())
