"""The kinds of target, and the set of targets that one model predicts.

A `TargetKind` says how its targets become a learner's outputs and come back, and how they are mapped and scored.
To add a kind, subclass it and build it in `TargetSet.kinds`. If its predictions are not numbers on a scale, also add
a distribution to `xsoilcnn.bands.distribution` and its bands to `xsoilcnn.bands.band_kinds`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from xsoilcnn.targets.compositions import from_log_ratios, percent_from_centred, to_centred, to_log_ratios
from xsoilcnn.targets.scales import LOGIT, Clamp, ScaleName, Transform
from xsoilcnn.targets.seed_statistics import SeedStatistics, ensemble_statistics

# The fewest measured rows that a target can be trained on.
MIN_ROWS = 20
# A composition is unusual if its sum differs from the median sum by more than this share.
SUM_TOLERANCE = 0.1

DEFAULT_BANDS = ("ensemble_median", "ensemble_sd", "smeared_mean", "pi90_lower", "pi90_upper", "di", "aoa")
# Names in `xsoilcnn.evaluation.metrics.METRICS`.
REGRESSION_METRICS = ("ccc", "r2", "mae", "nse", "rmse", "rpd", "mqi", "bias", "bias_pct")
# These divide by the observed mean, which says nothing on a log or logit scale.
RELATIVE_METRICS = ("mqi", "bias_pct")


@dataclass(frozen=True)
class TargetKind(ABC):
    """Some of a model's targets, which are encoded and decoded together.

    Attributes
    ----------
    targets
        Their positions among the model's targets.
    """

    targets: tuple[int, ...]

    @property
    def outputs(self) -> tuple[int, ...]:
        """The positions of its outputs among the learner's. By default each target has one, at the same position."""
        return self.targets

    @property
    @abstractmethod
    def distribution(self) -> str:
        """The name of its predictive distribution in `xsoilcnn.bands.distribution.DISTRIBUTIONS`."""

    @property
    @abstractmethod
    def default_bands(self) -> tuple[str, ...]:
        """The bands that a map has unless others are asked for."""

    @abstractmethod
    def metrics(self, scale: ScaleName = None) -> tuple[str, ...]:
        """Return the names of the metrics that apply on `scale`, where None means native units."""

    def normalise(self, observed: np.ndarray) -> tuple[np.ndarray, int]:
        """Bring measurements of shape (n_rows, len(targets)) into the form in which they are stored.

        Also return the number of rows that this changed by so much that the user should hear of it.
        """
        return observed, 0

    @abstractmethod
    def encode(self, observed: np.ndarray) -> np.ndarray:
        """Convert native values of shape (..., len(targets)) to what a learner fits, of shape (..., len(outputs))."""

    @abstractmethod
    def decode(self, outputs: np.ndarray, clamps: Sequence[Clamp]) -> list[SeedStatistics]:
        """Convert a model's outputs to native units, and return the statistics over seeds for each of `targets`.

        `outputs`, of shape (n_seeds, n_rows, n_outputs), and `clamps` are the whole model's, so that nothing is copied.
        """


class NumericKind(TargetKind):
    """Targets that are numbers, and so have a median, a mean, intervals and errors."""

    @property
    def distribution(self) -> str:
        return "numeric"

    @property
    def default_bands(self) -> tuple[str, ...]:
        return DEFAULT_BANDS

    def metrics(self, scale: ScaleName = None) -> tuple[str, ...]:
        if scale is None:
            return REGRESSION_METRICS
        return tuple(name for name in REGRESSION_METRICS if name not in RELATIVE_METRICS)


@dataclass(frozen=True)
class Continuous(NumericKind):
    """One target that is modelled by itself, in native units or on a log scale."""

    transform: Transform

    @property
    def default_bands(self) -> tuple[str, ...]:
        if self.transform.name:
            return DEFAULT_BANDS
        # Without a transform there is no bias for smearing to undo.
        return tuple(name for name in DEFAULT_BANDS if name != "smeared_mean")

    def encode(self, observed: np.ndarray) -> np.ndarray:
        return self.transform.forward(observed)

    def decode(self, outputs: np.ndarray, clamps: Sequence[Clamp]) -> list[SeedStatistics]:
        return [ensemble_statistics(outputs[..., self.outputs[0]], self.transform, clamps[self.targets[0]])]


