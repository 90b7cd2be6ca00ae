"""A table of horizons, sorted into profiles, with what is wrong with each row."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn.samples.depth_columns import (
    SHALLOWEST_PROFILE_CM,
    DepthUnits,
    centimetres_per_unit,
    read_depth,
    read_depths,
    unit_in_name,
)
from xsoilcnn.tables.cells import as_text, row_name
from xsoilcnn.tables.coordinates import place_columns
from xsoilcnn.tables.files import TableSource, read_table
from xsoilcnn.tables.names import require_column, split_words, tidy_column_names
from xsoilcnn.tables.summaries import SUMMARY_LABEL

# In cm: depths that were converted from other units meet only up to rounding.
TOLERANCE = 1e-6
MAX_SHARE_WITHOUT_ID = 0.25
BELOW_BEDROCK = "below bedrock"
IMPOSSIBLE_VALUE = "impossible value"


@dataclass(frozen=True, eq=False)
class Profiles:
    """Horizons by the profile that they belong to. Depths are in cm.

    Attributes
    ----------
    table
        The user's rows, in their order.
    ids
        Each profile's label.
    profile, top, bottom
        For each row, its profile's position in `ids` and its depths.
    bedrock
        For each profile, the depth to rock. It is infinite where no rock was reached.
    faults
        For each row, why it is of no use, or "".
    is_unusable
        For each profile, whether a fault concerns all of it.
    """

    table: pd.DataFrame
    ids: pd.Index
    profile: np.ndarray
    top: np.ndarray
    bottom: np.ndarray
    bedrock: np.ndarray
    faults: np.ndarray
    is_unusable: np.ndarray

    @classmethod
    def read(
        cls,
        source: TableSource,
        profile: str,
        top: str,
        bottom: str,
        values: Sequence[str],
        bedrock: str | None,
        depth_units: DepthUnits,
    ) -> "Profiles":
        """Read a table of horizons, and find the rows that are of no use. The other arguments name its columns."""
        inputs = [profile, top, bottom, *values]
        table = tidy_column_names(read_table(source, [profile], "horizons"), [*inputs, bedrock])
        require_column(table, profile, "profile column")
        upper, lower = read_depths(table, top, bottom)
        factor = centimetres_per_unit((top, bottom), upper, lower, depth_units)
        upper, lower = np.round([upper * factor, lower * factor], 9)
        codes, ids = _number_profiles(table, profile, has_depth=np.isfinite(upper))
        rock = np.full(len(ids), np.inf)
        if bedrock is not None:
            rock_by_row = _read_bedrock(table, bedrock, depth_units or "cm")
            np.fmin.at(rock, codes, np.round(rock_by_row * factor, 9))
            is_measured = table.reindex(columns=values).notna().any(axis=1).to_numpy()
            _require_soil_above_rock(table, bedrock, rock[codes], np.where(is_measured, lower, np.nan))
        table, moved = _one_place_each(table, codes, inputs)

        is_summary = np.bincount(codes) == 1
        is_summary[is_summary] = ids[is_summary].astype(str).str.fullmatch(SUMMARY_LABEL, na=False)
        profile_faults = {
            "missing profile id": np.asarray(ids.isna())[codes],
            "summary row": is_summary[codes],
            "several places": np.isin(codes, codes[moved]),
            "several dates": np.isin(codes, codes[_are_revisits(table, codes, upper)]),
        }
        horizon_faults = {
            BELOW_BEDROCK: upper >= rock[codes],
            "missing depth": ~(np.isfinite(upper) & np.isfinite(lower)),
            "negative depth": (upper < 0) | (lower < 0),
            "inverted horizon": lower < upper,
            "zero thickness": lower == upper,
        }
        rules = profile_faults | horizon_faults
        faults = np.select(list(rules.values()), list(rules), "").astype(object)
        is_unusable = np.bincount(codes, np.any(list(profile_faults.values()), axis=0)) > 0
        return cls(table, ids, codes, upper, lower, rock, faults, is_unusable)

    def with_rock_horizons(self, is_rock: np.ndarray) -> "Profiles":
        """Return these profiles with bedrock at the top of each one's last horizon, where that horizon `is_rock`."""
        last_top = np.full(len(self.ids), -np.inf)
        np.fmax.at(last_top, self.profile, self.top)
        is_last = is_rock & (self.top == last_top[self.profile]) & (self.top >= 0)
        bedrock = self.bedrock.copy()
        np.fmin.at(bedrock, self.profile[is_last], self.top[is_last])
        faults = np.where(is_last & ~self.is_unusable[self.profile], BELOW_BEDROCK, self.faults)
        return replace(self, bedrock=bedrock, faults=faults)

    def measured_horizons(self, values: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the sound horizons that have one of `values`, and a mask of the rows that overlap those.

        The horizons have the columns profile, top, bottom and value, are sorted by depth, and end at bedrock.
        Rows of one depth are replicates, and give their mean.
        """
        rows = np.flatnonzero((self.faults == "") & ~np.isnan(values))
        rows = rows[np.lexsort((self.bottom[rows], self.top[rows], self.profile[rows]))]
        keys = np.stack([self.profile[rows], self.top[rows], self.bottom[rows]])
        is_first = np.diff(keys, prepend=-1).any(axis=0)
        horizon = np.cumsum(is_first) - 1
        first = rows[is_first]
        means = np.bincount(horizon, values[rows]) / np.bincount(horizon)
        profile = self.profile[first]
        kept = _without_overlaps(profile, self.top[first], self.bottom[first])
        overlapping = np.zeros(len(values), bool)
        overlapping[rows] = ~kept[horizon]
        bottom = np.minimum(self.bottom[first], self.bedrock[profile])
        horizons = pd.DataFrame({"profile": profile, "top": self.top[first], "bottom": bottom, "value": means})
        return horizons[kept], overlapping


def _number_profiles(table: pd.DataFrame, profile: str, has_depth: np.ndarray) -> tuple[np.ndarray, pd.Index]:
    """Return each row's profile as a position among the distinct ids, and those ids."""
    ids = table[profile] if table[profile].dtype.kind in "iuf" else as_text(table[profile]).replace("", None)
    unnamed = ids.isna().to_numpy() & has_depth
    if unnamed.mean() > MAX_SHARE_WITHOUT_ID:
        raise ValueError(
            f"{unnamed.sum()} of {len(table)} horizons have no {profile!r}. If only a profile's first row names it, "
            f"fill the others with table[{profile!r}].ffill(). Otherwise drop them."
        )
    return pd.factorize(ids, use_na_sentinel=False)


def _read_bedrock(table: pd.DataFrame, name: str, units: str) -> np.ndarray:
    require_column(table, name, "bedrock column")
    if unit_in_name(name) not in {None, units}:
        raise ValueError(
            f"{name!r} seems by its name not to be in {units}, as the horizons are. Convert and rename it."
        )
    remedy = "Give the depth to rock, and leave it empty where the pit did not reach any."
    if table[name].dtype.kind == "b" or set(table[name].dropna()) == {0, 1}:
        raise ValueError(f"The bedrock column {name!r} says only yes or no. {remedy}")
    depths = read_depth(table, name)
    negative = depths < 0
    if negative.any():
        row = row_name(table, table.index[negative][0])
        raise ValueError(f"The bedrock column {name!r} holds {depths[negative][0]:g} in {row}. {remedy}")
    # ">100" says that there is no rock down to there.
    return np.where(as_text(table[name]).str.contains("[>+]"), np.nan, depths)


def _require_soil_above_rock(table: pd.DataFrame, name: str, rock: np.ndarray, measured_to: np.ndarray) -> None:
    """Refuse rock at the surface of a measured soil. Such a depth is a flag, a code, or in another unit."""
    wrong = (rock <= SHALLOWEST_PROFILE_CM) & (measured_to > rock + SHALLOWEST_PROFILE_CM)
    if wrong.any():
        row = row_name(table, table.index[wrong][0])
        raise ValueError(
            f"The bedrock column {name!r} puts rock at {rock[wrong][0]:g} cm in {row}, where soil was measured to "
            f"{measured_to[wrong][0]:g} cm. Give the depth to rock in the horizons' units, and leave it empty where "
            "the pit did not reach any."
        )


def _are_revisits(table: pd.DataFrame, codes: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Mark the rows whose profile has their depth on another date too."""
    repeated = pd.DataFrame({"profile": codes, "top": upper}).duplicated(keep=False).to_numpy()
    revisits = np.zeros(len(table), bool)
    if not repeated.any():
        return revisits
    for name in table.columns:
        if {"date", "year"} & set(split_words(name)):
            dates = table[name][repeated].groupby([codes[repeated], upper[repeated]], dropna=False)
            revisits[repeated] |= dates.transform("nunique").to_numpy() > 1
    return revisits


def _one_place_each(table: pd.DataFrame, codes: np.ndarray, inputs: Sequence[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Give each horizon its profile's first coordinates, since surveys often write them only once.

    Also return a mask of the horizons that had other coordinates.
    """
    table = table.copy(deep=False)
    moved = np.zeros(len(table), bool)
    rows = pd.Series(np.arange(len(table)))
    for name in place_columns(table):
        if name in inputs:
            continue
        place, _ = pd.factorize(table[name])
        has_place = place >= 0
        first_row = rows.where(has_place).groupby(codes).transform("min").fillna(rows).to_numpy(np.int64)
        moved |= has_place & (place != place[first_row])
        table[name] = table[name].array[first_row]
    return table, moved


def _without_overlaps(profile: np.ndarray, top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Mark the horizons to keep, among those sorted by profile and depth."""
    kept = np.ones(len(profile), bool)
    overlaps = (profile[1:] == profile[:-1]) & (top[1:] < bottom[:-1] - TOLERANCE)
    for code in np.unique(profile[1:][overlaps]):
        rows = slice(*profile.searchsorted([code, code + 1]))
        kept[rows] = _most_horizons(top[rows], bottom[rows])
    return kept


def _most_horizons(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Mark the largest set of horizons that do not overlap. Of several such sets, take the thickest."""
    order = np.argsort(bottom, kind="stable")
    bottoms = bottom[order].tolist()
    # Weighted interval scheduling. For the first n horizons by bottom, best[n] holds the best set's size, its
    # thickness, and its members as a linked list.
    best: list[tuple[int, float, Any]] = [(0, 0.0, None)]
    for position, row in enumerate(order):
        count, thickness, members = best[bisect_right(bottoms, top[row] + TOLERANCE, hi=position)]
        with_row = (count + 1, thickness + bottom[row] - top[row], (row, members))
        best.append(with_row if with_row[:2] > best[-1][:2] else best[-1])
    kept = np.zeros(len(top), bool)
    members = best[-1][2]
    while members:
        row, members = members
        kept[row] = True
    return kept
