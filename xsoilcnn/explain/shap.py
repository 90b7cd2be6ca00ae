"""SHAP: how each variable pushes each prediction up or down."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

import numpy as np
import pandas as pd

from xsoilcnn._core.checks import as_float, as_integer, require_choice
from xsoilcnn._core.display import escape_mathtext
from xsoilcnn.cube.tiles import ring_numbers
from xsoilcnn.ensemble.fitted_model import SeedEnsemble
from xsoilcnn.explain.attribution import (
    Attribution,
    Estimator,
    attribute,
    choose_coalition_estimator,
    require_few_variables,
)
from xsoilcnn.explain.data import Batch, ExplainData, inspector_class
from xsoilcnn.explain.results import Importance, axes_with_rows, sort_by_importance
from xsoilcnn.explain.runner import ImportanceRunner, Method
from xsoilcnn.explain.variables import Variables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROWS_PER_TASK = 128
# More points than this for a variable would only hide each other.
MAX_PLOTTED_ROWS = 2000


@dataclass(frozen=True, eq=False, repr=False)
class ShapImportance(Importance):
    """The SHAP values of the seeds' mean prediction, on the modelled scale.

    A map shows the seeds' median instead, in native units.

    The table adds three columns for each variable. `share` is its part of the total importance, and `mean` is its
    signed mean value. `direction` is the rank correlation of its values with the predictor, if it is one channel.

    Attributes
    ----------
    values : pandas.DataFrame
        The SHAP values, with a row for each sample and a column for each variable.
    errors : pandas.DataFrame
        The standard errors of `values`, from drawing.
    centres : pandas.DataFrame
        Each variable's raw value at each sample's centre cell, or NaN for a variable of several channels.
    predictions : pandas.DataFrame
        Each sample's `prediction`, and the `reference` from which its values lead there. The reference is the mean
        prediction for the sample's backgrounds at its own place, so it holds what a model takes from the place alone.
    pixels : pandas.DataFrame or None
        For gradient estimators, the mean absolute value of each cell of the patch, north up.
    rings : pandas.DataFrame or None
        For gradient estimators, the mean absolute value of each ring of cells around the centre.
    """

    values: pd.DataFrame
    errors: pd.DataFrame
    centres: pd.DataFrame
    predictions: pd.DataFrame
    pixels: pd.DataFrame | None = None
    rings: pd.DataFrame | None = None

    def plot(self, ax: "Axes | None" = None, *, top: int = 20) -> Any:
        """Draw each sample's SHAP values as points, coloured by the rank of the predictor.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is made.
        top : int, default 20
            The number of variables to show, from the most important down.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        from matplotlib.cm import ScalarMappable

        names = self.table.index[: as_integer("top", top)]
        ax = axes_with_rows(names, ax)
        rng = np.random.default_rng(0)
        rows = rng.permutation(len(self.values))[:MAX_PLOTTED_ROWS]
        colour_scale = ScalarMappable(cmap="viridis")
        colour_scale.set_clim(0, 1)
        for position, name in enumerate(names):
            ranks = self.centres[name].rank(pct=True).iloc[rows]
            colour = "0.55" if ranks.isna().all() else colour_scale.to_rgba(ranks.to_numpy())
            jitter = rng.uniform(-0.3, 0.3, len(rows))
            ax.scatter(self.values[name].iloc[rows], position + jitter, s=9, color=colour, linewidths=0, alpha=0.8)
        ax.set_xlabel(escape_mathtext(self.quantity.replace("mean |SHAP|", "SHAP value")))
        colour_bar = ax.figure.colorbar(colour_scale, ax=ax, aspect=30, label="Predictor (grey: several channels)")
        colour_bar.set_ticks([0, 1], labels=["low", "high"])
        return self._add_title(ax)


