"""A run's `output_dir`, from which it resumes.

``run.json``
    Digests of the inputs, and the hyperparameters of each configuration that was tried.
``units/<configuration>-<split>-seed<seed>.safetensors``
    The predictions of one finished task. Its split is "final", or a fold such as "fold0".
``weights/<the same name>``
    The member of that task. It lies apart, so that resuming need not read it.
``selection.json``
    The frozen choice, once the run is finalised.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from xsoilcnn._core.formats import VERSIONS, digest, dump_record, load_record, reporting_damage
from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn._core.workers import Workers
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.cnn import CNN
from xsoilcnn.learners.forest import ContextForest
from xsoilcnn.learners.protocol import Learner, Member
from xsoilcnn.learners.registry import ModelChoice
from xsoilcnn.learners.stack import Stack
from xsoilcnn.training.checkpoints import read_checkpoint, write_checkpoint
from xsoilcnn.training.data import TrainingData
from xsoilcnn.training.tasks import FitResult, FitTask

RUN_RECORD = "run"
SELECTION_RECORD = "selection"
# In a task's file, it marks the predictions of a part of a combined model.
PART_PREFIX = "part."

Key = TypeVar("Key")


class RunFolder:
    """A folder of finished tasks. It is started if it is empty, and refused if it was started with other inputs.

    Tasks are matched by their hyperparameters, split and seed, so a search can also be extended.
    """

    def __init__(self, path: Location, data: TrainingData, plan: FoldPlan) -> None:
        self.path = path
        inputs = _input_digests(data, plan)
        self._record = self._read_record(RUN_RECORD) or self._start(inputs)
        self._names_by_family: dict[type[Learner], dict[str, str]] = {}
        changed = [name for name in inputs if self._record["inputs"].get(name) != inputs[name]]
        if changed:
            raise ValueError(
                f"The run in {path} was started with other {' and '.join(changed)}, so its units do not apply. "
                "Restore those inputs to resume it, or choose a new output_dir."
            )

    def _start(self, inputs: Mapping[str, str]) -> dict[str, Any]:
        """Write the record of a new run, and return the record that the folder then holds."""
        if self.path.names():
            raise FileExistsError(f"output_dir {self.path} holds files that are not a run. Choose a new folder.")
        fields = {"inputs": inputs, "configs": {}, "has_limits": True, "first_version": VERSIONS[RUN_RECORD]}
        # Of two runs that start here at once only one creates the file, and the other then reads that one's inputs.
        self._record_file(RUN_RECORD).create(dump_record(RUN_RECORD, fields, indent=1).encode())
        return self._read_record(RUN_RECORD) or {}

    @property
    def has_limits(self) -> bool:
        """Whether its tasks saw clipped predictors. Those of a run that began in format version 1 did not."""
        return bool(self._record.get("has_limits"))

    def save(self, task: FitTask, split: str, result: FitResult) -> None:
        """Store a finished task."""
        self._list_configuration(task.learner)
        # The weights go first, so that a task's file implies them. Fitted estimators are not kept.
        if result.member and not result.member.estimators:
            write_checkpoint(self._task_file("weights", task, split), result.member.arrays)
        arrays = {"predicted": result.predicted, "info": np.frombuffer(json.dumps(result.info).encode(), np.uint8)}
        arrays |= {PART_PREFIX + name: predicted for name, predicted in result.parts.items()}
        write_checkpoint(self._task_file("units", task, split), arrays)

    def load(self, task: FitTask, split: str) -> FitResult | None:
        """Return the stored result of `task`, with its member if the task asks for it; or None if it must be run."""
        arrays = read_checkpoint(self._task_file("units", task, split))
        if arrays is None:
            return None
        info = json.loads(arrays["info"].tobytes())
        parts = {key.removeprefix(PART_PREFIX): arrays[key] for key in arrays if key.startswith(PART_PREFIX)}
        member = None
        if task.returns_member:
            weights = read_checkpoint(self._task_file("weights", task, split))
            if weights is None:
                return None
            member = Member(task.seed, weights, info)
        return FitResult(arrays["predicted"], info, member, parts=parts)

    def read_selection(self, grid: Mapping[str, Learner], seeds: tuple[int, ...], metric: str) -> dict[str, Any] | None:
        """Return the frozen selection, if there is one. One from another search is refused: its ids mean nothing."""
        selection = self._read_record(SELECTION_RECORD)
        if selection and selection["search"] != self._describe_search(grid, seeds, metric):
            raise ValueError(
                f"The run in {self.path} has a frozen selection from another search, which cannot change any more. "
                "Repeat that search's call to reopen it, or choose a new output_dir."
            )
        return selection

    def write_selection(
        self, choice: Mapping[str, Any], grid: Mapping[str, Learner], seeds: tuple[int, ...], metric: str
    ) -> None:
        """Freeze `choice`, together with the search that it was made from."""
        self._write_record(SELECTION_RECORD, {**choice, "search": self._describe_search(grid, seeds, metric)})

    def _describe_search(self, grid: Mapping[str, Learner], seeds: tuple[int, ...], metric: str) -> dict[str, Any]:
        configs = [self._stored_name(learner) for learner in grid.values()]
        return {"configs": configs, "seeds": list(seeds), "metric": metric}

    def _list_configuration(self, learner: Learner) -> None:
        """Add `learner` to the run's record, if it is new and JSON can rebuild it."""
        configs = self._record["configs"]
        if not learner.has_estimators and self._stored_name(learner) not in configs:
            configs[learner.digest] = {"family": learner.family, "parameters": learner.parameters()}
            self._write_record(RUN_RECORD, self._record)

    def _stored_name(self, learner: Learner) -> str:
        """Return the name of `learner` in this folder, which is the digest that it had when it was first stored.

        A configuration's digest changes when its family gains a hyperparameter, so the record is searched for one that
        is the same configuration today.
        """
        current_digest = learner.digest
        if current_digest in self._record["configs"] or learner.has_estimators:
            return current_digest
        family = type(learner)
        if family not in self._names_by_family:
            self._names_by_family[family] = self._names_by_current_digest(family)
        return self._names_by_family[family].get(current_digest, current_digest)

    def _names_by_current_digest(self, family: type[Learner]) -> dict[str, str]:
        names = {}
        with reporting_damage(self._record_file(RUN_RECORD)):
            for name, config in self._record["configs"].items():
                if config["family"] == family.family:
                    names[family.from_parameters(config["parameters"]).digest] = name
        return names

    def _task_file(self, subfolder: str, task: FitTask, split: str) -> Location:
        return self.path / f"{subfolder}/{self._stored_name(task.learner)}-{split}-seed{task.seed}.safetensors"

    def _record_file(self, kind: str) -> Location:
        return self.path / f"{kind}.json"

    def _read_record(self, kind: str) -> dict[str, Any] | None:
        file = self._record_file(kind)
        content = file.read()
        return None if content is None else load_record(kind, content, file)

    def _write_record(self, kind: str, fields: Mapping[str, Any]) -> None:
        self._record_file(kind).write(dump_record(kind, fields, indent=1).encode())


