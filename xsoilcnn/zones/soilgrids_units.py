"""Tell SoilGrids' stored integers from conventional units, so that nothing is converted twice.

SoilGrids stores a pH of 6.5 as 65. A table that went through a CSV has no mark of its units, so the values decide, by
the first of three rules that applies:

1. Some columns are *decisive*, since their size tells: pH, bulk density and a whole texture. The others follow them.
2. Clay, sand or silt alone is stored if it is well above 100.
3. Whole numbers at SoilGrids' own depths are stored.

Values have the shape (n_columns, n_rows), and columns are named by their positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xsoilcnn._core.checks import join_names
from xsoilcnn.soilgrids.catalogue import DEPTHS, STOCK_DEPTH
from xsoilcnn.targets.compositions import TEXTURE
from xsoilcnn.zones.columns import Column, find_textures, parse_columns

# No soil has more in conventional units, and none has so little in stored ones.
MAX_CONVENTIONAL = {"phh2o": 14, "bdod": 3}
MAX_CONVENTIONAL_TEXTURE_SUM = 300
# Of clay, sand or silt alone. A prediction may overshoot 100% a little.
MAX_CONVENTIONAL_TEXTURE_PART = 110
# So many distinct values are not all whole numbers by chance.
MIN_DISTINCT_WHOLE_NUMBERS = 8


@dataclass(frozen=True)
class Units:
    """The units that the columns had at fitting. The fields' names are keys of the zones file.

    Attributes
    ----------
    names : sequence of str
        The columns.
    converted : sequence of str
        Those that were converted from stored units.
    whole : bool
        Whether the columns named as SoilGrids' layers held only whole numbers.
    """

    names: Sequence[str]
    converted: Sequence[str]
    whole: bool

    @classmethod
    def fit(cls, names: Sequence[str], values: np.ndarray, convert: bool) -> "Units":
        """Find the columns that are in stored units. Without `convert`, none is marked for conversion."""
        stored = _find_stored_columns(names, values) if convert else []
        return cls(names, [names[i] for i in stored], _is_whole(values[_convertible_columns(names)]))

    @property
    def fitted_divisors(self) -> np.ndarray:
        """What each column was divided by at fitting, of shape (n_columns, 1)."""
        return self._divisors_for(self._stored_at_fitting)

    def divisors(self, values: np.ndarray, convert: bool | None) -> np.ndarray:
        """Return what to divide each column of new `values` by, of shape (n_columns, 1).

        With `convert` False, nothing is converted. Otherwise the values decide. Where they leave doubt, True takes
        them as stored, and None raises an error.
        """
        if convert is False:
            return self._divisors_for([])
        decisive = _judge_decisive_columns(self.names, values)
        others = [i for i in _convertible_columns(self.names) if i not in decisive]
        assumed_stored = self._assume_stored(others, decisive, convert)
        if convert is None:
            doubtful = self._find_doubtful(values, others, assumed_stored, decisive)
            if doubtful:
                raise ValueError(
                    f"The values of {join_names(self.names[i] for i in doubtful)} may be in other units than "
                    "expected. Pass convert_units=True if they are SoilGrids' stored numbers, or convert all "
                    "variables and pass False."
                )
        known_stored = [i for i, is_stored in decisive.items() if is_stored]
        return self._divisors_for(assumed_stored + known_stored)

    @property
    def _stored_at_fitting(self) -> list[int]:
        return [self.names.index(name) for name in self.converted]

    def _assume_stored(self, others: list[int], decisive: dict[int, bool], convert: bool | None) -> list[int]:
        """Return which of the columns that are not decisive to take as stored, in new data."""
        stored_at_fitting = self._stored_at_fitting
        have_units_changed = any(is_stored != (i in stored_at_fitting) for i, is_stored in decisive.items())
        if have_units_changed:
            # The other columns should have changed with the decisive ones.
            return others if all(decisive.values()) else []
        if convert and not decisive:
            return others
        return [i for i in others if i in stored_at_fitting]

    def _find_doubtful(
        self, values: np.ndarray, others: list[int], assumed_stored: list[int], decisive: dict[int, bool]
    ) -> list[int]:
        """Return those of the `others` whose new values speak against what was assumed of them."""
        if decisive:
            if not all(decisive.values()):
                return []
            return [i for i in assumed_stored if not _is_stored_like_decisive(i, decisive, values)]

        has_large_part = _has_large_texture_part(self.names, values)
        if assumed_stored:
            looks_stored = _is_whole(values[assumed_stored]) if self.whole else has_large_part
            return [] if looks_stored else assumed_stored

        is_whole_now = _is_whole(values[others]) and len(np.unique(values[others])) >= MIN_DISTINCT_WHOLE_NUMBERS
        looks_stored = has_large_part or (is_whole_now and not self.whole)
        return others if looks_stored else []

    def _divisors_for(self, stored: Sequence[int]) -> np.ndarray:
        divisors = np.ones((len(self.names), 1))
        for i in stored:
            divisors[i] = Column.from_name(self.names[i]).divisor
        return divisors


def _find_stored_columns(names: Sequence[str], values: np.ndarray) -> list[int]:
    """Apply the module's three rules."""
    convertible = _convertible_columns(names)
    decisive = _judge_decisive_columns(names, values)
    if decisive:
        return [i for i in convertible if decisive.get(i, _is_stored_like_decisive(i, decisive, values))]
    if _texture_parts(names):
        return convertible if _has_large_texture_part(names, values) else []
    # Laboratories give whole numbers too, so a depth that SoilGrids lacks is left alone.
    has_soilgrids_depths = all(_has_soilgrids_depth(Column.from_name(names[i])) for i in convertible)
    return convertible if has_soilgrids_depths and _is_whole(values[convertible]) else []


