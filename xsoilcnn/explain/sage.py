"""SAGE: the model's skill, shared among its variables by Shapley values (Covert, Lundberg and Lee 2020)."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer, require_choice
from xsoilcnn.ensemble.fitted_model import SeedEnsemble
from xsoilcnn.explain.attribution import choose_coalition_estimator, require_few_variables, shapley_values
from xsoilcnn.explain.data import Batch
from xsoilcnn.explain.results import Importance, sort_by_importance
from xsoilcnn.explain.runner import ImportanceRunner, Method
from xsoilcnn.explain.variables import Variables

LOSSES = {"mse": np.square, "mae": np.abs}
# The jackknife leaves no bias in a squared error, but some in an absolute one, which more backgrounds shrink.
BACKGROUNDS_PER_DRAW = {"mse": 4, "mae": 16}
# By default, rows × draws × backgrounds per draw stays within this.
DEFAULT_BUDGET = 32_000
# A standard error needs two draws.
MIN_DRAWS = 2
# A few more draws than the errors so far call for make another round unlikely.
DRAW_MARGIN = 1.1
# How far the sum of the values may be from the explained loss, as a share of the loss without predictors.
SUM_TOLERANCE = 1e-4
ROWS_PER_TASK = 128


@dataclass(frozen=True)
class SAGE(Method):
    """Measure how much of the model's skill each variable carries.

    The values add up to the loss that the model explains. Near-copies share their credit. A variable that does harm
    on held-out rows has a negative value.

    Parameters
    ----------
    estimator : {"auto", "exact", "sampled"}, default "auto"
        "exact" goes over all coalitions of up to ten variables, and "sampled" over random orders of the variables.
        "auto" is exact for up to four variables. Backgrounds are drawn at random in either case.
    max_rows : int or None, default 2000
        The most rows to measure on. If there are more, this many are drawn at random. None keeps them all.
    random_state : int, default 42
        Fixes the draws of rows, backgrounds, orders and bootstrap replicates.
    loss : {"mse", "mae"}, default "mse"
        The loss of the seeds' mean prediction, on the modelled scale.
    backgrounds : int, default 1000
        The number of training rows that stand in for a variable that is unknown.
    tolerance : float, default 0.05
        Drawing stops when every standard error is at most this share of the largest value.
    max_draws : int, optional
        The most draws for each row. With the squared error, the default is 4 for 2,000 rows, and more for fewer rows.
    """

    name = "SAGE"

    estimator: Literal["auto", "exact", "sampled"] = "auto"
    loss: Literal["mse", "mae"] = field(default="mse", kw_only=True)
    backgrounds: int = field(default=1000, kw_only=True)
    tolerance: float = field(default=0.05, kw_only=True)
    max_draws: int | None = field(default=None, kw_only=True)
    max_rows: int | None = field(default=2000, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("estimator", self.estimator, ["auto", "exact", "sampled"])
        require_choice("loss", self.loss, LOSSES)
        as_integer("backgrounds", self.backgrounds, 2)
        as_float("tolerance", self.tolerance)
        if self.max_draws is not None:
            as_integer("max_draws", self.max_draws, MIN_DRAWS)

    @property
    def max_training_rows(self) -> int:
        return self.backgrounds

    def resolve(self, ensemble: SeedEnsemble, variables: Variables) -> "SAGE":
        if self.estimator == "auto":
            return replace(self, estimator=choose_coalition_estimator(variables))
        if self.estimator == "exact":
            require_few_variables(variables)
        return self

    def measure(self, runner: ImportanceRunner) -> Importance:
        data = runner.data
        estimate = self._draw_until_converged(runner)
        errors = runner.modelled.mean(axis=0, dtype=np.float64) - data.transform.forward(runner.observed)
        model_loss = LOSSES[self.loss](errors).mean()
        explained_loss = estimate.baseline_loss - model_loss
        _require_additive(estimate, explained_loss)

        resampled = runner.bootstrap.means(estimate.values)
        by_seed = estimate.seed_values.mean(axis=1)
        table = runner.importance_table(
            data.variables.names,
            resampled,
            by_seed,
            se=estimate.se,
            seeds_positive=(by_seed > 0).sum(axis=0),
            share=resampled[0] / (explained_loss if explained_loss > 0 else np.nan),
        )
        loss_name = self.loss.upper()
        facts = {
            "Explained": (
                f"{explained_loss:.3g}: {loss_name} {estimate.baseline_loss:.3g} without predictors, "
                f"and {model_loss:.3g} with all"
            ),
            "Estimator": (
                f"{self.estimator}, {estimate.n_draws} draws a row; "
                f"errors up to {estimate.se.max():.2g}, for {self._allowed_error(estimate):.2g} asked"
            ),
        }
        fields = runner.result_fields(f"{loss_name} explained, of {runner.modelled_target}", **facts)
        return Importance(sort_by_importance(table), **fields)

    def _draw_until_converged(self, runner: ImportanceRunner) -> "_Estimate":
        """Draw in rounds, each as long as the errors so far call for, until they are small enough or draws run out."""
        affordable_draws = DEFAULT_BUDGET // (runner.data.n_rows * BACKGROUNDS_PER_DRAW[self.loss])
        max_draws = self.max_draws or max(MIN_DRAWS, affordable_draws)
        sums = np.zeros(())
        draws = range(MIN_DRAWS)
        while draws:
            by_batch = runner.map_batches(partial(self._sum_draws, draws), self.name, ROWS_PER_TASK)
            sums = sums + np.concatenate(by_batch, axis=1)
            estimate = _Estimate.from_sums(sums, n_draws=draws.stop)
            draws = range(estimate.n_draws, self._draws_needed(estimate, max_draws))
        return estimate

    def _allowed_error(self, estimate: "_Estimate") -> float:
        return float(self.tolerance * np.abs(estimate.values.mean(axis=0)).max())

    def _draws_needed(self, estimate: "_Estimate", max_draws: int) -> int:
        """Return the total number of draws, up to `max_draws`, that should bring the errors within the tolerance."""
        largest_error = estimate.se.max()
        allowed_error = self._allowed_error(estimate)
        if not largest_error > allowed_error:
            return estimate.n_draws
        if allowed_error == 0:
            return max_draws
        # Errors fall with the square root of the number of draws.
        return min(max_draws, math.ceil(DRAW_MARGIN * estimate.n_draws * (largest_error / allowed_error) ** 2))

    def _sum_draws(self, draws: range, batch: Batch) -> np.ndarray:
        """Sum the Shapley values of the batch's rows over `draws`.

        Returns
        -------
        ndarray of shape (2 + n_seeds, n_rows, n_variables + 1)
            The first axis holds the ensemble's squared values, its values, and then each seed's values. The last
            column is the worth of the empty coalition.
        """
        data = batch.data
        observed = data.transform.forward(data.observed[batch.rows, data.target])
        worth = partial(self._negative_loss, observed)
        is_exact = self.estimator == "exact"
        sums = np.zeros(())
        for draw in draws:
            # Drawn with replacement, since the jackknife takes the backgrounds to be independent.
            uniform = batch.uniform([self.random_state, draw, 1], BACKGROUNDS_PER_DRAW[self.loss])
            positions = (len(batch.backgrounds) * uniform).astype(int)
            donors = batch.backgrounds[positions.T]
            values, empty_worth = shapley_values(batch, donors, worth, is_exact, [self.random_state, draw, 2])
            terms = np.dstack([values, empty_worth])
            sums = sums + np.concatenate([terms[:1] ** 2, terms])
        return sums

    def _negative_loss(self, observed: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return each coalition's worth: minus the loss of its mean prediction over the backgrounds.

        A mean of few backgrounds is noisy, which inflates the loss of small coalitions, and so gives credit for
        varying rather than for being right. The jackknife measures that inflation and takes it out.

        Parameters
        ----------
        observed : ndarray of shape (n_rows,)
        predicted : ndarray of shape (n_coalitions, n_backgrounds, n_seeds, n_rows)

        Returns
        -------
        ndarray of shape (n_coalitions, 1 + n_seeds, n_rows)
            The worth for the seeds' mean, and then for each seed.
        """
        loss = LOSSES[self.loss]
        seed_mean = predicted.mean(axis=2, keepdims=True)
        errors = np.concatenate([seed_mean, predicted], axis=2) - observed
        n_backgrounds = errors.shape[1]
        error_sum = errors.sum(axis=1, keepdims=True)
        loss_with_all = loss(error_sum[:, 0] / n_backgrounds)
        loss_without_one = loss((error_sum - errors) / (n_backgrounds - 1)).mean(axis=1)
        return (n_backgrounds - 1) * loss_without_one - n_backgrounds * loss_with_all


