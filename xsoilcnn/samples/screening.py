"""Which rows are kept, and the record of those that are not."""

import json
import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xsoilcnn._core.checks import as_float, as_integer, join_names
from xsoilcnn._core.groups import draw_groups, n_rows_in_fraction, number_groups, square_blocks
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.samples.dataset import DROPPED_ATTRIBUTE, QUALITY_ATTRIBUTE, sample_ids
from xsoilcnn.samples.points import Points
from xsoilcnn.samples.targets import TargetDeclaration, read_target_values
from xsoilcnn.tables.cells import as_text
from xsoilcnn.tables.names import require_column

logger = logging.getLogger(__name__)


class Screening:
    """Drops rows rule by rule. A row is listed under the first rule that it fails.

    It starts by dropping the rows that lack a profile id, coordinates or a usable target.

    Attributes
    ----------
    observed : ndarray of shape (n_rows, n_targets)
        The targets of all rows in native units, NaN where not measured.
    """

    def __init__(self, points: Points, targets: TargetDeclaration, profile: str | None) -> None:
        self._points = points
        self._targets = targets
        # For each row: why it was dropped, and which predictors it lacked. Both are empty while it is kept.
        self._reasons = np.full(len(points.table), "", object)
        self._missing_names = np.full(len(points.table), "", object)

        minima = targets.repeat_for_depths(targets.minima)
        self.observed = read_target_values(points.table, targets.names, minima, targets.nodata)
        if profile is not None:
            require_column(points.table, profile, "profile column")
            self.drop(as_text(points.table[profile]).to_numpy() == "", "missing profile id")
        self.drop(np.isnan(points.x) | np.isnan(points.y), "missing coordinates")
        self._drop_without_target("missing target")
        self.observed[self.observed <= np.array(minima)] = np.nan
        self._drop_without_target("target at or below target_min")
        self.observed = targets.normalise(self.observed)
        self._drop_without_target("incomplete composition")

    @property
    def is_kept(self) -> np.ndarray:
        """A new mask of the rows that are kept so far."""
        return self._reasons == ""

    def drop(self, is_failing: np.ndarray, reason: str, remedy: str = "") -> None:
        """Drop rows by a mask over all rows. If that leaves none, raise an error that gives the `remedy`."""
        self._reasons[is_failing & self.is_kept] = reason
        if not self.is_kept.any():
            raise ValueError(f"No point is left: {self._count_reasons()}. {remedy}".strip())

    def drop_among_kept(self, is_failing: np.ndarray, reason: str, remedy: str = "") -> None:
        """Drop rows by a mask over the rows that are kept so far."""
        over_all_rows = np.zeros(len(self._reasons), bool)
        over_all_rows[self.is_kept] = is_failing
        self.drop(over_all_rows, reason, remedy)

    def drop_incomplete(
        self, is_missing: np.ndarray, predictors: Sequence[Predictor], reason: str = "missing predictor"
    ) -> None:
        """Drop the rows that lack a predictor, by a mask of shape (n_kept, n_predictors), and note which they lack."""
        names = np.array([predictor.name for predictor in predictors], object)
        is_failing = np.any(is_missing, axis=1)
        failing_rows = np.flatnonzero(self.is_kept)[is_failing]
        self._missing_names[failing_rows] = [", ".join(names[row]) for row in is_missing[is_failing]]
        self.drop_among_kept(is_failing, reason, "A predictor that is so often missing is perhaps best left out.")

    def require_domain(self) -> None:
        """Refuse kept targets that their transform cannot take, such as 0 for a logarithm."""
        transform = self._targets.target_set
        for name, values in zip(transform.targets, self.observed[self.is_kept].T, strict=True):
            transform[name].require_domain(name, values)

    def dropped_attrs(self) -> dict[str, str]:
        """Tell the user how many rows were dropped, and return the attribute that lists them."""
        is_dropped = ~self.is_kept
        if is_dropped.any():
            logger.warning(
                "Kept %d of %d points: %s. See samples.dsm.dropped or model.dropped.",
                self.is_kept.sum(),
                len(is_dropped),
                self._count_reasons(),
            )
        columns = {
            "sample": sample_ids(self._points.table),
            "x": self._points.x,
            "y": self._points.y,
            "reason": self._reasons,
            "predictors": self._missing_names,
        }
        return {DROPPED_ATTRIBUTE: json.dumps({name: values[is_dropped].tolist() for name, values in columns.items()})}

    def _drop_without_target(self, reason: str) -> None:
        self.drop(np.isnan(self.observed).all(axis=1), reason)

    def _count_reasons(self) -> str:
        is_dropped = ~self.is_kept
        return count_reasons(self._reasons[is_dropped], self._missing_names[is_dropped])


