"""Estimate the SHAP values of a batch of samples or map cells, from gradients or from coalitions.

A coalition is a set of variables that keep their values. All others take those of a background, which is a training
row. An estimate is the mean of many draws, and each draw uses another background.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import comb
from typing import Literal, NamedTuple

import numpy as np

from xsoilcnn.explain.data import VALUES_PER_BATCH, Batch
from xsoilcnn.explain.variables import Variables

Estimator = Literal["expected_gradients", "integrated_gradients", "exact", "sampled"]

# The number of coalitions doubles with each variable.
MAX_EXACT_VARIABLES = 10
# Up to here, all coalitions cost little more than a few random orders.
MAX_CHEAP_EXACT_VARIABLES = 4
# Convergence is checked this often. The first check is skipped, since errors from a handful of draws are too noisy.
DRAWS_PER_CHECK = 8
# Steps of this size, modulo 1, cover the interval from 0 to 1 evenly wherever they stop.
GOLDEN_STEP = (5**0.5 - 1) / 2


class Draw(NamedTuple):
    """The SHAP values from one background, or from one step of integrated gradients.

    Attributes
    ----------
    values : ndarray of shape (n_seeds, n_rows, n_variables)
    reference : ndarray of shape (n_seeds, n_rows)
        The prediction for the background.
    pixels : ndarray of shape (n_rows, window, window) or None
        The seeds' mean value of each cell of the patch. Only gradient estimators have it.
    """

    values: np.ndarray
    reference: np.ndarray
    pixels: np.ndarray | None = None


class Attribution(NamedTuple):
    """The mean of `n_draws` draws, with its standard errors.

    Attributes
    ----------
    values : ndarray of shape (n_seeds, n_rows, n_variables)
    se : ndarray of shape (n_rows, n_variables)
        The standard errors of the seeds' mean values.
    reference, prediction : ndarray of shape (n_seeds, n_rows)
        The mean prediction for the backgrounds, and the prediction for the rows themselves.
    gap, gap_se : ndarray of shape (n_rows,)
        By how much the sum of the values exceeds the prediction less the reference, and its standard error.
    pixels : ndarray of shape (n_rows, window, window) or None
    """

    values: np.ndarray
    se: np.ndarray
    reference: np.ndarray
    prediction: np.ndarray
    gap: np.ndarray
    gap_se: np.ndarray
    pixels: np.ndarray | None
    n_draws: int

    @classmethod
    def from_seeds(cls, by_seed: Sequence["Attribution"]) -> "Attribution":
        """Join the attributions of single seeds, which drew independently for the same rows."""
        n_seeds = len(by_seed)
        return cls(
            values=np.concatenate([seed.values for seed in by_seed]),
            se=np.linalg.norm([seed.se for seed in by_seed], axis=0) / n_seeds,
            reference=np.concatenate([seed.reference for seed in by_seed]),
            prediction=np.concatenate([seed.prediction for seed in by_seed]),
            gap=np.mean([seed.gap for seed in by_seed], axis=0),
            gap_se=np.linalg.norm([seed.gap_se for seed in by_seed], axis=0) / n_seeds,
            pixels=None,
            n_draws=sum(seed.n_draws for seed in by_seed),
        )

    def additive_values(self) -> np.ndarray:
        """Return `values`, corrected to add up to the prediction less the reference.

        Each variable takes a share of the gap in proportion to its variance, which is the least-squares correction.
        """
        variance = self.se**2
        total_variance = np.sum(variance, axis=1, keepdims=True)
        gaps = self.values.sum(axis=2) + self.reference - self.prediction
        return self.values - gaps[..., None] * variance / np.where(total_variance > 0, total_variance, 1)


def choose_coalition_estimator(variables: Variables) -> Literal["exact", "sampled"]:
    """Return the estimator that "auto" means where gradients are not used."""
    return "exact" if len(variables) <= MAX_CHEAP_EXACT_VARIABLES else "sampled"


def require_few_variables(variables: Variables) -> None:
    """Raise ValueError if there are too many variables to predict all their coalitions."""
    if len(variables) > MAX_EXACT_VARIABLES:
        raise ValueError(
            f"Exact Shapley values of {len(variables)} variables need 2^{len(variables)} predictions for each row and "
            f"background, and the limit is {MAX_EXACT_VARIABLES} variables. Gather them into themes with groups=, or "
            "use estimator='sampled'."
        )


def attribute(estimator: Estimator, max_draws: int, tolerance: float, seed: int, batch: Batch) -> Attribution:
    """Average up to `max_draws` draws, until the standard errors are at most `tolerance` of the values, in RMS."""
    prediction = batch.inspector.predict(batch.cells, batch.coordinates).astype(np.float64)
    if estimator == "integrated_gradients":
        # Its steps are fixed, so there is no sampling error and no stopping early.
        running_mean = _RunningMean(prediction)
        for draw in _integrated_gradient_draws(batch, max_draws):
            running_mean.add(draw)
        attribution = running_mean.to_attribution()
        return attribution._replace(se=np.zeros_like(attribution.se), gap_se=np.zeros_like(attribution.gap_se))

    if estimator == "exact":
        # Further draws would only repeat a background.
        max_draws = min(max_draws, len(batch.backgrounds))
    running_mean = _RunningMean(prediction)
    for draw in itertools.islice(_background_draws(batch, estimator, seed), max_draws):
        running_mean.add(draw)
        is_check_due = running_mean.n_draws > DRAWS_PER_CHECK and running_mean.n_draws % DRAWS_PER_CHECK == 0
        if tolerance > 0 and is_check_due and running_mean.has_converged(tolerance):
            break
    return running_mean.to_attribution()


class _RunningMean:
    """Sums over the draws so far, which give their mean and its standard errors."""

    def __init__(self, prediction: np.ndarray) -> None:
        self.n_draws = 0
        self._prediction = prediction
        self._sums: dict[str, np.ndarray] = {}

    def add(self, draw: Draw) -> None:
        gap = draw.values.sum(axis=2) + draw.reference - self._prediction
        # Errors are those of the seeds' mean. It has a column for each variable, and a last one for the gap.
        seed_mean = np.dstack([draw.values, gap]).mean(axis=0)
        terms = {"values": draw.values, "reference": draw.reference, "seed_mean": seed_mean, "square": seed_mean**2}
        if draw.pixels is not None:
            terms["pixels"] = draw.pixels
        for name, term in terms.items():
            self._sums[name] = self._sums[name] + term if self.n_draws else term
        self.n_draws += 1

    def has_converged(self, tolerance: float) -> bool:
        """Return whether the standard errors are at most `tolerance` of the values, in RMS."""
        variance = self._variance_of_mean()[:, :-1]
        values = self._mean("seed_mean")[:, :-1]
        return bool(variance.sum() <= tolerance**2 * np.sum(values**2))

    def to_attribution(self) -> Attribution:
        errors = np.sqrt(self._variance_of_mean())
        return Attribution(
            values=self._mean("values"),
            se=errors[:, :-1],
            reference=self._mean("reference"),
            prediction=self._prediction,
            gap=self._mean("seed_mean")[:, -1],
            gap_se=errors[:, -1],
            pixels=self._mean("pixels") if "pixels" in self._sums else None,
            n_draws=self.n_draws,
        )

    def _mean(self, name: str) -> np.ndarray:
        return self._sums[name] / self.n_draws

    def _variance_of_mean(self) -> np.ndarray:
        variance = (self._mean("square") - self._mean("seed_mean") ** 2).clip(0)
        return variance / max(self.n_draws - 1, 1)


def _integrated_gradient_draws(batch: Batch, n_steps: int) -> Iterator[Draw]:
    """Yield a draw at the midpoint of each step from a flat patch at the training mean to the batch's patches."""
    flat_patches = batch.donor_patches(None)
    reference = batch.inspector.predict(flat_patches, batch.coordinates).astype(np.float64)
    for step in range(n_steps):
        fraction = np.array([(step + 0.5) / n_steps])
        yield _gradient_draw(batch, flat_patches, fraction, reference)


