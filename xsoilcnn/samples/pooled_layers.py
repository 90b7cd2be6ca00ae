"""Recognising rows that are depth layers although the user did not say so. A model would learn only their mean."""

import re
from collections.abc import Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from xsoilcnn.tables.cells import as_text
from xsoilcnn.tables.names import split_words

# The name of a column that gives a row's depth, as lower-case words: "depth", "sample depth cm", "horizon id".
DEPTH_NAME = (
    r"((soil|sample|sampling|mid|mean|upper|lower|top|bottom|min|max) )?"
    r"(depths?|layers?|horizons?|horizonte?|hzn?|hzname|\w*tiefe|schicht|profond\w+|profundidade?|camada|diepte)"
    r"( (id|no|nr|name|class|range|interval|top|bottom|from|to|min|max|mid|cm|mm|m|in))*"
)
# A cell that gives a row's depth: "0-20", "20 to 40 cm", "subsoil".
DEPTH_LABEL = r"(?i)\d+([.,]\d+)? ?([-–_]|to) ?\d+([.,]\d+)?\+? ?(cm|mm|m|in)?|(top|sub) ?soil"
TIME_NAME = r"\b(years?|yr|jahr|dates?|datum|time|months?|days?|season|campaign|visit|round|period)\b"

# The words that tell a layer's top from its bottom in a pair of column names.
TOP_AND_BOTTOM_WORDS = [
    ("top", "bottom"),
    ("top", "bot"),
    ("top", "base"),
    ("upper", "lower"),
    ("from", "to"),
    ("start", "end"),
    ("min", "max"),
    ("von", "bis"),
    ("hzdept", "hzdepb"),
    ("uhdicm", "lhdicm"),
]
# What else such names may hold.
FILLER_WORDS = {"depth", "layer", "horizon", "hzn", "hz", "limit", "boundary", "tiefe", "r", "cm", "mm", "m", "in"}
# The words that show the name of a top to be about depth.
DEPTH_WORDS = {"depth", "layer", "horizon", "hzn", "tiefe", "top", "hzdept", "uhdicm"}

# Up to this share of the rows may lie at other depths, as revisits and slips do.
MAX_POOLED_SHARE = 0.2
MAX_LAYERS = 12
# A column marks layers if it explains this share of the target's variance within places, and beyond chance.
MIN_EXPLAINED = 0.2
MIN_F_RATIO = 10


def refuse_pooled_layers(
    table: pd.DataFrame, observed: np.ndarray, sites: Sequence[np.ndarray], visits: np.ndarray
) -> None:
    """Raise an error if the rows differ in depth.

    Parameters
    ----------
    table : DataFrame
        The columns that are neither targets nor predictors.
    observed : ndarray of shape (n_rows, n_targets)
        The targets.
    sites : list of ndarray of shape (n_rows,)
        Numberings of the rows by site, such as by their place and by their profile.
    visits : ndarray of shape (n_rows,)
        A number for each row, equal for those of one place and date.
    """
    _refuse_named_depths(table)
    for site_numbers in sites:
        _refuse_depths_within_sites(table, site_numbers)
    _refuse_labels_that_explain_the_target(table, observed, visits)


def share_at_one_depth(upper: np.ndarray, lower: np.ndarray) -> float:
    """Return the largest share of the rows that include one depth, as topsoils of uneven thickness all do."""
    is_known = np.isfinite(upper + lower)
    if not is_known.any():
        return 1.0
    tops = np.sort(upper[is_known])
    bottoms = np.sort(lower[is_known])
    # The count can only rise at a row's top, so those are the depths to try.
    n_begun = tops.searchsorted(tops, "right")
    n_ended = bottoms.searchsorted(tops, "right")
    return (n_begun - n_ended).max() / len(tops)


def _refuse_named_depths(table: pd.DataFrame) -> None:
    """Refuse columns that are named as a top and a bottom, unless most rows share a depth."""
    pair = _named_top_and_bottom(table.select_dtypes("number"))
    if pair is None:
        return
    top, bottom = (table[name].to_numpy(np.float64, na_value=np.nan) for name in pair)
    if share_at_one_depth(top, bottom) < 1 - MAX_POOLED_SHARE:
        raise _pair_error("The rows lie at different depths", pair)


def _refuse_depths_within_sites(table: pd.DataFrame, site_numbers: np.ndarray) -> None:
    """Refuse columns that vary within sites, and look like depths by their names or their values."""
    varying, groups, _ = _varying_columns(table, site_numbers)
    pair = _chained_top_and_bottom(varying.select_dtypes("number"), groups)
    if pair is not None:
        raise _pair_error(_describe_sharing(groups), pair)
    for name, column in varying.items():
        if re.fullmatch(DEPTH_NAME, " ".join(split_words(name))) or _holds_depth_labels(column):
            raise _column_error(groups, name)


def _refuse_labels_that_explain_the_target(table: pd.DataFrame, observed: np.ndarray, visits: np.ndarray) -> None:
    """Refuse a column of any name that varies within visits and goes with the target."""
    varying, groups, is_shared = _varying_columns(table, visits)
    for name, column in varying.items():
        is_time = re.search(TIME_NAME, " ".join(split_words(name))) or column.dtype.kind == "M"
        if is_time:
            continue
        codes = pd.factorize(as_text(column))[0]
        if _explains_target(codes, groups, observed[is_shared]):
            raise _column_error(groups, name)


