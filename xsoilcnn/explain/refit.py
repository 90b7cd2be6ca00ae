"""Refit importance: the model's seeds are trained again without each variable."""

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
from xsoilcnn.explain.loading import TOLERANCE, largest_deviation
from xsoilcnn.explain.results import Importance, sort_by_importance
from xsoilcnn.explain.runner import ImportanceRunner
from xsoilcnn.explain.scoring import Scored, compute_loss
from xsoilcnn.learners.inputs import Patches
from xsoilcnn.training.checkpoints import read_checkpoint, write_checkpoint

SIGNIFICANCE_LEVEL = 0.05
# It is part of each cached file's key. Raise it when what a file holds changes, and older files are not found.
CACHE_VERSION = 1


@dataclass(frozen=True)
class _BlankingEncoding(Encoding):
    """Holds some channels at their training mean. Dropping them would change the network and its random draws."""

    blank_channels: tuple[int, ...]

    def encode(self, raw: np.ndarray, rows: np.ndarray | None = None, margin: int = 0) -> np.ndarray:
        encoded = super().encode(raw, rows, margin)
        channels = list(self.blank_channels)
        is_gap = encoded[..., channels] == 0
        encoded[..., channels] = np.where(is_gap, 0, ALMOST_ZERO)
        return encoded


class _RefitJob(NamedTuple):
    """The training of one seed on one fold, with some channels held at their mean."""

    blank_channels: tuple[int, ...]
    seed: int
    fold: int

    def run(self, data: ExplainData) -> np.ndarray:
        """Train, and return the predictions of the fold's explained rows on the modelled scale."""
        fold = data.folds[self.fold]
        learner = fold.ensemble.learner
        original = fold.ensemble.encoding
        encoding = _BlankingEncoding(original.predictors, original.channels, original.classes, self.blank_channels)
        train = Patches(data.source, data.coordinates, fold.train, encoding, on_sphere=data.on_sphere)
        targets = data.target_set.encode(data.observed[fold.train])
        member = learner.fit(train, targets, data.groups[fold.train], self.seed)

        engine = learner.engine([member], len(encoding.channels), data.target_set.n_outputs)
        outputs = engine.predict_patches(replace(train, rows=fold.rows))
        return data.inspectors[self.fold].select_target(outputs)[0]


