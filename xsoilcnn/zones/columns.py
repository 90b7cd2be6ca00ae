"""The variable and depth that a column's or a layer's name stands for, and the choice among them."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from xsoilcnn._core.checks import join_names, require_known, require_unique
from xsoilcnn.soilgrids.catalogue import PROPERTIES, depth_spelling
from xsoilcnn.targets.transforms import TEXTURE

_WITH_DEPTH = re.compile(
    r"(.+?)\s*[|_ ]\s*(\d+\s*[-_–]\s*\d+\s*(?:cm)?)(?:_mean(?:_[15]000)?|(_q_\d+|_Q0\.\d+|_uncertainty))?",
    re.DOTALL | re.IGNORECASE,
)
# As EnvRtype names its copies of SoilGrids' rasters.
ALIASES = {"ph": "phh2o", "bulk_density": "bdod", "soil_carbon": "soc"}


class Column(NamedTuple):
    """`depth` is empty for a plain name, and `statistic` for a mean.

    >>> Column.of("CLAY|0-5cm_mean").key, Column.of("Soil_carbon_5_15").key, Column.of("zinc").key
    ('clay|0_5cm', 'Soil_carbon|5_15cm', 'zinc')
    """

    name: str
    variable: str
    depth: str = ""
    statistic: str = ""

    @classmethod
    @lru_cache(4096)
    def of(cls, name: str) -> "Column":
        if match := _WITH_DEPTH.fullmatch(name):
            return cls(name, match[1], depth_spelling(match[2]), (match[3] or "").lower())
        variable, _, depth = name.partition("|")
        return cls(name, variable.strip(), depth.strip())

    @property
    def key(self) -> str:
        """The same for every spelling."""
        variable = self.variable.lower() if self.variable.lower() in PROPERTIES else self.variable
        return f"{variable}|{self.depth}{self.statistic}" if self.depth else variable

    @property
    def code(self) -> str:
        """SoilGrids' name for the variable, if it has one."""
        return ALIASES.get(self.variable.lower(), self.variable.lower())

    @property
    def divisor(self) -> int:
        """What SoilGrids' integers are divided by; 1 for a column that is not named as one of its layers."""
        if not self.depth or self.code not in PROPERTIES:
            return 1
        return 10 if self.statistic == "_uncertainty" else PROPERTIES[self.code].divisor


def choose_columns(
    names: Sequence[str], default: Sequence[str], variables: Sequence[str] | None, depths: Sequence[str] | None
) -> list[str]:
    """Those of `names` that hold `variables`, or else the `default` ones, at `depths`.

    A variable stands for its means, at every depth. A column's full name stands for that column.
    """
    variables = variables and spelled_as(variables, names)
    if variables is None:
        chosen = _means(map(Column.of, default))
    else:
        chosen = [Column.of(name) for name in columns_for(names, variables, "variable")]
    if depths is not None:
        wanted, present = list(map(depth_spelling, depths)), dict.fromkeys(own.depth for own in chosen if own.depth)
        if not present:
            raise ValueError("depths= was given, but no column is named with a depth, as 'clay|0_5cm' is.")
        require_known(wanted, present, "depth")
        chosen = [own for own in chosen if not own.depth or own.depth in wanted]
        left = {label for own in chosen for label in (own.name, own.variable)}
        if lost := [variable for variable in variables or () if variable not in left]:
            raise ValueError(f"There is no {join_names(lost)} at {join_names(wanted)}. Add a depth, or leave it out.")
    if not chosen:
        raise ValueError(f"None of {join_names(names)} is a soil property. Name those to zone with variables=.")
    require_unique((own.key for own in chosen), "variable and depth", "Keep one column for each.")
    return [own.name for own in chosen]


def columns_for(names: Sequence[str], wanted: Sequence[str], what: str) -> list[str]:
    """The columns that the `wanted` variables or full names stand for."""
    columns, wanted = list(map(Column.of, names)), spelled_as(wanted, names)
    require_known(
        (label for label in wanted if label not in names), dict.fromkeys(own.variable for own in columns), what
    )
    found = (_means(own for own in columns if label in (own.name, own.variable)) for label in wanted)
    return list(dict.fromkeys(own.name for group in found for own in group))


def match_columns(fitted: Sequence[str], names: Iterable[str], subject: str) -> list[str]:
    """The spelling in `names` of each `fitted` column."""
    names = list(names)
    by_key = {Column.of(name).key: name for name in names}
    found = [name if name in names else by_key.get(Column.of(name).key) for name in fitted]
    if absent := [name for name, own in zip(fitted, found, strict=True) if own is None]:
        raise ValueError(
            f"{subject} lacks {join_names(absent)}, which the zones were fitted on. It has {join_names(names, 30)}. "
            "Add or rename them."
        )
    return list(map(str, found))


def textures(names: Sequence[str]) -> dict[str, list[int]]:
    """The positions of clay, sand and silt, by depth, wherever all three are there. Quantiles have no fixed sum."""
    columns = list(map(Column.of, names))
    at = {(own.code, own.depth): i for i, own in enumerate(columns) if not own.statistic}
    depths = dict.fromkeys(own.depth for own in columns if all((part, own.depth) in at for part in TEXTURE))
    return {depth: [at[part, depth] for part in TEXTURE] for depth in depths}


def spelled_as(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    """Variables as the columns spell them, where only one spelling fits.

    >>> spelled_as(["clay", "soc", "zinc"], ["Clay_5_15", "Soil_carbon_5_15"])
    ['Clay', 'Soil_carbon', 'zinc']
    """
    columns = list(map(Column.of, names))
    alike = ({own.variable for own in columns if own.code == Column(label, label).code} for label in wanted)
    return [own.pop() if len(own) == 1 else label for label, own in zip(wanted, alike, strict=True)]


def _means(columns: Iterable[Column]) -> list[Column]:
    """Without the quantiles, unless there is nothing else."""
    columns = list(columns)
    return [own for own in columns if not own.statistic] or columns