def _background_draws(batch: Batch, estimator: Estimator, seed: int) -> Iterator[Draw]:
    """Yield a draw for one background after another, without end."""
    n_backgrounds = len(batch.backgrounds)
    starts = batch.uniform([seed], 2)
    # Each row starts at a background of its own, so that the rows' errors cancel in an importance.
    first_background = (starts[:, 0] * n_backgrounds).astype(int)
    first_fraction = starts[:, 1]
    references = _ReferenceCache(batch)
    for draw in itertools.count():
        backgrounds = (first_background + draw) % n_backgrounds
        donors = batch.backgrounds[backgrounds]
        if estimator == "expected_gradients":
            patches = batch.donor_patches(donors)
            fraction = (first_fraction + draw * GOLDEN_STEP) % 1
            yield _gradient_draw(batch, patches, fraction, references.predict(backgrounds, patches))
        else:
            is_exact = estimator == "exact"
            values, reference = shapley_values(batch, donors[None], _prediction_as_worth, is_exact, [seed, 1 + draw])
            yield Draw(values, reference)


def _gradient_draw(batch: Batch, start: np.ndarray, fraction: np.ndarray, reference: np.ndarray) -> Draw:
    """Multiply the path from the patches `start` to the batch's by the gradient at `fraction` of its length."""
    path = batch.cells - start
    point = path * fraction.astype(np.float32)[:, None, None, None]
    point += start
    by_seed_and_channel = []
    pixel_sums = np.zeros(path.shape[:3])
    for gradient in batch.inspector.gradients(point, (start, batch.cells)):
        by_seed_and_channel.append(np.einsum("nyxc,nyxc->nc", gradient, path))
        pixel_sums += np.einsum("nyxc,nyxc->nyx", gradient, path)
    channel_in_variable = np.eye(len(batch.data.variables))[batch.channel_variables]
    # A matrix product would wake BLAS threads, which then spin on the other cores.
    values = np.einsum("snc,cv->snv", by_seed_and_channel, channel_in_variable)
    return Draw(values, reference, pixel_sums / len(by_seed_and_channel))


