"""Choosing the rows at which a model is explained, loading them, and checking that they are the model's own."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import join_names, require_choice
from xsoilcnn.ensemble.calibration import select_rows
from xsoilcnn.ensemble.fitted_model import FittedModel, SeedEnsemble
from xsoilcnn.explain.data import ExplainData, FoldData
from xsoilcnn.explain.variables import Variables
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.samples.patch_source import InMemoryPatches

Rows = Literal["test", "folds", "training"]

ROW_DESCRIPTIONS = {
    "test": "test rows, by the final model",
    "folds": "validation rows, each by its fold's model",
    "training": "training rows, by the final model",
}
# Relative, and above what another processor or batch size does to float32.
TOLERANCE = 1e-4


class Assignment(NamedTuple):
    """An ensemble, and the rows to load for it.

    Attributes
    ----------
    predictions
        The model's stored predictions of the rows at which the ensemble is explained, indexed by sample.
    train
        Some or all of its training rows, as positions in `FittedModel.training`.
    """

    ensemble: SeedEnsemble
    predictions: pd.DataFrame
    train: np.ndarray


def choose_rows(fitted: FittedModel, rows: Rows | None, target: str, needs_held_out: bool) -> Rows:
    """Return `rows` if the model has them. For None, return the first that it has of test, folds and training."""
    is_usable: dict[Rows, bool] = {
        "test": len(select_rows(fitted.reserved, target, "test")) > 1,
        "folds": bool(fitted.primary_cv.fold_models),
        "training": not needs_held_out,
    }
    usable = [name for name in is_usable if is_usable[name]]
    if rows is None:
        rows = usable[0] if usable else "folds"
    require_choice("rows", rows, ROW_DESCRIPTIONS)
    if rows in usable:
        return rows

    reasons = {
        "test": f"The model has no test rows with a value of {target!r}.",
        "folds": "The model kept no fold models.",
        "training": "A score on the training rows would reward overfitting.",
    }
    if usable:
        remedy = f"Use rows={usable[0]!r}."
    else:
        remedy = "Train it on a design with a test_frac, or with 2 to 20 folds and without cv_plus=False."
    raise ValueError(f"{reasons[rows]} {remedy}")


def assign_rows(
    fitted: FittedModel, rows: Rows, target: str, max_rows: int | None, max_training_rows: int | None, seed: int
) -> list[Assignment]:
    """Draw up to `max_rows` rows to explain in all, and up to `max_training_rows` training rows for each ensemble."""
    if rows == "training":
        predictions = fitted.training_predictions(target)
    else:
        role = "test" if rows == "test" else "cv"
        predictions = select_rows(fitted.predictions, target, role)
    rng = np.random.default_rng(seed)
    drawn = rng.permutation(len(predictions))[:max_rows]
    predictions = predictions.iloc[np.sort(drawn)]

    # All folds draw in one order, so that they share most of the rows that must be loaded.
    n_training = len(fitted.training)
    order = np.arange(n_training) if max_training_rows is None else rng.permutation(n_training)
    if rows != "folds":
        return [Assignment(fitted.final, predictions, order[:max_training_rows])]

    cv = fitted.primary_cv
    assignments = []
    for fold, (ensemble, (train, _)) in enumerate(zip(cv.fold_models, cv.dissimilarity.folds, strict=True)):
        in_fold = predictions.fold == fold
        if in_fold.any():
            drawn_train = order[np.isin(order, train)][:max_training_rows]
            assignments.append(Assignment(ensemble, predictions[in_fold], drawn_train))
    return assignments


def load_explain_data(
    fitted: FittedModel,
    dataset: xr.Dataset | None,
    assignments: Sequence[Assignment],
    variables: Variables,
    target: str,
) -> tuple[ExplainData, np.ndarray]:
    """Read the patches that `assignments` need, and no others. Also return their positions in `dataset`."""
    recipe = fitted.recipe
    if dataset is None:
        raise ValueError(
            "A saved model does not hold its patches. Pass samples=, made by the same cube.dsm.prepare(...) or "
            f"xs.from_table(...) as for training, with windows={recipe.windows}."
        )
    all_samples = Samples(dataset)
    fitted.recipe.require_resolution(all_samples.recipe.resolution, "The samples have")

    explained = pd.concat(assignment.predictions for assignment in assignments)
    train_positions = np.unique(np.concatenate([assignment.train for assignment in assignments]))
    training = fitted.training.iloc[train_positions]
    ids = pd.Index([*explained.index, *training["sample"]]).unique()
    positions = _find_samples(all_samples, ids)
    samples = Samples(dataset.isel(sample=positions))

    observed = np.column_stack([samples.column(name) for name in recipe.targets]).astype(np.float64)
    target_position = recipe.targets.index(target)
    _require_same_points(samples, ids.get_indexer(explained.index), explained)
    _require_same_points(samples, ids.get_indexer(training["sample"]), training)
    explained_values = observed[: len(explained), target_position]
    if not np.allclose(explained_values, explained.observed, rtol=1e-6, atol=0, equal_nan=True):
        refuse_samples(f"they have other values of {target!r}")

    # This is −1 for a row that the model was not trained on.
    position_in_training = pd.Index(fitted.training["sample"]).get_indexer(ids)
    data = ExplainData(
        InMemoryPatches(samples.patches(recipe.predictors, fitted.final.window)),
        samples.places,
        observed,
        fitted.training.group.to_numpy()[position_in_training],
        _locate_folds(fitted, assignments, ids),
        variables,
        fitted.target_set,
        target_position,
        recipe.on_sphere,
    )
    is_training = position_in_training >= 0
    _require_same_centres(fitted, data.centres[is_training], position_in_training[is_training])
    return data, positions


def largest_deviation(data: ExplainData, predicted: np.ndarray, stored: np.ndarray) -> float:
    """Return the largest difference between two sets of native predictions.

    It is taken on the modelled scale, relative to the stored value or, if that is larger, the stored values' spread.
    """
    predicted = data.transform.forward(predicted)
    stored = data.transform.forward(stored)
    size = np.maximum(np.abs(stored), stored.std() or 1.0)
    return float(np.max(np.abs(predicted - stored) / size))


def refuse_samples(reason: str) -> NoReturn:
    """Raise the error for samples that are not the model's own."""
    raise ValueError(
        f"These are not the samples that the model was trained on: {reason}. Prepare them as for training, from "
        "the same points and layers. To explain predictions elsewhere, use cube.dsm.explain(model)."
    )


