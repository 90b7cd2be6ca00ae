"""Running a search through sets of predictors, and what can be done with its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import pandas as pd
import xarray as xr

from xsoilcnn._core.checks import as_integer, join_names, require_choice
from xsoilcnn._core.compute import Device, Hardware
from xsoilcnn._core.display import Summary, axes_or_new, escape_mathtext
from xsoilcnn._core.warnings import warn_user
from xsoilcnn.evaluation.ranking import metric_direction
from xsoilcnn.folds.base import Design, Resampling
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.learners.protocol import Learner
from xsoilcnn.learners.registry import ModelChoice, as_learner
from xsoilcnn.samples.recipe import RECIPE_ATTRIBUTE, Recipe
from xsoilcnn.selection.methods import (
    best_subset_selection,
    forward_selection,
    recursive_elimination,
    require_few_subsets,
)
from xsoilcnn.selection.scoring import SubsetScorer, Trial
from xsoilcnn.training.data import TrainingData, UserClamp, samples_and_plan
from xsoilcnn.training.tasks import consecutive_seeds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Method = Literal["forward", "best_subset", "recursive"]


@dataclass(frozen=True, eq=False)
class SelectionResult:
    """A finished search through sets of predictors.

    Attributes
    ----------
    tried : pandas.DataFrame
        A row for each set, in the order tried.
    selected_row : int
        The row of `tried` that was selected.
    shared_options : dict
        The keywords of the search that ``train`` takes too.
    """

    method: str
    metric: str
    learner: Learner
    plan: FoldPlan
    tried: pd.DataFrame
    selected_row: int
    shared_options: dict[str, Any]

    @property
    def selected(self) -> list[str]:
        """The names of the selected predictors."""
        return list(self.tried.predictors[self.selected_row])

    @property
    def score(self) -> float:
        """The score of the selected predictors."""
        return float(self.tried.score[self.selected_row])

    @property
    def best_by_size(self) -> pd.DataFrame:
        """The rows of `tried` with the best set of each size."""
        scored = self.tried.dropna(subset="score")
        gains = metric_direction(self.metric) * scored.score
        return scored.loc[gains.groupby(scored["size"]).idxmax()]

    def restrict(self, samples: xr.Dataset) -> xr.Dataset:
        """Return `samples` with only the selected predictors, and with a record of this search in their recipe."""
        record = {
            "method": self.method,
            "candidates": samples.sizes["predictor"],
            "reserved": [*self.plan.test_ids, *self.plan.calibration_ids],
        }
        recipe = Recipe.from_dataset(samples)
        recipe = replace(recipe, options=recipe.options | {"selection": record})
        restricted = samples.isel(predictor=samples["predictor"].isin(self.selected).values)
        return restricted.assign_attrs({RECIPE_ATTRIBUTE: recipe.to_json()})

    def train_options(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keywords for ``train`` that repeat this search's, apart from the user's `overrides`."""
        options = {"resampling": self.plan, "metric": self.metric, **self.shared_options, **overrides}
        design = options["resampling"]
        # Rows that helped to select the predictors must not end up in the test or calibration set of another design.
        if isinstance(design, Design) and design.test_ids is None:
            plan = self.plan
            options["resampling"] = replace(design, test_ids=plan.test_ids, calibration_ids=plan.calibration_ids)
        return options

    def plot(self, ax: "Axes | None") -> "Axes":
        """Draw each set's score against its size."""
        ax = axes_or_new(ax)
        best = self.best_by_size
        ax.scatter(self.tried["size"], self.tried.score, s=10, color="0.7", label="sets tried")
        ax.errorbar(best["size"], best.score, best.se, fmt="o-", capsize=3, label="best of its size, ± se")
        ax.plot(len(self.selected), self.score, "*", color="tab:red", markersize=16, zorder=5, label="selected")
        ax.set(xlabel="Number of predictors", ylabel=f"Cross-validated {self.metric.upper()}")
        ax.set_title(escape_mathtext(f"Selected: {join_names(self.selected, 5)}"), fontsize="medium")
        ax.locator_params(axis="x", integer=True)
        ax.legend(frameon=False)
        return ax

    def summarise(self) -> Summary:
        """Return what a `FeatureSelection` prints."""
        facts = {
            "Selected": join_names(self.selected, 30),
            "Score": f"{self.metric} {self.score:.4g}",
            "Search": f"{self.method}, {len(self.tried)} sets, {self.learner.family}",
            "Folds": self.plan.design,
        }
        best = self.best_by_size.set_index("size")
        table = best[["score", "se"]].assign(predictors=[join_names(names, 5) for names in best.predictors])
        return Summary("xsoilcnn.FeatureSelection", facts, table)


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
    device: Device,
    progress: bool | None,
) -> SelectionResult:
    """Select among the predictors of the samples in `dataset`. ``dsm.select_features`` documents the options."""
    device = Hardware.from_arguments(device).device
    require_choice("method", method, get_args(Method))
    metric_direction(metric)  # Refuses an unknown metric before anything is loaded.
    seeds = consecutive_seeds(random_state, n_seeds)
    if method == "best_subset":
        require_few_subsets(dataset.sizes.get("predictor", 0))

    samples, plan = samples_and_plan(dataset, resampling)
    learner = as_learner(model).adapted(samples.windows)
    data = TrainingData.load(samples, plan, learner.used_windows[-1], clamp, device)
    names = [predictor.name for predictor in data.recipe.predictors]
    if as_integer("min_features", min_features) > len(names):
        raise ValueError(f"min_features is {min_features}, but only {len(names)} predictors vary. Lower it.")
    scorer = SubsetScorer(data, plan, learner, seeds, metric, pooled, progress)
    if within_se and (scorer.is_pooled or len(plan.folds) < 2):
        raise ValueError("A pooled score, as tiny folds get, or a single fold has no standard error. Drop within_se.")

    if method == "forward":
        selected = forward_selection(scorer, min_features, within_se, early_stopping)
    elif method == "best_subset":
        selected = best_subset_selection(scorer, min_features, within_se)
    else:
        selected = recursive_elimination(scorer, min_features, within_se)
    _report_failures(scorer.trials, selected, metric)

    shared_options = {
        "n_seeds": n_seeds,
        "random_state": random_state,
        "clamp": clamp,
        "device": device,
        "progress": progress,
    }
    tried = _trials_table(scorer.trials, names)
    return SelectionResult(method, metric, learner, plan, tried, scorer.trials.index(selected), shared_options)


def _report_failures(trials: Sequence[Trial], selected: Trial, metric: str) -> None:
    """Raise an error if even the `selected` set has no score. Otherwise warn of any sets that failed."""
    errors = [trial.error for trial in trials if trial.error]
    if pd.isna(selected.score):
        if errors:
            raise errors[0]
        raise ValueError(f"No set of predictors has a {metric}. Use metric='rmse'.")
    if errors:
        warn_user(f"{len(errors)} sets failed and have no score. The first: {errors[0]}")


def _trials_table(trials: Sequence[Trial], names: Sequence[str]) -> pd.DataFrame:
    """Return a row for each trial, with its predictors under their `names`."""
    return pd.DataFrame(
        {
            "predictors": tuple(names[position] for position in trial.subset),
            "size": len(trial.subset),
            "score": trial.score,
            "se": trial.se,
            "error": str(trial.error or ""),
        }
        for trial in trials
    )
