"""The table of the bands that a model can map, `BAND_KINDS`.

Each row knows the names that it answers to, calibrates itself, and says what it needs, what its attributes are and how
it is computed. A further statistic of the seeds is one more row::

    SeedStatistic("ensemble_range", "range of the seeds", lambda seeds: seeds["max"] - seeds["min"]),

Any other band is a subclass of `BandKind` and a row. What it asks of the predictions belongs in
`xsoilcnn.bands.distribution`.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import numpy as np

from xsoilcnn._core.checks import require_known
from xsoilcnn.applicability.assessment import MEASURES
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.bands.band_set import Band, Needs
from xsoilcnn.bands.distribution import Distribution, NumericDistribution, TargetErrors
from xsoilcnn.cube.predictors import flag_attributes
from xsoilcnn.ensemble import calibration, distributions
from xsoilcnn.ensemble.calibration import IntervalKind, MeanEstimator
from xsoilcnn.ensemble.fitted_model import FittedModel, SeedEnsemble
from xsoilcnn.ensemble.profiles import nearest_profile
from xsoilcnn.targets.kinds import DEFAULT_BANDS
from xsoilcnn.targets.seed_statistics import SeedStatistics
from xsoilcnn.uncertainty.conformal import Interval, Weighting
from xsoilcnn.uncertainty.predictive import CellDistributions
from xsoilcnn.uncertainty.smearing import NO_TRANSFORM_MESSAGE, SmearingMethod

# The optional end of a name, which picks the cross-validation that calibrates the band.
SOURCE_PATTERN = r"(?:_(?P<source>[a-z][a-z0-9_]*))?"
# A percentage above 0 and below 100, and any number. "p" stands for the decimal point, and "m" for a minus.
PERCENT_PATTERN = r"(?!0+(?:p0+)?(?![\dp]))\d\d?(?:p\d+)?"
NUMBER_PATTERN = r"m?\d+(?:p\d+)?"
DISTRIBUTION_NEEDS = Needs.MEMBERS | Needs.REFERENCE_ROWS | Needs.PLACES
# The attribute that holds the calibration numbers of a model with several targets.
BY_TARGET_ATTRIBUTE = "calibration_by_target"


@dataclass(frozen=True)
class BandRequest:
    """A band that is asked of a model. `options` holds the named groups of its kind's pattern, or None for each."""

    fitted: FittedModel
    name: str
    options: dict[str, Any]
    weighting: Weighting


@dataclass(frozen=True)
class BandKind(ABC):
    """A band, or a family of bands whose names hold options. `name` is the band's, or the family's plainest."""

    name: str

    @property
    def pattern(self) -> str:
        """The regular expression for its names."""
        return re.escape(self.name)

    @property
    def mean_names(self) -> tuple[str, ...]:
        """Those of its names that can stand for a target's mean in a total, best first."""
        return ()

    @property
    def is_optional(self) -> bool:
        """Whether the default bands do without it if it cannot be calibrated."""
        return False

    @abstractmethod
    def build(self, request: BandRequest) -> Band:
        """Calibrate the band, or raise a ValueError that says what the model lacks."""


@dataclass(frozen=True)
class SeedStatistic(BandKind):
    """A statistic of the seeds' predictions.

    Attributes
    ----------
    long_name
        What it is, in words.
    compute
        The function that takes one target's statistics by name, and returns the band's values.
    is_estimate
        Whether it estimates the target. Otherwise it measures how much the seeds disagree.
    """

    long_name: str
    compute: Callable[[SeedStatistics], np.ndarray]
    is_estimate: bool = False

    @property
    def mean_names(self) -> tuple[str, ...]:
        return (self.name,) if self.is_estimate else ()

    def build(self, request: BandRequest) -> Band:
        fitted = request.fitted
        attrs = target_attributes(fitted, self.long_name)
        if not self.is_estimate:
            attrs["comment"] = (
                "Disagreement between seeds. It is far narrower than the error, and is no prediction interval."
            )
        elif any(fitted.recipe.scales):
            attrs["comment"] = "Back-transformed, so its sum understates a total. Sum smeared_mean instead."
        else:
            attrs["summable"] = "yes"
        planes = tuple(partial(self._plane, target) for target in range(len(fitted.recipe.targets)))
        return Band(request.name, attrs, planes, Needs.MEMBERS)

    def _plane(self, target: int, distribution: Distribution) -> np.ndarray:
        return self.compute(distribution.seed_statistics(target))


