"""Values that mean "missing" although nothing declares it. Values are (column, row)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.cube.encoding import stray_values
from xsoilcnn.cube.nodata import USUAL_CODES, spell, undeclared_codes, unreached
from xsoilcnn.cube.predictors import ABSURD
from xsoilcnn.targets.transforms import TEXTURE
from xsoilcnn.zones.columns import Column, textures
from xsoilcnn.zones.settings import MIN_SITES, Nodata

NEVER_ZERO = {"phh2o", "bdod"}
OFTEN_ZERO = {*TEXTURE, "cfvo"}


@dataclass(frozen=True)
class Gaps:
    """What counts as missing. It is settled at fitting, so that no cell's fate depends on the others in its tile.

    `codes` has the values that mean it in each column. A group of columns in `blanks` is missing where all are 0.
    """

    names: Sequence[str]
    nodata: Nodata
    codes: Sequence[Sequence[float]]
    blanks: Sequence[Sequence[int]]

    @classmethod
    def fit(cls, names: Sequence[str], values: np.ndarray, nodata: Nodata, zoned: bool = True) -> "Gaps":
        """Codes and zeros are judged even where there are none, since a cube that is mapped later may have them.

        Columns that are not `zoned` lose only the zeros that no soil has.
        """
        if nodata != "auto":
            return cls(names, nodata, [[] if nodata is None else [nodata]] * len(names), [])
        codes, columns = list(map(_nodata_codes, values)), list(map(Column.of, names))
        known = cls(names, nodata, codes, []).masked(values)
        layers = [i for i, own in enumerate(columns) if own.divisor != 1]
        suspects = [list(range(len(names))), layers, *([i] for i in layers if columns[i].code not in OFTEN_ZERO)]
        suspects = suspects if zoned else []
        blanks = [
            *textures(names).values(),
            *([i] for i, own in enumerate(columns) if own.code in NEVER_ZERO),
            *(group for group in suspects if any(map(_is_far_from_zero, known[group][:, values[group].any(axis=0)]))),
        ]
        strays = map(_stray_codes, cls(names, nodata, codes, blanks).masked(values))
        return cls(names, nodata, [usual + stray for usual, stray in zip(codes, strays, strict=True)], blanks)

    def masked(self, values: np.ndarray) -> np.ndarray:
        """A copy with NaN for what is missing."""
        missing, zero = np.abs(values) >= ABSURD, values == 0
        for group in self.blanks if zero.any() else ():
            missing[group] |= zero[group].all(axis=0)
        for own, column, codes in zip(missing, values, self.codes, strict=True):
            low, high = np.fmin.reduce(column), np.fmax.reduce(column)
            # A cube's cells were rounded to float32.
            for code in {*codes, *np.array(codes, np.float32).tolist()}:
                if low <= code <= high:
                    own |= column == code
        return np.where(missing, np.nan, values) if missing.any() else values.copy()

    def warn(self, values: np.ndarray, rows: str) -> None:
        """Tell of each guess that was made about `values`, whichever way it went."""
        if self.nodata != "auto":
            return
        masked = self.masked(values)
        guessed = np.isnan(masked) & (np.abs(values) < ABSURD)
        if guessed.any():
            names, codes = np.compress(guessed.any(axis=1), self.names).tolist(), np.unique(values[guessed])
            remedy = f"Pass nodata={spell(codes[0])}" if len(codes) == 1 else "Make them NaN"
            found = [int(code) if code % 1 == 0 else float(spell(code)) for code in codes]
            warn_user(
                f"{guessed.any(axis=0).sum()} of {values.shape[1]} {rows} hold {join_names(found)} in "
                f"{join_names(names)}, which looks like undeclared nodata or a wrong entry. "
                "They are left unclassified. "
                f"{remedy} to confirm that, or pass nodata=None if those are values."
            )
        if (blank := (masked == 0).all(axis=0).sum()) > max(1, 0.01 * values.shape[1]):
            warn_user(
                f"{blank} of {values.shape[1]} {rows} are 0 throughout, and may become a zone. Pass nodata=0 if they "
                "are missing, or nodata=None if those are values."
            )


def _nodata_codes(column: np.ndarray) -> list[float]:
    # As float32, which a cube's cells were rounded to.
    values = column.clip(-ABSURD, ABSURD).astype(np.float32)
    return list(dict.fromkeys([*unreached(values, USUAL_CODES), *undeclared_codes(values, USUAL_CODES)]))


def _stray_codes(column: np.ndarray) -> list[float]:
    """Stray values that are too few to be a zone. They would take one all the same, and flatten their variable."""
    strays = stray_values(column[np.isfinite(column)])
    return np.unique(strays).tolist() if len(strays) < MIN_SITES else []


def _is_far_from_zero(column: np.ndarray) -> bool:
    """Whether the values stop well short of 0: by a tenth of their median, and by several of their own steps."""
    distinct = np.unique(column[np.isfinite(column)])
    return len(distinct) > 1 and bool(distinct[0] > max(np.median(distinct) / 10, 3 * np.diff(distinct).min()))
