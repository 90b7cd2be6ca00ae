"""From horizons of uneven depth to standard layers: their means, and their carbon stocks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_names, join_names, require_known, require_unique
from xsoilcnn.samples.declarations import Names
from xsoilcnn.samples.depth_columns import DepthUnits
from xsoilcnn.samples.targets import TableNodata, read_target_values
from xsoilcnn.soil.layer_table import LAYER_COLUMNS, layer_table
from xsoilcnn.soil.profiles import IMPOSSIBLE_VALUE, Profiles
from xsoilcnn.soil.splines import Averaging, Method
from xsoilcnn.soil.stocks import are_stones, stock_per_centimetre
from xsoilcnn.tables.cells import row_name
from xsoilcnn.tables.files import TableSource
from xsoilcnn.targets.units import natural_range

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
    horizons : DataFrame, GeoDataFrame, str or path
        A table or a file with a row per horizon, in any order.
    profile, top, bottom : str
        The columns of the profile's id, and of the horizon's depths below the surface. For a column of ranges such
        as "0-18", name it as both `top` and `bottom`.
    values : str or sequence of str
        The columns to harmonise. Each is taken from the horizons where it was measured.
    depths : sequence of float, default (0, 5, 15, 30, 60, 100, 200)
        The layers' edges, in cm.
    bedrock : str, optional
        The column of the depth to rock, which is empty where none was reached. A layer then ends there.
    method : {"spline", "weighted_mean"}, default "spline"
        "spline" is the equal-area quadratic spline (Bishop et al. 1999; Malone et al. 2009), which crosses gaps
        between horizons in a straight line. "weighted_mean" weighs the horizons by their thickness in the layer.
    lam : float, default 0.0
        The spline's smoothing. At 0, each horizon keeps its mean exactly. More, such as 0.1, treats values as
        noisy, and moves some mass between horizons.
    min_coverage : float, default 0.5
        The share of a layer, down to any bedrock, that the profile must cover. The value is the mean of that part.
    limits : tuple, mapping or "auto", default "auto"
        The possible range, such as (0, None), or a mapping of ranges by column. Where a sharp contrast makes a
        profile's spline overshoot it, that profile takes weighted means. Nothing is clipped, so mass is kept.
        By default, a column that is never negative stays so, and one that is also never above 100 stays so too.
    depth_units : str, optional
        Those of the table's depths: "cm", "m", "dm", "mm", "in" or "ft". By default cm, and depths whose names or
        sizes suggest another unit are refused.
    nodata : float, sequence of float or False, optional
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
    averaging = Averaging.from_arguments(depths, method, lam, min_coverage, depth_units)
    profiles = Profiles.read(horizons, profile, top, bottom, names, bedrock, depth_units)
    columns = read_target_values(profiles.table, names, nodata=nodata, keyword="nodata").T
    measured = dict(zip(names, columns, strict=True))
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
    horizons : DataFrame, GeoDataFrame, str or path
        A table or a file with a row per horizon, in any order.
    profile, top, bottom : str
        The columns of the profile's id, and of the horizon's depths below the surface.
    concentration, bulk_density : str
        The columns of carbon in the fine earth, and of the fine earth's density.
    coarse_fragments : str or float
        The column of the stones by volume, or one number for all horizons, such as 0.
    concentration_units, density_units, coarse_units : str
        The units of those three, as in `carbon_stock`.
    depths : sequence of float, default (0, 30)
        The edges of one layer or several, in cm.
    bedrock : str, optional
        The column of the depth to rock, which is empty where none was reached.
    units : {"t/ha", "kg/m2", "g/m2"}, default "t/ha"
        The units of the result.
    method : {"weighted_mean", "spline"}, default "weighted_mean"
        "weighted_mean" takes a horizon to be alike throughout. "spline" lets its carbon change with depth, and
        crosses gaps between horizons.
    min_coverage : float, default 1.0
        The share of the layer's soil that must be measured. Below 1, the rest is taken to be like that part, which
        overstates a stock where carbon falls with depth.
    depth_units : str, optional
        Those of the table's depths, as in `harmonize_depths`.
    nodata : float, sequence of float or False, optional
        The codes for "not measured", as in `harmonize_depths`.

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
    averaging = Averaging.from_arguments(depths, method, 0.0, min_coverage, depth_units)
    names = [concentration, bulk_density]
    if isinstance(coarse_fragments, str):
        names.append(coarse_fragments)
    profiles = Profiles.read(horizons, profile, top, bottom, names, bedrock, depth_units)
    measured = read_target_values(profiles.table, names, nodata=nodata, keyword="nodata")
    if not isinstance(coarse_fragments, str):
        measured = np.column_stack([measured, np.full(len(measured), float(coarse_fragments))])
    input_units = {
        "concentration_units": concentration_units,
        "density_units": density_units,
        "coarse_units": coarse_units,
    }
    profiles = profiles.with_rock_horizons(are_stones(measured[:, 2], coarse_units))
    per_cm, is_impossible = stock_per_centimetre(measured, profiles.faults == "", input_units, units)
    profiles = replace(profiles, faults=np.where(is_impossible, IMPOSSIBLE_VALUE, profiles.faults))

    layers = averaging.apply(profiles, {"stock": per_cm}, {"stock": (0, np.inf)})
    stocks = np.where(layers.soil > 0, layers.means["stock"] * layers.soil, 0)
    stocks[profiles.is_unusable] = np.nan
    return layer_table(profiles, replace(layers, means={"stock": stocks}), profile, [top, bottom, *names])


def _as_ranges(
    limits: Limits | Mapping[str, Limits], measured: Mapping[str, np.ndarray], profiles: Profiles
) -> dict[str, tuple[float, float]]:
    """Resolve the argument `limits` to a lower and an upper limit for each column."""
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
            lower = -np.inf if pair[0] is None else pair[0]
            upper = np.inf if pair[1] is None else pair[1]
            ranges[name] = (lower, upper)
            _require_within(profiles, name, values, ranges[name])
        else:
            raise ValueError(f"limits must be (lower, upper), with None for an open end, not {join_names([pair])}.")
    return ranges


def _require_within(profiles: Profiles, name: str, values: np.ndarray, limits: tuple[float, float]) -> None:
    lower, upper = limits
    outside = (profiles.faults == "") & ((values < lower) | (values > upper))
    if outside.any():
        row = row_name(profiles.table, profiles.table.index[outside][0])
        raise ValueError(
            f"{name!r} is outside its limits in {outside.sum()} horizons, such as {values[outside][0]:g} in {row}. "
            "Correct or blank them, or widen the limits."
        )
