"""From horizons of uneven depth to standard layers: their means, and their carbon stocks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_names, join_names, require_known, require_unique
from xsoilcnn.samples.declarations import Names
from xsoilcnn.samples.depth_columns import DepthUnits
from xsoilcnn.samples.depths import constant_within
from xsoilcnn.samples.targets import TableNodata, target_values
from xsoilcnn.soil.profiles import Profiles
from xsoilcnn.soil.splines import Averaging, LayerMeans, Method
from xsoilcnn.soil.stocks import are_stones, stock_per_centimetre
from xsoilcnn.tables.cells import row_name
from xsoilcnn.tables.files import TableSource
from xsoilcnn.targets.units import natural_range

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


Limits = tuple[float | None, float | None] | Literal["auto"]

STANDARD_DEPTHS = (0, 5, 15, 30, 60, 100, 200)


def harmonize_depths(
    horizons: TableSource,
    *,
    profile: str,
    top: str,
    bottom: str,
    values: Names,
    depths: Sequence[float] = STANDARD_DEPTHS,
    bedrock: str | None = None,
    method: Method = "spline",
    lam: float = 0.0,
    min_coverage: float = 0.5,
    limits: Limits | Mapping[str, Limits] = "auto",
    depth_units: DepthUnits = None,
    nodata: TableNodata = None,
) -> pd.DataFrame:
    """Average each profile's horizons over standard layers, without extrapolating above or below them.

    Parameters
    ----------
    horizons
        A table or a file with a row per horizon, in any order.
    profile, top, bottom
        The columns of the profile's id, and of the horizon's depths below the surface. For a column of ranges such
        as "0-18", name it as both `top` and `bottom`.
    values
        The columns to harmonise. Each is taken from the horizons where it was measured.
    depths
        The layers' edges, in cm.
    bedrock
        The column of the depth to rock, which is empty where none was reached. A layer then ends there.
    method
        "spline" is the equal-area quadratic spline (Bishop et al. 1999; Malone et al. 2009), which crosses gaps
        between horizons in a straight line. "weighted_mean" weighs the horizons by their thickness in the layer.
    lam
        The spline's smoothing. At 0, each horizon keeps its mean exactly. More, such as 0.1, treats values as
        noisy, and moves some mass between horizons.
    min_coverage
        The share of a layer, down to any bedrock, that the profile must cover. The value is the mean of that part.
    limits
        The possible range, such as (0, None), or a mapping of ranges by column. Where a sharp contrast makes a
        profile's spline overshoot it, that profile takes weighted means. Nothing is clipped, so mass is kept.
        By default, a column that is never negative stays so, and one that is also never above 100 stays so too.
    depth_units
        Those of the table's depths: "cm", "m", "dm", "mm", "in" or "ft". By default cm, and depths whose names or
        sizes suggest another unit are refused.
    nodata
        The code, or all the codes, for "not measured" in `values`; False if there are none. By default, a value that
        looks like one is refused.

    Returns
    -------
    pandas.DataFrame
        A row per profile and layer that has a value: `profile`, ``top``, ``bottom``, the ``thickness`` in cm that all
        its values cover, the `values`, and every other column that is the same throughout each profile, such as
        coordinates. ``pd.DataFrame(result.attrs["dropped"])`` lists each horizon, layer and profile that was left
        out, and why. ``attrs["faults"]`` gives the reasons by id, for profiles that are faulty or left out.

    See Also
    --------
    profile_stocks : Carbon stocks from the same table.

    Examples
    --------
    >>> pit = pd.DataFrame({"id": "A", "from": [0, 20], "to": [20, 50], "soc": [3.0, 1.0]})
    >>> harmonize_depths(pit, profile="id", top="from", bottom="to", values="soc").round(2)
      id  top  bottom  thickness   soc
    0  A    0       5        5.0  3.38
    1  A    5      15       10.0  3.08
    2  A   15      30       15.0  1.94
    3  A   30      60       20.0  0.67
    """
    names = as_names(values)
    require_unique([profile, *LAYER_COLUMNS, *names], "column", "The result needs each name once, so rename one.")
    averaging = Averaging.checked(depths, method, lam, min_coverage, depth_units)
    profiles = Profiles.read(horizons, profile, top, bottom, names, bedrock, depth_units)
    measured = dict(zip(names, target_values(profiles.table, names, nodata=nodata, keyword="nodata").T, strict=True))
    ranges = _as_ranges(limits, measured, profiles)
    layers = averaging.apply(profiles, measured, ranges)
    return layer_table(profiles, layers, profile, [top, bottom, *names])


def profile_stocks(
    horizons: TableSource,
    *,
    profile: str,
    top: str,
    bottom: str,
    concentration: str,
    bulk_density: str,
    coarse_fragments: str | float,
    concentration_units: str,
    density_units: str,
    coarse_units: str,
    depths: Sequence[float] = (0, 30),
    bedrock: str | None = None,
    units: str = "t/ha",
    method: Method = "weighted_mean",
    min_coverage: float = 1.0,
    depth_units: DepthUnits = None,
    nodata: TableNodata = None,
) -> pd.DataFrame:
    """Sum each profile's carbon over a depth, horizon by horizon.

    Rock holds no carbon, so a soil that ends on it has the stock of the horizons above. Below a pit that merely
    stopped, the stock is unknown, and that profile is listed and left out.

    Parameters
    ----------
    horizons, profile, top, bottom, depth_units, nodata
        As in `harmonize_depths`.
    concentration, bulk_density, coarse_fragments
        The columns of carbon in the fine earth, of its density, and of the stones by volume. The last may be one
        number for all horizons, such as 0.
    concentration_units, density_units, coarse_units, units
        As in `carbon_stock`.
    depths
        The edges of one layer or several, in cm.
    bedrock
        The column of the depth to rock, which is empty where none was reached.
    method
        "weighted_mean" takes a horizon to be alike throughout. "spline" lets its carbon change with depth, and
        crosses gaps between horizons.
    min_coverage
        The share of the layer's soil that must be measured. Below 1, the rest is taken to be like that part, which
        overstates a stock where carbon falls with depth.

    Returns
    -------
    pandas.DataFrame
        As from `harmonize_depths`, with the column ``stock``.

    Examples
    --------
    >>> pits = pd.DataFrame({"id": ["deep", "rock", "stopped"], "from": 0, "to": [60, 15, 15], "soc": 20, "bd": 1.2})
    >>> stocks = profile_stocks(
    ...     pits.assign(rock=[None, 15, None]), profile="id", top="from", bottom="to", bedrock="rock",
    ...     concentration="soc", bulk_density="bd", coarse_fragments=0,
    ...     concentration_units="g/kg", density_units="g/cm3", coarse_units="%",
    ... )
    >>> stocks.set_index("id").stock.round(6).to_dict(), list(stocks.attrs["faults"])
    ({'deep': 72.0, 'rock': 36.0}, ['stopped'])
    """
    require_unique([profile, *LAYER_COLUMNS, "stock"], "column", "The result needs each name once, so rename one.")
    averaging = Averaging.checked(depths, method, 0.0, min_coverage, depth_units)
    names = [concentration, bulk_density, *([coarse_fragments] if isinstance(coarse_fragments, str) else [])]
    profiles = Profiles.read(horizons, profile, top, bottom, names, bedrock, depth_units)
    measured = target_values(profiles.table, names, nodata=nodata, keyword="nodata")
    if not isinstance(coarse_fragments, str):
        measured = np.column_stack([measured, np.full(len(measured), float(coarse_fragments))])
    input_units = {
        "concentration_units": concentration_units,
        "density_units": density_units,
        "coarse_units": coarse_units,
    }
    profiles = profiles.ending_on(are_stones(measured[:, 2], coarse_units))
    per_cm, is_impossible = stock_per_centimetre(measured, profiles.faults == "", input_units, units)
    profiles = replace(profiles, faults=np.where(is_impossible, "impossible value", profiles.faults))

    layers = averaging.apply(profiles, {"stock": per_cm}, {"stock": (0, np.inf)})
    stocks = np.where(layers.soil > 0, layers.means["stock"] * layers.soil, 0)
    stocks[profiles.is_unusable] = np.nan
    return layer_table(profiles, replace(layers, means={"stock": stocks}), profile, [top, bottom, *names])


def _as_ranges(
    limits: Limits | Mapping[str, Limits], measured: Mapping[str, np.ndarray], profiles: Profiles
) -> dict[str, tuple[float, float]]:
    by_name = limits if isinstance(limits, Mapping) else dict.fromkeys(measured, limits)
    require_known(by_name, measured, "value in limits:")
    ranges = {}
    for name, values in measured.items():
        pair = by_name.get(name, "auto")
        if isinstance(pair, str) and pair == "auto":
            # Any column might be a percentage, and weighted means do no harm to one that is not.
            sound = values[profiles.faults == ""]
            ranges[name] = min(natural_range(name, "%", sound), natural_range(name, "unknown", sound))
        elif isinstance(pair, tuple | list) and len(pair) == 2:
            ranges[name] = (-np.inf if pair[0] is None else pair[0], np.inf if pair[1] is None else pair[1])
            _require_within(profiles, name, values, ranges[name])
        else:
            raise ValueError(f"limits must be (lower, upper), with None for an open end, not {join_names([pair])}.")
    return ranges


def _require_within(profiles: Profiles, name: str, values: np.ndarray, limits: tuple[float, float]) -> None:
    if (outside := (profiles.faults == "") & ((values < limits[0]) | (values > limits[1]))).any():
        row = row_name(profiles.table, profiles.table.index[outside][0])
        raise ValueError(
            f"{name!r} is outside its limits in {outside.sum()} horizons, such as {values[outside][0]:g} in {row}. "
            "Correct or blank them, or widen the limits."
        )
