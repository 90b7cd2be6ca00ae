"""The result of feature selection, which trains like samples do."""

from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import join_names
from xsoilcnn._core.compute import Device, Hardware
from xsoilcnn._core.display import Summarised, Summary
from xsoilcnn.api.model import Model
from xsoilcnn.api.run import DEFAULT_DESIGN, Run, train
from xsoilcnn.folds.base import Resampling
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.registry import ModelChoice
from xsoilcnn.selection.search import Method, Search, search_predictors
from xsoilcnn.training.data import UserClamp
from xsoilcnn.training.tasks import Seeds

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class FeatureSelection(Summarised):
    """The predictors that cross-validation chose, from ``samples.dsm.select_features``."""

    def __init__(self, search: Search, samples: xr.Dataset, options: dict[str, Any]) -> None:
        self._search, self._samples, self._options = search, samples, options

    @property
    def selected(self) -> list[str]:
        """In the order added (forward), most needed first (recursive), or the samples' order (best subset)."""
        return self._search.selected

    @property
    def score(self) -> float:
        """The selected set's score. It chose the set, so it flatters it; the test set does not."""
        return float(self._search.tried.score[self._search.winner])

    @property
    def tried(self) -> pd.DataFrame:
        """Every set, in the order tried, with its score and standard error."""
        return self._search.tried.copy()

    @property
    def plan(self) -> FoldPlan:
        return self._search.plan

    @property
    def samples(self) -> xr.Dataset:
        """The samples with only the selected predictors."""
        return self._search.restrict(self._samples)

    def train(self, model: ModelChoice = None, **options: Any) -> Run:
        """``train`` on the selected predictors, by default with the same model and folds.

        Another design keeps the selection's test and calibration sets.
        """
        model = self._search.learner if model is None else model
        options = {"resampling": self.plan, "metric": self._search.metric, **self._options, **options}
        options["resampling"] = self._search.with_same_reserve(options["resampling"])
        return train(self.samples, model, **options)

    def finalize(self, seeds: Seeds = 10, **options: Any) -> Model:
        """The model to map: `train`, then ``Run.finalize`` with its keywords."""
        return self.train().finalize(seeds, **{"progress": self._options["progress"], **options})

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each set's score against its size."""
        return self._search.plot(ax)

    def _summary(self) -> Summary:
        search = self._search
        facts = {
            "Selected": join_names(self.selected, 30),
            "Score": f"{search.metric} {self.score:.4g}",
            "Search": f"{search.method}, {len(search.tried)} sets, {search.learner.family}",
            "Folds": self.plan.design,
        }
        best = search.best_by_size.set_index("size")
        shown = best[["score", "se"]].assign(predictors=[join_names(names, 5) for names in best.predictors])
        return Summary("xsoilcnn.FeatureSelection", facts, shown)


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
    """Keep the predictors that help on the folds. Spatial folds drop those that only mark a location.

    Each (set, fold, seed) is one Dask task. Test and calibration rows play no part. A categorical
    predictor is kept or dropped whole.

    Parameters
    ----------
    model
        A family's name, one configuration or a scikit-learn regressor.
    method
        "forward" tries every set of `min_features`, then adds one predictor at a time: about p² sets.
        "best_subset" tries all sets, for up to 15 predictors. "recursive" drops the least useful fifth
        at a time: about 20 sets for 150 predictors.
    metric
        "rmse", "mae", "ccc", "r2", "nse" or "rpd", in native units, as a mean over folds.
    within_se
        Prefer a smaller set unless a larger one is better by more than a standard error.
    pooled
        Score all out-of-fold rows together instead of fold by fold.
    early_stopping
        End a forward search at the first round that does not improve. Otherwise go on through all predictors.
    resampling, n_seeds, random_state, clamp, device, progress
        As in ``train``.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> from sklearn.linear_model import LinearRegression
    >>> cube, profiles = xs.example_landscape()
    >>> samples = cube.dsm.prepare(profiles, "soc_stock", windows=1, transform="log")
    >>> sorted(samples.dsm.select_features(LinearRegression(), within_se=True).selected)
    ['geology', 'ndvi']
    """
    shared: dict[str, Any] = {"n_seeds": n_seeds, "random_state": random_state, "clamp": clamp, "progress": progress}
    shared["device"] = Hardware.of(device).device
    search = search_predictors(
        samples,
        model,
        resampling=resampling,
        method=method,
        metric=metric,
        min_features=min_features,
        within_se=within_se,
        pooled=pooled,
        early_stopping=early_stopping,
        **shared,
    )
    return FeatureSelection(search, samples, shared)