def _varying_columns(table: pd.DataFrame, numbers: np.ndarray) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Look at the rows that share their number with another row.

    Return those rows in the columns that often differ among them, their groups counted from 0, and their mask.
    """
    is_shared = np.bincount(numbers)[numbers] > 1
    groups = pd.factorize(numbers[is_shared])[0]
    max_pooled_rows = MAX_POOLED_SHARE * len(numbers)
    if is_shared.sum() <= max_pooled_rows:
        return table.loc[is_shared, []], groups, is_shared
    varying = []
    for name, column in table[is_shared].items():
        comparable = column if column.dtype.kind in "iufM" else as_text(column)
        codes = pd.Series(pd.factorize(comparable)[0])
        # A blank says nothing of a row's depth.
        n_distinct = codes.where(codes >= 0).groupby(groups).transform("nunique")
        if (n_distinct > 1).sum() > max_pooled_rows:
            varying.append(name)
    return table.loc[is_shared, varying], groups, is_shared


def _named_top_and_bottom(numeric: pd.DataFrame) -> tuple[str, str] | None:
    """Return the pair of columns that are named as upper_depth and lower_depth are, if there is only one."""
    words = {name: set(split_words(name)) for name in numeric.columns}
    column_by_word = {"".join(words[name] - FILLER_WORDS): name for name in words}
    pairs = []
    for top_word, bottom_word in TOP_AND_BOTTOM_WORDS:
        if top_word not in column_by_word or bottom_word not in column_by_word:
            continue
        top, bottom = column_by_word[top_word], column_by_word[bottom_word]
        # With neither a word for depth nor a start at the surface, they may be the ends of any range.
        if words[top] & DEPTH_WORDS or ("min" not in words[top] and numeric[top].min() == 0):
            pairs.append((top, bottom))
    return pairs[0] if len(pairs) == 1 else None


def _chained_top_and_bottom(numeric: pd.DataFrame, groups: np.ndarray) -> tuple[str, str] | None:
    """Return two columns of which one row's bottom is mostly the top of another row of its group."""
    starting_at_zero = [name for name, column in numeric.items() if (column.groupby(groups).min() == 0).mean() > 0.5]
    for top, bottom in permutations(numeric.columns, 2):
        if top in starting_at_zero and (numeric[bottom] > numeric[top]).mean() > 0.8:
            tops = pd.MultiIndex.from_arrays([groups, numeric[top]])
            bottoms = pd.MultiIndex.from_arrays([groups, numeric[bottom]])
            n_groups = groups.max() + 1
            n_below_first = len(groups) - n_groups
            if tops.isin(bottoms).sum() > 0.5 * n_below_first:
                return top, bottom
    return None


def _holds_depth_labels(column: pd.Series) -> bool:
    """Return whether the cells are like 0-20 or "subsoil". Ids such as 12-3 do not start at 0 that often."""
    if column.dtype.kind in "biufM":
        return False
    text = as_text(column)
    is_label = text.str.fullmatch(DEPTH_LABEL)
    is_at_surface = text.str.match(r"(?i)0\D|top")
    return bool(is_label.mean() > 0.8 and is_at_surface.mean() > 1 / MAX_LAYERS)


def _explains_target(codes: np.ndarray, groups: np.ndarray, observed: np.ndarray) -> bool:
    """Return whether a few labels that recur from place to place go with a target, as layers do and replicates do not.

    It is an analysis of variance within the groups, on ranks, since a skewed target would hide the effect.
    """
    n_labels = codes.max() + 1
    degrees_of_freedom = len(groups) - groups.max() - n_labels
    if n_labels > MAX_LAYERS or degrees_of_freedom < 1:
        return False
    ranks = pd.DataFrame(observed).rank()
    deviations = ranks - ranks.groupby(groups).transform("mean")
    label_means = deviations.groupby(codes).transform("mean").where(deviations.notna())
    explained = (label_means**2).sum() / (deviations**2).sum()
    is_beyond_chance = explained / (n_labels - 1) > MIN_F_RATIO * (1 - explained) / degrees_of_freedom
    return bool(((explained > MIN_EXPLAINED) & is_beyond_chance).any())


def _describe_sharing(groups: np.ndarray) -> str:
    return f"{len(groups)} rows share {groups.max() + 1} sites"


def _pair_error(finding: str, pair: tuple[str, str]) -> ValueError:
    return ValueError(
        f"{finding}, and {pair[0]!r} and {pair[1]!r} look like their top and bottom. To map standard layers, pass "
        f"depth={pair!r}. Put uneven horizons through xs.harmonize_depths first. depth=None pools all depths."
    )


def _column_error(groups: np.ndarray, name: object) -> ValueError:
    return ValueError(
        f"{_describe_sharing(groups)} and differ in {name!r}, so they look like layers, whose mean the model would "
        "learn. Name the columns of their top and bottom with depth=, or keep the rows of one layer. "
        "depth=None pools them."
    )
