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
from xsoilcnn._core.groups import draw_groups, number_groups, share_of, square_blocks
from xsoilcnn.cube.predictors import Predictor
from xsoilcnn.samples.dataset import DROPPED_ATTRIBUTE, QUALITY_ATTRIBUTE, sample_ids
from xsoilcnn.samples.points import Points
from xsoilcnn.samples.targets import Targets, target_values
from xsoilcnn.tables.cells import as_text
from xsoilcnn.tables.names import require_column


@dataclass(frozen=True)
class Subsample:
    """Keep about `frac` of the points in whole blocks, so that clusters stay as validation will meet them.

    Parameters
    ----------
    frac
        The share to keep, at least.
    block_size
        The side of a block, in the units of the cube's CRS.
    strata
        The side of larger squares, a whole multiple of `block_size`. Each keeps its points up to one
        common quota, so no region vanishes and the cut falls where points are densest.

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
            as_float("frac", self.frac, below=1, zero=False)
        as_float("block_size", self.block_size, zero=False)
        as_integer("random_state", self.random_state, 0)
        if self.strata is not None:
            multiple = as_float("strata", self.strata, zero=False) / self.block_size
            if round(multiple) < 1 or not np.isclose(multiple, round(multiple)):
                raise ValueError(
                    f"strata ({self.strata}) must be a whole multiple of block_size ({self.block_size}), "
                    "so that no block lies in two strata."
                )

    def keep(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Mark the points to keep."""
        blocks = square_blocks(x, y, self.block_size)
        # From the blocks' own indices, so that rounding cannot split a block between strata.
        span = round(self.strata / self.block_size) if self.strata else np.inf
        strata = number_groups(*(np.floor((axis - axis.min()) / self.block_size) // span for axis in (x, y)))
        sizes = np.bincount(strata)
        wanted = share_of(self.frac, len(x))
        quota = bisect_left(range(len(x) + 1), wanted, key=lambda quota: np.minimum(sizes, quota).sum())
        rng = np.random.default_rng(self.random_state)
        keep = np.ones(len(x), bool)
        for stratum in np.flatnonzero(sizes > quota):
            keep[strata == stratum] = draw_groups(blocks[strata == stratum], quota, rng)
        return keep


logger = logging.getLogger(__name__)


class Screening:
    """Drops rows rule by rule. A row is listed under the first rule that it fails."""

    def __init__(self, points: Points, targets: Targets, profile: str | None) -> None:
        self._points, self._targets = points, targets
        self._reasons = np.full(len(points.table), "", object)
        self._details = np.full(len(points.table), "", object)
        minima = targets.each(targets.minima)
        self.observed = target_values(points.table, targets.names, minima, targets.nodata)
        if profile is not None:
            require_column(points.table, profile, "profile column")
            self.drop(as_text(points.table[profile]).to_numpy() == "", "missing profile id")
        self.drop(np.isnan(points.x) | np.isnan(points.y), "missing coordinates")
        self.drop(np.isnan(self.observed).all(axis=1), "missing target")
        self.observed[self.observed <= np.array(minima)] = np.nan
        self.drop(np.isnan(self.observed).all(axis=1), "target at or below target_min")
        self.observed = targets.closed(self.observed)
        self.drop(np.isnan(self.observed).all(axis=1), "incomplete composition")

    @property
    def kept(self) -> np.ndarray:
        return self._reasons == ""

    def drop(self, failing: np.ndarray, reason: str, remedy: str = "") -> None:
        """Drop rows by a mask over all rows. If that leaves none, fail with the `remedy`."""
        self._reasons[failing & self.kept] = reason
        if not self.kept.any():
            raise ValueError(f"No point is left: {self._counts()}. {remedy}".strip())

    def drop_among_kept(self, failing: np.ndarray, reason: str, remedy: str = "") -> None:
        mask = self.kept
        mask[mask] = failing
        self.drop(mask, reason, remedy)

    def drop_incomplete(
        self, missing: np.ndarray, predictors: Sequence[Predictor], reason: str = "missing predictor"
    ) -> None:
        """Drop kept rows by their (row, predictor) mask of missing values, naming the predictors."""
        names = np.array([predictor.name for predictor in predictors], object)
        failing = missing.sum(axis=1) > 0
        self._details[np.flatnonzero(self.kept)[failing]] = [", ".join(names[row]) for row in missing[failing]]
        self.drop_among_kept(failing, reason, "A predictor that is so often missing is perhaps best left out.")

    def require_domain(self) -> None:
        transform = self._targets.transform
        for name, values in zip(transform.targets, self.observed[self.kept].T, strict=True):
            transform[name].require_domain(name, values)

    def record(self) -> dict[str, str]:
        """The dropped rows, as an attribute."""
        gone = ~self.kept
        if gone.any():
            logger.warning(
                "Kept %d of %d points: %s. See samples.dsm.dropped or model.dropped.",
                self.kept.sum(),
                len(gone),
                self._counts(),
            )
        columns = {
            "sample": sample_ids(self._points.table),
            "x": self._points.x,
            "y": self._points.y,
            "reason": self._reasons,
            "predictors": self._details,
        }
        return {DROPPED_ATTRIBUTE: json.dumps({name: values[gone].tolist() for name, values in columns.items()})}

    def _counts(self) -> str:
        return count_reasons(self._reasons[~self.kept], self._details[~self.kept])


def count_reasons(reasons: ArrayLike, predictors: ArrayLike) -> str:
    """
    >>> count_reasons(["gap", "far", "gap"], ["dem, ndvi", "", "ndvi"])
    "2 dropped as 'gap' (most often 'ndvi'), 1 dropped as 'far'"
    """
    rows, parts = pd.DataFrame({"reason": reasons, "predictors": predictors}), []
    for reason, count in rows.reason.value_counts().items():
        missing = Counter(
            name for names in rows.predictors[rows.reason == reason] for name in names.split(", ") if name
        )
        worst = [name for name, own in missing.items() if own == max(missing.values())]
        parts.append(f"{count} dropped as {reason!r}" + f" (most often {join_names(worst, 3)})" * bool(worst))
    return ", ".join(parts)


def quality_record(predictors: Sequence[Predictor], missing: np.ndarray, centres: np.ndarray) -> dict[str, str]:
    """What each predictor cost, as an attribute. `missing` covers the rows examined, `centres` those kept."""
    alone = missing & (missing.sum(axis=1, keepdims=True) == 1)
    flags = []
    for predictor, values, gaps in zip(predictors, centres.T, missing.T, strict=True):
        distinct = len(np.unique(values))
        if distinct == 1:
            flags.append("constant")
        elif distinct == 2 and predictor.type in {"continuous", "percentage"}:
            flags.append("near_constant")
        else:
            flags.append("has_na" if (gaps & ~missing.all(axis=1)).any() else "")
    columns = {
        "predictor": [predictor.name for predictor in predictors],
        "type": [predictor.type for predictor in predictors],
        "points_lost": missing.sum(axis=0).tolist(),
        "points_lost_alone": alone.sum(axis=0).tolist(),
        "flag": flags,
    }
    return {QUALITY_ATTRIBUTE: json.dumps(columns)}
