"""`train`, and its result, from which a model is finalised."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, overload

import pandas as pd
import xarray as xr

from xsoilcnn._core.compute import Device
from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn._core.storage import StorageOptions
from xsoilcnn.api.model import Model
from xsoilcnn.ensemble.fitted_model import FittedModel
from xsoilcnn.evaluation.tables import Breakdown
from xsoilcnn.explain.results import Importance
from xsoilcnn.explain.runner import Method
from xsoilcnn.folds.base import Resampling
from xsoilcnn.folds.designs import SpatialCV
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.learners.registry import ModelChoice, ParamGrid
from xsoilcnn.training.choice import Choice, ChoiceStore, Select, summarise_run
from xsoilcnn.training.data import UserClamp
from xsoilcnn.training.final import finalize, fit_provisional_model
from xsoilcnn.training.optimism import Optimism, score_test_grid
from xsoilcnn.training.report import plot_ranking
from xsoilcnn.training.results import SearchResult, compare
from xsoilcnn.training.search import cross_validate
from xsoilcnn.training.tasks import Seeds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DEFAULT_DESIGN = SpatialCV()


class Run(Summarised):
    """Configurations scored on shared folds, as ``samples.dsm.train`` returns them.

    The test set is untouched until `finalize`.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> run = xs.example_run()
    >>> run.chosen, len(run.scores), bool(run.summary.ccc.item() > 0.5)
    ('cfg_001', 3, True)
    """

    def __init__(self, search: SearchResult, samples: xr.Dataset) -> None:
        self._search = search
        self._selection_store = ChoiceStore(search)
        self._samples = samples

    @property
    def plan(self) -> FoldPlan:
        """The folds, and the rows that are reserved for testing and calibration."""
        return self._search.plan

    @property
    def configs(self) -> dict[str, Learner]:
        """The configurations, by ids such as "cfg_001"."""
        return dict(self._search.grid)

    @property
    def chosen(self) -> str:
        """The id that `finalize` froze; until then, the simplest within one standard error of the best."""
        return self._selection_store.chosen

    @property
    def selection(self) -> Choice | None:
        """The choice that `finalize` froze, or None until it has."""
        return self._selection_store.choice

    @property
    def scores(self) -> pd.DataFrame:
        """The nine metrics in native units, or the `error`, of each configuration, fold, seed and target."""
        return self._search.scores.copy()

    @property
    def summary(self) -> pd.DataFrame:
        """Each metric's mean, sd and se over the folds, by configuration and with the best first.

        Seeds are averaged before folds. A configuration with a `failed` unit, or one `stopped` in the race, has no rank
        and no scores. `map_cost` is roughly the core seconds that one seed takes to map a million cells.
        """
        return self._search.summary.copy()

    @property
    def noise_floor(self) -> pd.DataFrame:
        """How much each metric moves with the seed alone.

        A smaller gap between two configurations is no evidence that one is better.
        """
        return self._search.noise_floor

    @property
    def predictions(self) -> pd.DataFrame:
        """The chosen configuration's out-of-fold rows, with `observed` and `predicted` in native units."""
        return self.out_of_fold(self.chosen)

    def out_of_fold(self, config: str) -> pd.DataFrame:
        """Return what `predictions` holds, for any configuration.

        Parameters
        ----------
        config : str
            The configuration's id.

        Returns
        -------
        pandas.DataFrame
            A row for each validated sample and measured target, with its `fold`, and `observed` and `predicted` in
            native units. A prediction is the median of the seeds that held the sample out.
        """
        return self._search.out_of_fold(config)

    def metrics(self, by: Breakdown = None, *, config: str | None = None) -> pd.DataFrame:
        """Score the out-of-fold rows.

        Parameters
        ----------
        by : {None, "fold", "quantile"}, default None
            Whether to pool all rows, score each fold, or score each quantile group of the target.
        config : str, optional
            A configuration's id. By default, the chosen one.

        Returns
        -------
        pandas.DataFrame
            The nine metrics by target, in native units and on the modelled scale.
        """
        return self._search.out_of_fold_metrics(config or self.chosen, by)

    def compare(
        self, other: "Run | str", *, config: str | None = None, other_config: str | None = None, corrected: bool = True
    ) -> pd.DataFrame:
        """Compare this run's metrics with another's on the same folds.

        Parameters
        ----------
        other : Run or str
            Another run, of any family, or the id of another configuration of this run.
        config : str, optional
            The configuration of this run. By default, the chosen one.
        other_config : str, optional
            The configuration of the other run. By default, its chosen one.
        corrected : bool, default True
            Whether to widen the interval, because folds share training rows and so vary less than new data would.

        Returns
        -------
        pandas.DataFrame
            By target and metric: the means of `this` and the `other`, and their `difference` with its paired 95%
            interval and p-value.
        """
        config = config or self.chosen
        if isinstance(other, str):
            return compare(self._search, config, self._search, other, corrected)
        return compare(self._search, config, other._search, other_config or other.chosen, corrected)

    def importance(
        self, method: str | Method = "permutation", *, config: str | None = None, **options: Any
    ) -> Importance:
        """Measure importance with a configuration's fold models, on their validation rows.

        It freezes nothing. After a search without `output_dir`, those models are trained again.

        Parameters
        ----------
        method : str or importance method, default "permutation"
            As in ``Model.importance``.
        config : str, optional
            A configuration's id. By default, the chosen one.
        **options : dict
            Other keywords of ``Model.importance``, apart from `rows`.

        Returns
        -------
        Importance
            What ``Model.importance`` returns for that method.
        """
        fitted = fit_provisional_model(self._search, config or self.chosen, options.get("progress"))
        return Model(fitted, self._samples).importance(method, rows="folds", **options)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each finished configuration's score with its standard error, best first.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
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
        seeds : int or list of int, default 10
            The size of the ensemble, or its seeds. Consecutive seeds set different rows aside for early stopping.
        select : {"one_se", "rank1"}, str or list of str, optional
            "one_se" takes the simplest configuration within one standard error of the best, and "rank1" the best.
            An id, or a list of ids, takes those. By default, `chosen`. The first call's selection is final.
        sources : dict of str to Run, optional
            Other runs of the same configuration and samples, by name, whose folds can also calibrate bands.
        cv_plus : bool, default True
            Whether to keep the fold models, which CV+ intervals need. After a search without `output_dir`, they are
            trained again.
        progress : bool, optional
            Whether to show a progress bar. By default, in terminals and notebooks.

        Returns
        -------
        Model or dict of str to Model
            The model to map with. If `select` is a list, a model for each id.

        Examples
        --------
        >>> import xsoilcnn as xs
        >>> cube, profiles = xs.example_landscape()
        >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=3, transform="log")
        >>> run = samples.dsm.train(xs.RandomForest(10), param_grid={"min_samples_leaf": [3, 100]}, n_seeds=1)
        >>> model = run.finalize(seeds=2, select="rank1")
        >>> model.config.min_samples_leaf, model.seeds
        (3, [42, 43])
        """
        searches = {name: run._search for name, run in (sources or {}).items()}
        fitted_models = finalize(
            self._selection_store, seeds, select=select, sources=searches, cv_plus=cv_plus, progress=progress
        )
        return as_models(fitted_models, self._samples, select)

    def score_test_grid(self, *, progress: bool | None = None) -> Optimism:
        """Score every fold model on the test set, to measure the optimism of selecting there.

        It is allowed only after `finalize`. Weights come from `output_dir`. Without one, and for scikit-learn
        estimators, the units are trained again.

        Parameters
        ----------
        progress : bool, optional
            Whether to show a progress bar. By default, in terminals and notebooks.

        Returns
        -------
        Optimism
            The test scores of all finished configurations, and the best one's lead over the chosen one.
        """
        return score_test_grid(self._search, self.selection, progress)

    def _summary(self) -> Summary:
        return summarise_run(self._selection_store)


def as_models(
    fitted_models: Mapping[str, FittedModel], samples: xr.Dataset, select: Select
) -> Model | dict[str, Model]:
    """Return a model for each id if `select` is a list, and otherwise the first model."""
    models = {config: Model(fitted, samples) for config, fitted in fitted_models.items()}
    if select is None or isinstance(select, str):
        return next(iter(models.values()))
    return models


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
    """Cross-validate configurations of one or more model families.

    Each unit, which is one configuration in one fold from one seed, is one Dask task.

    Parameters
    ----------
    model : str, Learner, scikit-learn regressor or list, default "cnn"
        A name from ``xs.list_models()``, a configuration such as ``xs.CNN(...)``, a scikit-learn regressor
        or pipeline, or a list of any of these.
    resampling : design, FoldPlan or list of pairs, default SpatialCV()
        A design, the plan that one made for these samples, or (train, validation) pairs of positions among them.
    tune_length : int, default 10
        How many configurations a name stands for: its default, then random ones.
    n_seeds : int, default 3
        Repetitions of each configuration in each fold.
    param_grid : dict or list of dict, optional
        Lists of options by hyperparameter, whose every combination is tried in place of random ones.
    fixed : dict, optional
        Values, or lists of options, that override the search space. A tuple is one value.
    metric : {"ccc", "r2", "nse", "rpd", "rmse", "mae"}, default "ccc"
        What ranks the configurations, in native units.
    race : bool, default True
        Among four or more configurations of a family, stop those that clearly trail after the first folds.
        False runs every unit.
    output_dir : str or path, optional
        A folder or URL that keeps each unit as it finishes. The same call resumes there, and other inputs are
        refused.
    storage_options : dict, optional
        What fsspec needs to reach a remote `output_dir`.
    random_state : int, default 42
        The first seed, which also draws the configurations.
    clamp : tuple of (float or None), optional
        The range of predictions, such as (0, 100), with None for an open end. By default they stay at
        or above zero if all training values do, and a percentage stays at or below 100.
    device : str or torch.device, optional
        "cuda" trains networks on a GPU, here and in `finalize`. By default, on the CPU. The model maps on any device.
    progress : bool, optional
        Whether to show a progress bar. By default, in terminals and notebooks.

    Returns
    -------
    Run
        The scores of all configurations. ``run.finalize()`` turns one of them into a model.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> from sklearn.linear_model import Ridge
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=7, transform="log")
    >>> samples.dsm.train(Ridge(), param_grid={"alpha": [1, 1000]}).summary.alpha.tolist()
    [1, 1000]
    """
    search = cross_validate(
        samples,
        model,
        resampling=resampling,
        tune_length=tune_length,
        n_seeds=n_seeds,
        param_grid=param_grid,
        fixed=fixed,
        metric=metric,
        race=race,
        output_dir=output_dir,
        storage_options=storage_options,
        random_state=random_state,
        clamp=clamp,
        device=device,
        progress=progress,
    )
    return Run(search, samples)
