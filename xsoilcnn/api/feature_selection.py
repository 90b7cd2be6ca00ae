"""`select_features`, and its result, which trains as samples do."""

from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from xsoilcnn._core.compute import Device
from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn.api.model import Model
from xsoilcnn.api.run import DEFAULT_DESIGN, Run, train
from xsoilcnn.folds.base import Resampling
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.registry import ModelChoice
from xsoilcnn.selection.search import Method, SelectionResult, search_predictors
from xsoilcnn.training.data import UserClamp
from xsoilcnn.training.tasks import Seeds

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class FeatureSelection(Summarised):
    """The predictors that cross-validation chose, as ``samples.dsm.select_features`` returns them."""

    def __init__(self, result: SelectionResult, samples: xr.Dataset) -> None:
        self._result = result
        self._samples = samples

    @property
    def selected(self) -> list[str]:
        """The names of the selected predictors.

        They come in the order added (forward), most needed first (recursive), or in the samples' order (best subset).
        """
        return self._result.selected

    @property
    def score(self) -> float:
        """The selected set's score.

        The set was chosen by it, so it flatters the set. A score on the test set does not.
        """
        return self._result.score

    @property
    def tried(self) -> pd.DataFrame:
        """Every set, in the order tried, with its score and standard error."""
        return self._result.tried.copy()

    @property
    def plan(self) -> FoldPlan:
        """The folds that scored the sets, and the rows that were reserved."""
        return self._result.plan

    @property
    def samples(self) -> xr.Dataset:
        """The samples with only the selected predictors."""
        return self._result.restrict(self._samples)

    def train(self, model: ModelChoice = None, **options: Any) -> Run:
        """Cross-validate on the selected predictors, by default with the same model and folds.

        Parameters
        ----------
        model : str, Learner, scikit-learn regressor or list, optional
            As in ``samples.dsm.train``. By default, the model that selected the predictors.
        **options : dict
            Other keywords of ``samples.dsm.train``. Those that ``select_features`` was given are their defaults.
            Another design keeps the selection's test and calibration sets.

        Returns
        -------
        Run
            The scores of all configurations.
        """
        if model is None:
            model = self._result.learner
        return train(self.samples, model, **self._result.train_options(options))

    def finalize(self, seeds: Seeds = 10, **options: Any) -> Model:
        """Train on the selected predictors with the same model and folds, and finalise that run.

        Parameters
        ----------
        seeds : int or list of int, default 10
            The size of the ensemble, or its seeds.
        **options : dict
            Other keywords of ``Run.finalize``.

        Returns
        -------
        Model
            The model to map with.
        """
        options.setdefault("progress", self._result.shared_options["progress"])
        return self.train().finalize(seeds, **options)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each set's score against its size.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default, in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        return self._result.plot(ax)

    def _summary(self) -> Summary:
        return self._result.summarise()


def select_features(
    samples: xr.Dataset,
    model: ModelChoice = "rf",
    *,
    resampling: Resampling = DEFAULT_DESIGN,
    method: Method = "forward",
    metric: str = "rmse",
    min_features: int = 2,
    within_se: bool = False,
    pooled: bool = False,
    early_stopping: bool = True,
    n_seeds: int = 1,
    random_state: int = 42,
    clamp: UserClamp = None,
    device: Device = None,
    progress: bool | None = None,
) -> FeatureSelection:
    """Keep the predictors that help on the folds.

    Spatial folds drop those that only mark a location. Test and calibration rows play no part, and a categorical
    predictor is kept or dropped whole. Each set of predictors in each fold from each seed is one Dask task.

    Parameters
    ----------
    model : str, Learner or scikit-learn regressor, default "rf"
        A family's name, one configuration, or a scikit-learn regressor.
    resampling : design, FoldPlan or list of pairs, default SpatialCV()
        A design, the plan that one made for these samples, or (train, validation) pairs of positions among them.
    method : {"forward", "best_subset", "recursive"}, default "forward"
        "forward" tries every set of `min_features`, then adds one predictor at a time: about p² sets of p predictors.
        "best_subset" tries all sets, for up to 15 predictors. "recursive" drops the least useful fifth
        at a time: about 20 sets for 150 predictors.
    metric : {"rmse", "mae", "ccc", "r2", "nse", "rpd"}, default "rmse"
        What ranks the sets, in native units, as a mean over folds.
    min_features : int, default 2
        The size of the smallest sets that are tried.
    within_se : bool, default False
        Whether to prefer a smaller set unless a larger one is better by more than a standard error.
    pooled : bool, default False
        Whether to score all out-of-fold rows together instead of fold by fold.
    early_stopping : bool, default True
        Whether a forward search ends at the first round that does not improve, or goes on through all predictors.
    n_seeds : int, default 1
        Repetitions of each set in each fold.
    random_state : int, default 42
        The first seed.
    clamp : tuple of (float or None), optional
        The range of predictions, as in ``samples.dsm.train``.
    device : str or torch.device, optional
        "cuda" trains networks on a GPU. By default, on the CPU.
    progress : bool, optional
        Whether to show a progress bar. By default, in terminals and notebooks.

    Returns
    -------
    FeatureSelection
        The selected predictors and every set that was tried. Its `finalize` returns a model on those predictors.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> from sklearn.linear_model import LinearRegression
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=1, transform="log")
    >>> sorted(samples.dsm.select_features(LinearRegression(), within_se=True).selected)
    ['geology', 'ndvi']
    """
    result = search_predictors(
        samples,
        model,
        resampling=resampling,
        method=method,
        metric=metric,
        min_features=min_features,
        within_se=within_se,
        pooled=pooled,
        early_stopping=early_stopping,
        n_seeds=n_seeds,
        random_state=random_state,
        clamp=clamp,
        device=device,
        progress=progress,
    )
    return FeatureSelection(result, samples)
