"""What SoilGrids publishes, in which units, and how its layers are named in wide tables."""

import re
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from xsoilcnn._core.checks import as_names, require_known


class Property(NamedTuple):
    """The stored integer over `divisor` is in `units`."""

    long_name: str
    divisor: int
    units: str


PROPERTIES = {
    "bdod": Property("Bulk density", 100, "kg dm-3"),
    "cec": Property("Cation exchange capacity", 10, "cmol kg-1"),
    "cfvo": Property("Coarse fragments by volume", 10, "%"),
    "clay": Property("Clay", 10, "%"),
    "nitrogen": Property("Total nitrogen", 100, "g kg-1"),
    "ocd": Property("Organic carbon density", 10, "kg m-3"),
    "ocs": Property("Organic carbon stock", 10, "kg m-2"),
    "phh2o": Property("pH in water", 10, "1"),
    "sand": Property("Sand", 10, "%"),
    "silt": Property("Silt", 10, "%"),
    "soc": Property("Organic carbon", 10, "g kg-1"),
    "wv0010": Property("Water content by volume at 10 kPa", 10, "%"),
    "wv0033": Property("Water content by volume at 33 kPa", 10, "%"),
    "wv1500": Property("Water content by volume at 1500 kPa", 10, "%"),
}
DEPTHS = ("0_5cm", "5_15cm", "15_30cm", "30_60cm", "60_100cm", "100_200cm")
STOCK_DEPTH = "0_30cm"
SUFFIXES = {"mean": "", "Q0.05": "_q_5", "Q0.5": "_q_50", "Q0.95": "_q_95", "uncertainty": "_uncertainty"}
# As ISRIC's FAQ writes them. The nearest name to Q05 would be the median's.
SPELLINGS = {"Q05": "Q0.05", "Q50": "Q0.5", "Q95": "Q0.95"}


class Layer(NamedTuple):
    variable: str
    depth: str
    statistic: str

    @property
    def name(self) -> str:
        return f"{self.variable}|{self.depth}{SUFFIXES[self.statistic]}"

    @property
    def path(self) -> str:
        return f"{self.variable}/{self.variable}_{self.depth.replace('_', '-')}_{self.statistic}.vrt"

    @property
    def measure(self) -> Property:
        own = PROPERTIES[self.variable]
        return own._replace(divisor=10, units="1") if self.statistic == "uncertainty" else own


def depth_spelling(depth: str) -> str:
    """One spelling for a depth interval. Other text is left as it is.

    >>> depth_spelling("0-5 cm"), depth_spelling("5_15"), depth_spelling("topsoil")
    ('0_5cm', '5_15cm', 'topsoil')
    """
    return re.sub(r"^(\d+)\s*[-_–]\s*(\d+)\s*(cm)?$", r"\1_\2cm", depth.strip(), flags=re.IGNORECASE)


def choose_layers(
    variables: str | Iterable[str], depths: str | Iterable[str], statistics: str | Iterable[str]
) -> list[Layer]:
    """Every combination. The carbon stock has one depth, whichever are asked for."""
    variables, depths = as_names(variables), [*map(depth_spelling, as_names(depths))]
    statistics = [SPELLINGS.get(name, name) for name in as_names(statistics)]
    require_known(variables, PROPERTIES, "SoilGrids property")
    require_known(depths, DEPTHS + (STOCK_DEPTH,) * (set(variables) == {"ocs"}), "SoilGrids depth")
    require_known(statistics, SUFFIXES, "SoilGrids statistic")
    layers = [
        Layer(variable, STOCK_DEPTH if variable == "ocs" else depth, statistic)
        for variable, depth, statistic in product(variables, depths, statistics)
    ]
    if not layers:
        raise ValueError("Name at least one variable, one depth and one statistic.")
    return list(dict.fromkeys(layers))
