"""SAGE: the model's skill, shared among its variables by Shapley values (Covert, Lundberg and Lee 2020)."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np

from xsoilcnn._core.checks import as_float, as_integer, require_choice
from xsoilcnn.ensemble.fitted_model import SeedEnsemble
from xsoilcnn.explain.attribution import CHEAP_EXACT, require_few, shapley_draw
from xsoilcnn.explain.data import Batch
from xsoilcnn.explain.results import Importance, ranked
from xsoilcnn.explain.runner import ImportanceRunner, Method
from xsoilcnn.explain.variables import Variables

LOSSES = {"mse": np.square, "mae": np.abs}
# The jackknife leaves no bias in a squared error, but some in an absolute one, which more backgrounds shrink.
BACKGROUNDS_PER_DRAW = {"mse": 4, "mae": 16}
# By default, rows × draws × backgrounds per draw stays within this.
BUDGET = 32_000
ROWS_PER_TASK = 128


@dataclass(frozen=True)
class SAGE(Method):
    """How much of the model's skill does each variable carry? The values add up to the loss that it explains.

    Near-copies share their credit. A variable that does harm on held-out rows has a negative value.

    Parameters
    ----------
    estimator
        "exact" over all coalitions of up to ten variables, or "sampled" over random orders. "auto" is exact for up
        to four. Backgrounds are drawn in either case.
    loss
        "mse" or "mae" of the seeds' mean, on the modelled scale.
    backgrounds
        How many training rows stand for a variable that is unknown.
    tolerance, max_draws
        Drawing stops when every standard error is this share of the largest value, or after `max_draws` for each
        row. By default that limit is 4 for 2,000 rows, and more for fewer.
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
            as_integer("max_draws", self.max_draws, 2)

    @property
    def training_rows(self) -> int:
        return self.backgrounds

    def settled(self, committee: SeedEnsemble, variables: Variables) -> "SAGE":
        if self.estimator == "auto":
            return replace(self, estimator="exact" if len(variables) <= CHEAP_EXACT else "sampled")
        if self.estimator == "exact":
            require_few(variables)
        return self

    def measure(self, inquiry: ImportanceRunner) -> Importance:
        rows = inquiry.study.n_rows
        most = self.max_draws or max(2, BUDGET // (rows * BACKGROUNDS_PER_DRAW[self.loss]))
        sums, done, wanted = np.zeros(()), 0, 2
        while done < wanted:
            parts = inquiry.over_rows(partial(self._sums, range(done, wanted)), self.name, ROWS_PER_TASK)
            sums, done = sums + np.concatenate(parts, axis=1), wanted
            square, mean, by_seed = sums[0] / done, sums[1] / done, sums[2:, :, :-1] / done
            se = np.sqrt((square - mean**2).clip(0).sum(axis=0) / (done - 1))[:-1] / rows
            allowed = self.tolerance * np.abs(mean[:, :-1].mean(axis=0)).max()
            if se.max() > allowed:
                wanted = min(most, math.ceil(1.1 * done * (se.max() / allowed) ** 2) if allowed else most)

        values, ignorant = mean[:, :-1], -mean[:, -1].mean()
        errors = inquiry.modelled.mean(axis=0, dtype=np.float64) - inquiry.study.transform.forward(inquiry.observed)
        informed = LOSSES[self.loss](errors).mean()
        if not abs((total := values.sum() / rows) - (explained := ignorant - informed)) <= 1e-4 * abs(ignorant):
            raise ArithmeticError(
                f"The SAGE values add up to {total:.6g}, but the model explains a loss of {explained:.6g}. It does not "
                "give the same prediction twice, or depends on the rows predicted with it."
            )
        resampled, by_seed = inquiry.bootstrap.means(values), by_seed.mean(axis=1)
        columns = {"se": se, "seeds_positive": (by_seed > 0).sum(axis=0)}
        columns["share"] = resampled[0] / (explained if explained > 0 else np.nan)
        table = inquiry.table(inquiry.study.variables.names, resampled, by_seed, **columns)
        loss = self.loss.upper()
        facts = {
            "Explained": f"{explained:.3g}: {loss} {ignorant:.3g} without predictors, and {informed:.3g} with all",
            "Estimator": f"{self.estimator}, {done} draws a row; errors up to {se.max():.2g}, for {allowed:.2g} asked",
        }
        return Importance(
            ranked(table), **inquiry.described(f"{loss} explained, of {inquiry.modelled_target}", **facts)
        )

    def _sums(self, draws: range, batch: Batch) -> np.ndarray:
        """Sums over `draws`, as (line, row, variable and then the empty coalition).

        The lines are the ensemble's squared values, its values, and each member's.
        """
        study, pool = batch.study, len(batch.backgrounds)
        observed = study.transform.forward(study.observed[batch.rows, study.target])
        total = np.zeros(())
        for draw in draws:
            # With replacement, since the jackknife takes the backgrounds to be independent.
            drawn = (pool * batch.uniform([self.random_state, draw, 1], BACKGROUNDS_PER_DRAW[self.loss])).astype(int)
            worth, seed = partial(self._worth, observed), [self.random_state, draw, 2]
            lines = np.dstack(shapley_draw(batch, batch.backgrounds[drawn.T], worth, self.estimator == "exact", seed))
            total = total + np.concatenate([lines[:1] ** 2, lines])
        return total

    def _worth(self, observed: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Less the loss of the mean over backgrounds, without the bias from its noise.

        A mean of few backgrounds is noisy, which inflates the loss of small coalitions, and so gives credit for
        varying rather than for being right. The jackknife measures that inflation and takes it out.
        """
        errors = np.concatenate([predicted.mean(axis=2, keepdims=True), predicted], axis=2) - observed
        loss, count, total = LOSSES[self.loss], errors.shape[1], errors.sum(axis=1, keepdims=True)
        return (count - 1) * loss((total - errors) / (count - 1)).mean(axis=1) - count * loss(total[:, 0] / count)
