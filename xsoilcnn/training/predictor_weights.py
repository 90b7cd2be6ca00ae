"""How much each predictor counts in a model's dissimilarity index (DI), as a small forest finds it.

A tree's prediction is a sum of steps, each owed to the predictor that the tree split on. A predictor's *importance* is
the covariance of its steps with the target, in regions that the tree did not see. So a layer that only tells
where a profile is has none. Near copies of a layer share one importance, where permuting each would find little.

Importance is a variance, and a weight is its root. Distances then grow as the differences in soil that they cause.
"""

from typing import NamedTuple

import numpy as np

from xsoilcnn._core.compute import kernel
from xsoilcnn.cube.encoding import Encoding
from xsoilcnn.learners.inputs import Patches, context_windows
from xsoilcnn.learners.trees import grow_trees
from xsoilcnn.training.data import TrainingData

# These bound the time for each target, however large the survey.
MAX_ROWS = 3000
MAX_ROWS_PER_TREE = 600
MAX_CANDIDATES = 100
N_TREES = 90
# The trees are grown in rounds, in each of which every region is held out once.
N_FOLDS = 3
# With half of the features to choose from, a split seldom has to settle for a mere stand-in of the true driver.
CANDIDATE_SHARE = 0.5
MIN_LEAF = 5
# The plan's folds may be random, or cut through a cluster of profiles. Regions this large seldom do.
N_REGIONS = 14
# Fewer regions cannot tell an importance from its noise.
MIN_REGIONS = 6
# The chance that noise passes for an importance. It is lenient, since to miss a driver is the worse error.
SIGNIFICANCE = 0.05
# A forest gains trust as its skill rises between these multiples of what noise could give. Neighbouring regions are
# alike, so a target that is only smooth in space often reaches 1.
TRUSTED_SKILL = (1.5, 3.0)


class Evidence(NamedTuple):
    """What a forest found out about one target.

    Attributes
    ----------
    shares : ndarray of shape (n_predictors,)
        Each predictor's share of the importance. They sum to 1, or are all 0.
    trust : float
        From 0, if the forest predicts no better than chance, to 1.
    """

    shares: np.ndarray
    trust: float


