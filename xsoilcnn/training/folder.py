"""A run's `output_dir`: its finished units and its frozen selection, from which it resumes."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from xsoilcnn._core.formats import digest, dump_record, load_record, reporting_damage
from xsoilcnn._core.storage import Location
from xsoilcnn._core.workers import Workers
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.protocol import Learner, Member
from xsoilcnn.learners.regressor import Regressor
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.tasks import FitResult, FitTask

logger = logging.getLogger(__name__)

RECORD, SELECTION = "run", "selection"
PART, CHECKSUM = "part.", "xsoilcnn_checksum"


class RunFolder:
    """Units are matched by their hyperparameters, part and seed, so a search can also be extended."""

    def __init__(self, path: Location, data: TrainingData, plan: FoldPlan) -> None:
        self.path, recipe = path, data.recipe
        inputs = {
            "predictors": data.source.digest(data.places, recipe.rules),
            "targets": digest(data.observed, [recipe.targets, recipe.scales, recipe.depths]),
            "folds": digest(plan.test, plan.calibration, plan.final, data.groups, *(r for f in plan.folds for r in f)),
            "clamp": digest(data.clamp),
        }
        record = self.read_record(RECORD)
        if record is None:
            if path.names():
                raise FileExistsError(f"output_dir {path} holds files that are not a run. Choose a new folder.")
            # Of two runs that start here at once, the second then finds the first one's inputs.
            fields = {"inputs": inputs, "configs": {}, "has_limits": True}
            (path / f"{RECORD}.json").create(dump_record(RECORD, fields, indent=1).encode())
            record = self.read_record(RECORD) or {}
        self._record, self._names = record, dict[type, dict[str, str]]()
        if changed := [name for name, digest in inputs.items() if record["inputs"].get(name) != digest]:
            raise ValueError(
                f"The run in {path} was started with other {' and '.join(changed)}, so its units do not apply. "
                "Restore those inputs to resume it, or choose a new output_dir."
            )

    @property
    def has_limits(self) -> bool:
        """Whether its units saw clipped predictors. Those of a run that began in format version 1 did not."""
        return bool(self._record.get("has_limits"))

    def read_record(self, kind: str) -> dict[str, Any] | None:
        file = self.path / f"{kind}.json"
        return None if (content := file.read()) is None else load_record(kind, content, file)

    def write_record(self, kind: str, fields: Mapping[str, Any]) -> None:
        self.write(f"{kind}.json", dump_record(kind, fields, indent=1).encode())

    def name_of(self, learner: Learner) -> str:
        """The name under which its units were first stored. Its digest changes if its family gains a hyperparameter."""
        kind, configs = type(learner), self._record["configs"]
        if (own := learner.digest) in configs:
            return own
        if kind not in self._names:
            with reporting_damage(self.path / f"{RECORD}.json"):
                alike = {name: one["parameters"] for name, one in configs.items() if one["family"] == kind.family}
                self._names[kind] = {kind.from_parameters(one).digest: name for name, one in alike.items()}
        return self._names[kind].get(own, own)

    def write(self, name: str, content: bytes) -> None:
        (self.path / name).write(content)

    def save(self, unit: FitTask, part: str, outcome: FitResult) -> None:
        """The weights go apart, so that resuming need not read them; and first, so that a unit implies them."""
        learner, configs = unit.learner, self._record["configs"]
        if not isinstance(learner, Regressor) and self.name_of(learner) not in configs:
            configs[learner.digest] = {"family": learner.family, "parameters": learner.parameters()}
            self.write_record(RECORD, self._record)
        if outcome.member and not outcome.member.estimators:
            _write_arrays(self._file("weights", unit, part), outcome.member.arrays)
        result = {"predicted": outcome.predicted, "info": np.frombuffer(json.dumps(outcome.info).encode(), np.uint8)}
        _write_arrays(self._file("units", unit, part), result | {PART + key: one for key, one in outcome.parts.items()})

    def load(self, unit: FitTask, part: str) -> FitResult | None:
        """A finished unit, with its weights if `unit` asks for them. None if it must be trained."""
        if (result := _read_arrays(self._file("units", unit, part))) is None:
            return None
        outcome = FitResult(result["predicted"], json.loads(result["info"].tobytes()))
        outcome.parts = {name.removeprefix(PART): one for name, one in result.items() if name.startswith(PART)}
        if unit.keeps_member:
            if (weights := _read_arrays(self._file("weights", unit, part))) is None:
                return None
            outcome.member = Member(unit.seed, weights, outcome.info)
        return outcome

    def _file(self, kind: str, unit: FitTask, part: str) -> Location:
        return self.path / f"{kind}/{self.name_of(unit.learner)}-{part}-seed{unit.seed}.safetensors"


def run_resumably(
    workers: Workers[TrainingData], units: Mapping[Any, tuple[FitTask, str]], folder: RunFolder | None, label: str
) -> dict[Any, FitResult]:
    """Run the (unit, part) pairs that `folder` does not hold yet, and store each as it finishes."""
    if folder is None:
        return dict(zip(units, workers.run([unit for unit, _ in units.values()], label), strict=True))
    found = {key: folder.load(*pair) for key, pair in units.items()}
    missing = [key for key, outcome in found.items() if outcome is None]

    def store(index: int, outcome: FitResult) -> None:
        unit, part = units[missing[index]]
        if outcome.error is None:
            folder.save(unit, part, outcome)
        outcome.member = outcome.member if unit.keeps_member else None

    jobs = [replace(units[key][0], keeps_member=True) for key in missing]
    fresh = dict(zip(missing, workers.run(jobs, label, store), strict=True))
    return {key: outcome or fresh[key] for key, outcome in found.items()}


def _write_arrays(file: Location, arrays: Mapping[str, np.ndarray]) -> None:
    arrays = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    file.write(safetensors.numpy.save(arrays | {CHECKSUM: _checksum(arrays)}))


def _read_arrays(file: Location) -> dict[str, np.ndarray] | None:
    if (content := file.read()) is None:
        return None
    with suppress(SafetensorError, KeyError):
        arrays = safetensors.numpy.load(content)
        if np.array_equal(arrays.pop(CHECKSUM), _checksum(arrays)):
            return arrays
    logger.warning("%s is cut short or altered, so its unit is trained again.", file)
    return None


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """safetensors has none of its own."""
    return np.frombuffer(bytes.fromhex(digest(*(x for name in sorted(arrays) for x in (name, arrays[name])))), np.uint8)
