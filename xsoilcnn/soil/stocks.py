"""Carbon stock, with the units spelled out."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn.targets.units import normalise_units

# For each argument, the factors that turn its units into SI: kg/kg, kg/m³, m³/m³, m and kg/m².
UNITS = {
    "concentration_units": {"%": 1e-2, "g/kg": 1e-3, "dg/kg": 1e-4, "mg/kg": 1e-6, "kg/kg": 1.0, "fraction": 1.0},
    "density_units": {"g/cm3": 1e3, "kg/dm3": 1e3, "t/m3": 1e3, "Mg/m3": 1e3, "cg/cm3": 10.0, "kg/m3": 1.0},
    "coarse_units": {"%": 1e-2, "vol%": 1e-2, "cm3/dm3": 1e-3, "fraction": 1.0},
    "thickness_units": {"mm": 1e-3, "cm": 1e-2, "m": 1.0},
    "units": {"t/ha": 0.1, "Mg/ha": 0.1, "kg/m2": 1.0, "g/m2": 1e-3},
}
# The possible ranges, in SI. They are wide enough to catch only a wrong unit, and no unusual soil.
POSSIBLE = {"concentration": (0, 1), "bulk_density": (10, 3500), "coarse_fragments": (0, 1), "thickness": (0, 20)}
# Up to this share of a survey's horizons may hold an impossible value by a slip.
MAX_SLIPS = 0.1


def carbon_stock(
    concentration: Any,
    bulk_density: Any,
    coarse_fragments: Any,
    thickness: Any,
    *,
    concentration_units: str,
    density_units: str,
    coarse_units: str,
    thickness_units: str,
    units: str = "t/ha",
) -> Any:
    """Compute the carbon in a layer: concentration × bulk density × (1 − coarse fragments) × thickness.

    Each input is a number, an array, a table's column or a DataArray, which stays lazy. The stock is missing
    wherever an input is. Units may be spelled "g/kg" or "g kg-1".

    Parameters
    ----------
    concentration : float or array-like
        The carbon in the fine earth.
    bulk_density : float or array-like
        The density of the fine earth.
    coarse_fragments : float or array-like
        The stones' share of the volume.
    thickness : float or array-like
        The layer's thickness.
    concentration_units : {"%", "g/kg", "dg/kg", "mg/kg", "fraction"}
        The units of `concentration`.
    density_units : {"g/cm3", "kg/dm3", "t/m3", "cg/cm3", "kg/m3"}
        The units of `bulk_density`.
    coarse_units : {"%", "cm3/dm3", "fraction"}
        The units of `coarse_fragments`.
    thickness_units : {"mm", "cm", "m"}
        The units of `thickness`.
    units : {"t/ha", "kg/m2", "g/m2"}, default "t/ha"
        The units of the result.

    Returns
    -------
    float, ndarray, Series or DataArray
        The stock, of the inputs' type and shape.

    Examples
    --------
    >>> units = dict(concentration_units="g/kg", density_units="g/cm3", coarse_units="%", thickness_units="cm")
    >>> round(float(carbon_stock(20, 1.25, 20, 30, **units)), 6)
    60.0
    """
    _require_same_rows([concentration, bulk_density, coarse_fragments, thickness])
    result_factor = _factor("units", units)
    carbon = _to_si(concentration, "concentration", "concentration_units", concentration_units)
    density = _to_si(bulk_density, "bulk_density", "density_units", density_units)
    stones = _to_si(coarse_fragments, "coarse_fragments", "coarse_units", coarse_units)
    depth = _to_si(thickness, "thickness", "thickness_units", thickness_units)
    with xr.set_options(arithmetic_join="exact"):
        stock = carbon * density * (1 - stones) * depth / result_factor
    if isinstance(stock, xr.DataArray):
        stock.attrs = {"long_name": "carbon stock", "units": units}
    return stock.rename("carbon_stock") if isinstance(stock, xr.DataArray | pd.Series) else stock


def are_stones(coarse_fragments: np.ndarray, units: str) -> np.ndarray:
    """Mark the horizons of stones or rock alone, which have no fine earth to measure."""
    return np.isclose(coarse_fragments * _factor("coarse_units", units), 1)


def stock_per_centimetre(
    measured: np.ndarray, wanted: np.ndarray, input_units: Mapping[str, str], units: str
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the stock in 1 cm of each `wanted` horizon.

    `measured` has three columns: concentration, density and coarse fragments. The second result marks the horizons
    that have an impossible value, and so no stock. If many have, the unit is wrong, and that is an error.
    """
    measured = np.where(wanted[:, None], measured, np.nan)
    in_si = measured * [_factor(argument, name) for argument, name in input_units.items()]
    lowest, highest = np.transpose(list(POSSIBLE.values())[:3])
    is_stone = are_stones(measured[:, 2], input_units["coarse_units"])
    is_impossible = ((in_si < lowest) | (in_si > highest)) & ~is_stone[:, None]
    are_slips = is_impossible.sum(axis=0) <= MAX_SLIPS * np.isfinite(in_si).sum(axis=0)
    measured[is_impossible & are_slips] = np.nan
    measured[is_stone] = np.nan
    concentration, density, stones = measured.T
    stock = carbon_stock(concentration, density, stones, 1, thickness_units="cm", units=units, **input_units)
    return np.where(is_stone, 0, stock), is_impossible.any(axis=1)


def _factor(argument: str, units: str) -> float:
    factor = UNITS[argument].get(normalise_units(str(units)))
    if factor is None:
        raise ValueError(f"{argument} must be one of {join_names(UNITS[argument])}, not {units!r}.")
    return factor


def _require_same_rows(inputs: list[Any]) -> None:
    indexes = [values.index for values in inputs if isinstance(values, pd.Series)]
    for index in indexes[1:]:
        if not index.equals(indexes[0]) and len(index.symmetric_difference(indexes[0])):
            raise ValueError(
                "The columns have different rows. Take them from one table, merging the tables if need be."
            )


def _to_si(values: Any, name: str, units_argument: str, unit: str) -> Any:
    """Convert the input `name` to SI, lazily if it is a lazy DataArray."""
    convert = partial(_check_and_scale, name=name, unit=unit, factor=_factor(units_argument, unit))
    if not isinstance(values, xr.DataArray):
        return convert(values)
    # Maps of several properties carry their own name as a scalar coordinate.
    band = values.drop_vars(["target", "target_units"], errors="ignore")
    return xr.apply_ufunc(convert, band, dask="parallelized", output_dtypes=[np.float64])


def _check_and_scale(values: Any, name: str, unit: str, factor: float) -> Any:
    try:
        numbers = values.astype(np.float64) if isinstance(values, pd.Series) else np.asarray(values, np.float64)
    except ValueError as error:
        raise ValueError(f"{name} must be numbers or a column of them, such as table['soc'] ({error}).") from None
    least, most = np.divide(POSSIBLE[name], factor)
    flat = np.ravel(numbers)
    wrong = flat[(flat < least) | (flat > most)]
    if len(wrong):
        raise ValueError(
            f"{name} is impossible in {len(wrong)} of {len(flat)} values, such as {wrong[0]:g}: in {unit} it lies "
            f"from {least:g} to {most:g}. Check the units or, if only those are wrong, blank them with .where(...)."
        )
    return numbers * factor
