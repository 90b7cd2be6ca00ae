import numpy as np
import pandas as pd
import pytest

import xsoilcnn as xs
from tests.helpers import forbid_computing, on_grid

USUAL = {"concentration_units": "%", "density_units": "g/cm3", "coarse_units": "%", "thickness_units": "cm"}


@pytest.mark.parametrize(
    ("values", "units", "expected"),
    [
        ((2, 1.25, 20, 30), ("%", "g/cm3", "%", "cm", "t/ha"), 60),
        ((20, 1250, 0.2, 0.3), ("g kg-1", "kg m-3", "fraction", "m", "kg m-2"), 6),
        ((200, 125, 200, 300), ("dg/kg", "cg/cm³", "cm³/dm³", "mm", "g/m^2"), 6000),
    ],
)
def test_one_soil_in_any_units(values, units, expected):
    assert xs.carbon_stock(*values, **dict(zip([*USUAL, "units"], units, strict=True))) == pytest.approx(expected)


def test_columns_keep_their_index_and_their_gaps():
    table = pd.DataFrame({"soc": pd.array([2, None, 1], "Float64"), "bd": [1.25, 1, 1.5]}, index=list("cab"))
    stock = xs.carbon_stock(table.soc, table.bd, 0, 10, **USUAL)
    pd.testing.assert_series_equal(stock, pd.Series([25, np.nan, 15], list("cab"), name="carbon_stock"))


def test_cubes_stay_lazy_and_must_share_a_grid():
    cube = on_grid({"soc": np.full((4, 5), 2.0), "bd": np.full((4, 5), 1.25)}).chunk(2)
    cube = cube.expand_dims(depth=["0-5cm", "5-15cm"]).assign_coords(thickness=("depth", [5, 10]))
    with forbid_computing():
        stock = xs.carbon_stock(cube.soc.assign_attrs(units="%"), cube.bd, 20, cube.thickness, **USUAL)
    np.testing.assert_allclose(stock.sum("depth"), 30)
    assert (stock.units, stock.rio.crs) == ("t/ha", cube.rio.crs)
    with pytest.raises(ValueError, match="cannot align"):
        xs.carbon_stock(cube.soc, cube.bd[:, 1:], 20, 5, **USUAL)


@pytest.mark.parametrize(
    ("values", "units", "message"),
    [
        ((2, 1250, 20, 30), {}, "bulk_density is impossible .* such as 1250: in g/cm3 it lies from 0.01 to 3.5"),
        ((2, 1.25, 20, 30), {"density_units": "kg/m3"}, "bulk_density is impossible"),
        ((2, 1.25, [0.1, 20], 30), {"coarse_units": "fraction"}, "coarse_fragments is impossible in 1 of 2"),
        ((2, 1.25, 20, -30), {}, "thickness is impossible"),
        ((2, 1.25, 20, 30), {"thickness_units": "m"}, "thickness is impossible"),
        ((pd.Series([2, 1]), pd.Series([1.2, 1.4], [1, 2]), 20, 30), {}, "different rows"),
        (("soc", 1.25, 20, 30), {}, "concentration must be numbers"),
        ((2, 1.25, 20, 30), {"units": "tons"}, "units must be one of 't/ha'"),
    ],
)
def test_wrong_units_are_refused(values, units, message):
    with pytest.raises(ValueError, match=message):
        xs.carbon_stock(*values, **USUAL | units)


COLUMNS = {"profile": "id", "top": "from", "bottom": "to", "concentration": "soc", "bulk_density": "bd"}
STOCK_UNITS = {"concentration_units": "g/kg", "density_units": "g/cm3", "coarse_units": "%"}


def profile_stocks(rows, **options):
    table = pd.DataFrame(rows, columns=["id", "from", "to", "soc", "bd", "stones", "rock"])
    return xs.profile_stocks(table, coarse_fragments="stones", bedrock="rock", **COLUMNS | STOCK_UNITS | options)


def test_rock_has_no_stock_and_below_a_pit_that_stopped_it_is_unknown():
    rows = [
        ("deep", 0, 10, 30, 1.0, 0, None),
        ("deep", 10, 100, 10, 1.5, 20, None),
        ("rock", 0, 15, 20, 1.2, 0, 15),
        ("bare", 0, None, None, None, None, 0),
        ("stony", 0, 15, 20, 1.2, 0, None),
        ("stony", 15, 100, None, None, 100, None),
        ("stopped", 0, 15, 20, 1.2, 0, None),
        ("stopped above rock", 0, 15, 20, 1.2, 0, 25),
        ("gap", 0, 10, 20, 1.2, 0, None),
        ("gap", 20, 30, 20, 1.2, 0, None),
    ]
    result = profile_stocks(rows, depths=(0, 30, 100))
    expected = {"deep": [30 + 24, 84], "rock": [36, 0], "bare": [0, 0], "stony": [36, 0], "stopped above rock": [0]}
    assert result.round(9).groupby("id").stock.agg(list).to_dict() == expected
    assert set(profile_stocks(rows).attrs["faults"]) == {"stopped", "stopped above rock", "gap"}
    assert profile_stocks(rows, min_coverage=0.5, units="kg/m2").set_index("id").stock["stopped"] == pytest.approx(7.2)


def test_an_impossible_value_costs_its_horizon_and_many_are_a_wrong_unit():
    rows = [(f"P{n}", 0, 30, 20, 1.2 if n else 0, 0, None) for n in range(20)]
    result = profile_stocks(rows)
    assert (len(result), result.attrs["faults"]["P0"]) == (19, "impossible value; no value")
    with pytest.raises(ValueError, match="bulk_density is impossible.*Check the units"):
        profile_stocks(rows, density_units="kg/m3")


def test_macedonias_stocks_equal_the_sums_of_their_horizons(shared):
    horizons = pd.read_csv(shared / "data/macedonia/horizons.csv").assign(bd=1.3)
    columns = {"profile": "ProfID", "top": "top", "bottom": "bottom", "concentration": "SOC", "bulk_density": "bd"}
    result = xs.profile_stocks(horizons, coarse_fragments=0, **columns | STOCK_UNITS | {"concentration_units": "%"})
    sound = result[~result.ProfID.isin(result.attrs["faults"])].set_index("ProfID").stock
    horizons = horizons.groupby(["ProfID", "top", "bottom"], as_index=False).SOC.mean()
    by_hand = (1.3 * horizons.SOC * (horizons.bottom.clip(upper=30) - horizons.top).clip(0)).groupby(horizons.ProfID)
    assert len(sound) > 2500
    np.testing.assert_allclose(sound, by_hand.sum()[sound.index])


@pytest.mark.parametrize("bottom", [15, 20, 100, None])
def test_a_last_horizon_of_stones_is_rock_wherever_it_ends(bottom):
    rows = [("A", 0, 15, 20, 1.2, 0, None), ("A", 15, bottom, None, None, 100, None)]
    assert profile_stocks(rows, depths=(0, 30, 200), min_coverage=0.5).stock.tolist() == pytest.approx([36, 0])


@pytest.mark.parametrize("rock", [0, 0.6, 1])
def test_rock_at_the_top_of_a_measured_soil_is_a_flag_or_another_unit(rock):
    with pytest.raises(ValueError, match="puts rock at.*where soil was measured to 60 cm"):
        profile_stocks([("A", 0, 60, 20, 1.2, 0, rock)])