@dataclass(frozen=True)
class SHAP(Method):
    """Measure how each variable pushes each prediction up or down.

    A row's values add up to its prediction less a reference.

    Parameters
    ----------
    estimator : {"auto", "expected_gradients", "integrated_gradients", "exact", "sampled"}, default "auto"
        The first two need a network. "expected_gradients" starts from training rows, and "integrated_gradients" from
        a flat patch at the training mean. The last two give Shapley values for any model: "exact" over all coalitions
        of up to ten variables, and "sampled" over random orders. "auto" takes expected gradients if the model has
        gradients. Otherwise it is "exact" for up to four variables, and "sampled" for more.
    max_rows : int or None, default 400
        The most rows to explain. If there are more, this many are drawn at random. None keeps them all.
    random_state : int, default 42
        Fixes the draws of rows, backgrounds, orders and bootstrap replicates.
    backgrounds : int, default 1000
        The number of training rows that stand in for a variable that is unknown. Each draw takes the next one.
    tolerance : float, default 0.15
        Drawing stops when the rows' standard errors are at most this share of their values, in RMS. Errors cancel
        between rows, so an importance is far more precise than that.
    max_draws : int, default 96
        The most draws for each row.
    steps : int, default 50
        The number of midpoints at which integrated gradients take the gradient.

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
        as_integer("backgrounds", self.backgrounds, 1)
        as_integer("max_draws", self.max_draws, 2)
        as_integer("steps", self.steps, 1)

    @property
    def max_training_rows(self) -> int:
        return 0 if self.estimator == "integrated_gradients" else self.backgrounds

    def resolve(self, ensemble: SeedEnsemble, variables: Variables) -> "SHAP":
        has_gradients = inspector_class(ensemble).has_gradients
        if self.estimator == "auto":
            if has_gradients:
                return replace(self, estimator="expected_gradients")
            return replace(self, estimator=choose_coalition_estimator(variables))
        if self.estimator.endswith("gradients") and not has_gradients:
            raise ValueError(
                f"A model of the family {ensemble.learner.family!r} has no gradients, which {self.estimator!r} "
                "needs. Use estimator='sampled' or 'exact', or plain 'shap', which picks one."
            )
        if self.estimator == "exact":
            require_few_variables(variables)
        return self

    def measure(self, runner: ImportanceRunner) -> ShapImportance:
        attributions = runner.map_batches(partial(attribute_batch, self), self.name, ROWS_PER_TASK)
        require_additive(self, attributions)

        names = list(runner.data.variables.names)
        samples = runner.predictions.index
        by_seed = np.concatenate([batch.additive_values() for batch in attributions], axis=1)
        values = pd.DataFrame(by_seed.mean(axis=0), samples, names)
        errors = pd.DataFrame(np.concatenate([batch.se for batch in attributions]), samples, names)
        centres = pd.DataFrame(_centre_values(runner.data), samples, names)
        prediction = np.concatenate([batch.prediction.mean(axis=0) for batch in attributions])
        reference = np.concatenate([batch.reference.mean(axis=0) for batch in attributions])
        pixels, rings = _pixel_and_ring_tables(attributions)

        magnitudes = values.abs()
        with warnings.catch_warnings(action="ignore"):  # A constant has no correlation.
            direction = values.rank().corrwith(centres.rank())
        table = runner.importance_table(
            names,
            runner.bootstrap.means(magnitudes.to_numpy()),
            np.abs(by_seed).mean(axis=1),
            se=np.sqrt((errors**2).sum()) / len(errors),
            share=magnitudes.sum() / magnitudes.sum().sum(),
            mean=values.mean(),
            direction=direction,
        )
        facts = {
            "Explains": "the seeds' mean on the modelled scale, not the map's median",
            "Estimator": self._describe_estimator(attributions, values, errors),
        }
        return ShapImportance(
            sort_by_importance(table),
            values=values,
            errors=errors,
            centres=centres,
            predictions=pd.DataFrame({"prediction": prediction, "reference": reference}, samples),
            pixels=pixels,
            rings=rings,
            **runner.result_fields(f"mean |SHAP|, in {runner.modelled_target}", **facts),
        )

    def _describe_estimator(
        self, attributions: Sequence[Attribution], values: pd.DataFrame, errors: pd.DataFrame
    ) -> str:
        if self.estimator == "integrated_gradients":
            return f"integrated gradients, in {self.steps} steps from the training mean"
        mean_draws = np.mean([batch.n_draws for batch in attributions])
        relative_error = np.linalg.norm(errors) / (np.linalg.norm(values) or 1)
        return (
            f"{self.estimator.replace('_', ' ')}, {mean_draws:.0f} draws a row; "
            f"a row's error is {relative_error:.0%} of its values, for a tolerance of {self.tolerance:.0%}"
        )


def attribute_batch(method: SHAP, batch: Batch) -> Attribution:
    """Estimate a batch's SHAP values with the settings of `method`, whose estimator is no longer "auto"."""
    max_draws = method.steps if method.estimator == "integrated_gradients" else method.max_draws
    return attribute(cast(Estimator, method.estimator), max_draws, method.tolerance, method.random_state, batch)


