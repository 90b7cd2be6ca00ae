"""Saving and loading a fitted model, and the digests by which a map names the model that made it.

A saved model is a folder of JSON, safetensors, Parquet and skops files, none of which can carry code, with a manifest
of their checksums. docs/files.md describes it.
"""

import hashlib
import io
import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
import xarray as xr

from xsoilcnn._core.formats import MODEL_ATTRIBUTE, damage_error, digest, dump_record, load_record, reporting_damage
from xsoilcnn._core.storage import Location
from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.ensemble.fitted_model import CVResult, FittedModel, ReservedCells, SeedEnsemble
from xsoilcnn.learners.foreign_estimators import dump_estimators, load_estimators
from xsoilcnn.learners.protocol import Learner, Member
from xsoilcnn.learners.registry import family_class
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.uncertainty.predictive import PredictiveDistribution

MANIFEST_FILE = "manifest.json"
SETTINGS_FILE = "model.json"
ARRAYS_FILE = "arrays.safetensors"
ESTIMATORS_FILE = "estimators.skops"
TABLES = ("out_of_fold", "reserved", "training", "dropped")
REQUIRED_FILES = (SETTINGS_FILE, ARRAYS_FILE, *(f"{name}.parquet" for name in TABLES))
# On disk, each name starts with eight digits of the file's checksum.
STORED_NAME = re.compile(rf"[0-9a-f]{{8}}-({'|'.join(map(re.escape, [*REQUIRED_FILES, ESTIMATORS_FILE]))})")

# The columns of held-out rows that calibrate a map's bands.
CALIBRATION_COLUMNS = ["observed", "predicted", "fold", "group", "di"]
FINGERPRINT_DIGITS = 16


def save_fitted_model(fitted: FittedModel, folder: Location, overwrite: bool) -> None:
    """Write a model to a folder that is empty or, with `overwrite`, holds only another model."""
    existing = folder.names()
    if not all(name == MANIFEST_FILE or STORED_NAME.fullmatch(name) for name in existing):
        raise FileExistsError(f"{folder} holds something other than a model. Save to a new folder.")
    if MANIFEST_FILE in existing and not overwrite:
        raise FileExistsError(f"{folder} already holds a model. Pass overwrite=True to replace it.")
    files = _serialise(fitted)
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    # Files are named by their content and the manifest comes last, so a failure leaves an earlier model whole.
    stored = {_stored_name(name, checksums[name]): content for name, content in files.items()}
    stored[MANIFEST_FILE] = dump_record("model", {"sha256": checksums}, indent=1).encode()
    for name, content in stored.items():
        (folder / name).write(content)
    for name in set(existing) - set(stored):
        (folder / name).remove()


def load_fitted_model(folder: Location, trusted: Collection[str]) -> FittedModel:
    """Read a saved model and check every file. `trusted` names the foreign types that its estimators may hold."""
    content = (folder / MANIFEST_FILE).read()
    if content is None:
        raise FileNotFoundError(
            f"No model at {folder}: it has no {MANIFEST_FILE}. Give the folder that model.save wrote."
        )
    manifest = load_record("model", content, f"{MANIFEST_FILE} of the model at {folder}")
    with reporting_damage(f"Part of the model at {folder}"):
        checksums = manifest["sha256"]
        names = list(REQUIRED_FILES)
        if ESTIMATORS_FILE in checksums:
            names.append(ESTIMATORS_FILE)
        files = {name: _read_checked(folder, name, checksums[name]) for name in names}
        return _deserialise(files, trusted)


def _stored_name(name: str, checksum: str) -> str:
    return f"{checksum[:8]}-{name}"