def holds_early_run(output_dir: str | os.PathLike[str] | None, storage_options: StorageOptions) -> bool:
    """Return whether `output_dir` holds a run that began in format version 1 or 2, when defaults were different."""
    if output_dir is None:
        return False
    file = Location(output_dir, storage_options) / f"{RUN_RECORD}.json"
    content = file.read()
    # The header's version would not tell, since a run that is extended is written anew.
    return content is not None and "first_version" not in load_record(RUN_RECORD, content, file)


def with_early_stack(model: ModelChoice) -> ModelChoice:
    """Return `model` with "auto" replaced by the stack that it stood for in format versions 1 and 2."""
    if isinstance(model, list | tuple):
        return [with_early_stack(choice) for choice in model]
    if isinstance(model, str) and model == "auto":
        return Stack(members={"cnn": CNN.with_context(), "forest": ContextForest(50)})
    return model


def _input_digests(data: TrainingData, plan: FoldPlan) -> dict[str, str]:
    """Return digests of all that decides a task's result, apart from its configuration and seed."""
    recipe = data.recipe
    fold_rows = chain.from_iterable(plan.folds)
    return {
        "predictors": data.source.digest(data.model_coordinates, recipe.rules),
        "targets": digest(data.observed, [recipe.targets, recipe.scales, recipe.depths]),
        "folds": digest(plan.test, plan.calibration, plan.final, data.groups, *fold_rows),
        "clamp": digest(data.user_clamp),
    }


def run_resumably(
    workers: Workers[TrainingData], tasks: Mapping[Key, tuple[FitTask, str]], folder: RunFolder | None, label: str
) -> dict[Key, FitResult]:
    """Run the tasks that `folder` does not hold yet, and store each as it finishes.

    Parameters
    ----------
    tasks : mapping
        Under any keys, each task with the name of its split.
    label : str
        The title of the progress bar.

    Returns
    -------
    dict
        The results of all the tasks, under the same keys and in the same order.
    """
    if folder is None:
        results = workers.run([task for task, _ in tasks.values()], label)
        return dict(zip(tasks, results, strict=True))

    stored = {key: folder.load(task, split) for key, (task, split) in tasks.items()}
    missing = {key: tasks[key] for key in tasks if stored[key] is None}
    missing_in_order = list(missing.values())

    def store(index: int, result: FitResult) -> None:
        task, split = missing_in_order[index]
        if result.error is None:
            folder.save(task, split, result)
        if not task.returns_member:
            result.member = None

    # Every member comes back to be stored, and is then let go unless its task asked for it.
    jobs = [replace(task, returns_member=True) for task, _ in missing_in_order]
    trained = dict(zip(missing, workers.run(jobs, label, store), strict=True))
    return {key: stored[key] or trained[key] for key in tasks}
