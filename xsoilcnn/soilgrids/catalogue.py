"""What SoilGrids publishes, in which units, and how its layers are named in wide tables."""

import re
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from xsoilcnn._core.checks import as_names, require_known


class Property(NamedTuple):
    """A soil property. SoilGrids stores it as integers, which give `units` when they are divided by `divisor`."""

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
# The only depth of the carbon stock, "ocs".
STOCK_DEPTH = "0_30cm"
# Each statistic, with what it adds to the name of a layer.
STATISTIC_SUFFIXES = {"mean": "", "Q0.05": "_q_5", "Q0.5": "_q_50", "Q0.95": "_q_95", "uncertainty": "_uncertainty"}
# The quantiles as ISRIC's FAQ writes them. If Q05 were refused, the nearest name to suggest would be the median's.
STATISTIC_ALIASES = {"Q05": "Q0.05", "Q50": "Q0.5", "Q95": "Q0.95"}


class Layer(NamedTuple):
    """One of SoilGrids' maps: a key of `PROPERTIES`, a depth interval and a statistic."""

    variable: str
    depth: str
    statistic: str

    @property
    def name(self) -> str:
        """The name of its variable in a cube, or of its column in a table, such as ``clay|0_5cm``."""
        return f"{self.variable}|{self.depth}{STATISTIC_SUFFIXES[self.statistic]}"

    @property
    def path(self) -> str:
        """The path of its VRT file on the server."""
        depth = self.depth.replace("_", "-")
        return f"{self.variable}/{self.variable}_{depth}_{self.statistic}.vrt"

    @property
    def quantity(self) -> Property:
        """Its long name, divisor and units. The uncertainty is a ratio, whatever the property."""
        soil_property = PROPERTIES[self.variable]
        if self.statistic == "uncertainty":
            return Property(soil_property.long_name, divisor=10, units="1")
        return soil_property


def normalise_depth(depth: str) -> str:
    """Return a depth interval in the spelling of `DEPTHS`. Other text is left as it is.

    >>> normalise_depth("0-5 cm"), normalise_depth("5_15"), normalise_depth("topsoil")
    ('0_5cm', '5_15cm', 'topsoil')
    """
    return re.sub(r"^(\d+)\s*[-_–]\s*(\d+)\s*(cm)?$", r"\1_\2cm", depth.strip(), flags=re.IGNORECASE)


def choose_layers(
    variables: str | Iterable[str], depths: str | Iterable[str], statistics: str | Iterable[str]
) -> list[Layer]:
    """Check a user's choice, and return every combination. The carbon stock has one depth, whichever are asked for."""
    variables = as_names(variables)
    depths = [normalise_depth(depth) for depth in as_names(depths)]
    statistics = [STATISTIC_ALIASES.get(name, name) for name in as_names(statistics)]
    known_depths = (*DEPTHS, STOCK_DEPTH) if set(variables) == {"ocs"} else DEPTHS
    require_known(variables, PROPERTIES, "SoilGrids property")
    require_known(depths, known_depths, "SoilGrids depth")
    require_known(statistics, STATISTIC_SUFFIXES, "SoilGrids statistic")
    layers = [
        Layer(variable, STOCK_DEPTH if variable == "ocs" else depth, statistic)
        for variable, depth, statistic in product(variables, depths, statistics)
    ]
    if not layers:
        raise ValueError("Name at least one variable, one depth and one statistic.")
    return list(dict.fromkeys(layers))