def _read_checked(folder: Location, name: str, checksum: str) -> bytes:
    """Read one file of a model, refusing it if it is missing or differs from its checksum."""
    stored_name = _stored_name(name, checksum)
    # The checksum comes from a file, so it must not be able to lead out of the folder.
    content = (folder / stored_name).read() if STORED_NAME.fullmatch(stored_name) else None
    if content is None or hashlib.sha256(content).hexdigest() != checksum:
        raise damage_error(f"{stored_name} of the model at {folder}")
    return content


@dataclass
class _Binaries:
    """What JSON cannot hold, by the label of its owner, such as "final.seed0"."""

    arrays: defaultdict[str, dict[str, np.ndarray]] = field(default_factory=lambda: defaultdict(dict))
    estimators: dict[str, Any] = field(default_factory=dict)


def _serialise(fitted: FittedModel) -> dict[str, bytes]:
    """Convert a model to the contents of its files, by name."""
    learner = fitted.final.learner
    dissimilarity = fitted.primary_cv.dissimilarity
    binaries = _Binaries()
    binaries.arrays["di"] = {"reference": dissimilarity.reference, "weights": dissimilarity.weights}
    n_rows = len(dissimilarity.reference)
    settings = {
        "recipe": json.loads(fitted.recipe.to_json()),
        "family": learner.family,
        "parameters": learner.stored_parameters(),
        "selection": fitted.selection,
        "mean_distance": dissimilarity.mean_distance,
        "final": _dump_ensemble(fitted.final, "final", binaries),
        "sources": {name: _dump_cv(cv, f"source.{name}", n_rows, binaries) for name, cv in fitted.sources.items()},
        "distributions": list(fitted.distributions),
    }
    if fitted.reserved_cells is not None:
        binaries.arrays["reserved"] = fitted.reserved_cells._asdict()
    for name, distributions in fitted.distributions.items():
        for target, distribution in enumerate(distributions):
            binaries.arrays[f"distribution.{name}.target{target}"] = distribution.to_arrays()
    has_estimators = bool(binaries.estimators) or learner.has_estimators
    if has_estimators:
        settings["scikit-learn"] = version("scikit-learn")

    files = {SETTINGS_FILE: json.dumps(settings, indent=1).encode(), ARRAYS_FILE: _dump_arrays(binaries.arrays)}
    if has_estimators:
        files[ESTIMATORS_FILE] = dump_estimators(binaries.estimators | {"unfitted": learner.stored_estimators()})
    tables = {
        "out_of_fold": pd.concat(cv.rows.assign(source=name) for name, cv in fitted.sources.items()),
        "reserved": fitted.reserved,
        "training": fitted.training,
        "dropped": fitted.dropped,
    }
    return files | {f"{name}.parquet": table.to_parquet() for name, table in tables.items()}


def _deserialise(files: Mapping[str, bytes], trusted: Collection[str]) -> FittedModel:
    """Rebuild a model from the contents of its files."""
    settings = json.loads(files[SETTINGS_FILE])
    tables = {name: pd.read_parquet(io.BytesIO(files[f"{name}.parquet"])) for name in TABLES}
    binaries = _Binaries(_load_arrays(files[ARRAYS_FILE]))
    if ESTIMATORS_FILE in files:
        binaries.estimators = load_estimators(files[ESTIMATORS_FILE], trusted, settings["scikit-learn"])
    learner = family_class(settings["family"]).from_stored(settings["parameters"], binaries.estimators.get("unfitted"))
    final = _load_ensemble(settings["final"], "final", learner, binaries)

    # All cross-validations share the reference rows, and each has its own folds and training DI.
    reference = binaries.arrays["di"]["reference"]
    # Before format version 3, all predictors had the same weight.
    weights = binaries.arrays["di"].get("weights", np.ones(len(final.encoding.predictors)))
    shared = Dissimilarity(final.encoding.unclipped(), reference, weights, (), settings["mean_distance"], np.empty(0))
    out_of_fold = tables["out_of_fold"]
    sources = {}
    for name, record in settings["sources"].items():
        rows = out_of_fold[out_of_fold.source == name].drop(columns="source")
        sources[name] = _load_cv(record, f"source.{name}", rows, shared, learner, binaries)

    recipe = Recipe.from_json(json.dumps(settings["recipe"]), "The model's recipe")
    # Formats 1 and 2 have neither the list of distributions nor their arrays.
    has_distributions = any(name.startswith("distribution.") for name in binaries.arrays)
    distribution_names = settings["distributions"] if has_distributions else ()
    return FittedModel(
        recipe=recipe,
        final=final,
        sources=sources,
        reserved=tables["reserved"],
        training=tables["training"],
        dropped=tables["dropped"],
        selection=settings["selection"],
        reserved_cells=ReservedCells(**binaries.arrays["reserved"]) if "reserved" in binaries.arrays else None,
        distributions={name: _load_distributions(name, recipe, final, binaries) for name in distribution_names},
    )


