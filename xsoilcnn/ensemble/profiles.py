"""Where a model's training profiles lie, and how far other places are from them."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.learners.kriging import Covariance, Survey, as_places


class NearestProfile(NamedTuple):
    """A search among the places where a target was measured. Distances are in the units of the model's kriging."""

    tree: KDTree
    on_sphere: bool

    def distance(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the distance from each x and y in the model's CRS. It is infinite for a place that is unknown."""
        is_known = np.isfinite(coordinates).all(axis=1)
        distance = np.full(len(coordinates), np.inf)
        distance[is_known], _ = self.tree.query(as_places(coordinates[is_known], self.on_sphere))
        return distance


def training_places(fitted: FittedModel) -> np.ndarray:
    """Return the places, of shape (n_rows, 3), that the model was given for its training rows."""
    columns = ["cell_x", "cell_y"] if "cell_x" in fitted.training else ["x", "y"]
    return as_places(fitted.training[columns].to_numpy(np.float64), fitted.recipe.on_sphere)


def nearest_profile(fitted: FittedModel, target: int) -> NearestProfile:
    """Return the search for the target at this position. Targets that were measured at the same rows share one."""
    is_measured = _is_measured(fitted, target)
    key = (nearest_profile, is_measured.tobytes())
    if key not in fitted.memo:
        places = np.unique(training_places(fitted)[is_measured], axis=0)
        fitted.memo[key] = NearestProfile(KDTree(places), fitted.recipe.on_sphere)
    return fitted.memo[key]


def held_out_distances(fitted: FittedModel, target: int, source: str) -> np.ndarray:
    """Return each training row's distance to the nearest measurement of a target that its fold of `source` learned."""
    is_measured = _is_measured(fitted, target)
    key = (held_out_distances, source, is_measured.tobytes())
    if key not in fitted.memo:
        places = training_places(fitted)
        distances = np.zeros(len(places))
        for train, validation in fitted.sources[source].dissimilarity.folds:
            profiles = np.unique(places[train[is_measured[train]]], axis=0)
            if len(profiles):
                distances[validation], _ = KDTree(profiles).query(places[validation])
        fitted.memo[key] = distances
    return fitted.memo[key]


def kriging_covariance(fitted: FittedModel, target: int) -> Covariance | None:
    """Return the covariance with which the model kriges a target, or None if it does not."""
    covariance = fitted.final.learner.kriging_covariance(fitted.final.members, target)
    if covariance is None:
        return None
    # Kriging knows only the mean of a place, from which its dates or repeats still differ.
    return covariance._replace(nugget=covariance.nugget + _variance_within_places(fitted, target))


def _variance_within_places(fitted: FittedModel, target: int) -> float:
    is_measured = _is_measured(fitted, target)
    native = fitted.training[[f"observed_{target}", f"predicted_{target}"]].to_numpy(np.float64)[is_measured]
    residuals = np.diff(fitted.target_set[target].forward(native))
    survey = Survey(training_places(fitted)[is_measured])
    deviations = residuals - survey.place_means(residuals)[survey.place_of_row]
    return float(np.square(deviations).mean())


def _is_measured(fitted: FittedModel, target: int) -> np.ndarray:
    return fitted.training[f"observed_{target}"].notna().to_numpy()
