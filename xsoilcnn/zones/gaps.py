"""Values that mean "missing" although nothing declares it. Values are (column, row)."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xsoilcnn._checks import listing
from xsoilcnn.cube.predictors import ABSURD, Predictor
from xsoilcnn.samples.inspection import likely_nodata
from xsoilcnn.zones.columns import Column, textures
from xsoilcnn.zones.settings import Nodata

NEVER_ZERO = {"phh2o", "ph", "bdod", "bulk_density"}


@dataclass(frozen=True)
class Gaps:
    """What counts as missing. `blank_rows` says whether a row of nothing but zeros does."""

    names: Sequence[str]
    nodata: Nodata
    blank_rows: bool

    @classmethod
    def fit(cls, names: Sequence[str], values: np.ndarray, nodata: Nodata) -> "Gaps":
        """Zeros are judged even where there are none, since a cube that is mapped later may have them."""
        others = cls(names, nodata, False).masked(values)[:, values.any(axis=0)]
        return cls(names, nodata, nodata == "auto" and any(map(_is_far_from_zero, others)))

    def masked(self, values: np.ndarray) -> np.ndarray:
        """A copy with NaN for what is missing."""
        missing = np.abs(values) >= ABSURD
        if self.nodata == "auto":
            zero = values == 0
            if self.blank_rows:
                missing |= zero.all(axis=0)
            for parts in textures(self.names).values():
                missing[parts] |= zero[parts].all(axis=0)
            for i, column in enumerate(map(Column.of, self.names)):
                if column.depth and column.variable.casefold() in NEVER_ZERO:
                    missing[i] |= zero[i]
                if code := likely_nodata(Predictor(column.name), values[i], values[i]):
                    missing[i] |= values[i] == code
        elif self.nodata is not None:
            # A cube's cells were rounded to float32.
            missing |= (values == self.nodata) | (values == np.float32(self.nodata))
        return np.where(missing, np.nan, values) if missing.any() else values.copy()

    def warn(self, values: np.ndarray, rows: str) -> None:
        """Tell of each guess that was made about `values`, whichever way it went."""
        if self.nodata != "auto":
            return
        masked = self.masked(values)
        guessed = np.isnan(masked) & (np.abs(values) < ABSURD)
        if guessed.any():
            names, codes = np.compress(guessed.any(axis=1), self.names).tolist(), np.unique(values[guessed])
            warnings.warn(
                f"{guessed.any(axis=0).sum()} of {values.shape[1]} {rows} hold {listing(map(int, codes))} in "
                f"{listing(names)}, which looks like undeclared nodata. They are left unclassified. Pass "
                f"nodata={codes[0]:.0f} to confirm that, or nodata=None if those are values.",
                stacklevel=4,
            )
        if (blank := (masked == 0).all(axis=0).sum()) > max(1, 0.01 * values.shape[1]):
            warnings.warn(
                f"{blank} of {values.shape[1]} {rows} are 0 throughout, and may become a zone. Pass nodata=0 if they "
                "are missing, or nodata=None if those are values.",
                stacklevel=4,
            )


def _is_far_from_zero(column: np.ndarray) -> bool:
    """Whether the values stop well short of 0: by a tenth of their median, and by several of their own steps."""
    distinct = np.unique(column[np.isfinite(column)])
    return len(distinct) > 1 and bool(distinct[0] > max(np.median(distinct) / 10, 3 * np.diff(distinct).min()))
