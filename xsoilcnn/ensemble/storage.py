"""A fitted model as JSON, safetensors, Parquet and skops, none of which can carry code; and its digests."""

import hashlib
import io
import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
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
from xsoilcnn.ensemble.fitted_model import CVResult, FittedModel, SeedEnsemble
from xsoilcnn.learners.foreign_estimators import dump_estimators, load_estimators
from xsoilcnn.learners.protocol import Learner, Member
from xsoilcnn.learners.registry import family_named
from xsoilcnn.learners.regressor import Regressor
from xsoilcnn.samples.recipe import Recipe

SETTINGS, ARRAYS, ESTIMATORS = "model.json", "arrays.safetensors", "estimators.skops"
TABLES = ("out_of_fold", "reserved", "training", "dropped")
REQUIRED = (SETTINGS, ARRAYS, *(f"{name}.parquet" for name in TABLES))


def serialise(ensemble: FittedModel) -> dict[str, bytes]:
    learner, reference = ensemble.final.learner, ensemble.primary_cv.dissimilarity.reference
    arrays: dict[str, dict[str, np.ndarray]] = {"di": {"reference": reference}}
    estimators: dict[str, Any] = {}

    def committee(own: SeedEnsemble, label: str) -> dict[str, Any]:
        for member in own.members:
            arrays[f"{label}.seed{member.seed}"] = member.arrays
            estimators.update({f"{label}.seed{member.seed}": list(member.estimators)} if member.estimators else {})
        members = [{"seed": member.seed, "info": member.info} for member in own.members]
        return {"encoding": own.encoding.to_dict(), "members": members, "clamps": own.clamps}

    def source(own: CVResult, name: str) -> dict[str, Any]:
        roles = np.zeros((len(own.dissimilarity.folds), 2, len(reference)), bool)
        for marks, (train, validation) in zip(roles, own.dissimilarity.folds, strict=True):
            marks[0, train] = marks[1, validation] = True
        arrays[f"source.{name}"] = {
            "folds": np.packbits(roles, axis=-1),
            "train_di": own.dissimilarity.train_di,
            "reserved_by_fold": own.reserved_by_fold,
        }
        folds = [committee(one, f"source.{name}.fold{fold}") for fold, one in enumerate(own.fold_models)]
        return {"design": own.design, "fold_models": folds}

    settings = {
        "recipe": json.loads(ensemble.recipe.to_json()),
        "family": learner.family,
        "parameters": learner.stored_parameters(),
        "selection": ensemble.selection,
        "mean_distance": ensemble.primary_cv.dissimilarity.mean_distance,
        "final": committee(ensemble.final, "final"),
        "sources": {name: source(own, name) for name, own in ensemble.sources.items()},
    }
    settings |= {"scikit-learn": version("scikit-learn")} if estimators else {}
    out_of_fold = pd.concat(own.rows.assign(source=name) for name, own in ensemble.sources.items())
    tables = dict(zip(TABLES, [out_of_fold, ensemble.reserved, ensemble.training, ensemble.dropped], strict=True))
    flat = {f"{owner}/{key}": np.asarray(a, order="C") for owner, own in arrays.items() for key, a in own.items()}
    files = {SETTINGS: json.dumps(settings, indent=1).encode(), ARRAYS: safetensors.numpy.save(flat)}
    if estimators:
        files[ESTIMATORS] = dump_estimators(estimators | {"unfitted": getattr(learner, "estimator", None)})
    return files | {f"{name}.parquet": table.to_parquet() for name, table in tables.items()}


def deserialise(files: Mapping[str, bytes], trusted: Collection[str]) -> FittedModel:
    settings = json.loads(files[SETTINGS])
    out_of_fold, reserved, training, dropped = (
        pd.read_parquet(io.BytesIO(files[f"{name}.parquet"])) for name in TABLES
    )
    arrays: defaultdict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for key, values in safetensors.numpy.load(files[ARRAYS]).items():
        owner, _, name = key.partition("/")
        arrays[owner][name] = values
    estimators = load_estimators(files[ESTIMATORS], trusted, settings["scikit-learn"]) if ESTIMATORS in files else {}
    if settings["family"] == Regressor.family:
        learner: Learner = Regressor(estimators["unfitted"], **settings["parameters"])
    else:
        learner = family_named(settings["family"]).from_parameters(settings["parameters"])

    def committee(stored: Mapping[str, Any], label: str) -> SeedEnsemble:
        labelled = [(f"{label}.seed{member['seed']}", member) for member in stored["members"]]
        members = tuple(
            Member(m["seed"], arrays[own], m["info"], tuple(estimators.get(own, ()))) for own, m in labelled
        )
        return SeedEnsemble(
            learner, Encoding.from_dict(stored["encoding"]), members, tuple(map(tuple, stored["clamps"]))
        )

    final, reference = committee(settings["final"], "final"), arrays["di"]["reference"]
    weights = np.ones(len(final.encoding.predictors))
    shared = Dissimilarity(final.encoding.unclipped(), reference, weights, (), settings["mean_distance"], np.empty(0))

    def source(stored: Mapping[str, Any], name: str) -> CVResult:
        own = arrays[f"source.{name}"]
        roles = np.unpackbits(own["folds"], axis=-1, count=len(reference))
        folds = tuple((np.flatnonzero(train), np.flatnonzero(validation)) for train, validation in roles)
        return CVResult(
            stored["design"],
            out_of_fold[out_of_fold.source == name].drop(columns="source"),
            replace(shared, folds=folds, train_di=own["train_di"]),
            tuple(committee(one, f"source.{name}.fold{fold}") for fold, one in enumerate(stored["fold_models"])),
            own["reserved_by_fold"],
        )

    sources = {name: source(stored, name) for name, stored in settings["sources"].items()}
    recipe = Recipe.from_json(json.dumps(settings["recipe"]), "The model's recipe")
    return FittedModel(recipe, final, sources, reserved, training, dropped, settings["selection"])