class Composition(NumericKind):
    """The parts of a whole at one depth, in percent.

    Learners fit their centred log-ratios, one for each part. The errors of a single part are measured on its logit.
    """

    def normalise(self, observed: np.ndarray) -> tuple[np.ndarray, int]:
        """Make each row sum to 100 and free of zeros, or NaN if a part is. Count the rows with an unusual sum."""
        sums = pd.Series(observed.sum(axis=1))
        usual_sum = sums[(observed >= 0).all(axis=1)].median()
        is_unusual = ((sums / usual_sum - 1).abs() > SUM_TOLERANCE).to_numpy()
        # A spline's overshoot below 0 keeps the sum. A code such as -1 does not.
        has_code = is_unusual & (observed < 0).any(axis=1)
        parts = observed.copy(order="K")
        parts[has_code] = np.nan
        percent = from_log_ratios(to_log_ratios(parts))
        return percent, int(np.sum(is_unusual & np.isfinite(percent[:, 0])))

    def encode(self, observed: np.ndarray) -> np.ndarray:
        return to_centred(observed)

    def decode(self, outputs: np.ndarray, clamps: Sequence[Clamp]) -> list[SeedStatistics]:
        percent = percent_from_centred(np.ascontiguousarray(outputs, np.float32), np.array(self.outputs))
        by_part = [ensemble_statistics(part, Transform(), (0, 100)) for part in percent]
        # Each seed's parts sum to 100, and so do their means. Their medians have to be rescaled.
        excess = sum(statistics["median"] for statistics in by_part) / 100
        for statistics in by_part:
            statistics["median"] /= excess
        return by_part


@dataclass(frozen=True)
class TargetSet:
    """All the targets of a model, which can mix kinds. Index it by a target's name or position for its `Transform`.

    Attributes
    ----------
    targets, scales
        The name and the scale of each target. A property's depths follow one another.
    n_depths
        The number of depths that each property has.

    Examples
    --------
    >>> target_set = TargetSet(("soc", "sand", "clay"), ("log", "logit", "logit"))
    >>> target_set.kinds
    (Continuous(targets=(0,), transform=Transform(name='log')), Composition(targets=(1, 2)))
    >>> target_set.encode(np.array([1.0, 80.0, 20.0])).round(2)
    array([ 0.  ,  0.69, -0.69])
    """

    targets: tuple[str, ...] = ()
    scales: tuple[ScaleName, ...] = ()
    n_depths: int = 1

    def __getitem__(self, target: int | str) -> Transform:
        position = self.targets.index(target) if isinstance(target, str) else target
        return Transform(self.scales[position])

    @property
    def kinds(self) -> tuple[TargetKind, ...]:
        """The kinds that the scales imply. The targets on the logit scale make one composition at each depth."""
        kinds: list[TargetKind] = []
        parts = []
        for target, scale in enumerate(self.scales):
            if scale == LOGIT:
                parts.append(target)
            else:
                kinds.append(Continuous((target,), Transform(scale)))
        if parts:
            kinds += [Composition(tuple(parts[depth :: self.n_depths])) for depth in range(self.n_depths)]
        return tuple(kinds)

    def kind_of(self, target: int) -> TargetKind:
        """Return the kind that holds the target at this position."""
        return next(kind for kind in self.kinds if target in kind.targets)

    @property
    def n_outputs(self) -> int:
        """The number of values that a learner predicts for each row."""
        return sum(len(kind.outputs) for kind in self.kinds)

    @property
    def distribution(self) -> str:
        """The name of the predictive distribution. A band covers all targets, so the kinds must share it."""
        (name,) = {kind.distribution for kind in self.kinds}
        return name

    @property
    def default_bands(self) -> tuple[str, ...]:
        """The bands that any kind has by default, in the order of the kind that has most."""
        by_kind = sorted((kind.default_bands for kind in self.kinds), key=len, reverse=True)
        return tuple(dict.fromkeys(name for names in by_kind for name in names))

    @property
    def name(self) -> str | None:
        """The scales in words, or None if all targets are modelled in native units."""
        if not any(self.scales):
            return None
        special_words: dict[ScaleName, str] = {None: "none", LOGIT: "log-ratio"}
        return ", ".join(special_words.get(scale, str(scale)) for scale in dict.fromkeys(self.scales))

    def encode(self, observed: np.ndarray) -> np.ndarray:
        """Convert native values of shape (..., n_targets) to what a learner fits, of shape (..., n_outputs)."""
        encoded = np.empty((*observed.shape[:-1], self.n_outputs))
        for kind in self.kinds:
            encoded[..., list(kind.outputs)] = kind.encode(observed[..., list(kind.targets)])
        return encoded

    def decode(self, outputs: np.ndarray, clamps: Sequence[Clamp]) -> list[SeedStatistics]:
        """Convert outputs of shape (n_seeds, n_rows, n_outputs) to native statistics over seeds, for each target."""
        by_target: dict[int, SeedStatistics] = {}
        for kind in self.kinds:
            by_target.update(zip(kind.targets, kind.decode(outputs, clamps), strict=True))
        return [by_target[target] for target in range(len(self.targets))]

    def modelled_with(self, target: int) -> list[int]:
        """Return the positions of the targets that are modelled together with `target`, itself included."""
        return list(self.kind_of(target).targets)

    @property
    def compositions(self) -> list[list[int]]:
        """The positions of the parts of each composition."""
        return [list(kind.targets) for kind in self.kinds if isinstance(kind, Composition)]
