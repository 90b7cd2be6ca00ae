"""Find the values that mean "missing" although nothing declares it.

Codes such as -9999 are judged by the rule of `cube.nodata`, and stray values by that of `cube.encoding`. Zones add
only the zeros that a soil cannot have. Values have the shape (n_columns, n_rows).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.cube.encoding import stray_values
from xsoilcnn.cube.nodata import USUAL_CODES, distant_codes, format_code, undeclared_codes
from xsoilcnn.cube.predictors import FILL_THRESHOLD
from xsoilcnn.targets.compositions import TEXTURE
from xsoilcnn.zones.columns import find_textures, parse_columns
from xsoilcnn.zones.settings import MIN_ZONE_SITES, Nodata

# Properties, by SoilGrids' codes, of which 0 is never a measurement, and those of which it often is.
NEVER_ZERO = {"phh2o", "bdod"}
OFTEN_ZERO = {*TEXTURE, "cfvo"}
# Rows of zeros that are kept get a warning above this share of all rows.
MAX_ZERO_ROW_SHARE = 0.01


@dataclass(frozen=True)
class Gaps:
    """What counts as missing. It is settled at fitting, so that no cell's fate depends on the others in its tile.

    The fields' names are keys of the zones file.

    Attributes
    ----------
    names : sequence of str
        The columns.
    nodata : float, "auto" or None
        The argument of `soil_zones`.
    codes : sequence of sequence of float
        For each column, the values that mean "missing".
    blanks : sequence of sequence of int
        Groups of columns, by position. A group is missing in the rows where all its columns are 0.
    """

    names: Sequence[str]
    nodata: Nodata
    codes: Sequence[Sequence[float]]
    blanks: Sequence[Sequence[int]]

    @classmethod
    def fit(cls, names: Sequence[str], values: np.ndarray, nodata: Nodata, is_zoned: bool = True) -> "Gaps":
        """Decide what counts as missing in these columns.

        Codes and zeros are judged even where none occur, since a cube that is mapped later may have them. Columns that
        are not zoned, and only order the zones, lose only the zeros that no soil has.
        """
        if nodata != "auto":
            declared = [] if nodata is None else [nodata]
            return cls(names, nodata, [declared] * len(names), [])

        codes = [_nodata_codes(column) for column in values]
        blanks = _groups_never_zero(names)
        if is_zoned:
            without_codes = cls(names, nodata, codes, []).mask(values)
            blanks += _groups_far_from_zero(names, values, without_codes)
        without_zeros = cls(names, nodata, codes, blanks).mask(values)
        with_strays = [usual + _stray_codes(column) for usual, column in zip(codes, without_zeros, strict=True)]
        return cls(names, nodata, with_strays, blanks)

    def mask(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of `values` with NaN for what is missing."""
        is_missing = np.abs(values) >= FILL_THRESHOLD
        is_zero = values == 0
        if is_zero.any():
            for group in self.blanks:
                is_missing[group] |= is_zero[group].all(axis=0)
        for missing_in_column, column, codes in zip(is_missing, values, self.codes, strict=True):
            lowest = np.fmin.reduce(column)
            highest = np.fmax.reduce(column)
            # A cube's cells were rounded to float32.
            rounded_codes = np.array(codes, np.float32).tolist()
            for code in {*codes, *rounded_codes}:
                if lowest <= code <= highest:
                    missing_in_column |= column == code
        return np.where(is_missing, np.nan, values) if is_missing.any() else values.copy()

    def warn_of_guesses(self, values: np.ndarray, row_noun: str) -> None:
        """Warn of the values that were guessed to be nodata, and of the rows of zeros that were guessed not to be.

        `row_noun` is what the messages call the rows, in the plural.
        """
        if self.nodata != "auto":
            return
        n_rows = values.shape[1]
        masked = self.mask(values)

        is_guessed = np.isnan(masked) & (np.abs(values) < FILL_THRESHOLD)
        if is_guessed.any():
            names = np.compress(is_guessed.any(axis=1), self.names).tolist()
            codes = np.unique(values[is_guessed])
            short_codes = [int(code) if code % 1 == 0 else float(format_code(code)) for code in codes]
            remedy = f"Pass nodata={format_code(codes[0])}" if len(codes) == 1 else "Make them NaN"
            warn_user(
                f"{is_guessed.any(axis=0).sum()} of {n_rows} {row_noun} hold {join_names(short_codes)} in "
                f"{join_names(names)}, which looks like undeclared nodata or a wrong entry. They are left "
                f"unclassified. {remedy} to confirm that, or pass nodata=None if those are values."
            )

        n_zero_rows = (masked == 0).all(axis=0).sum()
        if n_zero_rows > max(1, MAX_ZERO_ROW_SHARE * n_rows):
            warn_user(
                f"{n_zero_rows} of {n_rows} {row_noun} are 0 throughout, and may become a zone. Pass nodata=0 if they "
                "are missing, or nodata=None if those are values."
            )


def _nodata_codes(column: np.ndarray) -> list[float]:
    """Return the usual codes that are nodata in this column, or that would be if they occurred."""
    # A cube's cells were rounded to float32.
    values = column.clip(-FILL_THRESHOLD, FILL_THRESHOLD).astype(np.float32)
    return list(dict.fromkeys([*distant_codes(values, USUAL_CODES), *undeclared_codes(values, USUAL_CODES)]))


def _stray_codes(column: np.ndarray) -> list[float]:
    """Return the stray values if they are too few to be a zone. They would take one, and flatten their variable."""
    strays = stray_values(column[np.isfinite(column)])
    return np.unique(strays).tolist() if len(strays) < MIN_ZONE_SITES else []


def _groups_never_zero(names: Sequence[str]) -> list[list[int]]:
    """Return the groups of columns that are all 0 in no soil: each whole texture, each pH and each bulk density."""
    textures = list(find_textures(names).values())
    single_columns = [[i] for i, column in enumerate(parse_columns(names)) if column.code in NEVER_ZERO]
    return textures + single_columns


def _groups_far_from_zero(names: Sequence[str], values: np.ndarray, without_codes: np.ndarray) -> list[list[int]]:
    """Return the groups of columns in which a row of zeros would lie far from all other rows.

    The candidates are all columns together, SoilGrids' layers together, and each of those layers that is rarely 0.
    """
    columns = parse_columns(names)
    all_columns = list(range(len(names)))
    soilgrids_layers = [i for i in all_columns if columns[i].is_convertible]
    single_layers = [[i] for i in soilgrids_layers if columns[i].code not in OFTEN_ZERO]
    groups = []
    for group in [all_columns, soilgrids_layers, *single_layers]:
        is_nonzero_row = values[group].any(axis=0)
        if any(_is_far_from_zero(without_codes[i, is_nonzero_row]) for i in group):
            groups.append(group)
    return groups


def _is_far_from_zero(column: np.ndarray) -> bool:
    """Return whether the values stop well short of 0: by a tenth of their median, and by three of their steps."""
    distinct = np.unique(column[np.isfinite(column)])
    if len(distinct) < 2:
        return False
    smallest_step = np.diff(distinct).min()
    return bool(distinct[0] > max(np.median(distinct) / 10, 3 * smallest_step))