def _judge_decisive_columns(names: Sequence[str], values: np.ndarray) -> dict[int, bool]:
    """Return, for each column of pH, of bulk density or of a whole texture, whether it is in stored units."""
    convertible = _convertible_columns(names)
    is_stored = {}
    for i in convertible:
        column = Column.from_name(names[i])
        if column.code in MAX_CONVENTIONAL and column.statistic != "_uncertainty":
            is_stored[i] = _is_mostly_above(values[i], MAX_CONVENTIONAL[column.code])
    for parts in find_textures(names).values():
        is_texture_stored = _is_mostly_above(values[parts].sum(axis=0), MAX_CONVENTIONAL_TEXTURE_SUM)
        for i in parts:
            if i in convertible:
                is_stored[i] = is_texture_stored
    return is_stored


def _is_stored_like_decisive(column: int, decisive: dict[int, bool], values: np.ndarray) -> bool:
    """Return whether all decisive columns are stored, and this one with them.

    A column with fractions beside their whole numbers comes from another source.
    """
    if not all(decisive.values()):
        return False
    return _is_whole(values[column]) or not _is_whole(values[list(decisive)])


def _convertible_columns(names: Sequence[str]) -> list[int]:
    return [i for i, column in enumerate(parse_columns(names)) if column.is_convertible]


def _texture_parts(names: Sequence[str]) -> list[int]:
    return [i for i, column in enumerate(parse_columns(names)) if column.is_convertible and column.code in TEXTURE]


def _has_large_texture_part(names: Sequence[str], values: np.ndarray) -> bool:
    return bool((values[_texture_parts(names)] > MAX_CONVENTIONAL_TEXTURE_PART).any())


def _has_soilgrids_depth(column: Column) -> bool:
    return column.depth == STOCK_DEPTH if column.code == "ocs" else column.depth in DEPTHS


def _is_mostly_above(values: np.ndarray, limit: float) -> bool:
    """Return whether most positive values exceed `limit`. Zeros, which may be nodata, are the same in either units."""
    return bool(2 * (values > limit).sum() > (values > 0).sum())


def _is_whole(values: np.ndarray) -> bool:
    """Return whether all values but NaN are whole numbers."""
    return not (np.abs(values - np.rint(values)) > 0).any()
