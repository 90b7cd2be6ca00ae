"""Warnings about inputs that are valid tables and rasters, but seldom what the user means."""

from collections.abc import Sequence

import numpy as np

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.groups import number_groups
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.samples.points import Points
from xsoilcnn.tables.names import normalise_name

# A layer looks like classes if it holds only a few of these codes, with this many points for each on average.
USUAL_CLASS_CODES = np.arange(31)
MAX_USUAL_CLASSES = 12
MIN_POINTS_PER_CLASS = 10
# With a smaller share of the points on the grid, the table's own predictors are worth a mention.
MIN_SHARE_INSIDE = 0.9

FROM_TABLE = "If the table holds the predictors, use xs.from_table."


def warn_of_undeclared_classes(predictors: Sequence[Predictor], centres: np.ndarray) -> None:
    """Warn of continuous predictors whose values, of shape (n_samples, n_predictors), look like class codes."""
    max_classes = min(MAX_USUAL_CLASSES, len(centres) / MIN_POINTS_PER_CLASS)
    suspects = []
    for predictor, column in zip(predictors, centres.T, strict=True):
        values = np.unique(column)
        looks_like_classes = 2 < len(values) <= max_classes and np.isin(values, USUAL_CLASS_CODES).all()
        if predictor.type == "continuous" and looks_like_classes:
            suspects.append(predictor.name)
    if suspects:
        warn_user(
            f"Used as measurements, though they hold a few whole numbers: {join_names(suspects)}. If those are "
            "classes, pass categorical=."
        )


def warn_of_pooled_rows(points: Points, steps: np.ndarray, is_kept: np.ndarray) -> None:
    """Warn if the kept rows outnumber their places and time steps two to one."""
    n_rows = is_kept.sum()
    n_places = number_groups(points.x[is_kept], points.y[is_kept], steps[is_kept]).max() + 1
    if n_rows >= 2 * n_places:
        warn_user(
            f"{n_rows} rows lie at {n_places} places, and the rasters cannot tell a place's rows apart, so the model "
            "learns their mean. If they are layers, name their top and bottom with depth=. Dates need layers with "
            f"time steps. {FROM_TABLE}"
        )


def warn_of_rows_that_need_no_raster(points: Points, layer_names: Sequence[str], is_inside: np.ndarray) -> None:
    """Warn if many points are off the grid, although the table itself has a column for every layer."""
    columns = set(map(normalise_name, points.table.columns))
    has_every_layer = all(normalise_name(name) in columns for name in layer_names)
    if has_every_layer and is_inside.mean() < MIN_SHARE_INSIDE:
        warn_user("The table has a column for every layer, so xs.from_table could use the points off the grid.")