MANIFEST = "manifest.json"
STORED_NAME = re.compile(rf"[0-9a-f]{{8}}-({'|'.join(map(re.escape, [*REQUIRED, ESTIMATORS]))})")


def save_fitted_model(ensemble: FittedModel, folder: Location, overwrite: bool) -> None:
    present = folder.names()
    if not all(name == MANIFEST or STORED_NAME.fullmatch(name) for name in present):
        raise FileExistsError(f"{folder} holds something other than a model. Save to a new folder.")
    if MANIFEST in present and not overwrite:
        raise FileExistsError(f"{folder} already holds a model. Pass overwrite=True to replace it.")
    files = serialise(ensemble)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    # Files are named by their content and the manifest comes last, so a failure leaves an earlier model whole.
    stored = {_stored_name(name, digests[name]): content for name, content in files.items()}
    stored[MANIFEST] = dump_record("model", {"sha256": digests}, indent=1).encode()
    for name, content in stored.items():
        (folder / name).write(content)
    for name in set(present) - set(stored):
        (folder / name).remove()


def load_fitted_model(folder: Location, trusted: Collection[str]) -> FittedModel:
    if (content := (folder / MANIFEST).read()) is None:
        raise FileNotFoundError(f"No model at {folder}: it has no {MANIFEST}. Give the folder that model.save wrote.")
    manifest, files = load_record("model", content, f"{MANIFEST} of the model at {folder}"), {}
    with reporting_damage(f"Part of the model at {folder}"):
        digests = manifest["sha256"]
        for name in [*REQUIRED, ESTIMATORS] if ESTIMATORS in digests else REQUIRED:
            stored = _stored_name(name, digests[name])
            files[name] = (STORED_NAME.fullmatch(stored) and (folder / stored).read()) or b""
            if hashlib.sha256(files[name]).hexdigest() != digests[name]:
                raise damage_error(f"{stored} of the model at {folder}")
        return deserialise(files, trusted)


def _stored_name(name: str, digest: str) -> str:
    return f"{digest[:8]}-{name}"


CALIBRATING = ["observed", "predicted", "fold", "group", "di"]
FINGERPRINT_DIGITS = 16


def full_digest(ensemble: FittedModel) -> str:
    """It takes numbers and no settings, which a release may add to. Those, like an estimator, show in predictions."""
    final = ensemble.final
    arrays = [values for member in final.members for _, values in sorted(member.arrays.items())]
    return digest(
        _meaning(ensemble),
        [int(member.seed) for member in final.members],
        *arrays,
        *_tables(ensemble, ensemble.reserved),
    )


def fingerprint(ensemble: FittedModel) -> str:
    """A short digest of the model's predictions at its own rows, which is quick however large the model is."""
    if fingerprint not in ensemble.memo:
        # The test rows leave no trace in a map.
        tables = _tables(ensemble, ensemble.reserved[ensemble.reserved.role == "calibration"])
        ensemble.memo[fingerprint] = digest(_meaning(ensemble), *tables)[:FINGERPRINT_DIGITS]
    return ensemble.memo[fingerprint]


def require_made_by(ensemble: FittedModel, maps: xr.Dataset, band: str) -> None:
    """Refuse a band that says that another model made it. A store of format version 1 says so by the full digest."""
    mark = maps[band].attrs.get(MODEL_ATTRIBUTE, maps.attrs.get(MODEL_ATTRIBUTE))
    if mark is None:
        return
    if mark != (fingerprint(ensemble) if len(mark) == FINGERPRINT_DIGITS else full_digest(ensemble)):
        raise ValueError(
            f"The map's {band} was made by another model, so this one's errors are not the map's. "
            "Pass the model that made it, or map this one."
        )


def _meaning(ensemble: FittedModel) -> list[object]:
    recipe = ensemble.recipe
    return [recipe.targets, recipe.units, recipe.scales, recipe.rules, ensemble.final.clamps]


def _tables(ensemble: FittedModel, reserved: pd.DataFrame) -> list[np.ndarray]:
    held_out = [reserved, *(source.rows for source in ensemble.sources.values())]
    tables = [ensemble.training.filter(regex=r"^(x|y|predicted_\d+)$"), *(rows[CALIBRATING] for rows in held_out)]
    return [table.to_numpy(np.float64) for table in tables]
