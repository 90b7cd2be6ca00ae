"""The dissimilarity index of a model's training rows."""

import numpy as np

from xsoilcnn.applicability.dissimilarity import Dissimilarity
from xsoilcnn.folds.plan import FoldPlan
from xsoilcnn.training.results import SearchResult


def fit_dissimilarity(search: SearchResult) -> Dissimilarity:
    """Fit the dissimilarity index on the final training rows, with equal weights for the predictors."""
    rows = search.plan.final
    encoding = search.data.fit_encoding(rows)
    reference = encoding.encode_table(search.data.centres[rows])
    weights = np.ones(len(encoding.predictors))
    return Dissimilarity.fit(encoding.unclipped(), reference, weights, folds_within(search.plan, rows))


def folds_within(plan: FoldPlan, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the folds of `plan` as positions in `rows`."""
    return [
        (np.flatnonzero(np.isin(rows, train)), np.flatnonzero(np.isin(rows, validation)))
        for train, validation in plan.folds
    ]
