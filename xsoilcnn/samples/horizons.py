"""`harmonize_depths`: horizons of uneven depth to standard layers."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import numpy as np
import pandas as pd

from xsoilcnn._checks import as_names, listing, number, require_choice, require_known, require_unique
from xsoilcnn.samples.declarations import Names
from xsoilcnn.samples.depths import DEPTH_COLUMNS, constant_within
from xsoilcnn.samples.splines import layer_means
from xsoilcnn.samples.targets import target_values
from xsoilcnn.tables.cells import as_text, numeric_column, row_name
from xsoilcnn.tables.files import TableSource, read_table
from xsoilcnn.tables.names import coordinate_pairs, named_columns, require_column
from xsoilcnn.tables.sheets import SUMMARY_ROW

logger = logging.getLogger(__name__)

Method = Literal["spline", "weighted_mean"]
Limits = tuple[float | None, float | None]

STANDARD_DEPTHS = (0, 5, 15, 30, 60, 100, 200)
# In cm: depths that were converted from other units meet only up to rounding.
TOLERANCE = 1e-6
MOST_WITHOUT_ID = 0.25


def harmonize_depths(
    horizons: TableSource,
    *,
    profile: str,
    top: str,
    bottom: str,
    values: Names,
    depths: Sequence[float] = STANDARD_DEPTHS,
    method: Method = "spline",
    lam: float = 0.0,
    min_coverage: float = 0.5,
    limits: Limits | Mapping[str, Limits] = (None, None),
) -> pd.DataFrame:
    """Average each profile's horizons over standard layers, without extrapolating above or below them.

    Parameters
    ----------
    horizons
        A table or a file with a row per horizon, in any order.
    profile, top, bottom
        The columns of the profile's id, and of the horizon's depths in cm below the surface.
    values
        The columns to harmonise. Each is taken from the horizons where it was measured.
    depths
        The layers' edges, in cm.
    method
        "spline" is the equal-area quadratic spline (Bishop et al. 1999; Malone et al. 2009), which crosses gaps
        between horizons in a straight line. "weighted_mean" weighs the horizons by their thickness in the layer.
    lam
        The spline's smoothing. At 0, each horizon keeps its mean exactly. More, such as 0.1, treats values as
        noisy, and moves some mass between horizons.
    min_coverage
        The share of a layer that the profile must cover. The value is the mean of that part.
    limits
        The possible range, such as (0, None), or a mapping of ranges by column. Where a sharp contrast makes a
        profile's spline overshoot it, that profile takes weighted means. Nothing is clipped, so mass is kept.

    Returns
    -------
    pandas.DataFrame
        A row per profile and layer that has a value: `profile`, ``top``, ``bottom``, the `values`, and every other
        column that is the same throughout each profile, such as coordinates. ``attrs["faults"]`` gives, by id,
        why a profile was left out.

    Examples
    --------
    >>> pit = pd.DataFrame({"id": "A", "from": [0, 20], "to": [20, 50], "soc": [3.0, 1.0]})
    >>> harmonize_depths(pit, profile="id", top="from", bottom="to", values="soc").round(2)
      id  top  bottom   soc
    0  A    0       5  3.38
    1  A    5      15  3.08
    2  A   15      30  1.94
    3  A   30      60  0.67
    """
    require_choice("method", method, get_args(Method))
    names, edges = as_names(values), _as_edges(depths)
    table = named_columns(read_table(horizons, [profile], "horizons"), [profile, top, bottom, *names])
    lam = number("lam", lam) if method == "spline" else 0.0
    if number("min_coverage", min_coverage) > 1:
        raise ValueError(f"min_coverage is a share of the layer, up to 1, not {min_coverage}.")
    require_column(table, profile, "profile column")
    require_unique([profile, *DEPTH_COLUMNS, *names], "column", "The result needs each name once, so rename one.")
    ranges, measured = _as_ranges(limits, names), target_values(table, names)
    upper, lower = (numeric_column(table, name, "depth column") for name in (top, bottom))
    ids = table[profile] if table[profile].dtype.kind in "iuf" else as_text(table[profile]).replace("", None)
    if (unnamed := ids.isna().to_numpy() & np.isfinite(upper)).mean() > MOST_WITHOUT_ID:
        raise ValueError(
            f"{unnamed.sum()} of {len(table)} horizons have no {profile!r}. If only a profile's first row names it, "
            f"fill the others with table[{profile!r}].ffill(). Otherwise drop them."
        )
    codes, labels = pd.factorize(ids, use_na_sentinel=False)
    table, moved = _one_place_each(table, codes, [profile, top, bottom, *names])

    order = np.lexsort((lower, upper, codes))
    faults = _find_faults(codes[order], upper[order], lower[order], labels, moved[order])
    report = dict(zip(labels[faults.index].astype(object).fillna("").tolist(), faults, strict=True))
    order = order[~np.isin(codes[order], faults.index)]
    if not len(order):
        raise ValueError(f"No profile is sound: {_counts(faults)}. Depths count downwards from 0, top before bottom.")
    if report:
        logger.warning(
            "Left out %d of %d profiles: %s. See attrs['faults'].", len(report), len(labels), _counts(faults)
        )

    starts = np.r_[np.flatnonzero(np.diff(codes[order], prepend=-1)), len(order)]
    profiles, needed, columns = (starts, upper[order], lower[order]), min_coverage * np.diff(edges) - TOLERANCE, {}
    for name, own, (least, most) in zip(names, measured[order].T.copy(), ranges, strict=True):
        means, covered = layer_means(*profiles, own, edges.astype(np.float64), method == "spline", lam)
        means[covered < needed] = np.nan
        if (outside := (own < least) | (own > most)).any():
            raise ValueError(
                f"{name!r} is outside its limits in {outside.sum()} horizons, such as {own[outside][0]:g} in "
                f"{row_name(table, table.index[order[outside][0]])}. Correct or blank them, or widen the limits."
            )
        if (overshoots := ((means < least) | (means > most)).any(axis=1)).any():
            plain, covered = layer_means(*profiles, own, edges.astype(np.float64), False, 0.0)
            means[overshoots] = np.where(covered < needed, np.nan, plain.clip(least, most))[overshoots]
        if (below := (means < 0).any(axis=1)).any() and not (own < 0).any():
            logger.warning("%r overshoots below 0 in %d profiles; limits=(0, None) prevents that.", name, below.sum())
        columns[name] = means

    held, layer = np.nonzero(~np.isnan(list(columns.values())).all(axis=0))
    if not len(held):
        raise ValueError(
            f"No profile has values for {min_coverage:.0%} of any layer of depths={edges.tolist()}. The deepest "
            f"horizon ends at {lower[order].max():g}: depths must be in cm."
        )
    others = table.drop(columns=[profile, top, bottom, *names, *DEPTH_COLUMNS], errors="ignore")
    first = order[starts[held]]
    result = table[constant_within(others.iloc[order], codes[order])].iloc[first].reset_index(drop=True)
    leading = {profile: table[profile].array[first], "top": edges[layer], "bottom": edges[layer + 1]}
    for position, (name, column) in enumerate((leading | {k: v[held, layer] for k, v in columns.items()}).items()):
        result.insert(position, name, column)
    result.attrs = {"faults": report}
    return result


def _as_edges(depths: Sequence[float]) -> np.ndarray:
    edges = np.array(depths)
    usable = edges.ndim == 1 and len(edges) > 1 and edges.dtype.kind in "iuf" and np.isfinite(edges).all()
    if not usable or edges[0] < 0 or (edges[1:] <= edges[:-1]).any():
        raise ValueError(f"depths must be two or more edges that rise from 0 or more, as (0, 30, 100), not {depths}.")
    return edges


def _as_ranges(limits: Limits | Mapping[str, Limits], names: Sequence[str]) -> list[tuple[float, float]]:
    by_name = limits if isinstance(limits, Mapping) else dict.fromkeys(names, limits)
    require_known(by_name, names, "value in limits:")
    if odd := [pair for pair in by_name.values() if not isinstance(pair, tuple | list) or len(pair) != 2]:
        raise ValueError(f"limits must be (lower, upper), with None for an open end, not {listing(odd[:1])}.")
    pairs = (by_name.get(name, (None, None)) for name in names)
    return [(-np.inf if least is None else least, np.inf if most is None else most) for least, most in pairs]


def _one_place_each(table: pd.DataFrame, codes: np.ndarray, inputs: Sequence[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Give each horizon its profile's first coordinates, which one row may hold for all. Mark those that had others."""
    pairs = coordinate_pairs(table.columns)
    table, moved = table.copy(deep=False), np.zeros(len(table), bool)
    for name in table.columns.difference(inputs):
        if table[name].dtype == "geometry" or any(name in pair for pair in pairs):
            known = pd.factorize(table[name])[0]
            rows = pd.Series(np.arange(len(table))).where(known >= 0)
            first = rows.groupby(codes).transform("min").fillna(rows.index.to_series()).to_numpy(np.int64)
            moved |= (known >= 0) & (known != known[first])
            table[name] = table[name].array[first]
    return table, moved


