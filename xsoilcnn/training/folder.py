"""A run's `output_dir`: its finished units and its frozen selection, from which it resumes."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from xsoilcnn._checks import require_readable
from xsoilcnn._storage import Location
from xsoilcnn._workers import Workers
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.protocol import Member
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.units import Outcome, Unit

FORMAT_VERSION = 1
RECORD, SELECTION = "run.json", "selection.json"
PART = "part."


class RunFolder:
    """Units are matched by their hyperparameters, part and seed, so a search can also be extended."""

    def __init__(self, path: Location, data: TrainingData, plan: FoldPlan) -> None:
        self.path = path
        inputs = {
            "predictors": _digest(data.raw, data.places, repr(data.recipe.predictors)),
            "targets": _digest(data.observed, repr((data.recipe.targets, data.recipe.transform))),
            "folds": _digest(plan.test, plan.calibration, plan.final, data.groups, *(r for f in plan.folds for r in f)),
            "clamp": repr(data.clamp),
        }
        record = self.read(RECORD)
        if record is None:
            if path.names():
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
        content = (self.path / name).read()
        try:
            return None if content is None else dict(json.loads(content))
        except (ValueError, TypeError):
            raise ValueError(f"{self.path / name} is damaged. Restore it, or choose a new output_dir.") from None

    def write(self, name: str, content: bytes) -> None:
        (self.path / name).write(content)

    def save(self, unit: Unit, part: str, outcome: Outcome) -> None:
        """The weights go apart, so that resuming need not read them; and first, so that a unit implies them."""
        if outcome.member and not outcome.member.estimators:
            weights = {name: np.asarray(values, order="C") for name, values in outcome.member.arrays.items()}
            self.write(_name("weights", unit, part), safetensors.numpy.save(weights))
        info = np.frombuffer(json.dumps(outcome.info).encode(), np.uint8)
        result = {"predicted": np.asarray(outcome.predicted, order="C"), "info": info}
        result |= {PART + name: np.asarray(values, order="C") for name, values in outcome.parts.items()}
        self.write(_name("units", unit, part), safetensors.numpy.save(result))

    def load(self, unit: Unit, part: str) -> Outcome | None:
        """A finished unit, with its weights if `unit` asks for them. None if it must be trained."""
        try:
            result = safetensors.numpy.load((self.path / _name("units", unit, part)).read() or b"")
            outcome = Outcome(result["predicted"], json.loads(result["info"].tobytes()))
            outcome.parts = {name.removeprefix(PART): one for name, one in result.items() if name.startswith(PART)}
            if unit.keeps_member:
                weights = safetensors.numpy.load((self.path / _name("weights", unit, part)).read() or b"")
                outcome.member = Member(unit.seed, weights, outcome.info)
        except SafetensorError:
            return None
        return outcome


def run_resumably(
    workers: Workers[TrainingData], units: Mapping[Any, tuple[Unit, str]], folder: RunFolder | None, label: str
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


def _name(kind: str, unit: Unit, part: str) -> str:
    return f"{kind}/{unit.learner.digest}-{part}-seed{unit.seed}.safetensors"


def _digest(*parts: np.ndarray | str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else repr(part.shape).encode())
        digest.update(b"" if isinstance(part, str) else np.ascontiguousarray(part).data)
    return digest.hexdigest()
