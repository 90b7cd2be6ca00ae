"""An ensemble as JSON, safetensors, Parquet and skops, none of which can carry code."""

import io
import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.learners.families import family_named
from xsoilcnn.learners.protocol import Learner, Member
from xsoilcnn.learners.tabular.regressor import Regressor
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.training.ensemble import Committee, Ensemble, Source
from xsoilcnn.training.estimators import dump_estimators, load_estimators
from xsoilcnn.uncertainty.dissimilarity import Dissimilarity

SETTINGS, ARRAYS, ESTIMATORS = "model.json", "arrays.safetensors", "estimators.skops"
TABLES = ("out_of_fold", "reserved", "training", "dropped")
REQUIRED = (SETTINGS, ARRAYS, *(f"{name}.parquet" for name in TABLES))


def serialise(ensemble: Ensemble) -> dict[str, bytes]:
    learner, reference = ensemble.final.learner, ensemble.own.dissimilarity.reference
    arrays: dict[str, dict[str, np.ndarray]] = {"di": {"reference": reference}}
    estimators: dict[str, Any] = {}

    def committee(own: Committee, label: str) -> dict[str, Any]:
        for member in own.members:
            arrays[f"{label}.seed{member.seed}"] = member.arrays
            estimators.update({f"{label}.seed{member.seed}": list(member.estimators)} if member.estimators else {})
        members = [{"seed": member.seed, "info": member.info} for member in own.members]
        return {"encoding": own.encoding.to_dict(), "members": members, "clamps": own.clamps}

    def source(own: Source, name: str) -> dict[str, Any]:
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
        "parameters": learner.own_parameters() if isinstance(learner, Regressor) else learner.parameters(),
        "selection": ensemble.selection,
        "mean_distance": ensemble.own.dissimilarity.mean_distance,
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


def deserialise(files: Mapping[str, bytes], trusted: Collection[str]) -> Ensemble:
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

    def committee(stored: Mapping[str, Any], label: str) -> Committee:
        labelled = [(f"{label}.seed{member['seed']}", member) for member in stored["members"]]
        members = tuple(
            Member(m["seed"], arrays[own], m["info"], tuple(estimators.get(own, ()))) for own, m in labelled
        )
        return Committee(learner, Encoding.from_dict(stored["encoding"]), members, tuple(map(tuple, stored["clamps"])))

    final, reference = committee(settings["final"], "final"), arrays["di"]["reference"]
    weights = np.ones(len(final.encoding.predictors))
    shared = Dissimilarity(final.encoding.unclipped(), reference, weights, (), settings["mean_distance"], np.empty(0))

    def source(stored: Mapping[str, Any], name: str) -> Source:
        own = arrays[f"source.{name}"]
        roles = np.unpackbits(own["folds"], axis=-1, count=len(reference))
        folds = tuple((np.flatnonzero(train), np.flatnonzero(validation)) for train, validation in roles)
        return Source(
            stored["design"],
            out_of_fold[out_of_fold.source == name].drop(columns="source"),
            replace(shared, folds=folds, train_di=own["train_di"]),
            tuple(committee(one, f"source.{name}.fold{fold}") for fold, one in enumerate(stored["fold_models"])),
            own["reserved_by_fold"],
        )

    sources = {name: source(stored, name) for name, stored in settings["sources"].items()}
    recipe = Recipe.from_json(json.dumps(settings["recipe"]), "The model's recipe")
    return Ensemble(recipe, final, sources, reserved, training, dropped, settings["selection"])
