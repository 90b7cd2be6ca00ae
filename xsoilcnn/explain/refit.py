"""Is a variable needed at all? The model's seeds are trained again without it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_integer, join_names, require_choice
from xsoilcnn._core.formats import digest
from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn.cube.encoding import ALMOST_ZERO, Encoding
from xsoilcnn.explain.data import ExplainData
from xsoilcnn.explain.loading import TOLERANCE, deviation
from xsoilcnn.explain.results import Importance, ranked
from xsoilcnn.explain.runner import ImportanceRunner
from xsoilcnn.explain.scoring import Scored, cost
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.training.checkpoints import read_checkpoint, write_checkpoint

SIGNIFICANCE = 0.05
# It is part of each cached file's key. Raise it when what a file holds changes, and older files are not found.
CACHE_VERSION = 1


@dataclass(frozen=True)
class _Blanked(Encoding):
    """Holds some channels at their training mean. Dropping them would change the network and its random draws."""

    blank: tuple[int, ...]

    def encode(self, raw: np.ndarray, rows: np.ndarray | None = None, margin: int = 0) -> np.ndarray:
        encoded = super().encode(raw, rows, margin)
        encoded[..., list(self.blank)] = np.where(encoded[..., list(self.blank)] == 0, 0, ALMOST_ZERO)
        return encoded


class _Retraining(NamedTuple):
    """Calling it trains one seed of one part with some `blank` channels, and predicts that part's rows."""

    blank: tuple[int, ...]
    seed: int
    part: int

    def __call__(self, study: ExplainData) -> np.ndarray:
        part = study.parts[self.part]
        learner, own = part.committee.learner, part.committee.encoding
        encoding = _Blanked(own.predictors, own.channels, own.classes, self.blank)
        train = Patches(study.source, study.coordinates, part.train, encoding, on_sphere=study.on_sphere)
        scored = replace(train, rows=part.rows)
        targets = study.transforms.forward(study.observed[part.train])
        member = learner.fit(train, targets, study.groups[part.train], self.seed)
        outputs = learner.engine([member], len(own.channels), targets.shape[1]).predict_patches(scored)
        return study.inspectors[self.part].of_target(outputs)[0]


