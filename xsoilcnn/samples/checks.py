"""Inputs that are valid tables and rasters, but seldom what the user means."""

import logging
import re
from collections.abc import Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.groups import number_groups
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.samples.points import Points
from xsoilcnn.tables.cells import as_text
from xsoilcnn.tables.names import plain, words_of

logger = logging.getLogger(__name__)

USUAL_CODES, MAX_USUAL_CLASSES, POINTS_PER_CLASS = np.arange(31), 12, 10
FROM_TABLE = "If the table holds the predictors, use xs.from_table."


def warn_of_undeclared_classes(predictors: Sequence[Predictor], centres: np.ndarray) -> None:
    most = min(MAX_USUAL_CLASSES, len(centres) / POINTS_PER_CLASS)
    suspects = [
        predictor.name
        for predictor, values in zip(predictors, map(np.unique, centres.T), strict=True)
        if predictor.type == "continuous" and 2 < len(values) <= most and np.isin(values, USUAL_CODES).all()
    ]
    if suspects:
        logger.warning(
            "Used as measurements, though they hold a few whole numbers: %s. If those are classes, pass categorical=.",
            join_names(suspects),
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


DEPTH_NAME = (
    r"((soil|sample|sampling|mid|mean|upper|lower|top|bottom|min|max) )?"
    r"(depths?|layers?|horizons?|horizonte?|hzn?|hzname|\w*tiefe|schicht|profond\w+|profundidade?|camada|diepte)"
    r"( (id|no|nr|name|class|range|interval|top|bottom|from|to|min|max|mid|cm|mm|m|in))*"
)
DEPTH_LABEL = r"(?i)\d+([.,]\d+)? ?([-–_]|to) ?\d+([.,]\d+)?\+? ?(cm|mm|m|in)?|(top|sub) ?soil"
# Words that tell a layer's top from its bottom in a pair of names, and what else such names may hold.
TOP_AND_BOTTOM = [
    *[("top", word) for word in ("bottom", "bot", "base")],
    *[("upper", "lower"), ("from", "to"), ("start", "end"), ("min", "max"), ("von", "bis")],
    *[("hzdept", "hzdepb"), ("uhdicm", "lhdicm")],
]
AROUND_DEPTH = {"depth", "layer", "horizon", "hzn", "hz", "limit", "boundary", "tiefe", "r", "cm", "mm", "m", "in"}
DEPTH_SIGNS = {"depth", "layer", "horizon", "hzn", "tiefe", "top", "hzdept", "uhdicm"}
TIME_NAME = r"\b(years?|yr|jahr|dates?|datum|time|months?|days?|season|campaign|visit|round|period)\b"
# Up to this share of the rows may lie at other depths, as revisits and slips do.
MAX_POOLED_SHARE = 0.2
MAX_LAYERS = 12
# A column stands for layers if it explains this share of the target's variance within places, and beyond chance.
MIN_EXPLAINED, MIN_F_RATIO = 0.2, 10


def refuse_pooled_layers(
    table: pd.DataFrame, observed: np.ndarray, sites: Sequence[np.ndarray], visits: np.ndarray
) -> None:
    """Refuse rows that differ in depth.

    Parameters
    ----------
    table
        The columns that are neither targets nor predictors.
    observed
        (row, target) values.
    sites
        Numberings of the rows by site, such as by their place and by their profile.
    visits
        A number for each row, equal for those of one place and date.
    """
    if pair := _named_top_and_bottom(table.select_dtypes("number")):
        top, bottom = (table[name].to_numpy(np.float64, na_value=np.nan) for name in pair)
        if share_at_one_depth(top, bottom) < 1 - MAX_POOLED_SHARE:
            raise _pair_error("The rows lie at different depths", pair)
    for numbers in sites:
        varying, groups, _ = _varying_columns(table, numbers)
        if pair := _chained_top_and_bottom(varying.select_dtypes("number"), groups):
            raise _pair_error(_sharing(groups), pair)
        for name, column in varying.items():
            if re.fullmatch(DEPTH_NAME, " ".join(words_of(name))) or _holds_depth_labels(column):
                raise _column_error(groups, name)
    varying, groups, shared = _varying_columns(table, visits)
    for name, column in varying.items():
        is_time = re.search(TIME_NAME, " ".join(words_of(name))) or column.dtype.kind == "M"
        if not is_time and _explains(pd.factorize(as_text(column))[0], groups, observed[shared]):
            raise _column_error(groups, name)


def share_at_one_depth(upper: np.ndarray, lower: np.ndarray) -> float:
    """The largest share of the rows that hold one depth, as topsoils of uneven thickness all do."""
    known = np.isfinite(upper + lower)
    tops = np.sort(upper[known])
    holding = tops.searchsorted(tops, "right") - np.sort(lower[known]).searchsorted(tops, "right")
    return holding.max() / len(tops) if len(tops) else 1.0


def _varying_columns(table: pd.DataFrame, numbers: np.ndarray) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Of the rows that share their number: the columns that often differ among them, their groups, and their mask."""
    shared = np.bincount(numbers)[numbers] > 1
    groups = pd.factorize(numbers[shared])[0]
    least = MAX_POOLED_SHARE * len(numbers)
    if shared.sum() <= least:
        return table.loc[shared, []], groups, shared
    varying = []
    for name, column in table[shared].items():
        codes = pd.Series(pd.factorize(column if column.dtype.kind in "iufM" else as_text(column))[0])
        # A blank says nothing of a row's depth.
        if (codes.where(codes >= 0).groupby(groups).transform("nunique") > 1).sum() > least:
            varying.append(name)
    return table.loc[shared, varying], groups, shared


def _named_top_and_bottom(numbers: pd.DataFrame) -> tuple[str, str] | None:
    """The only pair of columns that are named as upper_depth and lower_depth are."""
    words = {name: set(words_of(name)) for name in numbers.columns}
    by_word = {"".join(found - AROUND_DEPTH): name for name, found in words.items()}
    pairs = [(by_word[top], by_word[bottom]) for top, bottom in TOP_AND_BOTTOM if {top, bottom} <= set(by_word)]
    # With neither a word for depth nor a start at the surface, they may be the ends of any range.
    pairs = [
        (top, bottom)
        for top, bottom in pairs
        if words[top] & DEPTH_SIGNS or ("min" not in words[top] and numbers[top].min() == 0)
    ]
    return pairs[0] if len(pairs) == 1 else None


def _chained_top_and_bottom(numbers: pd.DataFrame, groups: np.ndarray) -> tuple[str, str] | None:
    """Two columns of which one row's bottom is mostly the top of another row of its group."""
    starting_at_zero = [name for name, column in numbers.items() if (column.groupby(groups).min() == 0).mean() > 0.5]
    for top, bottom in permutations(numbers.columns, 2):
        if top in starting_at_zero and (numbers[bottom] > numbers[top]).mean() > 0.8:
            tops = pd.MultiIndex.from_arrays([groups, numbers[top]])
            continued = tops.isin(pd.MultiIndex.from_arrays([groups, numbers[bottom]]))
            if continued.sum() > 0.5 * (len(groups) - groups.max() - 1):
                return top, bottom
    return None


def _holds_depth_labels(column: pd.Series) -> bool:
    """Cells such as 0-20 or "subsoil". Ids such as 12-3 do not start at 0 that often."""
    if column.dtype.kind in "biufM":
        return False
    text = as_text(column)
    at_surface = text.str.match(r"(?i)0\D|top")
    return bool(text.str.fullmatch(DEPTH_LABEL).mean() > 0.8 and at_surface.mean() > 1 / MAX_LAYERS)


def _explains(codes: np.ndarray, groups: np.ndarray, observed: np.ndarray) -> bool:
    """Whether a few labels that recur from place to place go with the target, as layers do and replicates do not."""
    levels = codes.max() + 1
    freedom = len(groups) - groups.max() - levels
    if levels > MAX_LAYERS or freedom < 1:
        return False
    # Ranks, since a skewed target would hide it.
    ranks = pd.DataFrame(observed).rank()
    within = ranks - ranks.groupby(groups).transform("mean")
    explained = (within.groupby(codes).transform("mean").where(within.notna()) ** 2).sum() / (within**2).sum()
    beyond_chance = explained / (levels - 1) > MIN_F_RATIO * (1 - explained) / freedom
    return bool(((explained > MIN_EXPLAINED) & beyond_chance).any())


def _sharing(groups: np.ndarray) -> str:
    return f"{len(groups)} rows share {groups.max() + 1} sites"


def _pair_error(finding: str, pair: tuple[str, str]) -> ValueError:
    return ValueError(
        f"{finding}, and {pair[0]!r} and {pair[1]!r} look like their top and bottom. To map standard layers, pass "
        f"depth={pair!r}. Put uneven horizons through xs.harmonize_depths first. depth=None pools all depths."
    )


def _column_error(groups: np.ndarray, name: object) -> ValueError:
    return ValueError(
        f"{_sharing(groups)} and differ in {name!r}, so they look like layers, whose mean the model would learn. "
        "Name the columns of their top and bottom with depth=, or keep the rows of one layer. depth=None pools them."
    )
