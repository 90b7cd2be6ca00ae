"""A model on disk: a folder of JSON, safetensors, Parquet and skops, none of which can carry code."""

import hashlib
import io
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from xsoilcnn._checks import require_readable
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.learners.families import family_named
from xsoilcnn.learners.protocol import Learner, Member
from xsoilcnn.learners.tabular.regressor import Regressor
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.training.estimators import dump_estimators, load_estimators
from xsoilcnn.uncertainty.applicability import Dissimilarity

FORMAT_VERSION = 1
MANIFEST, SETTINGS, ARRAYS, PREDICTIONS = (
    "manifest.json",
    "model.json",
    "arrays.safetensors",
    "predictions.parquet",
)
DROPPED, ESTIMATORS = "dropped.parquet", "estimators.skops"
CONTENTS = (SETTINGS, ARRAYS, PREDICTIONS, DROPPED)


def save_ensemble(ensemble: Ensemble, path: str | os.PathLike[str], overwrite: bool) -> None:
    folder = local_path(path).resolve()
    if folder.exists():
        if not folder.is_dir() or not {file.name for file in folder.iterdir()} <= {MANIFEST, ESTIMATORS, *CONTENTS}:
            raise FileExistsError(f"{path} holds something other than a model. Save to a new folder.")
        if any(folder.iterdir()) and not overwrite:
            raise FileExistsError(f"{path} already holds a model. Pass overwrite=True to replace it.")
    files = _serialise(ensemble)
    manifest = {
        "format": "xsoilcnn model",
        "format_version": FORMAT_VERSION,
        "written_by": f"xsoilcnn {version('xsoilcnn')}",
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }
    files[MANIFEST] = json.dumps(manifest, indent=1).encode()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Written beside its place and then renamed, so that a failure leaves no half model.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as scratch:
        fresh, previous = Path(scratch, "new"), Path(scratch, "old")
        fresh.mkdir()
        for name, content in files.items():
            (fresh / name).write_bytes(content)
        try:
            if folder.exists():
                folder.rename(previous)
            fresh.rename(folder)
        finally:
            if previous.exists() and not folder.exists():
                previous.rename(folder)


def load_ensemble(path: str | os.PathLike[str], trusted: Collection[str]) -> Ensemble:
    folder = local_path(path)
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"No model at {path}: it has no {MANIFEST}. Give the folder that model.save wrote.")
    damaged = f"of the model at {path} is missing, cut short or altered. Copy or save the model again."
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        written, digests = int(manifest["format_version"]), dict(manifest["sha256"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{MANIFEST} {damaged}") from None
    require_readable(f"The model at {path}", written, FORMAT_VERSION)
    names = [*CONTENTS, ESTIMATORS] if ESTIMATORS in digests else CONTENTS
    files = {name: (folder / name).read_bytes() if (folder / name).is_file() else b"" for name in names}
    for name, content in files.items():
        if hashlib.sha256(content).hexdigest() != digests.get(name):
            raise ValueError(f"{name} {damaged}")
    return _deserialise(files, trusted)


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise ValueError("Models and runs are kept in local folders. Copy the folder to or from the URL.")
    return Path(path).expanduser()


def _serialise(ensemble: Ensemble) -> dict[str, bytes]:
    dissimilarity, learner, files = ensemble.dissimilarity, ensemble.learner, {}
    if isinstance(learner, Regressor):
        parameters: dict[str, Any] = {"features": learner.features, "windows": learner.windows}
    else:
        parameters = learner.parameters()
    if any(member.estimators for member in ensemble.members):
        fitted = [list(member.estimators) for member in ensemble.members]
        files[ESTIMATORS] = dump_estimators({"unfitted": getattr(learner, "estimator", None), "fitted": fitted})
    settings = {
        "recipe": ensemble.recipe.to_dict(),
        "family": learner.family,
        "parameters": parameters,
        "encoding": ensemble.encoding.to_dict(),
        "members": [{"seed": member.seed, "info": member.info} for member in ensemble.members],
        "clamps": ensemble.clamps,
        "design": ensemble.design,
        "selection": ensemble.selection,
        "dissimilarity": {"mean_distance": dissimilarity.mean_distance, "threshold": dissimilarity.threshold},
    }
    arrays = {"dissimilarity/reference": dissimilarity.reference, "dissimilarity/factors": dissimilarity.factors}
    for member in ensemble.members:
        arrays |= {f"{member.seed}/{name}": values for name, values in member.arrays.items()}
    return files | {
        SETTINGS: json.dumps(settings, indent=1).encode(),
        ARRAYS: safetensors.numpy.save({name: np.asarray(values, order="C") for name, values in arrays.items()}),
        PREDICTIONS: ensemble.predictions.to_parquet(),
        DROPPED: ensemble.dropped.to_parquet(),
    }


def _deserialise(files: dict[str, bytes], trusted: Collection[str]) -> Ensemble:
    settings = json.loads(files[SETTINGS])
    arrays: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for key, values in safetensors.numpy.load(files[ARRAYS]).items():
        owner, _, name = key.partition("/")
        arrays[owner][name] = values
    foreign = load_estimators(files[ESTIMATORS], trusted) if ESTIMATORS in files else None
    members = [
        Member(m["seed"], arrays[str(m["seed"])], m["info"], tuple(foreign["fitted"][index]) if foreign else ())
        for index, m in enumerate(settings["members"])
    ]
    if foreign and settings["family"] == Regressor.family:
        learner: Learner = Regressor(foreign["unfitted"], **settings["parameters"])
    else:
        learner = family_named(settings["family"])(**settings["parameters"])
    return Ensemble(
        Recipe.from_dict(settings["recipe"]),
        learner,
        Encoding.from_dict(settings["encoding"]),
        tuple(members),
        tuple(map(tuple, settings["clamps"])),
        Dissimilarity(**arrays["dissimilarity"], **settings["dissimilarity"]),
        settings["design"],
        pd.read_parquet(io.BytesIO(files[PREDICTIONS])),
        pd.read_parquet(io.BytesIO(files[DROPPED])),
        settings["selection"],
    )