@dataclass(frozen=True, kw_only=True)
class Refit(Scored):
    """Measure whether each variable is needed at all, by training again without it.

    The variable is held at its training mean while the same seeds are trained. That costs variables × seeds
    trainings, for each fold if there is no test set.

    The table has three more columns. `noise` is what other seeds alone would do to the score. `p_adjusted` is a
    one-sided p-value against that noise and the rows' error together, with Holm's correction for the number of
    variables. `significant` tells whether it is under 5%.

    Parameters
    ----------
    max_rows : int or None, default None
        The most rows to score. From more, this many are drawn at random. None keeps them all.
    random_state : int, default 42
        The seed of every random draw, such as of rows and of bootstrap replicates.
    metric : {"ccc", "rmse", "mae"}, default "ccc"
        The importance is the CCC that is lost, or the RMSE or MAE that is gained.
    scale : {"native", "modelled"}, default "native"
        Whether to score in the target's own units, or on the scale that it is modelled on.
    seeds : int or iterable of int, default 3
        How many of the model's seeds to train again, or which.
    baseline : {"stored", "retrained"}, default "stored"
        What to compare with. "stored" takes the model's own predictions, once a seed that is trained again unchanged
        has reproduced them. "retrained" trains every seed again unchanged, for a model from another machine or version.
    output_dir : str or path, optional
        A folder or URL that keeps each training's predictions. A later call reuses those that still apply.
    storage_options : dict, optional
        The options that fsspec needs to open `output_dir`.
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
    def max_training_rows(self) -> None:
        return None

    def measure(self, runner: ImportanceRunner) -> Importance:
        data = runner.data
        model_seeds = [member.seed for member in data.folds[0].ensemble.members]
        seeds = self._choose_seeds(model_seeds)
        if self.baseline == "stored":
            unchanged = runner.modelled[[model_seeds.index(seed) for seed in seeds]]
            self._require_reproduced(runner, seeds[0], unchanged[:1])
        else:
            unchanged = self._retrain(runner, [None], seeds, "Training again")[0]
        baseline = data.all_to_native(unchanged)

        refits = self._retrain(runner, range(len(data.variables)), seeds, self.name)
        changed = np.stack([data.all_to_native(modelled) for modelled in refits])
        # A refit is a single draw, so it has no `se`.
        table, resampled = self._score_variants(runner, data.variables.names, changed[:, None], baseline)
        table = table.drop(columns="se")

        loss_by_seed = pd.Series(compute_loss(runner, runner.native[1:], self.metric, self.scale))
        # This is the standard deviation of the difference between two means of as many seeds.
        table["noise"] = np.sqrt(2 / len(seeds)) * loss_by_seed.std()
        p_values = _p_values(resampled, table.noise.fillna(0).to_numpy(), runner.bootstrap.effective)
        table["p_adjusted"] = _holm_adjust(p_values)
        table["significant"] = table.p_adjusted < SIGNIFICANCE_LEVEL

        facts = {"Seeds trained": join_names(seeds), "Unchanged": self._describe_baseline(runner, baseline)}
        return Importance(sort_by_importance(table), **runner.result_fields(self._describe_quantity(runner), **facts))

    def _choose_seeds(self, model_seeds: list[int]) -> list[int]:
        """Return the seeds to train again, which must be among the model's."""
        seeds = list(dict.fromkeys(self.seeds)) if isinstance(self.seeds, Iterable) else model_seeds[: self.seeds]
        if not seeds or not set(seeds) <= set(model_seeds):
            raise ValueError(
                f"seeds must be among those that scored these rows, {join_names(model_seeds)}; not {seeds}."
            )
        return seeds

    def _require_reproduced(self, runner: ImportanceRunner, seed: int, stored: np.ndarray) -> None:
        """Check that training `seed` again, with nothing left out, gives its `stored` predictions."""
        data = runner.data
        retrained = self._retrain(runner, [None], [seed], "Checking a seed")[0]
        deviation = largest_deviation(data, data.all_to_native(retrained)[0], data.all_to_native(stored)[0])
        if not deviation <= TOLERANCE:  # NaN fails too
            raise ArithmeticError(
                f"Seed {seed}, trained again with nothing left out, differs from the model's by up to {deviation:.2g}, "
                "so a refit would measure more than the variable. If the model comes from another machine or version, "
                "use baseline='retrained'. Otherwise check that the samples are the ones that it was trained on."
            )

    def _retrain(
        self, runner: ImportanceRunner, left_out: Iterable[int | None], seeds: Sequence[int], label: str
    ) -> np.ndarray:
        """Train each seed without each variable of `left_out`, where None leaves out nothing.

        Return the predictions on the modelled scale, of shape (n_left_out, n_seeds, n_rows).
        """
        data = runner.data
        jobs = _list_jobs(data, left_out, seeds)
        files = self._cache_files(data, jobs)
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

        runner.workers.run([job.run for job in missing], label, keep)
        return np.concatenate([predictions[job] for job in jobs]).reshape(-1, len(seeds), data.n_rows)

    def _cache_files(self, data: ExplainData, jobs: Sequence[_RefitJob]) -> dict[_RefitJob, Location]:
        """Return each job's file in `output_dir`, if there is one.

        A file is named by all that decides its content, so one from other inputs is never found.
        """
        if self.output_dir is None:
            return {}
        folder = Location(self.output_dir, self.storage_options)
        inputs = _digest_inputs(data)
        files = {}
        for job in jobs:
            key = digest(CACHE_VERSION, inputs, job.blank_channels, int(job.seed), job.fold)
            files[job] = folder / f"refit-{key[:32]}.safetensors"
        return files


def _list_jobs(data: ExplainData, left_out: Iterable[int | None], seeds: Sequence[int]) -> list[_RefitJob]:
    """Return a job for each variable, seed and fold, in that order."""
    owners_by_fold = [data.variables.channel_variables_in(fold.ensemble.encoding) for fold in data.folds]
    jobs = []
    for variable in left_out:
        for seed in seeds:
            for fold, owners in enumerate(owners_by_fold):
                channels = np.flatnonzero(owners == variable)
                jobs.append(_RefitJob(tuple(channels.tolist()), seed, fold))
    return jobs


def _digest_inputs(data: ExplainData) -> str:
    """Return a digest of all that the jobs of a refit read."""
    target_set = data.target_set
    inputs: list[object] = [data.coordinates, data.on_sphere, data.observed, data.groups]
    inputs += [target_set.targets, target_set.scales, target_set.n_depths, data.target]
    for fold in data.folds:
        inputs += [fold.ensemble.learner.digest, fold.ensemble.encoding.to_dict(), fold.rows, fold.train]
    return data.source.digest(*inputs)


def _p_values(resampled: np.ndarray, noise: np.ndarray, n_blocks: float) -> np.ndarray:
    """Test that each importance is above 0, by Student's t on the effective number of blocks."""
    from scipy.special import stdtr

    if n_blocks < 2:
        return np.full(len(noise), np.nan)
    row_variance = resampled[1:].var(axis=0) * n_blocks / (n_blocks - 1)
    standard_error = np.sqrt(row_variance + noise**2)
    t_statistic = resampled[0] / np.maximum(standard_error, 1e-300)
    return stdtr(n_blocks - 1, -t_statistic)


def _holm_adjust(p_values: np.ndarray) -> np.ndarray:
    """Apply Holm's adjustment, which keeps the chance of any false finding at the level chosen.

    >>> _holm_adjust(np.array([0.04, 0.01, 0.03])).round(2).tolist()
    [0.06, 0.03, 0.06]
    """
    order = np.argsort(p_values)
    n_remaining = np.arange(len(p_values), 0, -1)
    adjusted = np.maximum.accumulate(p_values[order] * n_remaining).clip(max=1)
    return adjusted[np.argsort(order)]
