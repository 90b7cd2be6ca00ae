"""The table of layers that users get, with the list of what was left out of it."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from xsoilcnn.samples.averaging import LayerMeans
from xsoilcnn.samples.depths import constant_within
from xsoilcnn.samples.profiles import Profiles

logger = logging.getLogger(__name__)

NOT_COVERED = "not covered"
LAYER_COLUMNS = ("top", "bottom", "thickness")


class Listing(dict[Any, Any]):
    """A table's attribute that pandas need not copy anew at every step, as it would a plain dict."""

    def __deepcopy__(self, memo: object) -> "Listing":
        return self


def layer_table(profiles: Profiles, layers: LayerMeans, id_column: str, inputs: Sequence[str]) -> pd.DataFrame:
    """A row for each layer with a value, beside the columns that describe its whole profile."""
    has_value = np.isfinite(list(layers.means.values())).sum(axis=0) > 0
    dropped = _list_dropped(profiles, layers, has_value)
    if not has_value.any():
        raise ValueError(
            f"No profile has values for {layers.min_coverage:.0%} of any layer of depths={layers.edges.tolist()}: "
            f"{_counts(dropped)}. Depths count downwards from 0, top before bottom."
        )
    table = profiles.table
    position, layer = np.nonzero(has_value)
    # A row of rock or litter need not repeat what describes its profile.
    is_sound = (profiles.faults == "") & layers.has_value
    stands_in = (np.bincount(profiles.profile, is_sound) == 0)[profiles.profile]
    rows = np.flatnonzero((is_sound | stands_in) & has_value.any(axis=1)[profiles.profile])
    present, first = np.unique(profiles.profile[rows], return_index=True)
    source_rows = rows[first[present.searchsorted(position)]]

    others = table.drop(columns=[id_column, *inputs, *LAYER_COLUMNS, *layers.means], errors="ignore")
    result = table[constant_within(others.iloc[rows], profiles.profile[rows])].iloc[source_rows].reset_index(drop=True)
    leading = {
        id_column: table[id_column].array[source_rows],
        "top": layers.edges[layer],
        "bottom": layers.edges[layer + 1],
        "thickness": layers.covered[position, layer],
        **{name: means[position, layer] for name, means in layers.means.items()},
    }
    for place, (name, column) in enumerate(leading.items()):
        result.insert(place, name, column)
    # Few profiles reach every layer, so that is no news.
    if len(notable := dropped[~dropped.reason.isin([NOT_COVERED, "below bedrock"])]):
        logger.warning("Of %d profiles, left out %s. See attrs['dropped'].", len(profiles.ids), _counts(notable))
    result.attrs = _as_attributes(dropped, profiles.ids, id_column)
    return result


def _list_dropped(profiles: Profiles, layers: LayerMeans, has_value: np.ndarray) -> pd.DataFrame:
    """Each horizon that was not used, each layer that is covered too little, and each profile that gives no layer."""
    reasons = np.where(layers.overlapping, "overlapping horizons", profiles.faults)
    reasons = np.where(layers.has_value | np.isin(reasons, ["impossible value", "below bedrock"]), reasons, "no value")
    rows = (reasons != "") & ~profiles.is_unusable[profiles.profile]
    horizons = {"profile": profiles.profile[rows], "top": profiles.top[rows], "bottom": profiles.bottom[rows]}

    is_reached = layers.covered > 0
    position, layer = np.nonzero(
        ~has_value & (is_reached | (np.any(has_value, axis=1, keepdims=True) & (layers.soil > 0)))
    )
    thin = {"profile": position, "top": layers.edges[layer], "bottom": layers.edges[layer + 1]}

    lost = np.flatnonzero(~has_value.any(axis=1))
    first_rows = np.unique(profiles.profile, return_index=True)[1][lost]
    has_sound = np.bincount(profiles.profile, reasons == "")[lost] > 0
    has_any = np.bincount(profiles.profile, layers.has_value)[lost] > 0
    causes = np.select(
        [profiles.is_unusable[lost], has_sound, has_any],
        [profiles.faults[first_rows], "too little of any layer covered", "no sound horizon"],
        "no value",
    )
    parts = [
        pd.DataFrame(horizons).assign(what="horizon", reason=reasons[rows]),
        pd.DataFrame(thin).assign(
            what="layer", reason=np.where(is_reached[position, layer], "too little covered", NOT_COVERED)
        ),
        pd.DataFrame({"profile": lost, "top": np.nan, "bottom": np.nan, "what": "profile", "reason": causes}),
    ]
    return pd.concat([part for part in parts if len(part)] or parts[:1]).sort_values("profile", kind="stable")


def _as_attributes(dropped: pd.DataFrame, ids: pd.Index, id_column: str) -> dict[str, Listing]:
    """In JSON's types, which Parquet needs of a table's attributes."""
    labels = np.array(ids.astype(object).fillna("").tolist(), object)[dropped.profile.to_numpy()]
    columns = {id_column: labels.tolist()} | {name: dropped[name].tolist() for name in dropped.columns[1:]}
    is_fault = (dropped.what == "profile") | ~dropped.reason.isin(
        ["no value", "too little covered", NOT_COVERED, "below bedrock"]
    )
    # The horizons' own reasons say why none is sound.
    is_fault = (is_fault & (dropped.reason != "no sound horizon")).to_numpy()
    reasons: dict[object, dict[str, None]] = {}
    for label, reason in zip(labels[is_fault], dropped.reason[is_fault], strict=True):
        reasons.setdefault(label, {})[reason] = None
    faults = {label: "; ".join(listed) for label, listed in reasons.items()}
    return {"faults": Listing(faults), "dropped": Listing(columns)}


def _counts(dropped: pd.DataFrame) -> str:
    counts = dropped.groupby(["what", "reason"]).size().sort_values(ascending=False)
    return ", ".join(f"{count} {what}{'s' * (count > 1)} ({reason})" for (what, reason), count in counts.items())
