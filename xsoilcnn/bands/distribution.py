"""The predictive distribution at a set of cells, which bands are read from.

Nothing is computed until a band asks for it, and nothing is computed twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xsoilcnn.applicability.assessment import Assessment
from xsoilcnn.ensemble.calibration import MeanEstimator
from xsoilcnn.ensemble.fitted_model import SeedEnsemble
from xsoilcnn.ensemble.profiles import NearestProfile
from xsoilcnn.targets.kinds import TargetSet
from xsoilcnn.targets.seed_statistics import SeedStatistics
from xsoilcnn.uncertainty.conformal import Interval
from xsoilcnn.uncertainty.predictive import CellDistributions, PredictiveDistribution
from xsoilcnn.uncertainty.spread import Conditions

# Runs an ensemble on the cells, and returns its outputs, of shape (n_seeds, n_cells, n_outputs).
Predict = Callable[[SeedEnsemble], np.ndarray]


@dataclass(frozen=True)
class TargetErrors:
    """All that gives the distribution of the target at one position, at any cell.

    Attributes
    ----------
    distribution
        What held-out rows tell of its errors.
    profiles
        Where it was measured.
    reads_predictors
        Whether the spread was fitted on the predictors.
    """

    target: int
    distribution: PredictiveDistribution
    profiles: NearestProfile
    reads_predictors: bool


class Distribution:
    """What is known of the valid cells of a tile, or of samples, whatever the kind of target.

    A subclass adds what its kind of target can be asked. Results have shape (n_cells,) unless they say otherwise.

    Parameters
    ----------
    target_set, final
        The model's targets and its final ensemble. They are empty and None if only the AOA is mapped.
    predict
        The function that runs an ensemble on the cells.
    assess
        The function that compares the cells with the training rows.
    encode, locate
        The functions that return the cells' encoded predictors, and their x and y in the model's CRS.
    """

    def __init__(
        self,
        target_set: TargetSet,
        final: SeedEnsemble | None,
        predict: Predict,
        assess: Callable[[], Assessment],
        encode: Callable[[], np.ndarray],
        locate: Callable[[], np.ndarray],
    ) -> None:
        self._target_set = target_set
        self._final = final
        self._predict = predict
        self._assess = assess
        self._encode = encode
        self._locate = locate
        self._distances: dict[NearestProfile, np.ndarray] = {}
        self._cells: dict[TargetErrors, CellDistributions] = {}
        self._outputs: dict[SeedEnsemble, np.ndarray] = {}
        self._statistics: dict[SeedEnsemble, list[SeedStatistics]] = {}

    @cached_property
    def assessment(self) -> Assessment:
        """The cells' dissimilarity index and related measures."""
        return self._assess()

    def outputs(self, ensemble: SeedEnsemble) -> np.ndarray:
        """Return the outputs of `ensemble` as they are, of shape (n_seeds, n_cells, n_outputs)."""
        if ensemble not in self._outputs:
            self._outputs[ensemble] = self._predict(ensemble)
        return self._outputs[ensemble]

    def seed_statistics(self, target: int, ensemble: SeedEnsemble | None = None) -> SeedStatistics:
        """Return a target's native statistics over the seeds of `ensemble`, by default the final one."""
        ensemble = ensemble or self._final
        assert ensemble is not None
        if ensemble not in self._statistics:
            # The outputs are not kept, since CV+ would hold those of up to 20 ensembles.
            self._statistics[ensemble] = self._target_set.decode(self._predict(ensemble), ensemble.clamps)
        return self._statistics[ensemble][target]


class NumericDistribution(Distribution):
    """The distribution of continuous targets and of the parts of compositions, in native units.

    The seeds give its median. Their spread is far narrower than the error, so everything else comes from held-out
    residuals: each method takes a calibration from `xsoilcnn.ensemble`.
    """

    def median(self, target: int, ensemble: SeedEnsemble | None = None) -> np.ndarray:
        """Return the median over the seeds of `ensemble`, by default the final one."""
        return self.seed_statistics(target, ensemble)["median"]

    def cells(self, errors: TargetErrors) -> CellDistributions:
        """Return a target's calibrated distribution at each cell."""
        if errors not in self._cells:
            predicted = errors.distribution.transform.forward(self.median(errors.target))
            channels = self._encode() if errors.reads_predictors else np.empty((len(predicted), 0), np.float32)
            conditions = Conditions(predicted, channels, self.assessment.di, self._distance(errors.profiles))
            self._cells[errors] = errors.distribution.at(conditions)
        return self._cells[errors]

    def _distance(self, profiles: NearestProfile) -> np.ndarray:
        if profiles not in self._distances:
            self._distances[profiles] = profiles.distance(self._locate())
        return self._distances[profiles]

    def mean(self, estimator: MeanEstimator) -> np.ndarray:
        """Return the mean of the target that `estimator` was calibrated for."""
        medians = [self.median(target) for target in estimator.inputs]
        return estimator.from_medians(*medians)

    def interval_bound(
        self, target: int, interval: Interval, side: int, fold_models: Sequence[SeedEnsemble] = ()
    ) -> np.ndarray:
        """Return the lower (`side` −1) or the upper (1) bound of an interval. With `fold_models`, it is that of CV+.

        The two bounds are calibrated together, so neither is a calibrated quantile.
        """
        di = self.assessment.di if interval.settings.width == "level_di" else None
        fold_medians = [self.median(target, ensemble) for ensemble in fold_models]
        return interval.bound(side, self.median(target), di, fold_medians or None)


# By the name that `TargetKind.distribution` gives.
DISTRIBUTIONS: dict[str, type[Distribution]] = {"numeric": NumericDistribution}
