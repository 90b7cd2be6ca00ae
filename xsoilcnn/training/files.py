"""A model on disk: a folder of JSON, safetensors and Parquet, none of which can carry code."""

import hashlib
import io
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from xsoilcnn._checks import require_readable
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.learners.families import family_named
from xsoilcnn.learners.protocol import Member
from xsoilcnn.samples.recipe import Recipe
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.uncertainty.applicability import Dissimilarity

FORMAT_VERSION = 1
MANIFEST, SETTINGS, ARRAYS, PREDICTIONS = (
    "manifest.json",
    "model.json",
    "arrays.safetensors",
    "predictions.parquet",
)
CONTENTS = (SETTINGS, ARRAYS, PREDICTIONS)


def save_ensemble(ensemble: Ensemble, path: str | os.PathLike[str], overwrite: bool) -> None:
    folder = _local(path).resolve()
    if folder.exists():
        if not folder.is_dir() or not {file.name for file in folder.iterdir()} <= {MANIFEST, *CONTENTS}:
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


def load_ensemble(path: str | os.PathLike[str]) -> Ensemble:
    folder = _local(path)
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"No model at {path}: it has no {MANIFEST}. Give the folder that model.save wrote.")
    damaged = f"of the model at {path} is missing, cut short or altered. Copy or save the model again."
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        written, digests = int(manifest["format_version"]), dict(manifest["sha256"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{MANIFEST} {damaged}") from None
    require_readable(f"The model at {path}", written, FORMAT_VERSION)
    files = {name: (folder / name).read_bytes() if (folder / name).is_file() else b"" for name in CONTENTS}
    for name, content in files.items():
        if hashlib.sha256(content).hexdigest() != digests.get(name):
            raise ValueError(f"{name} {damaged}")
    return _deserialise(files)


def _local(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise ValueError("Models are saved to and loaded from local folders. Copy the folder to or from the URL.")
    return Path(path).expanduser()


def _serialise(ensemble: Ensemble) -> dict[str, bytes]:
    dissimilarity = ensemble.dissimilarity
    settings = {
        "recipe": ensemble.recipe.to_dict(),
        "family": ensemble.learner.family,
        "parameters": ensemble.learner.parameters(),
        "encoding": ensemble.encoding.to_dict(),
        "members": [{"seed": member.seed, "info": member.info} for member in ensemble.members],
        "clamps": ensemble.clamps,
        "design": ensemble.design,
        "dissimilarity": {"mean_distance": dissimilarity.mean_distance, "threshold": dissimilarity.threshold},
    }
    arrays = {
        "dissimilarity/reference": dissimilarity.reference,
        "dissimilarity/factors": dissimilarity.factors,
    }
    for member in ensemble.members:
        arrays |= {f"{member.seed}/{name}": values for name, values in member.arrays.items()}
    return {
        SETTINGS: json.dumps(settings, indent=1).encode(),
        ARRAYS: safetensors.numpy.save({name: np.asarray(values, order="C") for name, values in arrays.items()}),
        PREDICTIONS: ensemble.predictions.to_parquet(),
    }


def _deserialise(files: dict[str, bytes]) -> Ensemble:
    settings = json.loads(files[SETTINGS])
    arrays: dict[str, dict[str, Any]] = {}
    for key, values in safetensors.numpy.load(files[ARRAYS]).items():
        owner, _, name = key.partition("/")
        arrays.setdefault(owner, {})[name] = values
    return Ensemble(
        Recipe.from_dict(settings["recipe"]),
        family_named(settings["family"]).from_parameters(settings["parameters"]),
        Encoding.from_dict(settings["encoding"]),
        tuple(Member(member["seed"], arrays[str(member["seed"])], member["info"]) for member in settings["members"]),
        tuple(map(tuple, settings["clamps"])),
        Dissimilarity(**arrays["dissimilarity"], **settings["dissimilarity"]),
        settings["design"],
        pd.read_parquet(io.BytesIO(files[PREDICTIONS])),
    )
