"""The result of cross-validation, from which a model is finalised."""

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, overload

import pandas as pd
import xarray as xr

from xsoilcnn._core.compute import Device, Hardware
from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn._core.storage import Location, StorageOptions
from xsoilcnn.api.model import Model
from xsoilcnn.evaluation.metrics import METRICS
from xsoilcnn.evaluation.ranking import noise_floor
from xsoilcnn.evaluation.tables import Breakdown, score_table
from xsoilcnn.explain.results import Importance
from xsoilcnn.explain.runner import Method
from xsoilcnn.folds.base import Resampling
from xsoilcnn.folds.designs import SpatialCV
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.learners.registry import ModelChoice, ParamGrid
from xsoilcnn.training.choice import Choice, SelectionStore
from xsoilcnn.training.data import UserClamp
from xsoilcnn.training.final import finalize, named_runs, provisional
from xsoilcnn.training.optimism import Optimism, score_test_grid
from xsoilcnn.training.report import lack_of_skill, plot_ranking
from xsoilcnn.training.results import SearchResult, compare
from xsoilcnn.training.search import suits_cv_plus, tune
from xsoilcnn.training.tasks import Seeds, as_seeds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

logger = logging.getLogger(__name__)

DEFAULT_DESIGN = SpatialCV()


class Run(Summarised):
    """Configurations scored on shared folds, from ``samples.dsm.train``. The test set is untouched.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> run = xs.example_run()
    >>> run.chosen, len(run.scores), bool(run.summary.ccc.item() > 0.5)
    ('cfg_001', 3, True)
    """

    def __init__(self, tuning: SearchResult, samples: xr.Dataset) -> None:
        self._search, self._ledger, self._samples = tuning, SelectionStore(tuning), samples

    @property
    def plan(self) -> FoldPlan:
        return self._search.plan

    @property
    def configs(self) -> dict[str, Learner]:
        """The configurations, by id."""
        return dict(self._search.grid)

    @property
    def chosen(self) -> str:
        """The id that `finalize` froze; until then, the simplest within one standard error of the best."""
        return self._ledger.chosen

    @property
    def selection(self) -> Choice | None:
        """The record that `finalize` froze."""
        return self._ledger.choice

    @property
    def scores(self) -> pd.DataFrame:
        """The nine metrics, in native units, of each configuration, fold, seed and target; or its `error`."""
        return self._search.scores.copy()

    @property
    def summary(self) -> pd.DataFrame:
        """By configuration, best first: each metric's mean, sd and se over folds, with seeds averaged first.

        A configuration with a `failed` unit, or one `stopped` in the race, has no rank and no scores. `map_cost` is
        roughly the core seconds that one seed takes to map a million cells.
        """
        return self._search.summary.copy()

    @property
    def noise_floor(self) -> pd.DataFrame:
        """How much each metric moves with the seed alone. A smaller gap between configurations is no evidence."""
        return noise_floor(self._search.scores, list(METRICS))

    @property
    def predictions(self) -> pd.DataFrame:
        """The chosen configuration's out-of-fold rows, with `observed` and `predicted` in native units."""
        return self.out_of_fold(self.chosen)

    def out_of_fold(self, config: str) -> pd.DataFrame:
        """As `predictions`, for any configuration."""
        return self._search.out_of_fold(config)

    def metrics(self, by: Breakdown = None, *, config: str | None = None) -> pd.DataFrame:
        """The nine metrics of the out-of-fold rows: pooled, by "fold", or by "quantile" group of the target."""
        return score_table(self.out_of_fold(config or self.chosen), self._search.data.transform, by)

    def compare(
        self, other: "Run | str", *, config: str | None = None, other_config: str | None = None, corrected: bool = True
    ) -> pd.DataFrame:
        """This run's metrics less another's on the same folds, with paired 95% intervals.

        Parameters
        ----------
        other
            Another run, of any family, or the id of another configuration of this run.
        config, other_config
            The configurations to compare. By default, each run's chosen one.
        corrected
            Widen the interval, because folds share training rows and so vary less than new data would.
        """
        run, theirs = (self, other) if isinstance(other, str) else (other, other_config or other.chosen)
        return compare(self._search, config or self.chosen, run._search, theirs, corrected)

    def importance(
        self, method: str | Method = "permutation", *, config: str | None = None, **options: Any
    ) -> Importance:
        """``Model.importance`` of any configuration's fold models, on their validation rows. It freezes nothing.

        After a search without `output_dir`, those models are trained again.
        """
        model = Model(provisional(self._search, config or self.chosen, options.get("progress")), self._samples)
        return model.importance(method, rows="folds", **options)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each finished configuration's score with its standard error, best first."""
        return plot_ranking(self._search, self.chosen, ax)

    @overload
    def finalize(self, seeds: Seeds = ..., *, select: str | None = ..., **options: Any) -> Model: ...

    @overload
    def finalize(self, seeds: Seeds = ..., *, select: list[str], **options: Any) -> dict[str, Model]: ...

    def finalize(  # type: ignore[misc]
        self,
        seeds: Seeds = 10,
        *,
        select: str | list[str] | None = None,
        sources: Mapping[str, "Run"] | None = None,
        cv_plus: bool = True,
        progress: bool | None = None,
    ) -> Model | dict[str, Model]:
        """Freeze the selection, train it on all rows that are not reserved, calibrate it, and score the test set.

        Parameters
        ----------
        seeds
            The size of the ensemble, or its seeds. Consecutive seeds stop on different rows.
        select
            "one_se" for the simplest configuration within one standard error of the best, "rank1" for the best,
            an id, or a list of ids, which returns a model for each. By default `chosen`. The first call's
            selection is final.
        sources
            Other runs of the same configuration and samples, by name, whose folds can also calibrate bands.
        cv_plus
            Keep the fold models, which CV+ intervals need. After a search without `output_dir`, they are
            trained again.
        progress
            Whether to show a progress bar. By default, in terminals and notebooks.
        """
        members = as_seeds(seeds, self._search.seeds[0])
        runs = named_runs(self._search, {name: run._search for name, run in (sources or {}).items()})
        choice = self._ledger.freeze(select)
        with_folds = [name for name, run in runs.items() if cv_plus and suits_cv_plus(run.plan)]
        ensembles = finalize(runs, choice, members, with_folds, progress)
        for lack in filter(None, map(lack_of_skill, ensembles.values())):
            logger.warning("%s Its map is not to be trusted.", lack)
        models = {name: Model(one, self._samples) for name, one in ensembles.items()}
        return models[choice.configs[0]] if select is None or isinstance(select, str) else models

    def score_test_grid(self, *, progress: bool | None = None) -> Optimism:
        """After `finalize`, score every fold model on the test set, to measure the optimism of selecting there.

        Weights come from `output_dir`. Without one, and for scikit-learn estimators, the units are trained again.
        """
        return score_test_grid(self._search, self.selection, progress)

    def _summary(self) -> Summary:
        tuning, metric = self._search, self._search.metric
        floor = self.noise_floor.median_sd.xs(metric, level="metric").mean()
        facts = {
            "Folds": self.plan.design,
            "Rows": f"{len(self.plan.final)} to train and validate, {len(self.plan.test)} frozen for the test",
            "Units": f"{len(tuning.outcomes)}, of which {tuning.failed.sum()} failed",
            "Configurations": f"{len(tuning.grid)}, of which {tuning.stopped.sum()} were stopped in the race",
            "Noise floor": f"{floor:.3g} {metric} between seeds" if pd.notna(floor) else "not measured",
            "Chosen": f"{self.chosen} ({f'{self.selection.rule}, frozen' if self.selection else 'one_se'})",
        }
        columns = dict.fromkeys(["family", "target", metric, f"{metric}_sd", "nse", "rmse", "mae", "map_cost"])
        return Summary("xsoilcnn.Run", facts, self.summary[list(columns)].head(10))


