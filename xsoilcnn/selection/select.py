"""Running a search for predictors, and its record."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, get_args

import pandas as pd
import xarray as xr

from xsoilcnn._checks import listing, require_choice, whole_number
from xsoilcnn._figures import axes_or_new, literal
from xsoilcnn._warn import warn_user
from xsoilcnn.evaluation.ranking import direction
from xsoilcnn.folds.base import Design, Resampling
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.families import ModelChoice, as_learner
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE, Recipe
from xsoilcnn.selection import searches
from xsoilcnn.selection.trials import Judge
from xsoilcnn.training.data import TrainingData, UserClamp, planned
from xsoilcnn.training.seeds import consecutive_seeds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Method = Literal["forward", "best_subset", "recursive"]


@dataclass(frozen=True, eq=False)
class Search:
    """A finished search. `tried` has a line per set, in the order tried, and `winner` is the selected line."""

    method: str
    metric: str
    learner: Learner
    plan: FoldPlan
    tried: pd.DataFrame
    winner: int

    @property
    def best_by_size(self) -> pd.DataFrame:
        scored = self.tried.dropna(subset="score")
        return scored.loc[(direction(self.metric) * scored.score).groupby(scored["size"]).idxmax()]

    @property
    def selected(self) -> list[str]:
        return list(self.tried.predictors[self.winner])

    def restrict(self, samples: xr.Dataset) -> xr.Dataset:
        """`samples` with only the selected predictors, and with this search in their recipe."""
        recipe, reserved = Recipe.of(samples), [*self.plan.test_ids, *self.plan.calibration_ids]
        record = {"method": self.method, "candidates": samples.sizes["predictor"], "reserved": reserved}
        noted = replace(recipe, options=recipe.options | {"selection": record})
        kept = samples.isel(predictor=samples["predictor"].isin(self.selected).values)
        return kept.assign_attrs({RECIPE_ATTRIBUTE: noted.to_json()})

    def with_same_reserve(self, resampling: Resampling) -> Resampling:
        if not isinstance(resampling, Design) or resampling.test_ids is not None:
            return resampling
        return replace(resampling, test_ids=self.plan.test_ids, calibration_ids=self.plan.calibration_ids)

    def plot(self, ax: "Axes | None") -> "Axes":
        ax, best, winner = axes_or_new(ax), self.best_by_size, self.tried.loc[self.winner]
        ax.scatter(self.tried["size"], self.tried.score, s=10, color="0.7", label="sets tried")
        ax.errorbar(best["size"], best.score, best.se, fmt="o-", capsize=3, label="best of its size, ± se")
        ax.plot(winner["size"], winner.score, "*", color="tab:red", markersize=16, zorder=5, label="selected")
        ax.set(xlabel="Number of predictors", ylabel=f"Cross-validated {self.metric.upper()}")
        ax.set_title(literal(f"Selected: {listing(winner.predictors, 5)}"), fontsize="medium")
        ax.locator_params(axis="x", integer=True)
        ax.legend(frameon=False)
        return ax


def search_predictors(
    dataset: xr.Dataset,
    model: ModelChoice,
    *,
    resampling: Resampling,
    method: Method,
    metric: str,
    min_features: int,
    within_se: bool,
    pooled: bool,
    early_stopping: bool,
    n_seeds: int,
    random_state: int,
    clamp: UserClamp,
    device: str,
    progress: bool | None,
) -> Search:
    require_choice("method", method, get_args(Method))
    direction(metric)
    seeds = consecutive_seeds(random_state, n_seeds)
    if method == "best_subset":
        searches.require_few_subsets(dataset.sizes.get("predictor", 0))
    samples, plan = planned(dataset, resampling)
    learner = as_learner(model).adapted(samples.windows)
    data = TrainingData.load(samples, plan, learner.used_windows[-1], clamp, device)
    names = [predictor.name for predictor in data.recipe.predictors]
    if whole_number("min_features", min_features) > len(names):
        raise ValueError(f"min_features is {min_features}, but only {len(names)} predictors vary. Lower it.")

    judge = Judge(data, plan, learner, seeds, metric, pooled, progress)
    if within_se and (judge.pooled or len(plan.folds) < 2):
        raise ValueError("A pooled score, as tiny folds get, or a single fold has no standard error. Drop within_se.")
    if method == "forward":
        winner = searches.forward(judge, min_features, within_se, early_stopping)
    else:
        winner = {"best_subset": searches.best_subset, "recursive": searches.recursive}[method](
            judge, min_features, within_se
        )
    errors = [trial.error for trial in judge.trials if trial.error]
    if pd.isna(winner.score):
        raise errors[0] if errors else ValueError(f"No set of predictors has a {metric}. Use metric='rmse'.")
    if errors:
        warn_user(f"{len(errors)} sets failed and have no score. The first: {errors[0]}")
    lines = [
        (
            tuple(names[index] for index in trial.subset),
            len(trial.subset),
            trial.score,
            trial.se,
            str(trial.error or ""),
        )
        for trial in judge.trials
    ]
    tried = pd.DataFrame(lines, columns=["predictors", "size", "score", "se", "error"])
    return Search(method, metric, learner, plan, tried, next(i for i, t in enumerate(judge.trials) if t is winner))