class _Estimate(NamedTuple):
    """Each row's SAGE values, as means over `n_draws` draws.

    Attributes
    ----------
    values : ndarray of shape (n_rows, n_variables)
        The values of the seeds' mean prediction.
    seed_values : ndarray of shape (n_seeds, n_rows, n_variables)
    se : ndarray of shape (n_variables,)
        The standard errors, from drawing, of the mean of `values` over the rows.
    baseline_loss : float
        The mean loss when no variable is known.
    """

    values: np.ndarray
    seed_values: np.ndarray
    se: np.ndarray
    baseline_loss: float
    n_draws: int

    @classmethod
    def from_sums(cls, sums: np.ndarray, n_draws: int) -> "_Estimate":
        """Convert sums that are laid out as `SAGE._sum_draws` returns them."""
        mean_square = sums[0] / n_draws
        mean = sums[1] / n_draws
        n_rows = len(mean)
        row_variances = (mean_square - mean**2).clip(0)
        se = np.sqrt(row_variances.sum(axis=0) / (n_draws - 1)) / n_rows
        return cls(
            values=mean[:, :-1],
            seed_values=sums[2:, :, :-1] / n_draws,
            se=se[:-1],
            baseline_loss=-mean[:, -1].mean(),
            n_draws=n_draws,
        )


def _require_additive(estimate: _Estimate, explained_loss: float) -> None:
    """Raise ArithmeticError unless the values add up to the loss that the model explains."""
    total = estimate.values.sum() / len(estimate.values)
    if not abs(total - explained_loss) <= SUM_TOLERANCE * abs(estimate.baseline_loss):
        raise ArithmeticError(
            f"The SAGE values add up to {total:.6g}, but the model explains a loss of {explained_loss:.6g}. "
            "It does not give the same prediction twice, or depends on the rows predicted with it."
        )