def fit_predictor_weights(data: TrainingData, rows: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Return a weight for each predictor, from the training `rows` and their `encoding`. The largest is 1.

    Each target that can be explained has an equal say. The less any can be, the nearer the weights are to equal.
    """
    rng = np.random.default_rng(0)
    predictor_of_channel = np.array([channel.predictor for channel in encoding.channels])
    n_predictors = len(encoding.predictors)

    # All targets draw in one order, so that they share most of the rows that must be read.
    shuffled = rng.permutation(rows)
    targets = data.encode_targets(shuffled)
    drawn_by_target = [np.flatnonzero(~np.isnan(values))[:MAX_ROWS] for values in targets.T]
    all_drawn = np.unique(np.concatenate(drawn_by_target))
    features = _context_features(data.patches(shuffled[all_drawn], encoding), data.source.window)
    predictor_of_feature = np.resize(predictor_of_channel, features.shape[1])

    evidence = []
    for values, drawn in zip(targets.T, drawn_by_target, strict=True):
        table = features[np.searchsorted(all_drawn, drawn)]
        regions = _split_into_regions(data.model_coordinates[shuffled[drawn]], rng)
        evidence.append(_weigh_evidence(table, values[drawn], regions, predictor_of_feature, n_predictors, rng))

    trust = max(target.trust for target in evidence)
    if trust == 0:
        return np.ones(n_predictors)
    shares = np.average([target.shares for target in evidence], axis=0, weights=[target.trust for target in evidence])
    # A weight multiplies each of a predictor's channels, so many classes must not add to its share.
    n_channels = np.bincount(predictor_of_channel, minlength=n_predictors).clip(1)
    weights = np.sqrt(trust * shares / n_channels + (1 - trust) / len(predictor_of_channel))
    return weights / weights.max()


def _context_features(patches: Patches, widest: int) -> np.ndarray:
    """Return all channels' centre values, then their means over each window, then the centre less each mean."""
    windows = tuple(sorted({1, *context_windows(widest)}))
    table = patches.means(windows)
    centres, *means = np.split(table, len(windows), axis=1)
    return np.hstack([table, *(centres - window_means for window_means in means)])


def _split_into_regions(coordinates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Number each row's region, by k-means. Starting from random places gives regions with similar numbers of them."""
    from scipy.cluster.vq import kmeans, vq

    places = np.unique(coordinates.astype(np.float64), axis=0)
    origin = places.mean(axis=0)
    extent = np.ptp(places, axis=0).max() or 1.0
    places = (places - origin) / extent
    middles, _ = kmeans(places, rng.permutation(places)[:N_REGIONS])
    nearest, _ = vq((coordinates - origin) / extent, middles)
    _, regions = np.unique(nearest, return_inverse=True)
    return regions


def _weigh_evidence(
    table: np.ndarray,
    values: np.ndarray,
    regions: np.ndarray,
    predictor_of_feature: np.ndarray,
    n_predictors: int,
    rng: np.random.Generator,
) -> Evidence:
    """Measure the importances for one target's `values`, and shrink each by its noise."""
    no_evidence = Evidence(np.zeros(n_predictors), 0.0)
    if regions.max() + 1 < MIN_REGIONS:
        return no_evidence
    ranks = _centred_ranks(values)
    steps = _held_out_steps(table, ranks, regions, predictor_of_feature, n_predictors, rng)
    steps -= steps.mean(axis=0)

    importance = (ranks @ steps) * _share_beyond_noise(_signal_to_noise(steps, ranks, regions, SIGNIFICANCE))
    if not importance.any():
        return no_evidence
    joint_skill = _signal_to_noise(steps.sum(axis=1, keepdims=True), ranks, regions, SIGNIFICANCE)[0]
    # One clear driver earns trust too, though idle layers blur the sum. The best of many must meet a stricter test.
    best_single_skill = _signal_to_noise(steps, ranks, regions, SIGNIFICANCE / n_predictors).max()
    trust = np.interp(max(joint_skill, best_single_skill), TRUSTED_SKILL, (0, 1))
    return Evidence(importance / importance.sum(), float(trust))


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """Return ranks from −0.5 to 0.5, equal for ties, so that a few extreme profiles cannot set the weights."""
    _, level_of_row, counts = np.unique(values, return_inverse=True, return_counts=True)
    middles = np.cumsum(counts) - counts / 2
    return middles[level_of_row] / len(values) - 0.5


def _held_out_steps(
    table: np.ndarray,
    values: np.ndarray,
    regions: np.ndarray,
    predictor_of_feature: np.ndarray,
    n_predictors: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return what each predictor adds to each row's prediction, by the trees that did not see the row's region."""
    n_rounds = N_TREES // N_FOLDS
    held_out_by_tree = []
    for _ in range(n_rounds):
        fold_of_row = rng.permutation(regions.max() + 1)[regions] % N_FOLDS
        held_out_by_tree += [fold_of_row == fold for fold in range(N_FOLDS)]
    is_held_out = np.array(held_out_by_tree)

    is_used = np.zeros_like(is_held_out)
    for tree, mask in enumerate(is_held_out):
        is_used[tree, rng.permutation(np.flatnonzero(~mask))[:MAX_ROWS_PER_TREE]] = True
    n_candidates = min(MAX_CANDIDATES, int(np.ceil(CANDIDATE_SHARE * table.shape[1])))
    trees = grow_trees(table, values, is_used, n_candidates, MIN_LEAF, rng)
    predictor_of_node = predictor_of_feature[trees.feature]
    return _sum_steps(table, is_held_out, predictor_of_node, n_predictors, *trees) / n_rounds


def _signal_to_noise(steps: np.ndarray, values: np.ndarray, regions: np.ndarray, significance: float) -> np.ndarray:
    """Return each column's covariance with `values`, over the most that noise is likely to give. Both are centred.

    The rows of a region err together, so the noise is that of a regression whose errors are clustered by region.
    """
    from scipy.special import stdtrit

    n_regions = regions.max() + 1
    products = values @ steps
    slopes = products / np.square(steps).sum(axis=0).clip(np.finfo(float).tiny)
    scores_by_region = np.zeros((n_regions, steps.shape[1]))
    np.add.at(scores_by_region, regions, steps * (values[:, None] - slopes * steps))
    standard_errors = np.sqrt(np.square(scores_by_region).sum(axis=0) * n_regions / (n_regions - 1))
    noise = stdtrit(n_regions - 1, 1 - significance) * standard_errors
    return products / noise.clip(np.finfo(np.float32).tiny)


def _share_beyond_noise(signal_to_noise: np.ndarray) -> np.ndarray:
    """Return a factor that is 0 within the noise, and rises smoothly to 1 beyond it.

    >>> _share_beyond_noise(np.array([-3, 0.5, 1, 2, 10])).round(2).tolist()
    [0.0, 0.0, 0.0, 0.75, 0.99]
    """
    return 1 - 1 / np.square(signal_to_noise.clip(1))


@kernel
def _sum_steps(
    table: np.ndarray,
    is_held_out: np.ndarray,
    predictor_of_node: np.ndarray,
    n_predictors: int,
    roots: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    left: np.ndarray,
    value: np.ndarray,
) -> np.ndarray:
    """Walk each tree's held-out rows down it, and add each change of the node's mean to the predictor that split."""
    steps = np.zeros((len(table), n_predictors))
    for tree in range(len(roots)):
        for row in np.flatnonzero(is_held_out[tree]):
            node = np.int64(roots[tree])
            while left[node] != node:
                child = np.int64(left[node]) + (table[row, feature[node]] > threshold[node])
                steps[row, predictor_of_node[node]] += value[child] - value[node]
                node = child
    return steps