def train(
    samples: xr.Dataset,
    model: ModelChoice = "cnn",
    *,
    resampling: Resampling = DEFAULT_DESIGN,
    tune_length: int = 10,
    n_seeds: int = 3,
    param_grid: ParamGrid | None = None,
    fixed: Mapping[str, Any] | None = None,
    metric: str = "ccc",
    race: bool = True,
    output_dir: str | os.PathLike[str] | None = None,
    storage_options: StorageOptions = None,
    random_state: int = 42,
    clamp: UserClamp = None,
    device: Device = None,
    progress: bool | None = None,
) -> Run:
    """Cross-validate configurations. Each (configuration, fold, seed) is one Dask task.

    Parameters
    ----------
    model
        A name from ``xs.list_models()``, a configuration such as ``xs.CNN(...)``, a scikit-learn regressor
        or pipeline, or a list of any of these.
    resampling
        A design, the plan that one made for these samples, or (train, validation) pairs of positions among them.
    tune_length
        How many configurations a name stands for: its default, then random ones.
    n_seeds
        Repetitions of each configuration in each fold.
    param_grid
        Lists of options by hyperparameter, whose every combination is tried in place of random ones.
    fixed
        Values, or lists of options, that override the search space. A tuple is one value.
    metric
        What ranks configurations: "ccc", "r2", "nse", "rpd", "rmse" or "mae", in native units.
    race
        Among four or more configurations of a family, stop those that clearly trail after the first folds.
        False runs every unit.
    output_dir, storage_options
        A folder or URL that keeps each unit as it finishes. The same call resumes there, and other inputs are
        refused.
    random_state
        The first seed, which also draws the configurations.
    clamp
        The range of predictions, such as (0, 100), with None for an open end. By default they stay at
        or above zero if all training values do, and a percentage stays at or below 100.
    device
        "cuda" trains networks on a GPU, here and in `finalize`. The model maps on any device.
    progress
        Whether to show a progress bar. By default, in terminals and notebooks.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> from sklearn.linear_model import Ridge
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=7, transform="log")
    >>> samples.dsm.train(Ridge(), param_grid={"alpha": [1, 1000]}).summary.alpha.tolist()
    [1, 1000]
    """
    return Run(
        tune(
            samples,
            model,
            resampling=resampling,
            tune_length=tune_length,
            n_seeds=n_seeds,
            param_grid=param_grid,
            fixed=fixed,
            metric=metric,
            race=race,
            output_dir=None if output_dir is None else Location(output_dir, storage_options),
            random_state=random_state,
            clamp=clamp,
            device=Hardware.of(device).device,
            progress=progress,
        ),
        samples,
    )
