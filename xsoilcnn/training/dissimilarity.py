"""The dissimilarity index of a model's training rows."""

import numpy as np

from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.training.folder import holds_early_run
from xsoilcnn.training.predictor_weights import fit_predictor_weights
from xsoilcnn.training.results import SearchResult

# The least weight, where the important predictors alone do not tell the rows apart. The largest is 1.
MIN_TIE_BREAKING_WEIGHT = 0.1


def fit_dissimilarity(search: SearchResult) -> Dissimilarity:
    """Fit the dissimilarity index on the final training rows, with each predictor weighted by its importance."""
    rows = search.plan.final
    encoding = search.data.fit_encoding(rows)
    reference = encoding.encode_table(search.data.centres[rows])
    if search.folder and holds_early_run(search.folder.path.place, search.folder.path.options):
        # A run that began with equal weights gives the same model when it is resumed.
        weights = np.ones(len(encoding.predictors))
    else:
        weights = fit_predictor_weights(search.data, rows, encoding)
    folds = folds_within(search.plan, rows)
    dissimilarity = Dissimilarity.fit(encoding.unclipped(), reference, weights, folds)
    if dissimilarity.threshold > 0 or weights.min() >= MIN_TIE_BREAKING_WEIGHT:
        return dissimilarity
    # Only classes, depths or dates matter, and they recur in every fold. The least step from them would be outside.
    return Dissimilarity.fit(encoding.unclipped(), reference, weights.clip(MIN_TIE_BREAKING_WEIGHT), folds)


def folds_within(plan: FoldPlan, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the folds of `plan` as positions in `rows`."""
    return [
        (np.flatnonzero(np.isin(rows, train)), np.flatnonzero(np.isin(rows, validation)))
        for train, validation in plan.folds
    ]
