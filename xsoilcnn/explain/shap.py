"""SHAP: how each variable pushes each prediction up or down."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_float, as_integer, require_choice
from xsoilcnn._core.display import escape_mathtext
from xsoilcnn.cube.tiles import ring_numbers
from xsoilcnn.ensemble.fitted_model import SeedEnsemble
from xsoilcnn.explain.attribution import CHEAP_EXACT, Attribution, Estimator, attribute, require_few
from xsoilcnn.explain.data import Batch, inspector_of
from xsoilcnn.explain.results import Importance, axes_for, ranked
from xsoilcnn.explain.runner import ImportanceRunner, Method
from xsoilcnn.explain.variables import Variables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROWS_PER_TASK, MAX_POINTS = 128, 2000


@dataclass(frozen=True, eq=False, repr=False)
class ShapImportance(Importance):
    """SHAP values of the seeds' mean, on the modelled scale. The map shows their median, back-transformed.

    The table adds each variable's `share` of the total, its signed `mean`, and its `direction`: the rank
    correlation of its values with the predictor, if it is one channel.

    Attributes
    ----------
    values, errors, centres
        (sample, variable): the values, their standard errors, and the predictor at the centre cell.
    predictions
        Per sample: the `prediction`, and the `reference` that the values lead to it from. That is the mean
        prediction of the row's backgrounds at its own place, so it holds what a model takes from the place alone.
    pixels, rings
        For gradient estimators: the mean absolute value of each cell of the patch, north up, and of each ring.
    """

    values: pd.DataFrame
    errors: pd.DataFrame
    centres: pd.DataFrame
    predictions: pd.DataFrame
    pixels: pd.DataFrame | None = None
    rings: pd.DataFrame | None = None

    def plot(self, ax: "Axes | None" = None, *, top: int = 20) -> Any:
        """Draw each row's value for the `top` variables, coloured by the predictor's rank."""
        from matplotlib.cm import ScalarMappable

        names, rng = self.table.index[: as_integer("top", top)], np.random.default_rng(0)
        ax, shown = axes_for(names, ax), rng.permutation(len(self.values))[:MAX_POINTS]
        colours = ScalarMappable(cmap="viridis")
        colours.set_clim(0, 1)
        for line, name in enumerate(names):
            ranks = self.centres[name].rank(pct=True).iloc[shown]
            colour = "0.55" if ranks.isna().all() else colours.to_rgba(ranks.to_numpy())
            jitter = rng.uniform(-0.3, 0.3, len(shown))
            ax.scatter(self.values[name].iloc[shown], line + jitter, 9, color=colour, linewidths=0, alpha=0.8)
        ax.set_xlabel(escape_mathtext(self.quantity.replace("mean |SHAP|", "SHAP value")))
        bar = ax.figure.colorbar(colours, ax=ax, aspect=30, label="Predictor (grey: several channels)")
        bar.set_ticks([0, 1], labels=["low", "high"])
        return self._titled(ax)


@dataclass(frozen=True)
class SHAP(Method):
    """How does each variable push each prediction? A row's values add up to its prediction less a reference.

    Parameters
    ----------
    estimator
        For networks, "expected_gradients" from training rows, or "integrated_gradients" from a flat patch at the
        training mean. For any model, Shapley values: "exact" over all coalitions of up to ten variables, or
        "sampled" over random orders. "auto" takes expected gradients if it can, and else "exact" for up to four.
    backgrounds
        How many training rows stand for a variable that is unknown. Each draw takes the next.
    tolerance, max_draws
        Drawing stops when the rows' standard errors are this share of their values, in RMS, or at `max_draws`.
        Errors cancel between rows, so an importance is far more precise than that.
    steps
        The midpoints that integrated gradients take.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> shap = xs.example_run().finalize(seeds=1).importance(SHAP(max_rows=10))
    >>> np.allclose(shap.values.sum(axis=1), shap.predictions.prediction - shap.predictions.reference, atol=1e-4)
    True
    """

    name = "SHAP"
    needs_held_out = False

    estimator: Estimator | Literal["auto"] = "auto"
    backgrounds: int = field(default=1000, kw_only=True)
    tolerance: float = field(default=0.15, kw_only=True)
    max_draws: int = field(default=96, kw_only=True)
    steps: int = field(default=50, kw_only=True)
    max_rows: int | None = field(default=400, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("estimator", self.estimator, ["auto", *get_args(Estimator)])
        as_float("tolerance", self.tolerance)
        for name, least in {"backgrounds": 1, "max_draws": 2, "steps": 1}.items():
            as_integer(name, getattr(self, name), least)

    @property
    def training_rows(self) -> int:
        return 0 if self.estimator == "integrated_gradients" else self.backgrounds

    def settled(self, committee: SeedEnsemble, variables: Variables) -> "SHAP":
        has_gradients = inspector_of(committee).has_gradients
        if self.estimator == "auto":
            by_coalitions: Estimator = "exact" if len(variables) <= CHEAP_EXACT else "sampled"
            return replace(self, estimator="expected_gradients" if has_gradients else by_coalitions)
        if self.estimator.endswith("gradients") and not has_gradients:
            raise ValueError(
                f"A model of the family {committee.learner.family!r} has no gradients, which {self.estimator!r} "
                "needs. Use estimator='sampled' or 'exact', or plain 'shap', which picks one."
            )
        if self.estimator == "exact":
            require_few(variables)
        return self

    def job(self) -> Callable[[Batch], Attribution]:
        most = self.steps if self.estimator == "integrated_gradients" else self.max_draws
        return partial(attribute, cast(Estimator, self.estimator), most, self.tolerance, self.random_state)

    def measure(self, inquiry: ImportanceRunner) -> ShapImportance:
        parts = inquiry.over_rows(self.job(), self.name, ROWS_PER_TASK)
        self.require_adding_up(parts)
        by_seed = np.concatenate([part.adding_up() for part in parts], axis=1)
        names, index = list(inquiry.study.variables.names), inquiry.lines.index
        values = pd.DataFrame(by_seed.mean(axis=0), index, names)
        errors = pd.DataFrame(np.concatenate([part.se for part in parts]), index, names)
        centres = pd.DataFrame(_centre_values(inquiry), index, names)
        with warnings.catch_warnings(action="ignore"):  # a constant has no correlation
            direction = values.rank().corrwith(centres.rank())
        table = inquiry.table(
            names,
            inquiry.bootstrap.means(values.abs().to_numpy()),
            np.abs(by_seed).mean(axis=1),
            se=np.sqrt((errors**2).sum()) / len(errors),
            share=values.abs().sum() / values.abs().sum().sum(),
            mean=values.mean(),
            direction=direction,
        )
        ends = {name: [getattr(part, name).mean(axis=0) for part in parts] for name in ("prediction", "reference")}
        predictions = pd.DataFrame({name: np.concatenate(own) for name, own in ends.items()}, index)
        facts = {"Explains": "the seeds' mean on the modelled scale, not the map's median"}
        facts["Estimator"] = self._effort(parts, values, errors)
        fields = inquiry.described(f"mean |SHAP|, in {inquiry.modelled_target}", **facts)
        frames = {"values": values, "errors": errors, "centres": centres, "predictions": predictions}
        return ShapImportance(ranked(table), **frames, **_by_place(parts), **fields)

    def require_adding_up(self, parts: Sequence[Attribution]) -> None:
        gap, gap_se = np.concatenate([part.gap for part in parts]), np.concatenate([part.gap_se for part in parts])
        prediction = np.hstack([part.prediction for part in parts]).mean(axis=0)
        distance = np.abs(prediction - np.hstack([part.reference for part in parts]).mean(axis=0)).mean()
        missed, allowed = np.abs(gap).mean(), 1e-5 * (distance + np.abs(prediction).mean())
        remedy = "The model does not give the same prediction twice, or depends on the rows predicted with it."
        if self.estimator == "expected_gradients":
            # Gaps may be as large as their errors, but they must not be larger, nor lean to one side.
            error = np.sqrt(np.mean(gap_se**2))
            missed = max(abs(gap.mean()), missed - error)
            allowed += 4 * error / np.sqrt(len(gap)) + 0.01 * distance
            remedy = "Its gradients miss part of the model. Use estimator='sampled', which needs none."
        elif self.estimator == "integrated_gradients":
            allowed += 0.05 * distance
            remedy = f"Use more than steps={self.steps}, or estimator='sampled'."
        if not missed <= allowed:
            raise ArithmeticError(
                f"The SHAP values miss the prediction less the reference by {missed:.2g} on average, "
                f"and {allowed:.2g} is allowed. {remedy}"
            )

    def _effort(self, parts: Sequence[Attribution], values: pd.DataFrame, errors: pd.DataFrame) -> str:
        if self.estimator == "integrated_gradients":
            return f"integrated gradients, in {self.steps} steps from the training mean"
        relative = np.linalg.norm(errors) / (np.linalg.norm(values) or 1)
        return (
            f"{self.estimator.replace('_', ' ')}, {np.mean([part.draws for part in parts]):.0f} draws a row; "
            f"a row's error is {relative:.0%} of its values, for a tolerance of {self.tolerance:.0%}"
        )


def _centre_values(inquiry: ImportanceRunner) -> np.ndarray:
    """(row, variable): the raw value of each variable that is one channel, and NaN for the others."""
    study, variables = inquiry.study, inquiry.study.variables
    centres, result = study.centres[: study.n_rows], np.full((study.n_rows, len(variables)), np.nan)
    for channel, owner in zip(variables.encoding.channels, variables.owner, strict=True):
        if np.sum(variables.owner == owner) == 1:
            values = centres[:, channel.predictor]
            result[:, owner] = values if channel.code is None else values == channel.code
    return result


def _by_place(parts: Sequence[Attribution]) -> dict[str, pd.DataFrame]:
    if not (found := [part.pixels for part in parts if part.pixels is not None]):
        return {}
    pixels = np.concatenate(found)
    numbers, offsets = ring_numbers(pixels.shape[1]), np.arange(pixels.shape[1]) - pixels.shape[1] // 2
    importance = [np.abs(pixels[:, numbers == ring].sum(axis=1)).mean() for ring in np.unique(numbers)]
    rings = pd.DataFrame({"pixels": np.bincount(numbers.ravel()), "importance": importance}).rename_axis("ring")
    by_cell = pd.DataFrame(np.abs(pixels).mean(axis=0), offsets, offsets).rename_axis(index="south", columns="east")
    return {"pixels": by_cell, "rings": rings.assign(per_pixel=rings.importance / rings.pixels)}