class Quantile(BandKind):
    """A quantile of the predictive distribution, as in ``q05`` or ``q97p5_knndm``."""

    @property
    def pattern(self) -> str:
        return rf"q(?P<level>{PERCENT_PATTERN}){SOURCE_PATTERN}"

    def build(self, request: BandRequest) -> Band:
        percent = _parse_number(request.options["level"])
        attrs = target_attributes(request.fitted, f"{float(percent):g}% quantile")
        return _distribution_band(request, attrs, methodcaller("quantile", float(percent / 100)))


class Probability(BandKind):
    """The probability of being above a threshold, or else at or below it, as in ``above_5p5`` or ``below_m0p5``."""

    @property
    def pattern(self) -> str:
        return rf"(?P<side>above|below)_(?P<threshold>{NUMBER_PATTERN}){SOURCE_PATTERN}"

    def build(self, request: BandRequest) -> Band:
        threshold = float(_parse_number(request.options["threshold"]))
        is_above = request.options["side"] == "above"
        words = "above" if is_above else "at or below"
        attrs = target_attributes(request.fitted, f"probability of being {words} {threshold:g}")
        attrs |= {"units": "1", "threshold": threshold}
        return _distribution_band(request, attrs, partial(self._read, threshold, is_above))

    def _read(self, threshold: float, is_above: bool, cells: CellDistributions) -> np.ndarray:
        return 1 - cells.cdf(threshold) if is_above else cells.cdf(threshold)


class PredictionSD(BandKind):
    """The standard deviation of the predictive distribution."""

    @property
    def pattern(self) -> str:
        return self.name + SOURCE_PATTERN

    def build(self, request: BandRequest) -> Band:
        attrs = target_attributes(request.fitted, "standard deviation of the predictive distribution")
        return _distribution_band(request, attrs, attrgetter("sd"))


class PredictionSpread(BandKind):
    """The size of the error on the modelled scale, which the predictive distribution's shape is multiplied by."""

    @property
    def pattern(self) -> str:
        return self.name + SOURCE_PATTERN

    def build(self, request: BandRequest) -> Band:
        attrs = target_attributes(request.fitted, "spread of the error on the modelled scale")
        if any(request.fitted.recipe.scales):
            attrs["units"] = "1"
        return _distribution_band(request, attrs, attrgetter("spread"))


class SmearedMean(BandKind):
    """The mean of a transformed target, as in ``smeared_mean`` or ``smeared_mean_level_knndm``.

    Unless the name has a method, it is the mean of the predictive distribution, if the model holds one.
    """

    @property
    def pattern(self) -> str:
        return rf"{self.name}(?:_(?P<method>global|level|total))?{SOURCE_PATTERN}"

    @property
    def mean_names(self) -> tuple[str, ...]:
        return self.name, f"{self.name}_total", f"{self.name}_level", f"{self.name}_global"

    @property
    def is_optional(self) -> bool:
        return True

    def build(self, request: BandRequest) -> Band:
        is_plain = not request.options["method"] and request.options["source"] != distributions.SPLIT
        if is_plain and request.fitted.distributions:
            return self._from_distribution(request)
        method: SmearingMethod = request.options["method"] or "global"
        targets = range(len(request.fitted.recipe.targets))
        estimators, attrs = calibrate_means(request.fitted, method, request.options["source"], targets)
        planes = tuple(partial(self._plane, estimator) for estimator in estimators)
        return Band(request.name, attrs, planes, Needs.MEMBERS)

    def _plane(self, estimator: MeanEstimator, distribution: NumericDistribution) -> np.ndarray:
        return distribution.mean(estimator)

    def _from_distribution(self, request: BandRequest) -> Band:
        fitted = request.fitted
        if not any(fitted.recipe.scales):
            raise ValueError(NO_TRANSFORM_MESSAGE)
        errors, numbers = _target_errors(request)
        attrs = target_attributes(fitted, "mean") | numbers
        attrs["summable"] = "yes"
        attrs["comment"] = "The mean of the predictive distribution, which undoes the bias of the transform."
        planes = []
        for target_errors in errors:
            parts = [errors[part] for part in fitted.target_set.modelled_with(target_errors.target)]
            planes.append(partial(self._distribution_plane, target_errors, parts))
        return Band(request.name, attrs, tuple(planes), DISTRIBUTION_NEEDS)

    def _distribution_plane(
        self, target_errors: TargetErrors, parts: Sequence[TargetErrors], distribution: NumericDistribution
    ) -> np.ndarray:
        mean = distribution.cells(target_errors).mean
        if len(parts) == 1:
            return mean
        # Each part of a composition has a distribution of its own, so their means sum only nearly to 100.
        return 100 * mean / sum(distribution.cells(part).mean for part in parts)


