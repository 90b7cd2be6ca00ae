"""Depth layers. A long table of them becomes one row per profile, in which each property at each depth is a target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names, require_unique
from xsoilcnn._core.groups import number_groups
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.samples.depth_columns import DepthUnits, centimetres_per_unit, read_depths
from xsoilcnn.samples.points import Points
from xsoilcnn.samples.pooled_layers import MAX_POOLED_SHARE, share_at_one_depth
from xsoilcnn.tables.cells import row_name

# The top and bottom, in cm.
DepthLayer = tuple[float, float]
DepthColumns = Literal["auto"] | tuple[str, str] | None

# If at most this share of the rows do not fit the layers, they are taken for typos. Otherwise the rows are horizons.
MAX_STRAY_SHARE = 0.05


def depth_label(layer: DepthLayer) -> str:
    """Return a layer's label, as in "0-5cm"."""
    top, bottom = layer
    return f"{top:g}-{bottom:g}cm"


def target_names(properties: Sequence[str], layers: Sequence[DepthLayer]) -> tuple[str, ...]:
    """Return the name of each property at each depth, or the properties themselves if there are no `layers`.

    >>> target_names(["soc", "ph"], [(0, 5), (5, 15)])
    ('soc_0-5cm', 'soc_5-15cm', 'ph_0-5cm', 'ph_5-15cm')
    """
    if not layers:
        return tuple(properties)
    return tuple(f"{name}_{depth_label(layer)}" for name, layer in product(properties, layers))


def depth_names(depth: DepthColumns) -> Sequence[str]:
    """Return the columns that the ``depth=`` argument names, if it names any."""
    return depth if isinstance(depth, tuple | list) else ()


def find_layers(
    table: pd.DataFrame, depth: DepthColumns, units: DepthUnits, inputs: Sequence[str]
) -> tuple[np.ndarray, tuple[str, str]] | None:
    """Find out whether the rows are layers that are to be modelled apart.

    `inputs` are the targets' and predictors' columns, which are never taken for depths.

    Returns
    -------
    (ndarray of shape (n_rows, 2), (str, str)) or None
        Each row's top and bottom in cm, and the columns that they came from. None if the rows are pooled.
    """
    is_automatic = isinstance(depth, str) and depth == "auto"
    if is_automatic:
        depth = _default_depth_columns(table, inputs)
    if depth is None:
        return None
    if np.shape(depth) != (2,):
        raise ValueError(f"depth must be the columns of the layers' top and bottom, 'auto' or None, not {depth!r}.")
    names = (depth[0], depth[1])
    try:
        upper, lower = read_depths(table, *names)
    except ValueError as error:
        raise ValueError(f"{error} If the rows are not layers, pass depth=None.") from None

    bounds = np.column_stack([upper, lower])
    distinct = np.unique(bounds, axis=0)
    if is_automatic and len(distinct) == 1:
        return None
    if _lie_one_below_another(distinct):
        if not units and "faults" in table.attrs:
            # The table is from `harmonize_depths`, whose layers are in cm however thick they are.
            units = "cm"
        return np.round(bounds * centimetres_per_unit(names, upper, lower, units), 9), names

    _refuse_stray_rows(table, bounds, names)
    finding = f"The columns {join_names(names)} hold horizons that overlap or lack a depth, not standard layers"
    is_mostly_one_depth = share_at_one_depth(upper, lower) >= 1 - MAX_POOLED_SHARE
    if not is_automatic or not is_mostly_one_depth:
        raise ValueError(f"{finding}. Put the table through xs.harmonize_depths first. depth=None pools all depths.")
    warn_user(f"{finding}. Most share a depth, so they are pooled. depth=None confirms that.")
    return None