def count_reasons(reasons: ArrayLike, predictors: ArrayLike) -> str:
    """Say how many rows were dropped for each reason, and which predictors they most often lacked.

    >>> count_reasons(["gap", "far", "gap"], ["dem, ndvi", "", "ndvi"])
    "2 dropped as 'gap' (most often 'ndvi'), 1 dropped as 'far'"
    """
    dropped = pd.DataFrame({"reason": reasons, "predictors": predictors})
    phrases = []
    for reason, n_rows in dropped.reason.value_counts().items():
        times_missing: Counter[str] = Counter()
        for names in dropped.predictors[dropped.reason == reason]:
            times_missing.update(name for name in names.split(", ") if name)
        phrase = f"{n_rows} dropped as {reason!r}"
        if times_missing:
            highest = max(times_missing.values())
            commonest = [name for name, count in times_missing.items() if count == highest]
            phrase += f" (most often {join_names(commonest, 3)})"
        phrases.append(phrase)
    return ", ".join(phrases)


def quality_attrs(predictors: Sequence[Predictor], is_missing: np.ndarray, centres: np.ndarray) -> dict[str, str]:
    """Return the attribute that says how many points each predictor cost, and flags doubtful predictors.

    `is_missing` has shape (n_scanned, n_predictors), and `centres` (n_kept, n_predictors).
    """
    n_missing = is_missing.sum(axis=1, keepdims=True)
    is_missing_alone = is_missing & (n_missing == 1)
    # A point that lacks every predictor, as in the sea, is no one predictor's fault.
    has_own_gaps = (is_missing & (n_missing < len(predictors))).any(axis=0)
    columns = {
        "predictor": [predictor.name for predictor in predictors],
        "type": [predictor.type for predictor in predictors],
        "points_lost": is_missing.sum(axis=0).tolist(),
        "points_lost_alone": is_missing_alone.sum(axis=0).tolist(),
        "flag": list(map(_quality_flag, predictors, centres.T, np.ravel(has_own_gaps))),
    }
    return {QUALITY_ATTRIBUTE: json.dumps(columns)}


def _quality_flag(predictor: Predictor, values: np.ndarray, has_own_gaps: bool) -> str:
    n_distinct = len(np.unique(values))
    if n_distinct == 1:
        return "constant"
    if n_distinct == 2 and predictor.type in {"continuous", "percentage"}:
        return "near_constant"
    return "has_na" if has_own_gaps else ""


@dataclass(frozen=True)
class Subsample:
    """Keep about `frac` of the points in whole blocks, so that clusters stay as validation will meet them.

    Parameters
    ----------
    frac : float
        The share to keep, at least.
    block_size : float
        The side of a block, in the units of the cube's CRS.
    strata : float, optional
        The side of larger squares, a whole multiple of `block_size`. Each keeps its points up to one
        common quota, so no region vanishes and the cut falls where points are densest.
    random_state : int, default 42
        The seed for drawing the blocks.

    Examples
    --------
    >>> x = np.array([0.0, 1.0, 2.0, 3.0, 10.0])
    >>> Subsample(0.4, block_size=1, strata=5).keep(x, np.zeros(5)).astype(int)
    array([0, 0, 0, 1, 1])
    """

    frac: float
    block_size: float
    strata: float | None = None
    random_state: int = 42

    def __post_init__(self) -> None:
        if self.frac != 1:
            as_float("frac", self.frac, below=1, allow_zero=False)
        as_float("block_size", self.block_size, allow_zero=False)
        as_integer("random_state", self.random_state, 0)
        if self.strata is not None:
            multiple = as_float("strata", self.strata, allow_zero=False) / self.block_size
            if round(multiple) < 1 or not np.isclose(multiple, round(multiple)):
                raise ValueError(
                    f"strata ({self.strata}) must be a whole multiple of block_size ({self.block_size}), "
                    "so that no block lies in two strata."
                )

    def keep(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Mark the points to keep.

        Parameters
        ----------
        x, y : ndarray of shape (n_points,)
            The points' coordinates, in the units of `block_size`.

        Returns
        -------
        ndarray of shape (n_points,)
            True for the points in the subsample.
        """
        blocks = square_blocks(x, y, self.block_size)
        strata = number_groups(self._stratum_along(x), self._stratum_along(y))
        sizes = np.bincount(strata)
        # The smallest quota per stratum that keeps enough points in all.
        n_wanted = n_rows_in_fraction(self.frac, len(x))
        quota = bisect_left(range(len(x) + 1), n_wanted, key=lambda quota: np.minimum(sizes, quota).sum())

        rng = np.random.default_rng(self.random_state)
        is_kept = np.ones(len(x), bool)
        for stratum in np.flatnonzero(sizes > quota):
            in_stratum = strata == stratum
            is_kept[in_stratum] = draw_groups(blocks[in_stratum], quota, rng)
        return is_kept

    def _stratum_along(self, coordinates: np.ndarray) -> np.ndarray:
        # From the blocks' own indices, so that rounding cannot split a block between strata.
        blocks = np.floor((coordinates - coordinates.min()) / self.block_size)
        blocks_per_stratum = round(self.strata / self.block_size) if self.strata else np.inf
        return blocks // blocks_per_stratum