def _load_distributions(
    name: str, recipe: Recipe, final: SeedEnsemble, binaries: _Binaries
) -> tuple[PredictiveDistribution, ...]:
    """Rebuild each target's predictive distribution, for the source `name`."""
    distributions = []
    n_channels = len(final.encoding.channels)
    for target, clamp in enumerate(final.clamps):
        arrays = binaries.arrays[f"distribution.{name}.target{target}"]
        distributions.append(PredictiveDistribution.from_arrays(arrays, recipe.target_set[target], clamp, n_channels))
    return tuple(distributions)


def _dump_ensemble(ensemble: SeedEnsemble, label: str, binaries: _Binaries) -> dict[str, Any]:
    """Return an ensemble's JSON record, and add its members' arrays and estimators to `binaries`."""
    for member in ensemble.members:
        owner = f"{label}.seed{member.seed}"
        binaries.arrays[owner] = member.arrays
        if member.estimators:
            binaries.estimators[owner] = list(member.estimators)
    return {
        "encoding": ensemble.encoding.to_dict(),
        "members": [{"seed": member.seed, "info": member.info} for member in ensemble.members],
        "clamps": ensemble.clamps,
    }


def _load_ensemble(record: Mapping[str, Any], label: str, learner: Learner, binaries: _Binaries) -> SeedEnsemble:
    """Rebuild the ensemble that `_dump_ensemble` stored."""
    members = []
    for member in record["members"]:
        owner = f"{label}.seed{member['seed']}"
        estimators = tuple(binaries.estimators.get(owner, ()))
        members.append(Member(member["seed"], binaries.arrays[owner], member["info"], estimators))
    clamps = tuple(tuple(clamp) for clamp in record["clamps"])
    return SeedEnsemble(learner, Encoding.from_dict(record["encoding"]), tuple(members), clamps)


def _dump_cv(cv: CVResult, label: str, n_rows: int, binaries: _Binaries) -> dict[str, Any]:
    """Return a cross-validation's JSON record, and add its arrays and fold models to `binaries`."""
    # Each fold is two masks of the training rows, stored as bits.
    masks = np.zeros((len(cv.dissimilarity.folds), 2, n_rows), bool)
    for fold, (train, validation) in enumerate(cv.dissimilarity.folds):
        masks[fold, 0, train] = True
        masks[fold, 1, validation] = True
    binaries.arrays[label] = {
        "folds": np.packbits(masks, axis=-1),
        "train_di": cv.dissimilarity.train_di,
        "reserved_by_fold": cv.reserved_by_fold,
    }
    fold_models = [
        _dump_ensemble(ensemble, f"{label}.fold{fold}", binaries) for fold, ensemble in enumerate(cv.fold_models)
    ]
    return {"design": cv.design, "fold_models": fold_models}


