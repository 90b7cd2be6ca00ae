"""The bands by name: what each one is, how it is calibrated, and its CF attributes."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, get_args

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_names, require_choice, require_known
from xsoilcnn._core.compute import CPU, Hardware
from xsoilcnn._core.formats import MODEL_ATTRIBUTE
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.applicability.assessment import MEASURES
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.bands.axes import target_axes, target_coords
from xsoilcnn.bands.band_set import Band, BandSet, Cells
from xsoilcnn.cube.predictors import flag_attributes
from xsoilcnn.ensemble import calibration
from xsoilcnn.ensemble.fitted_model import FittedModel, SeedEnsemble
from xsoilcnn.ensemble.storage import fingerprint
from xsoilcnn.uncertainty.conformal import Interval, Weighting
from xsoilcnn.uncertainty.smearing import NO_TRANSFORM, SmearingMethod

DEFAULT_BANDS = ("ensemble_median", "ensemble_sd", "smeared_mean", "pi90_lower", "pi90_upper", "di", "aoa")
STATISTICS = {
    "ensemble_median": "median of the seeds",
    "ensemble_mean": "mean of the seeds",
    "ensemble_sd": "standard deviation of the seeds",
    "ensemble_mad": "scaled median absolute deviation of the seeds",
    "ensemble_min": "lowest seed",
    "ensemble_max": "highest seed",
}
SOURCE = r"(?:_(?P<source>[a-z][a-z0-9_]*))?"
INTERVAL = re.compile(
    r"pi(?P<level>[1-9]\d?(?:p\d+)?)(?:_(?P<method>cv|cv_plus|split)_(?P<width>constant|level_di))?"
    rf"_(?P<side>lower|upper){SOURCE}"
)
SMEARED = re.compile(rf"smeared_mean(?:_(?P<method>level|total))?{SOURCE}")
AOA = re.compile(rf"aoa{SOURCE}")
BY_TARGET = "calibration_by_target"
DESCRIPTIONS = ("long_name", "units", "comment", "summable", "flag_values", "flag_meanings")
SPREAD = "Disagreement between seeds. It is far narrower than the error, and is no prediction interval."


def model_bands(
    ensemble: FittedModel, names: str | Iterable[str] | None, weighting: Weighting = "point", hardware: Hardware = CPU
) -> BandSet:
    """Check the requested bands and calibrate them."""
    require_choice("weighting", weighting, get_args(Weighting))
    names = tuple(dict.fromkeys(_default_names(ensemble) if names is None else as_names(names)))
    if not names:
        raise ValueError("bands is empty. Name at least one, such as 'ensemble_median'.")
    bands = tuple(_model_band(ensemble, name, weighting) for name in names)
    axes = target_axes(ensemble.recipe)
    return BandSet(
        bands, ensemble.primary_cv.dissimilarity, ensemble.final, ensemble.transform, axes, hardware=hardware
    )


def require_band_name(name: str) -> None:
    if any(pattern.fullmatch(name) for pattern in (INTERVAL, SMEARED, AOA)):
        return
    if re.match(r"pi\d", name):
        raise ValueError(f"Unknown band {name!r}. Intervals are named as pi90_lower or pi90_cv_plus_level_di_upper.")
    require_known([name], dict.fromkeys([*DEFAULT_BANDS, *STATISTICS, *MEASURES, "valid_mask"]), "band")


def calibration_table(ensemble: FittedModel, names: str | Iterable[str] | None, weighting: Weighting) -> pd.DataFrame:
    lines = {}
    for band in model_bands(ensemble, names, weighting).bands:
        shared = {key: value for key, value in band.attrs.items() if key not in {*DESCRIPTIONS, BY_TARGET}}
        by_target = (
            json.loads(band.attrs[BY_TARGET]) if BY_TARGET in band.attrs else [{}] * len(ensemble.recipe.targets)
        )
        for target, own in zip(ensemble.recipe.targets, by_target, strict=True):
            lines[band.name, target] = shared | own
    index = pd.MultiIndex.from_tuples(lines, names=["band", "target"])
    return pd.DataFrame(list(lines.values()), index).dropna(how="all")


def predictor_band(dissimilarity: Dissimilarity, measure: str, name: str | None = None) -> Band:
    attrs: dict[str, Any] = {"long_name": MEASURES[measure], "units": "1"}
    if measure in {"di", "aoa", "lpd", "di_normalized"}:
        attrs["threshold"] = dissimilarity.threshold
    if measure == "aoa":
        attrs |= flag_attributes(["outside", "inside"])
    if measure == "di_predictor":
        attrs |= flag_attributes([predictor.name for predictor in dissimilarity.encoding.predictors])
    function = partial(_within, dissimilarity.threshold) if measure == "aoa" else partial(_measure, measure)
    return Band(name or measure, attrs, (function,), from_members=False)


def smeared_means(
    ensemble: FittedModel, method: SmearingMethod, source: str | None, targets: Iterable[int]
) -> tuple[list[calibration.Mean], dict[str, Any]]:
    """The means of some `targets`, and the attributes of their band."""
    if not ensemble.transform.name:
        raise ValueError(NO_TRANSFORM)
    means = [calibration.mean_of(ensemble, method, source, target) for target in targets]
    comment = f"Duan's smearing with the {method} factor, which undoes the bias of the log transform."
    attrs = target_attributes(ensemble, "mean") | {"summable": "yes", "comment": comment}
    return means, attrs | _numbers([mean.numbers for mean in means])


def target_attributes(ensemble: FittedModel, meaning: str) -> dict[str, Any]:
    recipe = ensemble.recipe
    subject = f"{recipe.properties[0]}: " if len(recipe.properties) == 1 else ""
    units = {"units": recipe.units[0]} if len(set(recipe.units)) == 1 else {}
    return {"long_name": subject + meaning, "summable": "no"} | units


def describe(ensemble: FittedModel, result: xr.Dataset) -> xr.Dataset:
    """Add the coordinates of targets and depths, and the Dataset's attributes."""
    recipe, final = ensemble.recipe, ensemble.final
    if any("summable" in band.attrs for band in result.values()):
        result = result.assign_coords(target_coords(recipe))
    # On each band too, since bands are combined across maps and exported apart.
    mark = {MODEL_ATTRIBUTE: fingerprint(ensemble)}
    result = result.copy()
    for name in result.data_vars:
        result.variables[name].attrs.update(mark)
    return result.assign_attrs(
        **mark,
        Conventions="CF-1.11",
        title=f"Predicted {', '.join(recipe.properties)}",
        source=f"xsoilcnn {final.learner.family}, {len(final.members)} seeds, "
        f"calibrated on {ensemble.primary_cv.design}",
    )