def require_additive(method: SHAP, attributions: Sequence[Attribution]) -> None:
    """Raise ArithmeticError if the values miss the prediction less the reference by more than the estimator may."""
    gap = np.concatenate([batch.gap for batch in attributions])
    prediction = np.hstack([batch.prediction for batch in attributions]).mean(axis=0)
    reference = np.hstack([batch.reference for batch in attributions]).mean(axis=0)
    mean_distance = np.abs(prediction - reference).mean()
    missed = np.abs(gap).mean()
    # Any estimator is allowed the rounding of float32.
    allowed = 1e-5 * (mean_distance + np.abs(prediction).mean())
    if method.estimator == "expected_gradients":
        # Gaps may be as large as their errors, but they must not be larger, nor lean to one side.
        gap_se = np.concatenate([batch.gap_se for batch in attributions])
        rms_error = np.sqrt(np.mean(gap_se**2))
        missed = max(abs(gap.mean()), missed - rms_error)
        allowed += 4 * rms_error / np.sqrt(len(gap)) + 0.01 * mean_distance
        remedy = "Its gradients miss part of the model. Use estimator='sampled', which needs none."
    elif method.estimator == "integrated_gradients":
        allowed += 0.05 * mean_distance
        remedy = f"Use more than steps={method.steps}, or estimator='sampled'."
    else:
        remedy = "The model does not give the same prediction twice, or depends on the rows predicted with it."
    if not missed <= allowed:
        raise ArithmeticError(
            f"The SHAP values miss the prediction less the reference by {missed:.2g} on average, "
            f"and {allowed:.2g} is allowed. {remedy}"
        )


def _centre_values(data: ExplainData) -> np.ndarray:
    """Return raw centre values of shape (n_rows, n_variables), with NaN for the variables of several channels."""
    variables = data.variables
    centres = data.centres[: data.n_rows]
    result = np.full((data.n_rows, len(variables)), np.nan)
    n_channels = np.bincount(variables.channel_variables)
    for channel, variable in zip(variables.encoding.channels, variables.channel_variables, strict=True):
        if n_channels[variable] == 1:
            values = centres[:, channel.predictor]
            result[:, variable] = values if channel.code is None else values == channel.code
    return result


def _pixel_and_ring_tables(attributions: Sequence[Attribution]) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
    """Return the mean absolute value of each cell of the patch and of each ring, if the estimator used gradients."""
    by_batch = [batch.pixels for batch in attributions if batch.pixels is not None]
    if not by_batch:
        return None, None
    values = np.concatenate(by_batch)
    window = values.shape[1]

    offsets = np.arange(window) - window // 2
    pixels = pd.DataFrame(np.abs(values).mean(axis=0), index=offsets, columns=offsets)

    ring_of_cell = ring_numbers(window)
    importance = []
    for ring in np.unique(ring_of_cell):
        ring_sums = values[:, ring_of_cell == ring].sum(axis=1)
        importance.append(np.abs(ring_sums).mean())
    rings = pd.DataFrame({"pixels": np.bincount(ring_of_cell.ravel()), "importance": importance})
    rings["per_pixel"] = rings.importance / rings.pixels
    return pixels.rename_axis(index="south", columns="east"), rings.rename_axis("ring")
