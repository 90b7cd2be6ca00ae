"""How large a cell's error is likely to be, on the modelled scale.

The spread is a product of three factors: one of the predictors and the prediction, one of the distance to the nearest
profile, and one of the dissimilarity index (DI). Each is raised to an exponent that the held-out errors choose, so a
factor vanishes where it is noise.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from xsoilcnn.learners.kriging import Covariance
from xsoilcnn.learners.trees import Trees, grow_trees

N_TREES = 48
# A split tries this many cuts, several in each feature if those are few. Often only one tells the size of errors.
N_CANDIDATES = 24
# Each tree learns from this share of the parts, and is judged on the others.
SHARE_OF_PARTS = 0.6
MIN_LEAF = 8
# More leaves or rows than these make trees slower, and no better.
MAX_LEAVES = 128
MAX_ROWS_FOR_TREES = 20_000
# The prediction tells more than most predictors, so the trees are offered one copy of it for each so many channels.
CHANNELS_PER_COPY = 4
# The sizes of errors, in units of their mean: no row counts as larger, and no cell is expected to have smaller.
MAX_SIZE = 8.0
MIN_SIZE = 0.1
N_CURVE_KNOTS = 48


class Prior(NamedTuple):
    """What is expected of a factor's exponent before any error is seen, and its highest value. The lowest is 0."""

    mean: float
    sd: float
    highest: float


# Clusters tell little of how errors grow away from them, so some growth is assumed until errors say otherwise.
PRIORS = {
    "trees": Prior(0.2, 0.7, 2.0),
    "kriging": Prior(1.1, 0.2, 1.5),
    "distance": Prior(0.25, 0.3, 2.0),
    "di": Prior(0.1, 0.2, 1.5),
}


@dataclass(frozen=True, eq=False)
class Conditions:
    """What the error of one target depends on, at some cells or held-out rows.

    Attributes
    ----------
    predicted
        The prediction on the modelled scale, of shape (n_cells,).
    channels
        The encoded predictors, of shape (n_cells, n_channels).
    di, distance
        The DI, and the distance to the nearest profile that the predicting model learned from.
    """

    predicted: np.ndarray
    channels: np.ndarray
    di: np.ndarray
    distance: np.ndarray


class Curve(NamedTuple):
    """A factor that is linear between `knots`, and constant beyond them."""

    knots: np.ndarray
    factors: np.ndarray

    def at(self, values: np.ndarray) -> np.ndarray:
        """Return the factor for each of `values`."""
        return np.interp(values, self.knots, self.factors)


@dataclass(frozen=True, eq=False)
class Spread:
    """The fitted spread. Held-out errors over their spread have a root mean square of 1.

    Attributes
    ----------
    trees, exponent
        Trees that predict the size of an error from the channels and then the prediction, and their exponent.
    by_distance, by_di
        The other two factors. Both rise.
    """

    trees: Trees
    exponent: float
    by_distance: Curve
    by_di: Curve

    def at(self, conditions: Conditions) -> np.ndarray:
        """Return each cell's spread."""
        spread = self.by_distance.at(conditions.distance) * self.by_di.at(conditions.di)
        if not self.exponent:
            return spread
        sizes = np.maximum(self.trees.predict(_features(conditions)), MIN_SIZE, dtype=np.float64)
        return spread * sizes**self.exponent


def fit_spread(
    conditions: Conditions, errors: np.ndarray, parts: np.ndarray, blocks: np.ndarray, covariance: Covariance | None
) -> tuple[Spread, np.ndarray]:
    """Fit the spread to held-out `errors`. Also return each row's spread, from the trees that never saw its part.

    Parameters
    ----------
    parts
        Each row's part, counted from 0. Parts lie as far from each other as the map's cells do from the profiles.
    blocks
        Each row's block of neighbours, counted from 0. Errors that are alike within blocks count as fewer.
    covariance
        That of the model's kriging, if it kriges. It tells how errors shrink nearer to a profile than any held-out row.
    """
    distances = _knots(conditions.distance, covariance.short_range if covariance else None)
    dis = _knots(conditions.di)
    # The logarithm of each factor at its knots, for an exponent of 1.
    log_kriging = np.log(_kriging_variance(distances, covariance)) / 2
    log_distance = distances / (distances + _typical(conditions.distance))
    log_di = np.log1p(np.square(dis / _typical(conditions.di))) / 2
    terms = {
        "kriging": np.interp(conditions.distance, distances, log_kriging),
        "distance": np.interp(conditions.distance, distances, log_distance),
        "di": np.interp(conditions.di, dis, log_di),
    }
    trees, held_out_sizes = _grow_size_trees(conditions, _sizes(errors / np.exp(terms["kriging"])), parts)
    terms["trees"] = np.log(held_out_sizes)
    exponents = _fit_exponents(terms, errors, blocks)

    by_distance = Curve(distances, np.exp(exponents["kriging"] * log_kriging + exponents["distance"] * log_distance))
    by_di = Curve(dis, np.exp(exponents["di"] * log_di))
    held_out = by_distance.at(conditions.distance) * by_di.at(conditions.di) * held_out_sizes ** exponents["trees"]
    unit = float(np.sqrt(np.mean(np.square(errors / held_out)))) or np.finfo(np.float32).tiny
    return Spread(trees, exponents["trees"], Curve(distances, unit * by_distance.factors), by_di), unit * held_out