class IntervalBound(BandKind):
    """One bound of a prediction interval, as in ``pi90_lower`` or ``pi97p5_cv_plus_constant_upper_knndm``.

    Unless the name has a method, it is a quantile of the predictive distribution, if the model holds one.
    """

    @property
    def pattern(self) -> str:
        level = r"(?P<level>[1-9]\d?(?:p\d+)?)"
        method_and_width = r"(?:_(?P<method>cv|cv_plus|split)_(?P<width>constant|level_di))?"
        return rf"pi{level}{method_and_width}_(?P<side>lower|upper){SOURCE_PATTERN}"

    def build(self, request: BandRequest) -> Band:
        fitted = request.fitted
        options = request.options
        level = _parse_number(options["level"]) / 100
        kind = calibration.default_interval_kind(fitted, request.weighting, options["source"])
        if fitted.distributions and not options["method"]:
            return self._from_distribution(request, kind, level)
        if options["method"]:
            kind = replace(kind, method=options["method"], width=options["width"])
        intervals = [calibration.calibrate_interval(fitted, kind, level, target) for target in fitted.recipe.targets]
        for interval in intervals:
            calibration.require_votes(round(interval.weights.sum()), level, kind, request.name)

        attrs = self._attributes(fitted, kind, level, options["side"])
        attrs |= calibration_attributes([interval.numbers for interval in intervals])
        side = 1 if options["side"] == "upper" else -1
        fold_models = fitted.sources[kind.source].fold_models if kind.method == "cv_plus" else ()
        planes = tuple(
            partial(self._plane, target, interval, side, fold_models) for target, interval in enumerate(intervals)
        )
        needs = Needs.MEMBERS | Needs.REFERENCE_ROWS if kind.width == "level_di" else Needs.MEMBERS
        return Band(request.name, attrs, planes, needs)

    def _plane(
        self,
        target: int,
        interval: Interval,
        side: int,
        fold_models: Sequence[SeedEnsemble],
        distribution: NumericDistribution,
    ) -> np.ndarray:
        return distribution.interval_bound(target, interval, side, fold_models)

    def _from_distribution(self, request: BandRequest, kind: IntervalKind, level: Fraction) -> Band:
        errors, _ = _target_errors(request)
        calibration.require_votes(
            min(target_errors.distribution.n_votes for target_errors in errors), level, kind, request.name
        )
        side = request.options["side"]
        quantile = (1 + level) / 2 if side == "upper" else (1 - level) / 2
        attrs = self._attributes(request.fitted, kind, level, side) | {"width": "distribution"}
        return _distribution_band(request, attrs, methodcaller("quantile", float(quantile)))

    @staticmethod
    def _attributes(fitted: FittedModel, kind: IntervalKind, level: Fraction, side: str) -> dict[str, Any]:
        scales = " or ".join(dict.fromkeys(scale or "native" for scale in fitted.recipe.scales))
        return target_attributes(fitted, f"{side} bound of the {float(100 * level):g}% prediction interval") | {
            "method": kind.method,
            "width": kind.width,
            "weighting": kind.weighting,
            "calibration_source": kind.source,
            "comment": f"Conformal, from {kind.residuals} residuals on the {scales} scale.",
        }


