"""Kernel ridge regression that allows for spatially correlated residuals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from xsoilcnn._core.checks import as_integer
from xsoilcnn._core.compute import summing_kernel
from xsoilcnn.learners.forest import ContextForest
from xsoilcnn.learners.inputs import Patches, context_windows
from xsoilcnn.learners.kriging import Survey, as_places
from xsoilcnn.learners.protocol import Member, map_cost
from xsoilcnn.learners.tabular import TablePredictor, TabularLearner

# Features are clipped to this many standard deviations, so that the linear part does not run away.
MAX_DEVIATIONS = 5.0
# The kernel's length, where the weighted features have a total variance of 1.
KERNEL_LENGTH = 2.0
# The trees that weigh the channels.
N_WEIGHING_TREES = 10
# A few hundred coefficients need no more rows than this, and their features take memory.
MAX_ROWS = 20_000


@dataclass(frozen=True)
class KernelRidge(TabularLearner):
    """A smooth trend: linear in the centre values and window means, plus a kernel on the centre values.

    It is fitted by generalised least squares, with a spatial covariance for the residuals. So profiles that lie close
    together count as little more than one, and a predictor gets no credit for a pattern that their nearness explains.
    In a `Stack`, whose kriging adds those residuals back, it is close to a Gaussian process on predictors and place.

    Predictors are weighted by their use to a small forest, and the penalties are chosen by marginal likelihood, so
    there is nothing to tune.

    Parameters
    ----------
    n_centres : int, default 100
        The number of training rows on which the kernel is centred.
    features : str or tuple of str, default ("centre", "window_mean")
        "centre" for the cell's own values, "window_mean" for their means over each window, or both.
    windows : int or tuple of int, optional
        The windows to average over. By default, all that the samples hold.

    Examples
    --------
    >>> import xsoilcnn as xs
    >>> cube, profiles = xs.example_landscape(48, 200)
    >>> cube.dsm.fit(profiles, "soc_stock", model=xs.KernelRidge(), windows=3, n_seeds=1, seeds=1).windows
    (1, 3)
    """

    family: ClassVar[str] = "kernel_ridge"

    n_centres: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(n_centres=as_integer("n_centres", self.n_centres))

    def wanted_windows(self, widest: int) -> tuple[int, ...]:
        return self.used_windows or context_windows(widest)

    def fit(self, patches: Patches, targets: np.ndarray, groups: np.ndarray, seed: int) -> Member:
        from xsoilcnn.learners._torch.ridge import fit_trend

        rng = np.random.default_rng(seed)
        if len(patches) > MAX_ROWS:
            rows = _draw_rows(targets, rng)
            patches = patches.subset(rows)
            targets = targets[rows]
        table = self.table(patches)
        first_window = table[:, : patches.n_channels]
        n_windows = len(self.used_windows)
        spread = first_window.std(axis=0, dtype=np.float64)
        spread[spread == 0] = 1
        weights = self._channel_weights(patches, targets, seed)
        arrays = {
            "mean": table.mean(axis=0, dtype=np.float64).astype(np.float32),
            "limit": np.tile(MAX_DEVIATIONS * spread, n_windows).astype(np.float32),
            "scale": np.tile(weights / spread, n_windows).astype(np.float32),
        }
        features = _scale_features(table, arrays)
        distinct = np.unique(features[:, : patches.n_channels], axis=0)
        arrays["centres"] = np.ascontiguousarray(rng.permutation(distinct)[: self.n_centres].T)
        similarities = _similarities(features, arrays["centres"])
        among_centres = _similarities(np.ascontiguousarray(arrays["centres"].T), arrays["centres"])

        places = as_places(patches.coordinates, patches.on_sphere)
        coefficients = []
        for observed in targets.T:
            rows = np.flatnonzero(np.isfinite(observed))
            linear_blocks = np.split(features[rows], [patches.n_channels], axis=1)
            survey = Survey(places[rows])
            coefficients.append(fit_trend(linear_blocks, similarities[rows], among_centres, observed[rows], survey))
        arrays["coefficients"] = np.array(coefficients)
        n_coefficients = arrays["coefficients"].size
        info = {"complexity": n_coefficients, "map_cost": map_cost(4 * (arrays["centres"].size + n_coefficients))}
        return Member(seed, arrays, info)

    def predictor(self, members: Sequence[Member], n_features: int, n_targets: int) -> TablePredictor:
        for member in members:
            _check_arrays(member.arrays, n_features, n_targets)

        def predict(table: np.ndarray) -> np.ndarray:
            predictions = np.empty((len(members), len(table), n_targets), np.float32)
            for position, member in enumerate(members):
                features = _scale_features(table, member.arrays)
                predictions[position] = _predict_rows(features, member.arrays["centres"], member.arrays["coefficients"])
            return predictions

        return predict

    def _channel_weights(self, patches: Patches, targets: np.ndarray, seed: int) -> np.ndarray:
        """Return a weight for each channel. Their squares sum to 1."""
        forest = ContextForest(
            max(2, N_WEIGHING_TREES // targets.shape[1]), features=self.features, windows=self.windows
        )
        # No channel is shut out by the chance of a few trees.
        shares = forest.usefulness(patches, targets, seed) + 0.01 / patches.n_channels
        return np.sqrt(shares / shares.sum())


def _draw_rows(targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw about `MAX_ROWS` rows, among which even a rare target has its share."""
    order = rng.permutation(len(targets))
    rank_by_target = np.cumsum(np.isfinite(targets[order]), axis=0)
    is_needed = np.isfinite(targets[order]) & (rank_by_target <= MAX_ROWS // targets.shape[1])
    return np.union1d(order[:MAX_ROWS], order[is_needed.any(axis=1)])


def _scale_features(table: np.ndarray, arrays: dict[str, np.ndarray]) -> np.ndarray:
    features = table - arrays["mean"]
    features.clip(-arrays["limit"], arrays["limit"], out=features)
    features *= arrays["scale"]
    return features


def _check_arrays(arrays: dict[str, np.ndarray], n_features: int, n_targets: int) -> None:
    """Refuse arrays that do not fit together. They may come from a file, and the kernels check no index."""
    n_channels, n_centres = arrays["centres"].shape
    if n_channels > n_features or arrays["coefficients"].shape != (n_targets, 1 + n_features + n_centres):
        raise ValueError("The kernel ridge's arrays do not fit together. Save the model again.")


@summing_kernel
def _fill_similarities(row: np.ndarray, centres: np.ndarray, similarities: np.ndarray) -> None:
    """Fill in the rational quadratic kernel between a row's first features and `centres` (n_channels, n_centres)."""
    similarities[:] = 0
    for channel in range(len(centres)):
        value = row[channel]
        centre_values = centres[channel]
        for centre in range(len(similarities)):
            similarities[centre] += (value - centre_values[centre]) ** 2
    for centre in range(len(similarities)):
        root = np.float32(1) / (np.float32(1) + similarities[centre] * np.float32(KERNEL_LENGTH**-2))
        similarities[centre] = root * root


@summing_kernel
def _similarities(features: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the kernel between each row and each centre."""
    similarities = np.empty((len(features), centres.shape[1]), np.float32)
    for row in range(len(features)):
        _fill_similarities(features[row], centres, similarities[row])
    return similarities


@summing_kernel
def _predict_rows(features: np.ndarray, centres: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Predict each target. Its `coefficients` are the intercept, then those of the features, then of the centres."""
    n_rows, n_features = features.shape
    predictions = np.empty((n_rows, len(coefficients)), np.float32)
    similarities = np.empty(centres.shape[1], np.float32)
    for row in range(n_rows):
        values = features[row]
        _fill_similarities(values, centres, similarities)
        for target in range(len(coefficients)):
            slopes = coefficients[target, 1 : 1 + n_features]
            amplitudes = coefficients[target, 1 + n_features :]
            total = coefficients[target, 0]
            for feature in range(n_features):
                total += slopes[feature] * values[feature]
            for centre in range(len(similarities)):
                total += amplitudes[centre] * similarities[centre]
            predictions[row, target] = total
    return predictions
