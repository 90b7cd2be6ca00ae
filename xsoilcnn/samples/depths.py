"""Depth layers. A long table of them becomes one row per profile, in which each property at each depth is a target."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names, require_unique
from xsoilcnn._core.groups import number_groups
from xsoilcnn.samples.checks import MAX_POOLED_SHARE, share_at_one_depth
from xsoilcnn.samples.depth_columns import DepthUnits, centimetres_per_unit, read_depths
from xsoilcnn.samples.points import Points
from xsoilcnn.tables.cells import row_name

logger = logging.getLogger(__name__)

Layer = tuple[float, float]
DepthColumns = Literal["auto"] | tuple[str, str] | None

DEPTH_COLUMNS = ("top", "bottom")
# Up to this share of rows that break a set of layers are slips. More make it a table of horizons.
STRAY_SHARE = 0.05


def depth_label(layer: Layer) -> str:
    return f"{layer[0]:g}-{layer[1]:g}cm"


def target_names(properties: Sequence[str], layers: Sequence[Layer]) -> tuple[str, ...]:
    """
    >>> target_names(["soc", "ph"], [(0, 5), (5, 15)])
    ('soc_0-5cm', 'soc_5-15cm', 'ph_0-5cm', 'ph_5-15cm')
    """
    return tuple(f"{name}_{depth_label(layer)}" for name, layer in product(properties, layers)) or tuple(properties)


def depth_names(depth: DepthColumns) -> Sequence[str]:
    """The columns that the user named, if any."""
    return depth if isinstance(depth, tuple | list) else ()


def find_layers(
    table: pd.DataFrame, depth: DepthColumns, units: DepthUnits, inputs: Sequence[str]
) -> tuple[np.ndarray, tuple[str, str]] | None:
    """Each row's top and bottom in cm, and their columns, if the rows are layers to be modelled apart.

    `inputs` are the model's columns.
    """
    automatic = isinstance(depth, str) and depth == "auto"
    if automatic:
        # Sorted, so that "top" wins over "Top".
        by_case = {name.lower(): name for name in sorted(set(table.columns) - set(inputs))}
        depth = (by_case["top"], by_case["bottom"]) if set(DEPTH_COLUMNS) <= set(by_case) else None
    if depth is None:
        return None
    if np.shape(depth) != (2,):
        raise ValueError(f"depth must be the columns of the layers' top and bottom, 'auto' or None, not {depth!r}.")
    names = depth[0], depth[1]
    try:
        upper, lower = read_depths(table, *names)
    except ValueError as error:
        raise ValueError(f"{error} If the rows are not layers, pass depth=None.") from None
    bounds = np.column_stack([upper, lower])
    layers, member, counts = np.unique(bounds, axis=0, return_inverse=True, return_counts=True)
    if automatic and len(layers) == 1:
        return None
    subject = f"The columns {join_names(names)}"
    if _are_layers(layers):
        # The layers of `harmonize_depths` are in cm, however thick.
        units = units or ("cm" if "faults" in table.attrs else None)
        return np.round(bounds * centimetres_per_unit(names, upper, lower, units), 9), names
    common = counts > STRAY_SHARE * len(bounds)
    if common.sum() > 1 and _are_layers(layers[common]) and (stray := ~common[member]).mean() <= STRAY_SHARE:
        raise ValueError(
            f"{subject} hold layers, but {stray.sum()} of {len(stray)} rows do not fit them, such as "
            f"{row_name(table, table.index[stray][0])} with {depth_label(bounds[stray][0])}. Correct or drop "
            "those rows, or put the table through xs.harmonize_depths. depth=None pools all depths."
        )
    finding = f"{subject} hold horizons that overlap or lack a depth, not standard layers"
    if not automatic or share_at_one_depth(upper, lower) < 1 - MAX_POOLED_SHARE:
        raise ValueError(f"{finding}. Put the table through xs.harmonize_depths first. depth=None pools all depths.")
    logger.warning("%s. Most share a depth, so they are pooled. depth=None confirms that.", finding)
    return None


def one_row_per_profile(
    points: Points, bounds: np.ndarray, columns: Sequence[str], values: Mapping[str, np.ndarray], place: np.ndarray
) -> tuple[Points, tuple[Layer, ...]]:
    """Join the rows that share a `place`. A layer that repeats there starts another row, so none is lost."""
    table, properties = points.table, list(values)
    distinct, layer = np.unique(bounds, axis=0, return_inverse=True)
    layers = tuple(map(tuple, distinct.tolist()))
    repeat = pd.Series(layer).groupby([place, layer]).cumcount().to_numpy()
    row = pd.factorize(number_groups(place, repeat))[0]
    first = np.unique(row, return_index=True)[1]

    wide = np.full((len(first), len(properties), len(layers)), np.nan)
    wide[row, :, layer] = np.column_stack(list(values.values()))
    others = table.drop(columns=[*properties, *columns])
    shared, names = others[constant_within(others, row)].iloc[first], target_names(properties, layers)
    require_unique([*shared.columns, *names], "column", "It is the name of a target at a depth, so rename it.")
    joined = pd.concat([shared, pd.DataFrame(wide.reshape(len(first), -1), shared.index, names)], axis=1)
    joined.attrs = table.attrs
    return replace(points, table=joined, x=points.x[first], y=points.y[first]), layers


def number_places(points: Points, keys: Sequence[str]) -> np.ndarray:
    """A number for each row, equal for rows that share their coordinates and the columns `keys`."""
    columns = [points.x, points.y, *(points.table[name] for name in keys if name in points.table.columns)]
    return number_groups(*(pd.factorize(column)[0] for column in columns))


def constant_within(table: pd.DataFrame, groups: np.ndarray) -> list[str]:
    """The columns that have one value in each group."""
    _, first, members = np.unique(groups, return_index=True, return_inverse=True)
    codes = {name: pd.factorize(column)[0] for name, column in table.items()}
    return [str(name) for name, own in codes.items() if (own == own[first][members]).all()]


def _are_layers(layers: np.ndarray) -> bool:
    """Whether sorted, distinct (top, bottom) pairs lie one below another."""
    return bool(np.isfinite(layers).all() and (np.diff(layers.ravel(), prepend=0) >= 0).all() and np.diff(layers).all())