@dataclass(frozen=True, kw_only=True)
class Refit(Scored):
    """Is a variable needed at all? Each is held at its training mean while the same seeds are trained again.

    It costs variables × seeds trainings, and that for each fold if there is no test set. The table adds `noise`,
    what other seeds alone would do to the score; `p_adjusted`, one-sided, for that noise and the rows' together,
    with Holm's correction for the number of variables; and whether that is `significant` at 5%.

    Parameters
    ----------
    seeds
        How many of the model's seeds to train again, or which.
    baseline
        "stored" compares with the model's own predictions, once a seed that is trained again unchanged has
        reproduced them. "retrained" trains every seed again unchanged, for a model from another machine or version.
    output_dir, storage_options
        A folder or URL that keeps each training's predictions. A later call reuses those that still apply.
    """

    name = "Refit"

    seeds: int | Iterable[int] = 3
    baseline: Literal["stored", "retrained"] = "stored"
    output_dir: str | os.PathLike[str] | None = None
    storage_options: StorageOptions = field(default=None, repr=False)
    max_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("baseline", self.baseline, ["stored", "retrained"])
        if not isinstance(self.seeds, Iterable):
            as_integer("seeds", self.seeds)

    @property
    def training_rows(self) -> None:
        return None

    def measure(self, inquiry: ImportanceRunner) -> Importance:
        study, known = inquiry.study, [member.seed for member in inquiry.study.parts[0].committee.members]
        seeds = list(dict.fromkeys(self.seeds)) if isinstance(self.seeds, Iterable) else known[: self.seeds]
        if not seeds or not set(seeds) <= set(known):
            raise ValueError(f"seeds must be among those that scored these rows, {join_names(known)}; not {seeds}.")
        if self.baseline == "stored":
            before = inquiry.modelled[[known.index(seed) for seed in seeds]]
            self._require_reproduced(inquiry, seeds[0], before[:1])
        else:
            before = self._retrain(inquiry, [None], seeds, "Training again")[0]
        after = self._retrain(inquiry, range(len(study.variables)), seeds, self.name)
        baseline, changed = study.all_native(before), np.stack([study.all_native(one) for one in after])[:, None]
        table, resampled = self.losses(inquiry, study.variables.names, changed, baseline)

        by_seed = pd.Series(cost(inquiry, inquiry.native[1:], self.metric, self.scale))
        table["noise"] = np.sqrt(2 / len(seeds)) * by_seed.std()
        table["p_adjusted"] = _holm(_p_values(resampled, table.noise.fillna(0).to_numpy(), inquiry.bootstrap.effective))
        table["significant"] = table.p_adjusted < SIGNIFICANCE
        facts = {"Seeds trained": join_names(seeds), "Unchanged": self.unchanged(inquiry, baseline)}
        return Importance(ranked(table.drop(columns="se")), **inquiry.described(self.quantity(inquiry), **facts))

    def _require_reproduced(self, inquiry: ImportanceRunner, seed: int, stored: np.ndarray) -> None:
        again, study = self._retrain(inquiry, [None], [seed], "Checking a seed")[0], inquiry.study
        if not (found := deviation(study, study.all_native(again)[0], study.all_native(stored)[0])) <= TOLERANCE:
            raise ArithmeticError(
                f"Seed {seed}, trained again with nothing left out, differs from the model's by up to {found:.2g}, so "
                "a refit would measure more than the variable. If the model comes from another machine or version, "
                "use baseline='retrained'. Otherwise check that the samples are the ones that it was trained on."
            )

    def _retrain(
        self, inquiry: ImportanceRunner, left_out: Iterable[int | None], seeds: Sequence[int], label: str
    ) -> np.ndarray:
        """(variable, seed, row) predictions."""
        study = inquiry.study
        owners = [study.variables.owners_in(part.committee.encoding) for part in study.parts]
        jobs = [
            _Retraining(tuple(np.flatnonzero(owner == variable).tolist()), seed, part)
            for variable in left_out
            for seed in seeds
            for part, owner in enumerate(owners)
        ]
        files = self._cache_files(study, jobs)
        predictions = {}
        for job, file in files.items():
            stored = read_checkpoint(file)
            if stored is not None:
                predictions[job] = stored["predicted"]
        missing = [job for job in dict.fromkeys(jobs) if job not in predictions]

        def keep(index: int, predicted: np.ndarray) -> None:
            job = missing[index]
            predictions[job] = predicted
            if job in files:
                write_checkpoint(files[job], {"predicted": predicted})

        inquiry.workers.run([job.__call__ for job in missing], label, keep)
        return np.concatenate([predictions[job] for job in jobs]).reshape(-1, len(seeds), study.n_rows)

    def _cache_files(self, data: ExplainData, jobs: Sequence[_Retraining]) -> dict[_Retraining, Location]:
        """Return each job's file in `output_dir`, if there is one.

        A file is named by all that decides its content, so one from other inputs is never found.
        """
        if self.output_dir is None:
            return {}
        folder = Location(self.output_dir, self.storage_options)
        inputs = _digest_inputs(data)
        files = {}
        for job in jobs:
            key = digest(CACHE_VERSION, inputs, job.blank, int(job.seed), job.part)
            files[job] = folder / f"refit-{key[:32]}.safetensors"
        return files


def _digest_inputs(data: ExplainData) -> str:
    """Return a digest of all that the jobs of a refit read."""
    transforms = data.transforms
    inputs: list[object] = [data.coordinates, data.on_sphere, data.observed, data.groups]
    inputs += [transforms.targets, transforms.scales, transforms.n_depths, data.target]
    for fold in data.parts:
        inputs += [fold.committee.learner.digest, fold.committee.encoding.to_dict(), fold.rows, fold.train]
    return data.source.digest(*inputs)


def _p_values(resampled: np.ndarray, noise: np.ndarray, blocks: float) -> np.ndarray:
    """Of each importance being above 0, by Student's t on the blocks."""
    from scipy.special import stdtr

    if blocks < 2:
        return np.full(len(noise), np.nan)
    error = np.sqrt(resampled[1:].var(axis=0) * blocks / (blocks - 1) + noise**2)
    return stdtr(blocks - 1, -resampled[0] / np.maximum(error, 1e-300))


def _holm(p: np.ndarray) -> np.ndarray:
    """Holm's adjustment, which keeps the chance of any false finding at the level chosen.

    >>> _holm(np.array([0.04, 0.01, 0.03])).round(2).tolist()
    [0.06, 0.03, 0.06]
    """
    order = np.argsort(p)
    return np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)[np.argsort(order)]
