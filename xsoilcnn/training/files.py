"""A model on disk or at a URL: a folder that changes whole, with a version and checksums."""

import hashlib
import re
from collections.abc import Collection

from xsoilcnn._formats import damaged, reading, seal, unseal
from xsoilcnn._storage import Location
from xsoilcnn.training.ensemble import Ensemble
from xsoilcnn.training.serialisation import ESTIMATORS, REQUIRED, deserialise, serialise

MANIFEST = "manifest.json"
STORED_NAME = re.compile(rf"[0-9a-f]{{8}}-({'|'.join(map(re.escape, [*REQUIRED, ESTIMATORS]))})")


def save_ensemble(ensemble: Ensemble, folder: Location, overwrite: bool) -> None:
    present = folder.names()
    if not all(name == MANIFEST or STORED_NAME.fullmatch(name) for name in present):
        raise FileExistsError(f"{folder} holds something other than a model. Save to a new folder.")
    if MANIFEST in present and not overwrite:
        raise FileExistsError(f"{folder} already holds a model. Pass overwrite=True to replace it.")
    files = serialise(ensemble)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    # Files are named by their content and the manifest comes last, so a failure leaves an earlier model whole.
    stored = {_stored_name(name, digests[name]): content for name, content in files.items()}
    stored[MANIFEST] = seal("model", {"sha256": digests}, indent=1).encode()
    for name, content in stored.items():
        (folder / name).write(content)
    for name in set(present) - set(stored):
        (folder / name).remove()


def load_ensemble(folder: Location, trusted: Collection[str]) -> Ensemble:
    if (content := (folder / MANIFEST).read()) is None:
        raise FileNotFoundError(f"No model at {folder}: it has no {MANIFEST}. Give the folder that model.save wrote.")
    manifest, files = unseal("model", content, f"{MANIFEST} of the model at {folder}"), {}
    with reading(f"Part of the model at {folder}"):
        digests = manifest["sha256"]
        for name in [*REQUIRED, ESTIMATORS] if ESTIMATORS in digests else REQUIRED:
            stored = _stored_name(name, digests[name])
            files[name] = (STORED_NAME.fullmatch(stored) and (folder / stored).read()) or b""
            if hashlib.sha256(files[name]).hexdigest() != digests[name]:
                raise damaged(f"{stored} of the model at {folder}")
        return deserialise(files, trusted)


def _stored_name(name: str, digest: str) -> str:
    return f"{digest[:8]}-{name}"
