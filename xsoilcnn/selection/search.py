"""The searches through sets of predictors, and their record."""

import math
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING, Literal, get_args

import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_integer, join_names, require_choice
from xsoilcnn._core.display import axes_or_new, escape_mathtext
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.evaluation.ranking import direction
from xsoilcnn.folds.base import Design, Resampling
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.learners.registry import ModelChoice, as_learner
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE, Recipe
from xsoilcnn.selection import search as searches
from xsoilcnn.selection.scoring import SubsetScorer, Trial
from xsoilcnn.training.data import TrainingData, UserClamp, planned
from xsoilcnn.training.tasks import consecutive_seeds

MAX_BEST_SUBSET = 15
ELIMINATED_SHARE = 0.2


def forward(judge: SubsetScorer, smallest: int, within_se: bool, early_stopping: bool) -> Trial:
    """Start from the best set of `smallest`, and add the predictor that helps most (Meyer et al. 2018)."""
    everything = range(judge.n_predictors)
    best = current = judge.best_of(list(combinations(everything, smallest)))
    while remaining := [predictor for predictor in everything if predictor not in current.subset]:
        current = judge.best_of([(*current.subset, predictor) for predictor in remaining])
        if current.gain > best.gain + _margin(best, within_se):
            best = current
        elif early_stopping:
            break
    return best


def require_few_subsets(n_predictors: int) -> None:
    if n_predictors > MAX_BEST_SUBSET:
        raise ValueError(
            f"{n_predictors} predictors have 2^{n_predictors} subsets, and the limit is "
            f"{MAX_BEST_SUBSET} predictors. Use method='forward' or method='recursive'."
        )


def best_subset(judge: SubsetScorer, smallest: int, within_se: bool) -> Trial:
    """Try every set."""
    sizes = range(smallest, judge.n_predictors + 1)
    winners = [judge.best_of(list(combinations(range(judge.n_predictors), size))) for size in sizes]
    return _smallest_near_best(winners, within_se)


def recursive(judge: SubsetScorer, smallest: int, within_se: bool) -> Trial:
    """Start from all predictors, and drop the fifth that the models miss least, down to `smallest`."""
    rounds = [judge.ranked(tuple(range(judge.n_predictors)))]
    while (size := len(rounds[-1].subset)) > smallest and rounds[-1].error is None:
        kept = max(smallest, min(size - 1, math.ceil(size * (1 - ELIMINATED_SHARE))))
        rounds.append(judge.ranked(rounds[-1].subset[:kept]))
    return _smallest_near_best(rounds[::-1], within_se)


def _margin(trial: Trial, within_se: bool) -> float:
    return trial.se if within_se and math.isfinite(trial.se) else 0.0


def _smallest_near_best(rising_in_size: list[Trial], within_se: bool) -> Trial:
    best = max(rising_in_size, key=lambda trial: trial.gain)
    return next(trial for trial in rising_in_size if trial.gain >= best.gain - _margin(best, within_se))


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
        ax.set_title(escape_mathtext(f"Selected: {join_names(winner.predictors, 5)}"), fontsize="medium")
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
    if as_integer("min_features", min_features) > len(names):
        raise ValueError(f"min_features is {min_features}, but only {len(names)} predictors vary. Lower it.")

    judge = SubsetScorer(data, plan, learner, seeds, metric, pooled, progress)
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