def _features(conditions: Conditions) -> np.ndarray:
    return np.concatenate([conditions.channels, conditions.predicted[:, None]], axis=1, dtype=np.float32)


def _typical(values: np.ndarray) -> float:
    """Return the median of the positive `values`, or 1 if there are none."""
    positive = values[values > 0]
    return float(np.median(positive)) if len(positive) else 1.0


def _knots(values: np.ndarray, other_scale: float | None = None) -> np.ndarray:
    """Return knots from 0 to far beyond the typical value and any `other_scale`, closest together near 0."""
    scales = [_typical(values), other_scale or _typical(values)]
    return np.append(0, np.geomspace(min(scales) / 30, max(scales) * 100, N_CURVE_KNOTS))


def _kriging_variance(distances: np.ndarray, covariance: Covariance | None) -> np.ndarray:
    """Return the share of the variance that kriging from one profile at each of these `distances` leaves."""
    if covariance is None:
        return np.ones(len(distances))
    short = covariance.short_sill * np.exp(-distances / covariance.short_range)
    long = covariance.long_sill * np.exp(-distances / covariance.long_range)
    sill = covariance.nugget + covariance.short_sill + covariance.long_sill
    return 1 - np.square((short + long) / sill)


def _sizes(errors: np.ndarray) -> np.ndarray:
    """Return the absolute errors in units of their mean, with outliers reined in."""
    sizes = np.abs(errors)
    if not sizes.any():
        return np.ones(len(sizes))
    return np.minimum(sizes / sizes.mean(), MAX_SIZE)


def _grow_size_trees(conditions: Conditions, sizes: np.ndarray, parts: np.ndarray) -> tuple[Trees, np.ndarray]:
    """Grow extremely randomised trees. Also return each row's size by the trees that never saw its part."""
    rng = np.random.default_rng(0)
    n_channels = conditions.channels.shape[1]
    table = _features(conditions)
    offered = np.append(np.arange(n_channels), np.full(1 + n_channels // CHANNELS_PER_COPY, n_channels))
    offered = np.tile(offered, max(1, N_CANDIDATES // len(offered))).astype(np.uint32)
    n_parts = parts.max() + 1
    n_learned = max(1, round(SHARE_OF_PARTS * n_parts))
    is_learned = np.array([rng.permutation(n_parts) < n_learned for _ in range(N_TREES)])
    # Every part is left out by some tree.
    is_learned[:n_parts] = (np.arange(n_parts) + np.arange(n_parts)[:, None]) % n_parts < n_learned

    # Each part keeps a row, so that no tree is left without any.
    order = rng.permutation(len(sizes))
    _, first_of_parts = np.unique(parts[order], return_index=True)
    rows = np.union1d(order[:MAX_ROWS_FOR_TREES], order[first_of_parts])
    trees = grow_trees(
        table[rows][:, offered],
        sizes[rows],
        weights=is_learned[:, parts[rows]],
        n_candidates=N_CANDIDATES,
        min_leaf=max(MIN_LEAF, len(rows) // MAX_LEAVES),
        rng=rng,
        random_cuts=True,
    )
    # A map needs only one copy of each feature.
    trees = trees._replace(feature=offered[trees.feature])

    held_out = np.ones(len(sizes))
    for part in range(n_parts):
        roots = trees.roots[~is_learned[:, part]]
        if len(roots):
            held_out[parts == part] = trees._replace(roots=roots).predict(table[parts == part])
    return trees, np.maximum(held_out, MIN_SIZE)


def _fit_exponents(terms: dict[str, np.ndarray], errors: np.ndarray, blocks: np.ndarray) -> dict[str, float]:
    """Return the most probable exponent of each factor, whose logarithms at the rows are `terms`.

    The likelihood is Laplace's, which outliers sway less than the normal one.
    """
    design = np.column_stack(list(terms.values()))
    design -= design.mean(axis=0)
    prior_mean, prior_sd, highest = np.transpose([PRIORS[name] for name in terms])
    sizes = _sizes(errors)

    def loss_and_gradient(exponents: np.ndarray, n_rows: float) -> tuple[float, np.ndarray]:
        standardised = sizes * np.exp(-design @ exponents)
        departures = (exponents - prior_mean) / prior_sd
        loss = n_rows * np.log(standardised.mean()) + np.square(departures).sum() / 2
        return loss, departures / prior_sd - n_rows * (standardised @ design) / standardised.sum()

    def most_probable(n_rows: float) -> np.ndarray:
        bounds = [(0, limit) for limit in highest]
        return minimize(loss_and_gradient, prior_mean, (n_rows,), "L-BFGS-B", jac=True, bounds=bounds).x

    as_if_independent = most_probable(len(sizes))
    exponents = most_probable(effective_rows(sizes * np.exp(-design @ as_if_independent), blocks))
    return dict(zip(terms, exponents.tolist(), strict=True))


def effective_rows(values: np.ndarray, blocks: np.ndarray) -> float:
    """Return how many independent values would tell their mean as well as these, which are alike within `blocks`.

    >>> effective_rows(np.repeat([1.0, 3, 2, 6], 10), blocks=np.repeat(range(4), 10))
    4.0
    """
    deviations = values - values.mean()
    between = np.square(np.bincount(blocks, deviations)).sum()
    within = np.square(deviations).sum()
    return float(len(values) * within / between) if between > within else float(len(values))