@dataclass(frozen=True)
class PredictorMeasure(BandKind):
    """One of the `MEASURES` of how a cell's predictors compare with the training rows. It runs no model.

    Attributes
    ----------
    needs
        What it is computed from.
    has_threshold
        Whether its attributes give the DI's threshold.
    flags
        For a band of codes, the function that returns their meanings.
    """

    needs: Needs = Needs.REFERENCE_ROWS
    has_threshold: bool = True
    flags: Callable[[Dissimilarity], list[str]] | None = None

    def build(self, request: BandRequest) -> Band:
        cv = calibration.cv_named(request.fitted, request.options.get("source"))
        return self.build_for(cv.dissimilarity, request.name)

    def build_for(self, dissimilarity: Dissimilarity, name: str) -> Band:
        """Build the band from a dissimilarity index alone, with no model."""
        attrs: dict[str, Any] = {"long_name": MEASURES[self.name], "units": "1"}
        if self.has_threshold:
            attrs["threshold"] = dissimilarity.threshold
        if self.flags is not None:
            attrs |= flag_attributes(self.flags(dissimilarity))
        return Band(name, attrs, (partial(self._plane, dissimilarity.threshold),), self.needs)

    def _plane(self, threshold: float, distribution: Distribution) -> np.ndarray:
        return getattr(distribution.assessment, self.name)


class AreaOfApplicability(PredictorMeasure):
    """Whether a cell's DI is within the threshold of a cross-validation, as in ``aoa`` or ``aoa_knndm``."""

    @property
    def pattern(self) -> str:
        return self.name + SOURCE_PATTERN

    def _plane(self, threshold: float, distribution: Distribution) -> np.ndarray:
        return distribution.assessment.is_applicable(threshold)


class ValidMask(BandKind):
    """Whether a cell has a prediction."""

    def build(self, request: BandRequest) -> Band:
        attrs = {"long_name": "cells that have a prediction", "units": "1"} | flag_attributes(["missing", "predicted"])
        return Band(request.name, attrs, (self._plane,), Needs.NOTHING, fill_value=0)

    def _plane(self, distribution: Distribution) -> float:
        return 1.0


def _outside_or_inside(dissimilarity: Dissimilarity) -> list[str]:
    return ["outside", "inside"]


def _predictor_names(dissimilarity: Dissimilarity) -> list[str]:
    return [predictor.name for predictor in dissimilarity.encoding.predictors]


# A name belongs to the first row that matches it, and a total sums the first mean that a map has.
BAND_KINDS: list[BandKind] = [
    SmearedMean("smeared_mean"),
    SeedStatistic("ensemble_mean", "mean of the seeds", itemgetter("mean"), is_estimate=True),
    SeedStatistic("ensemble_median", "median of the seeds", itemgetter("median"), is_estimate=True),
    SeedStatistic("ensemble_sd", "standard deviation of the seeds", itemgetter("sd")),
    SeedStatistic("ensemble_mad", "scaled median absolute deviation of the seeds", itemgetter("mad")),
    SeedStatistic("ensemble_min", "lowest seed", itemgetter("min")),
    SeedStatistic("ensemble_max", "highest seed", itemgetter("max")),
    IntervalBound("pi90_lower"),
    Quantile("q50"),
    Probability("above_5p5"),
    PredictionSD("prediction_sd"),
    PredictionSpread("prediction_spread"),
    PredictorMeasure("di"),
    AreaOfApplicability("aoa", flags=_outside_or_inside),
    PredictorMeasure("lpd", needs=Needs.REFERENCE_ROWS | Needs.DENSITY),
    PredictorMeasure("di_normalized"),
    PredictorMeasure("di_predictor", has_threshold=False, flags=_predictor_names),
    PredictorMeasure("unseen_classes", has_threshold=False),
    ValidMask("valid_mask"),
]


def parse_band_name(name: str) -> tuple[BandKind, dict[str, Any]]:
    """Return the kind of the band `name`, and the options that the name holds. Refuse an unknown name.

    >>> parse_band_name("smeared_mean_level")
    (SmearedMean(name='smeared_mean'), {'method': 'level', 'source': None})
    """
    for kind in BAND_KINDS:
        match = re.fullmatch(kind.pattern, name)
        if match:
            return kind, match.groupdict()
    if re.match(r"pi\d", name):
        raise ValueError(f"Unknown band {name!r}. Intervals are named as pi90_lower or pi90_cv_plus_level_di_upper.")
    if re.match(r"q\d|above|below", name):
        raise ValueError(
            f"Unknown band {name!r}. Quantiles are named as q05 or q97p5, between 0 and 100, and probabilities as "
            "above_5p5 or below_m0p5, where p is the decimal point and m a minus."
        )
    plain_names = [kind.name for kind in BAND_KINDS]
    require_known([name], dict.fromkeys([*DEFAULT_BANDS, *plain_names]), "band")
    raise AssertionError(f"The band {name!r} does not match its kind's pattern.")


