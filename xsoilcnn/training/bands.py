"""The bands that a model can give: their names, their descriptions and their values."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from xsoilcnn._checks import as_names, require_known
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.uncertainty.conformal import bound, half_width, points_needed
from xsoilcnn.uncertainty.ensemble import ensemble_statistics
from xsoilcnn.uncertainty.smearing import MIN_RESIDUALS, smear, smearing_factor

INTERVAL = re.compile(r"pi([1-9]\d?(?:p\d+)?)_(lower|upper)")
DEFAULT_BANDS = ("ensemble_median", "ensemble_sd", "smeared_mean", "pi90_lower", "pi90_upper", "di", "aoa")
SOURCES = {"cv": "out-of-fold", "calibration": "calibration-set"}
STATISTIC_BANDS = {
    "ensemble_median": "median of the seeds",
    "ensemble_mean": "mean of the seeds",
    "ensemble_sd": "standard deviation of the seeds",
    "ensemble_mad": "scaled median absolute deviation of the seeds",
    "ensemble_min": "lowest seed",
    "ensemble_max": "highest seed",
}
PREDICTOR_BANDS = {
    "di": "dissimilarity index",
    "aoa": "area of applicability",
    "unseen_classes": "number of predictors whose class training never met",
    "valid_mask": "cells that have a prediction",
}


@dataclass(frozen=True)
class Band:
    """`numbers` holds, per target, the half-width or the smearing factor that calibrates the band."""

    name: str
    numbers: tuple[float, ...] = ()

    @property
    def per_target(self) -> bool:
        """Whether it comes from the members' predictions, and not from the predictors alone."""
        return self.name not in PREDICTOR_BANDS


def resolve_bands(ensemble: Ensemble, names: str | Iterable[str] | None) -> tuple[Band, ...]:
    """Check the requested bands and calibrate them."""
    if names is None:
        obstacle = _smearing_obstacle(ensemble)
        if obstacle and ensemble.transform.name:
            warnings.warn(f"smeared_mean is left out. {obstacle}", stacklevel=4)
        names = [name for name in DEFAULT_BANDS if name != "smeared_mean" or not obstacle]
    names = tuple(dict.fromkeys(as_names(names)))
    if not names:
        raise ValueError("bands is empty. Name at least one, such as 'ensemble_median'.")
    known = dict.fromkeys([*DEFAULT_BANDS, *STATISTIC_BANDS, *PREDICTOR_BANDS])
    require_known([name for name in names if not INTERVAL.fullmatch(name)], known, "band")
    return tuple(Band(name, _calibrate(ensemble, name)) for name in names)


def compute_bands(
    ensemble: Ensemble,
    bands: Sequence[Band],
    valid: np.ndarray,
    predict: Callable[[], np.ndarray],
    centres: Callable[[], np.ndarray],
) -> np.ndarray:
    """Return float32 (plane, *valid.shape): a plane per band, or per band and target.

    `predict` gives the (member, row, target) predictions of the valid rows, and `centres` their raw
    (row, predictor) values. Each is called only if a band needs it.
    """
    values: dict[str, list[np.ndarray]] = {}
    if valid.any():
        if any(band.per_target for band in bands):
            values |= _from_members(ensemble, bands, predict())
        if names := {band.name for band in bands} & {"di", "aoa", "unseen_classes"}:
            values |= _from_predictors(ensemble, names, centres())
    planes = np.full((count_planes(ensemble, bands), *valid.shape), np.nan, np.float32)
    for band, index in zip(bands, plane_indices(ensemble, bands), strict=True):
        if band.name == "valid_mask":
            planes[index[0]] = valid
        for plane, column in zip(index, values.get(band.name, ()), strict=False):
            planes[plane][valid] = column
    return planes


def count_planes(ensemble: Ensemble, bands: Sequence[Band]) -> int:
    return plane_indices(ensemble, bands)[-1].stop


def plane_indices(ensemble: Ensemble, bands: Sequence[Band]) -> list[range]:
    counts = [len(ensemble.recipe.targets) if band.per_target else 1 for band in bands]
    return [range(end - count, end) for count, end in zip(counts, np.cumsum(counts).tolist(), strict=True)]


def interval_level(name: str) -> Fraction | None:
    match = INTERVAL.fullmatch(name)
    return Fraction(match[1].replace("p", ".")) / 100 if match else None


def _smearing_obstacle(ensemble: Ensemble) -> str | None:
    if not ensemble.transform.name:
        return "It undoes the bias of a log transform, and this model has none: use ensemble_mean."
    fewest = min(map(len, ensemble.residuals["cv"]))
    if fewest < MIN_RESIDUALS:
        return f"It needs {MIN_RESIDUALS} out-of-fold residuals, and this model has {fewest}."
    return None


def _calibrate(ensemble: Ensemble, name: str) -> tuple[float, ...]:
    if name == "smeared_mean":
        if obstacle := _smearing_obstacle(ensemble):
            raise ValueError(f"smeared_mean is not available. {obstacle}")
        return tuple(map(smearing_factor, ensemble.residuals["cv"]))
    if level := interval_level(name):
        residuals = ensemble.residuals[ensemble.interval_role]
        fewest = min(map(len, residuals))
        if fewest < points_needed(level):
            raise ValueError(
                f"{name} needs {points_needed(level)} {SOURCES[ensemble.interval_role]} residuals, "
                f"and this model has {fewest}. Ask for a lower level."
            )
        return tuple(half_width(own, level) for own in residuals)
    return ()


def _from_members(ensemble: Ensemble, bands: Sequence[Band], members: np.ndarray) -> dict[str, list[np.ndarray]]:
    values: dict[str, list[np.ndarray]] = {band.name: [] for band in bands if band.per_target}
    for t, clamp in enumerate(ensemble.clamps):
        statistics = ensemble_statistics(members[..., t], ensemble.transform, clamp)
        for band in bands:
            if band.name in STATISTIC_BANDS:
                values[band.name].append(statistics[band.name.removeprefix("ensemble_")])
            elif band.name == "smeared_mean":
                values[band.name].append(smear(statistics["median"], band.numbers[t], ensemble.transform, clamp))
            elif band.per_target:
                shift = band.numbers[t] if band.name.endswith("upper") else -band.numbers[t]
                values[band.name].append(bound(statistics["median"], shift, ensemble.transform, clamp))
    return values


def _from_predictors(ensemble: Ensemble, names: set[str], centres: np.ndarray) -> dict[str, list[np.ndarray]]:
    unseen = ensemble.encoding.count_unseen(centres)
    if names == {"unseen_classes"}:
        return {"unseen_classes": [unseen]}
    di = ensemble.dissimilarity.index(ensemble.encoding.encode_table(centres))
    return {
        "di": [di],
        "aoa": [(di <= ensemble.dissimilarity.threshold) & (unseen == 0)],
        "unseen_classes": [unseen],
    }
