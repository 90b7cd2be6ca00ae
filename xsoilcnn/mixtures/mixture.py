"""One Gaussian mixture, and the EM run that fits it."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from xsoilcnn.mixtures.covariances import IDENTITY, constraints, count_parameters
from xsoilcnn.mixtures.em import SINGULAR, classify, iterate, whiten

MAX_STEPS = 10_000


class Membership(NamedTuple):
    """Per row, and NaN for a row with NaN: the (component, row) posteriors, the likeliest, and its posterior."""

    posterior: np.ndarray
    component: np.ndarray
    certainty: np.ndarray
    log_peak: np.ndarray

    @property
    def log_density(self) -> np.ndarray:
        return self.log_peak - np.log(self.certainty)


@dataclass(frozen=True, eq=False)
class Mixture:
    """A fitted mixture. `covariances` is (component, feature, feature), whatever the family."""

    family: str
    weights: np.ndarray
    means: np.ndarray = field(repr=False)
    covariances: np.ndarray = field(repr=False)
    loglik: float
    n_rows: int

    @property
    def n_components(self) -> int:
        return len(self.weights)

    @property
    def n_parameters(self) -> int:
        return count_parameters(self.family, *self.means.shape)

    @property
    def bic(self) -> float:
        """2 × log-likelihood − parameters × ln(rows). Larger is better."""
        return 2 * self.loglik - self.n_parameters * math.log(self.n_rows)

    def reordered(self, order: np.ndarray) -> "Mixture":
        return replace(self, weights=self.weights[order], means=self.means[order], covariances=self.covariances[order])

    def membership(self, columns: np.ndarray) -> Membership:
        """Classify (feature, row) values."""
        components, d = self.means.shape
        if len(columns) != d:
            raise ValueError(f"The mixture has {d} features, and the data have {len(columns)}.")
        terms = np.empty((components, d + 1, d + 1))
        weights, means, covariances = map(np.array, (self.weights, self.means, self.covariances))
        if not whiten(weights, means, covariances, np.zeros(d), terms):
            raise ValueError("A covariance of the mixture is singular. Fit it again.")
        diagonal = constraints(self.family)[2] == IDENTITY
        result = classify(np.require(columns, np.float64, ["C", "W"]), terms, diagonal)
        return Membership(result[:-3], result[-1], 1 / result[-2], result[-3])


class Data:
    """(row, feature) values, laid out for the kernels."""

    def __init__(self, rows: np.ndarray) -> None:
        # The median, unlike the mean, turns a constant into exact zeros.
        self.centre = np.median(rows, axis=0)
        self.columns = np.ascontiguousarray((rows - self.centre).T, np.float64)
        self.floors = SINGULAR * self.columns.var(axis=1)


class Moments(NamedTuple):
    """Where EM stands: what the next M-step needs."""

    counts: np.ndarray
    means: np.ndarray
    scatter: np.ndarray
    axes: np.ndarray

    @classmethod
    def of(cls, columns: np.ndarray, labels: np.ndarray) -> "Moments":
        """Those of a partition of (feature, row) values."""
        groups = [columns[:, labels == label] for label in np.unique(labels)]
        counts = np.array([group.shape[1] for group in groups], np.float64)
        scatter = np.array([np.atleast_2d(np.cov(group, bias=True)) for group in groups]) * counts[:, None, None]
        means = np.array([group.mean(axis=1) for group in groups])
        axes = np.linalg.eigh(scatter.sum(axis=0))[1].T[::-1]
        return cls(counts, means, scatter, np.array([axes] * len(groups), order="C"))


class Fit(NamedTuple):
    """A mixture, with a NaN likelihood if it is singular, and the moments from which EM would carry on."""

    mixture: Mixture
    moments: Moments


def run_em(data: Data, family: str, start: Moments, tolerance: float, max_steps: int = MAX_STEPS) -> Fit:
    """Iterate until the log-likelihood changes by less than `tolerance` × (1 + its size)."""
    moments = Moments(*(array.copy() for array in start))
    if constraints(family)[2] == IDENTITY:
        moments.axes[:] = np.eye(len(data.columns))
    weights, means, covariances = parameters = tuple(np.zeros_like(array) for array in moments[:3])
    loglik = iterate(data.columns, data.floors, constraints(family), tuple(moments), parameters, tolerance, max_steps)
    return Fit(Mixture(family, weights, means + data.centre, covariances, loglik, data.columns.shape[1]), moments)
