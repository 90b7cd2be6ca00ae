"""Choosing the rows at which a model is explained, and making sure that the samples are its own."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn

import numpy as np
import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import join_names, require_choice
from xsoilcnn.ensemble.calibration import rows_of
from xsoilcnn.ensemble.fitted_model import FittedModel, SeedEnsemble
from xsoilcnn.explain.data import ExplainData, FoldData
from xsoilcnn.explain.variables import Variables
from xsoilcnn.samples.dataset import Samples
from xsoilcnn.samples.patch_source import InMemoryPatches

Rows = Literal["test", "folds", "training"]

ROWS = {
    "test": "test rows, by the final model",
    "folds": "validation rows, each by its fold's model",
    "training": "training rows, by the final model",
}
# Relative, and above what another processor or batch size does to float32.
TOLERANCE = 1e-4


class Assignment(NamedTuple):
    """A committee, the stored `lines` that it is explained at, and `train`: positions in `FittedModel.training`."""

    committee: SeedEnsemble
    lines: pd.DataFrame
    train: np.ndarray


def choose_rows(ensemble: FittedModel, rows: Rows | None, target: str, needs_held_out: bool) -> Rows:
    """`rows`, if the model has them; by default the first that it has of the test set, the folds and training."""
    has: dict[Rows, bool] = {
        "test": len(rows_of(ensemble.reserved, target, "test")) > 1,
        "folds": bool(ensemble.primary_cv.fold_models),
        "training": not needs_held_out,
    }
    if rows is None:
        rows = next((name for name, present in has.items() if present), "folds")
    require_choice("rows", rows, ROWS)
    if has[rows]:
        return rows
    lack = {
        "test": f"The model has no test rows with a value of {target!r}.",
        "folds": "The model kept no fold models.",
        "training": "A score on the training rows would reward overfitting.",
    }
    usable = [name for name, present in has.items() if present]
    remedy = "a design with a test_frac, or with 2 to 20 folds and without cv_plus=False"
    raise ValueError(f"{lack[rows]} " + (f"Use rows={usable[0]!r}." if usable else f"Train it on {remedy}."))


def assign(
    ensemble: FittedModel, rows: Rows, target: str, most_rows: int | None, most_training: int | None, seed: int
) -> list[Assignment]:
    """Draw at most `most_rows` lines in all, and for each committee at most `most_training` of its training rows."""
    rng, training = np.random.default_rng(seed), ensemble.training
    if rows == "training":
        lines = ensemble.at_training_rows(target)
    else:
        lines = rows_of(ensemble.predictions, target, "test" if rows == "test" else "cv")
    lines = lines.iloc[np.sort(rng.permutation(len(lines))[:most_rows])]
    # All folds draw in one order, so that they share most of the rows that must be loaded.
    order = np.arange(len(training)) if most_training is None else rng.permutation(len(training))
    if rows != "folds":
        return [Assignment(ensemble.final, lines, order[:most_training])]
    folds = enumerate(zip(ensemble.primary_cv.fold_models, ensemble.primary_cv.dissimilarity.folds, strict=True))
    return [
        Assignment(committee, lines[lines.fold == fold], order[np.isin(order, train)][:most_training])
        for fold, (committee, (train, _)) in folds
        if (lines.fold == fold).any()
    ]


def load_explain_data(
    ensemble: FittedModel,
    dataset: xr.Dataset | None,
    assignments: Sequence[Assignment],
    variables: Variables,
    target: str,
) -> tuple[ExplainData, np.ndarray]:
    """Read the patches that `assignments` need, and no others. Also return their positions in `dataset`."""
    if dataset is None:
        raise ValueError(
            "A saved model does not hold its patches. Pass samples=, made by the same cube.dsm.prepare(...) or "
            f"xs.from_table(...) as for training, with windows={ensemble.recipe.windows}."
        )
    whole, training = Samples(dataset), ensemble.training
    ensemble.require_resolution(whole.recipe.resolution, "The samples have")
    lines = pd.concat(assignment.lines for assignment in assignments)
    trained = training.iloc[np.unique(np.concatenate([assignment.train for assignment in assignments]))]
    ids, present = pd.Index([*lines.index, *trained["sample"]]).unique(), pd.Index(whole.ids)
    if not present.is_unique:
        refuse("their labels repeat")
    if (absent := ~ids.isin(present)).any():
        refuse(f"they lack the samples {join_names(ids[absent].tolist(), 5)}")
    positions = present.get_indexer(ids)
    samples = Samples(dataset.isel(sample=positions))
    observed = np.column_stack([samples.column(name) for name in ensemble.recipe.targets]).astype(np.float64)
    coordinates, t = np.column_stack([samples.x, samples.y]), ensemble.recipe.targets.index(target)
    in_training = pd.Index(training["sample"]).get_indexer(ids)
    for known, at in [(lines, ids.get_indexer(lines.index)), (trained, ids.get_indexer(trained["sample"]))]:
        if not np.allclose(coordinates[at], known[["x", "y"]].to_numpy(float), rtol=1e-9, atol=1e-9):
            refuse("their points lie elsewhere")
    if not np.allclose(observed[: len(lines), t], lines.observed, rtol=1e-6, atol=0, equal_nan=True):
        refuse(f"they have other values of {target!r}")

    ends = np.cumsum([len(assignment.lines) for assignment in assignments])
    parts = tuple(
        FoldData(committee, np.arange(end - len(own), end), ids.get_indexer(training["sample"].iloc[train]))
        for (committee, own, train), end in zip(assignments, ends, strict=True)
    )
    source = InMemoryPatches(samples.patches(ensemble.recipe.predictors, ensemble.final.window))
    groups = training.group.to_numpy()[in_training]
    study = ExplainData(
        source, samples.places, observed, groups, parts, variables, ensemble.transform, t, ensemble.recipe.on_sphere
    )
    _require_same_centres(ensemble, study.centres[in_training >= 0], in_training[in_training >= 0])
    return study, positions


def deviation(study: ExplainData, native: np.ndarray, stored: np.ndarray) -> float:
    """The largest difference of predictions on the modelled scale, relative to their size or their spread."""
    new, old = study.transform.forward(native), study.transform.forward(stored)
    return float(np.max(np.abs(new - old) / np.maximum(np.abs(old), old.std() or 1.0)))


def refuse(finding: str) -> NoReturn:
    raise ValueError(
        f"These are not the samples that the model was trained on: {finding}. Prepare them as for training, from "
        "the same points and layers. To explain predictions elsewhere, use cube.dsm.explain(model)."
    )


def _require_same_centres(ensemble: FittedModel, centres: np.ndarray, rows: np.ndarray) -> None:
    encoding, reference = ensemble.final.encoding, ensemble.primary_cv.dissimilarity.reference
    same = np.isclose(encoding.encode_table(centres), reference[rows], TOLERANCE, TOLERANCE).all(axis=0)
    if not same.all():
        refuse(f"they have other values of {join_names(encoding.predictors_behind(~same))}")
