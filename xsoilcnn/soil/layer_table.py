"""The table of layers that users get, with the list of what was left out of it."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn.samples.depths import constant_columns
from xsoilcnn.soil.profiles import BELOW_BEDROCK, IMPOSSIBLE_VALUE, Profiles
from xsoilcnn.soil.splines import LayerMeans

logger = logging.getLogger(__name__)

LAYER_COLUMNS = ("top", "bottom", "thickness")
NO_VALUE = "no value"
NO_SOUND_HORIZON = "no sound horizon"
NOT_COVERED = "not covered"
TOO_LITTLE_COVERED = "too little covered"


class _SharedDict(dict[Any, Any]):
    """A dict for `table.attrs`. pandas would deep-copy a plain one at every operation."""

    def __deepcopy__(self, memo: object) -> "_SharedDict":
        return self


def layer_table(profiles: Profiles, layers: LayerMeans, id_column: str, inputs: Sequence[str]) -> pd.DataFrame:
    """Build a table with a row for each layer that has a value, and the columns that describe its whole profile.

    The columns `inputs` were used up in making the layers, and are left out.
    """
    has_value = np.isfinite(list(layers.means.values())).sum(axis=0) > 0
    dropped = _list_dropped(profiles, layers, has_value)
    if not has_value.any():
        raise ValueError(
            f"No profile has values for {layers.min_coverage:.0%} of any layer of depths={layers.edges.tolist()}: "
            f"{_describe_counts(dropped)}. Depths count downwards from 0, top before bottom."
        )
    table = profiles.table
    profile, layer = np.nonzero(has_value)
    rows = _descriptive_rows(profiles, layers, has_value)
    present, first = np.unique(profiles.profile[rows], return_index=True)
    source_rows = rows[first[present.searchsorted(profile)]]

    others = table.drop(columns=[id_column, *inputs, *LAYER_COLUMNS, *layers.means], errors="ignore")
    profile_columns = constant_columns(others.iloc[rows], profiles.profile[rows])
    result = table[profile_columns].iloc[source_rows].reset_index(drop=True)
    leading = {
        id_column: table[id_column].array[source_rows],
        "top": layers.edges[layer],
        "bottom": layers.edges[layer + 1],
        "thickness": layers.covered[profile, layer],
        **{name: means[profile, layer] for name, means in layers.means.items()},
    }
    for position, (name, column) in enumerate(leading.items()):
        result.insert(position, name, column)

    # Few profiles reach every layer, so that is not worth telling.
    notable = dropped[~dropped.reason.isin([NOT_COVERED, BELOW_BEDROCK])]
    if len(notable):
        counts = _describe_counts(notable)
        logger.warning("Of %d profiles, left out %s. See attrs['dropped'].", len(profiles.ids), counts)
    result.attrs = _as_attributes(dropped, profiles.ids, id_column)
    return result


def _descriptive_rows(profiles: Profiles, layers: LayerMeans, has_value: np.ndarray) -> np.ndarray:
    """Return the horizons from which each profile's other columns are taken: its sound ones, or all if it has none.

    A row of rock or litter need not repeat what describes its profile.
    """
    is_sound = (profiles.faults == "") & layers.has_value
    has_no_sound_horizon = np.bincount(profiles.profile, is_sound) == 0
    gives_a_layer = np.asarray(has_value.any(axis=1))
    return np.flatnonzero((is_sound | has_no_sound_horizon[profiles.profile]) & gives_a_layer[profiles.profile])


def _list_dropped(profiles: Profiles, layers: LayerMeans, has_value: np.ndarray) -> pd.DataFrame:
    """List the horizons, layers and profiles that give no value, each with its reason."""
    reasons = np.where(layers.overlapping, "overlapping horizons", profiles.faults)
    reasons = np.where(layers.has_value | np.isin(reasons, [IMPOSSIBLE_VALUE, BELOW_BEDROCK]), reasons, NO_VALUE)
    tables = [
        _dropped_horizons(profiles, reasons),
        _dropped_layers(layers, has_value),
        _dropped_profiles(profiles, layers, has_value, reasons),
    ]
    with_rows = [table for table in tables if len(table)]
    return pd.concat(with_rows or tables[:1]).sort_values("profile", kind="stable")


def _dropped_horizons(profiles: Profiles, reasons: np.ndarray) -> pd.DataFrame:
    rows = (reasons != "") & ~profiles.is_unusable[profiles.profile]
    table = pd.DataFrame(
        {"profile": profiles.profile[rows], "top": profiles.top[rows], "bottom": profiles.bottom[rows]}
    )
    return table.assign(what="horizon", reason=reasons[rows])


def _dropped_layers(layers: LayerMeans, has_value: np.ndarray) -> pd.DataFrame:
    is_reached = layers.covered > 0
    # A profile that gives no layer is listed once, and not for each layer that it does not reach.
    is_expected = has_value.any(axis=1, keepdims=True) & (layers.soil > 0)
    profile, layer = np.nonzero(~has_value & (is_reached | is_expected))
    table = pd.DataFrame({"profile": profile, "top": layers.edges[layer], "bottom": layers.edges[layer + 1]})
    return table.assign(what="layer", reason=np.where(is_reached[profile, layer], TOO_LITTLE_COVERED, NOT_COVERED))


def _dropped_profiles(
    profiles: Profiles, layers: LayerMeans, has_value: np.ndarray, horizon_reasons: np.ndarray
) -> pd.DataFrame:
    dropped = np.flatnonzero(~has_value.any(axis=1))
    _, first_rows = np.unique(profiles.profile, return_index=True)
    has_sound_horizon = np.bincount(profiles.profile, horizon_reasons == "") > 0
    has_measurement = np.bincount(profiles.profile, layers.has_value) > 0
    reasons = np.select(
        [profiles.is_unusable[dropped], has_sound_horizon[dropped], has_measurement[dropped]],
        [profiles.faults[first_rows[dropped]], "too little of any layer covered", NO_SOUND_HORIZON],
        NO_VALUE,
    )
    return pd.DataFrame({"profile": dropped, "top": np.nan, "bottom": np.nan, "what": "profile", "reason": reasons})


def _as_attributes(dropped: pd.DataFrame, ids: pd.Index, id_column: str) -> dict[str, _SharedDict]:
    """Convert the list to JSON's types, which Parquet needs of a table's attributes."""
    labels = np.array(ids.astype(object).fillna("").tolist(), object)[dropped.profile.to_numpy()]
    columns = {id_column: labels.tolist()} | {name: dropped[name].tolist() for name in dropped.columns[1:]}

    is_ordinary = dropped.reason.isin([NO_VALUE, TOO_LITTLE_COVERED, NOT_COVERED, BELOW_BEDROCK])
    is_fault = (dropped.what == "profile") | ~is_ordinary
    # Where no horizon is sound, the horizons' own reasons say why.
    is_fault = (is_fault & (dropped.reason != NO_SOUND_HORIZON)).to_numpy()
    reasons: dict[object, list[str]] = {}
    for label, reason in zip(labels[is_fault], dropped.reason[is_fault], strict=True):
        reasons.setdefault(label, []).append(reason)
    faults = {label: "; ".join(dict.fromkeys(listed)) for label, listed in reasons.items()}
    return {"faults": _SharedDict(faults), "dropped": _SharedDict(columns)}


def _describe_counts(dropped: pd.DataFrame) -> str:
    counts = dropped.groupby(["what", "reason"]).size().sort_values(ascending=False)
    phrases = [f"{count} {what}{'s' if count > 1 else ''} ({reason})" for (what, reason), count in counts.items()]
    return ", ".join(phrases)
