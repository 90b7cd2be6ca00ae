"""A model on disk: a folder that is written whole, with a version and checksums."""

import hashlib
import json
import os
import tempfile
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path

from xsoilcnn._checks import require_readable
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.training.serialisation import ESTIMATORS, REQUIRED, deserialise, serialise

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


def save_ensemble(ensemble: Ensemble, path: str | os.PathLike[str], overwrite: bool) -> None:
    folder = local_path(path).resolve()
    if folder.exists():
        if not folder.is_dir() or not {file.name for file in folder.iterdir()} <= {MANIFEST, ESTIMATORS, *REQUIRED}:
            raise FileExistsError(f"{path} holds something other than a model. Save to a new folder.")
        if any(folder.iterdir()) and not overwrite:
            raise FileExistsError(f"{path} already holds a model. Pass overwrite=True to replace it.")
    files = serialise(ensemble)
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
    names = [*REQUIRED, ESTIMATORS] if ESTIMATORS in digests else REQUIRED
    files = {name: (folder / name).read_bytes() if (folder / name).is_file() else b"" for name in names}
    for name, content in files.items():
        if hashlib.sha256(content).hexdigest() != digests.get(name):
            raise ValueError(f"{name} {damaged}")
    return deserialise(files, trusted)


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise ValueError("Models and runs are kept in local folders. Copy the folder to or from the URL.")
    return Path(path).expanduser()
