"""Warnings of inputs that are allowed, and seldom meant."""

import logging
from collections.abc import Sequence

import numpy as np

from xsoilcnn._checks import listing
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.samples.groups import number_groups
from xsoilcnn.samples.points import Points
from xsoilcnn.tables.names import plain

logger = logging.getLogger(__name__)

USUAL_CODES, MOST_USUAL_CLASSES, POINTS_PER_CLASS = np.arange(31), 12, 10
FROM_TABLE = "If the table holds the predictors, use xs.from_table."


def warn_of_undeclared_classes(predictors: Sequence[Predictor], centres: np.ndarray) -> None:
    most = min(MOST_USUAL_CLASSES, len(centres) / POINTS_PER_CLASS)
    suspects = [
        predictor.name
        for predictor, values in zip(predictors, map(np.unique, centres.T), strict=True)
        if predictor.type == "continuous" and 2 < len(values) <= most and np.isin(values, USUAL_CODES).all()
    ]
    if suspects:
        logger.warning(
            "Used as measurements, though they hold a few whole numbers: %s. If those are classes, pass categorical=.",
            listing(suspects),
        )


def warn_of_pooled_rows(points: Points, steps: np.ndarray, kept: np.ndarray) -> None:
    places = number_groups(points.x[kept], points.y[kept], steps[kept]).max() + 1
    if 2 * places <= kept.sum():
        logger.warning(
            "%d rows lie at %d places, and the rasters cannot tell a place's rows apart, so the model learns their "
            "mean. If they are layers, name their top and bottom with depth=. Dates need layers with time steps. %s",
            *(kept.sum(), places, FROM_TABLE),
        )


def warn_of_rows_that_need_no_raster(points: Points, names: Sequence[str], inside: np.ndarray) -> None:
    if inside.mean() < 0.9 and set(map(plain, names)) <= set(map(plain, points.table.columns)):
        logger.warning("The table has a column for every layer, so xs.from_table could use the points off the grid.")
