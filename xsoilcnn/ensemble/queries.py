"""What a fitted model says about the target or the cross-validation that a user names."""

from xsoilcnn._core.checks import require_known
from xsoilcnn.applicability.estimator import Applicability, Weights
from xsoilcnn.ensemble.calibration import cv_named, fit_smearing, smearing_rows
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.uncertainty.smearing import Smearing, SmearingMethod


def resolve_target(fitted: FittedModel, target: str | None) -> str:
    """Check a user's ``target=`` and return it, or the model's first target if none is named."""
    if not target:
        return fitted.recipe.targets[0]
    require_known([target], fitted.recipe.targets, "target")
    return target


def model_smearing(fitted: FittedModel, method: SmearingMethod, target: str, source: str | None) -> Smearing:
    """Fit a `Smearing` to the held-out rows that `source` has for `target`."""
    rows = smearing_rows(fitted, source, target)
    return fit_smearing(fitted, method, rows, target)


def model_applicability(fitted: FittedModel, weights: Weights, source: str | None) -> Applicability:
    """Return an `Applicability` that is fitted to the training rows, with the folds of `source`."""
    estimator = Applicability.of(cv_named(fitted, source).dissimilarity, weights)
    estimator.recipe_ = fitted.recipe
    return estimator
