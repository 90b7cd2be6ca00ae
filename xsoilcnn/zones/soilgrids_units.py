"""Telling SoilGrids' stored integers from conventional units, so that nothing is converted twice.

A table that went through a CSV has no mark of its units, so the values decide. They are (column, row).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xsoilcnn._core.checks import join_names
from xsoilcnn.soilgrids.catalogue import DEPTHS, STOCK_DEPTH
from xsoilcnn.targets.transforms import TEXTURE
from xsoilcnn.zones.columns import Column, textures

# No soil has more in conventional units, and none has so little in stored ones.
CEILINGS = {"phh2o": 14, "bdod": 3}
TEXTURE_CEILING = 300
# Of clay, sand or silt alone. A prediction may overshoot 100% a little.
PART_CEILING = 110
# So many distinct values are not all whole by chance.
ENOUGH = 8


@dataclass(frozen=True)
class Units:
    """The columns that were `converted` at fitting, and whether SoilGrids' columns then held only `whole` numbers."""

    names: Sequence[str]
    converted: Sequence[str]
    whole: bool

    @classmethod
    def fit(cls, names: Sequence[str], values: np.ndarray, convert: bool) -> "Units":
        own, witnesses = _convertible(names), _witnesses(names, values)
        whole, parts = _is_whole(values[own]), _parts(names)
        if witnesses:
            stored = [i for i in own if witnesses.get(i, _follows(i, witnesses, values))]
        elif parts:
            stored = own if (values[parts] > PART_CEILING).any() else []
        else:
            # Laboratories give whole numbers too, so a depth that SoilGrids lacks is left alone.
            stored = own if whole and all(_is_published(Column.of(names[i])) for i in own) else []
        return cls(names, [names[i] for i in stored if convert], whole)

    @property
    def at_fitting(self) -> np.ndarray:
        """What each column was divided by."""
        return self._divisors([self.names.index(name) for name in self.converted])

    def divisors(self, values: np.ndarray, convert: bool | None) -> np.ndarray:
        """What to divide each column of new data by. `convert` settles it where the values cannot."""
        if convert is False:
            return self._divisors([])
        witnesses, before = _witnesses(self.names, values), {self.names.index(name) for name in self.converted}
        others = [i for i in _convertible(self.names) if i not in witnesses]
        if any(verdict != (i in before) for i, verdict in witnesses.items()):
            # The witnesses are in other units than at fitting, so the rest should have changed with them.
            assumed = others if all(witnesses.values()) else []
        else:
            assumed = [i for i in others if i in before or (convert and not witnesses)]
        is_large = (values[_parts(self.names)] > PART_CEILING).any()
        if witnesses:
            doubtful = [i for i in assumed if not _follows(i, witnesses, values) and all(witnesses.values())]
        elif assumed:
            doubtful = [] if (_is_whole(values[assumed]) if self.whole else is_large) else assumed
        else:
            now_whole = _is_whole(values[others]) and len(np.unique(values[others])) >= ENOUGH
            doubtful = others if is_large or (now_whole and not self.whole) else []
        if doubtful and convert is None:
            raise ValueError(
                f"The values of {join_names(self.names[i] for i in doubtful)} may be in other units than expected. "
                "Pass "
                "convert_units=True if they are SoilGrids' stored numbers, or convert all variables and pass False."
            )
        return self._divisors([*assumed, *(i for i, verdict in witnesses.items() if verdict)])

    def _divisors(self, stored: Sequence[int]) -> np.ndarray:
        return np.array([[Column.of(name).divisor if i in stored else 1] for i, name in enumerate(self.names)], float)


def _convertible(names: Sequence[str]) -> list[int]:
    return [i for i, name in enumerate(names) if Column.of(name).divisor != 1]


def _parts(names: Sequence[str]) -> list[int]:
    return [i for i in _convertible(names) if Column.of(names[i]).code in TEXTURE]


def _is_published(column: Column) -> bool:
    return column.depth in ([STOCK_DEPTH] if column.code == "ocs" else DEPTHS)


def _witnesses(names: Sequence[str], values: np.ndarray) -> dict[int, bool]:
    """Whether they are stored, for the columns whose size tells: pH, bulk density and the parts of a whole texture."""
    own, verdicts = _convertible(names), dict[int, bool]()
    for i in own:
        column = Column.of(names[i])
        if column.code in CEILINGS and column.statistic != "_uncertainty":
            verdicts[i] = _mostly_above(values[i], CEILINGS[column.code])
    for parts in textures(names).values():
        verdicts |= dict.fromkeys(set(parts) & set(own), _mostly_above(values[parts].sum(axis=0), TEXTURE_CEILING))
    return verdicts


def _follows(column: int, witnesses: dict[int, bool], values: np.ndarray) -> bool:
    """Whether a column is stored as its witnesses are. Fractions beside their whole numbers come from elsewhere."""
    return all(witnesses.values()) and (_is_whole(values[column]) or not _is_whole(values[list(witnesses)]))


def _mostly_above(values: np.ndarray, ceiling: float) -> bool:
    """Zeros, which may be nodata, are the same in either units."""
    return bool(2 * (values > ceiling).sum() > (values > 0).sum())


def _is_whole(values: np.ndarray) -> bool:
    return not (np.abs(values - np.rint(values)) > 0).any()