def _default_names(ensemble: FittedModel) -> list[str]:
    try:
        _model_band(ensemble, "smeared_mean", "point")
    except ValueError as error:
        if ensemble.transform.name:
            warn_user(f"smeared_mean is left out. {error}")
        return [name for name in DEFAULT_BANDS if name != "smeared_mean"]
    return list(DEFAULT_BANDS)


def _model_band(ensemble: FittedModel, name: str, weighting: Weighting) -> Band:
    require_band_name(name)
    targets = ensemble.recipe.targets
    if match := INTERVAL.fullmatch(name):
        return _interval_band(ensemble, match, weighting)
    if match := SMEARED.fullmatch(name):
        method: Any = match["method"] or "global"
        means, attrs = smeared_means(ensemble, method, match["source"], range(len(targets)))
        return Band(name, attrs, tuple(partial(_smeared, mean) for mean in means))
    if match := AOA.fullmatch(name):
        return predictor_band(calibration.source_named(ensemble, match["source"]).dissimilarity, "aoa", name)
    if name in MEASURES:
        return predictor_band(ensemble.primary_cv.dissimilarity, name)
    if name == "valid_mask":
        flags = flag_attributes(["missing", "predicted"])
        return Band(name, {"long_name": "cells that have a prediction", "units": "1"} | flags, (_one,), False)
    attrs = target_attributes(ensemble, STATISTICS[name])
    if name not in {"ensemble_median", "ensemble_mean"}:
        attrs["comment"] = SPREAD
    elif ensemble.transform.name:
        attrs["comment"] = "Back-transformed, so its sum understates a total. Sum smeared_mean instead."
    else:
        attrs["summable"] = "yes"
    return Band(name, attrs, tuple(partial(_statistic, t, name.removeprefix("ensemble_")) for t in range(len(targets))))


def _interval_band(ensemble: FittedModel, match: re.Match[str], weighting: Weighting) -> Band:
    level = Fraction(match["level"].replace("p", ".")) / 100
    chosen: dict[str, Any] = {part: match[part] for part in ("method", "width") if match[part]}
    kind = replace(calibration.default_kind(ensemble, weighting, match["source"]), **chosen)
    intervals = [calibration.calibrated(ensemble, kind, level, target) for target in ensemble.recipe.targets]
    for interval in intervals:
        calibration.require_finite(interval, kind, match[0])
    attrs = target_attributes(ensemble, f"{match['side']} bound of the {float(100 * level):g}% prediction interval")
    attrs |= {"method": kind.method, "width": kind.width, "weighting": weighting, "calibration_source": kind.source}
    scales = " or ".join(dict.fromkeys(scale or "native" for scale in ensemble.recipe.scales))
    attrs["comment"] = f"Conformal, from {kind.residuals} residuals on the {scales} scale."
    folds = ensemble.sources[kind.source].fold_models if kind.method == "cv_plus" else ()
    side = 1 if match["side"] == "upper" else -1
    planes = tuple(partial(_bound, t, interval, side, folds) for t, interval in enumerate(intervals))
    return Band(match[0], attrs | _numbers([interval.numbers for interval in intervals]), planes)


def _numbers(by_target: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Calibration numbers as attributes. Those of several targets need not be alike in length, so they are JSON."""
    return by_target[0] if len(by_target) == 1 else {BY_TARGET: json.dumps(by_target)}


def _statistic(target: int, name: str, cells: Cells) -> np.ndarray:
    return cells.statistics(target)[name]


def _smeared(mean: calibration.Mean, cells: Cells) -> np.ndarray:
    return mean.function(*(cells.statistics(target)["median"] for target in mean.needs))


def _bound(target: int, interval: Interval, side: int, folds: Sequence[SeedEnsemble], cells: Cells) -> np.ndarray:
    di = cells.assessment.di if interval.settings.width == "level_di" else None
    by_fold = [cells.statistics(target, committee)["median"] for committee in folds] or None
    return interval.bound(side, cells.statistics(target)["median"], di, by_fold)


def _measure(name: str, cells: Cells) -> np.ndarray:
    return getattr(cells.assessment, name)


def _within(threshold: float, cells: Cells) -> np.ndarray:
    return cells.assessment.within(threshold)


def _one(cells: Cells) -> float:
    return 1.0