class _ReferenceCache:
    """The predictions for backgrounds. All rows without gaps see a background alike, so they share its prediction.

    There is a slot for each background. A row with gaps has a further slot to itself, which lasts for one draw.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._n_backgrounds = len(batch.backgrounds)
        self._has_gaps = (batch.cells == 0).any(axis=(1, 2, 3))
        n_seeds = len(batch.inspector.members)
        self._predictions = np.full((n_seeds, self._n_backgrounds + len(batch)), np.nan)

    def predict(self, backgrounds: np.ndarray, patches: np.ndarray) -> np.ndarray:
        """Return predictions of shape (n_seeds, n_rows), given the position and the patch of each row's background."""
        batch = self._batch
        row_slots = self._n_backgrounds + np.arange(len(batch))
        slots = np.where(self._has_gaps, row_slots, backgrounds)
        self._predictions[:, self._n_backgrounds :] = np.nan
        distinct_slots, first_rows = np.unique(slots, return_index=True)
        new_rows = first_rows[np.isnan(self._predictions[0, distinct_slots])]
        if new_rows.size:
            predicted = batch.inspector.predict(patches[new_rows], batch.coordinates[new_rows])
            self._predictions[:, slots[new_rows]] = predicted
        return self._predictions[:, slots]


def shapley_values(
    batch: Batch, donors: np.ndarray, worth: Callable[[np.ndarray], np.ndarray], is_exact: bool, seed: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Compute Shapley values over all coalitions if `is_exact`, and otherwise over one random order of the variables.

    Parameters
    ----------
    donors : ndarray of shape (n_backgrounds, n_rows)
        The rows of the `ExplainData` whose patches stand in for the variables outside a coalition.
    worth : callable
        Converts predictions of shape (n_coalitions, n_backgrounds, n_seeds, n_rows) to what each coalition is worth
        in one or more games, of shape (n_coalitions, n_games, n_rows).

    Returns
    -------
    values : ndarray of shape (n_games, n_rows, n_variables)
    empty_worth : ndarray of shape (n_games, n_rows)
        The worth of the empty coalition.
    """
    n_variables = len(batch.data.variables)
    backgrounds = np.stack([batch.inspector.condensed(batch.donor_patches(rows)) for rows in donors])
    if is_exact:
        coalitions, weights = _all_coalitions(n_variables)
        worths = worth(_predict_coalitions(batch, backgrounds, coalitions[:, None]))
        return np.tensordot(worths, weights, (0, 0)), worths[0]

    # The variables join one at a time, and each is credited with the worth that it adds.
    position_in_order = batch.uniform(seed, n_variables).argsort(axis=1)
    coalition_sizes = np.arange(n_variables + 1)
    coalitions = position_in_order < coalition_sizes[:, None, None]
    worths = worth(_predict_coalitions(batch, backgrounds, coalitions))
    gains = np.moveaxis(np.diff(worths, axis=0), 0, -1)
    return np.take_along_axis(gains, position_in_order[None], axis=-1), worths[0]


def _prediction_as_worth(predictions: np.ndarray) -> np.ndarray:
    """Return the worth that SHAP shares out: each seed's prediction with the draw's only background."""
    return predictions[:, 0]


@cache
def _all_coalitions(n_variables: int) -> tuple[np.ndarray, np.ndarray]:
    """Return which variables each coalition holds, and the weight of its worth in each variable's Shapley value.

    Both have the shape (n_coalitions, n_variables). The first coalition is the empty one.
    """
    coalition_numbers = np.arange(2**n_variables)[:, None]
    is_present = (coalition_numbers >> np.arange(n_variables)) % 2 == 1
    n_others = is_present.sum(axis=1, keepdims=True) - is_present
    weight_by_n_others = np.array([1 / (n_variables * comb(n_variables - 1, size)) for size in range(n_variables)])
    return is_present, np.where(is_present, 1, -1) * weight_by_n_others[n_others]


def _predict_coalitions(batch: Batch, backgrounds: np.ndarray, coalitions: np.ndarray) -> np.ndarray:
    """Predict the batch for each coalition and each background, many coalitions at a time.

    Parameters
    ----------
    backgrounds : ndarray of shape (n_backgrounds, n_rows, n_values, n_channels)
        Patches as `Inspector.condensed` returns them.
    coalitions : ndarray of bool, of shape (n_coalitions, n_rows or 1, n_variables)

    Returns
    -------
    ndarray of shape (n_coalitions, n_backgrounds, n_seeds, n_rows)
    """
    coalitions_per_call = max(1, 2 * VALUES_PER_BATCH // backgrounds.size)
    results = []
    for start in range(0, len(coalitions), coalitions_per_call):
        is_channel_kept = coalitions[start : start + coalitions_per_call][..., batch.channel_variables]
        mixed = np.where(is_channel_kept[:, None, :, None], batch.condensed, backgrounds)
        n_coalitions, n_backgrounds, n_rows, *patch_shape = mixed.shape
        coordinates = np.tile(batch.coordinates, (n_coalitions * n_backgrounds, 1))
        predicted = batch.inspector.predict_condensed(mixed.reshape(-1, *patch_shape), coordinates)
        by_seed = predicted.reshape(-1, n_coalitions, n_backgrounds, n_rows)
        results.append(np.moveaxis(by_seed, 0, 2))
    return np.concatenate(results, dtype=np.float64)