def starts_with_band_name(name: str) -> bool:
    """Return whether `name` is a band's, perhaps followed by a target or a depth as in an exported file's name.

    >>> [starts_with_band_name(name) for name in ["di", "pi90_upper_soc_0-5cm", "distance"]]
    [True, True, False]
    """
    return any(re.fullmatch(f"(?:{kind.pattern})(?:_.+)?", name, re.DOTALL) for kind in BAND_KINDS)


def mean_band_names() -> list[str]:
    """Return the names of the bands that can stand for a target's mean in a total, best first."""
    return [name for kind in BAND_KINDS for name in kind.mean_names]


def _parse_number(text: str) -> Fraction:
    return Fraction(text.replace("p", ".").replace("m", "-"))


def _target_errors(request: BandRequest) -> tuple[list[TargetErrors], dict[str, Any]]:
    """Return what gives each target's predictive distribution, and the attributes that say how it was calibrated."""
    fitted = request.fitted
    source = request.options["source"]
    errors = []
    for target in range(len(fitted.recipe.targets)):
        distribution = distributions.model_distribution(fitted, target, source, request.weighting)
        profiles = nearest_profile(fitted, target)
        errors.append(TargetErrors(target, distribution, profiles, distributions.spread_reads_predictors(fitted)))
    is_split = distributions.calibration_name(fitted, source) == distributions.SPLIT
    attrs = {
        "method": "split" if is_split else "cv",
        "weighting": request.weighting,
        "calibration_source": source or fitted.primary_source,
    }
    return errors, attrs | calibration_attributes([target_errors.distribution.numbers for target_errors in errors])


def _distribution_band(
    request: BandRequest, attrs: dict[str, Any], read: Callable[[CellDistributions], np.ndarray]
) -> Band:
    """Return the band that `read` takes from each target's predictive distribution."""
    errors, numbers = _target_errors(request)
    planes = tuple(partial(_read_distribution, read, target_errors) for target_errors in errors)
    return Band(request.name, attrs | numbers, planes, DISTRIBUTION_NEEDS)


def _read_distribution(
    read: Callable[[CellDistributions], np.ndarray], errors: TargetErrors, distribution: NumericDistribution
) -> np.ndarray:
    return read(distribution.cells(errors))


def calibrate_means(
    fitted: FittedModel, method: SmearingMethod, source: str | None, targets: Iterable[int]
) -> tuple[list[MeanEstimator], dict[str, Any]]:
    """Return the estimator of the mean for each of `targets`, and the attributes of their band."""
    if not any(fitted.recipe.scales):
        raise ValueError(NO_TRANSFORM_MESSAGE)
    estimators = [calibration.fit_mean(fitted, method, source, target) for target in targets]
    attrs = target_attributes(fitted, "mean")
    attrs["summable"] = "yes"
    attrs["comment"] = f"Duan's smearing with the {method} factor, which undoes the bias of the log transform."
    return estimators, attrs | calibration_attributes([estimator.numbers for estimator in estimators])


def target_attributes(fitted: FittedModel, long_name: str) -> dict[str, Any]:
    """Return the attributes that every band in the targets' units starts from."""
    recipe = fitted.recipe
    if len(recipe.properties) == 1:
        long_name = f"{recipe.properties[0]}: {long_name}"
    attrs = {"long_name": long_name, "summable": "no"}
    if len(set(recipe.units)) == 1:
        attrs["units"] = recipe.units[0]
    return attrs


def calibration_attributes(numbers_by_target: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return calibration numbers as attributes. Those of several targets can differ in length, so they are JSON."""
    if len(numbers_by_target) == 1:
        return numbers_by_target[0]
    return {BY_TARGET_ATTRIBUTE: json.dumps(numbers_by_target)}
