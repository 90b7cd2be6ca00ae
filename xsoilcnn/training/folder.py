"""A run's `output_dir`: its finished units and its frozen selection, from which it resumes."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from xsoilcnn._checks import require_readable
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.protocol import Member
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.files import local_path
from xsoilcnn.training.units import Outcome, Unit
from xsoilcnn.training.workers import Workers

FORMAT_VERSION = 1
RECORD, SELECTION = "run.json", "selection.json"


class RunFolder:
    """Units are matched by their hyperparameters, part and seed, so a search can also be extended."""

    def __init__(self, path: str | os.PathLike[str], data: TrainingData, plan: FoldPlan) -> None:
        self.path = local_path(path).absolute()
        inputs = {
            "predictors": _digest(data.raw, repr(data.recipe.predictors)),
            "targets": _digest(data.observed, repr((data.recipe.targets, data.recipe.transform))),
            "folds": _digest(plan.test, plan.calibration, plan.final, data.groups, *(r for f in plan.folds for r in f)),
            "clamp": repr(data.clamp),
        }
        record = self.read(RECORD)
        if record is None:
            if self.path.exists() and any(not file.name.startswith(".") for file in self.path.iterdir()):
                raise FileExistsError(f"output_dir {path} holds files that are not a run. Choose a new folder.")
            self.write(RECORD, json.dumps({"format_version": FORMAT_VERSION, "inputs": inputs}, indent=1).encode())
            return
        require_readable(f"The run in {path}", record["format_version"], FORMAT_VERSION)
        if changed := [name for name, digest in inputs.items() if record["inputs"].get(name) != digest]:
            raise ValueError(
                f"The run in {path} was started with other {' and '.join(changed)}, so its units do not apply. "
                "Restore those inputs to resume it, or choose a new output_dir."
            )

    def read(self, name: str) -> dict[str, Any] | None:
        if not (self.path / name).is_file():
            return None
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (ValueError, TypeError):
            raise ValueError(f"{self.path / name} is damaged. Restore it, or choose a new output_dir.") from None

    def write(self, name: str, content: bytes) -> None:
        """Write under another name and rename, so that a killed run leaves no half file."""
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        partial.write_bytes(content)
        partial.replace(target)

    def save(self, unit: Unit, part: str, outcome: Outcome) -> None:
        weights = {} if outcome.member is None or outcome.member.estimators else outcome.member.arrays
        arrays = {"predicted": outcome.predicted} | {f"weights/{name}": values for name, values in weights.items()}
        contiguous = {name: np.asarray(values, order="C") for name, values in arrays.items()}
        self.write(_name(unit, part), safetensors.numpy.save(contiguous, {"info": json.dumps(outcome.info)}))

    def load(self, unit: Unit, part: str) -> Outcome | None:
        """A finished unit, with its weights if `unit` asks for them. None if it must be trained."""
        try:
            with safe_open(self.path / _name(unit, part), "numpy") as file:
                info, predicted = json.loads(file.metadata()["info"]), file.get_tensor("predicted")
                if not unit.keeps_member:
                    return Outcome(predicted, info)
                names = [name for name in file.offset_keys() if name.startswith("weights/")]
                weights = {name.removeprefix("weights/"): file.get_tensor(name) for name in names}
        except (FileNotFoundError, SafetensorError):
            return None
        return Outcome(predicted, info, Member(unit.seed, weights, info)) if weights else None


def run_resumably(
    workers: Workers, units: Mapping[Any, tuple[Unit, str]], folder: RunFolder | None, label: str
) -> dict[Any, Outcome]:
    """Run the (unit, part) pairs that `folder` does not hold yet, and store each as it finishes."""
    if folder is None:
        return dict(zip(units, workers.run([unit for unit, _ in units.values()], label), strict=True))
    found = {key: folder.load(*pair) for key, pair in units.items()}
    missing = [key for key, outcome in found.items() if outcome is None]

    def store(index: int, outcome: Outcome) -> None:
        unit, part = units[missing[index]]
        if outcome.error is None:
            folder.save(unit, part, outcome)
        outcome.member = outcome.member if unit.keeps_member else None

    jobs = [replace(units[key][0], keeps_member=True) for key in missing]
    fresh = dict(zip(missing, workers.run(jobs, label, store), strict=True))
    return {key: outcome or fresh[key] for key, outcome in found.items()}


def _name(unit: Unit, part: str) -> str:
    return f"units/{unit.learner.digest}-{part}-seed{unit.seed}.safetensors"


def _digest(*parts: np.ndarray | str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else repr(part.shape).encode())
        digest.update(b"" if isinstance(part, str) else np.ascontiguousarray(part).data)
    return digest.hexdigest()
