"""Read the variable and the depth from the name of a column or a layer, and choose columns by them."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from xsoilcnn._core.checks import join_names, require_known, require_unique
from xsoilcnn.soilgrids.catalogue import PROPERTIES, normalise_depth
from xsoilcnn.targets.compositions import TEXTURE

NAME_WITH_DEPTH = re.compile(
    r"(?P<variable>.+?)\s*[|_ ]\s*"
    r"(?P<depth>\d+\s*[-_–]\s*\d+\s*(?:cm)?)"
    r"(?:_mean(?:_[15]000)?|(?P<statistic>_q_\d+|_Q0\.\d+|_uncertainty))?",
    re.DOTALL | re.IGNORECASE,
)
# SoilGrids' codes for the names that EnvRtype gives its copies of the rasters.
SOILGRIDS_ALIASES = {"ph": "phh2o", "bulk_density": "bdod", "soil_carbon": "soc"}


class Column(NamedTuple):
    """A column's name and its parts. `depth` is empty for a plain name, and `statistic` is empty for a mean.

    >>> [Column.from_name(name).key for name in ("CLAY|0-5cm_mean", "Soil_carbon_5_15", "zinc")]
    ['clay|0_5cm', 'Soil_carbon|5_15cm', 'zinc']
    """

    name: str
    variable: str
    depth: str = ""
    statistic: str = ""

    @classmethod
    @lru_cache(4096)
    def from_name(cls, name: str) -> "Column":
        """Split a name into its parts."""
        match = NAME_WITH_DEPTH.fullmatch(name)
        if match:
            statistic = match["statistic"] or ""
            return cls(name, match["variable"], normalise_depth(match["depth"]), statistic.lower())
        variable, _, depth = name.partition("|")
        return cls(name, variable.strip(), depth.strip())

    @property
    def key(self) -> str:
        """A form of the name that is the same for all its spellings."""
        variable = self.variable.lower() if self.variable.lower() in PROPERTIES else self.variable
        return f"{variable}|{self.depth}{self.statistic}" if self.depth else variable

    @property
    def code(self) -> str:
        """SoilGrids' name for the variable if it has one, and otherwise the variable in lower case."""
        return _soilgrids_code(self.variable)

    @property
    def divisor(self) -> int:
        """What SoilGrids' stored integers are divided by. It is 1 for a column not named as one of its layers."""
        if not self.depth or self.code not in PROPERTIES:
            return 1
        return 10 if self.statistic == "_uncertainty" else PROPERTIES[self.code].divisor

    @property
    def is_convertible(self) -> bool:
        """Whether the column is named as a layer that SoilGrids stores in scaled units."""
        return self.divisor != 1

    def is_called(self, label: str) -> bool:
        """Return whether `label` is the column's full name or its variable."""
        return label in (self.name, self.variable)


def parse_columns(names: Iterable[str]) -> list[Column]:
    """Split each name into its parts."""
    return [Column.from_name(name) for name in names]


def choose_columns(
    names: Sequence[str], default: Sequence[str], variables: Sequence[str] | None, depths: Sequence[str] | None
) -> list[str]:
    """Return the `names` to zone: those that hold the `variables`, or else the `default` ones, at the `depths`."""
    if variables is None:
        chosen = _prefer_means(parse_columns(default))
    else:
        variables = respell(variables, names)
        chosen = parse_columns(find_columns(names, variables, "variable"))
    if depths is not None:
        chosen = _select_depths(chosen, depths, variables or ())
    if not chosen:
        raise ValueError(f"None of {join_names(names)} is a soil property. Name those to zone with variables=.")
    require_unique((column.key for column in chosen), "variable and depth", "Keep one column for each.")
    return [column.name for column in chosen]


def find_columns(names: Sequence[str], labels: Sequence[str], subject: str) -> list[str]:
    """Return the `names` that the `labels` refer to. `subject` says what a label is, for errors.

    A variable refers to its means, at every depth. A column's full name refers to that column.
    """
    columns = parse_columns(names)
    labels = respell(labels, names)
    known_variables = dict.fromkeys(column.variable for column in columns)
    require_known((label for label in labels if label not in names), known_variables, subject)
    matches = []
    for label in labels:
        matches += _prefer_means([column for column in columns if column.is_called(label)])
    return list(dict.fromkeys(column.name for column in matches))


def match_columns(fitted_names: Sequence[str], names: Iterable[str], subject: str) -> list[str]:
    """Return the spelling in `names` of each column of a fit. `subject` says what has those names, for errors."""
    names = list(names)
    name_by_key = {column.key: column.name for column in parse_columns(names)}
    matches = []
    absent = []
    for column in parse_columns(fitted_names):
        if column.name in names:
            matches.append(column.name)
        elif column.key in name_by_key:
            matches.append(name_by_key[column.key])
        else:
            absent.append(column.name)
    if absent:
        raise ValueError(
            f"{subject} lacks {join_names(absent)}, which the zones were fitted on. It has {join_names(names, 30)}. "
            "Add or rename them."
        )
    return matches


def find_textures(names: Sequence[str]) -> dict[str, list[int]]:
    """Return the positions of clay, sand and silt, for each depth that has all three.

    Quantiles do not count, since they have no fixed sum.
    """
    columns = parse_columns(names)
    positions = {(column.code, column.depth): i for i, column in enumerate(columns) if not column.statistic}
    textures = {}
    for depth in dict.fromkeys(column.depth for column in columns):
        if all((part, depth) in positions for part in TEXTURE):
            textures[depth] = [positions[part, depth] for part in TEXTURE]
    return textures


def respell(labels: Sequence[str], names: Sequence[str]) -> list[str]:
    """Spell each variable as the columns' `names` do, where only one of their spellings fits.

    >>> respell(["clay", "soc", "zinc"], ["Clay_5_15", "Soil_carbon_5_15"])
    ['Clay', 'Soil_carbon', 'zinc']
    """
    columns = parse_columns(names)
    respelled = []
    for label in labels:
        spellings = {column.variable for column in columns if column.code == _soilgrids_code(label)}
        respelled.append(spellings.pop() if len(spellings) == 1 else label)
    return respelled


def _soilgrids_code(variable: str) -> str:
    return SOILGRIDS_ALIASES.get(variable.lower(), variable.lower())


def _prefer_means(columns: list[Column]) -> list[Column]:
    """Leave out the quantiles, unless there is nothing else."""
    means = [column for column in columns if not column.statistic]
    return means or columns


def _select_depths(columns: list[Column], depths: Sequence[str], variables: Sequence[str]) -> list[Column]:
    """Keep the columns that lie at one of the `depths` or have no depth. Each of the `variables` must keep one."""
    wanted = [normalise_depth(depth) for depth in depths]
    present = dict.fromkeys(column.depth for column in columns if column.depth)
    if not present:
        raise ValueError("depths= was given, but no column is named with a depth, as 'clay|0_5cm' is.")
    require_known(wanted, present, "depth")
    kept = [column for column in columns if not column.depth or column.depth in wanted]
    lost = [variable for variable in variables if not any(column.is_called(variable) for column in kept)]
    if lost:
        raise ValueError(f"There is no {join_names(lost)} at {join_names(wanted)}. Add a depth, or leave it out.")
    return kept