def _load_cv(
    record: Mapping[str, Any],
    label: str,
    rows: pd.DataFrame,
    shared: Dissimilarity,
    learner: Learner,
    binaries: _Binaries,
) -> CVResult:
    """Rebuild the cross-validation that `_dump_cv` stored, from its out-of-fold `rows` and the `shared` reference."""
    arrays = binaries.arrays[label]
    masks = np.unpackbits(arrays["folds"], axis=-1, count=len(shared.reference))
    folds = tuple((np.flatnonzero(train), np.flatnonzero(validation)) for train, validation in masks)
    dissimilarity = replace(shared, folds=folds, train_di=arrays["train_di"])
    fold_models = tuple(
        _load_ensemble(fold_record, f"{label}.fold{fold}", learner, binaries)
        for fold, fold_record in enumerate(record["fold_models"])
    )
    return CVResult(record["design"], rows, dissimilarity, fold_models, arrays["reserved_by_fold"])


def _dump_arrays(by_owner: Mapping[str, Mapping[str, np.ndarray]]) -> bytes:
    """Write arrays as safetensors, under keys of the form "owner/name"."""
    flat = {}
    for owner, arrays in by_owner.items():
        for name, values in arrays.items():
            flat[f"{owner}/{name}"] = np.asarray(values, order="C")
    return safetensors.numpy.save(flat)


def _load_arrays(content: bytes) -> defaultdict[str, dict[str, np.ndarray]]:
    """Read the arrays that `_dump_arrays` wrote. An owner without any gets an empty dict."""
    by_owner: defaultdict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for key, values in safetensors.numpy.load(content).items():
        owner, _, name = key.partition("/")
        by_owner[owner][name] = values
    return by_owner


def fingerprint(fitted: FittedModel) -> str:
    """Return a short digest of the model's predictions at its own rows, which is quick however large the model is."""
    if fingerprint not in fitted.memo:
        # The test rows leave no trace in a map.
        calibration_rows = fitted.reserved[fitted.reserved.role == "calibration"]
        long_digest = digest(_target_definitions(fitted), *_prediction_tables(fitted, calibration_rows))
        fitted.memo[fingerprint] = long_digest[:FINGERPRINT_DIGITS]
    return fitted.memo[fingerprint]


def full_digest(fitted: FittedModel) -> str:
    """Return a digest of the model's weights and predictions.

    It leaves out the settings, which a release may add to, and any estimators. Both show in the predictions.
    """
    members = fitted.final.members
    seeds = [int(member.seed) for member in members]
    arrays = [member.arrays[name] for member in members for name in sorted(member.arrays)]
    return digest(_target_definitions(fitted), seeds, *arrays, *_prediction_tables(fitted, fitted.reserved))


def require_made_by(fitted: FittedModel, maps: xr.Dataset, band: str) -> None:
    """Refuse a band whose attributes say that another model made it."""
    stated = maps[band].attrs.get(MODEL_ATTRIBUTE, maps.attrs.get(MODEL_ATTRIBUTE))
    if stated is None:
        return
    # A store of format version 1 names its model by the full digest.
    expected = fingerprint(fitted) if len(stated) == FINGERPRINT_DIGITS else full_digest(fitted)
    if stated != expected:
        raise ValueError(
            f"The map's {band} was made by another model, so this one's errors are not the map's. "
            "Pass the model that made it, or map this one."
        )


def _target_definitions(fitted: FittedModel) -> list[object]:
    """Return the JSON values that say what the model's numbers mean."""
    recipe = fitted.recipe
    return [recipe.targets, recipe.units, recipe.scales, recipe.rules, fitted.final.clamps]


def _prediction_tables(fitted: FittedModel, reserved: pd.DataFrame) -> list[np.ndarray]:
    """Return the model's predictions at its training rows, at `reserved`, and in each cross-validation."""
    tables = [fitted.training.filter(regex=r"^(x|y|predicted_\d+)$"), reserved[CALIBRATION_COLUMNS]]
    tables.extend(cv.rows[CALIBRATION_COLUMNS] for cv in fitted.sources.values())
    return [table.to_numpy(np.float64) for table in tables]
