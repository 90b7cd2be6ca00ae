"""Depth layers. A long table of them becomes one row per profile, in which each property at each depth is a target."""

import logging
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Literal

import numpy as np
import pandas as pd

from xsoilcnn._checks import listing, require_unique
from xsoilcnn.samples.groups import number_groups
from xsoilcnn.samples.points import Points, numeric_column

logger = logging.getLogger(__name__)

Layer = tuple[float, float]
DepthColumns = Literal["auto"] | tuple[str, str] | None

DEPTH_COLUMNS = ("top", "bottom")


def depth_label(layer: Layer) -> str:
    return f"{layer[0]:g}-{layer[1]:g}cm"


def target_names(properties: Sequence[str], layers: Sequence[Layer]) -> tuple[str, ...]:
    """
    >>> target_names(["soc", "ph"], [(0, 5), (5, 15)])
    ('soc_0-5cm', 'soc_5-15cm', 'ph_0-5cm', 'ph_5-15cm')
    """
    return tuple(f"{name}_{depth_label(layer)}" for name, layer in product(properties, layers)) or tuple(properties)


def find_layers(table: pd.DataFrame, depth: DepthColumns, inputs: Sequence[str]) -> np.ndarray | None:
    """Each row's (top, bottom), if the rows are layers to be modelled apart. `inputs` are the model's columns."""
    automatic = isinstance(depth, str) and depth == "auto"
    if depth is None or (automatic and not set(DEPTH_COLUMNS) <= set(table.columns) - set(inputs)):
        return None
    if not automatic and np.shape(depth) != (2,):
        raise ValueError(f"depth must be the columns of the layers' top and bottom, 'auto' or None, not {depth!r}.")
    bounds = np.column_stack([numeric_column(table, name, "depth column") for name in _columns(depth)])
    layers = np.unique(bounds, axis=0)
    if automatic and len(layers) == 1:
        return None
    if np.isfinite(layers).all() and (np.diff(layers.ravel(), prepend=0) >= 0).all() and np.diff(layers).all():
        return bounds
    finding = f"The columns {listing(_columns(depth))} hold horizons that overlap or lack a depth, not standard layers"
    if not automatic:
        raise ValueError(f"{finding}. Put the table through xs.harmonize_depths first.")
    logger.warning("%s, so all depths are pooled. To map by depth, use xs.harmonize_depths first.", finding)
    return None


def one_row_per_profile(
    points: Points, bounds: np.ndarray, depth: DepthColumns, values: Mapping[str, np.ndarray], keys: Sequence[str]
) -> tuple[Points, tuple[Layer, ...]]:
    """Join the rows that share a place and `keys`. A layer that repeats there starts another row, so none is lost."""
    table, properties = points.table, list(values)
    distinct, layer = np.unique(bounds, axis=0, return_inverse=True)
    layers = tuple(map(tuple, distinct.tolist()))
    columns = [points.x, points.y, *(table[name] for name in keys if name in table.columns)]
    place = number_groups(*(pd.factorize(column)[0] for column in columns))
    repeat = pd.Series(layer).groupby([place, layer]).cumcount().to_numpy()
    row = pd.factorize(number_groups(place, repeat))[0]
    first = np.unique(row, return_index=True)[1]

    wide = np.full((len(first), len(properties), len(layers)), np.nan)
    wide[row, :, layer] = np.column_stack(list(values.values()))
    others = table.drop(columns=[*properties, *_columns(depth)])
    shared, names = others[constant_within(others, row)].iloc[first], target_names(properties, layers)
    require_unique([*shared.columns, *names], "column", "It is the name of a target at a depth, so rename it.")
    joined = pd.concat([shared, pd.DataFrame(wide.reshape(len(first), -1), shared.index, names)], axis=1)
    return Points(joined, points.x[first], points.y[first], points.crs), layers


def constant_within(table: pd.DataFrame, groups: np.ndarray) -> list[str]:
    """The columns that have one value in each group."""
    _, first, members = np.unique(groups, return_index=True, return_inverse=True)
    codes = {name: pd.factorize(column)[0] for name, column in table.items()}
    return [str(name) for name, own in codes.items() if (own == own[first][members]).all()]


def _columns(depth: DepthColumns) -> Sequence[str]:
    return depth if isinstance(depth, tuple | list) else DEPTH_COLUMNS