def _find_faults(
    codes: np.ndarray, upper: np.ndarray, lower: np.ndarray, labels: pd.Index, moved: np.ndarray
) -> pd.Series:
    """What is wrong with each faulty profile, by its code. Horizons are sorted by profile and depth."""
    unnamed, summary = np.asarray(labels.isna()), np.bincount(codes) == 1
    summary[summary] = labels[summary].astype(str).str.fullmatch(SUMMARY_ROW, na=False)
    follows = np.r_[False, codes[1:] == codes[:-1]] & ~unnamed[codes]
    rules = {
        "missing profile id": unnamed[codes],
        "summary row": summary[codes],
        "several places": moved & ~unnamed[codes],
        "missing depth": ~(np.isfinite(upper) & np.isfinite(lower)),
        "negative depth": (upper < 0) | (lower < 0),
        "inverted horizon": lower < upper,
        "zero thickness": lower == upper,
        "overlapping horizons": follows & (upper < np.roll(lower, 1) - TOLERANCE),
    }
    faulty = {reason: np.unique(codes[failing]) for reason, failing in rules.items()}
    reasons = pd.Series("", np.unique(np.concatenate(list(faulty.values()))), object)
    for reason, own in faulty.items():
        reasons.loc[own] += f"; {reason}"
    return reasons.str.removeprefix("; ")


def _counts(faults: pd.Series) -> str:
    return ", ".join(
        f"{count} with {reason}" for reason, count in faults.str.split("; ").explode().value_counts().items()
    )