def _find_samples(samples: Samples, ids: pd.Index) -> np.ndarray:
    """Return the position of each of `ids` among the samples, which must have each once."""
    available = pd.Index(samples.ids)
    if not available.is_unique:
        refuse_samples("their labels repeat")
    missing = ids[~ids.isin(available)]
    if len(missing):
        refuse_samples(f"they lack the samples {join_names(missing.tolist(), 5)}")
    return available.get_indexer(ids)


def _locate_folds(fitted: FittedModel, assignments: Sequence[Assignment], ids: pd.Index) -> tuple[FoldData, ...]:
    """Convert each assignment's rows to positions in `ids`, which starts with the explained rows in order."""
    folds = []
    start = 0
    for assignment in assignments:
        stop = start + len(assignment.predictions)
        train_ids = fitted.training["sample"].iloc[assignment.train]
        folds.append(FoldData(assignment.ensemble, np.arange(start, stop), ids.get_indexer(train_ids)))
        start = stop
    return tuple(folds)


def _require_same_points(samples: Samples, rows: np.ndarray, stored: pd.DataFrame) -> None:
    """Check that `rows` of the samples lie at the `x` and `y` that the model stored."""
    points = np.column_stack([samples.x, samples.y])[rows]
    if not np.allclose(points, stored[["x", "y"]].to_numpy(float), rtol=1e-9, atol=1e-9):
        refuse_samples("their points lie elsewhere")


def _require_same_centres(fitted: FittedModel, centres: np.ndarray, training_rows: np.ndarray) -> None:
    """Check that raw centre cells encode to what the model stored for these of its training rows."""
    encoding = fitted.final.encoding
    stored = fitted.primary_cv.dissimilarity.reference[training_rows]
    is_same_channel = np.isclose(encoding.encode_table(centres), stored, rtol=TOLERANCE, atol=TOLERANCE).all(axis=0)
    if not is_same_channel.all():
        refuse_samples(f"they have other values of {join_names(encoding.predictor_names_of(~is_same_channel))}")