def one_row_per_profile(
    points: Points, bounds: np.ndarray, columns: Sequence[str], values: Mapping[str, np.ndarray], place: np.ndarray
) -> tuple[Points, tuple[DepthLayer, ...]]:
    """Join the rows that share a place. A layer that repeats there starts another row, so no value is lost.

    Parameters
    ----------
    points : Points
        The long table, with a row per layer.
    bounds, columns
        As `find_layers` returns them.
    values : dict of ndarray of shape (n_rows,)
        The values of each property.
    place : ndarray of shape (n_rows,)
        A number for each row, as from `number_places`.

    Returns
    -------
    points : Points
        The wide table: the columns that are constant within a profile, then one for each of `target_names`.
    layers : tuple of (float, float)
        The distinct layers, from the top down.
    """
    properties = list(values)
    distinct, layer_of_row = np.unique(bounds, axis=0, return_inverse=True)
    layers = tuple(map(tuple, distinct.tolist()))
    n_earlier_repeats = pd.Series(layer_of_row).groupby([place, layer_of_row]).cumcount().to_numpy()
    profile_of_row = pd.factorize(number_groups(place, n_earlier_repeats))[0]
    _, first_rows = np.unique(profile_of_row, return_index=True)
    n_profiles = len(first_rows)

    others = points.table.drop(columns=[*properties, *columns])
    shared = others[constant_columns(others, profile_of_row)].iloc[first_rows]
    names = target_names(properties, layers)
    require_unique([*shared.columns, *names], "column", "It is the name of a target at a depth, so rename it.")

    by_layer = np.full((n_profiles, len(properties), len(layers)), np.nan)
    by_layer[profile_of_row, :, layer_of_row] = np.column_stack(list(values.values()))
    targets = pd.DataFrame(by_layer.reshape(n_profiles, -1), shared.index, names)
    table = pd.concat([shared, targets], axis=1)
    table.attrs = points.table.attrs
    return replace(points, table=table, x=points.x[first_rows], y=points.y[first_rows]), layers


def number_places(points: Points, keys: Sequence[str]) -> np.ndarray:
    """Return a number for each row, equal for rows that share their coordinates and the columns `keys`."""
    key_columns = [points.table[name] for name in keys if name in points.table.columns]
    codes = [pd.factorize(column)[0] for column in (points.x, points.y, *key_columns)]
    return number_groups(*codes)


def constant_columns(table: pd.DataFrame, groups: np.ndarray) -> list[str]:
    """Return the columns that have one value in each group."""
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    first_of_group = first_rows[group_of_row]
    constant = []
    for name, column in table.items():
        codes = pd.factorize(column)[0]
        if (codes == codes[first_of_group]).all():
            constant.append(str(name))
    return constant


def _default_depth_columns(table: pd.DataFrame, inputs: Sequence[str]) -> tuple[str, str] | None:
    """Return the columns called top and bottom in any letter case, if the table has both."""
    # Sorted, so that "top" wins over "Top".
    by_lower_case = {name.lower(): name for name in sorted(set(table.columns) - set(inputs))}
    if "top" in by_lower_case and "bottom" in by_lower_case:
        return by_lower_case["top"], by_lower_case["bottom"]
    return None


def _refuse_stray_rows(table: pd.DataFrame, bounds: np.ndarray, names: tuple[str, str]) -> None:
    """Refuse a table that would be one of layers but for a few rows."""
    distinct, layer_of_row, counts = np.unique(bounds, axis=0, return_inverse=True, return_counts=True)
    is_common = counts > MAX_STRAY_SHARE * len(bounds)
    is_stray = ~is_common[layer_of_row]
    has_layers = is_common.sum() > 1 and _lie_one_below_another(distinct[is_common])
    if has_layers and is_stray.mean() <= MAX_STRAY_SHARE:
        raise ValueError(
            f"The columns {join_names(names)} hold layers, but {is_stray.sum()} of {len(is_stray)} rows do not fit "
            f"them, such as {row_name(table, table.index[is_stray][0])} with {depth_label(bounds[is_stray][0])}. "
            "Correct or drop those rows, or put the table through xs.harmonize_depths. depth=None pools all depths."
        )


def _lie_one_below_another(layers: np.ndarray) -> bool:
    """Return whether sorted, distinct (top, bottom) pairs each have a thickness, and go down from the surface."""
    if not np.isfinite(layers).all():
        return False
    tops, bottoms = layers.T
    return bool((tops >= 0).all() and (bottoms > tops).all() and (tops[1:] >= bottoms[:-1]).all())
